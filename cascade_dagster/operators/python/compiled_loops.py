"""Compiles the loop around a `numba.njit` function. It imports Numba, so only a task with such a function imports it.

The loop gets addresses, not arrays. So it compiles fast, counts no references, and leaks none when a call raises.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.errors import NumbaError

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.store.call_files import Array
from cascade_dagster.user_code.jitted import Copier

types: Any = numba.types
_WORD = ir.IntType(64)


def type_of_value(column: Array | None) -> Any:
    return types.none if column is None else numba.from_dtype(column.dtype)


def type_of_tuple(columns: Sequence[Array]) -> Any:
    return types.Tuple([type_of_value(column) for column in columns])


def type_of_group(columns: dict[str, Array]) -> Any:
    arrays = [types.Array(type_of_value(column), 1, "C") for column in columns.values()]
    return types.BaseTuple.from_types(arrays, _group_class(tuple(columns)))


@cache
def _group_class(names: tuple[str, ...]) -> type:
    return namedtuple("Group", names, rename=True)


class Loop:
    """Calls a function for each position of some columns, without the GIL.

    An argument that is a named tuple is a group. It takes an array of starts, one of stops, and then its columns. Any
    other value takes one column, but for None, which takes none.
    """

    def __init__(self, function: Any, argument_types: tuple[Any, ...], names: Sequence[str]) -> None:
        try:
            function = Copier().copy(function)
            signature = numba.typeof(function).get_call_type(function.typingctx, argument_types, {})
            if signature is None:
                raise CascadeError(f"none of the signatures of {function.__name__} takes {argument_types}")
            returned = types.unliteral(signature.return_type)
            self._positions = _positions_in_row(returned, names)
            result_types = [_widened(value) for value in (returned if self._positions else [returned])]
            self._result_types = [np.dtype(str(result_type)) for result_type in result_types]
            self._run = _compiled_loop(function, argument_types, result_types)
        except (NumbaError, TypeError) as error:
            raise CascadeError(f"Numba cannot compile {function.__name__}: {error}") from None

    def run(self, inputs: Sequence[Array], count: int, errors: dict[int, Exception], *, stops_at_error: bool) -> Any:
        """Returns each result's values, and whether they are present. The calls that raise are added to `errors`."""
        values = [np.zeros(count, result_type) for result_type in self._result_types]
        are_present = [np.zeros(count, np.bool_) for _ in values]
        position = np.zeros(1, np.int64)
        outputs = [array for pair in zip(values, are_present, strict=True) for array in pair]
        addresses = np.array([array.ctypes.data for array in (position, *outputs, *inputs)], np.int64)
        while position[0] < count:
            try:
                self._run(addresses.ctypes.data, int(position[0]), count)
                break
            except Exception as error:
                errors[int(position[0])] = error.with_traceback(None)
                position += count if stops_at_error else 1
        return [(values[index], are_present[index]) for index in self._positions or [0]]


def _positions_in_row(returned: Any, names: Sequence[str]) -> list[int] | None:
    """Returns where each declared column is in the tuple that is returned, or None for a bare value."""
    if isinstance(returned, types.Generator):
        raise CascadeError("a compiled function returns one row, and cannot yield; remove numba.njit to yield rows")
    if len(names) == 1:
        return None
    if not isinstance(returned, types.BaseTuple) or len(returned) != len(names):
        raise CascadeError(f"a row must be a tuple of {len(names)} values, but the function returns {returned}")
    fields = getattr(returned, "fields", ())
    return [fields.index(name) for name in names] if set(fields) == set(names) else list(range(len(names)))


def _widened(returned: Any) -> Any:
    """Returns the type in which a result is stored."""
    returned = types.unliteral(returned.type if isinstance(returned, types.Optional) else returned)
    if returned in (types.none, types.boolean):
        return types.boolean
    if isinstance(returned, types.Integer):
        return types.uint64 if returned == types.uint64 else types.int64
    if isinstance(returned, types.Float):
        return types.float64
    if str(returned).startswith(("datetime64[", "timedelta64[")):
        return returned
    raise CascadeError(f"a compiled function can give numbers, booleans, times and None, but this one gives {returned}")


def _compiled_loop(function: Any, argument_types: tuple[Any, ...], result_types: Sequence[Any]) -> Any:
    arguments_type = types.Tuple(argument_types)

    def emit_load(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        emitter = _Emitter(context, builder, *args)
        emitter.note_position()
        emitter.skip(2 * len(result_types))
        return emitter.load(arguments_type)

    def emit_store(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        emitter, row, row_type = _Emitter(context, builder, *args[:2]), args[2], signature.args[2]
        emitter.skip(1)
        if isinstance(row_type, types.BaseTuple):
            for value, value_type, stored in zip(
                cgutils.unpack_tuple(builder, row), row_type, result_types, strict=True
            ):
                emitter.store(value, value_type, stored)
        else:
            emitter.store(row, row_type, result_types[0])
        return context.get_dummy_value()

    intrinsic: Any = numba.extending.intrinsic
    load = intrinsic(lambda _, table, position: (arguments_type(types.int64, types.int64), emit_load))
    store = intrinsic(lambda _, table, position, row: (types.none(types.int64, types.int64, row), emit_store))

    def loop(table: int, start: int, stop: int) -> None:
        for position in range(start, stop):
            store(table, position, function(*load(table, position)))

    return numba.njit(types.none(types.int64, types.int64, types.int64), nogil=True, no_cfunc_wrapper=True)(loop)


class _Emitter:
    """Emits the reads and writes for one call. Each takes the next address from the table that `Loop.run` has made."""

    def __init__(self, context: Any, builder: Any, table: Any, position: Any) -> None:
        self._context, self._builder, self._position = context, builder, position
        self._table = builder.inttoptr(table, _WORD.as_pointer())
        self._taken = 0

    def skip(self, count: int) -> None:
        self._taken += count

    def _next_column(self, element_type: Any, index: Any) -> Any:
        """Returns a pointer to an element of the next column."""
        builder = self._builder
        address = builder.load(builder.gep(self._table, [_WORD(self._taken)]))
        self._taken += 1
        return builder.gep(builder.inttoptr(address, self._context.get_data_type(element_type).as_pointer()), [index])

    def note_position(self) -> None:
        self._builder.store(self._position, self._next_column(types.int64, _WORD(0)))

    def load(self, value_type: Any) -> Any:
        context, builder = self._context, self._builder
        if value_type == types.none:
            return context.get_dummy_value()
        if isinstance(value_type, types.BaseNamedTuple):
            return context.make_tuple(builder, value_type, list(self._slices(value_type)))
        if isinstance(value_type, types.BaseTuple):
            return context.make_tuple(builder, value_type, [self.load(member) for member in value_type])
        return context.unpack_value(builder, value_type, self._next_column(value_type, self._position))

    def _slices(self, group_type: Any) -> Iterator[Any]:
        context, builder = self._context, self._builder
        start = self.load(types.int64)
        length = builder.sub(self.load(types.int64), start)
        for array_type in group_type:
            array = context.make_array(array_type)(context, builder)
            size = _WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
            data = self._next_column(array_type.dtype, start)
            context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
            yield array._getvalue()

    def store(self, value: Any, value_type: Any, stored_type: Any) -> None:
        context, builder = self._context, self._builder
        optional_type = types.Optional(stored_type)
        optional = context.make_helper(builder, optional_type, context.cast(builder, value, value_type, optional_type))
        context.pack_value(builder, stored_type, optional.data, self._next_column(stored_type, self._position))
        context.pack_value(builder, types.boolean, optional.valid, self._next_column(types.boolean, self._position))
