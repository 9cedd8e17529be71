"""What all lowering needs: storing, sizing and gathering streams, and a record of the choices made."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.errors import Origin
from cascade_dagster.frames import MIB, Size
from cascade_dagster.logical.keys import Keys
from cascade_dagster.operators.meters import Stage
from cascade_dagster.operators.reading import Gather, Read
from cascade_dagster.operators.tasks import Operator, Part
from cascade_dagster.operators.writing import WRITER, WriteBlocks
from cascade_dagster.physical import sampling
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.shuffles import run_hash_shuffle
from cascade_dagster.physical.streams import Exchange, Stream, substituted
from cascade_dagster.reporting.metrics import Choice
from cascade_dagster.shuffle.blocks import Blocks

SMALL = 16 * MIB
"""Below this, knowing a size better changes no choice."""

_TASK_BYTES = 256 * MIB
_ONE_TASK_BYTES = 4 * MIB


class Planner:
    def __init__(self, scheduler: Scheduler, partitions: int | None, disabled: Collection[str]) -> None:
        self.scheduler, self.budget = scheduler, scheduler.budget
        self.partitions, self.disabled = partitions, disabled
        self.stage = scheduler.stage

    def note(self, origin: Origin, chosen: str, reason: str, *, contradicts: str | None = None) -> None:
        self.scheduler.choices.append(Choice(origin, chosen, reason, contradicts))

    def task_count(self, size: Size) -> int:
        """Few and large, since each pays for its own hash tables and files, but enough to even out the workers."""
        if size.bytes < _ONE_TASK_BYTES:
            return 1
        return self.budget.in_rounds(size.bytes / _TASK_BYTES, 1 if size.bytes < 16 * SMALL else 2)

    def dealt(self, parts: Sequence[Any], count: int | None = None) -> list[tuple[Any, ...]]:
        """Runs of parts of about equal size, at least one."""
        sizes = np.array([part.size.bytes + 1 for part in parts])
        count = count or self.task_count(Size(0, float(sizes.sum())))
        shares = (np.cumsum(sizes) - sizes / 2) * count // max(sizes.sum(), 1)
        runs = groupby(zip(shares.tolist(), parts, strict=True), key=lambda pair: pair[0])
        return [tuple(part for _, part in run) for _, run in runs] or [()]

    def shares(self, blocks: Blocks, count: int | None = None) -> list[list[Blocks]]:
        return [[share] for share in blocks.divided(count or self.task_count(blocks.size))]

    def reading(self, stage: Stage, schema: Any, groups: Sequence[Sequence[Part]]) -> Stream:
        """A stream with a task for each group of parts."""
        tasks, total = [], Size()
        for parts in groups or [()]:
            tasks.append(Read(stage=stage, schema=schema, parts=tuple(parts), first_row=int(total.rows)))
            total += tasks[-1].size
        return Stream(tuple(tasks), total, is_sized=True)

    def resolved(self, stream: Stream) -> Stream:
        """The stream as real tasks: a pending shuffle is run."""
        if not stream.is_pending:
            return stream
        tasks = run_hash_shuffle(self.scheduler, stream.tasks[0], self.partitions, "hot_keys" not in self.disabled)
        return Stream(tuple(tasks), stream.size, depth=stream.depth)

    def stored(self, origin: Origin, stream: Stream, tasks: int | None = None) -> Stream:
        """Runs the stream into scratch files. Its size is then measured, and it can be read any number of times."""
        if stream.stored_reads and tasks is None:
            return stream
        stream, stage = self.resolved(stream), self.stage(origin, "store")
        block_rows = tasks and max(1, int(stream.size.rows / (4 * tasks)))
        writers = [
            WriteBlocks(stage=stage, schema=stream.schema, inputs=(t,), block_rows=block_rows) for t in stream.tasks
        ]
        blocks = Blocks.joined([report.output or Blocks() for report in self.scheduler.run(writers)])
        stored = self.reading(self.stage(origin, "read stored"), stream.schema, self.shares(blocks, tasks))
        return stored if self.scheduler.runs_tasks else replace(stored, size=stream.size)

    def sized(self, stream: Stream) -> Stream:
        """The stream with a sample's estimate in place of a guess, where that could matter."""
        sample = None if stream.is_sized or stream.size.bytes < SMALL else sampling.sample(self.scheduler, stream)
        return stream if sample is None else replace(stream, size=sample.size, is_sized=True)

    def fits(self, task: Operator, tasks: int = 1) -> bool:
        """Whether none of the task's operators is expected to spill, even with a writer after them."""
        reservations = [*task.reservations(self.budget), WRITER]
        return max(each.expected for each in reservations) <= self.budget.hold(reservations, tasks)

    def may_gather(self, size: Size) -> bool:
        """Whether one task may do all the work. On a cluster it would have one core of many."""
        return self.budget.is_one_machine or size.bytes < SMALL

    def gathered(self, origin: Origin, stream: Stream) -> Operator:
        """All the stream's rows in one task. Python stages need processes, so their rows come through files."""
        stream = self.resolved(stream)
        if len(stream.tasks) > 1 and (stream.calls_python or not self.may_gather(stream.size)):
            stream = self.stored(origin, stream)
        return self._gather(origin, stream)

    def in_order(self, origin: Origin, stream: Stream) -> Operator:
        return self._gather(origin, stream, in_order=True)

    def _gather(self, origin: Origin, stream: Stream, in_order: bool = False) -> Operator:
        if len(stream.tasks) == 1:
            return stream.tasks[0]
        is_parallel = self.budget.is_one_machine and not in_order and not self.scheduler.runs_in_caller
        threads = min(self.budget.slots, len(stream.tasks)) if is_parallel else 1
        return Gather(stage=self.stage(origin, "gather"), schema=stream.schema, inputs=stream.tasks, threads=threads)

    def partitioned_on(self, origin: Origin, stream: Stream, keys: Keys) -> tuple[int, ...] | None:
        """The order of the keys in the stream's partitioning, if it is on them and the stage may use it."""
        claim, is_own = stream.partitioning, stream.tasks[0].stage.origin == origin
        if claim is None or (("collapse" if claim.buckets is None else "buckets") in self.disabled and not is_own):
            return None
        return claim.positions(keys)

    def together(
        self,
        origin: Origin,
        streams: Sequence[Stream],
        keys: Sequence[Keys],
        build: Callable[[tuple[Operator, ...], Sequence[Size]], Operator],
        *,
        must_spread: bool = False,
    ) -> tuple[Stream, list[Partitioning | None]]:
        """Runs an operator with equal keys of all its inputs in one task, by the cheapest means that brings them there.

        This is the one place that inserts a hash shuffle. It gives the stream, and each input's partitioning in it.
        """
        orders = [self.partitioned_on(origin, stream, own) for stream, own in zip(streams, keys, strict=True)]
        claims = [
            stream.partitioning if order is not None else None for stream, order in zip(streams, orders, strict=True)
        ]
        depth, total = 1 + max(stream.depth for stream in streams), sum((stream.size for stream in streams), Size())

        if bucketed := self._by_bucket(streams, claims, build):
            self.note(origin, "no shuffle", f"every input is stored in {len(bucketed)} buckets on the key")
            return Stream(bucketed, total, depth=depth), claims

        order = next(
            (o for o, stream in zip(orders, streams, strict=True) if o is not None and stream.is_pending), None
        )
        if order is not None:
            self.note(origin, "MultiGroupBy", "an input is already on its way through a shuffle on this key")
        elif self.partitions is None and not must_spread:
            streams, task = self._in_memory(origin, streams, build)
            if task is not None:
                self.note(origin, "in memory, no shuffle", f"about {total} fit the budget")
                return Stream((task,), total, depth=depth + 1), [None] * len(streams)

        order = tuple(range(len(keys[0]))) if order is None else order
        inputs = []
        for index, (stream, own) in enumerate(zip(streams, keys, strict=True)):
            if stream.is_pending and (claim := claims[index]) and (own_order := orders[index]) is not None:
                slots = [own_order.index(position) for position in order]
                inputs.append(_rerouted(stream.tasks[0], slots))
                claims[index] = Partitioning(tuple(claim.slots[slot] for slot in slots))
                continue
            source, routed = self.sized(self.resolved(stream)), tuple(own[position] for position in order)
            inputs.append(
                Exchange(stage=self.stage(origin, "shuffle"), schema=source.schema, source=source, keys=routed)
            )
            claims[index] = Partitioning.on(routed)
        sizes = [
            each.source.size if isinstance(each, Exchange) else s.size for each, s in zip(inputs, streams, strict=True)
        ]
        return Stream((build(tuple(inputs), sizes),), sum(sizes, Size()), is_pending=True, depth=depth), claims

    def _by_bucket(
        self, streams: Sequence[Stream], claims: Sequence[Partitioning | None], build: Callable[..., Operator]
    ) -> tuple[Operator, ...]:
        counts = {claim and claim.buckets for claim in claims}
        if len(counts) > 1 or not (count := counts.pop()):
            return ()
        shares = [_largest_share(stream) for stream in streams]
        sizes = [stream.size * share for stream, share in zip(streams, shares, strict=True)]
        tasks = tuple(build(inputs, sizes) for inputs in zip(*(stream.tasks for stream in streams), strict=True))
        return tasks if self.fits(tasks[0], count) else ()

    def _in_memory(
        self, origin: Origin, streams: Sequence[Stream], build: Callable[..., Operator]
    ) -> tuple[Sequence[Stream], Operator | None]:
        """One task for the whole operator if it fits; and the streams, with what was learned of them in trying."""

        def fitting(candidates: Sequence[Stream]) -> bool:
            sizes = [stream.size for stream in candidates]
            threads = [min(self.budget.slots, len(stream.tasks)) for stream in candidates]
            stage = Stage("", 0, origin, "gather")
            inputs = (
                Gather(stage=stage, schema={}, inputs=s.tasks, threads=t)
                for s, t in zip(candidates, threads, strict=True)
            )
            return self.may_gather(sum(sizes, Size())) and self.fits(build(tuple(inputs), sizes))

        streams = [self.sized(stream) for stream in streams]
        if not fitting(streams):
            return streams, None
        streams = [self.resolved(stream) for stream in streams]
        streams = [self.stored(origin, stream) if stream.calls_python else stream for stream in streams]
        if not fitting(streams):
            return streams, None
        return streams, build(tuple(self._gather(origin, stream) for stream in streams), [s.size for s in streams])


def _rerouted(template: Operator, slots: Sequence[int]) -> Operator:
    """A shuffle that has not run can still hash its keys in another order."""

    def reorder(each: Operator) -> Operator | None:
        return replace(each, keys=tuple(each.keys[slot] for slot in slots)) if isinstance(each, Exchange) else None

    return substituted(template, reorder)


def _largest_share(stream: Stream) -> float:
    sizes = [sum(each.size.bytes for each in task.tree() if isinstance(each, Read)) for task in stream.tasks]
    return max(sizes) / max(sum(sizes), 1)
