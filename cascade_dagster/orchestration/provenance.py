"""The partitions of assets that an output is made from, and what a materialization records of them.

Dagster's own provenance tags cover a whole backfill at once, and leave out one output's reading of another's past.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.orchestration import internals
from cascade_dagster.orchestration.locations import params_of_partition
from cascade_dagster.orchestration.sensors.records import UNPARTITIONED, AssetHistory, recorded
from cascade_dagster.orchestration.specs import AssetRead, FlowSpecs
from cascade_dagster.orchestration.storages import StorageEvents
from cascade_dagster.user_code.digests import digest

INPUTS = "cascade/inputs"
"""Materialization metadata: for each asset that was read, a fingerprint of its partitions' data versions."""


def fingerprint(partitions: Iterable[str], data_versions: Mapping[str, str]) -> str:
    """Partitions that have no materialization are left out, so that a new empty partition changes nothing."""
    versions = (f"{key} {data_versions[key]}" for key in sorted(partitions) if data_versions.get(key))
    return digest(*versions)[:12]


@dataclass(frozen=True)
class InputPartitions:
    """Maps a flow's partitions to those of the assets that it reads. It needs a `partition_loading_context`."""

    specs: FlowSpecs
    partitions_of: Callable[[dg.AssetKey], dg.PartitionsDefinition[Any] | None]
    _shared: dict[dg.AssetKey, list[str]] = field(default_factory=dict)
    _positions: dict[str, tuple[float, str]] = field(default_factory=dict)

    def is_shared(self, read: AssetRead) -> bool:
        """Whether every partition of the flow reads the same rows there."""
        if self.specs.partitions is None or self.partitions_of(read.key) is None:
            return True
        return read.key not in self.specs.keys and isinstance(read.partition_mapping, dg.AllPartitionMapping)

    def of(self, read: AssetRead, partition: str) -> list[str]:
        """Returns the partitions of the asset that this partition of the flow reads."""
        if not self.is_shared(read):
            mapped = self._mapped(read, partition)
            if read.key not in self.specs.keys:
                return mapped
            # Partitions are made in order, so a later one cannot outdate an earlier one. That also rules out a cycle.
            position = self.position(partition)
            return [key for key in mapped if self.position(key) <= position]
        if read.partition_mapping is not None and not isinstance(read.partition_mapping, dg.AllPartitionMapping):
            return self._mapped(read, partition)
        if read.key not in self._shared:
            self._shared[read.key] = self._mapped(read, partition)
        return self._shared[read.key]

    def readers(self, read: AssetRead, partition: str) -> list[str]:
        """Returns the partitions that read this partition of one of the flow's own outputs."""
        partitions = self.specs.partitions
        assert partitions is not None and read.partition_mapping is not None
        subset = partitions.subset_with_partition_keys([partition])
        mapped = read.partition_mapping.get_downstream_partitions_for_partitions(subset, partitions, partitions)
        return list(map(str, mapped.get_partition_keys()))

    def by_asset(self, reads: Iterable[AssetRead], partition: str) -> dict[dg.AssetKey, set[str]]:
        partitions: dict[dg.AssetKey, set[str]] = defaultdict(set)
        for read in reads:
            partitions[read.key].update(self.of(read, partition))
        return partitions

    def position(self, partition: str) -> tuple[float, str]:
        """Sorts the flow's partitions by time, or without one as they are defined."""
        if partition not in self._positions:
            start = params_of_partition(self.specs.partitions, partition).get("partition_start")
            self._positions[partition] = (start.timestamp() if start else self._indices.get(partition, 0), partition)
        return self._positions[partition]

    @cached_property
    def _indices(self) -> dict[str, int]:
        keys = self.specs.partitions.get_partition_keys() if self.specs.partitions else ()
        return {str(key): index for index, key in enumerate(keys)}

    def _mapped(self, read: AssetRead, partition: str) -> list[str]:
        downstream, upstream = self.specs.partitions, self.partitions_of(read.key)
        if upstream is None:
            return [UNPARTITIONED]
        mapping = internals.infer_partition_mapping(read.partition_mapping, downstream, upstream)
        subset = downstream.subset_with_partition_keys([partition]) if downstream else None
        mapped = mapping.get_upstream_mapped_partitions_result_for_partitions(subset, downstream, upstream)
        return sorted(map(str, mapped.partitions_subset.get_partition_keys()))


