"""Dates and times as people and spreadsheets write them. Each spelling is turned into ISO 8601, then parsed."""

from __future__ import annotations

from typing import Any

import polars as pl

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:end]: str(index) for index, name in enumerate(_MONTHS, 1) for end in (3, None)} | {"sept": "9"}
_CLOCK = (
    r"(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d)(?:[.,](?<fraction>\d+))?)?\s*(?<half>[ap]m)?"
    r"\s*(?<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_DAYS = (
    r"(?<year>\d{4})[-/.](?<month>\d{1,2})[-/.](?<day>\d{1,2})",
    r"(?<year>\d{4})(?<month>\d\d)(?<day>\d\d)",
    r"(?<day>\d{1,2})(?:st|nd|rd|th)?[-/. ]+(?<month>[a-z]+)[-/., ]+(?<year>\d{4})",
    r"(?<month>[a-z]+)[-/. ]+(?<day>\d{1,2})(?:st|nd|rd|th)?[-/, ]+(?<year>\d{4})",
)
_EITHER_ORDER = r"^(?<a>\d{1,2})[-/.](?<b>\d{1,2})[-/.](?<year>\d{4})\b"
_SHORT_YEAR = r"^\d{1,2}[-/. ](?:\d{1,2}|[a-z]+)[-/. ]\d\d\b"
_AMBIGUOUS = "is an ambiguous date; say how it is written, as in date_format='%d/%m/%Y' or date_format='%m/%d/%y'"
_DIGITS = {"ms": 3, "us": 6, "ns": 9}


def _either_order(text: pl.Series) -> pl.DataFrame:
    return text.str.extract_groups(_EITHER_ORDER).struct.unnest().cast(pl.Int32)


def evident_order(text: pl.Series) -> bool | None:
    """Whether the day comes first, if some values can only be read one way and none only the other."""
    parts = _either_order(text)
    day_first, month_first = (parts["a"] > 12).any(), (parts["b"] > 12).any()
    return None if day_first == month_first else day_first


def plain(text: pl.Series, dtype: Any, date_format: str | None) -> pl.Series:
    """The user's format, or strict ISO 8601."""
    if date_format and dtype != pl.Time:
        zone = getattr(dtype, "time_zone", None)
        if zone is None and "z" in date_format and dtype != pl.Date:
            return _parse(text.clear(len(text)), dtype)
        values = text.str.strptime(pl.Datetime(getattr(dtype, "time_unit", "us"), zone), date_format, strict=False)
        # chrono reads `25` under %Y as the year 25.
        whole = (values.dt.year() >= 100) & (values.dt.truncate("1d") == values if dtype == pl.Date else True)
        return pl.select(pl.when(whole).then(values).cast(dtype).alias(text.name)).to_series()
    return _parse(text, dtype)


def _parse(text: pl.Series, dtype: Any) -> pl.Series:
    """Polars' parser is lax about lengths and drops digits that do not fit, so a pattern checks the shape."""
    day, value = r"\d{4}-\d\d-\d\d", pl.col(text.name)
    clock = rf"\d\d:\d\d:[0-5]\d(?:\.\d{{1,{_DIGITS[getattr(dtype, 'time_unit', 'ns')]}}}0*)?"

    def shaped(pattern: str) -> pl.Expr:
        return pl.when(value.str.contains(f"^{pattern}$")).then(value)

    if dtype == pl.Date:
        parsed = shaped(day).str.to_date("%Y-%m-%d", strict=False)
    elif dtype == pl.Time:
        parsed = shaped(clock).str.to_time("%H:%M:%S%.f", strict=False)
    else:
        options = {"time_unit": dtype.time_unit, "strict": False}
        local = shaped(f"{day}[T ]{clock}").str.replace(" ", "T", literal=True)
        parsed = local.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", **options)
        if dtype.time_zone:
            offset = shaped(rf"{day}[T ]{clock}(?:Z|[+-]\d\d(?::?\d\d)?)").str.replace(" ", "T", literal=True)
            parsed = pl.coalesce(
                offset.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", **options).dt.convert_time_zone(dtype.time_zone),
                parsed.dt.replace_time_zone(dtype.time_zone, ambiguous="null", non_existent="null"),
            )
    return text.to_frame().select(parsed).to_series()


def spelled_otherwise(
    text: pl.Series, dtype: Any, date_format: str | None, day_first: bool | None
) -> tuple[pl.Series, pl.Series]:
    """The values, and the reason for those that are ambiguous or have a zone that the type lacks."""
    lower = text.str.to_lowercase().str.replace(f"^{_WEEKDAY}", "")
    parts = _either_order(lower).with_columns(
        text=lower,
        rest=lower.str.replace(_EITHER_ORDER, ""),
        **lower.str.extract_groups(f"{_CLOCK}$").struct.unnest().to_dict(),
    )
    a, b = pl.col("a"), pl.col("b")
    first = pl.when(a > 12).then(True).when((b > 12) | (a == b)).then(False) if day_first is None else pl.lit(day_first)
    reordered = pl.format(
        "{}-{}-{}{}", "year", pl.when(first).then(b).when(~first).then(a), pl.when(first).then(a).otherwise(b), "rest"
    )
    dated = reordered.fill_null(pl.col("text")) if date_format is None else pl.col("text")
    day = pl.coalesce(_iso_day(dated.str.extract_groups(rf"^{form}(?:(?:t|,?\s+){_CLOCK})?$").struct) for form in _DAYS)

    if dtype == pl.Time:
        iso: pl.Expr = pl.when(pl.col("text").str.contains(f"^{_CLOCK}$")).then(_iso_clock())
    elif dtype == pl.Date:
        iso = pl.when(_iso_clock().str.contains(r"^00:00:00\.0+$")).then(day)
    else:
        iso = pl.format("{}T{}", day, _iso_clock())
    reason = (
        pl.when((a.is_not_null() & first.is_null()) | pl.col("text").str.contains(_SHORT_YEAR))
        .then(pl.lit(_AMBIGUOUS if date_format is None else f"does not match date_format={date_format!r}"))
        .when(pl.col("zone").is_not_null() & (dtype == pl.Datetime and not dtype.time_zone))
        .then(pl.lit("has a time zone; declare it as pl.Datetime(time_zone='UTC')"))
    )
    found = parts.select(iso=iso, reason=reason)
    return plain(text, dtype, date_format).fill_null(_parse(found["iso"], dtype)), found["reason"]


def _iso_day(parts: Any) -> pl.Expr:
    month = parts.field("month").replace(_MONTH_NUMBERS)
    return pl.format("{}-{}-{}", parts.field("year"), month.str.zfill(2), parts.field("day").str.zfill(2))


def _iso_clock() -> pl.Expr:
    """Midnight where there is no time."""
    hour, half = pl.col("hour").cast(pl.Int32).fill_null(0), pl.col("half")
    hour = pl.when(half.is_null()).then(hour).when(hour.is_between(1, 12)).then(hour % 12 + (half == "pm") * 12)
    zone = pl.col("zone").str.replace("^[a-z]+$", "Z").fill_null("")
    minute, second, fraction = (pl.col(part).fill_null("00") for part in ("minute", "second", "fraction"))
    return pl.format("{}:{}:{}.{}{}", hour.cast(pl.String).str.zfill(2), minute, second, fraction, zone)
