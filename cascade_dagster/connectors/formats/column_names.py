"""The names of columns in text files: which spellings mean the same, and which names cannot be used."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, contains
from cascade_dagster.common.errors import CascadeError

IGNORED_IN_NAMES = r"[\s_-]+"
_UNUSABLE_NAME = re.compile(r"(?s)\A(?:|\*|\^.*\$)\Z|[\0\ud800-\udfff]")


def plain_name(name: str) -> str:
    """Returns the name without case or spacing, so that `Order ID` equals `order_id`."""
    return re.sub(IGNORED_IN_NAMES, "", name).casefold()


def header_names(in_file: Sequence[str], declared: Collection[str], expected: Sequence[str]) -> list[str]:
    """Returns a header's names, spelled as they were declared. It must have one of those, if any are `expected`."""
    respelled = {plain_name(name): name for name in declared if name not in in_file}
    names = [name if name in declared else respelled.get(plain_name(name), name) for name in in_file]
    if expected and set(declared).isdisjoint(names):
        raise CascadeError(f"header: no column is {' or '.join(map(repr, expected))} among {names}")
    return names


def repeated_names(names: Sequence[str]) -> dict[str, str]:
    """Returns the cause for each name that a header has twice."""
    return {
        name: f"the name {name!r} comes twice in the header; if that row is data, pass header=False"
        for name, count in Counter(names).items()
        if count > 1
    }


def unusable_names(schema: Schema) -> dict[str, str]:
    """Returns the cause for each column with a name, at any depth, that Polars or Arrow cannot take."""

    def has_unusable_field(dtype: Any) -> bool:
        return isinstance(dtype, pl.Struct) and any(_UNUSABLE_NAME.search(field.name) for field in dtype.fields)

    cause = "has a name that is empty, a pattern to Polars (* or ^...$), or not text (for UTF-16, pass encoding=)"
    return {
        name: f"column {name!r} {cause}"
        for name, dtype in schema.items()
        if contains(pl.Struct({name: dtype}), has_unusable_field)
    }
