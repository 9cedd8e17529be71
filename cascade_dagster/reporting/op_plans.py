"""One op's plan: its logical nodes, the queries that were planned for them, and what their operators counted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first
from cascade_dagster.logical.ops import Op, Output
from cascade_dagster.logical.rules import Rewrite
from cascade_dagster.operators.meters import Meter, Role, Tag
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.window.whole_groups import Sort
from cascade_dagster.physical.nodes import Divided, Union
from cascade_dagster.physical.stages import PhysicalPlan, Shuffle, Stage, StageKind
from cascade_dagster.reporting.loads import Load
from cascade_dagster.reporting.metrics import Metrics


@dataclass(frozen=True)
class OpPlan:
    """Before a run, its `metrics` have only what the planners decided, and the sizes of its functions."""

    op: Op
    outputs: Sequence[Output]
    traps: Sequence[str]
    roots: Roots
    """The logical plan after the rewrites."""
    rewrites: Sequence[Rewrite]
    physical: Sequence[PhysicalPlan]
    """One plan for each result that is cached, and one for the rest."""
    metrics: Metrics
    reused: Collection[Origin] = ()
    """The pipe stages of which no task had to run."""
    counted: Mapping[Tag, Meter] = field(default_factory=dict)
    """The metrics' meters without the rows of reused results."""
    has_run: bool = False
    digests: Mapping[n.Node, str] = field(default_factory=dict)
    """For each node, a digest of its logic and of all that is upstream, by which another run knows it."""
    earlier_loads: Mapping[str, Load] = field(default_factory=dict)
    """What earlier runs measured, by those digests."""

    @cached_property
    def planned(self) -> list[n.Node]:
        return inputs_first(self.roots.values())

    @property
    def physical_stages(self) -> list[Stage]:
        return [stage for plan in self.physical for stage in plan.stages]

    @cached_property
    def shared_shuffles(self) -> list[Shuffle]:
        return [stage.shuffle for stage in self.physical_stages if stage.shuffle and len(stage.shuffle.serves) > 1]

    @cached_property
    def operators(self) -> list[Operator]:
        """All operators in running order, but for those that only take samples."""
        operators: list[Operator] = []
        for stage in self.physical_stages:
            if stage.kind is not StageKind.SAMPLE:
                for pipeline in stage.pipelines:
                    operators += _inputs_first(pipeline)
        return operators

    @cached_property
    def meters(self) -> dict[Tag, Meter]:
        """The meters in running order."""
        positions: dict[object, int] = {}
        for operator in self.operators:
            positions.setdefault(operator.tag.number, len(positions))
        tags = sorted(self.counted, key=lambda tag: positions.get(tag.number, len(positions)))
        meters = {tag: self.counted[tag] for tag in tags}
        for operator in self.operators:
            if isinstance(operator, Sort) and operator.inputs:
                # Rows that equal a range's bound are in order already, and go past the operator.
                shuffled = meters.get(operator.inputs[0].tag)
                if shuffled and operator.inputs[0].tag.role == Role.READ_SHUFFLE:
                    rows = shuffled.rows_out
                    meters[operator.tag] = replace(meters.get(operator.tag, Meter()), rows_in=rows, rows_out=rows)
        return meters

    def rows_of(self, operator: Operator) -> int | None:
        """Returns the rows that the operator gave, or None if nothing counted them."""
        if isinstance(operator, Union):
            parts = list(map(self.rows_of, operator.inputs))
            return None if None in parts else sum(filter(None, parts))
        meter = self.meters.get(operator.tag)
        if meter is None:
            return None
        if meter.bypassed_rows and not operator.keeps_rows:
            return None
        rows, remainder = divmod(meter.rows_out + meter.bypassed_rows, self._times_read[operator.tag] or 1)
        return None if remainder else rows

    @cached_property
    def _times_read(self) -> Counter[Tag]:
        """A source that several stages use is read for each of them, and one meter counts it all."""
        return Counter(operator.tag for operator in self.operators if isinstance(operator, Divided))

    def node_of(self, tag: Tag) -> n.Node | None:
        """Returns the query's node for which the operator with this tag was planned."""
        return self._nodes_by_place.get((tag.query, tag.position[0]))

    @cached_property
    def _nodes_by_place(self) -> dict[tuple[int, int], n.Node]:
        """The physical planner numbers a query's nodes in the order of `made_by`."""
        nodes = {}
        for plan in self.physical:
            for place, (node, operator) in enumerate(plan.made_by.items(), 1):
                nodes[operator.tag.query, place] = node
        return nodes


def _inputs_first(operator: Operator) -> Iterator[Operator]:
    for child in operator.inputs:
        yield from _inputs_first(child)
    yield operator
