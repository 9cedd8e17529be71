"""Answers a stage's calls from those that are remembered, and makes and stores the rest.

Each window of inputs is looked up in the store. Its misses are claimed a few at a time (see `claims`), so that tasks
with the same inputs share the work. Every claim's results are stored at once, so a killed worker loses only one claim.

A function that has been measured to take less time than remembering does is called directly instead.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import filesystem
from cascade_dagster.logical.nodes import CallPolicy
from cascade_dagster.operators.python.call_logs import CALL, COUNTS, ERROR, CallLog, total_counts
from cascade_dagster.operators.python.calls import with_hooks
from cascade_dagster.operators.python.claims import Claims
from cascade_dagster.operators.python.lookups import Lookup
from cascade_dagster.operators.tasks import StoppedError, Task
from cascade_dagster.store.call_files import Array, CallFile, CallFileWriter, DamagedCallsError
from cascade_dagster.user_code.objects.tokens import has_pickles

NEEDED_CALLS = hidden("needed calls")
"""The counter for the calls that an explained plan would make."""

MAX_WINDOW_ROWS = 100_000

_MIN_CALLS_PER_CLAIM = 8
_MAX_CLAIM_GROWTH = 8
_LOCAL_CLAIM_SECONDS, _REMOTE_CLAIM_SECONDS = 0.25, 2
_CLAIM_SHARE_OF_ELAPSED = 0.01  # Every window reads every claim, so a long run makes longer ones.
_MAX_CHEAP_CALL_SECONDS = 1.5e-6  # About what it costs to hash and store a call.
_GROUP_ROWS_PER_CALL = 8  # So many rows of a buffer's groups cost about as much to hash.
_MIN_CALLS_TO_JUDGE = 100_000
_MAX_CACHED_PREFIX_BYTES = 4 * MIB
_MAX_UNWRITTEN_USED_KEYS = 100_000


def claim_unit(policy: CallPolicy) -> int:
    """Returns the fewest calls worth claiming. An `async` function's slots stand partly idle at the end of a claim."""
    return _MIN_CALLS_PER_CLAIM * (policy.concurrency or 1)


@dataclass(frozen=True)
class Window:
    """Some inputs of a stage, each of which needs one call."""

    size: int
    keys: Callable[[], tuple[Array, bool]]
    """Returns each input's key, and whether any input holds a pickle."""
    call: Callable[[Array | None, CallLog], Batches]
    """Calls the function for the inputs at these positions, or for all. `CALL` counts among those called."""
    on_effects: Callable[[pl.DataFrame], None]
    """Is given the counts and errors of the inputs that have any."""
    group_rows: int = 0
    """For a buffer: the rows in all the inputs' groups."""

    def cost_in_calls(self, calls: int) -> float:
        """Returns what it costs to remember so many of its calls, as a number of calls on single rows."""
        return calls * (1 + self.group_rows / self.size / _GROUP_ROWS_PER_CALL)


@dataclass
class _Pace:
    """How long a function's calls have taken in this process and run."""

    calls: float = 0
    """Weighted by `Window.cost_in_calls`."""
    seconds: float = 0
    next_claim_size: int = 0

    @property
    def is_cheaper_than_remembering(self) -> bool:
        return self.calls >= _MIN_CALLS_TO_JUDGE and self.seconds < self.calls * _MAX_CHEAP_CALL_SECONDS

    def timed(self, results: Batches) -> Batches:
        while True:
            started = time.perf_counter()
            batch = next(results, None)
            self.seconds += time.perf_counter() - started
            if batch is None:
                return
            yield batch


class StageCalls(ExitStack):
    """All the calls of one operator in one task, whether or not they are remembered.

    The function's hooks run around them. If they are remembered, that is only once a call has to be made. With
    `are_inputs_unique`, no other task can have the same input. Claims are for a multiple of `claim_unit` calls.
    """

    def __init__(
        self,
        task: Task,
        function_key: str,
        declares: Schema,
        *,
        has_trap: bool,
        claim_unit: int,
        are_inputs_unique: bool = False,
        records_counts: bool = False,
    ) -> None:
        super().__init__()
        self._task = task
        self._function_key = function_key
        self._records_counts = records_counts
        self._has_run_setup = False
        self._memo = None
        if function_key in task.run.call_tables:
            self._memo = _Memo(task, function_key, declares, has_trap, claim_unit, self._run_setup)
            self._claims = None if are_inputs_unique else Claims(task, self._memo.folder, self)
            self.callback(self._memo.write_used_keys)
        else:
            self._run_setup()

    def results(self, window: Window) -> Batches:
        """Yields the declared columns in the inputs' order, with the position of each row's input as `CALL`."""
        memo = self._memo
        if memo and memo.is_worthwhile:
            lookup = memo.look_up(window, self._claims)
            if memo.table.only_counts:
                return
            yield from lookup.results(memo.declares, self._task.batch_bytes)
            effects = lookup.effects()
        else:
            self._run_setup()
            log = CallLog(self._task, records_counts=self._records_counts)
            results = log.recording(window.call(None, log))
            yield from memo.pace.timed(results) if memo else results
            if memo:
                memo.pace.calls += window.cost_in_calls(window.size)
            effects = log.effects()
        if effects.height:
            for name, amount in total_counts(effects[COUNTS]).items():
                self._task.count(name, amount)
            window.on_effects(effects)

    def _run_setup(self) -> None:
        if not self._has_run_setup:
            self._has_run_setup = True
            self.enter_context(with_hooks(self._task, self._task.code.functions[self._function_key]))


