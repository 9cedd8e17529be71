"""Adds the values of files' folders, and their names, to a Polars scan of those files."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import polars as pl

from cascade_dagster.common.hidden import hidden

_ROW = hidden("scanned row")


def with_constants(rows: pl.LazyFrame, parts: Sequence[tuple[pl.DataFrame, float]]) -> pl.LazyFrame:
    """`parts` has, for each part of the scan in order, its one row of constants and its number of rows.

    A row's position says which part it is of. So many folders are still one scan, and not a union of one for each.
    """
    constants, heights = [], []
    for _, alike in groupby(parts, lambda part: id(part[0])):
        run = list(alike)
        constants.append(run[0][0])
        heights.append(sum(map(itemgetter(1), run)))
    if len(constants) == 1:
        return rows.with_columns(pl.lit(column).first() for column in constants[0])
    ends = np.cumsum(heights).astype(np.int64)

    def values_at(column: pl.Series, positions: pl.Series) -> pl.Series:
        return column.gather(np.searchsorted(ends, positions.to_numpy(), side="right"))

    return rows.with_row_index(_ROW).with_columns(
        pl.col(_ROW).map_batches(partial(values_at, column), column.dtype, is_elementwise=True).alias(column.name)
        for column in pl.concat(constants, rechunk=True)
    )
