"""Functions of dates and times. Times with a zone are in UTC."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from zoneinfo import available_timezones

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.functions.table import anything, constant_text, double, expect, function, integer, moment, text
from cascade_dagster.sql.scalars import times, values as v
from cascade_dagster.sql.scalars.arithmetic import calculate, quotient
from cascade_dagster.sql.scalars.casts import cast, with_plain_year
from cascade_dagster.sql.scalars.failures import checked_cast, fail_where
from cascade_dagster.sql.scalars.values import Value

_PARTS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "year": lambda time: time.dt.year(),
    "isoyear": lambda time: time.dt.iso_year(),
    "quarter": lambda time: time.dt.quarter(),
    "month": lambda time: time.dt.month(),
    "week": lambda time: time.dt.week(),
    "day": lambda time: time.dt.day(),
    "dayofweek": lambda time: time.dt.weekday() % 7,
    "isodow": lambda time: time.dt.weekday(),
    "dayofyear": lambda time: time.dt.ordinal_day(),
    "hour": lambda time: time.cast(v.TIMESTAMP).dt.hour(),
    "minute": lambda time: time.cast(v.TIMESTAMP).dt.minute(),
    "second": lambda time: time.cast(v.TIMESTAMP).dt.second(),
    "millisecond": lambda time: time.cast(v.TIMESTAMP).to_physical() % 60_000_000 // 1000,
    "microsecond": lambda time: time.cast(v.TIMESTAMP).to_physical() % 60_000_000,
}
_SYNONYMS = {"dow": "dayofweek", "weekday": "dayofweek", "doy": "dayofyear", "dayofmonth": "day", "weekofyear": "week"}
_TRUNCATIONS = {"year": "1y", "quarter": "1q", "month": "1mo", "week": "1w", "day": "1d", "hour": "1h", "minute": "1m"}
_TRUNCATIONS |= {"second": "1s", "millisecond": "1ms", "microsecond": "1us"}
_WRITTEN_CODES = {f"%{code}": f"%{code}" for code in [*"YymdHIMSpjaAbBuwVG%", "-d", "-m", "-H"]}
_WRITTEN_CODES |= {"%f": "%6f", "%g": "%3f"}
_READ_CODES = {f"%{code}": f"%{code}" for code in "YmdHMSb%"}


@function("date_part datepart", constant_text, anything)
def date_part(name: str, value: Value) -> Value:
    part = name.lower().removesuffix("s")
    part = _SYNONYMS.get(part, part)
    if part == "epoch":
        return Value(quotient(_microseconds(value).cast(v.DOUBLE), pl.lit(1e6)), v.DOUBLE)
    if part not in _PARTS:
        raise CascadeError(f"the part {name!r} is not supported; use one of epoch, {', '.join(_PARTS)}")
    value = moment(value)
    if part not in times.MICROSECONDS or part in ("day", "week"):
        value = _day_of(value)
    return Value(_PARTS[part](value.expr).cast(v.BIGINT), v.BIGINT)


for _part in (*_PARTS, "epoch", "weekday", "dayofmonth", "weekofyear"):
    function(_part, anything)(partial(date_part, _part))


def _day_of(value: Value) -> Value:
    """DuckDB rounds nanoseconds to find the day, though it cuts them off for the time of day."""
    return cast(moment(value), v.DATE)


def _without_nanoseconds(value: Value) -> pl.Expr:
    return value.expr.cast(v.TIMESTAMP) if value.dtype == pl.Datetime else cast(moment(value), v.TIMESTAMP).expr


def _microseconds(value: Value) -> pl.Expr:
    return (value.expr if value.dtype == v.INTERVAL else _without_nanoseconds(value)).to_physical()


@function("date_trunc datetrunc", constant_text, moment)
def _date_trunc(name: str, value: Value) -> Value:
    unit = times.unit_named(name)
    if unit not in _TRUNCATIONS:
        raise CascadeError(f"date_trunc does not support the unit {name!r}")
    dtype = v.TIMESTAMPTZ if getattr(value.dtype, "time_zone", None) else v.TIMESTAMP
    return Value(cast(value, dtype).expr.dt.truncate(_TRUNCATIONS[unit]), dtype)


@function("date_diff datediff", constant_text, moment, returns=v.BIGINT)
def _date_diff(name: str, start: Value, end: Value) -> pl.Expr:
    """Counts the boundaries of the unit that lie between the two. Weeks are the exception, and count seven days."""
    unit, start, end = times.unit_named(name), cast(start, v.TIMESTAMP), cast(end, v.TIMESTAMP)

    def number_of(value: Value, unit: str) -> pl.Expr:
        if unit in times.MICROSECONDS:
            return _microseconds(value) // times.MICROSECONDS[unit]
        return (value.expr.dt.year().cast(v.BIGINT) * 12 + value.expr.dt.month() - 1) // times.MONTHS[unit]

    if unit == "week":
        return (number_of(end, "day") - number_of(start, "day")).truncdiv(7)
    return number_of(end, unit) - number_of(start, unit)


function("date_add", lambda value: value)(lambda start, length: calculate("+", start, length))
function("last_day", _day_of, returns=v.DATE)(lambda value: value.expr.dt.month_end())
function("dayname", _day_of, returns=v.TEXT)(lambda value: value.expr.dt.to_string("%A"))
function("monthname", _day_of, returns=v.TEXT)(lambda value: value.expr.dt.to_string("%B"))
function("epoch_us", moment, returns=v.BIGINT)(_microseconds)
function("date", anything)(lambda value: cast(value, v.DATE))


@function("timezone", constant_text, moment)
def _timezone(zone: str, value: Value) -> Value:
    """Turns an instant into the time on the zone's clocks, and a time on its clocks into an instant."""
    expect(value, value.dtype == pl.Datetime, "a timestamp")
    if zone.upper() == "UTC":
        return cast(value, v.TIMESTAMP if value.dtype.time_zone else v.TIMESTAMPTZ)
    if "/" not in zone or zone not in available_timezones():
        raise CascadeError(f"the time zone {zone!r} is not known; use 'UTC' or a name such as 'Europe/Berlin'")
    time = cast(value, v.TIMESTAMP).expr
    # Polars knows no daylight saving time after 2099.
    is_covered = time.dt.year().is_between(1900, 2099).fill_null(time.is_null())
    reason = "AT TIME ZONE takes only the years 1900 to 2099"
    time = fail_where(~is_covered, pl.when(is_covered).then(time), reason)
    if value.dtype.time_zone:
        return Value(time.dt.convert_time_zone(zone).dt.replace_time_zone(None), v.TIMESTAMP)

    def instant(clock: pl.Expr) -> pl.Expr:
        return clock.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null").dt.convert_time_zone("UTC")

    # A time that the clocks skipped has the offset of the day before.
    day = pl.duration(hours=24)
    return Value(pl.coalesce(instant(time), instant(time - day) + day), v.TIMESTAMPTZ)


