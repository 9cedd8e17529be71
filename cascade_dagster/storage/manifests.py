"""The record of one version of an output. docs/storage.md describes the stored format."""

from __future__ import annotations

import os

import msgspec
import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, empty, serialized
from cascade_dagster.storage import files

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DATA = "data"


class StoredFile(msgspec.Struct, frozen=True):
    path: str
    rows: int
    bucket: int | None = None
    partition_key: str | None = None
    written_by: str = ""
    row_hash: int | None = None


class Buckets(msgspec.Struct, frozen=True):
    column: str
    count: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    file_format: str
    format_options: dict[str, str | bool] = {}
    arrow_schema: bytes
    partition_by: tuple[str, ...] = ()
    buckets: Buckets | None = None
    tokens: dict[int, str] = {}
    files: tuple[StoredFile, ...] = ()

    @property
    def schema(self) -> Schema:
        return dict(pl.read_ipc_stream(self.arrow_schema).schema)

    def files_by_path(self, version: str) -> dict[str, StoredFile]:
        """Each file under its full path in the version's folder."""
        return {f"{version}/{DATA}/{file.path}": file for file in self.files}


class _Versioned(msgspec.Struct):
    format_version: int


def encode_schema(schema: Schema) -> bytes:
    return serialized(empty(schema))


def read_manifest(version: str) -> Manifest:
    path = f"{version}/{MANIFEST}"
    try:
        text = files.read_bytes(path)
        found = msgspec.json.decode(text, type=_Versioned).format_version
        if found > FORMAT_VERSION:
            raise CascadeError(f"{path} has format version {found}, which needs a later release of cascade_dagster")
        return msgspec.json.decode(text, type=Manifest)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise CascadeError(f"the manifest {path} is missing or damaged: {error}") from None


def write_manifest(version: str, manifest: Manifest) -> None:
    files.make_folder(f"{version}/{DATA}")
    files.write_bytes(f"{version}/{MANIFEST}", msgspec.json.format(msgspec.json.encode(manifest)))
    files.sync(f"{version}/{MANIFEST}")


def version_holding(path: str) -> str | None:
    """The version folder, if this resolved path is the data of a stored output or lies within it."""
    while (parent := os.path.dirname(path)) and parent != path:
        if os.path.basename(path) == DATA and os.path.dirname(parent).endswith(".versions"):
            return parent
        path = parent
    return None
