"""Binds a flow's sources for one run: turns each into a scan of the files that it has now, or into a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, check_schema, concat, require_columns
from cascade_dagster.columns.tables import as_frame
from cascade_dagster.columns.widening import in_schema, unite, where_absent
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.datasets import Files, list_once, open_versions
from cascade_dagster.connectors.files.folder_pruning import SourceUse, open_pruned
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sources import Snapshot, Source
from cascade_dagster.driver.ops.requests import Foreseen, Request, TablePart, sources_of
from cascade_dagster.driver.stages.statistics import may_meet_hints
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.expressions import Expression
from cascade_dagster.logical.graph import inputs_first, with_inputs
from cascade_dagster.logical.lowering import lower
from cascade_dagster.logical.ops import Output
from cascade_dagster.logical.rules import optimize


def source_names(node: n.Node) -> list[str]:
    """Returns the names by which `sources=` may replace a source."""
    if node.inputs:
        return []
    names = [node.origin.name] if node.origin.name else []
    if isinstance(node, n.AssetSource):
        names.append("/".join(node.key))
    if isinstance(node, n.ExternalSource):
        names += node.source.paths
    return names


def _remote_paths(request: Request, files: Files) -> list[str]:
    with suppress(CascadeError):
        return list(filter(filesystem.is_remote, map(request.snapshots.path, files.paths)))
    return []


def _remote_files(request: Request, nodes: Iterable[n.Node]) -> dict[n.Node, Files]:
    """Returns the nodes that read files in an object store, unless `sources=` replaces them."""
    return {
        node: node.source
        for node in nodes
        if isinstance(node, n.ExternalSource)
        and isinstance(node.source, Files)
        and not any(name in request.sources for name in source_names(node))
        and _remote_paths(request, node.source)
    }


def list_ahead(request: Request) -> None:
    """Lists the op's files in object stores all at once, so that the binder need not wait for each in turn."""
    if request.selected and len(request.selected) < len(request.op.outputs):
        return  # A run records each source that it has listed as one that it has read.
    may_be_missing = {
        path: files.may_be_missing
        for files in _remote_files(request, request.op.sources).values()
        for path in _remote_paths(request, files)
    }

    def list_files(path: str) -> None:
        with suppress(OSError, CascadeError):  # The binder meets the fault again, and names the source's line.
            list_once(request.snapshots, path, may_be_missing=may_be_missing[path])

    filesystem.in_parallel(list_files, may_be_missing)


