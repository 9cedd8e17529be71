"""What the columns of a Parquet file mean, whoever wrote it, and which of them Polars can be trusted to read."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import contains
from cascade_dagster.columns.tables import Column, columns_of, is_known_zone
from cascade_dagster.connectors import archives
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.parquet import int96, opening, spark_calendar
from cascade_dagster.connectors.formats.parquet.encoded_columns import ValueLayout

COMMON_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
_COMMON_TYPES = re.compile(
    r"null|bool|u?int|(half)?float|double|decimal128|date|time|duration|struct|map"
    r"|(large_|fixed_size_)?(string|binary|list<)"
)


@dataclass(frozen=True)
class StoredColumn(Column):
    leaves: range = range(0)
    """The positions of its Parquet columns. A nested one has several, and pandas' RangeIndex has none."""
    int96_unit: str | None = None
    rebases: tuple[spark_calendar.Rebase, ...] = ()
    """One for each leaf, if the column has dates or times in Spark's old calendar."""
    suits_polars: bool = False
    layout: ValueLayout | None = None
    """Set if the kernels can decode it too."""


def read_columns(entry: FileInfo, *, is_ours: bool, has_index: bool) -> tuple[bytes, Any, dict[str, StoredColumn]]:
    """Returns the footer's bytes, the parsed footer and the columns.

    What the engine wrote (`is_ours`) came from Polars, which therefore reads it all back.
    """
    with archives.open_listed(entry) as stream:
        file = opening.open_parquet(stream, pre_buffer=True)
        metadata, schema = file.metadata, file.schema_arrow
        key_values = metadata.metadata or {}
        footer = b"PAR1" + opening.read_footer(stream)
        polars_types = pl.read_parquet_schema(footer) if opening.DISABLED_SCHEMA_KEY in key_values else {}
        opening.check_footer(file, stream)
    rows = sum(group.num_rows for group in opening.row_groups(metadata))
    written_schema = schema
    if opening.ARROW_SCHEMA_KEY in key_values:
        written_schema = pa.ipc.read_schema(pa.py_buffer(b64decode(key_values[opening.ARROW_SCHEMA_KEY])))
    all_leaves = list(file.schema)
    polars_opens_file = (
        rows == metadata.num_rows and not _has_intervals(all_leaves) and (is_ours or _polars_has_types(written_schema))
    )
    leaves_by_field = _leaf_ranges(schema)

    columns = {}
    for name, plain in columns_of(schema, rows, has_index=has_index).items():
        dtype, position = polars_types.get(name, plain.dtype), plain.source
        if isinstance(position, range):
            columns[name] = StoredColumn(position, dtype, plain.unreadable)
            continue
        leaves = all_leaves[leaves_by_field[position].start : leaves_by_field[position].stop]
        rebases = spark_calendar.rebases_for(key_values, leaves)
        column = StoredColumn(position, dtype, plain.unreadable, leaves_by_field[position], rebases=rebases)
        if unsupported := _unsupported_values(dtype, leaves):
            cause = f"column {name!r} cannot be read: it holds {unsupported}"
            column = replace(column, dtype=pl.Null(), unreadable=cause)
        elif not column.unreadable and any(leaf.physical_type == "INT96" for leaf in leaves):
            with archives.open_listed(entry) as stream:
                dtype, unit = int96.choose_type(stream, name, position, column.leaves)
            column = replace(column, dtype=dtype, int96_unit=unit)
        elif (
            polars_opens_file
            and leaves
            and not (column.unreadable or rebases)
            and schema[position].name == name
            and (is_ours or _is_common(dtype, written_schema[position].type, leaves))
        ):
            column = replace(column, suits_polars=True, layout=ValueLayout.of(dtype, leaves[0]))
        columns[name] = column
    return footer, metadata, columns


def _leaf_ranges(schema: pa.Schema) -> list[range]:
    """Returns the positions of each field's Parquet columns."""

    def leaf_count(field: pa.Field) -> int:
        return sum(not inner.num_fields for inner in _types_in(field.type))

    return [range(start, stop) for start, stop in pairwise(accumulate(map(leaf_count, schema), initial=0))]


def _types_in(arrow_type: pa.DataType) -> list[pa.DataType]:
    """Returns the type and all those inside it. A dictionary or an extension counts as the type that stores it."""
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    elif isinstance(arrow_type, pa.BaseExtensionType):
        arrow_type = arrow_type.storage_type
    types = [arrow_type]
    for index in range(arrow_type.num_fields):
        types += _types_in(arrow_type.field(index).type)
    return types


def _has_intervals(leaves: Sequence[Any]) -> bool:
    return any(leaf.converted_type == "INTERVAL" for leaf in leaves)


def _unsupported_values(dtype: pl.DataType, leaves: Sequence[Any]) -> str | None:
    if _has_intervals(leaves):
        return "intervals"
    return "128-bit integers" if contains(dtype, lambda leaf: leaf in (pl.Int128, pl.UInt128)) else None


def _polars_has_types(schema: pa.Schema) -> bool:
    """Polars' reader panics at a type that it lacks, even in a column that is not asked for."""

    def is_known(arrow_type: pa.DataType) -> bool:
        if pa.types.is_timestamp(arrow_type):
            return is_known_zone(arrow_type.tz or "UTC")
        return _COMMON_TYPES.match(str(arrow_type)) is not None

    has_unique_names = len(set(schema.names)) == len(schema)
    return has_unique_names and all(is_known(inner) for field in schema for inner in _types_in(field.type))


def _is_common(dtype: pl.DataType, written_type: pa.DataType, leaves: Sequence[Any]) -> bool:
    """Polars turns times of day and seconds to null, or wraps them, when out of range. It misreads older lists."""
    has_rare_type = contains(dtype, lambda inner: inner in (pl.Time, pl.Null, pl.Map, pl.Array))
    has_standard_lists = all(leaf.max_repetition_level == leaf.path.count(".list.") for leaf in leaves)
    return has_standard_lists and not has_rare_type and pa.duration("s") not in _types_in(written_type)
