"""A table's Parquet file as the table means it: under the columns' present names and types, less its deleted rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Batches, Schema, Size, inner_types
from cascade_dagster.columns.widening import conformed
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds, Format, FormatSplit, MayMatch, Reject
from cascade_dagster.connectors.formats.parquet.footer import Footer
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.lakes.base import DataFile, Field
from cascade_dagster.connectors.manifests import Manifest

_ID = b"PARQUET:field_id"
_ANY = hidden("any")


class _Projection(NamedTuple):
    """How a column of a file, or a part of one, becomes the table's.

    `source` and `stored` are its name and type in the file. Where something inside it differs, `parts` has an entry
    for each inner type of the table's `dtype`, and None for a field that the file lacks.
    """

    source: str
    stored: Any
    dtype: Any
    parts: tuple[_Projection | None, ...] = ()

    @property
    def is_exact(self) -> bool:
        return self.stored == self.dtype and not self.parts

    def apply(self, values: pl.Expr) -> pl.Expr:
        if not self.parts:
            return conformed(values, self.stored, self.dtype)
        if isinstance(self.dtype, pl.Struct):
            fields = (
                (part.apply(values.struct[part.source]) if part else pl.lit(None, field.dtype)).alias(field.name)
                for part, field in zip(self.parts, self.dtype.fields, strict=True)
            )
            return pl.when(values.is_not_null()).then(pl.struct(fields))
        parts = [part for part in self.parts if part]
        if isinstance(self.dtype, pl.Map):
            entry = pl.struct(part.apply(pl.element().struct[part.source]).alias(part.source) for part in parts)
            return values.map.entries().list.eval(entry).list.to_map()
        lists = values.arr.to_list() if isinstance(self.stored, pl.Array) else values
        return lists.list.eval(parts[0].apply(pl.element()))


def _matching(stored: pa.Field, fields: Sequence[Field]) -> Field | None:
    """Returns the table's field for a file's, or None if it has been dropped."""
    stored_id = (stored.metadata or {}).get(_ID)
    if stored_id and any(field.id is not None for field in fields):
        return next((field for field in fields if field.id == int(stored_id)), None)
    if not any(field.aliases for field in fields):
        raise CascadeError("it has no field ids, and the table has no name mapping")
    exact = (field for field in fields if stored.name in field.aliases)
    alike = (field for field in fields if field.id is None and stored.name.lower() in map(str.lower, field.aliases))
    return next(exact, None) or next(alike, None)


def _projection(source: str, stored: Any, arrow_type: pa.DataType, field: Field, dtype: Any) -> _Projection:
    """`arrow_type` is the file's type again, with the ids of its parts."""
    parts: list[_Projection | None]
    if isinstance(stored, pl.Struct) and isinstance(dtype, pl.Struct):
        names, matched = list(dtype.to_schema()), {}
        for part, arrow_field in zip(stored.fields, arrow_type, strict=True):
            if child := _matching(arrow_field, field.children):
                wanted = dtype.to_schema()[child.name]
                matched[child.name] = _projection(part.name, part.dtype, arrow_field.type, child, wanted)
        parts = [matched.get(name) for name in names]
    elif isinstance(stored, pl.Map) and isinstance(dtype, pl.Map):
        names, arrow_types = ["key", "value"], (arrow_type.key_type, arrow_type.item_type)
        parts = list(map(_projection, names, inner_types(stored), arrow_types, field.children, inner_types(dtype)))
    elif isinstance(stored, pl.List | pl.Array) and isinstance(dtype, pl.List):
        names = ["element"]
        parts = [_projection("element", stored.inner, arrow_type.value_type, field.children[0], dtype.inner)]
    else:
        return _Projection(source, stored, dtype)
    is_alike = all(part and part.is_exact and part.source == name for part, name in zip(parts, names, strict=True))
    return _Projection(source, stored, dtype, () if is_alike and stored == dtype else tuple(parts))


