"""The interface for writing tables: a `Sink` begins a `Transaction`, whose `TaskWriter` goes to the tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.manifests import Version, Writer
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.sources import ReadContext, Snapshot, Source
from cascade_dagster.connectors.write_policy import NewWrite, OtherSinks, VersionRead

FOLDER = "folder"
"""The `place_kind` of sinks that are found by their path."""

DELETED = hidden("deleted")
"""A column of a merge's new rows: whether the row only removes the stored ones with its key."""


@dataclass(frozen=True)
class Destination:
    """Where one run writes through a sink."""

    path: str
    root: str
    """The folder that holds the sink's paths for all partitions and parameters."""
    sink: str
    """The sink's name in every run, so that a partition's new rows can replace just what it wrote before."""
    writer: Writer
    partition: PartitionKey | None
    may_be_one_file: bool = False
    """Whether the user chose the path, and for this partition key alone."""
    pattern: str = ".+"
    """A regular expression for the sink's paths below `root`."""
    scratch: str = ""
    """The parent of the working folders."""
    logic: str = ""
    """For an append under a partition key: a digest of the pipes behind the sink."""
    found_by_run: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The values of `ReadContext.once` so far. It grows as later ops read."""
    run_record: str = ""
    """Outside Dagster: a folder that stays until the run has committed everything, for notes to a run that resumes."""

    @property
    def partition_key(self) -> str | None:
        return self.partition.key if self.partition else None

    def is_among(self, partitions: Iterable[PartitionKey]) -> bool:
        """Whether a reader of these partitions reads rows that this write may replace."""
        return self.partition is None or any(partition.key == self.partition.key for partition in partitions)

    def version_read(self, table: str) -> VersionRead | None:
        """Returns the version that the run has read, if it reads the table that it writes."""
        return self.found_by_run.get(version_key(table))

    def new_write(self, sink: Sink, table: str, rows: int | None) -> NewWrite:
        """Returns the facts of this write for the write policy."""
        return NewWrite(
            table=table,
            mode=sink.mode,
            partition_key=self.partition_key,
            writer=self.writer,
            sink=self.sink,
            logic=self.logic,
            other_sinks=sink.other_sinks,
            rows=rows,
        )


def version_key(table: str) -> str:
    """Returns the key under which a run holds the `VersionRead` of an output's real path, or of a sink's table."""
    return f"version read of {table}"


@dataclass(frozen=True)
class TableVersion:
    """A lake or database table after a commit; under a partition key, that key's rows."""

    path: str
    label: str
    version: str
    schema: Schema
    rows: int | None
    content: str
    """Equal for two versions only if they have the same rows."""
    source: Source


Stored = Version | TableVersion


@dataclass(frozen=True)
class RowChanges:
    """How many rows a commit changed. Only a merge has keys, and so rows that count as updated."""

    rows_added: int
    rows_removed: int
    rows_updated: int | None = None


@dataclass(frozen=True)
class ChangedFiles:
    """The files that a commit removed, and those that it added."""

    removed_rows: int
    added_rows: int
    open_removed: Callable[[], Snapshot]
    open_added: Callable[[], Snapshot]


@dataclass(frozen=True)
class MergeSpec:
    """`on` is a merge's key, and `tested` are the columns that decide which rows are `DELETED`."""

    on: tuple[str, ...]
    tested: tuple[str, ...] = ()
    only_deletes: bool = False

    def columns(self, new: Schema, stored: Schema | None) -> Schema:
        """Returns the columns to write. One that only marks deletions is left out of a table that lacks it."""
        if self.only_deletes:
            if not stored:
                raise CascadeError(f"there is no table with the key {list(self.on)} to delete from")
            return stored | {key: new[key] for key in self.on}
        marks = set(self.tested) - {*self.on, *stored} if stored else ()
        return {name: dtype for name, dtype in new.items() if name not in (*marks, DELETED)}


@dataclass(frozen=True)
class Summary:
    """The meaning of each token in some rows, and the sum of their hashes if the run wants a data version."""

    tokens: dict[int, str]
    row_hash: int | None


class TaskWriter(Protocol):
    """The part of a transaction that goes to tasks. Nothing that it writes is visible yet."""

    @property
    def is_serial(self) -> bool:
        """Whether one call must get all the rows, in order. Otherwise many calls get some each, side by side."""

    def write(self, frames: Iterable[pl.DataFrame], summarize: Callable[[pl.DataFrame], Summary]) -> Sequence[Any]:
        """Returns a picklable record of each file that it wrote. One frame without rows stands for an empty output."""

    @property
    def deciding_settings(self) -> object:
        """The settings that decide what it writes for given rows."""


