"""CSV and TSV, read strictly and fast.

No one library reader is both. A regular expression proves a block's quoting, pyarrow splits it into text, and Polars
converts the declared columns. Only a block with a fault is taken apart into records, to find the lines to blame.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, empty
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.formats.csv_layout import Dialect, Layout, find_layout, stored_layout
from cascade_dagster.storage.formats.csv_titles import plain_name
from cascade_dagster.storage.formats.spellings import Spelling, convert
from cascade_dagster.storage.formats.text import BOM, Block, Text, TextTable, bytes_per_row, stored_types
from cascade_dagster.storage.manifests import Manifest

_BAD_QUOTE = "a quote is not closed, or text follows a closing quote; if quotes are plain text here, pass quote=None"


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

    def inspect(self, file: Entry, manifest: Manifest | None) -> _Table:
        text, head = Text(file=file, encoding=self.encoding).head()
        skipped = len(BOM) * head.startswith(BOM)
        head = head[skipped:]
        try:
            wanted = [name for name in self.declared if name not in file.folder_columns]
            layout = self._layout(head, wanted, manifest)
            names = self._names(layout, wanted) if layout else []
        except CascadeError as error:
            raise CascadeError(f"{file.path}, {error}") from None
        layout = layout or Layout(Dialect(",", self.quote), [], 0, 1)
        body = head[layout.offset :]
        table = _Table(
            text=text,
            schema={name: self.declared.get(name, pl.String()) for name in names},
            start=skipped + layout.offset,
            line=1 + head.count(text.newline, 0, layout.offset),
            bytes_per_row=bytes_per_row(body, text),
            dialect=layout.dialect,
            names=tuple(names),
            null_values=("", *self.null_values),
            spelling=self.spelling,
            keeps_blank_rows=manifest is not None,
            quotes_everything=manifest is None and _quotes_everything(body, layout.dialect),
        )
        return table.learned_from(body, padding=self._padding(layout)) if names else table

    def _layout(self, head: bytes, wanted: list[str], manifest: Manifest | None) -> Layout | None:
        if manifest is None or manifest.file_format != self.name:
            return find_layout(head, self.separator, self.quote, self.header, wanted)
        stored = self.for_stored(manifest)
        dialect = Dialect(self.separator or str(stored.separator), self.quote)
        if self.header and not stored.header:
            return Layout(dialect, list(stored.declared), 0, 1)
        return stored_layout(head, dialect, self.header)

    def _padding(self, layout: Layout) -> int:
        """How many columns at the end have no name."""
        named = [index for index, name in enumerate(layout.names, 1) if name.strip()]
        return len(layout.names) - named[-1] if self.header else 0

    def _names(self, layout: Layout, wanted: list[str]) -> list[str]:
        if not self.header:
            return wanted or [f"column_{number}" for number in range(1, len(layout.names) + 1)]
        names = [name.strip() or f"column_{number}" for number, name in enumerate(layout.names, 1)]
        for name in wanted:
            alike = [index for index, found in enumerate(names) if plain_name(found) == plain_name(name)]
            if name not in names and len(alike) != 1:
                raise CascadeError(
                    f"header: {'several columns match' if alike else 'no column is'} {name!r} among {names}"
                )
            if name not in names:
                names[alike[0]] = name
        if len(set(names)) < len(names):
            raise CascadeError(f"header: a name comes twice in {names}; if this row is data, pass header=False")
        return names

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
                raise CascadeError(f"CSV cannot hold column {name!r} of type {dtype}; convert it, or write Parquet")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        frame.write_csv(destination, separator=self.separator or ",", include_header=self.header)

    def write_all(self, frames: Iterable[pl.DataFrame], destination: Any, tokens: dict[int, str]) -> None:
        for number, frame in enumerate(frames):
            replace(self, header=self.header and not number).write(frame, destination, tokens)


def _as_array(data: bytes) -> pa.Array:
    # Built from buffers, which copies nothing; pa.scalar would also import pandas.
    offsets = pa.py_buffer(struct.pack("=2q", 0, len(data)))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _matches(data: bytes, pattern: str) -> bool:
    return bool(pc.match_substring_regex(_as_array(data), pattern).true_count)


def _quotes_everything(body: bytes, dialect: Dialect) -> bool:
    """In such a file `""` is the only way to write a null. Elsewhere it is an empty text."""
    quoted = '"(?:[^"]|"")*"'
    records = rf"\A(?:{quoted}(?:\x{ord(dialect.separator):02x} ?{quoted})*(?:[\r\n]+|\z))+(?:\"(?:[^\"]|\"\")*)?\z"
    return dialect.quote == '"' and _matches(body, records)


@dataclass(frozen=True, kw_only=True)
class _Table(TextTable):
    dialect: Dialect
    names: tuple[str, ...]
    null_values: tuple[str, ...]
    spelling: Spelling
    keeps_blank_rows: bool  # in the engine's own files, they are rows of nulls
    quotes_everything: bool

    def learned_from(self, body: bytes, padding: int) -> _Table:
        """The table with what its first rows show: how they spell values, and which nameless columns are padding."""
        if not padding and all(dtype == pl.String for dtype in self.schema.values()):
            return self
        as_text = replace(self, schema=dict.fromkeys(self.names, pl.String()))
        sample = as_text.parse(Block(body[: self.whole_records(body + self.text.newline)[0]], 1))[0]
        unused = [name for name in self.names[len(self.names) - padding :] if sample[name].is_null().all()]
        schema = {name: dtype for name, dtype in self.schema.items() if name not in unused}
        return replace(self, schema=schema, spelling=self.spelling.learned_from(sample.to_dict(), schema))

    def _quoting_is_sound(self, data: bytes) -> bool:
        quote, record = self.dialect.quote, self.dialect.record()
        return quote is None or quote.encode() not in data or _matches(data, rf"\A(?:{record}[\r\n])*{record}\z")

    def whole_records(self, data: bytes) -> tuple[int, bool]:
        end, quote = super().whole_records(data)[0], (self.dialect.quote or "").encode()
        if not quote or quote not in data:
            return end, True
        # Usually the last line end after an even number of quotes is right, and that can be proved quickly.
        guess, quotes = end, data.count(quote, 0, end)
        for _ in range(64):
            if quotes % 2 == 0 or not guess:
                break
            earlier = data.rfind(self.text.newline, 0, guess - 1) + 1
            guess, quotes = earlier, quotes - data.count(quote, earlier, guess)
        if guess and self._quoting_is_sound(data[:guess]):
            return guess, True
        field, separator = self.dialect.field("+"), re.escape(self.dialect.separator)
        mark = re.escape(quote.decode())
        still_open = rf"(?:{field}{separator})*+{' ?' * self.dialect.is_spaced}{mark}(?:[^{mark}]++|{mark}{mark})*+\Z"
        records = re.compile(rf"(?:(?!{still_open})(?:{self.dialect.record('+')}|[^\r\n]*+)(?:\r*\n|\r))*+".encode())
        return records.match(data, 0, end).end(), False  # type: ignore[union-attr]

    def _split_fields(self, data: bytes) -> pl.DataFrame:
        if not data:
            return empty(dict.fromkeys(self.names, pl.String()))
        if self.dialect.is_spaced:
            bare, end = replace(self.dialect, is_spaced=False).field(), rf"[\x{ord(self.dialect.separator):02x}\r\n]|\z"
            data = pc.replace_substring_regex(_as_array(data), f" ?({bare}(?:{end}))", r"\1")[0].as_py()
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.names),
            arrow_csv.ParseOptions(
                delimiter=self.dialect.separator,
                quote_char=self.dialect.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=not self.keeps_blank_rows,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(self.names, pa.large_string()),
                null_values=list(self.null_values),
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_everything,
            ),
        )
        return pl.DataFrame(table)

    def _convert(self, texts: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.Series]]:
        """The rows, and the faults of each column that has any."""
        converted = [convert(texts[name], dtype, self.spelling) for name, dtype in self.schema.items()]
        faults = [fault for _, fault in converted if fault is not None]
        for name in self.names:
            if name not in self.schema and texts[name].is_not_null().any():
                stray = pl.when(pl.col(name).is_not_null()).then(pl.lit("a value stands in a column that has no name"))
                faults.append(texts.select(stray).to_series())
        return pl.DataFrame([values for values, _ in converted]), faults

    def parse(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame | None]:
        if block.proved or self._quoting_is_sound(block.data):
            try:
                texts = self._split_fields(block.data)
            except pa.ArrowInvalid:
                return self._parse_each_record(block)
            rows, faults = self._convert(texts)
            if not faults and not self._may_have_blank_rows(texts):
                return rows, None
        return self._parse_each_record(block)

    def _may_have_blank_rows(self, texts: pl.DataFrame) -> bool:
        if self.keeps_blank_rows or (texts.width > 1 and not all(column.has_nulls() for column in texts)):
            return False
        return bool(texts.select(pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == "").any()).item())

    def _parse_each_record(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame]:
        line, separator, width = pl.col("line"), rf"\x{ord(self.dialect.separator):02x}", len(self.names)
        line_ends = line.str.count_matches(self.text.newline.decode(), literal=True).cast(pl.Int64)
        blank = (
            rf'\A(?:[ \t]*|"")(?:{separator}(?:[ \t]*|""))*\z' if self.quotes_everything else rf"\A[ \t{separator}]*\z"
        )
        fields = (line + self.dialect.separator).str.count_matches(self.dialect.field() + separator)
        fault = (
            pl.when(~line.str.contains(rf"\A{self.dialect.record()}\z"))
            .then(pl.lit(_BAD_QUOTE))
            .when(fields != width)
            .then(pl.format(f"the row has {{}} fields, not {width}", fields))
        )
        records = (
            pl.Series("line", self.dialect.record_or_line.findall(block.data), pl.Binary)
            .cast(pl.String)
            .to_frame()
            .with_columns(line.str.strip_chars_end("\r\n"), line_number=line_ends.cum_sum() - line_ends + block.line)
            .filter(~line.str.contains(blank) | self.keeps_blank_rows)
            .with_columns(fault=fault)
        )
        shaped = records.filter(pl.col("fault").is_null())
        rows, faults = self._convert(self._split_fields((shaped["line"] + "\n").str.join("").item().encode()))
        shaped = shaped.with_columns(fault=pl.coalesce("fault", *faults))
        return rows.filter(shaped["fault"].is_null()), pl.concat([records, shaped]).drop_nulls("fault")
