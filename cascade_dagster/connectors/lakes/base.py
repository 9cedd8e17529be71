"""What the engine needs of a table that is a log over Parquet files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import MIB, Schema
from cascade_dagster.columns.tables import Column, columns_of
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.lakes.statistics import FileStatistics
from cascade_dagster.connectors.manifests import Writer

NOTE = "cascade"
"""The name under which a commit's metadata has its `Note`."""

PLACES = ("name", "type", "uri", "warehouse")
"""The properties that say which catalog is meant. Any other may be a credential."""


class ConflictError(CascadeError):
    """Another commit came first, and this one changed no row."""


@dataclass(frozen=True)
class Field:
    """A column, or a part of one. A file has it under its `id` or, lacking ids, under one of its `aliases`."""

    name: str
    id: int | None
    aliases: tuple[str, ...]
    children: tuple[Field, ...] = ()


@dataclass(frozen=True)
class DataFile:
    """A Parquet file that a version of a table lists."""

    path: str
    size: int
    rows: int | None
    stamp: int = 0
    """When the log says that it was modified."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The values of the columns that the log gives, and not the file."""
    partition: object = None
    deleted: bytes = b""
    """A bitmap of its deleted rows. It is empty if there are none."""

    @property
    def live_rows(self) -> int | None:
        return self.rows and self.rows - int.from_bytes(self.deleted).bit_count()


@dataclass(frozen=True)
class Rewrite:
    """A commit that put some files in place of others."""

    version_before: int
    removed: Sequence[DataFile]
    added: Sequence[DataFile]
    is_compaction: bool
    """Whether the log says that it changed no row."""


def as_path(uri: str) -> str:
    """Returns a location from a table's log as the engine spells it."""
    return "/" + uri.removeprefix("file:").lstrip("/") if uri.startswith("file:") else uri.replace("s3a://", "s3://", 1)


def as_bits(positions: Any, earlier: bytes = b"") -> bytes:
    """Returns a bitmap with the bits at these positions set, and those of an `earlier` bitmap."""
    bits = np.zeros(max(8 * len(earlier), positions.max(initial=-1) + 1), np.uint8)
    bits[: 8 * len(earlier)] = np.unpackbits(np.frombuffer(earlier, np.uint8))
    bits[positions] = 1
    return np.packbits(bits).tobytes()


class PartitionField(NamedTuple):
    """A level of partitioning. `transform` maps the column's Arrow values to its own, if they are not the same."""

    name: str
    column: str
    transform: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class TableLayout:
    """How the files of a write must look."""

    folder: str
    schema: pa.Schema
    """The table's columns after the write."""
    partition_by: tuple[PartitionField, ...]
    omitted: tuple[str, ...] = ()
    """The columns that the files leave out."""
    location: str | None = None
    """The location of the whole table, as its catalog spells it."""


def types_of(schema: pa.Schema) -> Schema:
    return {name: column.dtype for name, column in columns_of(schema, 0, has_index=False).items()}


@dataclass(frozen=True)
class WrittenFile:
    """A file that a task wrote. One that the table has already has no `statistics`."""

    path: str
    size: int
    rows: int
    partition: tuple[Any, ...]
    row_hash: int | None
    statistics: FileStatistics | None

    @property
    def is_new(self) -> bool:
        return self.statistics is not None

    def as_receipt(self) -> WrittenFile:
        """Returns what a later run needs to find this file in the table."""
        return replace(self, statistics=None)


class Note(msgspec.Struct, frozen=True):
    """Who made a commit. `tag` is in the names of the files that a repeat of it would replace."""

    writer: Writer
    sink: str
    mode: str
    tag: str
    rows: int
    content: str
    id: str
    format_version: int = 1
    logic: str = ""
    """A digest of the pipes behind the sink, by which a renamed sink is recognised."""


class Commit(NamedTuple):
    """An entry of a table's history: the version before it, and its note if this engine made it."""

    previous: int | None
    note: Note | None

    @classmethod
    def of(cls, previous: int | None, note: str | None) -> Commit:
        if note and msgspec.json.decode(note).get("format_version", 1) > 1:
            raise CascadeError("a later release of cascade_dagster has written to this table; upgrade")
        return cls(previous, msgspec.json.decode(note, type=Note) if note else None)


class Table(ABC):
    """A table at one version. If it does not exist, it has no version and no columns."""

    name: str
    version: int | None
    arrow_schema: pa.Schema
    fields: tuple[Field, ...]
    location: str | None = None
    """Its folder. An Iceberg table that does not exist has none."""
    refused: Mapping[str, str] = {}
    """The columns that need a feature which the engine lacks, each with the cause."""

    @cached_property
    def columns(self) -> dict[str, Column]:
        return columns_of(self.arrow_schema, 0, has_index=False)

    @cached_property
    def schema(self) -> Schema:
        return {name: column.dtype for name, column in self.columns.items()}

    @property
    @abstractmethod
    def seconds(self) -> float:
        """When its version was committed, in seconds from 1970."""

    @property
    @abstractmethod
    def files(self) -> Sequence[DataFile]: ...

    @abstractmethod
    def bounds(self, column: str) -> tuple[pl.Series, pl.Series] | None:
        """Returns the column's lower and upper bound in each of the `files`, with null where none is recorded."""

    def constants(self, files: Sequence[DataFile], column: str) -> pl.Series:
        """Returns the value that the log gives for the column in each of the files."""
        dtype = self.schema[column]
        return pl.Series(column, [file.constants.get(column) for file in files], dtype)

    def partition_of(self, file: WrittenFile) -> object:
        """Returns a new file's partition in the form that `DataFile.partition` has."""
        return file.partition

    @abstractmethod
    def commits(self) -> Iterator[Commit]:
        """Yields the commits that are retained, newest first."""

    @abstractmethod
    def rewrites_since(self, version: int) -> Iterator[Rewrite]:
        """Yields the retained commits after that version which may be compactions, oldest first."""

    @abstractmethod
    def rows_noted(self, tag: str) -> int:
        """Returns the number of rows that the last commit with this tag wrote."""

    def _rows_in_commits(self, tag: str) -> int:
        return next((note.rows for _, note in self.commits() if note and note.tag == tag), 0)

    @abstractmethod
    def layout(self, schema: Schema, partition_by: Sequence[str], mode: str) -> TableLayout:
        """Returns the layout for a write that leaves these columns. Raises if a feature of the table forbids it."""

    @abstractmethod
    def commit(
        self,
        layout: TableLayout,
        added: Sequence[WrittenFile],
        removed: Sequence[DataFile],
        note: Note,
        lasting: Mapping[str, int],
    ) -> None:
        """Commits on top of this very version, or raises `ConflictError`.

        `lasting` has counts of rows by tag, which must outlive the expiry of old commits.
        """


class Lake(ABC):
    """Where tables are found. It opens nothing, and imports no library, until it is asked for one."""

    kind: ClassVar[str]
    unstorable: ClassVar[tuple[type[pl.DataType], ...]]
    library_bytes: ClassVar[int] = 80 * MIB
    """The memory that its library takes in the driver, once loaded and used."""

    @abstractmethod
    def located(self, name: str) -> str:
        """Returns a table's name in its one spelling."""

    @abstractmethod
    def open(self, name: str, version: int | None = None) -> Table:
        """Opens a table. With a `version`, it has the columns that it had then."""
