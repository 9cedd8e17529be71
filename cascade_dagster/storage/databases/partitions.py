"""Which of a database table's rows belong to a partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage.base import PartitionKey
from cascade_dagster.storage.databases.base import quoted

COLUMN = "cascade_partition"
"""Holds each row's partition key, in a table that the engine made under one without `partition_by`."""


def _ends(partition: PartitionKey, column: str, dtype: pl.DataType) -> pl.Series:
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


def holds(partition: PartitionKey, values: pl.Series) -> bool:
    ends = _ends(partition, values.name, values.dtype)
    inside = values == ends if len(ends) == 1 else (values >= ends.head(1)) & (values < ends.tail(1))
    return bool(inside.fill_null(False).all())


def as_sql(partition: PartitionKey, column: str, dtype: pl.DataType, bind: Callable[[pl.Series], str]) -> str:
    """`bind` gives the SQL for one value."""
    ends, name = _ends(partition, column, dtype), quoted(column)
    if len(ends) == 1:
        return f"{name} = {bind(ends)}"
    return f"({name} >= {bind(ends.head(1))} AND {name} < {bind(ends.tail(1))})"


def column_of(given: str | None, columns: Mapping[str, object] | Sequence[str]) -> str | None:
    return given or (COLUMN if COLUMN in columns else None)


def unknown_rows(table: str) -> CascadeError:
    return CascadeError(
        f"nothing says which rows of {table} are this partition's; pass partition_by= with the column that holds its "
        "key or a time within it, or use mode='merge'"
    )
