"""Sends one request to an object store, repeats it if its answer breaks off, and explains a refusal."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.object_stores import clients

T = TypeVar("T")

_WRONG_REGION = re.compile(r"redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|IllegalLocation\w*)<")
_CAUSES = {
    "SignatureDoesNotMatch": "the credentials were refused: the secret key is wrong",
    "InvalidAccessKeyId": "the credentials were refused: the access key is unknown",
    "AuthenticationFailed": "the credentials were refused",
    "ExpiredToken": "the credentials were refused: they have expired",
}


class DeniedError(CascadeError):
    """The credentials are good, but their policy does not allow this."""


class ChangedError(CascadeError):
    """The object is not the version that the request was made for."""

    @classmethod
    def of(cls, path: str) -> ChangedError:
        return cls(f"{path} was changed or removed during the run; run again once it is complete")


def bucket_and_key(path: str) -> tuple[str, str]:
    scheme, _, bucket, *key = path.split("/", 3)
    return f"{scheme}//{bucket}", "".join(key)


def send(path: str, request: Callable[[Any, str], T], attempts: int = clients.ATTEMPTS) -> T:
    """Calls `request` with obstore's client and the object's key. A missing object is a `FileNotFoundError`."""
    bucket, key = bucket_and_key(path)
    while True:
        client = clients.client_of(bucket)
        from obstore.exceptions import BaseError, GenericError

        try:
            return request(client, key)
        except (BaseError, FileNotFoundError, ValueError) as error:
            attempts -= 1
            # obstore repeats a request that fails, but not one whose answer breaks off.
            has_broken_off = isinstance(error, GenericError) and not re.search(r"status code|\d retries", str(error))
            if attempts and path.startswith(clients.S3) and _WRONG_REGION.search(str(error)):
                clients.find_region(bucket)
            elif not (attempts and has_broken_off):
                raise _explained(path, error) from None


def _explained(path: str, error: Exception) -> Exception:
    """Returns an error that names the cause, and no address, since that may be signed."""
    from obstore import exceptions

    text = str(error)
    if re.search("ContainerNotFound|NoSuchBucket", text):
        return CascadeError(f"cannot use {bucket_and_key(path)[0]}: the bucket does not exist")
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return ChangedError.of(path)
    if isinstance(error, exceptions.NotFoundError | FileNotFoundError):
        return FileNotFoundError(f"{path} does not exist")
    if unusable := re.search(r'Path "(.*)" contained (?:empty path segment|illegal character)', text):
        return CascadeError(
            f"cannot use {path}: the key {unusable[1]!r} has an empty name between two slashes, a name of only dots "
            "or a control character; rename the object"
        )
    if refused := re.search(r"failed for key (.*): .*\(code: (\w+)\)", text):
        return CascadeError(f"cannot delete {bucket_and_key(path)[0]}/{refused[1]}: it was refused ({refused[2]})")
    code = re.search(r"<Code>(\w+)</Code>", text)
    if code and code[1] in _CAUSES:
        return CascadeError(f"cannot use {path}: {_CAUSES[code[1]]} ({code[1]})")
    cause = f"the request was refused ({code[1]})" if code else re.sub(r"\?\S+", "", text.partition("\n")[0])
    is_denied = isinstance(error, exceptions.PermissionDeniedError) or "status code: 403" in text
    return (DeniedError if is_denied else CascadeError)(f"cannot use {path}: {cause}")
