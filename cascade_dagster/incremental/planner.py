"""Plans a run from what the last one left: a pure function of the logical plan, the sources' files and the manifest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.incremental import regions
from cascade_dagster.incremental.cache_choices import Hints, History
from cascade_dagster.incremental.cache_points import Content, Cut, PointKey, cut
from cascade_dagster.incremental.cached import CachedResult, Fragment
from cascade_dagster.incremental.changes import Available
from cascade_dagster.incremental.digests import Digests
from cascade_dagster.incremental.patches import can_subtract, patch_for
from cascade_dagster.incremental.steps import Logic, Step, plan_step
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first
from cascade_dagster.physical.query import Target
from cascade_dagster.shuffle.blocks import Blocks


@dataclass(frozen=True)
class PreviousRun:
    """What it left, and the `digests` by which this run's nodes are compared with it."""

    digests: Digests
    results: Sequence[CachedResult] = ()
    declined: frozenset[str] = frozenset()
    """The fingerprints of the steps whose states turned out too many to cache."""
    history: History = field(default_factory=History)
    file_sizes: Mapping[str, int] = field(default_factory=dict)
    """The files of blocks that the store still has."""

    def has(self, blocks: Blocks) -> bool:
        return all(self.file_sizes.get(path, -1) >= end for path, end in blocks.file_ends().items())


@dataclass(frozen=True)
class IncrementalPlan:
    """`steps` come after those that they read."""

    cut: Cut
    steps: Sequence[Step]
    declined: Mapping[n.Node, str]
    """The groupings that run without cached states, each with the fingerprint of the step that was declined."""
    history: History = field(default_factory=History)

    def inputs_of(self, sources: Sequence[n.Node]) -> dict[n.Node, PointKey]:
        return {source: self.cut.read_points[source] for source in sources if source in self.cut.read_points}

    @cached_property
    def inputs_of_uncached(self) -> dict[n.Node, PointKey]:
        return self.inputs_of(inputs_first(self.cut.uncached.values()))


def without_reuse(roots: Roots) -> IncrementalPlan:
    return IncrementalPlan(Cut([], roots, {}, {}), [], {})


def plan(
    roots: Roots,
    targets: Mapping[str, Target],
    previous: PreviousRun,
    *,
    declined: Mapping[n.Node, str],
    started: Collection[PointKey] = (),
    cached_roots: Collection[str] = (),
) -> IncrementalPlan:
    """`targets` has the outputs whose files a later run may keep. The `cached_roots` keep their rows in the cache.

    When a run finds a grouping's states too many, it plans again with that grouping among the `declined`. The points
    that it has `started` by then stay in the plan.
    """
    cached = {key.node for key in started if key.content is Content.ROWS}
    cached |= {roots[name] for name in cached_roots}
    history = previous.history
    while True:
        # With `partitions`, the user wants every grouping to be shuffled.
        without_states = set(inputs_first(roots.values()) if "partitions" in previous.digests.settings else declined)
        plan_cut = cut(roots, targets, Hints(cached, without_states, history))
        steps = _plan_steps(plan_cut, previous)
        on_trial = (step for step in steps if step.is_on_trial and previous.declined)
        declined_before = {step.point.key.node: step.fingerprint for step in on_trial}
        declined_before = {node: mark for node, mark in declined_before.items() if mark in previous.declined}
        changing = {regions.lasting_name(node) for step in steps for node in _causes_of_whole_run(step, plan_cut)}
        changing -= history.mostly_new
        if not declined_before and changing <= history.changing:
            return IncrementalPlan(plan_cut, steps, declined, history.with_changing(plan_cut.joins_by_key))
        declined = {**declined, **declined_before}
        history = history.with_changing(changing)


def _causes_of_whole_run(step: Step, plan_cut: Cut) -> Iterator[n.Node]:
    """Yields the sources that were replaced as a whole, and the joins too many of whose sides have changed."""
    previous = step.previous
    if previous is None or not step.is_update or step.reused.fragments or step.fragments_by_key or patch_for(step):
        return
    changed = [step.logic.sources[position] for position in step.reused.changed_sources(previous)]
    yield from (source for source in changed if source not in step.inputs and not step.has_unchanged_files(source))
    # A side that is compared needs no keyed region. If that way has failed today, it will serve again tomorrow.
    compared = {point.key for point in plan_cut.points if point.is_compared and step.logic.driving_choices}
    for node, positions in step.logic.changed_inputs(changed).items():
        others = {position for position in positions if plan_cut.read_points.get(node.inputs[position]) not in compared}
        if isinstance(node, n.Join) and not any(map(others.issubset, node.on_change.additive_inputs)):
            yield node


