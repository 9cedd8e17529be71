"""Operators that need all of their rows in order: windows, aggregates of whole groups, and sorts."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import field, replace

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Size, copied_bytes, runs_of, typical_width
from cascade_dagster.columns.keys import Keys, Order, SortKey, sort
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden, shown
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes import node
from cascade_dagster.logical.window_steps import Program, program_for
from cascade_dagster.operators.aggregate.reducers import Aggregating
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.pieces import Piece, describe_key, in_order, pieces
from cascade_dagster.operators.scan.reading import collect
from cascade_dagster.operators.spill import InMemory, chunks, load, on_disk, spool
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.operators.window import segments
from cascade_dagster.operators.window.clusters import Clusters
from cascade_dagster.operators.window.large_groups import COPIED_BYTES, LargeGroup
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS


@node
class Holding(Operator):
    """Holds its input, which is `expected` to take that many working bytes, and spills what does not fit."""

    expected: float
    uses_kernels: bool = field(default=False, metadata=DECIDES_NO_ROWS)
    """Whether compiled code brings its rows into groups and into order."""

    @property
    def needs_small_partitions(self) -> bool:
        return self.uses_kernels

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=4, expected=self.expected)


def _rows_per_batch(rows: pl.DataFrame, task: Task) -> int:
    """Columns of the type Null take no bytes."""
    return 1 + int(task.batch_bytes / max(Size.of(rows).width, 1))


@node
class Sort(Holding):
    order: Order

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def breaks_ties_freely(self) -> bool:
        return bool(self.order)

    def batches(self, task: Task) -> Batches:
        rows = collect(task, self, 0, task.memory_limit)
        if not (self.uses_kernels and rows.size.working <= task.memory_limit):
            yield from in_order(task, self, rows, self.schema, self.order)
            return
        frame = load(task, rows, self.schema).rechunk()
        del rows
        row_numbers = pl.Series(Clusters.of(frame, (), self.order).rows)
        step = _rows_per_batch(frame, task)
        for start in range(0, frame.height, step):
            yield frame[row_numbers.slice(start, step)]


@node
class WholeGroups(Holding):
    """Works on whole groups, as many at a time as fit. `is_opaque` means that it calls the user's Python."""

    keys: Keys
    is_opaque: bool

    @property
    def is_repeatable(self) -> bool:
        return not (self.is_opaque or self.calls_python)

    @abstractmethod
    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        """Yields the results of some whole groups that fit in memory."""

    def apply_to_large(self, piece: Piece, task: Task) -> Batches:
        """Yields the results of one group that does not fit in memory."""
        raise piece.too_large(task, "this stage")

    def _run_program(self, piece: Piece, task: Task, order: Order, program: Program | None) -> LargeGroup:
        if program is None:
            raise piece.too_large(task, "this stage")
        rows, schema = piece.parts[0], self.inputs[0].schema
        if order or not isinstance(rows, Blocks):
            rows = on_disk(task, self, in_order(task, self, rows, schema, order) if order else task.read(rows))
        group = LargeGroup(task, self, rows, schema, order, lambda: _too_wide(piece, task))
        group.run(program)
        return group

    def batches(self, task: Task) -> Batches:
        for piece in pieces(task, self, [collect(task, self, 0, task.memory_limit)], [self.keys]):
            if piece.parts[0].size.working <= task.memory_limit:
                results = self.apply(load(task, piece.parts[0], self.inputs[0].schema), task)
            else:
                results = self.apply_to_large(piece, task)
            for rows in results:
                yield rows.select(list(self.schema)).cast(pl.Schema(self.schema))


def _too_wide(piece: Piece, task: Task) -> CascadeError:
    group = describe_key(piece.key, piece.parts[0].size.rows, task.run.show_keys)
    return CascadeError(
        f"a window this wide, over {group}, needs more rows in memory at once than fit in its share of the budget, "
        f"{task.memory_limit / MIB:,.1f} MiB; raise memory, or narrow it"
    )


