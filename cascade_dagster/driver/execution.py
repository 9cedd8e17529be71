"""Runs one op, up to the point at which its outputs can be committed."""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

import polars as pl

from cascade_dagster.driver import probe, statistics
from cascade_dagster.driver.binding import BoundOp, Request, bind
from cascade_dagster.driver.loop import Loop, only_samples_sources
from cascade_dagster.driver.results import StageStore
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.store import Store
from cascade_dagster.errors import CascadeError, Origin, explain
from cascade_dagster.frames import MIB, Schema
from cascade_dagster.key_sets.published import Published, publish
from cascade_dagster.key_sets.sources import open_key_set
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators import cache, traps
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.tasks import RunContext, process_name
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import Target
from cascade_dagster.physical.stages import PhysicalPlan
from cascade_dagster.physical.statistics import Statistics
from cascade_dagster.reporting.explain import OpPlan
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.progress import Progress
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.runners.local import InlineRunner
from cascade_dagster.storage import files, leases
from cascade_dagster.storage.base import Destination, Sink, Transaction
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

    def check(self) -> None:
        with self.origin.blame():
            self.transaction.check()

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
    plan: OpPlan
    outputs: dict[str, Staged] = field(default_factory=dict)
    traps: dict[str, Staged] = field(default_factory=dict)

    @property
    def metrics(self) -> Metrics:
        return self.plan.metrics


def run_op(
    request: Request, settings: Settings, budget: Budget, runner: Runner, log: logging.Logger, progress: Progress
) -> OpRun:
    started = time.perf_counter()
    bound = bind(request, settings)
    with request.flow.origin.blame(), ExitStack() as cleanup:
        run = _Execution(request, settings, bound, budget, runner, log, progress, cleanup).run()
    run.metrics.seconds = time.perf_counter() - started
    return run


def explain_op(request: Request, settings: Settings, budget: Budget) -> OpRun:
    """The plan from estimates, and from samples of the sources."""
    bound, log = bind(request, settings), logging.getLogger(__name__)
    settings = replace(settings, retention_hours=0)  # so that no key set stays in the cache
    with request.flow.origin.blame(), ExitStack() as cleanup, closing(InlineRunner()) as runner:
        return _Execution(request, settings, bound, budget, runner, log, lambda *_: None, cleanup).explain()


