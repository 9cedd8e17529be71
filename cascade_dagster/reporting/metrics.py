"""What a run measured, for each op, stage, task, shuffle and partition."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cascade_dagster.common.errors import Origin
from cascade_dagster.logical.descriptions import counted, listed
from cascade_dagster.operators.aggregate.heavy_keys import HEAVY_FROM_ROWS, HEAVY_SHARE
from cascade_dagster.operators.meters import KEY_SET, ClassTally, Meter, Role, Tag, TaskReport
from cascade_dagster.operators.pieces import NAMED_FROM_ROWS
from cascade_dagster.physical.stages import Choice


def _max_over_mean(values: Sequence[int]) -> float:
    return max(values) * len(values) / sum(values) if sum(values) else 1.0


@dataclass(frozen=True)
class HotKey:
    """`key` is None where it may not be shown. `rows` counts from the batch in which it was found heavy."""

    key: str | None
    rows: int
    share: float
    treatment: str
    columns: str

    @classmethod
    def of(cls, key: str, columns: str, rows: int, among: int, treatment: str, *, show_keys: bool) -> HotKey:
        return cls(key if show_keys and rows >= NAMED_FROM_ROWS else None, rows, rows / among, treatment, columns)

    @property
    def in_words(self) -> str:
        return f"{'one hot key' if self.key is None else f'the hot key {self.key}'} of {self.columns}"

    @property
    def is_replicated(self) -> bool:
        return self.treatment.endswith("replicated")

    @property
    def with_share(self) -> str:
        return f"{self.in_words} had {self.share:.0%} of the rows"


def _absorbed_keys(report: TaskReport, *, show_keys: bool) -> Iterator[tuple[Tag, HotKey]]:
    """Yields the hot keys that never reached a shuffle. The report counts all of a stage's rows under None."""
    for (tag, columns, key), rows in report.heavy_rows.most_common():
        all_rows = report.heavy_rows[tag, columns, None]
        if key is not None and rows >= max(HEAVY_FROM_ROWS, HEAVY_SHARE * all_rows):
            treatment = "absorbed by partial aggregation"
            yield tag, HotKey.of(key, listed(columns), rows, all_rows, treatment, show_keys=show_keys)


@dataclass(frozen=True)
class ReuseNote:
    """What the incremental plan decided for one result. Both `engine.plan` and the asset page show these.

    `seconds` is the time that its reused parts once took. `why` is the reason that any of it runs, or None.
    """

    origin: Origin
    seconds: float
    why: str | None
    is_partial: bool = False
    function_rows: float | None = None
    """In a plan that has not run: for about how many rows the stage's function would be called."""
    calls: int | None = None
    """In a plan that has not run: how many calls the stage's function needs, where that can be known."""
    is_worst_case: bool = False
    """In a plan that has not run: whether rows that an earlier op has yet to make decide how much of it runs."""

    def in_words(self, *, is_resumed: bool) -> str:
        if self.why is None:
            return f"{self.origin}: reused"
        ran = "ran any tasks that had not finished" if is_resumed else "ran whole"
        return f"{self.origin}: {'partly reused, and partly ran' if self.is_partial else ran}: {self.why}"

    def as_forecast(self) -> str:
        if self.why is None:
            return f"{self.origin}: will be reused"
        whole = "may run whole" if self.is_worst_case else "will run whole"
        runs = "will be partly reused, and partly run" if self.is_partial else whole
        if self.calls is not None:
            runs += f", with {counted(self.calls, 'call')}"
        elif self.function_rows is not None:
            runs += f", for about {counted(round(self.function_rows), 'row')}"
        return f"{self.origin}: {runs}: {self.why}"


@dataclass(frozen=True)
class TaskMetrics:
    stage: str
    number: int
    rows_in: int
    seconds: float
    attempts: int


