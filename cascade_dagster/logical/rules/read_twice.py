"""A branch of a scan and expressions is read again by each of its users, which costs less than storing it."""

from dataclasses import replace

from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes import Node
from cascade_dagster.logical.nodes.base import SERIALS

_MAX_REPEATED_NODES = 20


def read_twice(roots: Roots) -> Roots:
    """Declines for a branch that is long, observes its rows, or has a node that is not cheap to repeat."""
    uses = use_counts(roots)
    if max(uses.values(), default=0) < 2:
        return roots

    def unshared(old: Node, new: Node) -> Node:
        return _copy_of(new) if uses[old] > 1 and _is_cheap_branch(new) else new

    return rebuild(roots, lambda node, inputs: with_inputs(node, list(map(unshared, node.inputs, inputs))))


def _is_cheap(node: Node) -> bool:
    return node.cost.is_cheap_to_repeat and not node.observes_rows


def _is_cheap_branch(top: Node) -> bool:
    branch = inputs_first([top], stop=lambda node: not _is_cheap(node))
    return len(branch) <= _MAX_REPEATED_NODES and all(map(_is_cheap, branch))


def _copy_of(top: Node) -> Node:
    return rebuild({"": top}, lambda node, inputs: replace(node, inputs=tuple(inputs), serial=next(SERIALS)))[""]
