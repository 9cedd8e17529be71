"""A branch of a scan and expressions is read again by each of its users, which costs less than storing it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes import Filter, Node
from cascade_dagster.logical.nodes.base import SERIALS
from cascade_dagster.logical.parsed_sources import MIN_READERS_TO_PARSE_ONCE, folder_columns, is_parsed

_MAX_REPEATED_NODES = 20


def read_twice(roots: Roots) -> Roots:
    """Declines for a branch that is long, observes its rows, or has a node that is not cheap to repeat.

    Nor does it copy what would parse a text source many times.
    """
    uses = use_counts(roots)
    if max(uses.values(), default=0) < 2:
        return roots

    run_once = _nodes_to_run_once(roots)
    rebuilt_run_once: set[Node] = set()

    def unshared(old: Node, new: Node) -> Node:
        return _copy_of(new, rebuilt_run_once) if uses[old] > 1 and _is_cheap_branch(new, rebuilt_run_once) else new

    def build(node: Node, inputs: list[Node]) -> Node:
        new = with_inputs(node, list(map(unshared, node.inputs, inputs)))
        if node in run_once:
            rebuilt_run_once.add(new)
        return new

    return rebuild(roots, build)


def _nodes_to_run_once(roots: Roots) -> set[Node]:
    """Returns the highest shared nodes of which each of many copies would parse a source again."""
    nodes = inputs_first(roots.values())
    parsing: set[Node] = set()
    for node in nodes:
        if is_parsed(node) or (_is_cheap(node) and not parsing.isdisjoint(node.inputs)):
            parsing.add(node)
    copies, run_once = Counter(roots.values()), set()
    for position, node in reversed(list(enumerate(nodes))):
        has_many_copies = node in parsing and copies[node] >= MIN_READERS_TO_PARSE_ONCE
        if has_many_copies and not _is_pruned_above(node, nodes[position:]):
            run_once.add(node)
        for child in node.inputs:
            copies[child] += copies[node] if _is_cheap(node) and node not in run_once else 1
    return run_once


def _is_pruned_above(shared: Node, later_nodes: Sequence[Node]) -> bool:
    """Whether a later filter may rule out folders of a source below the node. It cannot pass a node that is shared."""
    columns = set().union(*map(folder_columns, filter(is_parsed, inputs_first([shared]))))
    above = {shared}
    for node in later_nodes if columns else ():
        if not above.isdisjoint(node.inputs):
            above.add(node)
            if isinstance(node, Filter) and not columns.isdisjoint(node.condition.reads):
                return True
    return False


def _is_cheap(node: Node) -> bool:
    return node.cost.is_cheap_to_repeat and not node.observes_rows


def _is_cheap_branch(top: Node, run_once: Collection[Node]) -> bool:
    branch = inputs_first([top], stop=lambda node: node in run_once or not _is_cheap(node))
    return len(branch) <= _MAX_REPEATED_NODES and all(map(_is_cheap, branch))


def _copy_of(top: Node, run_once: Collection[Node]) -> Node:
    """The copy shares with the original the nodes that are to run once."""
    copies: dict[Node, Node] = {}
    for node in inputs_first([top], stop=run_once.__contains__):
        if node in run_once:
            copies[node] = node
        else:
            copies[node] = replace(node, inputs=tuple(copies[child] for child in node.inputs), serial=next(SERIALS))
    return copies[top]
