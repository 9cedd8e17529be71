"""`flow_assets`: a flow as one subsettable, graph-backed assets definition."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import dagster as dg
import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.orchestration.internals import GraphAssets
from cascade_dagster.orchestration.locations import dimensions
from cascade_dagster.orchestration.pages.checks import Thresholds, checks_by_op
from cascade_dagster.orchestration.specs import (
    CascadeTranslator,
    FlowSpecs,
    SpecOptions,
    output_name,
    stages_in_markdown,
)
from cascade_dagster.orchestration.steps.partition_runs import REFRESH
from cascade_dagster.orchestration.steps.step import Step
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, Param

_MAX_STAGES_LISTED = 50


class FlowDefinition(NamedTuple):
    """What a flow's sensor needs to know of its assets."""

    specs: FlowSpecs
    resource_key: str
    params: Mapping[str, Any]


DEFINITIONS: WeakKeyDictionary[dg.GraphDefinition, FlowDefinition] = WeakKeyDictionary()
"""Each definition that `flow_assets` has made, by its graph. Dagster copies a definition, but keeps its graph."""


def flow_assets(
    flow: Flow,
    *,
    name: str | None = None,
    key_prefix: str | Sequence[str] | None = None,
    group_name: str | None = None,
    owners: Sequence[str] | None = None,
    tags: Mapping[str, str] | None = None,
    partitions_def: dg.PartitionsDefinition[Any] | None = None,
    backfill_policy: dg.BackfillPolicy | None = None,
    automation_condition: dg.AutomationCondition[Any] | None = None,
    retry_policy: dg.RetryPolicy | None = None,
    pool: str | None = None,
    op_tags: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    thresholds: Thresholds = Thresholds(),  # noqa: B008
    translator: CascadeTranslator | None = None,
    resource_key: str = "cascade",
    io_manager_key: str = "cascade_io",
) -> dg.AssetsDefinition:
    """An asset for each of the flow's sinks, checkpoints and traps, and a Dagster op for each of its ops.

    Dagster's own options have Dagster's names. `params` are defaults for the Launchpad, where a run sets them under
    `ops.<name>.config`. `thresholds` are for the checks, and `translator` changes anything else about the assets.
    """
    if not isinstance(flow, Flow):
        raise CascadeError(f"flow_assets takes a cd.Flow(name, sinks=...), not {type(flow).__name__}")
    prefix = [key_prefix] if isinstance(key_prefix, str) else list(key_prefix or ())
    spec_options = SpecOptions(group_name, owners, tags, partitions_def, automation_condition)
    specs = FlowSpecs(flow, prefix, translator or CascadeTranslator(), spec_options, io_manager_key)
    name = name or re.sub(r"\W", "_", "__".join([*prefix, flow.name]), flags=re.ASCII)
    steps = [Step(specs, op, checks, resource_key) for op, checks in checks_by_op(specs, thresholds).items()]

    assets = {output_name("out", output): spec for output, spec in specs.outputs.items()}
    assets |= {output_name("trap", trap): spec for trap, spec in specs.traps.items()}
    checks = {check.spec.get_python_identifier(): check.spec for step in steps for check in step.checks}
    input_names = {key: output_name("in", str(number)) for number, key in enumerate(_input_keys(assets.values()))}
    makers = {output: op.name for op in flow.ops for output in op.outputs}

    ops, dependencies, input_mappings, output_mappings = [], {}, [], []
    for step in steps:
        op = step.op
        from_assets = sorted(input_names[key] for key in _upstream_keys(step) if key in input_names)
        from_ops = {
            output_name("out", output.name): dg.DependencyDefinition(makers[output], output_name("out", output.name))
            for output in op.upstream
        }
        outs = _outs(step, assets, io_manager_key)
        definition = dg.op(
            name=f"{name}__{op.name}",
            description=_op_description(step),
            ins={input_name: dg.In(dg.Nothing) for input_name in (*from_assets, *from_ops)},
            out=outs,
            config_schema=dg.Field(dict),
            # Dagster looks up the default IO manager for a graph's outputs, but leaves it out unless an op asks.
            required_resource_keys={resource_key, "io_manager"},
            retry_policy=retry_policy,
            pool=pool,
            tags=op_tags,
        )(_op_body(step))
        ops.append(definition)
        dependencies[dg.NodeInvocation(definition.name, alias=op.name)] = from_ops
        input_mappings += [
            dg.InputMapping(graph_input_name=input_name, mapped_node_name=op.name, mapped_node_input_name=input_name)
            for input_name in from_assets
        ]
        output_mappings += [
            dg.OutputMapping(graph_output_name=out, mapped_node_name=op.name, mapped_node_output_name=out)
            for out in outs
            if out in assets or out in checks
        ]
    graph = dg.GraphDefinition(
        name,
        description=flow.description,
        node_defs=ops,
        dependencies=dependencies,
        input_mappings=input_mappings,
        output_mappings=output_mappings,
        config=dg.ConfigMapping(
            lambda config: {op.name: {"config": config} for op in flow.ops},
            _config_schema(flow, params or {}, dimensions(specs.partitions)),
        ),
    )
    DEFINITIONS[graph] = FlowDefinition(specs, resource_key, params or {})
    return GraphAssets(
        node_def=graph,
        specs=list(assets.values()),
        keys_by_input_name={input_name: key for key, input_name in input_names.items()},
        keys_by_output_name={out: spec.key for out, spec in assets.items()},
        check_specs_by_output_name=checks,
        backfill_policy=backfill_policy,
        can_subset=True,
    )


