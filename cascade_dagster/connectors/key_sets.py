"""Reads a key set from the user's values or file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import mmh3
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, serialized
from cascade_dagster.columns.tables import as_frame
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.connectors.files.datasets import Dataset, files_at, open_dataset
from cascade_dagster.connectors.files.source_files import SourceFile
from cascade_dagster.connectors.formats.csv.format import Csv
from cascade_dagster.connectors.formats.csv.titles import count_named
from cascade_dagster.connectors.formats.lines import Lines
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.formats.spellings import Spelling, check_convertible, convert
from cascade_dagster.connectors.sources import ReadContext
from cascade_dagster.user_code.digests import digest

BATCH_BYTES = 4 * MIB
_USUAL_HEADERS = ("key", "keys", "id", "ids")


@dataclass(frozen=True)
class KeySource:
    """A key set's rows, in the columns that a stage asked for. Keys from text files are typed as those columns are."""

    name: str
    rows: pl.DataFrame | Dataset
    schema: Schema
    is_text: bool = False
    is_lines: bool = False
    is_csv: bool = False

    def batches(self) -> Batches:
        if isinstance(self.rows, pl.DataFrame):
            yield self.rows.select(list(self.schema))
        elif self.is_lines:
            yield from self._lines(self.rows)
        else:
            for batch in self.rows.batches(list(self.schema), BATCH_BYTES):
                yield self._trimmed(batch) if self.is_csv else batch

    def _trimmed(self, batch: pl.DataFrame) -> pl.DataFrame:
        text = pl.col(pl.String)
        if any(column.any() for column in batch.select(text.str.contains("\0", literal=True))):
            raise CascadeError(f"the key set {self.name!r} holds NULs, as UTF-16 text does; save it as UTF-8")
        return batch.with_columns(text.str.strip_chars().str.strip_chars_start("\ufeff").replace("", None))

    def _lines(self, dataset: Dataset) -> Batches:
        for member in dataset.members:
            line = 1
            for batch in replace(dataset, members=(member,)).batches(["line"], BATCH_BYTES):
                text = self._trimmed(batch)["line"]
                tabbed = text.str.contains("\t", literal=True).arg_true()
                if tabbed.len():
                    raise CascadeError(
                        f"{member.file.display_path}, line {line + tabbed[0]}: a tab parts this into columns; "
                        "name the file .tsv, with the key's name in its header"
                    )
                text = self._trimmed(_unquoted(text).to_frame())["line"]
                if self.schema["line"].is_integer():  # `101,102` may be two keys, and must not pass for one number.
                    text = text.set(text.str.contains(r"\d[^\d.]\d").fill_null(False), "several")
                keys, faults = convert(text, self.schema["line"], Spelling())
                if faults is not None:
                    number = line + faults.is_not_null().arg_true()[0]
                    raise CascadeError(f"{member.file.display_path}, line {number}: this is no valid {keys.dtype} key")
                yield keys.to_frame("line")
                line += batch.height

    def content_digest(self) -> str:
        hasher = mmh3.mmh3_x64_128()
        if isinstance(self.rows, pl.DataFrame):
            hasher.update(serialized(self.rows))
        for member in self.rows.members if isinstance(self.rows, Dataset) else ():
            hasher.update(f"{member.file.entry.size} {member.constants.rows()}".encode())
            with archives.open_input(member.file.entry.path) as stream:
                while data := stream.read(BATCH_BYTES):
                    hasher.update(data)
        return digest(repr((self.schema, self.is_csv)), hasher.digest())


def _unquoted(lines: pl.Series) -> pl.Series:
    """A spreadsheet quotes a key that holds a comma or a quote, also in a text file."""
    inner = lines.str.extract(r'^"((?:[^"]|"")*)"$').str.replace_all('""', '"', literal=True)
    return inner.fill_null(lines)


