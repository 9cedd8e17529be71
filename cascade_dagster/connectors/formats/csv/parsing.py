"""Parses blocks of a delimited file, strictly and fast.

No one library reader is both. Polars parses a block without quotes, whose rows can be checked by counting. pyarrow
parses one whose quoting a pattern has validated. Only a block with a fault is taken apart, to find the lines to blame.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from cascade_dagster.columns.frames import Schema
from cascade_dagster.connectors.formats import stand_in
from cascade_dagster.connectors.formats.csv.dialect import Dialect
from cascade_dagster.connectors.formats.numbers import UNKNOWN_MARK
from cascade_dagster.connectors.formats.spellings import convert
from cascade_dagster.connectors.formats.text import join_lines, matches
from cascade_dagster.connectors.formats.text_tables import Parsed, TextTable

_BAD_QUOTE = "a quote is not closed, or text follows a closing quote; if quotes are plain text here, pass quote=None"
_ESCAPED = "a backslash stands before a quote; if it escapes the quote, as Spark writes it, pass escape='\\\\'"
UNNAMED_VALUE_FAULT = "a value stands in a column that has no name"
TOTAL_ROW_FAULT = "this looks like a total row, not data; remove it, or pass trap="
TOTAL_ROW = r"(?i)^\W*(?:grand |sub)?(?:totals?|sum|summe|gesamt)\b"
_MAX_LINES_BACKTRACKED = 64


@dataclass(frozen=True, kw_only=True)
class CsvTable(TextTable):
    dialect: Dialect
    names: tuple[str, ...]
    """The names of a row's fields. Those that `schema` lacks are padding, which must be empty."""
    null_values: tuple[str, ...]
    """The empty text, and then the user's."""
    keeps_blank_rows: bool
    """In the engine's own files, a blank row is a row of nulls."""
    quotes_everything: bool

    def _has_quotes(self, data: bytes) -> bool:
        return self.dialect.quote is not None and self.dialect.quote.encode() in data

    def _is_well_quoted(self, data: bytes) -> bool:
        record = self.dialect.record_pattern()
        return not self._has_quotes(data) or matches(data, rf"\A(?:{record}[\r\n])*{record}\z")

    def split_ends(self, size: int) -> Iterator[tuple[int, bool]]:
        """Only a pass from the start can tell a record's end from a quoted line end. It costs less than parsing."""
        if not any(map(self._has_quotes, self.text.chunks(size // 8, self.start))):
            yield from super().split_ends(size)
            return
        end = self.start
        for block, table in self.blocks(size):
            end += len(block)
            yield end, table.is_validated

    def whole_records(self, data: bytes) -> tuple[int, bool]:
        last_line_end, _ = super().whole_records(data)
        if not self._has_quotes(data):
            return last_line_end, True
        guess = last_line_end if self.dialect.escape else self._line_end_after_even_quotes(data, last_line_end)
        if guess and self._is_well_quoted(data[:guess]):
            return guess, True
        # Take records and broken lines, up to one that ends inside a quote which the next data may close.
        dialect, space = self.dialect, " ?" if self.dialect.is_spaced else ""
        earlier_fields = f"(?:{dialect.field_pattern(possessive=True)}{dialect.separator_pattern})*+{space}"
        unfinished = rf"{earlier_fields}{dialect.open_quote_pattern(possessive=True)}\Z"
        record_or_line = rf"(?:{dialect.record_pattern(possessive=True)}|[^\r\n]*+)(?:\r*\n|\r)"
        records = re.compile(f"(?:(?!{unfinished}){record_or_line})*+".encode()).match(data, 0, last_line_end)
        assert records is not None
        return records.end(), False

    def _line_end_after_even_quotes(self, data: bytes, end: int) -> int:
        """The last line end after an even number of quotes usually ends a record, and that is quick to verify."""
        quote = (self.dialect.quote or "").encode()
        quotes = _count(data, quote) - data.count(quote, end)
        for _ in range(_MAX_LINES_BACKTRACKED):
            if quotes % 2 == 0 or not end:
                break
            earlier_end = data.rfind(self.text.newline, 0, end - 1) + 1
            quotes -= data.count(quote, earlier_end, end)
            end = earlier_end
        return end

    def parse(self, block: bytes) -> Parsed:
        fields = self._split_by_polars(block)
        if fields is None and (self.is_validated or self._is_well_quoted(block)):
            with suppress(pa.ArrowInvalid):
                fields = self._split_by_pyarrow(block)
        if fields is not None and not self._may_have_blank_rows(fields, block):
            rows, faults = self._convert(fields)
            if not faults:
                yield rows, None
                return
        yield self._parse_record_by_record(block)

    @property
    def _parsed_fields(self) -> dict[str, str]:
        """The names of the wanted fields and of the padding. They go by position, since names may repeat."""
        return {
            str(position): name
            for position, name in enumerate(self.names)
            if name in self.columns or name not in self.schema
        }

    def _with_dummy_header(self, data: bytes) -> bytes:
        """Parsers would take a block's first bytes for a byte-order mark or a compression's, so a header goes first."""
        name = "b" if self.dialect.separator == "a" else "a"  # No signature starts with these, as zlib's does with x.
        return self.dialect.separator.join([name] * len(self.names)).encode() + b"\n" + data

    def _split_by_polars(self, data: bytes) -> pl.DataFrame | None:
        """Returns the fields of a block without quotes, with plain numbers parsed, or None on any doubt."""
        if self._has_quotes(data) or self.dialect.is_spaced or not data.endswith(b"\n"):
            return None
        if b"\r" in data and _count(data, b"\r") != data.count(b"\r\n"):
            return None
        has_point = self.spelling.decimal in (".", UNKNOWN_MARK)
        parsed_types = (pl.Int32, pl.Int64, pl.Float64) if has_point else (pl.Int32, pl.Int64)
        wanted, last = self._parsed_fields, len(self.names) - 1
        schema: Schema = dict.fromkeys(map(str, range(last + 1)), pl.String())
        for position, name in wanted.items():
            if self.schema.get(name) in parsed_types:
                schema[position] = self.schema[name]
        try:
            fields = pl.read_csv(
                self._with_dummy_header(data),
                has_header=False,
                skip_rows_after_header=1,
                separator=self.dialect.separator,
                quote_char=None,
                schema=schema,
                columns=sorted({*map(int, wanted), last}),
                null_values=list(self.null_values[1:]) or None,
            )
        except pl.exceptions.PolarsError:
            return None
        # Polars pads short rows, so the separators are counted. A short row could still hide behind a long one, but
        # not if the last field is never missing, nor if all fields are parsed, since a long row then fails.
        if _count(data, self.dialect.separator.encode()) != fields.height * last:
            return None
        parses_all_of_several = fields.width > last > 0
        if not parses_all_of_several and fields[str(last)].has_nulls():
            return None
        overflows = any(column.is_infinite().any() for column in fields if column.dtype.is_float())
        return None if overflows else fields.select(list(wanted))

    def _split_by_pyarrow(self, data: bytes) -> pl.DataFrame:
        """Returns the fields of well-quoted records as text."""
        positions = list(map(str, range(len(self.names))))
        data = self._with_dummy_header(self.dialect.standardized(data))
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=positions, skip_rows=1),
            arrow_csv.ParseOptions(
                delimiter=self.dialect.separator,
                quote_char=self.dialect.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=not self.keeps_blank_rows,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                include_columns=list(self._parsed_fields),
                column_types=dict.fromkeys(positions, pa.large_string()),
                null_values=list(self.null_values),
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_everything,
            ),
        )
        return pl.DataFrame(table)

    def _as_written(self, values: pl.Series) -> pl.Series:
        if self.text.swapped_separator and values.dtype == pl.String:
            return stand_in.swap_in_series(values, self.text.swapped_separator)
        return values

    def _convert(self, fields: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.Series]]:
        """Returns the rows, and the faults of each column that has any."""
        texts = {name: self._as_written(fields[position]).alias(name) for position, name in self._parsed_fields.items()}
        converted = [convert(texts[name], self.schema[name], self.spelling) for name in self.columns]
        faults = [fault for _, fault in converted if fault is not None]
        for name, text in texts.items():
            if name not in self.schema and text.count():
                stray = pl.when(text.is_not_null()).then(pl.lit(UNNAMED_VALUE_FAULT))
                faults.append(pl.select(stray).to_series())
        return pl.DataFrame([values for values, _ in converted]), faults

    def _may_have_blank_rows(self, fields: pl.DataFrame, block: bytes) -> bool:
        def has_blank(column: pl.Series) -> bool:
            return column.has_nulls() or (column.dtype == pl.String and (column < "!").any())

        blank_row = rf'(?:\A|[\r\n])(?:[ \t]|""|{self.dialect.separator_pattern})+(?:[\r\n]|\z)'
        return not self.keeps_blank_rows and all(map(has_blank, fields)) and matches(block, blank_row)

    def _parse_record_by_record(self, block: bytes) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Returns the good rows and the bad lines of a block that has blank rows or faults."""
        line, fault = pl.col("line"), pl.col("fault")
        line_ends = line.str.count_matches(self.text.newline.decode(), literal=True).cast(pl.Int64)
        blank = r'(?:[ \t]*|"")' if self.quotes_everything else r"[ \t]*"
        is_blank = line.str.contains(rf"\A{blank}(?:{self.dialect.separator_pattern}{blank})*\z")
        records = (
            pl.Series("line", self.dialect.record_or_line.findall(block), pl.Binary)
            .cast(pl.String)
            .to_frame()
            .with_columns(line.str.strip_chars_end("\r\n"), line_number=line_ends.cum_sum() - line_ends)
            .filter(~is_blank | self.keeps_blank_rows)
            .with_columns(fault=self._syntax_fault(line))
        )
        well_formed = records.filter(fault.is_null())
        rows, value_faults = self._convert(self._split_by_pyarrow(join_lines(well_formed["line"])))
        well_formed = well_formed.with_columns(fault=pl.coalesce("fault", *value_faults))
        bad_lines = pl.concat([records, well_formed]).drop_nulls("fault").with_columns(fault=noting_totals(line, fault))
        return rows.filter(well_formed["fault"].is_null()), bad_lines.with_columns(self._as_written(bad_lines["line"]))

    def _syntax_fault(self, line: pl.Expr) -> pl.Expr:
        dialect, width = self.dialect, len(self.names)
        field_count = (line + dialect.separator).str.count_matches(dialect.field_pattern() + dialect.separator_pattern)
        is_badly_quoted = ~line.str.contains(rf"\A{dialect.record_pattern()}\z")
        has_unexpected_escape = line.str.contains(r'\\"') & (dialect.escape is None)
        return (
            pl.when(is_badly_quoted | (field_count != width), has_unexpected_escape)
            .then(pl.lit(_ESCAPED))
            .when(is_badly_quoted)
            .then(pl.lit(_BAD_QUOTE))
            .when(field_count != width)
            .then(pl.format(f"the row has {{}} fields, not {width}", field_count))
        )


def noting_totals(line: pl.Expr, fault: pl.Expr) -> pl.Expr:
    """Returns the fault of a bad line, which says so if the line looks like a total."""
    as_total = f"{TOTAL_ROW_FAULT} (" + fault.str.replace(r" \(if .*", "") + ")"
    return pl.when(line.str.contains(TOTAL_ROW)).then(as_total).otherwise(fault)


def _count(data: bytes, byte: bytes) -> int:
    """Counts a byte several times as fast as `bytes.count`, and without the GIL."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))
