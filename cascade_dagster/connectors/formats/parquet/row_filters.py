"""Applies filters while a split is decoded, so that the other columns are decoded only for the rows that pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.connectors.formats.parquet.encoded_columns import ColumnChunks, EncodedColumn, read_column, taken
from cascade_dagster.kernels import parquet_pages
from cascade_dagster.kernels.columns import Flags
from cascade_dagster.kernels.memory import pooled
from cascade_dagster.kernels.native import Integers, RowNumbers

_MAX_USEFUL_SHARE = 0.8  # If more rows pass, testing each of them twice costs more than it saves.
_SPLITS_TO_REST = 6


@dataclass(eq=False)
class RowFilter:
    """Says which rows a later operator would keep. A reader may use it or not, so that operator still does its work.

    `passes` gets the values of the `columns`, and may get ones that no row has.
    """

    columns: Keys
    passes: Callable[[Sequence[pl.Series]], Flags]
    passed_share: float = 0.5
    """That of the last split on which it was tried."""
    splits_to_rest: int = 0
    dropped_rows: int = 0


def read_filtered(
    stream: pa.NativeFile, columns: Mapping[str, ColumnChunks], rows: RowNumbers, filters: Sequence[RowFilter]
) -> tuple[RowNumbers, Iterator[tuple[str, EncodedColumn]]]:
    """Returns those of the rows that may pass, and their columns, each read in its turn. The strictest goes first."""
    encoded: dict[str, EncodedColumn] = {}
    for row_filter in sorted(filters, key=lambda row_filter: row_filter.passed_share):
        if row_filter.splits_to_rest > 0:
            row_filter.splits_to_rest -= 1
            continue
        for name in set(row_filter.columns).difference(encoded):
            encoded[name] = read_column(stream, columns[name], rows)
        tested = [encoded[name] for name in row_filter.columns]
        passing = _passing(row_filter, tested)
        row_filter.passed_share = 1 if passing is None else len(passing) / len(rows)
        is_useful = row_filter.passed_share < (1 if _is_tried_on_dictionary(tested) else _MAX_USEFUL_SHARE)
        if passing is None or not is_useful:
            row_filter.splits_to_rest = _SPLITS_TO_REST
            continue
        row_filter.dropped_rows += len(rows) - len(passing)
        rows, encoded = taken(rows, passing), {name: column.take(passing) for name, column in encoded.items()}
        if not len(rows):
            return rows, iter(())

    def read(name: str) -> tuple[str, EncodedColumn]:
        return name, encoded.pop(name) if name in encoded else read_column(stream, columns[name], rows)

    return rows, map(read, columns)


def _is_tried_on_dictionary(columns: Sequence[EncodedColumn]) -> bool:
    return len(columns) == 1 and columns[0].repeats_values


def _passing(row_filter: RowFilter, columns: Sequence[EncodedColumn]) -> Integers | None:
    """Returns the positions of the rows that pass, or None if the filter fails, perhaps on a row that it never gets."""
    try:
        if not _is_tried_on_dictionary(columns):
            return np.flatnonzero(row_filter.passes([column.decoded() for column in columns]))
        (column,) = columns
        flags = np.ascontiguousarray(row_filter.passes([column.values()]))
    except LIBRARY_ERRORS:
        return None
    assert len(flags) == column.value_count + column.may_have_nulls
    positions = pooled(len(column.codes), np.int64)
    return positions[: parquet_pages.list_passing(column.codes, flags.view(np.uint8), positions)]
