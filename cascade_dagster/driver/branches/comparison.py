"""How an output of a branch differs from its original, counted by a flow and so within the budget."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.columns.frames import Schema, has_objects
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.widening import common_type
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.connectors.sources import Source
from cascade_dagster.driver.engine import Engine
from cascade_dagster.logical import nodes as n
from cascade_dagster.pipes.combining import diff
from cascade_dagster.pipes.pipe import Pipe


@dataclass(frozen=True)
class Comparison:
    """Without a `key`, rows are compared whole, and one that changed counts as removed and added."""

    old_schema: Schema
    new_schema: Schema
    key: Keys
    added: int
    removed: int
    changed: int
    changed_by_column: Mapping[str, int]
    compared: Keys
    """The columns that both sides have, in types that can be compared."""


def compare(engine: Engine, old: Source, new: Source, key: Keys) -> Comparison:
    """Both sources are read as they are, so the `old` one must not be a path that the branch hides."""
    engine = copy.copy(engine)
    engine.settings = replace(engine.settings, branch=None)
    pipes = [Pipe(n.ExternalSource(origin=Origin.here("compare"), source=source)) for source in (old, new)]
    old_schema, new_schema = (dict(pipe.collect_schema(engine=engine)) for pipe in pipes)
    compared = tuple(
        name for name in new_schema if name in old_schema and _are_comparable(name, old_schema, new_schema)
    )
    # The columns get plain names, which cannot clash with those that `diff` adds.
    plain = {name: f"c{number}" for number, name in enumerate(compared)}
    sides = [
        pipe.select(pl.lit(0).alias("row"), *(pl.col(name).alias(plain[name]) for name in plain)) for pipe in pipes
    ]
    unchanged = Comparison(old_schema, new_schema, (), 0, 0, 0, {}, compared)
    if key and set(key) <= set(compared):
        with suppress(CascadeError):  # A key that is stored twice identifies no row.
            return _by_key(engine, sides, replace(unchanged, key=key), plain)
    counts = (
        diff(sides[0], sides[1]).group_by("change").aggregate(rows=pl.col("change_count").sum()).collect(engine=engine)
    )
    by_change = dict(counts.iter_rows())
    return replace(unchanged, added=by_change.get("added", 0), removed=by_change.get("removed", 0))


def _by_key(engine: Engine, sides: list[Pipe], comparison: Comparison, plain: Mapping[str, str]) -> Comparison:
    values = {name: alias for name, alias in plain.items() if name not in comparison.key}
    differing = {alias: pl.col(f"{alias}_old").ne_missing(pl.col(f"{alias}_new")).sum() for alias in values.values()}
    rows = diff(sides[0], sides[1], on=[plain[name] for name in comparison.key])
    counts = rows.group_by("change").aggregate(rows=pl.len(), **differing).collect(engine=engine)
    by_change = dict(counts.select("change", "rows").iter_rows())
    changed = counts.filter(change="changed")
    by_column = {name: int(changed[alias].sum()) for name, alias in values.items()}
    return replace(
        comparison,
        added=by_change.get("added", 0),
        removed=by_change.get("removed", 0),
        changed=by_change.get("changed", 0),
        changed_by_column={name: count for name, count in by_column.items() if count},
    )


def _are_comparable(name: str, old: Schema, new: Schema) -> bool:
    try:
        return not has_objects(common_type(name, [old[name], new[name]]))
    except CascadeError:
        return False
