"""Cuts an op's plan where a result is worth caching.

Those places are its outputs, its marked Python stages, rows that several stages share, the small sides of joins, the
states of aggregates, and the ends of keyed regions. Each becomes a plan of its own, and the plans above read it through
a `CacheRead`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from cascade_dagster.columns.frames import Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.incremental import indexes, regions, states
from cascade_dagster.incremental.additivity import SourceGroup, additive_groups, splittings
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES
from cascade_dagster.logical.graph import Roots, inputs_first, is_shared, narrowed, use_counts, with_inputs
from cascade_dagster.logical.nodes.properties import ROW_BY_ROW
from cascade_dagster.operators.meters import Role
from cascade_dagster.physical.query import Target

_MIN_BYTES_PER_COPIED_BYTE = 4  # A larger side is copied and compared only if the other side is so much larger.
_MIN_FILES_OF_A_DAILY_TABLE = 3
_MAX_FILE_RATIO_OF_DAILY_TABLES = 1.5
_RUNS_UNTIL_A_NEW_TRY = 16


class Content(StrEnum):
    ROWS = "rows"
    STATES = "states"
    INDEX = "index"
    """The distinct keys of one input of a keyed region, by file."""
    OUTPUT = "output"


class IndexKey(NamedTuple):
    """An index of the node's input at `position`. Another cut may give that input other key columns, or sources."""

    position: int
    columns: Keys
    sources: tuple[Origin, ...]


class PointKey(NamedTuple):
    """Names a cache point by its node in the uncut plan, so that it stays the same when the plan is cut again."""

    content: Content
    node: n.Node
    output: str | None = None
    index_key: IndexKey | None = None


@dataclass(frozen=True, eq=False)
class CachePoint:
    """The plan from `root` down to sources and to other cache points, and where its rows go."""

    key: PointKey
    root: n.Node
    target: Target
    keys: Keys = ()
    """If it ends a keyed region: the columns by which it is brought up to date."""
    is_compared: bool = False
    """Whether rows that are computed again are compared with the old ones, so that only the difference goes on."""

    @property
    def origin(self) -> Origin:
        return self.target.origin

    @property
    def name(self) -> str:
        if self.key.content is Content.OUTPUT:
            return f"output {self.key.output}"
        if index := self.key.index_key:
            return f"{self.key.node.origin.label} index {index.position} {index.columns}"
        function = self.root.function_name if isinstance(self.root, n.PythonStage) else ""
        return f"{self.origin.label} {type(self.root).__name__} {function}"


@dataclass(frozen=True)
class Cut:
    """`points` come after those that they read. The `uncached` roots run whole, on the points below them."""

    points: Sequence[CachePoint]
    uncached: Roots
    read_points: Mapping[n.Node, PointKey]
    """The point that each `CacheRead` reads."""
    always_run: Mapping[Origin, str]
    """The lowest stages that run in every run, each with the reason."""
    joins_by_key: frozenset[str] = frozenset()
    """The lasting names of the joins at which a keyed region starts."""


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


def cut(roots: Roots, targets: Mapping[str, Target], hints: Hints) -> Cut:
    """`targets` has the outputs whose files a later run may keep."""
    nodes = inputs_first(roots.values())
    if not any(_has_work_to_reuse(node, nodes) for node in nodes):
        return Cut([], roots, {}, {})
    chooser = _Chooser(roots, hints)
    for node in nodes:
        chooser.visit(node)
    outputs = [name for name, root in roots.items() if name in targets and chooser.can_keep_files(root)]
    for name, root in roots.items():
        chooser.visit_root(root, targets[name] if name in outputs else None)

    points: list[CachePoint] = []
    read_points: dict[n.Node, PointKey] = {}

    def through_cache(key: PointKey, root: n.Node, keys: Keys = ()) -> n.Node:
        is_compared = key.content is Content.ROWS and key.node in chooser.compared and not keys
        is_compared = is_compared and not any(node.observes_rows for node in inputs_first([root]))
        points.append(CachePoint(key, root, Target(root.origin, to_blocks=True), keys, is_compared))
        read = n.CacheRead(origin=root.origin, role=Role.READ_CACHED, columns=root.schema, blocks={})
        read_points[read] = key
        return read

    def keyed_input(entry: regions.Entry, rows: n.Node) -> n.Node:
        below = inputs_first([rows])
        is_row_wise = all(node.on_change == ROW_BY_ROW and len(node.inputs) == 1 for node in below[1:])
        if isinstance(below[0], n.CacheRead) and is_row_wise and not isinstance(entry.node, n.Buffer):
            return n.KeyedInput(origin=entry.node.origin, inputs=(rows,), keys=entry.columns)
        entries = indexes.index_of(rows, entry.columns, entry.node.origin)
        index_key = IndexKey(entry.position, entry.columns, tuple(node.origin for node in below if not node.inputs))
        index = through_cache(PointKey(Content.INDEX, entry.node, index_key=index_key), entries)
        return n.KeyedInput(origin=entry.node.origin, inputs=(rows, index), keys=entry.columns)

    rewritten: dict[n.Node, n.Node] = {}
    for node in nodes:
        inputs = [rewritten[child] for child in node.inputs]
        for entry in chooser.entries.get(node, ()):
            inputs[entry.position] = keyed_input(entry, inputs[entry.position])
        new = with_inputs(node, inputs)
        if node in chooser.states:
            may_lose_rows = any(isinstance(below, n.CacheRead) for below in inputs_first([new]))
            grouping = states.with_row_count(new) if may_lose_rows else new
            cached_states = through_cache(PointKey(Content.STATES, node), states.partial(grouping))
            new = narrowed(states.final(grouping, cached_states), list(new.schema))
        if node in chooser.rows:
            new = through_cache(PointKey(Content.ROWS, node), new, chooser.region_keys.get(node, ()))
        rewritten[node] = new
    for name in outputs:
        root = roots[name]
        keys = () if root in chooser.rows else chooser.region_keys.get(root, ())
        points.append(CachePoint(PointKey(Content.OUTPUT, root, name), rewritten[root], targets[name], keys))
    uncached = {name: rewritten[root] for name, root in roots.items() if name not in outputs}
    return Cut(points, uncached, read_points, chooser.always_run, frozenset(chooser.joins_by_key))


