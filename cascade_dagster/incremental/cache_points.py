"""Cuts an op's plan where a result is worth caching.

Those places are its outputs, its marked Python stages, rows that several stages share, the small sides of joins, the
states of aggregates, and the ends of keyed regions. Each becomes a plan of its own, and the plans above read it through
a `CacheRead`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.incremental import indexes, regions, states
from cascade_dagster.incremental.cache_choices import Chooser, Hints, has_work_to_reuse
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, narrowed, with_inputs
from cascade_dagster.logical.nodes.properties import ROW_BY_ROW
from cascade_dagster.operators.meters import Role
from cascade_dagster.physical.query import Target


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


def cut(roots: Roots, targets: Mapping[str, Target], hints: Hints) -> Cut:
    """`targets` has the outputs whose files a later run may keep."""
    nodes = inputs_first(roots.values())
    if not any(has_work_to_reuse(node, nodes) for node in nodes):
        return Cut([], roots, {}, {})
    chooser = Chooser(roots, hints)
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
