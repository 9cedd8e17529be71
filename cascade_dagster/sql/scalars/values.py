"""`Value`: a Polars expression with its SQL type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError

BOOLEAN, TEXT, DATE, NULL = pl.Boolean(), pl.String(), pl.Date(), pl.Null()
INTEGER, BIGINT, HUGEINT, DOUBLE = pl.Int32(), pl.Int64(), pl.Int128(), pl.Float64()
TIMESTAMP, TIMESTAMPTZ, INTERVAL = pl.Datetime("us"), pl.Datetime("us", "UTC"), pl.Duration("us")


@dataclass(frozen=True, eq=False)
class Value:
    expr: pl.Expr
    dtype: Any
    is_literal: bool = False
    """Whether it is an integer or text as written, which takes the type of the value beside it."""
    months: pl.Expr | None = None
    """The months of an interval, which have no fixed length. They must be null where the interval is."""

    @property
    def reads(self) -> set[str]:
        return set(self.expr.meta.root_names())

    @property
    def column(self) -> str | None:
        """The column, if the value is nothing more."""
        return self.expr.meta.output_name() if self.expr.meta.is_column() else None

    def constant(self, what: str) -> Any:
        """Returns the value in Python. `what` names it in the error if it differs from row to row."""
        if self.reads:
            raise CascadeError(f"{what} must be a constant")
        return pl.select(self.expr).to_series().to_list()[0]

    def without_months(self) -> Value:
        if self.months is not None:
            raise CascadeError("an interval of months or years can only be added to a date or subtracted from one")
        return self

    def folded(self) -> Value:
        """Returns a constant as a plain literal, by which a source can skip rows."""
        literal = None if self.expr.meta.is_literal() else evaluated(self.expr)
        return self if literal is None else replace(self, expr=literal)


def evaluated(expr: pl.Expr) -> pl.Expr | None:
    """Returns the expression as a literal, or None if it reads a column or fails."""
    if expr.meta.root_names():
        return None
    try:
        result = pl.select(expr).to_series()
    except LIBRARY_ERRORS:
        return None
    if result.dtype.is_nested():
        return expr
    is_plain_date = result.dtype == DATE and result.dt.year().is_between(1, 9999).all()
    if result.dtype.is_temporal() and not is_plain_date:  # Python's own times have a smaller range and precision.
        ticks = result.to_physical()
        return pl.lit(ticks.item(), ticks.dtype).cast(result.dtype)
    return pl.lit(result.item(), result.dtype)


def column_value(name: str, dtype: Any) -> Value:
    return Value(pl.col(name), dtype)


def null(dtype: Any = NULL) -> Value:
    return Value(pl.lit(None, dtype), dtype)


def text_literal(text: str) -> Value:
    return Value(pl.lit(text, TEXT), TEXT, is_literal=True)


def integer_literal(number: int) -> Value:
    for dtype, bits in ((INTEGER, 31), (BIGINT, 63), (HUGEINT, 127)):
        if abs(number) < 2**bits:
            return Value(pl.lit(number, dtype), dtype, is_literal=True)
    return Value(pl.lit(float(number), DOUBLE), DOUBLE)
