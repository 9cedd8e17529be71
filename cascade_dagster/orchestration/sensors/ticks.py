"""One tick of a flow's sensor: which partitions get a run, and why the others wait.

What is due follows from Dagster's record and the sources alone. The cursor only paces the requests and saves reading.
"""

from __future__ import annotations

import base64
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import dagster as dg
import msgspec

from cascade_dagster.connectors.partition_values import Dimensions
from cascade_dagster.orchestration import internals
from cascade_dagster.orchestration.locations import series_of
from cascade_dagster.orchestration.sensors.flow_state import FlowState
from cascade_dagster.orchestration.sensors.staleness import Change, Verdicts, find_changes
from cascade_dagster.user_code.digests import digest

# A truncated file is waited for this long. Then a run is launched, and fails on it.
_MAX_TRUNCATED_TICKS = 5
_MAX_TRUNCATED_SECONDS = 600
_AT_REST_SECONDS = 60  # files of this age need no second tick where there was no first, as in a preview
_MAX_REASONS = 3
_MAX_NAMED_PARTITIONS = 20


class _Due(msgspec.Struct, array_like=True):
    """A partition that needs a run: for what state of its sources, for how many ticks, and whether it got one."""

    sources: str
    ticks: int = 0
    is_requested: bool = False


class Cursor(msgspec.Struct):
    """It can be reset at any time, after which each partition that has failed gets one more run."""

    verdicts: Verdicts = {}
    due: dict[str, _Due] = {}

    @classmethod
    def decode(cls, text: str | None) -> Cursor:
        with suppress(ValueError, zlib.error, msgspec.DecodeError):
            return msgspec.json.decode(zlib.decompress(base64.b64decode(text or "")), type=cls)
        return cls()

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()


class _Urgency(IntEnum):
    """The order of the reasons, of which only the first few are given in full."""

    FAILED = 0
    WAITING = 1
    PASSED = 2
    """The partition lacks a source, but holds up no other."""


class _Reason(NamedTuple):
    urgency: _Urgency
    partition: str
    text: str


