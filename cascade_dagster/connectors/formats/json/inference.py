"""Infers the schema of JSON Lines from all the lines, since a field or a wider type may first appear on the last."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, explain
from cascade_dagster.connectors.formats.column_names import unusable_names
from cascade_dagster.connectors.formats.json import parsers, scanning
from cascade_dagster.connectors.formats.json.shapes import MAX_FIELDS, Shape
from cascade_dagster.connectors.formats.json.tables import LINES_PER_RETRY, JsonTable, max_lines_at_once
from cascade_dagster.connectors.formats.text import join_lines

_BLOCK_BYTES = 4 * MIB
_SAMPLED_LINES_PER_BLOCK = 16
_MIN_SAMPLED_BLOCK_BYTES = 4096
_LINES_PER_VOTE = 100
_PIECES_PER_FILE = 4  # This is fixed, so that the schema does not depend on the machine.
_PLACEHOLDER_SCHEMA: Schema = {"": pl.Null()}  # A table without columns would have no splits.


def with_inferred_schema(tables: Sequence[JsonTable]) -> Sequence[JsonTable]:
    """Returns a source's files, all with the one schema that their lines show."""
    jobs = [(index, piece) for index, table in enumerate(tables) for piece in _pieces(table)]
    shape, are_validated = Shape(), [True] * len(tables)
    with ThreadPoolExecutor(min(_PIECES_PER_FILE, os.cpu_count() or 1)) as pool:
        surveys = pool.map(survey, [piece for _, piece in jobs])
        for (index, _), (piece_shape, is_validated) in zip(jobs, surveys, strict=True):
            shape.merge(piece_shape)
            are_validated[index] &= is_validated
    if len(shape.children) > MAX_FIELDS:
        raise CascadeError(f"{tables[0].text.file.path}: there are over {MAX_FIELDS:,} fields; pass schema=")
    if not shape.fields:
        for table in tables:  # A file of bad lines is not an empty one, and reading it names the first.
            readable = replace(table, schema=_PLACEHOLDER_SCHEMA, parse_schema=_PLACEHOLDER_SCHEMA, columns=("",))
            list(readable.read(MIB, None))
        return tables
    schema, unreadable = _columns_of(shape)
    return [
        replace(table, schema=schema, parse_schema=schema, unreadable=unreadable, is_validated=is_validated)
        for table, is_validated in zip(tables, are_validated, strict=True)
    ]


def _columns_of(shape: Shape) -> tuple[Schema, dict[str, str]]:
    """Returns the schema, and the cause for each column that cannot be read."""
    types = {name: child.inferred_type() for name, child in shape.fields.items()}
    causes = unusable_names(types)
    for name, child in shape.fields.items():
        if child.leaf_count() > MAX_FIELDS:
            causes[name] = (
                f"field {name!r} has over {MAX_FIELDS:,} names in it; "
                "declare those that you need in schema=, or it as pl.String"
            )
    # Even to be listed, a name must be valid text.
    valid = {name: name.encode(errors="backslashreplace").decode() for name in types}
    schema = {valid[name]: pl.String() if name in causes else dtype for name, dtype in types.items()}
    return schema, {valid[name]: cause for name, cause in causes.items()}


def _pieces(table: JsonTable) -> list[Sequence[JsonTable]]:
    """Divides a file into runs of splits that threads can survey side by side."""
    splits = replace(table, schema=_PLACEHOLDER_SCHEMA).splits((), 2 * _BLOCK_BYTES, None)
    length = math.ceil(len(splits) / _PIECES_PER_FILE)
    return [splits[start : start + length] for start in range(0, len(splits), length)]


def survey(splits: Sequence[JsonTable]) -> tuple[Shape, bool]:
    """Returns the shape of the lines in some splits of one file, and whether they are all validated."""
    shape, are_validated = Shape(), True
    try:
        for split in splits:
            for block, _ in split.blocks(_BLOCK_BYTES):
                are_validated &= _add_block(shape, split, block)
    except (*LIBRARY_ERRORS, OSError) as error:
        raise CascadeError(f"cannot read {splits[0].text.file.path}: {explain(error)}") from None
    return shape, are_validated


def _add_block(shape: Shape, table: JsonTable, block: bytes) -> bool:
    """Adds a block to the shape, and returns whether its lines are validated, as `JsonTable` means it.

    A sample votes for the block. Python decodes the other lines only if they hold something beyond the shape.
    """
    if len(block) > _MIN_SAMPLED_BLOCK_BYTES:
        offsets = range(0, len(block), len(block) // _SAMPLED_LINES_PER_BLOCK)
        starts = [0, *(block.find(b"\n", offset) + 1 for offset in offsets)]
        sample = [block[start : block.find(b"\n", start) + 1].decode() for start in starts]
        shape.add_lines(sample, weight=0)
        if table.is_scanned:
            is_validated = scanning.has_flat_shape(block, shape)
        else:
            is_validated = parsers.follows_template(block, table.template, shape)
        if is_validated or _fits_shape(block, shape):
            weight = len(block) // (1 + sum(map(len, sample)))
            shape.add_lines(sample[2:], weight)  # The first lines are often odd, and so get no vote.
            return is_validated
    for lines in table.filled_lines(block).iter_slices(LINES_PER_RETRY):
        can_sample = len(lines) > _LINES_PER_VOTE and _fits_shape(join_lines(lines["line"]), shape)
        step = _LINES_PER_VOTE if can_sample else 1
        shape.add_lines(lines["line"].gather_every(step, step - 1), weight=step)
    return False


def _fits_shape(lines: bytes, shape: Shape) -> bool:
    """Returns whether the lines have no field and no type that the shape lacks."""
    if not shape.fields or lines.count(b"\n") > max_lines_at_once(lines, shape.leaf_count()):
        return False
    types = shape.inferred_type().to_schema()
    return not unusable_names(types) and parsers.parse_by_pyarrow(lines, types, other_fields="error") is not None
