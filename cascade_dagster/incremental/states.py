"""Splits a node that reduces its rows in two: a partial step, whose states are cached by file, and a final one."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from cascade_dagster.columns.keys import equal_means_identical
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.counts import Count
from cascade_dagster.logical.nodes.properties import ROW_BY_ROW
from cascade_dagster.physical.strategies.aggregates import state_schema

_MAX_TOP_N_ROWS = 250_000  # Each fragment holds this many.


@n.node
class PartialTopN(n.Sort):
    """The best rows of some files. The best rows of all the files are among those of the parts."""

    on_change = ROW_BY_ROW


def has_states(node: n.Node) -> bool:
    if isinstance(node, n.Sort):
        return node.limit is not None and node.limit <= _MAX_TOP_N_ROWS
    return node.on_change.merges_states


def _is_invertible(node: n.Aggregate) -> bool:
    """Whether all its states are exact sums. Taking a term out of a sum of floats does not undo adding it."""
    if node.needs_whole_groups or not node.steps or any(steps.distinct for steps in node.steps.values()):
        return False
    merges = [merge for steps in node.steps.values() for merge in steps.merge or ()]
    schema = state_schema(node)
    are_sums = all(merge.meta.eq(pl.col(merge.meta.output_name()).sum()) for merge in merges)
    types = (dtype for name, dtype in schema.items() if name not in node.keys)
    are_exact = all(dtype in (pl.Int64, pl.Int128, pl.Decimal) for dtype in types)
    return are_sums and are_exact and all(equal_means_identical(schema[key]) for key in node.keys)


def _row_count(node: n.Aggregate) -> str | None:
    counts = (name for name, total in node.aggregations.items() if isinstance(total, Count) and total.column is None)
    return next(counts, None)


def with_row_count(node: n.Node) -> n.Node:
    """Lets a grouping from whose states rows could be subtracted count its rows, which tells when a group is gone."""
    if isinstance(node, n.Aggregate) and _is_invertible(node) and not _row_count(node):
        return replace(node, aggregations={**node.aggregations, hidden("rows"): Count(None)})
    return node


def row_count_state(partial_step: n.Node) -> str | None:
    """Returns the state that counts each group's rows, if rows can be subtracted from these states."""
    grouping = partial_step.grouping if isinstance(partial_step, n.Partial) else None
    if not (isinstance(grouping, n.Aggregate) and _is_invertible(grouping)):
        return None
    name = _row_count(grouping)
    return name and grouping.steps[name].finish.meta.output_name()


def partial(node: n.Node) -> n.Node:
    if isinstance(node, n.Sort):
        return PartialTopN(origin=node.origin, inputs=node.inputs, order=node.order, limit=node.limit)
    assert isinstance(node, n.Aggregate | n.Unique)
    return n.Partial(origin=node.origin, inputs=node.inputs, grouping=node, columns=state_schema(node))


def final(node: n.Node, states: n.Node) -> n.Node:
    if isinstance(node, n.Sort):
        return replace(node, inputs=(states,))
    assert isinstance(node, n.Aggregate | n.Unique)
    return n.Final(origin=node.origin, inputs=(states,), grouping=node)


def merged(partial_step: n.Node, states: n.Node) -> n.Node:
    """Returns a plan that merges the states into fewer."""
    if isinstance(partial_step, n.Partial):
        return replace(partial_step, inputs=(states,), is_on_trial=False, from_states=True)
    return replace(partial_step, inputs=(states,))
