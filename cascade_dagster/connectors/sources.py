"""The interface for reading tables: a `Source` gives a `Snapshot` of one version, which is cut into `Split`s."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds, Reject
from cascade_dagster.connectors.listing import Tree, find_files
from cascade_dagster.connectors.manifests import Buckets, Writer

T = TypeVar("T")

MayMatch = Callable[[pl.DataFrame, str], pl.Series]
"""A pruning predicate: it says which parts of a source can hold rows that pass the flow's filters.

It takes a row for each part, and the kind of those rows. For "folder" they have the values of the columns that are
constant in the part. For "bounds" they have a struct of `low` and `high` for each column.
"""


class Comparison(NamedTuple):
    """In a row that the flow's filters pass, the SQL `operator` holds between the `column` and one of the `values`."""

    column: str
    operator: str
    values: pl.Series


class Compaction(NamedTuple):
    """The files with the identities `after` hold exactly the rows of those `before`, which they have replaced."""

    before: frozenset[str]
    after: tuple[str, ...]


@dataclass(frozen=True)
class Workspace:
    """For sources that hold something while an op reads: a `folder` that tasks can see, and `connections` to share."""

    folder: str
    cleanup: ExitStack
    slots: int = 1
    memory: float = math.inf
    """The engine's `memory`, which limits what a source may hold whole or unpack."""
    connections: dict[object, Any] = field(default_factory=dict)


class MetadataCache(Protocol):
    """A cache between runs for files' metadata, such as their footers. Values must be picklable."""

    def recall(self, key: str) -> Any: ...

    def note(self, key: str, value: Any, *, is_new: bool) -> None: ...

    def recall_footers(self, source: str) -> Mapping[str, Any]: ...

    def note_footers(self, source: str, footers: Mapping[str, Any]) -> None:
        """Keeps a value for each of many files, and writes only the new ones. A key must always mean the same value."""


class ReadContext(Protocol):
    """What a source may ask of the run that takes its snapshot."""

    @property
    def writer(self) -> Writer: ...

    @property
    def workspace(self) -> Workspace | None: ...

    def filled(self, template: str) -> str:
        """Returns the template with the run's parameters in place of its placeholders."""

    def path(self, template: str) -> str:
        """Returns the filled template as an absolute path."""

    def list_files(self, path: str) -> object:
        """Returns the `Listing` of a path or glob as the run sees it now. A branch sees its own copies there."""

    def once(self, key: str, find: Callable[[], T]) -> T:
        """Returns what `find` gave when any op of the run first asked for this key. It must be picklable."""

    @property
    def memo(self) -> MetadataCache | None: ...


class Split(Protocol):
    """Rows that one task reads by itself. It is picklable."""

    @property
    def name(self) -> str:
        """Where its rows are, for errors."""

    @property
    def file_identity(self) -> str:
        """The key of its file in the snapshot's `files`."""

    @property
    def identity(self) -> str:
        """A text that is equal in two runs only if the split has the same rows."""

    @property
    def size(self) -> Size: ...

    @property
    def first_row(self) -> int | None: ...

    @property
    def bucket(self) -> int | None: ...

    @property
    def tokens(self) -> frozenset[int]: ...

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches: ...

    @property
    def can_scan(self) -> bool:
        """Whether Polars' own reader gives the same rows as `read`."""

    def scan(self, splits: Sequence[Self]) -> pl.LazyFrame:
        """Returns a scan by Polars' own reader of these splits, which are of the same snapshot as this one."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot(ABC):
    """One version of a source."""

    schema: Schema
    name: str
    """One of its files or tables, for errors."""
    unreadable: Mapping[str, str]
    """Columns that stop a flow only if it uses them, each with the cause. Their type is Null."""
    partly_absent: Mapping[str, str]
    """Columns that some files lack, and that are null there, each with the name of such a file."""
    buckets: Buckets | None = None
    may_hold_pickles: bool = False
    may_grow: bool = False
    """Whether later versions are likely to have these files and more."""
    is_read_once: bool = False
    """Whether a second reading would be costly, or could give other rows. The sizes of its splits may be guesses."""
    compactions: Sequence[Compaction] = ()
    """Those of files that the last run read, oldest first."""

    @property
    def files(self) -> Mapping[str, int] | None:
        """Each file's bytes, by an identity that no file with other rows has. With None, no result is reused."""
        return None

    @property
    def known_rows(self) -> float:
        """About how many rows it has, or 0 if only reading it would tell."""
        return 0

    @property
    def reading(self) -> object:
        """The settings that decide which rows a file gives."""
        return None

    def only(self, identities: Collection[str]) -> Snapshot:
        """Returns a snapshot of just these of its `files`."""
        raise NotImplementedError

    def numbered(self, column: str) -> Snapshot:
        """Returns a snapshot with a further column, which has the position of each row's file in `files`."""
        raise NotImplementedError

    def where(self, comparisons: Sequence[Comparison]) -> Snapshot:
        """Returns a snapshot that may leave out rows which fail a comparison. Asked only if it `is_read_once`."""
        return self

    @abstractmethod
    def splits(
        self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None = None
    ) -> tuple[Sequence[Split], int]:
        """Returns splits that read just these columns, and the number of rows that `may_match` ruled out."""

    def bounds(self, splits: Sequence[Any], column: str) -> Sequence[Bounds | None]:
        """Returns the column's bounds in each split, or None where they are not recorded. It reads no rows."""
        return [None] * len(splits)

    def check_fits(self, splits: Sequence[Any], memory_limit: float) -> None:  # noqa: B027
        """Raises if one of its splits has a part that is decoded whole, and takes more than `memory_limit` bytes."""

    def tokens(self) -> Iterable[tuple[str, Mapping[int, str]]]:
        """Returns the name of each file with objects, and what its tokens meant when it was written."""
        return ()

    def paths(self) -> Sequence[str]:
        """Returns a sample of the paths that tasks must be able to see."""
        return ()

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises if the source has changed. Called after the last row is read, before anything is committed."""

    def batches(self, columns: Sequence[str], batch_bytes: int) -> Batches:
        splits, _ = self.splits(columns, batch_bytes)
        for split in splits:
            yield from split.read(batch_bytes)


class Source(ABC):
    """Says where rows are. It holds none, and opens nothing until a run asks for a snapshot."""

    paths: tuple[str, ...]
    """As the user wrote them, with placeholders."""

    may_be_missing: bool = False
    """Whether it reads as empty while it does not exist, so that a sensor need not wait for it."""

    is_database = False
    """A database's snapshot ends with the op that takes it, so all that read or write one must share an op."""

    @property
    def library_bytes(self) -> int:
        """The memory that the driver needs for a library which only this kind of table loads."""
        return 0

    @property
    def declared(self) -> Schema:
        return {}

    @property
    def label(self) -> str:
        return ", ".join(self.paths)

    def located(self, path: str) -> str:
        """Returns the canonical form of one of its paths, whose placeholders have been filled."""
        return filesystem.absolute(path)

    def key(self, path: str) -> str:
        """Returns the key under which a run's `ReadContext` holds the `Listing` of a canonical path."""
        return listing_key(path)

    def listing(self, path: str, tree: Tree) -> list[tuple[FileInfo, str]]:
        """Returns the files that a sensor watches at a canonical path, each with its name."""
        return find_files(path, tree)

    @abstractmethod
    def snapshot(self, reader: ReadContext) -> Snapshot: ...


def memory_of(reader: ReadContext) -> float:
    return reader.workspace.memory if reader.workspace else math.inf


def listing_key(path: str) -> str:
    return f"files at {path}"
