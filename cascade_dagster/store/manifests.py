"""The store's manifests: a checksum, the seconds of work that the entry saves, and a pickled value.

The checksum covers the release of the engine and of its libraries. So that release is also the version of this format,
and another release never unpickles a manifest.
"""

from __future__ import annotations

import os
import pickle
import struct
import uuid
from contextlib import suppress
from typing import Any

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.user_code.digests import digest
from cascade_dagster.user_code.releases import engine_release

SUFFIX = ".manifest"

_HEADER = struct.Struct("<32sd")


def _checksum(pickled: bytes) -> bytes:
    return digest(engine_release(), pickled).encode()


def write(path: str, value: object, seconds_saved: float) -> None:
    """Replaces the manifest. It is not synced to the disk, since one that a power cut tears fails its checksum."""
    pickled = pickle.dumps(value)
    header = _HEADER.pack(_checksum(pickled), seconds_saved)
    unfinished = path if filesystem.is_remote(path) else f"{path}.{uuid.uuid4().hex[:8]}"
    with filesystem.open_output(unfinished) as stream:
        stream.write(header)
        stream.write(pickled)
    if unfinished != path:
        os.replace(unfinished, path)


def read(path: str) -> Any:
    """Returns the manifest's value, or None if it is missing, damaged or from another release."""
    with suppress(OSError, CascadeError, struct.error):
        data = filesystem.read_bytes(path)
        checksum, _ = _HEADER.unpack_from(data)
        pickled = data[_HEADER.size :]
        if checksum == _checksum(pickled):
            return pickle.loads(pickled)
    return None


def seconds_saved(path: str) -> float:
    """Reads only the header, so that clean-up need not unpickle anything."""
    with suppress(OSError, CascadeError, struct.error):
        _, seconds = _HEADER.unpack(filesystem.read_range(path, 0, _HEADER.size))
        return float(seconds)
    return 0
