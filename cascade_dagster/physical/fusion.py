"""Chooses the runs of operators that a task hands to Polars as one streaming query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cascade_dagster.columns.frames import MIB, TEXT, Size, is_flat, typical_width
from cascade_dagster.columns.keys import equal_means_identical
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import STATE_BYTES
from cascade_dagster.logical.graph import Roots, inputs_first, use_counts
from cascade_dagster.operators.aggregate.reducing import Combine, Reduce
from cascade_dagster.operators.budget import SMALL, Budget, Reservation
from cascade_dagster.operators.fused import QUERY_SHARE, STATE_SHARE, Fused
from cascade_dagster.operators.polars_queries import LONG_TEXT
from cascade_dagster.operators.scan.reading import ReadFiles, first_read
from cascade_dagster.operators.tasks import Operator, substituted
from cascade_dagster.operators.write.writing import WRITER
from cascade_dagster.physical.nodes import in_fewer_tasks, undivided
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.statistics import Statistics

_MIN_FUSED_BYTES = SMALL  # Smaller sources are fast enough batch by batch, where each operator can report its rows.
_AFTER_PARTIAL_AGGREGATE = (Reservation(factor=5), WRITER)  # What follows one in its task.
_SHARES_ABOVE_A_QUERY = 3
_HEADROOM = 3  # A hash table doubles as it grows, and its result is built beside it.
_POLARS_OVERHEAD_BYTES = 256 * MIB


def can_fuse(node: n.Node) -> bool:
    """Returns whether Polars' own way of running the node is known to give our rows, in memory that can be watched."""
    is_bounded = all(formula.is_bounded and formula.longest_text < LONG_TEXT for formula in node.formulas)
    if node.observes_rows or not is_flat(node.schema) or not is_bounded:
        return False
    match node:
        case n.Scan() | n.TableSource() | n.StoredSource() | n.Filter() | n.Pick() | n.Merge():
            return True
        case n.Compute():  # New text would be built before any check could weigh it.
            return all(name in node.passes for name, dtype in node.schema.items() if dtype in TEXT)
        case n.Join():
            exact_keys = all(equal_means_identical(node.inputs[0].schema[key]) for key in node.keys[0])
            return node.where is None and not node.nearest and bool(node.keys[0]) and exact_keys
        case n.Aggregate():
            return not any(steps.ordered for steps in node.steps.values())
        case n.Unique():
            return len(node.order) < 2
    return False


def fused(pipeline: Operator, budget: Budget) -> Operator:
    """Returns the pipeline with each run of operators that gains from it wrapped as one query."""
    polars_has_all_cores = budget.is_one_machine and not any(operator.calls_python for operator in pipeline.tree())

    def fuse(top: Operator) -> Operator | None:
        if isinstance(top, Reduce) and isinstance(top.inputs[0], Combine) and top.inputs[0].can_fuse:
            fused_input = fuse(top.inputs[0])
            return fused_input and replace(top, inputs=(fused_input,), shares=_SHARES_ABOVE_A_QUERY)
        query = _as_query(top)
        # Each query builds its hash tables anew, so tasks are as few as can keep the cores busy.
        if query and polars_has_all_cores and any(operator.broadcast_rows for operator in top.tree()):
            return in_fewer_tasks(query, budget.slots)
        return query

    return substituted(pipeline, fuse)


def _as_query(top: Operator) -> Fused | None:
    """Returns the operators from a large scan up to this one as a query, if they filter, join or aggregate."""
    if isinstance(top, Fused):
        return top
    operator, gains = top, False
    # A partial aggregate can only end a query.
    while operator.can_fuse and operator.is_row_wise and (operator is top or not isinstance(operator, Combine)):
        gains |= operator.gains_from_fusion
        operator = operator.inputs[0]
    is_large_scan = isinstance(operator, ReadFiles) and operator.can_fuse and operator.size.bytes >= _MIN_FUSED_BYTES
    return Fused(tag=top.tag.but("one query"), schema=top.schema, inputs=(top,)) if gains and is_large_scan else None


