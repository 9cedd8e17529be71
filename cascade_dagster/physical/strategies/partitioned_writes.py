"""Brings the rows of each of a partitioned output's files into one task, so that there is about one for each value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from cascade_dagster.columns.keys import Keys, columns_of
from cascade_dagster.common.errors import Origin
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.scan.reading import Gather, Read
from cascade_dagster.operators.tasks import Operator, Part, substituted
from cascade_dagster.operators.write.partitioned import MAX_FILE_BYTES
from cascade_dagster.physical.builder import Builder, SubPlan
from cascade_dagster.physical.nodes import Exchange

_MAX_GATHERED_BYTES = 4 * SMALL  # They are made one after another, to keep their order.


def clustered(builder: Builder, origin: Origin, rows: SubPlan, keys: Keys) -> SubPlan:
    """Returns the rows with equal keys in one task, or in very few. Rows with equal keys keep their order."""
    is_sorted_by_keys = set(columns_of(rows.order[: len(keys)])) == set(keys)
    if is_sorted_by_keys or builder.partitioned_on(origin, rows, keys) is not None:
        return rows
    first_parts = builder.files_kept_apart(rows)
    if len(first_parts) > 1 and _files_have_keys_of_their_own(builder, origin, rows, keys, first_parts):
        builder.note(origin, "no shuffle", "each source file seems to have partitions of its own")
        return rows

    if rows.tasks != 1:
        rows = builder.sized(origin, rows)
    is_small = rows.can_run_again and rows.size.bytes < _MAX_GATHERED_BYTES and builder.may_gather(rows.size)
    if rows.tasks == 1 or is_small:
        # Without this, even one task would be cut into one for each source file.
        gather = Gather(tag=builder.tag(origin, Role.GATHER), schema=rows.schema, threads=1)
        return replace(rows.then(gather), tasks=1)
    shuffled = builder.exchange(origin, rows, keys)
    assert isinstance(shuffled.operator, Exchange)
    return replace(shuffled, operator=replace(shuffled.operator, max_task_bytes=MAX_FILE_BYTES))


def _files_have_keys_of_their_own(
    builder: Builder, origin: Origin, rows: SubPlan, keys: Keys, first_parts: Sequence[Part]
) -> bool:
    """Compares the first rows of a few files, two of them neighbours. One file a day, partitioned by day, passes.

    Then writing each file's rows apart costs no further files, and a change to one rewrites only its partitions.
    """
    # A sample's trapped lines are dropped with its report, so it may read a source that has a trap.
    if not all(operator.is_repeatable or isinstance(operator, Read) for operator in rows.operator.tree()):
        return True
    middle = len(first_parts) // 2
    distinct_keys = []
    for position in sorted({0, middle - 1, middle}):
        one_part = replace(rows, operator=_only(rows.operator, first_parts[position]), can_run_again=True)
        sample = builder.sample(origin, one_part, keys, places=1, keeps_keys=True)
        if sample and not sample.keys.is_empty():
            distinct_keys.append(sample.keys.unique())
    return len(distinct_keys) > 1 and not pl.concat(distinct_keys).is_duplicated().any()


def _only(pipeline: Operator, wanted: Part) -> Operator:
    def narrowed(operator: Operator) -> Operator | None:
        if not isinstance(operator, Read):
            return None
        return replace(operator, parts=tuple(part for part in operator.parts if part is wanted))

    return substituted(pipeline, narrowed)
