"""An inspected JSON Lines file, which gives each block to the fastest parser that can take it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema
from cascade_dagster.connectors.formats.json import parsers, scanning
from cascade_dagster.connectors.formats.json.values import Converter
from cascade_dagster.connectors.formats.text import join_lines
from cascade_dagster.connectors.formats.text_tables import Parsed, TextTable

LINES_PER_RETRY = 1000
"""A block that the fast parsers refuse is tried again in pieces of so many lines."""


@dataclass(frozen=True, kw_only=True)
class JsonTable(TextTable):
    """It `is_validated` if all its lines are valid and, unless it `is_scanned`, to follow the `template`."""

    parse_schema: Schema = field(default_factory=dict)
    """The `schema` as a parser reads it, in the same order and under the file's own names."""
    template: parsers.Template = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    """The declared fields that no line has."""
    is_inferred: bool = False
    null_values: tuple[str, ...] = ()
    is_in_large_source: bool = False

    @property
    def is_scanned(self) -> bool:
        return self.is_in_large_source or self.text.file.size >= scanning.MIN_SCANNED_BYTES

    def _json_texts(self, block: bytes, names: list[str]) -> pl.DataFrame | None:
        """Returns the text of these flat fields, if that can be had without a parser."""
        if self.is_scanned:
            return scanning.cut_out(block, names, self.template)
        if self.template.keys() >= set(names) and (self.is_validated or parsers.follows_template(block, self.template)):
            return parsers.parse_by_template(block, self.template, names)
        return None

    def filled_lines(self, block: bytes) -> pl.DataFrame:
        return self.lines(block).filter(pl.col("line").str.strip_chars(" \t\r") != "")

    def parse(self, block: bytes) -> Parsed:
        name_in_file = dict(zip(self.schema, self.parse_schema, strict=True))
        parse_schema = {name_in_file[name]: self.parse_schema[name_in_file[name]] for name in self.columns}
        wanted = {name: self.schema[name] for name in self.columns}
        converter = Converter(wanted, self.spelling, self.is_inferred, b"\\" in block, self.null_values)
        max_lines = max_lines_at_once(block, len(list(leaf_types("", pl.Struct(wanted)))))

        is_flat = not any(dtype.is_nested() for dtype in wanted.values())
        texts = self._json_texts(block, list(parse_schema)) if is_flat else None
        if texts is not None:
            rows, faults = converter.from_json_text(texts)
            if faults is None:
                yield rows, None
                return
        fits_at_once = block.count(b"\n") <= max_lines
        if fits_at_once and (converted := converter.from_parsed(parsers.parse_by_pyarrow(block, parse_schema))):
            rows, faults = converted
            yield (rows, None) if faults is None else _good_and_bad(self.filled_lines(block), rows, faults)
            return
        for lines in self.filled_lines(block).iter_slices(min(LINES_PER_RETRY, max_lines)):
            if converted := converter.from_parsed(parsers.parse_by_pyarrow(join_lines(lines["line"]), parse_schema)):
                yield _good_and_bad(lines, *converted)
                continue
            texts, syntax_faults = parsers.parse_line_by_line(lines["line"], parse_schema, wanted)
            rows, faults = replace(converter, has_escapes=True).from_json_text(texts)
            yield _good_and_bad(lines, rows, syntax_faults if faults is None else syntax_faults.fill_null(faults))


def leaf_types(name: str, dtype: Any) -> Iterator[tuple[str, Any]]:
    """Yields the types at the leaves of a type, each with the name of the innermost field that holds it."""
    if isinstance(dtype, pl.Struct):
        for child in dtype.fields:
            yield from leaf_types(child.name, child.dtype)
    elif isinstance(dtype, pl.List | pl.Array):
        yield from leaf_types(name, dtype.inner)
    else:
        yield name, dtype


def max_lines_at_once(block: bytes, leaf_count: int) -> int:
    """pyarrow fills in every field of every line, so lines that leave most out must be taken a few at a time."""
    return 1 + max(len(block), MIB) // 2 // max(leaf_count, 1)


def _good_and_bad(
    lines: pl.DataFrame, rows: pl.DataFrame, faults: pl.Series | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    lines = lines.with_columns(fault=pl.lit(faults, pl.String))
    return rows.filter(lines["fault"].is_null()), lines.drop_nulls("fault")
