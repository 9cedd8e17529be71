"""Runs one op up to the point at which its outputs can be committed, or plans it without running it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.sinks import FileSink, HandOff, OutputFiles
from cascade_dagster.connectors.files.staging import staged_version
from cascade_dagster.connectors.sinks import Destination, Sink, Transaction
from cascade_dagster.driver.branches import redirects
from cascade_dagster.driver.ops.binding import BoundOp, bind
from cascade_dagster.driver.ops.hand_offs import CachedHandOff
from cascade_dagster.driver.ops.merging import Merger
from cascade_dagster.driver.ops.requests import Foreseen, Request
from cascade_dagster.driver.ops.reuse.cache import Manifest
from cascade_dagster.driver.ops.reuse.damage import damaged_files
from cascade_dagster.driver.ops.reuse.earlier_loads import with_earlier_loads
from cascade_dagster.driver.ops.reuse.incremental_run import IncrementalRun
from cascade_dagster.driver.ops.row_changes import ChangeCounter
from cascade_dagster.driver.ops.runs import OpRun, Staged
from cascade_dagster.driver.ops.sessions import ExecutionContext, OpSession
from cascade_dagster.incremental.cached import CachedResult
from cascade_dagster.incremental.planner import PreviousRun
from cascade_dagster.incremental.whole_runs import check_is_incremental
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.identity import code_versions, describe
from cascade_dagster.logical.ops import Output
from cascade_dagster.operators.write import traps
from cascade_dagster.physical.query import Query, Target
from cascade_dagster.physical.stages import PhysicalPlan
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.op_plans import OpPlan
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.store import clean_up
from cascade_dagster.user_code.digests import digest

_MAX_SHARE_OF_REUSE_LIMIT = 1 / 8  # For the rows of one cached result, unless Python made them.


def run_op(request: Request, context: ExecutionContext) -> OpRun:
    """If the `context` only explains, no function is called and nothing is written. Then the outputs have no rows."""
    started = time.perf_counter()
    with ExitStack() as reading:  # It ends before any commit, which a database's reader could hold up.
        with request.flow.origin.blame():
            session = OpSession(request, context, reading)
        bound = bind(session.request, context.settings, session)
        with request.flow.origin.blame():
            run = _run_despite_damage(session, bound)
    run.metrics.seconds = time.perf_counter() - started
    return run


def _run_despite_damage(session: OpSession, bound: BoundOp) -> OpRun:
    while True:
        with ExitStack() as cleanup:
            execution = _Execution(session, bound, cleanup)
            try:
                with execution.driver.cancelling_on_error():
                    return execution.explain() if session.context.only_explains else execution.run()
            except CascadeError as error:
                if not execution.forget_damaged(error):
                    raise
        session.context.log.warning("a result that an earlier run kept is damaged or gone, so it is made again")


class _Execution:
    def __init__(self, session: OpSession, bound: BoundOp, cleanup: ExitStack) -> None:
        self.session = session
        self.request = session.request
        self.settings = session.context.settings
        self.bound = bound
        self.digests = session.digests_of(bound)
        self.driver = session.driver_for(bound, cleanup, self.digests)
        self.totals = self.driver.totals
        self.transactions: dict[str, Transaction] = {}
        self.incremental: IncrementalRun | None = None

    def run(self) -> OpRun:
        request, bound = self.request, self.bound
        for output in bound.outputs:
            self.transactions[output.name] = self._begin_output(output)
        self._checkpoint_on_failure()
        function_bytes = self.session.ship_code(bound, self.driver.context, self.transactions.values())
        incremental = self._run_roots()
        outputs = {output.name: self._staged_output(output, incremental) for output in bound.outputs}

        counted = {tag: replace(meter) for tag, meter in self.totals.report.meters.items()}
        self.totals.report.add_earlier(incremental.replayed())
        errors = {name: traps.errors_by_kind(self._trapped(name)) for name in bound.traps}
        if not request.stops_early:
            self._check(errors)
        physical = self._physical_plans()
        trapped = {}
        if not request.is_preview:
            trapped = {name: self._write_trap(name, schema) for name, schema in bound.traps.items()}
        if self.driver.checkpoints and request.op is not request.flow.ops[-1]:
            self.driver.checkpoints.flush()  # A later op's saved tasks serve only together with these.

        metrics = self._metrics(physical, incremental)
        metrics.trapped = Counter({name: staged.files.rows for name, staged in trapped.items()})
        metrics.function_bytes = function_bytes
        self.session.note_success(metrics)
        origins = {node.origin for node in bound.nodes} | {output.origin for output in bound.outputs}
        reused = origins - self.totals.worked_on if metrics.reused_share else set()
        plan = replace(self._plan(physical, metrics), reused=reused, counted=counted, has_run=True)
        if self.session.cache and self.digests:
            plan = with_earlier_loads(plan, self.session.cache, self.digests, show_keys=self.settings.show_keys)
        return OpRun(bound, plan, outputs, trapped, errors, partial(self._save, incremental))

    def explain(self) -> OpRun:
        cache = self.session.cache
        cached_outputs = {result.output for result in cache.previous.results} if cache else set()
        for output in self.bound.outputs:
            # Only a transaction can tell which files an output still has. It changes nothing unless it is committed.
            if output.name in cached_outputs:
                with suppress(CascadeError):
                    self.transactions[output.name] = self._begin_output(output)
        incremental = self._run_roots()
        physical = self._physical_plans()
        metrics = self._metrics(physical, incremental)
        metrics.function_bytes = self.session.function_sizes(self.bound)
        metrics.source_rows += round(sum(run.planned_source_rows for run in self.driver.runs if run.result))
        metrics.reuse = self.session.with_call_counts(metrics.reuse, self.bound, self.driver)
        passed_on = (output for output in self.bound.outputs if output.is_hand_off or output.target.reads_back)
        foreseen = {output.name: self._foreseen(output, incremental) for output in passed_on}
        return OpRun(self.bound, self._plan(physical, metrics), foreseen=foreseen)

    def forget_damaged(self, error: CascadeError) -> bool:
        """If the error names an earlier run's file, checks all such files in use. Returns whether any was bad."""
        cache = self.session.cache
        if cache is None:
            return False
        earlier = [blocks for blocks in self._blocks_in_use() if not cache.file_sizes.keys().isdisjoint(blocks.paths)]
        damaged = damaged_files(error, earlier, self.driver)
        cache.forget(damaged)
        return bool(damaged)

    def _blocks_in_use(self) -> list[Blocks]:
        """Returns the blocks that it has set out to read, and that may be an earlier run's."""
        sources = (source for run in self.driver.runs for source in run.statistics.sources)
        blocks = [part for source in sources if isinstance(source, n.StoredSource) for part in source.blocks.values()]
        for done in self.incremental.done.values() if self.incremental else ():
            blocks += (trapped for _, trapped in done.outcome.effects.trapped)
        if self.driver.checkpoints:
            blocks += self.driver.checkpoints.restored_blocks
        return blocks

    def _begin_output(self, output: Output) -> Transaction:
        destination = self.request.destination(output)
        schema = self.bound.written[output.name].schema
        return self._begin(output.name, output.origin, output.target, schema, destination)

    def _begin(self, name: str, origin: Origin, sink: Sink, schema: Schema, destination: Destination) -> Transaction:
        with origin.blame():
            if isinstance(destination, redirects.BranchDestination):
                transaction = redirects.begin(sink, schema, destination, self.request.transactions)
            elif isinstance(sink, HandOff) and self.session.cache:
                writer, only_explains = sink.open_writer(schema, destination), self.session.context.only_explains
                transaction = CachedHandOff(writer, name, self.session.cache, only_explains=only_explains)
            else:
                if type(sink) is FileSink:
                    self.session.storage.remember(destination.path, destination.root)
                transaction = sink.begin(schema, destination, self.request.transactions)
        if self.driver.checkpoints:
            self.driver.checkpoints.transactions.append(transaction)
        return transaction

    def _checkpoint_on_failure(self) -> None:
        """A later op or a commit may fail too. The tasks are then saved before the transactions remove their files."""
        checkpoints = self.driver.checkpoints

        def flush(error_type: object, error: object, traceback: object) -> None:
            if checkpoints and error_type:
                checkpoints.flush()

        self.request.transactions.push(flush)

    def _target(self, output: Output) -> Target:
        if output.target.merging:  # Its new rows are gathered first, to find the files that they change.
            return Target(output.origin, to_blocks=True)
        transaction = self.transactions.get(output.name)
        writer = transaction.task_writer if transaction else None
        target = Target(output.origin, writer, self.request.hashes_rows, allows_pickles=output.is_hand_off)
        target = replace(target, partition_by=output.target.folder_columns)
        destination = self.request.destination(output)
        sink = output.target
        if not isinstance(sink, FileSink):
            return target
        layout = sink.layout(self.bound.written[output.name].schema, destination)
        if output.is_hand_off:
            files = OutputFiles(destination.path, layout, may_hold_pickles=True)
            return replace(target, stored_files=files, foldable_files=files)
        if layout.is_single_file or not replace(sink, partition_by=(), buckets=None).reads_back:
            return target
        files = OutputFiles(destination.path, layout)
        return replace(target, stored_files=files if sink.reads_back else None, foldable_files=files)

    def _can_reuse_files(self, output: Output) -> bool:
        transaction = self.transactions.get(output.name)
        if output.target.merging:
            return False
        return transaction.can_reuse_committed_files if transaction else not output.target.is_database

    def _run_roots(self) -> IncrementalRun:
        targets = {output.name: self._target(output) for output in self.bound.outputs}
        keeps_files = [output.name for output in self.bound.outputs if self._can_reuse_files(output)]
        # A database is compared with all the new rows, so those are kept up to date in the cache.
        cached_roots = [
            output.name
            for output in self.bound.outputs
            if output.target.is_database and output.target.mode == "replace"
        ]
        self.incremental = IncrementalRun(
            self.driver, self.bound.roots, targets, keeps_files, self._previous_run(), cached_roots
        )
        cache = self.session.cache
        if self._op_digest and cache and not self.session.context.only_explains:
            check_is_incremental(self.incremental.plan, has_run_before=cache.previous.op_digest == self._op_digest)
        self.incremental.run()
        return self.incremental

    @cached_property
    def _op_digest(self) -> str | None:
        """A digest of the op as written and its parameters. Only a flow that must be incremental needs it."""
        if self.request.flow.incremental != "required":
            return None
        roots = [output.node for output in self.request.op.outputs]
        versions = code_versions(roots)
        return digest(describe(self.request.params), *(versions[root] for root in roots))

    def _previous_run(self) -> PreviousRun | None:
        cache = self.session.cache
        if cache is None or self.digests is None:
            return None
        results = list(map(self._with_present_files, cache.previous.results))
        for scan in (node for node in self.bound.nodes if isinstance(node, n.Scan)):
            for compaction in scan.snapshot.compactions:
                results = [result.after_compaction(compaction) for result in results]
        return PreviousRun(self.digests, results, cache.previous.declined, cache.previous.history, cache.file_sizes)

    def _with_present_files(self, result: CachedResult) -> CachedResult:
        """Drops the fragments of an output whose files it no longer has."""
        if result.output is None:
            return result
        if (transaction := self.transactions.get(result.output)) is None:
            return replace(result, fragments=[])
        return result.with_records([transaction.reuse_files(fragment.records) for fragment in result.fragments])

    def _staged_output(self, output: Output, incremental: IncrementalRun) -> Staged:
        transaction = self.transactions[output.name]
        if done := incremental.outputs.get(output.name):
            records = done.outcome.result.records
        elif output.target.merging:
            with output.origin.blame():
                records = self._merge(output, incremental.uncached.written[output.name].blocks)
        else:
            records = incremental.uncached.written[output.name].records
        counter = ChangeCounter.of(output.target, done)
        return Staged(output.origin, transaction, transaction.stage(records), self.request.partition_key, counter)

    def _foreseen(self, output: Output, incremental: IncrementalRun) -> Foreseen:
        done = incremental.outputs.get(output.name)
        pending = done.available.pending if done else incremental.uncached.written[output.name].expected_size
        transaction = self.transactions.get(output.name)
        if done and transaction and (reused := transaction.stage(done.outcome.result.records)):
            return Foreseen(reused, pending)
        destination = self.request.destination(output)
        layout = FileSink().layout(self.bound.written[output.name].schema, destination)
        return Foreseen(staged_version(destination.path, layout, []), pending)

    def _merge(self, output: Output, changes: Blocks) -> list[Any]:
        """Writes the new rows, and those that stay of the files with their keys."""
        merging, transaction = output.target.merging, self.transactions[output.name]
        assert merging is not None
        stored = transaction.merged_into()
        for file, meanings in stored.tokens() if stored else ():
            self.settings.tokens.check_stored(meanings, file)
        merger = Merger(output.origin, merging.on, self.driver.options.budget.batch_bytes, self.driver)
        roots = merger.rows_to_write(changes, self.bound.roots[output.name].schema, transaction)
        if not roots:
            return []
        target = Target(output.origin, transaction.task_writer, self.request.hashes_rows)
        names = [str(number) for number in range(len(roots))]
        result = self.driver.run(Query(dict(zip(names, roots, strict=True)), dict.fromkeys(names, target)))
        return [record for name in names for record in result.written[name].records]

    def _trapped(self, name: str) -> list[Blocks]:
        return [blocks for trap, blocks in self.totals.report.trapped if trap == name]

    def _check(self, errors: Mapping[str, Counter[tuple[str, str]]]) -> None:
        self.totals.check_shuffles()
        for run in self.driver.runs:
            for source in run.statistics.sources:
                if isinstance(source, n.Scan):
                    with source.origin.blame():
                        source.snapshot.check_unchanged()
        limits = {node.origin: node.trap for node in self.bound.nodes if node.trap}
        examples = {name: kind for name, counts in errors.items() for (_, kind), _ in counts.most_common(1)}
        for warning in traps.check_shares(self.totals.report.meters, limits, examples):
            self.session.context.log.warning(warning)

    def _write_trap(self, name: str, schema: Schema) -> Staged:
        first = next(node for node in self.request.op.nodes if node.trap and node.trap.name == name)
        origin = replace(first.origin, kind="trap", name=name)
        blocks = self._trapped(name)
        as_text = traps.columns_with_pickles(blocks, schema)
        stored_schema = schema | dict.fromkeys(as_text, pl.String())
        transaction = self._begin(name, origin, FileSink(), stored_schema, self.request.trap_destination(name))
        target = Target(origin, transaction.task_writer, self.request.hashes_rows, as_text=as_text)
        rows = n.StoredSource(
            origin=origin, role="read", columns=schema, blocks={part.identity: part for part in blocks}
        )
        records = self.driver.run(Query({name: rows}, {name: target})).written[name].records
        return Staged(origin, transaction, transaction.stage(records), self.request.partition_key)

    def _physical_plans(self) -> list[PhysicalPlan]:
        return [run.plan for run in self.driver.runs if run.result]

    def _metrics(self, physical: Sequence[PhysicalPlan], incremental: IncrementalRun) -> Metrics:
        totals = self.totals
        choices = [choice for plan in physical for choice in plan.choices]
        metrics = Metrics.of(totals.report, totals.tasks, totals.shuffles, choices, show_keys=self.settings.show_keys)
        sources = (known for run in self.driver.runs if run.result for known in run.statistics.sources.values())
        metrics.skipped_rows = sum(known.skipped_rows for known in sources)
        metrics.source_rows = totals.source_rows
        for earlier in self.session.earlier_passes:
            metrics.source_rows += earlier.totals.source_rows
            metrics.tasks += earlier.totals.tasks
        metrics.resumed_tasks = len(totals.restored_seconds)
        metrics.resumed_seconds = sum(totals.restored_seconds)
        metrics.reuse = incremental.notes()
        if self.request.refresh:
            metrics.reuse = [replace(note, why="`refresh` was asked for") for note in metrics.reuse]
        return metrics

    def _plan(self, physical: Sequence[PhysicalPlan], metrics: Metrics) -> OpPlan:
        bound = self.bound
        return OpPlan(self.request.op, bound.outputs, list(bound.traps), bound.roots, bound.rewrites, physical, metrics)

    def _save(self, incremental: IncrementalRun, committed_identities: Mapping[str, str]) -> None:
        """Once the outputs are committed, leaves the next run what it can reuse, and cleans up the store."""
        added_bytes = 0
        if cache := self.session.cache:
            results: list[CachedResult] = []
            too_large = []
            max_bytes = self.settings.reuse_limit * _MAX_SHARE_OF_REUSE_LIMIT
            for planned in incremental.plan.steps:
                done = incremental.done[planned.point.key]
                result = done.outcome.result.with_files_renamed(committed_identities)
                if result.output is not None:
                    transaction = self.transactions[result.output]
                    if isinstance(transaction, CachedHandOff):
                        transaction.add_to_cache(max_bytes)
                        result = replace(result, is_hand_off=True)
                    records = [transaction.committed_files(fragment.records) for fragment in result.fragments]
                    result = result.with_records(records)
                elif not isinstance(done.step.point.root, n.PythonStage):
                    size = sum(fragment.blocks.size.bytes for fragment in result.fragments)
                    if size > max_bytes:
                        too_large.append(len(results))
                results.append(result)
            past_sizes = self.driver.past_sizes
            manifest = Manifest(
                results=cache.with_other_selections(results, frozenset(self.request.selected)),
                declined=frozenset(incremental.plan.declined.values()),
                history=incremental.history,
                op_digest=self._op_digest,
                row_counts=(past_sizes and past_sizes.counted) or cache.previous.row_counts,
            )
            added_bytes = cache.save(manifest, too_large)
        limits = clean_up.Limits(self.settings.reuse_limit, self.settings.retention_seconds)
        store = self.session.storage.store

        def sweep() -> None:
            for warning in clean_up.sweep_if_due(store, limits, added_bytes):
                self.session.context.log.warning(warning)

        filesystem.tidy(store.root, sweep)  # It can fail because another run is cleaning up at the same time.
