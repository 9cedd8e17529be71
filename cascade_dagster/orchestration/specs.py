"""A flow's stored outputs and traps as asset specs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import chain
from typing import Any, NamedTuple

import dagster as dg

from cascade_dagster.columns.frames import Object, Schema
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.sinks import DELETED, Sink
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import counted, in_a_series, pipe_stages, source_name, stage_detail
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.identity import code_versions
from cascade_dagster.logical.ops import Output
from cascade_dagster.orchestration.pages.markdown import block, code, prose
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.sources import asset_path
from cascade_dagster.sql.models import leading_comment
from cascade_dagster.sql.stage import Sql
from cascade_dagster.user_code.digests import digest

PATH_TEMPLATE = "cascade/path"
"""Definition metadata of every output: its own path, or `UNDER_ITS_KEY`."""
UNDER_ITS_KEY = "(in the storage, under its key)"

TABLE = "cascade/sink"
"""Definition metadata of an output that is a table: its sink's place in `TABLES`, since that may hold a password."""
TABLES: dict[str, Sink] = {}
_MAX_STAGES_DESCRIBED = 12


@dataclass(frozen=True)
class FlowOutput:
    """Something that a flow stores. `kind` is "sink", "checkpoint" or "trap"; `spec` is its default asset spec."""

    flow: Flow
    name: str
    kind: str
    spec: dg.AssetSpec


class AssetRead(NamedTuple):
    """An asset that a stage reads. Unless it `is_required`, a partition that is not stored reads as no rows."""

    key: dg.AssetKey
    partition_mapping: dg.PartitionMapping | None = None
    is_required: bool = True


class SpecOptions(NamedTuple):
    """The arguments of `dg.AssetSpec` that all of a flow's assets share."""

    group_name: str | None
    owners: Sequence[str] | None
    tags: Mapping[str, str] | None
    partitions_def: dg.PartitionsDefinition[Any] | None
    automation_condition: dg.AutomationCondition[Any] | None


class CascadeTranslator:
    """Subclass it to change the assets of a flow. Dependencies among them follow any change of key."""

    def get_asset_spec(self, output: FlowOutput) -> dg.AssetSpec:
        """The spec of a sink, a checkpoint or a trap. By default, `output.spec`."""
        return output.spec


def output_name(kind: str, name: str) -> str:
    """Returns Dagster's name for an op's output or input. The prefix keeps clear of its reserved words."""
    return f"{kind}_{name.replace('-', '_dash_')}"


def table_schema(schema: Schema, descriptions: Mapping[str, str] | None = None) -> dg.TableSchema:
    types = {name: "Object" if dtype == Object else str(dtype) for name, dtype in schema.items() if name != DELETED}
    return dg.TableSchema([dg.TableColumn(name, types[name], (descriptions or {}).get(name)) for name in types])


def stages_in_markdown(nodes: Iterable[n.Node]) -> list[str]:
    return [code(" ".join([origin.label, *stage_detail(node)])) for origin, node in pipe_stages(nodes).items()]


