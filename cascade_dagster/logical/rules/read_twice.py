"""A branch of a scan and expressions is read again by each of its users, which costs less than storing it."""

from dataclasses import replace

from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes import Compute, Explode, Filter, Node, Pick, Scan, TableSource

_LONGEST = 20


def read_twice(roots: Roots) -> Roots:
    """Declines for any other branch, for one that observes its rows, and for a long one."""
    uses = use_counts(roots)

    def own_copy(old: Node, new: Node) -> Node:
        branch = inputs_first([new], stop=lambda node: not _is_cheap(node)) if uses[old] > 1 else []
        if not branch or len(branch) > _LONGEST or not all(map(_is_cheap, branch)):
            return new
        return rebuild({"": new}, lambda node, inputs: replace(node, inputs=tuple(inputs)))[""]

    return rebuild(roots, lambda node, inputs: with_inputs(node, list(map(own_copy, node.inputs, inputs))))


def _is_cheap(node: Node) -> bool:
    if isinstance(node, Scan) and node.snapshot.is_read_once:
        return False
    return isinstance(node, Scan | TableSource | Filter | Compute | Pick | Explode) and not node.observes_rows
