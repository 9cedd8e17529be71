"""Operators that look at one row at a time."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import partial
from typing import ClassVar

import polars as pl

from cascade_dagster.columns.frames import Batches, Size, copied_bytes, runs_of
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter
from cascade_dagster.kernels.columns import Flags
from cascade_dagster.logical.expressions.formulas import Formula, readable
from cascade_dagster.logical.nodes import Trap, node
from cascade_dagster.operators.scan.pushdown import filtered_input
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS
from cascade_dagster.user_code.objects.tokens import census

_PROBE_ROWS = 256
_MIN_ROWS_TO_SHARE_PARTS = 16_384
_SHARING_PARTS = pl.QueryOptFlags.none(comm_subexpr_elim=True)


@node
class RowWiseOperator(Operator):
    """Transforms each batch by itself, and must keep the order of its rows."""

    is_row_wise: ClassVar[bool] = True

    @property
    def is_repeatable(self) -> bool:
        return True

    @abstractmethod
    def apply(self, batch: pl.DataFrame) -> pl.DataFrame: ...

    def batches(self, task: Task) -> Batches:
        return map(self.apply, task.input(self))


@node
class Evaluating(RowWiseOperator):
    """Evaluates expressions, on as many rows at a time as keep the result near a batch's size."""

    is_opaque: bool = False
    """Whether an expression calls the user's Python, which must see each row once."""
    row_bytes: int = 0
    """About how many bytes the expressions make of each row."""
    growth: tuple[pl.Expr, ...] | None = ()
    """For each row, the further bytes of ranges and paddings. It is None where nothing bounds them."""
    may_grow: bool = False
    """Whether the result has text or lists, so that its size is known only once it is made."""

    def batches(self, task: Task) -> Batches:
        max_rows = 1 + 2 * task.batch_bytes // max(self.row_bytes, 1)
        step = _PROBE_ROWS if self.may_grow else max_rows
        for batch in self._input(task):
            for rest in self._split_by_growth(batch, task.batch_bytes):
                while rest.height:
                    count = min(step, max_rows, rest.height)
                    result, rest = self.apply(rest.head(count)), rest.slice(count)
                    if self.may_grow:
                        rows_that_fit = int(2 * task.batch_bytes / max(Size.of(result).width, 1))
                        step = max(1, min(64 * step, rows_that_fit))
                    yield result

    def _input(self, task: Task) -> Batches:
        return task.input(self)

    def _split_by_growth(self, batch: pl.DataFrame, limit: int) -> Iterable[pl.DataFrame]:
        """Returns slices that each grow by about `limit` bytes, or short ones if the growth is unknown."""
        if self.growth == ():
            return [batch]
        if self.growth is not None:
            # A size cannot be computed if it is inside a list's own expression, or in a branch that is not taken.
            with suppress(*LIBRARY_ERRORS):
                total = pl.sum_horizontal(size.fill_nan(0).clip(0, limit) for size in self.growth)
                return (batch[run] for run in runs_of(batch.with_columns(total.alias(""))[""].to_numpy(), limit))
        return batch.iter_slices(_PROBE_ROWS)

    @property
    def is_repeatable(self) -> bool:
        return not self.is_opaque


@node
class Filter(Evaluating):
    condition: pl.Expr
    lenient: bool = False
    """Whether it is only an early copy of a later filter, and so passes on a batch for which the condition fails."""

    for_scan: tuple[tuple[Keys, pl.Expr], ...] = field(default=(), metadata=DECIDES_NO_ROWS)
    """Parts of the condition that a scan may apply, each with the columns that it reads."""

    def source_of(self, column: str) -> str | None:
        return None if self.is_opaque else column

    def _input(self, task: Task) -> Batches:
        filters = [RowFilter(columns, partial(_holds, columns, condition)) for columns, condition in self.for_scan]
        return filtered_input(task, self, 0, filters)

    def apply(self, batch: pl.DataFrame) -> pl.DataFrame:
        try:
            return batch.filter(self.condition.cast(pl.Boolean))
        except LIBRARY_ERRORS:
            if not self.lenient:
                raise
            return batch

    def unread_source_of(self, column: str) -> str | None:
        return None if column in Formula(self.condition).reads else self.source_of(column)


