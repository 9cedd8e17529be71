"""Translates the Polars aggregations that define a reducer's states into the hash table's accumulators.

So an aggregator is defined once, by expressions. The table knows only Polars' elementary totals.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.kernels import hash_table, lanes
from cascade_dagster.kernels.columns import Lane, column_of, is_wide, sort_lane
from cascade_dagster.kernels.native import Integers
from cascade_dagster.logical import trees
from cascade_dagster.logical.expressions.formulas import formula_of
from cascade_dagster.logical.trees import Tree

_ROWS = 0  # The first word of state counts the group's rows.


class _UnsupportedError(Exception):
    """The table cannot compute an aggregation."""


class _Operand(NamedTuple):
    """A row-wise expression, and its own type. With `is_converted`, what is wanted is its integers as floats."""

    tree: Tree
    dtype: pl.DataType
    is_converted: bool = False


@dataclass(frozen=True)
class _StateWords:
    """Where a total is among a group's words. With a `flip` it is in the encoding that sorts."""

    word: int
    dtype: pl.DataType
    flip: int | None = None
    nulls_word: int | None = None
    """The word that counts its operand's nulls, if it has no value where all were null."""

    def column(self, states: Integers) -> pl.Series:
        if self.flip is not None:
            has_value = states[:, _ROWS] > states[:, self.nulls_word]
            return column_of(np.where(has_value, states[:, self.word] ^ self.flip, 0), self.dtype, has_value)
        if self.dtype == pl.Float64:
            return pl.Series(states[:, self.word].copy().view(np.float64))
        words = states[:, self.word : self.word + 2] if is_wide(self.dtype) else states[:, self.word]
        return column_of(words.copy(), self.dtype)


