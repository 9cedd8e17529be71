"""SQLite: a transaction with its settings, and what the schema says of a table."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import polars as pl
import pyarrow as pa
from adbc_driver_sqlite import StatementOptions, dbapi

from cascade_dagster.columns.frames import MIB, Batches, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.databases.base import Database, Event, RowIds, StoredColumn
from cascade_dagster.connectors.databases.names import TableName, folded, identifiers_in, in_sql, listed, quoted
from cascade_dagster.connectors.databases.sqlite import reads as reads, types as types
from cascade_dagster.connectors.secrets import Secret
from cascade_dagster.connectors.sources import Snapshot, Workspace

_PINNED_SETTINGS = {
    "busy_timeout": "60000",  # milliseconds
    "foreign_keys": "ON",
    "recursive_triggers": "OFF",
    "temp_store": "FILE",  # so that new rows and sorts stay out of memory
}
"""Each connection has its own, and their defaults depend on how the library was built."""

_MAIN_SCHEMA = 0
_MAX_PROGRAM_INSTRUCTIONS = 100_000
_MAX_FUNCTION_ARGUMENTS = 100
_CHECKSUM_BATCH_BYTES = 4 * MIB

_COLUMNS = """
    SELECT name, type, hidden > 1, dflt_value IS NOT NULL,
        pk AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) WHERE origin = 'pk')
    FROM pragma_table_xinfo(?1) WHERE hidden <> 1
"""
"""A table's columns, with whether each is generated, has a default, and is the rowid (a primary key with no index)."""
_CASCADES_FROM = """
    SELECT m.name FROM sqlite_master m, pragma_foreign_key_list(m.name) k
    WHERE m.type = 'table' AND k."table" = ? COLLATE NOCASE AND on_delete NOT IN ('NO ACTION', 'RESTRICT')
"""
_STORES_AS_TOLD = """
    SELECT min(type = 'index' OR (type = 'table' AND rootpage > 0 AND sql NOT LIKE '%CONFLICT%'))
    FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE
"""


