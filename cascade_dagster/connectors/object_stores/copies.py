"""Copies an object: on the server where that is possible, and otherwise through this process."""

from __future__ import annotations

import shutil
import time

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.object_stores import clients, objects
from cascade_dagster.connectors.object_stores.requests import ChangedError, bucket_and_key, send
from cascade_dagster.connectors.object_stores.streams import Download, Upload

_MAX_S3_COPY_BYTES = 5 * 1024 * MIB
_COPY_SECONDS, _COPY_BYTES_PER_SECOND = 10, 5 * MIB
_FIRST_PAUSE, _MAX_PAUSE = 0.05, 1.0


def copy(source: str, destination: str, size: int) -> None:
    """When it returns, the destination has all the bytes, and the source may be removed."""
    is_too_large = source.startswith(clients.S3) and size > _MAX_S3_COPY_BYTES
    is_same_bucket = bucket_and_key(source)[0] == bucket_and_key(destination)[0]
    if is_same_bucket and not is_too_large and _copy_on_server(source, destination, size):
        return
    download, upload = Download(source), Upload(destination)
    shutil.copyfileobj(download, upload, 8 * MIB)
    upload.close()


def _copy_on_server(source: str, destination: str, size: int) -> bool:
    """Returns whether the copy is whole.

    Azure may answer before it has copied. The new blob is then empty until the copy succeeds, if it ever does. obstore
    does not give a copy's status, so the blob's size tells. No copy is started over an existing blob, whose bytes would
    be gone meanwhile.
    """
    is_azure = source.startswith(clients.AZURE)
    try:
        send(source, lambda client, key: client.copy(key, bucket_and_key(destination)[1], overwrite=not is_azure))
    except ChangedError:
        # A rival that finishes the same commit may be copying. Azure takes no upload until that has ended.
        _wait_for_bytes(destination, size)
        return False
    return not is_azure or _wait_for_bytes(destination, size)


def _wait_for_bytes(path: str, size: int) -> bool:
    """Whether a pending copy has arrived whole, within the time that is allowed for its size."""
    deadline = time.monotonic() + _COPY_SECONDS + size / _COPY_BYTES_PER_SECOND
    pause = _FIRST_PAUSE
    while (blob := objects.head(path)) and blob.size == 0 < size and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE)
    return blob is not None and blob.size == size
