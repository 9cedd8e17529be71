"""Plans the pipe stages that bring equal keys together: aggregates, `unique`, windows and buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from cascade_dagster.frames import MIB, Schema, Size, hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Steps
from cascade_dagster.logical.aggregations.counts import CountDistinct
from cascade_dagster.logical.aggregations.custom import Aggregator
from cascade_dagster.logical.keys import Keys
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.buffers import Buffer
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.reducers import Aggregating, Combine, InPython, KeepOne, Reduce, Reducer
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.whole_groups import AggregateWhole, Window
from cascade_dagster.physical import fusion
from cascade_dagster.physical.builder import SPREAD_ROWS, Build, Builder, Rows, built, total_size

_COMBINE_BYTES = 128 * MIB
_LEAST_REDUCTION = 0.75
_FEW_GROUPS = 20_000
_DOMINANT_SHARE, _DOMINANT_ROWS, _SAMPLED_PLACES = 0.1, 10_000, 8


def _grouped(
    builder: Builder, node: n.Node, inputs: Sequence[Rows], keys: Sequence[Keys], build: Build, passes: Sequence[str]
) -> Rows:
    """`passes` are the first input's columns that the operator leaves as they are."""
    if not keys[0]:
        return built(build, [builder.gathered(node.origin, rows) for rows in inputs], 1)
    in_python = built(build, inputs, None).operator.calls_python
    must_spread = in_python and builder.budget.slots > 1 and total_size(inputs).rows >= SPREAD_ROWS
    rows, (claim, *_) = builder.together(node.origin, inputs, keys, build, must_spread=must_spread)
    return replace(rows, partitioning=claim and claim.through({name: name for name in passes}))


def _holding(kind: Callable[..., Operator], tag: Tag, node: n.Node, **settings: Any) -> Build:
    """For an operator that holds all its rows, or else spills."""
    return lambda inputs, sizes: kind(
        tag=tag, schema=node.schema, inputs=inputs, expected=sum(size.working for size in sizes), **settings
    )


def _settings(node: n.Node, reducer: Reducer) -> dict[str, Any]:
    return {"reducer": reducer, "is_opaque": node.observes_rows, "can_fuse": fusion.can_fuse(node)}


