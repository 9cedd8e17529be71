"""What can be reused between runs, and which results can be made file by file and then put together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.custom import Aggregator
from cascade_dagster.logical.graph import inputs_first

_SIDES_THAT_ADD_UP = {"inner": (0, 1), "left": (0,), "semi": (0,), "anti": (0,), "right": (1,)}


def function_label(function: object) -> str:
    return f"`{getattr(function, '__name__', type(function).__name__)}`"


def why_it_always_runs(node: n.Node) -> str | None:
    if isinstance(node, n.PythonStage) and not node.reuse:
        return f"{function_label(node.function)} is Python and not marked `reuse`"
    aggregations = node.aggregations.values() if isinstance(node, n.Aggregate) else ()
    if any(isinstance(each, Aggregator) for each in aggregations) or any(each.calls_python for each in node.formulas):
        return "it calls Python"
    if any(each.is_volatile for each in node.formulas):
        return "it is random, or calls a plugin"
    if isinstance(node, n.Scan) and node.snapshot.files is None:
        return "its source cannot tell what has changed"
    return "it prints its rows" if isinstance(node, n.Debug) else None


def may_vary(node: n.Node) -> bool:
    """Whether two runs on the same rows could give different ones, by settling ties in other ways."""
    match node:
        case n.Unique():
            return len(node.keys) < len(node.schema)
        case n.Aggregate():
            return any(steps.ordered for steps in node.steps.values())
        case n.Partial() | n.Final():
            return may_vary(node.grouping)
    return isinstance(node, n.Limit | n.Window | n.NumberRows) or getattr(node, "limit", None) is not None


class Path(NamedTuple):
    """The result for all these `sources`' rows is that for some of them, plus that for the rest.

    `nodes` are those on the way from the sources to the result.
    """

    sources: tuple[n.Node, ...]
    nodes: frozenset[n.Node]

    def side_inputs(self) -> Iterator[tuple[n.Node, n.Node]]:
        """Each join on the way, with its other input."""
        return ((node, child) for node in self.nodes for child in node.inputs if child not in self.nodes)


def paths(root: n.Node) -> list[Path]:
    nodes = inputs_first([root])
    uses, found = Counter(child for node in nodes for child in node.inputs), dict[n.Node, list[Path]]()
    for node in nodes:
        below = _paths_below(node, [found[child] for child in node.inputs])
        found[node] = [Path(each.sources, each.nodes | {node}) for each in below if uses[node] <= 1]
    return found[root]


def _paths_below(node: n.Node, inputs: Sequence[list[Path]]) -> list[Path]:
    match node:
        case n.Join():
            return [path for side in _SIDES_THAT_ADD_UP.get(node.how, ()) for path in inputs[side]]
        case n.Merge() if all(inputs):
            firsts = [own[0] for own in inputs]
            return [Path(sum((p.sources for p in firsts), ()), frozenset().union(*(p.nodes for p in firsts)))]
        case n.Filter() | n.Expect() | n.Compute() | n.Pick() | n.Explode() | n.Each() | n.Partial():
            return inputs[0]
    return [] if inputs else [Path((node,), frozenset())]


def sound_paths(root: n.Node) -> list[Path]:
    """Those whose side inputs can run again for the new rows, with the same result and nothing to notice."""

    def is_sound(path: Path) -> bool:
        beside = inputs_first(side for _, side in path.side_inputs())
        return not any(node.observes_rows or may_vary(node) for node in beside)

    return list(filter(is_sound, paths(root)))
