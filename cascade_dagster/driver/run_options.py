"""What the caller of `engine.run` gives a flow, checked against it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.connectors.partition_values import Dimensions, PartitionKey
from cascade_dagster.connectors.sinks import Destination
from cascade_dagster.driver.branches.layout import Branch
from cascade_dagster.driver.ops.source_binding import source_names
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.pipes.arguments import flatten
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, params_in_path, partition_params, written_path
from cascade_dagster.pipes.sources import asset_path
from cascade_dagster.runners import code


@dataclass(frozen=True)
class RunOptions:
    params: Mapping[str, Any] | None = None
    partition_key: str | None = None
    sources: Mapping[Any, Any] | None = None
    sinks: Mapping[str, str | os.PathLike[str]] | None = None
    resume: bool = False
    refresh: bool = False
    asset_key: tuple[str, ...] | None = None
    """The key under which the flow's one output is stored, in place of its name."""
    is_preview: bool = False
    stops_early: bool = False
    series: Dimensions = ()
    select: str | Sequence[str] | None = None
    replaced_outputs: Sequence[str] = ()
    """The flow's own outputs among the `sources`, which `narrowed` finds."""

    def narrowed(self, flow: Flow) -> tuple[Flow, RunOptions]:
        """Returns the part of the flow that is to run, and the options without what is meant for the rest of it."""
        sources = {_source_name(key): table for key, table in (self.sources or {}).items()}
        outputs = [output.name for output in flow.outputs]
        replaced = [name for name in outputs if name in sources and name not in _source_names(flow)]
        part = flow.reading_as_sources(replaced)
        if self.select is not None:
            selected = flatten(self.select)
            for name in selected:
                if name not in outputs:
                    raise CascadeError(f"the flow has no output {name!r} to select; it has {outputs}")
                if name in replaced:
                    raise CascadeError(f"the output {name!r} is selected, but sources= stands in for it")
            if not selected:
                raise CascadeError(f"select needs at least one of the outputs {outputs}")
            part = part.selecting(selected)
        unused_params = flow.params.keys() - part.params.keys()
        if part is not flow and code.functions_of(flow.nodes):  # Hooks can read any parameter.
            unused_params = set() if code.functions_of(part.nodes) else set(self.params or ()) - part.params.keys()
        unused_params -= set(PARTITION_PARAMS)
        return part, replace(
            self,
            replaced_outputs=replaced,
            params=_without(self.params, unused_params),
            sources=_without(sources, {*_source_names(flow), *replaced} - set(_source_names(part))),
            sinks=_without(self.sinks, set(outputs) - {output.name for output in part.outputs}),
        )

    def snapshots(self, flow: Flow, writer: Writer, branch: Branch | None) -> Snapshots:
        # Hooks can read any parameter, so only a flow without functions can tell that one is a mistake.
        unknown = [name for name in self.params or {} if name not in flow.params and name not in PARTITION_PARAMS]
        if unknown and not code.functions_of(flow.nodes):
            raise CascadeError(f"the flow has no parameter {unknown[0]!r}; it has {list(flow.params)}")
        params = {**partition_params(self.partition_key), **(self.params or {})}
        typed = flow.param_values(params)
        parsed = {name: typed[name] for name in PARTITION_PARAMS[1:] if isinstance(params.get(name), str)}
        return Snapshots(typed, writer, PartitionKey.of(params | parsed, self.series), branch=branch)

    def tables(self, flow: Flow) -> dict[str, Any]:
        """Returns the tables that stand in for sources, each under one of its source's names."""
        tables = {_source_name(key): table for key, table in (self.sources or {}).items()}
        known = _source_names(flow)
        unknown = [name for name in tables if name not in known]
        if unknown:
            raise CascadeError(
                f"the flow has no source {unknown[0]!r}; it has {known}, and any output may be replaced too"
            )
        return tables

    def redirected(self, flow: Flow) -> Flow:
        """Returns the flow, with Parquet in place of each table in a database or catalog that `sinks` gives a path."""
        targets = {}
        for output in flow.outputs:
            if output.name in (self.sinks or {}):
                with output.origin.blame():
                    targets[output.name] = output.target.at_path()
        return flow.with_targets(targets)

    def paths(self, flow: Flow) -> dict[str, str | None]:
        """Returns each output's path or table, with placeholders."""
        paths = {output.name: output.target.path for output in flow.outputs}
        for name, path in (self.sinks or {}).items():
            if name not in paths:
                raise CascadeError(f"the flow has no sink {name!r}; it has {list(paths)}")
            if not isinstance(path, str | os.PathLike):
                raise CascadeError(f"sinks= gives each output a path, and {name!r} has a {type(path).__name__}")
            paths[name] = written_path(path)
        return paths

    def spare_real_outputs(self, flow: Flow, destinations: Mapping[str, Destination]) -> None:
        """A run on stand-in sources is most likely a test, and a sink's own path most likely the real table."""
        if not self.sources:
            return
        given_params = (self.params or {}).keys() - set(PARTITION_PARAMS)
        for output in flow.outputs:
            name, path = output.name, output.target.path
            # No later run would take made-up rows out of an output that is never replaced whole.
            is_at_risk = path is not None or (bool(self.replaced_outputs) and output.target.mode != "replace")
            if not is_at_risk or name in (self.sinks or {}) or given_params.intersection(params_in_path(path or "")):
                continue
            if output.target.exists(destinations[name].path):
                takes_a_path = output.target.at_path() is output.target
                raise output.origin.error(
                    f"this run has sources= in place of the real ones, and would change {destinations[name].path}; "
                    f"pass sinks={{{name!r}: path}}, "
                    + ("with another path or with that one" if takes_a_path else "to get Parquet at that path instead")
                )


def _source_name(key: Any) -> str:
    return written_path(key) if isinstance(key, str | os.PathLike) else "/".join(asset_path(key))


def _source_names(flow: Flow) -> list[str]:
    return [name for node in flow.nodes for name in source_names(node)]


def _without(given: Mapping[str, Any] | None, names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in (given or {}).items() if name not in names}
