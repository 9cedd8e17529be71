"""A table's Parquet file as the table means it: under the columns' present names and types, less its deleted rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Batches, Schema, Size, inner_types
from cascade_dagster.hidden import hidden
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import Bounds, Format, MayMatch, Reject, Split
from cascade_dagster.storage.formats.parquet import Footer, Parquet
from cascade_dagster.storage.lakes.base import DataFile, Field
from cascade_dagster.storage.manifests import Manifest
from cascade_dagster.widening import conformed

_ID = b"PARQUET:field_id"
_ANY = hidden("any")


class _Column(NamedTuple):
    """The file's name for it; its type there, also with the table's names for its parts; and the table's type."""

    source: str
    stored: Any
    renamed: Any
    dtype: Any

    def values(self) -> pl.Expr:
        return conformed(_as_named(pl.col(self.source), self.stored, self.renamed), self.renamed, self.dtype)


def _matching(stored: pa.Field, fields: Sequence[Field]) -> Field | None:
    """None for one that has been dropped."""
    if (own := (stored.metadata or {}).get(_ID)) and any(each.id is not None for each in fields):
        return next((each for each in fields if each.id == int(own)), None)
    if not any(each.aliases for each in fields):
        raise CascadeError("it has no field ids, and the table has no name mapping")
    exact = (each for each in fields if stored.name in each.aliases)
    alike = (each for each in fields if each.id is None and stored.name.lower() in map(str.lower, each.aliases))
    return next(exact, None) or next(alike, None)


def _renamed(dtype: Any, kind: pa.DataType, own: Field) -> Any:
    if isinstance(dtype, pl.Struct):
        found = [(part, inner, _matching(inner, own.children)) for part, inner in zip(dtype.fields, kind, strict=True)]
        return pl.Struct(
            [
                pl.Field(match.name, _renamed(part.dtype, inner.type, match))
                if match
                else pl.Field(hidden(part.name), part.dtype)
                for part, inner, match in found
            ]
        )
    if isinstance(dtype, pl.Map):
        if list(map(_renamed, inner_types(dtype), (kind.key_type, kind.item_type), own.children)) != inner_types(dtype):
            raise CascadeError(f"a map in {own.name!r} has renamed or dropped fields, which is not supported")
        return dtype
    return pl.List(_renamed(dtype.inner, kind.value_type, own.children[0])) if isinstance(dtype, pl.List) else dtype


def _as_named(values: pl.Expr, stored: Any, renamed: Any) -> pl.Expr:
    if stored == renamed:
        return values
    if isinstance(stored, pl.List):
        return values.list.eval(_as_named(pl.element(), stored.inner, renamed.inner))
    pairs = zip(stored.fields, renamed.fields, strict=True)
    fields = (_as_named(values.struct[old.name], old.dtype, new.dtype).alias(new.name) for old, new in pairs)
    return pl.when(values.is_not_null()).then(pl.struct(fields))


@dataclass(frozen=True)
class TableFiles(Format):
    name = "parquet"
    keeps_types = True

    fields: tuple[Field, ...]
    schema: Schema
    by_path: Mapping[str, DataFile] = field(repr=False)

    def inspect(self, file: Entry, manifest: Manifest | None) -> _File:
        footer, columns = Parquet().inspect(file, None), {}
        for stored in footer.arrow_schema():
            if (own := _matching(stored, self.fields)) and (found := footer.columns.get(stored.name)):
                renamed = _renamed(found.dtype, stored.type, own)
                columns[own.name] = _Column(stored.name, found.dtype, renamed, self.schema[own.name])
        if not columns:  # it still says how many rows there are
            source = next(name for name, each in footer.columns.items() if not each.unreadable)
            columns[_ANY] = _Column(source, *[footer.schema[source]] * 3)
        return _File(footer, columns, self.by_path[file.path].deleted)

    def bounds(self, inspected: Any, column: str, splits: Sequence[Any]) -> Sequence[Bounds] | None:
        own, stored = inspected.columns[column], [getattr(each, "stored", each) for each in splits]
        return Parquet().bounds(inspected.footer, own.source, stored) if own.stored == own.dtype else None


@dataclass(frozen=True)
class _File:
    footer: Footer
    columns: Mapping[str, _Column]
    deleted: bytes

    @property
    def schema(self) -> Schema:
        return {name: each.dtype for name, each in self.columns.items()}

    @property
    def rows(self) -> float:
        return self.footer.rows

    @property
    def tokens(self) -> dict[int, str]:
        return {}

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[Split]:
        wanted = {name: self.columns[name] for name in columns}
        exact = {each.source: name for name, each in wanted.items() if each.stored == each.dtype}

        def by_own_names(bounds: pl.DataFrame) -> pl.Series:
            assert may_match is not None
            rows = pl.Series(_ANY, [None] * bounds.height)
            return may_match(
                pl.DataFrame([rows, *(each.alias(exact[each.name]) for each in bounds if each.name in exact)])
            )

        splits = self.footer.splits([each.source for each in wanted.values()], split_bytes, may_match and by_own_names)
        is_plain = all(each == (name, each.dtype, each.dtype, each.dtype) for name, each in wanted.items())
        if is_plain and not self.deleted:
            return splits
        spans = (slice(each.first_row // 8, (each.first_row + int(each.size.rows)) // 8 + 1) for each in splits)
        return [_Split(each, wanted, self.deleted[span]) for each, span in zip(splits, spans, strict=True)]


@dataclass(frozen=True)
class _Split:
    """`deleted` starts with the byte that has its first row."""

    stored: Split
    columns: Mapping[str, _Column]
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
            own, offset = bits[start // 8 :], start % 8
            start += rows.height
            if len(own):
                rows = rows.filter(np.unpackbits(own, count=offset + rows.height)[offset:] == 0)
            yield rows.select(each.values().alias(name) for name, each in self.columns.items())
