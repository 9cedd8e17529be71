"""Lets a run see a table's compactions as no change.

Where the last run read all the files that a compaction replaced, its results are declared to be those of the new files.
Where it read only some, because rows were appended in between, this run reads the old files in place of the new ones.
The next run has then seen them all. That needs the old files, so after a vacuum the new ones count as new rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.lakes.base import DataFile, Rewrite, Table
from cascade_dagster.connectors.shared_rows import count_shared_rows
from cascade_dagster.connectors.sources import Compaction, Snapshot


class FilesRead(NamedTuple):
    """What a run read of a table. No compaction up to `version` remains to be taken into account."""

    version: int | None
    identities: frozenset[str]


@dataclass(frozen=True)
class Compactions:
    """`snapshot_of` reads some files of the table, also of its earlier versions."""

    table: Table
    snapshot_of: Callable[[Iterable[DataFile]], Snapshot]

    def since(self, last_run: FilesRead, files: Sequence[DataFile]) -> tuple[Snapshot, int | None]:
        """Returns a snapshot of the files' rows, and the version from which the next run must look for compactions."""
        current = self._by_identity(files)
        if last_run.version is None or last_run.identities.issubset(current):
            return self.snapshot_of(files), self.table.version
        seen, partly_seen = set(last_run.identities), set[str]()
        compactions, pending = [], []
        for rewrite in self._rewrites(last_run.version):
            removed, added = self._by_identity(rewrite.removed), self._by_identity(rewrite.added)
            is_relevant = not (seen.isdisjoint(removed) and partly_seen.isdisjoint(removed))
            if not (is_relevant and self._keeps_rows(rewrite)):
                continue
            if seen.issuperset(removed):
                compactions.append(Compaction(frozenset(removed), tuple(added)))
                seen = seen.difference(removed).union(added)
            else:
                pending.append(rewrite)
                partly_seen.update(added)
        earlier_files = self._before(pending, current)
        if earlier_files is None:
            return replace(self.snapshot_of(files), compactions=compactions), self.table.version
        return replace(self.snapshot_of(earlier_files), compactions=compactions), pending[0].version_before

    def _by_identity(self, files: Sequence[DataFile]) -> dict[str, DataFile]:
        return dict(zip(self.snapshot_of(files).files or (), files, strict=True))

    def _rewrites(self, version: int) -> list[Rewrite]:
        """A log that can no longer be read costs only a rerun."""
        rewrites: list[Rewrite] = []
        with suppress(CascadeError, OSError):
            rewrites = [part for rewrite in self.table.rewrites_since(version) for part in _by_partition(rewrite)]
        return rewrites

    def _keeps_rows(self, rewrite: Rewrite) -> bool:
        rows = _live_rows(rewrite.added)
        if not rows or rows != _live_rows(rewrite.removed):
            return False
        if rewrite.is_compaction:
            return True
        with suppress(CascadeError, OSError):
            old, new = self.snapshot_of(rewrite.removed), self.snapshot_of(rewrite.added)
            return not new.unreadable and count_shared_rows(old, new, rows, rows) == rows
        return False

    def _before(self, rewrites: Sequence[Rewrite], current: Mapping[str, DataFile]) -> list[DataFile] | None:
        """Returns the files with the rewrites undone, or None if none can be."""
        files = dict(current)
        for rewrite in reversed(rewrites):
            added = self._by_identity(rewrite.added)
            if added.keys() <= files.keys():
                for identity in added:
                    del files[identity]
                files |= self._by_identity(rewrite.removed)
        old_paths = [file.path for identity, file in files.items() if identity not in current]
        if old_paths and all(filesystem.in_parallel(filesystem.stat, old_paths)):
            return list(files.values())
        return None


def _live_rows(files: Sequence[DataFile]) -> int | None:
    counts = [file.live_rows for file in files]
    return None if None in counts else sum(filter(None, counts))


def _by_partition(rewrite: Rewrite) -> Iterator[Rewrite]:
    """Rows stay in their partition, so a later change to one need not cost the results of the others."""
    removed = defaultdict[str, list[DataFile]](list)
    added = defaultdict[str, list[DataFile]](list)
    for files, groups in ((rewrite.removed, removed), (rewrite.added, added)):
        for file in files:
            groups[repr(file.partition)].append(file)
    if removed.keys() != added.keys() or repr(None) in added:  # The table's partitioning has changed.
        yield rewrite
        return
    for partition, files in removed.items():
        yield replace(rewrite, removed=files, added=added[partition])
