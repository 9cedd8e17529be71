"""A semi or anti join is a filter on its keys, so it can test a small table's rows before they are joined to many."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from cascade_dagster.common.hidden import hidden_as
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import Choices
from cascade_dagster.logical.expressions.equalities import compares_as_key
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import Roots, inputs_first, narrowed, use_counts, with_inputs
from cascade_dagster.logical.nodes.base import columns_read

_MIN_ROWS_TO_MOVE = 10_000
_MIN_TIMES_FEWER_ROWS = 2
_MAX_NODES_PASSED = 100


class _Move(NamedTuple):
    """The `semi_join` tests these `keys` of one `side` of a lower, inner `join`."""

    semi_join: n.Join
    join: n.Join
    side: int
    keys: tuple[Formula, ...]
    """Each is a column, or one that is converted to the type of the other side's key."""


def semi_join_early(roots: Roots, choices: Choices) -> Roots:
    """Declines if the keys come from the largest table, of which the joins may leave far fewer rows to test."""
    uses = use_counts(roots)
    moves_to: dict[n.Node, list[_Move]] = defaultdict(list)
    moved: set[n.Node] = set()
    for node in uses:
        move = _lowest_move(node, uses) if isinstance(node, n.Join) and _is_plain_filter(node) else None
        if move:
            places = (move.join.inputs[move.side], node.inputs[0])
            if choices.choose(f"test {move.semi_join.keys[0]} early", places, partial(_pays, *places, choices)):
                moves_to[move.join].append(move)
                moved.add(node)
    if not moved:
        return roots

    def tested_against(node: n.Node) -> list[n.Node]:
        return [move.semi_join.inputs[1] for move in moves_to.get(node, ())]

    rebuilt: dict[n.Node, n.Node] = {}
    for node in inputs_first(roots.values(), before=tested_against):
        inputs = [rebuilt[child] for child in node.inputs]
        for move in moves_to.get(node, ()):
            inputs[move.side] = _tested(inputs[move.side], move, rebuilt[move.semi_join.inputs[1]])
        rebuilt[node] = inputs[0] if node in moved else with_inputs(node, inputs)
    return {name: rebuilt[root] for name, root in roots.items()}


def _tested(rows: n.Node, move: _Move, members: n.Node) -> n.Node:
    semi_join, keyed = move.semi_join, rows
    names = tuple(key.column or hidden_as(min(key.reads), ("tested", place)) for place, key in enumerate(move.keys))
    converted = [Formula(key.expr.alias(name)) for key, name in zip(move.keys, names, strict=True) if not key.column]
    if converted:
        keyed = n.Compute(origin=semi_join.origin, inputs=(rows,), values=tuple(converted), keeps_rest=True)
    tested = replace(semi_join, inputs=(keyed, members), keys=(names, semi_join.keys[1]), coalesce=False)
    return narrowed(tested, list(rows.schema))


def _is_plain_filter(join: n.Join) -> bool:
    has_plain_keys = bool(join.keys[0]) and all(compares_as_key(join.inputs[0].schema[key]) for key in join.keys[0])
    return join.only_filters and has_plain_keys and join.strategy == "auto" and not (join.where or join.observes_rows)


def _lowest_move(semi_join: n.Join, uses: Counter[n.Node]) -> _Move | None:
    node, move = semi_join.inputs[0], None
    keys = tuple(Formula(pl.col(key)) for key in semi_join.keys[0])
    for _ in range(_MAX_NODES_PASSED):
        if uses[node] > 1 or node.observes_rows:
            break
        side, columns = 0, columns_read(keys)
        if isinstance(node, n.Projection) and (routes := node.filter_routes(columns)):
            if formulas := routes[0].columns:
                keys = tuple(key.substituted(formulas) for key in keys)
        elif isinstance(node, n.Join):
            sides = {"inner": (0, 1), "left": (0,), "semi": (0,), "anti": (0,)}.get(node.how, ())
            with_keys = [side for side in sides if node.inputs[side].schema.keys() >= columns]
            if not with_keys:
                break
            side = with_keys[0]
            if node.how == "inner" and len(columns) == len(keys):
                move = _Move(semi_join, node, side, keys)
        elif not isinstance(node, n.Filter):
            break
        node = node.inputs[side]
    return move


def _pays(table: n.Node, joined: n.Node, choices: Choices, earlier: bool | None) -> bool | None:
    joined_rows = choices.estimates.largest_source_rows(joined) if choices.are_sized([joined]) else 0
    if joined_rows < _MIN_ROWS_TO_MOVE:
        return earlier
    return _MIN_TIMES_FEWER_ROWS * choices.estimates.largest_source_rows(table) <= joined_rows