def in_one_task(combine: Operator, states: Size, budget: Budget) -> Operator | None:
    """Returns the partial aggregate as one task, if it can keep all its states. Polars then has the whole machine."""
    query = _as_query(combine) if budget.is_one_machine else None
    if query is None:
        return None
    available = query.room_with(budget.memory_limit([*query.reservations(budget), *_AFTER_PARTIAL_AGGREGATE], 1))
    if states.working > available * STATE_SHARE:
        return None
    if max(query.cost(split.size) for split in first_read(combine).parts) > available * QUERY_SHARE:
        return None
    return undivided(combine)


def room(budget: Budget) -> float:
    """Returns how much the process may grow during a query that has the machine to itself."""
    return (budget.usable - _POLARS_OVERHEAD_BYTES) / _HEADROOM


class _Subplan(NamedTuple):
    """A node with all below it, which could be one query."""

    source_size: Size
    added_bytes: float
    """The memory that it needs beyond its sources. Above a join that is unknown, and is watched instead."""
    has_join: bool


def whole_queries(roots: Roots, statistics: Statistics, options: Options) -> dict[n.Node, Size]:
    """Returns the highest aggregates whose sources fit in memory several times over, each with the size of those.

    Below them Polars can filter as it decodes, and pass a join's keys to the other side's scan.
    """
    is_tuned_by_user = options.partitions or options.has_spill_threshold or set(options.disabled) - {"reuse"}
    if is_tuned_by_user or not options.budget.is_one_machine:
        return {}
    if sum(source.size.bytes for source in statistics.sources.values()) < _MIN_FUSED_BYTES:
        return {}
    uses = use_counts(roots)
    aggregates = [node for node in inputs_first(roots.values()) if isinstance(node, n.Aggregate | n.Unique)]
    subplans: dict[n.Node, _Subplan] = {}
    for node in inputs_first(aggregates):
        if all(child in subplans and uses[child] == 1 for child in node.inputs) and _suits_one_query(node, statistics):
            subplans[node] = _subplan(node, [subplans[child] for child in node.inputs], statistics)

    queries: dict[n.Node, Size] = {}
    covered: set[n.Node] = set()
    for node in reversed(aggregates):
        subplan = None if node in covered else subplans.get(node)
        if subplan is None or (not subplan.has_join and _streams_into_totals(node)):
            continue
        if _MIN_FUSED_BYTES <= subplan.source_size.bytes <= room(options.budget) - subplan.added_bytes:
            queries[node] = subplan.source_size
            covered.update(inputs_first([node]))
    return queries


def _streams_into_totals(node: n.Node) -> bool:
    """Returns whether the node needs only a state for each key, so that a sample should choose its hash table."""
    if not isinstance(node, n.Aggregate) or node.needs_whole_groups:
        return False
    return bool(node.keys) and not any(steps.distinct for steps in node.steps.values())


def _suits_one_query(node: n.Node, statistics: Statistics) -> bool:
    if isinstance(node, n.Scan) and (node.snapshot.buckets or not statistics.sources[node].can_scan):
        return False
    if isinstance(node, n.Join) and node.strategy != "auto":
        return False
    return can_fuse(node)


def _subplan(node: n.Node, inputs: Sequence[_Subplan], statistics: Statistics) -> _Subplan:
    size = sum((child.source_size for child in inputs), Size()) if inputs else statistics.sources[node].size
    has_join = isinstance(node, n.Join) or any(child.has_join for child in inputs)
    added_bytes = 0 if has_join else size.rows * _added_bytes_per_row(node)
    return _Subplan(size, added_bytes + sum(child.added_bytes for child in inputs), has_join)


def _added_bytes_per_row(node: n.Node) -> int:
    """Returns the most that the node adds to memory for a row that reaches it. Any row may be a group of its own."""
    match node:
        case n.Aggregate() if node.keys:
            states = sum(len(steps.partial) + 4 * len(steps.distinct) for steps in node.steps.values())
            return STATE_BYTES * (1 + states)
        case n.Unique():
            return 2 * STATE_BYTES
        case n.Compute():
            return typical_width(node.made)
    return 0
