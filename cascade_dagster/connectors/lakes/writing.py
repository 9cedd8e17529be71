"""Writes rows as a table's data files. They lie in its folder, and count for nothing until a commit lists them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import MAXYEAR, MINYEAR
from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cascade_dagster.columns.frames import Schema, is_flat
from cascade_dagster.columns.keys import Keys, hash_keys
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.formats.parquet.writing import row_group_rows, write_flat
from cascade_dagster.connectors.lakes.base import PartitionField, TableLayout, WrittenFile
from cascade_dagster.connectors.lakes.owners import Names
from cascade_dagster.connectors.lakes.statistics import FileStatistics, ValueStatistics
from cascade_dagster.connectors.partitioned import COMPUTED_KEY, PartitioningWriter, peeked
from cascade_dagster.connectors.sinks import Summary

_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True)
class LakeWriter(PartitioningWriter):
    layout: TableLayout
    schema: Schema
    names: Names
    is_serial = False

    @property
    def deciding_settings(self) -> object:
        layout = self.layout
        return layout.folder, layout.schema.serialize().to_pybytes(), [field[:2] for field in layout.partition_by]

    @property
    def file_keys(self) -> Keys:
        columns = tuple(field.column for field in self.layout.partition_by if not field.transform)
        return columns if len(columns) == len(self.layout.partition_by) else (*columns, COMPUTED_KEY)

    def computed_key(self, rows: pl.DataFrame) -> pl.Series:
        fields = [field for field in self.layout.partition_by if field.transform]
        rows = in_schema(rows, {field.column: self.schema[field.column] for field in fields})
        keys = pl.DataFrame({field.name: self._partition_key(field, rows) for field in fields})
        return hash_keys(keys, tuple(keys.columns), 0)

    def write(self, frames: Iterable[pl.DataFrame], summarize: Callable[[pl.DataFrame], Summary]) -> list[WrittenFile]:
        parts = (part for frame in frames if frame.height for part in self._by_partition(self._checked(frame)))
        files = []
        for partition, of_file in groupby(parts, key=itemgetter(0)):
            files.append(self._write(peeked(rows for _, rows in of_file), partition, summarize))
        return files

    def _checked(self, frame: pl.DataFrame) -> pl.DataFrame:
        rows = in_schema(frame, self.schema)
        for field in self.layout.schema:
            if not field.nullable and rows[field.name].has_nulls():
                raise CascadeError(f"the table allows no null in column {field.name!r}, and a new row has one")
        return rows

    def _by_partition(self, rows: pl.DataFrame) -> Iterator[tuple[tuple[Any, ...], pl.DataFrame]]:
        if not self.layout.partition_by:
            yield (), rows
            return
        keys = [
            self._partition_key(field, rows).alias(hidden(position))
            for position, field in enumerate(self.layout.partition_by)
        ]
        yield from rows.hstack(keys).partition_by([key.name for key in keys], as_dict=True, include_key=False).items()

    def _partition_key(self, field: PartitionField, rows: pl.DataFrame) -> pl.Series:
        values = rows[field.column]
        if field.transform:
            return pl.Series(field.transform(values.to_arrow().cast(self.layout.schema.field(field.column).type)))
        if values.dtype in (pl.Date, pl.Datetime):
            is_usual = values.dt.year().is_between(MINYEAR, MAXYEAR)
            if is_usual.sum() < values.count():
                raise CascadeError(f"the partition column {field.column!r} has a value outside the years 1 to 9999")
        return values

    def _write(
        self, frames: Iterable[pl.DataFrame], partition: tuple[Any, ...], summarize: Callable[[pl.DataFrame], Summary]
    ) -> WrittenFile:
        levels = map(_folder_name, self.layout.partition_by, partition)
        folder = "/".join([self.layout.folder, *levels])
        path = f"{folder}/{self.names.new()}"
        stored = pa.schema(field for field in self.layout.schema if field.name not in self.layout.omitted)
        values, hashes = ValueStatistics(), list[int | None]()

        def noted(rows: pl.DataFrame) -> pl.DataFrame:
            hashes.append(summarize(rows).row_hash)
            rows = rows.select(stored.names)
            values.add(rows)
            return rows

        filesystem.make_folder(folder)
        with filesystem.written_through(path) as destination:
            if isinstance(frames, Sequence) and _is_stored_as_it_is(frames[0].select(stored.names), stored):
                write_flat(noted(frames[0]), destination, stored)
            else:
                _write_converted(map(noted, frames), stored, destination)
        filesystem.start_sync(path)
        row_hash = None if None in hashes else sum(filter(None, hashes)) % 2**64
        with filesystem.open_input(path) as stream:
            statistics = FileStatistics.of(values, pq.read_metadata(stream))
            return WrittenFile(path, stream.size(), values.rows, partition, row_hash, statistics)


def _is_stored_as_it_is(rows: pl.DataFrame, stored: pa.Schema) -> bool:
    type_pairs = zip(rows.clear().to_arrow().schema.types, stored.types, strict=True)
    return is_flat(rows.schema) and all(given == wanted or wanted in _TEXT for given, wanted in type_pairs)


def _write_converted(frames: Iterable[pl.DataFrame], stored: pa.Schema, destination: Any) -> None:
    with pq.ParquetWriter(destination, stored, compression="snappy", store_decimal_as_integer=True) as writer:
        for rows in frames:
            for group in rows.iter_slices(row_group_rows(rows)):
                columns = map(_as_type, (column.to_arrow() for column in group.rechunk()), stored.types)
                writer.write_table(pa.Table.from_arrays(list(columns), schema=stored))


def _folder_name(field: PartitionField, value: Any) -> str:
    """It is only a label, since the log has the value. Readers differ in how they undo escapes, so it has none."""
    texts = field.name, "__HIVE_DEFAULT_PARTITION__" if value is None else str(value)
    name = "=".join(re.sub(r"[^\w.-]", "_", text[:_MAX_LABEL_LENGTH], flags=re.ASCII) for text in texts)
    # A vacuum takes a folder that starts with one of these for hidden, and would never empty it.
    return f"column{name}" if name.startswith(("_", ".")) else name


def _as_type(values: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """A cast refuses a null in a required field even where its whole struct is null, so those are set aside for it."""
    if pa.types.is_struct(arrow_type):
        present = values.drop_null()
        fields = [_as_type(present.field(field.name), field.type) for field in arrow_type]
        for field, field_values in zip(arrow_type, fields, strict=True):
            if field_values.null_count and not field.nullable:
                raise CascadeError(f"the table allows no null in field {field.name!r}, and a new row has one")
        structs = pa.StructArray.from_arrays(fields, fields=list(arrow_type))
        choices = pa.concat_arrays([pa.array([None], arrow_type), structs])
        is_valid = values.is_valid().to_numpy(zero_copy_only=False)
        return choices.take(is_valid.cumsum() * is_valid)
    if pa.types.is_large_list(values.type):
        offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(values.value_lengths().fill_null(0))])
        values = pa.LargeListArray.from_arrays(
            offsets, _as_type(values.flatten(), arrow_type.value_type), mask=values.is_null()
        )
    return values.cast(arrow_type)
