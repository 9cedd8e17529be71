"""Lowers sources: files are cut into splits, less those that the filters above rule out."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import Size, slices
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.operators.reading import ReadFiles
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.planner import Planner
from cascade_dagster.physical.streams import SPREAD_ROWS, Stream


def lower_table(planner: Planner, node: n.TableSource) -> Stream:
    size, slots = Size.of(node.frame), planner.budget.slots
    count = max(planner.task_count(size), slots if size.rows >= SPREAD_ROWS else 1)
    parts = [
        InMemory(part)
        for part in slices(
            node.frame, min(planner.budget.batch_bytes, size.bytes / (2 * count) if count > 1 else size.bytes)
        )
    ]
    stream = planner.reading(planner.stage(node.origin, node.origin.kind), node.schema, planner.dealt(parts, count))
    return replace(stream, size=node.stands_for, is_sized=False) if node.stands_for else stream


def lower_scan(planner: Planner, node: n.Scan) -> Stream:
    snapshot, stage = node.snapshot, planner.stage(node.origin, node.origin.kind)
    may_match = partial(_may_match, node.hints) if node.hints else None
    splits, skipped = snapshot.splits(node.columns, planner.budget.batch_bytes, may_match)
    if skipped:
        planner.note(node.origin, f"skips {skipped:,} rows", "their folders or row groups cannot match the filter")
        planner.scheduler.skipped_rows += skipped
    for name in (name for name in node.columns if name in snapshot.partly_absent):
        planner.note(node.origin, f"fills {name!r} with nulls", f"it is missing in {snapshot.partly_absent[name]}")
    buckets = snapshot.buckets if snapshot.buckets and snapshot.buckets.column in node.columns else None
    if buckets and "buckets" not in planner.disabled:
        groups = [tuple(split for split in splits if split.bucket == number) for number in range(buckets.count)]
        claim = Partitioning.on((buckets.column,), buckets.count)
    else:
        groups, claim = planner.dealt(splits), None
    read = partial(
        ReadFiles, stage=stage, schema=node.schema, trap=node.trap, may_hold_pickles=snapshot.may_hold_pickles
    )
    size = sum((split.size for split in splits), Size())
    # Footers do not show how long repeated text is, so only other columns count as sized.
    is_sized = all(dtype.is_numeric() or dtype.is_temporal() for dtype in node.schema.values())
    return Stream(tuple(read(parts=parts) for parts in groups), size, is_sized, claim)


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
