"""What an op did, as a plain value that can be cut down to what leads to one output, and handed to a later op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import shown
from cascade_dagster.logical.descriptions import in_a_series, the
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.operators.meters import Meter, Role, Tag
from cascade_dagster.reporting import rewrites, stage_text
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.op_plans import OpPlan
from cascade_dagster.reporting.pipe_stages import PipeStage, PipeStages


class Decision(NamedTuple):
    """Something that the planner did to a stage, whose `position` is known if it is among the op's."""

    words: str
    switch: str | None
    """The name by which `Flow(disable=...)` turns it off."""
    origin: Origin
    position: int | None = None


@dataclass(frozen=True)
class OpReport:
    """It holds no node and no operator, and so neither rows nor the user's functions."""

    name: str
    has_run: bool
    writes: Sequence[str]
    stages: Mapping[int, PipeStage]
    """By their positions. Each comes after its inputs."""
    metrics: Metrics
    meters: Mapping[Tag, Meter]
    """What this run's operators counted, in running order."""
    positions: Mapping[Tag, int | None]
    """The stage that each operator served."""
    decisions: Sequence[Decision]
    physical_lines: Sequence[str]
    written_before: Mapping[str, frozenset[int]]
    """For each output, the serials of the origins that lead to it as the flow is written."""

    @classmethod
    def of(cls, plan: OpPlan) -> OpReport:
        stages, metrics = PipeStages(plan), plan.metrics
        tags = [*metrics.stages, *(shuffle.tag for shuffle in metrics.by_shuffle)]
        tags += (tag for tag, _ in metrics.absorbed_keys)
        writes = [*(output.origin.label for output in plan.outputs), *(f"trap {name}" for name in plan.traps)]
        return cls(
            name=plan.op.name,
            has_run=plan.has_run,
            writes=list(dict.fromkeys(writes)),
            stages=dict(enumerate(stages.stages)),
            metrics=metrics,
            meters=plan.meters,
            positions={tag: stages.position_of_tag(tag) for tag in tags},
            decisions=list(_decisions(plan, stages)),
            physical_lines=list(stage_text.lines_of(plan)),
            written_before={
                output.name: frozenset(node.origin.serial for node in inputs_first([output.node]))
                for output in plan.outputs
            },
        )

    def leading_to(self, outputs: Collection[str]) -> OpReport:
        """Returns the report without the stages that only other outputs need."""
        kept = {position for position, stage in self.stages.items() if stage.writes in outputs}
        for position, stage in reversed(list(self.stages.items())):
            if position in kept:
                kept.update(stage.inputs)
        if len(kept) == len(self.stages):
            report = self
        else:
            report = self._with_stages({position: self.stages[position] for position in sorted(kept)})
        # The rules rewrite more than the op where it is a part of a larger one.
        serials = {stage.origin.serial for stage in report.stages.values()}
        serials = serials.union(*(self.written_before[name] for name in outputs))
        decisions = [
            decision
            for decision in self.decisions
            if (decision.origin.serial in serials if decision.position is None else decision.position in kept)
        ]
        return replace(report, decisions=decisions)

    def _with_stages(self, stages: Mapping[int, PipeStage]) -> OpReport:
        metrics = self.metrics
        left_out = [stage for position, stage in self.stages.items() if position not in stages]
        origins = {stage.origin for stage in stages.values()}
        traps = {name for stage in stages.values() for name in stage.traps}
        tags = {tag for tag, position in self.positions.items() if position in stages}
        meters = {tag: meter for tag, meter in metrics.stages.items() if tag in tags}
        # A task may serve several outputs, so the tasks' time is shared out by that of their operators.
        all_seconds = sum(meter.seconds for meter in metrics.stages.values())
        share = sum(meter.seconds for meter in meters.values()) / all_seconds if all_seconds else 0
        metrics = replace(
            metrics,
            stages=meters,
            tasks=[replace(task, seconds=share * task.seconds) for task in metrics.tasks],
            by_shuffle=[shuffle for shuffle in metrics.by_shuffle if shuffle.tag in tags],
            absorbed_keys=[(tag, key) for tag, key in metrics.absorbed_keys if tag in tags],
            choices=[choice for choice in metrics.choices if choice.origin in origins],
            reuse=[note for note in metrics.reuse if note.origin in origins],
            function_bytes={origin: size for origin, size in metrics.function_bytes.items() if origin in origins},
            trapped=Counter({name: rows for name, rows in metrics.trapped.items() if name in traps}),
            source_rows=max(0, metrics.source_rows - sum(stage.source_rows for stage in left_out)),
        )
        counted = {tag: meter for tag, meter in self.meters.items() if tag in tags}
        return replace(self, stages=stages, metrics=metrics, meters=counted)

    def key_set_removed_rows(self) -> Iterator[int | None]:
        """Yields the rows that each key set filtered out, or None where they were not counted."""
        # A row with several candidate keys is numbered, and then tested once for each key.
        numbered = {
            tag.origin: meter for tag, meter in reversed(list(self.meters.items())) if tag.role == "number rows"
        }
        for tag, meter in self.metrics.meters_of(Role.KEY_SET_FILTER).items():
            position = self.positions[tag]
            stage = None if position is None else self.stages[position]
            if stage and stage.origin != tag.origin:  # The engine itself looks for the keys that changed in this way.
                continue
            if tag not in self.meters or stage is None or stage.rows is None:
                yield None
            elif tag.origin in numbered:
                yield numbered[tag.origin].rows_in - stage.rows
            else:
                yield meter.rows_in - meter.rows_out


def leading_to(output: str, reports: Sequence[OpReport]) -> list[OpReport]:
    """Returns what each of the ops did for an output of the last. Each must come after those that it reads.

    A stored output has a page of its own, so only hand-offs lead further back.
    """
    wanted: set[str | None] = {output}
    parts: list[OpReport] = []
    for report in reversed(reports):
        outputs = [name for name in report.written_before if name in wanted]
        if outputs:
            parts.insert(0, report.leading_to(outputs))
            wanted.update(stage.reads for stage in parts[0].stages.values() if stage.reads_hand_off)
    return parts


def total_metrics(reports: Sequence[OpReport]) -> Metrics:
    total = Metrics()
    for report in reports:
        total.add(report.metrics)
    return total


def _decisions(plan: OpPlan, stages: PipeStages) -> Iterator[Decision]:
    for rewrite in plan.rewrites:
        for node, words in rewrites.in_words(rewrite):
            yield Decision(words, rewrite.rule, node.origin, stages.position_of_node(node))
    for shuffle in plan.shared_shuffles:
        words = f"{in_a_series(list(map(the, shuffle.serves)))} share one shuffle, on {shuffle}"
        yield Decision(words, "collapse", shuffle.serves[0])
    for choice in plan.metrics.choices:
        if choice.chosen != "MultiGroupBy":  # A shared shuffle is told once for all its stages.
            yield Decision(
                shown(f"{the(choice.origin)}: {choice.chosen}, because {choice.reason}"), None, choice.origin
            )