@dataclass
class Totals:
    """The accumulators for some aggregations, and the way from their words back to the aggregations' columns."""

    schema: Schema
    first_operand: int
    """The position of the first operand among the table's columns, which begin with its keys."""
    lanes: list[Lane] = field(default_factory=list)
    blank_states: list[int] = field(default_factory=lambda: [0])
    _operands: list[Tree] = field(default_factory=list)
    _computed_operands: list[pl.Expr] = field(default_factory=list)
    _words_by_lanes: dict[tuple[Lane, ...], int] = field(default_factory=dict)
    _columns: dict[_StateWords, str] = field(default_factory=dict)
    _types: dict[bytes, pl.DataType] = field(default_factory=dict)
    _results: list[pl.Expr] = field(default_factory=list)

    @staticmethod
    def of(aggregations: Sequence[pl.Expr], schema: Schema, key_count: int) -> Totals | None:
        """Returns None unless each aggregation is arithmetic on totals that the table has."""
        serialized = tuple(aggregation.meta.serialize() for aggregation in aggregations)
        return Totals._translated(serialized, tuple(schema.items()), key_count)

    @staticmethod
    @lru_cache(64)
    def _translated(
        serialized: tuple[bytes, ...], columns: tuple[tuple[str, pl.DataType], ...], key_count: int
    ) -> Totals | None:
        """The planner asks again after each stage that it learns from."""
        totals = Totals(dict(columns), key_count)
        written = list(map(trees.decoded, serialized))
        grouped = pl.LazyFrame(schema=totals.schema).group_by(pl.lit(0).alias(hidden("no group")))
        _, *results = grouped.agg(map(trees.expression, written)).collect_schema().items()
        try:
            for tree, (name, dtype) in zip(written, results, strict=True):
                totals._results.append(
                    trees.expression(trees.rewrite(tree, totals._from_words)).cast(dtype).alias(name)
                )
        except _UnsupportedError:
            return None
        return totals

    @property
    def reads(self) -> set[str]:
        return {name for tree in self._operands for name in formula_of(tree).reads}

    def operands_of(self, rows: pl.DataFrame) -> list[pl.Series]:
        computed = iter(rows.select(self._computed_operands) if self._computed_operands else ())
        return [rows.get_column(tree["Column"]) if "Column" in tree else next(computed) for tree in self._operands]

    def states_of(self, words: Integers) -> list[pl.Series]:
        if not self._results:
            return []
        columns = pl.DataFrame({name: place.column(words) for place, name in self._columns.items()})
        return columns.select(self._results).get_columns()

    def _from_words(self, tag: str, body: Tree) -> Tree | None:
        """Replaces a total by its value from the table's words. The expression around it may only be arithmetic."""
        if tag in ("Len", "Agg", "Function"):
            return trees.tree_of(self._total(tag if tag == "Len" else {tag: body}))
        if tag in ("Alias", "Cast", "BinaryExpr", "Literal"):
            return None
        raise _UnsupportedError

    def _total(self, total: Tree) -> pl.Expr:
        kind, settings, operands = trees.operation(total)
        rows = self._column(_StateWords(_ROWS, pl.Int64()))
        match kind:
            case "Len":
                return rows
            case "Count" if not settings["include_nulls"]:
                return rows - self._null_count(self._operand(operands[0]))
            case "NullCount" if "Filter" not in operands[0]:
                return self._null_count(self._operand(operands[0]))
            case "Sum":
                return self._sum(operands[0])
            case "Mean" if self._type_of(operands[0]) == pl.Float64:
                count = rows - self._null_count(self._operand(operands[0]))
                return pl.when(count > 0).then(self._sum(operands[0]) / count)
            case "Min" | "Max":
                return self._extreme(operands[0], is_max=kind == "Max", prefers_nan=settings["propagate_nans"])
            case "Var":
                return self._covariance([operands[0], operands[0]], ddof=settings[1])
            case "Correlation" if "Covariance" in settings["method"]:
                return self._covariance(operands, ddof=settings["method"]["Covariance"])
        raise _UnsupportedError

    def _null_count(self, operand: _Operand) -> pl.Expr:
        return self._column(_StateWords(self._nulls_word(operand), pl.Int64()))

    def _nulls_word(self, operand: _Operand) -> int:
        if not (operand.dtype.is_numeric() and operand.dtype != pl.UInt128) and not operand.dtype.is_temporal():
            # Only its nulls matter, so any type will do once they are all that is left of it.
            is_present = trees.expression(operand.tree).is_not_null()
            operand = _Operand(trees.tree_of(pl.when(is_present).then(is_present)), pl.Boolean())
        lane = Lane(self._position(operand), lanes.NOTHING, filler=1, operation=hash_table.COUNT_NULLS)
        return self._accumulator([lane], [0])

    def _sum(self, values: Tree) -> pl.Expr:
        dtype, operand = self._type_of(values), self._operand(values)
        if dtype == pl.Float64:
            word = self._accumulator([self._float_lane(operand, hash_table.ADD_FLOAT)], [0])
            return self._column(_StateWords(word, dtype))
        if not (_is_signed_or_narrow(dtype) or dtype.is_decimal()):
            raise _UnsupportedError
        column = self._position(operand)
        if is_wide(operand.dtype):
            halves = Lane(column, operation=hash_table.OPERAND), Lane(column, lanes.HIGH_WORD)
            word = self._accumulator([halves[0], replace(halves[1], operation=hash_table.ADD_WIDE)], [0, 0])
        else:
            word = self._accumulator([Lane(column, operation=hash_table.ADD_INTEGER)], [0, 0])
        total_type = pl.Decimal(38, dtype.scale) if isinstance(dtype, pl.Decimal) else pl.Int128()
        return self._column(_StateWords(word, total_type))

    def _extreme(self, values: Tree, *, is_max: bool, prefers_nan: bool) -> pl.Expr:
        dtype, operand = self._type_of(values), _Operand(self._unfiltered(values), self._type_of(values))
        lane = sort_lane(self._position(operand), dtype, descending=not is_max, nulls_last=False)
        if lane is None:
            raise _UnsupportedError
        if dtype.is_float():
            lane = replace(lane, encoding=lanes.FLOAT_NAN_LAST if is_max == prefers_nan else lanes.FLOAT_NAN_FIRST)
        word = self._accumulator([replace(lane, operation=hash_table.GREATEST)], [lanes.MIN_WORD])
        return self._column(_StateWords(word, dtype, lane.flip, self._nulls_word(operand)))

    def _covariance(self, operands: Sequence[Tree], ddof: int) -> pl.Expr:
        if any(self._type_of(values) != pl.Float64 for values in operands):
            raise _UnsupportedError
        first, second = map(self._operand, operands)
        pair = [self._float_lane(first, hash_table.OPERAND), self._float_lane(second, hash_table.COVARY)]
        word = self._accumulator(pair, [0, 0, 0, 0])
        count, products = (self._column(_StateWords(word + offset, pl.Float64())) for offset in (0, 3))
        return pl.when(count > ddof).then(products / (count - ddof))

    def _float_lane(self, operand: _Operand, operation: int) -> Lane:
        encoding = lanes.AS_FLOAT if operand.is_converted else lanes.LOW_WORD
        return Lane(self._position(operand), encoding, operation=operation)

    def _accumulator(self, chosen: Sequence[Lane], blank_states: Sequence[int]) -> int:
        """Adds the lanes, unless they are there already. Returns the first word of their state."""
        if tuple(chosen) not in self._words_by_lanes:
            self._words_by_lanes[tuple(chosen)] = word = len(self.blank_states)
            self.lanes += (replace(lane, word=word) for lane in chosen)
            self.blank_states += blank_states
        return self._words_by_lanes[tuple(chosen)]

    def _column(self, place: _StateWords) -> pl.Expr:
        return pl.col(self._columns.setdefault(place, str(len(self._columns))))

    def _position(self, operand: _Operand) -> int:
        if operand.tree not in self._operands:
            if "Column" not in operand.tree:
                self._computed_operands.append(trees.expression(operand.tree).alias(str(len(self._operands))))
            self._operands.append(operand.tree)
        return self.first_operand + self._operands.index(operand.tree)

    def _operand(self, values: Tree) -> _Operand:
        """Leaves out the conversions that lose nothing, or that a lane does as it reads."""
        values = self._unfiltered(values)
        dtype = self._type_of(values)
        match values:
            case {"Cast": {"expr": inner}}:
                inner_type = self._type_of(inner)
                if inner_type == dtype or (dtype == pl.Int128 and _is_signed_or_narrow(inner_type)):
                    return self._operand(inner)
                if dtype == pl.Float64 and _is_signed_or_narrow(inner_type):
                    return self._operand(inner)._replace(is_converted=True)
            case {"Function": {"function": "ToPhysical", "input": [inner]}}:
                inner_type = self._type_of(inner)
                if inner_type.is_numeric() or inner_type.is_temporal():
                    return _Operand(inner, inner_type)
        return _Operand(values, dtype)

    def _unfiltered(self, values: Tree) -> Tree:
        """The totals pass over nulls, so a null can stand for a row that a filter drops."""
        match values:
            case {"Filter": {"input": kept, "by": condition}}:
                return trees.tree_of(pl.when(trees.expression(condition)).then(trees.expression(kept)))
        return values

    def _type_of(self, values: Tree) -> pl.DataType:
        match values:
            case {"Column": name}:
                return self.schema[name]
        serialized = trees.expression(self._unfiltered(values)).meta.serialize()
        if serialized not in self._types:
            self._types[serialized] = self._checked_type(values)
        return self._types[serialized]

    def _checked_type(self, values: Tree) -> pl.DataType:
        formula = formula_of(self._unfiltered(values))
        try:
            (dtype,) = formula.output(self.schema).values()
        except CascadeError:  # It is not row-wise.
            raise _UnsupportedError from None
        if not formula.reads or formula.calls_python or not formula.is_bounded:
            raise _UnsupportedError
        return dtype


def _is_signed_or_narrow(dtype: pl.DataType) -> bool:
    """Returns whether a lane reads the type's values as the integers that they are."""
    return dtype == pl.Boolean or (dtype.is_integer() and dtype not in (pl.UInt64, pl.UInt128))
