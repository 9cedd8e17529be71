"""What a flow's Dagster op does: runs the engine's op once for each partition, and reports each commit at once."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import dagster as dg
import polars as pl

from cascade_dagster.driver.binding import Request
from cascade_dagster.driver.destinations import Destinations, check_distinct
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.execution import OpRun, Staged, only_logged, tidy
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.errors import CascadeError
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.fingerprints import digest
from cascade_dagster.logical.ops import Op, Output
from cascade_dagster.operators.cache import node_folder
from cascade_dagster.operators.rowwise import ExpectationError
from cascade_dagster.orchestration import hand_offs, internals, metadata, watched
from cascade_dagster.orchestration.checks import Check, recorded_value
from cascade_dagster.orchestration.locations import Asset, dimensions, params_of_partition
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.orchestration.upstream import Upstream
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.reporting.progress import progress_for
from cascade_dagster.runners.base import Runner
from cascade_dagster.storage import leases
from cascade_dagster.storage.base import Stored
from cascade_dagster.storage.file_sinks import FileSink
from cascade_dagster.storage.manifests import Version, Writer

REFRESH = "refresh"
"""In the Launchpad, beside the flow's parameters, unless one of them has this name."""


def output_name(kind: str, name: str) -> str:
    """Dagster's name for an op's output or input. The prefix keeps clear of its reserved words."""
    return f"{kind}_{name.replace('-', '_dash_')}"


def writer_in(context: dg.OpExecutionContext, step: str, caller: str = "") -> Writer:
    """Retries and re-executions write in place of the run that they repeat."""
    attempt = f"{context.run_id} {context.op_handle} {context.retry_number}"
    return Writer(context.run.root_run_id or context.run_id, step, attempt, caller)


def goes_on(context: dg.OpExecutionContext) -> bool:
    """Whether this is a retry of the op, or a re-execution from failure."""
    return context.retry_number > 0 or context.run.tags.get("dagster/is_resume_retry") == "true"


@dataclass(frozen=True)
class Step:
    specs: FlowSpecs
    op: Op
    checks: Sequence[Check]
    resource_key: str

    def run(self, context: dg.OpExecutionContext) -> Iterator[Any]:
        return _Running(self, context).events()


class _Running:
    def __init__(self, step: Step, context: dg.OpExecutionContext) -> None:
        self.specs, self.op, self.flow, self.context = step.specs, step.op, step.specs.flow, context
        self.engine: Engine = getattr(context.resources, step.resource_key).engine
        selected = context.selected_output_names
        self.outputs = self.specs.parents_first(o for o in self.op.outputs if output_name("out", o.name) in selected)
        self.traps = [name for name in self.op.traps if output_name("trap", name) in selected]
        self.checks = [check for check in step.checks if check.spec.key in context.selected_asset_check_keys]
        self.measured: dict[dg.AssetCheckKey, float] = {}
        self.outputs_at_end: dict[str, Any] = {}

    def events(self) -> Iterator[Any]:
        if self.outputs or self.traps:
            try:
                yield from self._run_partitions()
            except ExpectationError as error:
                failed = (check for check in self.checks if any(stage.origin == error.origin for stage in check.stages))
                yield from (
                    check.result(1, description=str(error)) for check in failed if check.figure == "failed_rows"
                )
                raise
        yield from self.outputs_at_end.values()
        for check in self.checks:
            value = self.measured[check.spec.key] if check.spec.key in self.measured else self._last_recorded(check)
            if value is not None:
                yield check.result(value)

    def _last_recorded(self, check: Check) -> float | None:
        event = self.context.instance.get_latest_materialization_event(check.spec.asset_key)
        return (
            recorded_value(event.asset_materialization.metadata, check)
            if event and event.asset_materialization
            else None
        )

    def _run_partitions(self) -> Iterator[Any]:
        """One pass over a backfill's partitions would group across them, so each is run by itself, in order."""
        context = self.context
        if self.specs.partitions and not context.has_partitions:
            raise self.flow.origin.error(f"the flow {self.flow.name!r} is partitioned; choose a partition to run")
        with dg.partition_loading_context(dynamic_partitions_store=context.instance):
            keys: Sequence[str | None] = context.partition_keys if self.specs.partitions else [None]
        with self.engine.runner(self.flow.origin) as runner:
            for key in keys:
                with ExitStack() as transactions:
                    yield from _Partition(self, key, is_alone=len(keys) == 1).events(runner, transactions)
        with only_logged(context.log, "the files of earlier runs could not be removed"):
            hand_offs.clear_finished(self.engine.store, context.instance, self.engine.settings.retention_seconds)

    def measure(self, run: OpRun) -> None:
        """The checks that this run has figures for: those of the stages that it ran, or of the assets that it wrote."""
        ran = {stage.origin for stage in run.metrics.stages}
        written = {self.specs.outputs[output.name].key for output in self.outputs if not output.is_hand_off}
        for check in self.checks:
            if check.spec.asset_key in written or any(stage.origin in ran for stage in check.stages):
                self.measured[check.spec.key] = max(check.measure(run.metrics), self.measured.get(check.spec.key, 0))


