"""Parquet: split by row group, pruned by statistics, and read in bounded memory however it was written.

pyarrow decides what a file means. Polars is faster, and stands in where it is known to give the same rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import polars as pl

from cascade_dagster.columns.frames import Schema, contains
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds, FormatSplit, Inspected, MayMatch, WritableFormat
from cascade_dagster.connectors.formats.file_kinds import SIGNATURE_BYTES, kind_other_than_parquet
from cascade_dagster.connectors.formats.parquet import small_files, writing
from cascade_dagster.connectors.formats.parquet.footer import Footer, wanted_row_groups
from cascade_dagster.connectors.formats.parquet.splits import RowGroupSplit
from cascade_dagster.connectors.manifests import Manifest


@dataclass(frozen=True)
class Parquet(WritableFormat):
    name = "parquet"
    suffixes = (".parquet",)
    keeps_types = True
    needs_random_access = True

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> Footer:
        if not (file.size or archives.is_member(file.path)):  # It has not been listed.
            file = filesystem.stat_file(file.path) or file
        try:
            return Footer.read(file, is_ours=manifest is not None, has_index=manifest is None)
        except (OSError, *LIBRARY_ERRORS):
            with archives.open_input(file.path) as stream:
                start = stream.read(SIGNATURE_BYTES)
            if kind := kind_other_than_parquet(start):
                raise CascadeError(f"{file.path} is no Parquet file: it is {kind}") from None
            raise

    def inspector(self, file_count: int) -> Callable[[FileInfo, Manifest | None], Inspected]:
        """Returns what takes the place of `inspect` for so many files of one source."""
        if file_count < small_files.MIN_FILES:
            return self.inspect
        # pandas' metadata means nothing in the engine's own files, so they share no layout with others.
        ours, others = small_files.Layouts(), small_files.Layouts()

        def inspect(file: FileInfo, manifest: Manifest | None) -> Inspected:
            if not archives.is_on_disk(file.path):
                return self.inspect(file, manifest)
            layouts = others if manifest is None else ours
            if small_file := layouts.recognize(file):
                return small_file
            footer = self.inspect(file, manifest)
            layouts.learn(file, footer)
            return footer

        return inspect

    def splits_by_file(
        self, files: Sequence[Inspected], columns: Sequence[str], split_bytes: int, may_match: MayMatch | None
    ) -> Iterator[Sequence[FormatSplit]]:
        """One test prunes the row groups of all the files, since each call of Polars costs as much as a footer."""
        footers = [inspected for inspected in files if isinstance(inspected, Footer)]
        wanted = iter(wanted_row_groups(footers, columns, may_match))
        for inspected in files:
            if isinstance(inspected, Footer):
                yield inspected.splits_of_groups(columns, split_bytes, next(wanted))
            else:
                yield inspected.splits(columns, split_bytes, may_match)

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        columns = cast(Footer, inspected).columns
        return {name: column.unreadable for name, column in columns.items() if column.unreadable}

    def bounds(self, inspected: Inspected, column: str, splits: Sequence[RowGroupSplit]) -> list[Bounds] | None:
        return cast(Footer, inspected).bounds(column, splits)

    def check_fits(self, split: FormatSplit, memory_limit: float) -> None:
        cast(RowGroupSplit, split).check_pages_fit(memory_limit)

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf == pl.Struct and not leaf.fields):
                raise CascadeError(f"Parquet cannot hold column {name!r}: a struct without fields")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        writing.write_frame(frame, destination, tokens)

    def write_all(self, frames: Iterable[pl.DataFrame], destination: Any, tokens: dict[int, str]) -> None:
        writing.write_frames(frames, destination, tokens)
