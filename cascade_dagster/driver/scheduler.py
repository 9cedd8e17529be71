"""Runs a stage's tasks: hands them to the runner within the budget, retries lost ones, and adds up their reports."""

from __future__ import annotations

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cascade_dagster.driver.journal import Journal
from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import MIB
from cascade_dagster.logical.wording import the
from cascade_dagster.operators import cache
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.meters import Report, Role
from cascade_dagster.operators.pulses import Beat, last_beat
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.rowwise import Expect, ExpectationError
from cascade_dagster.operators.tasks import Assignment, Operator, RunContext, run_task
from cascade_dagster.physical.stages import Kind, Stage
from cascade_dagster.reporting.metrics import ShuffleMetrics, TaskMetrics
from cascade_dagster.reporting.progress import Progress, Status
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Runner, WorkerLostError

_ATTEMPTS = 4
_TICK_SECONDS = 0.25
_READING_RESULTS = (Role.READ_KEPT, Role.READ_STORED, Role.COLUMNS)


@dataclass
class _Attempt:
    number: int
    count: int = 1
    slots: int = 1


class Scheduler:
    """`shuffles` are those that have been written, in order."""

    def __init__(
        self,
        context: RunContext,
        budget: Budget,
        shuffles: Sequence[ShuffleMetrics],
        runner: Runner,
        log: logging.Logger,
        progress: Progress,
    ) -> None:
        self.context, self.budget, self.shuffles = context, budget, shuffles
        self._runner, self._log, self._progress, self._stages = runner, log, progress, 0
        self.report, self.tasks = Report(), list[TaskMetrics]()
        self.reports, self.source_rows = list[Report](), 0
        self.ran = set[Origin]()
        """The pipe stages that a task has done work for."""

    def run(self, name: str, stage: Stage, operators: Sequence[Operator], journal: Journal | None) -> list[Report]:
        """Runs one task for each operator, and gives their reports in the same order. A sample's do not count."""
        self._stages += 1
        running: dict[Any, _Attempt] = {}
        names = journal.names(stage, operators) if journal else []
        found = (journal.find(*pair) for pair in zip(names, operators, strict=True)) if journal else ()
        done = {number: (report, 1) for number, report in enumerate(found) if report}

        def record(number: int, report: Report, attempts: int) -> None:
            done[number] = report, attempts
            if journal:
                journal.record(names[number], operators[number], report)

        status = partial(self._status, name, time.monotonic(), operators, running, done)
        try:
            self._run(status, operators, running, done.keys(), record)
        except BaseException:
            self._runner.cancel(self._stopped(running, record))
            raise
        finished = [done[number] for number in range(len(operators))]
        if stage.kind is not Kind.SAMPLE:
            self._record(operators, finished)
        else:
            self.report.key_set_loads += sum(report.key_set_loads for report, _ in finished)
            self.report.cache_fetches += sum(report.cache_fetches for report, _ in finished)
        return [report for report, _ in finished]

    def _status(
        self,
        name: str,
        started: float,
        operators: Sequence[Operator],
        running: Mapping[Any, _Attempt],
        done: Mapping[int, tuple[Report, int]],
    ) -> Status:
        sizes = [sum(each.size.rows for each in task.tree() if isinstance(each, Read)) for task in operators]
        rows, seconds = sum(sizes[number] for number in done), defaultdict[str, float](float)
        for tag, meter in (item for report, _ in done.values() for item in report.meters.items()):
            seconds[the(tag.origin)] += meter.seconds
        for attempt in running.values():
            beat = last_beat(self.context.pulse_path(self._stages, attempt.number)) or Beat()
            rows += min(beat.rows, sizes[attempt.number])
            for stage, own in beat.seconds.items():
                seconds[stage] += own
        slowest = max(seconds, key=seconds.__getitem__, default=None)
        return Status(name, rows, sum(sizes), time.monotonic() - started, slowest)

    def count_failures(self, error: ExpectationError, stage: Stage, operators: Sequence[Operator]) -> None:
        """The first row that fails ends its stage, so the rest are counted afterwards, unless that calls a function."""
        found = (each for task in operators for each in task.tree() if isinstance(each, Expect))
        counting = [replace(each, only_counts=True) for each in found if each.tag.origin == error.origin]
        if counting and not any(below.calls_python for each in counting for below in each.tree()):
            cache.state_of(self.context.id).stopped = False
            with suppress(CascadeError):
                reports = self.run("counting the rows that fail", replace(stage, kind=Kind.SAMPLE), counting, None)
                meters = [report.meters[each.tag] for report, each in zip(reports, counting, strict=True)]
                error.counted(sum(each.failed_rows for each in meters), sum(each.rows_in for each in meters))

    def _stopped(self, running: Mapping[Any, _Attempt], record: Callable[[int, Report, int], None]) -> list[Any]:
        """The tasks that are still running, after recording any that have just finished."""
        cache.state_of(self.context.id).stopped = True
        ended = self._runner.wait(list(running), 0) if running else []
        for handle in ended:
            with suppress(BaseException):
                record(running[handle].number, self._runner.result(handle), 1)
        return [handle for handle in running if handle not in ended]

    def _run(
        self,
        status: Callable[[], Status],
        operators: Sequence[Operator],
        running: dict[Any, _Attempt],
        finished: Collection[int],
        record: Callable[[int, Report, int], None],
    ) -> None:
        runner, slots, total = self._runner, self.budget.slots, len(operators)
        # The largest go first, so that no long task starts last. Tasks of about one size keep their order.
        in_order = sorted(range(total), key=lambda number: -_magnitude(operators[number]))
        waiting = deque(_Attempt(number) for number in in_order if number not in finished)
        # Another machine can unpickle a task only once it has received the code.
        packer = None if runner.is_one_machine else code.Packer(workers_see_files=False)
        has_python = any(each.calls_python for operator in operators for each in operator.tree())
        while waiting or running:
            while waiting and sum(each.slots for each in running.values()) + waiting[0].slots <= slots:
                attempt = waiting.popleft()
                operator = operators[attempt.number]
                hold = self.budget.hold(operator.reservations(self.budget), total)
                isolated = any(each.calls_python for each in operator.tree())
                memory = int(self.budget.per_task(total) * attempt.slots)
                shared = self.budget.usable if runner.is_one_machine and not has_python else memory
                assignment = Assignment(self.context, self._stages, attempt.number, hold, shared)
                work = (assignment, packer.dumps(operator)[0] if packer else operator)
                running[runner.submit(run_task, work, isolated=isolated, memory=memory)] = attempt
            self._progress(status)
            for handle in runner.wait(list(running), _TICK_SECONDS):
                attempt = running.pop(handle)
                try:
                    record(attempt.number, runner.result(handle), attempt.count)
                except WorkerLostError as lost:
                    waiting.appendleft(self._retry(operators[attempt.number], attempt, lost))

    def _retry(self, operator: Operator, attempt: _Attempt, lost: WorkerLostError) -> _Attempt:
        if not lost.had_started:
            return attempt
        origin = next((each for each in operator.tree() if each.calls_python), operator).tag.origin
        if attempt.count == _ATTEMPTS:
            hint = "; it may have run out of memory" if lost.maybe_for_memory else ""
            raise origin.error(f"task {attempt.number} was lost {_ATTEMPTS} times; the last time, {lost}{hint}")
        slots = min(self.budget.slots, 2 * attempt.slots) if lost.maybe_for_memory else attempt.slots
        beside = ", with less beside it" if slots > attempt.slots else ""
        self._log.warning(f"{origin}: task {attempt.number} runs again{beside}: {lost}")
        return _Attempt(attempt.number, attempt.count + 1, slots)

    def _record(self, operators: Sequence[Operator], finished: Sequence[tuple[Report, int]]) -> None:
        whole = Report()
        for number, (operator, (report, attempts)) in enumerate(zip(operators, finished, strict=True)):
            whole.add(report)
            leaves = {each.tag for each in operator.tree() if isinstance(each, Read)}
            rows_in = sum(meter.rows_out for tag, meter in report.meters.items() if tag in leaves)
            self.reports.append(report)
            if not report.is_reused:
                self.ran.update(each.tag.origin for each in operator.tree() if each.tag.role not in _READING_RESULTS)
                self.tasks.append(TaskMetrics(operator.tag.label, number, rows_in, report.seconds, attempts))
                sources = {each.tag for each in operator.tree() if isinstance(each, Read) and each.is_source}
                self.source_rows += sum(meter.rows_out for tag, meter in report.meters.items() if tag in sources)
            for number_read, rows in report.shuffle_rows_read.items():
                shuffle = self.shuffles[number_read - 1]
                shuffle.task_rows.append(rows)
                shuffle.task_seconds.append(report.seconds)
                shuffle.spill_bytes += sum(meter.spill_bytes for meter in report.meters.values())
        for shuffle in (self.shuffles[number - 1] for number in whole.shuffle_rows_read):
            shuffle.peak_memory_bytes = max(shuffle.peak_memory_bytes, sum(whole.memory_growth.values()))
        for tag, meter in whole.meters.items():
            if meter.spill_files:
                spilled = f"{meter.spill_rows:,} rows ({meter.spill_bytes / MIB:,.1f} MiB)"
                self._log.info(f"{tag.origin} spilled {spilled} to {meter.spill_files} files")
        self.report.add(whole)

    def check_shuffles(self) -> None:
        """Every row that a map wrote must have reached exactly one reduce task."""
        for shuffle in self.shuffles:
            read = self.report.shuffle_rows_read[shuffle.number] - self.report.shuffle_rows_copied[shuffle.number]
            if read != shuffle.rows:
                raise CascadeError(f"{shuffle.origin}: a shuffle wrote {shuffle.rows} rows, but {read} were read")


def _magnitude(operator: Operator) -> int:
    return int(sum(each.size.bytes for each in operator.tree() if isinstance(each, Read))).bit_length()
