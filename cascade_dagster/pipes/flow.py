"""A flow: named sinks, and everything that leads to them."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import polars as pl

from cascade_dagster.common.errors import CascadeError, check_choice
from cascade_dagster.connectors import sinks as connector_sinks
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first, rebuild, with_inputs, with_sources
from cascade_dagster.logical.nodes import AssetSource, ExternalSource, Label, Node
from cascade_dagster.logical.nodes.composite import Composite
from cascade_dagster.logical.op_cuts import cut_into_ops, stored_outputs
from cascade_dagster.logical.ops import Output
from cascade_dagster.logical.rules import TECHNIQUES
from cascade_dagster.pipes.arguments import flatten, stage
from cascade_dagster.pipes.params import PARTITION_PARAMS, Param, params_in_path
from cascade_dagster.pipes.pipe import Pipe
from cascade_dagster.pipes.sinks import Sink, output_name


class Flow:
    """Sinks by name. A plain pipe is stored as Parquet under the engine's storage.

    `ops` is "outputs", for a Dagster op for each stored output, or "groupings", for one for each grouping that is left
    after collapsing. `optimize=False` rewrites nothing and makes each stage an op; `disable` switches off techniques.
    `assertions` is "strict" (every `expect` runs), "valid" (only those of that level) or "none".

    With `incremental="required"`, a later run fails, naming the stage and the cause, rather than run a stage whole
    because it has no way to process only the change. First runs, `refresh` and edits of the flow are exempt.
    """

    def __init__(
        self,
        name: str,
        sinks: Mapping[str, Pipe | Sink],
        *,
        ops: Literal["outputs", "groupings"] = "outputs",
        optimize: bool = True,
        disable: Collection[str] = (),
        assertions: Literal["strict", "valid", "none"] = "strict",
        incremental: Literal["auto", "required"] = "auto",
        description: str | None = None,
    ) -> None:
        with stage("Flow") as origin:
            check_choice("assertions", assertions, ("strict", "valid", "none"))
            check_choice("ops", ops, ("outputs", "groupings"))
            check_choice("incremental", incremental, ("auto", "required"))
            for technique in flatten(disable):
                check_choice("each of disable", technique, TECHNIQUES)
            _check_sinks(sinks)
            self.name, self.origin, self.description = output_name(name), origin, description
            self.optimize, self.assertions, self.incremental = optimize, assertions, incremental
            self.disabled = frozenset(flatten(disable) if optimize else TECHNIQUES)
            self.outputs = _outputs(sinks)
            self._set_nodes(inputs_first(output.node for output in self.outputs))
            self._cut_by = ops if optimize else "stages"
            self.ops = cut_into_ops(self.outputs, self._cut_by)

    @classmethod
    def from_sql(
        cls,
        name: str,
        folder: str | os.PathLike[str],
        sources: Mapping[str, Pipe | pl.Expr] | None = None,
        **options: Any,
    ) -> Flow:
        """A flow with an output for each `.sql` file in the folder, named as the file.

        A file may select from the `sources` and from the other files. The `options` are those of `Flow`.
        """
        from cascade_dagster.sql.models import sql_models

        return cls(name, sql_models(folder, sources), **options)

    def __repr__(self) -> str:
        return f"<Flow {self.name}: {', '.join(output.name for output in self.outputs)}>"

    def with_targets(self, targets: Mapping[str, connector_sinks.Sink]) -> Flow:
        """Returns a flow of the same pipes, with other sinks for some outputs."""
        if all(targets.get(output.name, output.target) is output.target for output in self.outputs):
            return self
        flow = copy.copy(self)
        flow.outputs = [replace(output, target=targets.get(output.name, output.target)) for output in self.outputs]
        flow.ops = cut_into_ops(flow.outputs, self._cut_by)
        return flow

    def reading_as_sources(self, names: Collection[str]) -> Flow:
        """Returns a flow without these outputs, whose stages read sources of the same names in their place."""
        if not names:
            return self
        sources = {
            output.node: AssetSource(
                origin=output.read_at, key=(output.name,), partition_mapping=None, declared=None, missing="error"
            )
            for output in self.outputs
            if output.name in names
        }
        remaining = [output for output in self.outputs if output.name not in names]
        if not remaining:
            raise CascadeError("sources= stands in for every output, so there is nothing to make")
        roots = with_sources({output.name: output.node for output in remaining}, sources)
        flow = copy.copy(self)
        flow.outputs = [replace(output, node=roots[output.name]) for output in remaining]
        flow.ops = cut_into_ops(flow.outputs, self._cut_by)
        flow._set_nodes(inputs_first(roots.values()))
        return flow

    def selecting(self, names: Collection[str]) -> Flow:
        """Returns a flow that makes only these outputs and what they need.

        Its ops keep their names, and so their caches. A trap is replaced whole, so all its stages are needed if one is.
        """
        roots = [output.node for output in self.outputs if output.name in names]
        while True:
            needed = set(inputs_first(roots))
            traps = {node.trap.name for node in needed if node.trap}
            lacking = [node for node in self.nodes if node.trap and node.trap.name in traps and node not in needed]
            if not lacking:
                break
            roots += lacking
        read = {child for node in needed for child in node.inputs}
        flow = copy.copy(self)
        stored = [output for node, output in stored_outputs(self.outputs).items() if node in read]
        flow.outputs = [output for output in self.outputs if output.name in names or output in stored]
        flow.ops = []
        # The parts that "groupings" makes of an op are planned as a whole, so none of them could be left out.
        for op in cut_into_ops(self.outputs, "outputs") if self._cut_by == "groupings" else self.ops:
            nodes = tuple(node for node in op.nodes if node in needed)
            outputs = tuple(
                output
                for output in op.outputs
                if output in flow.outputs or (output.is_hand_off and output.node in read)
            )
            if outputs or any(node.trap for node in nodes):
                upstream = tuple(output for output in op.upstream if output.node in read)
                flow.ops.append(replace(op, nodes=nodes, outputs=outputs, upstream=upstream))
        flow._set_nodes([node for node in self.nodes if node in needed])
        return flow

    def _set_nodes(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.traps = _traps(nodes)
        self.params = _params(nodes, self.outputs)

    def runs_level(self, level: str) -> bool:
        """Whether expectations of this level are switched on."""
        return self.assertions in ("strict", level)

    def param_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns every parameter's value for a run, in its type."""
        missing = [name for name, param in self.params.items() if param.required and name not in given]
        if missing:
            how = "run it for a partition" if missing[0] in PARTITION_PARAMS else "pass it in params"
            raise self.origin.error(f"the flow needs a value for the parameter {missing[0]!r}; {how}")
        with self.origin.blame():
            typed = {name: param.typed(given.get(name, param.default)) for name, param in self.params.items()}
        return {**given, **typed}