def open_key_set(name: str, key_sets: Mapping[str, Any], wanted: Schema | None, reader: ReadContext) -> KeySource:
    """Without `wanted` columns, the set has its own, and text stays text."""
    if name not in key_sets:
        raise CascadeError(f"there is no key set {name!r}; the engine's key_sets are {list(key_sets)}")
    given = key_sets[name]
    if not isinstance(given, str | os.PathLike):
        frame = _as_table(name, given)
        return KeySource(name, frame, _key_columns(name, dict(frame.schema), wanted))
    files, _ = files_at(reader, filesystem.absolute(given), Parquet())  # Of its formats, that has the strictest limit.
    suffixes = {part for file in files for part in os.path.basename(file.display_path).lower().split(".")[1:]}
    if suffixes & {"parquet", "pq"}:
        dataset = open_dataset(files, Parquet())
        schema = _key_columns(name, dataset.schema, wanted)
        for key in schema.keys() & dataset.partly_absent.keys():
            raise CascadeError(f"the key set {name!r} lacks its column {key!r} in {dataset.partly_absent[key]}")
        return KeySource(name, dataset, schema)
    if suffixes & {"json", "jsonl", "ndjson", "xlsx"}:
        raise CascadeError(
            f"the key set {name!r} must be Parquet, CSV or one key a line; for JSON, use a pipe as among"
        )
    types = {
        key: pl.String() if dtype in (pl.Categorical, pl.Enum, pl.Null) else dtype
        for key, dtype in (wanted or {}).items()
    }
    for key, dtype in types.items():
        check_convertible(key, dtype)
    if suffixes & {"csv", "tsv"}:
        return _from_csv(name, files, types)
    if len(types) > 1:
        raise CascadeError(f"the key set {name!r} has one key a line; for {len(types)} columns use CSV or Parquet")
    return KeySource(
        name,
        open_dataset(files, Lines()),
        {"line": next(iter(types.values()), pl.String())},
        is_text=True,
        is_lines=True,
    )


def _as_table(name: str, given: Any) -> pl.DataFrame:
    if hasattr(given, "columns"):
        return as_frame(given)
    try:
        values = given if hasattr(given, "dtype") or hasattr(given, "type") else list(given)
        is_composite = isinstance(values, list) and values and isinstance(values[0], tuple)
        return pl.DataFrame(values, orient="row") if is_composite else pl.Series("key", values).to_frame()
    except (TypeError, OverflowError) as error:
        raise CascadeError(f"the key set {name!r} must be a path, a table, or values of one type") from error


def _key_columns(name: str, columns: Schema, wanted: Schema | None) -> Schema:
    if wanted and wanted.keys() <= columns.keys():
        return {key: columns[key] for key in wanted}
    if wanted and len(columns) != len(wanted):
        raise CascadeError(f"the key set {name!r} has the columns {list(columns)}, and not the keys {list(wanted)}")
    return columns


def _from_csv(name: str, files: Sequence[SourceFile], wanted: Schema) -> KeySource:
    """Refuses a first row that is ambiguous, since a key that was taken for a header would be silently lost."""
    has_text, named = pl.String in wanted.values(), None
    with suppress(CascadeError):  # No header names the keys.
        named = open_dataset(files, Csv(tuple(wanted.items()))) if wanted else None
    headers = _headers(named) if named else []
    named = named if all(wanted.keys() <= set(cells) for cells in headers) else None
    if named and not (has_text and headers):
        return KeySource(name, named, wanted, is_csv=True)
    # Text above the names could be a key as well as a title, so the header must also be found without them.
    try:
        as_text = open_dataset(files, Csv())
    except CascadeError:
        if named is None:
            raise
        as_text = named  # Only the names show where the table starts.
    if named and all(count_named(cells, list(wanted)) == len(wanted) for cells in _headers(as_text)):
        return KeySource(name, named, wanted, is_csv=True)
    columns = _key_columns(name, as_text.schema, wanted)
    types = dict(zip(columns, wanted.values(), strict=True)) if wanted else columns
    verdicts = {_is_header(name, cells, list(wanted.values())) for cells in _headers(as_text)}
    if verdicts not in ({True}, {False}):
        raise CascadeError(
            f"the first row of {files[0].display_path} could be a header or a key; "
            "head it 'key', or list keys in a .txt file"
        )
    format = Csv(tuple(types.items()), header=True in verdicts)
    return KeySource(name, open_dataset(files, format), format.declared, is_text=not wanted, is_csv=True)


def _headers(dataset: Dataset) -> list[list[str]]:
    return [list(member.inspected.schema) for member in dataset.members if member.inspected.schema]


def _is_header(name: str, cells: list[str], types: list[pl.DataType]) -> bool | None:
    """Judges by the row alone, and never by the rows below it. Returns None if it could be a header or a key."""
    if count_named(cells, [name, *_USUAL_HEADERS]):
        return True
    if not all(re.fullmatch(r"[^\W\d][\w -]*", cell) for cell in cells):
        return False
    faults = (convert(pl.Series([cell]), dtype, Spelling())[1] for cell, dtype in zip(cells, types, strict=False))
    return any(fault is not None for fault in faults) or None
