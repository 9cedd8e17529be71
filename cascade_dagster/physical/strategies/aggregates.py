"""Plans aggregates and `unique`, which reduce each group's rows to a state and can do so in parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from cascade_dagster.columns.frames import MIB, Schema, Size, typical_width
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Contest
from cascade_dagster.logical.aggregations.custom import Aggregator
from cascade_dagster.logical.aggregations.sums import Sum
from cascade_dagster.operators.aggregate.distinct_counts import CountingValues
from cascade_dagster.operators.aggregate.group_tables import TableLayout
from cascade_dagster.operators.aggregate.reducers import Aggregating, InPython, KeepOne, Merging, Reducer
from cascade_dagster.operators.aggregate.reducing import Combine, Finish, Reduce
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.window.whole_groups import AggregateWhole
from cascade_dagster.physical.builder import Builder, MakeOperator, SubPlan
from cascade_dagster.physical.nodes import in_fewer_tasks
from cascade_dagster.physical.strategies.whole_groups import grouped, holding_all_rows, suits_clustering
from cascade_dagster.runners.code import function_key

_MAX_COMBINE_BYTES = 128 * MIB
_MAX_GROUPS_IN_CPU_CACHE = 20_000
_MIN_BYTES_TO_CLUSTER = 256 * MIB
_GUESSED_STATE_BYTES = 16
_MIN_ROWS_PER_TABLE_GROUP = 4
# What a partial aggregate's table may take of its task's memory: alone, and in one task with the final aggregate.
_MAX_TABLE_SHARE = 0.33
_MAX_TABLE_SHARE_BESIDE_FINAL = 0.08
_TABLE_HEADROOM = 4  # A partial aggregate's table may take so many times the bytes that are expected.

# A partial aggregate pays only if it leaves less than this share of the rows. States with lists are dearer.
_MAX_PARTIAL_AGGREGATE_RATIO = 0.5
_MAX_PARTIAL_LISTS_RATIO = 0.02

# The states of a large input are cached for the next run only if each stands for so many rows.
_MIN_ROWS_PER_CACHED_STATE = 16
_ROWS_PER_STATE_OF_A_FRAGMENT = 32
_MIN_FRAGMENTS = 4

_MIN_DOMINANT_KEY_SHARE = 0.1
_MIN_DOMINANT_KEY_ROWS = 10_000
_DOMINANT_KEY_SAMPLE_PLACES = 8


class TooManyStatesError(Exception):
    """A grouping's states would be nearly as many as its rows."""


def plan_unique(builder: Builder, node: n.Unique, rows: SubPlan) -> SubPlan:
    return plan_reducer(builder, node, rows, _first_reducer(node), node.schema, node.keys)


def plan_aggregate(builder: Builder, node: n.Aggregate, rows: SubPlan) -> SubPlan:
    if node.needs_whole_groups:
        return grouped(builder, node, [rows], [node.keys], _whole_groups(builder, node, rows), node.keys)
    first = _first_reducer(node)
    return _to_results(builder, node, rows, first, first)


def plan_final(builder: Builder, node: n.Final, states: SubPlan) -> SubPlan:
    first, source = _first_reducer(node.grouping), node.inputs[0]
    is_plain = first.keys and not (first.calls_python or isinstance(first, CountingValues))
    if is_plain and isinstance(source, n.CacheRead) and source.has_distinct_keys:
        tag, rows = builder.tag(node.origin, node.origin.kind), states.size.rows
        size = Size(rows, min(states.size.bytes, rows * typical_width(node.schema)))
        return replace(
            states.then(Finish(tag=tag, schema=node.schema, reducer=first), size=size), has_reliable_size=True
        )
    return _to_results(builder, node.grouping, states, Merging(first.keys, first), first)


def state_schema(node: n.Aggregate | n.Unique) -> Schema:
    return _first_reducer(node).state_schema(node.inputs[0].schema)


