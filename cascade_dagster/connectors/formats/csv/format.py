"""CSV and TSV: finds a file's columns and the clues to its spelling, and writes files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats import stand_in
from cascade_dagster.connectors.formats.base import Inspected, WritableFormat
from cascade_dagster.connectors.formats.column_names import header_names, repeated_names, unusable_names
from cascade_dagster.connectors.formats.csv.dialect import Dialect
from cascade_dagster.connectors.formats.csv.layout import Layout, find_layout, stored_layout
from cascade_dagster.connectors.formats.csv.parsing import CsvTable
from cascade_dagster.connectors.formats.file_kinds import json_kind, markup_kind
from cascade_dagster.connectors.formats.spellings import COMMAS, NO_COMMAS, Spelling, evidence_in, has_spellings
from cascade_dagster.connectors.formats.text import Text, matches
from cascade_dagster.connectors.formats.text_tables import stored_types, with_exact_offsets, with_one_spelling
from cascade_dagster.connectors.manifests import Manifest


@dataclass(frozen=True)
class Csv(WritableFormat):
    name = "csv"
    suffixes = (".csv", ".tsv")
    types: tuple[tuple[str, pl.DataType], ...] = ()
    separator: str | None = None
    header: bool = True
    null_values: tuple[str, ...] = ()
    encoding: str = "utf-8"
    quote: str | None = '"'
    spelling: Spelling = field(default_factory=Spelling)
    escape: str | None = None
    allow_empty: bool = False

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    @property
    def options(self) -> dict[str, str | bool]:
        return {"separator": self.separator or ",", "header": self.header}

    @classmethod
    def for_stored(cls, manifest: Manifest) -> Csv:
        options = manifest.format_options
        return cls(stored_types(manifest), str(options["separator"]), bool(options["header"]), spelling=Spelling("."))

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> CsvTable:
        stored = self.for_stored(manifest) if manifest and manifest.file_format == self.name else None
        separator = self.separator or (stored and stored.separator) or ""
        swapped = separator if stand_in.is_needed_for(separator) else None
        text = Text(file, self.encoding, swapped_separator=swapped)
        text, start, head = text.head(is_ours=manifest is not None, allow_empty=self.allow_empty)
        if stored is None:
            # Without a header, the first field of a file that is said to be delimited may well be JSON.
            may_start_with_json = bool(separator) and not self.header
            if kind := markup_kind(head) or (not may_start_with_json and json_kind(head)):
                raise text.wrong_kind_error(kind)

        expected = [name for name in self.declared if name not in file.folder_columns]
        try:
            layout = self._layout(head, stand_in.STAND_IN if swapped else separator, expected, stored)
            if layout and swapped:
                layout = replace(layout, names=stand_in.swap_in_texts(layout.names, swapped))
            names = self._field_names(layout, expected) if layout else []
        except CascadeError as error:
            raise CascadeError(f"{file.path}, {error}") from None
        layout = layout or Layout(Dialect(",", self.quote), names=[], offset=0)

        body = head[layout.offset :]
        schema = {name: self.declared.get(name, pl.String()) for name in names}
        table = CsvTable(
            text=text,
            schema=schema,
            start=start + layout.offset,
            first_line=1 + head.count(text.newline, 0, layout.offset),
            bytes_per_row=text.bytes_per_line(body),
            unreadable=unusable_names(schema) | repeated_names(names),
            dialect=layout.dialect,
            names=tuple(names),
            null_values=("", *(stand_in.swap_in_texts(self.null_values, swapped) if swapped else self.null_values)),
            keeps_blank_rows=manifest is not None,
            quotes_everything=manifest is None and _quotes_everything(body, layout.dialect),
        )
        if self.header:
            named_count = max((number for number, name in enumerate(layout.names, 1) if name.strip()), default=0)
        else:
            named_count = len(expected) or len(names)
        unnamed = names[named_count:]
        needs_evidence = manifest is None and any(map(has_spellings, schema.values()))
        return self._sampled(table, body, unnamed) if unnamed or needs_evidence else table

    def _sampled(self, table: CsvTable, body: bytes, unnamed: Sequence[str]) -> CsvTable:
        """Returns the table with the evidence of its first rows, and without the unnamed last fields that only pad."""
        as_text = replace(table, schema=dict.fromkeys(table.names, pl.String()), columns=tuple(table.schema))
        end, _ = table.whole_records(body + table.text.newline)
        sample, _ = next(as_text.parse(body[:end]))
        padding = {name for name in unnamed if not (self.header and sample[name].count())}
        texts = pl.concat(column.to_frame("text").with_columns(name=pl.lit(column.name)) for column in sample)
        separator_clue = COMMAS if table.dialect.separator == "," else NO_COMMAS
        return replace(
            table,
            schema={name: dtype for name, dtype in table.schema.items() if name not in padding},
            evidence=evidence_in(texts, self.types) | {(separator_clue, True)},
        )

    def _layout(self, head: bytes, separator: str, expected: list[str], stored: Csv | None) -> Layout | None:
        """`stored` is the format in which the engine wrote the file, if it did."""
        if stored is None:
            return find_layout(head, Dialect(separator, self.quote, self.escape), self.header, expected)
        dialect = Dialect(separator, self.quote)
        if self.header and not stored.header:
            return Layout(dialect, list(stored.declared), offset=0)
        return stored_layout(head, dialect, self.header)

    def _field_names(self, layout: Layout, expected: list[str]) -> list[str]:
        """Returns a name for each field of a row, spelled as it was declared."""
        numbered = [f"column_{number}" for number in range(1, len(layout.names) + 1)]
        if not self.header:
            if not expected:
                return numbered
            ends_in_separator = layout.names[len(expected) :] == [""]
            return [*expected, numbered[-1]] if ends_in_separator else list(expected)
        in_file = [name.strip() or fallback for name, fallback in zip(layout.names, numbered, strict=True)]
        return header_names(in_file, self.declared, expected)

    def settled(self, inspected: Sequence[Inspected]) -> Sequence[Inspected]:
        _refuse_stray_files(cast(Sequence[CsvTable], inspected))
        return with_one_spelling(inspected, self.spelling)

    def spelling_of(self, inspected: Inspected) -> Spelling:
        return cast(CsvTable, inspected).spelling

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        return cast(CsvTable, inspected).unreadable

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
                raise CascadeError(f"CSV cannot hold column {name!r} of type {dtype}; convert it, or write Parquet")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        frame, separator = with_exact_offsets(frame), self.separator or ","
        needs_stand_in = stand_in.is_needed_for(separator)
        if needs_stand_in or separator.isalnum() or separator in "+-.: ":
            frame = _as_text(frame)  # Polars quotes only text, and a number or a time may hold this separator too.
        if not needs_stand_in:
            frame.write_csv(destination, separator=separator, include_header=self.header)
            return
        names = stand_in.swap_in_texts(frame.columns, separator)
        columns = (stand_in.swap_in_series(column, separator) for column in frame)
        swapped = pl.DataFrame(dict(zip(names, columns, strict=True)))
        text = swapped.write_csv(separator=stand_in.STAND_IN, include_header=self.header)
        # The text goes through Polars again, since that takes any kind of destination.
        verbatim = pl.DataFrame({"text": stand_in.swap_in_texts([text], separator)})
        verbatim.write_csv(destination, include_header=False, quote_style="never", line_terminator="")

    def write_all(self, frames: Iterable[pl.DataFrame], destination: Any, tokens: dict[int, str]) -> None:
        for number, frame in enumerate(frames):
            replace(self, header=self.header and number == 0).write(frame, destination, tokens)


def _as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns each value as CSV spells it."""
    numbered = frame.rename({name: f"column_{number}" for number, name in enumerate(frame.columns)})
    text = pl.read_csv(numbered.with_row_index().write_csv().encode(), infer_schema=False).drop("index")
    return text.rename(dict(zip(text.columns, frame.columns, strict=True)))


def _refuse_stray_files(tables: Sequence[CsvTable]) -> None:
    """A message such as `404: Not Found` is valid CSV. It shows by sharing no column with the tables around it."""
    if all(len(table.schema) < 2 for table in tables):
        return
    files_with = Counter(name for table in tables for name in table.schema)
    for table in tables:
        is_alone = all(files_with[name] == 1 for name in table.schema) and len(files_with) > len(table.schema)
        if table.schema and is_alone and (len(table.schema) == 1 or not table.rows):
            raise table.text.wrong_kind_error(
                "no table like the other files: its first line names none of their columns"
            )


def _quotes_everything(body: bytes, dialect: Dialect) -> bool:
    """In a file that quotes every field, `""` is the only way to write a null. Elsewhere it is an empty text."""
    opened = dialect.open_quote_pattern()
    record = rf'{opened}"(?:{dialect.separator_pattern} ?{opened}")*(?:[\r\n]+|\z)'
    return dialect.quote == '"' and matches(body, rf"\A(?:{record})+(?:{opened})?\z")
