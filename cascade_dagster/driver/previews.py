"""Runs a pipe for its rows alone: `head`, `collect` and `collect_schema`. Nothing is committed."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import polars as pl

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.connectors.files.datasets import open_versions, read_whole
from cascade_dagster.connectors.files.sinks import HandOff
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.driver.engine import LOG, Engine
from cascade_dagster.driver.flow_runs import FlowRun
from cascade_dagster.driver.ops.executor import OpExecutor
from cascade_dagster.driver.run_options import RunOptions
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, rebuild, with_inputs
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.sinks import Sink

_OUTPUT = "rows"


def rows_of(node: n.Node, engine: object, params: Mapping[str, Any] | None, stops_early: bool) -> pl.DataFrame:
    if not isinstance(params, Mapping | None):
        raise CascadeError(f"params must map names to values, not be a {type(params).__name__}")
    root = rebuild({_OUTPUT: node}, _without_checkpoint)[_OUTPUT]
    needs_all_rows = any(stage.cost.is_blocking for stage in inputs_first([root]))
    # For the first few rows, starting workers would take longer than the work itself.
    is_quick = stops_early and not needs_all_rows
    flow = Flow("preview", {_OUTPUT: Sink(root, HandOff(), Origin.here("collect"))}, disable=["reuse"])
    options = RunOptions(params, (params or {}).get("partition_key"), is_preview=True, stops_early=stops_early)
    with ExitStack() as cleanup:
        engine = engine or Engine(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if not isinstance(engine, Engine):
            raise CascadeError(f"engine must be a cd.Engine, not {type(engine).__name__}")
        settings = replace(engine.settings, retention_hours=0, workers=0 if is_quick else engine.settings.workers)
        with OpExecutor.with_workers(settings, LOG, flow.origin) as executor:
            op_runs = FlowRun(settings, flow, options, LOG).execute_ops(executor, cleanup, Writer())
        return read_whole(open_versions([op_runs[-1].outputs[_OUTPUT].files]))


def _without_checkpoint(node: n.Node, inputs: list[n.Node]) -> n.Node:
    return inputs[0] if isinstance(node, n.Label) and node.is_checkpoint else with_inputs(node, inputs)
