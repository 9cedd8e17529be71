"""The build side of a join in a compiled table. Threads share one, since probing it changes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from cascade_dagster.columns.keys import Keys
from cascade_dagster.kernels import buckets
from cascade_dagster.kernels.columns import Flags
from cascade_dagster.kernels.direct_table import DirectTable, KeyBitmap
from cascade_dagster.kernels.hash_table import ABSENT
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.kernels.native import RowNumbers

_MAX_PAIRS_AT_ONCE = 1 << 18
_MAX_PRESIZED_GROUPS = 1 << 24


class HashIndex:
    """Finds the build side's rows for some `probe_keys`. Unless it `needs_rows`, it tells only which keys it has."""

    def __init__(self, build_keys: pl.DataFrame, probe_keys: Keys, *, nulls_equal: bool, needs_rows: bool) -> None:
        self._probe_keys = probe_keys
        self._nulls_equal = nulls_equal
        has_null_key = nulls_equal and build_keys.to_series().has_nulls()
        self._bitmap = None if has_null_key else KeyBitmap.of(build_keys)
        if self._bitmap and not needs_rows:
            return
        direct, expected_groups = DirectTable.suited_to(build_keys), min(build_keys.height, _MAX_PRESIZED_GROUPS)
        self._table = KeyTable(build_keys.dtypes, expected_groups=expected_groups) if direct is None else direct
        groups = self._table.insert(build_keys.get_columns()).numbers
        # Groups are numbered in order of arrival, so where no key repeats, a group's number is its row's.
        self._groups = None if len(self._table) == build_keys.height else groups
        if needs_rows and self._groups is not None:
            self._rows, self._starts = buckets.by_bucket(groups, len(self._table))

    def _groups_of(self, probe: pl.DataFrame) -> RowNumbers:
        keys = [probe.get_column(key) for key in self._probe_keys]
        return self._table.look_up(keys, nulls_equal=self._nulls_equal).numbers

    def contains(self, keys: Sequence[pl.Series]) -> Flags:
        if self._bitmap:
            return self._bitmap.contains(keys[0])
        is_present: Flags = self._table.look_up(keys, nulls_equal=self._nulls_equal).numbers != ABSENT
        return is_present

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
        if probe_matched is not None:
            probe_matched |= self.contains([probe.get_column(key) for key in self._probe_keys])
        if build_matched is not None:
            groups = self._groups_of(probe)
            is_matched = np.zeros(len(self._table) + 1, bool)  # The last flag takes all that are absent.
            is_matched[np.minimum(groups, len(self._table))] = True
            build_matched |= is_matched[:-1] if self._groups is None else is_matched.take(self._groups)
