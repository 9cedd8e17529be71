"""All that the package needs of Dagster beyond its public interface. The tests of runs and sensors cover it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import dagster as dg
from dagster._config.config_type import ConfigType, ConfigTypeKind
from dagster._core.definitions.assets.definition.asset_spec import AssetExecutionType
from dagster._core.definitions.data_version import get_input_event_pointer_tag
from dagster._core.definitions.definition_config_schema import DefinitionConfigSchema
from dagster._core.definitions.partitions.utils.mapping import infer_partition_mapping as infer_partition_mapping
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from dagster._core.execution.context.data_version_cache import InputAssetVersionInfo
from dagster._core.execution.plan.execute_step import _get_output_asset_events
from dagster._core.execution.resources_init import get_transitive_required_resource_keys
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._core.types.dagster_type import resolve_dagster_type
from dagster._utils.warnings import disable_dagster_warnings

ALREADY_REPORTED = {SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True}
"""With this metadata, an output lets later steps run, and gives no materializations of its own."""


class GraphAssets(dg.AssetsDefinition):
    """Assets whose checks the UI can execute one by one, as a job always can.

    Dagster takes all the checks of a graph for one unit, which it names by this id, and then disables their buttons.
    """

    @property
    def unique_id(self) -> Any:
        return None

    @staticmethod
    def dagster_internal_init(**arguments: Any) -> dg.AssetsDefinition:
        """Dagster copies a definition through this."""
        with disable_dagster_warnings():  # about arguments in beta, which Dagster itself passes
            return GraphAssets(**arguments)


class _TextOrNumber(ConfigType):
    """Dagster's config has no union of two scalars. This gives either as text, and reads `env` as usual."""

    def __init__(self) -> None:
        super().__init__("TextOrNumber", ConfigTypeKind.ANY, given_name="TextOrNumber")

    def post_process(self, value: Any) -> Any:
        if isinstance(value, dict):
            return dg.StringSource.post_process(value)  # type: ignore[no-untyped-call]
        return None if value is None else str(value)


class KeepsSettings(dg.ConfigurableResource):  # type: ignore[type-arg]
    """A setting that a run's config leaves out keeps this resource's value. Dagster would reset it."""

    takes_numbers: ClassVar[tuple[str, ...]] = ()
    """The settings of text that may also be written as a number."""

    @property
    def _config_schema(self) -> Any:
        whole = super()._config_schema.as_field()
        values = whole.default_value
        fields = dict(whole.config_type.fields)
        for name, field in fields.items():
            config_type = _TextOrNumber() if name in self.takes_numbers else field.config_type
            if name in values:
                fields[name] = dg.Field(config_type, values[name], False, field.description)
            elif name in self.takes_numbers:
                fields[name] = dg.Field(config_type, is_required=False, description=field.description)
        return DefinitionConfigSchema(dg.Field(dg.Shape(fields), values, False, whole.description))  # type: ignore[no-untyped-call]


def settings_of_run(context: dg.InputContext | dg.OutputContext, name: str) -> Mapping[str, Any]:
    """Returns the run's config for the resource that an IO manager holds by this name, which Dagster ignores."""
    step = context._step_context
    if step is None:
        return {}
    definitions = step.job_def.resource_defs
    held = (getattr(definition, "nested_resources", {}).get(name) for definition in definitions.values())
    nested = [resource.get_resource_definition() for resource in held if isinstance(resource, KeepsSettings)]
    keys = [key for key, definition in definitions.items() if id(definition) in map(id, nested)]
    is_set = len(keys) == 1 and keys[0] in _resource_config(step.dagster_run)
    return step.resolved_run_config.resources[keys[0]].config if is_set else {}


def instance_of(context: dg.OutputContext) -> dg.DagsterInstance | None:
    """A context that a test has built has none."""
    return context._step_context.instance if context._step_context else None


def _resource_config(run: dg.DagsterRun) -> Any:
    return run.run_config.get("resources", {})


def config_from_environment(context: dg.OpExecutionContext) -> dict[str, str]:
    """Returns the variable behind each setting of the op's graph that comes from the environment."""
    graph = context.op_handle.parent
    assert graph is not None
    fields = context.job_def.get_node(graph).definition.config_mapping.config_schema.config_type.fields  # type: ignore[attr-defined]
    config = {name: field.default_value for name, field in fields.items() if field.default_provided}
    config |= ((context.run.run_config.get("ops") or {}).get(graph.name) or {}).get("config") or {}  # type: ignore[attr-defined]
    variables = {name: getattr(value, "env_var_name", None) for name, value in config.items()}
    variables |= {name: value.get("env") for name, value in config.items() if isinstance(value, Mapping)}
    return {name: variable for name, variable in variables.items() if variable}


