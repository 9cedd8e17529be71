"""The statistics that a Delta or Iceberg log records for a data file.

Other engines skip a file by these, and delete it whole if they show that every row matches. So they are computed from
the rows, and not from the Parquet footer, whose bounds leave out NaN and any row group with a long text.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import TEXT
from cascade_dagster.connectors.formats.parquet.opening import row_groups
from cascade_dagster.connectors.formats.parquet.pages import byte_span

_MAX_BOUND_LENGTH = 64
_SURROGATES = range(0xD800, 0xE000)


@dataclass(frozen=True)
class ColumnStatistics:
    """No value lies outside the bounds. A column has both bounds or neither.

    Dates, times and decimals are given as the integers in which Polars holds them.
    """

    stored_bytes: int
    null_count: int
    nan_count: int | None = None
    lower: Any = None
    upper: Any = None

    def truncated(self, length: int) -> ColumnStatistics:
        """Returns the statistics with bounds of at most so many characters or bytes, if they are text or binary."""
        if not isinstance(self.upper, str | bytes):
            return self
        upper = self.upper if len(self.upper) <= length else above_prefix(self.upper[:length])
        return replace(self, lower=None if upper is None else self.lower[:length], upper=upper)


@dataclass
class ValueStatistics:
    """Of the rows that have gone into a file so far. The columns' `stored_bytes` are not known yet."""

    rows: int = 0
    columns: dict[str, ColumnStatistics] = field(default_factory=dict)

    def add(self, rows: pl.DataFrame) -> None:
        for values in rows:
            if not values.dtype.is_nested():
                new, old = _column_statistics(values), self.columns.get(values.name)
                self.columns[values.name] = _united([(old, self.rows), (new, rows.height)]) if old else new
        self.rows += rows.height


def _united(parts: Sequence[tuple[ColumnStatistics, int]]) -> ColumnStatistics:
    """Each part comes with its number of rows. One that has values but no bounds leaves the whole without bounds."""
    nan_counts = [part.nan_count for part, _ in parts if part.nan_count is not None]
    counts = ColumnStatistics(0, sum(part.null_count for part, _ in parts), sum(nan_counts) if nan_counts else None)
    with_values = [part for part, rows in parts if part.null_count < rows]
    if not with_values or any(part.upper is None for part in with_values):
        return counts
    lower, upper = min(part.lower for part in with_values), max(part.upper for part in with_values)
    return replace(counts, lower=lower, upper=upper)


@dataclass(frozen=True)
class FileStatistics:
    """Nested columns have no entry, which tells a reader nothing about them."""

    columns: Mapping[str, ColumnStatistics]
    row_group_offsets: tuple[int, ...]

    @classmethod
    def of(cls, values: ValueStatistics, metadata: Any) -> FileStatistics:
        """`metadata` is the Parquet footer of the file that holds the rows. Only sizes and offsets come from it."""
        groups = row_groups(metadata)
        columns = {}
        for position, leaf in enumerate(metadata.schema):
            if leaf.name == leaf.path:
                stored_bytes = sum(group.column(position).total_compressed_size for group in groups)
                columns[leaf.name] = replace(values.columns[leaf.name], stored_bytes=stored_bytes)
        return cls(columns, tuple(byte_span(group.column(0)).start for group in groups))


def _column_statistics(values: pl.Series) -> ColumnStatistics:
    nan_count = int(values.is_nan().sum()) if values.dtype.is_float() else None
    counts = ColumnStatistics(0, values.null_count(), nan_count)
    if nan_count:  # Readers differ in whether NaN is above all numbers, or apart from them.
        return counts
    physical = values.to_physical()
    lower, upper = physical.min(), physical.max()
    if values.dtype.is_float():  # Some readers put -0.0 below 0.0.
        lower = -0.0 if lower == 0 else lower
        upper = 0.0 if upper == 0 else upper
    bounded = replace(counts, lower=lower, upper=upper)
    return bounded.truncated(_MAX_BOUND_LENGTH) if values.dtype in TEXT else bounded


def above_prefix(prefix: str | bytes) -> str | bytes | None:
    """Returns a value that is greater than all those that start with the prefix, if there is one."""
    if isinstance(prefix, bytes):
        head = prefix.rstrip(b"\xff")
        return head[:-1] + bytes([head[-1] + 1]) if head else None
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return None
    following = ord(stem[-1]) + 1
    return stem[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)
