"""Carries out an incremental plan: submits each step's query once the results that it reads are up to date."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from cascade_dagster.driver.driver import Driver, QueryRun
from cascade_dagster.incremental import planner, regions
from cascade_dagster.incremental.cache_choices import History
from cascade_dagster.incremental.cache_points import Content, PointKey
from cascade_dagster.incremental.changes import Available
from cascade_dagster.incremental.patches import patch_for
from cascade_dagster.incremental.planner import PreviousRun
from cascade_dagster.incremental.steps import Step
from cascade_dagster.incremental.updates import forecast
from cascade_dagster.incremental.updates.base import Outcome, Queries, Update, filled
from cascade_dagster.incremental.updates.buffers import UpdateBuffer
from cascade_dagster.incremental.updates.by_comparison import UpdateByComparison
from cascade_dagster.incremental.updates.by_file import UpdateByFile
from cascade_dagster.incremental.updates.by_key import UpdateByKey
from cascade_dagster.incremental.updates.by_patch import UpdateByPatch
from cascade_dagster.incremental.whole_runs import whole_run
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, with_sources
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.physical.query import Query, QueryResult, Target
from cascade_dagster.reporting.metrics import ReuseNote


@dataclass(frozen=True)
class Done:
    """A step as it was finally planned, and what came of it."""

    step: Step
    outcome: Outcome
    available: Available
    why_whole: str | None = None
    is_mostly_new: bool = False


class IncrementalRun:
    """`keeps_files` names the outputs whose files a later run may keep, and `cached_roots` those whose rows it may."""

    def __init__(
        self,
        driver: Driver,
        roots: Roots,
        targets: Mapping[str, Target],
        keeps_files: Collection[str],
        previous: PreviousRun | None,
        cached_roots: Collection[str] = (),
    ) -> None:
        """Without a `previous` run, not even an empty one, nothing is cached."""
        self._driver = driver
        self._roots = roots
        self._targets = targets
        self._keeps_files = keeps_files
        self._cached_roots = cached_roots
        self._previous = previous
        self._running: dict[QueryRun, tuple[Update, Queries] | None] = {}
        self._started: set[PointKey] = set()
        self._has_started_uncached = False
        self.done: dict[PointKey, Done] = {}
        self.uncached = QueryResult({}, [])
        """Of the roots that run whole in every run."""
        self._plan_without({})

    def _plan_without(self, declined: Mapping[n.Node, str]) -> None:
        if self._previous is None:
            self.plan = planner.without_reuse(self._roots)
        else:
            targets = {name: self._targets[name] for name in self._keeps_files}
            self.plan = planner.plan(
                self._roots,
                targets,
                self._previous,
                declined=declined,
                started=self._started,
                cached_roots=self._cached_roots,
            )
        self._waiting = [step for step in self.plan.steps if step.point.key not in self._started]

    def run(self) -> None:
        self._start_ready()
        while self._running:
            for run in self._driver.wait():
                running = self._running.pop(run)
                if running is None:
                    assert run.result is not None
                    self.uncached = run.result
                elif run.result is None:
                    self._decline(running[0].step)
                else:
                    self._continue(*running, run.result)
            self._start_ready()

    def _start_ready(self) -> None:
        still_waiting = []
        for step in self._waiting:
            inputs = self._available(self.plan.inputs_of(step.logic.sources))
            if inputs is None:
                still_waiting.append(step)
            else:
                self._start(step.given(inputs))
        self._waiting = still_waiting
        if self.plan.cut.uncached and not self._has_started_uncached:
            self._start_uncached()

    def _available(self, points: Mapping[n.Node, PointKey]) -> dict[n.Node, Available] | None:
        """Returns what each `CacheRead` reads, or None until all of that is up to date."""
        if not all(key in self.done for key in points.values()):
            return None
        return {read: self.done[key].available for read, key in points.items()}

    def _start(self, step: Step) -> None:
        self._started.add(step.point.key)
        if not step.runs:
            self.done[step.point.key] = Done(step, Outcome.of_reusing(step.reused), step.available)
            return
        update = _update_for(step)
        queries = forecast.foreseen(update) if self._driver.only_samples else update.queries()
        self._continue(update, queries, None)

    def _submit(self, query: Query, update: Update, queries: Queries) -> None:
        in_full = self._driver.only_samples and forecast.is_cheap_to_run(query)
        self._running[self._driver.submit(query, in_full=in_full)] = update, queries

    def _continue(self, update: Update, queries: Queries, result: QueryResult | None) -> None:
        """Submits the update's next query. An update may end without any, if its inputs' rows prove unchanged."""
        try:
            self._submit(next(queries) if result is None else queries.send(result), update, queries)
        except StopIteration as ended:
            outcome: Outcome = ended.value
            step = update.step
            available = replace(step.available, result=outcome.result, pending=outcome.pending, delta=outcome.delta)
            self.done[step.point.key] = Done(step, outcome, available, update.why_whole, update.is_mostly_new)

    def _start_uncached(self) -> None:
        if (inputs := self._available(self.plan.inputs_of_uncached)) is None:
            return
        roots = with_sources(self.plan.cut.uncached, {read: filled(read, inputs[read]) for read in inputs})
        self._has_started_uncached = True
        self._running[self._driver.submit(Query(roots, self._targets, is_volatile=True))] = None

    def _decline(self, step: Step) -> None:
        """Plans again without the step's states. A point that has started holds the same rows under any cut."""
        self._started.remove(step.point.key)
        self._plan_without({**self.plan.declined, step.point.key.node: step.fingerprint})

    @property
    def outputs(self) -> dict[str, Done]:
        """The outputs that were made as cached results, by name."""
        return {key.output: done for key, done in self.done.items() if key.output is not None}

    @property
    def history(self) -> History:
        """What this run and the earlier ones have shown of how the inputs change."""
        steps = (done.step for done in self.done.values() if done.is_mostly_new)
        names = {regions.lasting_name(source) for step in steps for source in step.logic.sources}
        has_worked = any(done.step.runs for done in self.done.values())
        return self.plan.history.after_run(names) if has_worked else self.plan.history

    def replayed(self) -> TaskReport:
        """Returns the side effects of all the work that was not done again."""
        report = TaskReport()
        for done in self.done.values():
            report.add(done.outcome.effects.as_report(done.step.logic.nodes))
        return report

    def notes(self) -> list[ReuseNote]:
        """Returns what was reused and why the rest ran, in the plan's order."""
        notes = []
        for planned in self.plan.steps:
            done = self.done[planned.point.key]
            step, pending = done.step, done.available.pending
            if step.point.key.content is Content.INDEX:
                continue
            why_whole = done.why_whole or whole_run(step)
            reason = f"{step.reason}, and {why_whole}" if why_whole else step.reason
            is_partial = bool(step.reused.fragments or step.fragments_by_key or patch_for(step)) and not why_whole
            rows = pending.rows if pending and isinstance(step.point.root, n.Each) else None
            note = ReuseNote(step.point.origin, done.outcome.seconds_saved, reason, is_partial, rows)
            is_worst_case = step.previous is not None and not why_whole and _awaits_earlier_op(step)
            notes.append(replace(note, is_worst_case=is_worst_case))
        return [*notes, *(ReuseNote(origin, 0, reason) for origin, reason in self.plan.cut.always_run.items())]


def _awaits_earlier_op(step: Step) -> bool:
    return any(isinstance(node, n.Scan) and node.pending is not None for node in inputs_first([step.point.key.node]))


def _update_for(step: Step) -> Update:
    if step.point.keys:
        return UpdateBuffer(step) if isinstance(step.point.root, n.Buffer) else UpdateByKey(step)
    if step.fragments_to_compare:
        return UpdateByComparison(step)
    patch = patch_for(step)
    return UpdateByPatch(step, patch) if patch else UpdateByFile(step)