class _Partition:
    def __init__(self, running: _Running, key: str | None, *, is_alone: bool) -> None:
        self.running, self.dagster_key, self.is_alone = running, key, is_alone
        self.specs, self.flow, self.context, self.engine = running.specs, running.flow, running.context, running.engine
        self.key = None if key is None else str(key)
        partitions, config = self.specs.partitions, dict(self.context.op_config)
        self.refresh = REFRESH not in self.flow.params and bool(config.pop(REFRESH, False))
        chosen = {name: config[name] for name in dimensions(partitions) if config.get(name) is not None}
        params = self.flow.param_values({**config, **params_of_partition(partitions, self.key), **chosen})
        writer = writer_in(self.context, digest(str(next(iter(self.specs.outputs.values())).key), self.key or ""))
        self.snapshots = Snapshots(params, writer)
        self.upstream = Upstream(self.context, self.engine, self.specs, self.snapshots, self.key, running.outputs)
        folder = f"{self.engine.store.hand_offs}/{writer.run}/{writer.step}"
        self.notes = hand_offs.Notes(self.context, self.flow, running.op.name, folder)

    def events(self, runner: Runner, transactions: ExitStack) -> Iterator[Any]:
        running, settings, log = self.running, self.engine.settings, self.context.log
        # `memory` is for the machine, so ops that an executor starts side by side take turns. Ray has its own queue.
        lock = f"{node_folder()}/{digest(settings.storage)}.turn"
        with self.flow.origin.blame(), nullcontext() if settings.ray_address else leases.locked(lock):
            self.snapshots.found.update(self.notes.of_other_ops())
            with progress_for(log) as progress:
                run = self.engine.run_op(self._request(transactions), runner, log, progress)
            notes = {key: self.snapshots.found[key] for key in self.snapshots.asked if self._is_shared(key)}
            self.notes.leave(notes, read=list(notes))
            for staged in run.staged:
                staged.check()
        running.measure(run)
        # Traps go first: an output is never newer than the record of the rows that it lacks.
        for name, staged in run.traps.items():
            yield from self._commit(staged, run, output_name("trap", name), self.specs.traps[name].key)
        for output in running.outputs:
            staged, name = run.outputs[output.name], output_name("out", output.name)
            if output.is_hand_off:
                running.outputs_at_end[name] = dg.Output(None, name, metadata=metadata.op_figures(run.metrics))
                notes[f"output {output.name}"] = staged.rows
            else:
                key = self.specs.outputs[output.name].key
                version = yield from self._commit(staged, run, name, key, output)
                notes |= {f"output {output.name}": version} if isinstance(version, Version) else {}
        with self.flow.origin.blame():
            self.notes.leave(notes)
        tidy([run], settings.retention_seconds, log)

    def _is_shared(self, key: str) -> bool:
        """A table that an IO manager loaded is copied into the notes, so only if another op reads it too."""
        if not isinstance(self.snapshots.found[key], pl.DataFrame):
            return True
        others = (node for op in self.flow.ops if op is not self.running.op for node in op.sources)
        assets = (self.specs.source_key(node) for node in others if isinstance(node, n.AssetSource))
        return any(key.startswith(f"asset {each.to_user_string()}") for each in assets)

    def _request(self, transactions: ExitStack) -> Request:
        flow, specs = self.flow, self.specs
        places = Destinations(self.engine.store, self.snapshots, flow.name)
        destinations = {o.name: places.of(specs.outputs[o.name].key.path, o.target) for o in flow.outputs}
        check_distinct(flow, destinations)
        return Request(
            flow=flow,
            op=self.running.op,
            selected=[output.name for output in self.running.outputs],
            selected_traps=self.running.traps,
            snapshots=self.snapshots,
            destination=lambda o: places.at(self.notes.folder) if o.is_hand_off else destinations[o.name],
            trap_destination=lambda name: places.of(specs.traps[name].key.path, FileSink()),
            transactions=transactions,
            stored=self._stored,
            assets=self.upstream.parts,
            hashes_rows=True,
            resume=goes_on(self.context),
            refresh=self.refresh,
        )

    def _stored(self, output: Output) -> Version:
        """What an earlier op of this run wrote, or else the asset's last materialization."""
        version: Any = self.snapshots.found.get(f"output {output.name}")
        if version is None and output.is_hand_off:
            raise CascadeError("the rows of an earlier op are no longer kept; run the whole flow again")
        if version is None:
            spec = self.specs.outputs[output.name]
            asset = Asset(self.engine, self.context.instance, spec.key, spec.metadata, spec.partitions_def)
            version = self.snapshots.once(f"asset {asset.describe(self.key)}", lambda: asset.stored(self.key))
            if version is None:
                raise CascadeError(f"{asset.describe(self.key)} has no stored output; materialize it first")
        assert isinstance(version, Version)
        return version

    def _commit(
        self, staged: Staged, run: OpRun, name: str, key: dg.AssetKey, output: Output | None = None
    ) -> Generator[Any, None, Stored]:
        """Whatever is committed gets its event, even if the run is terminated meanwhile."""
        try:
            event = self._event(version := staged.commit(), run, name, key, output)
        except BaseException:
            if landed := staged.outcome():
                yield self._event(landed, run, name, key, output)
            raise
        yield event
        return version

    def _event(self, version: Stored, run: OpRun, name: str, key: dg.AssetKey, output: Output | None) -> Any:
        checks = {c.spec.name: c.measure(run.metrics) for c in self.running.checks if c.spec.asset_key == key}
        entries = {
            **metadata.output_metadata(version),
            **metadata.gaps(run, list(self.upstream.read_as_empty)),
            **metadata.op_metadata(Plan(self.flow, {self.running.op: run.plan}), run.metrics),
            **({"checks": dg.MetadataValue.json(checks)} if checks else {}),
        }
        if output:
            entries |= metadata.column_lineage(run.bound.written[output.name], self._assets_of)
            entries |= watched.record(self.flow, output, self.snapshots, self.engine.settings.key_sets)
        if name not in self.context.selected_output_names:  # a trap, which is replaced whenever one of its stages runs
            return dg.AssetMaterialization(key, metadata=entries, partition=self.dagster_key)
        result = dg.MaterializeResult[Any](asset_key=key, metadata=entries, data_version=metadata.data_version(version))
        if self.dagster_key is None or self.is_alone:
            return result
        self.running.outputs_at_end[name] = dg.MaterializeResult(asset_key=key, metadata=internals.ALREADY_REPORTED)
        return internals.materialization(self.context, name, result, self.dagster_key)

    def _assets_of(self, source: n.Node) -> list[dg.AssetKey]:
        """A bound source keeps the serial number of the stage that it stands for."""
        if source.origin.kind == "read":
            return [spec.key for name, spec in self.specs.outputs.items() if name == source.origin.name]
        written = (node for node in self.flow.nodes if node.origin.serial == source.origin.serial)
        return [key for node in written for key in self.specs.upstream_of(node)]
