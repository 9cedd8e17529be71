"""Sources. Writing one reads nothing, so its files need not exist yet."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import polars as pl

from cascade_dagster.columns.frames import Schema, as_schema, check_schema, contains
from cascade_dagster.columns.tables import as_frame
from cascade_dagster.common.errors import CascadeError, Origin, check_choice, check_count
from cascade_dagster.connectors.databases.names import identifiers_in
from cascade_dagster.connectors.databases.sources import DatabaseQuery
from cascade_dagster.connectors.databases.uri import Uri
from cascade_dagster.connectors.declared_tables import DeclaredDatabaseQuery, DeclaredLakeSource
from cascade_dagster.connectors.files.datasets import Files
from cascade_dagster.connectors.formats.base import Format
from cascade_dagster.connectors.formats.csv.format import Csv
from cascade_dagster.connectors.formats.csv.separators import check_separator
from cascade_dagster.connectors.formats.excel.format import Excel
from cascade_dagster.connectors.formats.json.documents import JsonDocument
from cascade_dagster.connectors.formats.json.format import Ndjson
from cascade_dagster.connectors.formats.lines import Lines
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.formats.spellings import Spelling, check_convertible
from cascade_dagster.connectors.formats.text import check_encoding
from cascade_dagster.connectors.lakes.base import Lake
from cascade_dagster.connectors.lakes.kinds import Delta, Iceberg
from cascade_dagster.connectors.lakes.sources import LakeSource
from cascade_dagster.connectors.sources import Source
from cascade_dagster.logical.nodes import AssetSource, ExternalSource, TableSource, Trap
from cascade_dagster.pipes.arguments import as_trap, flatten, stage
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.methods.writable import Path
from cascade_dagster.pipes.params import written_path
from cascade_dagster.pipes.pipe import Pipe
from cascade_dagster.pipes.sinks import check_character, check_format, table_name

Paths = Path | Sequence[Path]
Missing = Literal["error", "empty"]


def _files(
    origin: Origin,
    path: Paths,
    format: Format,
    deps: Any,
    trap: Trap | str | None = None,
    file_column: str | None = None,
    types: Schema | None = None,
    missing: Missing = "error",
) -> Pipe:
    given = flatten(path)
    if not given or not all(isinstance(item, str | os.PathLike) for item in given):
        raise CascadeError(f"expected a path, or a list of paths, not {path!r}")
    if not isinstance(file_column, str | None):
        raise CascadeError(f"file_column is the name of a new column, not {file_column!r}")
    may_be_missing = _may_be_missing(missing, types or format.declared)
    source = Files(tuple(map(written_path, given)), format, tuple((types or {}).items()), file_column, may_be_missing)
    return _external(origin, source, deps, trap)


def _may_be_missing(missing: Missing, schema: Mapping[str, Any] | None) -> bool:
    check_choice("missing", missing, ("error", "empty"))
    if missing == "empty" and not schema:
        raise CascadeError("missing='empty' needs schema=, to give the empty table its columns")
    return missing == "empty"


def _external(origin: Origin, source: Source, deps: Any, trap: Trap | str | None = None) -> Pipe:
    is_one_key = hasattr(deps, "path")  # A Dagster `AssetKey` may be a tuple.
    assets = tuple(deps) if isinstance(deps, list | tuple | set) and not is_one_key else (deps,)
    return Pipe(ExternalSource(origin=origin, source=source, deps=assets, trap=as_trap(trap)))


def read(
    path: Paths,
    format: Format,
    *,
    missing: Missing = "error",
    trap: Trap | str | None = None,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """Files in a format that has no reader function of its own."""
    with stage("read", name):
        check_format(format, Format)
    with stage(f"read_{format.name}", name) as origin:
        return _files(origin, path, format, deps, trap, file_column, missing=missing)


@explains_unknown_options
def read_parquet(
    path: Paths,
    schema: Mapping[str, Any] | None = None,
    *,
    missing: Missing = "error",
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """Parquet from a file, folder, glob or URI. The files' columns are united by name.

    `schema` gives the types of some columns, also of those in folders' names. `file_column` names a new column for
    each row's file. `deps` are the Dagster assets that write the files. With `missing="empty"`, a path that has no
    files yet reads as no rows of the columns in `schema`.
    """
    with stage("read_parquet", name) as origin:
        return _files(origin, path, Parquet(), deps, None, file_column, as_schema(schema or {}), missing)


@explains_unknown_options
def read_csv(
    path: Paths,
    schema: Mapping[str, Any] | None = None,
    *,
    separator: str | None = None,
    header: bool = True,
    null_values: str | Sequence[str] = (),
    encoding: str = "utf-8",
    quote: str | None = '"',
    escape: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    epoch_unit: str | None = None,
    allow_empty: bool = False,
    missing: Missing = "error",
    trap: Trap | str | None = None,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """CSV or TSV. Columns are text unless `schema` names them; with a header it may name only some.

    The separator and the header's row are found if not given. An empty field is null, as are `null_values`. `decimal`
    and `date_format` settle spellings such as `1,234` and `03/04/2025`, and `epoch_unit` reads numbers as times.
    `escape` is the character before a quote within quotes. A bad line is an error, or goes to `trap`. A file of 0 bytes
    counts as truncated, unless `allow_empty`.
    """
    with stage("read_csv", name) as origin:
        types = _types_of_text(schema)
        check_separator(separator, quote)
        check_character("quote", quote)
        check_character("escape", escape)
        nulls, spelling = tuple(map(str, flatten(null_values))), _spelling(encoding, decimal, date_format, epoch_unit)
        escape = None if quote in (None, escape) else escape  # a doubled quote is always read
        format = Csv(tuple(types.items()), separator, header, nulls, encoding, quote, spelling, escape, allow_empty)
        return _files(origin, path, format, deps, trap, file_column, missing=missing)


@explains_unknown_options
def read_ndjson(
    path: Paths,
    schema: Mapping[str, Any] | None = None,
    *,
    null_values: str | Sequence[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    date_format: str | None = None,
    epoch_unit: str | None = None,
    allow_empty: bool = False,
    missing: Missing = "error",
    trap: Trap | str | None = None,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """JSON Lines. `schema` picks the fields and their types; without it, a first pass over the files finds them all.

    Strings that are among `null_values` are null. The other options are as in `read_csv`.
    """
    with stage("read_ndjson", name) as origin:
        format = _ndjson(
            schema, null_values, encoding, _spelling(encoding, decimal, date_format, epoch_unit), allow_empty
        )
        return _files(origin, path, format, deps, trap, file_column, missing=missing)


@explains_unknown_options
def read_json(
    path: Paths,
    schema: Mapping[str, Any] | None = None,
    *,
    records: str | Sequence[str] | None = None,
    null_values: str | Sequence[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    date_format: str | None = None,
    epoch_unit: str | None = None,
    allow_empty: bool = False,
    missing: Missing = "error",
    trap: Trap | str | None = None,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """Files that are one JSON document, with a row for each object of an array. Each file is held whole.

    `records` is the way to that array, as `"data.items"` or a list of keys. The other options are as in `read_ndjson`.
    """
    with stage("read_json", name) as origin:
        lines = _ndjson(
            schema, null_values, encoding, _spelling(encoding, decimal, date_format, epoch_unit), allow_empty
        )
        format = JsonDocument(lines=lines, records=None if records is None else _keys_in(records))
        return _files(origin, path, format, deps, trap, file_column, missing=missing)


def _keys_in(records: str | Sequence[str]) -> tuple[str, ...]:
    if isinstance(records, str):
        return tuple(records.split(".")) if records else ()
    if not isinstance(records, Sequence) or not all(isinstance(key, str) for key in records):
        raise CascadeError(f"records is the way to an array, such as 'data.items' or a list of keys, not {records!r}")
    return tuple(records)


def _ndjson(
    schema: Mapping[str, Any] | None,
    null_values: str | Sequence[str],
    encoding: str,
    spelling: Spelling,
    allow_empty: bool,
) -> Ndjson:
    types = as_schema(schema or {})
    for column, dtype in types.items():
        if contains(dtype, lambda leaf: leaf in (pl.Duration, pl.Map)):
            raise CascadeError(f"JSON cannot be read as {dtype}; read {column!r} as text, and convert it later")
    return Ndjson(tuple(types.items()), encoding, spelling, tuple(map(str, flatten(null_values))), allow_empty)


@explains_unknown_options
def read_excel(
    path: Paths,
    schema: Mapping[str, Any] | None = None,
    *,
    sheet: str | int | None = None,
    header: bool = True,
    null_values: str | Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
    epoch_unit: str | None = None,
    missing: Missing = "error",
    trap: Trap | str | None = None,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """One sheet of each workbook, which is held whole. It needs the `excel` extra.

    `sheet` is a name, or a position from 0 among the visible sheets. Columns are text unless `schema` names them, or
    all their cells are dates or times. An error cell is a bad value. The other options are as in `read_csv`.
    """
    with stage("read_excel", name) as origin:
        if not isinstance(sheet, str | None):
            check_count("sheet, if it is no name,", sheet, 0)
        format = Excel(
            types=tuple(_types_of_text(schema).items()),
            sheet=sheet,
            header=header,
            null_values=tuple(map(str, flatten(null_values))),
            spelling=_spelling("utf-8", decimal, date_format, epoch_unit),
        )
        return _files(origin, path, format, deps, trap, file_column, missing=missing)


def _types_of_text(schema: Mapping[str, Any] | None) -> Schema:
    types = as_schema(schema or {})
    for column, dtype in types.items():
        check_convertible(column, dtype)
    return types


def read_lines(
    path: Paths,
    *,
    encoding: str = "utf-8",
    allow_empty: bool = False,
    file_column: str | None = None,
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """Text, as one column `line`, without line ends. A file of 0 bytes counts as truncated, unless `allow_empty`."""
    with stage("read_lines", name) as origin:
        check_encoding(encoding)
        return _files(origin, path, Lines(encoding, allow_empty), deps, None, file_column)


def _spelling(encoding: str, decimal: str | None, date_format: str | None, epoch_unit: str | None) -> Spelling:
    check_encoding(encoding)
    check_choice("decimal", decimal or ".", (".", ","))
    check_choice("epoch_unit", epoch_unit or "s", ("s", "ms", "us", "ns"))
    return Spelling(decimal, date_format, epoch_unit)


def read_delta(
    path: Path,
    version: int | None = None,
    *,
    schema: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """A Delta table, at its latest version or at the given one. `schema` and `missing` are as in `read_parquet`."""
    with stage("read_delta", name) as origin:
        if not isinstance(path, str | os.PathLike):
            raise CascadeError(f"expected the path of one table, not {path!r}")
        if version is not None:
            check_count("version", version, 0)
        return _external(origin, _lake_source(written_path(path), Delta(), version, schema, missing), deps)


def read_iceberg(
    table: str,
    catalog: str | Mapping[str, Any] | None = None,
    *,
    snapshot_id: int | None = None,
    schema: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """The Iceberg table "namespace.name". `catalog` is PyIceberg's name for a catalog, or a dict of its properties.

    `schema` and `missing` are as in `read_parquet`.
    """
    with stage("read_iceberg", name) as origin:
        lake = Iceberg.of(catalog)
        if snapshot_id is not None:
            check_count("snapshot_id", snapshot_id, 1)
        return _external(origin, _lake_source(table_name(table, lake), lake, snapshot_id, schema, missing), deps)


def _lake_source(
    table: str, lake: Lake, version: int | None, schema: Mapping[str, Any] | None, missing: Missing
) -> Source:
    may_be_missing = _may_be_missing(missing, schema)
    if not schema:
        return LakeSource((table,), lake, version)
    return DeclaredLakeSource(
        (table,), lake, version, types=tuple(as_schema(schema).items()), may_be_missing=may_be_missing
    )


def read_database(
    query: str,
    uri: str,
    *,
    split_by: str | None = None,
    schema: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    name: str | None = None,
    deps: Any = (),
) -> Pipe:
    """The rows of a query, or of a table by its name, from `postgresql://...` or `sqlite:///path`.

    `uri` may be a `dg.EnvVar`. `split_by` is a column of integers or times, whose ranges are read side by side.
    `schema` is as in `read_parquet`, and so is `missing` for a table that is given by its name.
    """
    with stage("read_database", name) as origin:
        if not isinstance(query, str) or not isinstance(split_by, str | None):
            raise CascadeError("the query is text, and split_by is one column's name")
        sql, may_be_missing = query.strip(), _may_be_missing(missing, schema)
        if may_be_missing and not identifiers_in(sql):
            raise CascadeError("missing='empty' takes a table's name, not a query; read the table, and filter the pipe")
        if not schema:
            return _external(origin, DatabaseQuery(sql, Uri.of(uri), split_by), deps)
        types = tuple(as_schema(schema).items())
        source = DeclaredDatabaseQuery(sql, Uri.of(uri), split_by, types=types, may_be_missing=may_be_missing)
        return _external(origin, source, deps)


def from_table(table: Any, *, name: str | None = None) -> Pipe:
    """An Arrow, pandas or Polars table that is already in memory."""
    with stage("from_table", name) as origin:
        frame = as_frame(table)
        check_schema(dict(frame.schema))
        return Pipe(TableSource(origin=origin, frame=frame))


def asset_path(key: Any) -> tuple[str, ...]:
    """Returns the parts of an asset key, given as text with slashes, a list, a Dagster key or the asset itself."""
    parts = key.split("/") if isinstance(key, str) else getattr(getattr(key, "key", key), "path", key)
    if not (isinstance(parts, list | tuple) and parts and all(isinstance(part, str) and part for part in parts)):
        raise CascadeError(f"{key!r} is no asset key")
    return tuple(parts)


def from_asset(
    key: Any,
    *,
    partition_mapping: Any = None,
    schema: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    name: str | None = None,
) -> Pipe:
    """A Dagster asset: another flow's output, read from its files, or any asset that loads as a table.

    `partition_mapping` says which of its partitions a run reads, and `schema` gives the types of some columns. With
    `missing="empty"` an asset or partition that is not there reads as no rows of those columns; of the flow's own
    output, only one before the first that is stored.
    """
    with stage("from_asset", name) as origin:
        _may_be_missing(missing, schema)
        declared = as_schema(schema) if schema else None
        return Pipe(
            AssetSource(
                origin=origin,
                key=asset_path(key),
                partition_mapping=partition_mapping,
                declared=declared,
                missing=missing,
            )
        )
