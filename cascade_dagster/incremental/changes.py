"""What a cached result gives the plans above it: its rows, and how they differ from those that a plan last read."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cascade_dagster.columns.frames import Size
from cascade_dagster.incremental.cached import CachedResult, Fragment
from cascade_dagster.logical.nodes.sources import PENDING_FILE
from cascade_dagster.shuffle.blocks import Blocks


@dataclass(frozen=True)
class Delta:
    """A result has the rows of the fragments `before`, less the `removed` and plus the `added`. Those may overlap."""

    before: frozenset[str]
    removed: Blocks
    added: Blocks


@dataclass(frozen=True)
class Available:
    result: CachedResult
    earlier_fragments: Sequence[Fragment]
    """Those that the last run left, whose files last until this run has ended."""
    pending: Size | None = None
    """Stands for the fragments that are yet to be computed."""
    delta: Delta | None = None

    @property
    def fragments(self) -> Sequence[Fragment]:
        return self.result.fragments

    @property
    def identities(self) -> list[str]:
        identities = [fragment.id for fragment in self.fragments]
        return identities if self.pending is None else [*identities, PENDING_FILE]

    def rows_of(self, before: Collection[str]) -> Blocks | None:
        """Returns the rows that it had when it consisted of the fragments `before`, if all of them can be read."""
        known = {fragment.id: fragment for fragment in (*self.earlier_fragments, *self.fragments)}
        if not all(name in known and not known[name].is_placeholder for name in before):
            return None
        return Blocks.joined([known[name].blocks for name in before])

    def change_since(self, before: Collection[str]) -> Delta | None:
        """Returns how its rows differ from those of the fragments `before`, or None if that cannot be told."""
        old_ids, ids = frozenset(before), [fragment.id for fragment in self.fragments]
        if self.delta and self.delta.before == old_ids:
            return self.delta
        removed = self.rows_of(sorted(old_ids.difference(ids)))
        added = self.rows_of([name for name in ids if name not in old_ids])
        return Delta(old_ids, removed, added) if removed is not None and added is not None else None
