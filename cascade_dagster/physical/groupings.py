"""Lowers the stages that bring equal keys together: aggregates, `unique`, windows and buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from cascade_dagster.operators import whole_groups as groups
from cascade_dagster.operators.buffers import Buffer
from cascade_dagster.operators.reducers import Aggregating, Combine, InPython, KeepOne, Reduce, Reducer
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical import sampling
from cascade_dagster.physical.planner import SMALL, Planner
from cascade_dagster.physical.streams import SPREAD_ROWS, Stream

_COMBINE_BYTES = 128 * MIB
_LEAST_REDUCTION = 0.75
_FEW_GROUPS = 20_000
_DOMINANT_SHARE, _DOMINANT_ROWS, _SAMPLED_PLACES = 0.1, 10_000, 8


def grouped(
    planner: Planner,
    node: n.Node,
    streams: Sequence[Stream],
    keys: Sequence[Keys],
    build: Callable[[tuple[Operator, ...], Sequence[Size]], Operator],
    passes: dict[str, str],
    *,
    in_python: bool = False,
) -> Stream:
    """`passes` are the first input's columns that the operator leaves as they are."""
    total = sum((stream.size for stream in streams), Size())
    if not keys[0]:
        inputs = tuple(planner.gathered(node.origin, stream) for stream in streams)
        return Stream(
            (build(inputs, [stream.size for stream in streams]),), total, depth=2 + max(s.depth for s in streams)
        )
    must_spread = in_python and planner.budget.slots > 1 and total.rows >= SPREAD_ROWS
    stream, (claim, *_) = planner.together(node.origin, streams, keys, build, must_spread=must_spread)
    return replace(stream, partitioning=claim and claim.through(passes))


