"""JSON Lines: one object on each line, read by the same rules at every depth."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema, contains
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Inspected, WritableFormat
from cascade_dagster.connectors.formats.column_names import IGNORED_IN_NAMES, plain_name
from cascade_dagster.connectors.formats.file_kinds import markup_kind
from cascade_dagster.connectors.formats.json import scanning
from cascade_dagster.connectors.formats.json.inference import survey, with_inferred_schema
from cascade_dagster.connectors.formats.json.parsers import template_of
from cascade_dagster.connectors.formats.json.shapes import MAX_FIELDS, Shape
from cascade_dagster.connectors.formats.json.tables import JsonTable, leaf_types
from cascade_dagster.connectors.formats.spellings import Evidence, Spelling, evidence_in, has_spellings
from cascade_dagster.connectors.formats.text import Text
from cascade_dagster.connectors.formats.text_tables import stored_types, with_exact_offsets, with_one_spelling
from cascade_dagster.connectors.manifests import Manifest

_LINES_EXAMINED = 100
_MAX_SEARCHED_MIB = 64
_OVERLAP_BYTES = 4096  # for a name that lies across two chunks


@dataclass(frozen=True)
class Ndjson(WritableFormat):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".json")
    types: tuple[tuple[str, pl.DataType], ...] = ()
    encoding: str = "utf-8"
    spelling: Spelling = field(default_factory=Spelling)
    null_values: tuple[str, ...] = ()
    allow_empty: bool = False

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    @classmethod
    def for_stored(cls, manifest: Manifest) -> Ndjson:
        return cls(stored_types(manifest))

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> JsonTable:
        return self.inspect_text(Text(file, self.encoding), manifest)

    def inspect_text(self, text: Text, manifest: Manifest | None) -> JsonTable:
        text, start, head = text.head(is_ours=manifest is not None, allow_empty=self.allow_empty)
        if kind := markup_kind(head):
            raise text.wrong_kind_error(kind)
        schema = {name: dtype for name, dtype in self.types if not manifest or name not in manifest.partition_by}
        table = JsonTable(
            text=text,
            schema=schema or self.declared,  # Without a column there would be no rows.
            start=start,
            bytes_per_row=text.bytes_per_line(head),
            is_inferred=not self.types,
            null_values=self.null_values,
        )
        first_lines = table.filled_lines(head)["line"].head(_LINES_EXAMINED)
        if len(first_lines):
            table = replace(table, template=template_of(first_lines[0]))
        if not self.types:
            # `settled` infers the schema. Of an output without rows, the engine's record is all that there is.
            return replace(table, schema=dict(stored_types(manifest)) if manifest and not text.file.size else {})
        needs_evidence = manifest is None and contains(pl.Struct(table.schema), has_spellings)
        table = replace(table, parse_schema=_parse_schema(table, first_lines))
        return replace(
            table,
            absent=frozenset() if manifest else _absent_fields(table, head),
            evidence=_evidence(head, table.schema) if needs_evidence else frozenset(),
        )

    def settled(self, inspected: Sequence[Inspected]) -> Sequence[Inspected]:
        tables = cast(Sequence[JsonTable], inspected)
        if sum(table.text.file.size for table in tables) >= scanning.MIN_SCANNED_BYTES:
            tables = [replace(table, is_in_large_source=True) for table in tables]
        return with_one_spelling(tables, self.spelling) if self.types else with_inferred_schema(tables)

    def spelling_of(self, inspected: Inspected) -> Spelling:
        return cast(JsonTable, inspected).spelling

    def absent(self, inspected: Inspected) -> Collection[str]:
        return cast(JsonTable, inspected).absent

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        return cast(JsonTable, inspected).unreadable

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf in (pl.Binary, pl.Duration)):
                raise CascadeError(f"JSON cannot hold column {name!r} of type {dtype}; convert it, or write Parquet")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        for column in frame:
            if _has_non_finite(column):
                raise CascadeError(f"JSON has no NaN or infinity, and column {column.name!r} does; use fill_nan(None)")
        with_exact_offsets(frame).write_ndjson(destination)


def _parse_schema(table: JsonTable, first_lines: pl.Series) -> Schema:
    """Matches the declared schema to the first lines' fields, or to all lines' if the first have none of them."""
    file = table.text.file

    def matched_to(shape: Shape) -> Schema:
        try:
            return dict(shape.parse_type(pl.Struct(table.schema)).to_schema())
        except CascadeError as error:
            raise CascadeError(f"{file.path}: {error}") from None

    shape = Shape()
    shape.add_lines(first_lines)
    parse_schema = matched_to(shape)
    expects_fields = table.schema.keys() - file.folder_columns
    if not expects_fields or shape.fields.keys() & parse_schema.keys():
        return parse_schema
    shape, _ = survey([table])
    parse_schema = matched_to(shape)
    if shape.votes and len(shape.children) <= MAX_FIELDS and not shape.fields.keys() & parse_schema.keys():
        noun = table.text.line_noun
        raise CascadeError(f"{file.path}: no {noun} has any of the declared fields {list(table.schema)}")
    return parse_schema


def _absent_fields(table: JsonTable, head: bytes) -> frozenset[str]:
    """Searches the file for the names that its head lacks. It gives up on a large file, rather than read it twice."""
    patterns = {}
    for name, name_in_file in zip(table.schema, table.parse_schema, strict=True):
        spellings = (re.escape(json.dumps(name_in_file, ensure_ascii=is_escaped)) for is_escaped in (False, True))
        pattern = re.compile(rf"(?:{'|'.join(spellings)})\s*:".encode())
        if name not in table.text.file.folder_columns and not pattern.search(head):
            patterns[name] = pattern
    is_all_in_head = table.text.is_seekable and table.start + len(head) == table.text.file.size
    if not patterns or is_all_in_head:
        return frozenset(patterns)
    previous = b""
    for number, chunk in enumerate(table.text.chunks(MIB)):
        text = previous[-_OVERLAP_BYTES:] + chunk
        patterns = {name: pattern for name, pattern in patterns.items() if not pattern.search(text)}
        if not patterns or number == _MAX_SEARCHED_MIB:
            return frozenset()
        previous = chunk
    return frozenset(patterns)


def _evidence(head: bytes, schema: Schema) -> Evidence:
    """Returns the clues in the strings at any depth. Each string counts under the last name before it."""
    strings = pl.Series("text", [head.decode()]).str.extract_all(r'"(?:[^"\\\n]|\\.)*"\s*:?').explode().to_frame()
    is_name = pl.col("text").str.ends_with(":")
    content = pl.col("text").str.extract('"(.*)"').str.replace_all(r"\\/", "/")
    last_name = pl.when(is_name).then(content.str.replace_all(IGNORED_IN_NAMES, "").str.to_lowercase()).forward_fill()
    texts = strings.select(name=last_name, text=pl.when(~is_name).then(content))
    return evidence_in(texts, ((plain_name(name), dtype) for name, dtype in leaf_types("", pl.Struct(schema))))


def _has_non_finite(values: pl.Series) -> bool:
    if values.dtype == pl.Struct:
        return any(map(_has_non_finite, values.struct.unnest()))
    if values.dtype in (pl.List, pl.Array):
        return _has_non_finite(values.explode())
    return values.dtype.is_float() and not values.is_finite().all()
