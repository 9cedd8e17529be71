"""What all updates by key share: finding the keys that changed, and fetching the present rows of those keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cascade_dagster.columns.frames import Size
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.incremental import indexes, regions
from cascade_dagster.incremental.additivity import additive_groups, driving_groups
from cascade_dagster.incremental.cached import Fragment
from cascade_dagster.incremental.steps import Step
from cascade_dagster.incremental.updates.base import ROWS, Update, groups_with_rows, stored_fragments, stored_rows
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, narrowed, rebuild, with_inputs, with_sources
from cascade_dagster.logical.lowering import lower
from cascade_dagster.physical.query import Query, QueryResult
from cascade_dagster.shuffle.blocks import Blocks


class KeyedUpdate(Update):
    @property
    def keys_origin(self) -> Origin:
        return regions.internal_origin(self.step.point.origin, "changed keys")

    @cached_property
    def inputs(self) -> dict[n.Node, Input]:
        nodes = self.step.logic.keyed_inputs
        return {node: Input(node, self.step, self.whole_sources, f"index {at}") for at, node in enumerate(nodes)}

    def region(self, rows_of: Callable[[Input], n.Node]) -> n.Node:
        """Returns the region's plan, on the rows that `rows_of` gives for each of its keyed inputs."""

        def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
            if node in self.inputs:
                return rows_of(self.inputs[node])
            return self.whole_sources.get(node) or with_inputs(node, inputs)

        return rebuild({ROWS: self.step.point.root}, build)[ROWS]

    def changed_keys(self, *further_keys: n.Node) -> n.Node:
        origin = self.keys_origin
        parts = (*(entry.changed_keys() for entry in self.inputs.values()), *further_keys)
        merged = lower(n.Merge(origin=origin, inputs=parts), {}) if len(parts) > 1 else parts[0]
        return n.Unique(origin=origin, inputs=(merged,), keys=tuple(merged.schema))

    def index_searches(self, keys: n.StoredSource) -> dict[str, n.Node]:
        """Returns the roots that find the indexes' fragments with these keys. Their sources must be read by file."""
        return {entry.name: entry.index_search(keys) for entry in self.inputs.values() if entry.has_index}

    def search_query(self, roots: Mapping[str, n.Node], keys: n.Node) -> Query:
        searched = {node for node in inputs_first(roots.values()) if not node.inputs and node is not keys}
        return replace(Query.to_blocks(roots), by_file=searched)

    def foreseen_query(self) -> Query:
        """Which keys have changed is not known without reading rows, so it may have to read every file."""
        keys = None
        if self.step.fragments_by_key:
            keys = replace(stored_rows(self.keys_origin, self.changed_keys().schema, Blocks()), pending=Size())
        root = self.region(lambda entry: entry.rows if keys is None else entry.fetch(keys))
        return Query({ROWS: root}, {ROWS: self.step.point.target})


def within_ranges(fragments: Sequence[Fragment], columns: Sequence[str], keys: n.StoredSource) -> list[Fragment]:
    """Leaves out the fragments whose recorded bounds rule every key out."""
    key_blocks = Blocks.joined(list(keys.blocks.values()))
    return [part for part in fragments if part.blocks.may_overlap(columns, key_blocks, tuple(keys.schema))]


