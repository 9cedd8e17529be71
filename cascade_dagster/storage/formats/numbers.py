"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

from typing import Any

import polars as pl

_SPACING = "[ '\u2019\u00a0\u202f\u2009]"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
UNSHOWN = "?"
"""The mark of a file whose start shows none. Its `1.500` is one and a half, so a later decimal comma is refused."""

_AMBIGUOUS = "is ambiguous: its mark may be a decimal one or may group thousands; pass decimal='.' or decimal=','"


def _pattern(mark: str) -> str:
    """A number with this decimal mark, whose thousands may be grouped by the other mark or by spaces."""
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{group}\d{{3}})+|(?:{_SPACING}\d{{3}})+)|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return rf"^[+-]?(?:(?:{grouped}|\d+)(?:{point}\d*)?|{point}\d+){_EXPONENT}$"


def _signed(text: pl.Series) -> pl.Series:
    """Typographic minus signs, accountants' brackets and trailing minus signs as a leading hyphen."""
    return text.str.replace("^\u2212", "-").str.replace(r"^\(([^+-].*)\)$|^([^+-].*)-$", "-${1}${2}")


def evident_mark(text: pl.Series) -> str | None:
    """The one decimal mark that some values can only have; None if some can only have the other."""
    point, comma = (_signed(text).str.contains(_pattern(mark)) for mark in ".,")
    only_point, only_comma = (point & ~comma).any(), (comma & ~point).any()
    return (None if only_comma else ".") if only_point else "," if only_comma else UNSHOWN


def plain(text: pl.Series, dtype: Any, mark: str | None) -> pl.Series:
    """Polars' cast, less what it would round or overflow."""
    values = text.cast(dtype, strict=False)
    if dtype.is_integer():
        return values
    if mark == ",":
        values = _unless(text.str.contains(".", literal=True), values)
    if dtype.is_decimal():
        return _unless(text.str.contains(rf"\.\d{{{dtype.scale}}}\d*[1-9]|[eE]"), values)
    return (
        _unless(values.is_infinite() & ~text.str.contains("(?i)inf"), values) if values.is_infinite().any() else values
    )


def _unless(wrong: pl.Series, values: pl.Series) -> pl.Series:
    return pl.select(pl.when(~wrong).then(values).alias(values.name)).to_series()


def spelled_otherwise(text: pl.Series, dtype: Any, mark: str | None) -> tuple[pl.Series, pl.Series]:
    """The values, and the reason for those that are ambiguous."""
    text = _signed(text)

    def read_with(each: str) -> pl.Series:
        digits = text.str.replace_all(f"{_SPACING}|{',' if each == '.' else '[.]'}", "").str.replace(",", ".")
        return _unless(~text.str.contains(_pattern(each)), digits)

    point, comma = read_with("."), read_with(",")
    if mark in (".", ","):
        digits, ambiguous = point if mark == "." else comma, pl.repeat(False, len(text), eager=True)
    else:
        ambiguous = (point != comma).fill_null(False) | (point.is_null() & comma.is_not_null() & (mark == UNSHOWN))
        digits = _unless(ambiguous, point.fill_null(comma))
    if dtype.is_float():
        values = plain(digits.fill_null(_unless(text.str.contains(r"\d"), text)), dtype, ".")
    else:
        # An exponent may stand for digits that a spreadsheet has dropped, so exact types refuse it.
        values = plain(digits.str.replace(r"\.0*$", ""), dtype, ".")
    return values, pl.select(pl.when(ambiguous).then(pl.lit(_AMBIGUOUS))).to_series()
