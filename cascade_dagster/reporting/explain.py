"""A flow's plan, and its text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from cascade_dagster.common.hidden import shown
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical.descriptions import counted
from cascade_dagster.logical.ops import Op
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting import dot, drawing
from cascade_dagster.reporting.advice import Advice, advise
from cascade_dagster.reporting.op_plans import OpPlan
from cascade_dagster.reporting.reports import OpReport


@dataclass(frozen=True)
class Plan:
    """How a flow's ops run: by estimates from `engine.plan`, or as they did from a run's `.plan`.

    Print it for text. In a notebook it draws itself.
    """

    flow: Flow
    runs: Mapping[Op, OpPlan]

    @property
    def shuffles(self) -> int:
        """The number of shuffles in all its ops."""
        return sum(len(plan.shuffles) for run in self.runs.values() for plan in run.physical)

    @property
    def source_rows(self) -> int:
        """The rows that the run reads from its sources and from the flow's own stored outputs.

        Before a run it is exact where footers tell, as Parquet's do, and otherwise an estimate.
        """
        return sum(run.metrics.source_rows for run in self.runs.values())

    @property
    def calls(self) -> int | None:
        """Before a run: the calls that functions marked for reuse need, where that is known. None if it is nowhere."""
        known = [note.calls for run in self.runs.values() for note in run.metrics.reuse if note.calls is not None]
        return sum(known) if known else None

    @property
    def advice(self) -> list[Advice]:
        """What the flow's author could change."""
        return [advice for report in self._reports for advice in advise(report)]

    @cached_property
    def _reports(self) -> list[OpReport]:
        return list(map(OpReport.of, self.runs.values()))

    def __str__(self) -> str:
        return plan_text(self.flow.name, self._reports, self.shuffles)

    __repr__ = __str__

    def to_svg(self) -> str:
        """A drawing: each pipe stage with its line, and after a run with its rows and time."""
        return drawing.draw(self._reports)

    _repr_svg_ = to_svg

    def to_dot(self) -> str:
        """Graphviz source: the stages as written, within their ops and sub-assemblies, with the planner's choices."""
        return dot.to_dot(self.flow, (choice for run in self.runs.values() for choice in run.metrics.choices))


def plan_text(flow_name: str, reports: Sequence[OpReport], shuffles: int) -> str:
    lines = [f"Flow {flow_name}: {counted(len(reports), 'op')}, {counted(shuffles, 'shuffle')}"]
    told = set[str]()  # Ops that were optimized together have the same decisions to tell.
    for report in reports:
        untold = {decision.words: decision.switch for decision in report.decisions if decision.words not in told}
        decisions = [f"{words} ({switch})" if switch else words for words, switch in untold.items()]
        lines += [
            "",
            f"Op {report.name}",
            indent("\n".join([*_outcome(report), *decisions, *report.physical_lines]), "  "),
        ]
        told.update(untold)
    advice = [f"  {advice}" for report in reports for advice in advise(report)]
    if advice:
        lines += ["", "Advice", *advice]
    return shown("\n".join(lines))


def _outcome(report: OpReport) -> list[str]:
    metrics, lines = report.metrics, [f"writes: {', '.join(report.writes)}"]
    if report.has_run:
        return [*lines, *metrics.reuse_in_words()]
    forecasts = dict.fromkeys(result.as_forecast() for result in metrics.reuse)
    return [*lines, f"will read {counted(metrics.source_rows, 'source row')}", *forecasts]
