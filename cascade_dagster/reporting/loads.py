"""Skew and spill, stage by stage. A stage whose rows are reused keeps what was measured when they were made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cascade_dagster.columns.frames import MIB
from cascade_dagster.logical.descriptions import counted, in_seconds
from cascade_dagster.reporting.metrics import HotKey, ShuffleMetrics

MIN_ROWS_FOR_SKEW = 10_000
"""A smaller shuffle is over too soon for its skew to matter."""


@dataclass(frozen=True)
class Skew:
    """How a stage's rows fell to its tasks. If it `is_earlier`, an earlier run measured this."""

    shuffles: Sequence[ShuffleMetrics] = ()
    absorbed_keys: Sequence[HotKey] = ()
    is_earlier: bool = False

    @property
    def worst_shuffle(self) -> ShuffleMetrics | None:
        return max(self.shuffles, key=_severity, default=None)

    @property
    def hot_keys(self) -> list[HotKey]:
        """The hottest comes first."""
        keys = [*(key for shuffle in self.shuffles for key in shuffle.hot_keys), *self.absorbed_keys]
        return sorted(keys, key=lambda key: -key.rows)

    @property
    def severity(self) -> tuple[tuple[bool, float, float], int]:
        worst = self.worst_shuffle
        return _severity(worst) if worst else (False, 0, 0), sum(key.rows for key in self.hot_keys)

    def without_key_values(self) -> Skew:
        def hidden(keys: Sequence[HotKey]) -> list[HotKey]:
            return [replace(key, key=None) for key in keys]

        shuffles = [replace(shuffle, hot_keys=hidden(shuffle.hot_keys)) for shuffle in self.shuffles]
        return replace(self, shuffles=shuffles, absorbed_keys=hidden(self.absorbed_keys))


def _severity(shuffle: ShuffleMetrics) -> tuple[bool, float, float]:
    return shuffle.rows >= MIN_ROWS_FOR_SKEW, shuffle.skew_ratio_after, shuffle.skew_ratio


@dataclass(frozen=True)
class Spill:
    """What a stage wrote to disk, and the `seconds` that writing it and reading it back took."""

    bytes: int = 0
    files: int = 0
    seconds: float = 0
    is_earlier: bool = False


@dataclass(frozen=True)
class Load:
    """What it took to make a stage's rows. `seconds` is the time of all its tasks together."""

    seconds: float = 0
    skew: Skew = Skew()
    spill: Spill = Spill()

    def with_earlier(self, earlier: Load) -> Load:
        """Returns the load of a stage that reused some or all of an earlier run's rows. The worse run counts."""
        skew, spill = self.skew, self.spill
        if earlier.skew.severity > skew.severity:
            skew = replace(earlier.skew, is_earlier=True)
        if earlier.spill.bytes > spill.bytes:
            spill = replace(earlier.spill, is_earlier=True)
        return Load(max(self.seconds, earlier.seconds), skew, spill)


def when_measured(figures: Skew | Spill) -> str:
    return ", when its reused rows were made" if figures.is_earlier else ""


def skew_in_words(stage: str, skew: Skew) -> str:
    """Returns a sentence on a stage that has a shuffle or a hot key."""
    shuffle = skew.worst_shuffle
    if shuffle is None:
        hottest = skew.hot_keys[0]
        return f"In {stage}{when_measured(skew)}, {hottest.with_share} ({hottest.treatment})."
    words = f"Skew {shuffle.skew_ratio_after:.2f}"
    if round(shuffle.skew_ratio_after, 2) < round(shuffle.skew_ratio, 2):
        words += f" ({shuffle.skew_ratio:.2f} before splitting)"
    words += f" in {stage}, on {shuffle.keys}{when_measured(skew)}"
    if skew.hot_keys:
        words += f"; {skew.hot_keys[0].with_share}"
    if shuffle.rows < MIN_ROWS_FOR_SKEW:
        words += f"; a shuffle of {counted(shuffle.rows, 'row')} is too small to judge"
    return f"{words}."


def spill_in_words(stage: str, worst: Spill, total: Spill, share_of_time: float, key: HotKey | None) -> str:
    """Returns a sentence on all that spilled. The `stage` is the one that spilled most, and `key` its hottest."""
    where = f"in {stage}" if worst.bytes == total.bytes else f"most of all in {stage}"
    cause = f"; {key.with_share}" if key else ""
    return (
        f"Spilled {in_mib(total.bytes)}, {where}{when_measured(worst)}{cause}. "
        f"Spilling took {in_seconds(total.seconds)}, or {share_of_time:.0%} of the tasks' time."
    )


def in_mib(size: float) -> str:
    return f"{size / MIB:,.1f} MiB" if size >= MIB / 10 else "under 0.1 MiB"
