"""Opens the files of a dataset: each one's footer or header, and the values in its folders' names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import cast

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import folders
from cascade_dagster.connectors.files.file_splits import naming_errors
from cascade_dagster.connectors.files.source_files import SourceFile
from cascade_dagster.connectors.formats.base import (
    Format,
    Inspected,
)
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.formats.spellings import Spelling, convert
from cascade_dagster.connectors.sources import (
    MetadataCache,
)
from cascade_dagster.user_code.digests import digest

_NO_CONSTANTS = pl.DataFrame()


@dataclass(frozen=True, slots=True)
class Member:
    """A dataset's file. `constants` is one row: its folders' values, and its name if a column is to hold that."""

    file: SourceFile
    format: Format
    inspected: Inspected
    constants: pl.DataFrame
    ignored_columns: Collection[str] = ()
    """Columns that the file holds, but that take its folders' values."""
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        identity = self.file.identity
        object.__setattr__(
            self, "identity", f"{identity}\0{self.constants.rows()}" if self.constants.width else identity
        )

    @property
    def stored_schema(self) -> Schema:
        """The columns that are read from the file."""
        return _without(self.inspected.schema, self.ignored_columns)

    @property
    def schema(self) -> Schema:
        stored = self.stored_schema
        if not self.constants.width:
            return stored
        return stored | {name: dtype for name, dtype in self.constants.schema.items() if name not in stored}


def _without(schema: Schema, columns: Collection[str]) -> Schema:
    return {name: dtype for name, dtype in schema.items() if name not in columns} if columns else schema


def as_in_file(member: Member) -> tuple[str, Schema, bool]:
    """Returns the file's path, the columns that it really has, and whether it has rows."""
    absent = member.format.absent(member.inspected)
    return member.file.display_path, _without(member.schema, absent), bool(member.inspected.rows)


def open_members(
    files: Sequence[SourceFile],
    format: Format,
    declared: Schema,
    file_column: str | None,
    memo: MetadataCache | None = None,
) -> list[Member]:
    texts_by_folder = cache(lambda folder: folders.values_in(f"{folder}/"))
    folder_texts = [texts_by_folder(file.relative.rpartition("/")[0]) for file in files]
    inspections = _inspect(files, folder_texts, format, memo)
    # Files that have the same folder and the same columns share one row of constants.
    runs = [list(run) for _, run in groupby(range(len(files)), lambda at: (folder_texts[at], inspections[at].schema))]
    run_texts, run_schemas = [folder_texts[run[0]] for run in runs], [inspections[run[0]].schema for run in runs]
    run_ignored: list[Collection[str]] = [()] * len(runs)
    if format.keeps_types:  # A column that is read from the file needs nothing of its folder.
        run_ignored = _ignored_columns(run_texts, run_schemas)
        run_schemas = list(map(_without, run_schemas, run_ignored))
        run_texts = [
            {name: text for name, text in texts.items() if name not in schema}
            for texts, schema in zip(run_texts, run_schemas, strict=True)
        ]
    types: Schema = {}
    if any(run_texts):
        for schema in run_schemas:
            types |= {name: dtype for name, dtype in schema.items() if dtype != pl.Null}
        types |= (files[0].manifest.schema if files[0].manifest else {}) | declared
    folder_values = _folder_values([files[run[0]] for run in runs], run_texts, types, format)

    members = []
    for run, schema, values, ignored in zip(runs, run_schemas, folder_values, run_ignored, strict=True):
        if file_column in (*schema, *(column.name for column in values)):
            raise CascadeError(f"the files have a column {file_column!r} of their own; choose another file_column")
        constants = pl.DataFrame(values) if values else _NO_CONSTANTS
        for position in run:
            if file_column:
                constants = pl.DataFrame([*values, pl.Series(file_column, [files[position].display_path])])
            members.append(Member(files[position], format, inspections[position], constants, ignored))
    return members


def _ignored_columns(folder_texts: Sequence[Collection[str]], schemas: Sequence[Schema]) -> list[Collection[str]]:
    """Returns, for each file, its columns for which the folders' values count instead.

    Files have their own say on a folder's column only if the first or the last of them holds it. So those two tell
    whether a filter can judge the others by their folders, and it makes no difference whether these are opened.
    """
    is_in_first: dict[str, bool] = {}
    is_in_last: dict[str, bool] = {}
    for texts, schema in zip(folder_texts, schemas, strict=True):
        for name in texts:
            is_in_first.setdefault(name, name in schema)
            is_in_last[name] = name in schema
    return [
        [name for name in texts if name in schema and not (is_in_first[name] or is_in_last[name])]
        for texts, schema in zip(folder_texts, schemas, strict=True)
    ]


def _inspect(
    files: Sequence[SourceFile], folder_texts: Sequence[Collection[str]], format: Format, memo: MetadataCache | None
) -> Sequence[Inspected]:
    """Returns each file's footer or header, as the format settles them all together. Only new files are opened."""
    memo_key = f"{format} {files[0].display_path.removesuffix(files[0].relative)}"
    file_keys = [f"{file.identity} {file.entry.path}" if file.stored else file.identity for file in files]
    cached = memo.recall_footers(memo_key) if memo else {}
    new = [index for index, key in enumerate(file_keys) if key not in cached]
    inspect_file = format.inspector(len(new)) if isinstance(format, Parquet) else format.inspect

    def inspect(index: int) -> Inspected:
        file, entry = files[index], files[index].entry
        if not format.keeps_types:
            entry = replace(entry, folder_columns=tuple(folder_texts[index]))
        try:
            return inspect_file(entry, file.manifest)
        except BaseException:
            with naming_errors(file):
                raise

    # A footer on a disk takes less time to read than threads lose to each other over it.
    mostly_waits = filesystem.is_remote(files[0].entry.path) or not format.keeps_types
    new_inspections = filesystem.in_parallel(inspect, new) if mostly_waits else map(inspect, new)
    by_key = {key: cached.get(key) for key in file_keys}
    by_key.update(zip((file_keys[index] for index in new), new_inspections, strict=True))
    inspections = cast(list[Inspected], [by_key[key] for key in file_keys])
    settled_key = digest("\n".join(file_keys))
    settled: Sequence[Inspected] = cached.get(settled_key) or format.settled(inspections)
    if settled is not inspections:
        by_key[settled_key] = settled
    if memo:
        memo.note_footers(memo_key, by_key)
    return settled


def _folder_values(
    files: Sequence[SourceFile], folder_texts: Sequence[Mapping[str, str | None]], types: Schema, format: Format
) -> list[list[pl.Series]]:
    """Returns, for each file, a series with the typed value of each of its `column=value` folders."""
    by_column: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(files))
    for index, texts in enumerate(folder_texts):
        for name, text in texts.items():
            by_column[name][index] = text
    spelling = Spelling() if files[0].manifest else format.spelling
    typed = {}
    for name, column in by_column.items():
        dtype = types.get(name, folders.plain_type(column) if format.keeps_types else pl.String())
        typed[name], faults = convert(pl.Series(name, column, pl.String), dtype, spelling)
        if faults is not None:
            file = files[faults.is_not_null().arg_true()[0]]
            raise CascadeError(f"{file.display_path}: the folder's {name!r} is no {dtype}")
    return [[typed[name].slice(index, 1) for name in texts] for index, texts in enumerate(folder_texts)]