def plan_partial(builder: Builder, node: n.Partial, rows: SubPlan) -> SubPlan:
    """Plans states to cache. Each fragment of files gets its own, or where that would cost too much, all share one."""
    reducer, budget = _first_reducer(node.grouping), builder.budget
    if node.from_states:
        rows = builder.in_one_task(node.origin, rows, in_order=True)
        fold = Combine(
            tag=builder.tag(node.origin, "fold states"),
            schema=rows.schema,
            reducer=Merging(reducer.keys, reducer),
            most_bytes=_MAX_COMBINE_BYTES,
        )
        return rows.then(fold, size=rows.size)

    is_worth_sampling = (
        reducer.keys and not node.keeps_files_apart and (node.is_on_trial or rows.size.bytes > 4 * SMALL)
    )
    sample = builder.sample(node.origin, rows, reducer.key_columns) if is_worth_sampling else None
    groups = 1.0
    if sample:
        rows, groups = replace(rows, size=sample.size), sample.distinct_among(sample.size.rows)
    rows_per_state, is_large = rows.size.rows / max(groups, 1), rows.size.bytes > SMALL
    is_large &= not node.keeps_files_apart
    max_fragments = int(rows_per_state / _ROWS_PER_STATE_OF_A_FRAGMENT)
    states = Size(groups, groups * typical_width(node.schema))
    by_fragment = not is_large or (max_fragments >= _MIN_FRAGMENTS and states.working < budget.batch_bytes)
    if is_large and reducer.keys and not rows.can_run_again and not rows.calls_python:
        by_fragment = False  # No sample can tell how many the states are, so they are made as few as can be.
    counts_distinct = isinstance(reducer, CountingValues)
    # A state also spares the next run the rows that filters and joins have dropped.
    rows_read = max(rows.size.rows, *(source.size.rows for source in builder.statistics.sources.values()))
    reduces_enough = rows_read / max(groups, 1) >= (_MIN_ROWS_PER_CACHED_STATE if is_large else 2)
    pays = reduces_enough and (by_fragment or not counts_distinct)
    if node.is_on_trial and sample and sample.size.rows and not pays:
        raise TooManyStatesError
    if not by_fragment and not counts_distinct:
        unfinished = replace(reducer, results=None, whole=None) if isinstance(reducer, Aggregating) else reducer
        return plan_reducer(builder, node.grouping, rows, unfinished, node.schema, reducer.keys)
    layout = _table_layout(builder, node.grouping, rows, reducer, groups) if sample else None
    combine = Combine(
        tag=builder.tag(node.origin, "partial"),
        schema=node.schema,
        reducer=reducer,
        layout=layout,
        expected_groups=groups,
        is_opaque=node.grouping.observes_rows,
        takes_text_codes=_takes_text_codes(builder, groups),
        most_bytes=_combine_bytes(builder, groups, layout),
        most_tasks=max(max_fragments, 1) if is_large else None,
    )
    return rows.then(combine, size=states)


def _table_layout(builder: Builder, node: n.Node, rows: SubPlan, reducer: Reducer, groups: float) -> TableLayout | None:
    """Returns how the compiled hash table would reduce the rows to so many groups, if it can and is the faster.

    Polars is the faster for keys that seldom repeat, which it partitions first.
    """
    if node.observes_rows or reducer.calls_python or not builder.uses_kernels(rows.size.rows):
        return None
    pays = groups * _MIN_ROWS_PER_TABLE_GROUP <= rows.size.rows
    layout = reducer.table_layout(rows.schema, are_states=False) if pays else None
    # A table that fills up is emptied again and again, and then reduces next to nothing.
    fits = layout and _share_of_task(builder, groups, layout) < _MAX_TABLE_SHARE
    return layout if fits else None


def _takes_text_codes(builder: Builder, groups: float) -> bool:
    return groups < _MAX_GROUPS_IN_CPU_CACHE and "one_query" not in builder.disabled


def _share_of_task(builder: Builder, groups: float, layout: TableLayout) -> float:
    return groups * layout.group_bytes / builder.budget.per_task(builder.budget.slots)