def _holds(names: Keys, condition: pl.Expr, columns: Sequence[pl.Series]) -> Flags:
    rows = pl.DataFrame(dict(zip(names, columns, strict=True)))
    holds = rows.with_columns(condition.cast(pl.Boolean).fill_null(False).alias(""))
    return holds.get_column("").to_numpy()


@node
class Pick(RowWiseOperator):
    """Selects and renames columns. `passes` maps each output column to the input's."""

    passes: Mapping[str, str]

    keeps_rows = True

    def source_of(self, column: str) -> str | None:
        return self.passes[column]

    def apply(self, batch: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([batch.get_column(source).alias(name) for name, source in self.passes.items()])

    def unread_source_of(self, column: str) -> str | None:
        source = self.passes[column]
        return source if list(self.passes.values()).count(source) == 1 else None


@node
class Compute(Evaluating):
    exprs: tuple[pl.Expr, ...]
    passes: Mapping[str, str] = field(default_factory=dict)

    keeps_rows = True

    def source_of(self, column: str) -> str | None:
        return None if self.is_opaque else self.passes.get(column)

    def unread_source_of(self, column: str) -> str | None:
        source = self.source_of(column)
        return None if any(source in Formula(expr).reads for expr in self.exprs) else source

    def apply(self, batch: pl.DataFrame) -> pl.DataFrame:
        computed = self._with_columns(batch)[list(self.schema)]
        return computed if computed.dtypes == list(self.schema.values()) else computed.cast(pl.Schema(self.schema))

    def _with_columns(self, batch: pl.DataFrame) -> pl.DataFrame:
        """A common part is computed for all the rows, so it may fail where the branches that have it would not."""
        if batch.height >= _MIN_ROWS_TO_SHARE_PARTS and not self.is_opaque:
            with suppress(*LIBRARY_ERRORS):
                return batch.lazy().with_columns(self.exprs).collect(engine="in-memory", optimizations=_SHARING_PARTS)
        return batch.with_columns(self.exprs)


@node
class Explode(RowWiseOperator):
    columns: Keys
    empty_as_null: bool
    keep_nulls: bool

    def apply(self, batch: pl.DataFrame) -> pl.DataFrame:
        return batch.explode(self.columns, empty_as_null=self.empty_as_null, keep_nulls=self.keep_nulls)

    def batches(self, task: Task) -> Batches:
        """The other columns are repeated for each element, so rows are taken by the size of their result."""
        for batch in task.input(self):
            lists = batch[self.columns[0]]
            lengths = (lists.list if lists.dtype == pl.List else lists.arr).len().fill_null(1).to_numpy()
            width = 8 + sum(copied_bytes(column).to_numpy() for column in batch.drop(self.columns))
            yield from (self.apply(batch[run]) for run in runs_of(lengths * width, task.batch_bytes))


@node
class Observing(Operator):
    """An operator that must see each row exactly once, since the user would notice otherwise."""

    is_row_wise: ClassVar[bool] = True

    @property
    def is_repeatable(self) -> bool:
        return False


@node
class Expect(Observing):
    condition: pl.Expr
    trap: Trap | None
    warns: bool = False
    only_counts: bool = False
    wording: str | None = None
    """The condition as the user wrote it."""

    def batches(self, task: Task) -> Batches:
        seen, complaint = 0, f"expected {self.wording or readable(self.condition)}"
        for batch in task.input(self):
            holds = batch.with_columns(self.condition.cast(pl.Boolean).fill_null(False).alias(""))[""]
            failed = batch.height - int(holds.sum())
            if self.only_counts:
                task.meter(self).failed_rows += failed
            elif self.warns:
                task.meter(self).warned_rows += failed
            elif failed and self.trap:
                task.trap(self, self.trap, batch.filter(~holds), [complaint] * failed)
            elif failed:
                position = row_position(task, self, seen + (~holds).arg_true()[0])
                raise ExpectationError(self.tag.origin.error(f"{complaint}, which is not true of {position}"), failed)
            seen += batch.height
            yield batch if self.warns else batch.filter(holds)


class ExpectationError(CascadeError):
    """An `expect` without a trap has failed. `rows` is a lower bound on the failing rows, until it `is_counted`."""

    def __init__(self, error: CascadeError | str, rows: int = 1) -> None:
        super().__init__(str(error))
        self.origin = None if isinstance(error, str) else error.origin  # Unpickling passes only the message.
        self.rows = rows
        self.is_counted = False

    def counted(self, rows: int, among: int) -> None:
        self.rows, self.is_counted = rows, True
        self.args = (f"{self}. In all, {rows:,} of {among:,} rows fail",)


def row_position(task: Task, operator: Operator, row: int) -> str:
    """Describes where the operator's input row comes from, as exactly as the operators before it allow."""
    before, source, first_row = next((part for part in reversed(task.reading) if part[0] <= row), (0, "", None))
    if first_row is not None and all(below.keeps_rows for below in operator.inputs[0].tree()):
        return f"row {first_row + row - before} (counting from 0) of {source}"
    reading = f", while reading {task.reading[-1][1]}" if task.reading and "/" in task.reading[-1][1] else ""
    return f"row {row} (counting from 0) of the stage's input in task {task.assignment.number}{reading}"


@node
class Debug(Observing):
    rows: int

    keeps_rows = True

    def batches(self, task: Task) -> Batches:
        seen, title = 0, f"{self.tag.origin}, task {task.assignment.number}"
        for batch in task.input(self):
            for row in batch.head(max(0, self.rows - seen)).iter_rows(named=True):
                print(f"{title}: {row}", file=sys.stderr)
            seen += batch.height
            yield batch
        print(f"{title}: {seen} rows", file=sys.stderr, flush=True)


@node
class NumberRows(Observing):
    """Gives each row a number that is unique within the op. The high bits are its `pipeline`'s number."""

    column: str
    pipeline: int = 0

    keeps_rows = True
    runs_per_partition: ClassVar[bool] = False

    def batches(self, task: Task) -> Batches:
        start = self.pipeline << 40
        for batch in task.input(self):
            stop = start + batch.height
            yield batch.with_columns(pl.int_range(start, stop, dtype=pl.UInt64).alias(self.column))
            start = stop


@node
class Limit(Observing):
    """Yields the first `rows`. Unless it `stops`, it reads on, for a stage below that must see every row."""

    rows: int
    stops: bool

    is_row_wise: ClassVar[bool] = False
    runs_per_partition: ClassVar[bool] = False

    def batches(self, task: Task) -> Batches:
        wanted = self.rows
        if self.stops and not wanted:
            return
        for batch in task.input(self):
            yield batch.head(wanted)
            wanted = max(0, wanted - batch.height)
            if self.stops and not wanted:
                return


@node
class CheckObjectKeys(Operator):
    """Objects are compared by their bytes, so equal ones must have equal bytes."""

    keys: Keys

    is_row_wise: ClassVar[bool] = True
    keeps_rows = True

    @property
    def is_repeatable(self) -> bool:
        return True

    def batches(self, task: Task) -> Batches:
        for batch in task.input(self):
            for key in self.keys:
                tokens, unregistered = census(batch[key])
                if unregistered or not tokens <= task.run.canonical_tokens:
                    raise not_canonical(key, unregistered or f"token {min(tokens - task.run.canonical_tokens)}")
            yield batch


def not_canonical(key: str, what: str) -> CascadeError:
    return CascadeError(
        f"the key {key!r} holds {what}, whose equal values may have different bytes; "
        "group by a plain column, or register the class with cd.Codec(..., canonical=True)"
    )
