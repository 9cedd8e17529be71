"""Estimates the rows of any node, and the distinct values of its columns, from those of the sources."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.sources import Distinct, SourceEstimates
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first

MIN_ROWS_TO_SAMPLE = 100_000
"""No file is read for an estimate unless the choice concerns a source with so many rows."""

_GUESSED_SELECTIVITY = 0.25


class Estimate(NamedTuple):
    rows: float
    unfiltered_rows: float
    """The rows of its largest table, before any filter or join has removed some."""


def joined(left: Estimate, right: Estimate, key_values: Sequence[tuple[float, float]]) -> Estimate:
    """Returns the estimate for an inner join. `key_values` has each key's distinct values in the unfiltered sides.

    Each key of the side with fewer is taken to be in the other side, and filters are taken to be independent.
    """
    domains = [
        max(min(in_left, in_right), min(in_left, left.rows), min(in_right, right.rows), 1)
        for in_left, in_right in key_values
    ]
    # The parts of a composite key are seldom independent: together they tend to identify a row of the smaller table.
    combinations = min(math.prod(domains), left.unfiltered_rows, right.unfiltered_rows)
    rows = left.rows * right.rows / max(combinations, *domains, 1)
    return Estimate(max(rows, 1), max(left.unfiltered_rows, right.unfiltered_rows))


class RowEstimates:
    """Estimates for the nodes of one op. They are made only when asked for, and each only once."""

    def __init__(self) -> None:
        self._sources: dict[n.Node, SourceEstimates] = {}
        self._estimates: dict[n.Node, Estimate] = {}
        self._largest_source_rows: dict[n.Node, float] = {}
        self._may_read = False

    def largest_source_rows(self, top: n.Node) -> float:
        """Reads no rows. Once it has met a large source, later estimates may sample files."""
        known = self._largest_source_rows
        for node in inputs_first([top], stop=known.__contains__):
            if node not in known:
                known[node] = max(known[child] for child in node.inputs) if node.inputs else self._source(node).rows
        self._may_read |= known[top] >= MIN_ROWS_TO_SAMPLE
        return known[top]

    def of(self, top: n.Node) -> Estimate:
        for node in inputs_first([top], stop=self._estimates.__contains__):
            if node not in self._estimates:
                rows, unfiltered_rows = self._estimate(node, [self._estimates[child] for child in node.inputs])
                self._estimates[node] = Estimate(max(rows, 1), max(rows, unfiltered_rows, 1))
        return self._estimates[top]

    def key_values(self, columns: Sequence[tuple[n.Node, str]]) -> list[float]:
        """Returns the distinct values of each of the columns that a join equates.

        One of which only an upper bound is known is taken to refer to the rows of the smaller tables.
        """
        counts = [(self._distinct(node, name), self.of(node).unfiltered_rows) for node, name in columns]
        values = []
        for distinct, rows in counts:
            referred_to = [other.values for other, other_rows in counts if other_rows < rows and not distinct.is_close]
            values.append(min(distinct.values, max(referred_to, default=math.inf)))
        return values

    def groups(self, rows: n.Node, keys: Sequence[str]) -> float:
        return min(self.of(rows).rows, math.prod(self._distinct(rows, key).values for key in keys))

    def of_join(self, join: n.Join) -> Estimate:
        """Returns the estimate for the pairs of rows with equal keys, whatever the kind of join."""
        left, right = join.inputs
        key_values = []
        for left_key, right_key in zip(*join.keys, strict=True):
            in_left, in_right = self.key_values([(left, left_key), (right, right_key)])
            key_values.append((in_left, in_right))
        return joined(self.of(left), self.of(right), key_values)

    def _source(self, source: n.Node) -> SourceEstimates:
        if source not in self._sources:
            self._sources[source] = SourceEstimates(source)
        return self._sources[source]

    def _estimate(self, node: n.Node, inputs: Sequence[Estimate]) -> Estimate:
        if not inputs:
            return Estimate(self._source(node).rows, self._source(node).rows)
        first = inputs[0]
        match node:
            case n.Filter():
                return first._replace(rows=first.rows * self._selectivity(node))
            case n.Join() if node.nearest or node.how == "anti" or node.needs_bounds:
                return first
            case n.Join(how="semi"):
                return first._replace(rows=min(first.rows, self.of_join(node).rows))
            case n.Join():
                pairs = self.of_join(node)
                kept = [side.rows for side, is_kept in zip(inputs, node.keeps_unmatched, strict=True) if is_kept]
                return pairs._replace(rows=max([pairs.rows, *kept]))
            case n.Aggregate() | n.Unique():
                combinations = math.prod(self._distinct(node.inputs[0], key).values for key in node.keys)
                return Estimate(min(first.rows, combinations), min(first.unfiltered_rows, combinations))
            case n.Limit(rows=limit) | n.Sort(limit=int(limit)):
                return first._replace(rows=min(first.rows, limit))
        return Estimate(sum(side.rows for side in inputs), sum(side.unfiltered_rows for side in inputs))

    def _selectivity(self, stage: n.Filter) -> float:
        """Tries the condition on a sample of the source, if only filters and projections lie between."""
        condition: Formula = stage.condition
        node = stage.inputs[0]
        if not condition.is_movable or condition.is_volatile:
            return _GUESSED_SELECTIVITY
        while isinstance(node, n.Filter | n.Projection) and (routes := node.filter_routes(condition.reads)):
            if routes[0].columns is not None:
                condition = condition.substituted(routes[0].columns)
            node = node.inputs[0]
        measured = None if node.inputs else self._source(node).selectivity(condition, may_read=self._may_read)
        return _GUESSED_SELECTIVITY if measured is None else measured

    def _distinct(self, top: n.Node, column: str) -> Distinct:
        """Follows the column to its source. One that is computed from another has at most as many values."""
        most = self.of(top).unfiltered_rows
        node, is_computed = top, False
        while node.inputs:
            origin = node.source_of(column)
            is_single = len(origin.input_columns) == 1 and isinstance(node, n.Projection)
            if not origin.input_columns or (origin.is_computed and not is_single):
                is_constant = not origin.input_columns and isinstance(node, n.Projection)
                return Distinct(1 if is_constant else most, is_close=False)
            is_computed |= origin.is_computed
            side, column = origin.input_columns[0]
            node = node.inputs[side]
        distinct = self._source(node).distinct(column, may_read=self._may_read)
        return Distinct(max(min(distinct.values, most), 1), distinct.is_close and not is_computed)
