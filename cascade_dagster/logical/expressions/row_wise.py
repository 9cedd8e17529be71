"""Refuses an expression that would give other values on batches than on the whole column."""

from __future__ import annotations

import warnings

import polars as pl

from cascade_dagster.columns.frames import Schema, contains
from cascade_dagster.logical import trees
from cascade_dagster.logical.trees import Tree

_INFERS_FORMAT = "would infer a format from each batch anew; give the format, as in str.to_date('%Y-%m-%d')"
_READS_CODES = "reads category codes, which differ between workers; use pl.Enum or the text"
_NEEDS_COLUMN = (
    "is not row-wise: it needs the whole column or changes the number of rows, so each batch would get its own answer. "
    "For one row of totals, write aggregate(...). For a window, add .over(keys, order_by=...), or write "
    "group_by(keys, sort_by=...).with_columns(...), where a total needs no keys; to change the rows, use filter() or "
    "explode()"
)


def why_not_row_wise(expr: pl.Expr, tree: Tree, schema: Schema) -> str | None:
    """Returns the rest of a sentence that starts with the expression, or None if it can run on batches."""
    for tag, body in trees.walk(tree):
        if tag == "Strptime" and body[1]["format"] is None:
            return _INFERS_FORMAT
        is_to_physical = tag == "Function" and trees.function_name(body["function"]) in ("ToPhysical", "Physical")
        if is_to_physical and _has_categories(body["input"][0], schema):
            return _READS_CODES
    if _is_row_separable(expr, schema) or _is_row_separable(*_with_literals_as_columns(tree, schema)):
        return None
    return _NEEDS_COLUMN


def _is_row_separable(expr: pl.Expr, schema: Schema) -> bool:
    with warnings.catch_warnings(action="ignore"):
        keeps_length = expr.meta.is_length_preserving(schema=schema) or expr.meta.is_scalar(schema=schema)
        return keeps_length and expr.meta.is_row_separable(schema=schema)


def _with_literals_as_columns(tree: Tree, schema: Schema) -> tuple[pl.Expr, Schema]:
    """Polars misjudges a series of one value, and a comparison with null or with a date that is out of range."""
    with_stand_ins = dict(schema)

    def as_column(tag: str, body: Tree) -> Tree | None:
        if tag != "Literal" or not isinstance(body, dict):
            return None
        if "Series" not in body and {"Null", "Date"}.isdisjoint(body.get("Scalar", ())):
            return None
        constant, name = pl.select(trees.expression({tag: body})).to_series(), f"\0{len(with_stand_ins)}"
        with_stand_ins[name] = constant.dtype
        return {"Column": name} if len(constant) == 1 else None

    return trees.expression(trees.rewrite(tree, as_column)), with_stand_ins


def _has_categories(tree: Tree, schema: Schema) -> bool:
    try:
        types = pl.LazyFrame(schema=schema).select(trees.expression(tree)).collect_schema().dtypes()
    except pl.exceptions.PolarsError:  # It is inside `list.eval`, where only the outer columns can tell.
        types = list(schema.values())
    return any(contains(dtype, lambda leaf: leaf == pl.Categorical) for dtype in types)
