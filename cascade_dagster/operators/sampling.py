"""Looks at a few batches of a pipeline, for the planner."""

from __future__ import annotations

from itertools import islice

import polars as pl

from cascade_dagster.frames import Batches, Size, compacted, concat, serialized
from cascade_dagster.logical.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.meters import Sampled
from cascade_dagster.operators.reading import first_read
from cascade_dagster.operators.tasks import Operator, Task, substituted
from cascade_dagster.operators.writing import Writing

_KEPT_BATCHES, _MOST_BATCHES = 4, 64


@node
class _FirstBatch(Operator):
    def batches(self, task: Task) -> Batches:
        return islice(task.input(self), 1)


@node
class TakeSample(Writing):
    """Runs its input on the first batch of one split. A sample has a task for each of its `places`."""

    keys: Keys
    places: int
    keeps_keys: bool

    def batches(self, task: Task) -> Batches:
        read = first_read(self)
        head = _FirstBatch(tag=self.tag.but("first batch"), schema=read.schema, inputs=(read,))
        pipeline = substituted(self.inputs[0], lambda each: head if each is read else None)
        made, frames = Size(), list[pl.DataFrame]()
        for batch in islice(task.pull(pipeline), _MOST_BATCHES):
            made += Size.of(batch)
            if self.keys and len(frames) < _KEPT_BATCHES:
                keys = batch.select(self.keys)
                frames.append(
                    compacted(keys.gather_every(1 + int(Size.of(keys).bytes * self.places // task.batch_bytes)))
                )
        keys = concat(frames, {name: self.schema[name] for name in self.keys})
        task.report.sampled = Sampled(task.meter(head).rows_out, made, serialized(keys))
        yield from ()
