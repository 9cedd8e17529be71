"""Finds in a condition the two values that could be a join's keys."""

from __future__ import annotations

from contextlib import suppress

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.widening import common_type
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical import trees
from cascade_dagster.logical.expressions.formulas import Formula, formula_of
from cascade_dagster.logical.trees import Tree

_WRAPPING_OPERATORS = {"Plus", "Minus", "Multiply"}
_FUNCTIONS_OF_ANY_VALUE = {"FillNull", "Coalesce", "Uppercase", "Lowercase", "ToPhysical"}


def compares_as_key(dtype: pl.DataType) -> bool:
    """Whether `==` and a join agree on which values are equal. In lists and structs they treat nulls differently."""
    return not dtype.is_nested() and dtype != pl.Null


def equated_keys(condition: Formula, schema: Schema) -> tuple[Formula, Formula] | None:
    """Returns two formulas of one type that cannot fail, and are equal wherever the condition is true.

    Where the condition is false or null, they differ or are null. Where it raises an error, they may be anything.
    """
    match trees.unaliased(condition.tree):
        case {"BinaryExpr": {"op": "Eq", "left": left, "right": right}} if condition.is_movable:
            first, second = _without_errors(left, schema), _without_errors(right, schema)
        case _:
            return None
    if first is None or second is None:
        return None
    types = [_type_of(first, schema), _type_of(second, schema)]
    if types[0] == types[1]:
        return (formula_of(first), formula_of(second)) if compares_as_key(types[0]) else None
    with suppress(CascadeError):  # No type may hold both.
        common = common_type("", types)
        if all(dtype.is_integer() or dtype.is_decimal() for dtype in (*types, common)):
            first_key, second_key = (
                Formula(trees.expression(value) if dtype == common else trees.expression(value).cast(common))
                for value, dtype in zip((first, second), types, strict=True)
            )
            return first_key, second_key
    return None


def _type_of(tree: Tree, schema: Schema) -> pl.DataType:
    value = formula_of(tree)
    if value.column:
        return schema[value.column]
    columns = {name: schema[name] for name in value.reads}
    return pl.LazyFrame(schema=columns).select(value.expr).collect_schema().dtypes()[0]


def _without_errors(tree: Tree, schema: Schema) -> Tree | None:
    """Returns the value with null in place of a failed cast, or None if it could fail in any other way."""
    tree = trees.unaliased(tree)
    if "Column" in tree or "Literal" in tree:
        return tree
    kind, settings, operands = trees.operation(tree)
    safe_operands = [_without_errors(operand, schema) for operand in operands]
    if not operands or None in safe_operands:
        return None
    types = [_type_of(operand, schema) for operand in operands]
    if not all(dtype.is_integer() or dtype in (pl.String, pl.Date) for dtype in (*types, _type_of(tree, schema))):
        return None
    if kind == "Cast":
        options = "NonStrict" if settings["options"] == "Strict" else settings["options"]
        return {kind: settings | {"expr": safe_operands[0], "options": options}}
    if kind == "BinaryExpr" and settings["op"] in _WRAPPING_OPERATORS and all(dtype.is_integer() for dtype in types):
        return {kind: settings | {"left": safe_operands[0], "right": safe_operands[1]}}
    is_fixed_substring = kind == "Slice" and all(map(trees.reads_no_column, operands[1:]))
    is_part_of_date = kind == "TemporalExpr" and settings in ("Year", "Month", "Day")
    if "Function" in tree and (kind in _FUNCTIONS_OF_ANY_VALUE or is_fixed_substring or is_part_of_date):
        return {"Function": tree["Function"] | {"input": safe_operands}}
    return None