def _check_sinks(sinks: object) -> None:
    rule = "sinks must map one or more names to pipes, or to what their write_ methods give"
    if not (isinstance(sinks, Mapping) and sinks):
        raise CascadeError(rule)
    for name, sink in sinks.items():
        if not isinstance(sink, Pipe | Sink):
            raise CascadeError(f"the sink {name!r} is of type {type(sink).__name__}; {rule}")


def _outputs(sinks: Mapping[str, Pipe | Sink]) -> list[Output]:
    """Returns an output for each sink, and then one for each checkpoint."""
    roots = _with_stages_named({output_name(name): sink.node for name, sink in sinks.items()})
    outputs: dict[str, Output] = {}
    for name, sink in sinks.items():
        if isinstance(sink, Sink):
            outputs[name] = Output(name, roots[name], sink.target, written_at=sink.origin)
        else:
            outputs[name] = Output(name, roots[name], FileSink())
    for checkpoint in inputs_first(roots.values()):
        if isinstance(checkpoint, Label):
            output = outputs.setdefault(checkpoint.name, Output(checkpoint.name, checkpoint, FileSink()))
            if output.node is not checkpoint:
                raise checkpoint.origin.error(f"another sink or checkpoint is named {checkpoint.name!r}")
    return list(outputs.values())


def _with_stages_named(roots: Mapping[str, Node]) -> Mapping[str, Node]:
    """Moves each `named` onto its stage, which stays one stage for the branches that use it without the name."""

    def is_name(node: Node) -> bool:
        return isinstance(node, Label) and not node.is_checkpoint

    names: dict[Node, str] = {}
    for label in inputs_first(roots.values()):
        if isinstance(label, Label) and is_name(label):
            named = label.inputs[0]
            while is_name(named):
                named = named.inputs[0]
            names[named] = label.name

    def build(node: Node, inputs: list[Node]) -> Node:
        if node in names:
            return replace(node, inputs=tuple(inputs), origin=replace(node.origin, name=names[node]))
        return inputs[0] if is_name(node) else with_inputs(node, inputs)

    return rebuild(roots, build)


def _traps(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(output_name(node.trap.name) for node in nodes if node.trap))


def _params(nodes: list[Node], outputs: list[Output]) -> dict[str, Param]:
    """Returns the parameters of the flow's expressions, paths and queries."""
    params: dict[str, Param] = {}
    for node in nodes:
        with node.origin.blame():
            for param in (param for formula in node.formulas for param in _params_in(formula)):
                # Unlike `==`, this tells 1 from 1.0, and takes NaN for NaN.
                if repr(params.setdefault(param.name, param)) != repr(param):
                    raise CascadeError(
                        f"the parameter {param.name!r} is declared twice, with different types or defaults"
                    )
    paths = [path for node in nodes if isinstance(node, ExternalSource) for path in node.source.paths]
    for path in (*paths, *(output.target.path or "" for output in outputs)):
        params = {name: Param(name) for name in params_in_path(path)} | params
    untyped = (name for node in nodes if isinstance(node, Composite) for name in node.untyped_params)
    return {name: Param(name) for name in untyped} | params


def _params_in(formula: Formula) -> Iterator[Param]:
    for name, (default, is_required) in formula.params.items():
        value = pl.select(default).to_series()
        yield Param(name, value.dtype, value.to_list()[0], is_required)
