"""Binds each kind of expression. A kind or an argument that is not listed here is refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

import polars as pl
from sqlglot import exp

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.column_names import ARITHMETIC_SIGNS, COMPARISON_SIGNS
from cascade_dagster.sql.functions import FUNCTIONS, call, dates, nested, patterns, table, text
from cascade_dagster.sql.relations import subqueries
from cascade_dagster.sql.scalars import arithmetic, times, values as v
from cascade_dagster.sql.scalars.casts import cast, unified
from cascade_dagster.sql.scalars.comparisons import compare, is_among
from cascade_dagster.sql.scalars.failures import failing_as_null, only_where
from cascade_dagster.sql.scalars.types import MAX_DIGITS
from cascade_dagster.sql.scalars.values import Value
from cascade_dagster.sql.syntax import Syntax, allow, bare, terms, unsupported
from cascade_dagster.sql.type_names import named_type

if TYPE_CHECKING:
    from cascade_dagster.sql.relations.binder import Binder

    Handler = Callable[[Binder, Syntax], Value]

SPECIAL_FUNCTIONS = ("coalesce", "ifnull", "struct_pack")
"""These need their arguments' syntax, and so are not in the table of functions."""

_HANDLERS: dict[type, tuple[Handler, Sequence[str]]] = {}


def bind(binder: Binder, node: Syntax) -> Value:
    if type(node) not in _HANDLERS:
        raise unsupported(node)
    handler, arguments = _HANDLERS[type(node)]
    allow(node, *arguments)
    return handler(binder, node)


def _binds(*kinds: type, arguments: str = "this expression") -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(kinds, (handler, arguments.split())))
        return handler

    return register


def _called(binder: Binder, name: str, *arguments: Syntax) -> Value:
    return call(name, [binder.bind(argument) for argument in arguments if argument is not None])


def _boolean(expr: pl.Expr) -> Value:
    return Value(expr, v.BOOLEAN)


_binds(exp.Null)(lambda binder, node: v.null())
_binds(exp.Boolean)(lambda binder, node: _boolean(pl.lit(node.this)))
_binds(exp.Not)(lambda binder, node: _boolean(~binder.condition(node.this)))
_binds(exp.Placeholder)(lambda binder, node: binder.context.params[node.name])
_binds(exp.Pow)(lambda binder, node: _called(binder, "pow", node.this, node.expression))
_binds(exp.RegexpLike)(lambda binder, node: _called(binder, "regexp_matches", node.this, node.expression))
_binds(exp.RegexpFullMatch)(lambda binder, node: _called(binder, "regexp_full_match", node.this, node.expression))
_binds(exp.Array, arguments="expressions")(lambda binder, node: _called(binder, "list_value", *node.expressions))
_binds(exp.DayOfWeek, arguments="this zero_based")(lambda binder, node: _called(binder, "dayofweek", node.this))
_binds(exp.Exists, arguments="this")(lambda binder, node: subqueries.exists(binder, node.this))
_binds(exp.Subquery, arguments="this")(lambda binder, node: subqueries.scalar(binder, node.this))


@_binds(exp.Literal, arguments="this is_string")
def _literal(binder: Binder, node: Syntax) -> Value:
    if node.is_string:
        return v.text_literal(node.this)
    digits = node.this.replace("_", "")
    if digits.isdigit():
        return v.integer_literal(int(digits))
    if "e" in digits.lower() or len(digits) - 1 > MAX_DIGITS:
        return Value(pl.lit(float(digits), v.DOUBLE), v.DOUBLE)
    dtype = pl.Decimal(len(digits) - 1, len(digits.partition(".")[2]))
    return Value(pl.lit(Decimal(digits), dtype), dtype)


@_binds(exp.Neg)
def _negation(binder: Binder, node: Syntax) -> Value:
    value = binder.bind(node.this)
    if value.is_literal and value.dtype.is_integer():
        return v.integer_literal(-value.constant(""))
    return arithmetic.negated(value)


@_binds(*ARITHMETIC_SIGNS)
def _arithmetic(binder: Binder, node: Syntax) -> Value:
    return arithmetic.calculate(ARITHMETIC_SIGNS[type(node)], binder.bind(node.this), binder.bind(node.expression))


