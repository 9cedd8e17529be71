"""An update: the query that brings one cached result up to date, and how its outcome becomes the new result."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from cascade_dagster.columns.frames import Schema, Size
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.incremental.cached import CachedResult, Fragment, SideEffects
from cascade_dagster.incremental.changes import Available, Delta
from cascade_dagster.incremental.steps import Step
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.meters import Role
from cascade_dagster.physical.query import FileGroup, Query, QueryResult, Written
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.digests import digest

ROWS = "rows"
"""The name of the query's root that gives the result's new rows."""


@dataclass(frozen=True)
class Outcome:
    """The new `result`. The work that was not done again had these `effects`, and had taken `seconds_saved`."""

    result: CachedResult
    effects: SideEffects
    seconds_saved: float
    delta: Delta | None = None
    pending: Size | None = None
    """In a plan that is only explained: the estimated size of the rows that the result still lacks."""
    rows_added: int | None = None
    """For an output, if the update can tell: how many of its rows the last run's result did not have."""

    @classmethod
    def of_reusing(cls, reused: CachedResult, pending: Size | None = None) -> Outcome:
        effects = SideEffects.combined(fragment.effects for fragment in reused.fragments)
        return cls(reused, effects, sum(fragment.seconds for fragment in reused.fragments), pending=pending)


Queries = Generator[Query, QueryResult, Outcome]
"""Yields each query in turn, and is sent its result."""


class Update(ABC):
    def __init__(self, step: Step) -> None:
        self.step = step
        self.why_whole: str | None = None
        """Why it runs whole after all, where the plan had meant to reuse a part."""
        self.is_mostly_new = False
        """Whether so many of its rows or keys changed that looking for the others did not pay."""

    @abstractmethod
    def queries(self) -> Queries: ...

    def foreseen_query(self) -> Query:
        """Returns the query that makes the new rows, for a plan that is only explained."""
        return next(self.queries())

    def fragment_id(self, effects: SideEffects, *inputs: str) -> str:
        """Returns the id of a fragment that was computed from the `inputs`, with these effects."""
        logic = self.step.logic
        if any(node.determinism.breaks_ties_freely for node in logic.nodes):
            return uuid.uuid4().hex
        # A call that failed may succeed in the next run. The rows are the same only if the same ones fail again.
        failures = effects.digest_of_trapped() if logic.has_failed_calls(effects) else ""
        return digest(logic.rows_digest, failures, *inputs)

    @cached_property
    def whole_sources(self) -> dict[n.Node, n.BoundSource]:
        """Each source with all its files."""
        inputs = self.step.inputs
        return {
            source: filled(source, inputs[source]) if source in inputs else source for source in self.step.logic.sources
        }


def filled(read: n.Node, available: Available) -> n.CacheRead:
    assert isinstance(read, n.CacheRead)
    blocks = {fragment.id: fragment.blocks for fragment in available.fragments}
    are_distinct = len(blocks) == 1 and available.fragments[0].has_distinct_keys and available.pending is None
    return replace(read, blocks=blocks, pending=available.pending, has_distinct_keys=are_distinct)


def stored_rows(origin: Origin, columns: Schema, blocks: Blocks) -> n.StoredSource:
    return n.StoredSource(origin=origin, role=Role.READ_CACHED, columns=columns, blocks={blocks.identity: blocks})


def groups_with_rows(written: Written) -> dict[FileGroup, Blocks] | None:
    """Returns the groups of files that gave rows, each with those. None if the tasks did not go by file."""
    if written.file_groups is None:
        return None if written.blocks.size.rows else {}
    groups = defaultdict[FileGroup, list[Blocks]](list)
    for group, report in zip(written.file_groups, written.reports, strict=True):
        if report.blocks.size.rows:
            groups[group].append(report.blocks)
    return {group: Blocks.joined(parts) for group, parts in groups.items()}


def stored_fragments(origin: Origin, columns: Schema, fragments: Sequence[Fragment]) -> n.StoredSource:
    """Returns a source whose files are the fragments."""
    blocks = {fragment.id: fragment.blocks for fragment in fragments}
    return n.StoredSource(origin=origin, role=Role.READ_CACHED, columns=columns, blocks=blocks)
