"""Computes a table that was replaced, and compares it with the last run's copy, so that only its difference goes on."""

from __future__ import annotations

import uuid
from contextlib import suppress
from dataclasses import replace

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.incremental import differences
from cascade_dagster.incremental.cached import SideEffects
from cascade_dagster.incremental.changes import Delta
from cascade_dagster.incremental.regions import internal_origin
from cascade_dagster.incremental.updates.base import Queries, stored_rows
from cascade_dagster.incremental.updates.by_file import UpdateByFile
from cascade_dagster.logical import nodes as n
from cascade_dagster.physical.query import Query
from cascade_dagster.shuffle.blocks import Blocks

_REMOVED, _ADDED, _SAMPLE = "removed", "added", "sample"
_MIN_ROWS_TO_SAMPLE = 200_000
_SAMPLED_ROWS = 2000
_MOSTLY = 0.6
_MAX_DIFFERING_SHARE = 0.6  # An updated row counts twice. With more, the stages above would run whole anyway.


class UpdateByComparison(UpdateByFile):
    def queries(self) -> Queries:
        step, outcome = self.step, (yield from super().queries())
        old = step.fragments_to_compare
        new = outcome.result.fragments[len(step.reused.fragments) :]
        old_rows, new_rows = (Blocks.joined([fragment.blocks for fragment in parts]) for parts in (old, new))

        origin, schema = internal_origin(step.point.origin, "changed rows"), step.point.root.schema
        before: n.Node = stored_rows(origin, schema, old_rows)
        now: n.Node = stored_rows(origin, schema, new_rows)
        unaligned = None
        with suppress(CascadeError):  # If the old copy is damaged, the query below reports that in the usual way.
            unaligned = differences.unaligned_rows(old_rows, new_rows, schema)
        if unaligned:
            before, now = (n.TableSource(origin=origin, frame=frame, counts_as_source=False) for frame in unaligned)
        elif new_rows.size.rows >= _MIN_ROWS_TO_SAMPLE:
            one_in = int(new_rows.size.rows // _SAMPLED_ROWS)
            sampled = yield Query.to_blocks({_SAMPLE: differences.differing_hashes(before, now, one_in=one_in)})
            hashes_in_sample = sampled.written[_SAMPLE].blocks
            if hashes_in_sample.size.rows > _MAX_DIFFERING_SHARE * _SAMPLED_ROWS:
                self.is_mostly_new = differences.count_added(hashes_in_sample) > _MOSTLY * _SAMPLED_ROWS
                return outcome
        removed = added = Blocks()
        if unaligned is None or any(map(len, unaligned)):
            hashes = differences.differing_hashes(before, now)
            roots = {_REMOVED: before, _ADDED: now}
            result = yield Query.to_blocks(
                {name: differences.with_hash_among("semi", rows, hashes) for name, rows in roots.items()}
            )
            removed, added = result.written[_REMOVED].blocks, result.written[_ADDED].blocks

        if not (removed.size.rows or added.size.rows):
            # The old fragments keep their ids, by which all that reads them sees that nothing has changed.
            files = tuple(file for fragment in new for file in fragment.files)
            unchanged = [*step.reused.fragments, *(replace(fragment, files=files) for fragment in old)]
            return replace(outcome, result=replace(outcome.result, fragments=unchanged))
        self.is_mostly_new = added.size.rows > _MOSTLY * new_rows.size.rows
        before_ids = frozenset(fragment.id for fragment in (*step.reused.fragments, *old))
        return replace(outcome, delta=Delta(before_ids, removed, added))

    def fragment_id(self, effects: SideEffects, *inputs: str) -> str:
        """An id may outlast the files that it was made for, so those must not give the same id if they come back."""
        return uuid.uuid4().hex
