"""Estimates from a few of a stream's batches, which the driver reads itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import polars as pl

from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.frames import Batches, Size, compacted, concat, hidden
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.bloom import BloomFilter
from cascade_dagster.operators.joins import HashJoin
from cascade_dagster.operators.meters import Stage
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.physical.streams import Stream, substituted
from cascade_dagster.shuffle.blocks import Blocks

_SAMPLED_BATCHES = 4


@node
class _FirstBatch(Operator):
    def batches(self, task: Task) -> Batches:
        return islice(task.input(self), 1)


@dataclass(frozen=True)
class Sample:
    rows: pl.DataFrame
    size: Size  # of the whole stream


def sample(
    scheduler: Scheduler, stream: Stream, places: int = 3, columns: Sequence[str] | None = None
) -> Sample | None:
    """Rows from evenly spaced places; None if the stream cannot be run again."""
    if not stream.can_run_again or not (scheduler.runs_tasks or stream.everywhere(_needs_no_earlier_task)):
        return None
    candidates = []
    for task in stream.tasks:
        leaf = next(each for each in task.tree() if isinstance(each, Read))
        candidates += [(task, leaf, part) for whole in leaf.parts for part in _finer(whole, places)]
    chosen = sorted({int((place + 0.5) * len(candidates) / places) for place in range(places)}) if candidates else ()
    frames, found, read = [], Size(), 0
    for task, leaf, part in (candidates[index] for index in chosen):
        head = _FirstBatch(
            stage=Stage("", 0, leaf.stage.origin, "sample"),
            schema=leaf.schema,
            inputs=(replace(leaf, parts=(part,)),),
        )
        with scheduler.local_task() as running:
            tree = substituted(task, dict[Operator, Operator]({leaf: head}).get)
            for number, batch in enumerate(islice(running.pull(tree), 16 * _SAMPLED_BATCHES)):
                found += Size.of(batch)
                if number < _SAMPLED_BATCHES and columns:
                    keys = batch.select(columns)
                    frames.append(
                        compacted(
                            keys.gather_every(1 + int(Size.of(keys).bytes * places // scheduler.budget.batch_bytes))
                        )
                    )
            read += running.meter(head).rows_out
    total = sum(part.size.rows for _, _, part in candidates)
    schema = {name: stream.schema[name] for name in columns or ()}
    return Sample(concat(frames, schema), found * (total / max(read, 1)))


def _needs_no_earlier_task(operator: Operator) -> bool:
    return not isinstance(operator, HashJoin | BloomFilter) and type(operator) is not Read


def _finer(part: Any, count: int) -> Sequence[Any]:
    return part.divided(count) if isinstance(part, Blocks) else [part]


class Distinct:
    """Estimates the number of keys from how many a sample saw once and twice (Chao's estimator)."""

    def __init__(self, keys: pl.DataFrame) -> None:
        sightings = keys.group_by(keys.columns).len(hidden("rows"))[hidden("rows")]
        self.rows, self.seen, self.once = keys.height, len(sightings), int((sightings == 1).sum())
        self.unseen = self.once * (self.once - 1) / (2 * (int((sightings == 2).sum()) + 1))

    def among(self, rows: float) -> float:
        if rows <= self.rows or not self.unseen:
            return min(self.seen, rows)
        return self.seen - self.unseen * math.expm1(-(rows - self.rows) * self.once / (self.rows * self.unseen))
