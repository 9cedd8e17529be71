"""What an aggregator must provide."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, empty, require_columns
from cascade_dagster.columns.keys import Order, SortKey, columns_of
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden, shown
from cascade_dagster.logical.expressions.formulas import Formula

STATE_BYTES = 16  # of one column of a state, for one group

Input = str | pl.Expr
StateName = Callable[[str], str]


@dataclass(frozen=True)
class Shortcut:
    """Faster ways to some states, by name. They hold while `column` has no nulls and its total stays within `limit`."""

    column: str
    partial: Mapping[str, pl.Expr]
    limit: float = math.inf

    def holds_for(self, rows: pl.DataFrame) -> bool:
        values: Any = rows.get_column(self.column)
        if values.has_nulls():
            return False
        if self.limit == math.inf or values.is_empty():
            return True
        return max(abs(float(values.min())), abs(float(values.max()))) * len(values) <= self.limit


@dataclass(frozen=True)
class Contest:
    """Says that only a group's first so many `rows` in an order matter, with any that tie with them."""

    order: SortKey
    rows: int = 1

    @classmethod
    def common_to(cls, contests: Sequence[Contest | None]) -> Contest | None:
        """Returns one that keeps the winners of them all, if they go by the same order."""
        known = [contest for contest in contests if contest]
        if len(known) < len(contests) or len({contest.order for contest in known}) != 1:
            return None
        return max(known, key=lambda contest: contest.rows)


@dataclass(frozen=True)
class Steps:
    """How an aggregation is computed in parts, as expressions over a group."""

    partial: list[pl.Expr]
    """Reduces some of a group's rows to state columns."""
    merge: list[pl.Expr] | None
    """Reduces states to the same state columns, and skips null states. None if each group is needed whole."""
    finish: pl.Expr
    """Gives the result from a group's one state."""
    ordered: bool = False
    """Whether `partial` must get the rows in the grouping's `sort_by` order."""
    distinct: Mapping[str, str] = field(default_factory=dict)
    """Further states, which the engine makes. Each counts the distinct values of its column, nulls aside."""
    whole: Steps | None = None
    """A faster way to the result, for groups that are whole anyway."""
    shortcuts: Sequence[Shortcut] = ()
    contest: Contest | None = None

    @property
    def at_once(self) -> Steps:
        """The best steps for groups that are whole."""
        return self.whole or self


def distinct_count(values: pl.Expr) -> pl.Expr:
    """Counts distinct values, nulls aside. Polars streams these two totals, but not a count after `drop_nulls`."""
    return values.n_unique().cast(pl.Int64) - (values.null_count() > 0)


class Aggregation(ABC):
    """One column of `aggregate`."""

    column: str | None
    computed: Formula | None = None
    """An expression that it was given in a column's place. The grouping makes that column first."""
    of_no_rows: int | None = None
    """The result for a group without rows, as in an empty cell of a pivot."""
    calls_python = False

    def __init__(self, column: str | pl.Expr | None) -> None:
        if isinstance(column, pl.Expr):
            formula = Formula(column)
            self.computed = None if formula.column else formula
            column = formula.column or formula.name
        if not isinstance(column, str | None):
            raise CascadeError(f"an aggregator takes a column's name or a Polars expression, not {column!r}")
        self.column = column

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(() if self.column is None else (self.column,))

    @property
    def value(self) -> pl.Expr:
        return pl.col(str(self.column))

    @abstractmethod
    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        """Returns how to compute it. `state` gives a unique column name for each part of the state."""

    def dtype(self, schema: Schema, order: Order) -> pl.DataType:
        """Returns the type of the result, after checking that the aggregation applies to its input."""
        require_columns(schema, self.reads)
        columns = sorted({*self.reads, *columns_of(order)})
        return _cached_result_type(self, order, tuple((name, schema[name]) for name in columns))

    def _result_type(self, schema: Schema, order: Order) -> pl.DataType:
        """Only running the steps shows the type for certain."""
        steps = self.steps(schema, hidden, order).at_once
        states = empty(schema).lazy().group_by(pl.lit(0)).agg(steps.partial)
        return states.select(steps.finish).collect(engine="in-memory").dtypes[0]

    def _wrong_type(self, dtype: pl.DataType) -> CascadeError:
        kind, column = type(self).__name__.lower(), shown(str(self.column))
        return CascadeError(f"{kind} does not apply to column {column!r} of type {dtype}")


@lru_cache(1024)
def _cached_result_type(
    aggregation: Aggregation, order: Order, columns: tuple[tuple[str, pl.DataType], ...]
) -> pl.DataType:
    """Each run, and each rewrite that changes the input's columns, asks again."""
    return aggregation._result_type(dict(columns) or {hidden("any column"): pl.Null()}, order)
