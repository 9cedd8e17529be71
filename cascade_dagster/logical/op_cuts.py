"""Cuts a flow into ops. Only the flow's shape counts, so the cut is known before any source exists."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from keyword import iskeyword

from cascade_dagster.connectors.files.sinks import HandOff
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import pipe_stages, stage_detail
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.nodes import Node
from cascade_dagster.logical.ops import Op, Output, sources_at
from cascade_dagster.logical.parsed_sources import nodes_that_parse_together

_RESERVED = "context conf config meta arg_dict dict input_arg_dict output_arg_dict int str float bool input output type"
"""Dagster takes none of these as an op's name."""
_MAX_NAME_PARTS = 3


def cut_into_ops(outputs: Sequence[Output], by: str) -> list[Op]:
    """Returns the ops, each after those that it reads. They are cut `by` "outputs", "groupings" or "stages"."""
    nodes = inputs_first(output.node for output in outputs)
    cuts = {node for node in nodes if node.inputs} if by == "stages" else set(stored_outputs(outputs))
    cuts |= _cuts_for_pivots(nodes, cuts, always=by == "groupings")
    roots = {output.node for output in outputs}
    # A source without a trap belongs to no op: each op that needs it reads it.
    members = [node for node in nodes if node.inputs or node.trap or node in roots]
    together = _nodes_that_share_an_op(members, outputs)
    places = {node: place for place, node in enumerate(nodes)}
    ops = _cut(members, outputs, lambda child, _: child in cuts, together, places)
    if by == "outputs" and (readers := nodes_that_parse_together(ops)):
        ops = _cut(members, outputs, lambda child, _: child in cuts, [*together, *readers], places)
    if by == "groupings":
        inseparable = {node for group in together for node in group}
        ops = [part for op in ops for part in _parts_by_groupings(op, inseparable, places)]
    return _with_names(ops, by)


def _finds_values(node: Node) -> bool:
    return isinstance(node, n.Pivot) and node.values is None


def stored_outputs(outputs: Sequence[Output]) -> dict[Node, Output]:
    """Returns the nodes that a later op can read from storage, each with the first output that has it."""
    return {output.node: output for output in reversed(outputs) if output.node.inputs and output.target.reads_back}


def _cuts_for_pivots(nodes: Sequence[Node], cuts: Collection[Node], *, always: bool) -> set[Node]:
    """A pivot reads its input once more to find its values, and that must not call a function twice."""
    added: set[Node] = set()
    for pivot in filter(_finds_values, nodes):
        below = inputs_first(pivot.inputs, stop=lambda node: node in cuts or node.observes_rows)
        observers = [node for node in below if node.observes_rows and node not in cuts and node not in added]
        if observers or always:
            added |= {*pivot.inputs, *(node for node in observers if node.inputs)}
    return added


def _nodes_that_share_an_op(members: Sequence[Node], outputs: Sequence[Output]) -> list[list[Node]]:
    """Returns groups of nodes that no cut may part.

    What reads one of the flow's outputs shares that output's op. It then gets the old rows, and in a backfill each
    partition is finished before the next begins. All that reads a database shares an op too, and so one snapshot.
    """
    groups, database_readers = [], []
    for node in members:
        sources = sources_at(node)
        groups += [[node, output.node] for output in outputs if any(_may_read(source, output) for source in sources)]
        if any(map(_is_database, sources)):
            database_readers.append(node)
    return [*groups, database_readers]


def _is_database(node: Node) -> bool:
    return isinstance(node, n.ExternalSource) and node.source.is_database


def _may_read(source: Node, output: Output) -> bool:
    if isinstance(source, n.AssetSource):
        return source.may_be(output.name)
    if _is_database(source) or output.target.is_database:
        return _is_database(source) and output.target.is_database
    paths = source.source.paths if isinstance(source, n.ExternalSource) else ()
    return any(_may_overlap(path, output.target.path) for path in paths if output.target.path)


