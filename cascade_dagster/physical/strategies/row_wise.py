"""Plans the nodes that take one row at a time. Each becomes one more operator in its input's tasks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import TypedDict

import polars as pl

from cascade_dagster.columns.frames import TEXT, Schema, Size, typical_width
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators import rowwise
from cascade_dagster.operators.meters import Role, Tag
from cascade_dagster.operators.python import functions
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical.builder import Builder, SubPlan
from cascade_dagster.physical.nodes import Divided
from cascade_dagster.runners.code import function_key

_MIN_BATCHES_PER_TASK = 10  # A task's last batch is smaller than the user asked for, and should be the exception.


def plan_row_wise(builder: Builder, node: n.Node, rows: SubPlan) -> SubPlan:
    if isinstance(node, n.Each) and not builder.options.stops_early:
        if node.call_policy.has_own_workers and not isinstance(rows.operator, Divided):
            rows = builder.stored(node.origin, rows)  # The work before it should not wait for its few workers.
        rows = builder.spread(node.origin, rows, _MIN_BATCHES_PER_TASK * (node.batch_rows or 0))
    tag = builder.tag(node.origin, _role(node))
    operator, passes = _operator(node, tag, rows.schema, stops_early=builder.options.stops_early)
    # Each task numbers its own rows, so no later stage can join them in their shuffle.
    ends_shuffle = isinstance(node, n.NumberRows) and rows.is_exchanged
    partitioning = rows.partitioning.through(passes) if rows.partitioning and not ends_shuffle else None
    size = Size(rows.size.rows, rows.size.bytes * typical_width(node.schema) / typical_width(rows.schema))
    may_grow = isinstance(operator, rowwise.Compute) and operator.may_grow
    keeps_size = isinstance(node, n.Pick | n.Debug | n.Compute) and not may_grow
    keeps_order = all(passes.get(key.column) == key.column for key in rows.order)
    return replace(
        rows.then(operator, size=size, partitioning=partitioning),
        has_reliable_size=rows.has_reliable_size and keeps_size,
        order=rows.order if keeps_order else (),
    )


def _role(node: n.Node) -> str:
    """Returns the user's word for the pipe stage, or for a node that the engine added, what it does."""
    match node:
        case n.Each() if not node.batch_format:
            return Role.FUNCTION
        case n.Filter(lenient=True):
            return "early copy"
        case n.Pick() if node.origin.kind not in ("rename", "drop", "select"):
            return Role.COLUMNS
        case n.Compute() if node.origin.kind not in ("with_columns", "select", "drop"):
            return Role.CONVERT
        case n.NumberRows():
            return "number rows"
    return node.origin.kind


def _operator(node: n.Node, tag: Tag, input_schema: Schema, *, stops_early: bool) -> tuple[Operator, Mapping[str, str]]:
    """Returns the operator, and for each column that it passes on unchanged, that column's name in its input."""
    schema = node.schema
    passes = {name: name for name in input_schema if name in schema}
    operator: Operator
    match node:
        case n.Filter():
            operator = rowwise.Filter(
                tag=tag,
                schema=schema,
                condition=node.condition.expr,
                lenient=node.lenient,
                for_scan=_for_scan(node),
                **_evaluation(node),
            )
        case n.Expect():
            operator = rowwise.Expect(
                tag=tag,
                schema=schema,
                condition=node.condition.expr,
                trap=node.trap,
                warns=node.warns,
                wording=node.description,
            )
        case n.Pick():
            return rowwise.Pick(tag=tag, schema=schema, passes=node.passes), node.passes
        case n.Compute():
            exprs = tuple(value.expr for value in node.values)
            operator = rowwise.Compute(tag=tag, schema=schema, exprs=exprs, passes=node.passes, **_evaluation(node))
            return operator, node.passes
        case n.Explode():
            operator = rowwise.Explode(
                tag=tag,
                schema=schema,
                columns=node.columns,
                empty_as_null=node.empty_as_null,
                keep_nulls=node.keep_nulls,
            )
            passes = {name: name for name in passes if name not in node.columns}
        case n.Debug():
            operator = rowwise.Debug(tag=tag, schema=schema, rows=node.rows)
        case n.NumberRows():
            operator = rowwise.NumberRows(tag=tag, schema=schema, column=node.column)
        case n.Each():
            declared = node.declared(input_schema)
            operator = _calling(node, tag, declared, stops_early=stops_early)
            passes = {name: name for name in passes if name not in declared}
        case _:
            raise NotImplementedError(
                f"{type(node).__name__} has no physical operator. Lower it to other nodes in the logical plan, or add "
                "a case for it: to `_operator` in this file if it takes one row at a time, and otherwise to "
                "physical.planner._plan_node"
            )
    return operator, passes


def _for_scan(node: n.Filter) -> tuple[tuple[Keys, pl.Expr], ...]:
    """Returns the terms of the condition that may meet any rows. Those on the same columns are tried together."""
    by_columns = defaultdict[Keys, list[pl.Expr]](list)
    for term in () if node.observes_rows or node.condition.is_volatile else node.condition.conjuncts():
        if term.is_movable:
            by_columns[tuple(sorted(term.reads))].append(term.expr)
    return tuple((columns, reduce(and_, terms)) for columns, terms in by_columns.items())


def _calling(node: n.Each, tag: Tag, declared: Schema, *, stops_early: bool) -> Operator:
    assert node.args is not None, "the core form names a function's arguments"
    if not node.batch_format:
        return functions.Each(
            tag=tag,
            schema=node.schema,
            function=function_key(node),
            args=node.args,
            declares=declared,
            trap=node.trap,
            call_policy=node.call_policy,
            trickles=stops_early,
        )
    return functions.EachBatch(
        tag=tag,
        schema=node.schema,
        function=function_key(node),
        args=node.args,
        declares=declared,
        trap=node.trap,
        call_policy=node.call_policy,
        trickles=stops_early,
        format=node.batch_format,
        batch_rows=node.batch_rows,
        row_for_row=node.output != "results",
    )


class _Evaluation(TypedDict):
    """The fields that all operators share which evaluate expressions."""

    is_opaque: bool
    row_bytes: int
    growth: tuple[pl.Expr, ...] | None
    may_grow: bool


def _evaluation(node: n.Filter | n.Compute) -> _Evaluation:
    new_columns = node.made if isinstance(node, n.Compute) else {}
    row_bytes = typical_width(node.schema) if new_columns else 0
    growth: tuple[pl.Expr, ...] | None = ()
    for formula in node.formulas:
        row_bytes += formula.longest_text
        growth = None if growth is None or formula.growth is None else (*growth, *formula.growth)
    return _Evaluation(
        is_opaque=node.observes_rows,
        row_bytes=row_bytes,
        growth=growth,
        may_grow=any(dtype in TEXT or dtype.is_nested() for dtype in new_columns.values()),
    )
