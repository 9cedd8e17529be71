"""Runs an op's phases: hands tasks to the runner within the budget, retries lost ones, and adds up their reports."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import MIB
from cascade_dagster.operators import cache
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.meters import Report, Stage
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.tasks import Assignment, Operator, Part, RunContext, Task, run_task
from cascade_dagster.reporting.metrics import Choice, ShuffleMetrics, TaskMetrics
from cascade_dagster.reporting.progress import Progress
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Runner, WorkerLostError
from cascade_dagster.shuffle.blocks import Blocks, BlockWriter

_ATTEMPTS = 4
_TICK_SECONDS = 0.25


@dataclass
class _Attempt:
    number: int
    count: int = 1
    slots: int = 1


class Scheduler:
    """Without a runner, no task runs and every report is empty: that is how a plan is explained."""

    def __init__(
        self,
        op: str,
        context: RunContext,
        budget: Budget,
        runner: Runner | None,
        log: logging.Logger,
        progress: Progress,
    ) -> None:
        self.context, self.budget = context, budget
        self._op, self._runner, self._log, self._progress = op, runner, log, progress
        self._stage_numbers = count(1)
        self.runs_tasks = runner is not None
        self.runs_in_caller = runner is not None and runner.runs_in_caller
        self.report = Report()
        self.phases: list[str] = []
        self.tasks: list[TaskMetrics] = []
        self.shuffles: list[ShuffleMetrics] = []
        self.choices: list[Choice] = []
        self.skipped_rows = 0

    def stage(self, origin: Origin, step: str) -> Stage:
        return Stage(self._op, next(self._stage_numbers), origin, step)

    def local_task(self) -> Task:
        """For looking at a few rows in the driver. Its report is not counted."""
        return Task(Assignment(self.context, len(self.phases), 0, 4 * self.budget.batch_bytes))

    def share(self, part: Part) -> Blocks:
        """Rows where every worker can load them, so that they never travel in a task."""
        if isinstance(part, Blocks):
            return part
        with BlockWriter(f"{self.context.scratch}/{uuid.uuid4().hex}.arrows", self.budget.batch_bytes) as writer:
            for batch in part.read(self.budget.batch_bytes):
                writer.write(batch)
            return writer.finish()

    def run(self, operators: Sequence[Operator]) -> list[Report]:
        """Runs one task for each operator, and gives their reports in the same order."""
        self.phases.append(_describe(operators))
        if self._runner is None:
            return [Report() for _ in operators]
        running: dict[Any, _Attempt] = {}
        try:
            finished = self._run(self._runner, operators, running)
        except BaseException:
            cache.state_of(self.context.id).stopped = True
            self._runner.cancel(list(running))
            raise
        self._record(operators, finished)
        return [report for report, _ in finished]

    def _run(
        self, runner: Runner, operators: Sequence[Operator], running: dict[Any, _Attempt]
    ) -> list[tuple[Report, int]]:
        name, slots, total = operators[0].stage.label, self.budget.slots, len(operators)
        # The largest go first, so that no long task starts last. Tasks of about one size keep their order.
        waiting = deque(_Attempt(number) for number in sorted(range(total), key=lambda n: -_magnitude(operators[n])))
        finished: dict[int, tuple[Report, int]] = {}
        # Another machine can unpickle a task only once it has received the code.
        packer = None if runner.is_one_machine else code.Packer(workers_see_files=False)
        while waiting or running:
            while waiting and sum(each.slots for each in running.values()) + waiting[0].slots <= slots:
                attempt = waiting.popleft()
                operator = operators[attempt.number]
                hold = self.budget.hold(operator.reservations(self.budget), total)
                assignment = Assignment(self.context, len(self.phases), attempt.number, hold)
                isolated = any(each.calls_python for each in operator.tree())
                memory = int(self.budget.per_task(total) * attempt.slots)
                work = (assignment, packer.dumps(operator)[0] if packer else operator)
                running[runner.submit(run_task, work, isolated=isolated, memory=memory)] = attempt
            self._progress(name, len(finished), total)
            for handle in runner.wait(list(running), _TICK_SECONDS):
                attempt = running.pop(handle)
                try:
                    finished[attempt.number] = (runner.result(handle), attempt.count)
                except WorkerLostError as lost:
                    waiting.appendleft(self._retry(operators[attempt.number], attempt, lost))
        self._progress(name, total, total)
        return [finished[number] for number in range(total)]

    def _retry(self, operator: Operator, attempt: _Attempt, lost: WorkerLostError) -> _Attempt:
        if not lost.had_started:
            return attempt
        origin = next((each for each in operator.tree() if each.calls_python), operator).stage.origin
        if attempt.count == _ATTEMPTS:
            hint = "; it may have run out of memory" if lost.maybe_for_memory else ""
            raise origin.error(f"task {attempt.number} was lost {_ATTEMPTS} times; the last time, {lost}{hint}")
        slots = min(self.budget.slots, 2 * attempt.slots) if lost.maybe_for_memory else attempt.slots
        beside = ", with less beside it" if slots > attempt.slots else ""
        self._log.warning(f"{origin}: task {attempt.number} runs again{beside}: {lost}")
        return _Attempt(attempt.number, attempt.count + 1, slots)

    def _record(self, operators: Sequence[Operator], finished: Sequence[tuple[Report, int]]) -> None:
        phase = Report()
        for number, (operator, (report, attempts)) in enumerate(zip(operators, finished, strict=True)):
            phase.add(report)
            leaves = {each.stage for each in operator.tree() if isinstance(each, Read)}
            rows_in = sum(meter.rows_out for stage, meter in report.meters.items() if stage in leaves)
            self.tasks.append(TaskMetrics(operator.stage.label, number, rows_in, report.seconds, attempts))
            for number_read, rows in report.shuffle_rows_read.items():
                shuffle = self.shuffles[number_read - 1]
                shuffle.task_rows.append(rows)
                shuffle.task_seconds.append(report.seconds)
                shuffle.spill_bytes += sum(meter.spill_bytes for meter in report.meters.values())
        for shuffle in (self.shuffles[number - 1] for number in phase.shuffle_rows_read):
            shuffle.peak_memory_bytes = max(shuffle.peak_memory_bytes, sum(phase.memory_growth.values()))
        for stage, meter in phase.meters.items():
            if meter.spill_files:
                spilled = f"{meter.spill_rows:,} rows ({meter.spill_bytes / MIB:,.1f} MiB)"
                self._log.info(f"{stage.origin} spilled {spilled} to {meter.spill_files} files")
        self.report.add(phase)

    def check_shuffles(self) -> None:
        """Every row that a map wrote must have reached exactly one reduce task."""
        for shuffle in self.shuffles:
            read = self.report.shuffle_rows_read[shuffle.number] - self.report.shuffle_rows_copied[shuffle.number]
            if read != shuffle.rows:
                raise CascadeError(f"{shuffle.origin}: a shuffle wrote {shuffle.rows} rows, but {read} were read")


def _describe(operators: Sequence[Operator]) -> str:
    """The stages of each kind of task, in the order in which rows pass them."""
    trees = dict.fromkeys(frozenset(each.stage for each in operator.tree()) for operator in operators)
    pipelines = (" > ".join(stage.label for stage in sorted(tree, key=_place)) for tree in trees)
    return "\n".join(dict.fromkeys(pipelines))


def _place(stage: Stage) -> tuple[bool, int]:
    return stage.step != "read shuffle", stage.number


def _magnitude(operator: Operator) -> int:
    return int(sum(each.size.bytes for each in operator.tree() if isinstance(each, Read))).bit_length()
