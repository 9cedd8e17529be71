"""Shares out the room that a task has for broadcast sides among the joins of its pipeline.

Joins are planned from the bottom up. Without a look ahead the first would take the room, and a later one would have to
shuffle rows that the first has made wider.
"""

from __future__ import annotations

from collections.abc import Mapping

from cascade_dagster.columns.frames import Size
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, use_counts
from cascade_dagster.operators.budget import SMALL, Budget
from cascade_dagster.operators.join.joins import broadcast_bytes
from cascade_dagster.physical.statistics import Statistics

_TINY_SIDES_SHARE = 0.25


def room_for_tiny_sides(budget: Budget) -> float:
    """Returns the bytes, beyond the budget's `shared_limit`, that only tiny sides may take."""
    return _TINY_SIDES_SHARE * budget.shared_limit


def is_tiny(size: Size, budget: Budget) -> bool:
    return size.working <= SMALL and broadcast_bytes(size) <= room_for_tiny_sides(budget)


def wanted_by_later_joins(roots: Roots, statistics: Statistics, budget: Budget) -> Mapping[n.Node, float]:
    """Returns for a join the bytes that the next ones need, to broadcast whole tables to all of its rows."""
    nodes, uses = inputs_first(roots.values()), use_counts(roots)
    source_bytes: dict[n.Node, float] = {}
    whole_tables: dict[n.Node, Size] = {}
    for node in nodes:
        if not node.inputs:
            whole_tables[node] = statistics.sources[node].size
            source_bytes[node] = whole_tables[node].bytes
            continue
        if isinstance(node, n.Projection) and node.inputs[0] in whole_tables:
            whole_tables[node] = whole_tables[node.inputs[0]]
        source_bytes[node] = max(source_bytes[child] for child in node.inputs)

    wanted: dict[n.Node, float] = {}
    for node in reversed(nodes):
        later_bytes = wanted.get(node, 0) if uses[node] == 1 else 0
        if isinstance(node, n.Projection):
            wanted[node.inputs[0]] = later_bytes
        elif isinstance(node, n.Join) and node.strategy == "auto" and node.how in ("inner", "left"):
            probe, build = node.inputs
            if node.how == "inner" and source_bytes[probe] < source_bytes[build]:
                probe, build = build, probe
            if build in whole_tables:
                needed = 0 if is_tiny(whole_tables[build], budget) else broadcast_bytes(whole_tables[build])
                wanted[probe] = later_bytes + needed if later_bytes + needed <= budget.shared_limit else 0
    return {node: later_bytes for node, later_bytes in wanted.items() if uses[node] == 1}
