"""After a run has met a damaged file of an earlier run, finds all the others, so that it starts again only once."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cascade_dagster.columns.frames import Batches
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.driver.driver import Driver
from cascade_dagster.driver.scheduler import TaskSet
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.shuffle.blocks import Blocks


@node
class _CheckBlocks(Operator):
    """Reads every block, and reports the paths of the parts in which one is damaged or missing."""

    parts: Sequence[Blocks]

    @property
    def is_repeatable(self) -> bool:
        return True

    def batches(self, task: Task) -> Batches:
        task.report.records = [path for blocks in self.parts if not blocks.is_intact() for path in blocks.paths]
        yield from ()


def damaged_files(error: CascadeError, suspects: Sequence[Blocks], driver: Driver) -> list[str]:
    """Nothing is read unless the error names one of the suspects' files. Then tasks do the reading, not the driver."""
    message = str(error)
    # A node's copy of a file lies in another folder, so only the name is looked for.
    if not any(os.path.basename(path) in message for blocks in suspects for path in blocks.paths):
        return []
    origin = error.origin or Origin.here("check")
    count = min(len(suspects), driver.options.budget.slots)
    tag = Tag.of_earlier_run(origin, "check")
    tasks = [_CheckBlocks(tag=tag, schema={}, parts=suspects[number::count]) for number in range(count)]
    task_set = TaskSet(lambda: "checking what earlier runs kept", origin, tasks)
    with driver.cancelling_on_error():
        driver.scheduler.add(task_set)
        driver.scheduler.wait()
    return [path for report in task_set.reports.values() for path in report.records]
