"""The build side of a join in the compiled hash table. Threads share one, since probing it changes nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl

from cascade_dagster.columns.keys import Keys
from cascade_dagster.kernels import buckets
from cascade_dagster.kernels.columns import Flags
from cascade_dagster.kernels.hash_table import ABSENT
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.kernels.native import RowNumbers

_MAX_PAIRS_AT_ONCE = 1 << 18
_MAX_PRESIZED_GROUPS = 1 << 24


class HashIndex:
    """Finds the build side's rows for the `probe_keys` of a probe side. Only if it `lists_pairs` can it be called."""

    def __init__(self, build_keys: pl.DataFrame, probe_keys: Keys, *, nulls_equal: bool, lists_pairs: bool) -> None:
        self._probe_keys = probe_keys
        self._nulls_equal = nulls_equal
        self._table = KeyTable(build_keys.dtypes, expected_groups=min(build_keys.height, _MAX_PRESIZED_GROUPS))
        groups = self._table.insert(build_keys.get_columns()).numbers
        # Groups are numbered in order of arrival, so where no key repeats, a group's number is its row's.
        self._groups = None if len(self._table) == build_keys.height else groups
        if lists_pairs and self._groups is not None:
            self._rows, self._starts = buckets.by_bucket(groups, len(self._table))

    def _groups_of(self, probe: pl.DataFrame) -> RowNumbers:
        keys = [probe.get_column(key) for key in self._probe_keys]
        return self._table.look_up(keys, nulls_equal=self._nulls_equal).numbers

    def __call__(self, probe: pl.DataFrame) -> Iterator[tuple[RowNumbers, RowNumbers]]:
        """Yields the probe side's and the build side's row numbers of the matching pairs, a bounded number at once."""
        groups = self._groups_of(probe)
        if self._groups is None:
            matches = groups != ABSENT
            if matches.all():
                yield np.arange(len(groups), dtype=np.uint32), groups
            else:
                matching = np.flatnonzero(matches)
                yield matching.astype(np.uint32), groups.take(matching)
            return
        cursor = np.zeros(2, np.int64)
        while cursor[0] < len(groups):
            probe_rows, build_rows = np.empty((2, _MAX_PAIRS_AT_ONCE), np.uint32)
            count = buckets.list_pairs(groups, self._rows, self._starts, cursor, probe_rows, build_rows)
            yield probe_rows[:count], build_rows[:count]

    def mark_matches(self, probe: pl.DataFrame, probe_matched: Flags | None, build_matched: Flags | None) -> None:
        """Sets the flags of the rows that are in any pair, without listing the pairs."""
        groups = self._groups_of(probe)
        if probe_matched is not None:
            probe_matched |= groups != ABSENT
        if build_matched is not None:
            is_matched = np.zeros(len(self._table) + 1, bool)  # The last flag takes all that are absent.
            is_matched[np.minimum(groups, len(self._table))] = True
            build_matched |= is_matched[:-1] if self._groups is None else is_matched.take(self._groups)
