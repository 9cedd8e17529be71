"""The least and greatest values that a Parquet footer records, where they are known to be right."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.connectors.formats.parquet import spark_calendar
from cascade_dagster.connectors.formats.parquet.columns import StoredColumn
from cascade_dagster.connectors.formats.parquet.encoded_columns import TIME_UNITS

_WRITER = re.compile(r"(?P<name>[\w-]+)(?: \(\w+\))? version \D*(?P<major>\d+)\.(?P<minor>\d+)")
_FIRST_SOUND_RELEASES = {
    "parquet-mr": (1, 10),
    "parquet-cpp-arrow": (4, 0),
    "parquet-rs": (54, 0),
    "delta-rs": (1, 0),
    "DuckDB": (1, 2),
    "Polars": (1, 0),
}
"""From these on, a writer orders text, unsigned integers and decimals in bytes as the format says.

Others have compared them as signed bytes or numbers, or have cut the greatest text short without raising it.
"""


def row_group_bounds(column: StoredColumn, statistics: Sequence[Any], writer: str) -> list[tuple[Any, Any]] | None:
    """Returns each row group's least and greatest value, if all are trusted. `writer` is the footer's `created_by`."""
    if not (statistics and all(recorded is not None and recorded.has_min_max for recorded in statistics)):
        return None
    if not _is_trusted(column.dtype, statistics[0], writer):
        return None
    with suppress(ValueError, *LIBRARY_ERRORS):  # A bound may be cut short within a character.
        if column.dtype.is_temporal():
            pairs = [(recorded.min_raw, recorded.max_raw) for recorded in statistics]
        else:
            pairs = [(recorded.min, recorded.max) for recorded in statistics]
        if column.rebases and min(low for low, _ in pairs) < spark_calendar.first_modern_value(column.dtype):
            return None
        return pairs if all(low <= high for low, high in pairs) else None
    return None


def _is_trusted(dtype: pl.DataType, statistics: Any, writer: str) -> bool:
    """Every writer orders signed integers alike. Floats are never trusted, because their bounds leave NaN out."""
    is_number = statistics.physical_type in ("INT32", "INT64")
    if isinstance(dtype, pl.Datetime):
        return is_number and TIME_UNITS[dtype.time_unit] in str(statistics.logical_type)
    if dtype == pl.Date:
        return bool(statistics.physical_type == "INT32")
    if is_number and (dtype.is_signed_integer() or dtype.is_decimal()):
        return True
    return (dtype.is_unsigned_integer() or dtype.is_decimal() or dtype == pl.String) and _is_sound(writer)


def _is_sound(writer: str) -> bool:
    match = _WRITER.match(writer)
    if match is None or match["name"] not in _FIRST_SOUND_RELEASES:
        return False
    return (int(match["major"]), int(match["minor"])) >= _FIRST_SOUND_RELEASES[match["name"]]