def asset_node(context: dg.OpExecutionContext, key: dg.AssetKey) -> Any:
    return context.job_def.asset_layer.get(key)


def materialization(
    context: dg.OpExecutionContext, output: str, result: dg.MaterializeResult[Any], partition_key: str
) -> dg.AssetMaterialization:
    """Returns the event that Dagster would make of the result, with its provenance, for just one partition."""
    assert result.asset_key is not None
    with disable_dagster_warnings():  # that a data version is in beta, which MaterializeResult does not give either
        made = dg.Output(None, output, metadata=result.metadata, data_version=result.data_version, tags=result.tags)
    (event,) = _get_output_asset_events(
        result.asset_key,
        [partition_key],
        made,
        context.op_def.output_def_named(output),
        {},
        context.get_step_execution_context(),
        AssetExecutionType.MATERIALIZATION,
    )
    assert isinstance(event, dg.AssetMaterialization)
    return event


def tags_for_staleness(context: dg.OpExecutionContext, key: dg.AssetKey) -> dict[str, str]:
    """Returns tags for the materialization of an asset that may read its own past.

    Dagster notes the last event of each input, and never finds a partition stale that was made when there was none.
    So an asset's first partition points to the start of the event log instead.
    """
    if (
        key in asset_node(context, key).parent_keys
        and not context.instance.fetch_materializations(key, limit=1).records
    ):
        return {get_input_event_pointer_tag(key): "1"}
    return {}


def on_step_failure(context: dg.OpExecutionContext, callback: Callable[[], None]) -> None:
    """Calls back if this attempt of the step fails or is terminated.

    Neither a hook nor an `except` would do. Hooks are skipped on termination, and an interruption that arrives while
    Dagster handles one of the op's events is raised outside the op's code.
    """
    step_key, has_ended = context.get_step_execution_context().step.key, False

    def listen(entry: dg.EventLogEntry) -> None:
        nonlocal has_ended
        event = entry.dagster_event
        if has_ended or event is None or event.step_key != step_key:
            return
        has_ended = event.is_step_failure or event.is_step_up_for_retry
        if event.is_step_failure or (event.is_step_up_for_retry and _is_being_terminated(context)):
            callback()

    context.instance.add_event_listener(context.run_id, listen)


def _is_being_terminated(context: dg.OpExecutionContext) -> bool:
    """With a retry policy, a terminated step is logged as up for retry, although none follows."""
    run = context.instance.get_run_by_id(context.run_id)
    return run is not None and run.status == dg.DagsterRunStatus.CANCELING


def log_check_evaluation(context: dg.OpExecutionContext, evaluation: dg.AssetCheckEvaluation) -> None:
    """Records a check's result for a step that has ended, and can yield no more."""
    event = dg.DagsterEvent(
        dg.DagsterEventType.ASSET_CHECK_EVALUATION.value,
        context.job_name,
        step_key=context.get_step_execution_context().step.key,
        event_specific_data=evaluation,
        message=evaluation.description,
    )
    context.instance.report_dagster_event(event, context.run_id)


def aim_checks_at_last_materialization(context: dg.OpExecutionContext, key: dg.AssetKey) -> None:
    """Spares Dagster its own look-up, which crashes for an asset that reads its past if the run has only checks."""
    records, target = context.instance.fetch_materializations(key, limit=1).records, None
    if records:
        last = records[0]
        target = InputAssetVersionInfo(last.storage_id, last.event_type, None, last.run_id, last.timestamp)
    context.get_step_execution_context()._data_version_cache.input_asset_version_info[key] = target


def last_materialization_ids(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Sequence[str] | None
) -> Mapping[str, int]:
    wanted = None if partitions is None else set(partitions)
    return instance.get_latest_storage_id_by_partition(key, dg.DagsterEventType.ASSET_MATERIALIZATION, wanted)


def last_materialization_tags(
    instance: dg.DagsterInstance, key: dg.AssetKey, tag: str, partitions: Sequence[str] | None
) -> Mapping[str, Mapping[str, str]]:
    storage = instance.event_log_storage
    return storage.get_latest_tags_by_partition(key, dg.DagsterEventType.ASSET_MATERIALIZATION, [tag], partitions)


