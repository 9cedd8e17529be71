"""Turns subqueries into joins.

A correlated subquery is computed for all outer rows at once, in one of two ways. If it uses the outer row only in
conditions of its WHERE, those are lifted into the join. Otherwise it runs on its domain, the distinct values of the
outer columns, as one more table in its FROM. Either way its groups, windows and limits also go by the linking columns.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl
from sqlglot import exp

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.aggregations.counts import Count
from cascade_dagster.logical.aggregations.extremes import Max, Min
from cascade_dagster.logical.nodes import Node
from cascade_dagster.sql.relations.builder import KeyPair
from cascade_dagster.sql.relations.scopes import Correlation, NeedsOuterColumn, Relation
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.comparisons import check_ordered, comparable, compare
from cascade_dagster.sql.scalars.failures import fail_where, on_other_rows
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, bare

if TYPE_CHECKING:
    from cascade_dagster.sql.relations.binder import Binder

_NEGATIONS = {"=": "!=", "!=": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def plan(binder: Binder, query: Syntax, *, lifts_any_condition: bool = False) -> tuple[Relation, bool]:
    """Returns the subquery's rows, and whether nulls match in its links."""
    builder = binder.builder
    correlation = Correlation(binder.find, query.unnest(), lifts_any_condition)
    while True:
        try:
            with on_other_rows():
                relation = binder.context.plan_query(query, binder.context.inside(correlation))
            return relation, correlation.domain is not None
        except NeedsOuterColumn as need:
            if need.correlation is not correlation:
                raise
            dtype = binder.rows.schema[need.column]
            copy = column_value(builder.new_name("outer"), dtype)
            correlation.copies[need.column] = (column_value(need.column, dtype), copy)
            passes = {str(copy.column): name for name, (_, copy) in correlation.copies.items()}
            correlation.domain = builder.distinct(builder.pick(binder.rows, passes), passes)
            correlation.liftable = None


def _only_column(relation: Relation) -> Value:
    if len(relation.columns) != 1:
        raise CascadeError(f"the subquery must give one column, not {len(relation.columns)}")
    return relation.columns[0].value


def _attach(binder: Binder, rows: Node, pairs: list[KeyPair], nulls_equal: bool) -> None:
    """Adds the columns of rows of which each outer row has at most one. Without keys there must be exactly one."""
    binder.rows = binder.builder.join(binder.rows, rows, "left" if pairs else "inner", pairs, nulls_equal=nulls_equal)


def scalar(binder: Binder, query: Syntax) -> Value:
    relation, nulls_equal = plan(binder, query)
    value, builder = _only_column(relation), binder.builder
    if relation.is_single_row and relation.links:
        _attach(binder, relation.node, list(relation.links), nulls_equal)
        return value
    only, count = builder.new_name("subquery"), builder.new_name("rows")
    totals = builder.aggregate(relation.node, relation.link_columns, {only: Min(value.column), count: Count(None)})
    result = column_value(only, value.dtype)
    if not (relation.is_single_row or relation.links):
        # It is checked before the join, so that a comparison with it is of plain columns and can be the join's key.
        with on_other_rows():
            totals, (only,) = builder.with_columns(totals, [_of_one_row(result, count)], "subquery")
        result = column_value(only, value.dtype)
    _attach(binder, totals, list(relation.links), nulls_equal)
    return _of_one_row(result, count) if relation.links else result


def _of_one_row(value: Value, count: str) -> Value:
    reason = "a subquery that is used as a value gave more than one row"
    return Value(fail_where(pl.col(count) > 1, value.expr, reason), value.dtype)


def exists(binder: Binder, query: Syntax) -> Value:
    relation, nulls_equal = plan(binder, query)
    count = binder.builder.new_name("rows")
    totals = binder.builder.aggregate(relation.node, relation.link_columns, {count: Count(None)})
    _attach(binder, totals, list(relation.links), nulls_equal)
    return Value(pl.col(count).fill_null(0) > 0, v.BOOLEAN)


