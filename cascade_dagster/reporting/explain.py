"""A plan as text, and as a Graphviz drawing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from textwrap import indent

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.ops import Op
from cascade_dagster.logical.wording import stage_detail
from cascade_dagster.operators.fused import Fused
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical.nodes import Planned
from cascade_dagster.physical.stages import PhysicalPlan
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.advice import Advice, advise
from cascade_dagster.reporting.metrics import Metrics


@dataclass(frozen=True)
class OpPlan:
    """Before a run, its `metrics` have only the planner's choices and the sizes of its functions."""

    writes: Sequence[str]
    rules_fired: Sequence[str]
    physical: PhysicalPlan
    metrics: Metrics


@dataclass(frozen=True)
class Plan:
    """How a flow's ops run: by estimates from `engine.plan`, or as they did from a run's `.plan`."""

    flow: Flow
    runs: Mapping[Op, OpPlan]

    @property
    def shuffles(self) -> int:
        return sum(len(run.physical.shuffles) for run in self.runs.values())

    @property
    def advice(self) -> list[Advice]:
        return [advice for run in self.runs.values() for advice in advise(run.metrics)]

    def __str__(self) -> str:
        lines = [f"Flow {self.flow.name}: {_counted(len(self.runs), 'op')}, {_counted(self.shuffles, 'shuffle')}"]
        for op, run in self.runs.items():
            lines += ["", f"Op {op.name}", indent("\n".join(_describe(run)), "  ")]
        if self.advice:
            lines += ["", "Advice", *(f"  {advice}" for advice in self.advice)]
        return "\n".join(lines)

    __repr__ = __str__

    def to_dot(self) -> str:
        """DOT source: the stages as written, within their ops and sub-assemblies, with the planner's choices."""
        flow = self.flow
        ids = {node: f"n{number}" for number, node in enumerate(flow.nodes)}
        chosen: dict[object, list[str]] = {}
        for run in self.runs.values():
            for choice in run.metrics.choices:
                chosen.setdefault(choice.origin, []).append(choice.chosen)

        def stage(node: n.Node) -> str:
            label = [
                node.origin.name or node.origin.kind,
                *stage_detail(node),
                *dict.fromkeys(chosen.get(node.origin, ())),
            ]
            fill = "#e8f0fe" if not node.inputs else "#fff3d6" if node.may_shuffle else "white"
            return f'{ids[node]} [label={_quoted(label)}, fillcolor="{fill}"];'

        def cluster(name: str, title: str, style: str, nodes: Sequence[n.Node], depth: int) -> Iterator[str]:
            yield f"subgraph cluster_{name} {{ label={_quoted([title])}; style={style}; color=gray50;"
            yield from (stage(node) for node in nodes if len(node.origin.scope) == depth)
            scopes = dict.fromkeys(node.origin.scope[depth] for node in nodes if len(node.origin.scope) > depth)
            for number, scope in enumerate(scopes):
                inside = [node for node in nodes if node.origin.scope[depth : depth + 1] == (scope,)]
                yield from cluster(f"{name}_{number}", scope, "dashed", inside, depth + 1)
            yield "}"

        lines = [f"digraph {_quoted([flow.name])} {{", 'graph [fontname="Helvetica", labeljust=l];']
        lines.append('node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];')
        for number, op in enumerate(flow.ops):
            lines += cluster(str(number), f"op {op.name}", "solid", op.nodes, 0)
        in_ops = {node for op in flow.ops for node in op.nodes}
        lines += (stage(node) for node in flow.nodes if node not in in_ops)
        lines += (f"{ids[child]} -> {ids[node]};" for node in flow.nodes for child in node.inputs)
        for number, output in enumerate(flow.outputs):
            lines.append(
                f'out{number} [label={_quoted([output.name])}, shape=cylinder, style=filled, fillcolor="#dff3e3"];'
            )
            lines.append(f"{ids[output.node]} -> out{number};")
        for number, trap in enumerate(flow.traps):
            lines.append(
                f'trap{number} [label={_quoted([f"trap {trap}"])}, shape=cylinder, style=filled, fillcolor="#fde7e7"];'
            )
            lines += (
                f"{ids[node]} -> trap{number} [style=dashed];"
                for node in flow.nodes
                if node.trap and node.trap.name == trap
            )
        return "\n".join([*lines, "}"])


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _quoted(lines: Sequence[str]) -> str:
    """Graphviz reads backslashes and entities in a label, so both are escaped."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(" ".join(line.split()) for line in escaped) + '"'


def _describe(run: OpPlan) -> Iterator[str]:
    yield f"writes: {', '.join(run.writes)}"
    yield f"rules fired: {', '.join(run.rules_fired) or 'none'}"
    yield from run.metrics.reuse_in_words()
    numbers = {stage.digest: number for number, stage in enumerate(run.physical.stages, 1)}
    measured, shuffles = iter(run.metrics.by_shuffle), count(1)
    for stage in run.physical.stages:
        after = f", after {', '.join(str(numbers[each]) for each in stage.inputs)}" if stage.inputs else ""
        order = f", in order of {', '.join(key.column for key in stage.order)}" if stage.order else ""
        yield f"stage {numbers[stage.digest]} ({stage.kind}{after}{order})"
        yield from (f"  {_in_running_order(pipeline)}" for pipeline in stage.pipelines)
        if shuffle := stage.shuffle:
            kind = "MultiGroupBy" if len(shuffle.serves) > 1 else "shuffle"
            inputs, partitions = _counted(len(stage.pipelines), "input"), _counted(shuffle.partitions, "partition")
            serves = ", ".join(shuffle.serves)
            yield f"  shuffle {next(shuffles)}: {kind} of {inputs} on {shuffle} into {partitions}, for {serves}"
            for key in ran.hot_keys if (ran := next(measured, None)) else ():
                yield f"  hot key {key.key or '(not shown)'}: {key.rows:,} rows, {key.treatment}"
    yield from (f"{choice.origin}: {choice.chosen}, because {choice.reason}" for choice in run.metrics.choices)


def _in_running_order(operator: Operator) -> str:
    """Brackets hold the operators that are one Polars query."""
    inputs = list(map(_in_running_order, operator.inputs))
    below = f"({' + '.join(inputs)})" if len(inputs) > 1 else "".join(inputs)
    if isinstance(operator, Fused):
        return f"[{below}]"
    return below if isinstance(operator, Planned) else " > ".join(filter(None, [below, operator.tag.label]))
