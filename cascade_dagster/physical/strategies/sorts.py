"""Plans sorts and limits."""

from __future__ import annotations

from dataclasses import replace

from cascade_dagster.columns.frames import Size, empty
from cascade_dagster.columns.keys import columns_of
from cascade_dagster.common.errors import Origin
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.aggregate.reducers import KeepBest
from cascade_dagster.operators.rowwise import Limit
from cascade_dagster.operators.window.clusters import can_cluster
from cascade_dagster.operators.window.whole_groups import Sort
from cascade_dagster.physical.builder import Builder, SubPlan
from cascade_dagster.physical.cutting import partition_count
from cascade_dagster.physical.strategies.aggregates import plan_reducer
from cascade_dagster.shuffle.routing import ByRange

_SAMPLED_PLACES = 12
_COPIES = 2  # A sort reaches all over its rows and their copy, so it outgrows the caches sooner.


def plan_sort(builder: Builder, node: n.Sort, rows: SubPlan) -> SubPlan:
    if node.limit is None:
        return _sorted(builder, node, rows)
    size = Size(node.limit, node.limit * rows.size.width)
    if size.working > builder.budget.batch_bytes:
        return plan_limit(builder, node.origin, node.limit, _sorted(builder, node, rows))
    builder.note(node.origin, "top-N", f"only the first {node.limit:,} rows are wanted")
    best = plan_reducer(builder, node, rows, KeepBest((), node.order, node.limit), node.schema, (), role="top-N")
    return replace(best, size=size, order=node.order)


def _sorted(builder: Builder, node: n.Sort, rows: SubPlan) -> SubPlan:
    """Sorts in one task if the rows fit, and otherwise gives each task a range of the keys."""
    origin, tag, keys = node.origin, builder.tag(node.origin, "sort"), columns_of(node.order)

    def sort(given: SubPlan) -> SubPlan:
        operator = Sort(
            tag=tag,
            schema=given.schema,
            order=node.order,
            expected=given.size.working,
            uses_kernels=builder.uses_kernels(given.size.rows) and can_cluster(given.schema, (), node.order),
        )
        return replace(given.then(operator, size=given.size), order=node.order)

    def fits_one_task(given: SubPlan) -> bool:
        return builder.partitions is None and builder.suits_one_task(sort(given).operator, given.size * _COPIES)

    rows = builder.sized(origin, rows)
    if not fits_one_task(rows) and not rows.can_run_again:
        rows = builder.stored(origin, rows)  # The ranges come from a sample.
    if fits_one_task(rows):
        builder.note(origin, "in memory, no shuffle", f"about {rows.size} fit the budget")
        return sort(builder.gathered(origin, rows))
    count = builder.partitions
    if not count:
        count = partition_count(builder.budget, replace(sort(rows).operator, inputs=()), rows.size.bytes)
        if ranged := builder.in_stored_ranges(origin, rows, node.order[0], count):
            return sort(ranged)
    sample = builder.sample(origin, rows, keys, _SAMPLED_PLACES, keeps_keys=True)
    ranges = ByRange.from_sample(node.order, sample.keys if sample else empty(node.schema), count)
    return sort(builder.exchange(origin, rows, keys, ranges=ranges, range_count=count))


def plan_limit(builder: Builder, origin: Origin, count: int, rows: SubPlan) -> SubPlan:
    """Takes the tasks' rows in their order, which after a sort is the sorted one."""
    size = Size(min(count, rows.size.rows), min(count * rows.size.width, rows.size.bytes))

    def limited(given: SubPlan, role: str, *, stops: bool) -> SubPlan:
        operator = Limit(tag=builder.tag(origin, role), schema=given.schema, rows=count, stops=stops)
        return replace(given.then(operator, size=size), order=given.order)

    may_stop = rows.can_run_again or builder.options.stops_early
    if rows.tasks == 1 or may_stop:
        return limited(builder.in_one_task(origin, rows, in_order=True), "limit", stops=may_stop)
    # Every task must see all its rows, so they still run in parallel, and each keeps its first.
    rows = builder.stored(origin, limited(rows, "limit", stops=False))
    return limited(builder.in_one_task(origin, rows, in_order=True), "limit in all", stops=True)
