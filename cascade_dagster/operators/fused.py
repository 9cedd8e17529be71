"""Runs operators as one Polars streaming query. If that fails or outgrows its memory, they run one by one instead.

So an error is always raised by its own operator, with its pipe stage, and whatever does not fit is spilled.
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
from cascade_dagster.operators.join.joins import CoGroup
from cascade_dagster.operators.polars_queries import AdaptiveState, PolarsQuery
from cascade_dagster.operators.scan.reading import first_read, with_parts
from cascade_dagster.operators.tasks import Operator, Part, Task

QUERY_SHARE = 0.8
"""The part of the operator's memory that one query may take."""
STATE_SHARE = 0.15
"""The part of the operator's memory that the aggregate states of earlier queries may take."""

_KEY_BYTES = 32  # Polars holds a key in its buffer, its table and its result.
_MAX_MEMORY_LIMIT = 48 * MIB
_FILTERING_FACTOR = 3
_AGGREGATING_FACTOR = 12  # The more rows a partial aggregate gets at once, the fewer it leaves.
_MAX_INPUT_GROWTH = 32  # from one query to the next
_MIN_ROWS_PER_BROADCAST_ROW = 4
_MIN_PROCESS_BYTES_FOR_LONG_SCANS = 256 * MIB  # In a long scan, Polars reads far ahead.


@node
class Fused(Operator):
    """With `room`, its whole input is one query, during which the process may grow by that many bytes.

    Otherwise its input is row-wise, and runs as a series of queries, each over as many splits as the task's memory
    allows. The first is sized by the worst case, and each later one by what the one before needed.
    """

    room: float | None = None

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def _combine(self) -> Combine | None:
        """The partial aggregate in which its queries end, if they do."""
        top = self.inputs[0]
        return top if isinstance(top, Combine) else None

    @property
    def _factor(self) -> int:
        return _AGGREGATING_FACTOR if self._combine else _FILTERING_FACTOR

    def reservations(self, budget: Budget) -> list[Reservation]:
        below = self.inputs[0].reservations(budget)
        if self.room:
            return below
        # It runs either the query or the operators, never both at once.
        factor = max(self._factor, sum(reservation.factor for reservation in below))
        return [Reservation(factor, _MAX_MEMORY_LIMIT, sum(reservation.fixed for reservation in below))]

    def cost(self, size: Size) -> float:
        """Returns the most memory that a query of these source rows takes, if it repeats neither text nor rows."""
        return size.bytes + size.rows * self._bytes_added_per_row if self._combine else 2 * size.bytes

    @cached_property
    def _bytes_added_per_row(self) -> int:
        keys = self._combine.reducer.keys if self._combine else ()
        return sum(operator.added_bytes for operator in self.tree()) + _KEY_BYTES * len(keys)

    def room_with(self, memory_limit: float) -> float:
        """Returns the bytes that it has reserved under this limit."""
        return self._factor * min(memory_limit, _MAX_MEMORY_LIMIT)

    def batches(self, task: Task) -> Batches:
        if self.room:
            return self._in_one_query(task, self.room)
        results = self._in_several_queries(task)
        if self._combine:
            return _merged(task, self._combine, results, self.room_with(task.memory_limit) * STATE_SHARE)
        return results

    def _in_one_query(self, task: Task, room: float) -> Batches:
        top, adaptive = self.inputs[0], AdaptiveState()
        if any(isinstance(operator, CoGroup) for operator in top.tree()):
            # Above a join, a shortcut would fail only when most of the work is done.
            adaptive.ruled_out.update(top.inputs[0].schema)
        rows = PolarsQuery(task, self, top, room, adaptive, is_alone=True).result()
        if rows is None:
            yield from self._unfused(task, top)
        else:
            yield rows

    def _unfused(self, task: Task, pipeline: Operator) -> Batches:
        task.meter(self).unfused += 1
        return task.pull(pipeline)

    def _costs_within(self, parts: Sequence[Part], limit: float) -> list[float]:
        """Returns the running total of the parts' costs, for as many parts as fit in the limit."""
        return list(takewhile(lambda total: total <= limit, accumulate(self.cost(part.size) for part in parts)))

    def _in_several_queries(self, task: Task) -> Batches:
        """`limit` is the worst-case cost that the next query may have. It adapts, but never exceeds `max_limit`."""
        top, pending = self.inputs[0], list(first_read(self).parts)
        adaptive, _ = task.cached((self.tag, task.assignment.stage), AdaptiveState, size=1)
        room = self.room_with(task.memory_limit)
        safe_limit = room * QUERY_SHARE
        max_limit = math.inf if task.assignment.process_bytes > _MIN_PROCESS_BYTES_FOR_LONG_SCANS else safe_limit
        limit = min(max_limit, max(safe_limit, adaptive.limit))
        broadcast_rows = 0 if self._combine else sum(operator.broadcast_rows for operator in self.tree())
        is_first = True
        while pending:
            costs = self._costs_within(pending, limit)
            count = max(len(costs), 1)
            pipeline = with_parts(top, pending[:count])
            # Where the result is large, few rows fit a query, and it would spend its time on building hash tables.
            has_few_rows = first_read(pipeline).size.rows < _MIN_ROWS_PER_BROADCAST_ROW * broadcast_rows
            if has_few_rows and not is_first and len(costs) < len(pending):
                yield from task.pull(with_parts(top, pending))
                return
            is_first = False
            if not costs:  # Even one split is too large for a query.
                yield from task.pull(pipeline)
                del pending[0]
                continue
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
