"""`sort().limit(n)` keeps the best n rows as it goes, instead of sorting them all."""

from dataclasses import replace

from cascade_dagster.logical.graph import Roots, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes import Compute, Limit, Node, Pick, Sort


def top_n(roots: Roots) -> Roots:
    """Looks through projections. Declines when anything else needs the sorted rows."""
    uses = use_counts(roots)

    def build(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, Limit):
            return with_inputs(node, inputs)
        old, new, between = node.inputs[0], inputs[0], list[Node]()
        while isinstance(old, Compute | Pick) and uses[old] == 1 and not old.observes_rows:
            between.append(new)
            old, new = old.inputs[0], new.inputs[0]
        if not (isinstance(old, Sort) and isinstance(new, Sort) and uses[old] == 1):
            return with_inputs(node, inputs)
        best: Node = replace(new, limit=node.rows)
        for projection in reversed(between):
            best = with_inputs(projection, [best])
        return best

    return rebuild(roots, build)
