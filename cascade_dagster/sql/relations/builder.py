"""Makes the logical nodes of one query, and the names of their columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import polars as pl

from cascade_dagster.columns.keys import Order
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.composite import extended
from cascade_dagster.sql.scalars.values import Value, integer_literal

KeyPair = tuple[Value, Value]
"""Two values that a join matches: the left side's and the right side's."""


class Builder:
    """Every column gets a name of its own, so that an expression means the same on any rows that have its columns."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._numbers = count()

    def new_name(self, shown_as: str) -> str:
        return hidden(f"{next(self._numbers):08x} {shown_as}")

    def table(self, frame: pl.DataFrame) -> n.Node:
        return n.TableSource(origin=self.origin, frame=frame)

    def one_row(self) -> n.Node:
        return self.table(pl.DataFrame({self.new_name("row"): [True]}))

    def pick(self, rows: n.Node, passes: Mapping[str, str]) -> n.Node:
        return n.Pick(origin=self.origin, inputs=(rows,), passes=passes)

    def with_columns(self, rows: n.Node, values: Iterable[Value], shown_as: str = "value") -> tuple[n.Node, list[str]]:
        """Returns rows that have each value as a column, and those columns."""
        names, computed = [], []
        for value in values:
            names.append(value.without_months().column or self.new_name(shown_as))
            if value.column is None:
                computed.append(value.expr.alias(names[-1]))
        return extended(self.origin, rows, computed) if computed else rows, names

    def filter(self, rows: n.Node, conditions: Iterable[pl.Expr]) -> n.Node:
        """A condition that may raise comes after those that cannot, and sees only the rows that passed so far."""
        safe: list[pl.Expr] = []
        risky: list[pl.Expr] = []
        for condition in conditions:
            (safe if Formula(condition).cannot_raise(rows.schema) else risky).append(condition)
        for condition in [safe[0].and_(*safe[1:]), *risky] if safe else risky:
            rows = n.Filter(origin=self.origin, inputs=(rows,), condition=Formula(condition))
        return rows

    def distinct(self, rows: n.Node, columns: Iterable[str]) -> n.Node:
        passes = {name: name for name in columns}
        return n.Unique(origin=self.origin, inputs=(self.pick(rows, passes),), keys=tuple(passes))

    def aggregate(self, rows: n.Node, keys: Iterable[str], aggregations: Mapping[str, Aggregation]) -> n.Node:
        unique_keys = tuple(dict.fromkeys(keys))
        return n.Aggregate(origin=self.origin, inputs=(rows,), keys=unique_keys, aggregations=aggregations)

    def window(self, rows: n.Node, keys: Iterable[str], order: Order, values: Mapping[str, pl.Expr]) -> n.Node:
        formulas = tuple(Formula(value.alias(name)) for name, value in values.items())
        unique_keys = tuple(dict.fromkeys(keys))
        return n.Window(origin=self.origin, inputs=(rows,), keys=unique_keys, order=order, values=formulas)

    def limit(self, rows: n.Node, count: int) -> n.Node:
        return n.Limit(origin=self.origin, inputs=(rows,), rows=count)

    def merge(self, parts: Iterable[n.Node]) -> n.Node:
        return n.Merge(origin=self.origin, inputs=tuple(parts), fills_missing=True)

    def with_keys(self, rows: n.Node, values: Sequence[Value]) -> tuple[n.Node, tuple[str, ...]]:
        """As `with_columns`, but a column that comes twice is copied, since a join's keys must differ."""
        columns = [value.column for value in values]
        distinct = [
            Value(value.expr.alias("key"), value.dtype) if value.column in columns[:place] else value
            for place, value in enumerate(values)
        ]
        rows, names = self.with_columns(rows, distinct, "key")
        return rows, tuple(names)

    def join(
        self,
        left: n.Node,
        right: n.Node,
        how: str = "inner",
        pairs: Sequence[KeyPair] = (),
        conditions: Sequence[pl.Expr] = (),
        *,
        nulls_equal: bool = False,
    ) -> n.Node:
        tested = {name for condition in conditions for name in condition.meta.root_names()}
        if how in ("semi", "anti") and not pairs and tested.isdisjoint(right.schema):
            pairs = [(integer_literal(0), integer_literal(0))]  # The right side must keep some column.
        left, left_keys = self.with_keys(left, [pair[0] for pair in pairs])
        right, right_keys = self.with_keys(right, [pair[1] for pair in pairs])
        return n.Join(
            origin=self.origin,
            inputs=(left, right),
            keys=(left_keys, right_keys),
            coalesce=False,
            how=how,
            nulls_equal=nulls_equal,
            where=Formula(conditions[0].and_(*conditions[1:])) if conditions else None,
        )
