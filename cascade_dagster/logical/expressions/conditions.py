"""Takes conditions apart: into conjuncts, into comparisons with constants, and into what cannot raise an error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import Schema, contains, empty
from cascade_dagster.logical import trees
from cascade_dagster.logical.trees import Tree, unaliased

FLIPPED = {"Eq": "Eq", "Lt": "Gt", "LtEq": "GtEq", "Gt": "Lt", "GtEq": "LtEq"}
"""The operator that means the same when its operands change places."""

_SIGNS = {"Eq": "=", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_COMPARISONS = {*FLIPPED, "NotEq", "EqValidity", "NotEqValidity"}
_NULL_PROPAGATING = {*FLIPPED, "NotEq", "Plus", "Minus", "Multiply", "TrueDivide"}
_AND = {"And", "LogicalAnd"}
_OR = {"Or", "LogicalOr"}
_CONNECTIVES = {"Not", "AllHorizontal", "AnyHorizontal"}
_TESTS = {"IsNull", "IsNotNull", "IsNan", "IsNotNan", "IsIn", "IsBetween", "StartsWith", "EndsWith", "Contains"}


class Comparison(NamedTuple):
    """In a row that meets it, `column <sign> value` holds for one of the `values`."""

    column: str
    sign: str
    values: pl.Expr


def conjuncts(tree: Tree) -> list[Tree]:
    """Returns the terms of a chain such as `a & b & c`, in order."""
    return _chained_terms(tree, _AND)


def disjuncts(tree: Tree) -> list[Tree]:
    """Returns the terms of a chain such as `a | b | c`, in order."""
    return _chained_terms(tree, _OR)


def _chained_terms(tree: Tree, operators: set[str]) -> list[Tree]:
    terms, pending = [], [tree]
    while pending:
        term = pending.pop()
        match unaliased(term):
            case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in operators:
                pending += (right, left)
            case _:
                terms.append(term)
    return terms


def cannot_raise(tree: Tree, schema: Schema) -> bool:
    """Whether the condition is known to work on any values of its columns."""
    match unaliased(tree):
        case {"Column": _}:
            return True
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _AND | _OR:
            return cannot_raise(left, schema) and cannot_raise(right, schema)
        case {"BinaryExpr": {"op": op, "left": {"Column": left}, "right": {"Column": right}}}:
            are_integers = schema[left].is_signed_integer() and schema[right].is_signed_integer()
            return op in _COMPARISONS and (schema[left] == schema[right] or are_integers)
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _COMPARISONS:
            sides = ((left, right), (right, left))
            return any(cannot_raise(value, schema) and _is_plain_constant(other) for value, other in sides)
        case {"Function": {"function": function, "input": [first, *rest]}}:
            name = trees.function_name(function)
            if name in _CONNECTIVES:
                return all(cannot_raise(operand, schema) for operand in (first, *rest))
            return name in _TESTS and cannot_raise(first, schema) and all(map(_is_plain_constant, rest))
    return False


def rejects_nulls_in(tree: Tree, schema: Schema) -> frozenset[str]:
    """Returns the columns in which a null is known to make the condition null or false."""
    match unaliased(tree):
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _AND:
            return rejects_nulls_in(left, schema) | rejects_nulls_in(right, schema)
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _OR:
            return rejects_nulls_in(left, schema) & rejects_nulls_in(right, schema)
        case {"Function": {"function": {"Boolean": "IsNotNull"}, "input": [value]}}:
            return _null_with(value, schema)
    return _null_with(tree, schema)


def _null_with(tree: Tree, schema: Schema) -> frozenset[str]:
    """Returns the columns in which a null is known to make the value null."""
    match unaliased(tree):
        case {"Column": name}:
            return frozenset([name])
        case {"Cast": {"expr": value}} if not _is_nested(tree, schema):
            return _null_with(value, schema)
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _NULL_PROPAGATING:
            if op in _COMPARISONS or not _is_nested(tree, schema):
                return _null_with(left, schema) | _null_with(right, schema)
        case {"Function": {"function": {"Boolean": "Not" | {"IsBetween": _}}, "input": [value, *_]}}:
            return _null_with(value, schema)
        case {"Function": {"function": {"Boolean": {"IsIn": {"nulls_equal": False}}}, "input": [value, _]}}:
            return _null_with(value, schema)
        case {"Function": {"function": {"StringExpr": _} as function, "input": [value, _]}}:
            return _null_with(value, schema) if trees.function_name(function) in _TESTS else frozenset()
    return frozenset()


def _is_nested(tree: Tree, schema: Schema) -> bool:
    """A cast or arithmetic that gives a list or a struct may put a null inside it, so that the value is not null."""
    return any(
        dtype.is_nested() for dtype in empty(schema).lazy().select(trees.expression(tree)).collect_schema().dtypes()
    )


def comparisons(tree: Tree) -> list[Comparison]:
    """Returns the comparisons with constants that one term stands for. It is empty for any other kind of term."""
    match unaliased(tree):
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in FLIPPED:
            for column, operator, constant in ((left, op, right), (right, FLIPPED[op], left)):
                if "Column" in column and _is_plain_constant(constant):
                    return [Comparison(column["Column"], _SIGNS[operator], trees.expression(constant))]
        case {"Function": {"function": {"Boolean": {**test}}, "input": [{"Column": name}, *rest]}}:
            constants = list(map(trees.expression, rest)) if all(map(_is_plain_constant, rest)) else []
            if constants and "IsBetween" in test:
                return [Comparison(name, ">=", constants[0]), Comparison(name, "<=", constants[1])]
            if constants and test.get("IsIn") == {"nulls_equal": False}:
                return [Comparison(name, "=", constants[0].explode())]
    return []


def may_hold(tree: Tree, low: Callable[[str], pl.Expr], high: Callable[[str], pl.Expr]) -> pl.Expr:
    """Returns a test that is false where no value from a column's `low` to its `high` can meet the condition."""
    match unaliased(tree):
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _AND:
            return may_hold(left, low, high) & may_hold(right, low, high)
        case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _OR:
            return may_hold(left, low, high) | may_hold(right, low, high)
    tests = [pl.lit(True)]
    for column, sign, values in comparisons(tree):
        if "<" not in sign:
            tests.append(high(column) >= values.min())
        if ">" not in sign:
            tests.append(low(column) <= values.max())
    return pl.all_horizontal(tests)


def _is_plain_constant(tree: Tree) -> bool:
    """An enum is not plain: a column beside one is cast to it, which can fail, and is compared in the enum's order."""
    if not trees.reads_no_column(tree):
        return False
    types = pl.LazyFrame().select(trees.expression(tree)).collect_schema().dtypes()
    return bool(types) and not contains(types[0], lambda leaf: leaf == pl.Enum)
