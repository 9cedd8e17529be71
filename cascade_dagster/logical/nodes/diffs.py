"""The differences between two versions of a table."""

from __future__ import annotations

from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, require_columns
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.widening import common_type, conformed
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.aggregations.sums import Sum
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.base import Node, node
from cascade_dagster.logical.nodes.checks import with_unique_keys
from cascade_dagster.logical.nodes.composite import Composite, extended, selected
from cascade_dagster.logical.nodes.groups import Aggregate
from cascade_dagster.logical.nodes.joins import Join
from cascade_dagster.logical.nodes.properties import BLOCKING, DETERMINISTIC, RECOMPUTE_ALL
from cascade_dagster.logical.nodes.rows import Filter, Merge


@node
class Diff(Composite):
    """Compares its first input, the old rows, with its second. Without `keys`, it compares whole rows."""

    keys: Keys
    change_column: str

    formulas = ()
    may_shuffle = True
    determinism = DETERMINISTIC
    on_change = RECOMPUTE_ALL
    cost = BLOCKING
    has_side_effects = False

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return (self.keys, self.keys)

    @property
    def detail(self) -> str:
        return f"on {', '.join(self.keys)}" if self.keys else ""

    def expanded(self, *inputs: Node) -> Node:
        return self._by_key(*inputs) if self.keys else self._by_row(*inputs)

    def _by_key(self, old: Node, new: Node) -> Node:
        origin = self.origin
        sides = (self._side(old, "old"), self._side(new, "new"))
        pairs = Join(origin=origin, inputs=sides, keys=self.keys_by_input, coalesce=True, how="full", nulls_equal=True)
        columns = [name for name in old.schema | new.schema if name not in self.keys]
        is_added, is_removed = pl.col(hidden("in old")).is_null(), pl.col(hidden("in new")).is_null()
        differs = pl.any_horizontal(is_added, is_removed, *(_differs(name, old.schema, new.schema) for name in columns))
        differing = Filter(origin=origin, inputs=(pairs,), condition=Formula(differs))
        change = pl.when(is_added).then(pl.lit("added")).when(is_removed).then(pl.lit("removed"))
        values = [*map(pl.col, self.keys), change.otherwise(pl.lit("changed")).alias(self.change_column)]
        for name in columns:
            for side, rows in (("old", old), ("new", new)):
                if name in rows.schema:
                    values.append(pl.col(_on_side(name, side)).alias(f"{name}_{side}"))
        return selected(origin, differing, values)

    def _side(self, rows: Node, side: str) -> Node:
        """Returns the rows with their values under names of this side, and a column that marks their presence."""
        require_columns(rows.schema, self.keys)
        wording = f"among the {side} rows (without on=, whole rows are compared, and may repeat)"
        checked = with_unique_keys(self.origin, rows, self.keys, wording, nulls_equal=True)
        values = (pl.col(name).alias(name if name in self.keys else _on_side(name, side)) for name in rows.schema)
        return selected(self.origin, checked, [*values, pl.lit(True).alias(hidden(f"in {side}"))])

    def _by_row(self, old: Node, new: Node) -> Node:
        """Each old row counts as -1 and each new one as 1, so the rows that both sides have cancel out."""
        origin, balance = self.origin, hidden("balance")
        sides = tuple(extended(origin, rows, [pl.lit(sign).alias(balance)]) for rows, sign in ((old, -1), (new, 1)))
        merged = Merge(origin=origin, inputs=sides, fills_missing=True)
        columns = tuple(old.schema | new.schema)
        totals = Aggregate(origin=origin, inputs=(merged,), keys=columns, aggregations={balance: Sum(balance)})
        differing = Filter(origin=origin, inputs=(totals,), condition=Formula(pl.col(balance) != 0))
        change = pl.when(pl.col(balance) > 0).then(pl.lit("added")).otherwise(pl.lit("removed"))
        copies = pl.col(balance).abs().alias(f"{self.change_column}_count")
        return selected(origin, differing, [*map(pl.col, columns), change.alias(self.change_column), copies])


def _on_side(column: str, side: str) -> str:
    return hidden(f"{side} {column}")


def _differs(column: str, old: Schema, new: Schema) -> pl.Expr:
    """A side that lacks the column counts as null. Values of unlike kinds, such as 1 and "1", always differ."""
    before, after = pl.col(_on_side(column, "old")), pl.col(_on_side(column, "new"))
    if column not in old or column not in new:
        return (before if column in old else after).is_not_null()
    types: list[Any] = [old[column], new[column]]
    try:
        common = common_type(column, types)
    except CascadeError:
        if all(dtype.is_nested() for dtype in types):  # Their items may be equal, but cannot be compared exactly.
            raise
        if all(dtype.is_numeric() for dtype in types):
            return before.ne_missing(after)
        return before.is_not_null() | after.is_not_null()
    return conformed(before, types[0], common).ne_missing(conformed(after, types[1], common))