class FlowSpecs:
    """The asset specs of a flow's `outputs` and `traps`, each by name, and what each of them is made from."""

    def __init__(
        self,
        flow: Flow,
        prefix: Sequence[str],
        translator: CascadeTranslator,
        options: SpecOptions,
        io_manager_key: str,
    ) -> None:
        self.flow = flow
        self._prefix = prefix
        self._translator = translator
        self._options = options
        self._io_manager_key = io_manager_key
        self._code_versions = code_versions(flow.nodes)
        self._stored = {out.node: out for out in reversed(flow.outputs) if out.target.reads_back and out.node.inputs}
        """The nodes whose rows later stages read from an output. Where a node has several, the first counts."""
        self._output_roots = {output.name: [output.node] for output in flow.outputs}
        self._trap_roots = {
            name: [node for node in flow.nodes if node.trap and node.trap.name == name] for name in flow.traps
        }

        # The dependencies come last, since the translator may change the keys that they name.
        self.outputs = {output.name: self._output_spec(output) for output in flow.outputs}
        self.traps = {name: self._trap_spec(name) for name in flow.traps}
        self.partitions = next(iter(self.outputs.values())).partitions_def
        self.keys = {spec.key for spec in self.outputs.values()}
        self._mappings = self._partition_mappings()
        self.reads_own_past = not self.keys.isdisjoint(self._mappings)
        """Whether the flow reads other partitions of its own outputs."""
        self.outputs = {name: self._with_deps(spec, self._output_roots[name]) for name, spec in self.outputs.items()}
        self.traps = {name: self._with_deps(spec, self._trap_roots[name]) for name, spec in self.traps.items()}

    def stages_of(self, output: str) -> list[n.Node]:
        """Returns the stages and sources that lead to an output with no other stored output in between."""
        roots = self._output_roots[output]
        return [node for node in self._since_stored_outputs(roots) if node in roots or node not in self._stored]

    def assets_read(self, output: str) -> list[AssetRead]:
        """Returns the assets whose rows those stages read, the flow's own among them."""
        roots = self._output_roots[output]
        reads = []
        for node in self._since_stored_outputs(roots):
            if isinstance(node, n.AssetSource):
                reads.append(self.read_of(node))
            elif node in self._stored and node not in roots:
                reads.append(AssetRead(self.outputs[self._stored[node].name].key))
        return reads

    def read_of(self, source: n.AssetSource) -> AssetRead:
        return AssetRead(self.source_key(source), source.partition_mapping, source.missing == "error")

    def source_key(self, source: n.AssetSource) -> dg.AssetKey:
        """A source may name one of the flow's own outputs without its prefix, to read an earlier partition of it."""
        if len(source.key) == 1 and source.partition_mapping and source.key[0] in self.outputs:
            return self.outputs[source.key[0]].key
        return dg.AssetKey(source.key)

    def upstream_of(self, node: n.Node) -> dict[dg.AssetKey, dg.PartitionMapping | None]:
        """Returns the assets that a source reads or waits for, with their partition mappings."""
        if isinstance(node, n.AssetSource):
            return {self.source_key(node): node.partition_mapping}
        mappings: dict[dg.AssetKey, dg.PartitionMapping | None] = {}
        for dep in node.deps if isinstance(node, n.ExternalSource) else ():
            if isinstance(dep, dg.AssetsDefinition):
                mappings |= dict.fromkeys(dep.keys)
            elif isinstance(dep, dg.AssetDep):
                mappings[dep.asset_key] = dep.partition_mapping
            else:
                mappings[dg.AssetKey(asset_path(dep))] = None
        return mappings

    def parents_first(self, outputs: Iterable[Output]) -> list[Output]:
        parents = {spec.key: {dep.asset_key for dep in spec.deps} - {spec.key} for spec in self.outputs.values()}
        order = list(TopologicalSorter(parents).static_order())
        return sorted(outputs, key=lambda out: -1 if out.is_hand_off else order.index(self.outputs[out.name].key))

    def parents_among(self, outputs: Iterable[Output]) -> set[str]:
        """Returns the names of those of the outputs that another of them depends on."""
        specs = {output.name: self.outputs[output.name] for output in outputs if not output.is_hand_off}
        parent_keys = {dep.asset_key for spec in specs.values() for dep in spec.deps if dep.asset_key != spec.key}
        return {name for name, spec in specs.items() if spec.key in parent_keys}

    def stages_for(self, keys: Collection[dg.AssetKey]) -> set[n.Node]:
        """Returns all the stages that these assets are made from."""
        roots = [self._output_roots[name] for name, spec in self.outputs.items() if spec.key in keys]
        roots += (self._trap_roots[name] for name, spec in self.traps.items() if spec.key in keys)
        return set(inputs_first(chain.from_iterable(roots)))

    def _since_stored_outputs(self, roots: Sequence[n.Node]) -> list[n.Node]:
        """Returns the stages from the nearest stored outputs and sources up to the roots."""
        return inputs_first(roots, stop=lambda node: node in self._stored and node not in roots)

    def _output_spec(self, output: Output) -> dg.AssetSpec:
        sink, schema = output.target, output.node.known_schema
        kind = "checkpoint" if isinstance(output.node, n.Label) else "sink"
        merge_keys = sink.merging.on if sink.merging else ()
        spec = self._default_spec(kind, [output.name], [output.node], sink.kind, [repr(sink), *merge_keys], schema)
        location = {PATH_TEMPLATE: sink.path or UNDER_ITS_KEY}
        if not isinstance(sink, FileSink):
            location[TABLE] = digest(repr(sink))[:16]
            TABLES[location[TABLE]] = sink
        return self._translated(FlowOutput(self.flow, output.name, kind, spec), location)

    def _trap_spec(self, name: str) -> dg.AssetSpec:
        spec = self._default_spec("trap", [self.flow.name, name], self._trap_roots[name], "parquet", [repr(None)], None)
        return self._translated(FlowOutput(self.flow, name, "trap", spec), {PATH_TEMPLATE: UNDER_ITS_KEY})

    def _default_spec(
        self,
        kind: str,
        key: Sequence[str],
        roots: Sequence[n.Node],
        storage_kind: str,
        sink_identity: Sequence[str],
        schema: Schema | None,
    ) -> dg.AssetSpec:
        versions = (self._code_versions[root] for root in roots)
        return dg.AssetSpec(
            dg.AssetKey([*self._prefix, *key]),
            description=self._description(kind, roots),
            code_version=digest(self.flow.assertions, *sink_identity, *versions)[:16],
            kinds={"cascade", storage_kind},
            metadata={"dagster/column_schema": table_schema(schema)} if schema else {},
            skippable=True,
            **self._options._asdict(),
        )

    def _translated(self, output: FlowOutput, location: Mapping[str, str]) -> dg.AssetSpec:
        """The location is added afterwards, so that a translator that replaces the metadata cannot lose it."""
        spec = self._translator.get_asset_spec(output)
        return spec.merge_attributes(metadata=location).with_io_manager_key(self._io_manager_key)

    def _description(self, kind: str, roots: Sequence[n.Node]) -> str:
        """The catalog shows a description's source, so it is plain sentences."""
        nodes = self._since_stored_outputs(roots)
        inputs = [node for node in nodes if not node.inputs or (node in self._stored and node not in roots)]
        sources = dict.fromkeys(self._stored[node].name if node.inputs else source_name(node) for node in inputs)
        computed = pipe_stages(node for node in nodes if node not in inputs)
        stages = [" ".join([origin.label, *stage_detail(node)]) for origin, node in computed.items()]
        if len(stages) > _MAX_STAGES_DESCRIBED:
            stages[:-_MAX_STAGES_DESCRIBED] = [counted(len(stages) - _MAX_STAGES_DESCRIBED, "earlier stage")]
        what = "Rows that failed in" if kind == "trap" else f"A {kind} of"
        opening = (kind == "sink" and self.flow.description) or prose(f"{what} the flow {self.flow.name}.")
        steps = f" Its stages: {'; '.join(stages)}." if stages else ""
        reads = prose(f"It reads {in_a_series(list(sources))}.{steps}")
        if kind == "sink" and isinstance(roots[0], Sql):
            query = roots[0].text
            return f"{prose(leading_comment(query)) or opening}\n\n{reads}\n\n{block(query.strip())}"
        return f"{opening}\n\n{reads}"

    def _partition_mappings(self) -> dict[dg.AssetKey, dg.PartitionMapping | None]:
        """Dagster takes one mapping for each upstream asset, so that of several sources must cover them all."""
        by_asset: dict[dg.AssetKey, list[dg.PartitionMapping | None]] = {}
        for node in self.flow.nodes:
            for key, mapping in self.upstream_of(node).items():
                by_asset.setdefault(key, []).append(mapping)
                if mapping is None and key in self.keys:
                    raise node.origin.error(
                        f"{key.to_user_string()} is an output of this flow; use its pipe, or read an earlier "
                        "partition of it with partition_mapping="
                    )
        # Another output's window may include the present partition, which Dagster refuses for an asset that reads
        # itself. Then that asset's own mapping stands for all.
        for name, spec in self.outputs.items():
            upstream = map(self.upstream_of, inputs_first(self._output_roots[name]))
            of_itself = [mappings[spec.key] for mappings in upstream if spec.key in mappings]
            if of_itself:
                by_asset[spec.key] = of_itself
        return {key: _covering(mappings) for key, mappings in by_asset.items()}

    def _with_deps(self, spec: dg.AssetSpec, roots: Sequence[n.Node]) -> dg.AssetSpec:
        deps = {dep.asset_key: dep for dep in spec.deps}
        for node in self._since_stored_outputs(roots):
            if node in self._stored and node not in roots:
                parent = self.outputs[self._stored[node].name].key
                deps[parent] = dg.AssetDep(parent)
            for key, mapping in self.upstream_of(node).items():
                if key not in self.keys or (key != spec.key and _includes_present(mapping)):
                    deps[key] = dg.AssetDep(key, partition_mapping=self._mappings[key])
        # Only the asset itself depends on its earlier partitions. Any other of the flow's could close a cycle.
        for node in inputs_first(roots):
            mappings = self.upstream_of(node)
            if spec.key not in mappings:
                continue
            if _includes_present(mappings[spec.key]):
                raise node.origin.error(
                    f"{spec.key.to_user_string()} cannot be made from the partition that is being made; "
                    "give its partition_mapping an end_offset of -1 or less"
                )
            deps[spec.key] = dg.AssetDep(spec.key, partition_mapping=self._mappings[spec.key])
        return spec.replace_attributes(deps=list(deps.values()))


