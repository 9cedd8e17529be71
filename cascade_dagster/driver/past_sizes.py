"""The rows that earlier runs counted after each pipe stage, for the planner to use where it could only guess."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Meter, Tag
from cascade_dagster.physical.statistics import Statistics

_COMPARABLE = 2  # times more or fewer source rows; beyond that, the count of a grouping would not scale with them


@dataclass
class PastSizes:
    """By the digest of a node's logic: the rows of the sources below it, and its own."""

    earlier: Mapping[str, tuple[float, int]]
    counted: dict[str, tuple[float, int]] = field(default_factory=dict)

    def expected(self, logic: Mapping[Node, str], known: Statistics) -> dict[Node, float]:
        found = {}
        for node, now in _source_rows(logic, known).items() if self.earlier else ():
            then, rows = self.earlier.get(logic[node], (0, 0))
            if then and 1 / _COMPARABLE <= now / then <= _COMPARABLE:
                found[node] = rows * now / then
        return found

    def count(
        self, logic: Mapping[Node, str], known: Statistics, guessed: Mapping[Node, Tag], meters: Mapping[Tag, Meter]
    ) -> None:
        below = _source_rows(logic, known)
        self.counted |= {
            logic[node]: (below[node], meters[tag].rows_out) for node, tag in guessed.items() if tag in meters
        }


def _source_rows(inputs_first: Mapping[Node, str], known: Statistics) -> dict[Node, float]:
    rows: dict[Node, float] = {}
    for node in inputs_first:
        rows[node] = sum(rows[child] for child in node.inputs) if node.inputs else known.sources[node].size.rows
    return rows
