"""The driver: plans each query, runs the stages that are ready, and plans again from what they measured.

Nothing else starts a task. Any number of queries may be under way, and their stages share the budget.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.driver.scheduler import Scheduler, TaskSet
from cascade_dagster.driver.stages import results, statistics
from cascade_dagster.driver.stages.checkpoints import Checkpoints, StageCheckpoints
from cascade_dagster.driver.stages.past_sizes import PastSizes
from cascade_dagster.driver.stages.results import StageResult
from cascade_dagster.driver.stages.tasks import FilesOfParts, TaskMaker
from cascade_dagster.driver.stages.totals import Totals
from cascade_dagster.logical.nodes import Scan
from cascade_dagster.operators.aggregate.reducing import Reduce
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.operators.rowwise import Expect, ExpectationError
from cascade_dagster.operators.scan.reading import Read
from cascade_dagster.operators.tasks import RunContext, WithSideInput
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import Planner
from cascade_dagster.physical.query import FileGroup, Query, QueryResult, Written
from cascade_dagster.physical.stages import PhysicalPlan, Stage, StageKind
from cascade_dagster.physical.statistics import Measured, Statistics
from cascade_dagster.physical.strategies.aggregates import TooManyStatesError


@dataclass(eq=False)
class QueryRun:
    """A query that has been submitted. Once it has ended it has a `result`, unless its states were too many."""

    query: Query
    statistics: Statistics
    planner: Planner
    only_samples: bool
    """Whether it is only explained: just the samples of its sources run, and its result has sizes but no rows."""
    plan: PhysicalPlan = field(default_factory=lambda: PhysicalPlan([], [], {}, {}))
    result: QueryResult | None = None
    started: set[str] = field(default_factory=set)
    finished: dict[str, StageResult] = field(default_factory=dict)
    measured: dict[str, Measured] = field(default_factory=dict)
    file_groups: dict[str, Sequence[FileGroup]] = field(default_factory=dict)
    reports: list[TaskReport] = field(default_factory=list)
    needs_plan: bool = True
    stages_to_check: list[Stage] = field(default_factory=list)
    """The stages that may have become ready since the driver last checked."""

    @property
    def is_idle(self) -> bool:
        return len(self.started) == len(self.finished)

    @property
    def planned_source_rows(self) -> float:
        """The source rows that an explained query would read. Those of a query that runs are counted instead."""
        if not self.only_samples:
            return 0
        stages = (stage for stage in self.plan.stages if stage.kind is not StageKind.SAMPLE)
        reads = (operator for stage in stages for operator in stage.operators() if isinstance(operator, Read))
        scans = (node for node in self.statistics.sources if isinstance(node, Scan) and node.counts_as_source)
        pending_rows = sum(scan.pending.rows for scan in scans if scan.pending)
        return pending_rows + sum(read.size.rows for read in reads if read.is_source)

    @property
    def files_of_parts(self) -> FilesOfParts:
        files = {}
        for node, source in self.statistics.sources.items():
            if source.by_file:
                for part, identity in zip(source.parts, source.file_identities, strict=True):
                    files[id(part)] = node, identity
        return files

    def is_last(self, stage: Stage) -> bool:
        """Returns whether the stage writes one of the query's roots."""
        return any(stage in stages for stages in self.plan.writes.values())

    def is_ready(self, stage: Stage) -> bool:
        if not self.only_samples:
            return self.finished.keys() >= stage.after
        # Samples have no side effects. They go one at a time, so that each is in the latest plan.
        return stage.kind is StageKind.SAMPLE and self.is_idle and not stage.inputs and not _lacks_side_input(stage)


def _lacks_side_input(stage: Stage) -> bool:
    """Returns whether the stage joins with rows that an explained plan expects, but that nothing has made yet."""
    side_inputs = (operator.side_input for operator in stage.operators() if isinstance(operator, WithSideInput))
    return any(side_input.blocks.size.rows < side_input.size.rows for side_input in side_inputs)


@dataclass(frozen=True)
class _StageRun:
    """`task_counts` says how many of its tasks belong to each pipeline. A sample stands for `source_rows`."""

    run: QueryRun
    stage: Stage
    task_counts: Sequence[int]
    source_rows: float