def _includes_present(mapping: dg.PartitionMapping | None) -> bool:
    """Whether a mapping between partitions that are defined alike maps a partition to itself, among others."""
    if isinstance(mapping, dg.MultiPartitionMapping):
        dimensions = mapping.downstream_mappings_by_upstream_dimension.values()
        return all(_includes_present(dimension.partition_mapping) for dimension in dimensions)
    return not isinstance(mapping, dg.TimeWindowPartitionMapping) or mapping.start_offset <= 0 <= mapping.end_offset


def _covering(mappings: Sequence[dg.PartitionMapping | None]) -> dg.PartitionMapping | None:
    """Returns a mapping that gives all the partitions that any of these gives."""
    if all(mapping == mappings[0] for mapping in mappings):
        return mappings[0]
    explicit = [mapping or dg.TimeWindowPartitionMapping() for mapping in mappings]
    windows = [mapping for mapping in explicit if isinstance(mapping, dg.TimeWindowPartitionMapping)]
    if len(windows) < len(mappings):
        return dg.AllPartitionMapping()
    return dg.TimeWindowPartitionMapping(
        start_offset=min(window.start_offset for window in windows),
        end_offset=max(window.end_offset for window in windows),
        allow_nonexistent_upstream_partitions=any(window.allow_nonexistent_upstream_partitions for window in windows),
    )
