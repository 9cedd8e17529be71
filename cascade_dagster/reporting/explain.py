"""A plan as text, and as a Graphviz drawing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from cascade_dagster.driver.execution import OpRun
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.ops import Op
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.advice import Advice, advise

_LONGEST_DETAIL = 60


@dataclass(frozen=True)
class Plan:
    """How a flow's ops run: by estimates from `engine.plan`, or as they did from a run's `.plan`."""

    flow: Flow
    runs: Mapping[Op, OpRun]

    @property
    def shuffles(self) -> int:
        return sum(run.metrics.shuffles for run in self.runs.values())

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


def stage_detail(node: n.Node) -> list[str]:
    """What tells the stage from others of its kind. Never its literals or data."""
    match node:
        case n.ExternalSource():
            detail = ", ".join(node.source.paths)
        case n.AssetSource():
            detail = "/".join(node.key)
        case n.Join():
            detail = f"{node.how} on {', '.join(node.keys[0])}" if node.keys[0] else "cross"
        case n.Joining():
            detail = f"on {', '.join(node.keys[0])}"
        case n.PythonStage():
            detail = getattr(node.function, "__name__", type(node.function).__name__)
            detail += f" by {', '.join(node.keys[0])}" if isinstance(node, n.Buffer) else ""
        case n.Grouping():
            detail = f"by {', '.join(node.keys)}" if node.keys else ""
        case n.Membership():
            detail = f"{', '.join(node.keys)} among {node.key_set or 'a pipe'}".strip()
        case n.Sort():
            detail = f"by {', '.join(key.column for key in node.order)}"
        case n.Conditional():
            detail = f"on {', '.join(sorted(node.condition.reads))}"
        case n.Label():
            detail = node.name
        case _:
            detail = ""
    return [detail if len(detail) <= _LONGEST_DETAIL else f"...{detail[-_LONGEST_DETAIL:]}"] if detail else []


def _describe(run: OpRun) -> Iterator[str]:
    yield f"writes: {', '.join([*(o.name for o in run.bound.outputs), *(f'trap {name}' for name in run.bound.traps)])}"
    yield f"rules fired: {', '.join(run.bound.rules_fired) or 'none'}"
    for shuffle in run.metrics.by_shuffle:
        inputs, partitions = _counted(shuffle.inputs, "input"), _counted(len(shuffle.partition_rows), "partition")
        kind = "MultiGroupBy" if len(shuffle.stages) > 1 else "shuffle"
        stages = ", ".join(shuffle.stages)
        yield f"shuffle {shuffle.number}: {kind} of {inputs} on {shuffle.keys} into {partitions}, for {stages}"
        yield from (
            f"  hot key {key.key or '(not shown)'}: {key.rows:,} rows, {key.treatment}" for key in shuffle.hot_keys
        )
    for number, phase in enumerate(run.phases, 1):
        yield f"phase {number}: " + phase.replace("\n", "\n" + " " * len(f"phase {number}: "))
    yield from (f"{choice.origin}: {choice.chosen}, because {choice.reason}" for choice in run.metrics.choices)
