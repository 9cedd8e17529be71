"""Keeps the files that an op hands over, so that the next run writes only those that change.

A file keeps its name, which is its identity, so the next op sees files added and removed as in any source. The op's
cache has one link to each file, and every run that hands it over has another. So neither a later run nor clean-up of
the cache can take rows from a run that is under way, or from its re-execution. In an object store the links are copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.staging import FileWriter, StagedFile, Staging
from cascade_dagster.connectors.manifests import etag_of
from cascade_dagster.driver.ops.reuse.cache import OpCache


class CachedHandOff(Staging):
    """The transaction of the hand-off `name`. A plan, which `only_explains`, reads the cached files where they are."""

    def __init__(self, writer: FileWriter, name: str, cache: OpCache, *, only_explains: bool) -> None:
        super().__init__(writer)
        self._cache = cache
        self._only_explains = only_explains
        results = (result for result in cache.previous.results if result.output == name)
        earlier = {record.file.path: record for result in results for record in result.records}
        restored = filesystem.for_each(writer.folder, self._from_cache, earlier.values())
        self._restored = {record.file.path: record for record in restored if record}
        self._cached: dict[str, StagedFile] = {path: earlier[path] for path in self._restored}

    def _from_cache(self, record: StagedFile) -> StagedFile | None:
        """Returns None for a file that is gone, or has been touched."""
        with suppress(OSError, CascadeError):
            if record.location in self._cache.file_sizes and _etag_at(record.location) == record.etag:
                location = record.location if self._only_explains else _link(record, self._writer.folder)
                return replace(record, location=location, etag="", is_committed=False)
        return None

    def _reuse_committed(self, record: StagedFile) -> StagedFile | None:
        return self._restored.get(record.file.path)

    def add_to_cache(self, max_bytes: float) -> None:
        """Links the new files into the cache, unless all the staged files together are too large to keep."""
        if sum(record.file.size for record in self._staged) > max_bytes:
            self._cached = {}
            return

        def cached(record: StagedFile) -> StagedFile:
            location = _link(record, self._cache.folder)
            return replace(record, location=location, etag=_etag_at(location), is_committed=True)

        new_files = [record for record in self._staged if record.file.path not in self._cached]
        added = filesystem.for_each(self._cache.folder, cached, new_files)
        # Unlike a block, a file has no checksum that would show what a power cut has left of it.
        filesystem.sync_all([record.location for record in added])
        self._cached |= {record.file.path: record for record in added}

    def committed_files(self, records: Sequence[StagedFile]) -> list[StagedFile] | None:
        if not self._cached:
            return None
        # `stage` has left out files without rows.
        return [self._cached[record.file.path] for record in records if record.file.path in self._cached]


def _etag_at(location: str) -> str:
    return etag_of(filesystem.stat_file(location))


def _link(record: StagedFile, folder: str) -> str:
    """Returns the file's path in the folder, where a saved task or an earlier attempt may have put it already."""
    location = f"{folder}/{record.file.path}"
    present = filesystem.stat_file(location)
    if present and filesystem.same_bytes(present, record.location):
        return location
    if present:
        filesystem.remove(location)
    filesystem.duplicate(record.location, location, record.file.size)
    return location
