"""Asset checks: skew, spill, each trap's share, and each `expect`.

All but the last judge the entries of the asset's page, so the page and its checks cannot disagree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import dagster as dg

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.ops import Op
from cascade_dagster.operators.rowwise import ExpectationError
from cascade_dagster.operators.write.traps import WARNING_SHARE
from cascade_dagster.orchestration.pages.markdown import code, prose
from cascade_dagster.orchestration.pages.metadata import Entries
from cascade_dagster.orchestration.specs import FlowSpecs
from cascade_dagster.orchestration.storages import StorageEvents
from cascade_dagster.reporting.loads import MIN_ROWS_FOR_SKEW
from cascade_dagster.reporting.metrics import Metrics

_PARTITION_ENTRY = "partition"
_FAILED_ROWS = "failed_rows"
_MIN_SPILL_SECONDS = 1
_JUDGED_FROM = {
    "skew_ratio_after": ("skew_rows", MIN_ROWS_FOR_SKEW),
    "spill_share": ("spill_seconds", _MIN_SPILL_SECONDS),
}
"""The figures that count only once another entry has reached some value."""


@dataclass(frozen=True)
class Thresholds:
    """Past these, a check warns. A check whose thresholds are all None is left out.

    `skew_ratio` is the largest reduce task over the mean, after hot keys are split; shuffles of under 10,000 rows
    are not judged. `spill_share` is the share of the tasks' time that spilling took; under a second is not judged.
    `spill_mib` limits the amount as well. `trap_share` is of any one stage's rows.
    """

    skew_ratio: float | None = 3.0
    spill_mib: float | None = None
    trap_share: float | None = WARNING_SHARE
    spill_share: float | None = 0.1

    def __post_init__(self) -> None:
        _check_threshold("skew_ratio", self.skew_ratio, math.inf)
        _check_threshold("spill_mib", self.spill_mib, math.inf)
        _check_threshold("trap_share", self.trap_share, 1)
        _check_threshold("spill_share", self.spill_share, 1)


def _check_threshold(name: str, value: object, maximum: float) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= maximum):
        raise CascadeError(f"the threshold {name} must be None, or a number from 0 to {maximum}, not {value!r}")


class Verdict(NamedTuple):
    """What a check found for one partition. It `is_error` where an expectation without a trap has failed."""

    passed: bool
    figures: Mapping[str, float]
    partition: str | None
    description: str | None = None
    is_error: bool = False

    @classmethod
    def of_error(cls, error: ExpectationError, partition: str | None) -> Verdict:
        figure = _FAILED_ROWS if error.is_counted else f"{_FAILED_ROWS}_at_least"
        return cls(False, {figure: error.rows}, partition, code(str(error)), is_error=True)

    def is_worse_than(self, other: Verdict) -> bool:
        return (not self.passed, *self.figures.values()) > (not other.passed, *other.figures.values())


@dataclass(frozen=True, eq=False)
class Check:
    """Passes while no figure is over its limit. A figure without a limit is only shown.

    `explained_by` is the page's entry that names the cause. `expectation` is the stage of a check that has one.
    """

    spec: dg.AssetCheckSpec
    limits: Mapping[str, float | None]
    explained_by: str | None = None
    expectation: n.Node | None = None

    def judge(self, entries: Mapping[str, Any], partition: str | None) -> Verdict:
        figures = {name: entries[name] for name in self.limits if name in entries}
        passed = True
        for name, value in figures.items():
            limit = self.limits[name]
            if limit is not None and value > limit and _is_judged(name, entries):
                passed = False
        explanation = entries.get(self.explained_by) if self.explained_by else None
        return Verdict(passed, figures, partition, explanation and prose(explanation))

    def judge_expectation(self, metrics: Metrics, partition: str | None) -> Verdict:
        assert self.expectation is not None
        meters = (meter for tag, meter in metrics.stages.items() if tag.origin == self.expectation.origin)
        return self.judge({_FAILED_ROWS: sum(meter.failed_rows + meter.warned_rows for meter in meters)}, partition)

    def result(self, verdict: Verdict) -> dg.AssetCheckResult:
        limits = {name: limit for name, limit in self.limits.items() if limit is not None}
        entries: Entries = dict(verdict.figures)
        for name, limit in limits.items():
            entries["limit" if len(limits) == 1 else f"{name}_limit"] = limit
        if verdict.partition:
            entries[_PARTITION_ENTRY] = verdict.partition
        return dg.AssetCheckResult(
            asset_key=self.spec.asset_key,
            check_name=self.spec.name,
            passed=verdict.passed,
            severity=dg.AssetCheckSeverity.ERROR if verdict.is_error else dg.AssetCheckSeverity.WARN,
            description=verdict.description,
            metadata=entries,
        )


def _is_judged(figure: str, entries: Mapping[str, Any]) -> bool:
    if figure not in _JUDGED_FROM:
        return True
    entry, minimum = _JUDGED_FROM[figure]
    return bool(entries.get(entry, minimum) >= minimum)


def checks_by_op(specs: FlowSpecs, thresholds: Thresholds) -> dict[Op, list[Check]]:
    times_used = Counter[tuple[dg.AssetKey, str]]()

    def spec(key: dg.AssetKey, name: str, description: str) -> dg.AssetCheckSpec:
        times_used[key, name] += 1
        unique_name = name if times_used[key, name] == 1 else f"{name}_{times_used[key, name]}"
        return dg.AssetCheckSpec(unique_name, asset=key, description=description)

    def of_shuffles(op: Op) -> Iterator[Check]:
        for output in op.outputs:
            if output.is_hand_off or not any(node.may_shuffle for node in specs.stages_of(output.name)):
                continue
            key, skew = specs.outputs[output.name].key, thresholds.skew_ratio
            if skew is not None:
                description = f"No reduce task gets over {skew:g} times the mean."
                yield Check(spec(key, "skew", description), {"skew_ratio_after": skew}, "skew")
            if description := _spill_limits_in_words(thresholds):
                limits = {"spill_share": thresholds.spill_share, "spill_mib": thresholds.spill_mib}
                yield Check(spec(key, "spill", description), limits, "spill")

    def of_traps(op: Op) -> Iterator[Check]:
        share = thresholds.trap_share
        if share is None:
            return
        for name in op.traps:
            description = f"No stage traps over {share:.1%}."
            yield Check(spec(specs.traps[name].key, "trap_share", description), {"trap_share": share}, "summary")

    def of_expectations(op: Op) -> Iterator[Check]:
        for node in op.nodes:
            if isinstance(node, n.Expect) and specs.flow.runs_level(node.level):
                key = _first_asset_after(specs, op, node)
                yield Check(spec(key, node.check_name, code(node.description)), {_FAILED_ROWS: 0}, expectation=node)

    return {op: [*of_shuffles(op), *of_traps(op), *of_expectations(op)] for op in specs.flow.ops}


def _spill_limits_in_words(thresholds: Thresholds) -> str:
    sentences = []
    if thresholds.spill_share is not None:
        sentences.append(f"Spilling takes at most {thresholds.spill_share:.0%} of the tasks' time, or under a second.")
    if thresholds.spill_mib is not None:
        sentences.append(f"At most {thresholds.spill_mib:g} MiB spill to disk.")
    return " ".join(sentences)


def _first_asset_after(specs: FlowSpecs, op: Op, node: n.Node) -> dg.AssetKey:
    stored = [output for output in (*op.outputs, *specs.flow.outputs) if not output.is_hand_off]
    downstream = [output for output in stored if node in inputs_first([output.node])]
    first = min(downstream, key=lambda output: specs.flow.nodes.index(output.node))
    return specs.outputs[first.name].key


def recorded_verdict(events: StorageEvents, check: Check, partition_key: str | None) -> Verdict | None:
    """Judges the page of the asset's last materialization."""
    record = events.last(check.spec.asset_key, partition_key)
    materialization = record and record.asset_materialization
    if materialization is None:
        return None
    entries = {name: entry.value for name, entry in materialization.metadata.items()}
    verdict = check.judge(entries, materialization.partition)
    return verdict if verdict.figures else None


def last_checked_partition(instance: dg.DagsterInstance, check: Check) -> str | None:
    record: Any = instance.get_latest_asset_check_evaluation_record(check.spec.key)
    entry = record and record.evaluation.metadata.get(_PARTITION_ENTRY)
    return entry.value if entry else None
