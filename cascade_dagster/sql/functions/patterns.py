"""LIKE and regular expressions. A pattern must be a constant."""

from __future__ import annotations

import re

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.functions.table import constant_integer, constant_text, function, text
from cascade_dagster.sql.scalars import values as v

_ASCII_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\s": r"[\t\n\f\r ]",
    r"\S": r"[^\t\n\f\r ]",
    r"\b": r"(?-u:\b)",
    r"\<": "<",
    r"\>": ">",
}
"""In DuckDB's regular expressions these know only ASCII, and the last two are plain characters."""


def like(value: pl.Expr, pattern: str, escape: str = "") -> pl.Expr:
    if len(escape) > 1:
        raise CascadeError("ESCAPE takes one character")
    tokens = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    if escape and tokens[-1:] == [escape]:
        raise CascadeError("a LIKE pattern must not end with its escape character")
    plain = "".join(token[-1] for token in tokens if token not in ("%", "_"))
    shape = re.sub("x+", "x", "".join(token if token in ("%", "_") else "x" for token in tokens))
    match shape:
        case "" | "x":
            return value == plain
        case "x%":
            return value.str.starts_with(plain)
        case "%x":
            return value.str.ends_with(plain)
        case "%x%":
            return value.str.contains(plain, literal=True)
    regex = "".join({"%": ".*", "_": "."}.get(token) or pl.escape_regex(token[-1]) for token in tokens)
    return value.str.contains(f"(?s)^{regex}$".replace("^.*", "", 1).removesuffix(".*$"))


def _translated(pattern: str, options: str = "") -> str:
    if set(options) - set("ics"):
        raise CascadeError(f"the options {options!r} are not supported; i, c and s are, and g in regexp_replace")
    for members in re.findall(r"\[\^?((?:\[:\w+:\]|\\.|[^\]\\])+)\]", re.sub(r"\\[\\\[]", "x", pattern)):
        if re.search(r"&&|--|~~|\[(?!:)", members):  # Polars would take these for operations on sets.
            raise CascadeError("inside [...], write each of [, &, - and ~ with a backslash")
    ignores_case = options.rfind("i") > options.rfind("c")
    flags = ("(?i)" if ignores_case else "") + ("(?s)" if "s" in options else "")
    regex = flags + re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern)
    pl.select(pl.lit("").str.contains(regex))  # This checks the pattern.
    return regex


@function("regexp_matches", text, constant_text, returns=v.BOOLEAN)
def _matches(value: pl.Expr, pattern: str, options: str = "") -> pl.Expr:
    return value.str.contains(_translated(pattern, options))


@function("regexp_full_match", text, constant_text, returns=v.BOOLEAN)
def _full_match(value: pl.Expr, pattern: str, options: str = "") -> pl.Expr:
    return value.str.contains(rf"\A(?:{_translated(pattern, options)})\z")


@function("regexp_extract", text, constant_text, constant_integer, returns=v.TEXT)
def _extract(value: pl.Expr, pattern: str, group: int = 0) -> pl.Expr:
    return pl.when(value.is_not_null()).then(value.str.extract(_translated(pattern), group).fill_null(""))


@function("regexp_replace", text, constant_text, returns=v.TEXT)
def _replace(value: pl.Expr, pattern: str, replacement: str, options: str = "") -> pl.Expr:
    def in_polars(token: re.Match[str]) -> str:
        if re.fullmatch(r"\\[0-9]", token[0]):
            return f"${{{token[0][1]}}}"
        if token[0] not in ("$", "\\\\"):
            raise CascadeError("in a replacement, a backslash must come before a digit or another backslash")
        return "$$" if token[0] == "$" else "\\"

    # The group keeps Polars from taking a plain pattern, and with it the replacement, literally.
    regex = f"(?:{_translated(pattern, options.replace('g', ''))})"
    template = re.sub(r"\\.?|\$", in_polars, replacement)
    return value.str.replace_all(regex, template) if "g" in options else value.str.replace(regex, template)
