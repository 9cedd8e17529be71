"""The interface that PostgreSQL and SQLite implement, and what they share through ADBC."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Batches, Schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.connectors.databases.names import TableName
from cascade_dagster.connectors.secrets import Secret, passwords_in, scrubbed
from cascade_dagster.connectors.sources import Snapshot, Workspace

Event = Literal["insert", "update", "delete"]


@dataclass(frozen=True, kw_only=True)
class StoredColumn(ABC):
    """A column of a table. In its methods, `value` is SQL for a new value."""

    declared: str
    """Its type in SQL."""
    dtype: pl.DataType | None
    """Without one, it takes the type of the new rows' column."""
    is_generated: bool
    """Whether the database always computes it."""
    has_default: bool
    """Whether a row that is inserted without it may get a value."""

    @property
    @abstractmethod
    def takes_directly(self) -> bool:
        """Whether new values can be loaded straight into it. Otherwise they go through a temporary table."""

    @abstractmethod
    def converted(self, value: str) -> str:
        """Returns SQL for the value in a type that can be assigned to the column."""

    @abstractmethod
    def as_stored(self, value: str) -> str:
        """Returns SQL for a converted value as the column would hold it. A stored value stays equal to itself."""

    @abstractmethod
    def read_back(self, stored: str, dtype: pl.DataType) -> tuple[str, str]:
        """Returns SQL for a stored value in the type of the new ones, and a test that this loses nothing."""

    @abstractmethod
    def equals_exactly(self, stored: str, value: str) -> str:
        """Returns a test for equality that tells texts apart even if the column's collation or type ignores case."""

    @abstractmethod
    def changes(self, value: str, dtype: pl.DataType) -> str | None:
        """Returns a test for a new value of this type that the column would silently change, if any can be."""

    @abstractmethod
    def check_values(self, values: pl.Series) -> None:
        """Refuses new values that the column would silently change, where no SQL is needed to tell."""


@dataclass(frozen=True)
class RowIds:
    """What tells a table's rows apart while it is locked. `value` is SQL for the id of the row `t`."""

    value: str
    dtype: pl.DataType
    test: str
    """SQL for whether the row `t` is among the ids in the column `id` of the table `{ids}`."""

    def among(self, table: str) -> str:
        return self.test.replace("{ids}", table)


def _cause_of(error: BaseException) -> str:
    """Returns the error's first line, without the value that it ends in. The rest quotes rows, or the query."""
    text = re.sub(r"^\w+: |\[(?:libpq|SQLite)\] ", "", str(error).strip())
    text = re.sub(r"(?s)^Failed to execute query '.*?': (?=\w+:  )", "", text)
    first_line = text.partition("\n")[0].rpartition("ERROR: ")[2].strip()
    return re.sub(r': ".*|(?<=value )".*"', "", first_line)


