"""Recognizes keyed regions that only choose the best rows of each key, as `unique` and a top-n by key do.

The best of the old and the new rows are among the old best and the new rows. So while rows are only added, such a
region needs its own earlier result, and none of its old input.
"""

from __future__ import annotations

from functools import cache

import polars as pl

from cascade_dagster.logical import nodes as n, trees
from cascade_dagster.logical.expressions.formulas import Formula, formula_of
from cascade_dagster.logical.trees import Tree

_RANKS_BY_BETTER_ROWS = ("Ordinal", "Min", "Dense")  # The others also count ties, which may have been left out.


def only_selects(root: n.Node) -> bool:
    """Whether the region has one input, whose best rows it gives with all their columns as they are."""
    stages = []
    while not isinstance(root, n.KeyedInput):
        if len(root.inputs) != 1:
            return False
        stages.append(root)
        (root,) = root.inputs
    columns = root.schema
    for stage in stages:
        if isinstance(stage, n.Pick) and any(stage.passes.get(name) != name for name in columns):
            return False
    match [stage for stage in stages if not isinstance(stage, n.Pick)]:
        case [n.Unique()]:
            return True
        case [n.Filter() as test, n.Window() as window] if test.inputs == (window,) and len(window.values) == 1:
            return columns.keys().isdisjoint(window.formula_by_column) and _keeps_first_ranks(test.condition, window)
    return False


def _keeps_first_ranks(condition: Formula, window: n.Window) -> bool:
    first_rank = _first_rank(trees.unaliased(window.values[0].tree))
    match trees.unaliased(condition.tree):
        case {"BinaryExpr": {"left": left, "op": "Lt" | "LtEq" | "Eq" as operator, "right": {"Literal": _} as limit}}:
            if first_rank is None or formula_of(trees.unaliased(left)).column not in window.formula_by_column:
                return False
            return operator != "Eq" or bool(pl.select(formula_of(limit).expr).item() == first_rank)
    return False


def _first_rank(tree: Tree) -> int | None:
    """Returns the value for a group's best row, if the expression counts the rows that are better than each."""
    match tree:
        case {"Function": {"input": [{"Column": _}], "function": {"Rank": {"options": {"method": method}}}}}:
            return 1 if method in _RANKS_BY_BETTER_ROWS else None
    return next((first for numbering, first in _row_numbers() if numbering == tree), None)


@cache
def _row_numbers() -> list[tuple[Tree, int]]:
    """The usual ways to number a group's rows from either end, each with its least value."""
    position = pl.int_range(pl.len())
    numberings = [(position, 0), (position + 1, 1), (pl.int_range(1, pl.len() + 1), 1), (pl.len() - position, 1)]
    return [(trees.tree_of(numbering), first) for numbering, first in numberings]
