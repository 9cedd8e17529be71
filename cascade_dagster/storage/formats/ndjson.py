"""JSON Lines: one object a line. pyarrow parses strictly; a block that it refuses is halved down to the bad lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import json as arrow_json

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, Schema, concat, contains, empty, map_leaves
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.formats.csv_titles import plain_name
from cascade_dagster.storage.formats.spellings import Spelling, convert
from cascade_dagster.storage.formats.text import BOM, Block, Text, TextTable, bytes_per_row, stored_types
from cascade_dagster.storage.manifests import Manifest

DEEPEST = 64
_LINES_EXAMINED = 100
_STRING = r'"(?:[^"\\]|\\.)*"'
_NOT_ONE_OBJECT = "the line is not one JSON object"


@dataclass(frozen=True)
class Ndjson(WritableFormat):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".json")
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
        text, head = Text(file=file, encoding=self.encoding).head()
        table = _Table(
            text=text,
            schema={name: dtype for name, dtype in self.types if name not in file.folder_columns},
            start=len(BOM) * head.startswith(BOM),
            bytes_per_row=bytes_per_row(head, text),
            spelling=self.spelling,
        )
        body = head[table.start :]
        if self.types:
            return replace(table, respelled=_respelled(file.path, body, table.schema)).learned_from(body)
        if manifest and not file.size:  # the engine's record of an output without rows
            return replace(table, schema={name: map_leaves(dtype, _as_json) for name, dtype in stored_types(manifest)})
        inferred = table.inferred()
        if not inferred.schema:
            _, faults = replace(inferred, stops_at_a_fault=True).parse(Block(body, 1))
            for first in faults.sort("line_number").head(1).to_dicts():
                raise CascadeError("{}, line {line_number}: {fault}".format(file.path, **first))
        return inferred

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf in (pl.Binary, pl.Duration)):
                raise CascadeError(f"JSON cannot hold column {name!r} of type {dtype}; convert it, or write Parquet")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        for column in frame:
            if _has_non_finite(column):
                raise CascadeError(f"JSON has no NaN or infinity, and column {column.name!r} does; use fill_nan(None)")
        frame.write_ndjson(destination)


def _respelled(path: str, head: bytes, declared: Schema) -> dict[str, str]:
    """For declared fields that the file's start lacks, its one field of that name in another case or spacing."""
    fields: dict[str, msgspec.Raw] = {}
    for line in head.splitlines()[:_LINES_EXAMINED]:
        with suppress(msgspec.DecodeError, RecursionError):  # reading reports or traps the line
            fields |= msgspec.json.decode(line, type=dict[str, msgspec.Raw])

    def is_alike(a: str, b: str) -> bool:
        return plain_name(a) == plain_name(b) and a.startswith("_") == b.startswith("_")  # `_id` is not `id`

    respelled: dict[str, str] = {}
    for name in declared.keys() - fields.keys():
        alike = [each for each in fields if each not in declared and is_alike(each, name)]
        if len(alike) > 1 or set(alike) & set(respelled.values()):
            raise CascadeError(f"{path}: {name!r} could be any of the fields {alike}; spell it as the file does")
        if alike:
            respelled[name] = alike[0]
    return respelled


def _has_non_finite(values: pl.Series) -> bool:
    if values.dtype == pl.Struct:
        return any(map(_has_non_finite, values.struct.unnest()))
    if values.dtype in (pl.List, pl.Array):
        return _has_non_finite(values.explode())
    return values.dtype.is_float() and not values.is_finite().all()


def _arrow(schema: Schema) -> Any:
    def plain(kind: Any) -> Any:
        """The JSON parser knows only one kind of list."""
        if pa.types.is_struct(kind):
            return pa.struct([(field.name, plain(field.type)) for field in kind])
        return pa.list_(plain(kind.value_type)) if kind.num_fields else kind

    return pa.schema([(field.name, plain(field.type)) for field in empty(schema).to_arrow().schema])


def _united(a: Schema, b: Schema) -> Schema:
    united = pa.unify_schemas([_arrow(a), _arrow(b)], promote_options="permissive")
    return dict(pl.Schema(united))


def _as_json(dtype: Any) -> Any:
    """The type in which JSON carries a value: dates and categories are text, decimals are numbers or text."""
    return pl.String() if dtype.is_temporal() or dtype in (pl.Categorical, pl.Enum) else dtype


