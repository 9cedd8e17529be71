"""Casts from text.

DuckDB reads more spellings than these. Text that it might read and we cannot is an error even in TRY_CAST, where a
null would be a wrong answer.
"""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import polars as pl

from cascade_dagster.logical.expressions.exact import checks
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.failures import fail_where, guarded, may_be_true

_SPACES = " \t\n\r\v\f"
_PLAIN_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
_RARE_NUMBER = r"(?i)^[+-]?(0x[0-9a-f_]+|0b[01_]+|[0-9.][0-9_.]*(_[0-9_.]+|e[+-]?[0-9_.]*)|[0-9]*\.[0-9]{19,})$"
_DAY = r"[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}"
_CLOCK = r"[0-9]{1,2}:[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
_OFFSET = r"(Z|[+-][0-9]{2}(:?[0-9]{2})?)"
_RARE_MOMENT = r"(?i)^-?([0-9]+[-/\\ ][0-9]+[-/\\ ][0-9]|inf|epoch)"
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


def decimal_unit(scale: int) -> pl.Expr:
    """Returns the last digit's worth in a decimal of this scale."""
    return pl.lit(Decimal(1).scaleb(-scale), pl.Decimal(types.MAX_DIGITS, scale))


def parsed(text: pl.Expr, dtype: Any) -> pl.Expr | None:
    """Returns None if text cannot be cast to the type."""
    stripped, name = text.str.strip_chars(_SPACES), types.type_name(dtype)
    is_rare = None
    if dtype == v.BOOLEAN:
        result = text.str.to_lowercase().replace_strict(_BOOLEANS, default=None, return_dtype=dtype)
    elif dtype.is_float():
        result = stripped.cast(dtype, strict=False)
        is_rare = stripped.str.contains(r"^[+-]?[0-9.]+_[0-9]")
    elif dtype.is_numeric():
        result, is_rare = _exact_number(stripped, dtype), stripped.str.contains(_RARE_NUMBER)
    elif types.is_moment(dtype):
        result, is_rare = _moment(stripped, dtype)
    elif dtype == pl.Time:
        result = _moment("1970-01-01 " + stripped, v.TIMESTAMP)[0].dt.time()
        is_rare = result.is_null() & stripped.str.contains("[0-9]:")
    else:
        return None
    if is_rare is not None and may_be_true(is_rare):
        reason = f"some text has a spelling that a cast to {name} does not support"
        result = checks.fail_where(guarded(is_rare), result, reason)
    return fail_where(text.is_not_null() & result.is_null(), result, f"some text is no valid {name}")


def _exact_number(text: pl.Expr, dtype: Any) -> pl.Expr:
    """Halves round away from zero, so one digit beyond the scale decides."""
    scale = types.as_decimal(dtype).scale
    plain = pl.when(text.str.contains(_PLAIN_NUMBER)).then(text)
    kept = plain.str.replace(rf"(\.[0-9]{{{scale}}})[0-9]*$", "${1}").str.replace(r"^([+-]?)\.", "${1}0.")
    truncated = kept.str.strip_suffix(".").cast(pl.Decimal(types.MAX_DIGITS, scale), strict=False)
    rounds_up = text.str.contains(rf"\.[0-9]{{{scale}}}[5-9]").cast(pl.Int8)
    carry = pl.when(text.str.starts_with("-")).then(-rounds_up).otherwise(rounds_up)
    return (truncated + carry * decimal_unit(scale)).cast(dtype, strict=False)


def _moment(text: pl.Expr, dtype: Any) -> tuple[pl.Expr, pl.Expr]:
    """Returns the dates or times, and whether each is in a spelling that only DuckDB reads."""
    offset = f"{_OFFSET}?" if getattr(dtype, "time_zone", None) else "Z?"
    is_known = text.str.contains(rf"^{_DAY}([ T]{_CLOCK}{offset})?$") & ~text.str.contains("[ T]24:")
    is_rare = ~is_known & text.str.contains(_RARE_MOMENT)
    known = pl.when(is_known).then(text)
    full = known.str.replace(rf"^({_DAY})$", "${1} 00:00").str.replace("T", " ", literal=True)
    full = full.str.replace(r"( [0-9]+:[0-9]+)($|[Z+-])", "${1}:00${2}").str.replace(r"( [0-9:.]+)Z?$", "${1}+00")
    unit: Any = getattr(dtype, "time_unit", "us")
    moments = full.str.to_datetime("%Y-%m-%d %H:%M:%S%.f%#z", time_unit=unit, time_zone="UTC", strict=False)
    return moments.cast(dtype), is_rare
