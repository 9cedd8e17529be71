"""Keyed regions: parts of a plan whose rows for a key depend only on their inputs' rows with that key.

A region starts at a window, a grouping, `unique` or a join. It goes on upwards for as long as a filter on some of its
columns could move down through all of it. Its result can be brought up to date by running it for the keys that changed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import has_objects
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first, with_inputs, with_sources
from cascade_dagster.logical.lowering import lower
from cascade_dagster.logical.nodes.properties import RECOMPUTE_ALL
from cascade_dagster.logical.rules.filter_early import columns_below
from cascade_dagster.logical.rules.prune_columns import prune_columns
from cascade_dagster.shuffle.blocks import Blocks

_MAX_PUSHDOWN_DEPTH = 40


class Entry(NamedTuple):
    """Where rows enter a region: as the input at `position` of `node`, with the key in these `columns`."""

    node: n.Node
    position: int
    columns: Keys

    @property
    def may_stay_whole(self) -> bool:
        """Whether the other inputs alone decide which keys come out.

        That is not so for an input of a merge, or a side whose unmatched rows a join keeps. If it stayed whole while
        the region ran for a few keys, its rows with all the other keys would come out a second time.
        """
        return any(self.position not in positions for positions in self.node.on_change.additive_inputs)


def input_columns(node: n.Node, columns: Sequence[str]) -> dict[int, Keys]:
    """Returns the inputs, by position, to which a filter on all these columns can move, with their own columns."""
    below = [dict(columns_below(node, column)) for column in columns]
    positions = (position for position in range(len(node.inputs)) if all(position in moves for moves in below))
    moved = {position: tuple(moves[position] for moves in below) for position in positions}
    # Two of the columns may be copies of one, which a join on them could not tell apart.
    return {position: names for position, names in moved.items() if len(set(names)) == len(names)}


def lasting_name(node: n.Node) -> str:
    """Tells a join or a source from most others in every run. A mix-up costs only time."""
    return f"{node.origin.label} {node.detail} {list(node.schema)}"


def key_columns(node: n.Node, required: dict[int, Collection[str] | None]) -> Keys:
    """Returns the node's columns that lead to a key in each of the `required` inputs.

    An input that ends a region must be reached at one of that region's key columns. For any other, None allows all.
    """
    if node.on_change == RECOMPUTE_ALL:
        return ()
    keys = []
    reached: set[tuple[int, str]] = set()
    for column, dtype in node.schema.items():
        moves = dict(columns_below(node, column))
        reaches_all = all(
            position in moves and (allowed is None or moves[position] in allowed)
            for position, allowed in required.items()
        )
        is_copy_of_key = not reached.isdisjoint(moves.items())
        if reaches_all and not (is_copy_of_key or has_objects(dtype) or dtype.is_nested() or dtype == pl.Null):
            keys.append(column)
            reached.update(moves.items())
    return tuple(keys)


def walk(top: n.Node, keys: Keys, is_inside: Callable[[n.Node], bool]) -> Iterator[Entry]:
    """Yields the inputs of the region that ends at `top`. One that the key does not reach has no columns."""
    pending = [(top, keys)]
    while pending:
        node, columns = pending.pop()
        reached = input_columns(node, columns)
        for position, child in enumerate(node.inputs):
            if is_inside(child):
                pending.append((child, reached[position]))
            else:
                yield Entry(node, position, reached.get(position, ()))


def internal_origin(origin: Origin, work: str) -> Origin:
    """Returns the origin under which plans and metrics show work that the engine does for a stage's next update."""
    return replace(origin, kind=work, name=None)


def key_names(count: int) -> Keys:
    """The names under which the keys from all of a region's inputs are put together."""
    return tuple(f"key {position + 1}" for position in range(count))


def keys_of(rows: n.Node, columns: Keys) -> n.Node:
    """Returns a plan for just the key of each row. Its reading of files does not count among the run's source rows."""
    keys = n.Pick(origin=rows.origin, inputs=(rows,), passes=dict(zip(key_names(len(columns)), columns, strict=True)))
    return for_internal_use(prune_columns({"": keys})[""])


def by_null_keys(rows: n.Node, columns: Keys, *, are_null: bool) -> n.Node:
    """Returns the rows that have a null in one of the columns, or without `are_null` the others."""
    has_null = pl.any_horizontal(pl.col(name).is_null() for name in columns)
    return n.Filter(origin=rows.origin, inputs=(rows,), condition=Formula(has_null if are_null else ~has_null))


def for_internal_use(rows: n.Node) -> n.Node:
    """Returns the same plan, but such that what it reads does not count among the run's source rows."""
    sources = (node for node in inputs_first([rows]) if isinstance(node, n.Scan | n.TableSource))
    return with_sources({"": rows}, {source: replace(source, counts_as_source=False) for source in sources})[""]


def filtering_join(how: str, rows: n.Node, columns: Keys, keys: n.Node) -> n.Node:
    """Returns the `rows` whose `columns` are among the `keys`, or with "anti" are not. Null is a key too."""
    if how == "semi" and isinstance(rows, n.Scan) and isinstance(keys, n.StoredSource):
        rows = replace(rows, hints=(*rows.hints, *_bounds(rows, columns, keys)))
    both = (columns, tuple(keys.schema))
    join = n.Join(origin=keys.origin, inputs=(rows, keys), keys=both, how=how, coalesce=False, nulls_equal=True)
    return lower(join, {})


def _bounds(scan: n.Scan, columns: Keys, keys: n.StoredSource) -> Iterator[Formula]:
    """Yields conditions by which the scan may skip the row groups that lie outside the range of the keys."""
    ranges = Blocks.joined(list(keys.blocks.values())).ranges or {}
    for column, name in zip(columns, keys.schema, strict=True):
        bounds = ranges.get(name)
        if bounds and not bounds.has_nulls and bounds.dtype == scan.schema[column]:
            physical = pl.Series(dtype=bounds.dtype).to_physical().dtype
            low, high = (pl.lit(end, physical).cast(bounds.dtype) for end in (bounds.low, bounds.high))
            yield Formula(pl.col(column) >= low)
            yield Formula(pl.col(column) <= high)


def with_keys(rows: n.Node, columns: Keys, keys: n.Node, depth: int = _MAX_PUSHDOWN_DEPTH) -> n.Node:
    """Returns the rows that have one of the keys, chosen as near to the sources as the plan allows."""
    reached = input_columns(rows, columns) if rows.inputs and depth else {}
    if not reached:
        return filtering_join("semi", rows, columns, keys)
    inputs = [
        with_keys(child, reached[position], keys, depth - 1) if position in reached else child
        for position, child in enumerate(rows.inputs)
    ]
    return with_inputs(rows, inputs)
