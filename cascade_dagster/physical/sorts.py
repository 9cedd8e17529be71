"""Lowers sorts and limits."""

from __future__ import annotations

from dataclasses import replace

from cascade_dagster.errors import Origin
from cascade_dagster.frames import MIB, Size, empty
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.keys import columns_of
from cascade_dagster.operators.reducers import KeepBest
from cascade_dagster.operators.rowwise import Limit
from cascade_dagster.operators.whole_groups import Sort
from cascade_dagster.physical import sampling
from cascade_dagster.physical.groupings import reduce
from cascade_dagster.physical.planner import Planner
from cascade_dagster.physical.shuffles import partition_count, run_range_shuffle
from cascade_dagster.physical.streams import Stream
from cascade_dagster.shuffle.routing import ByRange

_SAMPLED_PLACES = 12
_ONE_SORT_BYTES = 256 * MIB  # past this, sorting by ranges is faster even where one sort would fit


def lower_sort(planner: Planner, node: n.Sort, stream: Stream) -> Stream:
    if node.limit is None:
        return _sorted(planner, node, stream)
    size = Size(node.limit, node.limit * stream.size.width)
    if size.working > planner.budget.batch_bytes:
        return lower_limit(planner, node.origin, node.limit, _sorted(planner, node, stream))
    planner.note(node.origin, "top-N", f"only the first {node.limit:,} rows are wanted")
    best = reduce(planner, node, stream, KeepBest((), node.order, node.limit), node.schema, (), step="top-N")
    return replace(best, size=size)


def _sorted(planner: Planner, node: n.Sort, stream: Stream) -> Stream:
    origin, stage = node.origin, planner.stage(node.origin, "sort")
    stream = planner.sized(planner.resolved(stream))

    def sort(rows: Stream) -> Sort:
        return Sort(
            stage=stage, schema=node.schema, inputs=rows.tasks[:1], order=node.order, expected=rows.size.working
        )

    def fits_one_task(rows: Stream) -> bool:
        is_small = rows.size.bytes < _ONE_SORT_BYTES and planner.may_gather(rows.size)
        return planner.partitions is None and is_small and planner.fits(sort(rows))

    if not fits_one_task(stream) and not stream.can_run_again:
        stream = planner.stored(origin, stream)  # to be sampled
    if fits_one_task(stream):
        planner.note(origin, "in memory, no shuffle", f"about {stream.size} fit the budget")
        return Stream(
            (replace(sort(stream), inputs=(planner.gathered(origin, stream),)),), stream.size, depth=stream.depth + 2
        )
    keys = columns_of(node.order)
    sample = sampling.sample(planner.scheduler, stream, _SAMPLED_PLACES, keys)
    template = replace(sort(stream), inputs=())
    ranges = planner.partitions or partition_count(planner.budget, template, stream.size)
    router = ByRange.from_sample(node.order, sample.rows if sample else empty(node.schema), ranges)
    return Stream(tuple(run_range_shuffle(planner.scheduler, stream, template, router, ranges)), stream.size, depth=2)


def lower_limit(planner: Planner, origin: Origin, rows: int, stream: Stream) -> Stream:
    """Takes the tasks' rows in their order, which after a sort is the sorted one."""
    stream = planner.resolved(stream)
    size, stage = (
        Size(min(rows, stream.size.rows), min(rows * stream.size.width, stream.size.bytes)),
        planner.stage(origin, "limit"),
    )

    def limited(source: Stream) -> Stream:
        stops = source.can_run_again
        return source.then(
            lambda task: Limit(stage=stage, schema=source.schema, inputs=(task,), rows=rows, stops=stops), size
        )

    if len(stream.tasks) == 1:
        return limited(stream)
    if not stream.can_run_again:
        stream, stage = planner.stored(origin, limited(stream)), planner.stage(origin, "limit in all")
    first = Limit(stage=stage, schema=stream.schema, inputs=(planner.in_order(origin, stream),), rows=rows, stops=True)
    return Stream((first,), size, depth=stream.depth + 2)
