"""Where an asset's partitions are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import dagster as dg

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import retention
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.partition_values import Dimensions, PartitionKey
from cascade_dagster.connectors.sinks import Sink
from cascade_dagster.connectors.sources import Source
from cascade_dagster.driver.branches import files as branch_files, redirects
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.ops.requests import TablePart
from cascade_dagster.orchestration.specs import PATH_TEMPLATE, TABLE, TABLES, UNDER_ITS_KEY
from cascade_dagster.orchestration.storages import STORAGE, StorageEvents
from cascade_dagster.pipes.params import fill, params_in_path, partition_params

OUTPUT_PATH = "cascade/output"
"""Materialization metadata: the output's own path."""
OUTPUT_VERSION = "cascade/version"
"""Materialization metadata: the version that `engine.history` lists, and after "of", the output's own id."""
ORIGINAL_PATH = "cascade/original"
"""Materialization metadata, in a branch: the path or table that production would have written."""


def params_of_partition(partitions: dg.PartitionsDefinition[Any] | None, key: str | None) -> dict[str, Any]:
    """Returns the parameters that a partition gives a flow. Each dimension of its key is one too."""
    if key is None or partitions is None:
        return partition_params(key)
    params: dict[str, Any] = {"partition_key": str(key)}
    if isinstance(partitions, dg.MultiPartitionsDefinition):
        params = dict(partitions.get_partition_key_from_str(key).keys_by_dimension) | params
        if not partitions.has_time_window_dimension:
            return params
        time = partitions.time_window_dimension
        partitions, key = time.partitions_def, params[time.name]
    if isinstance(partitions, dg.TimeWindowPartitionsDefinition):
        window = partitions.time_window_for_partition_key(str(key))
        params |= {"partition_start": window.start, "partition_end": window.end}
    return params


def dimensions(partitions: dg.PartitionsDefinition[Any] | None) -> list[str]:
    return list(partitions.partition_dimension_names) if isinstance(partitions, dg.MultiPartitionsDefinition) else []


def series_of(partitions: dg.PartitionsDefinition[Any] | None, key: str) -> Dimensions:
    """Partitions with equal series follow each other in time: they differ in no other dimension."""
    if not isinstance(partitions, dg.MultiPartitionsDefinition) or not partitions.has_time_window_dimension:
        return ()
    parts = partitions.get_partition_key_from_str(key).keys_by_dimension
    return tuple((name, value) for name, value in parts.items() if name != partitions.time_window_dimension.name)


def partition_of(partitions: dg.PartitionsDefinition[Any] | None, key: str | None) -> PartitionKey | None:
    return None if key is None else PartitionKey.of(params_of_partition(partitions, key), series_of(partitions, key))


def _partition_in(version: Version | None, partition_key: str | None) -> Version | None:
    version = version and version.for_keys(None if partition_key is None else [partition_key])
    return version if version and version.manifest.writes else None


def _metadata_of(record: dg.EventLogRecord | None) -> Mapping[str, Any] | None:
    materialization = record and record.asset_materialization
    return materialization and {name: entry.value for name, entry in materialization.metadata.items()}


