"""Brings a result up to date from the changes of its inputs, in the ways that `incremental.patches` finds."""

from __future__ import annotations

import uuid
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

from cascade_dagster.incremental import differences, regions, states
from cascade_dagster.incremental.cache_points import Content
from cascade_dagster.incremental.cached import CachedResult, Fragment, InputFile, SideEffects
from cascade_dagster.incremental.changes import Delta
from cascade_dagster.incremental.folding import MAX_FRAGMENTS_OF_STATES, MAX_SMALL_FRAGMENTS, SMALL_FRAGMENT_BYTES
from cascade_dagster.incremental.patches import ChangedRows, ChangedSides, Growth, Patch, Side, can_subtract
from cascade_dagster.incremental.steps import Step
from cascade_dagster.incremental.updates.base import ROWS, Outcome, Queries, Update, groups_with_rows, stored_rows
from cascade_dagster.incremental.updates.by_file import UpdateByFile, folded
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, narrowed, rebuild, with_inputs, with_sources
from cascade_dagster.physical.query import Query, QueryResult
from cascade_dagster.shuffle.blocks import Blocks

_MAX_CHANGED_SHARE = 0.5  # Of a table's rows. An updated row counts twice, as removed and as added.
_MIN_ROWS_TO_JUDGE = 100

_Sources = Mapping[n.Node, n.Node]