def _combine_bytes(builder: Builder, groups: float, layout: TableLayout | None) -> float:
    """Returns the size of a partial aggregate's table or chunks. Chunks of few groups stay in the caches."""
    if layout:
        return max(_MAX_COMBINE_BYTES, _TABLE_HEADROOM * groups * layout.group_bytes)
    return builder.budget.batch_bytes if groups < _MAX_GROUPS_IN_CPU_CACHE else _MAX_COMBINE_BYTES


class _Reduction(NamedTuple):
    """How many `groups` there are, and the share of the rows that a partial aggregate would leave."""

    groups: float
    partial_ratio: float
    is_sampled: bool = False
    layout: TableLayout | None = None
    """Set if the compiled hash table should do the work."""


def _estimate_reduction(
    builder: Builder, node: n.Node, rows: SubPlan, reducer: Reducer, *, may_sample: bool
) -> tuple[SubPlan, _Reduction]:
    """Returns the estimate with the rows, whose size a sample corrects."""
    if not reducer.keys:
        return rows, _Reduction(groups=1, partial_ratio=0)
    is_worth_sampling = may_sample and rows.size.bytes >= (4 * SMALL if isinstance(reducer, Merging) else SMALL)
    sample = builder.sample(node.origin, rows, reducer.key_columns) if is_worth_sampling else None
    if sample is None:
        return rows, _Reduction(groups=rows.size.rows, partial_ratio=1)
    size, budget = sample.size, builder.budget
    chunk_share = min(_MAX_COMBINE_BYTES, budget.per_task(budget.slots) / 8) / max(size.working, 1)
    chunk_rows = max(1, size.rows * min(chunk_share, 1 / (rows.tasks or 1)))
    rows, groups = replace(rows, size=size, has_reliable_size=True), sample.distinct_among(size.rows)
    layout = _table_layout(builder, node, rows, reducer, groups)
    if layout:  # One table takes all of a task's rows.
        chunk_rows = max(1, size.rows / min(rows.tasks or 1, budget.slots))
    return rows, _Reduction(groups, sample.distinct_among(chunk_rows) / chunk_rows, True, layout)


