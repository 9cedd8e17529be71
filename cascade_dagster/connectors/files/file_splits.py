"""Reads a part of one file as rows of its dataset, and names the file in any error."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, explain
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.constants import with_constants
from cascade_dagster.connectors.files.source_files import SourceFile
from cascade_dagster.connectors.formats.base import (
    FormatSplit,
    Reject,
)
from cascade_dagster.connectors.formats.parquet import splits as row_group_splits
from cascade_dagster.connectors.formats.parquet.splits import Pushdown, RowGroupSplit
from cascade_dagster.connectors.formats.parquet.text_codes import CODE_TYPE
from cascade_dagster.connectors.sources import Split


@dataclass(frozen=True, slots=True)
class FileSplit:
    """Part of a file, as rows of the dataset. A constant fills its column where the file has no value for it."""

    file: SourceFile
    file_identity: str
    split: FormatSplit
    place: str
    schema: Schema
    constants: pl.DataFrame
    bucket: int | None
    tokens: frozenset[int]

    @property
    def name(self) -> str:
        return self.file.display_path

    @property
    def identity(self) -> str:
        return f"{self.file_identity} {self.place}"

    @property
    def size(self) -> Size:
        return self.split.size

    @property
    def first_row(self) -> int | None:
        return self.split.first_row

    @property
    def is_remote(self) -> bool:
        return self.file.archive is None and filesystem.is_remote(self.file.entry.path)

    @property
    def can_scan(self) -> bool:
        if not isinstance(self.split, RowGroupSplit):
            return False
        if not self.constants.width:
            return self.split.can_scan(self.schema)
        # If only constants are wanted, the split still reads a column, which tells the number of rows.
        stored = self.split.schema
        has_all = self.schema.items() <= (stored | dict(self.constants.schema)).items()
        return has_all and self.split.can_scan(stored)

    def scan(self, splits: Sequence[FileSplit]) -> pl.LazyFrame:
        scans = []
        for _, alike in groupby(splits, _scanned_together):
            run = list(alike)
            parts = cast(list[RowGroupSplit], [file_split.split for file_split in run])
            first = parts[0]
            if run[0].constants.width:
                constants = [(file_split.constants, file_split.size.rows) for file_split in run]
                scans.append(with_constants(first.scan(parts, first.schema), constants).select(list(self.schema)))
            else:
                scans.append(first.scan(parts, self.schema))
        return pl.concat(scans)

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches:
        def rejected(lines: pl.DataFrame, faults: pl.Series) -> None:
            assert reject is not None
            reject(lines.with_columns(file=pl.lit(self.name)), faults)

        with naming_errors(self.file):
            for frame in self.split.read(batch_bytes, reject and rejected):
                if self.constants.width:
                    values = ((column.name, pl.lit(column).first()) for column in self.constants)
                    fills_blanks = not isinstance(self.split, RowGroupSplit)
                    frame = frame.with_columns(
                        pl.coalesce(name, value) if fills_blanks and name in frame else value for name, value in values
                    )
                yield in_schema(frame, self.schema | self._coded_columns(frame))
        if not (isinstance(self.split, RowGroupSplit) and self.is_remote):  # There each request names the version.
            check_unchanged(self.file)

    def _coded_columns(self, frame: pl.DataFrame) -> Schema:
        """Returns the columns of text that the split has yielded as codes."""
        offered = self.split.pushdown.text_codes if isinstance(self.split, RowGroupSplit) else ()
        return {name: CODE_TYPE for name in offered if frame.get_column(name).dtype == CODE_TYPE}


def _scanned_together(split: FileSplit) -> object:
    """Returns a value that is equal for neighbouring splits which one scan can read."""
    if not split.constants.width:
        return split.is_remote
    return split.is_remote, split.constants.columns, cast(RowGroupSplit, split.split).schema


def with_pushdown(split: Split, pushdown: Pushdown) -> Split:
    """Only Parquet takes any. A filter cannot judge a column that has yet to be widened, or replaced by a constant."""
    if not (isinstance(split, FileSplit) and isinstance(split.split, RowGroupSplit)):
        return split
    as_stored = {name for name, dtype in split.split.schema.items() if split.schema.get(name) == dtype}
    as_stored.difference_update(split.constants.columns)
    filters = [row_filter for row_filter in pushdown.filters if as_stored.issuperset(row_filter.columns)]
    text_codes = {name: codes for name, codes in pushdown.text_codes.items() if name in as_stored}
    stored = replace(split.split, pushdown=pushdown._replace(filters=filters, text_codes=text_codes))
    return replace(split, split=stored)


def joined_splits(splits: Iterator[Split], batch_bytes: int, may_join: Callable[[], bool]) -> Iterator[Split]:
    """Yields the splits, with neighbours in a Parquet file as one for as long as `may_join` says so."""
    pending: Split | None = None
    for split in splits:
        if isinstance(pending, FileSplit) and isinstance(split, FileSplit) and may_join():
            first, second = pending.split, split.split
            if isinstance(first, RowGroupSplit) and isinstance(second, RowGroupSplit):
                joined = first.extended_by(second, batch_bytes)
                if joined:
                    pending = replace(pending, split=joined)
                    continue
        if pending:
            yield pending
        pending = split
    if pending:
        yield pending


def fetched_ahead(splits: Sequence[Split], batch_bytes: int) -> Iterator[Split]:
    """Yields the splits, ready to be read. Those in an object store are fetched together, and ahead of their turn."""

    def can_fetch(split: Split) -> bool:
        return isinstance(split, FileSplit) and split.is_remote and isinstance(split.split, RowGroupSplit)

    for are_fetched, alike in groupby(splits, can_fetch):
        if not are_fetched:
            yield from alike
            continue
        run = cast(list[FileSplit], list(alike))
        parts = row_group_splits.fetched_ahead(
            [cast(RowGroupSplit, file_split.split) for file_split in run], batch_bytes
        )
        for file_split, part in zip(run, parts, strict=True):
            yield replace(file_split, split=part)


def check_unchanged(file: SourceFile) -> None:
    if not file.may_change:
        return
    present = filesystem.stat_file(file.container.path)
    if present is None or present.state != file.container.state:
        raise CascadeError(f"{file.display_path} was changed or removed during the run; run again once it is complete")


@contextmanager
def naming_errors(file: SourceFile) -> Iterator[None]:
    """Names the file in any error, and blames a change to it first."""
    try:
        yield
    except (*LIBRARY_ERRORS, OSError, CascadeError) as error:
        if getattr(error, "origin", None):
            raise
        check_unchanged(file)
        if not file.may_change and isinstance(error, FileNotFoundError):
            raise CascadeError(f"{file.display_path} was replaced, and is no longer retained; run again") from None
        raise CascadeError(with_file_name(file, explain(error))) from None


def with_file_name(file: SourceFile, cause: str) -> str:
    cause = cause.replace(file.entry.path, file.display_path)
    return cause if file.display_path in cause else f"cannot read {file.display_path}: {cause}"
