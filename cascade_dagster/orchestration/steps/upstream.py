"""What `from_asset` reads in one Dagster run, under one partition key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from cascade_dagster.columns.tables import as_frame
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.listing import Tree
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.driver.destinations import Destinations
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.ops.requests import AssetPart
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.ops import Output
from cascade_dagster.orchestration import internals
from cascade_dagster.orchestration.locations import Asset, params_of_partition, series_of
from cascade_dagster.orchestration.sensors.records import AssetHistory
from cascade_dagster.orchestration.specs import TABLE, FlowSpecs
from cascade_dagster.orchestration.storages import StorageEvents


@dataclass(frozen=True)
class Upstream:
    """`making` are the outputs that the op writes now. `read_as_empty` collects the partitions that were missing."""

    context: dg.OpExecutionContext
    engine: Engine
    specs: FlowSpecs
    snapshots: Snapshots
    partition_key: str | None
    making: Sequence[Output]
    read_as_empty: dict[str, None] = field(default_factory=dict)

    def parts(self, source: n.AssetSource) -> list[AssetPart]:
        """Returns the partitions that the source reads of its asset."""
        asset_key = self.specs.source_key(source)
        node = internals.asset_node(self.context, asset_key)
        asset = Asset(self.engine, self.context.instance, asset_key, node.metadata, node.partitions_def)
        being_made = next((output for output in self.making if self._key_of(output) == asset_key), None)
        keys = self._mapped(source, asset)
        asset.prefetch(keys)
        parts: list[AssetPart] = []
        for key in keys:
            if being_made and key == self.partition_key:
                parts += [*self._rows_that_stay(asset, being_made), being_made]
                continue
            part = self._stored_part(asset, key)
            if part is None:
                self._check_may_be_missing(source, asset, key)
                self.read_as_empty[asset.describe(key)] = None
            else:
                parts.append(part)
        return parts

    def _key_of(self, output: Output) -> dg.AssetKey | None:
        return None if output.is_hand_off else self.specs.outputs[output.name].key

    def _check_may_be_missing(self, source: n.AssetSource, asset: Asset, key: str | None) -> None:
        if source.missing == "error":
            raise CascadeError(f"{asset.describe(key)} has no stored output; materialize it, or pass missing='empty'")
        earlier = self._stored_before(asset, key) if key and asset.key in self.specs.keys else None
        if earlier:
            raise CascadeError(
                f"{asset.describe(key)} is missing, although {earlier} is stored; materialize it first. "
                "missing='empty' covers only the time before a flow's first partition"
            )

    def _rows_that_stay(self, asset: Asset, output: Output) -> list[Version]:
        """Returns what the partition that is being made will hold beside the new rows."""
        mode = output.target.mode
        if mode in ("replace_partitions", "merge") or (mode == "append" and not isinstance(output.target, FileSink)):
            raise CascadeError(f"a sink with mode={mode!r} cannot be read for the partition that the same op writes")
        stored = mode == "append" and asset.version_at(asset.usual_path(self.partition_key), self.partition_key)
        sink = Destinations(self.engine.storage, self.snapshots, self.specs.flow.name).sink_name(asset.key.path)
        replaced_sinks = ("", sink, *output.target.other_sinks.formerly)
        return [stored.only(lambda write: write.sink not in replaced_sinks)] if stored else []

    def _stored_part(self, asset: Asset, key: str | None) -> AssetPart | None:
        # A table's source pins its version by itself, and its password must not reach the notes between ops.
        if TABLE in asset.definition:
            return asset.stored(key)

        def load() -> AssetPart | None:
            if asset.is_stored_by_engine(key):
                return asset.stored(key)
            try:
                value = internals.load_asset(self.context, asset.key, key)
            except FileNotFoundError:
                return None
            return as_frame(value)

        return self.snapshots.once(f"asset {asset.describe(key)}", load)

    def _mapped(self, source: n.AssetSource, asset: Asset) -> Sequence[str | None]:
        downstream, key, upstream = self.specs.partitions, self.partition_key, asset.partitions
        if upstream is None:
            return [None]
        mapping = internals.infer_partition_mapping(source.partition_mapping, downstream, upstream)
        with dg.partition_loading_context(dynamic_partitions_store=self.context.instance):
            subset = downstream.subset_with_partition_keys([key]) if downstream and key is not None else None
            mapped = mapping.get_upstream_mapped_partitions_result_for_partitions(subset, downstream, upstream)
            if not mapped.required_but_nonexistent_subset.is_empty:
                raise dg.DagsterInvariantViolationError(
                    f"Partition {key} of {source.origin} depends on invalid partitions "
                    f"{mapped.required_but_nonexistent_subset} in upstream asset {asset.key}"
                )
            return sorted(map(str, mapped.partitions_subset.get_partition_keys()))

    def _stored_before(self, asset: Asset, hole: str) -> str | None:
        """Returns a stored partition of the flow's own output before the `hole`, unless that lies in the future."""
        partitions, series = asset.partitions, series_of(asset.partitions, hole)
        assert partitions is not None

        def start(key: str | None) -> Any:
            return params_of_partition(partitions, key).get("partition_start", key)

        end = start(hole)
        if end > start(self.partition_key):
            return None
        with dg.partition_loading_context(dynamic_partitions_store=self.context.instance):
            keys = map(str, partitions.get_partition_keys())
        earlier = [key for key in keys if series_of(partitions, key) == series and start(key) < end][::-1]
        events = StorageEvents(self.context.instance, self.engine.storage.root)
        recorded = AssetHistory(events.instance, asset.key, True, events=events).event_ids
        for key in earlier:
            if key in recorded:
                return key
        # Without a record, the storage is asked: by one listing, since there may be thousands of earlier keys.
        paths = {key: asset.usual_path(key) for key in earlier}
        tree, branch = Tree(), self.engine.settings.branch
        tree.load_around(list(paths.values()))
        for key, path in paths.items():
            places = (branch.copy_of(path), branch.original_of(path)) if branch else (path,)
            if (TABLE in asset.definition or any(map(tree.stat, places))) and asset.exists_at(path, key):
                return key
        return None
