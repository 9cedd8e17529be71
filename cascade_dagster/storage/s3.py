"""S3. Each process takes its own credentials and endpoint from the standard AWS chain, so none travel in a task.

pyarrow moves the bytes, with paged listings and retries. boto3 does what it cannot: conditional puts, and a ranged read
without a request for the object's size.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from cascade_dagster.errors import CascadeError

SCHEME = "s3://"
CONNECTIONS = 16
_ATTEMPTS = 6


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))


@cache
def _client(environment: object) -> Any:
    try:
        import boto3
        from botocore.config import Config
        from botocore.handlers import add_expect_header
    except ImportError:
        raise CascadeError("s3:// paths need the s3 extra: install cascade_dagster[s3]") from None
    config = Config(retries={"max_attempts": _ATTEMPTS, "mode": "standard"}, max_pool_connections=CONNECTIONS)
    client = boto3.Session().client("s3", config=config)
    # Our puts are too small to ask leave for, and botocore loops for ever if that answer breaks off.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    return client


@cache
def _bucket(name: str, environment: object) -> Any:
    """A file system for the bucket, once a first request has shown that the bucket and the credentials are good."""
    from pyarrow import fs

    client = _client(environment)
    with _explained(SCHEME + name, tolerate=("AccessDenied",)):  # a policy may allow only some prefixes
        client.list_objects_v2(Bucket=name, MaxKeys=1)
    endpoint = client.meta.endpoint_url
    on_aws = endpoint.endswith(".amazonaws.com")
    return fs.S3FileSystem(
        region=fs.resolve_s3_region(name) if on_aws else client.meta.region_name,
        endpoint_override=None if on_aws else endpoint,
        allow_delayed_open=True,  # a small object then takes one request, not three
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
    )


@contextmanager
def _explained(path: str, tolerate: tuple[str, ...] = ()) -> Iterator[None]:
    _client(_environment())  # first, for its error if the extra is missing
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except BotoCoreError as error:
        raise CascadeError(f"cannot reach {path}: {error}") from None
    except ClientError as error:
        code = error.response["Error"]["Code"]  # only the status, if the answer broke off
        causes = {
            "NoSuchBucket": "the bucket does not exist",
            "NoSuchKey": "it does not exist",
            "SignatureDoesNotMatch": "the credentials were refused: the secret key is wrong",
            "InvalidAccessKeyId": "the credentials were refused: the access key is unknown",
        }
        if code not in tolerate:
            raise CascadeError(f"cannot use {path}: {causes.get(code, 'S3 refused the request')} ({code})") from None


def _locate(path: str) -> tuple[Any, str]:
    inner = path.removeprefix(SCHEME)
    return _bucket(inner.split("/")[0], _environment()), inner


def _request(path: str) -> tuple[Any, dict[str, str]]:
    bucket, _, key = _locate(path)[1].partition("/")
    return _client(_environment()), {"Bucket": bucket, "Key": key}


def info(path: str) -> Any | None:
    from pyarrow.fs import FileType

    system, inner = _locate(path)
    found = system.get_file_info(inner)
    return None if found.type == FileType.NotFound else found


def listing(folder: str) -> list[Any]:
    from pyarrow.fs import FileSelector

    system, inner = _locate(folder)
    return list(system.get_file_info(FileSelector(inner, allow_not_found=True)))


def open_input(path: str) -> Any:
    system, inner = _locate(path)
    return system.open_input_file(inner)


def _download(path: str, **options: str) -> tuple[bytes, str]:
    """The bytes and the tag. boto3 retries a request, but not an answer that breaks off."""
    from botocore.exceptions import BotoCoreError

    client, where = _request(path)
    for _ in range(_ATTEMPTS):
        answer = client.get_object(**where, **options)
        with suppress(BotoCoreError, KeyError):
            if len(data := answer["Body"].read()) == answer["ContentLength"]:
                return data, answer["ETag"]
    raise CascadeError(f"cannot read {path}: the answer broke off {_ATTEMPTS} times")


def read_range(path: str, start: int, length: int) -> bytes:
    with _explained(path):
        return _download(path, Range=f"bytes={start}-{start + length - 1}")[0] if length else b""


def open_output(path: str) -> Any:
    system, inner = _locate(path)
    return system.open_output_stream(inner, compression=None)


def copy(source: str, destination: str) -> None:
    system, inner = _locate(source)
    system.copy_file(inner, _locate(destination)[1])


def remove(path: str) -> None:
    client, where = _request(path)
    with _explained(path):
        client.delete_object(**where)


def remove_tree(path: str) -> None:
    client, where = _request(path)
    with _explained(path):
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=where["Bucket"], Prefix=where["Key"] + "/")
        for page in pages:
            if keys := [{"Key": found["Key"]} for found in page.get("Contents", ())]:
                client.delete_objects(Bucket=where["Bucket"], Delete={"Objects": keys, "Quiet": True})


def get(path: str) -> tuple[bytes, str] | None:
    """A small object and its tag, if it exists."""
    with _explained(path, tolerate=("NoSuchKey", "404")):
        return _download(path)
    return None


def put_if_unchanged(path: str, data: bytes, tag: str | None) -> None:
    """Write the object only if it still has this tag, or still does not exist. Read it to learn who won."""
    client, where = _request(path)
    with _explained(path, tolerate=("PreconditionFailed", "412", "ConditionalRequestConflict", "409")):
        client.put_object(**where, Body=data, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