@dataclass(frozen=True)
class Asset:
    """An asset that the engine may store. `definition` is its metadata."""

    engine: Engine
    instance: dg.DagsterInstance
    key: dg.AssetKey
    definition: Mapping[str, Any]
    partitions: dg.PartitionsDefinition[Any] | None

    @cached_property
    def _current_version(self) -> Callable[[str], Version | None]:
        branch = self.engine.settings.branch
        return cache(partial(branch_files.current, branch) if branch else retention.current)

    @property
    def _template(self) -> str | None:
        """Empty for a flow's output that has no path of its own, and None for any other asset."""
        template = self._definition_text(PATH_TEMPLATE)
        return "" if template == UNDER_ITS_KEY else template

    def _definition_text(self, name: str) -> str | None:
        """Dagster gives definition metadata as it was written in some places, and as a `MetadataValue` in others."""
        entry = self.definition.get(name)
        return entry.text if isinstance(entry, dg.TextMetadataValue) else entry

    @property
    def _table(self) -> Sink | None:
        name = self._definition_text(TABLE)
        if name is None:
            return None
        if name not in TABLES:
            raise CascadeError(
                f"{self.describe(None)} is a table of another code location; read it with cd.read_delta, "
                "cd.read_iceberg or cd.read_database"
            )
        return TABLES[name]

    def describe(self, partition_key: str | None) -> str:
        return self.key.to_user_string() + (f" ({partition_key})" if partition_key else "")

    def usual_path(self, partition_key: str | None) -> str:
        """Returns where a run with this engine and no parameters of its own would store the partition."""
        params = params_of_partition(self.partitions, partition_key)
        if self._template and set(params_in_path(self._template)) <= params.keys():
            return (self._table or FileSink()).located(fill(self._template, params))
        return self.engine.storage.output_path(tuple(self.key.path), partition_key)

    @cached_property
    def _events(self) -> StorageEvents:
        return StorageEvents(self.instance, self.engine.storage.root)

    def _last_metadata(self, partition_key: str | None) -> Mapping[str, Any] | None:
        """Returns that of this storage's last materialization or, for a branch that has none, of its parent's."""
        last, branch = _metadata_of(self._events.last(self.key, partition_key)), self.engine.settings.branch
        # An event that names no storage is the parent's too, and the parent may have a later one.
        if branch and STORAGE not in (last or {}):
            return _metadata_of(StorageEvents(self.instance, branch.parent).last(self.key, partition_key))
        return last

    def is_stored_by_engine(self, partition_key: str | None) -> bool:
        if self._template is not None:
            return True
        last = self._last_metadata(partition_key)
        return (
            bool(self.version_at(self.usual_path(partition_key), partition_key))
            if last is None
            else OUTPUT_PATH in last
        )

    def prefetch(self, keys: Sequence[str | None]) -> None:
        """Reads the partitions' manifests side by side. Any error comes again when one is asked for."""
        with suppress(CascadeError, OSError):
            if self._template is not None and self._table is None:
                filesystem.in_parallel(self._current_version, set(map(self.usual_path, keys)))

    def version_at(self, path: str, partition_key: str | None) -> Version | None:
        return _partition_in(self._current_version(path), partition_key)

    def _within_table(self, partition_key: str | None) -> PartitionKey | None:
        partition = partition_of(self.partitions, partition_key)
        return partition and partition.at_path_by(params_in_path(self._template or ""))

    def exists_at(self, path: str, partition_key: str | None) -> bool:
        if self._table:
            return self._table_part(path, partition_key, is_on_record=False) is not None
        return self.version_at(path, partition_key) is not None

    def _table_part(self, path: str, partition_key: str | None, *, is_on_record: bool) -> Version | TablePart | None:
        sink, branch, partition = self._table, self.engine.settings.branch, self._within_table(partition_key)
        assert sink is not None
        table = redirects.table_in(branch, sink, path, partition_key) if branch else (sink, path)
        if isinstance(table, Version):
            return table
        sink, path = table
        return TablePart(sink, path, partition) if is_on_record or sink.exists(path, partition) else None

    def in_parent(self, path: str, partition_key: str | None) -> Source | None:
        """For a branch, returns the rows that production has where it would write this partition."""
        branch, partition = self.engine.settings.branch, self._within_table(partition_key)
        assert branch is not None
        if self._table:
            return redirects.original_rows(branch, self._table, path, partition)
        version = _partition_in(branch_files.original_version(branch, path), partition_key)
        return redirects.VersionSource(version) if version else None

    def stored(self, partition_key: str | None) -> Version | TablePart | None:
        """Looks where the last materialization put the rows, since that run may have had other parameters."""
        last, usual = self._last_metadata(partition_key) or {}, self.usual_path(partition_key)
        if self._table:
            path = last.get(ORIGINAL_PATH) or last.get(OUTPUT_PATH, usual)
            return self._table_part(path, partition_key, is_on_record=OUTPUT_PATH in last)
        # An output without a path of its own is at the usual one. An old event may name that of another storage.
        if OUTPUT_PATH not in last or (STORAGE not in last and not self._template):
            return self.version_at(usual, partition_key)
        version = self.version_at(last[OUTPUT_PATH], partition_key)
        if version:
            return version
        # The storage may have been moved. Any other output at the usual path would have stale rows.
        moved, output_id = self.version_at(usual, partition_key), last.get(OUTPUT_VERSION, "").rpartition(" ")[2]
        if moved and output_id in ("", moved.manifest.output_id):
            return moved
        raise CascadeError(
            f"{self.describe(partition_key)} was materialized at {last[OUTPUT_PATH]}, and no stored output is there "
            "now; materialize it again, or wipe that record"
        )
