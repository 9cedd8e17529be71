"""Which of a database table's rows belong to a partition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage.base import PartitionKey
from cascade_dagster.storage.partition_values import ends_of

COLUMN = "cascade_partition"
"""Holds each row's partition key, in a table that the engine made under one without `partition_by`."""


def as_sql(
    partition: PartitionKey, column: str, dtype: pl.DataType, name: str, bind: Callable[[pl.Series], str]
) -> str:
    """`name` is the SQL for the column, and `bind` gives that for one value."""
    ends = ends_of(partition, column, dtype)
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
