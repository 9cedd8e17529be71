"""A sensor that runs a flow when its source files or key sets are not those that its assets were made from."""

import base64
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import dagster as dg
import msgspec

from cascade_dagster.errors import CascadeError
from cascade_dagster.logical.fingerprints import digest
from cascade_dagster.orchestration import watched
from cascade_dagster.orchestration.assets import DEFINED
from cascade_dagster.orchestration.hand_offs import UNFINISHED
from cascade_dagster.orchestration.locations import dimensions, params_of_partition, series_of
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.orchestration.watched import Present
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, fill, names_in
from cascade_dagster.storage.base import Series
from cascade_dagster.storage.listing import Tree

_WHOLE = ""  # the key of a flow without partitions
_READING_SECONDS = 15  # of a tick's 60, for the event log
_PAGE = 200
_PATIENCE_TICKS, _PATIENCE_SECONDS = 5, 600  # with a truncated file, before a run is left to fail on it
_MOST_REASONS = 3


def flow_sensor(
    flow: dg.AssetsDefinition | Flow,
    *,
    job: Any = None,
    name: str | None = None,
    settle_seconds: float = 5,
    minimum_interval_seconds: int | None = None,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """Requests one run of a flow's assets (or of `job`) when its files differ from those that they were made from.

    Files count once two ticks have seen them unchanged and they are `settle_seconds` old. A file whose path belongs
    to a partition runs that partition; any other change runs the latest one that has files.
    """
    graph = flow.node_def if isinstance(flow, dg.AssetsDefinition) else None
    found = [each for each in DEFINED if each is graph or DEFINED[each][0].flow is flow]
    if not found:
        raise CascadeError("flow_sensor takes what flow_assets gave, or a flow that has been passed to flow_assets")
    specs, resource_key, params = DEFINED[found[-1]]
    keys = [spec.key for spec in (*specs.outputs.values(), *specs.traps.values())]
    has_key_sets = any(map(watched.key_sets_of, specs.flow.outputs))

    @dg.sensor(
        name=name or f"{found[-1].name}_files",
        description=f"Runs the flow {specs.flow.name} when its source files or key sets change.",
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        required_resource_keys={resource_key} if has_key_sets else set(),
        **({"job": job} if job else {"asset_selection": dg.AssetSelection.assets(*keys)}),
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        key_sets = getattr(context.resources, resource_key).engine.settings.key_sets if has_key_sets else {}
        with dg.partition_loading_context(dynamic_partitions_store=context.instance):
            return _Tick(specs, params, key_sets, settle_seconds, context).result(has_own_job=job is not None)

    return sensor


class _Made(msgspec.Struct, array_like=True):
    """An asset's last materialization of a partition. A digest of files is empty if they are not those that it read."""

    own_files: str
    shared_files: str
    event: int
    data_version: str
    changed_at_event: int


class _Due(msgspec.Struct, array_like=True):
    """A partition that needs a run: for what state of its files, for how many ticks so far, and whether it got one."""

    state: str
    ticks: int = 0
    is_requested: bool = False


class _Cursor(msgspec.Struct):
    """Spares each tick from reading the whole event log. It can be reset at any time."""

    read_up_to: dict[str, int] = {}
    made: dict[str, dict[str, _Made]] = {}
    due: dict[str, _Due] = {}
    requests: int = 0

    @classmethod
    def decode(cls, text: str | None) -> "_Cursor":
        with suppress(ValueError, zlib.error, msgspec.DecodeError):
            return msgspec.json.decode(zlib.decompress(base64.b64decode(text or "")), type=cls)
        return cls()

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()


class _Tick:
    def __init__(
        self,
        specs: FlowSpecs,
        params: Mapping[str, Any],
        key_sets: Mapping[str, Any],
        settle_seconds: float,
        context: dg.SensorEvaluationContext,
    ) -> None:
        self.specs, self.settle_seconds, self.instance = specs, settle_seconds, context.instance
        self.cursor, flow = _Cursor.decode(context.cursor), specs.flow
        self.defaults = {name: param.default for name, param in flow.params.items()} | dict(params)
        sinks = {output.target.path for output in flow.outputs}
        self.templates = {
            output.name: {
                path: each for path, each in watched.templates_of(output, key_sets).items() if path not in sinks
            }
            for output in flow.outputs
        }
        varying = {*PARTITION_PARAMS, *dimensions(specs.partitions)}
        self.own = {each for own in self.templates.values() for each in own if varying.intersection(names_in(each))}
        self.present: dict[str, dict[str, Present]] = {}
        self.running: set[str] | None = None
        self.requests: dict[str, str] = {}

    def result(self, *, has_own_job: bool) -> dg.SensorResult:
        # The events first: files that are listed later are never older than those that a materialization read.
        events, is_complete = self._new_events()
        self._list_files()
        for name, record in events:
            self._note(name, record)
        series: dict[Series, list[str]] = defaultdict(list)
        for key in self.present:
            series[series_of(self.specs.partitions, key)].append(key)
        reasons = [reason for keys in series.values() for reason in self._request(keys)] if is_complete else []
        reason = "; ".join(reasons[:_MOST_REASONS]) or ("No change" if is_complete else "Reading earlier runs")
        partitions = self.specs.partitions
        # Without these tags Dagster resolves each key again, which is slow, and fails for a dynamic dimension. But
        # only then does it give the run the config that a job of the user's has for the partition.
        is_tagged = partitions is not None and (not has_own_job or bool(dimensions(partitions)))
        requests = [
            dg.RunRequest(
                run_key,
                partition_key=key or None,
                tags=partitions.get_tags_for_partition_key(key) if partitions and is_tagged else None,
            )
            for key, run_key in self.requests.items()
        ]
        return dg.SensorResult(requests, None if requests else reason, self.cursor.encode())

    def _new_events(self) -> tuple[list[tuple[str, Any]], bool]:
        events, deadline = list[tuple[str, Any]](), time.monotonic() + _READING_SECONDS
        for name, spec in self.specs.outputs.items():
            has_more = True
            while has_more:
                if time.monotonic() > deadline:
                    return events, False
                after = dg.AssetRecordsFilter(spec.key, after_storage_id=self.cursor.read_up_to.get(name))
                page = self.instance.fetch_materializations(after, _PAGE, ascending=True)
                events += ((name, _Event.of(record)) for record in page.records)
                if page.records:
                    self.cursor.read_up_to[name] = page.records[-1].storage_id
                has_more = page.has_more
        return events, True

    def _list_files(self) -> None:
        partitions, tree = self.specs.partitions, Tree()
        params = {
            str(key): self.defaults | params_of_partition(partitions, key or None)
            for key in (partitions.get_partition_keys() if partitions else [_WHOLE])
        }
        self.present = {key: {} for key in params}
        present = cache(lambda source, path, sinks: Present.of(path, source.listing(path, tree), sinks))
        for template, source in dict(each for own in self.templates.values() for each in own.items()).items():
            paths = {key: source.located(fill(template, values)) for key, values in params.items()}
            tree.load_around(list(dict.fromkeys(paths.values())))
            for key, path in paths.items():
                self.present[key][template] = present(
                    source, path, watched.sinks_at(path, self.specs.flow, params[key])
                )

    def _files(self, name: str, key: str, *, own: bool) -> dict[str, Present]:
        return {each: self.present[key][each] for each in self.templates[name] if (each in self.own) == own}

    def _note(self, name: str, event: "_Event") -> None:
        if event.key not in self.present:
            return

        def digest_if_read(own: bool) -> str:
            present = self._files(name, event.key, own=own)
            is_read = all(each.was_read(event.sources.get(path), event.time) for path, each in present.items())
            return _digest(present) if is_read else ""

        made = self.cursor.made.setdefault(name, {})
        before = made.get(event.key)
        changed = before.changed_at_event if before and before.data_version == event.data_version != "" else event.id
        made[event.key] = _Made(digest_if_read(True), digest_if_read(False), event.id, event.data_version, changed)

    def _made(self, key: str) -> dict[str, _Made | None]:
        return {name: self.cursor.made.get(name, {}).get(key) for name in self.specs.outputs}

    def _lacking(self, key: str) -> list[str]:
        return [each.path for each in self.present[key].values() if not each.found]

    def _request(self, keys: Sequence[str]) -> Iterator[str]:
        """Requests runs for partitions that follow each other, and gives the reasons for those that must wait."""
        complete = [key for key in keys if not self._lacking(key)]
        if self.specs.own_past:
            yield from self._request_in_order(keys, complete)
            return
        for key in complete if self.own else complete[-1:]:
            if self._is_stale(key, is_latest=key == complete[-1]):
                yield from self._run(key)
            else:
                self.cursor.due.pop(key, None)
        begun = [key for key in keys if any(self.present[key][each].found for each in self.own)] or keys[-1:]
        yield from (self._waits_for(key) for key in begun if self._lacking(key) and not all(self._made(key).values()))

    def _request_in_order(self, keys: Sequence[str], complete: Sequence[str]) -> Iterator[str]:
        """Each partition reads earlier ones, so they run one at a time, and again after an earlier one has changed."""
        made = {key for key in keys if any(self._made(key).values())}
        has_files = {key for key in keys if any(self.present[key][each].found for each in self.own)}
        starts = made.union(complete if self.own else ()) if made else has_files or complete[-1:]
        changed_at = 0
        for key in keys[next((index for index, key in enumerate(keys) if key in starts), max(len(keys) - 1, 0)) :]:
            events = self._made(key)
            if self._lacking(key) and not all(events.values()):
                yield self._waits_for(key)
                return
            is_behind = any(each.event < changed_at for name in self.specs.on_own_past if (each := events[name]))
            if not self._lacking(key) and (self._is_stale(key, is_latest=key == complete[-1]) or is_behind):
                yield from self._run(key, changed_at)
                return
            self.cursor.due.pop(key, None)
            changed_at = max(
                [changed_at, *(each.changed_at_event for name in self.specs.own_past if (each := events[name]))]
            )

    def _waits_for(self, key: str) -> str:
        return f"{key or 'The flow'} waits for {self._lacking(key)[0]}"

    def _is_stale(self, key: str, *, is_latest: bool) -> bool:
        return any(
            made is None
            or made.own_files != _digest(self._files(name, key, own=True))
            or (is_latest and made.shared_files != _digest(self._files(name, key, own=False)))
            for name, made in self._made(key).items()
        )

    def _run(self, key: str, past_changed_at: int = 0) -> Iterator[str]:
        """Requests the run, or gives the reason not to."""
        present, who = self.present[key], key or "The flow"
        state = f"{_digest(present)}-{past_changed_at}"
        if key not in self.cursor.due or self.cursor.due[key].state != state:
            self.cursor.due[key] = _Due(state)
        due = self.cursor.due[key]
        due.ticks += 1
        newest = max((each.newest for each in present.values()), key=lambda entry: entry.modified_ns, default=None)
        age = time.time() - newest.modified_ns / 1e9 if newest else _PATIENCE_SECONDS
        is_patient = due.ticks <= _PATIENCE_TICKS and age < _PATIENCE_SECONDS
        if self._is_running(key):
            yield f"{who} is running"
        elif due.is_requested:
            with_files = f" with {newest.path}" if newest else ""
            yield f"{who} has not succeeded{with_files}; mend the cause and run it again, or change its files"
        elif newest and (due.ticks == 1 or 0 <= age < self.settle_seconds):
            yield f"{newest.path} may still be being written"
        elif is_patient and (cut := next(filter(None, (each.truncated() for each in present.values())), None)):
            yield f"{cut.path} is incomplete"
        else:
            due.is_requested, self.cursor.requests = True, self.cursor.requests + 1
            self.requests[key] = f"{key}:{state}:{self.cursor.requests}"

    def _is_running(self, key: str) -> bool:
        """In any run, also a schedule's or a person's."""
        if self.running is None:
            self.running = set(_running_partitions(self.instance, self.specs, list(self.present)))
        return key in self.running


def _digest(present: Mapping[str, Present]) -> str:
    return digest(*(each.fingerprint for each in present.values()))[:10]


class _Event(msgspec.Struct):
    """What the sensor needs of a materialization, whose metadata is large."""

    id: int
    key: str
    time: float
    data_version: str
    sources: Mapping[str, str]

    @classmethod
    def of(cls, record: dg.EventLogRecord) -> "_Event":
        event = record.asset_materialization
        assert event is not None
        sources: Any = event.metadata.get(watched.SOURCES)
        version = (event.tags or {}).get("dagster/data_version", "")[:10]
        return cls(
            record.storage_id,
            str(event.partition or _WHOLE),
            record.timestamp,
            version,
            sources.value if sources else {},
        )


def _running_partitions(instance: dg.DagsterInstance, specs: FlowSpecs, keys: Sequence[str]) -> Iterator[str]:
    assets = [spec.key for spec in specs.outputs.values()]
    if not instance.get_run_ids(dg.RunsFilter(statuses=UNFINISHED), limit=1):
        return
    if specs.partitions:
        for asset in assets:
            statuses = instance.get_status_by_partition(asset, keys, specs.partitions) or {}
            yield from (str(key) for key, status in statuses.items() if status and status.name == "IN_PROGRESS")
        return
    planned = [record.asset_entry.last_run_id for record in instance.get_asset_records(assets)]
    if any(planned) and instance.get_run_ids(dg.RunsFilter(list(filter(None, planned)), statuses=UNFINISHED), limit=1):
        yield _WHOLE
