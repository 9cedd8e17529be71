"""The two join operators: a broadcast hash join, and a join of sides that are partitioned alike."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size, concat
from cascade_dagster.columns.keys import equal_means_identical
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.join.matching import PROBE_BYTES_PER_BUILD_BYTE, JoinSpec, join, left_and_right
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.pieces import large_groups, pieces
from cascade_dagster.operators.scan.pushdown import filtered_input
from cascade_dagster.operators.scan.reading import Read, collect
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.operators.tasks import Operator, Part, Task, WithSideInput


def broadcast_bytes(size: Size) -> float:
    """Returns the memory that a broadcast side takes in each task: its rows, and a hash table of their keys."""
    return 2 * size.working


def broadcast_reservation(size: Size) -> Reservation:
    return Reservation(factor=2, most=PROBE_BYTES_PER_BUILD_BYTE * size.working, fixed=broadcast_bytes(size))


def load_broadcast(task: Task, operator: WithSideInput, schema: Schema) -> InMemory:
    """Returns these columns of the operator's side input. Each process reads them once, for all its tasks."""
    blocks = operator.side_input.blocks

    def read() -> pl.DataFrame:
        return concat([batch.select(list(schema)) for batch in task.read(task.fetch_locally(blocks))], schema).rechunk()

    frame, was_read = task.cached(operator, (repr(schema), blocks.identity), read, operator.side_input.size.bytes)
    task.meter(operator).loads += was_read
    if operator.tag.role == Role.KEY_SET_FILTER:
        task.report.key_set_loads += was_read
    return InMemory(frame)


def join_broadcast(task: Task, operator: WithSideInput, spec: JoinSpec, build_side: int) -> Batches:
    """Joins the operator's input to its side input. Each process indexes that once, for all its tasks."""
    build, finder = load_broadcast(task, operator, spec.schemas[build_side]), None
    if not spec.search:
        key = (operator.side_input.blocks.identity, spec.keys, build_side, spec.nulls_equal, operator.tag)
        finder, _ = task.cached(
            operator, key, lambda: spec.finder(build_side, build.frame), operator.side_input.size.working
        )
    return join(task, operator, spec, build_side, build, partial(filtered_input, task, operator, 0), finder)


def _read_all(task: Task, part: Part, filters: Sequence[RowFilter]) -> Batches:
    return task.read(part)


@node
class Joining(Operator):
    spec: JoinSpec
    build_side: int

    @property
    def is_repeatable(self) -> bool:
        return not self.spec.where_calls_python


@node
class HashJoin(Joining, WithSideInput):
    """A broadcast join. Every task has all of the build side as its side input, and its one input is the probe side."""

    is_row_wise: ClassVar[bool] = True

    def source_of(self, column: str) -> str | None:
        """A key that both sides share has the left side's value, which may be 0.0 where the right side has -0.0."""
        if column not in self.inputs[0].schema or not self.is_repeatable:
            return None
        comes_from_build_side = self.build_side == 0 and column in self.spec.schemas[0]
        return None if comes_from_build_side and not equal_means_identical(self.schema[column]) else column

    def reservation(self, budget: Budget) -> Reservation:
        return broadcast_reservation(self.side_input.size)

    def batches(self, task: Task) -> Batches:
        return join_broadcast(task, self, self.spec, self.build_side)


@node
class CoGroup(Joining):
    """Joins a partition of each side. With `chooses_side`, it builds on whichever turns out smaller."""

    chooses_side: bool
    expected: float
    """The bytes that the build side is expected to take, over all partitions."""

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=4, expected=self.expected)

    def batches(self, task: Task) -> Batches:
        reads = [child for child in self.inputs if isinstance(child, Read)]
        side = self._build_side_for([read.size for read in reads]) if len(reads) == 2 else self.build_side
        build = collect(task, self, side, task.memory_limit)
        if isinstance(build, InMemory) and large_groups(task, [build], [self.spec.keys[side]]).is_empty():
            yield from join(task, self, self.spec, side, build, partial(filtered_input, task, self, 1 - side))
            return
        # The build side does not fit, so both sides are split further by their keys.
        parts = left_and_right(side, build, collect(task, self, 1 - side, task.memory_limit))
        for piece in pieces(task, self, parts, self.spec.keys, self._sides_that_must_fit):
            (side,) = self._sides_that_must_fit(piece.parts)
            read_probe = partial(_read_all, task, piece.parts[1 - side])
            yield from join(task, self, self.spec, side, piece.parts[side], read_probe)

    def _build_side_for(self, sizes: Sequence[Size]) -> int:
        other_is_smaller = sizes[1 - self.build_side].working < sizes[self.build_side].working
        return 1 - self.build_side if self.chooses_side and other_is_smaller else self.build_side

    def _sides_that_must_fit(self, parts: Sequence[Part]) -> list[int]:
        return [self._build_side_for([part.size for part in parts])]