class Transaction(ABC):
    """One run's write through a sink. If it is not committed, nothing changes.

    The tasks return records of their files, and `stage` takes those. Files can also serve a later run. `checkpoint`
    before the commit, and `committed_files` after it, turn records into ones that outlive the transaction. The later
    run hands either kind to `reuse_files`, and stages the result as if its own tasks had returned it. Each of the three
    returns None if it cannot, and the rows are then written again.
    """

    schema: Schema
    """The columns that tasks write. With `DELETED` among them, the table merges the new rows by itself."""
    can_reuse_committed_files = True
    row_changes: RowChanges | None = None
    """After the commit: how the table's rows differ from those before it, or None if they were not compared."""
    changed_files: ChangedFiles | None = None
    """After the commit, for a table that consists of files."""

    @property
    def version_read(self) -> VersionRead | None:
        """The version that the run has read, if it reads the table that this writes."""
        return None

    @property
    @abstractmethod
    def task_writer(self) -> TaskWriter: ...

    @abstractmethod
    def stage(self, records: Sequence[Any]) -> Version | None:
        """Takes the records of all the new files, in order. A file sink returns their rows, for later ops to read."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the commit would be refused now."""

    @abstractmethod
    def commit(self) -> Stored: ...

    @abstractmethod
    def outcome(self) -> Stored | None:
        """After an interrupted `commit`, returns the new version if the commit happened all the same."""

    def merged_into(self) -> Snapshot | None:
        """Returns the stored files that a merge may have to rewrite."""
        return None

    def rewrites(self, identities: Collection[str]) -> None:
        """Declares the files of `merged_into` that the commit removes. The tasks write their surviving rows anew."""
        raise NotImplementedError

    def checkpoint(self, records: Sequence[Any], folder: str, *, may_copy: bool) -> Sequence[Any] | None:
        """Links uncommitted files into a folder that outlives the transaction, and returns records of them there."""
        return None

    def committed_files(self, records: Sequence[Any]) -> Sequence[Any] | None:
        """After the commit, returns records of these files as they are in the table."""
        return None

    def reuse_files(self, records: Sequence[Any]) -> Sequence[Any] | None:
        """Returns records to stage for an earlier run's checkpointed or committed files, if all are still intact."""
        return None

    @property
    def committed_identities(self) -> Mapping[str, str]:
        """After the commit: by the identity that later ops saw for a staged file, the one that it has from now on."""
        return {}

    def tidy(self, retention_seconds: float) -> None:  # noqa: B027
        """After the commit, removes what has expired. A failure here does not fail the run."""

    def paths(self) -> Sequence[str]:
        """Returns the paths that tasks must be able to see."""
        return ()


class Sink(ABC):
    """Says where and how rows are stored. Without a `path`, they go under the engine's storage."""

    path: str | None = None
    mode: str = "replace"
    merging: MergeSpec | None = None
    other_sinks: OtherSinks = OtherSinks()
    is_database = False

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    def library_bytes(self) -> int:
        """The memory that the driver needs for a library which only this kind of table loads."""
        return 0

    @property
    def folder_columns(self) -> tuple[str, ...]:
        """The columns by whose values it was told to put rows into folders."""
        return ()

    @property
    def reads_back(self) -> bool:
        """Whether reading the output gives exactly the rows that a run wrote, in their order."""
        return False

    def located(self, path: str) -> str:
        """Returns the canonical form of its path or table, whose placeholders have been filled."""
        return filesystem.absolute(path)

    def place(self, path: str) -> str:
        """Returns a text that is equal for sinks which would write over each other. It may ask a server."""
        return path

    def place_kind(self, path: str) -> str:
        """Returns a text that must be equal for two sinks to have one `place`. It asks no server."""
        return FOLDER

    def at_path(self) -> Sink:
        """Returns the sink that writes instead of this one when a run gives the output a path."""
        return self

    def note_version_read(  # noqa: B027
        self, source: Source, destination: Destination, reader: ReadContext, *, feeds_other_outputs: bool
    ) -> None:
        """Notes the version of this sink's table, if the source reads it. Called before the source's snapshot.

        A commit that falls between the two then counts as a change. Files are noted as they are listed instead.
        """

    @abstractmethod
    def exists(self, path: str, partition: PartitionKey | None = None) -> bool: ...

    def source(self, path: str, partitions: Sequence[PartitionKey] | None) -> Source:
        """For a lake or database table, returns a source of its rows, or of those of some partitions."""
        raise NotImplementedError

    @abstractmethod
    def check(self, schema: Schema) -> None:
        """Raises for columns that it cannot hold. It opens nothing."""

    @abstractmethod
    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> Transaction:
        """Raises now, before any work, if the write would be refused. `cleanup` aborts what was not committed."""


def content_of(rows: int, row_hashes: Sequence[int | None]) -> str:
    """Returns a text that is equal for equal rows, however they fell into files. It is empty unless all were hashed."""
    return "" if None in row_hashes else f"{rows} {sum(filter(None, row_hashes)) % 2**64}"
