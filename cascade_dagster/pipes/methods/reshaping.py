"""The methods of a pipe that compute, choose or reshape its columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.pipes.arguments import (
    Columns,
    as_formulas,
    as_keys,
    flatten,
    non_empty,
    projection,
    stage,
)
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.methods.writable import Writable


class Reshaping(Writable):
    def with_columns(self, *exprs: Any, **named: Any) -> Self:
        """Add or replace columns. Expressions must be row-wise, or windows with `.over(keys, order_by=)`."""
        with stage("with_columns") as origin:
            return replace(self, node=projection(self.node, origin, as_formulas(exprs, named), keeps_rest=True))

    def select(self, *exprs: Any, **named: Any) -> Self:
        """Keep only these columns and expressions."""
        with stage("select") as origin:
            return replace(self, node=projection(self.node, origin, as_formulas(exprs, named), keeps_rest=False))

    @explains_unknown_options
    def drop(self, *columns: Any) -> Self:
        """Remove columns, given by name or by a Polars selector."""
        with stage("drop") as origin:
            given = flatten(columns)
            if len(given) == 1 and pl.selectors.is_selector(given[0]):
                return replace(
                    self,
                    node=n.Compute(origin=origin, inputs=(self.node,), values=(Formula(~given[0]),), keeps_rest=False),
                )
            return replace(self, node=n.Rename(origin=origin, inputs=(self.node,), names=dict.fromkeys(as_keys(given))))

    @explains_unknown_options
    def rename(self, mapping: Mapping[str, str]) -> Self:
        """Give columns new names. They keep their places."""
        with stage("rename") as origin:
            if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
                raise CascadeError(f"expected a mapping of old names to new ones, not {mapping!r}")
            return replace(self, node=n.Rename(origin=origin, inputs=(self.node,), names=dict(mapping)))

    def explode(self, *columns: Columns, empty_as_null: bool = False, keep_nulls: bool = True) -> Self:
        """One row for each element of a list. As in Polars, an empty list gives no row and a null list gives one."""
        with stage("explode") as origin:
            lists = non_empty(as_keys(columns), "a column")
            return replace(
                self,
                node=n.Explode(
                    origin=origin,
                    inputs=(self.node,),
                    columns=lists,
                    empty_as_null=empty_as_null,
                    keep_nulls=keep_nulls,
                ),
            )

    def unpivot(
        self, on: Any = None, index: Any = None, *, variable_name: str = "variable", value_name: str = "value"
    ) -> Self:
        """A row for each of the columns `on`, with its name and its value beside the `index` columns.

        Either may be left out, to mean all the other columns. Selectors work.
        """
        with stage("unpivot") as origin:
            chosen, kept = as_formulas([on], {}), as_formulas([index], {})
            if not all(selector.expr.meta.is_column_selection() for selector in (*chosen, *kept)):
                raise CascadeError("unpivot takes columns' names or selectors; compute others first, in with_columns()")
            keeps_all_others = index is None and bool(chosen)
            return replace(
                self,
                node=n.Unpivot(
                    origin=origin,
                    inputs=(self.node,),
                    on=chosen,
                    index=None if keeps_all_others else kept,
                    names=(variable_name, value_name),
                ),
            )