def plan_reducer(
    builder: Builder,
    node: n.Node,
    rows: SubPlan,
    reducer: Reducer,
    schema: Schema,
    by: Keys,
    *,
    role: str | None = None,
) -> SubPlan:
    """Runs a reducer with rows brought together `by` some of its keys, after a partial aggregate where that pays."""
    origin = node.origin
    must_move = builder.partitioned_on(origin, rows, by) is None
    rows, reduction = _estimate_reduction(builder, node, rows, reducer, may_sample=must_move)
    groups, partial_ratio, is_sampled, layout = reduction
    size, tag = rows.size, builder.tag(origin, role or origin.kind)
    width = size.width + _GUESSED_STATE_BYTES * max(0, len(node.schema) - len(reducer.keys))
    result = Size(groups, groups * width)
    states_schema = reducer.state_schema(rows.schema)
    has_lists = any(dtype.is_nested() for dtype in states_schema.values())
    max_ratio = _MAX_PARTIAL_LISTS_RATIO if has_lists else _MAX_PARTIAL_AGGREGATE_RATIO
    barely_reduces = is_sampled and partial_ratio >= max_ratio

    def final(inputs: tuple[Operator, ...], sizes: Sequence[Size], *, from_rows: bool) -> Reduce:
        # Rows that barely reduce are best taken all at once.
        takes_all = from_rows and barely_reduces
        expected = sizes[0].working if takes_all else 2 * min(result.working, sizes[0].working)
        final_layout = layout if from_rows else layout and reducer.table_layout(states_schema, are_states=True)
        if final_layout:
            expected = min(groups, sizes[0].rows) * final_layout.group_bytes + result.bytes / 2
        return Reduce(
            tag=tag,
            schema=schema,
            inputs=inputs,
            reducer=reducer,
            is_opaque=node.observes_rows,
            from_rows=from_rows,
            always_one_row=isinstance(node, n.Aggregate) and not reducer.keys,
            layout=final_layout,
            expected_groups=min(groups, sizes[0].rows),
            groups_per_row=min(1, groups / max(sizes[0].rows, 1)),
            expected=expected,
        )

    def partial_states(given: SubPlan) -> SubPlan:
        combine = Combine(
            tag=builder.tag(origin, "partial"),
            schema=states_schema,
            reducer=reducer,
            is_opaque=node.observes_rows,
            layout=layout,
            expected_groups=min(groups, size.rows * partial_ratio / builder.budget.slots),
            takes_text_codes=_takes_text_codes(builder, groups),
            most_bytes=_combine_bytes(builder, groups * reducer.rows_per_group, layout),
        )
        if layout and builder.budget.is_one_machine and given.tasks and not given.calls_python:
            # Each task's table has most of the groups, so tasks are as few as can keep the cores busy.
            given = replace(given, operator=in_fewer_tasks(given.operator, builder.budget.slots))
        state_count = max(size.rows * partial_ratio, groups)
        return replace(
            given.then(combine, size=Size(state_count, state_count * width)), has_reliable_size=partial_ratio < 1
        )

    # The values of one counted column can be shuffled as they are. Those of several must first get rows of their own.
    row_keys = reducer.key_columns if len(set(by) - rows.schema.keys()) == 1 else by
    can_shuffle_rows = set(row_keys) <= rows.schema.keys()
    calls_python = reducer.calls_python or rows.calls_python
    may_use_one_task = builder.partitions is None and not calls_python and builder.may_gather(size) and can_shuffle_rows

    # For rows that fit and reduce only moderately, one hash table for them all is the fastest.
    takes_rows_at_once = may_use_one_task and partial_ratio > 0.1 and not layout
    if takes_rows_at_once:
        holding_all = replace(final((rows.operator,), [size], from_rows=True), expected=size.working)
        takes_rows_at_once = builder.suits_one_task(holding_all, size)
    has_partial_step = must_move and not takes_rows_at_once and not (barely_reduces and can_shuffle_rows)
    if is_sampled:
        chosen = "partly aggregated first" if has_partial_step else "not partly aggregated"
        builder.note(origin, chosen, f"about {groups:,.0f} groups; {partial_ratio:.0%} of the rows would remain")
    if has_partial_step:
        rows = partial_states(builder.spread(origin, rows) if reducer.calls_python else rows)
        if layout and _share_of_task(builder, groups, layout) > _MAX_TABLE_SHARE_BESIDE_FINAL:
            rows = builder.stored(origin, rows)
    keys = by if has_partial_step else row_keys
    make = partial(final, from_rows=not has_partial_step)
    return replace(grouped(builder, node, [rows], [keys], make, [key for key in keys if key in schema]), size=result)


def _to_results(
    builder: Builder, node: n.Aggregate | n.Unique, rows: SubPlan, reducer: Reducer, first: Reducer
) -> SubPlan:
    """`reducer` does the work of `first` on these rows, which may be states. Distinct counts need a second step."""
    if not isinstance(first, CountingValues):
        return plan_reducer(builder, node, rows, reducer, node.schema, node.keys)
    by = node.keys if node.keys and not _has_dominant_key(builder, node, rows) else first.keys
    schema = first.result_schema(node.inputs[0].schema)
    values = plan_reducer(builder, node, rows, reducer, schema, by, role="distinct values")
    if by != node.keys:
        return plan_reducer(builder, node, values, first.second_step(), node.schema, node.keys)
    return _reduce_in_place(builder, node, values, first.second_step(), node.schema, node.origin.kind)


def _reduce_in_place(
    builder: Builder, node: n.Node, rows: SubPlan, reducer: Reducer, schema: Schema, role: str
) -> SubPlan:
    operator = Reduce(
        tag=builder.tag(node.origin, role),
        schema=schema,
        reducer=reducer,
        is_opaque=node.observes_rows,
        from_rows=True,
        always_one_row=isinstance(node, n.Aggregate) and not reducer.keys,
        expected=0,
    )
    return rows.then(operator, size=rows.size, partitioning=rows.partitioning)


