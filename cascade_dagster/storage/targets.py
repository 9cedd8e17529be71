"""Where and how an output is stored."""

from __future__ import annotations

from dataclasses import dataclass, field

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, contains, require_columns
from cascade_dagster.storage import buckets, folders
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.formats.parquet import Parquet
from cascade_dagster.storage.manifests import Buckets, Manifest, encode_schema


@dataclass(frozen=True)
class Target:
    """Without a path, the output goes under the engine's storage."""

    path: str | None = None
    format: WritableFormat = field(default_factory=Parquet)
    mode: str = "replace"
    partition_by: tuple[str, ...] = ()
    buckets: Buckets | None = None

    @property
    def reads_back(self) -> bool:
        """Whether reading the output gives exactly the rows that a run wrote, in their order."""
        return self == Target(self.path)

    def check(self, schema: Schema) -> None:
        require_columns(schema, self.partition_by)
        if len(self.partition_by) == len(schema):
            raise CascadeError("partition_by takes every column, which leaves none for the files")
        for name in self.partition_by:
            folders.check_type(name, schema[name])
        if self.buckets:
            require_columns(schema, [self.buckets.column])
            buckets.check_type(self.buckets.column, schema[self.buckets.column])
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf in (pl.Int128, pl.UInt128)):
                raise CascadeError(f"few readers can open 128-bit integers; cast column {name!r} to pl.Decimal(38, 0)")
        self.format.check({name: dtype for name, dtype in schema.items() if name not in self.partition_by})

    def layout(self, schema: Schema) -> Manifest:
        return Manifest(
            file_format=self.format.name,
            format_options=self.format.options,
            arrow_schema=encode_schema(schema),
            partition_by=self.partition_by,
            buckets=self.buckets,
        )
