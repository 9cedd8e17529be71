"""Runs one op from start to commit."""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.engine import cache, code, probe, traps
from cascade_dagster.engine.binding import BoundOp, Request, bind
from cascade_dagster.engine.blocks import Blocks
from cascade_dagster.engine.budget import Budget
from cascade_dagster.engine.key_sets import Published, publish
from cascade_dagster.engine.key_sources import open_key_set
from cascade_dagster.engine.lowering.lower import lower
from cascade_dagster.engine.lowering.planner import Planner
from cascade_dagster.engine.lowering.streams import Stream
from cascade_dagster.engine.metrics import Metrics
from cascade_dagster.engine.operators.reading import Read
from cascade_dagster.engine.operators.writing import Drain, WriteFiles, WrittenFiles
from cascade_dagster.engine.progress import Progress
from cascade_dagster.engine.scheduler import Scheduler
from cascade_dagster.engine.settings import Settings
from cascade_dagster.engine.store import Store
from cascade_dagster.engine.tasks import RunContext, process_name
from cascade_dagster.errors import CascadeError, Origin, explain
from cascade_dagster.frames import MIB, Schema, Size
from cascade_dagster.plan import nodes as n
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.storage import files, leases, pointers
from cascade_dagster.storage.commits import Commit, remove_superseded
from cascade_dagster.storage.datasets import check_unchanged
from cascade_dagster.storage.manifests import DATA, Manifest, StoredFile
from cascade_dagster.storage.outputs import Stored
from cascade_dagster.storage.targets import Target

_CLEARING_SECONDS = 10  # what is left on a machine that takes longer, its next run clears


@dataclass(frozen=True)
class Written:
    """A committed output: its own path, and this version of it."""

    path: str
    version: Stored
    manifest: Manifest

    @property
    def own_files(self) -> list[StoredFile]:
        return self.version.files_in(self.manifest)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.own_files)


@dataclass(frozen=True)
class OpRun:
    bound: BoundOp
    metrics: Metrics
    phases: list[str]
    sizes: dict[str, Size]
    outputs: dict[str, Written]
    traps: dict[str, Written]