def last_wipe_time(instance: dg.DagsterInstance, key: dg.AssetKey) -> float | None:
    """Only Dagster's SQL storages tell. Elsewhere a wiped asset looks like one that was never made."""
    storage = instance.event_log_storage
    details = storage._get_assets_details([key])[0] if isinstance(storage, SqlEventLogStorage) else None
    return details.last_wipe_timestamp if details else None


def runs_without_materialization(instance: dg.DagsterInstance, key: dg.AssetKey) -> dict[str, str]:
    """Returns the id of the run that planned each partition, if that came after its last materialization."""
    storage = instance.event_log_storage
    attempts = storage.get_latest_asset_partition_materialization_attempts_without_materializations(key)
    return {partition: run_id for partition, (run_id, _) in attempts.items()}


def unfinished_backfill(instance: dg.DagsterInstance, keys: Collection[dg.AssetKey]) -> str | None:
    """Returns the id of a backfill that is still launching runs of one of these assets."""
    for backfill in instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED])):
        if any(key in keys for key in backfill.asset_selection or ()):
            return backfill.backfill_id
    return None


def step_errors(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    """Returns the messages of the errors that failed a run's steps, and of their causes."""
    messages = []
    for entry in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE):
        error = entry.get_dagster_event().step_failure_data.error
        while error is not None:
            messages.append(error.message)
            error = error.cause
    return "\n".join(messages)


def load_asset(context: dg.OpExecutionContext, key: dg.AssetKey, partition_key: str | None) -> Any:
    """Loads through the asset's IO manager. `context.load_asset_value` would ignore the run's config for that."""
    step, asset = context.get_step_execution_context(), asset_node(context, key)
    config = step.resolved_run_config.resources[asset.io_manager_key].config
    wanted = resolve_dagster_type(_returned_type(asset.assets_def, key))
    with (
        _resources_for(context, asset.io_manager_key) as resources,
        dg.build_input_context(
            name=key.path[-1],
            asset_key=key,
            dagster_type=wanted,
            upstream_output=_upstream_output(context, key, config),
            resources={name: value for name, value in resources.items() if name != asset.io_manager_key},
            resource_config=config if isinstance(config, Mapping) else None,
            op_def=context.op_def,
            step_context=step,
            partition_key=partition_key,
            asset_partitions_def=asset.partitions_def,
            instance=context.instance,
        ) as input_context,
    ):
        return resources[asset.io_manager_key].load_input(input_context)


@contextmanager
def _resources_for(context: dg.OpExecutionContext, key: str) -> Iterator[Mapping[str, Any]]:
    """Yields the resource and those that it needs. They are running already if an earlier step feeds this one."""
    step, definitions = context.get_step_execution_context(), context.job_def.resource_defs
    needed = get_transitive_required_resource_keys({key}, definitions)
    started = step.scoped_resources_builder.resource_instance_dict
    if needed <= started.keys():
        yield {name: started[name] for name in needed}
        return
    given = _resource_config(context.run)
    config = {name: given[name] for name in needed if name in given}
    with dg.build_resources(
        {name: definitions[name] for name in needed}, context.instance, config, context.run
    ) as built:
        yield built.original_resource_dict


def _upstream_output(context: dg.OpExecutionContext, key: dg.AssetKey, config: Any) -> dg.OutputContext:
    """Returns the real context if this run made the asset. An IO manager that keeps values by run needs that."""
    step, asset = context.get_step_execution_context(), asset_node(context, key)
    for step_input in step.step.step_inputs:
        for handle in step_input.get_step_output_handle_dependencies():
            if step.execution_plan.get_step_output(handle).properties.asset_key == key:
                loading = step.for_input_manager(step_input.name, None, {}, resolve_dagster_type(None), handle, config)
                assert loading.upstream_output is not None
                return loading.upstream_output
    return dg.build_output_context(
        step_key="none",
        name=key.path[-1],
        asset_key=key,
        definition_metadata=asset.metadata,
        resource_config=config if isinstance(config, Mapping) else None,
        asset_partitions_def=asset.partitions_def,
        instance=context.instance,
    )


def _returned_type(assets: dg.AssetsDefinition, key: dg.AssetKey) -> type | None:
    """Returns the annotated type of the asset's value, which a database's IO manager needs in order to load it."""
    if not assets.is_executable:
        return None
    returned = assets.node_def.output_def_named(assets.get_output_name_for_asset_key(key)).dagster_type.typing_type
    return returned if isinstance(returned, type) and returned is not Any else None
