"""What a task measured. Only a winning attempt's report counts."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.shuffle.blocks import Blocks

KEY_SET = "read key set"
"""The role of the operator that reads a key set is this, followed by the set's name."""


class Role(StrEnum):
    """The roles that other code asks for. The first five have figures that are also totals of a run."""

    FUNCTION = "function"
    KEY_SET_FILTER = "key set filter"
    PUSHED_DOWN_FILTER = "keys passed down"
    BLOOM_FILTER = "Bloom filter"
    CO_GROUP = "cogroup"
    COLUMNS = "columns"
    CONVERT = "convert"
    GATHER = "gather"
    CACHE = "cache"
    STORE = "store"
    READ_CACHED = "read cached"
    READ_STORED = "read stored"
    READ_SHUFFLE = "read shuffle"
    WITH_KEYS = "rows with keys"
    WITH_NULL_KEYS = "rows with null keys"


@dataclass(frozen=True)
class Tag:
    """Names an operator in metrics and errors: the pipe stage that it serves, and its `role` there."""

    op: str
    query: int
    position: tuple[int, int]
    """The place of its logical node in the query, and its own among that node's operators.

    So a choice that changes one node's operators leaves the tags of all others as they were.
    """
    origin: Origin
    role: str

    @classmethod
    def of_earlier_run(cls, origin: Origin, role: str) -> Tag:
        return cls("", 0, (0, 0), origin, role)

    @property
    def number(self) -> tuple[int, int, int]:
        """Orders the operators of one op."""
        return self.query, *self.position

    @property
    def label(self) -> str:
        return self.origin.label if self.role == self.origin.kind else f"{self.origin.label}: {self.role}"

    def but(self, role: str) -> Tag:
        return replace(self, role=role)


@dataclass
class Meter:
    """One operator's figures. `seconds` leaves out the time spent in its inputs."""

    rows_in: int = 0
    rows_out: int = 0
    seconds: float = 0
    failed_rows: int = 0
    warned_rows: int = 0
    """The rows that failed an `expect` with `warn=True`, and went on."""
    spill_rows: int = 0
    spill_bytes: int = 0
    spill_files: int = 0
    spill_seconds: float = 0
    groups: int = 0
    loads: int = 0
    matched_rows: int = 0
    switched_off: int = 0
    bypassed_rows: int = 0
    """The rows that never reached it, because the scan dropped them for a later filter or join."""

    def only_rows(self) -> Meter:
        """Returns the figures that follow from the rows alone, and not from how they were computed."""
        return Meter(
            rows_in=self.rows_in,
            rows_out=self.rows_out,
            failed_rows=self.failed_rows,
            warned_rows=self.warned_rows,
            groups=self.groups,
        )

    def add(self, other: Meter) -> None:
        for figure in fields(self):
            setattr(self, figure.name, getattr(self, figure.name) + getattr(other, figure.name))


@dataclass
class ClassTally:
    """The objects of one class that functions gave, and their encoded bytes."""

    token: int | None
    stage: str
    values: int = 0
    bytes: int = 0
    bytes_with_token: float = 0
    """For a class without a token, an estimate of the bytes that each value would take with one."""

    def plus(self, other: ClassTally | None) -> ClassTally:
        return replace(self, values=self.values + other.values, bytes=self.bytes + other.bytes) if other else self


@dataclass(frozen=True)
class Sampled:
    """A pipeline `made` this much from `rows_read` of its source. A sample of its `keys` comes as an Arrow stream."""

    rows_read: int
    made: Size
    keys: bytes


@dataclass
class TaskReport:
    meters: defaultdict[Tag, Meter] = field(default_factory=lambda: defaultdict(Meter))
    counters: Counter[str] = field(default_factory=Counter)
    classes: dict[str, ClassTally] = field(default_factory=dict)
    shuffle_rows_read: Counter[int] = field(default_factory=Counter)
    key_set_loads: int = 0
    cache_fetches: int = 0
    shuffle_rows_copied: Counter[int] = field(default_factory=Counter)
    trapped: list[tuple[str, Blocks]] = field(default_factory=list)
    memory_growth: dict[str, int] = field(default_factory=dict)
    seconds: float = 0
    blocks: Blocks = field(default_factory=Blocks)
    heavy: dict[int, pl.DataFrame] = field(default_factory=dict)
    """The keys that a map set apart, by their hashes."""
    heavy_rows: Counter[tuple[Tag, Keys, str | None]] = field(default_factory=Counter)
    """The rows of each key that an aggregate found heavy, by the key's text, and under None, those of all its keys."""
    records: list[Any] = field(default_factory=list)
    """What a sink's writer gave."""
    sampled: Sampled | None = None
    events: list[Blocks] = field(default_factory=list)
    """What each of a buffer's keys added to counters and to its trap."""

    def add_earlier(self, earlier: TaskReport) -> None:
        """Adds an earlier run's report, whose operators are matched to this one's by their pipe stage and role."""
        tags = {(tag.origin, tag.role): tag for tag in self.meters}
        meters = defaultdict[Tag, Meter](Meter)
        for tag, meter in earlier.meters.items():
            meters[tags.get((tag.origin, tag.role), tag)] = meter
        self.add(replace(earlier, meters=meters))

    def add(self, other: TaskReport) -> None:
        for tag, meter in other.meters.items():
            self.meters[tag].add(meter)
        self.counters.update(other.counters)
        self.heavy_rows.update(other.heavy_rows)
        self.shuffle_rows_read.update(other.shuffle_rows_read)
        self.shuffle_rows_copied.update(other.shuffle_rows_copied)
        for name, tally in other.classes.items():
            self.classes[name] = tally.plus(self.classes.get(name))
        for process, growth in other.memory_growth.items():
            self.memory_growth[process] = max(growth, self.memory_growth.get(process, 0))
        self.key_set_loads += other.key_set_loads
        self.cache_fetches += other.cache_fetches
        self.trapped += other.trapped
