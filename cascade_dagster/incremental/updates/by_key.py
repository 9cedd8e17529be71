"""Brings a keyed region's result up to date by running it again for only the keys that changed.

It takes three steps. The changed keys are those of the rows that its inputs gained or lost. The old fragments are
searched for them. Then the region runs on all the present rows with those keys, and the fragments that held any of
them are written again without them. Every other fragment stays as it is.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cascade_dagster.columns.frames import Size
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import shared_rows
from cascade_dagster.incremental import regions
from cascade_dagster.incremental.cached import Fragment, SideEffects
from cascade_dagster.incremental.changes import Available, Delta
from cascade_dagster.incremental.folding import MAX_SMALL_FRAGMENTS, SMALL_FRAGMENT_BYTES
from cascade_dagster.incremental.updates.base import ROWS, Outcome, Queries, Update, stored_fragments, stored_rows
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, narrowed, rebuild, with_inputs, with_sources
from cascade_dagster.logical.lowering import lower
from cascade_dagster.physical.query import Query, QueryResult, Target, Written
from cascade_dagster.shuffle.blocks import Blocks

_MAX_CHANGED_SHARE = 0.5  # Of the result's rows. Beyond it, fetching and rewriting cost more than a whole run.
_KEYS, _OUTDATED, _SURVIVORS = "keys", "outdated", "survivors"


class UpdateByKey(Update):
    def queries(self) -> Queries:
        old = self.step.fragments_by_key
        if not old:
            return (yield from self._whole())

        changed_keys = (yield Query.to_blocks({_KEYS: self._changed_keys()})).written[_KEYS]
        key_blocks = changed_keys.blocks
        if not key_blocks.size.rows:
            return self._outcome(old, [], Blocks(), changed_share=0)
        keys = stored_rows(self.keys_origin, changed_keys.schema, key_blocks)

        search = _Search(self, keys, key_blocks)
        searched = yield search.query
        outdated = searched.written[_OUTDATED].blocks
        changed_share = outdated.size.rows / max(sum(self.size_of(fragment).rows for fragment in old), 1)
        if changed_share > _MAX_CHANGED_SHARE:
            self.why_whole = f"{changed_share:.0%} of its rows have a key that changed"
            return (yield from self._whole())

        rewritten = self._with_small_fragments(search.outdated_fragments(searched))
        roots = {ROWS: self._region(lambda entry: _fetch(entry, keys, search.sources_with_keys(entry, searched)))}
        if rewritten:
            roots[_SURVIVORS] = regions.filtering_join("anti", self.rows_of(rewritten), self.step.point.keys, keys)
        targets = dict.fromkeys(roots, self.step.point.target)
        if self.step.point.target.stored_files and outdated.size.rows:  # The search read only their keys.
            old_rows = self.rows_of(search.outdated_fragments(searched))
            roots[_OUTDATED] = regions.filtering_join("semi", old_rows, self.step.point.keys, keys)
            targets[_OUTDATED] = Target(self.keys_origin, to_blocks=True)
        result = yield Query(roots, targets)

        new = self._fragments(result.written[ROWS])
        survivors = self._fragments(result.written[_SURVIVORS]) if rewritten else []
        rewritten_ids = {fragment.id for fragment in rewritten}
        kept = [fragment for fragment in old if fragment.id not in rewritten_ids]
        changed_rows = Blocks.joined([outdated, *(fragment.blocks for fragment in new)])
        outcome = self._outcome(kept, [*survivors, *new], changed_rows, changed_share)
        return replace(outcome, rows_added=self._count_added_rows(result))

    def _count_added_rows(self, result: QueryResult) -> int | None:
        """Most rows of a changed key often come out as they were. The rows of other keys need no comparing."""
        if (files := self.step.point.target.stored_files) is None:
            return None
        records = result.written[ROWS].records
        new_rows = int(sum(files.size(record).rows for record in records))
        if not new_rows or _OUTDATED not in result.written:
            return new_rows
        outdated = result.written[_OUTDATED].blocks
        new = shared_rows.rows_of(files.snapshot(records), self.step.point.root.schema)
        old = outdated.read(shared_rows.BATCH_BYTES)
        return shared_rows.count_unmatched_rows(old, new, outdated.size.rows + new_rows)[0]

    def foreseen_query(self) -> Query:
        """Which keys have changed is not known without reading rows, so it may have to read every file."""
        if not self.step.fragments_by_key:
            return self._query_for(self._region(lambda entry: entry.rows))
        keys = replace(stored_rows(self.keys_origin, self._changed_keys().schema, Blocks()), pending=Size())
        return self._query_for(self._region(lambda entry: _fetch(entry, keys, {})))

    @property
    def keys_origin(self) -> Origin:
        return regions.internal_origin(self.step.point.origin, "changed keys")

    @cached_property
    def _entries(self) -> dict[n.Node, _Input]:
        nodes = (node for node in self.step.logic.nodes if isinstance(node, n.KeyedInput))
        return {node: _Input(node, self.step.inputs, self.whole_sources) for node in nodes}

    @property
    def inputs(self) -> list[_Input]:
        return list(self._entries.values())

    def _region(self, rows_of: Callable[[_Input], n.Node]) -> n.Node:
        """Returns the region's plan, on the rows that `rows_of` gives for each of its keyed inputs."""

        def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
            if node in self._entries:
                return rows_of(self._entries[node])
            return self.whole_sources.get(node) or with_inputs(node, inputs)

        return rebuild({ROWS: self.step.point.root}, build)[ROWS]

    def _query_for(self, root: n.Node) -> Query:
        return Query({ROWS: root}, {ROWS: self.step.point.target})

    def _whole(self) -> Queries:
        result = yield self._query_for(self._region(lambda entry: entry.rows))
        fragments = self._timed(self._fragments(result.written[ROWS]), sum(task.seconds for task in result.reports))
        return Outcome(replace(self.step.reused, fragments=fragments), SideEffects(), 0)

    def _changed_keys(self) -> n.Node:
        origin = self.keys_origin
        parts = tuple(entry.changed_keys(self.step.files_before(entry.witness)) for entry in self.inputs)
        merged = lower(n.Merge(origin=origin, inputs=parts), {}) if len(parts) > 1 else parts[0]
        return n.Unique(origin=origin, inputs=(merged,), keys=tuple(merged.schema))

    def size_of(self, fragment: Fragment) -> Size:
        files = self.step.point.target.stored_files
        return sum(map(files.size, fragment.records), Size()) if files else fragment.blocks.size

    def identity_of(self, fragment: Fragment) -> str:
        """Returns the identity that it has as a file of `rows_of`."""
        files = self.step.point.target.stored_files
        return files.identity(fragment.records[0]) if files else fragment.id

    def rows_of(self, fragments: Sequence[Fragment], columns: Sequence[str] | None = None) -> n.Node:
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
        small = [fragment for fragment in old if self.size_of(fragment).bytes < SMALL_FRAGMENT_BYTES]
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
        counts = [self.size_of(fragment).rows for fragment in fragments]
        timed = [
            replace(fragment, seconds=seconds * rows / sum(counts))
            for fragment, rows in zip(fragments, counts, strict=True)
            if rows
        ]
        return timed or [replace(fragment, seconds=seconds) for fragment in fragments[:1]]

    def _outcome(
        self, kept: Sequence[Fragment], written: Sequence[Fragment], changed_rows: Blocks, changed_share: float
    ) -> Outcome:
        old = self.step.fragments_by_key
        seconds = sum(fragment.seconds for fragment in old)
        old_rows = sum(self.size_of(fragment).rows for fragment in old)
        new_rows = sum(self.size_of(fragment).rows for fragment in (*kept, *written))
        fragments = self._timed([*kept, *written], seconds * new_rows / old_rows if old_rows else seconds)
        delta = Delta(frozenset(fragment.id for fragment in old), changed_rows)
        result = replace(self.step.reused, fragments=fragments)
        return Outcome(result, SideEffects(), seconds * (1 - changed_share), delta)


