"""Lossless widening: the one rule by which keys, merged pipes, a source's files and an asset's partitions agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import itemgetter
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Object, Schema, contains, inner_types
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError

_SIGNED: dict[int, pl.DataType] = {8: pl.Int8(), 16: pl.Int16(), 32: pl.Int32(), 64: pl.Int64(), 128: pl.Int128()}
_TEXT = (pl.String, pl.Categorical, pl.Enum)
_UNITS = ("ms", "us", "ns")


def conformed(values: pl.Expr, source: Any, target: Any) -> pl.Expr:
    """Casts the values to a wider type. A struct's fields go by name, at any depth, and those it lacks are null."""
    if source == target:
        return values
    if isinstance(source, pl.Struct) and isinstance(target, pl.Struct):
        present, fields = source.to_schema(), []
        for name, dtype in target.to_schema().items():
            field = conformed(values.struct[name], present[name], dtype) if name in present else pl.lit(None, dtype)
            fields.append(field.alias(name))
        return pl.when(values.is_not_null()).then(pl.struct(fields))
    if isinstance(source, pl.List | pl.Array) and isinstance(target, pl.List | pl.Array) and source.inner.is_nested():
        lists = values if isinstance(source, pl.List) else values.arr.to_list()
        values = lists.list.eval(conformed(pl.element(), source.inner, target.inner))
    return values.cast(target)


def common_type(name: str, types: Sequence[pl.DataType]) -> pl.DataType:
    """Returns the type that holds every value of all the types exactly, and raises if there is none."""
    common: pl.DataType | None = reduce(_widen, types)
    if common is None:
        listed = " and ".join(dict.fromkeys(map(str, types)))
        raise CascadeError(f"column {name!r} comes as {listed}, and no type holds both without loss; cast one first")
    return common


def may_hold(stored: pl.DataType, new: pl.DataType) -> bool:
    """Returns whether values of the new type can go in a column of the stored one, if they are small enough."""
    return _widen(stored, new) is not None or (stored.is_numeric() and new.is_numeric())


