"""An outer join need not pad rows with nulls that a later filter or join drops. Inner, it can be filtered and moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.rules.filter_early import columns_below

_HOW_BY_KEPT_SIDES = {(False, False): "inner", (True, False): "left", (False, True): "right", (True, True): "full"}


def eliminate_outer_join(roots: Roots) -> Roots:
    """Declines if the padded rows have another user, or first reach a node that observes them or groups them."""
    nodes = inputs_first(roots.values())
    if not any(map(_may_be_narrowed, nodes)):
        return roots
    uses = use_counts(roots)
    # For each node, the columns in which a null keeps a row from the result.
    rejected = defaultdict[n.Node, set[str]](set)
    narrowed: dict[n.Node, n.Node] = {}
    for node in reversed(nodes):
        columns = rejected[node] if uses[node] == 1 else set()
        narrowed[node] = _without_padding(node, columns) if _may_be_narrowed(node) else node
        for side, column in _rejected_below(narrowed[node], columns):
            rejected[node.inputs[side]].add(column)
    return rebuild(roots, lambda node, inputs: with_inputs(narrowed[node], inputs))


def _may_be_narrowed(node: n.Node) -> bool:
    """A shared key of a right or full join may be the right side's, which an inner join would not give."""
    if not isinstance(node, n.Join) or node.strategy != "auto" or node.nearest or node.observes_rows:
        return False
    return node.how == "left" or (node.how in ("right", "full") and not node.coalesce)


def _without_padding(join: n.Node, rejected: Set[str]) -> n.Node:
    assert isinstance(join, n.Join)
    left, right = (side.schema.keys() for side in join.inputs)
    keeps_left, keeps_right = join.keeps_unmatched
    how = _HOW_BY_KEPT_SIDES[
        keeps_left and rejected.isdisjoint(right - left), keeps_right and rejected.isdisjoint(left - right)
    ]
    return join if how == join.how else replace(join, how=how)


def _rejected_below(node: n.Node, rejected: Set[str]) -> Iterator[tuple[int, str]]:
    """Yields the position of an input with each of its columns in which a null keeps a row from the result."""
    if node.observes_rows:
        return
    for column in rejected:
        yield from columns_below(node, column)
    if isinstance(node, n.Filter) and not node.lenient:
        yield from ((0, column) for column in node.condition.rejects_nulls_in(node.schema))
    if isinstance(node, n.Join) and not node.nulls_equal:
        for side, keys in enumerate(node.keys):
            if not node.keeps_unmatched[side]:
                yield from ((side, key) for key in keys)
