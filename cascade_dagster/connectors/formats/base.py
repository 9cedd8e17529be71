"""The interfaces that a file format implements: inspect a file, cut it into splits, read a split, and write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.spellings import Spelling
from cascade_dagster.connectors.manifests import Manifest

BAD_LINE: Schema = {"file": pl.String(), "line_number": pl.Int64(), "line": pl.String()}
"""The columns that a source's trap gets for a line that cannot be read."""

PASSING_CATEGORIES = "cascade"
"""The namespace of categories that are made only to be written. They are stored as Polars' usual ones."""

Reject = Callable[[pl.DataFrame, pl.Series], None]
"""A callback that takes `BAD_LINE` rows, and a series that says what is wrong with each."""

MayMatch = Callable[[pl.DataFrame], pl.Series]
"""A pruning predicate, which returns whether each part of a file may hold rows that pass the flow's filters.

It takes one row for each part, with a struct of `low` and `high` for each column that has bounds.
"""


class Bounds(NamedTuple):
    """No value of a column in a split lies outside these. Dates and times are given as their integers."""

    low: Any
    high: Any
    has_nulls: bool


class FormatSplit(Protocol):
    """A part of one file that a task can read by itself. It is picklable."""

    @property
    def size(self) -> Size: ...

    @property
    def first_row(self) -> int | None:
        """The position of its first row in the file, if that is known without reading."""

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        """Yields the rows in batches. A bad line goes to `reject`, or is an error if there is none."""


class Inspected(Protocol):
    """A file whose header or footer has been read, so that its columns are known."""

    @property
    def schema(self) -> Schema: ...

    @property
    def rows(self) -> float:
        """The number of rows, which is an estimate for a text file."""

    @property
    def tokens(self) -> dict[int, str]:
        """What the tokens of its Python objects meant when it was written."""

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[FormatSplit]:
        """Returns splits of about `split_bytes` that read the columns, less the parts that `may_match` rules out."""


class Format(ABC):
    """A file format, with the options that the user gave its reader."""

    name: ClassVar[str]
    keeps_types: ClassVar[bool] = False
    """Whether a file records the types of its columns."""
    needs_random_access: ClassVar[bool] = False
    """Whether its reader jumps about in a file, so that one in a zip archive has to be unpacked."""
    spelling: Spelling = Spelling()
    """The user's options for numbers and dates in text, which also apply to the names of partition folders."""

    @property
    def declared(self) -> Schema:
        """The types that the user gave in `schema=`."""
        return {}

    def limited_to(self, memory: float) -> Format:
        """Returns the format to inspect files with, where the engine has this many bytes of `memory`."""
        return self

    @abstractmethod
    def inspect(self, file: FileInfo, manifest: Manifest | None) -> Inspected:
        """Reads the file's header or footer. `manifest` is given for a file that the engine wrote."""

    def settled(self, inspected: Sequence[Inspected]) -> Sequence[Inspected]:
        """Decides what must be the same for all of a source's files, such as the decimal mark, and returns them."""
        return inspected

    def splits_by_file(
        self, files: Sequence[Inspected], columns: Sequence[str], split_bytes: int, may_match: MayMatch | None
    ) -> Iterator[Sequence[FormatSplit]]:
        """Yields the splits of each of some files that have the same columns."""
        return (inspected.splits(columns, split_bytes, may_match) for inspected in files)

    def spelling_of(self, inspected: Inspected) -> Spelling | None:
        """Returns how a settled file's text is read as numbers and dates, or None if its values are typed."""
        return None

    def check_fits(self, split: FormatSplit, memory_limit: float) -> None:  # noqa: B027
        """Raises if a part of the split that can only be decoded whole would take more than `memory_limit` bytes."""

    def bounds(self, inspected: Inspected, column: str, splits: Sequence[Any]) -> Sequence[Bounds] | None:
        """Returns the column's bounds in each of the file's splits, or None if the file records none."""
        return None

    def absent(self, inspected: Inspected) -> Collection[str]:
        """Returns the columns of the file's schema that are there only because they were declared, and read as null."""
        return ()

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        """Returns the columns that cannot be read, each with the cause. They stop only a flow that uses them."""
        return {}


class WritableFormat(Format):
    by_name: ClassVar[dict[str, type[WritableFormat]]] = {}
    """Every such format, for reading an output back by its manifest."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    """A sink whose path ends in one of these is a single file, which `write_all` writes."""

    def __init_subclass__(cls) -> None:
        cls.by_name[cls.name] = cls

    @property
    def options(self) -> dict[str, str | bool]:
        """The settings that are needed to read the files back. The manifest stores them."""
        return {}

    @classmethod
    def for_stored(cls, manifest: Manifest) -> Format:
        """Returns the format that reads back the output with this manifest."""
        return cls()

    def check(self, schema: Schema) -> None:
        """Raises for a column that the format cannot hold."""

    @abstractmethod
    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None: ...

    def write_all(self, frames: Iterable[pl.DataFrame], destination: Any, tokens: dict[int, str]) -> None:
        """Writes one or more frames to an open file. `tokens` is complete once the last frame has been taken."""
        for frame in frames:
            self.write(frame, destination, tokens)