class Sqlite(Database):
    null_safe_equals = "IS"
    batch_size_option = StatementOptions.BATCH_ROWS.value

    def __init__(self, uri: Secret[str], path: str, *, writes: bool, may_create: bool) -> None:
        super().__init__(uri)
        self.name, self._query_count = path, 0
        if may_create:
            filesystem.make_folder(os.path.dirname(path))
        elif not os.path.isfile(path):
            raise FileNotFoundError(f"{path} does not exist; a URI for an absolute path has four slashes")
        with self.asking():
            self.connection = dbapi.connect(f"file:{quote(path)}?mode={'rwc' if writes else 'ro'}")
        self.run("COMMIT")  # ADBC has begun a transaction, within which some settings cannot change
        for name, value in _PINNED_SETTINGS.items():
            self.rows(f"PRAGMA {name} = {value}")
        self.run("BEGIN")

    def placeholder(self, place: int) -> str:
        return f"?{place + 1}"

    def bound(self, place: int) -> str:
        """A view cannot have parameters, so the values are looked up in a temporary table."""
        return f"(SELECT value FROM temp.cascade_values WHERE query = {self._query_count} AND place = {place})"

    def _view_of(self, query: str, values: Sequence[str]) -> str:
        """Makes a temporary view of the query, and returns its name."""
        self.rows("SELECT count(*) FROM sqlite_master")  # the transaction's snapshot starts at its first read
        self.run("CREATE TEMP TABLE IF NOT EXISTS cascade_values (query, place, value)")
        for place, value in enumerate(values):
            self.run("INSERT INTO temp.cascade_values VALUES (?, ?, ?)", self._query_count, place, value)
        view = f"cascade_query_{self._query_count}"
        self._query_count += 1
        self.run(f"CREATE TEMP VIEW {view} AS SELECT * FROM ({query}\n)")
        return view

    def snapshot(self, query: str, values: Sequence[str], split_by: str | None, workspace: Workspace) -> Snapshot:
        return reads.snapshot(self, self._view_of(query, values), split_by, workspace.folder)

    def frames(self, query: str, values: Sequence[str], schema: Schema, batch_bytes: int) -> Batches:
        return reads.frames_of(self, self._view_of(query, values), schema, batch_bytes)

    def row_ids(self, table: TableName) -> RowIds | None:
        """A table without the rowid has a primary key instead."""
        ((kind, lacks_rowid),) = self.rows("SELECT type, wr FROM pragma_table_list(?) WHERE schema = 'main'", table[0])
        columns = self.rows("SELECT name, pk FROM pragma_table_xinfo(?)", table[0])
        if kind != "table":
            return None
        dtype: pl.DataType
        if lacks_rowid:
            value = " || ',' || ".join(_literal(f"t.{quoted(name)}") for name, is_key in columns if is_key)
            dtype = pl.String()
        elif all(folded(name) != "_rowid_" for name, _ in columns):
            value, dtype = "t._rowid_", pl.Int64()
        else:
            return None
        return RowIds(value, dtype, f"({value}) IN (SELECT id FROM {{ids}})")

    def explain(self, statement: str) -> list[tuple[Any, ...]]:
        """Fetches one batch, since ADBC takes a column's type from the first."""
        return self.rows(statement, options={self.batch_size_option: _MAX_PROGRAM_INSTRUCTIONS})

    @property
    def location(self) -> str:
        return os.path.realpath(self.name)

    def resolve(self, name: str) -> TableName:
        """A name means the table that is spelled so in any case, or else the one that it would mean in SQL."""
        meant = name
        if (parts := identifiers_in(name)) and (len(parts) == 1 or folded(parts[0].text) == "main"):
            meant = parts[-1].text
        stored = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE"
        existing = self.rows(stored, name) or self.rows(stored, meant)
        return existing[0] if existing else (meant,)

    def identity(self, table: TableName) -> str:
        return f"{self.location}/{folded(in_sql(table))}"

    def may_read(self, query: str, values: Sequence[str], table: TableName) -> bool:
        if not self.columns_of(table):
            return False
        read = self._tables_opened(f"SELECT * FROM {self._view_of(query, values)}")
        written = self._tables_opened(f"SELECT * FROM {in_sql(table)}")
        return read is None or written is None or not read.isdisjoint(written)

    def _tables_opened(self, query: str) -> set[str] | None:
        """Returns the tables that the query's program opens, also by an index. None if a virtual one may hide some."""
        program = self.explain(f"EXPLAIN {query}")
        owners = self.rows("SELECT rootpage, tbl_name FROM sqlite_master WHERE type IN ('table', 'index')")
        has_virtual_tables = any(not page for page, _ in owners)
        if has_virtual_tables and any(opcode == "VOpen" for _, opcode, *_ in program):
            return None
        pages = {
            page
            for _, opcode, _, page, schema, *_ in program
            if opcode in ("OpenRead", "ReopenIdx") and schema == _MAIN_SCHEMA
        }
        return {table for page, table in owners if page in pages}

    def checksum(self, table: TableName) -> str:
        if not (columns := self.columns_of(table)):
            return ""
        literals = ", ".join(f"{_literal(quoted(name))} AS {quoted(name)}" for name in columns)
        schema: Schema = dict.fromkeys(columns, pl.String())
        rows = total = 0
        for frame in reads.frames_of(self, f"(SELECT {literals} FROM {in_sql(table)})", schema, _CHECKSUM_BATCH_BYTES):
            rows += frame.height
            total += int(frame.hash_rows().sum())
        return f"{rows} {total % 2**64}"

    def columns_of(self, table: Sequence[str]) -> Mapping[str, StoredColumn] | None:
        columns = {
            name: types.Column.of(
                declared, is_generated=bool(is_generated), has_default=bool(has_default), is_rowid=bool(is_rowid)
            )
            for name, declared, is_generated, has_default, is_rowid in self.rows(_COLUMNS, table[0])
        }
        return columns or None

    def declared(self, name: str, dtype: pl.DataType) -> str:
        return types.declared(name, dtype)

    def encoded(self, frame: pl.DataFrame) -> pa.Table:
        return pl.DataFrame([types.encoded(column) for column in frame]).to_arrow()

    def stores_as_told(self, table: TableName, events: Collection[Event]) -> bool:
        return bool(self.rows(_STORES_AS_TOLD, table[0])[0][0])

    def row_key(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        literals = [_literal(column.as_stored(value)) for value, column in values]
        groups = (
            literals[start : start + _MAX_FUNCTION_ARGUMENTS]
            for start in range(0, len(literals), _MAX_FUNCTION_ARGUMENTS)
        )
        return "(" + " || ',' || ".join(f"concat_ws(',', {', '.join(group)})" for group in groups) + ")"

    def comparing(self, table: str, name: str, column: StoredColumn) -> Callable[[str], str]:
        """Times are text, which programs spell with a T or a space, and with more or fewer digits."""
        if column.dtype == pl.Boolean and self.rows(
            f"SELECT 1 FROM {table} WHERE {quoted(name)} NOT IN (0, 1) LIMIT 1"
        ):
            raise CascadeError(f"column {name!r} has truth values that are not 0 or 1, and cannot be compared")
        if column.dtype not in (pl.Date, pl.Datetime, pl.Time):
            return str
        whole = "00:00:00.000000000" if column.dtype == pl.Time else "0000-00-00 00:00:00.000000000"

        def padded(value: str) -> str:
            bare = f"replace(replace(replace({value}, 'T', ' '), 'Z', ''), '+00:00', '')"
            return f"({bare} || substr('{whole}', length({bare}) + 1))"

        if self.rows(
            f"SELECT 1 FROM {table} WHERE {padded(quoted(name))} NOT GLOB ? LIMIT 1", whole.replace("0", "[0-9]")
        ):
            raise CascadeError(f"column {name!r} has times that are not in ISO 8601 and UTC, and cannot be compared")
        return padded

    def respell(self, temporary: str, table: str, name: str, column: StoredColumn) -> None:
        if (padded := self.comparing(table, name, column)) is str:
            return
        key = quoted(name)
        spellings = f"SELECT {padded(key)} AS meant, min({key}) AS least, max({key}) AS most FROM {table} GROUP BY 1"
        matched = f"({spellings}) s WHERE meant = {padded(f'n.{key}')}"
        if self.rows(f"SELECT 1 FROM {temporary} n, {matched} AND least <> most LIMIT 1"):
            raise CascadeError(f"column {name!r} has one time in two spellings, and so cannot be a key")
        self.run(f"UPDATE {temporary} AS n SET {key} = least FROM {matched}")

    def dependants(self, table: Sequence[str]) -> list[tuple[str, bool]]:
        """A view's triggers are taken to delete from the tables that it reads."""
        beneath = self._tables_opened(f"SELECT * FROM {in_sql(table)}") or {table[0]}
        return [(name, name == table[0]) for parent in sorted(beneath) for (name,) in self.rows(_CASCADES_FROM, parent)]

    def lock(self, table: Sequence[str], *, keeps_writers_out: bool) -> None:
        """A transaction that began by reading would fail, and not wait, if another were writing."""
        self.run("COMMIT")
        self.run("BEGIN IMMEDIATE")
        self.run("PRAGMA defer_foreign_keys = ON")  # a replacement may put back the keys that it deletes

    def deleting(self, table: str, other: str, matches: str) -> str:
        self.prepare_join(other, [name for (name,) in self.rows("SELECT name FROM pragma_table_info(?)", other)])
        return f"DELETE FROM {table} AS t WHERE EXISTS (SELECT 1 FROM {other} n WHERE {matches})"

    def prepare_join(self, temporary: str, keys: Sequence[str]) -> None:
        if keys:
            self.run(f"CREATE INDEX temp.{temporary}_keys ON {temporary} ({listed(keys)})")


def _literal(value: str) -> str:
    """Returns SQL for a text that differs for any two values. quote() would end a text at a NUL."""
    return f"iif(typeof({value}) = 'text', json_quote({value}), quote({value}))"
