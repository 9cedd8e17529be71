"""Has the driver run and commit one op for one partition, with the inputs and parameters that Dagster gives it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import dagster as dg
import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import leases
from cascade_dagster.connectors.files.sinks import FileSink, HandOff
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import Stored
from cascade_dagster.driver.destinations import Destinations, FlowDestinations, check_distinct
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.ops.commits import Commit, CommitSequence, Report
from cascade_dagster.driver.ops.executor import OpExecutor
from cascade_dagster.driver.ops.requests import AssetPart, Request
from cascade_dagster.driver.ops.runs import OpRun
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.counts import count
from cascade_dagster.logical.ops import Op, Output
from cascade_dagster.operators.cache import node_folder
from cascade_dagster.operators.rowwise import ExpectationError
from cascade_dagster.orchestration.locations import ORIGINAL_PATH, Asset, dimensions, params_of_partition, partition_of
from cascade_dagster.orchestration.pages import branches, metadata
from cascade_dagster.orchestration.pages.checks import Check, Verdict
from cascade_dagster.orchestration.pages.metadata import Entries
from cascade_dagster.orchestration.provenance import VersionsRead
from cascade_dagster.orchestration.specs import AssetRead, FlowSpecs
from cascade_dagster.orchestration.steps import attempts, pins
from cascade_dagster.orchestration.steps.hand_offs import HandOffs, Notes
from cascade_dagster.orchestration.steps.selection import Selection
from cascade_dagster.orchestration.steps.upstream import Upstream
from cascade_dagster.reporting.reports import OpReport
from cascade_dagster.user_code.digests import digest

REFRESH = "refresh"
"""An option in the Launchpad beside the flow's parameters, unless one of them has this name."""