class _Input:
    """One keyed input of the region, and the cached result that tells its changes: its index, or its one source."""

    def __init__(
        self, node: n.KeyedInput, available: Mapping[n.Node, Available], whole_sources: Mapping[n.Node, n.Node]
    ) -> None:
        self.node = node
        self.witness = node.witness
        self.available = available[self.witness]
        self.has_index = len(node.inputs) > 1
        self.rows = with_sources({ROWS: node.inputs[0]}, whole_sources)[ROWS]

    def changed_keys(self, before: Sequence[str]) -> n.Node:
        changed = self.available.changed_rows(before)
        assert changed is not None
        rows = stored_rows(self.witness.origin, self.witness.schema, changed)
        if self.has_index:
            return rows
        return regions.keys_of(with_sources({ROWS: self.node.inputs[0]}, {self.witness: rows})[ROWS], self.node.keys)

    @property
    def sources(self) -> list[n.BoundSource]:
        return [node for node in inputs_first([self.rows]) if isinstance(node, n.BoundSource)]


def _fetch(entry: _Input, keys: n.Node, fewer_files: Mapping[n.Node, n.Node]) -> n.Node:
    return regions.with_keys(with_sources({ROWS: entry.rows}, fewer_files)[ROWS], entry.node.keys, keys)


class _Search:
    """Finds the fragments that hold a changed key: in the old result, and in the index of each input."""

    def __init__(self, update: UpdateByKey, keys: n.Node, key_blocks: Blocks) -> None:
        self._update = update
        self._key_blocks = key_blocks
        point = update.step.point
        self._candidates = self._within_ranges(update.step.fragments_by_key, point.keys)
        # A later region needs whole outdated rows, to find its own keys in them. Nothing in the op follows an output.
        old_rows = update.rows_of(self._candidates, point.keys if point.target.stored_files else None)
        roots = {_OUTDATED: regions.filtering_join("semi", old_rows, point.keys, keys)}
        self._indexes: dict[_Input, tuple[str, list[Fragment]]] = {}
        for entry in update.inputs:
            if entry.has_index:
                name, columns = f"index {len(roots)}", tuple(entry.witness.schema)
                indexed = [fragment for fragment in entry.available.fragments if not fragment.is_placeholder]
                candidates = self._within_ranges(indexed, columns)
                index = stored_fragments(entry.witness.origin, entry.witness.schema, candidates)
                roots[name] = regions.filtering_join("semi", index, columns, keys)
                self._indexes[entry] = name, candidates
        searched = {node for node in inputs_first(roots.values()) if not node.inputs and node is not keys}
        self.query = Query(roots, dict.fromkeys(roots, Target(update.keys_origin, to_blocks=True)), by_file=searched)

    def _within_ranges(self, fragments: Sequence[Fragment], columns: Sequence[str]) -> list[Fragment]:
        """Leaves out the fragments whose recorded bounds rule every changed key out."""
        names = regions.key_names(len(columns))
        return [part for part in fragments if part.blocks.may_overlap(columns, self._key_blocks, names)]

    def outdated_fragments(self, result: QueryResult) -> list[Fragment]:
        return _with_rows(self._candidates, self._update.identity_of, result.written[_OUTDATED])

    def sources_with_keys(self, entry: _Input, result: QueryResult) -> dict[n.Node, n.Node]:
        """Returns the input's sources with only the files that may give a changed key."""
        if not entry.has_index:
            return {}
        name, candidates = self._indexes[entry]
        matching = _with_rows(candidates, lambda fragment: fragment.id, result.written[name])
        placeholders = (fragment for fragment in entry.available.fragments if fragment.is_placeholder)
        files = {file for fragment in (*matching, *placeholders) for file in fragment.files}
        # The index's plan is the input's own with fewer columns, so its sources have the same positions.
        sources = entry.sources
        assert len(sources) == len(entry.available.result.sources)
        return {
            sources[position]: sources[position].with_files(
                {file.identity for file in files if file.source == position}
            )
            for position in entry.available.result.driving
        }


def _with_rows(
    fragments: Sequence[Fragment], identity_of: Callable[[Fragment], str], written: Written
) -> list[Fragment]:
    """Returns the fragments from which the tasks may have got their rows."""
    if not written.blocks.size.rows:
        return []
    if written.file_groups is None:
        return list(fragments)
    groups = (group for group, report in zip(written.file_groups, written.reports, strict=True) if report.blocks.paths)
    identities = {identity for group in groups for _, identity in group}
    return [fragment for fragment in fragments if identity_of(fragment) in identities]
