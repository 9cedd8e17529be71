"""An aggregate and all that leads to it, as one Polars query. It is an attempt, given up if it errs or outgrows memory.

Polars then filters as it decodes, and passes a join's keys to the other side's scan, which batch by batch it cannot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import TEXT, Batches, Schema, Size, hidden, is_flat, typical_width
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import STATE_BYTES
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.keys import canonical, equal_means_identical
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.tasks import Operator, Task

_ROW = hidden("row")
_CHECKED_EVERY, _LONG_TEXT = 1 << 16, 256


def is_expressible(stage: n.Node) -> bool:
    """Whether Polars' own way of running the stage is known to give our rows, in memory that can be watched."""
    is_bounded = all(each.is_bounded and each.longest_text < _LONG_TEXT for each in stage.formulas)
    if stage.observes_rows or not is_flat(stage.schema) or not is_bounded:
        return False
    match stage:
        case n.Compute():  # text would be built before any check could weigh it
            return _texts(stage.schema) <= stage.passes.keys()
        case n.Scan():
            return stage.snapshot.buckets is None and stage.snapshot.lazy(stage.columns) is not None
        case n.Join():
            exact_keys = all(equal_means_identical(stage.inputs[0].schema[key]) for key in stage.keys[0])
            return stage.strategy == "auto" and stage.where is None and bool(stage.keys[0]) and exact_keys
        case n.Aggregate():
            return not any(steps.ordered for steps in stage.steps.values())
    return isinstance(stage, n.TableSource | n.Filter | n.Pick | n.Merge)


def after_joins(stages: Sequence[n.Node]) -> set[n.Node]:
    """Of stages with their inputs first, the joins and all above them: no source's size bounds their rows."""
    found: set[n.Node] = set()
    for stage in stages:
        if isinstance(stage, n.Join) or found.intersection(stage.inputs):
            found.add(stage)
    return found


def added_bytes(stage: n.Node) -> int:
    """The most that the stage adds to memory for each row that reaches it. Any row may be a group of its own."""
    match stage:
        case n.Aggregate() if stage.keys:
            return STATE_BYTES * (1 + sum(len(steps.partial) for steps in stage.steps.values()))
        case n.Compute():
            return typical_width({name: dtype for name, dtype in stage.schema.items() if name not in stage.passes})
    return STATE_BYTES if isinstance(stage, n.Join) else 0


def _texts(schema: Schema) -> set[str]:
    return {name for name, dtype in schema.items() if dtype in TEXT}


class _TooLargeError(Exception):
    pass


@node
class Query(Operator):
    """Its report's output is the rows, or None. It stops once the process has grown by `room`, or is bound to."""

    root: n.Aggregate
    room: float

    def batches(self, task: Task) -> Batches:
        def check(stage: n.Node, rows: int, text_bytes: float) -> None:
            """Polars builds a join's table and an aggregate's result after the last row, so they are counted ahead."""
            ahead = rows * added_bytes(stage) if isinstance(stage, n.Join | n.Aggregate) else 0
            if task.state.stopped or max(task.memory_growth() + text_bytes * pl.thread_pool_size(), ahead) > self.room:
                raise _TooLargeError

        def arrive(batch: pl.DataFrame) -> pl.DataFrame:
            arrivals.append(batch.height)
            check(self.root, sum(arrivals), Size.of(batch).bytes)
            return batch

        stages = inputs_first([self.root])
        built, has_joins, arrivals = dict[n.Node, pl.LazyFrame](), after_joins(stages), list[int]()
        sieves = {found[0]: (stage, found[1]) for stage in stages if (found := _partly_wanted(stage))}
        for stage in stages:
            inputs = [built[child] for child in stage.inputs]
            if stage in sieves:
                join, keys = sieves[stage]
                left = join.inputs[0]
                built[left] = _watched(built[left], left.schema, partial(check, join)).cache()
                wanted = built[left].select(pl.col(theirs).alias(own) for own, theirs in keys.items())
                inputs[0] = inputs[0].join(wanted, list(keys), how="semi", nulls_equal=True)
            for side, child in enumerate(stage.inputs):
                if stage is self.root:
                    inputs[side] = inputs[side].map_batches(arrive, streamable=True, validate_output_schema=False)
                elif _needs_watching(stage, child, child in has_joins):
                    inputs[side] = _watched(inputs[side], child.schema, partial(check, stage))
            built[stage] = _lazy(stage, inputs)
        with suppress(_TooLargeError, *LIBRARY_ERRORS):
            task.report.output = built[self.root].collect(engine="streaming")
            task.meter(self).rows_in, task.meter(self).rows_out = sum(arrivals), task.report.output.height
        task.memory_growth()
        yield from ()


