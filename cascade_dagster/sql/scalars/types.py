"""DuckDB's rules for types, on the Polars types that stand for its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import map_leaves
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.values import Value

MAX_DIGITS = 38

NAMED_TYPES: dict[str, Any] = {
    "BOOLEAN": v.BOOLEAN,
    "TINYINT": pl.Int8(),
    "UTINYINT": pl.UInt8(),
    "SMALLINT": pl.Int16(),
    "USMALLINT": pl.UInt16(),
    "INTEGER": v.INTEGER,
    "UINTEGER": pl.UInt32(),
    "BIGINT": v.BIGINT,
    "UBIGINT": pl.UInt64(),
    "HUGEINT": v.HUGEINT,
    "FLOAT": pl.Float32(),
    "DOUBLE": v.DOUBLE,
    "VARCHAR": v.TEXT,
    "DATE": v.DATE,
    "TIME": pl.Time(),
    "TIMESTAMP": v.TIMESTAMP,
    "TIMESTAMPTZ": v.TIMESTAMPTZ,
    "INTERVAL": v.INTERVAL,
    "NULL": v.NULL,
}

INTEGER_RANGES: dict[Any, range] = {
    pl.Int8(): range(-(2**7), 2**7),
    pl.UInt8(): range(2**8),
    pl.Int16(): range(-(2**15), 2**15),
    pl.UInt16(): range(2**16),
    pl.Int32(): range(-(2**31), 2**31),
    pl.UInt32(): range(2**32),
    pl.Int64(): range(-(2**63), 2**63),
    pl.UInt64(): range(2**64),
    pl.Int128(): range(-(2**127), 2**127),
}
"""The narrowest comes first."""


def type_name(dtype: Any) -> str:
    if isinstance(dtype, pl.Decimal):
        return f"DECIMAL({dtype.precision}, {dtype.scale})"
    if isinstance(dtype, pl.List):
        return f"{type_name(dtype.inner)}[]"
    return next((name for name, named in NAMED_TYPES.items() if named == dtype), str(dtype))


def read_as(dtype: Any) -> Any:
    """Returns the type that an input's column has in SQL."""

    def of_leaf(leaf: Any) -> Any:
        if leaf in (pl.Categorical, pl.Enum):
            return v.TEXT
        if isinstance(leaf, pl.Datetime):
            return pl.Datetime("ns" if leaf.time_unit == "ns" else "us", leaf.time_zone and "UTC")
        return v.INTERVAL if leaf == pl.Duration("ms") else leaf

    return pl.List(read_as(dtype.inner)) if isinstance(dtype, pl.Array) else map_leaves(dtype, of_leaf)


def stored_as(dtype: Any) -> Any:
    """Returns the type that a result's column has outside SQL. Parquet has no HUGEINT."""
    stand_ins: dict[Any, Any] = {v.HUGEINT: pl.Decimal(MAX_DIGITS, 0), v.NULL: v.INTEGER}
    return map_leaves(dtype, lambda leaf: stand_ins.get(leaf, leaf))


def holds_all(wide: Any, narrow: Any) -> bool:
    """Whether one integer type has every value of another."""
    inner, outer = INTEGER_RANGES[narrow], INTEGER_RANGES[wide]
    return outer.start <= inner.start and inner.stop <= outer.stop


def as_decimal(dtype: Any) -> pl.Decimal:
    """Returns the decimal type for the values of an integer or decimal type."""
    if isinstance(dtype, pl.Decimal):
        return dtype
    return pl.Decimal(min(len(str(INTEGER_RANGES[dtype].stop)), MAX_DIGITS), 0)


def whole_digits(dtype: Any) -> int:
    decimal = as_decimal(dtype)
    return decimal.precision - decimal.scale


def is_moment(dtype: Any) -> bool:
    return dtype in (pl.Date, pl.Datetime)


def has_nanoseconds(dtype: Any) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_unit == "ns"


def common_type(values: Sequence[Value]) -> Any:
    """Returns the type in which the values meet, as the branches of a CASE or the sides of a comparison do."""
    dtype = reduce(_wider, (value.dtype for value in values if not value.is_literal), v.NULL)
    literals = [value for value in values if value.is_literal]
    for literal in literals:
        is_held = dtype in INTEGER_RANGES and literal.dtype != v.TEXT and literal.constant("") in INTEGER_RANGES[dtype]
        if literal.dtype != v.TEXT and not is_held:
            dtype = _wider(dtype, literal.dtype)
    return v.TEXT if literals and dtype == v.NULL else dtype


def _wider(left: Any, right: Any) -> Any:
    if left == right or right == v.NULL:
        return left
    if left == v.NULL:
        return right
    if left.is_numeric() and right.is_numeric():
        return _wider_number(left, right)
    if v.BOOLEAN in (left, right) and (left.is_integer() or right.is_integer()):
        return right if left == v.BOOLEAN else left
    if is_moment(left) and is_moment(right):
        times = [dtype for dtype in (left, right) if dtype != v.DATE]
        zone = "UTC" if any(dtype.time_zone for dtype in times) else None
        return pl.Datetime("ns" if any(map(has_nanoseconds, times)) else "us", zone)
    if left == pl.List and right == pl.List:
        return pl.List(_wider(left.inner, right.inner))
    if left == pl.Struct and right == pl.Struct and list(left.to_schema()) == list(right.to_schema()):
        return pl.Struct({field.name: _wider(field.dtype, right.to_schema()[field.name]) for field in left.fields})
    raise CascadeError(f"{type_name(left)} and {type_name(right)} have no common type; cast one to the other's")


def _wider_number(left: Any, right: Any) -> Any:
    if left.is_float() or right.is_float():
        return v.DOUBLE if v.DOUBLE in (left, right) else pl.Float32()
    if left.is_integer() and right.is_integer():
        return next(dtype for dtype in INTEGER_RANGES if holds_all(dtype, left) and holds_all(dtype, right))
    digits = max(whole_digits(left), whole_digits(right))
    scale = max(as_decimal(left).scale, as_decimal(right).scale)
    if left.is_decimal() and right.is_decimal():  # DuckDB gives up digits after the point for those before it.
        scale = min(scale, MAX_DIGITS - digits)
    return pl.Decimal(min(digits + scale, MAX_DIGITS), scale)
