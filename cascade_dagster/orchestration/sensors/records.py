"""What Dagster has on record for an asset. A wipe hides all that came before it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.orchestration import internals
from cascade_dagster.orchestration.storages import STORAGE, StorageEvents

UNPARTITIONED = ""
"""Stands for the partition key of an asset without partitions."""

_DATA_VERSION = "dagster/data_version"
_PAGE_SIZE = 200


@dataclass(frozen=True)
class AssetHistory:
    """Each answer is fetched once, by queries that read no metadata. `only` narrows them to some partitions.

    With `events`, other storages' materializations and runs are left out. Where there are any, metadata must be read.
    """

    instance: dg.DagsterInstance
    key: dg.AssetKey
    is_partitioned: bool
    only: Sequence[str] | None = None
    events: StorageEvents | None = None

    @cached_property
    def _own_records(self) -> Mapping[str, dg.EventLogRecord] | None:
        """The storage's last materialization of each partition, or None if all in the instance are its own."""
        if self.events is None or not self.events.is_shared:
            return None
        records = {}
        for partition, last in self._records(self._last_event_ids):
            name = partition if self.is_partitioned else None
            record = last if self.events.is_own(last) else self.events.last(self.key, name, last.storage_id)
            if record:
                records[partition] = record
        return records

    @cached_property
    def _entry(self) -> Any:
        records = self.instance.get_asset_records([self.key])
        return records[0].asset_entry if records else None

    @cached_property
    def _last_record(self) -> dg.EventLogRecord | None:
        return self._entry.last_materialization_record if self._entry else None

    @cached_property
    def wiped_at(self) -> float | None:
        return internals.last_wipe_time(self.instance, self.key)

    @cached_property
    def event_ids(self) -> Mapping[str, int]:
        """The id of each partition's last materialization."""
        last_ids = self._last_event_ids  # These come first, since a run's tag is there before any of its events.
        if self._own_records is None:
            return last_ids
        return {partition: record.storage_id for partition, record in self._own_records.items()}

    @cached_property
    def _last_event_ids(self) -> Mapping[str, int]:
        if self.is_partitioned:
            return internals.last_materialization_ids(self.instance, self.key, self.only)
        return {UNPARTITIONED: self._last_record.storage_id} if self._last_record else {}

    @cached_property
    def data_versions(self) -> Mapping[str, str]:
        """The data version of each partition's last materialization. One that has none counts as a change."""
        if self.event_ids and self._own_records is not None:
            return {partition: _data_version(record) for partition, record in self._own_records.items()}
        if not self.event_ids:
            return {}
        if not self.is_partitioned:
            return {UNPARTITIONED: _data_version(self._last_record)} if self._last_record else {}
        versions = {partition: f"event {event_id}" for partition, event_id in self.event_ids.items()}
        tags = internals.last_materialization_tags(self.instance, self.key, _DATA_VERSION, self.only)
        return versions | {partition: values[_DATA_VERSION] for partition, values in tags.items()}

    @cached_property
    def attempts(self) -> Mapping[str, dg.DagsterRun]:
        """For each partition, the last run that was to make it, if that run has not done so."""
        if self.is_partitioned:
            run_ids = internals.runs_without_materialization(self.instance, self.key)
        else:
            run_id = self._entry and self._entry.last_run_id
            has_made_it = self._last_record is not None and self._last_record.run_id == run_id
            run_ids = {UNPARTITIONED: run_id} if run_id and not has_made_it else {}
        runs = {
            run.run_id: run
            for page in _pages(set(run_ids.values()))
            for run in self.instance.get_runs(dg.RunsFilter(run_ids=page))
            if not (self.events and self.events.is_foreign(run.tags.get(STORAGE)))
        }
        return {partition: runs[run_id] for partition, run_id in run_ids.items() if run_id in runs}

    def materializations(self, partitions: Collection[str]) -> Iterator[tuple[str, dg.EventLogRecord]]:
        """The last materialization of each of these partitions. Their metadata is large, so this is slow."""
        return self._records({partition: self.event_ids[partition] for partition in partitions})

    def _records(self, event_ids: Mapping[str, int]) -> Iterator[tuple[str, dg.EventLogRecord]]:
        partition_of_event = {event_id: partition for partition, event_id in event_ids.items()}
        for page in _pages(partition_of_event):
            wanted = dg.AssetRecordsFilter(self.key, storage_ids=page)
            for record in self.instance.fetch_materializations(wanted, limit=len(page)).records:
                yield partition_of_event[record.storage_id], record

    def has_changed_since(self, partition: str, event_id: int) -> bool:
        """Whether the partition has another data version than it had at that event."""
        if self.event_ids.get(partition, 0) < event_id:
            return False
        if self.events:
            before = self.events.last(self.key, partition if self.is_partitioned else None, event_id)
            return before is None or _data_version(before) != self.data_versions[partition]
        partitions = [partition] if self.is_partitioned else None
        earlier = dg.AssetRecordsFilter(self.key, asset_partitions=partitions, before_storage_id=event_id)
        records = self.instance.fetch_materializations(earlier, limit=1).records
        return not records or _data_version(records[0]) != self.data_versions[partition]


def recorded(record: dg.EventLogRecord, name: str) -> Mapping[str, str]:
    """Returns the fingerprints in one of a materialization's entries."""
    assert record.asset_materialization is not None
    entry: Any = record.asset_materialization.metadata.get(name)
    return entry.value if entry else {}


def _data_version(record: dg.EventLogRecord) -> str:
    assert record.asset_materialization is not None
    return (record.asset_materialization.tags or {}).get(_DATA_VERSION, f"event {record.storage_id}")


def _pages(values: Collection[Any]) -> Iterator[list[Any]]:
    listed = list(values)
    for start in range(0, len(listed), _PAGE_SIZE):
        yield listed[start : start + _PAGE_SIZE]
