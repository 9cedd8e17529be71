"""The operators that filter one side of a join by the keys of the other, which are their side input.

`physical/strategies/runtime_filters.py` decides where one goes, and in which form.
"""

from __future__ import annotations

from typing import ClassVar

from cascade_dagster.columns.frames import Batches
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.join import bloom
from cascade_dagster.operators.join.joins import broadcast_reservation, join_broadcast
from cascade_dagster.operators.join.matching import JoinSpec
from cascade_dagster.operators.tasks import Task, WithSideInput


@node
class RuntimeFilter(WithSideInput):
    is_row_wise: ClassVar[bool] = True

    @property
    def is_repeatable(self) -> bool:
        return True

    def source_of(self, column: str) -> str:
        return column


@node
class BloomFilter(RuntimeFilter):
    """For a build side that is too large to broadcast. The side input has the words of a filter that stages built.

    It lets a few rows pass that match nothing, and so is right only before the join itself.
    """

    keys: Keys

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(fixed=self.side_input.size.bytes)

    def batches(self, task: Task) -> Batches:
        stored, meter = self.side_input, task.meter(self)

        def read() -> bloom.Words:
            return bloom.union(task.read(task.fetch_locally(stored.blocks)), int(stored.size.rows))

        words, was_read = task.cached(self, self.tag, read, stored.size.bytes)
        meter.loads += was_read
        return bloom.filtered(task.input(self), self.keys, words, meter)


@node
class KeySetFilter(RuntimeFilter):
    """The side input has the keys themselves, which makes this a broadcast semi or anti join."""

    spec: JoinSpec

    def reservation(self, budget: Budget) -> Reservation:
        return broadcast_reservation(self.side_input.size)

    def batches(self, task: Task) -> Batches:
        return join_broadcast(task, self, self.spec, 1)
