"""Brings a keyed region's result up to date by running it again for only the keys that changed.

The changed keys are those of the rows that its inputs gained or lost. The old fragments are searched for them, and the
region runs on all the present rows with those keys. Its new rows are compared with the outdated ones, and only the
fragments that have lost a row are written again. Every other fragment stays as it is.
"""

from __future__ import annotations

import uuid
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cascade_dagster.columns.frames import Size
from cascade_dagster.connectors import shared_rows
from cascade_dagster.incremental import differences, regions, selections
from cascade_dagster.incremental.cached import Fragment, SideEffects
from cascade_dagster.incremental.changes import Delta
from cascade_dagster.incremental.folding import MAX_SMALL_FRAGMENTS, SMALL_FRAGMENT_BYTES
from cascade_dagster.incremental.updates.base import (
    ROWS,
    Outcome,
    Queries,
    groups_with_rows,
    stored_fragments,
    stored_rows,
)
from cascade_dagster.incremental.updates.keyed import Input, KeyedUpdate, within_ranges
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import narrowed
from cascade_dagster.physical.query import Query, QueryResult, Written
from cascade_dagster.shuffle.blocks import Blocks

_MAX_CHANGED_SHARE = 0.4  # Of the result's rows. Beyond it, fetching and rewriting cost more than a whole run.
_MIN_ROWS_TO_ESTIMATE = 1_000_000
_MAX_ROWS_PER_KEY_TO_ESTIMATE = 64
_MIN_SAMPLED_SHARE = 0.25
_MIN_KEYS_PER_OUTDATED_ROW = 4
_MAX_REWRITTEN_ROWS_PER_KEY = 4
_KEYS, _OUTDATED, _HASHES, _UNCHANGED, _SURVIVORS = "keys", "outdated", "hashes", "unchanged", "survivors"
_NULL_KEYS = "null keys"


class _Outdated(NamedTuple):
    """The `rows` with a changed key that were found in some `fragments` of the old result."""

    fragments: Sequence[Fragment]
    rows: Blocks


