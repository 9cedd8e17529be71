"""A sensor that runs a flow when its source files or key sets change."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from cascade_dagster.engine.code import functions_of
from cascade_dagster.errors import CascadeError
from cascade_dagster.orchestration.assets import DEFINED
from cascade_dagster.orchestration.locations import params_of_partition
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, as_template, fill, names_in
from cascade_dagster.pipes.running import KeySet
from cascade_dagster.plan import nodes as n
from cascade_dagster.plan.fingerprints import digest, reachable
from cascade_dagster.storage import files
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.listing import find_files
from cascade_dagster.storage.manifests import StoredFile, read_manifest, version_holding

_UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")]
_SHARED = ""  # in the cursor: the files that belong to no partition


def flow_sensor(
    flow: dg.AssetsDefinition | Flow,
    *,
    job: Any = None,
    name: str | None = None,
    settle_seconds: float = 5,
    minimum_interval_seconds: int | None = None,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """Requests one run of a flow's assets (or of `job`) for each change to its source files or key sets.

    Files count once two ticks have seen them unchanged and they are `settle_seconds` old. A file whose path belongs
    to a partition runs that partition; any other change runs the latest one that has files.
    """
    graph = flow.node_def if isinstance(flow, dg.AssetsDefinition) else None
    found = [each for each in DEFINED if each is graph or DEFINED[each][0].flow is flow]
    if not found:
        raise CascadeError("flow_sensor takes what flow_assets gave, or a flow that has been passed to flow_assets")
    specs, resource_key, params = DEFINED[found[-1]]
    watcher = _Watcher(specs, params, settle_seconds, name or f"{found[-1].name}_files")
    keys = [spec.key for spec in (*specs.outputs.values(), *specs.traps.values())]

    @dg.sensor(
        name=watcher.name,
        description=f"Runs the flow {specs.flow.name} when its source files or key sets change.",
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        required_resource_keys={resource_key} if watcher.key_sets else set(),
        **({"job": job} if job else {"asset_selection": dg.AssetSelection.assets(*keys)}),
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        key_sets = getattr(context.resources, resource_key).engine.settings.key_sets if watcher.key_sets else {}
        return watcher.tick(context, key_sets)

    return sensor


@dataclass
class _Watcher:
    """For each partition, the cursor has digests of the files last requested and last seen, and a count."""

    specs: FlowSpecs
    params: Mapping[str, Any]
    settle_seconds: float
    name: str

    def __post_init__(self) -> None:
        flow = self.specs.flow
        sinks = {output.target.path for output in flow.outputs}
        self.paths = [
            path for node in flow.nodes if isinstance(node, n.FileSource) for path in node.paths if path not in sinks
        ]
        self.key_sets = {node.key_set for node in flow.nodes if isinstance(node, n.Membership) and node.key_set}
        self.key_sets |= {each.name for each in reachable((f for _, f in functions_of(flow.nodes)), KeySet)}
        self.partitions = next(iter(self.specs.outputs.values())).partitions_def
        self.builds_on_itself = any(
            dep.asset_key == spec.key for spec in self.specs.outputs.values() for dep in spec.deps
        )

    def _listings(self, context: dg.SensorEvaluationContext, key_sets: Mapping[str, Any]) -> dict[str, list[Entry]]:
        """The files of each partition that has all its sources, and the shared ones; nothing if those are missing."""
        defaults = {name: param.default for name, param in self.specs.flow.params.items()} | dict(self.params)

        def listed(templates: Sequence[str], params: Mapping[str, Any]) -> list[Entry] | None:
            found = [find_files(files.absolute(fill(template, defaults | dict(params)))) for template in templates]
            return [entry for each in found for entry, _ in each] if all(found) else None

        own = [path for path in self.paths if set(names_in(path)) & set(PARTITION_PARAMS)]
        sets = (key_sets.get(name) for name in sorted(self.key_sets))
        set_paths = [as_template(path) for path in sets if isinstance(path, str | os.PathLike)]
        shared = listed([*(path for path in self.paths if path not in own), *set_paths], {})
        if shared is None:
            return {}
        listings: dict[str, list[Entry] | None] = {_SHARED: shared}
        is_dynamic = isinstance(self.partitions, dg.DynamicPartitionsDefinition)
        keys = (
            self.partitions.get_partition_keys(dynamic_partitions_store=context.instance if is_dynamic else None)
            if self.partitions
            else ()
        )
        listings |= {str(key): listed(own, params_of_partition(self.partitions, key)) for key in keys}
        return {key: entries for key, entries in listings.items() if entries is not None}

    def _is_settled(self, entries: Sequence[Entry]) -> bool:
        newest = max((entry.modified_ns for entry in entries), default=0) / 1e9
        return not 0 <= time.time() - newest < self.settle_seconds and all(map(_is_complete, entries))

    def tick(self, context: dg.SensorEvaluationContext, key_sets: Mapping[str, Any]) -> dg.SensorResult:
        cursor: dict[str, list[Any]] = json.loads(context.cursor or "{}")
        listings, changed, waiting = self._listings(context, key_sets), list[str](), list[str]()
        identity = _Identities()
        for key, entries in listings.items():
            state = cursor.setdefault(key, ["", "", 0])
            seen, state[1] = state[1], digest(repr(list(map(identity, entries))))[:10]
            if state[1] != state[0] and (entries or not self.partitions):
                (changed if state[1] == seen and self._is_settled(entries) else waiting).append(key)
        due = [] if _SHARED in waiting else list(self._due(context, cursor, list(listings), changed, waiting))
        for key in due:
            cursor[key] = [cursor[key][1], cursor[key][1], cursor[key][2] + 1]
        requests = [
            dg.RunRequest(
                run_key=f"{key}:{cursor[key][0]}:{cursor[_SHARED][1]}:{cursor[key][2]}", partition_key=key or None
            )
            for key in due
        ]
        reason = (
            "Files are still being written" if waiting else "No change" if listings else "A source has no files yet"
        )
        return dg.SensorResult(requests, skip_reason=None if requests else reason, cursor=json.dumps(cursor))

    def _due(
        self,
        context: dg.SensorEvaluationContext,
        cursor: dict[str, list[Any]],
        keys: list[str],
        changed: list[str],
        waiting: list[str],
    ) -> Iterator[str]:
        if not self.partitions:
            yield from changed
            return
        partitions = keys[1:]
        if _SHARED in changed and partitions:
            cursor[_SHARED][0], cursor[partitions[-1]][0] = cursor[_SHARED][1], ""
            changed = [*changed, partitions[-1]]
        due = [key for key in partitions if key in changed and key not in waiting]
        if not self.builds_on_itself:
            yield from due
        elif (
            due
            and not any(key in waiting for key in partitions[: partitions.index(due[0])])
            and not self._is_running(context)
        ):
            # Each partition reads the one before, so they run one at a time, and all later ones run again.
            for later in partitions[partitions.index(due[0]) + 1 :]:
                cursor[later][0] = ""
            yield due[0]

    def _is_running(self, context: dg.SensorEvaluationContext) -> bool:
        return bool(
            context.instance.get_run_ids(
                dg.RunsFilter(statuses=_UNFINISHED, tags={"dagster/sensor_name": self.name}), limit=1
            )
        )


class _Identities:
    """What tells that a file has changed. A commit moves an output's unchanged files, so those go by their record."""

    def __init__(self) -> None:
        self._stored: dict[str, dict[str, StoredFile]] = {}

    def __call__(self, entry: Entry) -> object:
        if (version := version_holding(entry.path)) is None:
            return entry
        if version not in self._stored:
            self._stored[version] = read_manifest(version).files_by_path(version)
        file = self._stored[version].get(entry.path)
        return (os.path.dirname(file.path), file.written_by, file.rows, file.row_hash, entry.size) if file else entry


def _is_complete(entry: Entry) -> bool:
    """A Parquet file gets its footer last, so one whose writer has paused can be told from a finished one."""
    if not entry.name.endswith(".parquet"):
        return True
    return entry.size >= 8 and files.read_range(entry.path, entry.size - 4, 4) == b"PAR1"