@dataclass(frozen=True, kw_only=True)
class _Table(TextTable):
    spelling: Spelling
    is_inferred: bool = False  # then no field is left out, and no text is converted
    respelled: Mapping[str, str] = field(default_factory=dict)  # the file's name for a declared field

    def inferred(self) -> _Table:
        """Reads the whole file, since a field or a wider type may first appear on its last line."""
        schema: Schema = {}
        with_large_numbers: dict[str, pl.DataFrame] = {}
        for block in self.blocks(4 * MIB):
            for lines, parsed in self._parse_halves(self._objects(block)[0], None):
                if isinstance(parsed, str):
                    continue  # reading will report or trap it
                rows = pl.DataFrame(parsed)
                found = {name: map_leaves(dtype, _as_json) for name, dtype in rows.schema.items()}
                large = (c.name for c in rows if c.dtype.is_numeric() and (c.cast(pl.Float64).abs() >= 2**53).any())
                with_large_numbers |= dict.fromkeys(large, lines)
                try:
                    schema = _united(schema, found)
                except pa.ArrowException:
                    continue  # the first type stands, and reading blames the lines that differ
        for name, lines in with_large_numbers.items():
            if schema.get(name) == pl.Float64:
                self._refuse_long_integers(lines)
        return replace(self, schema=schema, is_inferred=True)

    def _refuse_long_integers(self, lines: pl.DataFrame) -> None:
        long = lines.filter(pl.col("line").str.replace_all(_STRING, "").str.contains(r"[:\s]-?\d{16,}\s*[,}]"))
        if long.height:
            raise CascadeError(
                f"{self.text.file.path}, line {long['line_number'][0]}: an integer is too long for its column to be "
                "read exactly; declare the column in schema=, as pl.UInt64 or pl.Decimal(38, 0)"
            )

    def learned_from(self, head: bytes) -> _Table:
        def quoted(name: str) -> pl.Series:
            """A parser would refuse a field that is quoted on only some lines."""
            key = re.escape(msgspec.json.encode(self.respelled.get(name, name)))
            return (
                pl.Series(name, re.findall(key + rb'\s*:\s*"([^"]*)"', head), pl.Binary)
                .cast(pl.String)
                .str.replace_all("\\/", "/", literal=True)
            )

        texts = {name: quoted(name) for name, dtype in self.schema.items() if dtype.is_numeric() or dtype.is_temporal()}
        learned = self.spelling.learned_from(texts, self.schema)
        has_numbers = any(len(values) for name, values in texts.items() if self.schema[name].is_numeric())
        return replace(self, spelling=learned if has_numbers else replace(learned, decimal=self.spelling.decimal))

    def _objects(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The lines that are safe to parse, and those that are not."""
        line = pl.col("line").str.strip_chars()
        lines = self.lines(block).filter(line != "")
        fault = (
            pl.when(~(line.str.starts_with("{") & line.str.ends_with("}")))
            .then(pl.lit(_NOT_ONE_OBJECT))
            .when(_too_deep(lines["line"]))
            .then(pl.lit(f"values are nested over {DEEPEST} deep"))
        )
        lines = lines.with_columns(fault=fault)
        return lines.filter(pl.col("fault").is_null()), lines.drop_nulls("fault")

    def _parse_halves(self, lines: pl.DataFrame, schema: Schema | None) -> Iterator[tuple[pl.DataFrame, Any]]:
        """In order, runs of lines with their Arrow table, and single lines with their fault."""
        text = _as_declared(lines["line"], schema) if schema else lines["line"]
        data = pa.py_buffer((text + "\n").str.join("").item().encode())
        offsets = np.concatenate([[0], np.cumsum(text.str.len_bytes().to_numpy().astype(np.int64) + 1)])
        pending = [(0, lines.height, None if schema is None else _arrow(schema))] if lines.height else []
        while pending:
            start, stop, fields = pending.pop()
            parsed = _parse(data[offsets[start] : offsets[stop]], stop - start, fields, self.is_inferred)
            if not isinstance(parsed, str) or stop - start == 1:
                yield lines.slice(start, stop - start), parsed
            else:
                pending += [((start + stop) // 2, stop, fields), (start, (start + stop) // 2, fields)]

    def _carried(self) -> Schema:
        return {self.respelled.get(name, name): map_leaves(dtype, _as_json) for name, dtype in self.schema.items()}

    def parse(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame]:
        objects, unsafe = self._objects(block)
        good, bad = [], [unsafe]
        for lines, parsed in self._parse_halves(objects, self._carried()):
            if isinstance(parsed, str):
                bad.append(lines.with_columns(fault=pl.lit(parsed)))
                if self.stops_at_a_fault:
                    break
                continue
            if not self.schema:
                continue
            rows = pl.DataFrame(parsed)
            converted = [
                self._convert(rows[self.respelled.get(name, name)].alias(name), dtype)
                for name, dtype in self.schema.items()
            ]
            lines = lines.with_columns(fault=pl.coalesce("fault", *(f for _, f in converted if f is not None)))
            good.append(pl.DataFrame([values for values, _ in converted]).filter(lines["fault"].is_null()))
            bad.append(lines.drop_nulls("fault"))
        return concat(good, self.schema), pl.concat(bad)

    def _convert(self, values: pl.Series, dtype: Any) -> tuple[pl.Series, pl.Series | None]:
        """At any depth. A row's fault is the first among its parts."""
        if values.dtype == pl.String:
            return convert(values, dtype, self.spelling)
        if values.dtype == dtype or not dtype.is_nested():
            return values.cast(dtype), None
        if isinstance(dtype, pl.Struct):
            parts = [self._convert(values.struct.field(each.name), each.dtype) for each in dtype.fields]
            built = pl.DataFrame([part for part, _ in parts]).to_struct()
            faults = [fault for _, fault in parts if fault is not None]
            fault = pl.select(pl.coalesce(faults)).to_series() if faults else None
        else:
            items, item_faults = self._convert(values.explode(keep_nulls=False), dtype.inner)
            built, fault = _in_lists(items, values), None
            if item_faults is not None:
                fault = _in_lists(item_faults, values).list.drop_nulls().list.first()
        return pl.select(pl.when(values.is_not_null()).then(built).cast(dtype).alias(values.name)).to_series(), fault


def _as_declared(lines: pl.Series, schema: Schema) -> pl.Series:
    """pandas writes the integers of a column with gaps as `12.0`, which the parser takes only without the point."""
    integers = any(contains(dtype, lambda leaf: leaf.is_integer()) for dtype in schema.values())
    if integers and lines.str.contains(r"\d\.0+\s*[,\]}]").any():
        whole, other = r"(0|-?[1-9]\d{0,17})\.0+(\s*[,\]}])", r"([-+.\deE]+)"  # no match may start within a number
        lines = lines.str.replace_all(f"({_STRING})|{whole}|{other}", "$1$2$3$4")
    return lines


def _in_lists(items: pl.Series, lists: pl.Series) -> pl.Series:
    """The items, in lists as long as the given ones."""
    offsets = pl.concat([pl.Series([0]), lists.list.len().fill_null(0).cast(pl.Int64).cum_sum()])
    return pl.Series(pa.LargeListArray.from_arrays(offsets.to_arrow(), items.to_arrow()))


def _parse(data: pa.Buffer, count: int, fields: pa.Schema | None, is_inferred: bool) -> Any:
    """The table of `count` lines, or what is wrong with them. A number in quotes is read as text, to be converted."""
    others = "error" if is_inferred else "ignore"
    options = {} if fields is None else {"explicit_schema": fields, "unexpected_field_behavior": others}
    read = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        rows = arrow_json.read_json(pa.BufferReader(data), read, arrow_json.ParseOptions(**options))
    except pa.ArrowException as error:
        fault = re.sub(r" in row \d+|(?<=couldn't parse).*|(?<=requires scale).*|JSON parse error: ", "", str(error))
        if "unexpected field" in fault:  # inferring the schema passed this line over, and the reason is the fault
            cause = _parse(data, count, None, False)
            return cause if isinstance(cause, str) else "its fields' types are not those of earlier lines; pass schema="
        quoted = re.match(r"Column\(/(.*)\) changed from (?:number|boolean) to string", fault)
        if fields is None or is_inferred or not quoted or (index := fields.get_field_index(quoted[1])) < 0:
            misfit = r"field \1 is a JSON \3, not a \2: a field must keep one JSON type, and dates must be text"
            return re.sub(r"Column\(/(.*)\) changed from (\w+) to (\w+)", misfit, fault)
        return _parse(data, count, fields.set(index, pa.field(quoted[1], pa.string())), False)
    return rows if rows.num_rows == count or not rows.num_columns else _NOT_ONE_OBJECT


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
