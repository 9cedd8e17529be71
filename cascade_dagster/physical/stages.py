"""The physical plan as a value: a graph of stages, each of which runs between two exchanges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from cascade_dagster.columns.frames import Size
from cascade_dagster.columns.keys import Keys, Order
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical.descriptions import listed
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.tasks import Operator


class StageKind(StrEnum):
    """What becomes of a stage's rows."""

    SAMPLE = "sample"
    STORE = "store"
    SHUFFLE = "shuffle"
    WRITE = "write"


@dataclass(frozen=True)
class Shuffle:
    """How a stage distributes its rows."""

    keys: Keys
    partitions: int
    serves: tuple[Origin, ...] = field(repr=False)
    """The pipe stages that group its rows."""
    task_bytes: float = field(default=0, repr=False)
    """What each reduce task is meant to get. Small partitions are coalesced up to this."""
    by_range: bool = False
    min_tasks: int = 0
    max_task_bytes: float | None = field(default=None, repr=False)
    """For a reader that merely prefers equal keys together: a partition with more is cut into several tasks."""

    def __str__(self) -> str:
        keys = listed(self.keys) or "no key"
        return f"ranges of {keys}" if self.by_range else keys


@dataclass(frozen=True)
class Stage:
    """Tasks that can run side by side. It has one pipeline, or as a shuffle, one for each input."""

    id: str
    """Tells it from the other stages of its query, and stays the same whenever the query is planned again."""
    node: Node
    """The logical node for which it was planned."""
    kind: StageKind
    pipelines: tuple[Operator, ...] = field(compare=False)
    inputs: tuple[str, ...] = ()
    """The stages whose rows it reads."""
    after: frozenset[str] = frozenset()
    """The stages whose rows it reads, or whose measurements could change it. It is ready once they have finished."""
    shuffle: Shuffle | None = None
    order: Order = ()

    @property
    def origin(self) -> Origin:
        return self.pipelines[0].tag.origin

    @property
    def label(self) -> str:
        return self.pipelines[0].tag.label

    def operators(self) -> Iterator[Operator]:
        for pipeline in self.pipelines:
            yield from pipeline.tree()


@dataclass(frozen=True)
class Choice:
    """Something that the planner decided, and why. It `contradicts` a strategy that the user forced."""

    origin: Origin
    chosen: str
    reason: str
    contradicts: str | None = None


@dataclass(frozen=True)
class PhysicalPlan:
    """Later stages may change with what earlier ones measure, but never the other way round."""

    stages: Sequence[Stage]
    """In running order."""
    choices: Sequence[Choice]
    writes: Mapping[str, Sequence[Stage]]
    """The stages that write each root."""
    sizes: Mapping[str, Size]
    """The expected size of each root."""
    guessed: Mapping[Node, Tag] = field(default_factory=dict)
    """The nodes whose rows no sample could count, each with the tag under which the run counts them."""
    made_by: Mapping[Node, Operator] = field(default_factory=dict, compare=False)
    """The operator that gives each node's rows."""
    is_whole: bool = True
    """Otherwise it lacks some of the stages that are not ready yet."""

    @cached_property
    def stages_after(self) -> Mapping[str, Sequence[Stage]]:
        """For a stage's id, the stages that wait for it."""
        waiting: dict[str, list[Stage]] = {}
        for stage in self.stages:
            for earlier in stage.after:
                waiting.setdefault(earlier, []).append(stage)
        return waiting

    @property
    def shuffles(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.kind is StageKind.SHUFFLE]