@_binds(exp.DPipe, arguments="this expression safe")
def _concatenation(binder: Binder, node: Syntax) -> Value:
    return nested.concatenated(binder.bind(node.this), binder.bind(node.expression))


@_binds(*COMPARISON_SIGNS)
def _comparison(binder: Binder, node: Syntax) -> Value:
    sign, left, right = COMPARISON_SIGNS[type(node)], binder.bind(node.this), node.expression
    if not isinstance(right, exp.Any | exp.All):
        return compare(sign, left, binder.bind(right))
    if not isinstance(right.this, exp.Query):
        raise CascadeError("ANY and ALL take a subquery; for a list, use list_contains")
    return subqueries.quantified(binder, left, sign, right.this, for_all=isinstance(right, exp.All))


@_binds(exp.And, exp.Or)
def _connective(binder: Binder, node: Syntax) -> Value:
    first, *rest = terms(node, type(node))
    is_and, result = isinstance(node, exp.And), binder.condition(first)
    for term in rest:
        with only_where(result.ne_missing(not is_and)):
            result = result & binder.condition(term) if is_and else result | binder.condition(term)
    return _boolean(result)


@_binds(exp.Is, arguments="this expression negate")
def _is(binder: Binder, node: Syntax) -> Value:
    if isinstance(node.expression, exp.Null):
        result = binder.bind(node.this).expr.is_null()
    elif isinstance(node.expression, exp.Boolean):
        result = binder.condition(node.this).eq_missing(node.expression.this)
    else:
        raise unsupported(node)
    return _boolean(~result if node.args.get("negate") else result)


@_binds(exp.Between, arguments="this low high")
def _between(binder: Binder, node: Syntax) -> Value:
    value, low, high = (binder.bind(node.args[name]) for name in ("this", "low", "high"))
    if any(part.dtype.is_float() for part in (value, low, high)):
        value, low, high = unified([value, low, high])
    return _boolean(compare(">=", value, low).expr & compare("<=", value, high).expr)


@_binds(exp.In, arguments="this expressions query")
def _in(binder: Binder, node: Syntax) -> Value:
    value = binder.bind(node.this)
    if node.args.get("query"):
        return subqueries.quantified(binder, value, "=", node.args["query"], for_all=False)
    if not node.expressions:
        raise CascadeError("IN needs at least one value")
    return is_among(value, [binder.bind(candidate) for candidate in node.expressions])


@_binds(exp.Like, exp.ILike, arguments="this expression negate")
def _like(binder: Binder, node: Syntax, escape: str = "") -> Value:
    value, pattern = table.text(binder.bind(node.this)), table.text(binder.bind(node.expression))
    if isinstance(node, exp.ILike):
        value, pattern = text.lower(value), text.lower(pattern)
    written = Value(pattern, v.TEXT).constant("a LIKE pattern")
    result = pl.lit(None, v.BOOLEAN) if written is None else patterns.like(value, written, escape)
    return _boolean(~result if node.args.get("negate") else result)


@_binds(exp.Escape)
def _escape(binder: Binder, node: Syntax) -> Value:
    if not isinstance(node.this, exp.Like | exp.ILike):
        raise unsupported(node)
    return _like(binder, node.this, table.constant_text(binder.bind(node.expression)))  # type: ignore[call-arg]


@_binds(exp.Case, arguments="this ifs default")
def _case(binder: Binder, node: Syntax) -> Value:
    branches = [(branch.this, branch.args["true"]) for branch in node.args["ifs"]]
    return _first_branch(binder, node.this and binder.bind(node.this), branches, node.args.get("default"))


@_binds(exp.If, arguments="this true false")
def _if(binder: Binder, node: Syntax) -> Value:
    return _first_branch(binder, None, [(node.this, node.args["true"])], node.args.get("false"))


def _first_branch(binder: Binder, operand: Value | None, branches: Sequence[Syntax], default: Syntax) -> Value:
    tests, results = [], []
    is_undecided: pl.Expr | None = None
    for test, result in branches:
        with only_where(is_undecided):
            tests.append(binder.condition(test) if operand is None else compare("=", operand, binder.bind(test)).expr)
            with only_where(tests[-1]):
                results.append(binder.bind(result))
        is_undecided = ~pl.any_horizontal(tests).fill_null(False)
    with only_where(is_undecided):
        results.append(v.null() if default is None else binder.bind(default))
    *chosen, otherwise = unified(results)
    choice = otherwise.expr
    for test, value in zip(reversed(tests), reversed(chosen), strict=True):
        choice = pl.when(test).then(value.expr).otherwise(choice)
    return Value(choice, otherwise.dtype)


