"""The methods of a pipe that do what Polars' frames do to nulls, types and structs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from typing import Any, Literal, Self

import polars as pl
import polars.selectors as cs

from cascade_dagster.common.errors import CascadeError, Origin, check_choice
from cascade_dagster.logical.nodes import Filter
from cascade_dagster.logical.nodes.composite import Unnest
from cascade_dagster.pipes.arguments import as_formulas, as_selector, flatten, projection, stage
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.methods.writable import Writable

_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Int128, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64, pl.UInt128)


class Cleaning(Writable):
    def drop_nulls(self, subset: Any = None) -> Self:
        """Remove the rows with a null in any column, or in any of `subset`. Selectors work."""
        with stage("drop_nulls") as origin:
            columns = cs.all() if subset is None else as_selector(subset)
            (condition,) = as_formulas([pl.all_horizontal(pl.lit(True), columns.as_expr().is_not_null())], {})
            return replace(self, node=Filter(origin=origin, inputs=(self.node,), condition=condition))

    @explains_unknown_options
    def fill_null(
        self,
        value: Any = None,
        strategy: Literal["zero", "one", "min", "max", "mean"] | None = None,
        *,
        matches_supertype: bool = True,
    ) -> Self:
        """Replace nulls, in the columns whose type suits the `value`, or in all of them by a `strategy`."""
        with stage("fill_null") as origin:
            if (value is None) == (strategy is None):
                raise CascadeError("give either a value or a strategy")
            if strategy is None:
                return self._replacing(origin, [_suited_to(value, matches_supertype).as_expr().fill_null(value)])
            if str(strategy) in ("forward", "backward"):
                raise CascadeError(
                    f"rows have no order; write with_columns(pl.col(name).{strategy}_fill().over(keys, order_by=...))"
                )
            check_choice("strategy", strategy, ("zero", "one", "min", "max", "mean"))
            if strategy in ("zero", "one"):
                return self._replacing(origin, [pl.all().fill_null(strategy=strategy)])
            return self._replacing(origin, _filled_with_total(strategy))

    def cast(self, dtypes: Any, *, strict: bool = True) -> Self:
        """Convert every column to one type, or by a mapping from names, selectors or types to new types.

        Without `strict`, a value that cannot be converted becomes null.
        """
        with stage("cast") as origin:
            targets = dtypes.items() if isinstance(dtypes, Mapping) else [(cs.all(), dtypes)]
            try:
                casts = [as_selector(columns).as_expr().cast(dtype, strict=strict) for columns, dtype in targets]
            except TypeError as error:
                raise CascadeError(f"expected a type, or a mapping of columns to types: {error}") from None
            return self._replacing(origin, casts)

    def unnest(self, columns: Any = None, *more_columns: Any, separator: str | None = None) -> Self:
        """Put the fields of structs (by default, of all) in their columns' places. Selectors work.

        With a `separator`, each new name starts with its struct's.
        """
        with stage("unnest") as origin:
            given = flatten([columns, more_columns])
            structs = cs.struct() if columns is None and not given else as_selector(given)
            unnested = Unnest(
                origin=origin, inputs=(self.node,), selectors=as_formulas([structs], {}), separator=separator
            )
            return replace(self, node=unnested)

    def _replacing(self, origin: Origin, values: list[pl.Expr]) -> Self:
        return replace(self, node=projection(self.node, origin, as_formulas(values, {}), keeps_rest=True))


def _suited_to(value: Any, matches_supertype: bool) -> cs.Selector:
    """Returns the columns that Polars fills with such a value."""
    columns_by_kind = {
        bool: cs.boolean(),
        int: cs.numeric() if matches_supertype else cs.by_dtype(pl.Int64),
        float: cs.numeric() if matches_supertype else cs.by_dtype(pl.Float64),
        datetime: cs.datetime(),
        date: cs.date(),
        time: cs.time(),
        timedelta: cs.duration(),
        str: cs.string(include_categorical=True),
    }
    for kind, columns in columns_by_kind.items():
        if isinstance(value, kind):
            return columns | cs.by_dtype(pl.Null)
    return cs.all()


def _filled_with_total(strategy: str) -> list[pl.Expr]:
    """A constant key makes all the rows one window. A plain total in it needs no memory for the rows."""

    def total(columns: pl.Expr) -> Any:
        return getattr(columns, strategy)().over(pl.lit(0))

    if strategy != "mean":
        return [pl.all().fill_null(total(pl.all()))]
    integers = [pl.col(dtype).fill_null(total(pl.col(dtype)).cast(dtype)) for dtype in _INTEGERS]
    floats, others = cs.float().as_expr(), (~cs.float() - cs.integer()).as_expr()
    return [*integers, floats.fill_null(total(floats)), others.fill_null(strategy="mean").over(pl.lit(0))]
