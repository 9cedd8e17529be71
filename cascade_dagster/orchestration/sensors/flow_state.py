"""What a sensor sees of a flow in one tick: Dagster's record of its assets and inputs, and its files as they are."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

import dagster as dg

from cascade_dagster.connectors.listing import Tree
from cascade_dagster.connectors.sources import Source
from cascade_dagster.driver.settings import Settings
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.orchestration import provenance, watched
from cascade_dagster.orchestration.locations import dimensions, params_of_partition
from cascade_dagster.orchestration.provenance import InputPartitions
from cascade_dagster.orchestration.sensors.records import UNPARTITIONED, AssetHistory
from cascade_dagster.orchestration.specs import PATH_TEMPLATE, AssetRead, FlowSpecs
from cascade_dagster.orchestration.storages import StorageEvents
from cascade_dagster.orchestration.watched import PresentFiles
from cascade_dagster.pipes.params import PARTITION_PARAMS, fill, params_in_path
from cascade_dagster.user_code.digests import digest


class FlowState:
    """Use it within a `partition_loading_context`.

    `upstream` has the asset graph's node for each other asset that the sensor follows, and `outputs` names the outputs
    that its runs make. A template is a path as it is written, with placeholders.
    """

    def __init__(
        self,
        instance: dg.DagsterInstance,
        specs: FlowSpecs,
        outputs: Collection[str],
        upstream: Mapping[dg.AssetKey, Any],
        params: Mapping[str, Any],
        key_sets: Mapping[str, Any],
        settings: Settings | None,
    ) -> None:
        events = StorageEvents(instance, settings.storage) if settings else None
        self._is_branch = bool(settings and settings.branch)
        self.specs, self._upstream = specs, upstream
        definitions = dict.fromkeys(specs.keys, specs.partitions)
        definitions |= {key: node.partitions_def for key, node in upstream.items()}
        self._mapping = InputPartitions(specs, definitions.__getitem__)
        self._reads = {name: [read for read in specs.assets_read(name) if read.key in definitions] for name in outputs}
        all_reads = [read for reads in self._reads.values() for read in reads]
        self._upstream_reads = [read for read in all_reads if read.key in upstream]
        self.partitioned_assets = {read.key for read in all_reads if not self._mapping.is_shared(read)}
        self.inputs = cache(self._inputs)
        self.missing_source = cache(self._missing_source)

        keys = specs.partitions.get_partition_keys() if specs.partitions else [UNPARTITIONED]
        self.partitions = [str(key) for key in keys]
        if specs.reads_own_past:
            self.partitions.sort(key=self._mapping.position)

        self.histories = {
            key: AssetHistory(instance, key, parts is not None, events=events) for key, parts in definitions.items()
        }
        self.outputs = {name: self.histories[specs.outputs[name].key] for name in outputs}
        # The order matters while runs are at work. A run that ends now is seen as running or by its events, and files
        # that are listed last are never older than those that a materialization read.
        self._attempts = {key: history.attempts for key, history in self.histories.items()}
        self._data_versions = {key: history.data_versions for key, history in self.histories.items()}

        roots = [output.node for output in specs.flow.outputs if output.name in outputs]
        sinks = {output.target.path for output in specs.flow.outputs}
        sources = watched.templates_of(inputs_first(roots), key_sets)
        sources = {template: source for template, source in sources.items() if template not in sinks}
        varying = {*PARTITION_PARAMS, *dimensions(specs.partitions)}
        self.partitioned_templates = {
            template for template in sources if varying.intersection(params_in_path(template))
        }
        self.direct_templates = {name: watched.templates_of(specs.stages_of(name), key_sets) for name in outputs}
        self.optional_templates = {template for template, source in sources.items() if source.may_be_missing}
        self.files = self._list_files(sources, params)

    def _list_files(
        self, sources: Mapping[str, Source], given: Mapping[str, Any]
    ) -> dict[str, dict[str, PresentFiles]]:
        flow, tree = self.specs.flow, Tree()
        defaults = {name: param.default for name, param in flow.params.items()} | dict(given)
        params = {key: defaults | params_of_partition(self.specs.partitions, key or None) for key in self.partitions}
        present = cache(lambda source, path, sinks: PresentFiles.of(path, source.listing(path, tree), sinks))
        files: dict[str, dict[str, PresentFiles]] = {key: {} for key in self.partitions}
        for template, source in sources.items():
            paths = {key: source.located(fill(template, values)) for key, values in params.items()}
            tree.load_around(list(dict.fromkeys(paths.values())))
            for key, path in paths.items():
                files[key][template] = present(source, path, watched.sinks_at(path, flow, params[key]))
        return files

    # The flow's own assets

    def is_made(self, partition: str) -> bool:
        return all(partition in history.event_ids for history in self.outputs.values())

    def is_partly_made(self, partition: str) -> bool:
        return any(partition in history.event_ids for history in self.outputs.values())

    def attempts(self, partition: str) -> list[dg.DagsterRun]:
        """Returns the runs that were the last to try one of the partition's outputs, and have not made it."""
        by_output = (self._attempts[history.key] for history in self.outputs.values())
        return [attempts[partition] for attempts in by_output if partition in attempts]

    def is_running(self, partition: str) -> bool:
        """Whether any run is at work on the partition, also a schedule's or a person's."""
        return any(not run.is_finished for run in self.attempts(partition))

    def has_failed(self, partition: str) -> bool:
        """Whether Dagster shows the partition as failed. A run that was terminated leaves a partition as it was."""
        return any(run.status == dg.DagsterRunStatus.FAILURE for run in self.attempts(partition))

    # Their sources

    @property
    def has_partitioned_sources(self) -> bool:
        return bool(self.partitioned_templates or self.partitioned_assets - self.specs.keys)

    def _inputs(self, output: str, partition: str) -> dict[dg.AssetKey, set[str]]:
        """Returns the partitions that an output reads of each asset."""
        return self._mapping.by_asset(self._reads[output], partition)

    def all_inputs(self, partition: str) -> Iterator[tuple[dg.AssetKey, str]]:
        """Yields the assets' partitions that a run reads, but for those that it makes itself."""
        for output in self.outputs:
            for key, partitions in self.inputs(output, partition).items():
                is_own = key in self.specs.keys
                yield from ((key, name) for name in sorted(partitions) if not (is_own and name == partition))

    def input_fingerprints(self, output: str, partition: str) -> dict[dg.AssetKey, str]:
        inputs = self.inputs(output, partition)
        return {key: provenance.fingerprint(names, self._data_versions[key]) for key, names in inputs.items()}

    def files_fingerprint(self, partition: str) -> str:
        return digest(*(present.fingerprint for present in self.files[partition].values()))

    def running_input(self, partition: str) -> str | None:
        for key, name in self.all_inputs(partition):
            if name in self._attempts[key] and not self._attempts[key][name].is_finished:
                return _describe(key, name)
        return None

    def has_begun(self, partition: str) -> bool:
        """Whether any source that belongs to the partition has arrived."""
        if any(self.files[partition][template].files for template in self.partitioned_templates):
            return True
        reads = (read for read in self._upstream_reads if read.key in self.partitioned_assets)
        return any(
            name in self._data_versions[read.key] for read in reads for name in self._mapping.of(read, partition)
        )

    def _missing_source(self, partition: str) -> str | None:
        """Returns the first path or asset that the partition must wait for."""
        has_nothing = self.has_partitioned_sources and not self.has_begun(partition)
        for template, present in self.files[partition].items():
            is_awaited = has_nothing and template in self.partitioned_templates
            if not present.files and (is_awaited or template not in self.optional_templates):
                return present.path
        for read in self._upstream_reads:
            is_awaited = has_nothing and read.key in self.partitioned_assets
            if is_awaited or self._must_be_on_record(read):
                for name in self._mapping.of(read, partition):
                    if name not in self._data_versions[read.key]:
                        return _describe(read.key, name)
        return "a partition upstream" if has_nothing else None

    def _must_be_on_record(self, read: AssetRead) -> bool:
        """Another IO manager may well load an asset that this instance has never seen materialized, as may a branch."""
        return not self._is_branch and read.is_required and PATH_TEMPLATE in self._upstream[read.key].metadata


def _describe(key: dg.AssetKey, partition: str) -> str:
    return f"{key.to_user_string()} ({partition})" if partition else key.to_user_string()