class SourceBinder:
    """`bind_output` binds an output of this very op, for an asset whose window includes the partition being made."""

    def __init__(
        self, request: Request, bind_output: Callable[[Output], n.Node], literals: Mapping[str, pl.Expr]
    ) -> None:
        self._literals = literals
        self._request = request
        self._bind_output = bind_output
        self._snapshots: dict[Source, Snapshot] = {}
        self._opened_ahead: dict[n.Node, n.Node] = {}
        self.partly_absent: list[tuple[str, str]] = []
        """Each column that some of an asset's loaded partitions lack, and where that is."""

    def open_ahead(self, nodes: Iterable[n.Node]) -> None:
        """Fetches the footers of all the remote sources among the nodes at once."""

        def open_source(node: n.Node) -> None:
            with suppress(Exception):  # The binder meets the fault again, and names the source's line.
                self._opened_ahead[node] = self.bind(node)

        remote = {files: node for node, files in _remote_files(self._request, nodes).items()}
        if len(remote) > 1:
            filesystem.in_parallel(open_source, remote.values())

    def bind(self, node: n.Node) -> n.Node:
        if node in self._opened_ahead:
            return self._opened_ahead[node]
        replaced_as = [name for name in source_names(node) if name in self._request.sources]
        if replaced_as:
            frame, declared = as_frame(self._request.sources[replaced_as[0]]), _declared_schema(node)
            require_columns(dict(frame.schema), declared)
            return _table(node.origin, [frame], declared)
        if isinstance(node, n.ExternalSource):
            return _scan(node.origin, self._without_filtered_folders(node) or self._snapshot(node.source), node.trap)
        return self._bind_asset(node) if isinstance(node, n.AssetSource) else node

    def read_stored(self, output: Output) -> n.Node:
        """Returns a scan of an output that another op, or an earlier run, has written."""
        stored = self._request.stored(output)
        version, pending = stored if isinstance(stored, Foreseen) else (stored, None)
        scan = _scan(output.read_at, replace(open_versions([version]), may_hold_pickles=output.is_hand_off))
        return replace(scan, pending=pending, counts_as_source=not output.is_hand_off)

    def _without_filtered_folders(self, node: n.ExternalSource) -> Snapshot | None:
        """Returns the source less the folders that its filters rule out, if that spares opening many files."""
        if not isinstance(node.source, Files):
            return None
        stages = self._stages_with_all_rows_of(node)
        filtered = {name for stage in stages if isinstance(stage, n.Filter) for name in stage.formulas[0].reads}

        def use_of(sample: Snapshot) -> SourceUse:
            rows: n.Node = _scan(node.origin, sample, node.trap)
            for stage in stages:
                rows = lower(with_inputs(stage, [rows]), self._literals)
            roots, _ = optimize({"": rows}, self._request.flow.disabled)
            scans = [scan for scan in inputs_first(roots.values()) if isinstance(scan, n.Scan)]
            hints = [hint for scan in scans for hint in scan.hints]
            columns = [name for scan in scans for name in scan.columns]
            return SourceUse(partial(may_meet_hints, hints), columns if _name_their_columns(stages) else None)

        with suppress(CascadeError):  # Once all the files are opened, the fault is gone or is raised by its own stage.
            if filtered:
                return open_pruned(node.source, self._request.snapshots, filtered, use_of)
        return None

    def _stages_with_all_rows_of(self, node: n.Node) -> list[n.Node]:
        """Returns the filters and choices of columns that alone see the node's rows, and an aggregate after them."""
        stages = []
        while len(self._consumers[node]) == 1 and isinstance(self._consumers[node][0], n.Filter | n.Pick | n.Compute):
            node = self._consumers[node][0]
            stages.append(node)
        if len(self._consumers[node]) == 1 and isinstance(self._consumers[node][0], n.Aggregate):
            stages.append(self._consumers[node][0])
        return stages

    @cached_property
    def _consumers(self) -> Mapping[n.Node, list[Any]]:
        """The stages and outputs that take each node's rows."""
        op = self._request.op.whole or self._request.op
        consumers = defaultdict[n.Node, list[Any]](list)
        for node in op.nodes:
            for child in node.inputs:
                consumers[child].append(node)
        for output in op.outputs:
            consumers[output.node].append(output)
        return consumers

    def _snapshot(self, source: Source) -> Snapshot:
        if source not in self._snapshots:
            self._snapshots[source] = self._request.snapshots.snapshot_of(source)
        return self._snapshots[source]

    def _bind_asset(self, node: n.AssetSource) -> n.Node:
        """Returns the union of the asset's partitions, which may be of any kind of `AssetPart`."""
        parts, origin, declared = self._request.assets(node), node.origin, _declared_schema(node)
        asset_name = "/".join(node.key)
        if not parts and node.missing == "error":
            raise CascadeError(f"this run maps to no partition of {asset_name}; to read none, pass missing='empty'")
        inputs: list[n.Node] = []
        schemas: list[Schema] = []

        versions = [part for part in parts if isinstance(part, Version)]
        if versions:
            inputs.append(_scan(origin, open_versions(versions, declared)))
            schemas += (version.manifest.schema for version in versions)

        frames = [part for part in parts if isinstance(part, pl.DataFrame)]
        if frames or not parts:
            inputs.append(_table(origin, frames, declared))
            schemas += (dict(frame.schema) for frame in frames)
        if frames:
            tables = [("a loaded table", dict(frame.schema), bool(frame.height)) for frame in frames]
            self.partly_absent += where_absent(tables, inputs[-1].schema, "partitions").items()

        table_sources = sources_of(part for part in parts if isinstance(part, TablePart))
        others: list[n.Node] = [_scan(origin, self._snapshot(source)) for source in table_sources]
        others += (self._bind_output(part) for part in parts if isinstance(part, Output))
        for other in others:
            inputs.append(other)
            schemas.append(other.schema)
            if declared:  # An empty table gives the union the declared columns and types.
                inputs.append(_table(origin, [], declared))

        unknown = [name for name in declared if not any(name in schema for schema in schemas)]
        if unknown and node.missing == "error":
            where = versions[0].path if versions else asset_name
            raise CascadeError(f"there is no column {unknown[0]!r} in {where}; the columns are {list(schemas[0])}")
        if len(inputs) == 1:
            return inputs[0]
        return lower(n.Merge(origin=origin, inputs=tuple(inputs), fills_missing=True), {})


def _name_their_columns(stages: Sequence[n.Node]) -> bool:
    """Whether the stages give the same rows whatever further columns their input has."""
    for stage in stages:
        if isinstance(stage, n.Aggregate):
            formulas = [value.formula for value in stage.aggregations.values() if isinstance(value, Expression)]
        else:
            formulas = list(stage.formulas)
        if not all(formula.names_its_columns for formula in formulas):
            return False
        if isinstance(stage, n.Pick | n.Aggregate) or (isinstance(stage, n.Compute) and not stage.keeps_rest):
            return True
    return False


def _declared_schema(node: n.Node) -> Schema:
    if isinstance(node, n.ExternalSource):
        return node.source.declared
    return (node.declared or {}) if isinstance(node, n.AssetSource) else {}


def _scan(origin: Origin, snapshot: Snapshot, trap: n.Trap | None = None) -> n.Scan:
    return n.Scan(origin=origin, snapshot=snapshot, columns=tuple(snapshot.schema), trap=trap)


def _table(origin: Origin, frames: Sequence[pl.DataFrame], declared: Schema) -> n.TableSource:
    tables = [(f"table {number}", dict(frame.schema), bool(frame.height)) for number, frame in enumerate(frames, 1)]
    schema, conflicts = unite(tables, declared)
    if conflicts:
        raise CascadeError(next(iter(conflicts.values())))
    check_schema(schema)
    return n.TableSource(origin=origin, frame=concat([in_schema(frame, schema) for frame in frames], schema))