def _may_overlap(read_path: str, written_path: str) -> bool:
    """Whether one path can lie within the other. Two names that both have parameters count as equal."""

    def names(path: str) -> list[str]:
        return os.path.abspath(os.path.expanduser(path)).split("/")

    def may_be_equal(read: str, written: str) -> bool:
        have_params = "{" in read and "{" in written and "$" not in read + written
        return read == written or fnmatchcase(written, read) or have_params

    return all(map(may_be_equal, names(read_path), names(written_path)))


class _UnionFind:
    """Disjoint sets of nodes, each known by one of its nodes."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def find(self, node: Node) -> Node:
        parent = self._parents.get(node, node)
        while parent is not node:
            grandparent = self._parents[node] = self._parents.get(parent, parent)
            node, parent = parent, grandparent
        return node

    def unite(self, nodes: Sequence[Node]) -> None:
        for node in nodes[1:]:
            self._parents[self.find(node)] = self.find(nodes[0])


def _cut(
    members: Sequence[Node],
    outputs: Sequence[Output],
    is_cut: Callable[[Node, Node], bool],
    together: Sequence[Sequence[Node]],
    places: Mapping[Node, int],
) -> list[Op]:
    """Returns ops without names. A node shares its op with each input unless `is_cut(input, node)`."""
    groups = _UnionFind()
    computed_once = {node for node in members if node.inputs or node.trap}
    first_by_trap: dict[str, Node] = {}
    for node in members:
        groups.unite([node, *(child for child in node.inputs if child in computed_once and not is_cut(child, node))])
        if node.trap:  # A trap is replaced whole, so one op must write it.
            groups.unite([first_by_trap.setdefault(node.trap.name, node), node])
    for nodes in together:
        groups.unite(nodes)
    nodes_by_group: dict[Node, list[Node]] = {group: [] for group in _in_running_order(groups, members, computed_once)}
    for node in members:
        nodes_by_group[groups.find(node)].append(node)

    def read_from_other_groups(group: Node) -> list[Node]:
        inputs = (child for node in nodes_by_group[group] for child in node.inputs if child in computed_once)
        return list(dict.fromkeys(child for child in inputs if groups.find(child) is not group))

    stored = stored_outputs(outputs)
    crossing = [node for group in nodes_by_group for node in read_from_other_groups(group) if node not in stored]
    hand_offs = {node: Output(f"stage_{places[node]}", node, HandOff()) for node in crossing}
    readable = stored | hand_offs
    return [
        Op(
            name="",
            nodes=tuple(nodes),
            outputs=tuple(output for output in (*outputs, *hand_offs.values()) if groups.find(output.node) is group),
            upstream=tuple(readable[node] for node in read_from_other_groups(group)),
        )
        for group, nodes in nodes_by_group.items()
    ]


def _in_running_order(groups: _UnionFind, members: Sequence[Node], computed_once: Collection[Node]) -> list[Node]:
    """Returns the groups, each after those that it reads. Groups that would wait for each other are united."""
    while True:
        waits_for: dict[Node, list[Node]] = {groups.find(node): [] for node in members}
        for node in members:
            group = groups.find(node)
            input_groups = (groups.find(child) for child in node.inputs if child in computed_once)
            waits_for[group] += (other for other in input_groups if other is not group)
        try:
            return list(TopologicalSorter(waits_for).static_order())
        except CycleError as cycle:
            groups.unite(cycle.args[1])


def _is_grouping(node: Node) -> bool:
    """A test against a named key set has no second pipe to bring together with its rows."""
    return node.may_shuffle and not (isinstance(node, n.Membership) and node.key_set)


def _parts_by_groupings(op: Op, inseparable: set[Node], places: Mapping[Node, int]) -> list[Op]:
    """Returns an op for each grouping that has a shuffle of its own, or the op itself if it cannot be cut."""
    # A pivot whose input is in its own op finds its values from all the stages before it.
    finds_own_values = any(_finds_values(node) and node.inputs[0] in op.nodes for node in op.nodes)
    if finds_own_values or not inseparable.isdisjoint(op.nodes):
        return [op]
    members, cut_edges = _grouping_cuts(op)
    parts = _cut(list(members), op.outputs, lambda child, node: (child, node) in cut_edges, (), places)
    if len(parts) <= 1:
        return [op]
    borders = tuple(output for part in parts for output in part.outputs if output not in op.outputs)
    whole, repeated = replace(op, borders=borders), set(op.nodes).difference(members)

    def with_repeated_nodes(part: Op) -> Op:
        allowed = repeated.union(part.nodes)
        reached = inputs_first(part.nodes, stop=lambda node: node not in allowed)
        nodes = tuple(node for node in reached if node in allowed)
        return replace(part, nodes=nodes, upstream=(*op.upstream, *part.upstream), whole=whole)

    return list(map(with_repeated_nodes, parts))


def _grouping_cuts(op: Op) -> tuple[dict[Node, None], set[tuple[Node, Node]]]:
    """Returns the nodes that belong to exactly one part, in order, and the edges to cut, each as an input and its user.

    Row-wise stages go with the grouping before them. Expressions on a source run in each part that needs them.
    """
    roots = {output.node for output in op.outputs}
    uses = Counter(child for node in op.nodes for child in node.inputs)
    groupings = pipe_stages(filter(_is_grouping, op.nodes))
    last_grouping: dict[Node, Node] = {}  # the grouping in whose part a node's rows are
    members: dict[Node, None] = {}
    cut_edges = {(child, node) for node in op.nodes for child in node.inputs if child in roots}
    for node in op.nodes:
        grouping = groupings.get(node.origin)
        grouped_inputs = [child for child in node.inputs if child in last_grouping]
        if grouping:
            cut_edges |= {(child, node) for child in grouped_inputs if not _collapse(last_grouping[child], grouping)}
            last_grouping[node] = grouping
        elif len(grouped_inputs) > 1:
            cut_edges |= {(child, node) for child in grouped_inputs}
        elif grouped_inputs and grouped_inputs[0] not in roots:
            last_grouping[node] = last_grouping[grouped_inputs[0]]
        cut_edges |= {(child, node) for child in node.inputs if child not in last_grouping and uses[child] > 1}
        if grouping or node.observes_rows or node in roots or any(child in members for child in node.inputs):
            members[node] = None
    return members, cut_edges


def _collapse(first: Node, second: Node) -> bool:
    """Whether the second grouping has the first's keys, and so can share its shuffle."""

    def key_sets(node: Node) -> set[frozenset[str]]:
        return {frozenset(keys) for keys in node.keys_by_input if keys}

    return first is second or not key_sets(first).isdisjoint(key_sets(second))