@node
class Window(WholeGroups):
    """Computes the columns that it `makes`, over each group's rows in `order`."""

    order: Order
    exprs: tuple[pl.Expr, ...]
    lists: tuple[pl.Expr, ...]
    """Each gives one nested value for a group. Every row gets a copy, so the copies are made batch by batch."""
    one_by_one: tuple[Formula, ...]
    """All the same columns, as formulas over a single group, for a group that does not fit."""
    makes: Keys
    copied_rows: pl.Expr | None
    """For each row, the total length of those of its rolling windows that Polars copies."""
    segmented: tuple[pl.Expr, ...] = field(default=(), metadata=DECIDES_NO_ROWS)
    """If it uses kernels, the same columns for rows that are clustered."""

    @property
    def breaks_ties_freely(self) -> bool:
        return bool(self.order)

    @property
    def _growth(self) -> float:
        """Its reservation has room for new columns half as wide as the rows. For more, it takes fewer rows at once."""
        made = typical_width({name: self.schema[name] for name in self.makes})
        return max(1, 0.5 + made / Size(1, typical_width(self.schema) - made).working)

    def reservation(self, budget: Budget) -> Reservation:
        reservation = super().reservation(budget)
        return replace(reservation, expected=reservation.expected * self._growth)

    def batches(self, task: Task) -> Batches:
        growth = self._growth
        return super().batches(task.with_memory_limit(int(task.memory_limit / growth), int(task.batch_bytes / growth)))

    def apply_to_large(self, piece: Piece, task: Task) -> Batches:
        program = program_for(self.one_by_one, self.inputs[0].schema)
        # A program makes one column at a time, so it needs no room for all the new ones.
        task = task.with_memory_limit(int(task.memory_limit * self._growth))
        group = self._run_program(piece, task, self.order, program)
        assert program is not None
        for rows in group.frames(set(group.schema).union(*(result.reads for result in program.results))):
            yield rows.with_columns(result.expr for result in program.results)

    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        """Takes fewer groups at a time if the rolling windows that Polars copies would not fit."""
        copied = 0 if self.copied_rows is None else sort(groups, self.order).select(self.copied_rows.sum()).item()
        excess = copied * COPIED_BYTES / task.memory_limit
        if excess <= 1:
            yield from self._computed(groups, task)
            return
        if not self.keys or groups.n_unique(self.keys) == 1:
            yield from self.apply_to_large(Piece([InMemory(groups)], groups.select(self.keys).head(1)), task)
            return
        fewer = task.with_memory_limit(int(Size.of(groups).working / excess))
        for piece in pieces(fewer, self, [InMemory(groups)], [self.keys]):
            if piece.parts[0].size.rows:
                yield from self.apply(load(task, piece.parts[0], self.inputs[0].schema), task)

    def _computed(self, groups: pl.DataFrame, task: Task) -> Batches:
        if self.uses_kernels and groups.height:
            wanted = {name for expr in self.segmented for name in expr.meta.root_names()}
            clusters, groups = Clusters.of(groups, self.keys, self.order), groups.rechunk()
            for batch in clusters.in_runs(_rows_per_batch(groups, task)):
                yield segments.with_helper_columns(groups[batch.rows], batch, wanted).with_columns(self.segmented)
            return
        # The streaming engine is the faster, but for a sort by several columns.
        is_one_query = len(self.order) == 1 and not self.lists
        groups = groups if is_one_query else sort(groups, self.order)
        query = sort(groups.lazy(), self.order if is_one_query else ()).with_columns(self.exprs)
        rows = query.collect(engine="in-memory" if self.is_opaque else "streaming")
        if not self.lists:
            yield rows
            return
        number = hidden("group")
        first_row = pl.col(number).min().over(self.keys) if self.keys else pl.lit(0)
        groups = groups.with_row_index(number).with_columns((first_row.rank("dense") - 1).alias(number))
        values = groups.group_by(number).agg(self.lists).sort(number).drop(number).rechunk()
        sizes = np.sum([copied_bytes(column).to_numpy() for column in values], axis=0)[groups[number].to_numpy()]
        for run in runs_of(sizes + 1, task.batch_bytes):
            yield rows[run].with_columns(values[groups[number][run]])


