"""Aggregators that users write: in Python, or as a Polars expression."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, as_schema, hidden, require_columns
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Order


class Aggregator(Aggregation):
    """Your own aggregator, which runs partly before the shuffle. Subclass it, and pass `YourClass("column")`.

    `returns` is the type of the result. A state is any value that can be pickled. Values arrive in no set order and
    in any number of parts, so `merge` must be associative and commutative.
    """

    returns: Any

    @abstractmethod
    def partial(self, values: list[Any]) -> Any:
        """The state for some of a group's values. Nulls are left out, so the list may be empty."""

    @abstractmethod
    def merge(self, left: Any, right: Any) -> Any:
        """The state for the values of both."""

    @abstractmethod
    def finish(self, state: Any) -> Any:
        """The group's result."""

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        """Each step only gathers a list for each group. The engine then calls the matching method on it."""
        name = state("python")
        return Steps(
            [self.value.drop_nulls().implode().alias(name)], [pl.col(name).drop_nulls().implode()], pl.col(name)
        )

    def dtype(self, schema: Schema, order: Order) -> pl.DataType:
        if not hasattr(self, "returns") or not isinstance(getattr(self, "column", None), str):
            raise CascadeError(f"{type(self).__name__} must set `returns` to a type, and be given a column")
        require_columns(schema, self.reads)
        return as_schema({"result": self.returns})["result"]


class WholeGroup(Aggregation):
    """Any Polars aggregation. The engine cannot take it apart, so it sees each group whole."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(None)
        self.formula = formula

    @property
    def reads(self) -> frozenset[str]:
        return self.formula.reads

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        expr = self.formula.expr
        value = expr if expr.meta.is_scalar(schema=schema) else expr.implode()
        return Steps([value.alias(state("value"))], None, pl.col(state("value")), ordered=True)

    def dtype(self, schema: Schema, order: Order) -> pl.DataType:
        require_columns(schema, self.reads)
        check_order(self.formula, order)
        partial = self.steps(schema, hidden, order).partial
        return self.formula.types(schema, lambda frame: frame.group_by(pl.lit(0)).agg(partial))[hidden("value")]


def check_order(formula: Formula, order: Order, *, beside_rows: bool = False) -> None:
    if not order and formula.depends_on_order(beside_rows=beside_rows):
        raise CascadeError(f"{formula} depends on the order of the rows: write group_by(keys, sort_by=...)")
