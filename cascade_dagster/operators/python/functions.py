"""The operators that call the user's Python on each row, or on each batch."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field
from functools import partial
from itertools import chain, repeat
from operator import length_hint
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import (
    Batches,
    Schema,
    Size,
    compacted,
    concat,
    contains,
    has_objects,
    slices,
    typical_width,
)
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.tables import as_frame, as_pandas
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.logical.nodes import CallPolicy, Trap, node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.python.call_keys import row_keys
from cascade_dagster.operators.python.call_logs import CALL, ERROR, CallLog
from cascade_dagster.operators.python.calls import (
    KEEP,
    PYTHON_BYTES,
    Caller,
    Values,
    trap_message,
    user_error,
    with_hooks,
)
from cascade_dagster.operators.python.compiled_calls import CompiledCaller
from cascade_dagster.operators.python.invoking import STARTED_AHEAD, Invoker, is_the_rows_fault
from cascade_dagster.operators.python.remembering import MAX_WINDOW_ROWS, StageCalls, Window, claim_unit
from cascade_dagster.operators.rowwise import Observing, row_position
from cascade_dagster.operators.spill import chunks, unpinned
from cascade_dagster.operators.tasks import Task
from cascade_dagster.store.call_files import Array
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS
from cascade_dagster.user_code.objects.tokens import has_pickles
from cascade_dagster.user_code.objects.values import MisfitError, to_series

PYTHON_VALUES = Reservation(fixed=12 * PYTHON_BYTES)
_FIRST_TRICKLED_ROWS = 16
_MIN_ROWS_PER_CLAIM_OF_BATCHES = 4096  # Without `batch_rows`, the function still expects large batches.

CallRows = Callable[[pl.DataFrame, Callable[[int], str], CallLog], Batches]
"""Calls the function for some rows of arguments, given a way to describe each row for an error."""


@node
class Calling(Observing):
    """One that `trickles` starts with a few rows at a time, since what follows may soon have enough."""

    function: str = field(metadata=DECIDES_NO_ROWS)
    """Its key in the run's code. The digest of the stage covers the function itself."""
    args: Keys
    declares: Schema
    trap: Trap | None
    call_policy: CallPolicy
    trickles: bool

    @property
    def calls_python(self) -> bool:
        return not self.call_policy.is_compiled

    def reservation(self, budget: Budget) -> Reservation:
        return PYTHON_VALUES

    def _input_slices(self, task: Task, max_bytes: float) -> Batches:
        max_rows = _FIRST_TRICKLED_ROWS if self.trickles else sys.maxsize
        for batch in task.input(self):
            for rows in slices(batch, max_bytes):
                while rows.height > max_rows:
                    yield rows.head(max_rows)
                    rows, max_rows = rows.slice(max_rows), 2 * max_rows
                yield rows

    def _windows(self, task: Task) -> Batches:
        """Every window is looked up in all the remembered calls, so small batches are joined."""
        if self.function not in task.run.call_tables:
            return self._input_slices(task, PYTHON_BYTES)
        joined = (chunk for chunk, _ in chunks(task, task.input(self), task.batch_bytes))
        return chain.from_iterable(chunk.iter_slices(MAX_WINDOW_ROWS) for chunk in joined)

    def _call_by_window(self, task: Task, calls: StageCalls, call_rows: CallRows) -> Batches:
        rows_before = 0
        for rows in self._windows(task):
            window = Window(
                size=rows.height,
                keys=partial(self._keys, rows),
                call=partial(self._call_some, task, call_rows, rows, rows_before),
                on_effects=partial(self._trap_failed, task, rows),
            )
            for results in calls.results(window):
                yield self._output(rows, results, (results if self.declares else results.filter(KEEP))[CALL])
            rows_before += rows.height

    def _keys(self, rows: pl.DataFrame) -> tuple[Array, bool]:
        arguments = self._arguments(rows)
        return row_keys(arguments, rows.height), has_pickles(arguments)

    def _arguments(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The columns are named by position, since a function may be given one twice."""
        return pl.DataFrame({str(position): rows[name] for position, name in enumerate(self.args)})

    def _call_some(
        self,
        task: Task,
        call_rows: CallRows,
        rows: pl.DataFrame,
        rows_before: int,
        positions: Array | None,
        log: CallLog,
    ) -> Batches:
        def describe_row(call: int) -> str:
            return row_position(task, self, rows_before + (call if positions is None else int(positions[call])))

        self._report_progress(task, rows_before + (0 if positions is None else int(positions[0])))
        return call_rows(rows if positions is None else rows[positions], describe_row, log)

    def _trap_failed(self, task: Task, rows: pl.DataFrame, effects: pl.DataFrame) -> None:
        failed = effects.drop_nulls(ERROR)
        if failed.height and self.trap:
            task.trap(self, self.trap, rows[failed[CALL]], failed[ERROR])

    def _report_progress(self, task: Task, rows_done: int) -> None:
        meter = task.meter(self)
        task.heartbeat.waiting = lambda: 1 - rows_done / max(meter.rows_in, 1)

    def _output(self, rows: pl.DataFrame, results: pl.DataFrame, input_rows: pl.Series | None = None) -> pl.DataFrame:
        """Returns the selected columns: results where they are declared, else those of each result's input row."""

        def column(name: str) -> pl.Series:
            if name in self.declares:
                return results[name]
            return rows[name] if input_rows is None else rows[name].gather(input_rows)

        return pl.DataFrame(list(map(column, self.schema)))


@node
class Each(Calling):
    """It is a filter if it declares nothing."""

    def batches(self, task: Task) -> Batches:
        declares = self.declares or {KEEP: pl.Boolean()}
        call_rows = self._row_caller(task, declares)
        unit = claim_unit(self.call_policy)
        with StageCalls(task, self.function, declares, has_trap=bool(self.trap), claim_unit=unit) as calls:
            yield from self._call_by_window(task, calls, call_rows)

    def _row_caller(self, task: Task, declares: Schema) -> CallRows:
        function = task.code.functions[self.function]
        if self.call_policy.is_compiled:
            return partial(CompiledCaller(task, function, declares, has_trap=bool(self.trap)).call_rows, self.args)
        caller = Caller(
            task,
            self,
            function,
            declares,
            self.call_policy,
            has_trap=bool(self.trap),
            has_mutable_arguments=any(self.inputs[0].schema[name].is_nested() for name in self.args),
        )

        def call_rows(rows: pl.DataFrame, describe_row: Callable[[int], str], log: CallLog) -> Batches:
            parts = map(partial(self._as_calls, task, caller.values), slices(rows, PYTHON_BYTES))
            return caller.call(chain.from_iterable(parts), describe_row, log)

        return call_rows

    def _as_calls(self, task: Task, values: Values, rows: pl.DataFrame) -> Iterable[Sequence[Any]]:
        """Returns each row's arguments. The heartbeat sees how many have been taken, at no cost to the calls."""
        columns = [iter(values.of(rows[name])) for name in self.args] or [repeat((), rows.height)]
        meter, waiting_before = task.meter(self), task.heartbeat.waiting
        task.heartbeat.waiting = lambda: (
            waiting_before() - (rows.height - length_hint(columns[0])) / max(meter.rows_in, 1)
        )
        return zip(*columns, strict=True) if self.args else columns[0]


class _ShapeError(MisfitError):
    """Halving the batch would find no row to blame."""


@node
class EachBatch(Calling):
    format: str
    row_for_row: bool
    batch_rows: int | None

    @property
    def _batches_held(self) -> int:
        return 1 if self.call_policy.concurrency is None else 1 + STARTED_AHEAD * self.call_policy.concurrency

    def reservation(self, budget: Budget) -> Reservation:
        held_bytes = 2 * self._batches_held * (self.batch_rows or 0) * typical_width(self.inputs[0].schema)
        return Reservation(fixed=PYTHON_VALUES.fixed + min(held_bytes, budget.shared_limit))

    def batches(self, task: Task) -> Batches:
        return self._remembered(task) if self.function in task.run.call_tables else self._streamed(task)

    def _streamed(self, task: Task) -> Batches:
        def trap(first_row: int, row: pl.DataFrame, error: Exception) -> None:
            assert self.trap is not None
            task.trap(self, self.trap, row, [trap_message(error)])

        caller = _BatchCaller(task, self, partial(row_position, task, self), trap)
        with with_hooks(task, task.code.functions[self.function]):
            for first_row, batch, results in caller.call(self._input_batches(task)):
                self._report_progress(task, first_row + batch.height)
                yield self._output(batch, results)

    def _input_batches(self, task: Task) -> Batches:
        size = self.batch_rows
        if not size:
            yield from self._input_slices(task, task.batch_bytes / self._batches_held)
            return
        pending: list[pl.DataFrame] = []
        pending_rows = 0
        for rows in task.input(self):
            pending.append(unpinned(rows, Size.of(rows)) if rows.height < size else rows)
            pending_rows += rows.height
            if pending_rows >= size:
                rows = pl.concat(pending)
                pending_rows %= size
                yield from (batch.rechunk() for batch in rows.head(rows.height - pending_rows).iter_slices(size))
                pending = [rows.tail(pending_rows)]
        if pending_rows:
            yield pl.concat(pending, rechunk=True)

    def _remembered(self, task: Task) -> Batches:
        rows_per_call = self.batch_rows or _MIN_ROWS_PER_CLAIM_OF_BATCHES
        unit = rows_per_call * self._batches_held
        with StageCalls(task, self.function, self.declares, has_trap=bool(self.trap), claim_unit=unit) as calls:
            yield from self._call_by_window(task, calls, partial(self._call_rows, task))

    def _call_rows(self, task: Task, rows: pl.DataFrame, describe_row: Callable[[int], str], log: CallLog) -> Batches:
        def note_error(first_row: int, row: pl.DataFrame, error: Exception) -> None:
            log.errors[first_row] = trap_message(error)

        if self.batch_rows:
            batches = list(rows.iter_slices(self.batch_rows))
        else:
            batches = list(slices(rows, task.batch_bytes / self._batches_held))
        caller = _BatchCaller(task, self, describe_row, note_error)
        try:
            for first_row, batch, results in caller.call(log.numbered(map(pl.DataFrame.rechunk, batches))):
                positions = np.arange(first_row, first_row + batch.height, dtype=np.uint32)
                yield pl.DataFrame([pl.Series(CALL, positions), *results])
                log.finished_calls = first_row + batch.height
        finally:
            log.share_counts([batch.height for batch in batches])


class _BatchCaller:
    """Calls a function on batches. With a trap, it halves a batch that fails until single rows fail."""

    def __init__(
        self,
        task: Task,
        operator: EachBatch,
        describe_row: Callable[[int], str],
        on_failed_row: Callable[[int, pl.DataFrame, Exception], None],
    ) -> None:
        self._operator = operator
        self._describe_row = describe_row
        self._on_failed_row = on_failed_row
        self._function = task.code.functions[operator.function]
        self._values = Values(task)
        policy = operator.call_policy
        self._invoker = Invoker(task, self._call_function, policy, self._declared_columns)
        self._may_stream = not (operator.trap or policy.retries or policy.concurrency)

    def call(self, batches: Iterable[pl.DataFrame]) -> Iterator[tuple[int, pl.DataFrame, pl.DataFrame]]:
        """Yields results, each with its batch and the position of that batch's first row."""
        return self._call(batches, self._invoker.retries, 0)

    def _call(
        self, batches: Iterable[pl.DataFrame], retries: int, first_row: int
    ) -> Iterator[tuple[int, pl.DataFrame, pl.DataFrame]]:
        started = deque[pl.DataFrame]()  # An `async` function is given several before the first is done.

        def arguments() -> Iterator[tuple[pl.DataFrame]]:
            for batch in batches:
                started.append(batch)
                yield (batch,)

        for outcome in self._invoker.outcomes(arguments(), retries):
            batch, must_halve = started.popleft(), False
            try:
                for results in self._checked(batch, self._invoker.streamed(batch) if self._may_stream else outcome()):
                    yield first_row, batch, results
            except Exception as error:
                if not (self._operator.trap and is_the_rows_fault(error)) or isinstance(error, _ShapeError):
                    position = f"the batch from {self._describe_row(first_row)}"
                    raise user_error(self._function, error, position) from error
                must_halve = batch.height > 1
                if not must_halve:
                    self._on_failed_row(first_row, batch, error)
            if must_halve:
                middle = (batch.height + 1) // 2
                for offset, half in ((0, batch.head(middle)), (middle, batch.slice(middle))):
                    # Only a single row is retried, or each bad row would wait at every halving.
                    yield from self._call([half], self._invoker.retries if half.height == 1 else 0, first_row + offset)
            first_row += batch.height

    def _checked(self, batch: pl.DataFrame, returned: pl.DataFrame | Batches) -> Iterable[pl.DataFrame]:
        results = [returned] if isinstance(returned, pl.DataFrame) else returned
        if not self._operator.row_for_row:
            return results
        whole = concat(list(results), self._operator.declares)
        if whole.height != batch.height:
            raise _ShapeError(f"it gave {whole.height} rows for {batch.height}; that needs output='results'")
        return [whole]

    def _call_function(self, batch: pl.DataFrame) -> Any:
        """Objects are decoded for pandas. Polars and Arrow carry them encoded."""
        arguments, batch_format = batch.select(self._operator.args), self._operator.format
        if batch_format != "pandas":
            return self._function(arguments if batch_format == "polars" else arguments.to_arrow())
        objects = {column.name: self._values.of(column) for column in arguments if has_objects(column.dtype)}
        return self._function(as_pandas(arguments).assign(**objects))

    def _declared_columns(self, table: Any) -> pl.DataFrame:
        declares = self._operator.declares
        objects = {}
        if type(table).__module__.startswith("pandas") and hasattr(table, "columns"):
            for name, dtype in declares.items():
                if has_objects(dtype) and name in table:
                    objects[name] = to_series(name, list(map(self._values.fitter(dtype), table[name])), dtype)
            table = table.drop(columns=list(objects))
        columns = as_frame(table).to_dict() | objects
        if columns.keys() != declares.keys():
            raise _ShapeError(f"it gave the columns {list(columns)}, but {list(declares)} are declared")
        return pl.DataFrame([_detached(_fitted(columns[name], dtype)) for name, dtype in declares.items()])


def _detached(column: pl.Series) -> pl.Series:
    """A column of numbers may be a view of the function's own array, which it may fill again for the next batch."""
    may_be_view = contains(column.dtype, lambda leaf: leaf.is_numeric() or leaf.is_temporal())
    return compacted(column.to_frame()).to_series() if may_be_view else column


def _family(dtype: pl.DataType) -> object:
    if dtype.is_numeric():
        return "number"
    return "text" if dtype in (pl.String, pl.Categorical, pl.Enum) else type(dtype)


def _has_time_zone(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone is not None


def _fitted(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Returns the column in its declared type, if that is of the same family and changes no value."""
    if column.dtype == dtype:
        return column
    if column.null_count() == len(column):
        return pl.Series(column.name, dtype=dtype).clear(len(column))
    is_related = _family(column.dtype) == _family(dtype) or (dtype == pl.Date and column.dtype == pl.Datetime)
    if is_related and _has_time_zone(column.dtype) == _has_time_zone(dtype):
        try:
            cast = column.cast(dtype)
            only_rounds = dtype.is_float() and column.dtype.is_float() and cast.is_finite().equals(column.is_finite())
            if only_rounds or cast.cast(column.dtype).equals(column):
                return cast
        except LIBRARY_ERRORS:
            pass
    raise MisfitError(f"column {column.name!r} came as {column.dtype}, with values that do not fit {dtype}")
