"""S3, through boto3 alone. Each process takes its own credentials from the standard chain, so none travel in a task."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB

SCHEME = "s3://"
CONNECTIONS = 16
_ATTEMPTS = 6
_PART_BYTES = 10 * MIB
_LARGEST_COPY = 4096 * MIB  # that one request makes
_KEYS_PER_DELETE = 1000
_ABSENT = ("NoSuchKey", "404")
_LOST_RACE = ("PreconditionFailed", "412", "ConditionalRequestConflict", "409")
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "SignatureDoesNotMatch": "the credentials were refused: the secret key is wrong",
    "InvalidAccessKeyId": "the credentials were refused: the access key is unknown",
    "PreconditionFailed": "it was changed during the run",
}


class DeniedError(CascadeError):
    """The credentials are good, but their policy does not allow this."""


def _client() -> Any:
    return _client_for(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))


@cache
def _client_for(environment: object) -> Any:
    try:
        import boto3
        import botocore.session
        from botocore.config import Config
        from botocore.handlers import add_expect_header
        from botocore.utils import parse_timestamp
    except ImportError:
        raise CascadeError("s3:// paths need the s3 extra: install cascade_dagster[s3]") from None

    def parse_time(text: str) -> Any:
        """botocore's general parser would take most of a listing's time."""
        return datetime.fromisoformat(text) if text.endswith("Z") else parse_timestamp(text)

    session = botocore.session.get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=parse_time)
    config = Config(
        retries={"max_attempts": _ATTEMPTS, "mode": "standard"},
        max_pool_connections=2 * CONNECTIONS,
        request_checksum_calculation="when_required",  # many servers other than AWS refuse the newer checksums
        response_checksum_validation="when_required",
    )
    client = boto3.Session(botocore_session=session).client("s3", config=config)
    # With this header a put waits for the server's consent, and botocore loops for ever if that answer breaks off.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    return client


@contextmanager
def _request(path: str, tolerate: Sequence[str] = ()) -> Iterator[tuple[Any, dict[str, str]]]:
    """The client and the object's address. A refusal becomes an error with its cause, unless its code is tolerated."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        _client()
    bucket, _, key = path.removeprefix(SCHEME).partition("/")
    try:
        yield _client(), {"Bucket": bucket, "Key": key}
    except BotoCoreError as error:
        raise CascadeError(f"cannot reach {path}: {error}") from None
    except ClientError as error:
        code = error.response["Error"]["Code"]  # only the status, if the answer broke off
        if code in tolerate:
            return
        if code in _ABSENT:
            raise FileNotFoundError(f"{path} does not exist") from None
        where = SCHEME + bucket if code == "NoSuchBucket" else path
        cause = _CAUSES.get(code, f"the request {error.operation_name} was refused")
        kind = DeniedError if code in ("AccessDenied", "403") else CascadeError
        raise kind(f"cannot use {where}: {cause} ({code})") from None


def head(path: str) -> Any | None:
    """The object's record. A refusal gives None too, since this answer has no room for its cause."""
    with _request(path, tolerate=(*_ABSENT, "NoSuchBucket", "403", "400")) as (client, where):
        answer = client.head_object(**where)
        return answer | {"Size": answer["ContentLength"]}
    return None


def listing(prefix: str, *, deep: bool, limit: int | None = None) -> Iterator[tuple[str, Any]]:
    """Each path that starts with the prefix, and its object's record. Unless `deep`, folders come too, with None."""
    with _request(prefix) as (client, where):
        options = {"PaginationConfig": {"MaxItems": limit, "PageSize": limit}} | ({} if deep else {"Delimiter": "/"})
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=where["Bucket"], Prefix=where["Key"], **options)
        for page in pages:
            top = f"{SCHEME}{where['Bucket']}/"
            yield from ((top + found["Key"], found) for found in page.get("Contents", ()))
            yield from ((top + found["Prefix"][:-1], None) for found in page.get("CommonPrefixes", ()))


def _download(path: str, **options: str) -> tuple[bytes, Any]:
    """The bytes and the answer. boto3 retries a request, but not an answer that breaks off."""
    with _request(path) as (client, where):
        from botocore.exceptions import BotoCoreError

        for _ in range(_ATTEMPTS):
            answer = client.get_object(**where, **options)
            with suppress(BotoCoreError, KeyError):
                if len(data := answer["Body"].read()) == answer["ContentLength"] and answer["ETag"]:
                    return data, answer
    raise CascadeError(f"cannot read {path}: the answer broke off {_ATTEMPTS} times")