def _plan_steps(plan_cut: Cut, previous: PreviousRun) -> list[Step]:
    """A fragment whose rows are gone still shows that nothing changed. It is computed again only if a step reads it."""
    logics = [Logic(point, previous.digests) for point in plan_cut.points]
    results = [
        result.without([part for part in result.fragments if not all(map(previous.has, part.bookkeeping))])
        for result in previous.results
    ]
    while True:
        steps = _match(plan_cut, logics, results)
        lost = [fragment for fragment in _fragments_read(plan_cut, steps) if not previous.has(fragment.blocks)]
        if not lost:
            return steps
        lost_paths = {path for fragment in lost for path in fragment.blocks.paths}
        results = [
            result.without([part for part in result.fragments if lost_paths.intersection(part.blocks.paths)])
            for result in results
        ]


def _match(plan_cut: Cut, logics: Sequence[Logic], results: Sequence[CachedResult]) -> list[Step]:
    unmatched = _Unmatched(results)
    steps: dict[PointKey, Step] = {}
    for logic in logics:
        reads = (source for source in logic.sources if source in plan_cut.read_points)
        inputs: dict[n.Node, Available] = {read: steps[plan_cut.read_points[read]].available for read in reads}
        steps[logic.point.key] = plan_step(logic, inputs, unmatched.take_closest(logic, inputs))
    return list(steps.values())


class _Unmatched:
    """The last run's results. Two may have the same logic, as two joins' sides may, so each serves only once."""

    def __init__(self, results: Sequence[CachedResult]) -> None:
        self._by_name = {result.name: result for result in reversed(results)}
        self._by_logic = defaultdict[str, list[CachedResult]](list)
        for result in results:
            self._by_logic[result.logic_digest].append(result)

    def take_closest(self, logic: Logic, inputs: Mapping[n.Node, Available]) -> CachedResult | None:
        """Without one of the same logic, returns one of the same name, which tells what changed."""
        namesake = self._by_name.get(logic.point.name)
        if logic.point.key.content is Content.OUTPUT:
            return namesake
        alike = self._by_logic[logic.without_files.logic_digest]
        if not alike:
            has_other_logic = namesake and namesake.logic_digest != logic.without_files.logic_digest
            return namesake if has_other_logic else None
        files = [set(identities) for identities in logic.with_files(inputs).sources] if len(alike) > 1 else []

        def files_in_common(position: int) -> int:
            return sum(map(len, map(set.intersection, files, alike[position].sources)))

        return alike.pop(max(range(len(alike)), key=files_in_common))


def _fragments_read(plan_cut: Cut, steps: Sequence[Step]) -> list[Fragment]:
    by_key = {step.point.key: step for step in steps}
    read: list[Fragment] = []
    for step in (step for step in steps if step.runs):
        read += (fragment for fold in step.folds for fragment in fold)
        read += step.fragments_by_key
        read += step.revivable_fragments
        read += step.fragments_to_compare
        for keyed in step.logic.keyed_inputs if step.fragments_by_key else ():
            read += step.inputs[keyed.witness].earlier_fragments
        has_pending_input = any(available.pending is not None for available in step.inputs.values())
        if patch_for(step) or (has_pending_input and step.is_update and can_subtract(step)):
            read += (*step.reused.fragments, *step.outdated_fragments)
            for available in step.inputs.values():
                read += available.fragments
        if step.is_update and not step.point.keys:
            read += (
                fragment
                for source in step.inputs
                for fragment in by_key[plan_cut.read_points[source]].outdated_fragments
            )
        for source, identities in step.files_to_read(step.reused.missing_files).items():
            if source in step.inputs:
                read += (fragment for fragment in step.inputs[source].fragments if fragment.id in identities)
    for node in inputs_first(plan_cut.uncached.values()):
        if node in plan_cut.read_points:
            read += by_key[plan_cut.read_points[node]].reused.fragments
    return read