class _Memo:
    def __init__(
        self,
        task: Task,
        function_key: str,
        declares: Schema,
        has_trap: bool,
        claim_unit: int,
        run_setup: Callable[[], None],
    ) -> None:
        self.table = task.run.call_tables[function_key]
        self.declares = declares
        self.folder = f"{task.run.scratch}/calls-{task.run_id}-{os.path.basename(self.table.folder)}"
        self.pace: _Pace = task.state.load(("pace", self.table.folder), _Pace)[0]
        self._task = task
        self._has_trap = has_trap
        self._claim_unit = claim_unit
        self._run_setup = run_setup
        self._stored = [CallFile(path, size) for path, size in self.table.files]
        self._cached_prefixes: dict[object, Array] = {}
        self._cached_bytes = 0
        self._used_keys: list[Array] = []
        self._used_key_count = 0
        filesystem.make_folder(self.folder, private=True)

    @property
    def is_worthwhile(self) -> bool:
        return self.table.must_store_all or not self.pace.is_cheaper_than_remembering

    def look_up(self, window: Window, claims: Claims | None) -> Lookup:
        """Returns the window's keys, all of them answered."""
        keys, holds_pickles = window.keys()
        lookup = Lookup(keys)
        self._note_used(lookup.sorted_prefixes)
        self._answer_from_store(lookup)
        # A pickle stands for an object only as long as its class is not edited.
        call = partial(self._call, window, lookup, may_store=not holds_pickles)
        if claims:
            self._share_misses(lookup, claims, call)
        while not lookup.is_answered.all():
            call(np.flatnonzero(~lookup.is_answered)[: self._claim_size], f"{self.folder}/{uuid.uuid4().hex}", None)
        return lookup

    def _answer_from_store(self, lookup: Lookup) -> None:
        is_wanted = np.ones(len(lookup.keys), bool)
        for file in self._stored:
            with suppress(DamagedCallsError):
                if matched := lookup.calls_in(file, self._prefixes(file.path, file.prefixes), is_wanted):
                    keys, calls = matched
                    is_wanted[keys] = False
                    keys, calls = _successful(keys, calls)
                    file.verify(calls["first_row"].to_numpy(), calls["row_count"].to_numpy())
                    lookup.answer(keys, file, calls)
                    if not is_wanted.any():
                        return

    def _share_misses(self, lookup: Lookup, claims: Claims, call: Callable[..., None]) -> None:
        claim_of_key = np.full(len(lookup.keys), -1)
        number = 0
        while not lookup.is_answered.all():
            while (prefixes := self._prefixes(number, partial(claims.prefixes, number))) is not None:
                claim_of_key[lookup.matches(prefixes)[0]] = number
                number += 1
            unclaimed = np.flatnonzero(~lookup.is_answered & (claim_of_key < 0))[: self._claim_size]
            if not len(unclaimed):
                for awaited in np.unique(claim_of_key[~lookup.is_answered]).tolist():
                    self._answer_from_claim(lookup, claims, awaited, claim_of_key == awaited)
                claim_of_key[:] = -1  # What is still unanswered was left by a task that failed.
            elif claims.try_claim(number, lookup.keys[unclaimed, 0]):
                call(unclaimed, claims.results_path(number), partial(claims.finish, number))
                number += 1

    def _answer_from_claim(self, lookup: Lookup, claims: Claims, number: int, is_claimed: Array) -> None:
        if self.table.only_counts:
            lookup.is_answered |= is_claimed
            return
        file = claims.wait_for(number)
        if file and (matched := lookup.calls_in(file, file.prefixes(), ~lookup.is_answered)):
            # Another stage may have trapped a failure. This one makes that call again, to fail with its traceback.
            keys, calls = matched if self._has_trap else _successful(*matched)
            lookup.answer(keys, file, calls)

    def _call(
        self,
        window: Window,
        lookup: Lookup,
        keys: Array,
        path: str,
        on_written: Callable[[CallFile], None] | None,
        *,
        may_store: bool,
    ) -> None:
        """Makes the calls for these keys, and stores those that finish, even if another of them ends the task."""
        if self.table.only_counts:
            self._task.count(NEEDED_CALLS, len(keys))
            lookup.is_answered[keys] = True
            return
        if self._task.state.stopped:
            raise StoppedError
        self._run_setup()
        log = CallLog(self._task, records_counts=True)
        seconds_before = self.pace.seconds
        with _Recorder(path, lookup.keys[keys], log) as recorder:
            try:
                for results in self.pace.timed(log.recording(window.call(lookup.input_rows[keys], log))):
                    recorder.add(results)
            except BaseException:
                with suppress(OSError, CascadeError):  # The first failure is the one to report.
                    if log.rescued_results is not None:
                        recorder.add(log.rescued_results)
                    self._publish(recorder, log.finished_calls, on_written, may_store)
                raise
            file, calls = self._publish(recorder, len(keys), on_written, may_store)
        lookup.answer(keys, file, calls)
        self.pace.calls += window.cost_in_calls(len(keys))
        self._adapt_claim_size(len(keys), self.pace.seconds - seconds_before)

    def _publish(
        self, recorder: _Recorder, call_count: int, on_written: Callable[[CallFile], None] | None, may_store: bool
    ) -> tuple[CallFile, pl.DataFrame]:
        calls = recorder.index(call_count)
        file = recorder.finish(calls)
        if (
            may_store
            and call_count
            and not recorder.holds_pickles
            and recorder.log.key_sets_read <= self.table.key_sets
        ):
            self.table.add(file)
        if on_written:
            on_written(file)
        return file, calls

    @property
    def _claim_size(self) -> int:
        if self.table.only_counts:
            return MAX_WINDOW_ROWS
        return max(self.pace.next_claim_size // self._claim_unit, 1) * self._claim_unit

    def _adapt_claim_size(self, calls: int, seconds: float) -> None:
        target = _REMOTE_CLAIM_SECONDS if filesystem.is_remote(self.folder) else _LOCAL_CLAIM_SECONDS
        target = max(target, self.pace.seconds * _CLAIM_SHARE_OF_ELAPSED)
        max_size = max(_MAX_CLAIM_GROWTH * calls, self.pace.next_claim_size)
        self.pace.next_claim_size = int(min(calls * target / max(seconds, 1e-9), max_size))

    def _prefixes(self, name: object, read: Callable[[], Any]) -> Any:
        """Returns the prefixes of a stored file or of a claim, which are kept for the next window while they fit."""
        if name in self._cached_prefixes:
            return self._cached_prefixes[name]
        prefixes = read()
        if prefixes is not None and self._cached_bytes + prefixes.nbytes <= _MAX_CACHED_PREFIX_BYTES:
            self._cached_prefixes[name] = prefixes
            self._cached_bytes += prefixes.nbytes
        return prefixes

    def _note_used(self, prefixes: Array) -> None:
        self._used_keys.append(prefixes)
        self._used_key_count += len(prefixes)
        if self._used_key_count >= _MAX_UNWRITTEN_USED_KEYS:
            self.write_used_keys()

    def write_used_keys(self) -> None:
        if self._used_keys and not self.table.only_counts:
            self.table.note_used(np.concatenate(self._used_keys))
        self._used_keys, self._used_key_count = [], 0


def _successful(keys: Array, calls: pl.DataFrame) -> tuple[Array, pl.DataFrame]:
    has_succeeded = calls["error"].is_null()
    return keys[has_succeeded.to_numpy()], calls.filter(has_succeeded)


class _Recorder(CallFileWriter):
    """Writes the results of the calls for some keys, and works out their index."""

    def __init__(self, path: str, keys: Array, log: CallLog) -> None:
        super().__init__(path)
        self.log = log
        self.holds_pickles = False
        self._keys = keys
        self._row_counts = np.zeros(len(keys), np.int64)

    def add(self, results: pl.DataFrame) -> None:
        self._row_counts += np.bincount(results[CALL].to_numpy(), minlength=len(self._keys))
        self.holds_pickles |= has_pickles(results)
        self.add_results(results.drop(CALL))

    def index(self, call_count: int) -> pl.DataFrame:
        """Returns the index of the first calls, in their order."""
        columns = {"high": self._keys[:, 0], "low": self._keys[:, 1], "row_count": self._row_counts}
        calls = pl.DataFrame(columns).head(call_count).with_row_index(CALL)
        calls = calls.join(self.log.effects(), on=CALL, how="left", maintain_order="left")
        return calls.rename({COUNTS: "counts", ERROR: "error"}).with_columns(
            first_row=pl.col("row_count").cum_sum() - pl.col("row_count"),
            row_count=pl.when(pl.col("error").is_null()).then("row_count").otherwise(0),
        )
