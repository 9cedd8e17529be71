"""The engine: runs, plans and tidies flows, with or without Dagster."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from cascade_dagster.engine import code
from cascade_dagster.engine.advice import Advice
from cascade_dagster.engine.binding import Request, source_names
from cascade_dagster.engine.budget import Budget
from cascade_dagster.engine.execution import OpRun, Written, run_op
from cascade_dagster.engine.explain import Plan
from cascade_dagster.engine.metrics import Metrics
from cascade_dagster.engine.progress import Progress, progress_for
from cascade_dagster.engine.settings import (
    Settings,
    default_memory,
    default_workers,
    parse_memory,
    parse_spill_threshold,
)
from cascade_dagster.engine.store import Store
from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import empty
from cascade_dagster.objects.tokens import TokenRegistry
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, fill, partition_params
from cascade_dagster.pipes.sources import asset_path
from cascade_dagster.plan.nodes import Node, TableSource
from cascade_dagster.plan.ops import Op, Output
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.runners.local import InlineRunner, LocalRunner
from cascade_dagster.storage import files, leases, pointers
from cascade_dagster.storage.outputs import Stored

LOG = logging.getLogger("cascade_dagster")


@dataclass(frozen=True)
class Result:
    """What a run stored and measured. It holds the versions that the run wrote, even if another run replaces them."""

    metrics: Metrics
    plan: Plan
    _outputs: Mapping[str, Written]
    _traps: Mapping[str, Written]

    @property
    def advice(self) -> list[Advice]:
        return self.plan.advice

    def table(self, name: str) -> pa.Table:
        """A sink's or checkpoint's rows, in memory."""
        return _named(self._outputs, "output", name).version.read().to_arrow()

    def trap(self, name: str) -> pa.Table:
        """A trap's rows, with `trap_stage` and `trap_error`."""
        return _named(self._traps, "trap", name).version.read().to_arrow()

    def path(self, name: str) -> str:
        """The folder of an output's or a trap's files."""
        return _named({**self._traps, **self._outputs}, "output", name).version.path


def _named(written: Mapping[str, Written], kind: str, name: str) -> Written:
    if name not in written:
        raise CascadeError(f"the run has no {kind} {name!r}; it has {list(written)}")
    return written[name]


