"""Plans one cached result: which of the last run's fragments still hold, and which files must be computed."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cascade_dagster.columns.frames import Size
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.incremental import folding, reasons
from cascade_dagster.incremental.additivity import driving_groups
from cascade_dagster.incremental.cache_points import CachePoint, Content
from cascade_dagster.incremental.cached import CachedResult, Fragment, InputFile, SideEffects
from cascade_dagster.incremental.changes import Available
from cascade_dagster.incremental.digests import Digests, is_remembered
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.identity import describe
from cascade_dagster.user_code.digests import digest


@dataclass(frozen=True)
class Logic:
    """What is known of a cache point without its sources' files."""

    point: CachePoint
    digests: Digests

    @cached_property
    def nodes(self) -> list[n.Node]:
        return inputs_first([self.point.root])

    @cached_property
    def sources(self) -> list[n.BoundSource]:
        return [node for node in self.nodes if isinstance(node, n.BoundSource)]

    @cached_property
    def rows_digest(self) -> str:
        """Of all that decides the rows, given the files."""
        writer = self.point.target.writer
        return digest(self.digests.logic(self.point.root), describe(writer.deciding_settings) if writer else "")

    @cached_property
    def driving_choices(self) -> list[tuple[int, ...]]:
        """The groups of sources, by position, that could drive the result."""
        writer = self.point.target.writer
        if self.point.keys or (writer and writer.is_serial) or self.point.root.why_it_always_runs:
            return []
        positions: dict[n.Node, int] = {source: position for position, source in enumerate(self.sources)}
        return [tuple(positions[source] for source in group) for group in driving_groups(self.point.root)]

    @cached_property
    def keyed_inputs(self) -> list[n.KeyedInput]:
        return [node for node in self.nodes if isinstance(node, n.KeyedInput)]

    @cached_property
    def unkeyed_sources(self) -> set[int]:
        """The positions of the sources that reach the result other than through a keyed input."""
        outside = set(inputs_first([self.point.root], stop=lambda node: isinstance(node, n.KeyedInput)))
        return {position for position, source in enumerate(self.sources) if source in outside}

    def has_failed_calls(self, effects: SideEffects) -> bool:
        """Returns whether a function failed whose other calls are remembered, so that only those need be made again."""
        failed = (self.nodes[position] for (position, _), meter in effects.meters.items() if meter.failed_rows)
        return any(map(is_remembered, failed))

    def changed_inputs(self, changed_sources: Collection[n.Node]) -> dict[n.Node, set[int]]:
        """Returns each node that the changes reach, inputs first, with the positions of its changed inputs."""
        changed = set(changed_sources)
        reached = {}
        for node in self.nodes:
            if positions := {position for position, child in enumerate(node.inputs) if child in changed}:
                changed.add(node)
                reached[node] = positions
        return reached

    @cached_property
    def without_files(self) -> CachedResult:
        # Who changes a setting wants to see what it does, but not at the price of calling a function again.
        settings = {} if isinstance(self.point.root, n.PythonStage) else self.digests.settings
        facts = self.digests.facts(self.point.root)
        facts[reasons.WHOLE_LOGIC] = self.digests.logic(self.point.key.node)
        facts |= {f"the setting `{name}`": value for name, value in settings.items()}
        return CachedResult(self.point.name, digest(self.rows_digest, repr(settings)), facts, (), self.point.key.output)

    def with_files(self, inputs: Mapping[n.Node, Available]) -> CachedResult:
        files = [
            inputs[source].identities if source in inputs else self.digests.files(source) for source in self.sources
        ]
        return replace(self.without_files, sources=files, has_row_hashes=self.point.target.hashes_rows)