def _coalesce(binder: Binder, arguments: Sequence[Syntax]) -> Value:
    values: list[Value] = []
    for argument in arguments:
        with only_where(pl.all_horizontal(value.expr.is_null() for value in values) if values else None):
            values.append(binder.bind(argument))
    values = unified(values)
    return Value(pl.coalesce(value.expr for value in values), values[0].dtype)


@_binds(exp.Cast, arguments="this to")
def _cast(binder: Binder, node: Syntax) -> Value:
    value, dtype = binder.bind(node.this), named_type(node.to)
    if dtype == v.INTERVAL and value.dtype == v.TEXT:
        return times.parsed_interval(table.constant_text(value))
    return cast(value, dtype)


@_binds(exp.TryCast, arguments="this to safe requires_string")
def _try_cast(binder: Binder, node: Syntax) -> Value:
    value = binder.bind(node.this)
    with failing_as_null():
        return cast(value, named_type(node.to))


@_binds(exp.Interval, arguments="this unit")
def _interval(binder: Binder, node: Syntax) -> Value:
    count, unit = binder.bind(node.this), node.text("unit")
    if count.dtype == v.TEXT:
        return times.parsed_interval(f"{table.constant_text(count)} {unit}")
    return times.interval(count, times.unit_named(unit))


@_binds(exp.Anonymous, arguments="this expressions")
def _call(binder: Binder, node: Syntax) -> Value:
    name = node.name.lower()
    if name == "struct_pack":
        return _struct(binder, node)
    if name in ("coalesce", "ifnull") and node.expressions:
        return _coalesce(binder, node.expressions)
    if name not in FUNCTIONS:
        raise CascadeError(f"{name} is not allowed here")
    return _called(binder, name, *node.expressions)


@_binds(exp.Extract)
def _extract(binder: Binder, node: Syntax) -> Value:
    return dates.date_part(node.name, binder.bind(node.expression).without_months())


@_binds(exp.AtTimeZone, arguments="this zone")
def _at_time_zone(binder: Binder, node: Syntax) -> Value:
    return _called(binder, "timezone", node.args["zone"], node.this)


@_binds(exp.Substring, arguments="this start length")
def _substring(binder: Binder, node: Syntax) -> Value:
    return _called(binder, "substring", node.this, node.args.get("start"), node.args.get("length"))


@_binds(exp.StrPosition, arguments="this substr")
def _position(binder: Binder, node: Syntax) -> Value:
    return _called(binder, "strpos", node.this, node.args["substr"])


@_binds(exp.Trim, arguments="this expression position")
def _trim(binder: Binder, node: Syntax) -> Value:
    name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.args.get("position"), "trim")
    return _called(binder, name, node.this, node.expression)


@_binds(exp.Struct, arguments="expressions")
def _struct(binder: Binder, node: Syntax) -> Value:
    fields = node.expressions
    names = {field.name.lower() for field in fields if isinstance(field, exp.PropertyEQ)}
    if not fields or len(names) < len(fields):
        raise CascadeError("each field of a struct needs a name of its own, as in {'a': 1, 'b': 2}")
    return nested.struct_of({field.name: binder.bind(field.expression) for field in fields})


@_binds(exp.Dot)
def _dot(binder: Binder, node: Syntax) -> Value:
    if not isinstance(node.expression, exp.Identifier):
        raise CascadeError("a call after a dot is not supported; pass the value as the first argument")
    return nested.field_of(binder.bind(node.this), node.expression.name)


@_binds(exp.Bracket, arguments="this expressions source_offset")
def _subscript(binder: Binder, node: Syntax) -> Value:
    if len(node.expressions) != 1:
        raise unsupported(node)
    value, index = binder.bind(node.this), bare(node.expressions[0])
    if not isinstance(index, exp.Slice):
        return call("struct_extract" if value.dtype == pl.Struct else "list_extract", [value, binder.bind(index)])
    allow(index, "this", "expression")
    first = binder.bind(index.this)
    last = binder.bind(index.expression) if index.expression else v.integer_literal(-1)
    return call("list_slice", [value, first, last])
