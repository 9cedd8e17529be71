"""The physical plan as a value: a graph of stages, each of which runs between two exchanges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from cascade_dagster.errors import Origin
from cascade_dagster.frames import Size
from cascade_dagster.logical.keys import Keys, Order
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.tasks import Operator


class Kind(StrEnum):
    """What becomes of a stage's rows."""

    SAMPLE = "sample"
    STORE = "store"
    SHUFFLE = "shuffle"
    WRITE = "write"


@dataclass(frozen=True)
class Shuffle:
    """How a stage distributes its rows. `serves` names the pipe stages that read them, and `task_bytes` is what
    each of their tasks is meant to get."""

    keys: Keys
    partitions: int
    serves: tuple[str, ...]
    task_bytes: float = field(default=0, repr=False)  # it decides no row, so it is no part of the digest
    by_range: bool = False
    least_tasks: int = 0

    def __str__(self) -> str:
        return f"{'ranges of ' * self.by_range}{', '.join(self.keys)}"


@dataclass(frozen=True)
class Stage:
    """Tasks that can run side by side, once the stages whose digests are its `inputs` have finished.

    It has one pipeline, or as a shuffle, one for each input. The digest covers all that decides its rows. The
    plan `expects` it to store so much.
    """

    digest: str
    kind: Kind
    pipelines: tuple[Operator, ...] = field(compare=False)
    inputs: tuple[str, ...] = ()
    shuffle: Shuffle | None = None
    order: Order = ()
    expects: Size | None = field(default=None, compare=False)

    @property
    def origin(self) -> Origin:
        return self.pipelines[0].tag.origin

    @property
    def label(self) -> str:
        return self.pipelines[0].tag.label

    def operators(self) -> Iterator[Operator]:
        return (operator for pipeline in self.pipelines for operator in pipeline.tree())


@dataclass(frozen=True)
class Choice:
    """Something that the planner decided, and why. It `contradicts` a strategy that the user forced."""

    origin: Origin
    chosen: str
    reason: str
    contradicts: str | None = None


@dataclass(frozen=True)
class PhysicalPlan:
    """`stages` are in running order. Each root is written by the stages in `writes`, and is expected to have `sizes`.

    Later stages may change with what earlier ones measure, but never the other way round. `guessed` has the
    operator for each node whose rows no sample could count.
    """

    stages: Sequence[Stage]
    choices: Sequence[Choice]
    writes: Mapping[str, Sequence[Stage]]
    sizes: Mapping[str, Size]
    next_tag: int
    guessed: Mapping[Node, Tag] = field(default_factory=dict)

    def __add__(self, later: PhysicalPlan) -> PhysicalPlan:
        stages = {stage.digest: stage for stage in (*self.stages, *later.stages)}
        writes, sizes = {**self.writes, **later.writes}, {**self.sizes, **later.sizes}
        return PhysicalPlan(list(stages.values()), [*self.choices, *later.choices], writes, sizes, later.next_tag)

    @property
    def shuffles(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.kind is Kind.SHUFFLE]