def _has_work_to_reuse(node: n.Node, nodes: Sequence[n.Node]) -> bool:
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


class _Chooser:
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
            below = _Profile(len(sizes), len(sizes) if may_grow else 0, sum(sizes), may_grow, reads_files=True)
        elif not node.inputs:
            size = Size.of(node.frame).bytes if isinstance(node, n.TableSource) else 0
            below = _Profile(file_count=1, file_bytes=size, reads_files=_has_work_to_reuse(node, self._nodes))
        else:
            below = _Profile.total([self._profiles[child] for child in node.inputs])
        if not node.inputs and self._hints.history.has_changed(node):
            below = replace(below, is_replaced=True)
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
        self.rows.add(node)
        self._profiles[node] = _CACHED

    def _states_may_pay(self, grouping: n.Node) -> bool:
        """States pay where files come and go, and only small tables, or ones that grow alike, are joined to them."""
        if grouping in self._below_filtered_joins:
            return False
        rows = grouping.inputs[0]
        joins = (node for node in inputs_first([rows], stop=self._is_source) if isinstance(node, n.Join))
        daily_tables = {side for join in joins if self._are_daily_tables(*join.inputs) for side in join.inputs}
        return self._gains_files(rows, lambda side: self._profiles[side].is_small or side in daily_tables)

    def _gains_files(self, rows: n.Node, allows_side: Callable[[n.Node], bool] = lambda side: True) -> bool:
        """Whether the rows are additive over sources that are likely to get more files."""
        if not self._profiles[rows].may_grow:
            return False
        groups = additive_groups(rows, allows_side, self._is_source)[rows]
        # One large file in a folder is more likely to be replaced than to be joined by others.
        profiles = map(self._profile_of_group, groups)
        return any(profile.may_grow and (profile.file_count > 1 or profile.is_small) for profile in profiles)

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
                    if self._is_worth_caching(side, groups[split[0]]):
                        self._cache_rows(side)
                        self.compared.add(side)

    def _is_worth_caching(self, side: n.Node, other_side: Sequence[SourceGroup]) -> bool:
        profile = self._profiles[side]
        if side in self.rows or isinstance(side, n.StoredSource):
            return False
        others = list(map(self._profile_of_group, other_side))
        if profile.is_replaced and any(
            _MIN_BYTES_PER_COPIED_BYTE * profile.file_bytes <= other.file_bytes for other in others
        ):
            return True
        growing = (other for other in others if other.may_grow)
        return profile.is_small and any(
            not profile.may_grow or profile.file_bytes < other.file_bytes for other in growing
        )


def _below_filtered_joins(roots: Roots) -> set[n.Node]:
    """Returns the large inputs that a runtime filter may thin, which would gain more than caching their states."""
    nodes = inputs_first(roots.values())
    filtered: set[n.Node] = set()
    file_bytes: dict[n.Node, float] = {}
    for node in nodes:
        if isinstance(node, n.Filter) or not filtered.isdisjoint(node.inputs):
            filtered.add(node)
        if isinstance(node, n.Scan):
            file_bytes[node] = sum((node.files or {}).values())
        else:
            file_bytes[node] = sum(file_bytes[child] for child in node.inputs)
    below: set[n.Node] = set()
    for node in reversed(nodes):
        for side, child in enumerate(node.inputs):
            meets_filtered_side = isinstance(node, n.Join) and node.inputs[1 - side] in filtered
            if node in below or (meets_filtered_side and file_bytes[child] > SMALL_SIDE_BYTES):
                below.add(child)
    return below