class UpdateByPatch(Update):
    def __init__(self, step: Step, patch: Patch) -> None:
        super().__init__(step)
        self._patch = patch

    def queries(self) -> Queries:
        match self._patch:
            case Growth(groups):
                return self._added_to(groups[-1], self._growth_terms(groups))
            case ChangedRows():
                return self._by_rows(self._patch)
            case ChangedSides():
                return self._by_sides(self._patch)

    def foreseen_query(self) -> Query:
        if isinstance(self._patch, Growth):
            return self._query(self._growth_terms(self._patch.groups))
        return UpdateByFile(self.step).foreseen_query()

    @property
    def _previous(self) -> CachedResult:
        assert self.step.previous is not None
        return self.step.previous

    def _root_on(self, sources: _Sources) -> n.Node:
        return _past_trial(with_sources({ROWS: self.step.point.root}, {**self.whole_sources, **sources})[ROWS])

    def _with_files(self, files: Mapping[int, Sequence[str] | set[str]]) -> dict[n.Node, n.Node]:
        """Returns the sources at some positions, each with just the given files."""
        sources = self.step.logic.sources
        return {sources[at]: self.whole_sources[sources[at]].with_files(set(files[at])) for at in files}

    def _query(self, terms: Sequence[n.Node]) -> Query:
        roots = {f"{ROWS} {number}" if number else ROWS: term for number, term in enumerate(terms)}
        return Query(roots, dict.fromkeys(roots, self.step.point.target))

    def _growth_terms(self, groups: Sequence[tuple[int, ...]]) -> list[n.Node]:
        """Each group's new files meet the old files of the groups before it, and all files of those after it."""
        now, before = self.step.reused.sources, self._previous.sources
        old_files: dict[int, Sequence[str]] = {}
        terms = []
        for group in groups:
            new_files = {position: set(now[position]).difference(before[position]) for position in group}
            terms.append(self._root_on(self._with_files({**old_files, **new_files})))
            old_files |= {position: before[position] for position in group}
        return terms

    def _by_rows(self, patch: ChangedRows) -> Queries:
        def root_on(blocks: Blocks) -> n.Node:
            rows = stored_rows(patch.source.origin, patch.source.schema, blocks)
            return self._root_on(self._with_files(dict.fromkeys(patch.group, ())) | {patch.source: rows})

        if not patch.delta.removed.size.rows:
            return (yield from self._added_to(patch.group, [root_on(patch.delta.added)]))
        old = self._previous.fragments
        fragment = yield from self._net_states(old, [root_on(patch.delta.added)], [root_on(patch.delta.removed)])
        return replace(Outcome.of_reusing(self._previous), result=self._as_one_group(patch.group, [fragment]))

    def _added_to(self, driving: tuple[int, ...], terms: Sequence[n.Node]) -> Queries:
        """Keeps all the old rows, and adds those of the terms. Small fragments that have gathered are folded too."""
        fold = self._fragments_to_fold()
        new = self._fragment((yield self._query([*terms, folded(self.step, fold)] if fold else terms)))
        new = replace(Fragment.combined(new.id, (), [*fold, new]), blocks=new.blocks, records=new.records)
        folded_ids = {fragment.id for fragment in fold}
        fragments = [*(fragment for fragment in self._previous.fragments if fragment.id not in folded_ids), new]
        return replace(Outcome.of_reusing(self._previous), result=self._as_one_group(driving, fragments))

    def _fragments_to_fold(self) -> Sequence[Fragment]:
        old, files = self._previous.fragments, self.step.point.target.stored_files
        if files is None:
            is_states = self.step.point.key.content is Content.STATES
            return old if is_states and len(old) >= MAX_FRAGMENTS_OF_STATES else ()
        small = [
            part for part in old if sum(files.size(record).bytes for record in part.records) < SMALL_FRAGMENT_BYTES
        ]
        return small if len(small) >= MAX_SMALL_FRAGMENTS else ()

    def _as_one_group(self, driving: tuple[int, ...], fragments: Sequence[Fragment]) -> CachedResult:
        """No fragment has the rows of particular files any longer, so they stay or go together."""
        files = tuple(self.step.reused.files_of(driving))
        return replace(self.step.reused, driving=driving, fragments=[replace(part, files=files) for part in fragments])

    def _fragment(self, result: QueryResult) -> Fragment:
        return Fragment(
            id=uuid.uuid4().hex,
            files=(),
            seconds=sum(report.seconds for report in result.reports),
            effects=SideEffects.of(result.reports, self.step.logic.nodes),
            blocks=Blocks.joined([written.blocks for written in result.written.values()]),
            records=tuple(record for written in result.written.values() for record in written.records),
        )

    def _rows_of(self, fragments: Sequence[Fragment]) -> n.Node:
        root = self.step.point.root
        return stored_rows(root.origin, root.schema, Blocks.joined([fragment.blocks for fragment in fragments]))

    def _net_states(
        self, old: Sequence[Fragment], added: Sequence[n.Node], removed: Sequence[n.Node]
    ) -> Generator[Query, QueryResult, Fragment]:
        """Returns the old states with some added and others subtracted, less the groups that have no row left."""
        root = self.step.point.root
        row_count = states.row_count_state(root)
        assert row_count is not None
        net = differences.net_totals([self._rows_of(old), *added], removed, root.keys_by_input[0], nonzero=row_count)
        fragment = self._fragment((yield self._query([net])))
        return replace(fragment, seconds=sum(part.seconds for part in old))

    def _by_sides(self, patch: ChangedSides) -> Queries:
        step = self.step
        keys: dict[Side, n.Node] = {}
        for side in patch.sides:
            delta = step.inputs[side.rows].change_since(step.files_before(side.rows))
            if delta is None or self._is_large(side, delta):
                self.why_whole = f"too much of {side.rows.origin} changed"
                return (yield from UpdateByFile(step).queries())
            changed = Blocks.joined([delta.removed, delta.added])
            if changed.size.rows:
                origin = regions.internal_origin(side.join.origin, "changed keys")
                keys[side] = narrowed(stored_rows(origin, side.rows.schema, changed), side.join.keys[side.position])

        kept = patch.kept
        covered = dict.fromkeys(file for fragment in kept.fragments for file in fragment.files)
        old_files = self._with_files(
            {at: {file.identity for file in covered if file.source == at} for at in kept.driving}
        )
        earlier_sides = {side.rows: step.inputs[side.rows].rows_of(step.files_before(side.rows)) for side in keys}
        if keys and can_subtract(step) and None not in earlier_sides.values():
            old_sides = {
                rows: stored_rows(rows.origin, rows.schema, old)
                for rows, old in earlier_sides.items()
                if old is not None
            }
            added, removed = self._side_terms(keys, old_files, old_sides)
            fragment = yield from self._net_states(kept.fragments, added, removed)
            kept = replace(kept, fragments=[replace(fragment, files=tuple(covered))])
        elif keys:
            touched = yield from self._files_with_keys(keys, old_files)
            kept = kept.without([part for part in kept.fragments if not touched.isdisjoint(part.files)])
        if not kept.fragments:
            self.why_whole = "the keys that changed are spread over all its files"
            return (yield from UpdateByFile(step).queries())
        rest = replace(step, reused=kept)
        return (yield from UpdateByFile(rest).queries()) if rest.runs else Outcome.of_reusing(kept)

    def _is_large(self, side: Side, delta: Delta) -> bool:
        rows = sum(fragment.blocks.size.rows for fragment in self.step.inputs[side.rows].fragments)
        return delta.removed.size.rows + delta.added.size.rows > max(_MAX_CHANGED_SHARE * rows, _MIN_ROWS_TO_JUDGE)

    def _side_terms(
        self, keys: Mapping[Side, n.Node], old_files: _Sources, old_sides: _Sources
    ) -> tuple[list[n.Node], list[n.Node]]:
        """Returns the states of the rows that meet a changed key: with the new sides, and with the old ones.

        A row counts at the lowest join where it meets one. So it never meets an old row of one side and a new row of
        another, on which an expression might fail.
        """
        new_sources = {**self.whole_sources, **old_files}
        added, removed = list[n.Node](), list[n.Node]()
        untouched: dict[n.Node, n.Node] = {}
        for side, changed in keys.items():
            join, other = side.join, 1 - side.position
            other_rows = _replaced(join.inputs[other], {**new_sources, **untouched})
            touched = regions.with_keys(other_rows, join.keys[other], changed)

            for terms, sources in ((added, new_sources), (removed, {**new_sources, **old_sides})):
                table = regions.filtering_join("semi", sources[side.rows], join.keys[side.position], changed)
                at_join = _joined(side, touched, table)
                terms.append(_past_trial(_replaced(self.step.point.root, {**sources, join: at_join})))
            rest = regions.filtering_join("anti", _copied(other_rows), join.keys[other], changed)
            untouched[join] = _joined(side, rest, new_sources[side.rows])
        return added, removed

    def _files_with_keys(
        self, keys: Mapping[Side, n.Node], old_files: _Sources
    ) -> Generator[Query, QueryResult, set[InputFile]]:
        """Returns the old driving files that may have a row which meets a changed key."""
        sources: Sequence[n.Node] = self.step.logic.sources
        roots: dict[str, n.Node] = {}
        positions: dict[n.Node, int] = {}
        for side, changed in keys.items():
            other, columns = side.join.inputs[1 - side.position], side.join.keys[1 - side.position]
            rows = regions.keys_of(_replaced(other, {**self.whole_sources, **old_files}), columns)
            roots[f"side {len(roots)}"] = regions.filtering_join("semi", rows, tuple(rows.schema), changed)
            # Narrowing has replaced the sources, but kept their order.
            written, read = ([node for node in inputs_first([root]) if not node.inputs] for root in (other, rows))
            for source, copy in zip(written, read, strict=True):
                if source in old_files:
                    positions[copy] = sources.index(source)
        result = yield replace(Query.to_blocks(roots), by_file=positions.keys())

        touched: set[InputFile] = set()
        for found in result.written.values():
            groups = groups_with_rows(found)
            if groups is None or any(identity is None for group in groups for _, identity in group):
                return set(self.step.reused.files_of(positions.values()))
            touched.update(InputFile(positions[node], str(identity)) for group in groups for node, identity in group)
        return touched


def _replaced(root: n.Node, replacements: _Sources) -> n.Node:
    return with_sources({ROWS: root}, replacements)[ROWS]


def _copied(root: n.Node) -> n.Node:
    """A node with two users would be stored, and these rows cost less to compute twice."""
    return rebuild({ROWS: root}, lambda node, inputs: replace(node, inputs=tuple(inputs)) if inputs else node)[ROWS]


def _joined(side: Side, driving_rows: n.Node, table: n.Node) -> n.Node:
    return with_inputs(side.join, (driving_rows, table) if side.position else (table, driving_rows))


def _past_trial(root: n.Node) -> n.Node:
    return replace(root, is_on_trial=False) if isinstance(root, n.Partial) else root
