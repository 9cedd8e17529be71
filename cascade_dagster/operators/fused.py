"""Runs a scan and its partial aggregate as one Polars streaming query.

If that fails or outgrows its memory, the operators run one by one instead. So an error is always raised by its own
operator, with its pipe stage, and whatever does not fit is spilled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, takewhile

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Size
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.aggregate.reducing import Combine
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.polars_queries import AdaptiveState, PolarsQuery
from cascade_dagster.operators.scan.reading import first_read, with_parts
from cascade_dagster.operators.tasks import Operator, Part, Task

QUERY_SHARE = 0.8
"""The part of the operator's memory that one query may take."""
STATE_SHARE = 0.15
"""The part of the operator's memory that the aggregate states of earlier queries may take."""

_KEY_BYTES = 32  # Polars holds a key in its buffer, its table and its result.
_MAX_MEMORY_LIMIT = 48 * MIB
_MEMORY_FACTOR = 12  # The more rows a partial aggregate gets at once, the fewer it leaves.
_MAX_INPUT_GROWTH = 32  # from one query to the next
_MIN_PROCESS_BYTES_FOR_LONG_SCANS = 256 * MIB  # In a long scan, Polars reads far ahead.


@node
class Fused(Operator):
    """Its input runs as a series of queries, each over as many splits as the task's memory allows.

    The first is sized by the worst case, and each later one by what the one before needed.
    """

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def _combine(self) -> Combine:
        (combine,) = self.inputs
        assert isinstance(combine, Combine)
        return combine

    def reservations(self, budget: Budget) -> list[Reservation]:
        below = self.inputs[0].reservations(budget)
        # It runs either the query or the operators, never both at once.
        factor = max(_MEMORY_FACTOR, sum(reservation.factor for reservation in below))
        return [Reservation(factor, _MAX_MEMORY_LIMIT, sum(reservation.fixed for reservation in below))]

    def cost(self, size: Size) -> float:
        """Returns the most memory that a query of these source rows takes, if it repeats no text."""
        return size.bytes + size.rows * self._bytes_added_per_row

    @cached_property
    def _bytes_added_per_row(self) -> int:
        keys = self._combine.reducer.keys
        return sum(operator.added_bytes for operator in self.tree()) + _KEY_BYTES * len(keys)

    def room_with(self, memory_limit: float) -> float:
        """Returns the bytes that it has reserved under this limit."""
        return _MEMORY_FACTOR * min(memory_limit, _MAX_MEMORY_LIMIT)

    def batches(self, task: Task) -> Batches:
        limit = self.room_with(task.memory_limit) * STATE_SHARE
        return _merged(task, self._combine, self._in_several_queries(task), limit)

    def _unfused(self, task: Task, pipeline: Operator) -> Batches:
        task.meter(self).unfused += 1
        return task.pull(pipeline)

    def _costs_within(self, parts: Sequence[Part], limit: float) -> list[float]:
        """Returns the running total of the parts' costs, for as many parts as fit in the limit."""
        return list(takewhile(lambda total: total <= limit, accumulate(self.cost(part.size) for part in parts)))

    def _in_several_queries(self, task: Task) -> Batches:
        """`limit` is the worst-case cost that the next query may have. It adapts, but never exceeds `max_limit`."""
        top, pending = self.inputs[0], list(first_read(self).parts)
        adaptive, _ = task.cached(self, (self.tag, task.assignment.stage), AdaptiveState, size=1)
        room = self.room_with(task.memory_limit)
        safe_limit = room * QUERY_SHARE
        max_limit = math.inf if task.assignment.process_bytes > _MIN_PROCESS_BYTES_FOR_LONG_SCANS else safe_limit
        limit = min(max_limit, max(safe_limit, adaptive.limit))
        while pending:
            costs = self._costs_within(pending, limit)
            count = max(len(costs), 1)
            pipeline = with_parts(top, pending[:count])
            if not costs:  # Even one split is too large for a query.
                yield from task.pull(pipeline)
                del pending[0]
                continue
            assert isinstance(pipeline, Combine)
            query = PolarsQuery(task, self, pipeline, room, adaptive, is_long=costs[-1] > safe_limit)
            rows = query.result()
            if rows is not None:
                growth = min(_MAX_INPUT_GROWTH, safe_limit / max(query.needed_bytes, 1))
                limit = adaptive.limit = min(max_limit, max(costs[-1] * growth, limit * min(growth, 1)))
                yield rows
                del rows
            elif query.is_too_large and count > 1:
                max_limit = limit = adaptive.limit = safe_limit if query.is_long else costs[-1] / 2
                continue  # with fewer of the same splits
            else:
                yield from self._unfused(task, pipeline)
                max_limit = limit = min(limit, safe_limit) / (2 if query.is_too_large else 1)
            del pending[:count]


def _merged(task: Task, combine: Combine, states: Batches, limit: float) -> Batches:
    """Merges the queries' states for as long as they fit in `limit`. Between two queries, their memory is free."""
    held: list[pl.DataFrame] = []
    held_bytes = merged_bytes = 0.0
    for state in states:
        held.append(state)
        held_bytes += Size.of(state).working
        if len(held) > 1 and held_bytes > min(limit, max(4 * merged_bytes, MIB)):
            held = [combine.reducer.merge(pl.concat(held), task)]
            held_bytes = merged_bytes = Size.of(held[0]).working
        if merged_bytes > limit / 1.3 or held_bytes > limit:
            yield from held
            held, held_bytes, merged_bytes = [], 0, 0
    yield from held