class Input:
    """One keyed input of the region, and the cached result that tells its changes: its index, or its one source."""

    def __init__(
        self, node: n.KeyedInput, step: Step, whole_sources: Mapping[n.Node, n.BoundSource], name: str
    ) -> None:
        self.name = name
        self.has_index = len(node.inputs) > 1
        self.rows = with_sources({ROWS: node.inputs[0]}, whole_sources)[ROWS]
        self._node = node
        self._step = step
        self._whole_sources = whole_sources
        self._available = step.inputs[node.witness]
        self._key_names = regions.key_names(len(node.keys))

    def _on(self, sources: Mapping[n.Node, n.Node]) -> n.Node:
        return with_sources({ROWS: self._node.inputs[0]}, {**self._whole_sources, **sources})[ROWS]

    @property
    def _sources(self) -> list[n.BoundSource]:
        return [node for node in inputs_first([self._node.inputs[0]]) if isinstance(node, n.BoundSource)]

    def changed_keys(self) -> n.Node:
        keys = self._keys_of_changed_rows()
        return regions.by_null_keys(keys, self._key_names, are_null=False) if self.are_null_keys_dropped else keys

    @cached_property
    def _join_that_matches_no_null(self) -> n.Join | None:
        """The join that takes its rows, if a row with a null in the key finds no match there."""
        user = next(node for node in self._step.logic.nodes if self._node in node.inputs)
        if not isinstance(user, n.Join) or user.nulls_equal:
            return None
        return user if set(self._node.keys).issubset(user.keys[user.inputs.index(self._node)]) else None

    @property
    def are_null_keys_dropped(self) -> bool:
        """Most files have some null keys, so fetching those would read them all."""
        join = self._join_that_matches_no_null
        return join is not None and not join.keeps_unmatched[join.inputs.index(self._node)]

    def added_rows_with_null_keys(self) -> n.Node | None:
        """Returns those that it has gained, if it has lost no row and each of them passes the region by itself."""
        join, root = self._join_that_matches_no_null, self._step.point.root
        if join is None:
            return None
        groups = additive_groups(root, is_source=lambda node: node is join or not node.inputs)[root]
        added = self.only_added_rows() if (join,) in groups else None
        return added and regions.by_null_keys(added, self._node.keys, are_null=True)

    def _keys_of_changed_rows(self) -> n.Node:
        witness = self._node.witness
        delta = self._available.change_since(self._step.files_before(witness))
        assert delta is not None
        if not self.has_index:
            rows = stored_rows(witness.origin, witness.schema, Blocks.joined([delta.removed, delta.added]))
            return regions.keys_of(self._on({witness: rows}), self._node.keys)
        removed, added = (stored_rows(witness.origin, witness.schema, part) for part in (delta.removed, delta.added))
        if not delta.removed.size.rows:
            return narrowed(added, self._key_names)
        return indexes.changed_keys(removed, added, self._key_names)

    def index_search(self, keys: n.StoredSource) -> n.Node:
        witness = self._node.witness
        indexed = [fragment for fragment in self._available.fragments if not fragment.is_placeholder]
        index = stored_fragments(witness.origin, witness.schema, within_ranges(indexed, self._key_names, keys))
        return regions.filtering_join("semi", narrowed(index, self._key_names), self._key_names, keys)

    def fetch(self, keys: n.Node, searched: QueryResult | None = None) -> n.Node:
        """Returns the present rows with these keys, from the files in which the search of the index found one."""
        groups = groups_with_rows(searched.written[self.name]) if searched and self.has_index else None
        if groups is None:
            return regions.with_keys(self._on({}), self._node.keys, keys)
        matching = {identity for group in groups for _, identity in group}
        fragments = (part for part in self._available.fragments if part.is_placeholder or part.id in matching)
        files = {file for fragment in fragments for file in fragment.files}
        # The index's plan is on top of the input's own, so its sources have the same positions.
        sources = self._sources
        assert len(sources) == len(self._available.result.sources)
        fewer_files: dict[n.Node, n.Node] = {}
        for position in self._available.result.driving:
            identities = {file.identity for file in files if file.source == position}
            fewer_files[sources[position]] = self._whole_sources[sources[position]].with_files(identities)
        return regions.with_keys(self._on(fewer_files), self._node.keys, keys)

    def only_added_rows(self) -> n.Node | None:
        """Returns the rows that it has gained, if it has lost none and those can be computed by themselves."""
        step = self._step
        gained: dict[n.Node, set[str]] = {}
        for source in self._sources:
            now, before = set(step.reused.sources[step.logic.sources.index(source)]), step.files_before(source)
            if not now.issuperset(before):
                return None
            gained[source] = now.difference(before)
        changed = {source for source, files in gained.items() if files}
        group = next(filter(changed.issubset, driving_groups(self._node.inputs[0])), None)
        if group is None:
            return None
        return self._on({source: self._whole_sources[source].with_files(gained[source]) for source in group})
