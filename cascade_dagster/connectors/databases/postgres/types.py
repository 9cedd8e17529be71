"""PostgreSQL's types, and the SQL that reads and writes each without loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import polars as pl
import pyarrow as pa

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.columns import as_in_sql
from cascade_dagster.connectors.databases.base import StoredColumn

MAX_DIGITS = 38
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
_READ_AS = {"oid": "int8", "money": "numeric", "varchar": "text", "bpchar": "text"}
"""As text, a `char(n)` loses its padding, which PostgreSQL ignores too when it compares."""
_FIXED_WIDTH_TEXTS = ("name", '"char"')
_TYPMOD_OFFSET = 4


def declared(name: str, dtype: Any) -> str:
    dtype = pl.Int16() if dtype == pl.Int8 else as_in_sql(dtype)
    if isinstance(dtype, pl.List) and not dtype.inner.is_nested():
        return f"{declared(name, dtype.inner)}[]"
    if isinstance(dtype, pl.Decimal):
        return f"numeric({dtype.precision}, {dtype.scale})"
    for type_name, plain in _PLAIN.items():
        if plain == dtype:
            return type_name
    remedy = "convert it" if dtype != pl.Struct else "write it as JSON, with struct.json_encode()"
    raise CascadeError(f"PostgreSQL has no type for column {name!r}, which is {dtype}; {remedy}")


@dataclass(frozen=True)
class Kind:
    """The type of a column or its elements, by its short name. `digits` are a `numeric`'s precision and scale."""

    name: str
    is_array: bool = False
    digits: tuple[int, int] | None = None
    has_measured_scale: bool = False
    """Whether the scale was found by an earlier run of the query, which may have given other values."""

    @classmethod
    def of(cls, field: pa.Field) -> Kind:
        name, typmod = (field.metadata.get(f"POSTGRESQL:{key}".encode(), b"").decode() for key in ("type", "typmod"))
        is_array = pa.types.is_list(field.type)
        name = name.removeprefix("_") if is_array else name
        if name != "numeric" or not typmod:
            return cls(name, is_array)
        return cls(name, is_array).with_typmod(int(typmod))

    def with_typmod(self, typmod: int) -> Kind:
        if self.name != "numeric" or typmod < _TYPMOD_OFFSET:
            return self
        precision, scale = divmod(typmod - _TYPMOD_OFFSET, 1 << 16)
        return replace(
            self, digits=(min(precision, MAX_DIGITS), scale) if scale <= min(precision, MAX_DIGITS) else None
        )

    @property
    def read_as(self) -> str:
        name = _READ_AS.get(self.name, self.name)
        return name if name in (*_PLAIN, "numeric") else "text"

    @property
    def element(self) -> pl.DataType:
        if self.read_as == "numeric":
            return pl.Decimal(*self.digits or (MAX_DIGITS, 0))
        return _PLAIN.get(self.read_as, pl.String())

    @property
    def dtype(self) -> pl.DataType:
        return pl.List(self.element) if self.is_array else self.element

    @property
    def is_sent_as_it_is(self) -> bool:
        """Whether the binary form of its Arrow type is its own."""
        return self.name in _PLAIN or self.name == "numeric" or (self.name in TEXTS and not self.is_array)

    def selected(self, column: str) -> str:
        """Returns SQL for the column in a form that ADBC reads exactly."""
        if self.name in (*_PLAIN, *_READ_AS, "numeric") and self.name != "interval":
            brackets = "[]" if self.is_array else ""
            cast = f"{column}::{self.read_as}{brackets}"
            return f"{cast}::text{brackets}" if self.read_as == "numeric" else cast
        if self.is_array:
            element = replace(self, is_array=False).selected("e")
            return f"CASE WHEN {column} IS NOT NULL THEN ARRAY(SELECT {element} FROM {_elements(column)}) END"
        if self.name == "interval":
            return f"(extract(epoch from {column}) * 1000000)::int8"
        # concat() spells a value as PostgreSQL shows it. A cast to text need not: that of inet adds a mask.
        return f"CASE WHEN num_nulls({column}) = 0 THEN concat({column}) END"

    def faults(self, column: str) -> dict[str, str]:
        """Returns the conditions under which ADBC would silently give another value, each with what is then held."""
        if self.is_array:
            of_elements = replace(self, is_array=False).faults("e").items()
            faults = {f"EXISTS (SELECT FROM {_elements(column)} WHERE {test})": held for test, held in of_elements}
            return faults | {f"array_ndims({column}) > 1": "an array of several dimensions"}
        if self.has_measured_scale and self.digits:
            return {f"scale({column}) > {self.digits[1]}": "a number whose decimal places vary from run to run"}
        if self.name == "interval":
            return {f"extract(month from {column}) <> 0 OR extract(year from {column}) <> 0": "an interval of months"}
        if self.name == "time":
            return {f"{column} = '24:00'": "the time 24:00"}
        if self.name not in ("date", "timestamp", "timestamptz"):
            return {}
        too_late = {f"{column} >= '294247-01-01'": "a time after the year 294246"} if self.name != "date" else {}
        return {f"NOT isfinite({column})": "infinity", **too_late}

    def scale(self, column: str) -> str:
        """Returns an SQL aggregate for the most decimal places of a `numeric`."""
        return f"max((SELECT max(scale(e)) FROM unnest({column}) e))" if self.is_array else f"max(scale({column}))"


