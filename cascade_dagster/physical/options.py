"""All that steers a plan, beside the flow and its data."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from cascade_dagster.columns.frames import Size
from cascade_dagster.operators.budget import Budget

_MAX_PYTHON_TASKS = 24
_MIN_ROWS_PER_PYTHON_TASK = 500


@dataclass(frozen=True)
class Options:
    op: str
    budget: Budget
    partitions: int | None = None
    """If it is given, every grouping shuffles, into so many partitions."""
    disabled: Collection[str] = ()
    """The names of the techniques that are switched off."""
    runs_in_caller: bool = False
    """Whether tasks run in the calling thread, and so may start no threads of their own."""
    stops_early: bool = False
    """Whether a limit may leave rows unseen by functions and expectations."""

    @property
    def saves_finished_tasks(self) -> bool:
        """Whether they are kept for a run that goes on after a failure."""
        return "reuse" not in self.disabled

    def python_tasks(self, size: Size) -> int:
        """How long a function takes is unknown, so its rows are cut into many tasks, of which a failure loses few."""
        if not self.saves_finished_tasks:
            return 0
        return int(min(_MAX_PYTHON_TASKS, size.rows // _MIN_ROWS_PER_PYTHON_TASK))
