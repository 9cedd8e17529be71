"""One op's entry in the store, from before the op binds its sources until its outputs are committed."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.driver.stages import checkpoints
from cascade_dagster.driver.stages.past_sizes import RowCount
from cascade_dagster.incremental.cache_choices import History
from cascade_dagster.incremental.cached import CachedResult
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.store.entries import Entry
from cascade_dagster.store.metadata import Metadata

_RESULTS = "results"


@dataclass(frozen=True)
class Manifest:
    results: Sequence[CachedResult] = ()
    declined: frozenset[str] = frozenset()
    """The fingerprints of the steps whose states turned out too many to cache."""
    history: History = field(default_factory=History)
    row_counts: Mapping[str, RowCount] = field(default_factory=dict)
    op_digest: str | None = None
    """Of the op's pipes and parameters, if the flow must be incremental. It tells a later run from an edit."""

    def paths(self, without_rows_of: Collection[int] = ()) -> set[str]:
        """Returns the files that it lists, but for the rows of the results at these positions."""
        blocks: list[Blocks] = []
        for position, result in enumerate(self.results):
            for fragment in result.fragments:
                blocks += (
                    fragment.bookkeeping if position in without_rows_of else [fragment.blocks, *fragment.bookkeeping]
                )
        handed_over = {record.location for result in self.results if result.is_hand_off for record in result.records}
        return handed_over | {path for part in blocks for path in part.paths}


class OpCache:
    """With `read_enabled=False`, the entry is written but never read."""

    def __init__(self, entry: Entry, holder: str, *, read_enabled: bool) -> None:
        self.entry = entry
        self.holder = holder
        self.metadata = Metadata(entry)
        self._listing: list[FileInfo] = []
        self.previous = Manifest()

        def read_listing() -> None:
            self._listing = entry.listing()

        def read_results() -> None:
            self.previous = entry.read(_RESULTS) or Manifest()

        if read_enabled:  # On a disk the listing comes last, so that it has the files of the manifest that was read.
            filesystem.for_each(entry.folder, operator.call, [read_results, self.metadata.load, read_listing])
        self.file_sizes = {file.path: file.size for file in self._listing}

    @property
    def folder(self) -> str:
        """Where this run puts the files that it adds."""
        return f"{self.entry.folder}/{self.holder}"

    def forget_early_failures(self) -> None:
        """Keeps only the last failed run's tasks, since a flow that keeps failing would otherwise fill the disk."""
        saved = [file for file in self._listing if file.name.endswith(checkpoints.SUFFIX)]
        saved.sort(key=lambda file: file.modified_ns, reverse=True)
        failed_runs = list(dict.fromkeys(filter(None, (self.entry.holder_of(file.path) for file in saved))))
        if len(failed_runs) > 1:
            early = set(failed_runs[1:]) - self.entry.holders(self._listing)
            doomed = {path for path in self.file_sizes if self.entry.holder_of(path) in early} - self.previous.paths()
            self.entry.remove(doomed)
            self.forget(doomed)

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.file_sizes.pop(path, None)

    def save(self, manifest: Manifest, too_large: Collection[int]) -> int:
        """Replaces the entry's manifests, removes the files that they do not list, and returns the bytes added.

        Of the results at the positions `too_large`, the rows go too. They still show the next run what has changed.
        """
        wanted = manifest.paths(without_rows_of=too_large)
        changes = self.metadata.changes()
        wanted.update(map(self.entry.manifest_path, changes))
        writes = [partial(self.entry.write, name, value) for name, value in changes.items() if value]
        if manifest.results or manifest.declined or manifest.row_counts or manifest.op_digest:
            seconds = sum(fragment.seconds for result in manifest.results for fragment in result.fragments)
            writes.append(partial(self.entry.write, _RESULTS, manifest, seconds))
            wanted.add(self.entry.manifest_path(_RESULTS))
        folder = self.entry.folder
        _, listing = filesystem.both(
            folder, lambda: filesystem.for_each(folder, operator.call, writes), self.entry.listing
        )
        other_runs = self.entry.holders([file for file in listing if self.entry.holder_of(file.path) != self.holder])
        unwanted = [file.path for file in listing if file.path not in wanted]
        if other_runs:  # They may be reading the old results, but no run may resume one that has been overtaken.
            of_ended_runs = (path for path in unwanted if self.entry.holder_of(path) not in other_runs)
            unwanted = [path for path in of_ended_runs if path.endswith(checkpoints.SUFFIX)]
        filesystem.tidy(folder, partial(self.entry.remove, unwanted))
        if other_runs:  # Otherwise the pin is among the unwanted files.
            self.entry.unpin(self.holder)
        return sum(file.size for file in listing if file.path in wanted and file.path not in self.file_sizes)

    def with_other_selections(self, results: Sequence[CachedResult], selection: frozenset[str]) -> list[CachedResult]:
        """Adds the old results that served outputs which this run left out, unless the new ones replace them."""
        replaced = {(result.name, result.logic_digest) for result in results}
        others = [old for old in self.previous.results if not old.selection <= selection]
        others = [old for old in others if (old.name, old.logic_digest) not in replaced]
        return [*(replace(result, selection=selection) for result in results), *others]
