"""The frame of a window: which rows of its partition each row's aggregate takes in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.keys import Order
from cascade_dagster.common.errors import CascadeError

ROW_NUMBER = pl.int_range(1, pl.len() + 1, dtype=pl.Int64)


class Total(NamedTuple):
    """One aggregate in three forms. Their values for a frame without values do not matter."""

    whole: pl.Expr
    so_far: pl.Expr | None = None
    """Over the rows up to each row."""
    from_here: pl.Expr | None = None
    """Over the rows from each row on."""


def starts_peers(order: Order) -> pl.Expr:
    """Whether each row is the first of those that the order cannot tell apart."""
    changes = (pl.col(key.column).ne_missing(pl.col(key.column).shift()) for key in order)
    return (ROW_NUMBER == 1).or_(*changes)


def ends_peers(order: Order) -> pl.Expr:
    changes = (pl.col(key.column).ne_missing(pl.col(key.column).shift(-1)) for key in order)
    return (pl.len() == ROW_NUMBER).or_(*changes)


def _spread(values: pl.Expr, is_source: pl.Expr, fill: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """Gives each row the value of the nearest source row, even if that is null."""
    return pl.when(fill(pl.when(is_source).then(values.is_not_null()))).then(fill(pl.when(is_source).then(values)))


@dataclass(frozen=True)
class Frame:
    order: Order
    counts_rows: bool
    """Whether it is ROWS. In RANGE and GROUPS, a row comes with its peers."""
    start: int | None
    end: int | None
    """Each is None if it is unbounded, and negative if it is before the row."""
    index: str | None = None
    """For a frame with two bounds, an ascending column of integers in which they are distances."""

    def apply(self, total: Total) -> pl.Expr:
        """Returns the aggregate over each row's frame."""
        if self.start is None and self.end is None:
            return total.whole
        if self.start is not None and self.end is not None:
            period, offset = f"{self.end - self.start + 1}i", f"{self.start - 1}i"
            return total.whole.rolling(str(self.index), period=period, offset=offset)
        running, distance = (total.so_far, self.end) if self.start is None else (total.from_here, self.start)
        if running is None or distance is None:
            raise CascadeError("this function takes a whole partition or a frame with two bounds, and no running frame")
        if not self.counts_rows:
            if self.start is None:
                return _spread(running, ends_peers(self.order), pl.Expr.backward_fill)
            return _spread(running, starts_peers(self.order), pl.Expr.forward_fill)
        if distance == 0:
            return running
        has_all = ROW_NUMBER + distance > pl.len() if self.start is None else ROW_NUMBER + distance < 1
        return pl.when(has_all).then(total.whole).otherwise(running.shift(-distance))