@dataclass(frozen=True, eq=False)
class Step:
    """What a run does for one cache point."""

    logic: Logic
    inputs: Mapping[n.Node, Available]
    """For each of its sources that is a `CacheRead`."""
    previous: CachedResult | None
    reused: CachedResult
    """The result with only the fragments that still hold."""
    folds: Sequence[Sequence[Fragment]] = field(default_factory=list)
    """Groups of reused fragments, each of which is to become one."""
    retried: Sequence[tuple[InputFile, ...]] = ()
    """The files of each fragment that would hold, but in which calls failed."""
    lacked_row_hashes: bool = False
    """Whether the last run's result is of no use, because `engine.run` wrote it and this run is Dagster's."""

    @property
    def point(self) -> CachePoint:
        return self.logic.point

    @cached_property
    def runs(self) -> bool:
        fragments = self.reused.fragments
        # Even an output without rows has a file, from which readers get its columns.
        lacks_file = self.point.key.content is Content.OUTPUT and not self.reused.records
        return not fragments or lacks_file or bool(self.reused.missing_files)

    @property
    def is_update(self) -> bool:
        """Whether it runs, and the last run left a result of the same logic."""
        return self.runs and self.previous is not None and self.previous.logic_digest == self.reused.logic_digest

    @cached_property
    def fragments_by_key(self) -> Sequence[Fragment]:
        """For a step that runs for the changed keys alone: the last run's result, of which it keeps the other keys."""
        previous = self.previous
        if not (previous and self.is_update and self.point.keys):
            return ()
        if self.reused.changed_sources(previous) & self.logic.unkeyed_sources:
            return ()
        witnesses = (node.witness for node in self.logic.keyed_inputs)
        knows_changes = all(self.inputs[node].change_since(self.files_before(node)) for node in witnesses)
        return previous.fragments if knows_changes else ()

    @property
    def outdated_fragments(self) -> list[Fragment]:
        """Those of the last run's that do not hold as they are."""
        reused = {fragment.id for fragment in self.reused.fragments}
        return [part for part in self.previous.fragments if part.id not in reused] if self.previous else []

    @property
    def fragments_to_compare(self) -> list[Fragment]:
        return self.outdated_fragments if self.point.is_compared and self.is_update else []

    def files_before(self, source: n.Node) -> Sequence[str]:
        assert self.previous is not None and isinstance(source, n.BoundSource)
        return self.previous.sources[self.logic.sources.index(source)]

    def has_unchanged_files(self, source: n.BoundSource) -> bool:
        return not set(self.reused.sources[self.logic.sources.index(source)]).isdisjoint(self.files_before(source))

    @property
    def is_on_trial(self) -> bool:
        """Whether a sample must first show that the states are few enough to be worth caching.

        What has run for a declined step runs again, so it must have had no side effect.
        """
        is_first = self.point.key.content is Content.STATES and not self.reused.fragments
        return is_first and not any(node.observes_rows for node in self.logic.nodes)

    @property
    def fingerprint(self) -> str:
        """Under which a verdict on its states is kept. They are tried again whenever its files have doubled.

        Those of `unique` are not, since by key it needs no old file either, and rewrites less.
        """
        file_count = sum(len(source.files or ()) for source in self.logic.sources)
        if isinstance(self.point.key.node, n.Unique):
            file_count = 0
        return digest(self.reused.logic_digest, str(file_count.bit_length()))

    @property
    def reason(self) -> str | None:
        """Why any of it runs."""
        if not self.runs:
            return None
        unknown = next(filter(None, map(self.logic.digests.why_unknown, self.logic.nodes)), None)
        indexes = [node.witness for node in self.logic.keyed_inputs if len(node.inputs) > 1]
        if not unknown and self.point.is_compared and self.point.root.why_it_always_runs:
            return "it is read in every run, and compared with the last run's rows"
        if not unknown and self.lacked_row_hashes:
            return "engine.run last wrote it, without the hashes that data versions need"
        return unknown or reasons.why_it_runs(
            self.reused, self.previous, self.logic.sources, indexes, has_failed_calls=self.repeats_failed_calls
        )

    @property
    def repeats_failed_calls(self) -> bool:
        previous = self.previous
        if previous is None or previous.logic_digest != self.reused.logic_digest:
            return False
        return any(self.logic.has_failed_calls(fragment.effects) for fragment in previous.fragments)

    @property
    def available(self) -> Available:
        """What it gives before it has run."""
        return Available(self.reused, self.previous.fragments if self.previous else (), Size() if self.runs else None)

    @property
    def revivable_fragments(self) -> list[Fragment]:
        """Those of the last run's that hold after all if an input that is yet to be computed turns out unchanged."""
        has_pending_input = any(available.pending is not None for available in self.inputs.values())
        return self.outdated_fragments if has_pending_input else []

    def given(self, inputs: Mapping[n.Node, Available]) -> Step:
        """Returns the step for these inputs. It was planned for the worst if some of them were yet to be computed.

        So it reads no more than the plan foresaw, and reuses only what the plan did, or its `revivable_fragments`.
        """
        if all(planned.pending is None for planned in self.inputs.values()):
            return self
        return replace(plan_step(self.logic, inputs, self.previous), lacked_row_hashes=self.lacked_row_hashes)

    def files_to_read(self, driving_files: Iterable[InputFile]) -> dict[n.BoundSource, set[str]]:
        """Returns the identities of the files that it reads of each source, in order to cover these."""
        result = self.reused
        to_read = [set() if position in result.driving else set(files) for position, files in enumerate(result.sources)]
        for file in driving_files:
            to_read[file.source].add(file.identity)
        return dict(zip(self.logic.sources, to_read, strict=True)) if self.runs else {}


