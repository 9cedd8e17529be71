"""Advice: what a flow's author could change, with the stage and the remedy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cascade_dagster.columns.frames import MIB
from cascade_dagster.logical.descriptions import counted, in_seconds
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.write.traps import trapped_shares
from cascade_dagster.reporting.loads import MIN_ROWS_FOR_SKEW, in_mib, when_measured
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.pipe_stages import PipeStage
from cascade_dagster.reporting.reports import OpReport

_MAX_TRAPPED_SHARE = 0.05
_MAX_FUNCTION_TIME_SHARE = 0.5
_MIN_FUNCTION_SECONDS = 0.2
_MAX_CLOSURE_BYTES = MIB
_MAX_BLOOM_PASS_SHARE = 0.9
_MAX_SKEW_RATIO = 1.5
_MAX_SKEW_RATIO_WITHOUT_HOT_KEYS = 3


@dataclass(frozen=True)
class Advice:
    """Something that a flow's author could change: the `stage`, the `problem` there, and its `remedy`."""

    stage: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.stage}: {self.problem}. {self.remedy}."


def advise(report: OpReport) -> list[Advice]:
    """Returns the advice for one op. A plan that has not run has only closures and forced strategies to go by."""
    advice = [advice for advisor in _ADVISORS for advice in advisor(report.metrics)]
    for advisor in (_skew, _spill):
        for stage in report.stages.values():
            advice += advisor(stage)
    return advice


def _traps_as_filters(metrics: Metrics) -> Iterator[Advice]:
    for stage, (trapped, rows) in trapped_shares(metrics.stages).items():
        if trapped > _MAX_TRAPPED_SHARE * rows:
            yield Advice(
                str(stage.origin),
                f"its trap takes {trapped / rows:.0%} of the rows, so the trap is working as a filter",
                "Filter or branch on the expected cases first, and keep the trap for surprises",
            )


def _slow_functions(metrics: Metrics) -> Iterator[Advice]:
    total = sum(meter.seconds for meter in metrics.stages.values())
    seconds_by_function = {tag: meter.seconds for tag, meter in metrics.meters_of(Role.FUNCTION).items()}
    seconds = sum(seconds_by_function.values())
    if seconds > max(_MAX_FUNCTION_TIME_SHARE * total, _MIN_FUNCTION_SECONDS):
        yield Advice(
            str(max(seconds_by_function, key=seconds_by_function.__getitem__).origin),
            f"row functions take {seconds / total:.0%} of the op's time, and this one the most",
            "Write it as a Polars expression, or with each_batch",
        )


def _classes_without_tokens(metrics: Metrics) -> Iterator[Advice]:
    for name, tally in metrics.classes.items():
        if tally.token is None:
            saved = max(0, tally.bytes - tally.values * tally.bytes_with_token)
            yield Advice(
                tally.stage,
                f"{name} is pickled with its class name, in {counted(tally.values, 'value')}",
                f"Give the class a token in a TokenRegistry, to save about {saved:,.0f} of {tally.bytes:,} bytes",
            )


def _large_closures(metrics: Metrics) -> Iterator[Advice]:
    for origin, size in metrics.function_bytes.items():
        if size > _MAX_CLOSURE_BYTES:
            yield Advice(
                str(origin),
                f"its function has a closure of {size / MIB:,.1f} MiB, which every worker holds outside the budget",
                "Use a KeySet or a join, or load the data in a setup_worker hook",
            )


def _forced_strategies(metrics: Metrics) -> Iterator[Advice]:
    for choice in metrics.choices:
        if choice.contradicts:
            problem = f"strategy={choice.contradicts!r} does not suit: {choice.chosen}, as {choice.reason}"
            yield Advice(str(choice.origin), problem, "Remove strategy=, and the planner will choose from the sizes")
    for stage, meter in metrics.meters_of(Role.BLOOM_FILTER).items():
        if meter.rows_out > _MAX_BLOOM_PASS_SHARE * meter.rows_in > 0:
            problem = f"its Bloom filter removed only {1 - meter.rows_out / meter.rows_in:.0%} of the rows"
            yield Advice(str(stage.origin), problem, "Most keys match, so strategy='cogroup' saves building it")


def _skew(stage: PipeStage) -> Iterator[Advice]:
    skew = stage.load.skew
    for shuffle in skew.shuffles:
        if not shuffle.hot_keys:
            if shuffle.rows >= MIN_ROWS_FOR_SKEW and shuffle.skew_ratio_after > _MAX_SKEW_RATIO_WITHOUT_HOT_KEYS:
                problem = f"one task gets {shuffle.skew_ratio_after:.1f} times the mean{when_measured(skew)}"
                yield Advice(str(stage.origin), problem, f"Its key, {shuffle.keys}, has few values; add a column to it")
            continue
        if shuffle.skew_ratio <= _MAX_SKEW_RATIO:
            continue
        hottest = shuffle.hot_keys[0]
        if hottest.treatment.startswith("split"):
            remedy = "Nothing is needed, unless the key is a placeholder: then filter it out early"
        else:
            remedy = (
                "One task must take it all. Filter the key out early, add a column to the key, or aggregate if "
                "that will do"
            )
        problem = f"{hottest.in_words} has {hottest.share:.0%} of the shuffle's rows ({hottest.treatment})"
        yield Advice(str(stage.origin), f"{problem}{when_measured(skew)}", remedy)


def _spill(stage: PipeStage) -> Iterator[Advice]:
    spill = stage.load.spill
    if spill.bytes:
        problem = (
            f"it spilled {in_mib(spill.bytes)} to disk, which took {in_seconds(spill.seconds)}{when_measured(spill)}"
        )
        yield Advice(str(stage.origin), problem, "Raise memory or spill_threshold, or drop columns before it")


_ADVISORS = (
    _traps_as_filters,
    _slow_functions,
    _classes_without_tokens,
    _large_closures,
    _forced_strategies,
)
