"""Validates a large source's lines in a kernel, and cuts out the wanted fields, so that no parser sees the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.formats.json.shapes import Shape
from cascade_dagster.kernels import json_lines
from cascade_dagster.kernels.json_lines import BOOLEAN, FRACTION, INTEGER, INVALID, NESTED, NULL, STRING
from cascade_dagster.kernels.native import Bytes, RowNumbers

MIN_SCANNED_BYTES = 16 * MIB
"""A smaller source is parsed in less time than the kernel would save."""

_SCALARS = NULL | BOOLEAN | INTEGER | FRACTION | STRING
_MAX_FIELDS = 500  # A name out of its usual order is looked for among them all.


def has_flat_shape(block: bytes, shape: Shape) -> bool:
    """Returns whether every line is valid JSON with only the shape's fields, each a scalar of a type seen there."""

    def kinds_of(seen: Shape) -> int:
        kinds = {"string": STRING, "boolean": BOOLEAN, "number": INTEGER | FRACTION if seen.has_fractions else INTEGER}
        return NULL | sum(kind for name, kind in kinds.items() if name in seen.votes)

    allowed = {name: kinds_of(seen) for name, seen in shape.fields.items()}
    return _find_values(_as_lines(block), allowed, [], allows_others=False) is not None


def cut_out(block: bytes, names: Sequence[str], usual_names: Iterable[str]) -> pl.DataFrame | None:
    """Returns the JSON text of the named fields, if all lines are valid and have only scalars there."""
    lines = _as_lines(block)
    allowed = dict.fromkeys(usual_names, _SCALARS | NESTED) | dict.fromkeys(names, _SCALARS)
    spans = _find_values(lines, allowed, names, allows_others=True)
    if spans is None or not names:
        return None
    columns = []
    for column, name in enumerate(names):
        lengths = spans[2 * column + 1 :: 2 * len(names)]
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        texts = np.empty(offsets[-1], np.uint8)
        json_lines.copy_values(lines, spans, len(names), column, offsets, texts)
        buffers = map(pa.py_buffer, (np.packbits(lengths > 0, bitorder="little"), offsets, texts))
        columns.append(pl.Series(name, pa.Array.from_buffers(pa.large_string(), len(lengths), list(buffers))))
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _as_lines(block: bytes) -> Bytes:
    return np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)


def _find_values(
    lines: Bytes, allowed_kinds: Mapping[str, int], wanted: Sequence[str], *, allows_others: bool
) -> RowNumbers | None:
    if len(allowed_kinds) > _MAX_FIELDS or len(lines) > np.iinfo(np.uint32).max:
        return None
    names, records = b"", list[int]()
    for name, kinds in allowed_kinds.items():
        encoded = name.encode(errors="surrogatepass")
        records += len(names), len(encoded), kinds, wanted.index(name) if name in wanted else -1, -1
        names += encoded
    padded_names, fields = np.frombuffer(names + bytes(8), np.uint8), np.array(records, np.int64)
    spans = np.empty(max(len(lines), MIB) // 2 if wanted else 0, np.uint32)
    line_count = json_lines.find_values(lines, padded_names, fields, int(allows_others), len(wanted), spans)
    return None if line_count == INVALID else spans[: 2 * len(wanted) * line_count]