@dataclass
class ShuffleMetrics:
    """`partition_rows` are as the keys fell, and `task_rows` as the reduce tasks read them after any remedy."""

    number: int
    tag: Tag
    """The tag of the operator which wrote its first input."""
    keys: str
    inputs: int
    stages: list[str]
    partition_rows: list[int]
    partition_bytes: list[int]
    hot_keys: list[HotKey] = field(default_factory=list)
    task_rows: list[int] = field(default_factory=list)
    task_seconds: list[float] = field(default_factory=list)
    spill_bytes: int = 0
    peak_memory_bytes: int = 0

    @property
    def origin(self) -> Origin:
        return self.tag.origin

    @property
    def rows(self) -> int:
        return sum(self.partition_rows)

    @property
    def bytes(self) -> int:
        return sum(self.partition_bytes)

    @property
    def skew_ratio(self) -> float:
        return _max_over_mean(self.partition_rows)

    @property
    def skew_ratio_after(self) -> float:
        return _max_over_mean(self.task_rows)

    @property
    def straggler_ratio(self) -> float:
        return max(self.task_seconds) / statistics.median(self.task_seconds) if self.task_seconds else 1.0


@dataclass
class Metrics(Mapping[str, Any]):
    """The figures of an op or a run. Its totals are attributes, and also a mapping: `dict(metrics)` lists them.

    `seconds`, `source_rows`, `skipped_rows`, `peak_memory_bytes`, `key_set_loads` and `counters` are among them.
    `stages`, `tasks`, `by_shuffle` and `classes` have the details.
    """

    stages: dict[Tag, Meter] = field(default_factory=dict)
    tasks: list[TaskMetrics] = field(default_factory=list)
    by_shuffle: list[ShuffleMetrics] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    absorbed_keys: list[tuple[Tag, HotKey]] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)
    classes: dict[str, ClassTally] = field(default_factory=dict)
    trapped: Counter[str] = field(default_factory=Counter)
    function_bytes: dict[Origin, int] = field(default_factory=dict)
    key_set_loads: int = 0
    cache_fetches: int = 0
    skipped_rows: int = 0
    peak_memory_bytes: int = 0
    seconds: float = 0
    source_rows: int = 0
    reuse: list[ReuseNote] = field(default_factory=list)
    resumed_tasks: int = 0
    resumed_seconds: float = 0

    TOTALS = (
        *("shuffles", "shuffle_rows", "shuffle_bytes", "skew_ratio", "skew_ratio_after", "straggler_ratio"),
        *("spill_rows", "spill_bytes", "spill_files", "peak_memory_bytes", "trapped_rows", "skipped_rows"),
        *("key_set_loads", "bloom_removed_rows", "bloom_false_positives", "retries", "seconds", "counters", "hot_keys"),
        *("cache_fetches", "source_rows", "reused_share", "resumed_tasks"),
    )

    @classmethod
    def of(
        cls,
        report: TaskReport,
        tasks: list[TaskMetrics],
        shuffles: list[ShuffleMetrics],
        choices: Sequence[Choice],
        *,
        show_keys: bool,
    ) -> Metrics:
        # A set that a join reads is loaded too.
        read_sets = {
            tag.role for tag, meter in report.meters.items() if tag.role.startswith(KEY_SET) and meter.rows_out
        }
        return cls(
            absorbed_keys=list(_absorbed_keys(report, show_keys=show_keys)),
            stages=dict(sorted(report.meters.items(), key=lambda item: item[0].number)),
            tasks=tasks,
            by_shuffle=shuffles,
            choices=list(choices),
            counters=report.counters,
            classes=report.classes,
            key_set_loads=max(report.key_set_loads, len(read_sets)),
            cache_fetches=report.cache_fetches,
            peak_memory_bytes=sum(report.memory_growth.values()),
        )

    def __getitem__(self, name: str) -> Any:
        if name not in self.TOTALS:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.TOTALS)

    def __len__(self) -> int:
        return len(self.TOTALS)

    def __repr__(self) -> str:
        return f"Metrics({dict(self)})"

    def add(self, op: Metrics) -> None:
        """Adds the figures of a further op."""
        self.stages |= op.stages
        self.function_bytes |= op.function_bytes
        self.tasks += op.tasks
        self.by_shuffle += op.by_shuffle
        self.choices += op.choices
        self.absorbed_keys += op.absorbed_keys
        self.counters.update(op.counters)
        self.trapped.update(op.trapped)
        for name, tally in op.classes.items():
            self.classes[name] = tally.plus(self.classes.get(name))
        self.key_set_loads += op.key_set_loads
        self.cache_fetches += op.cache_fetches
        self.skipped_rows += op.skipped_rows
        self.peak_memory_bytes = max(self.peak_memory_bytes, op.peak_memory_bytes)
        self.seconds += op.seconds
        self.source_rows += op.source_rows
        self.reuse += op.reuse
        self.resumed_tasks += op.resumed_tasks
        self.resumed_seconds += op.resumed_seconds

    @property
    def reused_share(self) -> float:
        """The share of the work that was reused, by the time that its tasks took when they ran."""
        saved = self.resumed_seconds + sum(note.seconds for note in self.reuse)
        return saved / (saved + sum(task.seconds for task in self.tasks)) if saved else 0.0

    def reuse_in_words(self) -> list[str]:
        if not (self.reuse or self.resumed_tasks):
            return []
        resumed = (
            [f"{counted(self.resumed_tasks, 'task')} had finished in an earlier run"] if self.resumed_tasks else []
        )
        results = dict.fromkeys(note.in_words(is_resumed=bool(resumed)) for note in self.reuse)
        return [f"reused {self.reused_share:.0%} of the work", *resumed, *results]

    def meters_of(self, role: Role) -> dict[Tag, Meter]:
        return {tag: meter for tag, meter in self.stages.items() if tag.role == role}

    @property
    def shuffles(self) -> int:
        """The number of shuffles. One with several inputs counts once."""
        return len(self.by_shuffle)

    @property
    def shuffle_rows(self) -> int:
        """The rows that all shuffles wrote."""
        return sum(shuffle.rows for shuffle in self.by_shuffle)

    @property
    def shuffle_bytes(self) -> int:
        """The bytes that all shuffles wrote, before compression."""
        return sum(shuffle.bytes for shuffle in self.by_shuffle)

    @property
    def skew_ratio(self) -> float:
        """The largest partition over the mean, before any remedy, in the worst shuffle."""
        return max((shuffle.skew_ratio for shuffle in self.by_shuffle), default=1.0)

    @property
    def skew_ratio_after(self) -> float:
        """The largest reduce task over the mean."""
        return max((shuffle.skew_ratio_after for shuffle in self.by_shuffle), default=1.0)

    @property
    def straggler_ratio(self) -> float:
        """The slowest reduce task over the median."""
        return max((shuffle.straggler_ratio for shuffle in self.by_shuffle), default=1.0)

    @property
    def hot_keys(self) -> list[HotKey]:
        """The hot keys, each with its `key`, `columns`, `rows`, `share` and `treatment`."""
        shuffled = (key for shuffle in self.by_shuffle for key in shuffle.hot_keys)
        return [*shuffled, *(key for _, key in self.absorbed_keys)]

    @property
    def spill_rows(self) -> int:
        """The rows that went to disk because they did not fit."""
        return sum(meter.spill_rows for meter in self.stages.values())

    @property
    def spill_bytes(self) -> int:
        """The size of the spilled rows."""
        return sum(meter.spill_bytes for meter in self.stages.values())

    @property
    def spill_files(self) -> int:
        """The number of files that hold the spilled rows."""
        return sum(meter.spill_files for meter in self.stages.values())

    @property
    def trapped_rows(self) -> int:
        """The rows in all traps."""
        return sum(self.trapped.values())

    @property
    def retries(self) -> int:
        """How often a task was run again because its worker was lost."""
        return sum(task.attempts - 1 for task in self.tasks)

    @property
    def bloom_removed_rows(self) -> int:
        """The rows that Bloom filters kept from a shuffle."""
        return sum(meter.rows_in - meter.rows_out for meter in self.meters_of(Role.BLOOM_FILTER).values())

    @property
    def bloom_false_positives(self) -> int:
        """Rows that a Bloom filter tested and passed, and that then matched nothing."""
        passed = sum(meter.rows_out for meter in self.meters_of(Role.BLOOM_FILTER).values())
        untested = sum(meter.switched_off for meter in self.stages.values())
        matched = sum(meter.matched_rows for meter in self.meters_of(Role.CO_GROUP).values())
        return max(0, passed - untested - matched)
