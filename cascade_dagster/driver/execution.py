"""Runs one op, up to the point at which its outputs can be committed."""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import cast

import polars as pl

from cascade_dagster.driver import probe
from cascade_dagster.driver.binding import BoundOp, Request, bind
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.store import Store
from cascade_dagster.errors import CascadeError, Origin, explain
from cascade_dagster.frames import MIB, Schema, Size
from cascade_dagster.key_sets.published import Published, publish
from cascade_dagster.key_sets.sources import open_key_set
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.ops import Output
from cascade_dagster.operators import cache, traps
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.tasks import RunContext, process_name
from cascade_dagster.operators.writing import Drain, WriteOutput
from cascade_dagster.physical.lower import lower
from cascade_dagster.physical.planner import Planner
from cascade_dagster.physical.streams import Stream
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.progress import Progress
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.storage import files, leases
from cascade_dagster.storage.base import Destination, Sink, TaskWriter, Transaction
from cascade_dagster.storage.file_sinks import FileSink, HandOff
from cascade_dagster.storage.manifests import Version

_CLEARING_SECONDS = 10  # what is left on a machine that takes longer, its next run clears


@dataclass(frozen=True)
class Staged:
    """An output whose rows are written, and not yet visible."""

    origin: Origin
    transaction: Transaction
    rows: Version
    partition_key: str | None

    def commit(self) -> Version:
        """The new version; under a partition key, that key's rows."""
        with self.origin.blame():
            return self._own(self.transaction.commit())

    def outcome(self) -> Version | None:
        """After an interrupted commit."""
        version = self.transaction.outcome()
        return version and self._own(version)

    def _own(self, version: Version) -> Version:
        return version.for_keys(None if self.partition_key is None else [self.partition_key])

    def tidy(self, retention_seconds: float, log: logging.Logger) -> None:
        with only_logged(log, f"old versions of {self.origin.label} could not be removed"):
            self.transaction.tidy(retention_seconds)


@dataclass(frozen=True)
class OpRun:
    bound: BoundOp
    metrics: Metrics
    phases: list[str]
    sizes: dict[str, Size]
    outputs: dict[str, Staged]
    traps: dict[str, Staged]


def run_op(
    request: Request, settings: Settings, budget: Budget, runner: Runner | None, log: logging.Logger, progress: Progress
) -> OpRun:
    """Without a runner, plans the op from estimates and writes no output."""
    started = time.perf_counter()
    bound = bind(request, settings)
    with request.flow.origin.blame(), ExitStack() as cleanup:
        run = _Execution(request, settings, bound, budget, runner, log, progress, cleanup).run()
    run.metrics.seconds = time.perf_counter() - started
    return run


