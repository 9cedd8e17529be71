"""Plans the nodes that need all of a group's rows at once: windows, pivots and buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.window_steps import copied_rows
from cascade_dagster.operators.python.buffers import Buffer
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.window.clusters import can_cluster
from cascade_dagster.operators.window.segments import over_segments
from cascade_dagster.operators.window.whole_groups import Pivot, WholeGroups, Window
from cascade_dagster.physical.builder import (
    SPREAD_ROWS,
    Builder,
    MakeOperator,
    SubPlan,
    total_size,
    with_blocking_operator,
)
from cascade_dagster.runners.code import function_key


def grouped(
    builder: Builder,
    node: n.Node,
    inputs: Sequence[SubPlan],
    keys: Sequence[Keys],
    make: MakeOperator,
    passes: Sequence[str],
) -> SubPlan:
    """Runs an operator with each group's rows in one task. It leaves the first input's columns `passes` as they are."""
    if not keys[0]:
        return with_blocking_operator(make, [builder.gathered(node.origin, rows) for rows in inputs], 1)
    calls_python = with_blocking_operator(make, inputs, None).operator.calls_python
    is_costly = calls_python or isinstance(node, n.Buffer)  # A compiled function, too, has one core in each task.
    must_spread = is_costly and builder.budget.slots > 1 and total_size(inputs).rows >= SPREAD_ROWS
    rows, (partitioning, *_) = builder.co_partition(node.origin, inputs, keys, make, must_spread=must_spread)
    return replace(rows, partitioning=partitioning and partitioning.through({name: name for name in passes}))


def holding_all_rows(operator: WholeGroups | Buffer) -> MakeOperator:
    """Returns what gives the operator its inputs, and tells it to expect all their bytes."""

    def make(inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Operator:
        return replace(operator, inputs=inputs, expected=sum(size.working for size in sizes))

    return make


def suits_clustering(builder: Builder, node: n.Window | n.Aggregate, rows: SubPlan) -> bool:
    """Returns whether the kernels should bring the node's groups together."""
    is_large = builder.uses_kernels(rows.size.rows)
    return is_large and bool(node.keys) and not node.observes_rows and can_cluster(rows.schema, node.keys, node.order)


def plan_window(builder: Builder, node: n.Window, rows: SubPlan) -> SubPlan:
    exprs, lists, one_by_one = list[pl.Expr](), list[pl.Expr](), list[Formula]()
    new_columns, window_lengths = list[str](), list[pl.Expr]()
    for value in node.values:
        types = node.made_by(value, rows.schema)
        is_nested = any(dtype.is_nested() for dtype in types.values())
        if is_nested and value.expr.meta.is_scalar(schema=rows.schema):
            lists.append(value.expr)
        else:
            exprs.append(node.over_group(value))
        one_by_one += value.one_by_one(list(types))
        new_columns += types
        window_lengths += (node.over_group(Formula(length)) for length in copied_rows(value, rows.schema))
    window = Window(
        tag=builder.tag(node.origin, "window"),
        schema=node.schema,
        expected=0,
        keys=node.keys,
        order=node.order,
        is_opaque=node.observes_rows,
        exprs=tuple(exprs),
        lists=tuple(lists),
        one_by_one=tuple(one_by_one),
        makes=tuple(new_columns),
        copied_rows=pl.sum_horizontal(length.cast(pl.Int64) for length in window_lengths) if window_lengths else None,
    )
    has_plain_columns = not lists and len(one_by_one) == len(new_columns)
    if has_plain_columns and suits_clustering(builder, node, rows):
        formulas = zip(one_by_one, new_columns, strict=True)
        segmented = tuple(over_segments(formula, rows.schema, node.schema[name]) for formula, name in formulas)
        window = replace(window, uses_kernels=True, segmented=segmented)
    passes = [name for name in rows.schema if name not in new_columns]
    return grouped(builder, node, [rows], [node.keys], holding_all_rows(window), passes)


def plan_pivot(builder: Builder, node: n.Pivot, rows: SubPlan) -> SubPlan:
    pivot = Pivot(
        tag=builder.tag(node.origin, "spread"),
        schema=node.schema,
        expected=0,
        keys=node.keys,
        is_opaque=False,
        column=node.column,
        cell=node.cell,
        values=node.typed_values(rows.schema),
        absent=node.absent,
        has_all_values=node.are_found,
    )
    return grouped(builder, node, [rows], [node.keys], holding_all_rows(pivot), node.keys)


def plan_buffer(builder: Builder, node: n.Buffer, inputs: Sequence[SubPlan]) -> SubPlan:
    can_cluster_all = all(map(can_cluster, (rows.schema for rows in inputs), node.keys, node.orders))
    buffer = Buffer(
        tag=builder.tag(node.origin, "buffer"),
        schema=node.schema,
        expected=0,
        function=function_key(node),
        keys=node.keys,
        orders=node.orders,
        declares=node.declares,
        trap=node.trap,
        logs_keys=node.logs_keys,
        call_policy=node.call_policy,
        uses_kernels=builder.uses_kernels(total_size(inputs).rows) and bool(node.keys[0]) and can_cluster_all,
    )
    return grouped(builder, node, inputs, node.keys, holding_all_rows(buffer), node.keys[0])
