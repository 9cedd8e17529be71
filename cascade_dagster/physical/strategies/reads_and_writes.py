"""Plans the two ends of a query: reading its sources, and writing its roots."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import polars as pl

from cascade_dagster.columns.keys import Keys
from cascade_dagster.connectors.partitioned import COMPUTED_KEY, PartitioningWriter
from cascade_dagster.connectors.sources import Split
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.scan.reading import Read, ReadFiles
from cascade_dagster.operators.write.partitioned import AddComputedKey, WritePartitioned
from cascade_dagster.operators.write.traps import ObjectsAsText
from cascade_dagster.operators.write.writing import WriteBlocks, WriteOutput
from cascade_dagster.physical.builder import SPREAD_ROWS, Builder, SubPlan
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.nodes import ReadStage
from cascade_dagster.physical.query import Target
from cascade_dagster.physical.stages import Stage, StageKind
from cascade_dagster.physical.strategies.partitioned_writes import clustered


def plan_source(builder: Builder, node: n.Node) -> SubPlan:
    source = builder.statistics.sources[node]
    rows = _scan(builder, node) if isinstance(node, n.Scan) else _table_or_blocks(builder, node)
    return replace(
        rows, has_reliable_size=source.has_reliable_size, can_run_again=rows.can_run_again and source.can_sample
    )


def _table_or_blocks(builder: Builder, node: n.Node) -> SubPlan:
    source, is_table = builder.statistics.sources[node], isinstance(node, n.TableSource)
    tag = builder.tag(node.origin, node.role if isinstance(node, n.StoredSource) else node.origin.kind)
    min_tasks = builder.budget.slots if is_table and source.size.rows >= SPREAD_ROWS else 1
    is_source = isinstance(node, n.TableSource) and node.counts_as_source
    read = Read(tag=tag, schema=node.schema, parts=tuple(source.parts), is_source=is_source)
    return builder.reading(read, source.size, max(builder.task_count(source.size), min_tasks))


def _scan(builder: Builder, node: n.Scan) -> SubPlan:
    source, snapshot = builder.statistics.sources[node], node.snapshot
    if source.skipped_rows:
        reason = "their folders or row groups cannot match the filter"
        builder.note(node.origin, f"skips {source.skipped_rows:,} rows", reason)
    for name in node.columns:
        if name in snapshot.partly_absent:
            builder.note(node.origin, f"fills {name!r} with nulls", f"it is missing in {snapshot.partly_absent[name]}")
    splits = cast(tuple[Split, ...], tuple(source.parts))
    read = ReadFiles(
        tag=builder.tag(node.origin, node.origin.kind),
        schema=node.schema,
        parts=splits,
        is_source=node.counts_as_source,
        trap=node.trap,
        may_hold_pickles=snapshot.may_hold_pickles,
        uses_kernels=builder.uses_kernels(source.size.rows),
    )
    buckets = snapshot.buckets
    if buckets and buckets.column in node.columns and "buckets" not in builder.disabled:
        rows = builder.reading(read, source.size, buckets.count, by_bucket=True)
        return replace(rows, partitioning=Partitioning.of_buckets(buckets, splits))
    tasks = min(builder.task_count(source.size), len(splits) or 1)
    return builder.reading(read, source.size, tasks, bounds=source.bounds)


def plan_write(builder: Builder, rows: SubPlan, target: Target) -> list[Stage]:
    """Returns the stages that write the rows to the target."""
    if target.to_blocks:
        return [_write_blocks(builder, rows, target)]
    origin, budget = target.origin, builder.budget
    if target.as_text:
        schema = rows.schema | dict.fromkeys(target.as_text, pl.String())
        rows = rows.then(ObjectsAsText(tag=builder.tag(origin, "repr"), schema=schema, columns=target.as_text))
    if target.writer and target.writer.is_serial and rows.tasks != 1:
        # The rows are still made in parallel, and only then written in order.
        rows = builder.in_one_task(origin, builder.stored(origin, rows), in_order=True)
    schema, keys = rows.schema, _file_keys(rows, target)
    if COMPUTED_KEY in keys:
        assert isinstance(target.writer, PartitioningWriter)
        with_key = schema | {COMPUTED_KEY: pl.UInt64()}
        rows = rows.then(AddComputedKey(tag=builder.tag(origin, "partition"), schema=with_key, writer=target.writer))
    if keys:
        rows = clustered(builder, origin, rows, keys)
    write = partial(WritePartitioned, keys=keys) if keys else WriteOutput
    writer = write(
        tag=builder.tag(origin, "write"),
        schema=schema,
        inputs=(rows.operator,),
        threads=max(1, budget.slots // (rows.tasks or budget.slots)) if budget.is_one_machine else 1,
        writer=target.writer,
        hashes_rows=target.hashes_rows,
        allows_pickles=target.allows_pickles,
        even_if_empty=rows.tasks == 1,
    )
    stage = builder.graph.add(StageKind.WRITE, writer, order=rows.order)
    measured = builder.measured(stage)
    if not measured or measured.size.rows or writer.even_if_empty:
        return [stage]
    # No task had a row to write, but readers need a file with the schema.
    empty_writer = replace(writer, inputs=(Read(tag=writer.tag, schema=schema),), even_if_empty=True)
    return [stage, builder.graph.add(StageKind.WRITE, empty_writer)]


def _file_keys(rows: SubPlan, target: Target) -> Keys:
    """A table's partition column that the rows lack is null in all of them."""
    keys: Keys = target.writer.file_keys if isinstance(target.writer, PartitioningWriter) else target.partition_by
    return tuple(key for key in keys if key in rows.schema or key == COMPUTED_KEY)


def _write_blocks(builder: Builder, rows: SubPlan, target: Target) -> Stage:
    read = rows.operator.inputs[0] if rows.is_stored else None
    if isinstance(read, ReadStage):  # An earlier stage has written just these rows to blocks.
        return next(stage for stage in builder.graph.stages if stage.id == read.source)
    writer = WriteBlocks(tag=builder.tag(target.origin, Role.CACHE), schema=rows.schema, inputs=(rows.operator,))
    return builder.graph.add(StageKind.STORE, writer, order=rows.order)
