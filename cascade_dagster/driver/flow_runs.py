"""Takes a whole flow through its ops in this process, for `Engine.run`, `Engine.plan` and previews."""

from __future__ import annotations

import logging
from contextlib import ExitStack

from cascade_dagster.common.concurrency import overlapping_chores
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.files.datasets import note_output_read
from cascade_dagster.connectors.manifests import Version, Writer
from cascade_dagster.connectors.sinks import Destination, Stored
from cascade_dagster.driver.destinations import Destinations, FlowDestinations, check_distinct
from cascade_dagster.driver.ops.commits import CommitSequence
from cascade_dagster.driver.ops.executor import OpExecutor
from cascade_dagster.driver.ops.requests import Foreseen, Request
from cascade_dagster.driver.ops.runs import OpRun
from cascade_dagster.driver.results import Result
from cascade_dagster.driver.run_options import RunOptions
from cascade_dagster.driver.run_records import RunRecord
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.driver.storage import Storage
from cascade_dagster.logical.nodes import AssetSource
from cascade_dagster.logical.ops import Op, Output
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.runners import code
from cascade_dagster.user_code.digests import digest


class FlowRun:
    """One run of a flow, or one plan of it. `owner` tells its sinks from those of the same flow elsewhere."""

    def __init__(
        self, settings: Settings, flow: Flow, options: RunOptions, log: logging.Logger, owner: str = ""
    ) -> None:
        self._settings = settings
        self._storage = Storage(settings.storage)
        self._flow = flow
        self._options = options
        self._log = log
        self._owner = owner + flow.name
        self._op_runs: dict[Op, OpRun] = {}

    def run(self, writer: Writer) -> Result:
        """Runs every op, and commits the outputs once all have succeeded."""
        flow = self._flow
        with flow.origin.blame():
            record = self._new_record(writer)
        with overlapping_chores(), record.until_success(), ExitStack() as transactions:
            with flow.origin.blame():
                if self._options.resume:
                    record.resume()
                else:
                    record.start_anew()
            # Under Dagster, a database records its writes in a table of its own.
            record_folder = "" if writer.attempt else record.folder
            with OpExecutor.with_workers(self._settings, self._log, Origin.here("run")) as executor:
                self.execute_ops(executor, transactions, record.writer, record_folder)
            outputs, traps = self._commit(record)
        metrics = Metrics()
        for op_run in self._op_runs.values():
            metrics.add(op_run.metrics)
        changes = {
            name: staged.row_changes
            for op_run in self._op_runs.values()
            for name, staged in op_run.outputs.items()
            if staged.row_changes and name in outputs
        }
        return Result(metrics, self._plan(), outputs, changes, traps, self._storage)

    def explain(self) -> Plan:
        with ExitStack() as transactions:
            self.execute_ops(OpExecutor(self._settings, self._log), transactions, Writer())
        return self._plan()

    def execute_ops(
        self, executor: OpExecutor, transactions: ExitStack, writer: Writer, record_folder: str = ""
    ) -> list[OpRun]:
        """Returns each op with its outputs staged. They are discarded if `transactions` closes before a commit."""
        flow, options, runner = self._flow, self._options, executor.runner
        with flow.origin.blame():
            snapshots = options.snapshots(flow, writer, self._settings.branch)
            factory = Destinations(self._storage, snapshots, self._owner, record_folder)
            destinations = FlowDestinations(
                factory,
                outputs=self._output_destinations(factory),
                trap_keys={name: [flow.name, name] for name in flow.traps},
                hand_off_folder=self._hand_off_folder(transactions),
            )
            stand_ins = options.tables(flow)
            check_distinct(flow, destinations.outputs, asks_servers=runner is not None)
            if runner and not self._settings.branch:
                options.spare_real_outputs(flow, destinations.outputs)
            if len(flow.ops) > 1 and runner and not runner.runs_in_caller:
                # Otherwise a function that cannot be pickled would fail only after the earlier ops have run.
                code.pickled_sizes(code.functions_of(flow.nodes), runner.is_one_machine)
            for op in flow.ops:
                request = Request(
                    flow=flow,
                    op=op,
                    selected=[output.name for output in op.outputs],
                    selected_traps=op.traps,
                    snapshots=snapshots,
                    destination=destinations.of_output,
                    trap_destination=destinations.of_trap,
                    transactions=transactions,
                    stored=self._output_of_earlier_op,
                    assets=lambda source: self._stored_asset(source, snapshots),
                    sources=stand_ins,
                    resume=options.resume,
                    refresh=options.refresh,
                    is_preview=options.is_preview,
                    stops_early=options.stops_early and op is flow.ops[-1],
                )
                self._op_runs[op] = executor.execute(request)
        return list(self._op_runs.values())

    def _plan(self) -> Plan:
        return Plan(self._flow, {op: op_run.plan for op, op_run in self._op_runs.items()})

    def _new_record(self, writer: Writer) -> RunRecord:
        snapshots = self._options.snapshots(self._flow, writer, self._settings.branch)
        destinations = self._output_destinations(Destinations(self._storage, snapshots, self._owner))
        return RunRecord(
            parent=f"{self._storage.store.root}/unfinished",
            flow_digest=digest(self._owner, str(self._options.partition_key))[:16],
            params=snapshots.params,
            tables=[destination.path for destination in destinations.values()],
            writer=writer,
        )

    def _output_destinations(self, factory: Destinations) -> dict[str, Destination]:
        paths = self._options.paths(self._flow)
        return {
            output.name: factory.of(self._options.asset_key or [output.name], output.target, paths[output.name])
            for output in self._flow.outputs
        }

    def _hand_off_folder(self, transactions: ExitStack) -> str:
        """Returns a new working folder, or an empty path for a flow that has nothing to put there."""
        if not any(output.is_hand_off for op in self._flow.ops for output in op.outputs):
            return ""
        return transactions.enter_context(leases.working_folder(self._storage.store.scratch))

    def _commit(self, record: RunRecord) -> tuple[dict[str, Stored], dict[str, Stored]]:
        """Returns the committed outputs and the committed traps, by name."""
        flow = self._flow
        sequence = CommitSequence(self._op_runs.values(), [output for op in flow.ops for output in op.outputs])
        with flow.origin.blame():
            record.wait_until_started()
        sequence.check()
        adds_rows = any(output.target.mode in ("append", "keep") for output in flow.outputs)
        reads_what_it_writes = any(commit.staged.transaction.version_read for commit in sequence.commits)
        if adds_rows or reads_what_it_writes:  # Such a run must not be applied twice.
            with flow.origin.blame():
                record.write()
        outputs: dict[str, Stored] = {}
        traps: dict[str, Stored] = {}
        try:
            for commit, stored in sequence.commit(lambda *done: done, self._settings.retention_seconds, self._log):
                (outputs if commit.output else traps)[commit.name] = stored
        except CascadeError as error:
            if outputs or traps:
                names = ", ".join([*traps, *outputs])
                error.args = (f"{error} (already committed: {names}; resume=True writes in place of that)",)
            elif not sequence.may_have_committed:
                record.withdraw()
            raise
        return outputs, traps

    def _output_of_earlier_op(self, wanted: Output) -> Version | Foreseen:
        op_run, name = next(
            (op_run, output.name)
            for op, op_run in self._op_runs.items()
            for output in op.outputs
            if op_run.name_for_readers(output) == wanted.name
        )
        return op_run.outputs[name].files if op_run.plan.has_run else op_run.foreseen[name]

    def _stored_asset(self, source: AssetSource, snapshots: Snapshots) -> list[Version]:
        """Without Dagster, an asset is the output of that name in this engine's storage."""
        if source.partition_mapping is not None:
            raise CascadeError(
                "only Dagster can apply a partition mapping; run the flow there, or pass the table in sources="
            )
        path = self._storage.output_path(source.key, snapshots.partition_key)
        unpartitioned_path = self._storage.output_path(source.key, None)

        def current_version() -> Version | None:
            version = snapshots.output_at(path)
            if version is None and path != unpartitioned_path:
                return snapshots.output_at(unpartitioned_path)
            return version

        version = snapshots.once(f"asset {source.key}", current_version)
        if version is not None:
            return [version]
        folders = [path, snapshots.branch.original_of(path)] if snapshots.branch else [path]
        if path == unpartitioned_path and any(any(filesystem.files_below(folder)) for folder in folders):
            raise CascadeError(
                f"{path} has files, and is no one output; for a partitioned asset, pass partition_key=, "
                "or read its folder with cd.read_parquet"
            )
        if source.missing == "error":
            raise CascadeError(f"there is no stored output at {path}; run the flow that writes it first")
        note_output_read(snapshots, path, None)
        return []
