"""Which storage a run or a materialization belongs to, since several storages may share one Dagster instance."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import dagster as dg

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.driver.storage import Storage
from cascade_dagster.user_code.digests import digest

STORAGE = "cascade/storage"
"""A run's tag, and materialization metadata: the storage that was written."""

_MAX_PAGE_SIZE = 256


@dataclass(frozen=True)
class StorageEvents:
    """Dagster's record, without what other storages did. An event that names no storage counts for every one."""

    instance: dg.DagsterInstance
    root: str
    _verdicts: dict[str, bool] = field(default_factory=dict)

    def note_run(self, run_id: str) -> None:
        """Call this before the run's first event. The storage also notes where it lies, in case it is moved."""
        marker = _marker(self.root, self.root)
        if filesystem.stat_file(marker) is None:
            filesystem.make_folder(marker.rpartition("/")[0])
            filesystem.write_bytes(marker, filesystem.MARK)
        run = self.instance.get_run_by_id(run_id)
        if run is not None and run.tags.get(STORAGE) != self.root:
            self.instance.add_run_tags(run_id, {STORAGE: self.root})

    @cached_property
    def is_shared(self) -> bool:
        """Whether another storage has used the instance. If none has, no event need be looked into."""
        return any(self.is_foreign(root) for _, roots in self.instance.get_run_tags([STORAGE]) for root in roots)

    def is_foreign(self, root: str | None) -> bool:
        if root is None or root == self.root:
            return False
        if root not in self._verdicts:
            self._verdicts[root] = not (_is_same_folder(root, self.root) or self._was_moved_from(root))
        return self._verdicts[root]

    def _was_moved_from(self, root: str) -> bool:
        """A copy has the marker too, but then the storage that it was copied from is still there."""
        with filesystem.unless_denied():
            return bool(filesystem.stat_file(_marker(self.root, root))) and not filesystem.stat_file(
                _marker(root, root)
            )
        return False

    def is_own(self, record: dg.EventLogRecord) -> bool:
        assert record.asset_materialization is not None
        entry = record.asset_materialization.metadata.get(STORAGE)
        return entry is None or not self.is_foreign(str(entry.value))

    def last(self, key: dg.AssetKey, partition: str | None, before: int | None = None) -> dg.EventLogRecord | None:
        """Returns the storage's last materialization of the partition, or its last `before` an event."""
        return next(filter(self.is_own, self._newest_first(key, partition, before)), None)

    def _newest_first(self, key: dg.AssetKey, partition: str | None, before: int | None) -> Iterator[dg.EventLogRecord]:
        """The first is nearly always the one that is wanted, so the pages start small."""
        limit, partitions = 1, None if partition is None else [partition]
        while True:
            wanted = dg.AssetRecordsFilter(key, asset_partitions=partitions, before_storage_id=before)
            records = self.instance.fetch_materializations(wanted, limit=limit).records
            yield from records
            if len(records) < limit:
                return
            limit, before = min(4 * limit, _MAX_PAGE_SIZE), records[-1].storage_id


def _is_same_folder(first: str, second: str) -> bool:
    """Whether two paths on a disk lead to one folder, by a link or by another mount."""
    with suppress(OSError):  # One is gone, or is a URI.
        return os.path.samefile(first, second)
    return False


def _marker(storage: str, location: str) -> str:
    return f"{Storage(storage).store.root}/locations/{digest(location)}"