class Tick:
    def __init__(
        self, instance: dg.DagsterInstance, state: FlowState, cursor: str | None, settle_seconds: float
    ) -> None:
        self._instance, self._state, self._settle_seconds = instance, state, settle_seconds
        self.cursor, self._is_first = Cursor.decode(cursor), not cursor
        self.run_keys: dict[str, str] = {}
        """The partitions to run."""
        self._changes: dict[str, Change] = {}
        self._reasons: list[_Reason] = []
        self._from_older_sources: list[str] = []

    def decide(self) -> None:
        state = self._state
        changes = find_changes(state, self.cursor.verdicts)
        if changes is None:
            self._reasons.append(_Reason(_Urgency.WAITING, "", "Reading earlier runs"))
            return
        self._changes = changes
        if not state.specs.reads_own_past:
            for series in self._series():
                self._request_side_by_side(series)
        elif backfill := internals.unfinished_backfill(self._instance, state.specs.keys):
            # It launches each partition only after the one before, so no run shows yet what it is going to make.
            self._wait("", f"waits for the backfill {backfill}")
        else:
            self._request_in_order()

    def _series(self) -> list[list[str]]:
        """Groups the partitions that follow each other. Static partitions do not, so each stands alone."""
        state, definition = self._state, self._state.specs.partitions
        if _is_static(definition) and not state.specs.reads_own_past:
            return [[partition] for partition in state.partitions]
        series: dict[Dimensions, list[str]] = defaultdict(list)
        for partition in state.partitions:
            series[series_of(definition, partition)].append(partition)
        return list(series.values())

    def _latest_complete(self, series: Sequence[str]) -> str | None:
        return next((partition for partition in reversed(series) if not self._state.missing_source(partition)), None)

    def _request_side_by_side(self, series: Sequence[str]) -> None:
        state, latest = self._state, self._latest_complete(series)
        is_awaited = not any(map(state.has_begun, series))
        for partition in series:
            if state.missing_source(partition):
                is_expected = state.has_begun(partition) or (is_awaited and partition == series[-1])
                if is_expected or (state.has_partitioned_sources and state.is_partly_made(partition)):
                    self._wait_for_source(partition, keeps_rows=not self._is_due(partition, latest))
            elif not state.has_partitioned_sources and partition != latest and not state.is_made(partition):
                continue
            elif self._is_due(partition, latest):
                self._request(partition)
            else:
                self._leave(partition)

    def _request_in_order(self) -> None:
        """Each partition reads earlier ones, so a series stops at its first partition that is not up to date."""
        state = self._state
        latest_of: dict[str, str | None] = {}
        for series in self._series():
            latest = self._latest_complete(series)
            start = self._start_of(series, latest)
            latest_of.update(dict.fromkeys(series[start:], latest))
            for partition in filter(state.has_begun, series[:start]):
                self._wait(partition, f"waits for {state.missing_source(partition)}", _Urgency.PASSED)
        stopped: set[Dimensions] = set()
        unsettled: set[str] = set()
        for partition in (partition for partition in state.partitions if partition in latest_of):
            name = series_of(state.specs.partitions, partition)
            if name in stopped or not self._advance(partition, latest_of[partition], unsettled):
                stopped.add(name)
                unsettled.add(partition)

    def _start_of(self, series: Sequence[str], latest: str | None) -> int:
        """Returns the index of the flow's first partition, which is seldom the first that Dagster defines."""
        state = self._state
        starts = set(filter(state.is_partly_made, series))
        if not starts:
            starts = set(filter(state.has_begun, series)) or {latest or series[-1]}
        elif state.has_partitioned_sources:
            starts.update(partition for partition in series if not state.missing_source(partition))
        return next(index for index, partition in enumerate(series) if partition in starts)

    def _advance(self, partition: str, latest: str | None, unsettled: set[str]) -> bool:
        """Returns whether later partitions can build on this one. If not, it requests a run or notes the reason."""
        state = self._state
        is_due = self._is_due(partition, latest)
        earlier = (name for key, name in state.all_inputs(partition) if key in state.specs.keys and name in unsettled)
        if state.is_running(partition):
            self._wait(partition, "is running")
        elif state.missing_source(partition):
            # Old source files are often archived. Their rows stay good until something else that they need changes.
            self._wait_for_source(partition, keeps_rows=not is_due)
            return not is_due and next(earlier, None) is None
        elif of_other_series := next(earlier, None):
            self._wait(partition, f"waits for {of_other_series}")
        elif is_due:
            self._request(partition)
        else:
            self._leave(partition)
            return True
        return False

    def _is_due(self, partition: str, latest: str | None) -> bool:
        if partition not in self._changes:
            return True
        # A partition's run replaces what it wrote before. A run without one might append the same rows again.
        if partition and self._state.has_failed(partition):
            return True
        change = self._changes[partition]
        return bool(change if partition == latest else change & ~Change.SHARED)

    def _leave(self, partition: str) -> None:
        self.cursor.due.pop(partition, None)
        if self._changes[partition]:
            self._from_older_sources.append(partition)

    def _wait_for_source(self, partition: str, *, keeps_rows: bool) -> None:
        self.cursor.due.pop(partition, None)
        text = f"waits for {self._state.missing_source(partition)}"
        if keeps_rows:
            self._wait(partition, f"{text}, and keeps its rows meanwhile", _Urgency.PASSED)
        else:
            self._wait(partition, text)

    def _wait(self, partition: str, text: str, urgency: _Urgency = _Urgency.WAITING) -> None:
        self._reasons.append(_Reason(urgency, partition, f"{partition or 'The flow'} {text}"))

    def _request(self, partition: str) -> None:
        """Requests one run for each state of the partition's sources, or notes the reason not to."""
        state, sources = self._state, self._sources_digest(partition)
        if partition not in self.cursor.due or self.cursor.due[partition].sources != sources:
            self.cursor.due[partition] = _Due(sources)
        due = self.cursor.due[partition]
        due.ticks += 1
        if state.is_running(partition):
            self._wait(partition, "is running")
        elif due.is_requested:
            self._wait(partition, self._outcome(partition), _Urgency.FAILED)
        elif running := state.running_input(partition):
            self._wait(partition, f"waits for {running}, which is running")
        elif unfinished := self._unfinished_file(partition, due.ticks):
            self._wait(partition, unfinished)
        else:
            due.is_requested = True
            # Dagster drops a run key that it has seen, and the same sources can need a run again.
            self.run_keys[partition] = f"{partition}:{sources}:{time.time_ns()}"

    def _sources_digest(self, partition: str) -> str:
        """Covers all that could give a run another outcome, and nothing that the run itself changes."""
        state = self._state
        inputs = [state.histories[key].event_ids.get(name) for key, name in state.all_inputs(partition)]
        wipes = [history.wiped_at for history in state.outputs.values()]
        code = [spec.code_version for spec in state.specs.outputs.values()]
        code += (repr(output.target.other_sinks) for output in state.specs.flow.outputs)
        return digest(state.files_fingerprint(partition), repr([inputs, wipes, code]))[:10]

    def _unfinished_file(self, partition: str, ticks: int) -> str | None:
        files = [present for present in self._state.files[partition].values() if present.files]
        change = self._changes.get(partition, Change.FILES)
        if not files or not change & (Change.FILES | Change.SHARED):
            return None
        newest = max((present.newest for present in files), key=lambda entry: entry.modified_ns)
        age = time.time() - newest.modified_ns / 1e9
        if 0 <= age < self._settle_seconds:
            return f"waits for {newest.path}, which may still be being written"
        if ticks == 1 and not (self._is_first and age >= _AT_REST_SECONDS):
            return f"runs at the next tick, unless {newest.path} or another of its files changes again"
        if ticks <= _MAX_TRUNCATED_TICKS and age < _MAX_TRUNCATED_SECONDS:
            truncated = next(filter(None, (present.truncated() for present in files)), None)
            return f"waits, since {truncated.path} is incomplete" if truncated else None
        return None

    def _outcome(self, partition: str) -> str:
        """Returns why a partition is still due after the run that it was given."""
        attempts = self._state.attempts(partition)
        if not attempts:
            return "has not been materialized since its run was requested; run it again, or change its files"
        run = attempts[0]
        if run.status == dg.DagsterRunStatus.CANCELED:
            return f"has not succeeded, since run {run.run_id} was terminated; run it again, or change its files"
        failures = sum(reason.urgency == _Urgency.FAILED for reason in self._reasons)
        blamed = self._file_blamed_by(run, partition) if failures < _MAX_REASONS else None
        cause = f" with {blamed}" if blamed else ""
        return f"has not succeeded{cause} in run {run.run_id}; mend the cause and run it again, or change its files"

    def _file_blamed_by(self, run: dg.DagsterRun, partition: str) -> str | None:
        errors = internals.step_errors(self._instance, run)
        paths = (entry.path for present in self._state.files[partition].values() for entry, _ in present.files)
        return max((path for path in paths if path in errors), key=len, default=None)

    def skip_reason(self) -> str:
        # Of the partitions whose sources are gone, the latest is the least likely to have been archived on purpose.
        gone = [reason for reason in reversed(self._reasons) if reason.urgency == _Urgency.PASSED]
        others = [reason for reason in self._reasons if reason.urgency != _Urgency.PASSED]
        reasons = [*sorted(others, key=lambda reason: reason.urgency), *gone]
        sentences = [reason.text for reason in reasons[:_MAX_REASONS]] or ["No change"]
        rest = [reason.partition for reason in reasons[_MAX_REASONS:]]
        if rest:
            sentences.append(f"also waiting: {_listed(rest)}")
        if self._from_older_sources:
            listed = _listed(self._from_older_sources[::-1])
            sentences.append(f"made before a source of all partitions changed, and left to a backfill: {listed}")
        return "; ".join(sentences)


def _is_static(definition: dg.PartitionsDefinition[str] | None) -> bool:
    if isinstance(definition, dg.MultiPartitionsDefinition):
        return all(_is_static(dimension.partitions_def) for dimension in definition.partitions_defs)
    return isinstance(definition, dg.StaticPartitionsDefinition)


def _listed(partitions: Sequence[str]) -> str:
    named, unnamed = ", ".join(partitions[:_MAX_NAMED_PARTITIONS]), len(partitions) - _MAX_NAMED_PARTITIONS
    return f"{named} and {unnamed:,} more" if unnamed > 0 else named