def plan_step(logic: Logic, inputs: Mapping[n.Node, Available], previous: CachedResult | None) -> Step:
    result = logic.with_files(inputs)
    if previous and result.has_row_hashes and not previous.has_row_hashes:
        return Step(logic, inputs, None, result, lacked_row_hashes=True)
    step = Step(logic, inputs, previous, result)
    if previous is not None and previous.logic_digest == result.logic_digest:
        valid = _with_valid_fragments(result, previous, logic)
        failed = [fragment for fragment in valid.fragments if logic.has_failed_calls(fragment.effects)]
        retried = list(dict.fromkeys(fragment.files for fragment in failed if fragment.files))
        step = replace(step, reused=valid.without(failed), retried=retried)
        if not step.runs:
            return replace(step, reused=replace(step.reused, has_row_hashes=previous.has_row_hashes))
        stored_files = logic.point.target.foldable_files
        if logic.point.key.content is Content.STATES or stored_files:
            return replace(step, folds=folding.plan_folds(step.reused, previous, logic.sources, stored_files))
    return replace(step, reused=_with_placeholder(result, logic)) if _skips_index(step) else step


def _with_valid_fragments(result: CachedResult, previous: CachedResult, logic: Logic) -> CachedResult:
    changed = result.changed_sources(previous)
    choices = (previous.driving, *logic.driving_choices)
    driving = next((choice for choice in choices if changed <= set(choice)), None)
    return result if driving is None else result.with_fragments_of(previous, driving)


def _skips_index(step: Step) -> bool:
    """Recording the keys of a large history would slow a first run, and pays only if one of its files ever changes.

    So that waits until one does. Files that arrive later are indexed as they come.
    """
    logic, previous = step.logic, step.previous
    if logic.point.key.content is not Content.INDEX or step.reused.fragments or not logic.driving_choices:
        return False
    if any(available.pending is not None for available in step.inputs.values()):
        return False
    if not any(isinstance(source, n.CacheRead) or _may_grow(source) for source in logic.sources):
        return False
    if previous and previous.logic_digest == step.reused.logic_digest:
        # No fragment is reused, so if there was a placeholder, one of its files has changed or gone.
        had_placeholder = any(fragment.is_placeholder for fragment in previous.fragments)
        if had_placeholder and step.reused.changed_sources(previous) <= set(previous.driving):
            return False
    return sum(sum((source.files or {}).values()) for source in logic.sources) > SMALL_SIDE_BYTES


def _may_grow(source: n.BoundSource) -> bool:
    return isinstance(source, n.Scan) and source.snapshot.may_grow


def _with_placeholder(result: CachedResult, logic: Logic) -> CachedResult:
    def file_bytes(choice: tuple[int, ...]) -> float:
        return sum(sum((logic.sources[position].files or {}).values()) for position in choice)

    driving = max(logic.driving_choices, key=file_bytes)
    placeholder = Fragment(uuid.uuid4().hex, tuple(result.files_of(driving)), 0, SideEffects(), is_placeholder=True)
    return replace(result, driving=driving, fragments=[placeholder])