def _partly_wanted(join: n.Node) -> tuple[n.Node, dict[str, str]] | None:
    """An aggregate that is joined on its keys to filtered rows need only make their groups.

    Gives it, and for each of its keys the left side's.
    """
    if not isinstance(join, n.Join) or join.how in ("right", "full"):
        return None
    below, keys = join.inputs[1], dict(zip(join.keys[1], join.keys[0], strict=True))
    while isinstance(below, n.Filter) or (isinstance(below, n.Pick) and all(below.passes[key] == key for key in keys)):
        below = below.inputs[0]
    is_filtered = any(isinstance(stage, n.Filter) for stage in inputs_first(join.inputs[:1]))
    return (below, keys) if is_filtered and isinstance(below, n.Aggregate) and keys.keys() <= set(below.keys) else None


def _watched(rows: pl.LazyFrame, schema: Schema, check: Callable[[int, float], None]) -> pl.LazyFrame:
    """Checks now and then, and at any long text. A map would hide Polars' estimates from the joins above it.

    So it is a filter that keeps every row, held in place by the row's number.
    """

    def passes(columns: Sequence[pl.Series]) -> pl.Series:
        numbers, *lengths = columns
        check(cast(int, numbers.max() or 0), sum(float(each.cast(pl.Int64).sum()) for each in lengths))
        return numbers.is_not_null()

    lengths = [pl.col(name).cast(pl.Binary).bin.size() for name in _texts(schema)]
    is_due = pl.any_horizontal(pl.col(_ROW) % _CHECKED_EVERY == 0, *(length > _LONG_TEXT for length in lengths))
    checked = pl.map_batches([_ROW, *lengths], passes, pl.Boolean, is_elementwise=True)
    return rows.with_row_index(_ROW, 1).filter(pl.when(is_due).then(checked).otherwise(True)).drop(_ROW)


def _needs_watching(stage: n.Node, child: n.Node, has_joins: bool) -> bool:
    """Sources' sizes do not bound repeated text, nor a join's rows, which a filter could drop unseen for hours."""
    texts = _texts(child.schema)
    if isinstance(stage, n.Join | n.Aggregate):
        return has_joins or bool(texts)
    if isinstance(stage, n.Filter) and (stage.lenient or has_joins or stage.condition.cannot_raise(child.schema)):
        return has_joins and not stage.lenient  # otherwise it only compares
    return any(each.reads & texts and not each.column for each in stage.formulas)


def _lazy(stage: n.Node, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    match stage:
        case n.Scan():
            rows = cast(pl.LazyFrame, stage.snapshot.lazy(stage.columns))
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
            joined = inputs[0].join(inputs[1], left_on=stage.keys[0], right_on=stage.keys[1], **how)  # type: ignore[arg-type]
            return joined.select(list(stage.schema))
        case n.Aggregate():
            partials = [expr for steps in stage.steps.values() for expr in steps.partial]
            states = inputs[0].group_by(stage.keys).agg(partials) if stage.keys else inputs[0].select(partials)
            keys = (canonical(pl.col(key), stage.schema[key]) for key in stage.keys)
            rows = states.select(*keys, **{name: steps.finish for name, steps in stage.steps.items()})
    found = rows.collect_schema()  # a needless cast would keep filters from the scan
    return rows.select(
        pl.col(name) if found[name] == dtype else pl.col(name).cast(dtype) for name, dtype in stage.schema.items()
    )
