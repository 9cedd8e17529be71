"""Whole queries: WITH, and UNION, INTERSECT and EXCEPT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from sqlglot import exp

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.nodes import Node
from cascade_dagster.sql.column_names import distinct_names
from cascade_dagster.sql.relations import ordering
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.frames import ROW_NUMBER
from cascade_dagster.sql.relations.scopes import Column, Context, Relation
from cascade_dagster.sql.relations.selects import plan_select
from cascade_dagster.sql.relations.tables import aliased, plan_values
from cascade_dagster.sql.relations.windows import any_order
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, error_at, located, unsupported

_MODIFIERS = ("with_", "order", "limit", "offset")


def plan_query(query: Syntax, context: Context) -> Relation:
    with located(query):
        context = _with_ctes(context, query.args.get("with_"))
        if isinstance(query, exp.Select):
            return plan_select(context, query)
        if isinstance(query, exp.Values) and not (context.outer and context.outer.domain):
            return plan_values(context, query)
        if isinstance(query, exp.SetOperation):
            relation = _plan_set_operations(context, query)
        elif isinstance(query, exp.Subquery):
            allow(query, "this", *_MODIFIERS)
            if context.outer and any(map(query.args.get, _MODIFIERS)):
                context.outer.liftable = None
            relation = plan_query(query.this, context)
        else:
            raise unsupported(query)
        binder = Binder(context, relation.node, relation.columns)
        order = ordering.order_of(binder, query, relation.columns)
        ordering.sort_and_limit(binder, order, *ordering.limits_of(binder, query), relation.link_columns)
        return replace(relation, node=binder.rows)


def _with_ctes(context: Context, clause: Syntax) -> Context:
    """A CTE is planned once, when it is first used, and sees those before it."""
    if clause is None:
        return context
    allow(clause, "expressions")
    names = [cte.alias.lower() for cte in clause.expressions]
    for name, cte in zip(names, clause.expressions, strict=True):
        allow(cte, "this", "alias", "materialized")
        if names.count(name) > 1:
            raise error_at(cte, f"two CTEs are named {name!r}")
        context = replace(context, tables={**context.tables, name: cache(partial(_plan_cte, cte, context))})
    return context


def _plan_cte(cte: Syntax, context: Context) -> Relation:
    return aliased(plan_query(cte.this, context.inside(None)), cte.args["alias"])


def _plan_set_operations(context: Context, query: Syntax) -> Relation:
    """sqlglot reads a chain from left to right, but INTERSECT binds more tightly than the others."""
    operations = [query]
    while isinstance(operations[0].this, exp.SetOperation):
        operations.insert(0, operations[0].this)
    operands, looser = [plan_query(operations[0].this, context)], []
    for operation in operations:
        allow(operation, "this", "expression", "distinct", "by_name", *(_MODIFIERS if operation is query else ()))
        right = plan_query(operation.expression, context)
        if isinstance(operation, exp.Intersect):
            operands[-1] = _combined(context, operation, operands[-1], right)
        else:
            operands.append(right)
            looser.append(operation)
    result = operands[0]
    for operation, right in zip(looser, operands[1:], strict=True):
        result = _combined(context, operation, result, right)
    return result


def _combined(context: Context, operation: Syntax, left: Relation, right: Relation) -> Relation:
    builder, is_distinct = context.builder, operation.args.get("distinct")
    with located(operation.expression):
        names, pairs = _matched_columns(left, right, by_name=bool(operation.args.get("by_name")))
        dtypes = [types.common_type(pair) for pair in pairs]
        sides = [[cast(pair[side], dtype) for pair, dtype in zip(pairs, dtypes, strict=True)] for side in range(2)]
    columns = [
        Column(name, column_value(builder.new_name(name), dtype)) for name, dtype in zip(names, dtypes, strict=True)
    ]
    keys = [*(str(column.value.column) for column in columns), *left.link_columns]

    def as_keys(relation: Relation, values: Sequence[Value], names: Sequence[str]) -> Node:
        rows, computed = builder.with_columns(relation.node, values)
        return builder.pick(rows, dict(zip(names, [*computed, *relation.link_columns], strict=True)))

    rows = as_keys(left, sides[0], keys)
    if isinstance(operation, exp.Union):
        rows = builder.merge([rows, as_keys(right, sides[1], keys)])
        return Relation(builder.distinct(rows, keys) if is_distinct else rows, columns, left.links)
    right_keys = [builder.new_name("key") for _ in keys]
    others = as_keys(right, sides[1], right_keys)
    if is_distinct:
        rows = builder.distinct(rows, keys)
    else:  # The nth copy of a row matches only the other side's nth.
        rows, keys = _with_copies_numbered(context, rows, keys)
        others, right_keys = _with_copies_numbered(context, others, right_keys)
    matched = [
        (column_value(key, rows.schema[key]), column_value(other, others.schema[other]))
        for key, other in zip(keys, right_keys, strict=True)
    ]
    how = "semi" if isinstance(operation, exp.Intersect) else "anti"
    return Relation(builder.join(rows, others, how, matched, nulls_equal=True), columns, left.links)


def _matched_columns(left: Relation, right: Relation, *, by_name: bool) -> tuple[list[str], list[list[Value]]]:
    """Returns the result's names, and for each the two sides' values."""
    if not by_name:
        if len(left.columns) != len(right.columns):
            raise CascadeError(f"one side has {len(left.columns)} columns, and the other {len(right.columns)}")
        pairs = [[one.value, other.value] for one, other in zip(left.columns, right.columns, strict=True)]
        return [column.name for column in left.columns], pairs
    spellings: dict[str, str] = {}
    sides = []
    for side in (left, right):
        names = [column.name for column in side.columns]
        if distinct_names(names) != names:
            raise CascadeError("BY NAME needs the columns of each side to have different names")
        sides.append({column.name.lower(): column.value for column in side.columns})
        for name in names:
            spellings.setdefault(name.lower(), name)
    return list(spellings.values()), [[values.get(name, v.null()) for values in sides] for name in spellings]


def _with_copies_numbered(context: Context, rows: Node, keys: list[str]) -> tuple[Node, list[str]]:
    binder, number = Binder(context, rows, []), context.builder.new_name("copy")
    order = any_order(binder)
    return context.builder.window(binder.rows, keys, order, {number: ROW_NUMBER}), [*keys, number]
