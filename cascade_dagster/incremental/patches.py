"""Finds a way to keep an old result although every fragment of it has met an input that changed.

The ways are those of incremental view maintenance. An inner join distributes over the union of each side's files, a
joined row depends only on the rows of its own key, and the states of sums and counts can be subtracted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cascade_dagster.incremental import states
from cascade_dagster.incremental.cache_points import Content
from cascade_dagster.incremental.cached import CachedResult
from cascade_dagster.incremental.changes import Delta
from cascade_dagster.incremental.steps import Step
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first


@dataclass(frozen=True)
class Growth:
    """Several `groups` of sources have gained files and lost none, and the result is additive over each."""

    groups: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class ChangedRows:
    """One source of a `group` over which the result is additive knows just which rows it lost and gained."""

    group: tuple[int, ...]
    source: n.BoundSource
    delta: Delta


class Side(NamedTuple):
    """A cached result that is the input at `position` of a join, whose other input has the driving sources."""

    join: n.Join
    position: int

    @property
    def rows(self) -> n.Node:
        return self.join.inputs[self.position]


@dataclass(frozen=True)
class ChangedSides:
    """Tables that the driving files are joined to have changed. `kept` has the fragments whose files remain."""

    kept: CachedResult
    sides: Sequence[Side]
    """From the lowest join to the highest."""


Patch = Growth | ChangedRows | ChangedSides


def patch_for(step: Step) -> Patch | None:
    previous, logic = step.previous, step.logic
    if not (step.runs and previous and previous.logic_digest == step.reused.logic_digest and logic.driving_choices):
        return None
    is_sound = not any(part.is_placeholder or logic.has_failed_calls(part.effects) for part in previous.fragments)
    changed = step.reused.changed_sources(previous)
    if not (changed and previous.fragments and is_sound) or previous.missing_files:
        return None
    by_rows = _changed_rows(step, changed)
    if by_rows or step.reused.fragments:
        return by_rows
    return _growth(step, changed) or next(_changed_sides(step, previous, changed), None)


def can_subtract(step: Step) -> bool:
    """Whether rows can be taken out of the result. They pass its stages again for that, which nobody may notice."""
    is_states = step.point.key.content is Content.STATES
    return is_states and bool(states.row_count_state(step.point.root)) and _is_repeatable(step.point.root)


def _is_repeatable(root: n.Node) -> bool:
    return all(node.is_repeatable for node in inputs_first([root]))


def _changed_rows(step: Step, changed: Collection[int]) -> ChangedRows | None:
    position, *others = changed
    source = step.logic.sources[position]
    delta = step.inputs[source].delta if source in step.inputs else None
    group = next((choice for choice in step.logic.driving_choices if position in choice), None)
    if others or not (delta and group) or delta.before != set(step.files_before(source)):
        return None
    if delta.removed.size.rows:
        return ChangedRows(group, source, delta) if can_subtract(step) else None
    # Where fragments still hold, going by file costs no more, and keeps the files' rows apart.
    return None if step.reused.fragments and not can_subtract(step) else ChangedRows(group, source, delta)


def _growth(step: Step, changed: Collection[int]) -> Growth | None:
    for position in changed:
        if not set(step.reused.sources[position]).issuperset(step.files_before(step.logic.sources[position])):
            return None
    groups: list[tuple[int, ...]] = []
    covered: set[int] = set()
    for choice in step.logic.driving_choices:
        if covered.isdisjoint(choice) and not set(choice).isdisjoint(changed):
            groups.append(choice)
            covered.update(choice)
    return Growth(groups) if covered.issuperset(changed) else None


def _changed_sides(step: Step, previous: CachedResult, changed: set[int]) -> Iterator[ChangedSides]:
    """Yields one for each group of sources that could drive the result, that of the last run first."""
    logic = step.logic
    for driving in sorted(logic.driving_choices, key=lambda choice: choice != previous.driving):
        tables = {logic.sources[position] for position in changed.difference(driving)}
        sides = [
            side for side in _sides(step, {logic.sources[position] for position in driving}) if side.rows in tables
        ]
        uses = [child for node in logic.nodes for child in node.inputs if child in tables]
        if tables and len(sides) == len(tables) == len(uses):
            kept = step.reused.with_fragments_of(previous, driving)
            if kept.fragments:
                yield ChangedSides(kept, sides)


def _sides(step: Step, driving: set[n.BoundSource]) -> Iterator[Side]:
    for join in step.logic.nodes:
        if isinstance(join, n.Join) and all(0 < len(set(keys)) == len(keys) for keys in join.keys):
            for position, rows in enumerate(join.inputs):
                other = join.inputs[1 - position]
                if rows in step.inputs and driving.issubset(inputs_first([other])) and _is_repeatable(other):
                    yield Side(join, position)
