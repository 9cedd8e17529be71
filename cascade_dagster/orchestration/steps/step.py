"""The body of a flow's Dagster op: runs the op once for each partition, and yields Dagster's events."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import dagster as dg

from cascade_dagster.connectors.sinks import Stored
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.ops.commits import Commit
from cascade_dagster.driver.ops.executor import OpExecutor
from cascade_dagster.driver.ops.runs import OpRun
from cascade_dagster.logical.ops import Op
from cascade_dagster.operators.rowwise import ExpectationError
from cascade_dagster.orchestration import backfills, internals
from cascade_dagster.orchestration.pages import metadata
from cascade_dagster.orchestration.pages.checks import Check, Verdict, last_checked_partition, recorded_verdict
from cascade_dagster.orchestration.specs import FlowSpecs, output_name
from cascade_dagster.orchestration.steps import pins
from cascade_dagster.orchestration.steps.asset_pages import AssetPages
from cascade_dagster.orchestration.steps.partition_runs import PartitionRun
from cascade_dagster.orchestration.steps.selection import Selection
from cascade_dagster.orchestration.storages import StorageEvents

Event = dg.Output[None] | dg.MaterializeResult[Any] | dg.AssetMaterialization | dg.AssetCheckResult


@dataclass(frozen=True)
class Step:
    """One of a flow's ops, as it is defined for Dagster."""

    specs: FlowSpecs
    op: Op
    checks: Sequence[Check]
    resource_key: str

    def run(self, context: dg.OpExecutionContext) -> Iterator[Event]:
        events = self._events(context)
        # Dagster abandons the generator if it is interrupted between two events. Closing it stops the workers.
        internals.on_step_failure(context, events.close)
        return events

    def _events(self, context: dg.OpExecutionContext) -> Generator[Event, None, None]:
        engine: Engine = getattr(context.resources, self.resource_key).engine
        StorageEvents(context.instance, engine.storage.root).note_run(context.run_id)
        with pins.pinned(context, engine.storage.store, self.specs.flow, self.op):
            yield from _StepRun(self, context, engine).events()