def _input_keys(assets: Collection[dg.AssetSpec]) -> list[dg.AssetKey]:
    """Returns the graph's inputs: the other assets that it depends on, and those of its own that read their past."""
    flow_keys = {spec.key for spec in assets}
    keys = set()
    for spec in assets:
        keys |= {dep.asset_key for dep in spec.deps if dep.asset_key not in flow_keys or dep.asset_key == spec.key}
    return sorted(keys)


def _upstream_keys(step: Step) -> set[dg.AssetKey]:
    """Returns the assets that the op's sources read, and any others that a translator has its assets depend on."""
    specs, op = step.specs, step.op
    assets = [specs.outputs[output.name] for output in op.outputs if not output.is_hand_off]
    assets += (specs.traps[trap] for trap in op.traps)
    depended_on = {dep.asset_key for spec in assets for dep in spec.deps} - specs.keys
    return depended_on | {key for source in op.sources for key in specs.upstream_of(source)}


def _outs(step: Step, assets: Mapping[str, dg.AssetSpec], io_manager_key: str) -> dict[str, dg.Out]:
    """Rows pass through the engine's storage, so no output carries a value."""
    names = [output_name("out", output.name) for output in step.op.outputs]
    names += (output_name("trap", trap) for trap in step.op.traps)
    names += (check.spec.get_python_identifier() for check in step.checks)
    return {
        name: dg.Out(Any, io_manager_key=io_manager_key, is_required=False)
        if name in assets
        else dg.Out(dg.Nothing, is_required=False)
        for name in names
    }


def _op_description(step: Step) -> str:
    stages = stages_in_markdown(step.op.nodes)[:_MAX_STAGES_LISTED]
    return "\n".join(["Runs these stages:", "", *(f"1. {stage}" for stage in stages)])


def _op_body(step: Step) -> Callable[[dg.OpExecutionContext], Iterator[Any]]:
    def run(context: dg.OpExecutionContext) -> Iterator[Any]:
        yield from step.run(context)

    return run


def _config_schema(flow: Flow, defaults: Mapping[str, Any], from_partition: Sequence[str]) -> dict[str, dg.Field]:
    declared = {name: Param(name) for name in defaults} | flow.params
    fields = {REFRESH: dg.Field(bool, default_value=False, description="Reuse nothing that earlier runs kept.")}
    for name, param in declared.items():
        if name in PARTITION_PARAMS:
            continue
        default = _as_config(defaults.get(name, param.default))
        config_type = _config_type(param.dtype)
        if name in from_partition:
            fields[name] = dg.Field(config_type, is_required=False)
        elif param.required and name not in defaults:
            fields[name] = dg.Field(config_type)
        else:
            fields[name] = dg.Field(dg.Noneable(config_type) if default is None else config_type, default_value=default)
    return fields


def _as_config(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_config, value))
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value if value is None or isinstance(value, str | int | float | dict) else str(value)


def _config_type(dtype: pl.DataType | None) -> Any:
    """Dates and decimals are written as text."""
    if dtype is None or dtype.is_nested() or dtype == pl.Duration:
        return dg.Any
    if dtype.is_integer():
        return int
    if dtype.is_float():
        return float
    return bool if dtype == pl.Boolean else dg.StringSource
