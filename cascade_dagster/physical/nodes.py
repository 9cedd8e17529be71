"""The operators that say where a stage's tasks get their rows. The driver puts splits and blocks in their place."""

from __future__ import annotations

from cascade_dagster.logical.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.reading import Read, heaviest
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.shuffle.routing import ByRange


@node
class Planned(Operator):
    """Is never part of a task."""


@node
class Exchange(Planned):
    """Brings equal keys together: by their hash, or with `ranges`, in sort order. A stage ends at each one.

    `tag` is for writing the rows, and `read_tag` for reading them. Without a known size, it makes more partitions.
    """

    keys: Keys
    read_tag: Tag
    bytes: float
    is_sized: bool
    ranges: ByRange | None = None
    range_count: int = 0

    def reservations(self, budget: Budget) -> list[Reservation]:
        return []


@node
class Union(Planned):
    """The tasks of each input in turn."""

    def reservations(self, budget: Budget) -> list[Reservation]:
        return heaviest(self.inputs, budget)


@node
class Divided(Planned):
    """Its input reads a whole source, which is dealt out to at most this many `tasks`, or to one for each bucket."""

    tasks: int
    by_bucket: bool = False

    is_row_wise = True
    keeps_rows = True
    can_fuse: bool = True


@node
class ReadStage(Read):
    """Reads what the stage with the digest `source` wrote. A shuffle has a `side` for each of its inputs."""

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
