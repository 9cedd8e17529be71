"""Checks that compare a row with other rows. Each computes a hidden column, which a plain `Expect` then tests."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import require_columns
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.hidden import hidden_as, shown
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.base import Node, node
from cascade_dagster.logical.nodes.composite import Composite, extended, selected
from cascade_dagster.logical.nodes.groups import Unique
from cascade_dagster.logical.nodes.joins import Join, Membership
from cascade_dagster.logical.nodes.rows import Expect, Rename
from cascade_dagster.logical.nodes.windowed import Windowed

CHECK_RESULT = hidden_as("check", "whether a row passes")


@node
class ExpectAcrossRows(Composite, Expect):
    """An `expect` whose condition has windows."""

    may_shuffle = True

    def expanded(self, *inputs: Node) -> Node:
        rows, result = self._with_result(*inputs), Formula(pl.col(CHECK_RESULT))
        tested = self._as_plain(Expect, inputs=(rows,), condition=result, wording=self.description)
        return Rename(origin=self.origin, inputs=(tested,), names={CHECK_RESULT: None})

    def _origin_of(self, work: str) -> Origin:
        """The check's row counts are kept by its origin, so the work before it must be counted under another."""
        return replace(self.origin, kind=f"{self.origin.kind} {work}")

    def _with_result(self, *inputs: Node) -> Node:
        """Returns the rows with the column `CHECK_RESULT`."""
        result = Formula(self.condition.expr.alias(CHECK_RESULT))
        rows = Windowed(origin=self._origin_of("window"), inputs=inputs, values=(result,))
        if rows.schema[CHECK_RESULT] != pl.Boolean:
            raise CascadeError(f"the condition {self.condition} must give booleans, not {rows.schema[CHECK_RESULT]}")
        return rows


@node
class ExpectReferences(ExpectAcrossRows):
    """A row passes if its key is in the second input, or if the `condition` exempts it."""

    keys: Keys

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:  # type: ignore[override]
        return (self.keys, ())

    def _with_result(self, *inputs: Node) -> Node:
        origin = self._origin_of("join")
        rows, among = inputs
        member_keys = Membership(origin=origin, inputs=inputs, keys=self.keys, keep=True).member_keys(among.schema)
        copies = tuple(hidden_as(key, "referenced") for key in member_keys)
        members = selected(origin, among, map(pl.Expr.alias, map(pl.col, member_keys), copies))
        distinct = Unique(origin=origin, inputs=(members,), keys=copies)
        joined = Join(origin=origin, inputs=(rows, distinct), keys=(self.keys, copies), coalesce=False, how="left")
        passes = self.condition.expr | pl.col(copies[0]).is_not_null()
        tested = extended(origin, joined, [passes.alias(CHECK_RESULT)])
        return Rename(origin=origin, inputs=(tested,), names=dict.fromkeys(copies))


def is_only_row_of(keys: Keys) -> pl.Expr:
    return pl.len().over(keys) == 1


def has_null_in(keys: Keys) -> pl.Expr:
    return pl.any_horizontal(pl.col(key).is_null() for key in keys)


def with_unique_keys(origin: Origin, rows: Node, keys: Keys, wording: str, *, nulls_equal: bool) -> Node:
    """Returns the rows, and fails the run if a key repeats. It is part of another stage, so no level turns it off."""
    require_columns(rows.schema, keys)
    condition = is_only_row_of(keys) if nulls_equal else is_only_row_of(keys) | has_null_in(keys)
    return ExpectAcrossRows(
        origin=replace(origin, kind=f"{origin.kind} keys"),
        inputs=(rows,),
        condition=Formula(condition),
        level="valid",
        wording=f"one row for each {shown(', '.join(keys))} {wording}",
    )


@node
class ValidatedJoin(Composite, Join):
    """A join with Polars' `suffix` and `validate`."""

    suffix: str | None
    validate: str

    def expanded(self, *inputs: Node) -> Node:
        sides = list(inputs)
        for side, name in enumerate(("left", "right")):
            if self.validate.split(":")[side] == "1":
                wording = f"on the {name} side, as validate={self.validate!r} says"
                sides[side] = with_unique_keys(
                    self.origin, sides[side], self.keys[side], wording, nulls_equal=self.nulls_equal
                )
        (left, right), (left_keys, right_keys) = sides, self.keys
        if self.suffix is not None:
            shared_keys = right_keys if self.coalesce else ()
            clashes = (name for name in right.schema if name in left.schema and name not in shared_keys)
            names = {name: name + self.suffix for name in clashes}
            right = Rename(origin=self.origin, inputs=(right,), names=names)
            right_keys = tuple(names.get(key, key) for key in right_keys)
        return self._as_plain(Join, inputs=(left, right), keys=(left_keys, right_keys))
