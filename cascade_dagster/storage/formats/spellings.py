"""Text as typed values. A spelling that can mean only one value is read; any other is a fault, never a guess."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage.formats import dates, numbers

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


@dataclass(frozen=True)
class Spelling:
    """What settles `1,234` and `03/04/2025`: the user's options, or else other values at the start of the file."""

    decimal: str | None = None
    date_format: str | None = None
    day_first: bool | None = None

    def learned_from(self, texts: Mapping[str, pl.Series], types: dict[str, pl.DataType]) -> Spelling:
        def values(test: Any) -> pl.Series:
            columns = [texts[name] for name, dtype in types.items() if name in texts and test(dtype)]
            return pl.concat([pl.Series([], dtype=pl.String), *columns]).str.strip_chars()

        decimal = self.decimal or numbers.evident_mark(values(lambda dtype: dtype.is_numeric()))
        day_first = dates.evident_order(values(lambda dtype: dtype in (pl.Date, pl.Datetime)))
        return replace(self, decimal=decimal, day_first=day_first)


def check_convertible(name: str, dtype: pl.DataType) -> None:
    simple = (pl.String, pl.Binary, pl.Boolean, pl.Date, pl.Datetime, pl.Time, pl.Categorical, pl.Enum)
    if not (dtype.is_numeric() or dtype in simple):
        raise CascadeError(f"text cannot be read as {dtype}; read {name!r} as text, and convert it in with_columns()")


def convert(text: pl.Series, dtype: Any, spelling: Spelling) -> tuple[pl.Series, pl.Series | None]:
    """The values, and what is wrong with each text that gave none; None if all did."""
    if dtype in (pl.String, pl.Binary, pl.Categorical):
        return text.cast(dtype), None
    values = _plain(text, dtype, spelling)
    if values.null_count() == text.null_count():
        return values, None
    # Only a batch with other spellings pays for reading them.
    text = text.str.strip_chars().replace("", None)
    odd = (values.is_null() & text.is_not_null()).arg_true()
    read, reasons = _spelled_otherwise(text.gather(odd), dtype, spelling)
    position = pl.repeat(None, len(text), dtype=pl.UInt32, eager=True).scatter(odd, pl.int_range(len(odd), eager=True))
    values = values.fill_null(read.gather(position))
    if not read.has_nulls():
        return values, None
    reason = pl.format(
        "column {} {}",
        pl.lit(repr(text.name)),
        pl.lit(reasons).fill_null(f"is no valid {dtype} (if it stands for no value in a CSV file, pass null_values=)"),
    )
    return values, pl.select(pl.when(read.is_null()).then(reason)).to_series().gather(position)


def _plain(text: pl.Series, dtype: Any, spelling: Spelling) -> pl.Series:
    if dtype.is_numeric():
        return numbers.plain(text, dtype, spelling.decimal)
    if dtype.is_temporal():
        return dates.plain(text, dtype, spelling.date_format)
    if dtype == pl.Boolean:
        return text.str.to_lowercase().replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    return text.cast(dtype, strict=False)


def _spelled_otherwise(text: pl.Series, dtype: Any, spelling: Spelling) -> tuple[pl.Series, pl.Series]:
    if dtype.is_numeric():
        return numbers.spelled_otherwise(text, dtype, spelling.decimal)
    if dtype.is_temporal():
        return dates.spelled_otherwise(text, dtype, spelling.date_format, spelling.day_first)
    return _plain(text, dtype, spelling), text.clear(len(text))
