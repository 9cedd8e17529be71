"""Where an asset's partitions are stored, and which of them a run reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from cascade_dagster.engine.engine import Engine
from cascade_dagster.orchestration.specs import PATH_TEMPLATE
from cascade_dagster.pipes.params import fill, names_in, partition_params
from cascade_dagster.storage import files, pointers
from cascade_dagster.storage.outputs import Stored

OUTPUT_PATH = "cascade/output"
"""Materialization metadata: the output's own path, which always leads to its current version."""


def params_of_partition(partitions: dg.PartitionsDefinition[Any] | None, key: str | None) -> dict[str, Any]:
    if key is None or partitions is None:
        return partition_params(key)
    params: dict[str, Any] = {"partition_key": str(key)}
    is_multi = isinstance(partitions, dg.MultiPartitionsDefinition)
    if isinstance(partitions, dg.TimeWindowPartitionsDefinition) or (is_multi and partitions.has_time_window_dimension):  # type: ignore[attr-defined]
        window = partitions.time_window_for_partition_key(key)  # type: ignore[attr-defined]
        params |= {"partition_start": window.start, "partition_end": window.end}
    return params


def locate(
    engine: Engine,
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    definition: Mapping[str, Any],
    partitions: dg.PartitionsDefinition[Any] | None,
    partition_key: str | None,
) -> Stored | None:
    """None for an asset that the engine does not store.

    The last materialization knows best, since that run may have had its own parameters or storage. Where there is
    none, or its files have moved, the definition says where to look.
    """
    params, template = params_of_partition(partitions, partition_key), definition.get(PATH_TEMPLATE)
    template = getattr(template, "value", template)
    keys = None if partition_key is None else [str(partition_key)]
    records = instance.fetch_materializations(dg.AssetRecordsFilter(key, asset_partitions=keys), limit=1).records
    last = records[0].asset_materialization if records else None
    recorded = last and last.metadata.get(OUTPUT_PATH)
    if recorded and pointers.current_version(str(recorded.value)):
        return Stored(str(recorded.value), keys)
    if template and set(names_in(template)) <= params.keys():
        return Stored(files.absolute(fill(template, params)), keys)
    by_key = engine.store.output_path(tuple(key.path), partition_key)
    is_ours = template is not None or recorded or (last is None and pointers.current_version(by_key))
    return Stored(by_key, keys) if is_ours else None


def mapped_partitions(
    mapping: Any,
    own: dg.PartitionsDefinition[Any] | None,
    key: str | None,
    upstream: dg.PartitionsDefinition[Any] | None,
) -> Sequence[str | None]:
    """The upstream partitions that one partition reads. Without a mapping, as Dagster would choose them."""
    if upstream is None:
        return [None]
    if mapping is None and own is None:
        mapping = dg.AllPartitionMapping()
    elif mapping is None and all(isinstance(each, dg.TimeWindowPartitionsDefinition) for each in (own, upstream)):
        mapping = dg.TimeWindowPartitionMapping()
    elif mapping is None:
        one_is_multi = isinstance(own, dg.MultiPartitionsDefinition) != isinstance(
            upstream, dg.MultiPartitionsDefinition
        )
        mapping = dg.MultiToSingleDimensionPartitionMapping() if one_is_multi else dg.IdentityPartitionMapping()
    subset = own.subset_with_partition_keys([key]) if own and key is not None else None
    result = mapping.get_upstream_mapped_partitions_result_for_partitions(subset, own, upstream)
    return sorted(result.partitions_subset.get_partition_keys())
