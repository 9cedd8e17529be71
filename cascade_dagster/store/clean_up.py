"""The store's one rule for clean-up.

A pinned entry stays. Any other goes once it has been unused for its kind's lifetime, or when the store is over its
limit. Then those that save the least time for their size and age go first. Remembered calls may have cost money, so
they have no lifetime, and go only when they are over the limit by themselves.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.store import calls, manifests
from cascade_dagster.store.entries import Entry, EntryKind, Store

_DAY_SECONDS = 24 * 3600
_OP_CACHE_SECONDS = 35 * _DAY_SECONDS
_SWEEP_INTERVAL_SECONDS = 3600
_NOTABLE_SHARE_OF_LIMIT = 0.001


@dataclass(frozen=True)
class Limits:
    """`retention_seconds` is the lifetime of key sets and hand-offs, and `max_bytes` is for all entries together."""

    max_bytes: float
    retention_seconds: float

    def lifetime_seconds(self, kind: EntryKind) -> float:
        return _OP_CACHE_SECONDS if kind is EntryKind.OP_CACHE else self.retention_seconds


@dataclass(frozen=True)
class _Listed:
    entry: Entry
    files: Sequence[filesystem.FileInfo]

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def idle_seconds(self) -> float:
        last_used_ns = max((file.modified_ns for file in self.files), default=0)
        return max(0, time.time() - last_used_ns / 1e9)

    def usefulness(self) -> float:
        paths = (file.path for file in self.files if file.name.endswith(manifests.SUFFIX))
        seconds_saved = sum(map(manifests.seconds_saved, paths)) or 1
        return seconds_saved / max(self.bytes, 1) / (1 + self.idle_seconds / _DAY_SECONDS)

    def remove_unless_pinned(self) -> bool:
        if self.entry.holders(self.files):
            return False
        self.entry.remove([file.path for file in self.files])
        return True


def _listed(store: Store) -> dict[EntryKind, list[_Listed]]:
    def of_kind(kind: EntryKind) -> list[_Listed]:
        return [_Listed(entry, files) for entry, files in store.listings(kind).items()]

    return dict(zip(EntryKind, filesystem.for_each(store.root, of_kind, EntryKind), strict=True))


def sweep(store: Store, limits: Limits) -> list[str]:
    """Returns warnings for the user."""
    by_kind = _listed(store)
    remembered = by_kind.pop(EntryKind.CALLS)
    call_bytes = sum(listed.bytes for listed in remembered)
    room = limits.max_bytes - call_bytes
    remaining = []
    for kind, entries in by_kind.items():
        for listed in entries:
            must_go = listed.idle_seconds >= limits.lifetime_seconds(kind) or listed.bytes > room
            if not (must_go and listed.remove_unless_pinned()):
                remaining.append(listed)
    total_bytes = sum(listed.bytes for listed in remaining)
    for listed in sorted(remaining, key=_Listed.usefulness) if total_bytes > room else ():
        if total_bytes > room and listed.remove_unless_pinned():
            total_bytes -= listed.bytes
    evicted_bytes = _evict_calls(remembered, -room)
    if not evicted_bytes:
        return []
    return [
        f"remembered calls took {call_bytes / MIB:,.1f} MiB, which is over reuse_limit, so the oldest "
        f"{evicted_bytes / MIB:,.1f} MiB were evicted. Those calls will be made again; raise reuse_limit to keep them"
    ]


def _evict_calls(remembered: Sequence[_Listed], excess_bytes: float) -> int:
    """Removes the oldest calls of the functions that have been unused the longest. Returns the bytes removed."""
    evicted_bytes = 0
    for listed in sorted(remembered, key=lambda listed: listed.idle_seconds, reverse=True):
        if evicted_bytes >= excess_bytes or listed.entry.holders(listed.files):
            continue
        kept = calls.files_of_calls(listed.files)
        evicted: list[filesystem.FileInfo] = []
        while kept and evicted_bytes + sum(file.size for file in evicted) < excess_bytes:
            evicted.append(kept.pop())
        if not kept:
            evicted = list(listed.files)
        listed.entry.remove([file.path for file in evicted])
        evicted_bytes += sum(file.size for file in evicted)
    return evicted_bytes


def sweep_if_due(store: Store, limits: Limits, added_bytes: float) -> list[str]:
    """Listing every entry takes time, so a run sweeps only if it added much, or if no run has swept for a while.

    Returns warnings for the user.
    """
    marker = f"{store.root}/swept"
    last_sweep = filesystem.stat_file(marker)
    interval = min(_SWEEP_INTERVAL_SECONDS, limits.retention_seconds)
    is_recent = last_sweep is not None and time.time() - last_sweep.modified_ns / 1e9 < interval
    if is_recent and added_bytes < limits.max_bytes * _NOTABLE_SHARE_OF_LIMIT:
        return []
    warnings = sweep(store, limits)
    filesystem.write_bytes(marker, filesystem.MARK)
    return warnings


def vacuum(store: Store, *, keep_in_use: bool = False) -> None:
    """Removes every entry that no live run has pinned. With `keep_in_use`, what each op's last run used stays."""
    if not keep_in_use:
        sweep(store, Limits(max_bytes=-1, retention_seconds=0))
        return
    sweep(store, Limits(max_bytes=math.inf, retention_seconds=0))  # An op's entry has only its last run's results.
    with leases.working_folder(store.scratch) as scratch:
        calls.keep_only_used(store.entries(EntryKind.CALLS), scratch)
