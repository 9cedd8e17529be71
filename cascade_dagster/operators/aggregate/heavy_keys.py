"""Counts the keys that dominate an aggregate's input. It absorbs them, so no shuffle would show them."""

from __future__ import annotations

import random
from collections import Counter
from functools import cache

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import is_flat
from cascade_dagster.columns.keys import Keys
from cascade_dagster.operators.aggregate.group_tables import GroupTable
from cascade_dagster.operators.pieces import key_text
from cascade_dagster.operators.tasks import Operator, Task

HEAVY_SHARE = 0.1
"""The share of the rows from which a key is reported."""
HEAVY_FROM_ROWS = 1000

_MIN_SAMPLED_SHARE = 0.6 * HEAVY_SHARE  # A sample may understate a key's share.
_MIN_TIMES_THE_MEAN = 4  # Among a few keys each has a large share, and none stands out.
_MAX_COUNTED_KEYS = 3
_MAX_ROWS_BETWEEN_SAMPLES = 1 << 21
_SAMPLE_ROWS = 256


def drawn(rows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Returns a sample of the rows, with replacement. It is seeded, so a run's result does not vary."""
    return rows[(_random_fractions(count).clone() * rows.height).cast(pl.UInt32)]


@cache
def _random_fractions(count: int) -> pl.Series:
    # With NumPy's generator, a process's first aggregate would wait for two more imports.
    generator = random.Random(0)
    return pl.Series(sorted(generator.random() for _ in range(count)))


def _min_heavy_rows(total: int, key_count: int) -> float:
    """A heavy key has a large share, and several times the mean of the other keys."""
    stands_out = _MIN_TIMES_THE_MEAN * total / (max(key_count - 1, 1) + _MIN_TIMES_THE_MEAN)
    return max(_MIN_SAMPLED_SHARE * total, stands_out)


class HeavyKeys:
    """Small samples suggest heavy keys, which are counted exactly from then on. The samples grow ever rarer."""

    def __init__(self, operator: Operator, keys: Keys) -> None:
        schema = operator.inputs[0].schema
        are_plain_columns = set(keys) <= schema.keys() and is_flat({key: schema[key] for key in keys})
        is_users_grouping = operator.tag.origin.kind in ("aggregate", "pivot", "unique")
        self._tag = operator.tag
        self._columns = list(keys) if are_plain_columns and is_users_grouping else []
        self._candidates: dict[str, pl.DataFrame] = {}
        self._counts = Counter[str]()
        self._seen_rows = 0
        self._next_sample_at = HEAVY_FROM_ROWS

    def see(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Counts a batch, and returns it as it is."""
        self._seen_rows += rows.height
        if self._columns and rows.height and self._seen_rows >= self._next_sample_at:
            self._next_sample_at = self._seen_rows + min(self._seen_rows, _MAX_ROWS_BETWEEN_SAMPLES)
            self._add_candidates(drawn(rows[self._columns], _SAMPLE_ROWS))
        for text, key in self._candidates.items():
            is_equal = [rows[value.name].eq_missing(value).to_numpy() for value in key]
            self._counts[text] += int(np.all(is_equal, 0).sum())
        return rows

    def see_table(self, table: GroupTable) -> None:
        """Counts the rows that a hash table has taken. It knows each key's count, so nothing is sampled."""
        if not self._columns:
            return
        counts = table.row_counts.copy()
        total = int(counts.sum())
        self._seen_rows += total
        is_heavy = counts >= _min_heavy_rows(total, len(table))
        if total >= HEAVY_FROM_ROWS and is_heavy.any():
            keys, counts = table.keys_where(is_heavy), counts[is_heavy]
            for position in np.argsort(-counts)[:_MAX_COUNTED_KEYS]:
                self._counts[key_text(keys.slice(position, 1))] += int(counts[position])

    def _add_candidates(self, sample: pl.DataFrame) -> None:
        _, first_rows, counts = np.unique(sample.hash_rows().to_numpy(), return_index=True, return_counts=True)
        for row in first_rows[counts >= _min_heavy_rows(sample.height, len(counts))]:
            if len(self._candidates) < _MAX_COUNTED_KEYS:
                key = sample[[int(row)]]
                self._candidates.setdefault(key_text(key), key)

    def report(self, task: Task) -> None:
        """Adds each candidate's rows to the task's report, and under None, all the rows."""
        if self._columns:
            columns = tuple(self._columns)
            task.report.heavy_rows.update({(self._tag, columns, text): rows for text, rows in self._counts.items()})
            task.report.heavy_rows[self._tag, columns, None] += self._seen_rows