class _Execution:
    def __init__(
        self,
        request: Request,
        settings: Settings,
        bound: BoundOp,
        budget: Budget,
        runner: Runner | None,
        log: logging.Logger,
        progress: Progress,
        cleanup: ExitStack,
    ) -> None:
        self.request, self.settings, self.bound, self.runner = request, settings, bound, runner
        self.log, self.store = log, Store(settings.storage)
        self.functions = code.functions_of(bound.nodes)
        self.transactions = {output.name: self._begin_output(output) for output in bound.outputs if runner}
        self.scratch = cleanup.enter_context(leases.working_folder(self.store.scratch))
        # Without retention, any run's clean-up would take a cached key set from under this one.
        self.cache_folder = self.store.cache if runner and settings.retention_seconds else self.scratch
        context = self._context(budget)
        cleanup.callback(cache.forget if context.is_scratch_local else self._clear_machines, context.id)
        self.scheduler = Scheduler(request.op.name, context, budget, runner, log, progress)
        self.planner = Planner(self.scheduler, settings.partitions, request.flow.disabled)

    def _begin(self, origin: Origin, sink: Sink, schema: Schema, destination: Destination) -> Transaction:
        with origin.blame():
            if not isinstance(sink, HandOff):
                self.store.remember(destination.path, destination.root)
            return sink.begin(schema, destination, self.request.transactions)

    def _begin_output(self, output: Output) -> Transaction:
        schema = self.bound.roots[output.name].schema
        return self._begin(output.origin, output.target, schema, self.request.destination(output))

    def _context(self, budget: Budget) -> RunContext:
        settings = self.settings
        return RunContext(
            id=uuid.uuid4().hex,
            driver=process_name(),
            scratch=self.scratch,
            is_scratch_local=budget.is_one_machine and not files.is_remote(self.scratch),
            batch_bytes=budget.batch_bytes,
            params=self.request.params,
            key_sets={name: self._for_functions(name) for name in settings.key_sets} if self.functions else {},
            trap_schemas=self.bound.traps,
            token_meanings=settings.tokens.meanings,
            spill_rows=settings.spill_rows,
            spill_bytes=settings.spill_bytes,
            show_keys=settings.show_keys,
        )

    def _clear_machines(self, run: str) -> None:
        cache.clear_machine(run)
        if isinstance(self.runner, Cluster):
            self.runner.on_each_machine(cache.clear_machine, run, _CLEARING_SECONDS)

    def _for_functions(self, name: str) -> Published | str:
        """Any function may look into any key set. One that cannot be read is an error only for those that do."""
        try:
            return publish(open_key_set(name, self.settings.key_sets, None, self.request.snapshots), self.cache_folder)
        except (CascadeError, OSError) as error:
            return explain(error)

    def _ship_code(self) -> dict[Origin, int]:
        context, runner = self.scheduler.context, self.runner
        shipped = code.Code({id(function): function for _, function in self.functions}, self.settings.tokens)
        cache.state_of(context.id).load("code", lambda: shipped)
        is_needed = self.functions or self.bound.traps or isinstance(runner, Cluster)
        if (runner and runner.runs_in_caller) or not is_needed:
            return {}
        budget = self.scheduler.budget
        sizes = code.pickled_sizes(self.functions, budget.is_one_machine)
        packages = code.ship(shipped, self.bound.nodes, context.code_path, budget.is_one_machine)
        if isinstance(runner, Cluster):
            probe.check_cluster(runner, context, budget, packages, list(self._paths_for_tasks()))
        return sizes

    def _paths_for_tasks(self) -> Iterator[str]:
        yield from (path for node in self.bound.nodes if isinstance(node, n.Scan) for path in node.snapshot.paths())
        yield from (path for transaction in self.transactions.values() for path in transaction.paths())

    def run(self) -> OpRun:
        function_bytes = self._ship_code()
        key_sets = {}
        for node, source in self.bound.key_sets.items():
            with node.origin.blame():
                key_sets[node] = publish(source, self.cache_folder)
        streams = lower(self.planner, self.bound.roots, key_sets, self.settings.tokens)
        sizes = {name: stream.size for name, stream in streams.items()}
        staged = {}
        for output in self.bound.outputs:
            stream, transaction = streams.pop(output.name), self.transactions.get(output.name)
            if each := self._stage(output.origin, stream, transaction, allows_pickles=output.is_hand_off):
                staged[output.name] = each
        for name, stream in streams.items():
            stage = self.planner.stage(self.bound.roots[name].origin, "for its trap")
            self.scheduler.run(
                [Drain(stage=stage, schema={}, inputs=(t,)) for t in self.planner.resolved(stream).tasks]
            )

        trapped = {}
        if self.runner:
            self._check()
            trapped = {name: self._stage_trap(name, schema) for name, schema in self.bound.traps.items()}
            with only_logged(self.log, "old key sets could not be removed"):
                self.store.clear_key_sets(self.settings.retention_seconds)
        return OpRun(self.bound, self._metrics(function_bytes, trapped), self.scheduler.phases, sizes, staged, trapped)

    def _stage(
        self, origin: Origin, stream: Stream, transaction: Transaction | None, *, allows_pickles: bool = False
    ) -> Staged | None:
        stream, budget = self.planner.resolved(stream), self.planner.budget
        is_serial = transaction is not None and transaction.task_writer.is_serial
        tasks = stream.tasks
        if is_serial and len(tasks) > 1:  # made in parallel, and only then written in order
            tasks = (self.planner.in_order(origin, self.planner.stored(origin, stream)),)
        writer = WriteOutput(
            stage=self.planner.stage(origin, "write"),
            schema=stream.schema,
            threads=max(1, budget.slots // len(tasks)) if budget.is_one_machine else 1,
            writer=cast(TaskWriter, transaction and transaction.task_writer),
            hashes_rows=self.request.hashes_rows,
            allows_pickles=allows_pickles,
            even_if_empty=is_serial,
        )
        reports = self.scheduler.run([replace(writer, inputs=(task,)) for task in tasks])
        if transaction is None:
            return None
        if not any(report.output for report in reports):
            nothing = Read(stage=writer.stage, schema=stream.schema, parts=())
            reports = self.scheduler.run([replace(writer, inputs=(nothing,), even_if_empty=True)])
        rows = transaction.stage([record for report in reports for record in report.output])
        return Staged(origin, transaction, rows, self.request.partition_key)

    def _trapped(self, name: str) -> list[Blocks]:
        return [blocks for trap, blocks in self.scheduler.report.trapped if trap == name]

    def _check(self) -> None:
        self.scheduler.check_shuffles()
        for node in self.bound.nodes:
            if isinstance(node, n.Scan):
                with node.origin.blame():
                    node.snapshot.check_unchanged()
        limits = {node.origin: node.trap for node in self.bound.nodes if node.trap}
        firsts = {name: next(blocks.read(MIB)) for name, blocks in reversed(self.scheduler.report.trapped)}
        examples = {
            name: rows["trap_error"][0].partition(":")[0] for name, rows in firsts.items()
        }  # the rest may quote a row
        for warning in traps.check_shares(self.scheduler.report.meters, limits, examples):
            self.log.warning(warning)

    def _stage_trap(self, name: str, schema: Schema) -> Staged:
        first = next(node for node in self.request.op.nodes if node.trap and node.trap.name == name)
        origin, blocks = replace(first.origin, kind="trap", name=name), self._trapped(name)
        stream = self.planner.reading(self.planner.stage(origin, "read"), schema, self.planner.dealt(blocks))
        if as_text := traps.columns_with_pickles(blocks, schema):
            stage, schema = self.planner.stage(origin, "repr"), schema | dict.fromkeys(as_text, pl.String())
            stream = stream.then(
                lambda t: traps.ObjectsAsText(stage=stage, schema=schema, inputs=(t,), columns=as_text)
            )
        staged = self._stage(
            origin, stream, self._begin(origin, FileSink(), schema, self.request.trap_destination(name))
        )
        assert staged is not None
        return staged

    def _metrics(self, function_bytes: dict[Origin, int], trapped: Mapping[str, Staged]) -> Metrics:
        scheduler, report = self.scheduler, self.scheduler.report
        return Metrics(
            stages=dict(sorted(report.meters.items(), key=lambda item: item[0].number)),
            tasks=scheduler.tasks,
            by_shuffle=scheduler.shuffles,
            choices=scheduler.choices,
            counters=report.counters,
            classes=report.classes,
            trapped=Counter({name: staged.rows.manifest.rows for name, staged in trapped.items()}),
            function_bytes=function_bytes,
            key_set_loads=report.key_set_loads,
            cache_fetches=report.cache_fetches,
            skipped_rows=scheduler.skipped_rows,
            peak_memory_bytes=sum(report.memory_growth.values()),
        )


@contextmanager
def only_logged(log: logging.Logger, what: str) -> Iterator[None]:
    """A failure to tidy up must not fail the run."""
    try:
        yield
    except (OSError, CascadeError) as error:
        log.warning(f"{what}: {error}")