@dataclass
class Driver:
    """Runs the queries of one op. With `only_samples` it explains them, unless they are submitted `in_full`."""

    options: Options
    context: RunContext
    scheduler: Scheduler
    totals: Totals
    past_sizes: PastSizes | None = None
    checkpoints: Checkpoints | None = None
    only_samples: bool = False
    runs: list[QueryRun] = field(default_factory=list)
    """Every query that it was given, in order."""
    _to_advance: dict[QueryRun, None] = field(default_factory=dict)
    _stages: dict[TaskSet, _StageRun] = field(default_factory=dict)
    _stage_count: int = 0

    def submit(self, query: Query, *, in_full: bool = False) -> QueryRun:
        known = statistics.gather(query, self.options.budget)
        if self.past_sizes:
            known = replace(known, expected_rows=self.past_sizes.expected(query.roots, known))
        planner = Planner(query, known, self.options, len(self.runs) + 1)
        run = QueryRun(query, known, planner, only_samples=self.only_samples and not in_full)
        self.runs.append(run)
        self._to_advance[run] = None
        return run

    def wait(self) -> list[QueryRun]:
        """Runs stages until some query has ended, and returns those that have."""
        while True:
            to_advance, self._to_advance = self._to_advance, {}
            if ended := [run for run in to_advance if self._advance(run)]:
                return ended
            for task_set in self.scheduler.wait():
                self._record(task_set)

    def run(self, query: Query) -> QueryResult:
        """Runs a query while no other is under way."""
        self.submit(query)
        (run,) = self.wait()
        assert run.result is not None
        return run.result

    @contextmanager
    def cancelling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            unfinished = self.scheduler.cancel()
            if isinstance(error, ExpectationError):
                self._count_failures(error, unfinished)
            raise

    def _advance(self, run: QueryRun) -> bool:
        """Starts the query's stages that are ready. Returns whether it has ended."""
        if run.needs_plan:
            try:
                run.plan = run.planner.plan(run.measured, is_whole=run.only_samples)
            except TooManyStatesError:
                return run.is_idle
            run.needs_plan = False
            run.stages_to_check = list(run.plan.stages)
        stages, run.stages_to_check = run.stages_to_check, []
        for stage in stages:
            if stage.id not in run.started and run.is_ready(stage):
                run.started.add(stage.id)
                with stage.origin.blame():
                    self._start(run, stage)
        if not run.is_idle:
            return False
        self._finish(run)
        return True

    def _start(self, run: QueryRun, stage: Stage) -> None:
        maker = TaskMaker(run.finished, self.options.budget, self.context.show_keys)
        goes_by_file = bool(run.query.by_file) and run.is_last(stage)
        by_file = None
        if goes_by_file:
            by_file = maker.by_file(stage.pipelines[0], run.files_of_parts, may_group=run.query.groups_small_files)
        if by_file:
            by_pipeline = [[task for task, _ in by_file]]
            run.file_groups[stage.id] = [group for _, group in by_file]
        else:
            by_pipeline = list(map(maker.tasks, stage.pipelines))
        tasks = list(chain.from_iterable(by_pipeline))

        self._stage_count += 1
        task_set = TaskSet(partial(self._stage_name, self._stage_count, stage), stage.origin, tasks)
        if self.checkpoints:
            saved = StageCheckpoints(self.checkpoints, run.query, stage, tasks)
            task_set.reports = saved.restore()
            task_set.on_finished_task = saved.add
        source_rows = maker.source_rows(stage.pipelines[0]) if stage.kind is StageKind.SAMPLE else 0
        self._stages[task_set] = _StageRun(run, stage, list(map(len, by_pipeline)), source_rows)
        self.scheduler.add(task_set)

    def _stage_name(self, number: int, stage: Stage) -> str:
        """It gives no total, since later queries are planned only once earlier ones have run."""
        return f"stage {number} ({stage.label})"

    def _record(self, task_set: TaskSet) -> None:
        stage_run = self._stages.pop(task_set)
        run, stage = stage_run.run, stage_run.stage
        reports = [task_set.reports[number] for number in range(len(task_set.tasks))]
        if stage.kind is StageKind.SAMPLE:
            self.totals.add_sample(task_set)
        else:
            self.totals.add(task_set)
            run.reports += reports

        remaining = iter(reports)
        by_pipeline = [list(islice(remaining, count)) for count in stage_run.task_counts]
        with stage.origin.blame():
            result = StageResult(by_pipeline[0])
            if stage.shuffle:
                number = len(self.totals.shuffles) + 1
                shuffled = results.shuffled(stage, by_pipeline, number, self.context.spill_rows)
                self.totals.shuffles.append(shuffled.metrics)
                result = replace(result, shuffled=shuffled)
            run.finished[stage.id] = result
            self._learn(run, stage, results.measure(stage, result, stage_run.source_rows))
        run.stages_to_check += run.plan.stages if run.only_samples else run.plan.stages_after.get(stage.id, ())
        self._to_advance[run] = None

    def _learn(self, run: QueryRun, stage: Stage, measured: Measured) -> None:
        """Passes a stage's measurements to the planner, and notes whether they may change the rest of the plan."""
        run.needs_plan |= not run.plan.is_whole
        run.measured[stage.id] = measured
        if stage.kind is StageKind.SHUFFLE:
            run.needs_plan |= measured.has_hot_keys
        elif stage.kind is StageKind.WRITE:
            run.needs_plan |= not measured.size.rows
        else:
            run.needs_plan |= stage.id in run.plan.stages_after

    def _finish(self, run: QueryRun) -> None:
        written = {}
        for name, stages in run.plan.writes.items():
            finished = [run.finished[stage.id] for stage in stages if not run.only_samples]
            reports = [report for result in finished for report in result.reports]
            file_groups = run.file_groups.get(stages[0].id) if len(stages) == 1 else None
            root = run.query.roots[name]
            is_reduced = isinstance(run.plan.made_by[root], Reduce)
            written[name] = Written(reports, file_groups, root.schema, run.plan.sizes[name], is_reduced)
        run.result = QueryResult(written, run.reports)
        if self.past_sizes:
            self.past_sizes.count(run.query.roots, run.statistics, run.plan.guessed, self.totals.report.meters)

    def _count_failures(self, error: ExpectationError, unfinished: Sequence[TaskSet]) -> None:
        """The first row that fails ends the run, so the rest are counted afterwards, unless that calls a function."""
        operators = chain.from_iterable(task_set.operators() for task_set in unfinished)
        failed = [
            operator for operator in operators if isinstance(operator, Expect) and operator.tag.origin == error.origin
        ]
        if not failed or any(below.calls_python for expect in failed for below in expect.tree()):
            return
        counting = [replace(expect, only_counts=True) for expect in failed]
        task_set = TaskSet(lambda: "counting the rows that fail", failed[0].tag.origin, counting)
        with suppress(CascadeError), self.cancelling_on_error():
            self.scheduler.add(task_set)
            self.scheduler.wait()
            meters = [task_set.reports[number].meters[expect.tag] for number, expect in enumerate(counting)]
            error.counted(sum(meter.failed_rows for meter in meters), sum(meter.rows_in for meter in meters))