@dataclass(frozen=True)
class TableFiles(Format):
    """The format of one table's data files."""

    name = "parquet"
    keeps_types = True

    fields: tuple[Field, ...]
    schema: Schema
    by_path: Mapping[str, DataFile] = field(repr=False)

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> _File:
        try:
            footer = Footer.read(file, is_ours=False, has_index=False)
        except FileNotFoundError:
            raise CascadeError(
                f"the table lists the data file {file.path}, which is missing: it was deleted or moved, or this is an "
                "old version whose files a vacuum has removed"
            ) from None
        columns = {}
        for stored in footer.arrow_schema():
            if (match := _matching(stored, self.fields)) and stored.name in footer.schema:
                stored_type, dtype = footer.schema[stored.name], self.schema[match.name]
                columns[match.name] = _projection(stored.name, stored_type, stored.type, match, dtype)
        if not columns:  # The file still says how many rows there are.
            source = next(name for name, column in footer.columns.items() if not column.unreadable)
            columns[_ANY] = _Projection(source, footer.schema[source], footer.schema[source])
        return _File(footer, columns, self.by_path[file.path].deleted)

    def bounds(self, inspected: Any, column: str, splits: Sequence[Any]) -> Sequence[Bounds] | None:
        projection = inspected.columns[column]
        if not projection.is_exact:
            return None
        return Parquet().bounds(inspected.footer, projection.source, list(map(_stored_split, splits)))

    def check_fits(self, split: FormatSplit, memory_limit: float) -> None:
        Parquet().check_fits(_stored_split(split), memory_limit)


def _stored_split(split: FormatSplit) -> Any:
    return split.stored if isinstance(split, _Split) else split


@dataclass(frozen=True)
class _File:
    footer: Footer
    columns: Mapping[str, _Projection]
    deleted: bytes

    @property
    def schema(self) -> Schema:
        return {name: projection.dtype for name, projection in self.columns.items()}

    @property
    def rows(self) -> float:
        return self.footer.rows

    @property
    def tokens(self) -> dict[int, str]:
        return {}

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[FormatSplit]:
        wanted = {name: self.columns[name] for name in columns}
        exact = {column.source: name for name, column in wanted.items() if column.is_exact}

        def may_match_as_table(bounds: pl.DataFrame) -> pl.Series:
            assert may_match is not None
            renamed = [column.alias(exact[column.name]) for column in bounds if column.name in exact]
            return may_match(pl.DataFrame([pl.Series(_ANY, [None] * bounds.height), *renamed]))

        stored_names = [column.source for column in wanted.values()]
        splits = self.footer.splits(stored_names, split_bytes, may_match and may_match_as_table)
        is_as_stored = all(column.is_exact and column.source == name for name, column in wanted.items())
        if is_as_stored and not self.deleted:
            return splits
        return [_Split(split, wanted, self._deleted_in(split.first_row, int(split.size.rows))) for split in splits]

    def _deleted_in(self, first_row: int, rows: int) -> bytes:
        return self.deleted[first_row // 8 : (first_row + rows) // 8 + 1]


@dataclass(frozen=True)
class _Split:
    """A split whose columns need projecting, or that has deleted rows. `deleted` starts at its first row's byte."""

    stored: FormatSplit
    columns: Mapping[str, _Projection]
    deleted: bytes

    @property
    def size(self) -> Size:
        return self.stored.size

    @property
    def first_row(self) -> int | None:
        return self.stored.first_row

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        start, bits = (self.stored.first_row or 0) % 8, np.frombuffer(self.deleted, np.uint8)
        for rows in self.stored.read(batch_bytes, reject):
            remaining_bits, offset = bits[start // 8 :], start % 8
            start += rows.height
            if len(remaining_bits):
                rows = rows.filter(np.unpackbits(remaining_bits, count=offset + rows.height)[offset:] == 0)
            yield rows.select(column.apply(pl.col(column.source)).alias(name) for name, column in self.columns.items())