def quantified(binder: Binder, value: Value, sign: str, query: Syntax, *, for_all: bool) -> Value:
    """`value <sign> ANY (query)`, or ALL. If no row decides it, a null on either side makes it null."""
    if sign not in _NEGATIONS:
        raise CascadeError(f"{sign} does not go with ANY or ALL")
    if for_all:
        return Value(~quantified(binder, value, _NEGATIONS[sign], query, for_all=False).expr, v.BOOLEAN)
    relation, nulls_equal = plan(binder, query)
    builder = binder.builder
    value, member = comparable(value, _only_column(relation))
    check_ordered(member)
    rows, (members,) = builder.with_columns(relation.node, [member])
    count, present, least, most = map(builder.new_name, ("rows", "values", "least", "greatest"))
    aggregations = {count: Count(None), present: Count(members), least: Min(members), most: Max(members)}
    _attach(binder, builder.aggregate(rows, relation.link_columns, aggregations), list(relation.links), nulls_equal)
    if sign == "=":
        candidates = replace(relation, node=builder.filter(rows, [pl.col(members).is_not_null()]))
        is_met = _has_match(binder, candidates, (value, column_value(members, member.dtype)), nulls_equal)
    else:
        extremes = (column_value(name, member.dtype) for name in (least, most))
        is_met = pl.any_horizontal(compare(sign, value, extreme).expr for extreme in extremes)
    is_unknown = _meets_null(value, count, present)
    return Value(pl.when(is_met).then(True).when(is_unknown).then(None).otherwise(False), v.BOOLEAN)


def _meets_null(value: Value, count: str, present: str) -> pl.Expr:
    """Whether comparing the value with `count` members, of which `present` are not null, involves a null."""
    return (pl.col(count).fill_null(0) > 0) & (value.expr.is_null() | (pl.col(present) < pl.col(count)))


def _keep_non_members(binder: Binder, value: Value, query: Syntax) -> None:
    """NOT IN is an anti join, less the rows for which a null on either side makes it unknown."""
    relation, nulls_equal = plan(binder, query)
    builder = binder.builder
    value, member = comparable(value, _only_column(relation))
    check_ordered(member)
    rows, (members,) = builder.with_columns(relation.node, [member])
    pairs = [*relation.links, (value, column_value(members, member.dtype))]
    binder.rows = builder.join(binder.rows, rows, "anti", pairs, nulls_equal=nulls_equal)
    count, present = map(builder.new_name, ("rows", "values"))
    totals = builder.aggregate(rows, relation.link_columns, {count: Count(None), present: Count(members)})
    _attach(binder, totals, list(relation.links), nulls_equal)
    binder.rows = builder.filter(binder.rows, [~_meets_null(value, count, present)])


def _has_match(binder: Binder, relation: Relation, pair: KeyPair, nulls_equal: bool) -> pl.Expr:
    builder, pairs = binder.builder, [*relation.links, pair]
    # The outer rows have the linking columns already, so these need new names.
    copies = [column_value(builder.new_name("key"), inner.dtype) for _, inner in pairs]
    passes = {str(copy.column): str(inner.column) for copy, (_, inner) in zip(copies, pairs, strict=True)}
    distinct = builder.distinct(builder.pick(relation.node, passes), passes)
    _attach(binder, distinct, [(outer, copy) for (outer, _), copy in zip(pairs, copies, strict=True)], nulls_equal)
    return copies[-1].expr.is_not_null()


def filter_by_join(binder: Binder, condition: Syntax) -> bool:
    """Applies EXISTS, IN or their negations as a semi or anti join. Returns False for any other condition."""
    is_negated = isinstance(condition, exp.Not)
    test = bare(condition.this) if is_negated else condition
    if isinstance(test, exp.Exists):
        allow(test, "this")
        query, values = test.this, []
    elif isinstance(test, exp.In) and test.args.get("query"):
        allow(test, "this", "query")
        if is_negated:
            _keep_non_members(binder, binder.bind(test.this), test.args["query"])
            return True
        tested = test.this.expressions if isinstance(test.this, exp.Tuple) else [test.this]
        query, values = test.args["query"], [binder.bind(part) for part in tested]
    else:
        return False
    relation, nulls_equal = plan(binder, query, lifts_any_condition=True)
    if values and len(values) != len(relation.columns):
        raise CascadeError(f"the subquery must give as many columns as IN tests, which is {len(values)}")
    if not (values or relation.links or relation.conditions):
        relation = replace(relation, node=binder.builder.limit(relation.node, 1))
    pairs = [comparable(value, column.value) for value, column in zip(values, relation.columns, strict=False)]
    rows = relation.node
    if nulls_equal:
        rows = binder.builder.filter(rows, [member.expr.is_not_null() for _, member in pairs])
    how, pairs = "anti" if is_negated else "semi", [*relation.links, *pairs]
    binder.rows = binder.builder.join(binder.rows, rows, how, pairs, relation.conditions, nulls_equal=nulls_equal)
    return True