def get(path: str) -> tuple[bytes, str]:
    """A whole object and its tag."""
    data, answer = _download(path)
    return data, answer["ETag"]


def read_range(path: str, start: int, length: int) -> bytes:
    return _download(path, Range=f"bytes={start}-{start + length - 1}")[0] if length else b""


def put(path: str, data: bytes) -> None:
    with _request(path) as (client, where):
        client.put_object(**where, Body=data)


def put_if_unchanged(path: str, data: bytes, tag: str | None) -> bool:
    """Write the object only if it still has this tag, or still does not exist. A put that was retried may be refused
    although its first try arrived, so after False, read the object to learn who won."""
    with _request(path, tolerate=(*_LOST_RACE, *_ABSENT)) as (client, where):
        client.put_object(**where, Body=data, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
        return True
    return False


def copy(source: str, destination: str, size: int) -> None:
    """On the server."""
    with _request(source) as (client, origin), _request(destination) as (_, where):
        if size <= _LARGEST_COPY:
            client.copy_object(CopySource=origin, **where)
        else:
            client.copy(origin, **where)


def remove(paths: Sequence[str]) -> None:
    """Objects of one bucket. The request can succeed and yet refuse some of its keys."""
    for start in range(0, len(paths), _KEYS_PER_DELETE):
        with _request(paths[start]) as (client, where):
            top = f"{SCHEME}{where['Bucket']}/"
            keys = [{"Key": path.removeprefix(top)} for path in paths[start : start + _KEYS_PER_DELETE]]
            answer = client.delete_objects(Bucket=where["Bucket"], Delete={"Objects": keys, "Quiet": True})
        if refused := [error for error in answer.get("Errors", ()) if error["Code"] not in _ABSENT]:
            raise CascadeError(f"cannot delete {top}{refused[0]['Key']}: it was refused ({refused[0]['Code']})")


class Download(io.RawIOBase):
    """An object as a file. If it vanishes, reading goes on at the first path of `moved_to` that exists."""

    def __init__(self, path: str, moved_to: Callable[[str], Iterable[str]]) -> None:
        self._path, self._moved_to, self._position = path, moved_to, 0
        self._size, self._tag = self._open(path)

    def _open(self, path: str) -> tuple[int, str]:
        for self._path in (path, *self._moved_to(path)):  # noqa: B020
            if found := head(self._path):
                return found["Size"], found["ETag"]
        read_range(path, 0, 1)  # for the cause
        raise FileNotFoundError(f"{path} does not exist")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (stop := min(self._position + len(buffer), self._size)) <= self._position:
            return 0
        wanted = f"bytes={self._position}-{stop - 1}"
        try:
            data, _ = _download(self._path, Range=wanted, IfMatch=self._tag)
        except FileNotFoundError:
            _, self._tag = self._open(self._path)
            data, _ = _download(self._path, Range=wanted, IfMatch=self._tag)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


class Upload(io.RawIOBase):
    """A file that becomes an object when it is closed. A large one goes in parts."""

    def __init__(self, path: str) -> None:
        self._path, self._pending, self._written = path, bytearray(), 0
        self._upload: str | None = None
        self._parts: list[dict[str, Any]] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        self._pending += (view := memoryview(data))
        self._written += view.nbytes
        if len(self._pending) >= _PART_BYTES * (1 + len(self._parts) // 1000):  # an object has at most 10,000 parts
            self._send_part()
        return view.nbytes

    def _send_part(self) -> None:
        with _request(self._path) as (client, where):
            self._upload = self._upload or client.create_multipart_upload(**where)["UploadId"]
            number = len(self._parts) + 1
            answer = client.upload_part(**where, UploadId=self._upload, PartNumber=number, Body=self._pending)
        self._parts.append({"PartNumber": number, "ETag": answer["ETag"]})
        self._pending = bytearray()

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        if self._upload is None:
            return put(self._path, bytes(self._pending))
        if self._pending:
            self._send_part()
        with _request(self._path) as (client, where):
            client.complete_multipart_upload(**where, UploadId=self._upload, MultipartUpload={"Parts": self._parts})

    def __del__(self) -> None:
        """One that was never closed is abandoned, and must not appear."""