class UpdateByKey(KeyedUpdate):
    def queries(self) -> Queries:
        old, point = self.step.fragments_by_key, self.step.point
        if not old:
            return (yield from self._whole())

        changed_keys, null_rows = yield from self._find_changes()
        key_count = changed_keys.blocks.size.rows
        if not (key_count or null_rows):
            return self._outcome([], [], Blocks(), Blocks(), changed_share=0)
        keys = stored_rows(self.keys_origin, changed_keys.schema, changed_keys.blocks)

        candidates = within_ranges(old, point.keys, keys)
        changed_share = yield from self._estimated_share(candidates, keys, key_count)
        if changed_share > _MAX_CHANGED_SHARE:
            return (yield from self._whole_because_of(changed_share))

        added_rows = self._only_added_rows()
        roots = {} if added_rows else self.index_searches(keys)
        roots[_OUTDATED] = regions.filtering_join("semi", self._rows_of(candidates), point.keys, keys)
        searched = yield self.search_query(roots, keys)
        outdated = self._by_fragments(candidates, searched.written[_OUTDATED])
        outdated_rows = _rows_in(outdated)
        changed_share = outdated_rows.size.rows / max(self._row_count(old), 1)

        def present_rows(entry: Input) -> n.Node:
            rows = entry.fetch(keys, searched)
            return n.Merge(origin=point.origin, inputs=(rows, null_rows[entry])) if entry in null_rows else rows

        if added_rows:
            earlier_best = narrowed(self._stored(outdated_rows), list(added_rows.schema))
            new_rows = self.region(lambda entry: n.Merge(origin=point.origin, inputs=(earlier_best, added_rows)))
        elif changed_share > _MAX_CHANGED_SHARE:
            return (yield from self._whole_because_of(changed_share))
        else:
            new_rows = self.region(present_rows)

        # Where most keys are new, and the others in few rows, rewriting those costs less than comparing.
        are_mostly_new = outdated_rows.size.rows * _MIN_KEYS_PER_OUTDATED_ROW < key_count
        are_local = self._row_count(_fragments_in(outdated)) <= _MAX_REWRITTEN_ROWS_PER_KEY * key_count
        if (are_mostly_new and are_local) or changed_share > _MAX_CHANGED_SHARE:
            return (yield from self._replace_keys(new_rows, outdated, keys, changed_share))
        return (yield from self._apply_difference(new_rows, outdated, keys, changed_share))

    def foreseen_query(self) -> Query:
        added_rows = self._only_added_rows() if self.step.fragments_by_key else None
        return self._query_for(self.region(lambda entry: added_rows)) if added_rows else super().foreseen_query()

    def _find_changes(self) -> Generator[Query, QueryResult, tuple[Written, dict[Input, n.Node]]]:
        """Returns the keys to compute again, and for some inputs the new rows with null keys, which are just added.

        An outer join matches those rows with nothing, so the earlier ones, which most files have, need not be fetched.
        """
        keys = self.changed_keys()
        keeping = (entry for entry in self.inputs.values() if not entry.are_null_keys_dropped)
        added = {entry: entry.added_rows_with_null_keys() for entry in keeping}
        null_rows = {entry: rows for entry, rows in added.items() if rows}
        if not added or len(null_rows) < len(added):
            return (yield Query.to_blocks({_KEYS: keys})).written[_KEYS], {}
        roots = {
            _KEYS: regions.by_null_keys(keys, tuple(keys.schema), are_null=False),
            _NULL_KEYS: regions.by_null_keys(keys, tuple(keys.schema), are_null=True),
        }
        written = (yield Query.to_blocks(roots)).written
        return written[_KEYS], null_rows if written[_NULL_KEYS].blocks.size.rows else {}

    def _only_added_rows(self) -> n.Node | None:
        """Returns the input's new rows, if those and the earlier result are all that the region needs."""
        if not selections.only_selects(self.step.point.root):
            return None
        (entry,) = self.inputs.values()
        return entry.only_added_rows()

    def _estimated_share(
        self, candidates: Sequence[Fragment], keys: n.Node, key_count: float
    ) -> Generator[Query, QueryResult, float]:
        """Where the keys are many, a sample tells whether to run whole, before the search has cost much."""
        row_count = self._row_count(candidates)
        if row_count < _MIN_ROWS_TO_ESTIMATE or row_count > _MAX_ROWS_PER_KEY_TO_ESTIMATE * key_count:
            return 0
        # The small fragments are those of recent updates, whose keys are the most likely to change again.
        columns, sample = self.step.point.keys, list[Fragment]()
        for fragment in sorted(candidates, key=lambda fragment: -self._size_of(fragment).rows):
            if self._row_count(sample) < _MIN_SAMPLED_SHARE * row_count:
                sample.append(fragment)
        matching = regions.filtering_join("semi", self._rows_of(sample, columns), columns, keys)
        matches = (yield Query.to_blocks({_OUTDATED: matching})).written[_OUTDATED].blocks.size.rows
        return matches / max(self._row_count(sample), 1) * row_count / self._row_count(self.step.fragments_by_key)

    def _by_fragments(self, candidates: Sequence[Fragment], written: Written) -> list[_Outdated]:
        groups = groups_with_rows(written)
        if groups is None:
            return [_Outdated(candidates, written.blocks)]
        by_identity = {self._identity_of(fragment): fragment for fragment in candidates}
        return [_Outdated([by_identity[str(name)] for _, name in group], rows) for group, rows in groups.items()]

    def _replace_keys(
        self, new_rows: n.Node, outdated: Sequence[_Outdated], keys: n.Node, changed_share: float
    ) -> Queries:
        rewritten = self._with_small_fragments(_fragments_in(outdated))
        result = yield self._write({ROWS: new_rows}, rewritten, keys)
        added, removed = result.written[ROWS], _rows_in(outdated)
        outcome = self._outcome(rewritten, list(result.written.values()), removed, added.blocks, changed_share)
        return replace(outcome, rows_added=self._count_added_rows(added, removed))

    def _count_added_rows(self, written: Written, outdated: Blocks) -> int | None:
        """Some rows of a changed key may have come out as they were. The rows of other keys need no comparing."""
        if (files := self.step.point.target.stored_files) is None:
            return None
        new_rows = int(sum(files.size(record).rows for record in written.records))
        if not (new_rows and outdated.size.rows):
            return new_rows
        new = shared_rows.rows_of(files.snapshot(written.records), self.step.point.root.schema)
        old = outdated.read(shared_rows.BATCH_BYTES)
        return shared_rows.count_unmatched_rows(old, new, outdated.size.rows + new_rows)[0]

    def _apply_difference(
        self, new_rows: n.Node, outdated: Sequence[_Outdated], keys: n.Node, changed_share: float
    ) -> Queries:
        """Most rows of a changed key often come out as they were, as a user's earlier sessions do, and can stay."""
        by_name = {str(number): part for number, part in enumerate(outdated)}
        old_rows = replace(self._stored(Blocks()), blocks={name: part.rows for name, part in by_name.items()})
        hashes = differences.differing_hashes(old_rows, new_rows)
        roots = {ROWS: new_rows, _HASHES: hashes, _OUTDATED: differences.with_hash_among("semi", old_rows, hashes)}
        compared = yield replace(Query.to_blocks(roots), by_file={old_rows}, groups_small_files=False)
        differing, removed = compared.written[_HASHES].blocks, compared.written[_OUTDATED]
        if not differing.size.rows:
            return self._outcome([], [], Blocks(), Blocks(), changed_share)

        groups = groups_with_rows(removed)
        losing = outdated if groups is None else [by_name[str(name)] for group in groups for _, name in group]
        rewritten = self._with_small_fragments(_fragments_in(losing))
        # A group of fragments is rewritten whole or not at all, since its outdated rows cannot be told apart.
        rewritten_ids = {fragment.id for fragment in rewritten}
        moved = [part for part in outdated if any(fragment.id in rewritten_ids for fragment in part.fragments)]
        rewritten = list({fragment.id: fragment for fragment in (*rewritten, *_fragments_in(moved))}.values())

        hashes = stored_rows(self.keys_origin, hashes.schema, differing)
        roots = {ROWS: differences.with_hash_among("semi", self._stored(compared.written[ROWS].blocks), hashes)}
        if _rows_in(moved).size.rows > removed.blocks.size.rows:
            roots[_UNCHANGED] = differences.with_hash_among("anti", self._stored(_rows_in(moved)), hashes)
        written = (yield self._write(roots, rewritten, keys)).written
        outcome = self._outcome(rewritten, list(written.values()), removed.blocks, written[ROWS].blocks, changed_share)
        return replace(outcome, rows_added=differences.count_added(differing))

    def _write(self, roots: dict[str, n.Node], rewritten: Sequence[Fragment], keys: n.Node) -> Query:
        """Returns the query for these roots, and for the rows of the `rewritten` fragments with other keys."""
        if rewritten:
            survivors = regions.filtering_join("anti", self._rows_of(rewritten), self.step.point.keys, keys)
            roots = {**roots, _SURVIVORS: survivors}
        return Query(roots, dict.fromkeys(roots, self.step.point.target))

    def _query_for(self, root: n.Node) -> Query:
        return Query({ROWS: root}, {ROWS: self.step.point.target})

    def _whole_because_of(self, changed_share: float) -> Queries:
        self.why_whole = f"{min(changed_share, 1):.0%} of its rows have a key that changed"
        self.is_mostly_new = True
        return self._whole()

    def _whole(self) -> Queries:
        result = yield self._query_for(self.region(lambda entry: entry.rows))
        fragments = self._timed(self._fragments(result.written[ROWS]), sum(task.seconds for task in result.reports))
        return Outcome(replace(self.step.reused, fragments=fragments), SideEffects(), 0)

    def _stored(self, blocks: Blocks) -> n.StoredSource:
        point = self.step.point
        return stored_rows(regions.internal_origin(point.origin, "changed rows"), point.root.schema, blocks)

    def _row_count(self, fragments: Sequence[Fragment]) -> float:
        return sum(self._size_of(fragment).rows for fragment in fragments)

    def _size_of(self, fragment: Fragment) -> Size:
        files = self.step.point.target.stored_files
        return sum(map(files.size, fragment.records), Size()) if files else fragment.blocks.size

    def _identity_of(self, fragment: Fragment) -> str:
        """Returns the identity that it has as a file of `_rows_of`."""
        files = self.step.point.target.stored_files
        return files.identity(fragment.records[0]) if files else fragment.id

    def _rows_of(self, fragments: Sequence[Fragment], columns: Sequence[str] | None = None) -> n.Node:
        """Returns a plan that reads fragments of the old result."""
        point = self.step.point
        origin = regions.internal_origin(point.origin, "earlier rows")
        columns = tuple(columns or point.root.schema)
        if (files := point.target.stored_files) is None:
            return narrowed(stored_fragments(origin, point.root.schema, fragments), columns)
        snapshot = files.snapshot([record for fragment in fragments for record in fragment.records])
        return n.Scan(origin=origin, snapshot=snapshot, columns=columns, counts_as_source=False)

    def _with_small_fragments(self, outdated: Sequence[Fragment]) -> list[Fragment]:
        """Each update leaves small fragments. Once they are many they are rewritten too, and so become few."""
        old = self.step.fragments_by_key
        small = [fragment for fragment in old if self._size_of(fragment).bytes < SMALL_FRAGMENT_BYTES]
        ids = {fragment.id for fragment in (*outdated, *(small if len(small) >= MAX_SMALL_FRAGMENTS else ()))}
        return [fragment for fragment in old if fragment.id in ids]

    def _fragments(self, written: Written) -> list[Fragment]:
        """An output has one for each file, and any other result one for each task."""
        empty = Fragment(id="", files=(), seconds=0, effects=SideEffects())
        if self.step.point.target.stored_files:
            parts = [replace(empty, records=(record,)) for record in written.records]
        else:
            parts = [replace(empty, blocks=report.blocks) for report in written.reports] or [empty]
        return [replace(part, id=uuid.uuid4().hex) for part in parts]

    def _timed(self, fragments: Sequence[Fragment], seconds: float) -> list[Fragment]:
        """Shares out the time of a whole run by rows. One fragment without rows stays if there is no other."""
        counts = [self._size_of(fragment).rows for fragment in fragments]
        timed = [
            replace(fragment, seconds=seconds * rows / sum(counts))
            for fragment, rows in zip(fragments, counts, strict=True)
            if rows
        ]
        return timed or [replace(fragment, seconds=seconds) for fragment in fragments[:1]]

    def _outcome(
        self,
        rewritten: Sequence[Fragment],
        written: Sequence[Written],
        removed: Blocks,
        added: Blocks,
        changed_share: float,
    ) -> Outcome:
        old, rewritten_ids = self.step.fragments_by_key, {fragment.id for fragment in rewritten}
        fragments = [fragment for fragment in old if fragment.id not in rewritten_ids]
        fragments += (fragment for rows in written for fragment in self._fragments(rows))
        seconds, old_rows = sum(fragment.seconds for fragment in old), self._row_count(old)
        fragments = self._timed(fragments, seconds * self._row_count(fragments) / old_rows if old_rows else seconds)
        delta = Delta(frozenset(fragment.id for fragment in old), removed, added)
        result = replace(self.step.reused, fragments=fragments)
        return Outcome(result, SideEffects(), seconds * (1 - changed_share), delta)


def _rows_in(outdated: Sequence[_Outdated]) -> Blocks:
    return Blocks.joined([part.rows for part in outdated])


def _fragments_in(outdated: Sequence[_Outdated]) -> list[Fragment]:
    return [fragment for part in outdated for fragment in part.fragments]
