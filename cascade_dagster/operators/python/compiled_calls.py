"""Calls a `numba.njit` function for many rows or groups at once, and turns its results into checked columns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Batches, Schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import shown
from cascade_dagster.operators.python.call_logs import CALL, CallLog
from cascade_dagster.operators.python.calls import KEEP, trap_message, user_error
from cascade_dagster.operators.python.invoking import is_the_rows_fault
from cascade_dagster.operators.tasks import Task
from cascade_dagster.store.call_files import Array
from cascade_dagster.user_code.identity import Scrutiny, identify
from cascade_dagster.user_code.jitted import reads_first_argument
from cascade_dagster.user_code.objects.values import MisfitError

if TYPE_CHECKING:
    from cascade_dagster.operators.python.compiled_loops import Loop

_NARROW_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32)
_NUMBERS = (*_NARROW_INTEGERS, pl.Int64, pl.UInt64, pl.Float32, pl.Float64)
_NUMBA_HAS = (*_NUMBERS, pl.Boolean, pl.Date, pl.Datetime, pl.Duration)
_MAX_FUNCTIONS_KEPT = 64
_compiling = threading.Lock()


class Groups(NamedTuple):
    """One input's rows, and the range of them that each call gets."""

    rows: pl.DataFrame
    keys: Keys
    starts: Array
    stops: Array


@lru_cache(_MAX_FUNCTIONS_KEPT)
def _loops_of(digest: str) -> dict[object, Loop]:
    """A process compiles a function once for each set of types, however many tasks and runs call it."""
    return {}


class CompiledCaller:
    """A filter `declares` only `KEEP`."""

    def __init__(self, task: Task, function: Any, declares: Schema, *, has_trap: bool) -> None:
        self._function, self._declares, self._has_trap = function, declares, has_trap

        def loops() -> dict[object, Loop]:
            identity = identify(function, Scrutiny.FULL)
            return {} if identity.unknown else _loops_of(identity.code)

        self._loops = task.state.load(("compiled", id(function)), loops)[0]

    def call_rows(self, args: Keys, rows: pl.DataFrame, describe_call: Callable[[int], str], log: CallLog) -> Batches:
        from cascade_dagster.operators.python.compiled_loops import type_of_value

        columns = [_as_array(_widened(rows[name])) for name in args]
        yield from self._call(tuple(map(type_of_value, columns)), columns, rows.height, describe_call, log)

    def call_groups(
        self, keys: pl.DataFrame, inputs: Sequence[Groups], describe_call: Callable[[int], str], log: CallLog
    ) -> Batches:
        """Keys of any type can make the groups, so long as the function does not look at them."""
        from cascade_dagster.operators.python.compiled_loops import type_of_group, type_of_tuple, type_of_value

        if reads_first_argument(self._function):
            columns = [_as_array(_widened(column)) for column in keys]
            argument_types = [type_of_value(columns[0]) if len(columns) == 1 else type_of_tuple(columns)]
        else:
            columns, argument_types = [], [type_of_value(None)]
        for groups in inputs:
            given = (column for column in groups.rows if column.dtype in _NUMBA_HAS or column.name not in groups.keys)
            arrays = {column.name: _as_array(column) for column in given}
            argument_types.append(type_of_group(arrays))
            columns += [groups.starts, groups.stops, *arrays.values()]
        yield from self._call(tuple(argument_types), columns, len(inputs[0].starts), describe_call, log)

    def _loop(self, argument_types: tuple[Any, ...]) -> Loop:
        from cascade_dagster.operators.python.compiled_loops import Loop

        key = (argument_types, tuple(self._declares))
        with _compiling:
            if key not in self._loops:
                self._loops[key] = Loop(self._function, argument_types, list(self._declares))
            return self._loops[key]

    def _call(
        self,
        argument_types: tuple[Any, ...],
        inputs: Sequence[Array],
        count: int,
        describe_call: Callable[[int], str],
        log: CallLog,
    ) -> Batches:
        errors: dict[int, Exception] = {}
        returned = self._loop(argument_types).run(inputs, count, errors, stops_at_error=not self._has_trap)
        columns = [pl.Series(CALL, np.arange(count, dtype=np.uint32))]
        for (name, dtype), (values, is_present) in zip(self._declares.items(), returned, strict=True):
            if name == KEEP:
                columns.append(pl.Series(KEEP, values.astype(np.bool_) & is_present))
            else:
                columns.append(_declared_column(name, dtype, values, is_present, errors))
        results = pl.DataFrame(columns)
        for position, error in sorted(errors.items()):
            if not (self._has_trap and is_the_rows_fault(error)):
                log.finished_calls, log.rescued_results = position, results.head(position)
                raise user_error(self._function, error, describe_call(position)) from error
            log.errors[position] = trap_message(error)
        yield results.filter(~pl.col(CALL).is_in(list(errors))) if errors else results
        log.finished_calls = count