class Engine:
    """Runs flows.

    - `storage`: a folder or `s3://` URI, for outputs without a path of their own and for scratch files.
    - `memory`: for all workers together, such as "2GB". By default, half of the machine's.
    - `workers`: tasks at once; by default one for each core. 0 runs everything in the caller's process.
    - `partitions`: shuffle every grouping and CoGroup into this many, instead of choosing from the sizes.
    - `spill_threshold`: a group over this many rows, or a size such as "64MB", goes to disk even if it fits.
    - `key_sets`: for each name, a path or the values.
    - `tokens`: a `TokenRegistry`, or what one takes.
    - `ray_address`: run the tasks on this Ray cluster. Every path must then be one that its nodes can reach.
    - `show_keys`: whether errors and metrics may name keys of 10,000 rows or more.
    - `retention_hours`: how long superseded versions and cached key sets stay.
    """

    def __init__(
        self,
        storage: str | os.PathLike[str] | None = None,
        *,
        memory: int | str | None = None,
        workers: int | None = None,
        partitions: int | None = None,
        spill_threshold: int | str | None = None,
        key_sets: Mapping[str, Any] | None = None,
        tokens: TokenRegistry | Mapping[int, Any] | str | None = None,
        ray_address: str | None = None,
        show_keys: bool = True,
        retention_hours: float = 6,
    ) -> None:
        with Origin.here("Engine").blame():
            self.settings = Settings(
                storage=files.absolute(storage or "cascade_storage"),
                memory=None if memory is None else parse_memory(memory),
                workers=workers,
                partitions=partitions,
                **parse_spill_threshold(spill_threshold),
                key_sets={
                    name: list(keys) if isinstance(keys, Iterator) else keys
                    for name, keys in dict(key_sets or {}).items()
                },
                tokens=TokenRegistry.of(tokens).with_site_tokens(),
                ray_address=ray_address or None,
                show_keys=show_keys,
                retention_hours=retention_hours,
            )
        self.store = Store(self.settings.storage)

    def run(
        self,
        flow: Flow,
        *,
        params: Mapping[str, Any] | None = None,
        partition_key: str | None = None,
        sources: Mapping[Any, Any] | None = None,
        log: logging.Logger = LOG,
    ) -> Result:
        """Run the flow and commit its outputs. `sources` replaces sources, by name or asset key, with tables."""
        with progress_for(log) as progress, self.runner(Origin.here("run")) as runner:
            runs = self._each_op(flow, params, partition_key, sources, runner, log, progress)
        metrics = Metrics()
        for run in runs.values():
            metrics.add(run.metrics)
        outputs = {o.name: run.outputs[o.name] for run in runs.values() for o in run.bound.outputs if not o.is_hand_off}
        traps = {name: written for run in runs.values() for name, written in run.traps.items()}
        return Result(metrics, Plan(flow, runs), outputs, traps)

    def plan(
        self,
        flow: Flow,
        *,
        params: Mapping[str, Any] | None = None,
        partition_key: str | None = None,
        sources: Mapping[Any, Any] | None = None,
    ) -> Plan:
        """What `run` would do, from the sources' schemas and a few sampled batches. No function is called."""
        return Plan(flow, self._each_op(flow, params, partition_key, sources, None, LOG, lambda *_: None))

    def vacuum(self) -> None:
        """Remove every superseded version, cached key set and dead run's file now. Runs that still read them fail."""
        with Origin.here("vacuum").blame():
            self.store.vacuum()

    @contextmanager
    def runner(self, origin: Origin) -> Iterator[Runner]:
        workers, address = self.settings.workers, self.settings.ray_address
        runner: Runner
        if workers == 0:
            runner = InlineRunner()
        elif address:
            with origin.blame():
                from cascade_dagster.runners.ray import RayRunner

                runner = RayRunner(address, workers)
        else:
            runner = LocalRunner(workers or default_workers())
        with closing(runner):
            yield runner

    def run_op(self, request: Request, runner: Runner | None, log: logging.Logger, progress: Progress) -> OpRun:
        """One op, for an orchestrator that runs each by itself."""
        settings = self.settings
        workers = runner.slots if runner else settings.workers or default_workers()
        memory = settings.memory or default_memory(runner.memory if isinstance(runner, Cluster) else None)
        budget = Budget(memory, workers, runner.is_one_machine if runner else not settings.ray_address)
        return run_op(request, settings, budget, runner, log, progress)

    def output_path(self, output: Output, key: tuple[str, ...], params: Mapping[str, Any]) -> str:
        if output.target.path is None:
            return self.store.output_path(key, params.get("partition_key"))
        return files.absolute(fill(output.target.path, params))

    def _each_op(
        self,
        flow: Flow,
        params: Mapping[str, Any] | None,
        partition_key: str | None,
        sources: Mapping[Any, Any] | None,
        runner: Runner | None,
        log: logging.Logger,
        progress: Progress,
    ) -> dict[Op, OpRun]:
        if not isinstance(flow, Flow):
            raise CascadeError(f"expected a cd.Flow(name, sinks=...), not {type(flow).__name__}")
        runs: dict[Op, OpRun] = {}
        with flow.origin.blame(), leases.working_folder(self.store.scratch) as hand_offs:
            values = _param_values(flow, params or {}, partition_key)
            tables = _replacements(flow, sources or {})
            paths = {output.name: self.output_path(output, (output.name,), values) for output in flow.outputs}
            check_distinct(paths)
            if len(flow.ops) > 1 and runner and not runner.runs_in_caller:
                # Or a function that cannot be pickled would fail only after earlier ops.
                code.pickled_sizes(code.functions_of(flow.nodes), runner.is_one_machine)

            def stored(output: Output) -> Stored | Node:
                run = next(run for op, run in runs.items() if output in op.outputs)
                if runner:
                    return run.outputs[output.name].version
                origin, schema = (
                    replace(output.node.origin, kind="read", name=output.name),
                    run.bound.roots[output.name].schema,
                )
                return TableSource(origin=origin, frame=empty(schema), stands_for=run.sizes[output.name])

            writer = uuid.uuid4().hex
            for op in flow.ops:
                request = Request(
                    flow=flow,
                    op=op,
                    selected=[output.name for output in op.outputs],
                    selected_traps=op.traps,
                    params=values,
                    partition_key=partition_key,
                    writer=writer,
                    output_path=lambda o: f"{hand_offs}/{o.name}" if o.is_hand_off else paths[o.name],
                    trap_path=lambda name: self.store.output_path((flow.name, name), partition_key),
                    stored=stored,
                    assets=lambda node: [self._stored_asset(node, partition_key)],
                    sources=tables,
                )
                runs[op] = self.run_op(request, runner, log, progress)
        return runs

    def _stored_asset(self, node: Any, partition_key: str | None) -> Stored:
        """Without Dagster, an asset is the output of that name in this engine's storage."""
        if node.partition_mapping is not None:
            raise CascadeError(
                "only Dagster can apply a partition mapping; run the flow there, or pass the table in sources="
            )
        whole = self.store.output_path(node.key, None)
        return Stored(whole if pointers.current_version(whole) else self.store.output_path(node.key, partition_key))


def check_distinct(paths: Mapping[str, str]) -> None:
    for name, path in paths.items():
        for other, outer in paths.items():
            if other != name and f"{path}/".startswith(f"{outer}/"):
                raise CascadeError(f"the outputs {name!r} and {other!r} would both be stored in {outer}")


def _param_values(flow: Flow, given: Mapping[str, Any], partition_key: str | None) -> dict[str, Any]:
    # Hooks can read any parameter, so only a flow without functions can tell that one is a mistake.
    unknown = [name for name in given if name not in flow.params and name not in PARTITION_PARAMS]
    if unknown and not code.functions_of(flow.nodes):
        raise CascadeError(f"the flow has no parameter {unknown[0]!r}; it has {list(flow.params)}")
    return flow.param_values({**partition_params(partition_key), **given})


def _replacements(flow: Flow, sources: Mapping[Any, Any]) -> dict[str, Any]:
    tables = {key if isinstance(key, str) else "/".join(asset_path(key)): table for key, table in sources.items()}
    known = [name for node in flow.nodes for name in source_names(node)]
    if unknown := [name for name in tables if name not in known]:
        raise CascadeError(f"the flow has no source {unknown[0]!r}; it has {known}")
    return tables