class _StepRun:
    """One attempt of a step."""

    def __init__(self, step: Step, context: dg.OpExecutionContext, engine: Engine) -> None:
        self._step = step
        self._specs = step.specs
        self._flow = step.specs.flow
        self._context = context
        self._engine = engine
        self._selection = Selection.of(context, step.specs, step.op, step.checks)
        self._verdicts: dict[Check, Verdict] = {}
        # Dagster takes each output once, so one that stands for several partitions waits for the last of them.
        self._final_outputs: dict[str, Event] = {}
        for hand_off in self._selection.idle_hand_offs:
            name = output_name("out", hand_off.name)
            self._final_outputs[name] = dg.Output(None, name)

    def events(self) -> Iterator[Event]:
        context, selection = self._context, self._selection
        if self._specs.partitions:
            backfills.refuse_incomplete_reexecution(context, self._specs.partitions)
        if selection.outputs or selection.traps:
            yield from self._run_partitions()
        yield from self._final_outputs.values()
        for key in {check.spec.asset_key for check in selection.checks} - context.selected_asset_keys:
            internals.aim_checks_at_last_materialization(context, key)
        for check in selection.checks:
            verdict = self._verdicts.get(check) or self._judge_by_itself(check)
            if verdict:
                yield check.result(verdict)

    def _run_partitions(self) -> Iterator[Event]:
        """One pass over a backfill's partitions would group across them, so each is run by itself, in order."""
        context, selection = self._context, self._selection
        if self._specs.partitions and not context.has_partitions:
            raise self._flow.origin.error(f"the flow {self._flow.name!r} is partitioned; choose a partition to run")
        with dg.partition_loading_context(dynamic_partitions_store=context.instance):
            keys: Sequence[str | None] = context.partition_keys if self._specs.partitions else [None]
        remaining = deque(map(str, keys))
        backfills.mark_if_unfinished(context, [*selection.output_keys, *selection.trap_keys], remaining)
        with OpExecutor.with_workers(self._engine.settings, context.log, self._flow.origin) as executor:
            for key in keys:
                try:
                    yield from self._run_partition(executor, key, is_one_of_many=len(keys) > 1)
                except ExpectationError as error:
                    for check in selection.checks:
                        if check.expectation and check.expectation.origin == error.origin:
                            yield check.result(Verdict.of_error(error, key and str(key)))
                    raise
                remaining.popleft()

    def _run_partition(self, executor: OpExecutor, key: str | None, *, is_one_of_many: bool) -> Iterator[Event]:
        partition = self._partition_run(key)
        with ExitStack() as transactions:
            op_run = partition.execute(executor, transactions)
            self._judge_expectations(partition, op_run)
            pages = AssetPages(partition, op_run)
            yield from partition.commit(op_run, pages.report, partial(self._event_for, pages, key, is_one_of_many))
            for output in self._selection.outputs:
                if output.is_hand_off:
                    name = output_name("out", output.name)
                    self._final_outputs[name] = dg.Output(None, name, metadata=pages.of_hand_off(output))

    def _partition_run(self, key: str | None) -> PartitionRun:
        return PartitionRun(self._context, self._engine, self._specs, self._step.op, self._selection, key)

    def _event_for(
        self, pages: AssetPages, partition_key: str | None, is_one_of_many: bool, commit: Commit, stored: Stored
    ) -> Event:
        asset_key, entries = pages.asset_key(commit), pages.of_commit(commit, stored)
        for check in self._selection.checks:
            if check.spec.asset_key == asset_key and not check.expectation:
                self._note(check, check.judge(entries, partition_key and str(partition_key)))
        name = output_name("out" if commit.output else "trap", commit.name)
        if name not in self._context.selected_output_names:  # A trap is replaced whenever one of its stages runs.
            return dg.AssetMaterialization(asset_key, metadata=entries, partition=partition_key)
        data_version = metadata.data_version(stored)
        tags = internals.tags_for_staleness(self._context, asset_key)
        result = dg.MaterializeResult[Any](asset_key=asset_key, metadata=entries, data_version=data_version, tags=tags)
        if partition_key is None or not is_one_of_many:
            return result
        self._final_outputs[name] = dg.MaterializeResult(asset_key=asset_key, metadata=internals.ALREADY_REPORTED)
        return internals.materialization(self._context, name, result, partition_key)

    def _judge_expectations(self, partition: PartitionRun, op_run: OpRun) -> None:
        """Judges those that ran, and those of the assets that were written."""
        ran = {stage.origin for stage in op_run.metrics.stages}
        for check in self._selection.checks:
            is_written = check.spec.asset_key in self._selection.output_keys
            if check.expectation and (is_written or check.expectation.origin in ran):
                self._note(check, check.judge_expectation(op_run.metrics, partition.key))

    def _note(self, check: Check, verdict: Verdict) -> None:
        """Of a backfill's partitions, the worst counts."""
        if check not in self._verdicts or verdict.is_worse_than(self._verdicts[check]):
            self._verdicts[check] = verdict

    def _judge_by_itself(self, check: Check) -> Verdict | None:
        """An expectation is tested on the sources as they are now. Other checks judge the last materialization."""
        context, flow = self._context, self._flow
        key = context.partition_key if self._specs.partitions and context.has_partition_key else None
        if not check.expectation:
            return recorded_verdict(StorageEvents(context.instance, self._engine.storage.root), check, key)
        if self._specs.partitions and key is None:
            key = last_checked_partition(context.instance, check)
            if key is None:
                raise flow.origin.error(f"the flow {flow.name!r} is partitioned; choose a partition to check")
        partition = self._partition_run(key)
        with (
            OpExecutor.with_workers(self._engine.settings, context.log, flow.origin) as executor,
            ExitStack() as transactions,
        ):
            return partition.test_expectation(check, executor, transactions)