def _whole_groups(builder: Builder, node: n.Aggregate, rows: SubPlan) -> MakeOperator:
    reducer = _aggregating(node, at_once=True)
    is_slow_in_polars = bool(reducer.order) or (len(node.keys) > 1 and rows.size.bytes > _MIN_BYTES_TO_CLUSTER)
    operator = AggregateWhole(
        tag=builder.tag(node.origin, "aggregate whole groups"),
        schema=node.schema,
        expected=0,
        keys=node.keys,
        is_opaque=node.observes_rows,
        uses_kernels=is_slow_in_polars and suits_clustering(builder, node, rows),
        reducer=reducer,
        in_parts=_aggregating(node, at_once=True, only_mergeable=True),
    )
    return holding_all_rows(operator)


def _first_reducer(node: n.Aggregate | n.Unique) -> Reducer:
    """Returns the reducer for the node's input rows. Only distinct counts have a second."""
    if isinstance(node, n.Unique):
        return KeepOne(node.keys, node.order, node.keep)
    if not node.steps:  # Every aggregation was pruned.
        return KeepOne(node.keys)
    reducer = _aggregating(node, at_once=False)
    counted_columns: dict[str, str] = {}
    for steps in node.steps.values():
        counted_columns.update(steps.distinct)
    if counted_columns:
        return CountingValues.of(reducer, counted_columns)
    is_faster_at_once = any(steps.whole for steps in node.steps.values())
    return replace(reducer, whole=_aggregating(node, at_once=True)) if is_faster_at_once else reducer


def _aggregating(node: n.Aggregate, *, at_once: bool, only_mergeable: bool = False) -> Aggregating:
    """With `at_once`, the reducer may count on getting all of a group's rows together."""
    by_name = {name: steps.at_once if at_once else steps for name, steps in node.steps.items()}
    if only_mergeable:
        by_name = {name: steps for name, steps in by_name.items() if steps.merge is not None}
    ordered = [steps for steps in by_name.values() if steps.ordered]
    ordered_partials = chain.from_iterable(steps.partial for steps in ordered)
    return Aggregating(
        keys=node.keys,
        partials=tuple(chain.from_iterable(steps.partial for steps in by_name.values())),
        merges=tuple(chain.from_iterable(steps.merge or () for steps in by_name.values())),
        results={name: steps.finish for name, steps in by_name.items()},
        order=node.order if ordered else (),
        in_python=tuple(
            InPython(function_key(node, name), steps.finish.meta.output_name(), node.schema[name])
            for name, steps in by_name.items()
            if isinstance(node.aggregations[name], Aggregator)
        ),
        shortcuts=tuple(chain.from_iterable(steps.shortcuts for steps in by_name.values())),
        contest=Contest.common_to([steps.contest for steps in by_name.values()]),
        ordered_states=frozenset(expr.meta.output_name() for expr in ordered_partials),
        exact=frozenset(name for name, aggregation in node.aggregations.items() if isinstance(aggregation, Sum)),
    )


def _has_dominant_key(builder: Builder, node: n.Grouping, rows: SubPlan) -> bool:
    """One task would get all of such a key's values. Shuffled by value too they spread, for a second, tiny shuffle."""
    if "hot_keys" in builder.disabled or rows.size.rows < _MIN_DOMINANT_KEY_ROWS or rows.partitioning:
        return False
    sample = builder.sample(node.origin, rows, node.keys, _DOMINANT_KEY_SAMPLE_PLACES)
    if sample is None:
        return False
    share = sample.commonest_share
    is_large_share = share >= _MIN_DOMINANT_KEY_SHARE and share * sample.size.rows >= _MIN_DOMINANT_KEY_ROWS
    if not is_large_share and share * sample.size.working < builder.budget.batch_bytes:
        return False
    builder.note(node.origin, "distinct values split by value", f"one key has about {share:.0%} of the rows")
    return True
