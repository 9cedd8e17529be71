"""What makes two keys equal, and how rows are ordered. The shuffle, joins, Bloom filters and key sets all ask here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, contains, map_leaves
from cascade_dagster.plan.formulas import Formula

Keys = tuple[str, ...]
Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)

_SIGNED: dict[int, pl.DataType] = {8: pl.Int8(), 16: pl.Int16(), 32: pl.Int32(), 64: pl.Int64(), 128: pl.Int128()}
_TEXT = (pl.String, pl.Categorical, pl.Enum)
_UNITS = ("ms", "us", "ns")


@dataclass(frozen=True)
class SortKey:
    """A column to sort by. Nulls come first in either direction unless `nulls_last`, as in Polars."""

    column: str
    descending: bool = False
    nulls_last: bool = False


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


def common_type(name: str, types: Sequence[pl.DataType]) -> pl.DataType:
    """The type that holds every value of all the types exactly."""
    common: pl.DataType | None = reduce(_widen, types)
    if common is None:
        listed = " and ".join(dict.fromkeys(map(str, types)))
        raise CascadeError(f"column {name!r} comes as {listed}, and no type holds both without loss; cast one first")
    return common


def _widen(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return None
    if a == b or b == pl.Null:
        return a
    if a == pl.Null:
        return b
    if isinstance(a, _TEXT) and isinstance(b, _TEXT):
        return pl.String()
    if a.is_numeric() and b.is_numeric():
        return _widen_numbers(a, b)
    if isinstance(a, pl.Datetime) and isinstance(b, pl.Datetime) and (a.time_zone is None) == (b.time_zone is None):
        unit = max(a.time_unit, b.time_unit, key=_UNITS.index)
        return pl.Datetime(unit, a.time_zone if a.time_zone == b.time_zone else "UTC")
    if isinstance(a, pl.Duration) and isinstance(b, pl.Duration):
        return pl.Duration(max(a.time_unit, b.time_unit, key=_UNITS.index))
    if isinstance(a, pl.List | pl.Array) and isinstance(b, pl.List | pl.Array):
        inner = _widen(a.inner, b.inner)
        return None if inner is None else pl.List(inner)
    if isinstance(a, pl.Struct) and isinstance(b, pl.Struct) and list(a.to_schema()) == list(b.to_schema()):
        fields = {x.name: _widen(x.dtype, y.dtype) for x, y in zip(a.fields, b.fields, strict=True)}
        return None if any(dtype is None for dtype in fields.values()) else pl.Struct(fields)
    return None


def _bits(dtype: pl.DataType) -> int:
    return int("".join(filter(str.isdigit, str(dtype))))


def _widen_numbers(a: Any, b: Any) -> pl.DataType | None:
    if a.is_float() or b.is_float():
        if a.is_float() and b.is_float():
            return max(a, b, key=_bits)  # type: ignore[no-any-return]
        other = b if a.is_float() else a
        return pl.Float64() if other.is_integer() and _bits(other) <= 32 else None
    if a.is_integer() and b.is_integer():
        if a.is_signed_integer() == b.is_signed_integer():
            return max(a, b, key=_bits)  # type: ignore[no-any-return]
        bits = max(_bits(dtype) * (2 if dtype.is_unsigned_integer() else 1) for dtype in (a, b))
        if bits <= 64:  # past that a decimal serves, which Parquet can store
            return _SIGNED[bits]
    whole = max(t.precision - t.scale if t.is_decimal() else len(str(2 ** _bits(t))) for t in (a, b))
    scale = max(getattr(dtype, "scale", 0) for dtype in (a, b))
    return pl.Decimal(whole + scale, scale) if whole + scale <= 38 else None


def widened(column: str, source: pl.DataType, target: pl.DataType, alias: str) -> Formula:
    """The projection that gives a column its common type. A finer time unit has a shorter range, so it may refuse."""
    if source == target:
        return Formula(pl.col(column).alias(alias))
    return Formula(pl.col(column).cast(target).alias(alias), lossless=not contains(target, lambda t: t.is_temporal()))


def equal_means_identical(dtype: pl.DataType) -> bool:
    """False where a condition could tell equal keys apart, as `1 / x` does 0.0 and -0.0."""
    return not contains(dtype, lambda leaf: leaf.is_float())


def canonical(key: pl.Expr, dtype: Any) -> pl.Expr:
    """One spelling for equal keys, so that a group's key does not depend on which of its rows came first."""
    if equal_means_identical(dtype):
        return key
    if isinstance(dtype, pl.List):
        return key.list.eval(canonical(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Array):
        return key.arr.eval(canonical(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Struct):
        return key.struct.with_fields(canonical(pl.field(f.name), f.dtype).alias(f.name) for f in dtype.fields)
    return pl.when(key == 0).then(key.abs()).otherwise(key) if dtype.is_float() else key


def hashable(column: str, dtype: pl.DataType) -> pl.Expr:
    """Inside a list, Polars hashes a category by its code, which depends on what the process has seen."""
    as_text = map_leaves(dtype, lambda leaf: pl.String() if leaf == pl.Categorical else leaf)
    return pl.col(column).cast(as_text) if dtype.is_nested() and as_text != dtype else pl.col(column)


def hash_keys(frame: pl.DataFrame, keys: Keys, seed: int) -> pl.Series:
    """A hash that is equal for equal keys of one type, in every process that runs this Polars build."""
    columns = (hashable(key, frame[key].dtype).alias(str(index)) for index, key in enumerate(keys))
    return frame.select(columns).hash_rows(seed)


def with_keys(frame: pl.DataFrame, keys: Keys, among: pl.DataFrame, *, present: bool = True) -> pl.DataFrame:
    """The rows whose key is (or is not) a row of `among`, nulls included."""
    how: Any = "semi" if present else "anti"
    return frame.join(among, left_on=keys, right_on=among.columns, how=how, nulls_equal=True)


def key_schema(schemas: Sequence[Schema], keys: Sequence[Keys]) -> Schema:
    """The common type of each key, under the first input's name for it."""
    return {
        names[0]: common_type(names[0], [schema[name] for schema, name in zip(schemas, names, strict=True)])
        for names in zip(*keys, strict=True)
    }
