"""A stream: a stage's rows as tasks that have not run yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cascade_dagster.frames import Batches, Schema, Size
from cascade_dagster.logical.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.physical.distribution import Partitioning

SPREAD_ROWS = 2000
"""From here on, a Python stage is worth spreading over the workers."""


@dataclass(frozen=True)
class Stream:
    """The tasks' rows, in order, are the stage's. `size` is an estimate, and a mere guess unless `is_sized`.

    While the shuffle that it reads has not run, a stream is one template task, with `Exchange` leaves.
    """

    tasks: tuple[Operator, ...]
    size: Size
    is_sized: bool = False
    partitioning: Partitioning | None = None
    is_pending: bool = False
    depth: int = 1

    @property
    def schema(self) -> Schema:
        return self.tasks[0].schema

    def then(
        self,
        operator: Callable[[Operator], Operator],
        size: Size | None = None,
        partitioning: Partitioning | None = None,
    ) -> Stream:
        """Each task with one more operator. Giving a `size` says that the number of rows may change."""
        tasks = tuple(map(operator, self.tasks))
        sized = self.is_sized and size is None
        return Stream(tasks, size or self.size, sized, partitioning, self.is_pending, self.depth + 1)

    def everywhere(self, test: Callable[[Operator], bool]) -> bool:
        return all(test(operator) for task in self.tasks for operator in task.tree())

    @property
    def calls_python(self) -> bool:
        return not self.everywhere(lambda operator: not operator.calls_python)

    @property
    def can_run_again(self) -> bool:
        """Whether it only reads files and transforms their rows, so that running part of it does no harm."""
        return self.everywhere(
            lambda operator: (
                operator.shuffle is None and operator.is_repeatable
                if isinstance(operator, Read)
                else operator.is_row_wise and operator.is_repeatable
            )
        )

    @property
    def stored_reads(self) -> list[Read] | None:
        """Its tasks, if they do nothing but read rows that are in memory or in scratch files."""
        reads = [task for task in self.tasks if type(task) is Read and task.shuffle is None]
        return reads if len(reads) == len(self.tasks) else None


@node
class Exchange(Operator):
    """In a template, stands for one partition of `source`, routed by `keys`."""

    source: Stream
    keys: Keys

    def batches(self, task: Task) -> Batches:
        raise AssertionError("a template is filled in before it runs")


def substituted(tree: Operator, replacement: Callable[[Operator], Operator | None]) -> Operator:
    """The tree with the outermost operators replaced for which there is a replacement."""
    found = replacement(tree)
    if found is not None or not tree.inputs:
        return found or tree
    return replace(tree, inputs=tuple(substituted(child, replacement) for child in tree.inputs))
