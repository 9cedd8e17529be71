"""Runs a shuffle's maps, and makes its reduce tasks from what they wrote."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, Size
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.meters import Stage
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.whole_groups import Sort
from cascade_dagster.operators.writing import WRITER, MapOutput, WriteShuffle
from cascade_dagster.physical.skew import HotKeys
from cascade_dagster.physical.streams import Exchange, Stream, substituted
from cascade_dagster.reporting.metrics import ShuffleMetrics
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import ByHash, ByRange, Router

_PARTITION_BYTES = 64 * MIB  # larger ones fall out of the processor's caches
_FILL = 0.85  # room for partitions above the mean
_PARTITIONS_FOR_A_GUESS = 64


def partition_count(budget: Budget, template: Operator, total: Size) -> int:
    """Enough for what each reduce task holds to fit its share of memory, and to keep every worker busy."""
    reservations = [*template.reservations(budget), WRITER]
    held = max(each.expected for each in reservations)
    needed = max(held / (_FILL * budget.hold(reservations, budget.slots)), total.bytes / _PARTITION_BYTES)
    return budget.in_rounds(needed, 2)


def _run_maps(
    scheduler: Scheduler,
    sources: Sequence[tuple[Stage, Stream, Router]],
    partitions: int,
    template: Operator,
    keys: str,
) -> tuple[ShuffleMetrics, list[MapOutput]]:
    """What each input wrote."""
    writers = [
        [WriteShuffle(stage=stage, schema=source.schema, inputs=(task,), router=router) for task in source.tasks]
        for stage, source, router in sources
    ]
    reports = iter(scheduler.run([writer for each in writers for writer in each]))
    outputs = []
    for (stage, _, _), own in zip(sources, writers, strict=True):
        done = [next(reports) for _ in own]
        maps = [report.output or MapOutput(Blocks(), {}) for report in done]
        blocks = Blocks.joined([each.blocks for each in maps])
        if blocks.size.rows != (received := sum(report.meters[stage].rows_in for report in done)):
            raise CascadeError(f"a shuffle received {received} rows but wrote {blocks.size.rows}; nothing is committed")
        outputs.append(MapOutput(blocks, {digest: key for each in maps for digest, key in each.heavy.items()}))
    index = np.concatenate([output.blocks.index for output in outputs])
    rows, sizes = (
        np.bincount(index["partition"], index[figure], partitions).astype(np.int64) for figure in ("rows", "bytes")
    )
    reducers = (each.stage.label for each in reversed(list(template.tree())) if each.reservation(scheduler.budget))
    metrics = ShuffleMetrics(
        number=len(scheduler.shuffles) + 1,
        origin=sources[0][0].origin,
        keys=keys,
        inputs=len(sources),
        stages=list(dict.fromkeys(reducers)),
        partition_rows=rows.tolist(),
        partition_bytes=sizes.tolist(),
    )
    scheduler.shuffles.append(metrics)
    return metrics, outputs


def _coalesced(sizes: Sequence[float], target: float) -> list[range]:
    """Neighbouring partitions share a task while together they stay under the target."""
    starts, filled = [0], 0.0
    for number, size in enumerate(sizes):
        if filled and filled + size > target:
            starts.append(number)
            filled = 0
        filled += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def run_hash_shuffle(
    scheduler: Scheduler, template: Operator, forced: int | None, finds_hot_keys: bool
) -> list[Operator]:
    budget, exchanges = scheduler.budget, [each for each in template.tree() if isinstance(each, Exchange)]
    expected = sum((exchange.source.size for exchange in exchanges), Size())
    count = planned = forced or partition_count(budget, template, expected)
    if not forced and not all(exchange.source.is_sized for exchange in exchanges):
        count = max(planned, _PARTITIONS_FOR_A_GUESS)
    sources = [(each.stage, each.source, ByHash(each.keys, count, finds_hot_keys)) for each in exchanges]
    metrics, outputs = _run_maps(scheduler, sources, count, template, ", ".join(exchanges[0].keys))

    hot = HotKeys(scheduler, template, dict(zip(exchanges, outputs, strict=True)), metrics)
    sizes = [sum(hot.ordinary[each][number].size.bytes for each in exchanges) for number in range(count)]
    target = min(max(expected.bytes / planned, budget.batch_bytes), sum(sizes) / (2 * budget.slots))
    groups = [range(number, number + 1) for number in range(count)] if forced else _coalesced(sizes, 1.2 * target)
    tasks = [substituted(template, hot.ordinary_reads(group).get) for group in groups]
    return [*hot.branches(sum(sizes) / len(groups), len(groups)), *tasks]


def run_range_shuffle(scheduler: Scheduler, source: Stream, sort: Sort, router: ByRange, ranges: int) -> list[Operator]:
    """Tasks in sort order. A dominant value's rows are in order already, so any number of tasks can share them."""
    stage = scheduler.stage(sort.stage.origin, "shuffle")
    keys = ", ".join(key.column for key in sort.order)
    metrics, (output,) = _run_maps(scheduler, [(stage, source, router)], router.partitions, sort, f"ranges of {keys}")
    partitions, even = output.blocks.by_partition(router.partitions), output.blocks.size.rows / ranges
    # A bound's rows belong to the range before it.
    metrics.partition_rows, metrics.partition_bytes = (
        [sum(figures[start : start + 2]) for start in range(0, 2 * ranges, 2)]
        for figures in (metrics.partition_rows, metrics.partition_bytes)
    )
    read_stage = scheduler.stage(stage.origin, "read shuffle")

    def read(parts: Sequence[Blocks]) -> Read:
        return Read(stage=read_stage, schema=source.schema, parts=(Blocks.joined(parts),), shuffle=metrics.number)

    tasks: list[Operator] = []
    for start in range(0, len(partitions), 2):
        between, *equal = partitions[start : start + 2]
        shares = (
            equal[0].divided(math.ceil(equal[0].size.rows / even)) if equal and equal[0].size.rows > even / 2 else []
        )
        if between.size.rows or not shares:
            tasks.append(replace(sort, inputs=(read([between] if shares else [between, *equal]),)))
        tasks += (read([share]) for share in shares)
    return tasks
