"""Functions of text. Positions count characters, from 1."""

from __future__ import annotations

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.functions.table import as_text, constant_integer, constant_text, function, integer, text
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.failures import fail_where

_SPACES = " \xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
"""What DuckDB trims: Unicode's space separators, and so neither tabs nor line ends."""

function("strlen", text, returns=v.BIGINT)(lambda value: value.str.len_bytes())
function("starts_with prefix", text, returns=v.BOOLEAN)(lambda value, start: value.str.starts_with(start))
function("ends_with suffix", text, returns=v.BOOLEAN)(lambda value, end: value.str.ends_with(end))
function("concat", as_text, returns=v.TEXT)(lambda first, *rest: pl.concat_str(first, *rest, ignore_nulls=True))
function("reverse", text, returns=v.TEXT)(lambda value: value.str.reverse())


def _trimmed(value: pl.Expr, characters: str, *, start: bool, end: bool) -> pl.Expr:
    if start and characters:
        value = value.str.strip_chars_start(characters)
    return value.str.strip_chars_end(characters) if end and characters else value


@function("trim", text, constant_text, returns=v.TEXT)
def _trim(value: pl.Expr, characters: str = _SPACES) -> pl.Expr:
    return _trimmed(value, characters, start=True, end=True)


@function("ltrim", text, constant_text, returns=v.TEXT)
def _ltrim(value: pl.Expr, characters: str = _SPACES) -> pl.Expr:
    return _trimmed(value, characters, start=True, end=False)


@function("rtrim", text, constant_text, returns=v.TEXT)
def _rtrim(value: pl.Expr, characters: str = _SPACES) -> pl.Expr:
    return _trimmed(value, characters, start=False, end=True)


@function("lower lcase", text, returns=v.TEXT)
def lower(value: pl.Expr) -> pl.Expr:
    """DuckDB maps each letter by itself to one letter. Polars does not for these two."""
    return value.str.replace_many({"Σ": "σ", "İ": "i"}).str.to_lowercase()  # noqa: RUF001


@function("upper ucase", text, returns=v.TEXT)
def _upper(value: pl.Expr) -> pl.Expr:
    result = value.str.replace_all("ß", "ẞ", literal=True).str.to_uppercase()
    has_grown = result.str.len_chars() != value.str.len_chars()
    return fail_where(has_grown, result, "upper does not support ligatures and other letters that would become two")


@function("concat_ws", constant_text, as_text, returns=v.TEXT)
def _concat_ws(separator: str, first: pl.Expr, *rest: pl.Expr) -> pl.Expr:
    return pl.concat_str(first, *rest, separator=separator, ignore_nulls=True)


def _length(value: pl.Expr) -> pl.Expr:
    return value.str.len_chars().cast(v.BIGINT)


def _between(value: pl.Expr, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    """Returns the characters from one offset up to another, or null if either is null."""
    start, end = start.clip(0, 2**32), end.clip(0, 2**32)
    return pl.when(end.is_not_null()).then(value.str.slice(start, (end - start).clip(0)))


@function("substring substr", text, integer, returns=v.TEXT)
def _substring(value: pl.Expr, position: pl.Expr, count: pl.Expr | None = None) -> pl.Expr:
    constants = [v.evaluated(part) for part in (position, pl.lit(2**32) if count is None else count)]
    numbers = [0 if constant is None else pl.select(constant).item() or 0 for constant in constants]
    if all(number > 0 for number in numbers):
        return value.str.slice(numbers[0] - 1, numbers[1])
    start = pl.when(position < 0).then(_length(value) + position).otherwise(position - 1)
    if count is None:
        return _between(value, start, _length(value))
    return _between(value, start + count.clip(upper_bound=0), start + count.clip(lower_bound=0))


@function("left", text, integer, returns=v.TEXT)
def _left(value: pl.Expr, count: pl.Expr) -> pl.Expr:
    return value.str.head(count)


@function("right", text, integer, returns=v.TEXT)
def _right(value: pl.Expr, count: pl.Expr) -> pl.Expr:
    return value.str.tail(count)


@function("strpos instr position", text, returns=v.BIGINT)
def _strpos(value: pl.Expr, part: pl.Expr) -> pl.Expr:
    before = pl.when(part.is_not_null()).then(value).str.splitn(part, 2).struct.field("field_0")
    place = pl.when(part == "").then(1).otherwise(_length(before) + 1)
    return value.str.contains(part, literal=True).cast(v.BIGINT) * place


@function("replace", text, constant_text, text, returns=v.TEXT)
def _replace(value: pl.Expr, old: str, new: pl.Expr) -> pl.Expr:
    # This also makes a column of a constant, for which Polars would join with the first row's text only.
    value = pl.when(new.is_not_null()).then(value)
    return value.str.split(old).list.join(new) if old else value


@function("string_split str_split split string_to_array", text, constant_text, returns=pl.List(v.TEXT))
def _split(value: pl.Expr, separator: str) -> pl.Expr:
    if not separator:
        raise CascadeError("the separator must not be empty")
    return value.str.split(separator)


@function("split_part", text, constant_text, constant_integer, returns=v.TEXT)
def _split_part(value: pl.Expr, separator: str, position: int) -> pl.Expr:
    part = _split(value, separator).list.get(position - (position > 0), null_on_oob=True) if position else pl.lit("")
    return pl.when(value.is_not_null()).then(part.fill_null(""))


@function("repeat", text, integer, returns=v.TEXT)
def _repeat(value: pl.Expr, count: pl.Expr) -> pl.Expr:
    broadcast = pl.when(count.is_not_null()).then(value)
    return pl.when(value.is_not_null()).then(broadcast.repeat_by(count.clip(0)).list.join(""))


def _padding(value: pl.Expr, width: int, filler: str) -> pl.Expr:
    if not filler:
        raise CascadeError("the padding must not be empty")
    return pl.lit((filler * width)[:width]).str.head((width - _length(value)).clip(0))


@function("lpad", text, constant_integer, constant_text, returns=v.TEXT)
def _lpad(value: pl.Expr, width: int, filler: str) -> pl.Expr:
    return _padding(value, width, filler) + value.str.head(max(width, 0))


@function("rpad", text, constant_integer, constant_text, returns=v.TEXT)
def _rpad(value: pl.Expr, width: int, filler: str) -> pl.Expr:
    return value.str.head(max(width, 0)) + _padding(value, width, filler)