@dataclass(frozen=True)
class _Staged:
    origin: Origin
    commit: Commit
    folder: str
    written: WrittenFiles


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
        self.log, self.cleanup, self.store = log, cleanup, Store(settings.storage)
        self.functions = code.functions_of(bound.nodes)
        self.commits = self._commits() if runner else {}
        self.scratch = cleanup.enter_context(leases.working_folder(self.store.scratch))
        self.cache_folder = self.store.cache if runner else self.scratch
        context = self._context(budget)
        cleanup.callback(cache.forget if context.is_scratch_local else self._clear_machines, context.id)
        self.scheduler = Scheduler(request.op.name, context, budget, runner, log, progress)
        self.planner = Planner(self.scheduler, settings.partitions, request.flow.disabled)

    def _commit(self, path: str, target: Target, schema: Schema) -> Commit:
        """Checked now, so that an output that cannot be written fails before any work."""
        commit = Commit(path, target.mode, target.layout(schema), self.request.partition_key, self.request.writer)
        commit.kept_from(pointers.current_version(path))
        return commit

    def _commits(self) -> dict[str, Commit]:
        commits = {}
        for output in self.bound.outputs:
            with output.origin.blame():
                schema = self.bound.roots[output.name].schema
                commits[output.name] = self._commit(self.request.output_path(output), output.target, schema)
        return commits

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
            return publish(open_key_set(name, self.settings.key_sets, None), self.cache_folder)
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
        yield from (node.dataset.members[0].file.path for node in self.bound.nodes if isinstance(node, n.Scan))
        for commit in self.commits.values():
            if not files.is_remote(folder := pointers.versions_folder(commit.path)):
                files.make_folder(folder)
                yield folder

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
            stream, commit = streams.pop(output.name), self.commits.get(output.name)
            staged[output.name] = self._stage(
                output.origin, stream, output.target, commit, is_hand_off=output.is_hand_off
            )
        for name, stream in streams.items():
            stage = self.planner.stage(self.bound.roots[name].origin, "for its trap")
            self.scheduler.run(
                [Drain(stage=stage, schema={}, inputs=(t,)) for t in self.planner.resolved(stream).tasks]
            )

        outputs, trapped = {}, {}
        if self.runner:
            self._check()
            staged_traps = {name: self._stage_trap(name, schema) for name, schema in self.bound.traps.items()}
            # Traps go first: an output is never newer than the record of the rows that it lacks.
            trapped = {name: self._publish(each) for name, each in staged_traps.items() if each}
            outputs = {name: self._publish(each) for name, each in staged.items() if each}
            self.store.clear_leftovers(self.settings.retention_seconds)
        return OpRun(self.bound, self._metrics(function_bytes, trapped), self.scheduler.phases, sizes, outputs, trapped)

    def _stage(
        self, origin: Origin, stream: Stream, target: Target, commit: Commit | None, *, is_hand_off: bool = False
    ) -> _Staged | None:
        """Writes the stream's files beside their output."""
        stream, folder, budget = self.planner.resolved(stream), "", self.planner.budget
        if commit:
            with origin.blame():
                if not is_hand_off:
                    self.store.remember(commit.path)
                folder = self.cleanup.enter_context(leases.working_folder(pointers.versions_folder(commit.path)))
        writer = WriteFiles(
            stage=self.planner.stage(origin, "write"),
            schema=stream.schema,
            threads=max(1, budget.slots // len(stream.tasks)) if budget.is_one_machine else 1,
            target=target,
            staging=folder,
            hashes_rows=self.request.hashes_rows,
            allows_pickles=is_hand_off,
        )
        reports = self.scheduler.run([replace(writer, inputs=(task,)) for task in stream.tasks])
        if commit is None:
            return None
        if not any(report.output.files for report in reports):
            nothing = Read(stage=writer.stage, schema=stream.schema, parts=())
            reports = self.scheduler.run([replace(writer, inputs=(nothing,), even_if_empty=True)])
        written = WrittenFiles.joined([report.output for report in reports])
        return _Staged(origin, commit, folder, written)

    def _trapped(self, name: str) -> list[Blocks]:
        return [blocks for trap, blocks in self.scheduler.report.trapped if trap == name]

    def _check(self) -> None:
        self.scheduler.check_shuffles()
        for node in self.bound.nodes:
            with node.origin.blame():
                for member in node.dataset.members if isinstance(node, n.Scan) else ():
                    if not files.is_remote(member.file.path):
                        check_unchanged(member.file)
        limits = {node.origin: node.trap for node in self.bound.nodes if node.trap}
        firsts = {name: next(blocks.read(MIB)) for name, blocks in reversed(self.scheduler.report.trapped)}
        examples = {
            name: rows["trap_error"][0].partition(":")[0] for name, rows in firsts.items()
        }  # the rest may quote a row
        for warning in traps.check_shares(self.scheduler.report.meters, limits, examples):
            self.log.warning(warning)

    def _stage_trap(self, name: str, schema: Schema) -> _Staged | None:
        first = next(node for node in self.request.op.nodes if node.trap and node.trap.name == name)
        origin, blocks = replace(first.origin, kind="trap", name=name), self._trapped(name)
        stream = self.planner.reading(self.planner.stage(origin, "read"), schema, self.planner.dealt(blocks))
        if as_text := traps.columns_with_pickles(blocks, schema):
            stage, schema = self.planner.stage(origin, "repr"), schema | dict.fromkeys(as_text, pl.String())
            stream = stream.then(
                lambda t: traps.ObjectsAsText(stage=stage, schema=schema, inputs=(t,), columns=as_text)
            )
        with origin.blame():
            commit = self._commit(self.request.trap_path(name), Target(), schema)
        return self._stage(origin, stream, Target(), commit)

    def _publish(self, staged: _Staged) -> Written:
        commit = staged.commit
        with staged.origin.blame():
            version, manifest = commit.publish(staged.folder, staged.written.files, staged.written.tokens)
        with _only_logged(self.log, f"old versions of {commit.path} could not be removed"):
            remove_superseded(commit.path, self.settings.retention_seconds)
        keys = None if commit.partition_key is None else (commit.partition_key,)
        return Written(commit.path, Stored(f"{version}/{DATA}", keys), manifest)

    def _metrics(self, function_bytes: dict[Origin, int], trapped: Mapping[str, Written]) -> Metrics:
        scheduler, report = self.scheduler, self.scheduler.report
        return Metrics(
            stages=dict(sorted(report.meters.items(), key=lambda item: item[0].number)),
            tasks=scheduler.tasks,
            by_shuffle=scheduler.shuffles,
            choices=scheduler.choices,
            counters=report.counters,
            classes=report.classes,
            trapped=Counter({name: written.rows for name, written in trapped.items()}),
            function_bytes=function_bytes,
            key_set_loads=report.key_set_loads,
            cache_fetches=report.cache_fetches,
            skipped_rows=scheduler.skipped_rows,
            peak_memory_bytes=sum(report.memory_growth.values()),
        )


@contextmanager
def _only_logged(log: logging.Logger, what: str) -> Iterator[None]:
    """The commit has happened, so a failure to tidy up after it must not fail the run."""
    try:
        yield
    except (OSError, CascadeError) as error:
        log.warning(f"{what}: {error}")
