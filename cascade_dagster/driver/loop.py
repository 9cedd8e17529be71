"""The driver's loop: plan, run the next stage, record what it measured, and plan again. Nothing else starts a task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from cascade_dagster.driver.journal import Journal
from cascade_dagster.driver.results import StageStore
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.stage_tasks import Owners, SourceFile, TaskMaker
from cascade_dagster.logical.graph import Roots
from cascade_dagster.operators.meters import Report
from cascade_dagster.operators.rowwise import ExpectationError
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import Target, plan
from cascade_dagster.physical.stages import Kind, PhysicalPlan, Stage
from cascade_dagster.physical.statistics import Statistics

_MANY_STAGES = 12  # from here on, planning again after each tiny stage would take longer than running it


def only_samples_sources(stage: Stage) -> bool:
    return stage.kind is Kind.SAMPLE and not stage.inputs


@dataclass(frozen=True)
class Finished:
    """The `reports` of a root's tasks, and of the `last` ones. If those went by file, `units` has each one's files."""

    reports: Sequence[Report]
    last: Sequence[Report]
    units: Sequence[tuple[SourceFile, ...]] | None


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
        journal: Journal | None = None,
        *,
        only: Callable[[Stage], bool] | None = None,
        owners: Owners | None = None,
    ) -> PhysicalPlan:
        """Runs all the stages, or `only` some, and gives the plan as it stood in the end.

        A last stage that reads only parts with `owners` gets tasks of their own for their files.
        """
        statistics, finished, first_tag = (
            replace(statistics, stages=self.store.measured),
            self.store.results,
            self.next_tag,
        )
        earlier = len(finished)  # an op that reuses results is several plans
        while True:
            current = plan(roots, targets, statistics, self.options, first_tag)
            self.next_tag, last = current.next_tag, [stage for own in current.writes.values() for stage in own]
            for number, stage in enumerate(current.stages, 1):
                if stage.digest not in finished and (only is None or only(stage)):
                    name = f"stage {earlier + number} of {earlier + len(current.stages)} ({stage.label})"
                    self._run(stage, name, journal, owners if stage in last else None)
                    is_news = self.store.is_news(stage, ignores_trifles=len(current.stages) > _MANY_STAGES)
                    if is_news and not (stage in last and stage.kind is Kind.STORE):
                        break
            else:
                return current

    def _run(self, stage: Stage, name: str, journal: Journal | None, owners: Owners | None) -> None:
        maker = TaskMaker(self.store.results, self.options.budget, self.scheduler.context.show_keys)
        with stage.origin.blame():
            by_file = maker.by_file(stage.pipelines[0], owners) if owners else None
            tasks = [[task for task, _ in by_file]] if by_file else list(map(maker.tasks, stage.pipelines))
            is_sample = stage.kind is Kind.SAMPLE
            operators = [task for own in tasks for task in own]
            try:
                reports = iter(self.scheduler.run(name, stage, operators, journal))
            except ExpectationError as error:
                self.scheduler.count_failures(error, stage, operators)
                raise
            source_rows = maker.source_rows(stage.pipelines[0]) if is_sample else 0
            units = [files for _, files in by_file or ()]
            self.store.record(stage, [list(islice(reports, len(own))) for own in tasks], source_rows, units or None)