class PartitionRun:
    """A flow without partitions has one such run, whose `key` is None."""

    def __init__(
        self,
        context: dg.OpExecutionContext,
        engine: Engine,
        specs: FlowSpecs,
        op: Op,
        selection: Selection,
        key: str | None,
    ) -> None:
        self.context = context
        self.engine = engine
        self.specs = specs
        self.flow = specs.flow
        self.op = op
        self.selection = selection
        self.key = None if key is None else str(key)  # Dagster's multi-dimensional keys are a subclass of str.

        partitions, config = specs.partitions, dict(context.op_config)
        self._refresh = REFRESH not in self.flow.params and bool(config.pop(REFRESH, False))
        overridden = {name: config[name] for name in dimensions(partitions) if config.get(name) is not None}
        params = self.flow.param_values({**config, **params_of_partition(partitions, self.key), **overridden})
        first_asset = next(iter(specs.outputs.values())).key
        writer = attempts.writer_for(context, digest(str(first_asset), self.key or ""))

        self.snapshots = Snapshots(params, writer, partition_of(partitions, self.key), branch=engine.settings.branch)
        self.upstream = Upstream(context, engine, specs, self.snapshots, self.key, selection.outputs)
        self.versions_read = VersionsRead(context, specs, self.snapshots, self.key, engine.storage.root)
        entry = pins.entry_of(engine.storage.store, context.run)
        self._hand_offs = HandOffs(context, entry, writer.step, self.flow, op.name, params)
        self._notes_of_others = Notes()
        self._notes = Notes()
        self._compared: set[str] = set()

    @property
    def earlier_reports(self) -> list[OpReport]:
        """What the ops did that have handed over rows, in running order."""
        reports = self._notes_of_others.reports
        return [reports[op.name] for op in self.flow.ops if op.name in reports]

    def execute(self, executor: OpExecutor, transactions: ExitStack) -> OpRun:
        """Returns the op with its outputs staged."""
        with self._turn():
            op_run = self._execute(executor, self._request(transactions))
            asked = (key for key in self.snapshots.asked if self._is_needed_by_others(key))
            self._notes.snapshots = {key: self.snapshots.lookups[key] for key in asked}
            self._hand_offs.write(self._notes)
            self._hand_offs.check_same_versions(self._notes.snapshots)
        return op_run

    def commit(
        self, op_run: OpRun, op_report: OpReport, report: Callable[[Commit, Stored], Report]
    ) -> Iterator[Report]:
        """Yields what `report` returns for each commit, and then tells the later ops what this one has written."""

        def note_and_report(commit: Commit, stored: Stored) -> Report:
            reported = report(commit, stored)
            if commit.output:
                self._note_commit(commit.name, stored)
            return reported

        outputs = self.selection.outputs
        # Dagster refuses an asset's event before its parent's.
        sequence = CommitSequence([op_run], outputs, parents=self.specs.parents_among(outputs))
        sequence.check()
        yield from sequence.commit(note_and_report, self.engine.settings.retention_seconds, self.context.log)
        for output in outputs:
            if output.is_hand_off:
                self._notes.outputs[op_run.name_for_readers(output)] = op_run.outputs[output.name].files
                self._notes.reports[self.op.name] = op_report
        with self.flow.origin.blame():
            self._hand_offs.write(self._notes)

    def test_expectation(self, check: Check, executor: OpExecutor, transactions: ExitStack) -> Verdict:
        """Runs the stages up to an expectation, and stores nothing."""
        expect = check.expectation
        assert expect is not None
        flow = copy.copy(self.flow)
        flow.disabled |= {"reuse"}
        counted = n.Aggregate(origin=expect.origin, inputs=(expect,), keys=(), aggregations={"rows": count()})
        unselected = [output for output in self.op.outputs if output.node is not expect]
        of_other_ops = [
            output
            for output in flow.outputs
            if output not in self.op.outputs and output.target.reads_back and output.node.inputs
        ]
        op = Op(self.op.name, self.op.nodes, (Output("check", counted, HandOff()), *unselected), tuple(of_other_ops))
        request = replace(
            self._request(transactions), flow=flow, op=op, selected=["check"], selected_traps=(), is_preview=True
        )
        with self._turn():
            try:
                return check.judge_expectation(self._execute(executor, request).metrics, self.key)
            except ExpectationError as error:
                if error.origin != expect.origin:
                    raise
                return Verdict.of_error(error, self.key)

    def difference_from_parent(self, commit: Commit, stored: Stored) -> Entries:
        """In a branch, returns the entries that compare a committed asset with production's."""
        if self.engine.settings.branch is None or commit.name in self._compared:
            return {}
        self._compared.add(commit.name)  # A commit is reported again after an interruption, which must not wait.
        spec = (self.specs.outputs if commit.output else self.specs.traps)[commit.name]
        sink = commit.output.target if commit.output else FileSink()
        path = Destinations(self.engine.storage, self.snapshots, self.flow.name).of(spec.key.path, sink).path
        asset = Asset(self.engine, self.context.instance, spec.key, spec.metadata, spec.partitions_def)
        with self._turn():
            entries = branches.difference_from_parent(
                asset, path, self.key, stored, sink.merging.on if sink.merging else ()
            )
        return {**entries, ORIGINAL_PATH: path} if sink.path else entries

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """`memory` is for the machine, so ops that start side by side take turns. Ray has its own queue."""
        settings = self.engine.settings
        lock = f"{node_folder()}/{digest(settings.storage)}.turn"
        say_why = partial(self.context.log.info, "waiting for its turn: another op has this machine's memory")
        with (
            self.flow.origin.blame(),
            nullcontext() if settings.ray_address else leases.locked(lock, before_waiting=say_why),
        ):
            yield

    def _execute(self, executor: OpExecutor, request: Request) -> OpRun:
        self._notes_of_others = self._hand_offs.read()
        self.snapshots.lookups.update(self._notes_of_others.snapshots)
        return executor.execute(request)

    def _request(self, transactions: ExitStack) -> Request:
        flow, specs = self.flow, self.specs
        factory = Destinations(self.engine.storage, self.snapshots, flow.name)
        destinations = FlowDestinations(
            factory,
            outputs={
                output.name: factory.of(specs.outputs[output.name].key.path, output.target) for output in flow.outputs
            },
            trap_keys={name: spec.key.path for name, spec in specs.traps.items()},
            hand_off_folder=self._hand_offs.folder,
        )
        check_distinct(flow, destinations.outputs)
        return Request(
            flow=flow,
            op=self.op,
            selected=[output.name for output in self.selection.outputs],
            selected_traps=self.selection.traps,
            snapshots=self.snapshots,
            destination=destinations.of_output,
            trap_destination=destinations.of_trap,
            transactions=transactions,
            stored=self._stored_output,
            assets=self._asset_parts,
            hashes_rows=True,
            resume=attempts.resumes_failure(self.context),
            refresh=self._refresh,
        )

    def _asset_parts(self, source: n.AssetSource) -> list[AssetPart]:
        self.versions_read.pin(self.specs.read_of(source))
        return self.upstream.parts(source)

    def _stored_output(self, output: Output) -> Version:
        """Returns what an earlier op of this run wrote, or else the asset's last materialization."""
        if output.name in self._notes_of_others.outputs:
            return self._notes_of_others.outputs[output.name]
        if output.is_hand_off:
            raise CascadeError(
                "the rows of an earlier op are no longer kept, or were made by other code or another release; "
                "run the whole flow again"
            )
        spec = self.specs.outputs[output.name]
        self.versions_read.pin(AssetRead(spec.key))
        asset = Asset(self.engine, self.context.instance, spec.key, spec.metadata, spec.partitions_def)
        version = self.snapshots.once(f"asset {asset.describe(self.key)}", lambda: asset.stored(self.key))
        if version is None:
            raise CascadeError(f"{asset.describe(self.key)} has no stored output; materialize it first")
        assert isinstance(version, Version)
        return version

    def _note_commit(self, name: str, stored: Stored) -> None:
        if isinstance(stored, Version):
            self._notes.outputs[name] = stored
        asset_key = self.specs.outputs[name].key
        self._notes.snapshots.update(self.versions_read.committed(asset_key, metadata.data_version(stored)))

    def _is_needed_by_others(self, snapshot_key: str) -> bool:
        """A table that an IO manager loaded would be copied into the notes, so it goes there only if it must."""
        if not isinstance(self.snapshots.lookups[snapshot_key], pl.DataFrame):
            return True
        sources = (source for op in self.flow.ops if op is not self.op for source in op.sources)
        asset_keys = (self.specs.source_key(source) for source in sources if isinstance(source, n.AssetSource))
        return any(snapshot_key.startswith(f"asset {key.to_user_string()}") for key in asset_keys)
