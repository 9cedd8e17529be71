"""Which values of a column lie in a partition: its key, or the times of its window."""

from __future__ import annotations

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage.base import PartitionKey


def ends_of(partition: PartitionKey, column: str, dtype: pl.DataType) -> pl.Series:
    """The one value that the column has in the partition, or the start and end of its times."""
    if partition.window and dtype in (pl.Date, pl.Datetime):
        is_zoned = getattr(dtype, "time_zone", None)
        times = pl.Series(column, [each if is_zoned else each.replace(tzinfo=None) for each in partition.window])
        if dtype == pl.Date and not (times == times.dt.truncate("1d")).all():
            raise CascadeError(f"column {column!r} has dates, which cannot tell the hours of a day apart")
        return times.cast(dtype)
    value = pl.Series(column, [partition.key]).cast(dtype, strict=False)
    if value.cast(pl.String).item() != partition.key:
        raise CascadeError(f"column {column!r} is {dtype}, and cannot hold the partition key {partition.key!r}")
    return value


def inside(partition: PartitionKey, values: pl.Series) -> pl.Series:
    ends = ends_of(partition, values.name, values.dtype)
    return (values == ends if len(ends) == 1 else (values >= ends.head(1)) & (values < ends.tail(1))).fill_null(False)
