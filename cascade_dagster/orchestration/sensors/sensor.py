"""A sensor that runs a flow when its sources are not those that its assets were made from."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import dagster as dg

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.driver.settings import Settings
from cascade_dagster.orchestration import watched
from cascade_dagster.orchestration.assets import DEFINITIONS
from cascade_dagster.orchestration.locations import dimensions
from cascade_dagster.orchestration.sensors.flow_state import FlowState
from cascade_dagster.orchestration.sensors.ticks import Tick
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.pipes.flow import Flow


def flow_sensor(
    flow: dg.AssetsDefinition | Flow,
    *,
    job: Any = None,
    name: str | None = None,
    settle_seconds: float = 5,
    minimum_interval_seconds: int | None = None,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """Requests one run of a flow's assets (or of `job`) when its sources are not those that they were made from.

    The sources are files, key sets and the assets that `from_asset` reads. Files count once two ticks have seen them
    unchanged and they are `settle_seconds` old. A source that belongs to a partition runs that partition; any other
    change runs the latest one that has files, or every static one.
    """
    graph = flow.node_def if isinstance(flow, dg.AssetsDefinition) else None
    graphs = [defined for defined in DEFINITIONS if defined is graph or DEFINITIONS[defined].specs.flow is flow]
    if not graphs:
        raise CascadeError("flow_sensor takes what flow_assets gave, or a flow that has been passed to flow_assets")
    specs, resource_key, params = DEFINITIONS[graphs[-1]]
    keys = [spec.key for spec in (*specs.outputs.values(), *specs.traps.values())]
    has_key_sets = bool(watched.key_sets_of(specs.flow.nodes))

    @dg.sensor(
        name=name or f"{graphs[-1].name}_files",
        description=f"Runs the flow {specs.flow.name} when its source files, key sets or upstream assets change.",
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        required_resource_keys={resource_key} if has_key_sets else set(),
        **({"job": job} if job else {"asset_selection": dg.AssetSelection.assets(*keys)}),
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        key_sets = getattr(context.resources, resource_key).engine.settings.key_sets if has_key_sets else {}
        made_by_job = _assets_of(job, context.repository_def)
        outputs = [output for output, spec in specs.outputs.items() if spec.key in made_by_job] or list(specs.outputs)
        upstream = _upstream_nodes(specs, context.repository_def, made_by_job)
        settings = _settings_of_runs(context, resource_key, job)
        with dg.partition_loading_context(dynamic_partitions_store=context.instance):
            state = FlowState(context.instance, specs, outputs, upstream, params, key_sets, settings)
            tick = Tick(context.instance, state, context.cursor, settle_seconds)
            tick.decide()
            requests = [_request(specs, key, run_key, job) for key, run_key in tick.run_keys.items()]
        return dg.SensorResult(requests, None if requests else tick.skip_reason(), tick.cursor.encode())

    return sensor


def _settings_of_runs(context: dg.SensorEvaluationContext, resource_key: str, job: Any) -> Settings | None:
    """Returns the settings of the sensor's runs, or None if only a run can tell, as from its environment."""
    repository = context.repository_def
    if repository is None:
        return None
    definitions, config = repository.get_top_level_resources(), {}
    if job is not None and repository.has_job(job.name):
        job_def = repository.get_job(job.name)
        definitions = {**definitions, **job_def.resource_defs}
        config = (job_def.run_config or {}).get("resources", {})
    if resource_key not in definitions:
        return None
    chosen = {key: value for key, value in config.items() if key == resource_key}
    with (
        suppress(dg.DagsterError, CascadeError),
        dg.build_resources({resource_key: definitions[resource_key]}, context.instance, chosen) as resources,
    ):
        settings: Settings = getattr(resources, resource_key).engine.settings
        return settings
    return None


def _assets_of(job: Any, repository: dg.RepositoryDefinition | None) -> Collection[dg.AssetKey]:
    if job is None or repository is None or not repository.has_job(job.name):
        return ()
    return set(repository.get_job(job.name).asset_layer.executable_asset_keys)


def _upstream_nodes(
    specs: FlowSpecs, repository: dg.RepositoryDefinition | None, made_by_job: Collection[dg.AssetKey]
) -> dict[dg.AssetKey, Any]:
    """Returns the other assets that the flow reads.

    Following one that the sensor's own runs make would run the flow for ever.
    """
    if repository is None:
        return {}
    keys = {read.key for output in specs.outputs for read in specs.assets_read(output)} - specs.keys
    graph = repository.asset_graph
    return {key: graph.get(key) for key in keys if graph.has(key) and key not in made_by_job}


def _request(specs: FlowSpecs, partition: str, run_key: str, job: Any) -> dg.RunRequest:
    # Without these tags Dagster resolves each key again, which is slow, and fails for a dynamic dimension. But only
    # then does it give the run the config that a job of the user's has for the partition.
    partitions, tags = specs.partitions, None
    if partitions is not None and (job is None or dimensions(partitions)):
        tags = partitions.get_tags_for_partition_key(partition)
    return dg.RunRequest(run_key, partition_key=partition or None, tags=tags)
