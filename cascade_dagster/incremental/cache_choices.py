"""Chooses the nodes whose rows or states are worth caching, by their sources and by how those have changed before."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cascade_dagster.columns.frames import MIB, Size, typical_width
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.incremental import regions, states
from cascade_dagster.incremental.additivity import SourceGroup, additive_groups, splittings
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES
from cascade_dagster.logical.graph import Roots, inputs_first, is_shared, use_counts
from cascade_dagster.logical.rules.filter_early import columns_below
from cascade_dagster.physical.query import Target

_MIN_BYTES_PER_COPIED_BYTE = 4  # A larger side is copied and compared only if the other side is so much larger.
_MAX_DECODED_BYTES_OF_A_COPY = 64 * MIB
_MIN_BYTES_PER_FILTERING_BYTE = 16
_MIN_FILES_OF_A_DAILY_TABLE = 3
_MAX_FILE_RATIO_OF_DAILY_TABLES = 1.5
_RUNS_UNTIL_A_NEW_TRY = 16


@dataclass(frozen=True)
class History:
    """How an op's inputs have changed in earlier runs. It has nodes by their `regions.lasting_name`."""

    changing: frozenset[str] = frozenset()
    """The sources that are replaced as a whole, and the joins that are updated by key."""
    futile_runs: Mapping[str, int] = field(default_factory=dict)
    """For how many runs in a row a source was replaced with mostly other rows, or was taken to be."""

    @property
    def mostly_new(self) -> set[str]:
        """The sources that it does not pay to compare. One such day may have been a backfill."""
        return {name for name, runs in self.futile_runs.items() if runs > 1}

    def after_run(self, found_mostly_new: Collection[str]) -> History:
        futile = self.mostly_new | self.changing.intersection(found_mostly_new)
        counts = {name: self.futile_runs.get(name, 0) + 1 for name in futile}
        return replace(self, futile_runs={name: runs for name, runs in counts.items() if runs < _RUNS_UNTIL_A_NEW_TRY})

    def with_changing(self, names: Collection[str]) -> History:
        return replace(self, changing=self.changing.union(names))

    def has_changed(self, node: n.Node) -> bool:
        name = regions.lasting_name(node) if self.changing else ""
        return name in self.changing and name not in self.mostly_new


@dataclass(frozen=True)
class Hints:
    """What earlier runs, and this one so far, have shown about where to cut."""

    cached: Collection[n.Node] = ()
    """Nodes whose rows are cached in any case."""
    without_states: Collection[n.Node] = ()
    """Groupings whose states are too many to cache."""
    history: History = field(default_factory=History)


def has_work_to_reuse(node: n.Node, nodes: Sequence[n.Node]) -> bool:
    if isinstance(node, n.TableSource):  # For a small table, the bookkeeping would cost more than running whole.
        return Size.of(node.frame).bytes > SMALL_SIDE_BYTES and _comparing_may_pay(node, nodes)
    return isinstance(node, n.Scan) or (isinstance(node, n.PythonStage) and bool(node.reuse))


def _comparing_may_pay(table: n.Node, nodes: Sequence[n.Node]) -> bool:
    """The table is read in any case. Comparing pays if its rows meet files, or a stage that holds groups."""
    for node in _users_of(table, nodes):
        if isinstance(node, n.Join):
            if any(isinstance(below, n.Scan) and below.files for below in inputs_first([node])):
                return True
        elif node.on_change.recomputes_keys and not states.has_states(node):
            return True
    return False


def _users_of(node: n.Node, nodes: Sequence[n.Node]) -> list[n.Node]:
    """Returns those of the `nodes`, which come after their inputs, whose rows depend on the node's."""
    reached = {node: None}
    for later in nodes:
        if not reached.keys().isdisjoint(later.inputs):
            reached[later] = None
    return list(reached)[1:]


@dataclass(frozen=True)
class _Profile:
    """What lies below a node, down to the sources and the cached results."""

    file_count: int = 0
    most_files: int = 0
    """The files of the largest of its sources that may grow."""
    file_bytes: float = 0
    decoded_bytes: float = 0
    """What the rows take in memory, where nothing has reduced them since their scan."""
    may_grow: bool = False
    is_replaced: bool = False
    """Whether it has a source that has been seen to be replaced as a whole."""
    reads_files: bool = False
    """A large table in memory counts as a file, if it is worth comparing."""
    is_repeatable: bool = True
    may_shuffle: bool = False

    @classmethod
    def total(cls, parts: Sequence[_Profile]) -> _Profile:
        return cls(
            file_count=sum(part.file_count for part in parts),
            most_files=max(part.most_files for part in parts),
            file_bytes=sum(part.file_bytes for part in parts),
            decoded_bytes=sum(part.decoded_bytes for part in parts),
            may_grow=any(part.may_grow for part in parts),
            is_replaced=any(part.is_replaced for part in parts),
            reads_files=any(part.reads_files for part in parts),
            is_repeatable=all(part.is_repeatable for part in parts),
            may_shuffle=any(part.may_shuffle for part in parts),
        )

    @property
    def may_change(self) -> bool:
        return self.may_grow or self.is_replaced

    @property
    def is_small(self) -> bool:
        return self.file_bytes <= SMALL_SIDE_BYTES


