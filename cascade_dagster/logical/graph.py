"""Walking and rebuilding graphs of nodes. Nothing here recurses, so a flow may be any number of stages deep."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from cascade_dagster.logical.nodes import Node, Pick
from cascade_dagster.logical.parsed_sources import MIN_READERS_TO_PARSE_ONCE, is_parsed

Roots = Mapping[str, Node]
"""What an op computes, by name."""


def inputs_first(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    before: Callable[[Node], Iterable[Node]] | None = None,
) -> list[Node]:
    """Returns every node once, after its inputs and after any others that must come `before` it.

    A node for which `stop` is true is listed, but nothing below it is visited.
    """
    ordered: list[Node] = []
    seen: set[Node] = set()
    path: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while path:
        parent, unvisited = path[-1]
        for node in unvisited:
            if node in seen:
                continue
            seen.add(node)
            if stop and stop(node):
                ordered.append(node)
                continue
            path.append((node, iter((*node.inputs, *before(node)) if before else node.inputs)))
            break
        else:
            del path[-1]
            if parent is not None:
                ordered.append(parent)
    return ordered


def use_counts(roots: Roots) -> Counter[Node]:
    """Returns how many times each node is an input or a root."""
    inputs = [child for node in inputs_first(roots.values()) for child in node.inputs]
    return Counter([*roots.values(), *inputs])


def is_shared(node: Node, uses: Counter[Node]) -> bool:
    """Whether its rows are stored, so that they are made only once. Most sources are simply read again."""
    if uses[node] >= MIN_READERS_TO_PARSE_ONCE and is_parsed(node):
        return True
    return uses[node] > 1 and bool(node.inputs or node.trap)


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """Returns the node over other inputs, or the node itself if they are the same."""
    inputs = tuple(inputs)
    if inputs == node.inputs:
        return node
    if len(inputs) != len(node.inputs) or not all(map(_has_same_schema, inputs, node.inputs)):
        return replace(node, inputs=inputs)
    # Its schema and its cached properties still hold, and deriving them again would run Polars queries.
    moved = object.__new__(type(node))
    vars(moved).update(vars(node), inputs=inputs)
    return moved


def _has_same_schema(first: Node, second: Node) -> bool:
    """Types are compared by identity, which is quick, and enough for a plan that was rebuilt from another."""
    old, new = first.known_schema, second.known_schema
    if old is None or new is None:
        return False
    return old is new or (list(old) == list(new) and all(map(operator.is_, old.values(), new.values())))


def rebuild(roots: Roots, build: Callable[[Node, list[Node]], Node]) -> Roots:
    """Returns a new graph, in which `build` makes each node from the old one and its rebuilt inputs."""
    built: dict[Node, Node] = {}
    for node in inputs_first(roots.values()):
        built[node] = build(node, [built[child] for child in node.inputs])
    return {name: built[root] for name, root in roots.items()}


def with_sources(roots: Roots, replacements: Mapping[Node, Node]) -> Roots:
    """Returns the graph with some of its sources replaced."""
    return rebuild(roots, lambda node, inputs: replacements.get(node) or with_inputs(node, inputs))


def narrowed(node: Node, columns: Sequence[str]) -> Node:
    """Returns the node with exactly these columns, in this order."""
    if list(node.schema) == list(columns):
        return node
    if isinstance(node, Pick):
        return replace(node, passes={name: node.passes[name] for name in columns})
    return Pick(origin=node.origin, inputs=(node,), passes={name: name for name in columns})
