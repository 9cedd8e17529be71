"""The methods of a pipe that match its rows with those of another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import polars as pl

from cascade_dagster.common.errors import CascadeError, check_choice
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.checks import ValidatedJoin
from cascade_dagster.pipes.arguments import (
    Columns,
    Keyed,
    as_expr,
    as_keys,
    keys_per_input,
    non_empty,
    stage,
    without_order,
)
from cascade_dagster.pipes.computed_columns import ComputedJoinKeys
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.methods.writable import Writable
from cascade_dagster.pipes.running import KeySet


class Joining(Writable):
    @explains_unknown_options
    def join(
        self,
        other: Joining,
        on: Keyed | Sequence[Columns] | None = None,
        how: Literal["inner", "left", "right", "full", "semi", "anti", "cross"] = "inner",
        *,
        left_on: Keyed | None = None,
        right_on: Keyed | None = None,
        strategy: Literal["auto", "cogroup", "hash", "bloom"] = "auto",
        nulls_equal: bool = False,
        where: pl.Expr | None = None,
        suffix: str | None = None,
        validate: Literal["m:m", "m:1", "1:m", "1:1"] = "m:m",
    ) -> Self:
        """Join on equal keys. `on` gives one set of key columns; `left_on` and `right_on` keep both.

        `how` is "inner", "left", "right", "full", "semi", "anti" or "cross". `where` is a further condition for a pair
        to match. Without keys it makes a range join, and must bound a column of one side by the other's, as
        `pl.col("at").is_between("start", "end")` does. `strategy` ("auto", "cogroup", "hash" or "bloom")
        never changes the rows.

        A name that both sides have is an error, unless a `suffix` renames the right's, also for `where`. `validate`
        fails the run if a key repeats on a side that it marks with 1.
        """
        with stage("join") as origin:
            check_choice("how", how, ("inner", "left", "right", "full", "semi", "anti", "cross"))
            check_choice("strategy", strategy, ("auto", "cogroup", "hash", "bloom"))
            computed = ComputedJoinKeys()
            keys, coalesce = keys_per_input(computed.as_names(on, left_on, right_on), 2)
            has_keys = bool(keys[0])
            is_valid = not has_keys if how == "cross" else has_keys or where is not None
            if not is_valid:
                raise CascadeError("a cross join takes no keys; any other needs on, left_on and right_on, or where")
            if where is not None and how in ("right", "full"):
                raise CascadeError(f"where does not apply to a {how} join")
            check_choice("validate", validate, ("m:m", "m:1", "1:m", "1:1"))
            if validate != "m:m" and not has_keys:
                raise CascadeError("validate needs a join on keys")
            if not isinstance(suffix, str | None):
                raise CascadeError(f"suffix must be text, not {suffix!r}")
            is_plain = suffix is None and validate == "m:m"
            join: Callable[..., n.Join] = (
                n.Join if is_plain else partial(ValidatedJoin, suffix=suffix, validate=validate)
            )
            joined = join(
                origin=origin,
                inputs=computed.added_to(unordered([self, other]), origin),
                keys=keys,
                coalesce=coalesce,
                how="inner" if how == "cross" else how,
                strategy=strategy,
                nulls_equal=nulls_equal,
                where=None if where is None else Formula(as_expr(where)),
                needs_bounds=not has_keys and how != "cross",
            )
            return replace(self, node=computed.dropped_from(joined, origin, has_right=not joined.only_filters))

    @explains_unknown_options
    def join_asof(
        self,
        other: Joining,
        on: str | pl.Expr | None = None,
        *,
        left_on: str | pl.Expr | None = None,
        right_on: str | pl.Expr | None = None,
        by: Keyed | Sequence[Columns] = (),
        direction: Literal["backward", "forward", "nearest"] = "backward",
        tolerance: Any = None,
        how: Literal["left", "inner", "semi", "anti"] = "left",
    ) -> Self:
        """Each row with the nearest row of `other` that has its `by`, or with nulls. The inputs need no order.

        `direction` is "backward" (at or before it), "forward" or "nearest". `tolerance` is the greatest distance: a
        number, a `timedelta`, or text such as "5m". With `on`, that column is this pipe's; `left_on` and `right_on`
        keep both. Where the names of `by` differ, give a list for each side. Any of these may be an expression, which
        adds no column. `how` is "left", "inner", "semi" or "anti".
        """
        with stage("join_asof") as origin:
            check_choice("how", how, ("left", "inner", "semi", "anti"))
            check_choice("direction", direction, ("backward", "forward", "nearest"))
            computed = ComputedJoinKeys()
            columns, shares = keys_per_input(computed.as_names(on, left_on, right_on), 2)
            if len(columns[0]) != 1:
                raise CascadeError("give one column, either as on, or as left_on and right_on")
            keys, coalesce = keys_per_input(computed.as_names(by), 2)
            joined = n.AsOf(
                origin=origin,
                inputs=computed.added_to(unordered([self, other]), origin),
                keys=keys,
                coalesce=coalesce,
                how=how,
                nearest=n.Nearest((columns[0][0], columns[1][0]), direction, tolerance),
                shares_column=shares,
            )
            return replace(self, node=computed.dropped_from(joined, origin, has_right=how in ("left", "inner")))

    def keep(self, key: Columns, among: Joining | KeySet) -> Self:
        """The rows whose key is in a key set or a pipe. A null key is in none."""
        return self._membership("keep", key, among)

    def exclude(self, key: Columns, among: Joining | KeySet) -> Self:
        """The rows whose key is not in a key set or a pipe."""
        return self._membership("exclude", key, among)

    def batch_query(self, keys: Joining | KeySet, on: Columns | pl.Expr) -> Self:
        """The rows that match one of `keys`, once each. `on` may be an expression for a list of candidate keys."""
        return self._membership("batch_query", on, keys)

    def _membership(self, kind: str, key: Columns | pl.Expr, among: Joining | KeySet) -> Self:
        with stage(kind) as origin:
            if not isinstance(among, Joining | KeySet):
                raise CascadeError("the keys must be a pipe or a cd.KeySet; for a few values, filter with is_in()")
            is_computed = kind == "batch_query" and isinstance(key, pl.Expr)
            return replace(
                self,
                node=n.Membership(
                    origin=origin,
                    inputs=unordered([self] if isinstance(among, KeySet) else [self, among]),
                    keys=() if is_computed else non_empty(as_keys(key), "a key"),
                    candidates=Formula(as_expr(key)) if is_computed else None,
                    keep=kind != "exclude",
                    key_set=among.name if isinstance(among, KeySet) else None,
                ),
            )


def nodes_of(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    for pipe in pipes:
        if not isinstance(pipe, Joining):
            raise CascadeError(f"expected a pipe, not {type(pipe).__name__}; a table becomes one with cd.from_table()")
    return tuple(pipe.node for pipe in non_empty(tuple(pipes), "one pipe"))


def unordered(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    """Returns the pipes' nodes, as the inputs of a stage that keeps no order."""
    return without_order(nodes_of(pipes))
