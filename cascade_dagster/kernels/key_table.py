"""The hash table behind groupings, `unique`, distinct counts, joins and key sets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.kernels import hash_table, lanes
from cascade_dagster.kernels.columns import Flags, Lane, column_of, in_chunks, is_text, is_wide
from cascade_dagster.kernels.hash_table import ARENA_NEEDED, ARENA_USED, BLOCK_ROWS, GROUPS, MAX_GROUPS
from cascade_dagster.kernels.native import Integers, RowNumbers

MIN_ROWS = 1_000_000
"""For fewer rows, Polars is done in the time that it takes to load the kernels."""
MAX_TABLE_BYTES = 1 << 30
"""A table whose keys are to be read back stays about this small, since a view of text has a 31-bit offset."""

_DIRECTORY_BYTES_PER_GROUP = 24  # This is the mean, since the directory is between a quarter and a half full.
_HASH_MASK = 0xFFFFFFFF
_MIN_SLOTS = 4096
_MAX_SPARSE_SLOTS = 1 << 16  # While the directory fits the processor's caches, it is kept emptier, for fewer probes.
_GROWTH = 4  # Pages cost nothing until they are written.


class Groups(NamedTuple):
    """Each row's group, and whether the row is marked, as `find_groups` describes."""

    numbers: RowNumbers
    marks: Flags


class KeyTable:
    """Numbers the distinct keys in order of arrival, and keeps some words of state for each.

    Nulls are equal, and so are all NaNs and both zeros. The columns that its methods take are the keys, and then the
    operands that the `accumulators` read. Their `word` counts from the first of `blank_states`. Any number of threads
    may look keys up at once.
    """

    def __init__(
        self,
        key_types: Sequence[pl.DataType],
        accumulators: Sequence[Lane] = (),
        blank_states: Sequence[int] = (),
        expected_groups: float = 0,
    ) -> None:
        self._key_types = key_types
        key_lanes: list[Lane] = []
        self._first_lanes: list[int] = []
        for column, dtype in enumerate(key_types):
            self._first_lanes.append(len(key_lanes))
            key_lanes.append(Lane(column, lanes.FLOAT_KEY if dtype.is_float() else lanes.LOW_WORD))
            if is_text(dtype) or is_wide(dtype):
                operation = hash_table.TEXT_TAIL if is_text(dtype) else hash_table.KEY
                key_lanes.append(Lane(column, lanes.HIGH_WORD, operation=operation))
        self._null_words = 1 + len(key_lanes) // 64
        self._key_words = self._null_words + len(key_lanes)
        self._lanes = key_lanes + [replace(lane, word=self._key_words + lane.word) for lane in accumulators]
        self._blank_row = np.array([0] * self._key_words + list(blank_states), np.int64)
        self._header = np.zeros(hash_table.HEADER_FIELDS, np.int64)
        self._header[hash_table.NULL_WORDS] = self._null_words
        self._header[hash_table.KEY_WORDS] = self._key_words
        self._header[hash_table.HASH_MASK] = _HASH_MASK
        self._rows = np.zeros((1, len(self._blank_row)), np.int64)
        self._arena = np.empty(0, np.uint8)
        self._directory = np.zeros(1, np.int64)
        self._expected_groups = int(expected_groups)

    def __len__(self) -> int:
        return int(self._header[GROUPS])

    @property
    def group_bytes(self) -> int:
        """What one more group takes, apart from long text."""
        return self._blank_row.nbytes + _DIRECTORY_BYTES_PER_GROUP

    @property
    def bytes(self) -> int:
        """The memory that it has written to."""
        return len(self) * self._blank_row.nbytes + self._directory.nbytes + int(self._header[ARENA_USED])

    def insert(self, columns: Sequence[pl.Series]) -> Groups:
        return self._find(hash_table.INSERT, columns)

    def look_up(self, columns: Sequence[pl.Series], *, nulls_equal: bool = True) -> Groups:
        """The group of a key that was never inserted is `ABSENT`."""
        return self._find(hash_table.LOOK_UP if nulls_equal else hash_table.LOOK_UP_WITHOUT_NULLS, columns)

    def _find(self, mode: int, columns: Sequence[pl.Series]) -> Groups:
        numbers, marks = np.empty(len(columns[0]), np.uint32), np.empty(len(columns[0]), np.uint8)
        scratch = np.empty(hash_table.KEYS + self._key_words * BLOCK_ROWS, np.int64)
        for run, records in in_chunks(columns, self._lanes):
            done = 0
            while True:
                table = self._header, self._directory, self._rows, self._arena, self._blank_row
                done = hash_table.find_groups(mode, *table, records, scratch, done, numbers[run], marks[run])
                if done == run.stop - run.start:
                    break
                self._grow()
        return Groups(numbers, marks.view(np.bool_))

    def _grow(self) -> None:
        """Makes room for one more block."""
        header, groups = self._header, len(self)
        wanted = max(groups, self._expected_groups) + BLOCK_ROWS
        if header[ARENA_NEEDED] > len(self._arena):
            arena = np.empty(_GROWTH * header[ARENA_NEEDED], np.uint8)
            arena[: header[ARENA_USED]] = self._arena[: header[ARENA_USED]]
            self._arena = arena
        if wanted > len(self._rows):
            rows = np.empty((_GROWTH * wanted if groups else wanted, self._rows.shape[1]), np.int64)
            rows[:groups] = self._rows[:groups]
            self._rows = rows
        slots = max(len(self._directory), _MIN_SLOTS)
        while _capacity(slots) < wanted:
            slots *= 2
        if slots > len(self._directory):
            directory = np.zeros(slots, np.int64)
            hash_table.grow_directory(self._directory, directory)
            self._directory = directory
        header[MAX_GROUPS] = min(len(self._rows), _capacity(slots))

    def states(self, groups: slice | RowNumbers) -> Integers:
        """Returns a row of state words for each of these groups."""
        return self._rows[: len(self)][groups][:, self._key_words :]

    def keys(self, groups: slice | RowNumbers) -> list[pl.Series]:
        rows, columns = self._rows[: len(self)][groups], []
        for dtype, lane in zip(self._key_types, self._first_lanes, strict=True):
            word, arena = self._null_words + lane, None
            is_valid = (rows[:, lane // 64] >> lane % 64) & 1 == 0
            words = (rows[:, word : word + 2] if is_text(dtype) or is_wide(dtype) else rows[:, word]).copy()
            if is_text(dtype) and self._header[ARENA_USED]:
                is_long = words[:, 0].astype(np.uint32) > hash_table.MAX_INLINE_BYTES
                arena = self._point_into_arena(words, is_long)
            columns.append(column_of(words, dtype, is_valid, arena))
        return columns

    def _point_into_arena(self, views: Integers, is_long: Flags) -> object:
        """Turns the places of long texts into Arrow's, and returns the part of the arena that holds them."""
        places, lengths = views[is_long, 1], views[is_long, 0].astype(np.uint32)
        if not len(places):
            return None
        start, stop = places.min(), (places + lengths).max()
        views[is_long, 1] = (places - start) << 32
        return self._arena[start:stop].copy()  # A view of it would keep all of it alive.


def _capacity(slots: int) -> int:
    return slots // 8 if slots <= _MAX_SPARSE_SLOTS else slots // 2
