"""Hive-style partition folders, `column=value/`, with values escaped so that they stay one folder name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

import polars as pl

from cascade_dagster.errors import CascadeError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_LONGEST_NAME = 255


def check_type(column: str, dtype: pl.DataType) -> None:
    if not (dtype.is_integer() or dtype in (pl.String, pl.Date, pl.Boolean, pl.Categorical, pl.Enum)):
        raise CascadeError(f"partition_by takes integer, text, date or boolean columns, and {column!r} is {dtype}")


def escape(text: str) -> str:
    """The text as one harmless file name."""
    escaped = quote(text, safe="")
    return f"%{ord(text[0]):02X}{escaped[1:]}" if text.startswith((".", "_")) else escaped


def folder_for(values: Mapping[str, str | None]) -> str:
    names = [f"{escape(column)}={_NULL if value is None else escape(value)}" for column, value in values.items()]
    for column, name in zip(values, names, strict=True):
        if len(name) > _LONGEST_NAME:
            raise CascadeError(f"a value of {column!r} is too long to name a folder ({_LONGEST_NAME} bytes, escaped)")
    return "".join(f"{name}/" for name in names)


def values_in(relative_path: str) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in relative_path.split("/")[:-1] if "=" in name[1:])
    return {unquote(column): None if value == _NULL else unquote(value) for column, value in pairs}


def plain_type(values: Sequence[str | None]) -> pl.DataType:
    """Whole numbers and dates, if every value would be written back the same; otherwise text, so `007` stays."""
    present = [value for value in values if value is not None]
    if present and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in present):
        return pl.Int64()
    dates = pl.Series(present, dtype=pl.String).str.to_date("%Y-%m-%d", strict=False)
    return pl.Date() if present and dates.cast(pl.String).to_list() == present else pl.String()
