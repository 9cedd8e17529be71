"""Runs one op, up to the point at which its outputs can be committed."""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from cascade_dagster.driver import probe, statistics
from cascade_dagster.driver.binding import BoundOp, bind
from cascade_dagster.driver.keeping import Keeping
from cascade_dagster.driver.loop import Finished, Loop, only_samples_sources
from cascade_dagster.driver.merging import Merger
from cascade_dagster.driver.op_runs import OpRun, Staged, only_logged
from cascade_dagster.driver.recipes import Recipes
from cascade_dagster.driver.requests import Request
from cascade_dagster.driver.results import StageStore
from cascade_dagster.driver.reuse import MustRunError, Reuse
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.store import Store
from cascade_dagster.errors import CascadeError, Origin, explain
from cascade_dagster.frames import MIB, Schema, concat
from cascade_dagster.key_sets.published import Published, publish
from cascade_dagster.key_sets.sources import KeySource, open_key_set
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots
from cascade_dagster.operators import cache, traps
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.meters import Meter, Tag
from cascade_dagster.operators.tasks import RunContext, process_name
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import Target
from cascade_dagster.physical.stages import PhysicalPlan, Stage
from cascade_dagster.physical.statistics import Statistics
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.op_plans import OpPlan
from cascade_dagster.reporting.progress import SILENT, Progress
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.runners.local import InlineRunner
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.storage import files, leases
from cascade_dagster.storage.base import Destination, Merging, Sink, Transaction, Workspace
from cascade_dagster.storage.databases.sources import Query
from cascade_dagster.storage.file_sinks import FileSink

_CLEARING_SECONDS = 10  # what is left on a machine that takes longer, its next run clears


@dataclass(frozen=True)
class Means:
    """What an op is run with, and where it says how it is going."""

    settings: Settings
    budget: Budget
    runner: Runner
    log: logging.Logger
    progress: Progress


def run_op(request: Request, means: Means) -> OpRun:
    settings = means.settings
    started, keeping = time.perf_counter(), None
    with ExitStack() as reading:  # which ends before any commit, since a database's reader can hold that up
        with request.flow.origin.blame():
            scratch = request.transactions.enter_context(leases.working_folder(Store(settings.storage).scratch))
            if "reuse" not in request.flow.disabled:
                keeping = Keeping(request, settings, scratch)
        workspace = Workspace(scratch, reading, means.budget.slots)
        request = replace(request, snapshots=replace(request.snapshots, memo=keeping, workspace=workspace))
        passes = list[Metrics]()
        bound = bind(request, settings, partial(_evaluate, request, means, scratch, passes))
        while True:
            with request.flow.origin.blame(), ExitStack() as cleanup:
                cleanup.callback(leases.empty, scratch)
                execution = _Execution(request, means, bound, cleanup, scratch, keeping)
                try:
                    run = execution.run()
                except CascadeError:
                    if keeping and execution.reuse and keeping.forget_damaged(execution.reuse.used):
                        means.log.warning("a result that an earlier run kept is damaged or gone, so it is made again")
                        continue
                    raise
            for each in passes:
                run.metrics.source_rows += each.source_rows
                run.metrics.tasks += each.tasks
            run.metrics.seconds = time.perf_counter() - started
            return run


def explain_op(request: Request, settings: Settings, budget: Budget) -> OpRun:
    """The plan from estimates, and from samples of the sources."""
    settings = replace(settings, retention_hours=0)  # so that no key set stays in the cache
    with request.flow.origin.blame(), ExitStack() as cleanup, closing(InlineRunner()) as runner:
        scratch = cleanup.enter_context(leases.working_folder(Store(settings.storage).scratch))
        request = replace(
            request, snapshots=replace(request.snapshots, workspace=Workspace(scratch, cleanup, budget.slots))
        )
        means = Means(settings, budget, runner, logging.getLogger(__name__), SILENT)
        bound = bind(request, settings, partial(_evaluate, request, means, scratch, []))
        return _Execution(request, means, bound, cleanup, scratch).explain()


def _evaluate(request: Request, means: Means, scratch: str, passes: list[Metrics], bound: BoundOp) -> pl.DataFrame:
    """What it measures is added to `passes`."""
    with ExitStack() as cleanup:
        request = replace(request, stops_early=False)
        execution = _Execution(request, means, bound, cleanup, scratch)
        rows = execution.rows()
        passes.append(Metrics(tasks=execution.scheduler.tasks, source_rows=execution.scheduler.source_rows))
        return rows