@node
class AggregateWhole(WholeGroups):
    """An aggregate of which some aggregators need all of a group's rows at once, as quantiles do.

    For a group that does not fit, `in_parts` has those that can merge. The others are computed in passes over disk.
    """

    reducer: Aggregating
    in_parts: Aggregating

    @property
    def breaks_ties_freely(self) -> bool:
        return self.reducer.is_ordered

    def apply_to_large(self, piece: Piece, task: Task) -> Batches:
        mergeable = {state.meta.output_name() for state in self.in_parts.partials}
        others = [Formula(state) for state in self.reducer.partials if state.meta.output_name() not in mergeable]
        program = program_for(others, self.inputs[0].schema, are_totals=True)
        order = () if self.reducer.ordered_states <= mergeable else self.reducer.order
        group = self._run_program(piece, task, order, program)
        assert program is not None and piece.key is not None
        states = piece.key
        if mergeable:
            for number, (rows, _) in enumerate(chunks(task, task.read(group.rows), task.batch_bytes)):
                partial = self.in_parts.partial(rows, task)
                states = self.in_parts.merge(pl.concat([states, partial]), task) if number else partial
        yield self.reducer.finish(pl.DataFrame([*states, *map(group.total, program.results)]), task)

    @property
    def calls_python(self) -> bool:
        return self.reducer.calls_python

    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        if self.uses_kernels and groups.height:
            return (self.reducer.finish(states, task) for states in self._states_of_clusters(groups, task))
        return iter([self.reducer.finish(self.reducer.partial(groups, task), task)])

    def _states_of_clusters(self, groups: pl.DataFrame, task: Task) -> Batches:
        """Groups by a sorted number, each run of which Polars takes as a group without hashing or copying."""
        by_number = replace(self.reducer, keys=(segments.GROUP,), order=(), ordered_states=frozenset(), shortcuts=())
        clusters = Clusters.of(groups, self.keys, self.reducer.order)
        keys = groups[list(self.keys)][clusters.rows[clusters.starts[:-1]]].rechunk()
        read = {name for state in self.reducer.partials for name in Formula(state).reads}
        columns = [groups.get_column(name).rechunk() for name in sorted(read)]
        for run in clusters.in_runs(_rows_per_batch(groups, task)):
            rows = [run.group_numbers.alias(segments.GROUP), *(column[run.rows] for column in columns)]
            states = by_number.partial(pl.DataFrame(rows), task)
            yield keys[states.get_column(segments.GROUP)].hstack(states.drop(segments.GROUP))
            keys = keys.slice(states.height)


@node
class Pivot(WholeGroups):
    """Turns each group into one row, with a column for each of the `values`.

    An input row's `cell` goes under the value that its `column` has. Cells that no row fills are `absent`.
    """

    column: str
    cell: str
    values: pl.Series
    absent: int | None
    has_all_values: bool

    def batches(self, task: Task) -> Batches:
        positions = pl.int_range(len(self.values), dtype=pl.UInt32, eager=True)

        def placed(rows: pl.DataFrame) -> pl.DataFrame:
            """Replaces each value by its position. Rows of other values only show that their group exists."""
            values = rows[self.column].cast(self.values.dtype)
            position = values.replace_strict(self.values, positions, default=None, return_dtype=pl.UInt32)
            if self.has_all_values and position.has_nulls():
                raise CascadeError(f"the values of {shown(self.column)!r} changed during the run; give values=")
            rows = rows.with_columns(position.alias(self.column))
            return rows.unique([*self.keys, self.column]) if position.has_nulls() else rows

        schema = self.inputs[0].schema | {self.column: pl.UInt32()}
        collected = spool(task, self, schema, map(placed, task.input(self)), task.memory_limit)
        for piece in pieces(task, self, [collected], [self.keys]):
            yield from self.apply(load(task, piece.parts[0], schema), task)

    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        names = list(self.schema)[len(self.keys) :]
        rows = sort(groups, tuple(map(SortKey, self.keys)))
        if self.keys:
            group_of_row = rows.select(pl.struct(self.keys).rle_id()).to_series().to_numpy()
        else:
            group_of_row = np.zeros(rows.height, int)
        starts = np.append(np.flatnonzero(np.diff(group_of_row, prepend=-1)), rows.height)
        # One more cell stands for the absent ones, and one more column takes the rows of other values.
        cells = pl.concat([rows[self.cell], pl.Series([self.absent]).cast(rows[self.cell].dtype)], rechunk=True)
        column_of_row = rows[self.column].fill_null(len(names)).to_numpy()
        groups_per_batch = 1 + task.batch_bytes // (16 * len(names) + 16)
        for first_group in range(0, len(starts) - 1, groups_per_batch):
            bounds = starts[first_group : first_group + groups_per_batch + 1]
            start, stop = bounds[0], bounds[-1]
            sources = np.full((len(names) + 1, len(bounds) - 1), rows.height, np.uint32)  # by column and group
            sources[column_of_row[start:stop], group_of_row[start:stop] - first_group] = np.arange(start, stop)
            keys = [rows[key].gather(bounds[:-1]) for key in self.keys]
            columns = [cells.gather(source).alias(name) for name, source in zip(names, sources, strict=False)]
            yield pl.DataFrame([*keys, *columns])