_CACHED = _Profile(file_count=1, may_grow=True, reads_files=True)


class Chooser:
    """Visits the nodes, inputs first, and collects those whose `rows` or `states` are to be cached.

    Caching a node's rows ends any keyed region at it, and may cache small sides below it. Both only look downwards, at
    nodes that have been visited, and from then on the node counts as a source.
    """

    def __init__(self, roots: Roots, hints: Hints) -> None:
        self.rows: set[n.Node] = set()
        self.states: set[n.Node] = set()
        self.compared: set[n.Node] = set()
        self.joins_by_key: set[str] = set()
        self.region_keys: dict[n.Node, Keys] = {}
        """The key of each keyed region, by the node at which it ends."""
        self.entries: dict[n.Node, list[regions.Entry]] = {}
        self.always_run: dict[Origin, str] = {}
        self._hints = hints
        self._nodes = inputs_first(roots.values())
        self._uses = use_counts(roots)
        self._below_filtered_joins = _below_filtered_joins(roots)
        self._volatile: set[n.Node] = set()
        self._profiles: dict[n.Node, _Profile] = {}
        self._in_region: dict[n.Node, Keys] = {}
        """The nodes of the regions that have not ended yet, each with the columns that could be its key."""

    def visit(self, node: n.Node) -> None:
        if isinstance(node, n.Scan) and node.files is None and not node.trap and _comparing_may_pay(node, self._nodes):
            self.rows.add(node)
            self.compared.add(node)
            self._profiles[node] = _CACHED
            return
        follows_volatile = not self._volatile.isdisjoint(node.inputs)
        if follows_volatile or node.why_it_always_runs:
            self._end_regions_below(node)
            self._volatile.add(node)
            if not follows_volatile:
                self.always_run[node.origin] = node.why_it_always_runs or ""
            return
        if not self._extend_region(node):
            self._end_regions_below(node)
            self._choose_for_keys(node)
        self._profiles[node] = self._profile_of(node)
        if isinstance(node, n.PythonStage) or is_shared(node, self._uses) or node in self._hints.cached:
            self._cache_rows(node)

    def visit_root(self, root: n.Node, target: Target | None) -> None:
        """A root has a `target` here only if it is an output whose files a later run may keep."""
        if root in self._in_region:
            if target and target.stored_files:
                self._end_region(root)
            else:
                self._cache_rows(root)
        elif target:
            self.cache_small_sides(root)

    def _choose_for_keys(self, node: n.Node) -> None:
        if states.has_states(node) and node not in self._hints.without_states and self._states_may_pay(node):
            self.cache_small_sides(node.inputs[0])
            self.states.add(node)
        elif isinstance(node, n.Buffer) and node.on_change.recomputes_keys:
            self.region_keys[node] = node.keys[0]
            for position, child in enumerate(node.inputs):
                # It reads them twice: to find the changed keys, and for their rows.
                if self._profiles[child].may_shuffle or not self._profiles[child].is_repeatable:
                    self._cache_rows(child)
                self.entries.setdefault(node, []).append(regions.Entry(node, position, node.keys[position]))
        elif node.on_change.recomputes_keys and node not in self._below_filtered_joins:
            if isinstance(node, n.Join) and not self._joins_by_key(node):
                return
            # Comparing a replaced table costs as much as reducing it to states.
            compares = not (isinstance(node, n.Aggregate) and states.has_states(node))
            changes = (
                self._gains_files(rows) or (compares and self._profiles[rows].is_replaced) for rows in node.inputs
            )
            keys = regions.key_columns(node, dict.fromkeys(range(len(node.inputs)))) if all(changes) else ()
            if keys:
                self._in_region[node] = keys
                if isinstance(node, n.Join):
                    self.joins_by_key.add(regions.lasting_name(node))

    def _joins_by_key(self, join: n.Join) -> bool:
        """Other joins go file by file.

        So can an inner join of two growing tables, unless a keyed region follows it. That spares a large history from
        being indexed, and its joined rows from being cached.
        """
        if self._hints.history.has_changed(join):
            return True
        if not self._are_daily_tables(*join.inputs):
            return False
        if len(join.on_change.additive_inputs) < len(join.inputs) or all(
            self._profiles[side].is_small for side in join.inputs
        ):
            return True
        groupings = (node for node in _users_of(join, self._nodes) if node.on_change.recomputes_keys)
        return any(
            not (isinstance(node, n.Aggregate) and states.has_states(node))
            or set(join.keys[0]).issubset(node.keys_by_input[0])
            for node in groupings
            if not isinstance(node, n.Join)
        )

    def _are_daily_tables(self, first: n.Node, second: n.Node) -> bool:
        """Two tables that each gain a file a day have about equally many, unlike facts and a table in several parts."""
        fewer, more = sorted(self._profiles[side].most_files for side in (first, second))
        return fewer >= _MIN_FILES_OF_A_DAILY_TABLE and more <= _MAX_FILE_RATIO_OF_DAILY_TABLES * fewer

    def _extend_region(self, node: n.Node) -> bool:
        required: dict[int, Collection[str] | None] = {}
        for position, child in enumerate(node.inputs):
            if child in self._in_region:
                required[position] = self._in_region[child]
            elif self._profiles[child].may_grow and not self._profiles[child].is_small:
                required[position] = None
        if not (any(required.values()) and (keys := regions.key_columns(node, required))):
            return False
        self._in_region[node] = keys
        return True

    def _end_regions_below(self, node: n.Node) -> None:
        for child in node.inputs:
            if child in self._in_region:
                self._cache_rows(child)

    def _end_region(self, top: n.Node) -> None:
        self.region_keys[top] = self._in_region[top]
        inputs = list(regions.walk(top, self.region_keys[top], self._in_region.__contains__))
        for node in inputs_first([top], stop=lambda node: node not in self._in_region):
            self._in_region.pop(node, None)
        for entry in inputs:
            rows = entry.node.inputs[entry.position]
            if not self._profiles[rows].is_repeatable:  # A region reads its inputs again for each changed key.
                self._cache_rows(rows)
            if entry.columns and (self._profiles[rows].may_change or not entry.may_stay_whole):
                self.cache_small_sides(rows)
                self.entries.setdefault(entry.node, []).append(entry)

    def can_keep_files(self, root: n.Node) -> bool:
        return root not in self._volatile and self._profiles[root].reads_files

    def _profile_of(self, node: n.Node) -> _Profile:
        if node in self.states:
            below = _CACHED
        elif isinstance(node, n.Scan):
            sizes = (node.files or {}).values()
            may_grow = node.snapshot.may_grow
            below = _Profile(
                file_count=len(sizes),
                most_files=len(sizes) if may_grow else 0,
                file_bytes=sum(sizes),
                decoded_bytes=node.snapshot.known_rows * typical_width(node.schema),
                may_grow=may_grow,
                reads_files=True,
            )
        elif not node.inputs:
            size = Size.of(node.frame).bytes if isinstance(node, n.TableSource) else 0
            below = _Profile(file_count=1, file_bytes=size, reads_files=has_work_to_reuse(node, self._nodes))
        else:
            below = _Profile.total([self._profiles[child] for child in node.inputs])
        if not node.inputs and self._hints.history.has_changed(node):
            below = replace(below, is_replaced=True)
        if node.inputs and not isinstance(node, n.Projection):
            below = replace(below, decoded_bytes=0)
        is_repeatable = below.is_repeatable and node.is_repeatable
        return replace(below, is_repeatable=is_repeatable, may_shuffle=below.may_shuffle or node.may_shuffle)

    def _profile_of_group(self, group: SourceGroup) -> _Profile:
        return _Profile.total([self._profiles[source] for source in group])

    def _is_source(self, node: n.Node) -> bool:
        """Whether the plans above read the node's rows rather than compute them."""
        return not node.inputs or node in self.rows

    def _cache_rows(self, node: n.Node) -> None:
        if node in self._in_region:
            self._end_region(node)
        elif node not in self.region_keys:
            self.cache_small_sides(node)
        # Above a result that is computed whole whenever its sources change, nothing can be updated either.
        is_updated = node in self.region_keys or isinstance(node, n.PythonStage) or bool(self._growing_groups(node))
        decoded_bytes = 0 if self._profiles[node].is_small else math.inf
        self.rows.add(node)
        self._profiles[node] = replace(_CACHED, may_grow=is_updated, decoded_bytes=decoded_bytes)

    def _states_may_pay(self, grouping: n.Node) -> bool:
        """States pay where the largest table may gain files, or another that is joined only to small or daily ones."""
        if grouping in self._below_filtered_joins:
            return False
        rows = grouping.inputs[0]
        sources = filter(self._is_source, inputs_first([rows], stop=self._is_source))
        largest = max(self._profiles[source].file_bytes for source in sources)
        if any(group.file_bytes >= largest and not group.is_replaced for group in self._growing_groups(rows)):
            return True
        joins = (node for node in inputs_first([rows], stop=self._is_source) if isinstance(node, n.Join))
        daily_tables = {side for join in joins if self._are_daily_tables(*join.inputs) for side in join.inputs}
        return self._gains_files(rows, lambda side: self._profiles[side].is_small or side in daily_tables)

    def _gains_files(self, rows: n.Node, allows_side: Callable[[n.Node], bool] = lambda side: True) -> bool:
        """Whether the rows are additive over sources that are likely to get more files."""
        # One large file in a folder may as well be replaced as be joined by others.
        return any(group.file_count > 1 or group.is_small for group in self._growing_groups(rows, allows_side))

    def _growing_groups(
        self, rows: n.Node, allows_side: Callable[[n.Node], bool] = lambda side: True
    ) -> list[_Profile]:
        """Returns the groups of sources that may get more files, and over which the rows are additive."""
        groups = additive_groups(rows, allows_side, self._is_source)[rows] if self._profiles[rows].may_grow else []
        return [profile for profile in map(self._profile_of_group, groups) if profile.may_grow]

    def cache_small_sides(self, root: n.Node) -> None:
        """Caches the small sides that new files would be joined to, so that those need not be computed again."""
        if not self._profiles[root].may_change:
            return
        groups = additive_groups(root, is_source=self._is_source)
        pending = [root]
        while pending:
            node = pending.pop()
            if self._is_source(node):
                continue
            for split, whole in splittings(node):
                if not all(groups[child] for child in split):
                    continue
                pending += split
                if isinstance(node, n.Join) and node.strategy in ("auto", "hash"):
                    (side,) = whole
                    if self._is_worth_caching(node, side, groups[split[0]]):
                        self._cache_rows(side)
                        self.compared.add(side)
                        self._profiles[side] = _CACHED

    def _is_worth_caching(self, join: n.Join, side: n.Node, other_side: Sequence[SourceGroup]) -> bool:
        profile = self._profiles[side]
        if side in self.rows or isinstance(side, n.StoredSource):
            return False
        is_made_of_cached_results = profile.reads_files and not profile.file_bytes
        if is_made_of_cached_results and not join.keys[0]:  # Without a key, any change of it meets every row.
            return False
        others = list(map(self._profile_of_group, other_side))
        if profile.is_replaced and any(
            _MIN_BYTES_PER_COPIED_BYTE * profile.file_bytes <= other.file_bytes for other in others
        ):
            return True
        growing = [other for other in others if other.may_grow]
        is_cheap_to_copy = profile.is_small and profile.decoded_bytes <= _MAX_DECODED_BYTES_OF_A_COPY
        return is_cheap_to_copy and any(
            not profile.may_grow or profile.file_bytes < other.file_bytes for other in growing
        )


