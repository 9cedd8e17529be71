"""What one op's run holds from start to end: its working folder, its entries in the store, and its drivers."""

from __future__ import annotations

import itertools
import logging
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from cascade_dagster.columns.frames import MIB, concat
from cascade_dagster.common.errors import CascadeError, Origin, explain
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.key_sets import KeySource, open_key_set
from cascade_dagster.connectors.sinks import Transaction
from cascade_dagster.connectors.sources import Workspace
from cascade_dagster.driver.driver import Driver
from cascade_dagster.driver.ops.binding import BoundOp
from cascade_dagster.driver.ops.requests import Request
from cascade_dagster.driver.ops.reuse import call_counts, early_queries
from cascade_dagster.driver.ops.reuse.cache import OpCache
from cascade_dagster.driver.ops.reuse.remembered_calls import RememberedCalls
from cascade_dagster.driver.ops.source_binding import list_ahead
from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.stages import probe
from cascade_dagster.driver.stages.checkpoints import Checkpoints
from cascade_dagster.driver.stages.past_sizes import PastSizes
from cascade_dagster.driver.stages.totals import Totals
from cascade_dagster.driver.storage import Storage
from cascade_dagster.incremental.call_identities import call_identity
from cascade_dagster.incremental.digests import Digests, is_remembered
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.nodes.composite import Composite
from cascade_dagster.operators import cache
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.tasks import RunContext, process_name
from cascade_dagster.physical.options import Options
from cascade_dagster.reporting.metrics import Metrics, ReuseNote
from cascade_dagster.reporting.progress import Progress
from cascade_dagster.runners import code
from cascade_dagster.runners.base import Cluster, Runner
from cascade_dagster.store.calls import CallTable
from cascade_dagster.store.entries import Entry, EntryKind, Store
from cascade_dagster.store.key_sets import PublishedKeySet, publish
from cascade_dagster.user_code.digests import digest

_CLEARING_SECONDS = 10  # What is left on a machine that takes longer, its next run clears.
_SETTINGS_THAT_STEER = ("memory", "workers", "partitions", "ray_address")


@dataclass(frozen=True)
class ExecutionContext:
    """What an op is run with, and where it says how it is going."""

    settings: Settings
    budget: Budget
    runner: Runner
    log: logging.Logger
    progress: Progress
    only_explains: bool = False