def reduce(
    builder: Builder, node: n.Node, rows: Rows, reducer: Reducer, schema: Schema, by: Keys, *, role: str | None = None
) -> Rows:
    """Runs a reducer with rows brought together `by` some of its keys, reducing before the shuffle where that pays."""
    origin, budget, settings = node.origin, builder.budget, _settings(node, reducer)
    combines, has_keys = builder.partitioned_on(origin, rows, by) is None, set(reducer.keys) <= rows.schema.keys()
    groups, remains = (rows.size.rows, 1.0) if reducer.keys else (1.0, 0.0)
    is_sampled = combines and reducer.keys and has_keys and rows.size.bytes >= SMALL
    if sample := builder.sample(origin, rows, reducer.keys) if is_sampled else None:
        rows, groups = replace(rows, size=sample.size, is_sized=True), sample.distinct_among(sample.size.rows)
        fitting = min(_COMBINE_BYTES, budget.per_task(budget.slots) / 8) / max(rows.size.working, 1)
        chunk_rows = max(1, rows.size.rows * min(fitting, 1 / (rows.tasks or 1)))
        remains = sample.distinct_among(chunk_rows) / chunk_rows
    size, tag = rows.size, builder.tag(origin, role or origin.kind)
    width = size.width + 16 * (len(schema) - len(reducer.keys))
    result, one_row = Size(groups, groups * width), isinstance(node, n.Aggregate) and not reducer.keys

    def build(from_rows: bool, inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Reduce:
        own: dict[str, Any] = settings | {"from_rows": from_rows, "always_one_row": one_row}
        return Reduce(tag=tag, schema=schema, inputs=inputs, expected=2 * min(result.working, sizes[0].working), **own)

    def partly_reduced(given: Rows) -> Rows:
        left = max(size.rows * remains, groups)
        chunk_bytes = budget.batch_bytes if groups < _FEW_GROUPS else _COMBINE_BYTES  # small ones stay in the caches
        own: dict[str, Any] = settings | {"schema": reducer.state_schema(given.schema), "most_bytes": chunk_bytes}
        own["can_fuse"] &= remains < 1  # a query gains nothing where it is not known to reduce
        states = given.then(Combine, builder.tag(origin, "partial"), Size(left, left * width), **own)
        return replace(states, is_sized=remains < 1)

    needs_no_shuffle = (
        builder.partitions is None
        and not (reducer.calls_python or rows.calls_python)
        and builder.may_gather(size)
        and set(by) <= rows.schema.keys()  # in case it is shuffled after all
    )
    may_fuse = combines and needs_no_shuffle and groups < size.rows / 4 and "one_query" not in builder.disabled
    if may_fuse and (operator := fusion.alone((states := partly_reduced(rows)).operator, result, budget)):
        builder.note(origin, "aggregated as it is read", f"about {groups:,.0f} groups fit the budget")
        rows = replace(states, operator=operator, size=result, tasks=1, is_sized=True, can_run_again=False)
        return replace(built(partial(build, False), [rows], 1), size=result)
    # For rows that fit, one hash table for them all is the fastest.
    is_whole = (
        needs_no_shuffle
        and remains > 0.1
        and builder.fits(replace(build(True, (rows.operator,), [size]), expected=size.working))
    )
    combines = combines and not is_whole and not (sample and remains >= _LEAST_REDUCTION)
    if sample:
        chosen = "partly aggregated first" if combines else "not partly aggregated"
        builder.note(origin, chosen, f"about {groups:,.0f} groups; {remains:.0%} of the rows would remain")
    if combines:
        rows = partly_reduced(builder.spread(origin, rows) if reducer.calls_python else rows)
    return replace(_grouped(builder, node, [rows], [by], partial(build, not combines), by), size=result)


def plan_unique(builder: Builder, node: n.Unique, rows: Rows) -> Rows:
    return reduce(builder, node, rows, KeepOne(node.keys, node.order, node.keep), node.schema, node.keys)


def plan_window(builder: Builder, node: n.Window, rows: Rows) -> Rows:
    made = {value: node.made_by(value, rows.schema) for value in node.values}
    lists = [
        value
        for value, types in made.items()
        if any(dtype.is_nested() for dtype in types.values()) and value.expr.meta.is_scalar(schema=rows.schema)
    ]
    exprs = tuple(node.over_group(value) for value in node.values if value not in lists)
    own = {"keys": node.keys, "order": node.order, "exprs": exprs, "lists": tuple(value.expr for value in lists)}
    passes = [name for name in rows.schema if not any(name in types for types in made.values())]
    build = _holding(Window, builder.tag(node.origin, "window"), node, is_opaque=node.observes_rows, **own)
    return _grouped(builder, node, [rows], [node.keys], build, passes)


def plan_buffer(builder: Builder, node: n.Buffer, inputs: Sequence[Rows]) -> Rows:
    own = {"keys": node.keys, "orders": node.orders, "declares": node.declares, "trap": node.trap}
    build = _holding(Buffer, builder.tag(node.origin, "buffer"), node, function=builder.function_key(node), **own)
    return _grouped(builder, node, inputs, node.keys, build, node.keys[0])


def plan_aggregate(builder: Builder, node: n.Aggregate, rows: Rows) -> Rows:
    if any(
        node.steps[name].merge is None and not isinstance(each, CountDistinct)
        for name, each in node.aggregations.items()
    ):
        own = {"keys": node.keys, "reducer": _reducer(builder, node, node.steps), "is_opaque": node.observes_rows}
        build = _holding(AggregateWhole, builder.tag(node.origin, "aggregate whole groups"), node, **own)
        return _grouped(builder, node, [rows], [node.keys], build, node.keys)
    first, *rest = _reducers(builder, node)
    if not rest:
        return reduce(builder, node, rows, first, node.schema, node.keys)
    by = node.keys if node.keys and not _has_dominant_key(builder, node, rows) else first.keys
    values = reduce(builder, node, rows, first, first.state_schema(rows.schema), by, role="distinct values")
    if by != node.keys or values.partitioning is None:
        return reduce(builder, node, values, rest[0], node.schema, node.keys)
    return _in_place(builder, node, values, rest[0], node.schema, node.origin.kind)


def aggregate_in_place(builder: Builder, node: n.Aggregate, rows: Rows) -> Rows:
    """For rows that are in one task."""
    *before, last = _reducers(builder, node)
    for reducer in before:
        rows = _in_place(builder, node, rows, reducer, reducer.state_schema(rows.schema), "distinct values")
    return _in_place(builder, node, rows, last, node.schema, node.origin.kind)


def _in_place(builder: Builder, node: n.Aggregate, rows: Rows, reducer: Reducer, schema: Schema, role: str) -> Rows:
    own = {"schema": schema, "from_rows": True, "expected": 0, "always_one_row": not reducer.keys}
    return rows.then(
        Reduce, builder.tag(node.origin, role), rows.size, rows.partitioning, **own | _settings(node, reducer)
    )


def _reducers(builder: Builder, node: n.Aggregate) -> list[Reducer]:
    """One, or for distinct counts two: grouping by the values too leaves a row for each, which the second counts."""
    steps = node.steps
    counted = {name: str(each.column) for name, each in node.aggregations.items() if isinstance(each, CountDistinct)}
    if not counted:  # without steps, every aggregator was pruned
        return [_reducer(builder, node, steps) if steps else KeepOne(node.keys)]
    copies = {hidden(f"distinct_{column}"): column for column in counted.values()}
    others = _reducer(builder, node, {name: each for name, each in steps.items() if name not in counted})
    counts = {name: pl.col(hidden(f"distinct_{column}")).count().cast(pl.Int64) for name, column in counted.items()}
    states = {name: hidden(f"count_{name}") for name in counted}
    second = replace(
        others,
        partials=(*others.merges, *(count.alias(states[name]) for name, count in counts.items())),
        merges=(*others.merges, *(pl.col(state).sum() for state in states.values())),
        results={name: pl.col(states[name]) if name in counted else each.finish for name, each in steps.items()},
        order=(),
        in_python=tuple(replace(each, merges_first=True) for each in others.in_python),
    )
    return [replace(others, keys=(*node.keys, *copies), results=None, distinct=copies), second]


def _reducer(builder: Builder, node: n.Aggregate, steps: Mapping[str, Steps]) -> Aggregating:
    return Aggregating(
        keys=node.keys,
        partials=tuple(expr for each in steps.values() for expr in each.partial),
        merges=tuple(expr for each in steps.values() for expr in each.merge or ()),
        results={name: each.finish for name, each in steps.items()},
        order=node.order if any(each.ordered for each in steps.values()) else (),
        in_python=tuple(
            InPython(builder.function_key(node, name), each.finish.meta.output_name(), node.schema[name])
            for name, each in steps.items()
            if isinstance(node.aggregations[name], Aggregator)
        ),
    )


def _has_dominant_key(builder: Builder, node: n.Aggregate, rows: Rows) -> bool:
    """One task would get all of such a key's values. Routed by value too they spread, for a second, tiny shuffle."""
    if "hot_keys" in builder.disabled or rows.size.rows < _DOMINANT_ROWS or rows.partitioning:
        return False
    sample = builder.sample(node.origin, rows, node.keys, _SAMPLED_PLACES)
    share = sample.commonest_share if sample else 0
    if dominates := bool(sample and share >= _DOMINANT_SHARE and share * sample.size.rows >= _DOMINANT_ROWS):
        builder.note(node.origin, "distinct values split by value", f"one key has about {share:.0%} of the rows")
    return dominates
