"""Text files as one column, `line`."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import Format
from cascade_dagster.storage.formats.text import Parsed, Text, TextTable, bytes_per_row
from cascade_dagster.storage.manifests import Manifest


@dataclass(frozen=True)
class Lines(Format):
    name = "lines"
    encoding: str = "utf-8"

    def inspect(self, file: Entry, manifest: Manifest | None) -> LinesTable:
        text, start, head = Text(file, self.encoding).head()
        return LinesTable(text=text, schema={"line": pl.String()}, start=start, bytes_per_row=bytes_per_row(head, text))


class LinesTable(TextTable):
    def parse(self, block: bytes) -> Parsed:
        yield self.lines(block).select("line"), None