def _elements(array: str) -> str:
    """Returns a table of the array's elements, as the column `e`. In FROM, unnest() would take a composite apart."""
    return f"(SELECT unnest({array}) AS e) elements"


@dataclass(frozen=True, kw_only=True)
class Column(StoredColumn):
    """A column of a table. `declared` is its type without any length or precision."""

    kind: Kind
    whole_type: str
    """Its type with its length or precision."""
    base_type: str
    """Its type without those, and with its domains unwrapped."""
    max_characters: int | None
    """The length of a `varchar(n)` or `char(n)`."""
    may_round: bool
    """Whether it has a length or precision that neither `dtype` nor `max_characters` stands for."""

    @classmethod
    def of(
        cls,
        kind: Kind,
        declared: str,
        whole_type: str,
        typmod: int,
        base_type: str,
        is_limited: bool,
        is_generated: bool,
        has_default: bool,
    ) -> Column:
        kind = kind.with_typmod(typmod)
        has_length = kind.name in TEXTS and not kind.is_array and typmod >= _TYPMOD_OFFSET
        return cls(
            declared=declared,
            dtype=None if kind.read_as == "numeric" and not kind.digits else kind.dtype,
            is_generated=is_generated,
            has_default=has_default,
            kind=kind,
            whole_type=whole_type,
            base_type=base_type,
            max_characters=typmod - _TYPMOD_OFFSET if has_length else None,
            may_round=is_limited and not has_length and not kind.digits,
        )

    @property
    def takes_directly(self) -> bool:
        return self.dtype is not None and self.kind.is_sent_as_it_is and not self.may_round

    def _cast(self, value: str, sql_type: str) -> str:
        if self.dtype is None:  # a float's own cast to numeric drops digits
            value += "::text[]" if self.kind.is_array else "::text"
        return f"{value}::{sql_type}"

    def converted(self, value: str) -> str:
        """Casts to the type without its length, since a cast would cut text short where an assignment refuses it."""
        return self._cast(value, self.declared)

    def as_stored(self, value: str) -> str:
        return f"{value}::{self.whole_type}"

    def read_back(self, stored: str, dtype: pl.DataType) -> tuple[str, str]:
        if self.dtype is not None:
            return stored, "true"
        value = f"{stored}::{declared(stored, dtype)}"
        return value, f"{self.converted(value)} IS NOT DISTINCT FROM {stored}"

    def equals_exactly(self, stored: str, value: str) -> str:
        is_equal = f"{stored} = {value}"  # which an index can serve
        if self.kind.name not in (*TEXTS, "citext"):
            return is_equal
        return f'{is_equal} AND {stored}::text COLLATE "C" = {value}::text COLLATE "C"'

    def changes(self, value: str, dtype: pl.DataType) -> str | None:
        exact = self._cast(value, self.base_type)
        if self.base_type.removesuffix("[]") in _FIXED_WIDTH_TEXTS:
            return f"{exact}::{'text[]' if self.kind.is_array else 'text'} <> {value}"
        return f"{exact}::{self.whole_type}::{self.base_type} <> {exact}" if self.may_round else None

    def check_values(self, values: pl.Series) -> None:
        """PostgreSQL would cut off spaces to make text fit, and a cast in a comparison would cut off anything."""
        if self.max_characters is None:
            return
        if (values.str.len_chars() > self.max_characters).any():
            raise CascadeError(f"column {values.name!r} is {self.whole_type}, and a new value is too long for it")
