"""The ledger of a database table: the writes that a later one may repeat. A table's rows do not say who wrote them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import msgspec
import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.databases.base import Database
from cascade_dagster.connectors.databases.names import TableName, in_sql
from cascade_dagster.connectors.databases.statements import Writing
from cascade_dagster.connectors.manifests import Writer

LEDGER = "cascade_writes_v1"
NOTES_SUFFIX = ".writes"
_COLUMNS = {
    "table_name": pl.String(),
    "id": pl.String(),
    "attempt": pl.String(),
    "row_count": pl.Int64(),
    "details": pl.String(),
}


class Entry(msgspec.Struct, frozen=True):
    """One write. `content` is a checksum of its rows. Earlier releases kept only the `id` and the `rows`."""

    id: str
    rows: int
    writer: Writer = Writer()
    sink: str = ""
    logic: str = ""
    content: str = ""
    is_in_doubt: bool = False


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def partition_prefix(key: str) -> str:
    """The start of the id of every write to the partition."""
    return _hashed(key)


def id_in_partition(key: str, sink: str) -> str:
    return partition_prefix(key) + _hashed((key, sink))


def id_of_run(writer: Writer) -> str:
    """Equal for all attempts."""
    return _hashed(writer.run) + _hashed((writer.run, writer.step))


@dataclass(frozen=True)
class TableLedger:
    """A small table beside the written one, which changes in the same transaction."""

    database: Database
    table: TableName

    @property
    def _ledger(self) -> TableName:
        return (*self.table[:-1], LEDGER)

    @property
    def exists(self) -> bool:
        return bool(self.database.columns_of(self._ledger))

    @property
    def is_available(self) -> bool:
        return self.exists or self.database.can_create(self._ledger)

    def _where(self, prefix: str) -> str:
        name, start = map(self.database.placeholder, range(2))
        return f"FROM {in_sql(self._ledger)} WHERE table_name = {name} AND substr(id, 1, {len(prefix)}) = {start}"

    def entries(self, prefix: str) -> list[Entry]:
        """Those whose ids start so."""
        if not (columns := self.database.columns_of(self._ledger)):
            return []
        details = "coalesce(details, '')" if "details" in columns else "CAST('' AS TEXT)"
        rows = self.database.rows(f"SELECT id, row_count, {details} {self._where(prefix)}", self.table[-1], prefix)
        return [msgspec.json.decode(text, type=Entry) if text else Entry(id, count) for id, count, text in rows]

    def forget(self, prefix: str) -> None:
        if self.exists:
            self.database.run(f"DELETE {self._where(prefix)}", self.table[-1], prefix)

    @contextmanager
    def recording(self, prefix: str, entries: Sequence[Entry]) -> Iterator[None]:
        """For the block that commits the transaction."""
        self.record(prefix, entries)
        yield

    def record(self, prefix: str, entries: Sequence[Entry]) -> None:
        """Puts the entries in place of those with the prefix."""
        if not _COLUMNS.keys() <= (self.database.columns_of(self._ledger) or {}).keys():
            self.database.lock_name(LEDGER)
            Writing(self.database, self._ledger).make_columns(dict(_COLUMNS))
        self.forget(prefix)
        places = ", ".join(map(self.database.placeholder, range(len(_COLUMNS))))
        insert = f"INSERT INTO {in_sql(self._ledger)} ({', '.join(_COLUMNS)}) VALUES ({places})"
        for entry in entries:
            details = msgspec.json.encode(entry).decode()
            self.database.run(insert, self.table[-1], entry.id, _hashed(entry.writer), entry.rows, details)


@dataclass(frozen=True)
class FileLedger:
    """A file in the record of a run outside Dagster, so that such a run needs no right to make a table.

    It cannot change together with the database. So a write is recorded as in doubt until its commit has returned.
    """

    database: Database
    table: TableName
    folder: str

    @property
    def _path(self) -> str:
        return f"{self.folder}/{_hashed(self.database.identity(self.table).lower())}{NOTES_SUFFIX}"

    def entries(self, prefix: str) -> list[Entry]:
        """All of them, since the folder is one run's."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode(filesystem.read_bytes(self._path), type=list[Entry])
        return []

    @contextmanager
    def recording(self, prefix: str, entries: Sequence[Entry]) -> Iterator[None]:
        path, before = self._path, self.entries(prefix)

        def store(stored: Sequence[Entry]) -> None:
            if stored:
                filesystem.replace_bytes(path, msgspec.json.encode(stored))
            else:
                filesystem.remove(path)

        try:
            store([*before, msgspec.structs.replace(entries[-1], is_in_doubt=True)])
        except BaseException:
            store(before)
            raise
        try:
            yield
        except CascadeError:
            with suppress(CascadeError):
                self.database.rows("SELECT 1")  # A database that still answers has refused the commit.
                store(before)
            raise
        with suppress(OSError, CascadeError):  # The rows are committed, and doubt only makes a resumed run refuse.
            store(entries)