class _Execution:
    def __init__(
        self,
        request: Request,
        means: Means,
        bound: BoundOp,
        cleanup: ExitStack,
        scratch: str,
        keeping: Keeping | None = None,
    ) -> None:
        settings, budget, runner, log = means.settings, means.budget, means.runner, means.log
        self.request, self.settings, self.bound, self.budget, self.runner = request, settings, bound, budget, runner
        self.log, self.store, self.functions = log, Store(settings.storage), code.functions_of(bound.nodes)
        self.scratch, self.keeping = scratch, keeping
        # Without retention, any run's clean-up would take a cached key set from under this one.
        self.cache_folder = self.store.cache if settings.retention_seconds else self.scratch
        self.context, self.stages = self._context(), StageStore(settings.spill_rows)
        cleanup.callback(cache.forget if self.context.is_scratch_local else self._clear_machines, self.context.id)
        self.scheduler = Scheduler(self.context, budget, self.stages.shuffles, runner, log, means.progress)
        has_threshold, in_caller = bool(settings.spill_rows or settings.spill_bytes), settings.workers == 0
        planned = keeping.budget_for_plans(budget) if keeping and self.functions else budget
        options = Options(
            request.op.name,
            planned,
            settings.partitions,
            request.flow.disabled,
            has_threshold,
            in_caller,
            request.stops_early,
        )
        self.loop = Loop(options, self.stages, self.scheduler)
        self.reuse: Reuse | None = None
        self.counted: Mapping[Tag, Meter] = {}
        self.physical = PhysicalPlan([], [], {}, {}, 0)
        self.skipped_rows, self.scans = 0, list[n.Scan]()
        published = {node: self._published(node, source) for node, source in bound.key_sets.items()}
        self.stored: dict[n.Node, Sequence[Any]] = {node: [each.blocks] for node, each in published.items()}
        self.recipes = Recipes.of(request, settings, bound, self.context.key_sets, published, lasting=bool(keeping))

    def _published(self, node: n.Node, source: KeySource) -> Published:
        with node.origin.blame():
            return publish(source, self.cache_folder)

    def _context(self) -> RunContext:
        settings = self.settings
        calls_python = self.functions or any(each.calls_python for node in self.bound.nodes for each in node.formulas)
        return RunContext(
            id=uuid.uuid4().hex,
            driver=process_name(),
            scratch=self.scratch,
            results=self.keeping.shelf.own if self.keeping else self.scratch,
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

    def _statistics(self, roots: Roots) -> Statistics:
        return statistics.gather(roots, self.stored, self.loop.options.budget, self.recipes.with_rows(roots))

    def explain(self) -> OpRun:
        roots, targets = self.bound.roots, {output.name: Target(output.origin) for output in self.bound.outputs}
        physical = self.loop.run(roots, targets, self._statistics(roots), only=only_samples_sources)
        sizes = code.pickled_sizes(self.functions, self.budget.is_one_machine)
        return OpRun(self.bound, self._plan(physical, Metrics(choices=list(physical.choices), function_bytes=sizes)))

    def rows(self) -> pl.DataFrame:
        (root,) = self.bound.roots.values()
        self._ship_code(())
        return concat(list(self._blocks_of(root, root.origin).read(MIB)), root.schema)

    def _blocks_of(self, node: n.Node, origin: Origin) -> Blocks:
        return Blocks.joined(
            [report.blocks for report in self._run_result(node, Target(origin, is_kept=True), ()).last]
        )

    def run(self) -> OpRun:
        request, bound, transactions, targets = self.request, self.bound, {}, {}
        sources = (each.source for each in request.op.sources if isinstance(each, n.ExternalSource))
        queries = tuple(each.sql for each in sources if isinstance(each, Query))
        for output in bound.outputs:
            schema, name = bound.written[output.name].schema, output.name
            destination = replace(request.destination(output), queries=queries)
            transactions[name] = self._begin(output.origin, output.target, schema, destination)
            targets[name] = Target(
                output.origin, transactions[name].task_writer, request.hashes_rows, output.is_hand_off
            )
        function_bytes = self._ship_code(transactions.values())
        merges = {output.name: output.target.merging for output in bound.outputs if output.target.merging}
        reusable = {
            name: each for name, each in targets.items() if transactions[name].keeps_files and name not in merges
        }
        rest, records = self._reusing(reusable, transactions)
        if rest:
            first = targets | {name: Target(targets[name].origin, is_kept=True) for name in merges}
            physical = self._run_plan(rest, first, self._statistics(rest), always_runs=True)
            records |= {name: self._records(stages) for name, stages in physical.writes.items()}
            for name, merging in merges.items():
                changes = self.stages.results[physical.writes[name][0].digest].blocks
                with targets[name].origin.blame():
                    records[name] = self._merged(changes, rest[name].schema, merging, targets[name], transactions[name])
        outputs = {name: self._staged(targets[name], each, records[name]) for name, each in transactions.items()}
        self.counted = {tag: replace(meter) for tag, meter in self.scheduler.report.meters.items()}
        if self.reuse:
            self.scheduler.report.add_earlier(self.reuse.replayed)
        errors = {name: traps.errors_by_kind(self._trapped(name)) for name in bound.traps}
        if not request.stops_early:
            self._check(errors)
        wanted = {} if request.is_look else bound.traps
        physical, trapped = self.physical, {name: self._write_trap(name, each) for name, each in wanted.items()}
        with only_logged(self.log, "old key sets could not be removed"):
            if not request.is_look:
                self.store.clear_key_sets(self.settings.retention_seconds)
        metrics = self._metrics(physical)
        metrics.trapped = Counter({name: staged.files.rows for name, staged in trapped.items()})
        metrics.function_bytes = function_bytes
        run = OpRun(bound, self._plan(physical, metrics), outputs, trapped, errors)
        if not (self.keeping and self.reuse):
            return run
        by_place = {place: transactions[name] for name, place in self.reuse.outputs.items()}
        return replace(run, keep=partial(self.keeping.finish, self.reuse.results, by_place))

    def _merged(
        self, changes: Blocks, schema: Schema, merging: Merging, target: Target, transaction: Transaction
    ) -> list[Any]:
        def source(blocks: Blocks, columns: Schema) -> n.Node:
            made = n.StoredSource(origin=target.origin, role="read new rows", columns=columns, units=blocks.paths)
            self.stored[made] = [blocks]
            return made

        for file, meanings in stored.tokens() if (stored := transaction.merged_into()) else ():
            self.settings.tokens.check_stored(meanings, file)
        merger = Merger(
            target.origin, merging.on, self.budget.batch_bytes, partial(self._blocks_of, origin=target.origin), source
        )
        written = (self._run_result(each, target, ()) for each in merger.rows_to_write(changes, schema, transaction))
        return [record for finished in written for report in finished.last for record in report.records]

    def _reusing(
        self, targets: Mapping[str, Target], transactions: Mapping[str, Transaction]
    ) -> tuple[Roots, dict[str, list[Any]]]:
        """The roots that must run whole, and the records of the outputs that need not."""
        if self.keeping is None:
            return self.bound.roots, {}
        old, most = self.keeping.old, self.settings.reuse_limit / 8
        own = self.keeping.shelf, self.recipes, most, self.stored
        rest = None
        if any(unit.blocks is None for each in old for unit in each.units):
            self.reuse = Reuse(old, *own, run=None)
            with suppress(MustRunError):
                rest = self.reuse.resolve(self.bound.roots, targets, transactions)
        if rest != {} or self.reuse is None:
            self.reuse = Reuse(old, *own, run=self._run_result)
            rest = self.reuse.resolve(self.bound.roots, targets, transactions)
        results = {name: self.reuse.results[place] for name, place in self.reuse.outputs.items()}
        return rest, {name: [r for unit in each.units for r in unit.records] for name, each in results.items()}

    def _run_plan(
        self, roots: Roots, targets: Mapping[str, Target], known: Statistics, *, always_runs: bool, **options: Any
    ) -> PhysicalPlan:
        if self.keeping:
            logic, sizes = self.recipes.without_rows(roots), self.keeping.sizes
            known = replace(known, expected_rows=sizes.expected(logic, known))
            physical = self.loop.run(roots, targets, known, self.keeping.journal(always_runs=always_runs), **options)
            sizes.count(logic, known, physical.guessed, self.scheduler.report.meters)
        else:
            physical = self.loop.run(roots, targets, known, **options)
        self.physical += physical
        self.skipped_rows += sum(source.skipped_rows for source in known.sources.values())
        self.scans += (node for node in known.sources if isinstance(node, n.Scan))
        return physical

    def _run_result(self, root: n.Node, target: Target, by_file: Collection[n.Node]) -> Finished:
        known, before = self._statistics({"": root}), len(self.scheduler.reports)
        owners = {
            id(part): (node, getattr(part, "file_identity", None) or self.recipes.files(node)[0])
            for node in by_file
            for part in (known.sources[node].parts if node in known.sources else ())
        }
        sources = {node: replace(each, by_file=node in by_file) for node, each in known.sources.items()}
        plan = self._run_plan(
            {"": root}, {"": target}, replace(known, sources=sources), always_runs=False, owners=owners
        )
        last = [self.stages.results[stage.digest] for stage in plan.writes[""]]
        reports = [report for each in last for report in each.reports]
        return Finished(self.scheduler.reports[before:], reports, last[0].units if len(last) == 1 else None)

    def _records(self, stages: Sequence[Stage]) -> list[Any]:
        return [r for stage in stages for report in self.stages.results[stage.digest].reports for r in report.records]

    def _metrics(self, physical: PhysicalPlan) -> Metrics:
        scheduler = self.scheduler
        measured = scheduler.report, scheduler.tasks, self.stages.shuffles, physical.choices
        metrics = Metrics.of(*measured, show_keys=self.settings.show_keys)
        metrics.skipped_rows, metrics.source_rows = self.skipped_rows, scheduler.source_rows
        resumed = [report.seconds for report in scheduler.reports if report.is_reused]
        metrics.resumed_tasks, metrics.resumed_seconds = len(resumed), sum(resumed)
        notes = self.reuse.notes if self.reuse else []
        metrics.reuse = (
            [replace(each, why="`refresh` was asked for") for each in notes] if self.request.refresh else notes
        )
        return metrics

    def _plan(self, physical: PhysicalPlan, metrics: Metrics) -> OpPlan:
        bound, planned = self.bound, self.bound.nodes
        origins = {each.origin for each in planned} | {each.origin for each in bound.outputs}
        reused = origins - self.scheduler.ran if metrics.reused_share else ()
        return OpPlan(
            self.request.op,
            bound.outputs,
            list(bound.traps),
            planned,
            bound.rewrites,
            physical,
            metrics,
            reused,
            self.counted,
        )

    def _begin(self, origin: Origin, sink: Sink, schema: Schema, destination: Destination) -> Transaction:
        with origin.blame():
            if type(sink) is FileSink:
                self.store.remember(destination.path, destination.root)
            return sink.begin(schema, destination, self.request.transactions)

    def _staged(self, target: Target, transaction: Transaction, records: Sequence[Any]) -> Staged:
        return Staged(target.origin, transaction, transaction.stage(records), self.request.partition_key)

    def _ship_code(self, transactions: Iterable[Transaction]) -> dict[Origin, int]:
        context, runner, nodes = self.context, self.runner, self.bound.nodes
        functions = {
            code.function_key(node, name): function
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

    def _trapped(self, name: str) -> list[Blocks]:
        return [blocks for trap, blocks in self.scheduler.report.trapped if trap == name]

    def _check(self, errors: Mapping[str, Counter[tuple[str, str]]]) -> None:
        self.scheduler.check_shuffles()
        for node in self.scans:
            with node.origin.blame():
                node.snapshot.check_unchanged()
        limits = {node.origin: node.trap for node in self.bound.nodes if node.trap}
        examples = {name: kind for name, counts in errors.items() for (_, kind), _ in counts.most_common(1)}
        for warning in traps.check_shares(self.scheduler.report.meters, limits, examples):
            self.log.warning(warning)

    def _write_trap(self, name: str, schema: Schema) -> Staged:
        first = next(node for node in self.request.op.nodes if node.trap and node.trap.name == name)
        origin = replace(first.origin, kind="trap", name=name)
        blocks = self._trapped(name)
        roots = {name: (source := n.StoredSource(origin=origin, role="read", columns=schema))}
        as_text = traps.columns_with_pickles(blocks, schema)
        schema = schema | dict.fromkeys(as_text, pl.String())
        transaction = self._begin(origin, FileSink(), schema, self.request.trap_destination(name))
        target = Target(origin, transaction.task_writer, self.request.hashes_rows, as_text=as_text)
        self.stored[source] = blocks
        physical = self.loop.run(roots, {name: target}, self._statistics(roots))
        return self._staged(target, transaction, self._records(physical.writes[name]))
