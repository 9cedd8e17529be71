"""Gives an op's sinks what the write policy needs to know of the run: the versions that it read, and its logic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cascade_dagster.connectors.files.datasets import note_output_read
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import Destination
from cascade_dagster.connectors.sources import Source
from cascade_dagster.driver.branches import redirects
from cascade_dagster.driver.ops.requests import AssetPart, Request, TablePart, sources_of
from cascade_dagster.driver.ops.source_binding import source_names
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.identity import code_versions
from cascade_dagster.logical.ops import Output
from cascade_dagster.pipes.flow import Flow


def with_write_facts(request: Request) -> Request:
    """Returns a request whose destinations know the run's logic and the versions that it read of their tables.

    An external source's version is noted at once, and an asset's when the binder asks for its partitions.
    """
    external = [
        (node, node.source)
        for node in dict.fromkeys(request.op.sources)
        if isinstance(node, n.ExternalSource) and request.sources.keys().isdisjoint(source_names(node))
    ]
    _note_tables_read(request, external)
    logic = {
        output: code_versions([output.node])[output.node]
        for output in request.op.outputs
        if output.target.mode == "append" and request.partition_key is not None
    }

    def destination(output: Output) -> Destination:
        return replace(request.destination(output), logic=logic.get(output, ""))

    def assets(node: n.AssetSource) -> Sequence[AssetPart]:
        parts = request.assets(node)
        _note_outputs_read(request, parts)
        tables = sources_of(part for part in parts if isinstance(part, TablePart))
        _note_tables_read(request, [(node, source) for source in tables])
        return parts

    return replace(request, destination=destination, assets=assets)


def _note_outputs_read(request: Request, parts: Sequence[AssetPart]) -> None:
    """A run that reads only an output's other partitions reads nothing that it replaces."""
    if any(isinstance(part, Output) for part in parts):  # Its own partition is then the rows that it is making.
        return
    key = request.partition_key
    for version in (part for part in parts if isinstance(part, Version)):
        if key is None or any(write.partition_key in (None, key) for write in version.manifest.writes):
            note_output_read(request.snapshots, version.path, version.manifest)


def _note_tables_read(request: Request, sources: Sequence[tuple[n.Node, Source]]) -> None:
    if not sources:
        return
    flow = request.flow
    for output in flow.outputs:
        if isinstance(output.target, FileSink):
            continue
        shared = _nodes_behind_others(flow, output)
        # The first note of a table counts, so the sources that other outputs depend on go first.
        for node, source in sorted(sources, key=lambda pair: pair[0] not in shared):
            with node.origin.blame():
                sink, destination, reader = output.target, request.destination(output), request.snapshots
                if isinstance(destination, redirects.BranchDestination):
                    redirects.note_version_read(sink, source, destination, reader, feeds_other_outputs=node in shared)
                else:
                    sink.note_version_read(source, destination, reader, feeds_other_outputs=node in shared)


def _nodes_behind_others(flow: Flow, output: Output) -> set[n.Node]:
    """Returns the nodes that the flow's other outputs and its traps are made from."""
    others = [other.node for other in flow.outputs if other is not output]
    return set(inputs_first([*others, *(node for node in flow.nodes if node.trap)]))