def _below_filtered_joins(roots: Roots) -> set[n.Node]:
    """Returns the large inputs that a runtime filter may thin, which would gain more than caching their states."""
    nodes, uses = inputs_first(roots.values()), use_counts(roots)
    filtered: set[n.Node] = set()
    file_bytes: dict[n.Node, float] = {}
    for node in nodes:
        if isinstance(node, n.Filter) or not filtered.isdisjoint(node.inputs):
            filtered.add(node)
        if isinstance(node, n.Scan):
            file_bytes[node] = sum((node.files or {}).values())
        else:
            file_bytes[node] = sum(file_bytes[child] for child in node.inputs)

    filtered_columns = defaultdict[n.Node, set[str]](set)
    below: set[n.Node] = set()
    for node in reversed(nodes):
        for column in filtered_columns[node] if uses[node] == 1 else ():
            for side, name in columns_below(node, column):
                filtered_columns[node.inputs[side]].add(name)
                below.add(node)
        if not isinstance(node, n.Join):
            continue
        for side, child in enumerate(node.inputs):
            other = node.inputs[1 - side]
            min_bytes = max(SMALL_SIDE_BYTES, _MIN_BYTES_PER_FILTERING_BYTE * file_bytes[other])
            if other in filtered and file_bytes[child] > min_bytes and not node.keeps_unmatched[side]:
                filtered_columns[child].update(node.keys[side])
    return below
