"""An op's physical stages as text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from cascade_dagster.logical.descriptions import counted
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical.nodes import Planned
from cascade_dagster.physical.stages import Stage
from cascade_dagster.reporting.metrics import ShuffleMetrics
from cascade_dagster.reporting.op_plans import OpPlan


def lines_of(run: OpPlan) -> Iterator[str]:
    measured = {shuffle.tag: shuffle for shuffle in run.metrics.by_shuffle}
    stage_numbers, shuffle_numbers = count(1), count(1)
    for plan in run.physical:
        numbers = {stage.id: next(stage_numbers) for stage in plan.stages}
        for stage in plan.stages:
            after = f", after {', '.join(str(numbers[source]) for source in stage.inputs)}" if stage.inputs else ""
            order = f", in order of {', '.join(key.column for key in stage.order)}" if stage.order else ""
            yield f"stage {numbers[stage.id]} ({stage.kind}{after}{order})"
            yield from (f"  {_in_running_order(pipeline)}" for pipeline in stage.pipelines)
            if stage.shuffle:
                yield from _shuffle(stage, next(shuffle_numbers), measured.get(stage.pipelines[0].tag))


def _shuffle(stage: Stage, planned_number: int, measured: ShuffleMetrics | None) -> Iterator[str]:
    shuffle = stage.shuffle
    assert shuffle is not None
    number = measured.number if measured else planned_number
    inputs = counted(len(stage.pipelines), "input")
    partitions = counted(shuffle.partitions, "partition")
    serves = ", ".join(origin.label for origin in shuffle.serves)
    collapsed = " as one MultiGroupBy" if len(shuffle.serves) > 1 else ""
    yield f"  shuffle {number}: {inputs} on {shuffle} into {partitions}, for {serves}{collapsed}"
    for key in measured.hot_keys if measured else ():
        yield f"  hot key {key.key or '(not shown)'}: {key.rows:,} rows, {key.treatment}"


def _in_running_order(operator: Operator) -> str:
    """Returns a pipeline as one line."""
    inputs = list(map(_in_running_order, operator.inputs))
    below = f"({' + '.join(inputs)})" if len(inputs) > 1 else "".join(inputs)
    return below if isinstance(operator, Planned) else " > ".join(filter(None, [below, operator.tag.label]))
