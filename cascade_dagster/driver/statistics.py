"""What is known of an op's sources before any task runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import Size, slices
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.graph import Roots, inputs_first
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.operators.tasks import Part
from cascade_dagster.physical.builder import SPREAD_ROWS
from cascade_dagster.physical.statistics import SourceStatistics, Statistics
from cascade_dagster.storage.base import Comparison


def gather(
    roots: Roots, stored: Mapping[n.Node, Sequence[Part]], budget: Budget, digests: Mapping[n.Node, str]
) -> Statistics:
    """`stored` has the blocks of key sets, traps and kept results."""
    sources: dict[n.Node, SourceStatistics] = {}
    for node in inputs_first(roots.values()):
        with node.origin.blame():
            if isinstance(node, n.Scan):
                sources[node] = _scan(node, budget)
            elif isinstance(node, n.TableSource):
                sources[node] = _table(node, budget)
            elif node in stored:
                sources[node] = SourceStatistics(stored[node], sum((part.size for part in stored[node]), Size()))
    return Statistics(sources, digests)


def _table(node: n.TableSource, budget: Budget) -> SourceStatistics:
    size = Size.of(node.frame)
    limit = min(budget.batch_bytes, size.bytes / (2 * budget.slots) if size.rows >= SPREAD_ROWS else size.bytes)
    parts = list(map(InMemory, slices(node.frame, limit)))
    return SourceStatistics(parts, node.stands_for or size, is_sized=not node.stands_for)


def _scan(node: n.Scan, budget: Budget) -> SourceStatistics:
    may_match = partial(_may_match, node.hints) if node.hints else None
    snapshot = node.snapshot
    if snapshot.is_read_once:
        snapshot = snapshot.where([Comparison(*each) for hint in node.hints for each in hint.comparisons()])
    splits, skipped = snapshot.splits(node.columns, budget.batch_bytes, may_match)
    # Footers do not show how long repeated text is, so only other columns count as sized.
    is_sized = all(dtype.is_numeric() or dtype.is_temporal() for dtype in node.schema.values())
    size, can_scan = sum((split.size for split in splits), Size()), all(split.can_scan for split in splits)
    bounds = cache(partial(node.snapshot.bounds, splits))
    return SourceStatistics(splits, size, is_sized, skipped, can_scan and not node.observes_rows, bounds)


def _may_match(hints: Sequence[Formula], known: pl.DataFrame, kind: str) -> pl.Series:
    """`known` has folders' values, or row groups' bounds. A hint that cannot be judged by them rules nothing out."""

    def bound(end: str, name: str) -> pl.Expr:
        return pl.col(name).struct.field(end) if name in known else pl.lit(None)

    possible = pl.repeat(True, known.height, eager=True)
    for hint in hints:
        with suppress(*LIBRARY_ERRORS):
            if kind == "bounds":
                test = hint.may_hold(partial(bound, "low"), partial(bound, "high")).fill_null(True)
            elif hint.reads <= set(known.columns):
                test = hint.expr.fill_null(False)
            else:
                continue
            possible &= known.with_columns(test.alias(""))[""]
    return possible
