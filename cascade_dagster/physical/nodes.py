"""The operators that say where a stage's tasks get their rows. The driver puts splits and blocks in their place."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.scan.reading import Read, largest_reservations
from cascade_dagster.operators.tasks import Operator, substituted
from cascade_dagster.physical.statistics import BoundsOfColumn
from cascade_dagster.shuffle.routing import ByRange


@node
class Planned(Operator):
    """An operator that exists only in plans, and is never part of a task."""

    @property
    def is_repeatable(self) -> bool:
        return True


@node
class Exchange(Planned):
    """Brings equal keys together: by their hash, or with `ranges`, in sort order. A stage ends at each one."""

    keys: Keys
    read_tag: Tag
    """The tag for reading the rows. Its own is for writing them."""
    size: Size
    has_reliable_size: bool
    """If the size is only a guess, the shuffle gets more partitions."""
    ranges: ByRange | None = None
    range_count: int = 0
    max_task_bytes: float | None = None
    """If given, each key's rows keep their order, and a partition with more than this is cut into several tasks."""
    uses_kernels: bool = False

    def reservations(self, budget: Budget) -> list[Reservation]:
        """Its input runs in an earlier stage."""
        return []


@node
class Union(Planned):
    """The tasks of each input in turn."""

    runs_per_partition = False

    def reservations(self, budget: Budget) -> list[Reservation]:
        return largest_reservations(self.inputs, budget)


class KeyRange(NamedTuple):
    """The positions of the splits that hold a range's rows. If they hold others too, the `condition` drops those."""

    splits: tuple[int, ...]
    condition: pl.Expr | None


@node
class Divided(Planned):
    """Deals what its input reads out to at most so many `tasks`, or to one for each bucket, or each of its `ranges`."""

    tasks: int
    by_bucket: bool = False
    ranges: tuple[KeyRange, ...] = ()
    bounds: BoundsOfColumn | None = None

    is_row_wise = True
    keeps_rows = True

    @property
    def read(self) -> Read:
        (read,) = self.inputs
        assert isinstance(read, Read)
        return read


def in_fewer_tasks(pipeline: Operator, max_tasks: int) -> Operator:
    def limited(operator: Operator) -> Operator | None:
        if not isinstance(operator, Divided) or operator.by_bucket:
            return None
        return replace(operator, tasks=min(operator.tasks, max_tasks))

    return substituted(pipeline, limited)


def in_more_tasks(pipeline: Operator, max_tasks: int) -> tuple[Operator, int] | None:
    """Returns a row-wise pipeline with its source in so many tasks, or in one for each split; and their number."""
    *above, read = pipeline.tree()
    if not (isinstance(read, Read) and all(operator.is_row_wise for operator in above)):
        return None
    divided = above[-1]
    if not isinstance(divided, Divided) or divided.by_bucket:
        return None
    finer = replace(divided, tasks=min(max_tasks, len(read.parts)))
    return substituted(pipeline, lambda operator: finer if operator is divided else None), finer.tasks


def undivided(pipeline: Operator) -> Operator:
    """Returns the pipeline with each source in one task."""

    def in_one_task(operator: Operator) -> Operator | None:
        return replace(operator, tasks=1, by_bucket=False) if isinstance(operator, Divided) else None

    return substituted(pipeline, in_one_task)


@node
class ReadStage(Read):
    """Reads what the stage with the id `source` wrote. A shuffle has a `side` for each of its inputs."""

    source: str
    side: int = 0


@node
class ForEachPartition(Planned):
    """Runs its input, whose leaves read one shuffle, for each run of partitions and each share of a hot key.

    A hot key whose partial results must be merged takes two stages. The first is `only_partial`, and the second
    names it in `partials`.
    """

    source: str
    partials: str | None = None
    only_partial: bool = False

    runs_per_partition = False


def keeps_files_apart(operator: Operator) -> bool:
    """Returns whether each of the operator's rows comes from one part of a source, whichever task reads that."""
    match operator:
        case Divided():
            return not (operator.by_bucket or operator.ranges)
        case ReadStage():
            return False
        case Read() | Union():
            return True
    return operator.is_row_wise