def _widen(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return None
    if left == right or right == pl.Null:
        return left
    if left == pl.Null:
        return right
    if isinstance(left, _TEXT) and isinstance(right, _TEXT):
        return pl.String()
    if left.is_numeric() and right.is_numeric():
        return _widen_numbers(left, right)
    if (
        isinstance(left, pl.Datetime)
        and isinstance(right, pl.Datetime)
        and (left.time_zone is None) == (right.time_zone is None)
    ):
        unit = max(left.time_unit, right.time_unit, key=_UNITS.index)
        return pl.Datetime(unit, left.time_zone if left.time_zone == right.time_zone else "UTC")
    if isinstance(left, pl.Duration) and isinstance(right, pl.Duration):
        return pl.Duration(max(left.time_unit, right.time_unit, key=_UNITS.index))
    if isinstance(left, pl.List | pl.Array) and isinstance(right, pl.List | pl.Array):
        inner = _widen(left.inner, right.inner)
        return None if inner is None else pl.List(inner)
    if isinstance(left, pl.Map) and isinstance(right, pl.Map) and not (left.value.is_nested() or left.key.is_nested()):
        key, value = _widen(left.key, right.key), _widen(left.value, right.value)
        return None if key is None or value is None else pl.Map(key, value)
    if isinstance(left, pl.Struct) and isinstance(right, pl.Struct) and Object not in (left, right):
        ours, theirs = left.to_schema(), right.to_schema()
        fields = {name: _widen(ours.get(name, pl.Null()), theirs.get(name, pl.Null())) for name in {**ours, **theirs}}
        return None if any(dtype is None for dtype in fields.values()) else pl.Struct(fields)
    return None


def _bits(dtype: pl.DataType) -> int:
    return int("".join(filter(str.isdigit, str(dtype))))


def _widen_numbers(left: Any, right: Any) -> pl.DataType | None:
    if left.is_float() or right.is_float():
        if left.is_float() and right.is_float():
            return max(left, right, key=_bits)  # type: ignore[no-any-return]
        other = right if left.is_float() else left
        return pl.Float64() if other.is_integer() and _bits(other) <= 32 else None
    if left.is_integer() and right.is_integer():
        if left.is_signed_integer() == right.is_signed_integer():
            return max(left, right, key=_bits)  # type: ignore[no-any-return]
        bits = max(_bits(dtype) * (2 if dtype.is_unsigned_integer() else 1) for dtype in (left, right))
        if bits <= 64:  # past that a decimal serves, which Parquet can store
            return _SIGNED[bits]
    digits = max(map(_whole_digits, (left, right)))
    scale = max(dtype.scale if dtype.is_decimal() else 0 for dtype in (left, right))
    return pl.Decimal(digits + scale, scale) if digits + scale <= 38 else None


def _whole_digits(dtype: Any) -> int:
    """Returns the most digits that a decimal or an integer has before the point."""
    return int(dtype.precision - dtype.scale) if dtype.is_decimal() else len(str(2 ** _bits(dtype)))


def unite(schemas: Sequence[tuple[str, Schema, bool]], declared: Schema) -> tuple[Schema, dict[str, str]]:
    """Returns the columns of several tables, each given as its name, its schema and whether it has rows.

    Also returns, for each column whose types have none in common, the cause; its type is then Null. A table without
    rows gives a column's type only if no other does.
    """
    united: Schema = {}
    first_table_with: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for table, schema, has_rows in sorted(schemas, key=itemgetter(2), reverse=True):
        for name, dtype in schema.items():
            before = united.setdefault(name, pl.Null())
            if name in declared or name in conflicts or before == dtype or (before != pl.Null and not has_rows):
                continue
            if before == pl.Null:
                first_table_with[name] = table
            if (wider := _widen(before, dtype)) is None:
                conflicts[name] = (
                    f"{first_table_with[name]} and {table} disagree: column {name!r} is {before} in one and "
                    f"{dtype} in the other, and no type holds both without loss; give its type in schema="
                )
            united[name] = pl.Null() if wider is None else wider
    return united | declared, conflicts


def where_absent(tables: Sequence[tuple[str, Schema, bool]], columns: Iterable[str], noun: str) -> dict[str, str]:
    """Describes, for each column that some of the tables with rows lack, how many do and one of them."""
    filled = [(table, schema) for table, schema, has_rows in tables if has_rows]
    lacking = {name: [table for table, schema in filled if name not in schema] for name in columns}
    return {
        name: f"{len(without):,} of {len(filled):,} {noun}, such as {without[0]}"
        for name, without in lacking.items()
        if without
    }


def in_schema(frame: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """Returns the rows with just these columns and types. A column that they lack is null. No value may change."""
    if frame.columns == list(schema) and frame.dtypes == list(schema.values()):
        return frame
    return pl.DataFrame(
        [
            _cast_exactly(frame[name], dtype) if name in frame else pl.Series(name, dtype=dtype).clear(frame.height)
            for name, dtype in schema.items()
        ]
    )


def _cast_exactly(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Casts the column, and raises if a value changes. Unless the type is wider, a round trip must show that."""
    if column.dtype == dtype:
        return column
    values, is_wider = pl.col("values"), _widen(column.dtype, dtype) == dtype
    with suppress(*LIBRARY_ERRORS):
        converted = column.to_frame("values").select(conformed(values, column.dtype, dtype).alias("values"))
        if is_wider and not contains(dtype, lambda leaf: leaf.is_temporal()):
            return converted.to_series().alias(column.name)
        round_trip = converted.select(conformed(values, dtype, column.dtype)).to_series()
        if round_trip.equals(column) and _is_same_kind(column.dtype, dtype):
            return converted.to_series().alias(column.name)
    hint = "" if is_wider else " as it is stored; convert it in with_columns()"
    raise CascadeError(f"column {column.name!r} is {column.dtype}, and has a value that {dtype} cannot hold{hint}")


def _is_same_kind(left: Any, right: Any) -> bool:
    """A cast between times and numbers, or between local and zoned times, would have to guess what is meant."""
    if left.is_nested() and right.is_nested():
        if isinstance(left, pl.Struct) and isinstance(right, pl.Struct):
            return all(
                _is_same_kind(dtype, right.to_schema().get(name, dtype)) for name, dtype in left.to_schema().items()
            )
        return all(map(_is_same_kind, inner_types(left), inner_types(right)))
    if pl.Null in (left, right) or isinstance(left, _TEXT) or isinstance(right, _TEXT):
        return True
    is_zoned = [isinstance(dtype, pl.Datetime) and bool(dtype.time_zone) for dtype in (left, right)]
    return bool(left.is_temporal() == right.is_temporal() and is_zoned[0] == is_zoned[1])
