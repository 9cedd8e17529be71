"""Opens a source without the folders that a filter rules out, so that their files' footers are never read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.connectors.files import folders
from cascade_dagster.connectors.files.datasets import Dataset, Files, files_at, open_dataset
from cascade_dagster.connectors.files.source_files import SourceFile
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.formats.spellings import Spelling, convert
from cascade_dagster.connectors.sources import MayMatch, ReadContext

_MIN_SKIPPED_FILES = 16  # Up to here, all the footers are fetched at once.
# Another file could make an `Int32` an `Int64`, or give a time more digits or a struct more fields.
_WIDEST_TYPES = (pl.Int64, pl.Float64, pl.String, pl.Binary, pl.Boolean, pl.Date, pl.Time)


class SourceUse(NamedTuple):
    """What a flow wants of a source."""

    may_match: MayMatch
    named_columns: Collection[str] | None
    """The only columns that it reads, or None if it would also take one that it does not name."""


def open_pruned(
    source: Files, reader: ReadContext, filtered_columns: Collection[str], use_of: Callable[[Dataset], SourceUse]
) -> Dataset | None:
    """Returns the files whose folders may match, or None if all the files must be opened.

    The source's columns and types are those of all its files, so folders are left unopened only if theirs cannot
    matter. The first and the last file are always opened, since they tell whether the folders' values count.
    """
    if not isinstance(source.format, Parquet):  # How a text file is read depends on the others.
        return None
    files: list[SourceFile] = []
    for path in map(reader.path, source.paths):
        files += files_at(reader, path, source.format, may_be_missing=source.may_be_missing)[0]
    folder_of_file = [file.relative.rpartition("/")[0] for file in files]
    texts = {folder: folders.values_in(f"{folder}/") for folder in folder_of_file}
    if len(files) <= _MIN_SKIPPED_FILES or (values := _typed(list(texts.values()), source, files[0])) is None:
        return None
    if set(filtered_columns).isdisjoint(values.columns):
        return None

    def opened(chosen: Sequence[SourceFile]) -> Dataset:
        return open_dataset(
            chosen, source.format, dict(values.schema) | source.declared, source.file_column, reader.memo
        )

    ends = opened([files[0], files[-1]])
    stored = ends.members[0].inspected.schema
    if not stored.keys().isdisjoint(values.columns) or not source.declared.keys() <= {*stored, *values.columns}:
        return None
    use = use_of(ends)
    if not (_share_one_schema(files) or _has_settled_types(use.named_columns, stored, source.declared)):
        return None
    may_match = dict(zip(texts, use.may_match(values, "folder"), strict=True))
    chosen = [file for file, folder in zip(files, folder_of_file, strict=True) if may_match[folder]] or files[:1]
    if len(files) - len(chosen) < _MIN_SKIPPED_FILES:
        return None
    dataset = opened(chosen)
    members = (*ends.members, *dataset.members)
    if any(member.inspected.schema != stored for member in members) or pl.Null in stored.values():
        return None
    rows_per_byte = sum(member.inspected.rows for member in members) / sum(member.file.entry.size for member in members)

    def rows_in(some_files: Sequence[SourceFile]) -> float:
        return sum(file.stored.rows if file.stored else file.entry.size * rows_per_byte for file in some_files)

    return replace(dataset, may_grow=True, unopened_rows=round(rows_in(files) - rows_in(chosen)))


def _share_one_schema(files: Sequence[SourceFile]) -> bool:
    """Whether their manifests say so, as for the engine's own outputs."""
    schemas = {file.manifest.arrow_schema if file.manifest else None for file in files}
    return len(schemas) == 1 and None not in schemas


def _has_settled_types(named_columns: Collection[str] | None, stored: Schema, declared: Schema) -> bool:
    if named_columns is None:
        return False
    return all(stored[name] in _WIDEST_TYPES for name in named_columns if name in stored and name not in declared)


def _typed(texts: Sequence[dict[str, str | None]], source: Files, first: SourceFile) -> pl.DataFrame | None:
    """Returns a row of values for each folder, unless their columns differ or a value does not fit its type."""
    if any(folder.keys() != texts[0].keys() for folder in texts):
        return None
    types = (first.manifest.schema if first.manifest else {}) | source.declared
    spelling = Spelling() if first.manifest else source.format.spelling
    columns = []
    for name in texts[0]:
        column = [folder[name] for folder in texts]
        values, faults = convert(
            pl.Series(name, column, pl.String), types.get(name) or folders.plain_type(column), spelling
        )
        if faults is not None:
            return None
        columns.append(values)
    return pl.DataFrame(columns)
