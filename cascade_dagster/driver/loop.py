"""The driver's loop: plan, run the next stage, record what it measured, and plan again. Nothing else starts a task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from cascade_dagster.driver.results import StageStore
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.stage_tasks import TaskMaker
from cascade_dagster.logical.graph import Roots
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import Target, plan
from cascade_dagster.physical.stages import Kind, PhysicalPlan, Stage
from cascade_dagster.physical.statistics import Statistics

_MANY_STAGES = 12  # from here on, planning again after each tiny stage would take longer than running it


def only_samples_sources(stage: Stage) -> bool:
    return stage.kind is Kind.SAMPLE and not stage.inputs


@dataclass
class Loop:
    options: Options
    store: StageStore
    scheduler: Scheduler
    next_tag: int = 1

    def run(
        self,
        roots: Roots,
        targets: Mapping[str, Target],
        statistics: Statistics,
        only: Callable[[Stage], bool] | None = None,
    ) -> PhysicalPlan:
        """Runs all the stages, or `only` some, and gives the plan as it stood in the end."""
        statistics, finished = replace(statistics, stages=self.store.measured), self.store.results
        while True:
            current = plan(roots, targets, statistics, self.options, self.next_tag)
            for number, stage in enumerate(current.stages, 1):
                if stage.digest not in finished and (only is None or only(stage)):
                    self._run(stage, f"stage {number} of {len(current.stages)}, {stage.label}")
                    if self.store.is_news(stage, ignores_trifles=len(current.stages) > _MANY_STAGES):
                        break
            else:
                self.next_tag = current.next_tag
                return current

    def _run(self, stage: Stage, name: str) -> None:
        maker = TaskMaker(self.store.results, self.options.budget, self.scheduler.context.show_keys)
        with stage.origin.blame():
            tasks, is_sample = list(map(maker.tasks, stage.pipelines)), stage.kind is Kind.SAMPLE
            reports = iter(self.scheduler.run(name, [task for own in tasks for task in own], counts=not is_sample))
            source_rows = maker.source_rows(stage.pipelines[0]) if is_sample else 0
            self.store.record(stage, [list(islice(reports, len(own))) for own in tasks], source_rows)
