"""Reads a stored output, in whichever format it was written."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.frames import MIB, Batches, concat
from cascade_dagster.storage import pointers
from cascade_dagster.storage.datasets import Dataset, MissingError, open_dataset
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.manifests import DATA, Manifest, StoredFile, read_manifest, version_holding

_BATCH_BYTES = 16 * MIB


@dataclass(frozen=True)
class Stored:
    """An output's path, or that of one version's data. With `partition_keys`, only the rows written for those."""

    path: str
    partition_keys: Collection[str] | None = None

    def _version(self) -> str:
        version = pointers.current_version(self.path) or version_holding(self.path)
        if version is None:
            raise MissingError(f"there is no stored output at {self.path}; run the flow that writes it first")
        return version

    def resolved(self) -> Stored:
        """The version that is current now, which stays whole when the output is replaced."""
        return Stored(f"{self._version()}/{DATA}", self.partition_keys)

    def files_in(self, manifest: Manifest) -> list[StoredFile]:
        keys = self.partition_keys
        return [file for file in manifest.files if keys is None or file.partition_key in (None, *keys)]

    def rows(self) -> int:
        return sum(file.rows for file in self.files_in(read_manifest(self._version())))

    def open(self) -> Dataset:
        version = self._version()
        manifest = read_manifest(version)
        format = WritableFormat.by_name[manifest.file_format].for_stored(manifest)
        return replace(open_dataset([f"{version}/{DATA}"], format, self.partition_keys), schema=manifest.schema)

    def read(self, columns: Collection[str] | None = None) -> pl.DataFrame:
        dataset = self.open()
        schema = {name: dataset.schema[name] for name in columns or dataset.schema}
        return concat(list(read_all(dataset, list(schema), _BATCH_BYTES)), schema)


def read_all(dataset: Dataset, columns: list[str], batch_bytes: int) -> Batches:
    for split in dataset.splits(columns, batch_bytes)[0]:
        yield from split.read(batch_bytes)