class _Execution:
    def __init__(
        self,
        request: Request,
        settings: Settings,
        bound: BoundOp,
        budget: Budget,
        runner: Runner,
        log: logging.Logger,
        progress: Progress,
        cleanup: ExitStack,
    ) -> None:
        self.request, self.settings, self.bound, self.budget, self.runner = request, settings, bound, budget, runner
        self.log, self.store, self.functions = log, Store(settings.storage), code.functions_of(bound.nodes)
        self.scratch = cleanup.enter_context(leases.working_folder(self.store.scratch))
        # Without retention, any run's clean-up would take a cached key set from under this one.
        self.cache_folder = self.store.cache if settings.retention_seconds else self.scratch
        self.context, self.stages = self._context(), StageStore(settings.spill_rows)
        cleanup.callback(cache.forget if self.context.is_scratch_local else self._clear_machines, self.context.id)
        self.scheduler = Scheduler(self.context, budget, self.stages.shuffles, runner, log, progress)
        has_threshold, in_caller = bool(settings.spill_rows or settings.spill_bytes), settings.workers == 0
        options = Options(request.op.name, budget, settings.partitions, request.flow.disabled, has_threshold, in_caller)
        self.loop = Loop(options, self.stages, self.scheduler)

    def _context(self) -> RunContext:
        settings = self.settings
        calls_python = self.functions or any(each.calls_python for node in self.bound.nodes for each in node.formulas)
        return RunContext(
            id=uuid.uuid4().hex,
            driver=process_name(),
            scratch=self.scratch,
            is_scratch_local=self.budget.is_one_machine and not files.is_remote(self.scratch),
            batch_bytes=self.budget.batch_bytes,
            params=self.request.params,
            key_sets={name: self._for_functions(name) for name in settings.key_sets} if calls_python else {},
            trap_schemas=self.bound.traps,
            token_meanings=settings.tokens.meanings,
            canonical_tokens=frozenset(token for token, codec in settings.tokens.codecs.items() if codec.canonical),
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

    def _statistics(self) -> Statistics:
        key_sets = {}
        for node, source in self.bound.key_sets.items():
            with node.origin.blame():
                key_sets[node] = [publish(source, self.cache_folder).blocks]
        return statistics.gather(self.bound.roots, key_sets, self.budget)

    def explain(self) -> OpRun:
        known, targets = self._statistics(), {output.name: Target(output.origin) for output in self.bound.outputs}
        physical = self.loop.run(self.bound.roots, targets, known, only=only_samples_sources)
        sizes = code.pickled_sizes(self.functions, self.budget.is_one_machine)
        return OpRun(self.bound, self._plan(physical, Metrics(choices=list(physical.choices), function_bytes=sizes)))

    def run(self) -> OpRun:
        request, bound, transactions, targets = self.request, self.bound, {}, {}
        for output in bound.outputs:
            schema, name = bound.written[output.name].schema, output.name
            transactions[name] = self._begin(output.origin, output.target, schema, request.destination(output))
            targets[name] = Target(
                output.origin, transactions[name].task_writer, request.hashes_rows, output.is_hand_off
            )
        known = self._statistics()
        function_bytes = self._ship_code(known.digests, transactions.values())
        physical = self.loop.run(bound.roots, targets, known)
        outputs = {name: self._staged(physical, name, targets[name], each) for name, each in transactions.items()}
        self._check()
        trapped = {name: self._write_trap(name, schema) for name, schema in bound.traps.items()}
        with only_logged(self.log, "old key sets could not be removed"):
            self.store.clear_key_sets(self.settings.retention_seconds)
        metrics = Metrics.of(self.scheduler.report, self.scheduler.tasks, self.stages.shuffles, physical.choices)
        metrics.trapped = Counter({name: staged.rows.manifest.rows for name, staged in trapped.items()})
        metrics.skipped_rows = sum(source.skipped_rows for source in known.sources.values())
        metrics.function_bytes = function_bytes
        return OpRun(bound, self._plan(physical, metrics), outputs, trapped)

    def _plan(self, physical: PhysicalPlan, metrics: Metrics) -> OpPlan:
        writes = [*(output.name for output in self.bound.outputs), *(f"trap {name}" for name in self.bound.traps)]
        return OpPlan(writes, self.bound.rules_fired, physical, metrics)

    def _begin(self, origin: Origin, sink: Sink, schema: Schema, destination: Destination) -> Transaction:
        with origin.blame():
            if not isinstance(sink, HandOff):
                self.store.remember(destination.path, destination.root)
            return sink.begin(schema, destination, self.request.transactions)

    def _staged(self, physical: PhysicalPlan, name: str, target: Target, transaction: Transaction) -> Staged:
        records = [record for stage in physical.writes[name] for record in self.stages.results[stage.digest].records]
        return Staged(target.origin, transaction, transaction.stage(records), self.request.partition_key)

    def _ship_code(self, digests: Mapping[n.Node, str], transactions: Iterable[Transaction]) -> dict[Origin, int]:
        context, runner, nodes = self.context, self.runner, self.bound.nodes
        functions = {
            code.function_key(digests[node], name): function
            for node in nodes
            for name, function in code.functions_in(node).items()
        }
        shipped = code.Code(functions, self.settings.tokens)
        cache.state_of(context.id).load("code", lambda: shipped)
        if runner.runs_in_caller or not (functions or self.bound.traps or isinstance(runner, Cluster)):
            return {}
        sizes = code.pickled_sizes(self.functions, runner.is_one_machine)
        packages = code.ship(shipped, nodes, context.code_path, runner.is_one_machine)
        if isinstance(runner, Cluster):
            paths = [path for node in nodes if isinstance(node, n.Scan) for path in node.snapshot.paths()]
            paths += (path for transaction in transactions for path in transaction.paths())
            probe.check_cluster(runner, context, self.budget, packages, paths)
        return sizes

    def _check(self) -> None:
        self.scheduler.check_shuffles()
        for node in self.bound.nodes:
            if isinstance(node, n.Scan):
                with node.origin.blame():
                    node.snapshot.check_unchanged()
        limits = {node.origin: node.trap for node in self.bound.nodes if node.trap}
        firsts = {name: next(blocks.read(MIB)) for name, blocks in reversed(self.scheduler.report.trapped)}
        # Only the kind of error: the rest may quote a row.
        examples = {name: rows["trap_error"][0].partition(":")[0] for name, rows in firsts.items()}
        for warning in traps.check_shares(self.scheduler.report.meters, limits, examples):
            self.log.warning(warning)

    def _write_trap(self, name: str, schema: Schema) -> Staged:
        first = next(node for node in self.request.op.nodes if node.trap and node.trap.name == name)
        origin = replace(first.origin, kind="trap", name=name)
        blocks = [blocks for trap, blocks in self.scheduler.report.trapped if trap == name]
        roots = {name: (source := n.StoredSource(origin=origin, role="read", columns=schema))}
        as_text = traps.columns_with_pickles(blocks, schema)
        schema = schema | dict.fromkeys(as_text, pl.String())
        transaction = self._begin(origin, FileSink(), schema, self.request.trap_destination(name))
        target = Target(origin, transaction.task_writer, self.request.hashes_rows, as_text=as_text)
        physical = self.loop.run(roots, {name: target}, statistics.gather(roots, {source: blocks}, self.budget))
        return self._staged(physical, name, target, transaction)


@contextmanager
def only_logged(log: logging.Logger, what: str) -> Iterator[None]:
    """A failure to tidy up must not fail the run."""
    try:
        yield
    except (OSError, CascadeError) as error:
        log.warning(f"{what}: {error}")
