"""MultiGroupBy: calls the user's buffer once for each key, with each input's group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, Size, concat, has_objects, slices
from cascade_dagster.columns.keys import Keys, Order, canonical
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.nodes import CallPolicy, Trap, node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.pieces import Piece, describe_key, in_order, is_past_threshold, pieces
from cascade_dagster.operators.python.buffer_groups import Group, GroupedRows, SmallGroups, StreamedGroup
from cascade_dagster.operators.python.call_keys import combined_keys, group_sums, row_keys
from cascade_dagster.operators.python.call_logs import CALL, COUNTS, EFFECTS, ERROR, CallLog
from cascade_dagster.operators.python.calls import PYTHON_BYTES, Caller, Values
from cascade_dagster.operators.python.cogrouping import cogrouped
from cascade_dagster.operators.python.compiled_calls import CompiledCaller, Groups
from cascade_dagster.operators.python.functions import PYTHON_VALUES
from cascade_dagster.operators.python.remembering import StageCalls, Window, claim_unit
from cascade_dagster.operators.scan.reading import collect
from cascade_dagster.operators.spill import InMemory, load, spool
from cascade_dagster.operators.tasks import Operator, Part, Task
from cascade_dagster.shuffle.blocks import BlockWriter
from cascade_dagster.store.call_files import Array
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS
from cascade_dagster.user_code.objects.tokens import has_pickles


@dataclass(frozen=True)
class _KeyGroups:
    """Some keys, and for each input its rows with those keys."""

    keys: pl.DataFrame
    inputs: Sequence[GroupedRows]
    bounds: Array
    """For each input, where each key's rows start, and where the last key's end."""

    def __len__(self) -> int:
        return int(self.bounds.shape[1] - 1)

    def call_keys(self) -> tuple[Array, bool]:
        parts = [row_keys(self.keys, len(self))]
        holds_pickles = False
        for rows, bounds in zip(self.inputs, self.bounds, strict=True):
            parts += [np.diff(bounds), group_sums(rows.frames(0, bounds[-1]), bounds)]
            if any(map(has_objects, rows.schema.values())):
                holds_pickles |= any(map(has_pickles, rows.frames(0, bounds[-1])))
        return combined_keys(parts), holds_pickles

    def groups(self, positions: Array) -> list[Iterable[Group]]:
        """Returns for each input its groups for the keys at these positions."""
        return [
            map(Group, repeat(rows), bounds[positions].tolist(), bounds[positions + 1].tolist())
            for rows, bounds in zip(self.inputs, self.bounds, strict=True)
        ]

    def ranges(self, positions: Array, keys: Sequence[Keys]) -> list[Groups]:
        """Returns the same groups as ranges of one frame for each input, as a compiled function takes them."""
        return [
            Groups(
                concat(list(rows.frames(0, bounds[-1])), rows.schema), names, bounds[positions], bounds[positions + 1]
            )
            for rows, names, bounds in zip(self.inputs, keys, self.bounds, strict=True)
        ]


@node
class Buffer(Operator):
    function: str = field(metadata=DECIDES_NO_ROWS)
    """Its key in the run's code. The digest of the stage covers the function itself."""
    keys: tuple[Keys, ...]
    orders: tuple[Order, ...]
    declares: Schema
    trap: Trap | None
    expected: float
    call_policy: CallPolicy
    logs_keys: bool = False
    """Whether it reports each key, and again each that counted or failed, with its `COUNTS` and `ERROR`."""
    uses_kernels: bool = field(default=False, metadata=DECIDES_NO_ROWS)
    """Whether compiled code brings its rows into groups and into order."""

    @property
    def calls_python(self) -> bool:
        return not self.call_policy.is_compiled

    @property
    def is_repeatable(self) -> bool:
        return False

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=4, fixed=PYTHON_VALUES.fixed, expected=self.expected)

    def batches(self, task: Task) -> Batches:
        caller, values = self._caller(task), Values(task)
        parts, free_bytes = [], float(task.memory_limit)
        for index in range(len(self.inputs)):
            parts.append(collect(task, self, index, free_bytes))
            free_bytes -= parts[-1].size.working if isinstance(parts[-1], InMemory) else 0
        events = task.block_writer() if self.logs_keys else None
        with StageCalls(
            task,
            self.function,
            self.declares,
            has_trap=bool(self.trap),
            claim_unit=claim_unit(self.call_policy),
            are_inputs_unique=True,
            records_counts=self.logs_keys,
        ) as calls:
            for piece in pieces(task, self, parts, self.keys):
                split = self._groups_in_memory if piece.key is None else self._one_large_key
                for groups in split(task, values, piece):
                    task.meter(self).groups += len(groups)
                    if events:
                        no_effects = (pl.lit(None, EFFECTS[name]).alias(name) for name in (COUNTS, ERROR))
                        events.write(groups.keys.with_columns(no_effects))
                    window = Window(
                        size=len(groups),
                        keys=groups.call_keys,
                        call=partial(self._call, task, caller, groups),
                        on_effects=partial(self._report_effects, task, groups.keys, events),
                        group_rows=int(groups.bounds[:, -1].sum()),
                    )
                    for results in calls.results(window):
                        keys = (column.gather(results[CALL]) for column in groups.keys)
                        yield pl.DataFrame([*keys, *results.drop(CALL)])
        if events:
            task.report.events.append(events.finish())

    def _caller(self, task: Task) -> Caller | CompiledCaller:
        function = task.code.functions[self.function]
        if self.call_policy.is_compiled:
            return CompiledCaller(task, function, self.declares, has_trap=bool(self.trap))
        return Caller(
            task,
            self,
            function,
            self.declares,
            self.call_policy,
            has_trap=bool(self.trap),
            has_mutable_arguments=any(dtype.is_nested() for child in self.inputs for dtype in child.schema.values()),
        )

    def _call(
        self, task: Task, caller: Caller | CompiledCaller, groups: _KeyGroups, chosen: Array | None, log: CallLog
    ) -> Batches:
        positions = np.arange(len(groups)) if chosen is None else chosen

        def describe_call(call: int) -> str:
            position = int(positions[call])
            rows = int((groups.bounds[:, position + 1] - groups.bounds[:, position]).sum())
            return f"{describe_key(groups.keys.slice(position, 1), rows, task.run.show_keys)} ({rows:,} rows)"

        if isinstance(caller, CompiledCaller):
            chosen_keys = groups.keys if chosen is None or not groups.keys.width else groups.keys[chosen]
            return caller.call_groups(chosen_keys, groups.ranges(positions, self.keys), describe_call, log)
        columns = [caller.values.of(column.gather(positions)) for column in groups.keys]
        keys: Iterable[Any] = [()]
        if columns:
            keys = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        return caller.call(zip(keys, *groups.groups(positions), strict=True), describe_call, log)

    def _report_effects(
        self, task: Task, keys: pl.DataFrame, events: BlockWriter | None, effects: pl.DataFrame
    ) -> None:
        failed = effects.drop_nulls(ERROR)
        if failed.height and self.trap:
            trapped = keys[failed[CALL]] if keys.width else pl.DataFrame({hidden("key"): [None]})
            task.trap(self, self.trap, trapped, failed[ERROR])
        if events:
            events.write(keys[effects[CALL]].hstack(effects.drop(CALL)))

    def _streamed(self, task: Task, values: Values, index: int, part: Part) -> StreamedGroup:
        def read() -> Batches:
            return (rows for batch in task.read(part) for rows in slices(batch, PYTHON_BYTES))

        return StreamedGroup(read, self.inputs[index].schema, values.of)

    def _one_large_key(self, task: Task, values: Values, piece: Piece) -> Iterator[_KeyGroups]:
        assert piece.key is not None
        if self.call_policy.is_compiled:
            _check_arrays_fit(task, piece)
        inputs = []
        for index, (part, order) in enumerate(zip(piece.parts, self.orders, strict=True)):
            if order:
                schema = self.inputs[index].schema
                max_held_bytes = 0 if is_past_threshold(task, part.size) else PYTHON_BYTES
                part = spool(task, self, schema, in_order(task, self, part, schema, order), max_held_bytes)
            inputs.append(self._streamed(task, values, index, part))
        yield _KeyGroups(_canonical(piece.key), inputs, np.array([[0, int(part.size.rows)] for part in piece.parts]))

    def _groups_in_memory(self, task: Task, values: Values, piece: Piece) -> Iterator[_KeyGroups]:
        """Sorts each input once. A window of groups then shares one conversion to Python values, or to arrays."""
        loaded = (load(task, part, child.schema) for part, child in zip(piece.parts, self.inputs, strict=True))
        frames, keys, bounds = cogrouped(loaded, self.keys, self.orders, uses_kernels=self.uses_kernels)
        widths = np.array([Size.of(frame).width for frame in frames])
        bytes_before = (widths[:, None] * bounds).sum(axis=0)
        start = 0
        while start < bounds.shape[1] - 1:
            stop = max(start + 1, int(np.searchsorted(bytes_before, bytes_before[start] + PYTHON_BYTES, "right")) - 1)
            inputs: list[GroupedRows] = []
            for index, frame in enumerate(frames):
                rows = frame[bounds[index, start] : bounds[index, stop]]
                if rows.height * widths[index] > PYTHON_BYTES and stop == start + 1:
                    inputs.append(self._streamed(task, values, index, InMemory(rows)))
                else:
                    inputs.append(SmallGroups(rows, self.inputs[index].schema, values.of))
            yield _KeyGroups(_canonical(keys[start:stop]), inputs, bounds[:, start : stop + 1] - bounds[:, [start]])
            start = stop


def _check_arrays_fit(task: Task, piece: Piece) -> None:
    size = sum((part.size for part in piece.parts), Size())
    needed_bytes = 2 * size.bytes  # The rows are read back, and then copied to arrays.
    if needed_bytes > max(task.memory_limit, PYTHON_VALUES.fixed):
        raise CascadeError(
            f"a compiled buffer needs {describe_key(piece.key, size.rows, task.run.show_keys)} in memory at once: "
            f"{size.rows:,.0f} rows, which take {needed_bytes / MIB:,.1f} MiB. Its share of the budget holds "
            f"{task.memory_limit / MIB:,.1f} MiB; raise memory, "
            "or use a plain Python buffer, which takes groups of any size"
        )


def _canonical(keys: pl.DataFrame) -> pl.DataFrame:
    return keys.with_columns(canonical(pl.col(name), dtype) for name, dtype in keys.schema.items())