def _widened(column: pl.Series) -> pl.Series:
    """Single values are as wide as they can be, since remembered calls go by a value and not by its column's type."""
    if column.dtype in _NARROW_INTEGERS:
        return column.cast(pl.Int64)
    return column.cast(pl.Float64) if column.dtype.is_float() else column


def _as_array(column: pl.Series) -> Array:
    """Returns a copy, which the function is free to change."""
    if column.dtype not in _NUMBA_HAS:
        raise CascadeError(
            f"a compiled function cannot take the column {shown(column.name)!r}, since Numba has no {column.dtype}; "
            "leave the column out, cast it to a number, or remove numba.njit"
        )
    if column.has_nulls():
        raise CascadeError(
            f"a compiled function cannot take the nulls in the column {shown(column.name)!r}; "
            "use fill_null() or drop_nulls() first, leave the column out, or remove numba.njit"
        )
    return np.ascontiguousarray(column.to_numpy(writable=True))


def _declared_column(
    name: str, dtype: pl.DataType, values: Array, is_present: Array, errors: dict[int, Exception]
) -> pl.Series:
    """Converts results to their declared type. A call whose result it cannot hold exactly is added to the `errors`."""
    if values.dtype.kind in "mM":
        is_present = is_present & ~np.isnat(values)
    if not is_present.any():
        return pl.Series(name, dtype=dtype).clear(len(values))
    if not _may_hold(dtype, values.dtype):
        raise CascadeError(f"column {name!r}: the function gives {values.dtype}, which does not fit {dtype}")
    column, fits = _converted(values, dtype)
    for position in np.flatnonzero(is_present & ~fits).tolist():
        message = f"column {name!r}: a value of type {values.dtype} does not fit {dtype}: it cannot be held exactly"
        errors.setdefault(position, MisfitError(message))
    return (column if is_present.all() else column.set(pl.Series(~is_present), None)).alias(name)


def _may_hold(dtype: pl.DataType, returned: np.dtype[Any]) -> bool:
    match returned.kind:
        case "i" | "u":
            return dtype.is_numeric()
        case "f":
            return dtype.is_float()
        case "M":
            return dtype in (pl.Date, pl.Datetime)
        case "m":
            return dtype == pl.Duration
    return dtype == pl.Boolean


def _converted(values: Array, dtype: Any) -> tuple[pl.Series, Array]:
    """Returns the values in the type, and whether each has come through whole. Only a float may be rounded."""
    if dtype.is_temporal():
        unit = "D" if dtype == pl.Date else dtype.time_unit
        ticks = values.astype(f"{values.dtype.kind}8[{unit}]")
        column = pl.Series(ticks.view(np.int64)).cast(dtype, strict=False)
        return column, (ticks.astype(values.dtype) == values) & column.is_not_null().to_numpy()
    returned = pl.Series(values)
    if returned.dtype == dtype:
        return returned, np.ones(len(values), np.bool_)
    column = returned.cast(dtype, strict=False)
    if returned.dtype.is_float():
        return column, (column.is_finite() == returned.is_finite()).to_numpy()
    return column, column.cast(returned.dtype, strict=False).eq_missing(returned).to_numpy()