def reduce(
    planner: Planner,
    node: n.Node,
    stream: Stream,
    reducer: Reducer,
    schema: Schema,
    by: Keys,
    *,
    step: str | None = None,
) -> Stream:
    """Runs a reducer with rows brought together `by` some of its keys, reducing before the shuffle where that pays."""
    rows_schema, size = stream.schema, stream.size
    groups_found, combines = size.rows if reducer.keys else 1.0, planner.partitioned_on(node.origin, stream, by) is None
    chunk_bytes = planner.budget.batch_bytes if not reducer.keys else _COMBINE_BYTES
    is_sampled = combines and reducer.keys and set(reducer.keys) <= rows_schema.keys() and size.bytes >= SMALL
    if is_sampled and (sample := sampling.sample(planner.scheduler, stream, columns=reducer.keys)):
        distinct, size = sampling.Distinct(sample.rows), sample.size
        stream, groups_found = replace(stream, size=size, is_sized=True), distinct.among(size.rows)
        chunk_rows = (
            min(_COMBINE_BYTES, planner.budget.per_task(planner.budget.slots) / 8) * size.rows / max(size.working, 1)
        )
        chunk_rows = max(1, min(chunk_rows, size.rows / len(stream.tasks)))
        remains = distinct.among(chunk_rows) / chunk_rows
        if groups_found < _FEW_GROUPS:  # small chunks stay in the processor's caches
            chunk_bytes = planner.budget.batch_bytes
        combines = remains < _LEAST_REDUCTION
        planner.note(
            node.origin,
            "partly aggregated first" if combines else "not partly aggregated",
            f"about {groups_found:,.0f} groups; {remains:.0%} of the rows would remain",
        )
    else:
        remains = 1.0 if reducer.keys else 0.0
    settings: dict[str, Any] = {"reducer": reducer, "is_opaque": node.observes_rows}
    stage = planner.stage(node.origin, step or node.origin.kind)
    width = size.width + 16 * (len(schema) - len(reducer.keys))
    result = Size(groups_found, groups_found * width)

    def build(from_rows: bool, inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Reduce:
        one_row = isinstance(node, n.Aggregate) and not reducer.keys
        expected = 2 * min(result.working, sizes[0].working)
        return Reduce(
            stage=stage,
            schema=schema,
            inputs=inputs,
            from_rows=from_rows,
            expected=expected,
            always_one_row=one_row,
            **settings,
        )

    in_one_pass = planner.partitions is None and not reducer.calls_python and not stream.calls_python
    if (
        in_one_pass
        and planner.may_gather(size)
        and set(by) <= rows_schema.keys()  # in case it is shuffled after all
        and remains > 0.1
        and planner.fits(replace(build(True, stream.tasks[:1], [size]), expected=size.working))
    ):
        combines = False  # nothing will be shuffled, and one hash table for all the rows is the fastest
    if combines:
        if reducer.calls_python:
            stream = spread(planner, node, stream)
        partial_stage, states = planner.stage(node.origin, "partial"), reducer.state_schema(rows_schema)
        stream = stream.then(
            lambda task: Combine(
                stage=partial_stage, schema=states, inputs=(task,), most_bytes=chunk_bytes, **settings
            ),
            Size(max(size.rows * remains, groups_found), max(size.rows * remains, groups_found) * width),
        )
        stream = replace(stream, is_sized=stream.is_sized or remains < 1)
    passes = {key: key for key in by}
    reduced = grouped(
        planner, node, [stream], [by], partial(build, not combines), passes, in_python=reducer.calls_python
    )
    return replace(reduced, size=result)


def spread(planner: Planner, node: n.Node, stream: Stream) -> Stream:
    """A worker runs Python on one core, so a stream with too few tasks is cut into more."""
    slots = planner.budget.slots
    if stream.is_pending or len(stream.tasks) >= slots or stream.size.rows < SPREAD_ROWS:
        return stream
    return planner.stored(node.origin, stream, tasks=2 * slots)


def lower_unique(planner: Planner, node: n.Unique, stream: Stream) -> Stream:
    return reduce(planner, node, stream, KeepOne(node.keys, node.order, node.keep), node.schema, node.keys)


def lower_window(planner: Planner, node: n.Window, stream: Stream) -> Stream:
    stage, exprs = planner.stage(node.origin, "window"), tuple(map(node.over_group, node.values))
    made = {name for value in node.values for name in node.made_by(value, stream.schema)}

    def build(inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Operator:
        settings: dict[str, Any] = {
            "keys": node.keys,
            "order": node.order,
            "exprs": exprs,
            "is_opaque": node.observes_rows,
        }
        return groups.Window(stage=stage, schema=node.schema, inputs=inputs, expected=sizes[0].working, **settings)

    return grouped(
        planner, node, [stream], [node.keys], build, {name: name for name in stream.schema if name not in made}
    )


def lower_buffer(planner: Planner, node: n.Buffer, streams: Sequence[Stream]) -> Stream:
    stage = planner.stage(node.origin, "buffer")

    def build(inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Operator:
        return Buffer(
            stage=stage,
            schema=node.schema,
            inputs=inputs,
            function=id(node.function),
            keys=node.keys,
            orders=node.orders,
            declares=node.declares,
            trap=node.trap,
            expected=sum(size.working for size in sizes),
        )

    return grouped(planner, node, streams, node.keys, build, {key: key for key in node.keys[0]}, in_python=True)


def lower_aggregate(planner: Planner, node: n.Aggregate, stream: Stream) -> Stream:
    steps = node.steps
    counted = {name: str(each.column) for name, each in node.aggregations.items() if isinstance(each, CountDistinct)}
    if not steps:  # every aggregate was pruned
        return reduce(planner, node, stream, KeepOne(node.keys), node.schema, node.keys)
    if any(each.merge is None and name not in counted for name, each in steps.items()):
        return _whole_groups(planner, node, stream, _reducer(node, steps))
    if not counted:
        return reduce(planner, node, stream, _reducer(node, steps), node.schema, node.keys)

    # Grouping by the values too leaves one row for each, however many a key has. A second reducer counts those rows.
    copies = {hidden(f"distinct_{column}"): column for column in counted.values()}
    others = _reducer(node, {name: each for name, each in steps.items() if name not in counted})
    first = replace(others, keys=(*node.keys, *copies), results=None, distinct=copies)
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
    by = node.keys if node.keys and not _has_dominant_key(planner, node, stream) else first.keys
    values = reduce(planner, node, stream, first, first.state_schema(stream.schema), by, step="distinct values")
    if by != node.keys or values.partitioning is None:
        return reduce(planner, node, values, second, node.schema, node.keys)
    stage = planner.stage(node.origin, node.origin.kind)
    return values.then(
        lambda task: Reduce(
            stage=stage, schema=node.schema, inputs=(task,), reducer=second, from_rows=True, expected=0
        ),
        values.size,
        values.partitioning,
    )


def _has_dominant_key(planner: Planner, node: n.Aggregate, stream: Stream) -> bool:
    """One task would get all of such a key's values. Routed by value too they spread, for a second, tiny shuffle."""
    if "hot_keys" in planner.disabled or stream.size.rows < _DOMINANT_ROWS or stream.partitioning:
        return False
    sample = sampling.sample(planner.scheduler, stream, _SAMPLED_PLACES, node.keys)
    if sample is None or sample.rows.is_empty():
        return False
    share = sample.rows.group_by(node.keys).len(hidden("rows"))[hidden("rows")].to_numpy().max() / sample.rows.height
    dominates = bool(share >= _DOMINANT_SHARE and share * sample.size.rows >= _DOMINANT_ROWS)
    if dominates:
        planner.note(node.origin, "distinct values split by value", f"one key has about {share:.0%} of the rows")
    return dominates


def _reducer(node: n.Aggregate, steps: dict[str, Steps]) -> Aggregating:
    return Aggregating(
        keys=node.keys,
        partials=tuple(expr for each in steps.values() for expr in each.partial),
        merges=tuple(expr for each in steps.values() for expr in each.merge or ()),
        results={name: each.finish for name, each in steps.items()},
        order=node.order if any(each.ordered for each in steps.values()) else (),
        in_python=tuple(
            InPython(id(node.aggregations[name]), each.finish.meta.output_name(), node.schema[name])
            for name, each in steps.items()
            if isinstance(node.aggregations[name], Aggregator)
        ),
    )


def _whole_groups(planner: Planner, node: n.Aggregate, stream: Stream, reducer: Aggregating) -> Stream:
    stage = planner.stage(node.origin, "aggregate whole groups")

    def build(inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Operator:
        settings: dict[str, Any] = {"keys": node.keys, "reducer": reducer, "is_opaque": node.observes_rows}
        return groups.AggregateWhole(
            stage=stage, schema=node.schema, inputs=inputs, expected=sizes[0].working, **settings
        )

    return grouped(
        planner, node, [stream], [node.keys], build, {key: key for key in node.keys}, in_python=reducer.calls_python
    )
