"""What makes two keys equal, and how rows are ordered. The shuffle, joins, Bloom filters and key sets all ask here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import polars as pl

from cascade_dagster.columns.frames import Schema, contains, map_leaves
from cascade_dagster.columns.widening import common_type

Keys = tuple[str, ...]
Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


@dataclass(frozen=True)
class SortKey:
    """A column to sort by. Nulls come first in either direction unless `nulls_last`, as in Polars."""

    column: str
    descending: bool = False
    nulls_last: bool = False

    def reversed(self) -> SortKey:
        return SortKey(self.column, not self.descending, not self.nulls_last)


Order = tuple[SortKey, ...]


def columns_of(order: Order) -> Keys:
    return tuple(dict.fromkeys(key.column for key in order))


def sort(frame: Frame, order: Order) -> Frame:
    # A column that comes twice settles nothing the second time.
    distinct = [next(key for key in order if key.column == column) for column in columns_of(order)]
    if not distinct:
        return frame
    return frame.sort(
        [key.column for key in distinct],
        descending=[key.descending for key in distinct],
        nulls_last=[key.nulls_last for key in distinct],
    )


def equal_means_identical(dtype: pl.DataType) -> bool:
    """Returns False where an expression could tell equal keys apart, as `1 / x` does 0.0 and -0.0."""
    return not contains(dtype, lambda leaf: leaf.is_float())


def canonical(key: pl.Expr, dtype: Any) -> pl.Expr:
    """Returns one form for equal keys, so that a group's key does not depend on which of its rows came first."""
    if equal_means_identical(dtype):
        return key
    if isinstance(dtype, pl.List):
        return key.list.eval(canonical(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Array):
        return key.arr.eval(canonical(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Struct):
        fields = (canonical(pl.field(field.name), field.dtype).alias(field.name) for field in dtype.fields)
        return key.struct.with_fields(fields)
    return pl.when(key == 0).then(key.abs()).otherwise(key) if dtype.is_float() else key


def hashable(column: str, dtype: pl.DataType) -> pl.Expr:
    """Inside a list, Polars hashes a category by its code, which depends on what the process has seen."""
    as_text = map_leaves(dtype, lambda leaf: pl.String() if leaf == pl.Categorical else leaf)
    return pl.col(column).cast(as_text) if dtype.is_nested() and as_text != dtype else pl.col(column)


def hash_keys(frame: pl.DataFrame, keys: Keys, seed: int) -> pl.Series:
    """Returns a hash that is equal for equal keys of one type, in every process that runs this Polars build."""
    columns = (hashable(key, frame[key].dtype).alias(str(index)) for index, key in enumerate(keys))
    return frame.select(columns).hash_rows(seed)


def telling_values(schema: Schema) -> list[pl.Expr]:
    """Returns values that are all equal for two rows only if no stage could tell those rows apart.

    Rows are compared by these, or by their hashes. They are named by their positions.
    """

    def told_apart(name: str, dtype: pl.DataType) -> pl.Expr:
        def as_text(leaf: pl.DataType) -> pl.DataType:
            return pl.String() if leaf == pl.Categorical or (leaf.is_float() and dtype.is_nested()) else leaf

        return pl.col(name).cast(map_leaves(dtype, as_text))

    # A hash takes -0.0 for 0.0. Their texts differ, and so do their reciprocals.
    values = [told_apart(name, dtype) for name, dtype in schema.items()]
    values += (1 / pl.col(name) < 0 for name, dtype in schema.items() if dtype.is_float())
    return [value.alias(str(position)) for position, value in enumerate(values)]


def with_keys(frame: pl.DataFrame, keys: Keys, among: pl.DataFrame, *, present: bool = True) -> pl.DataFrame:
    """Returns the rows whose key is a row of `among`, or without `present`, is not. Nulls match each other."""
    how: Any = "semi" if present else "anti"
    return frame.join(among, left_on=keys, right_on=among.columns, how=how, nulls_equal=True)


def key_schema(schemas: Sequence[Schema], keys: Sequence[Keys]) -> Schema:
    """Returns the common type of each key, under the first input's name for it."""
    return {
        names[0]: common_type(names[0], [schema[name] for schema, name in zip(schemas, names, strict=True)])
        for names in zip(*keys, strict=True)
    }
