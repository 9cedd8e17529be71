"""An aggregate and all that leads to it, as one Polars query. It is an attempt, given up if it errs or outgrows memory.

Polars then filters as it decodes, and passes a join's keys to the other side's scan, which batch by batch it cannot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import polars as pl

from cascade_dagster.engine import cache
from cascade_dagster.engine.tasks import Operator, Task
from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import TEXT, Batches, Schema, Size, hidden, is_flat
from cascade_dagster.plan import nodes as n
from cascade_dagster.plan.graph import inputs_first
from cascade_dagster.plan.keys import canonical, equal_means_identical
from cascade_dagster.plan.nodes import node

_ROW = hidden("row")
_CHECKED_EVERY, _LONG_TEXT = 1 << 16, 256


def is_expressible(stage: n.Node) -> bool:
    """Whether Polars' own way of running the stage is known to give our rows, in memory that can be watched."""
    if stage.observes_rows or not is_flat(stage.schema) or not all(each.is_bounded for each in stage.formulas):
        return False
    match stage:
        case n.Scan():
            return stage.dataset.buckets is None and stage.dataset.lazy(stage.columns) is not None
        case n.Join():
            exact_keys = all(equal_means_identical(stage.inputs[0].schema[key]) for key in stage.keys[0])
            return stage.strategy == "auto" and stage.where is None and bool(stage.keys[0]) and exact_keys
        case n.Aggregate():
            return not any(steps.ordered for steps in stage.steps.values())
    return isinstance(stage, n.TableSource | n.Filter | n.Compute | n.Pick | n.Merge)


class _TooLargeError(Exception):
    pass


@node
class Query(Operator):
    """Its report's output is the rows, or None. It stops once the process has grown by `room`."""

    root: n.Aggregate
    room: float

    def batches(self, task: Task) -> Batches:
        def check(more_bytes: float) -> None:
            growth = cache.private_memory() - task.state.memory_at_start
            if task.state.stopped or growth + more_bytes * pl.thread_pool_size() > self.room:
                raise _TooLargeError

        def arrive(batch: pl.DataFrame) -> pl.DataFrame:
            check(Size.of(batch).bytes)
            arrivals.append(batch.height)
            return batch

        built, has_joins, arrivals = dict[n.Node, pl.LazyFrame](), set[n.Node](), list[int]()
        for stage in inputs_first([self.root]):
            inputs = [built[child] for child in stage.inputs]
            for side, child in enumerate(stage.inputs):
                if stage is self.root:
                    inputs[side] = inputs[side].map_batches(arrive, streamable=True, validate_output_schema=False)
                elif _could_grow(stage, child, child in has_joins):
                    inputs[side] = _watched(inputs[side], child.schema, check)
            built[stage] = _lazy(stage, inputs)
            if isinstance(stage, n.Join) or has_joins.intersection(stage.inputs):
                has_joins.add(stage)
        with suppress(_TooLargeError, *LIBRARY_ERRORS):
            task.report.output = built[self.root].collect(engine="streaming")
            task.meter(self).rows_in, task.meter(self).rows_out = sum(arrivals), task.report.output.height
        yield from ()


def _watched(rows: pl.LazyFrame, schema: Schema, check: Callable[[float], None]) -> pl.LazyFrame:
    """Checks now and then, and at any long text. A map would hide Polars' estimates from the joins above it.

    So it is a filter that keeps every row, held in place by the row's number.
    """

    def passes(columns: Sequence[pl.Series]) -> pl.Series:
        check(sum(float(column.cast(pl.Int64).sum()) for column in columns[1:]))
        return columns[0].is_not_null()

    lengths = [pl.col(name).cast(pl.Binary).bin.size() for name, dtype in schema.items() if dtype in TEXT]
    is_due = pl.any_horizontal(pl.col(_ROW) % _CHECKED_EVERY == 0, *(length > _LONG_TEXT for length in lengths))
    checked = pl.map_batches([_ROW, *lengths], passes, pl.Boolean, is_elementwise=True)
    return rows.with_row_index(_ROW, 1).filter(pl.when(is_due).then(checked).otherwise(True)).drop(_ROW)


def _could_grow(stage: n.Node, child: n.Node, has_joins: bool) -> bool:
    """Whether it could take more memory than its sources' sizes show: text may be repeated, and a join may multiply."""
    texts = {name for name, dtype in child.schema.items() if dtype in TEXT}
    if isinstance(stage, n.Join | n.Aggregate):
        return has_joins or bool(texts)
    only_compares = isinstance(stage, n.Filter) and (stage.lenient or stage.condition.cannot_raise(child.schema))
    return not only_compares and any(each.reads & texts and not each.column for each in stage.formulas)


def _lazy(stage: n.Node, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    match stage:
        case n.Scan():
            rows = cast(pl.LazyFrame, stage.dataset.lazy(stage.columns))
        case n.TableSource():
            rows = stage.frame.clone().lazy()
        case n.Filter():
            return inputs[0] if stage.lenient else inputs[0].filter(stage.condition.expr.cast(pl.Boolean))
        case n.Pick():
            return inputs[0].select(pl.col(source).alias(name) for name, source in stage.passes.items())
        case n.Merge():
            return pl.concat(inputs)
        case n.Compute():
            rows = inputs[0].with_columns(value.expr for value in stage.values)
        case n.Join():
            how: dict[str, object] = {"how": stage.how, "nulls_equal": stage.nulls_equal}
            how |= {} if stage.only_filters else {"coalesce": stage.coalesce}
            rows = inputs[0].join(inputs[1], left_on=stage.keys[0], right_on=stage.keys[1], **how)  # type: ignore[arg-type]
        case n.Aggregate():
            partials = [expr for steps in stage.steps.values() for expr in steps.partial]
            states = inputs[0].group_by(stage.keys).agg(partials) if stage.keys else inputs[0].select(partials)
            keys = (canonical(pl.col(key), stage.schema[key]) for key in stage.keys)
            rows = states.select(*keys, **{name: steps.finish for name, steps in stage.steps.items()})
    found = rows.collect_schema()  # a needless cast would keep filters from the scan
    return rows.select(
        pl.col(name) if found[name] == dtype else pl.col(name).cast(dtype) for name, dtype in stage.schema.items()
    )
