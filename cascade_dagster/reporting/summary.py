"""What led to an output, in a few sentences and figures. The asset's page and its checks both come from these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.sinks import RowChanges
from cascade_dagster.logical.descriptions import counted, in_a_series, in_seconds, the
from cascade_dagster.reporting.advice import Advice, advise
from cascade_dagster.reporting.loads import MIN_ROWS_FOR_SKEW, Spill, skew_in_words, spill_in_words
from cascade_dagster.reporting.metrics import HotKey, Metrics, ShuffleMetrics
from cascade_dagster.reporting.pipe_stages import PipeStage
from cascade_dagster.reporting.reports import OpReport, total_metrics


@dataclass(frozen=True)
class Summary:
    """Of the `reports` of some ops together."""

    reports: Sequence[OpReport]

    @cached_property
    def metrics(self) -> Metrics:
        """What this run did. Skew and spill come from the stages' loads instead, which outlast a run."""
        return total_metrics(self.reports)

    @cached_property
    def stages(self) -> list[PipeStage]:
        return [stage for report in self.reports for stage in report.stages.values()]

    @cached_property
    def advice(self) -> list[Advice]:
        return [advice for report in self.reports for advice in advise(report)]

    @property
    def shuffles(self) -> list[tuple[PipeStage, ShuffleMetrics]]:
        return [(stage, shuffle) for stage in self.stages for shuffle in stage.load.skew.shuffles]

    @property
    def hot_keys(self) -> list[tuple[PipeStage, HotKey]]:
        """The hottest comes first."""
        keys = ((stage, key) for stage in self.stages for key in stage.load.skew.hot_keys)
        return sorted(keys, key=lambda pair: -pair[1].rows)

    @cached_property
    def _most_skewed(self) -> PipeStage:
        return max(self.stages, key=lambda stage: stage.load.skew.severity)

    @property
    def worst_shuffle(self) -> ShuffleMetrics | None:
        return self._most_skewed.load.skew.worst_shuffle

    @property
    def skew_ratio(self) -> float:
        """The worst before any remedy. Small shuffles count only where there is no other."""
        shuffles = [shuffle for _, shuffle in self.shuffles]
        judged = [shuffle for shuffle in shuffles if shuffle.rows >= MIN_ROWS_FOR_SKEW]
        return max((shuffle.skew_ratio for shuffle in judged or shuffles), default=1.0)

    @property
    def skew_in_words(self) -> str:
        stage = self._most_skewed
        skew = stage.load.skew
        sentences = [skew_in_words(self._named(stage), skew)] if skew.shuffles else ["No shuffle."]
        if self.hot_keys and not (skew.shuffles and skew.hot_keys):
            hottest, _ = self.hot_keys[0]
            sentences.append(skew_in_words(self._named(hottest), hottest.load.skew))
        return " ".join(sentences)

    @cached_property
    def spill(self) -> Spill:
        spills = [stage.load.spill for stage in self.stages]
        return Spill(
            bytes=sum(spill.bytes for spill in spills),
            files=sum(spill.files for spill in spills),
            seconds=sum(spill.seconds for spill in spills),
        )

    @property
    def spill_share(self) -> float:
        """The share of the tasks' time that went into spilling."""
        seconds = sum(stage.load.seconds for stage in self.stages)
        return min(1.0, self.spill.seconds / seconds) if seconds else 0.0

    @property
    def spill_in_words(self) -> str:
        if not self.spill.bytes:
            return "No spill."
        worst = max(self.stages, key=lambda stage: stage.load.spill.bytes)
        # The keys of a shared shuffle are with the first of its stages.
        keys = (
            key
            for stage, key in self.hot_keys
            if stage is worst or (worst.shuffle and stage.op == worst.op and stage.origin in worst.shuffle.serves)
        )
        return spill_in_words(self._named(worst), worst.load.spill, self.spill, self.spill_share, next(keys, None))

    def in_words(self, rows: int | None, changes: RowChanges | None = None) -> str:
        """`rows` are all those of the output, if they are known."""
        lines = [
            self._work(rows, changes),
            self._slowest_stage(),
            f"{self.skew_in_words} {self.spill_in_words}",
            self._first_advice(),
        ]
        return "\n".join(filter(None, lines))

    def _named(self, stage: PipeStage) -> str:
        return f"{the(stage.origin)} (op {stage.op})" if len(self.reports) > 1 else the(stage.origin)

    def _work(self, rows: int | None, changes: RowChanges | None) -> str:
        metrics = self.metrics
        made = "Ran" if rows is None else counted(rows, "row")
        if changes:
            made = f"{_changes_in_words(changes)}{'' if rows is None else f', leaving {rows:,}'}. Ran"
        ops = f" and {len(self.reports)} ops" if len(self.reports) > 1 else ""
        reuse = f"{metrics.reused_share:.0%} of the work was reused" if metrics.reused_share else "Nothing was reused"
        read = counted(metrics.source_rows, "source row")
        return f"{made} in {in_seconds(metrics.seconds)}{ops}, reading {read}. {reuse}."

    def _slowest_stage(self) -> str | None:
        seconds = {stage: stage.seconds for stage in self.stages if stage.seconds}
        if not seconds:
            return None
        slowest = max(seconds, key=seconds.__getitem__)
        share = seconds[slowest] / sum(seconds.values())
        return f"The slowest stage was {self._named(slowest)}, with {share:.0%} of the tasks' time."

    def _first_advice(self) -> str:
        advice = self.advice
        if not advice:
            return "No advice."
        more = f" ({len(advice) - 1} more under advice)" if len(advice) > 1 else ""
        return f"Advice for {advice[0].stage}: {advice[0].remedy}{more}."


def _changes_in_words(changes: RowChanges) -> str:
    parts = [f"{counted(changes.rows_added, 'row')} added"]
    if changes.rows_updated is not None:
        parts.append(f"{changes.rows_updated:,} updated")
    return in_a_series([*parts, f"{changes.rows_removed:,} removed"])
