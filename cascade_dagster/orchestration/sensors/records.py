"""What Dagster has on record for an asset. A wipe hides all that came before it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.orchestration import internals

UNPARTITIONED = ""
"""Stands for the partition key of an asset without partitions."""

_DATA_VERSION = "dagster/data_version"
_PAGE_SIZE = 200


@dataclass(frozen=True)
class AssetHistory:
    """Each answer is fetched once, by queries that read no metadata. `only` narrows them to some partitions."""

    instance: dg.DagsterInstance
    key: dg.AssetKey
    is_partitioned: bool
    only: Sequence[str] | None = None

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
        if self.is_partitioned:
            return internals.last_materialization_ids(self.instance, self.key, self.only)
        return {UNPARTITIONED: self._last_record.storage_id} if self._last_record else {}

    @cached_property
    def data_versions(self) -> Mapping[str, str]:
        """The data version of each partition's last materialization. One that has none counts as a change."""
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
        }
        return {partition: runs[run_id] for partition, run_id in run_ids.items() if run_id in runs}

    def materializations(self, partitions: Collection[str]) -> Iterator[tuple[str, dg.EventLogRecord]]:
        """The last materialization of each of these partitions. Their metadata is large, so this is slow."""
        partition_of_event = {self.event_ids[partition]: partition for partition in partitions}
        for page in _pages(partition_of_event):
            wanted = dg.AssetRecordsFilter(self.key, storage_ids=page)
            for record in self.instance.fetch_materializations(wanted, limit=len(page)).records:
                yield partition_of_event[record.storage_id], record

    def has_changed_since(self, partition: str, event_id: int) -> bool:
        """Whether the partition has another data version than it had at that event."""
        if self.event_ids.get(partition, 0) < event_id:
            return False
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