def _with_names(ops: Sequence[Op], by: str) -> list[Op]:
    named, counts = [], Counter[str]()
    for op in ops:
        name = re.sub(r"[^A-Za-z0-9]+", "_", _title(op, by)).strip("_")
        if not name or iskeyword(name) or name in _RESERVED.split():
            name = f"{name}_op"
        counts[name] += 1
        named.append(replace(op, name=name if counts[name] == 1 else f"{name}__{counts[name]}"))
    return named


def _title(op: Op, by: str) -> str:
    """Returns the names of its outputs or of its stages, or else what it does, such as "aggregate and join on id"."""
    output_names = [output.name for output in op.outputs if not output.is_hand_off]
    groupings = list(pipe_stages(filter(_is_grouping, op.nodes)).values())
    if output_names and not (by == "groupings" and groupings):
        return " and ".join(output_names[:_MAX_NAME_PARTS])
    if stage_names := [node.origin.name for node in op.nodes if node.origin.name and node.inputs]:
        return " and ".join(stage_names[-_MAX_NAME_PARTS:])
    stages = groupings or [op.nodes[-1]]
    last = stages[-1]
    detail = "".join(stage_detail(last)).removeprefix(last.how if isinstance(last, n.Join) else "")
    # A Python stage is known by its function, which is in the detail.
    others = (node for node in stages if not isinstance(node, n.PythonStage))
    kinds = dict.fromkeys("window" if isinstance(node, n.Windowed) else node.origin.kind for node in others)
    return f"{' and '.join(kinds)} {detail}"