@function("to_timestamp", double, returns=v.TIMESTAMPTZ)
def _to_timestamp(seconds: pl.Expr) -> pl.Expr:
    return checked_cast((seconds * 1e6).round(), v.BIGINT, "overflow: a time is out of range")


@function("make_date", integer, returns=v.DATE)
def _make_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    spelled = pl.concat_str(year.cast(v.TEXT).str.zfill(4), month, day, separator="-")
    return cast(Value(spelled, v.TEXT), v.DATE).expr


def _format(written: str, codes: dict[str, str]) -> str:
    def translated(code: re.Match[str]) -> str:
        if code[0] not in codes:
            raise CascadeError(f"the code {code[0]} is not supported here; {' '.join(codes)} are")
        return codes[code[0]]

    return re.sub("%-?.?", translated, written)


@function("strftime", moment, constant_text, returns=v.TEXT)
def _strftime(value: Value, written: str) -> pl.Expr:
    return with_plain_year(value.expr, _without_nanoseconds(value).dt.to_string(_format(written, _WRITTEN_CODES)))


@function("strptime", text, constant_text, returns=v.TIMESTAMP)
def _strptime(value: pl.Expr, written: str) -> pl.Expr:
    if "%Y" not in written or "%d" not in written:
        raise CascadeError("the format must have the year, as %Y, the month and the day")
    result = value.str.to_datetime(_format(written, _READ_CODES), time_unit="us", strict=False)
    return fail_where(value.is_not_null() & result.is_null(), result, "some text does not have strptime's format")
