"""JSON Lines: one object a line. pyarrow parses strictly; a block that it refuses is halved down to the bad lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import json as arrow_json

from cascade_dagster.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.frames import MIB, Schema, concat, contains, empty, map_leaves
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.formats.spellings import Spelling, convert
from cascade_dagster.storage.formats.text import BOM, Block, Text, TextTable, bytes_per_row, stored_types
from cascade_dagster.storage.manifests import Manifest

DEEPEST = 64
_STRING = r'"(?:[^"\\]|\\.)*"'
_NOT_ONE_OBJECT = "the line is not one JSON object"


@dataclass(frozen=True)
class Ndjson(WritableFormat):
    name = "jsonl"
    types: tuple[tuple[str, pl.DataType], ...] = ()
    encoding: str = "utf-8"
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    @classmethod
    def for_stored(cls, manifest: Manifest) -> Ndjson:
        return cls(stored_types(manifest))

    def inspect(self, file: Entry, manifest: Manifest | None) -> _Table:
        text, head, _ = Text(file=file, encoding=self.encoding).head()
        table = _Table(
            text=text,
            schema={name: dtype for name, dtype in self.types if f"/{name}=" not in file.path},
            start=len(BOM) * head.startswith(BOM),
            bytes_per_row=bytes_per_row(head, text),
            spelling=self.spelling,
        )
        return table.learned_from(head[table.start :]) if self.types else table.inferred()

    def agree(self, entries: Sequence[Entry], schemas: Sequence[Schema]) -> Schema:
        """JSON leaves null fields out, so a file may lack a column that others have."""
        agreed: Schema = {}
        for entry, schema in zip(entries, schemas, strict=True):
            try:
                agreed = _united(agreed, schema)
            except pa.ArrowException as error:
                raise CascadeError(f"{entry.path} disagrees with {entries[0].path} or a later file: {error}") from None
        return super().agree(entries[:1], [agreed])

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf in (pl.Binary, pl.Duration) or isinstance(leaf, pl.BaseExtension)):
                raise CascadeError(f"JSON cannot hold column {name!r} of type {dtype}; convert it, or write Parquet")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        for column in frame:
            if _has_non_finite(column):
                raise CascadeError(f"JSON has no NaN or infinity, and column {column.name!r} does; use fill_nan(None)")
        frame.write_ndjson(destination)


def _has_non_finite(values: pl.Series) -> bool:
    if values.dtype == pl.Struct:
        return any(map(_has_non_finite, values.struct.unnest()))
    if values.dtype in (pl.List, pl.Array):
        return _has_non_finite(values.explode())
    return values.dtype.is_float() and not values.is_finite().all()


def _arrow(schema: Schema) -> Any:
    return empty(schema).to_arrow().schema


def _united(a: Schema, b: Schema) -> Schema:
    united = pa.unify_schemas([_arrow(a), _arrow(b)], promote_options="permissive")
    return dict(pl.Schema(united))


def _as_json(dtype: Any) -> Any:
    """The type in which JSON carries a value: dates and categories are text, decimals are numbers or text."""
    return pl.String() if dtype.is_temporal() or dtype in (pl.Categorical, pl.Enum) else dtype


@dataclass(frozen=True, kw_only=True)
class _Table(TextTable):
    spelling: Spelling

    def inferred(self) -> _Table:
        """Reads the whole file, since a field or a wider type may first appear on its last line."""
        schema: Schema = {}
        for block in self.blocks(4 * MIB):
            for lines, parsed in self._parse_halves(self._objects(block)[0], None):
                if isinstance(parsed, str):
                    continue  # reading will report or trap it
                found = {name: map_leaves(dtype, _as_json) for name, dtype in parsed.schema.items()}
                if any(c.dtype == pl.Float64 and (c.abs() >= 2**53).any() for c in parsed):
                    self._refuse_long_integers(lines)
                try:
                    schema = _united(schema, found)
                except pa.ArrowException:
                    continue  # the first type stands, and reading blames the lines that differ
        return replace(self, schema=schema)

    def _refuse_long_integers(self, lines: pl.DataFrame) -> None:
        long = lines.filter(pl.col("line").str.replace_all(_STRING, "").str.contains(r"[:\s]-?\d{17,}\s*[,}]"))
        if long.height:
            raise CascadeError(
                f"{self.text.file.path}, line {long['line_number'][0]}: an integer is too long for its column to be "
                "read exactly; declare the column in schema=, as pl.UInt64 or pl.Decimal(38, 0)"
            )

    def learned_from(self, head: bytes) -> _Table:
        dated = {name: pl.String() for name, dtype in self.schema.items() if dtype.is_temporal()}
        if not dated:
            return self
        sample = replace(self, schema=dict(dated)).parse(Block(head, 1))[0]
        return replace(self, spelling=self.spelling.learned_from(sample, self.schema))

    def _objects(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The lines that are safe to parse, and those that are not."""
        line = pl.col("line")
        lines = self.lines(block).with_columns(line.str.strip_chars()).filter(line != "")
        fault = (
            pl.when(~(line.str.starts_with("{") & line.str.ends_with("}")))
            .then(pl.lit(_NOT_ONE_OBJECT))
            .when(_too_deep(lines["line"]))
            .then(pl.lit(f"values are nested over {DEEPEST} deep"))
        )
        lines = lines.with_columns(fault=fault)
        return lines.filter(pl.col("fault").is_null()), lines.drop_nulls("fault")

    def _parse_halves(
        self, lines: pl.DataFrame, schema: Schema | None
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame | str]]:
        """Runs of lines with their rows, and single lines with their fault."""
        if not lines.height:
            return
        data = lines["line"].str.join("\n").item().encode()
        options = {} if schema is None else {"explicit_schema": _arrow(schema), "unexpected_field_behavior": "ignore"}
        try:
            read = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            rows = pl.DataFrame(arrow_json.read_json(pa.BufferReader(data), read, arrow_json.ParseOptions(**options)))
            if rows.height == lines.height or not rows.width:
                yield lines, rows
                return
            fault = _NOT_ONE_OBJECT
        except LIBRARY_ERRORS as error:
            fault = re.sub(
                r" in row \d+|(?<=couldn't parse).*|(?<=requires scale).*|JSON parse error: ", "", str(error)
            )
            quoted = re.match(r"Column\(/(.*)\) changed from (?:number|boolean) to string", fault)
            if schema and quoted and quoted[1] in schema:
                yield from self._parse_halves(lines, schema | {quoted[1]: pl.String()})
                return
            if schema and (bare := re.match(r"Column\(/(.*)\) changed from string to", fault)):
                own = self._carried().get(bare[1], pl.String())
                if own != schema.get(bare[1], own) and lines.height > 1:
                    schema = schema | {bare[1]: own}
        if lines.height == 1:
            yield lines, fault
        else:
            yield from self._parse_halves(lines.head(lines.height // 2), schema)
            yield from self._parse_halves(lines.slice(lines.height // 2), schema)

    def _carried(self) -> Schema:
        return {name: map_leaves(dtype, _as_json) for name, dtype in self.schema.items()}

    def parse(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame]:
        objects, unsafe = self._objects(block)
        good, bad = [], [unsafe]
        for lines, parsed in self._parse_halves(objects, self._carried()):
            if isinstance(parsed, str):
                bad.append(lines.with_columns(fault=pl.lit(parsed)))
                continue
            converted = [self._convert(parsed[name], dtype) for name, dtype in self.schema.items()]
            lines = lines.with_columns(fault=pl.coalesce("fault", *(f for _, f in converted if f is not None)))
            good.append(pl.DataFrame([values for values, _ in converted]).filter(lines["fault"].is_null()))
            bad.append(lines.drop_nulls("fault"))
        return concat(good, self.schema), pl.concat(bad)

    def _convert(self, values: pl.Series, dtype: pl.DataType) -> tuple[pl.Series, pl.Series | None]:
        return convert(values, dtype, self.spelling) if values.dtype == pl.String else (values.cast(dtype), None)


def _too_deep(lines: pl.Series) -> pl.Series:
    """The parser recurses, so depth is checked first. Few lines have enough brackets to need counting."""
    deep = pl.repeat(False, len(lines), eager=True)
    suspects = (lines.str.count_matches(r"[\[{]") > DEEPEST).arg_true()
    if suspects.is_empty():
        return deep
    brackets = "[" + lines.gather(suspects).str.replace_all(rf"{_STRING}|[^\[\]{{}}]", "")
    steps = np.where(np.isin(np.frombuffer(brackets.str.join("").item().encode(), np.uint8), list(b"[{")), 1, -1)
    starts = (brackets.str.len_bytes().cum_sum() - brackets.str.len_bytes()).to_numpy()
    depth = np.cumsum(steps)
    return deep.scatter(suspects, np.maximum.reduceat(depth, starts) - depth[starts] > DEEPEST)
