"""Brings each group's rows together and into order with the compiled kernels, at a fraction of a sort's cost."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Keys, Order
from cascade_dagster.kernels import buckets, lanes, sorting
from cascade_dagster.kernels.columns import Lane, can_read, in_chunks, sort_lane
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.kernels.native import Integers, RowNumbers


def can_cluster(schema: Schema, keys: Keys, order: Order) -> bool:
    has_lanes = (sort_lane(0, schema[key.column], descending=False, nulls_last=False) for key in order)
    return all(can_read(schema[key]) for key in keys) and all(has_lanes)


class Clusters(NamedTuple):
    """Row numbers, group after group, and the place among them at which each group starts, and then their end."""

    rows: RowNumbers
    starts: RowNumbers

    @classmethod
    def of(cls, frame: pl.DataFrame, keys: Keys, order: Order) -> Clusters:
        """The groups come in order of their first rows. Without keys, this is a stable sort."""
        if keys:
            table = KeyTable([frame.schema[key] for key in keys])
            groups = table.insert([frame.get_column(key) for key in keys]).numbers
            count = len(table)
            del table
            rows, starts = buckets.by_bucket(groups, count)
        else:
            rows, starts = np.arange(frame.height, dtype=np.uint32), np.array([0, frame.height], np.uint32)
        clusters = cls(rows, starts)
        clusters.sort_within(frame, order)
        return clusters

    def sort_within(self, frame: pl.DataFrame, order: Order) -> None:
        """Puts each group's row numbers in order, in place."""
        if order:
            passes = list(_sort_passes(frame, order))
            sorting.sort_within(self.rows, self.starts, (_words(column, lane) for column, lane in passes), len(passes))

    def in_runs(self, max_rows: int) -> Iterator[Clusters]:
        """Yields whole groups that have about so many rows together."""
        cuts = np.searchsorted(self.starts, np.arange(0, len(self.rows), max(max_rows, 1)))
        cuts = np.unique(np.append(cuts, len(self.starts) - 1))
        for first, last in pairwise(cuts):
            starts = self.starts[first : last + 1]
            yield Clusters(self.rows[starts[0] : starts[-1]], starts - starts[0])

    def for_each_row(self, values: np.ndarray) -> np.ndarray:
        """Repeats each group's value for its rows."""
        return np.repeat(values, np.diff(self.starts))

    @property
    def group_numbers(self) -> pl.Series:
        return pl.Series(self.for_each_row(np.arange(len(self.starts) - 1, dtype=np.uint32))).set_sorted()


def _sort_passes(frame: pl.DataFrame, order: Order) -> Iterator[tuple[pl.Series, Lane]]:
    """A null has the word of the most extreme integer, so a column with nulls gets a second pass to part them."""
    for key in order:
        column = frame.get_column(key.column)
        lane = sort_lane(0, column.dtype, descending=key.descending, nulls_last=key.nulls_last)
        assert lane is not None
        yield column, lane
        if column.has_nulls():
            yield column, Lane(0, lanes.NOTHING, filler=1 if key.nulls_last else -1)


def _words(column: pl.Series, lane: Lane) -> Integers:
    words = np.empty(len(column), np.int64)
    for run, record in in_chunks([column], [lane]):
        sorting.read_column(record, words[run])
    return words
