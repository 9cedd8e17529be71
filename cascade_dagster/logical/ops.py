"""Cuts a flow into ops. Only the flow's shape counts, so the cut is known before any source exists."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter

from cascade_dagster.errors import Origin
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.nodes import Aggregate, AssetSource, ExternalSource, Node, Pivot
from cascade_dagster.storage.base import Sink
from cascade_dagster.storage.file_sinks import HandOff


@dataclass(frozen=True, eq=False)
class Output:
    """A stage whose rows are stored. A hand-off is stored only to reach the next op."""

    name: str
    node: Node
    target: Sink
    written_at: Origin | None = None

    @property
    def is_hand_off(self) -> bool:
        return isinstance(self.target, HandOff)

    @property
    def origin(self) -> Origin:
        return replace(self.written_at or self.node.origin, kind="sink", name=self.name, scope=())


@dataclass(frozen=True, eq=False)
class Op:
    """Stages that are planned and run together. `upstream` are the outputs of other ops that they read."""

    name: str
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    upstream: tuple[Output, ...]

    @property
    def sources(self) -> list[Node]:
        return [each for node in self.nodes for each in (node, *node.inputs) if not each.inputs]

    @property
    def traps(self) -> list[str]:
        return list(dict.fromkeys(node.trap.name for node in self.nodes if node.trap))


class _Groups:
    """Sets of nodes that must share an op."""

    def __init__(self) -> None:
        self._parent: dict[Node, Node] = {}

    def find(self, node: Node) -> Node:
        while (parent := self._parent.get(node, node)) is not node:
            self._parent[node] = self._parent.get(parent, parent)
            node = parent
        return node

    def unite(self, nodes: Sequence[Node]) -> None:
        for node in nodes[1:]:
            self._parent[self.find(node)] = self.find(nodes[0])


def cut_into_ops(outputs: Sequence[Output], *, fuse: bool) -> list[Op]:
    """The ops, each after those it reads. Without `fuse`, each stage but a source is an op."""
    nodes = inputs_first(output.node for output in outputs)
    stored = {output.node: output for output in reversed(outputs) if output.node.inputs and output.target.reads_back}
    cuts = set(stored) if fuse else {node for node in nodes if node.inputs}
    # A pivot reads its input once to find its values, and must not call a function twice.
    pivoted = (node.inputs[0] for node in nodes if isinstance(node, Pivot) and node.values is None)
    cuts |= {node for node in pivoted if any(each.observes_rows for each in inputs_first([node], cuts.__contains__))}
    roots = {output.node for output in outputs}
    # A plain source belongs to no op: each op that needs it reads it.
    members = [node for node in nodes if node.inputs or node.trap or node in roots]

    groups = _Groups()
    first_with_trap: dict[str, Node] = {}
    for node in members:
        groups.unite([node, *(child for child in node.inputs if child not in cuts and (child.inputs or child.trap))])
        # What reads an output of the flow shares its op: it then gets the old rows, and in a backfill each
        # partition is finished before the next begins.
        sources = [each for each in (node, *node.inputs) if not each.inputs]
        groups.unite([node, *(output.node for output in outputs for each in sources if _may_read(each, output))])
        if node.trap:
            groups.unite([first_with_trap.setdefault(node.trap.name, node), node])
    groups.unite([node for node in members if any(map(_is_database, (node, *node.inputs)))])
    order = _order(groups, members, cuts)

    def read_by(group: Node) -> list[Node]:
        inputs = (child for node in grouped[group] for child in node.inputs if child in cuts)
        return list(dict.fromkeys(child for child in inputs if groups.find(child) is not group))

    grouped: dict[Node, list[Node]] = {group: [] for group in order}
    for node in members:
        grouped[groups.find(node)].append(node)
    crossing = [node for group in order for node in read_by(group) if node not in stored]
    hand_offs = {node: Output(f"stage_{nodes.index(node)}", node, HandOff()) for node in crossing}

    ops, names = [], Counter[str]()
    for group in order:
        own = tuple(output for output in (*outputs, *hand_offs.values()) if groups.find(output.node) is group)
        name = _name(grouped[group], own)
        names[name] += 1
        upstream = tuple((stored | hand_offs)[node] for node in read_by(group))
        ops.append(Op(name if names[name] == 1 else f"{name}_{names[name]}", tuple(grouped[group]), own, upstream))
    return ops


def _is_database(node: Node) -> bool:
    return isinstance(node, ExternalSource) and node.source.is_database


def _may_read(source: Node, output: Output) -> bool:
    if isinstance(source, AssetSource):
        return source.may_be(output.name)
    if _is_database(source) or output.target.is_database:
        return _is_database(source) and output.target.is_database
    paths = source.source.paths if isinstance(source, ExternalSource) else ()
    return any(may_overlap(path, output.target.path) for path in paths if output.target.path)


def may_overlap(read: str, written: str) -> bool:
    """Whether one path can lie within the other. Names that both have placeholders count as equal."""
    a, b = (os.path.abspath(os.path.expanduser(path)).split("/") for path in (read, written))
    return all(
        x == y or fnmatchcase(y, x) or ("{" in x and "{" in y and "$" not in x + y) for x, y in zip(a, b, strict=False)
    )


def _order(groups: _Groups, members: Sequence[Node], cuts: Collection[Node]) -> list[Node]:
    """The groups in running order, after uniting any that would wait for each other."""
    while True:
        waits: dict[Node, list[Node]] = {groups.find(node): [] for node in members}
        for node in members:
            before = (groups.find(child) for child in node.inputs if child in cuts)
            waits[groups.find(node)] += (group for group in before if group is not groups.find(node))
        try:
            return list(TopologicalSorter(waits).static_order())
        except CycleError as cycle:
            groups.unite(cycle.args[1])


def _name(nodes: Sequence[Node], outputs: Sequence[Output]) -> str:
    """What the op does and what it makes, such as `multi_group_by_profiles`."""
    weighty = [node for node in nodes if node.may_shuffle]
    keys = Counter(frozenset(node.keys_by_input[0]) for node in weighty)
    last = (weighty or [node for node in nodes if node.origin.kind != "checkpoint"] or nodes)[-1]
    if any(key and count > 1 for key, count in keys.items()):
        verb = "multi_group_by"
    else:
        verb = "group_by" if isinstance(last, Aggregate) and last.keys else last.origin.kind
    made = [output.name for output in outputs if not output.is_hand_off][:3] or [last.origin.name or ""]
    return re.sub(r"[^A-Za-z0-9]+", "_", f"{verb}_{'_and_'.join(made)}").strip("_")
