"""What is known of an op's sources before any task runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import polars as pl

from cascade_dagster.columns.frames import MIB, Size, slices
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.connectors.sources import Comparison
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.physical.builder import SPREAD_ROWS
from cascade_dagster.physical.query import Query
from cascade_dagster.physical.statistics import SourceStatistics, Statistics
from cascade_dagster.shuffle.blocks import Blocks

_MAX_PART_BYTES = 16 * MIB


def gather(query: Query, budget: Budget) -> Statistics:
    sources: dict[n.Node, SourceStatistics] = {}
    for node in inputs_first(query.roots.values()):
        if not isinstance(node, n.BoundSource):
            continue
        with node.origin.blame():
            known = replace(_of_source(node, budget), by_file=node in query.by_file)
        if node.pending is not None:
            known = replace(known, size=known.size + node.pending, has_reliable_size=False, can_sample=False)
        sources[node] = known
    return Statistics(sources)


def _of_source(node: n.BoundSource, budget: Budget) -> SourceStatistics:
    match node:
        case n.Scan():
            return _scan(node, budget)
        case n.TableSource():
            return _table(node, budget)
        case n.StoredSource():
            return _stored(node)
    raise AssertionError(f"{type(node).__name__} has no statistics")


def _table(node: n.TableSource, budget: Budget) -> SourceStatistics:
    size = Size.of(node.frame)
    limit = min(budget.batch_bytes, size.bytes / (2 * budget.slots) if size.rows >= SPREAD_ROWS else size.bytes)
    parts = list(map(InMemory, slices(node.frame, limit)))
    return SourceStatistics(parts, [None] * len(parts), size)


def _stored(node: n.StoredSource) -> SourceStatistics:
    parts: list[Blocks] = []
    identities: list[str] = []
    for identity, blocks in node.blocks.items():
        size = blocks.size
        shares = blocks.divided(1 + int(size.bytes // _MAX_PART_BYTES)) if size.bytes > _MAX_PART_BYTES else [blocks]
        if size.rows:
            parts += shares
            identities += [identity] * len(shares)
    return SourceStatistics(parts, identities, sum((part.size for part in parts), Size()))


def _scan(node: n.Scan, budget: Budget) -> SourceStatistics:
    may_match = partial(may_meet_hints, node.hints) if node.hints else None
    snapshot = node.snapshot
    if snapshot.is_read_once:
        comparisons = chain.from_iterable(hint.comparisons() for hint in node.hints)
        snapshot = snapshot.where([Comparison(*comparison) for comparison in comparisons])
    splits, skipped = snapshot.splits(node.columns, budget.batch_bytes, may_match)
    snapshot.check_fits(splits, budget.per_task(max(len(splits), 1)))
    # Footers do not show how long repeated text is, so only other columns count as sized.
    has_reliable_size = all(dtype.is_numeric() or dtype.is_temporal() for dtype in node.schema.values())
    size = sum((split.size for split in splits), Size())
    bounds = cache(partial(node.snapshot.bounds, splits))
    return SourceStatistics(
        parts=splits,
        file_identities=[split.file_identity for split in splits],
        size=size,
        has_reliable_size=has_reliable_size,
        skipped_rows=skipped,
        bounds=bounds,
        can_sample=not snapshot.is_read_once,
    )


def may_meet_hints(hints: Sequence[Formula], known: pl.DataFrame, kind: str) -> pl.Series:
    """Returns whether each row of `known`, a folder's values or a row group's bounds, may meet all the hints.

    A hint that cannot be judged by them rules nothing out.
    """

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
