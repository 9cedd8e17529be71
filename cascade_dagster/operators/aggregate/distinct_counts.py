"""Distinct counts for groups of any size, in two steps: group by the values too, then add up the groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.columns.frames import Schema, empty, is_flat
from cascade_dagster.columns.keys import Frame, Keys
from cascade_dagster.common.hidden import hidden_as
from cascade_dagster.logical.aggregations.base import STATE_BYTES, distinct_count
from cascade_dagster.operators.aggregate.group_tables import TableLayout, TotalsLayout
from cascade_dagster.operators.aggregate.reducers import Aggregating, Merging, Reducer
from cascade_dagster.operators.tasks import Task


def _values_of(column: str) -> str:
    """Returns the name of the hidden key column that holds a counted column's values."""
    return hidden_as(column, ("distinct", column))


@dataclass(frozen=True)
class CountingValues(Reducer):
    """The first step. `counted` maps each count's state to its column, and `others` has the remaining aggregators.

    Each column's values get rows of their own, in which the other counted columns are null. So the number of states
    is the sum of the columns' distinct counts, and not their product.
    """

    others: Aggregating
    counted: Mapping[str, str]

    @classmethod
    def of(cls, others: Aggregating, counted: Mapping[str, str]) -> CountingValues:
        keys = (*others.keys, *dict.fromkeys(map(_values_of, counted.values())))
        return cls(keys, replace(others, whole=None), counted)

    def second_step(self) -> Merging:
        """Returns the reducer that adds up this one's results for each of the user's groups."""
        merges = (*self.others.merges, *(pl.col(state).sum() for state in self.counted))
        second = replace(self.others, partials=merges, merges=merges, order=(), shortcuts=(), contest=None)
        return Merging(second.keys, second)

    def result_schema(self, rows: Schema) -> Schema:
        return dict(self.finish(self.partial(empty(rows), None), None).schema)

    @property
    def key_columns(self) -> Keys:
        return tuple(dict.fromkeys([*self.others.keys, *self.counted.values()]))

    @property
    def calls_python(self) -> bool:
        return self.others.calls_python

    @property
    def state_bytes(self) -> int:
        return STATE_BYTES * len(self.others.partials)

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        """The rows of several counted columns would need a table each."""
        if are_states:
            return replace(self.others, keys=self.keys).table_layout(schema, are_states=True)
        if len(self.keys) > len(self.others.keys) + 1 or self.calls_python or self.others.order:
            return None
        keys = dict(zip(self.keys, [*self.others.keys, *self.counted.values()], strict=False))
        return TotalsLayout.of(keys, self.others.partials, schema)

    def _with_values(self, rows: Frame) -> Frame:
        return rows.with_columns(**{_values_of(column): pl.col(column) for column in self.counted.values()})

    def _by_value(self) -> tuple[Aggregating, list[Keys]]:
        """Returns the other aggregators, grouped by the first column's values too, and each further column's keys."""
        first, *rest = ((*self.others.keys, values) for values in self.keys[len(self.others.keys) :])
        return replace(self.others, keys=first), rest

    def _counts(self, count: Callable[[pl.Expr], pl.Expr]) -> tuple[pl.Expr, ...]:
        return tuple(count(pl.col(_values_of(column))).alias(state) for state, column in self.counted.items())

    def _by_group(self, *, are_states: bool) -> Aggregating:
        """Returns a reducer for whole groups, since Polars counts a group's values faster than it groups by them."""
        others = self.others
        if are_states:
            others = replace(others, partials=others.merges, order=(), shortcuts=())
        return replace(others, partials=(*others.partials, *self._counts(distinct_count)))

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        first, rest = self._by_value()
        rows = self._with_values(rows)
        distinct = (rows.lazy().select(keys).unique().collect() for keys in rest)
        return pl.concat([first.partial(rows, task), *distinct], how="diagonal")

    def merge(self, states: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        return replace(self.others, keys=self.keys).merge(states, task)

    def finish(self, states: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        counts = self._counts(lambda values: values.is_not_null().cast(pl.Int64))
        return states.with_columns(counts).drop(self.keys[len(self.others.keys) :])

    def at_once(self, rows: pl.DataFrame, task: Task, *, are_states: bool) -> pl.DataFrame:
        if self.calls_python or not is_flat(rows.schema):
            return super().at_once(rows, task, are_states=are_states)
        return self._by_group(are_states=are_states).partial(rows if are_states else self._with_values(rows), task)
