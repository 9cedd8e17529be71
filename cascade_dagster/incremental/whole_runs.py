"""Finds the stage that makes a later run read its unchanged rows again, for the plan to name."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.incremental import regions
from cascade_dagster.incremental.cache_points import Cut
from cascade_dagster.incremental.patches import patch_for
from cascade_dagster.incremental.planner import IncrementalPlan
from cascade_dagster.incremental.steps import Step
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES
from cascade_dagster.logical.graph import inputs_first


class WholeRun(NamedTuple):
    """The stage at `origin` runs on all its rows. The `cause` is a phrase of which that stage is the subject."""

    origin: Origin
    cause: str
    is_by_choice: bool = False
    """Whether there is a way to run it for the change alone, which was estimated to cost more."""

    def __str__(self) -> str:
        return f"{self.origin} {self.cause}"

    def refusal(self) -> CascadeError:
        return self.origin.error(f'it {self.cause}, so it would run whole, but the flow has incremental="required"')


def check_is_incremental(plan: IncrementalPlan, *, has_run_before: bool) -> None:
    """Fails if a stage would run whole for want of a way. `has_run_before` says so of the op as it is now written."""
    whole_runs = [whole_run(step) for step in plan.steps]
    if has_run_before:
        whole_runs += _uncached_runs(plan.cut)
    for whole in whole_runs:
        if whole and not whole.is_by_choice:
            raise whole.refusal()


def _uncached_runs(cut: Cut) -> Iterator[WholeRun]:
    for origin, reason in cut.always_run.items():
        yield WholeRun(origin, f"cannot be reused ({reason})")
    for root in cut.uncached.values():
        if any(isinstance(node, n.Scan) for node in inputs_first([root])):
            yield WholeRun(root.origin, "feeds a sink that takes all its rows in every run")


def whole_run(step: Step) -> WholeRun | None:
    """Returns None for a first run, after an edit, and where little or nothing unchanged is read again."""
    previous = step.previous
    is_later_run = previous is not None and previous.logic_digest == step.reused.logic_digest
    has_parts = step.reused.fragments or step.fragments_by_key or step.retried or patch_for(step)
    if not (previous and is_later_run and step.runs) or has_parts:
        return None
    positions = step.reused.changed_sources(previous)
    if not positions or not any(_reads_again(step, source) for source in step.logic.sources):
        return None
    if step.point.keys:
        unkeyed = (step.logic.sources[position] for position in sorted(positions & step.logic.unkeyed_sources))
        return next(
            (WholeRun(source.origin, "has changed, and every key may depend on it") for source in unkeyed), None
        )

    changed = [step.logic.sources[position] for position in sorted(positions)]
    if blocking := _first_blocking_node(step, changed):
        return blocking
    if step.point.target.writer and step.point.target.writer.is_serial:
        return WholeRun(step.point.origin, "writes one file")
    if not any(positions.issubset(choice) for choice in step.logic.driving_choices):
        return WholeRun(step.point.origin, "needs its changed rows together with the others")
    replaced = (source for source in changed if not step.has_unchanged_files(source))
    return next((WholeRun(source.origin, "was replaced as a whole") for source in replaced), None)


def _reads_again(step: Step, source: n.BoundSource) -> bool:
    """A small cached result does not count, since it costs little to read."""
    if source in step.inputs:
        return sum(fragment.blocks.size.bytes for fragment in step.inputs[source].fragments) > SMALL_SIDE_BYTES
    return isinstance(source, n.Scan) and step.has_unchanged_files(source)


def _first_blocking_node(step: Step, changed_sources: Collection[n.Node]) -> WholeRun | None:
    for node, positions in step.logic.changed_inputs(changed_sources).items():
        if any(map(positions.issubset, node.on_change.additive_inputs)):
            continue
        rule = node.on_change
        has_keys = rule.recomputes_keys and regions.key_columns(node, dict.fromkeys(positions))
        if has_keys or rule.merges_states or isinstance(node, n.Final):
            return WholeRun(node.origin, "is estimated to cost less as a whole", is_by_choice=True)
        return WholeRun(node.origin, "needs all its rows at once")
    return None