class OpSession:
    """It is also the binder's `Evaluator`. `reading` is closed when the op has read its last row."""

    scratch: str
    cache: OpCache | None
    _results_folder: str

    def __init__(self, request: Request, context: ExecutionContext, reading: ExitStack) -> None:
        self.context = context
        self.storage = Storage(context.settings.storage)
        self._holder = leases.new_name()
        self._reading = reading
        self._open_storage(request)
        reading.callback(leases.empty, self.scratch)
        workspace = Workspace(self.scratch, reading, context.budget.slots, context.budget.memory)
        metadata = self.cache.metadata if self.cache else None
        self.request = replace(request, snapshots=replace(request.snapshots, memo=metadata, workspace=workspace))
        self.earlier_passes: list[Driver] = []
        """The drivers that ran queries for the binder."""
        self._query_numbers = itertools.count()
        self._calls = self._open_calls(request)
        self._stages: list[n.Node] = []
        self._function_key_sets: dict[str, PublishedKeySet | str] | None = None

    def _open_storage(self, request: Request) -> None:
        """Takes the lease and the pin, and reads the cache. Remote sources are listed meanwhile."""
        store, held = self.storage.store, request.transactions
        entry = None if "reuse" in request.flow.disabled else self._cache_entry(request)
        is_pinned = entry is not None and not self.context.only_explains

        def take_lease() -> None:
            self.scratch = held.enter_context(leases.working_folder(store.scratch, name=self._holder))

        def pin() -> None:
            if entry and is_pinned:
                self._results_folder = held.enter_context(entry.pinned(self._holder))

        def read_cache() -> None:
            read_enabled = not (is_pinned and request.refresh)
            self.cache = OpCache(entry, self._holder, read_enabled=read_enabled) if entry else None

        steps: list[Callable[[], None]] = [take_lease, pin, read_cache, partial(list_ahead, request)]
        filesystem.for_each(store.root, operator.call, steps)
        if filesystem.is_remote(self.scratch) and self.context.budget.is_one_machine:
            # The folder in the bucket then has only the lease, which tells other runs that the pins count.
            self.scratch = held.enter_context(leases.working_folder(cache.node_folder()))
        if not is_pinned:
            self._results_folder = self.scratch
        elif self.cache and not request.resume:
            self.cache.forget_early_failures()

    def _cache_entry(self, request: Request) -> Entry:
        # Runs that select only some of the op's outputs share its entry, and so reuse each other's results.
        destinations = [request.destination(output) for output in request.op.outputs if not output.is_hand_off]
        places = [f"{destination.sink} {destination.path}" for destination in destinations] or [request.op.name]
        key = digest(request.flow.name, str(request.partition_key), *places)
        return self.storage.store.entry(EntryKind.OP_CACHE, key)

    def _open_calls(self, request: Request) -> RememberedCalls:
        left_out = sorted({output.name for output in request.op.outputs}.difference(request.selected))
        op = digest(request.flow.name, str(request.partition_key), request.op.name, *left_out)
        only_counts = self.context.only_explains
        branch = self.context.settings.branch
        return RememberedCalls(
            self.storage.store,
            op,
            self._holder,
            self._reading,
            refresh=request.refresh,
            only_counts=only_counts,
            parent=branch.parent_store if branch else None,
        )

    def publish(self, source: KeySource) -> PublishedKeySet:
        stays_cached = self.context.settings.retention_seconds and not self.context.only_explains
        return publish(source, self.storage.store if stays_cached else Store(self.scratch), self._holder, self._reading)

    def evaluate(self, bound: BoundOp) -> pl.DataFrame:
        ((name, root),) = bound.roots.items()
        with ExitStack() as cleanup:
            digests, folder = self.digests_of(bound), self.scratch
            tables = self._call_tables(bound, digests, cleanup)

            def new_driver() -> Driver:
                driver = self._new_driver(bound, cleanup, folder, self.context.budget, tables, stops_early=False)
                self.earlier_passes.append(driver)
                self.ship_code(bound, driver.context, ())
                return driver

            if self.cache is None or digests is None:
                result = early_queries.run_whole(bound.roots, new_driver())
            else:
                key = digest(self.cache.entry.key, "query", str(next(self._query_numbers)))
                entry, is_saved = self.storage.store.entry(EntryKind.OP_CACHE, key), not self.context.only_explains
                if is_saved:
                    folder = cleanup.enter_context(entry.pinned(self._holder))
                query_cache = OpCache(entry, self._holder, read_enabled=not self.request.refresh)
                result, manifest = early_queries.run_with_cache(bound.roots, new_driver, query_cache, digests)
                if is_saved:
                    cleanup.callback(query_cache.save, manifest, too_large=())
            return concat(list(result.written[name].blocks.read(MIB)), root.schema)

    def digests_of(self, bound: BoundOp) -> Digests | None:
        """Returns None for a flow that keeps nothing."""
        if self.cache is None:
            return None
        settings = self.context.settings
        ambient: dict[str, object] = {}
        for name, key_set in self._key_sets_for_functions(bound).items():
            ambient[f"the key set `{name}`"] = key_set.digest if isinstance(key_set, PublishedKeySet) else ""
        ambient["the tokens"] = [settings.tokens.meanings, settings.tokens.codecs]
        chosen = {name: getattr(settings, name) for name in _SETTINGS_THAT_STEER}
        chosen["spill_threshold"] = f"{settings.spill_bytes} bytes" if settings.spill_bytes else settings.spill_rows
        chosen["disable"] = sorted(self.request.flow.disabled) or None
        digests = Digests(
            params=self.request.params,
            params_of_stages=_params_of_stages(self.request.flow.nodes if self.request.params else ()),
            ambient_values=ambient,
            settings={name: repr(value) for name, value in chosen.items() if value is not None},
            traps=bound.traps,
            has_python=any(isinstance(node, n.PythonStage) for node in bound.nodes),
        )
        for node in bound.nodes:
            if isinstance(node, n.PythonStage):
                digests.of_node(node)  # Code is digested at once, since it may be edited while the run lasts.
        return digests

    def driver_for(self, bound: BoundOp, cleanup: ExitStack, digests: Digests | None) -> Driver:
        budget = self.context.budget
        checkpoints = past_sizes = None
        if self.cache and digests:
            past_sizes = PastSizes(digests, self.cache.previous.row_counts)
        if self.cache and digests and not self.context.only_explains:
            earlier = self.cache.file_sizes
            checkpoints = Checkpoints(self._results_folder, earlier, digests, budget, resumes=self.request.resume)
            cleanup.callback(checkpoints.wait_for_writes)  # The commit moves the files that they link to.
            if code.functions_of(bound.nodes):
                budget = checkpoints.budget_for_plans
        tables = self._call_tables(bound, digests, cleanup)
        stops_early = self.request.stops_early
        driver = self._new_driver(bound, cleanup, self._results_folder, budget, tables, stops_early=stops_early)
        return replace(driver, checkpoints=checkpoints, past_sizes=past_sizes, only_samples=self.context.only_explains)

    def _call_tables(self, bound: BoundOp, digests: Digests | None, cleanup: ExitStack) -> dict[str, CallTable]:
        """Opens the remembered calls of the op's marked functions."""
        if digests is None:
            return {}
        if self.context.runner.runs_in_caller and not self.context.only_explains:
            cleanup.callback(digests.note_effects_of_calls)
        published = self._key_sets_for_functions(bound).items()
        key_sets = {name: "" if isinstance(keys, str) else keys.content_digest for name, keys in published}
        self._stages = list(filter(is_remembered, bound.nodes))
        identities = {}
        for stage in self._stages:
            if identity := call_identity(stage, digests, self.request.params, key_sets, self.context.settings.tokens):
                identities[code.function_key(stage)] = identity
        return self._calls.tables(identities)

    def _new_driver(
        self,
        bound: BoundOp,
        cleanup: ExitStack,
        results_folder: str,
        planned_budget: Budget,
        call_tables: Mapping[str, CallTable],
        *,
        stops_early: bool,
    ) -> Driver:
        context, settings = self.context, self.context.settings
        run_context = RunContext(
            id=uuid.uuid4().hex,
            driver=process_name(),
            scratch=self.scratch,
            results=results_folder,
            is_scratch_local=context.budget.is_one_machine and not filesystem.is_remote(self.storage.root),
            batch_bytes=context.budget.batch_bytes,
            params=self.request.params,
            key_sets=self._key_sets_for_functions(bound),
            trap_schemas=bound.traps,
            token_meanings=settings.tokens.meanings,
            canonical_tokens=frozenset(token for token, codec in settings.tokens.codecs.items() if codec.canonical),
            spill_rows=settings.spill_rows,
            spill_bytes=settings.spill_bytes,
            show_keys=settings.show_keys,
            call_tables=call_tables,
        )
        cleanup.callback(cache.forget if run_context.is_scratch_local else self._clear_machines, run_context.id)
        options = Options(
            op=self.request.op.name,
            budget=planned_budget,
            partitions=settings.partitions,
            disabled=self.request.flow.disabled,
            runs_in_caller=settings.workers == 0,
            stops_early=stops_early,
        )
        scheduler = Scheduler(run_context, context.budget, context.runner, context.log, context.progress)
        return Driver(options, run_context, scheduler, Totals(context.log))

    def note_success(self, metrics: Metrics) -> None:
        """Records which remembered calls the op has used."""
        reused = {note.origin for note in metrics.reuse if note.why is None or note.is_partial}
        stages = [stage for stage in self._stages if stage.origin in reused or metrics.resumed_tasks]
        self._calls.note_success({code.function_key(stage) for stage in stages})

    def with_call_counts(self, notes: list[ReuseNote], bound: BoundOp, driver: Driver) -> list[ReuseNote]:
        """Adds to an explained plan's notes how many calls each stage will make."""
        tables = driver.context.call_tables
        if not tables:
            return notes
        with ExitStack() as cleanup:
            counting = self._new_driver(bound, cleanup, self.scratch, self.context.budget, tables, stops_early=False)
            self.ship_code(bound, counting.context, ())
            return call_counts.with_call_counts(notes, bound.nodes, driver, counting)

    def _clear_machines(self, run_id: str) -> None:
        cache.clear_machine(run_id)
        if isinstance(self.context.runner, Cluster):
            self.context.runner.on_each_machine(cache.clear_machine, run_id, _CLEARING_SECONDS)

    def _key_sets_for_functions(self, bound: BoundOp) -> Mapping[str, PublishedKeySet | str]:
        """Any function may look into any key set. One that cannot be read is an error only for those that do."""
        key_sets = self.context.settings.key_sets
        if not (key_sets and _calls_python(bound)):
            return {}
        if self._function_key_sets is None:
            self._function_key_sets = {}
            for name in key_sets:
                try:
                    published: PublishedKeySet | str = self.publish(
                        open_key_set(name, key_sets, None, self.request.snapshots)
                    )
                except (CascadeError, OSError) as error:
                    published = explain(error)
                self._function_key_sets[name] = published
        return self._function_key_sets

    def function_sizes(self, bound: BoundOp) -> dict[Origin, int]:
        return code.pickled_sizes(code.functions_of(bound.nodes), self.context.budget.is_one_machine)

    def ship_code(self, bound: BoundOp, run: RunContext, transactions: Iterable[Transaction]) -> dict[Origin, int]:
        """Puts the user's functions where workers can load them. Returns the size of each that had to be pickled."""
        runner, nodes = self.context.runner, bound.nodes
        functions = {
            code.function_key(node, name): function
            for node in nodes
            for name, function in code.functions_in(node).items()
        }
        shipped = code.Code(functions, self.context.settings.tokens)
        cache.state_of(run.id).load("code", lambda: shipped)
        if runner.runs_in_caller or not (functions or bound.traps or isinstance(runner, Cluster)):
            return {}
        sizes = self.function_sizes(bound)
        packages = code.ship(shipped, nodes, run.code_path, runner.is_one_machine)
        if isinstance(runner, Cluster):
            paths = [path for node in nodes if isinstance(node, n.Scan) for path in node.snapshot.paths()]
            paths += (path for transaction in transactions for path in transaction.paths())
            probe.check_cluster(runner, run, self.context.budget, packages, paths)
        return sizes


def _params_of_stages(written: Iterable[n.Node]) -> dict[int, set[str]]:
    """Binding fills in the parameters, so only the stages as they were written show which of them they use."""
    params: dict[int, set[str]] = {}
    for node in written:
        params.setdefault(node.origin.serial, set()).update(
            name for formula in node.formulas for name in formula.params
        )
        if isinstance(node, Composite):
            params[node.origin.serial].update(node.untyped_params)
    return params


def _calls_python(bound: BoundOp) -> bool:
    in_expressions = (formula.calls_python for node in bound.nodes for formula in node.formulas)
    return bool(code.functions_of(bound.nodes)) or any(in_expressions)