class VersionsRead:
    """The data versions that one run reads under one partition key. They pass from op to op with its snapshots."""

    def __init__(
        self,
        context: dg.OpExecutionContext,
        specs: FlowSpecs,
        snapshots: Snapshots,
        partition: str | None,
        storage: str,
    ) -> None:
        self._instance, self._specs, self._snapshots = context.instance, specs, snapshots
        self._partition = partition or UNPARTITIONED
        self._context = context
        self._storage = storage
        self._inputs = InputPartitions(specs, lambda key: internals.asset_node(context, key).partitions_def)

    def pin(self, read: AssetRead) -> None:
        """Call this before the rows are looked up: if they change in between, that then only costs a rerun."""
        with dg.partition_loading_context(dynamic_partitions_store=self._instance):
            self._versions(read.key, self._inputs.of(read, self._partition))

    def committed(self, key: dg.AssetKey, version: dg.DataVersion) -> dict[str, str]:
        """Notes a version that this run has made for the outputs that follow. Returns the note for later ops."""
        note = {_snapshot_key(key, self._partition): version.value}
        self._snapshots.lookups.update(note)
        return note

    def record(self, output: str) -> dict[str, Any]:
        """Returns the metadata entry that says which versions of its inputs the output was made from."""
        with dg.partition_loading_context(dynamic_partitions_store=self._instance):
            inputs = self._inputs.by_asset(self._specs.assets_read(output), self._partition)
        fingerprints = {
            key.to_user_string(): fingerprint(partitions, self._versions(key, sorted(partitions)))
            for key, partitions in inputs.items()
        }
        return {INPUTS: dg.MetadataValue.json(fingerprints)} if fingerprints else {}

    def made_stale(self, output: str, version: dg.DataVersion) -> list[str]:
        """Returns the output's later partitions that read this one, but were made without this version of it.

        Dagster itself stops following an asset's dependence on its own past at 100 partitions.
        """
        key, partitions = self._specs.outputs[output].key, self._specs.partitions
        reads = [read for read in self._specs.assets_read(output) if read.key == key]
        if not reads or partitions is None:
            return []
        with dg.partition_loading_context(dynamic_partitions_store=self._instance):
            readers = {name for read in reads for name in self._inputs.readers(read, self._partition)}
            later = self._history(key, sorted(readers.difference(self._context.partition_keys)))
            stale = []
            for name, record in later.materializations(later.event_ids) if later.only else ():
                inputs = self._inputs.by_asset(reads, name)[key]
                versions = self._history(key, sorted(inputs)).data_versions
                present = fingerprint(inputs, {**versions, self._partition: version.value})
                if recorded(record, INPUTS).get(key.to_user_string()) != present:
                    stale.append(name)
        return sorted(stale)

    def _history(self, key: dg.AssetKey, partitions: Sequence[str]) -> AssetHistory:
        is_partitioned = self._inputs.partitions_of(key) is not None
        return AssetHistory(
            self._instance, key, is_partitioned, partitions, StorageEvents(self._instance, self._storage)
        )

    def _versions(self, key: dg.AssetKey, partitions: Sequence[str]) -> dict[str, str]:
        history = self._history(key, partitions)

        def version_of(partition: str) -> str:
            return self._snapshots.once(_snapshot_key(key, partition), lambda: history.data_versions.get(partition, ""))

        return {partition: version_of(partition) for partition in partitions}


def _snapshot_key(key: dg.AssetKey, partition: str) -> str:
    return f"data version of {key.to_user_string()} {partition}".rstrip()
