"""Rewrites a window expression so that Polars evaluates it once over many groups that lie one after another.

With `.over(keys)` it would hash the keys again, and evaluate most functions group by group.
"""

from __future__ import annotations

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import trees
from cascade_dagster.logical.expressions.formulas import Formula, formula_of
from cascade_dagster.logical.trees import Tree
from cascade_dagster.operators.window.clusters import Clusters

GROUP, POSITION, LENGTH = hidden("group"), hidden("position in group"), hidden("length of group")
_HELPER_TYPES = {GROUP: pl.UInt32(), POSITION: pl.Int64(), LENGTH: pl.UInt32()}


def with_helper_columns(rows: pl.DataFrame, clusters: Clusters, wanted: set[str]) -> pl.DataFrame:
    """Adds those of the three columns that are wanted, to rows that are in the order of the clusters."""
    columns = {}
    if GROUP in wanted:
        columns[GROUP] = clusters.group_numbers
    if POSITION in wanted:
        columns[POSITION] = pl.Series(np.arange(rows.height) - clusters.for_each_row(clusters.starts[:-1]))
    if LENGTH in wanted:
        columns[LENGTH] = pl.Series(clusters.for_each_row(np.diff(clusters.starts)))
    return rows.hstack([column.alias(name) for name, column in columns.items()])


def over_segments(formula: Formula, schema: Schema, dtype: pl.DataType) -> pl.Expr:
    """Returns the formula's value for each row, from the rows' own columns and the helper columns."""
    try:
        rewritten = _Rewriter(schema).rewritten(formula.tree)
    except (CascadeError, *LIBRARY_ERRORS):
        return formula.expr.over(GROUP)
    return rewritten.cast(dtype).alias(formula.expr.meta.output_name())


class _Rewriter:
    """It raises `CascadeError` unless all that is left around the functions that it knows is row-wise."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema | _HELPER_TYPES
        self._stand_ins: dict[str, Formula] = {}

    def rewritten(self, tree: Tree) -> pl.Expr:
        rest = formula_of(trees.rewrite(tree, self._as_column))
        rest.output(self._schema)
        if not rest.reads or rest.calls_python or rest.is_volatile:
            raise CascadeError("it must see each group by itself")
        columns = {name: self._stand_ins.get(name) or Formula(pl.col(name)) for name in rest.reads}
        return rest.substituted(columns).expr

    def _as_column(self, tag: str, body: Tree) -> Tree | None:
        if tag in ("Over", "Eval", "StructEval", "Rolling"):
            raise CascadeError("it has a scope of its own")
        if tag not in ("Len", "Agg", "Function"):
            return None
        tree = tag if tag == "Len" else {tag: body}
        values = self._values(tree)
        if values is None:
            return None
        name, written = hidden(f"stand-in {len(self._stand_ins)}"), formula_of(tree)
        self._schema[name] = self._type_of(written.expr)
        self._stand_ins[name] = Formula(values.cast(self._schema[name]))
        # The alias is for a struct, which takes its fields' names from its inputs.
        return {"Alias": [{"Column": name}, written.output_name or ""]}

    def _type_of(self, expr: pl.Expr) -> pl.DataType:
        return pl.LazyFrame(schema=self._schema).select(expr).collect_schema().dtypes()[0]

    def _for_each_row(self, operand: Tree) -> pl.Expr:
        """A total is one value, which Polars shifts or adds up before it repeats the result for the group's rows."""
        if trees.expression(operand).meta.is_scalar(schema=self._schema):
            raise CascadeError("it has one value for the group")
        return self.rewritten(operand)

    def _values(self, tree: Tree) -> pl.Expr | None:
        """Returns what a function gives for each row, or None if it is not one of those that are known."""
        kind, settings, operands = trees.operation(tree)
        position = pl.col(POSITION)
        match kind, settings:
            case "Len", _:
                return pl.col(LENGTH)
            case "IntRange", {"step": 1} if (start := _first_number(*operands)) is not None:
                return position + start
            case "Shift", _:
                return _shifted(self._for_each_row(operands[0]), _constant(operands[1]))
            case "Diff", "Ignore" if self._type_of(trees.expression(operands[0])) in _SUBTRACTABLE:
                values = self._for_each_row(operands[0])
                return values - _shifted(values, _constant(operands[1]))
            case "CumCount", {"reverse": False}:
                return _running_total(self._for_each_row(operands[0]).is_not_null().cast(pl.Int64))
            case "CumSum", {"reverse": False} if _is_exact_in_128_bits(operands[0], self._schema):
                values = self._for_each_row(operands[0])
                return pl.when(values.is_not_null()).then(_running_total(values.cast(pl.Int128).fill_null(0)))
        return trees.expression(tree).over(GROUP) if trees.is_total(tree) else None


_SUBTRACTABLE = (pl.Int32, pl.Int64, pl.Int128, pl.Float64, pl.Date, pl.Datetime, pl.Duration)


def _constant(tree: Tree) -> int:
    value = trees.constant_value(tree)
    if value is None or not isinstance(value.item(), int):
        raise CascadeError("it is no constant number")
    return int(value.item())


def _first_number(start: Tree, stop: Tree) -> int | None:
    """Returns the start of a range if it is certain to have one number for each row."""
    first = _constant(start)
    return first if trees.unaliased(stop) == trees.tree_of(pl.len() + first if first else pl.len()) else None


def _shifted(values: pl.Expr, rows: int) -> pl.Expr:
    position = pl.col(POSITION)
    is_in_group = position >= rows if rows >= 0 else position - rows < pl.col(LENGTH)
    return pl.when(is_in_group).then(values.shift(rows))


def _running_total(values: pl.Expr) -> pl.Expr:
    """The total of all the rows so far, less what it was before the group's first."""
    totals = values.cum_sum()
    first_row = pl.int_range(pl.len()) - pl.col(POSITION)
    return totals - (totals - values).gather(first_row)


def _is_exact_in_128_bits(values: Tree, schema: Schema) -> bool:
    """Returns whether these are integers of at most 64 bits, so that no number of groups can overflow their total."""
    match values:
        case {"Cast": {"expr": inner, "dtype": {"Literal": "Int128"}}}:
            values = inner
    (dtype,) = pl.LazyFrame(schema=schema).select(trees.expression(values)).collect_schema().dtypes()
    return dtype == pl.Boolean or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128))
