"""PostgreSQL's types, and the SQL that reads each without loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import polars as pl
import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage.columns import as_in_sql

DIGITS = 38
_PLAIN: dict[str, pl.DataType] = {
    "bool": pl.Boolean(),
    "int2": pl.Int16(),
    "int4": pl.Int32(),
    "int8": pl.Int64(),
    "float4": pl.Float32(),
    "float8": pl.Float64(),
    "text": pl.String(),
    "bytea": pl.Binary(),
    "date": pl.Date(),
    "time": pl.Time(),
    "timestamp": pl.Datetime("us"),
    "timestamptz": pl.Datetime("us", "UTC"),
    "interval": pl.Duration("us"),
}
TEXTS = ("text", "varchar", "bpchar")
_READ_AS = {"oid": "int8", "money": "numeric", "varchar": "text"}
_TYPMOD_OFFSET = 4


def declared(name: str, dtype: Any) -> str:
    dtype = pl.Int16() if dtype == pl.Int8 else as_in_sql(dtype)
    if isinstance(dtype, pl.List) and not dtype.inner.is_nested():
        return f"{declared(name, dtype.inner)}[]"
    if isinstance(dtype, pl.Decimal):
        return f"numeric({dtype.precision}, {dtype.scale})"
    for kind in (kind for kind, own in _PLAIN.items() if own == dtype):
        return kind
    remedy = "convert it" if dtype != pl.Struct else "write it as JSON, with struct.json_encode()"
    raise CascadeError(f"PostgreSQL has no type for column {name!r}, which is {dtype}; {remedy}")


@dataclass(frozen=True)
class Kind:
    """A column's or its elements' type, by its short name. `digits` are a `numeric`'s precision and scale."""

    name: str
    is_array: bool = False
    digits: tuple[int, int] | None = None

    @classmethod
    def of(cls, field: pa.Field) -> Kind:
        name, typmod = (field.metadata.get(f"POSTGRESQL:{each}".encode(), b"").decode() for each in ("type", "typmod"))
        is_array = pa.types.is_list(field.type)
        name = name.removeprefix("_") if is_array else name
        if name != "numeric" or not typmod:
            return cls(name, is_array, (DIGITS, 2) if name == "money" else None)
        return cls(name, is_array).with_typmod(int(typmod))

    def with_typmod(self, typmod: int) -> Kind:
        if self.name != "numeric" or typmod < _TYPMOD_OFFSET:
            return self
        precision, scale = divmod(typmod - _TYPMOD_OFFSET, 1 << 16)
        return replace(self, digits=(min(precision, DIGITS), scale) if scale <= min(precision, DIGITS) else None)

    @property
    def read_as(self) -> str:
        name = _READ_AS.get(self.name, self.name)
        return name if name in (*_PLAIN, "numeric", "bpchar") else "text"

    @property
    def element(self) -> pl.DataType:
        if self.read_as == "numeric":
            return pl.Decimal(*self.digits or (DIGITS, 0))
        return _PLAIN.get(self.read_as, pl.String())

    @property
    def dtype(self) -> pl.DataType:
        return pl.List(self.element) if self.is_array else self.element

    @property
    def is_sent_as_it_is(self) -> bool:
        """Whether the binary form of its Arrow type is its own."""
        return self.name in _PLAIN or self.name == "numeric" or (self.name in TEXTS and not self.is_array)

    def selected(self, column: str) -> str:
        if self.name != "interval":
            casts = [self.read_as, *["text"] * (self.read_as == "numeric")]
            return column + "".join(f"::{each}{'[]' * self.is_array}" for each in casts)
        if not self.is_array:
            return f"(extract(epoch from {column}) * 1000000)::int8"
        each = f"ARRAY(SELECT {replace(self, is_array=False).selected('e')} FROM unnest({column}) e)"
        return f"CASE WHEN {column} IS NOT NULL THEN {each} END"

    def faults(self, column: str) -> dict[str, str]:
        """Conditions under which ADBC would give another value in silence, each with what the column then holds."""
        if self.is_array:
            own = replace(self, is_array=False).faults("e").items()
            found = {f"EXISTS (SELECT FROM unnest({column}) e WHERE {test})": what for test, what in own}
            return found | {f"array_ndims({column}) > 1": "an array of several dimensions"}
        if self.name == "interval":
            return {f"extract(month from {column}) <> 0 OR extract(year from {column}) <> 0": "an interval of months"}
        if self.name == "time":
            return {f"{column} = '24:00'": "the time 24:00"}
        if self.name not in ("date", "timestamp", "timestamptz"):
            return {}
        too_late = {f"{column} >= '294247-01-01'": "a time after the year 294246"} if self.name != "date" else {}
        return {f"NOT isfinite({column})": "infinity", **too_late}

    def scale(self, column: str) -> str:
        """An aggregate for the most decimal places of a `numeric`."""
        return f"max((SELECT max(scale(e)) FROM unnest({column}) e))" if self.is_array else f"max(scale({column}))"
