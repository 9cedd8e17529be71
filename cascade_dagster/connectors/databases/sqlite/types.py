"""SQLite's declared types: what they are read as, and which values their affinity would change."""

from __future__ import annotations

import re
from dataclasses import dataclass

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.columns import as_in_sql
from cascade_dagster.connectors.databases.base import StoredColumn

_MAX_EXACT_DIGITS = 15  # of a number that SQLite keeps as a float
NAMED: dict[str, pl.DataType] = {
    "BOOLEAN": pl.Boolean(),
    "DATE": pl.Date(),
    "TIME": pl.Time(),
    "TIMESTAMP": pl.Datetime("us"),
    "TIMESTAMPTZ": pl.Datetime("us", "UTC"),
    "INTEGER": pl.Int64(),
    "REAL": pl.Float64(),
    "TEXT": pl.String(),
    "BLOB": pl.Binary(),
}
_STORAGE_CLASSES: dict[object, str] = {pl.Int64: "integer", pl.Float64: "real", pl.String: "text", pl.Binary: "blob"}
_SPELLINGS = {
    "INT": "INTEGER",
    "CHAR|CLOB|TEXT|JSON|UUID": "TEXT",
    "BLOB": "BLOB",
    "REAL|FLOA|DOUB": "REAL",
    "^BOOL$": "BOOLEAN",
    "^TIME WITHOUT TIME ZONE$": "TIME",
    "^(DATETIME2?|SMALLDATETIME|TIMESTAMP WITHOUT TIME ZONE)$": "TIMESTAMP",
    "^(DATETIMEOFFSET|TIMESTAMP WITH TIME ZONE)$": "TIMESTAMPTZ",
}
"""Patterns for the other names of those types. The first four follow SQLite's rules of affinity, in its order."""


def dtype_of(declared: str) -> pl.DataType | None:
    """Returns the type that a declared one is read as, or None where only the values can tell."""
    declared = " ".join(declared.upper().split())
    if digits := re.fullmatch(r"(?:DECIMAL|NUMERIC)(?:_TEXT)? ?\( ?(\d+) ?(?:, ?(\d+) ?)?\)", declared):
        return pl.Decimal(min(int(digits[1]), 38), int(digits[2] or 0))
    name = re.sub(r" ?\(.*\)", "", declared)  # SQLite ignores a length or a precision, as in DATETIME(6)
    if name in NAMED:
        return NAMED[name]
    return next((NAMED[meant] for pattern, meant in _SPELLINGS.items() if re.search(pattern, name)), None)


def declared(name: str, dtype: pl.DataType) -> str:
    """Returns the type for a new column. One whose name has TEXT in it keeps text as it is."""
    if dtype.is_integer():
        return "INTEGER"
    if dtype.is_float():
        return "REAL"
    dtype = as_in_sql(dtype)
    if isinstance(dtype, pl.Decimal):
        return f"DECIMAL_TEXT({dtype.precision}, {dtype.scale})"
    for type_name, named in NAMED.items():
        if named == dtype:
            return type_name
    raise CascadeError(f"SQLite has no type for column {name!r}, which is {dtype}; convert it")


def carrier(dtype: pl.DataType) -> type[pl.DataType]:
    """Returns the type of the storage class in which values of this type travel."""
    return type(dtype) if dtype in (pl.Int64, pl.Float64, pl.Binary) else pl.String


def encoded(values: pl.Series) -> pl.Series:
    if values.dtype.is_float():
        if values.is_nan().any():
            raise CascadeError(f"SQLite would store the NaN in column {values.name!r} as null; use fill_nan(None)")
        return values.cast(pl.Float64)
    if values.dtype.is_integer() or values.dtype == pl.Boolean:
        return values.cast(pl.Int64)
    if values.dtype == pl.Time:
        return values.dt.to_string("%T%.f")
    if isinstance(values.dtype, pl.Datetime):
        return values.dt.to_string("%F %T%.f%:z" if values.dtype.time_zone else "%F %T%.f")
    return values.cast(carrier(values.dtype))


@dataclass(frozen=True, kw_only=True)
class Column(StoredColumn):
    is_rowid: bool

    @classmethod
    def of(cls, declared: str, *, is_generated: bool, has_default: bool, is_rowid: bool) -> Column:
        dtype = dtype_of(declared)
        if isinstance(dtype, pl.Decimal) and "TEXT" not in declared.upper():
            dtype = pl.Decimal(max(min(dtype.precision, _MAX_EXACT_DIGITS), dtype.scale), dtype.scale)
        return cls(
            declared=declared,
            dtype=dtype,
            is_generated=is_generated,
            has_default=has_default or is_rowid,
            is_rowid=is_rowid,
        )

    @property
    def _makes_numbers(self) -> bool:
        """Whether it stores text that looks like a number as one."""
        return bool(self.declared) and not re.search("CHAR|CLOB|TEXT|BLOB", self.declared.upper())

    @property
    def takes_directly(self) -> bool:
        return not (self._makes_numbers and self.dtype in (None, pl.String))

    def converted(self, value: str) -> str:
        return value

    def as_stored(self, value: str) -> str:
        if not self._makes_numbers:
            return value
        number, integer = f"CAST({value} AS NUMERIC)", f"CAST(CAST({value} AS NUMERIC) AS INTEGER)"
        return f"CASE WHEN {number} <> {value} THEN {value} WHEN {integer} = {number} THEN {integer} ELSE {number} END"

    def read_back(self, stored: str, dtype: pl.DataType) -> tuple[str, str]:
        if self._makes_numbers:
            return stored, f"typeof({stored}) <> 'blob'"
        storage_class = _STORAGE_CLASSES[encoded(pl.Series(dtype=dtype)).dtype.base_type()]
        return stored, f"typeof({stored}) IN ('null', '{storage_class}')"

    def equals_exactly(self, stored: str, value: str) -> str:
        return f"{stored} = {value} COLLATE BINARY"

    def changes(self, value: str, dtype: pl.DataType) -> str | None:
        if self.takes_directly:
            return None
        if dtype.is_decimal():
            return f"length(trim(replace(replace({value}, '.', ''), '-', ''), '0')) > {_MAX_EXACT_DIGITS}"
        if dtype == pl.String:
            number = f"CAST({value} AS NUMERIC)"
            return f"{number} = {value} AND CAST({self.as_stored(value)} AS TEXT) <> {value}"
        return None

    def check_values(self, values: pl.Series) -> None:
        if self.is_rowid and values.has_nulls():
            raise CascadeError(
                f"column {values.name!r} is an INTEGER PRIMARY KEY, and would change a new null to a number; to have "
                "the rows numbered, leave the column out"
            )
