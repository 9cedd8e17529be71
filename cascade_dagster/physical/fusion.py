"""Chooses the scans that a task hands to Polars as one streaming query, with the partial aggregate above them.

For a few groups that is faster than our own operators, since Polars keeps each small batch in the processor's caches
from its decoding to the totals.
"""

from __future__ import annotations

from dataclasses import replace

from cascade_dagster.columns.frames import TEXT, Size, is_flat
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.aggregate.reducing import Combine, Reduce
from cascade_dagster.operators.budget import SMALL, Budget, Reservation
from cascade_dagster.operators.fused import QUERY_SHARE, STATE_SHARE, Fused
from cascade_dagster.operators.scan.reading import ReadFiles, first_read
from cascade_dagster.operators.tasks import Operator, substituted
from cascade_dagster.operators.write.writing import WRITER
from cascade_dagster.physical.nodes import undivided

_MIN_FUSED_BYTES = SMALL  # Smaller sources are fast enough batch by batch, where each operator can report its rows.
_MAX_LITERAL_BYTES = 256
_AFTER_PARTIAL_AGGREGATE = (Reservation(factor=5), WRITER)  # What follows one in its task.
_SHARES_ABOVE_A_QUERY = 3


def can_fuse(node: n.Node) -> bool:
    """Returns whether Polars' own way of running the node is known to give our rows, in memory that can be told."""
    is_bounded = all(formula.is_bounded and formula.longest_text < _MAX_LITERAL_BYTES for formula in node.formulas)
    if node.observes_rows or not is_flat(node.schema) or not is_bounded:
        return False
    match node:
        case n.Filter() | n.Compute():
            return not _works_on_text(node)
        case n.Aggregate():
            return not any(steps.ordered for steps in node.steps.values())
        case n.Unique():
            return not node.order
    return False


def _works_on_text(node: n.Filter | n.Compute) -> bool:
    """Returns whether it may need memory in proportion to a text's length, which no footer bounds."""
    schema = node.inputs[0].schema
    reads_text = any(schema[name] in TEXT for formula in node.formulas if not formula.column for name in formula.reads)
    if isinstance(node, n.Filter):
        return reads_text and not node.condition.cannot_raise(schema)
    return reads_text or any(name not in node.passes for name, dtype in node.schema.items() if dtype in TEXT)


def is_large_plain_scan(operator: Operator) -> bool:
    """Returns whether the operator's rows come from a large scan, through nothing but what one query can do."""
    while operator.can_fuse and operator.inputs and not isinstance(operator, Combine):
        operator = operator.inputs[0]
    return isinstance(operator, ReadFiles) and operator.can_fuse and operator.size.bytes >= _MIN_FUSED_BYTES


def fused(pipeline: Operator) -> Operator:
    """Returns the pipeline with each partial aggregate that gains from it wrapped as one query."""

    def fuse(top: Operator) -> Operator | None:
        if isinstance(top, Reduce) and (query := _as_query(top.inputs[0])):
            return replace(top, inputs=(query,), shares=_SHARES_ABOVE_A_QUERY)
        return _as_query(top)

    return substituted(pipeline, fuse)


def _as_query(top: Operator) -> Fused | None:
    if isinstance(top, Fused):
        return top
    if isinstance(top, Combine) and top.can_fuse and is_large_plain_scan(top.inputs[0]):
        return Fused(tag=top.tag.but("one query"), schema=top.schema, inputs=(top,))
    return None


def in_one_task(combine: Operator, states: Size, budget: Budget) -> Operator | None:
    """Returns the partial aggregate as one task, if it can keep all its states. Polars then has the whole machine."""
    query = _as_query(combine) if budget.is_one_machine else None
    if query is None:
        return None
    available = query.room_with(budget.memory_limit([*query.reservations(budget), *_AFTER_PARTIAL_AGGREGATE], 1))
    if states.working > available * STATE_SHARE:
        return None
    if max(query.cost(split.size) for split in first_read(combine).parts) > available * QUERY_SHARE:
        return None
    return undivided(combine)