class Database(ABC):
    """A connection with one open transaction. Closing it without a commit rolls that back."""

    name: str
    connection: Any
    null_safe_equals: str
    """The operator for equality under which two nulls are equal."""
    batch_size_option: str
    """The driver's option for the size of a batch: PostgreSQL's counts bytes, and SQLite's rows."""

    def __init__(self, uri: Secret[str]) -> None:
        self.uri = uri
        self.name = uri.shown.partition("?")[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with suppress(Exception):  # a lost connection has undone its transaction by itself
            self.connection.close()

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Turns the driver's errors in the block into ours."""
        from adbc_driver_manager import Error

        try:
            yield
        except (Error, OSError, *LIBRARY_ERRORS) as error:
            raise CascadeError(scrubbed(f"{self.name}: {_cause_of(error)}", passwords_in(self.uri.reveal()))) from None

    def rows(self, sql: str, *values: object, options: Mapping[str, object] | None = None) -> list[tuple[Any, ...]]:
        with self.asking(), self.connection.cursor(adbc_stmt_kwargs=options) as cursor:
            cursor.execute(sql, values or None)
            return list(cursor.fetchall()) if cursor.description else []

    def has_rows(self, query: str, *values: object) -> bool:
        return bool(self.rows(f"SELECT 1 FROM ({query}) q LIMIT 1", *values))

    def count(self, rows: str, *values: object) -> int:
        """Counts rows. `rows` is SQL for what follows FROM."""
        return int(self.rows(f"SELECT count(*) FROM {rows}", *values)[0][0])

    def stream(self, query: str, batch_size: int, *values: object) -> Generator[pa.RecordBatch, None, None]:
        with self.asking(), self.connection.cursor(adbc_stmt_kwargs={self.batch_size_option: batch_size}) as cursor:
            cursor.execute(query, values or None)
            yield from cursor.fetch_record_batch()

    def run(self, sql: str, *values: object) -> None:
        with self.asking(), self.connection.cursor() as cursor:
            cursor.execute(sql, values or None)

    def commit(self) -> None:
        with self.asking():
            self.connection.commit()

    def ingest(
        self, table: Sequence[str], frames: Iterable[pl.DataFrame], schema: Schema, *, is_temporary: bool
    ) -> None:
        """Loads the frames into an existing table in bulk."""
        failures: list[BaseException] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for frame in frames:
                    yield from self.encoded(frame).to_batches()
            except BaseException as error:  # the driver would keep only its text
                failures.append(error)
                raise

        stream = pa.RecordBatchReader.from_batches(self.encoded(pl.DataFrame(schema=schema)).schema, batches())
        place: dict[str, object] = {}
        if is_temporary:
            place["temporary"] = True
        elif len(table) > 1:
            place["db_schema_name"] = table[0]
        try:
            with self.asking(), self.connection.cursor() as cursor:
                cursor.adbc_ingest(table[-1], stream, "append", **place)
        finally:
            if failures:
                raise failures[0] from None

    @abstractmethod
    def snapshot(self, query: str, values: Sequence[str], split_by: str | None, workspace: Workspace) -> Snapshot:
        """Returns the query's rows as they were at this transaction's first read. `values` are those of `bound`."""

    @abstractmethod
    def frames(self, query: str, values: Sequence[str], schema: Schema, batch_bytes: int) -> Batches:
        """Yields the query's rows as this transaction sees them now. `values` are those of `bound`."""

    @abstractmethod
    def row_ids(self, table: TableName) -> RowIds | None:
        """Returns None for a view, whose rows have none."""

    @abstractmethod
    def bound(self, place: int) -> str:
        """Returns SQL that stands for one of the values in a snapshot's query."""

    @abstractmethod
    def placeholder(self, place: int) -> str:
        """Returns SQL that stands for one of the values in any other statement."""

    @abstractmethod
    def explain(self, statement: str) -> list[tuple[Any, ...]]:
        """Returns the rows of an EXPLAIN statement."""

    @property
    @abstractmethod
    def location(self) -> str:
        """A text that is equal for two connections to one database, however their URIs are spelled."""

    @abstractmethod
    def resolve(self, name: str) -> TableName:
        """Returns the table that a user's name stands for, or else the one that a write would make. Takes no lock."""

    @abstractmethod
    def identity(self, table: TableName) -> str:
        """Returns a text that is equal for two resolved names of one table, whether or not that exists yet."""

    @abstractmethod
    def may_read(self, query: str, values: Sequence[str], table: TableName) -> bool:
        """Returns whether a write to the table can change the query's rows, or True if the database cannot tell."""

    @abstractmethod
    def checksum(self, table: TableName) -> str:
        """Returns a checksum of the rows that this transaction sees, in any order. It is empty for no table."""

    @abstractmethod
    def columns_of(self, table: Sequence[str]) -> Mapping[str, StoredColumn] | None:
        """Returns the table's columns, or None if there is no such table."""

    @abstractmethod
    def declared(self, name: str, dtype: pl.DataType) -> str:
        """Returns the SQL type for a new column. Raises if there is none."""

    @abstractmethod
    def encoded(self, frame: pl.DataFrame) -> pa.Table:
        """Returns the rows in the Arrow types that the driver sends."""

    @abstractmethod
    def lock(self, table: Sequence[str], *, keeps_writers_out: bool) -> None:
        """Takes the locks that a write to the table needs. Readers are never kept out."""

    def lock_name(self, table: str) -> None:  # noqa: B027
        """Keeps other runs from making a table of this name until the transaction ends."""

    @abstractmethod
    def deleting(self, table: str, other: str, matches: str) -> str:
        """Returns a statement that deletes the rows of the table, as `t`, that match one of the other's, as `n`."""

    def keep_writers_out(self, table: TableName) -> None:  # noqa: B027
        """Strengthens `lock`, for an append that has to count the table's rows."""

    @abstractmethod
    def stores_as_told(self, table: TableName, events: Collection[Event]) -> bool:
        """Returns whether it is a plain table, where nothing can drop or change the rows of such statements."""

    def can_create(self, table: TableName) -> bool:
        """Returns whether this role may make the table."""
        return True

    def can_ingest(self, table: TableName) -> bool:
        """Returns whether a plain table takes a bulk load from this role."""
        return True

    def refuse_hidden_rows(self) -> None:  # noqa: B027
        """Makes any later statement fail if row security would keep rows from it."""

    def run_deferred_triggers(self) -> None:  # noqa: B027
        """Runs the triggers that would wait for the commit."""

    @abstractmethod
    def row_key(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        """Returns SQL for a value that is equal for two rows if their columns would hold the same, nulls included."""

    def comparing(self, table: str, name: str, column: StoredColumn) -> Callable[[str], str]:
        """Returns a function that wraps SQL for the column's values, or new ones, so that they compare rightly."""
        return str

    def respell(self, temporary: str, table: str, name: str, column: StoredColumn) -> None:  # noqa: B027
        """Rewrites the new keys in a temporary table to be spelled as the stored keys that mean the same."""

    @abstractmethod
    def dependants(self, table: Sequence[str]) -> list[tuple[str, bool]]:
        """Returns the tables that deleting rows of this one would change, by a foreign key or by inheritance.

        Each comes with whether it is this very table.
        """

    def prepare_join(self, temporary: str, keys: Sequence[str]) -> None:  # noqa: B027
        """Indexes or analyses a temporary table before it is joined on these columns."""

    def version(self) -> str:
        """Returns a label for this transaction, if the database has one."""
        return ""
