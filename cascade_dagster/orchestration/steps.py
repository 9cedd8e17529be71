"""What a flow's Dagster op does: runs the engine's op once for each partition, and reports it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import dagster as dg

from cascade_dagster.engine.binding import Request
from cascade_dagster.engine.cache import node_folder
from cascade_dagster.engine.engine import Engine, check_distinct
from cascade_dagster.engine.execution import OpRun, Written
from cascade_dagster.engine.explain import Plan
from cascade_dagster.engine.operators.rowwise import ExpectationError
from cascade_dagster.engine.progress import progress_for
from cascade_dagster.errors import CascadeError
from cascade_dagster.orchestration import metadata
from cascade_dagster.orchestration.checks import Check, recorded_value
from cascade_dagster.orchestration.locations import locate, mapped_partitions, params_of_partition
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.plan import nodes as n
from cascade_dagster.plan.fingerprints import digest
from cascade_dagster.plan.ops import Op, Output
from cascade_dagster.storage import leases
from cascade_dagster.storage.outputs import Stored


def output_name(kind: str, name: str) -> str:
    """Dagster's name for an op's output or input. The prefix keeps clear of its reserved words."""
    return f"{kind}_{name.replace('-', '_dash_')}"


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
        self.outputs = [output for output in self.op.outputs if output_name("out", output.name) in selected]
        self.traps = [name for name in self.op.traps if output_name("trap", name) in selected]
        self.checks = [check for check in step.checks if check.spec.key in context.selected_asset_check_keys]
        self.partitions = next(iter(self.specs.outputs.values())).partitions_def
        self.run_id = context.run.root_run_id or context.run_id

    def events(self) -> Iterator[Any]:
        runs: dict[str | None, OpRun] = {}
        if self.outputs or self.traps:
            try:
                runs = self._run_partitions()
            except ExpectationError as error:
                failed = (check for check in self.checks if any(stage.origin == error.origin for stage in check.stages))
                yield from (
                    check.result(1, description=str(error)) for check in failed if check.figure == "failed_rows"
                )
                raise
        values = {
            check.spec.key: max(check.measure(run.metrics) for run in runs.values()) for check in self._measured(runs)
        }
        for name in self.traps:
            yield self._materialized(
                self.specs.traps[name].key, runs, {key: run.traps[name] for key, run in runs.items()}
            )
        for output in sorted(self.outputs, key=lambda each: self.flow.nodes.index(each.node)):
            yield self._output(output, runs)
        for check in self.checks:
            value = values[check.spec.key] if check.spec.key in values else self._last_recorded(check)
            if value is not None:
                yield check.result(value)

    def _measured(self, runs: Mapping[str | None, OpRun]) -> list[Check]:
        """The checks that this run has figures for: those of the stages that it ran, or of the assets that it wrote."""
        ran = {stage.origin for run in runs.values() for stage in run.metrics.stages}
        written = {self.specs.outputs[output.name].key for output in self.outputs if not output.is_hand_off}
        return [
            check
            for check in self.checks
            if check.spec.asset_key in written or any(stage.origin in ran for stage in check.stages)
        ]

    def _last_recorded(self, check: Check) -> float | None:
        event = self.context.instance.get_latest_materialization_event(check.spec.asset_key)
        return (
            recorded_value(event.asset_materialization.metadata, check)
            if event and event.asset_materialization
            else None
        )

    def _run_partitions(self) -> dict[str | None, OpRun]:
        """One pass over a backfill's partitions would group across them, so each is run by itself, in order."""
        context, settings = self.context, self.engine.settings
        if self.partitions and not context.has_partitions:
            raise self.flow.origin.error(f"the flow {self.flow.name!r} is partitioned; choose a partition to run")
        keys: Sequence[str | None] = context.partition_keys if self.partitions else [None]
        # `memory` is for the machine, so ops that an executor starts side by side take turns. Ray has its own queue.
        turn = (
            nullcontext() if settings.ray_address else leases.locked(f"{node_folder()}/{digest(settings.storage)}.turn")
        )
        with turn, self.engine.runner(self.flow.origin) as runner, progress_for(context.log) as progress:
            return {key: self.engine.run_op(self._request(key), runner, context.log, progress) for key in keys}

    def _request(self, partition_key: str | None) -> Request:
        flow, engine, store = self.flow, self.engine, self.engine.store
        params = flow.param_values({**self.context.op_config, **params_of_partition(self.partitions, partition_key)})
        with flow.origin.blame():
            paths = {
                o.name: engine.output_path(o, tuple(self.specs.outputs[o.name].key.path), params) for o in flow.outputs
            }
            check_distinct(paths)
        own = digest(str(next(iter(self.specs.outputs.values())).key), partition_key or "")

        def path(output: Output) -> str:
            return f"{store.hand_offs}/{self.run_id}/{own}/{output.name}" if output.is_hand_off else paths[output.name]

        return Request(
            flow=flow,
            op=self.op,
            selected=[output.name for output in self.outputs],
            selected_traps=self.traps,
            params=params,
            partition_key=params.get("partition_key"),
            writer=f"{self.run_id} {own}",
            output_path=path,
            trap_path=lambda name: store.output_path(tuple(self.specs.traps[name].key.path), partition_key),
            stored=lambda output: Stored(path(output), None if partition_key is None else [str(partition_key)]),
            assets=lambda source: list(self._upstream(source, partition_key)),
            hashes_rows=True,
        )

    def _upstream(self, source: n.AssetSource, partition_key: str | None) -> Iterator[Any]:
        """Each partition that the source reads: where the engine stores it, or the table that its IO manager loads."""
        context, key = self.context, self.specs.source_key(source)
        upstream = context.job_def.asset_layer.get(key)
        for each in mapped_partitions(
            source.partition_mapping, self.partitions, partition_key, upstream.partitions_def
        ):
            if stored := locate(self.engine, context.instance, key, upstream.metadata, upstream.partitions_def, each):
                yield stored
                continue
            try:
                yield context.load_asset_value(
                    key, python_type=_returned_type(upstream.assets_def, key), partition_key=each
                )
            except FileNotFoundError:
                if source.missing == "error":
                    which = f"{key.to_user_string()}{f' ({each})' if each else ''}"
                    raise CascadeError(
                        f"{which} has no stored table; materialize it, or pass missing='empty'"
                    ) from None

    def _output(self, output: Output, runs: Mapping[str | None, OpRun]) -> Any:
        if output.is_hand_off:
            figures = metadata.op_figures(list(runs.values())[-1].metrics)
            return dg.Output(None, output_name("out", output.name), metadata=figures)
        written = {key: run.outputs[output.name] for key, run in runs.items()}
        lineage = metadata.column_lineage(list(runs.values())[-1].bound.written[output.name], self._assets_of)
        return self._materialized(self.specs.outputs[output.name].key, runs, written, lineage)

    def _assets_of(self, source: n.Node) -> list[dg.AssetKey]:
        """A bound source keeps the serial number of the stage that it stands for."""
        if source.origin.kind == "read":
            return [spec.key for name, spec in self.specs.outputs.items() if name == source.origin.name]
        written = (node for node in self.flow.nodes if node.origin.serial == source.origin.serial)
        return [key for node in written for key in self.specs.upstream_of(node)]

    def _materialized(
        self,
        key: dg.AssetKey,
        runs: Mapping[str | None, OpRun],
        written: Mapping[str | None, Written],
        more: Mapping[str, Any] | None = None,
    ) -> dg.MaterializeResult[Any]:
        entries = {}
        for partition, run in runs.items():
            checks = {
                check.spec.name: check.measure(run.metrics) for check in self.checks if check.spec.asset_key == key
            }
            entries = {
                **metadata.output_metadata(written[partition]),
                **metadata.op_metadata(Plan(self.flow, {self.op: run}), run),
                **({"checks": dg.MetadataValue.json(checks)} if checks else {}),
                **(more or {}),
            }
            if len(runs) > 1:
                self.context.get_step_execution_context().add_asset_metadata(entries, key, partition)
        version = metadata.data_version(list(written.values()))
        return dg.MaterializeResult(asset_key=key, metadata=entries if len(runs) == 1 else {}, data_version=version)


def _returned_type(assets: dg.AssetsDefinition, key: dg.AssetKey) -> type | None:
    """What the asset's function is annotated to return, which a database's IO manager needs in order to load it."""
    if not assets.is_executable:
        return None
    returned = assets.node_def.output_def_named(assets.get_output_name_for_asset_key(key)).dagster_type.typing_type
    return returned if isinstance(returned, type) and returned is not Any else None
