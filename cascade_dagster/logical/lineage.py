"""Which source columns each column of a bound plan is made from."""

from __future__ import annotations

from collections.abc import Iterable

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first

Sources = frozenset[tuple[n.Node, str]]


def column_sources(root: n.Node) -> dict[str, Sources]:
    found: dict[n.Node, dict[str, Sources]] = {}
    for node in inputs_first([root]):
        inputs = [
            found[child] for child in node.inputs[: 1 if isinstance(node, n.Join) and node.only_filters else None]
        ]
        found[node] = {
            name: frozenset(
                source for read in _made_from(node, name) for each in inputs for source in each.get(read, ())
            )
            if inputs
            else frozenset([(node, name)])
            for name in node.schema
        }
    return found[root]


def _made_from(node: n.Node, name: str) -> Iterable[str]:
    """The input columns behind one output column."""
    match node:
        case n.Pick():
            return [node.passes[name]]
        case n.Compute() if name in node.makers:
            return node.makers[name].reads
        case n.Window():
            makers = (value for value in node.values if name in node.made_by(value, node.inputs[0].schema))
            return next((value.reads for value in makers), [name])
        case n.Pivot() if name not in node.keys:
            return [node.column, node.cell]
        case n.Aggregate() if name in node.aggregations:
            return node.aggregations[name].reads or node.keys
        case n.Each() if name in node.declared(node.inputs[0].schema):
            return node.args or ()
        case n.Buffer() if name in node.declares:
            return [column for child in node.inputs for column in child.schema]
    return [name]
