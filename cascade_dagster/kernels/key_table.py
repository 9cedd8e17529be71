"""The hash table behind groupings, `unique`, distinct counts, joins and key sets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from cascade_dagster.kernels import hash_table, lanes, scatter
from cascade_dagster.kernels.columns import Flags, Groups, Lane, column_of, in_chunks, is_text, is_wide, scattered
from cascade_dagster.kernels.direct_table import NO_CODES, CodeIndex
from cascade_dagster.kernels.hash_table import ARENA_NEEDED, ARENA_USED, BLOCK_ROWS, BUCKET_SLOTS, GROUPS, MAX_GROUPS
from cascade_dagster.kernels.memory import mapped_zeros, pooled
from cascade_dagster.kernels.native import Integers, RowNumbers

MIN_ROWS = 1_000_000
"""For fewer rows, Polars is done in the time that it takes to load the kernels."""
MAX_TABLE_BYTES = 1 << 30
"""A table whose keys are to be read back stays about this small, since a view of text has a 31-bit offset."""

_HASH_MASK = 0xFFFFFFFF
_MIN_SLOTS = 1024

# In a large table, most of an access is spent on translating its address. Rows that go by region share those pages.
_MIN_BYTES_TO_GO_BY_REGION = 24 << 20
_MIN_ROWS_TO_GO_BY_REGION = 1 << 16
_MAX_ROWS_REORDERED_AT_ONCE = 1 << 19
_REGIONS = 128

_MAX_LOAD = 0.82
_PLANNED_LOAD = 0.62
_ARENA_GROWTH = 4  # Its pages cost nothing until they are written.


class KeyTable:
    """Numbers the distinct keys in order of arrival, and keeps some words of state for each.

    Nulls are equal, and so are all NaNs and both zeros. The columns that its methods take are the keys, and then the
    operands that the `accumulators` read. Their `word` counts from the first of `blank_states`. Any number of threads
    may look keys up at once. An insertion stops once it has `max_groups`, and so may take fewer rows than it is given.
    """

    def __init__(
        self,
        key_types: Sequence[pl.DataType],
        accumulators: Sequence[Lane] = (),
        blank_states: Sequence[int] = (),
        expected_groups: float = 0,
        max_groups: float = math.inf,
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
        self._lay_out_slots(key_lanes, accumulators, blank_states)
        self._header = np.zeros(hash_table.HEADER_FIELDS, np.int64)
        self._header[hash_table.KEY_LANES] = len(key_lanes)
        self._header[hash_table.NULL_WORDS] = self._null_words
        self._header[hash_table.HASH_MASK] = _HASH_MASK
        self._tags = np.zeros(BUCKET_SLOTS, np.uint8)
        self._slots = np.zeros((BUCKET_SLOTS + 1, _padded(self._first_null_word)), np.int64)
        self._slot_of_group = np.empty(0, np.uint32)
        self._arena = np.empty(0, np.uint8)
        self._index = CodeIndex()
        self._expected_groups = int(min(expected_groups, max_groups))
        self._max_groups = max(max_groups, 1)

    def _lay_out_slots(self, key_lanes: list[Lane], accumulators: Sequence[Lane], blank_states: Sequence[int]) -> None:
        """The words that only nulls need come last, so that slots can do without them until a null arrives."""
        null_counts = [lane.word for lane in accumulators if lane.operation == hash_table.COUNT_NULLS]
        others = [word for word in range(len(blank_states)) if word not in null_counts]
        self._null_words = 1 + len(key_lanes) // 64
        self._first_null_word = 1 + len(key_lanes) + len(others)
        self._state_words = np.empty(len(blank_states), np.int64)
        self._state_words[others] = np.arange(1 + len(key_lanes), self._first_null_word)
        self._state_words[null_counts] = self._first_null_word + self._null_words + np.arange(len(null_counts))
        self._lanes = key_lanes + [replace(lane, word=int(self._state_words[lane.word])) for lane in accumulators]
        self._blank_slot = np.zeros(_padded(self._first_null_word + self._null_words + len(null_counts)), np.int64)
        self._blank_slot[self._state_words] = blank_states

    def __len__(self) -> int:
        return int(self._header[GROUPS])

    @property
    def group_bytes(self) -> float:
        """What a group takes in a table that was made for it, apart from long text."""
        return float((self._blank_slot.nbytes + self._tags.itemsize) / _PLANNED_LOAD + self._slot_of_group.itemsize)

    @property
    def bytes(self) -> int:
        """The memory that it has written to."""
        group_bytes = len(self) * self._slot_of_group.itemsize
        array_bytes = self._tags.nbytes + self._slots.nbytes + self._index.places.nbytes
        return array_bytes + group_bytes + int(self._header[ARENA_USED])

    @property
    def _has_null_words(self) -> bool:
        return bool(self._header[hash_table.FIRST_NULL_WORD])

    def insert(
        self, columns: Sequence[pl.Series], stand_ins: Sequence[pl.Series] = (), *, in_any_order: bool = False
    ) -> Groups:
        """The `stand_ins` make it faster if they are small integers. Rows that agree in them must have equal keys.

        A large table is faster if it may number the new keys `in_any_order`.
        """
        self._make_room_for_nulls(columns)
        codes = self._index.codes_of(stand_ins)
        if in_any_order and not len(codes):
            return self._find_by_region(hash_table.INSERT, columns)
        return self._find(hash_table.INSERT, columns, codes)

    def update(self, stand_ins: Sequence[pl.Series], operands: Sequence[pl.Series]) -> int:
        """Updates the states without the keys, until it meets stand-ins that are new. Returns how many rows it took."""
        self._make_room_for_nulls(operands)
        codes = self._index.codes_of(stand_ins)
        return len(self._find(hash_table.UPDATE, [*stand_ins, *operands], codes).numbers) if len(codes) else 0

    def _make_room_for_nulls(self, columns: Sequence[pl.Series]) -> None:
        if not self._has_null_words and any(column.has_nulls() for column in columns):
            self._header[hash_table.FIRST_NULL_WORD] = self._first_null_word
            self._move_slots(len(self._tags), len(self._blank_slot))

    def look_up(self, columns: Sequence[pl.Series], *, nulls_equal: bool = True) -> Groups:
        """The group of a key that was never inserted is `ABSENT`."""
        may_match_nulls = nulls_equal and self._has_null_words
        mode = hash_table.LOOK_UP if may_match_nulls else hash_table.LOOK_UP_WITHOUT_NULLS
        return self._find_by_region(mode, columns)

    def _find_by_region(self, mode: int, columns: Sequence[pl.Series]) -> Groups:
        """Where it pays, the rows visit the table's regions in turn. Those of one key keep their order."""
        row_count = len(columns[0])
        if self._slots.nbytes < _MIN_BYTES_TO_GO_BY_REGION or row_count < _MIN_ROWS_TO_GO_BY_REGION:
            return self._find(mode, columns, NO_CODES)
        numbers, marks, done = pooled(row_count, np.uint32), pooled(row_count, np.uint8), 0
        step = math.ceil(row_count / math.ceil(row_count / _MAX_ROWS_REORDERED_AT_ONCE))
        while done < row_count:
            parts = [column.slice(done, step) for column in columns]
            run = slice(done, done + len(parts[0]))
            if mode == hash_table.INSERT and len(self) + len(parts[0]) >= self._max_groups:
                rest = self._find(mode, [column.slice(done) for column in columns], NO_CODES)  # It may have to stop.
                return Groups(np.append(numbers[:done], rest.numbers), np.append(marks[:done].view(bool), rest.marks))
            regions, starts = self._regions_of(parts)
            found = self._find(mode, [scattered(column, regions, starts) for column in parts], NO_CODES)
            scatter.gather_groups(regions, starts, found.numbers, found.marks.view(np.uint8), numbers[run], marks[run])
            done = run.stop
        return Groups(numbers, marks.view(np.bool_))

    def _regions_of(self, columns: Sequence[pl.Series]) -> tuple[RowNumbers, RowNumbers]:
        """Returns each row's region, and where each region would start among the rows."""
        regions, sizes = pooled(len(columns[0]), np.uint32), np.zeros(_REGIONS, np.uint32)
        key_lanes, scratch = self._lanes[: self._header[hash_table.KEY_LANES]], self._new_scratch()
        for run, records in in_chunks(columns[: len(self._key_types)], key_lanes):
            hash_table.find_regions(self._header, records, scratch, regions[run], sizes)
        return regions, np.cumsum(sizes, dtype=np.uint32) - sizes

    def _new_scratch(self) -> Integers:
        return np.empty(hash_table.KEYS + (len(self._lanes) + self._null_words) * BLOCK_ROWS, np.int64)

    def _find(self, mode: int, columns: Sequence[pl.Series], codes: RowNumbers) -> Groups:
        numbers, marks = pooled(len(columns[0]), np.uint32), pooled(len(columns[0]), np.uint8)
        scratch = self._new_scratch()
        for run, records in in_chunks(columns, self._lanes):
            done = 0
            while True:
                blank_slot = self._blank_slot[: self._slots.shape[1]]
                table = self._header, self._tags, self._slots, self._slot_of_group, self._arena, blank_slot
                index = self._index.places, codes[run]
                done = hash_table.find_groups(mode, *table, *index, records, scratch, done, numbers[run], marks[run])
                if done == run.stop - run.start:
                    break
                if mode == hash_table.UPDATE or len(self) >= self._max_groups:
                    return Groups(numbers[: run.start + done], marks[: run.start + done].view(np.bool_))
                self._grow()
        return Groups(numbers, marks.view(np.bool_))

    def _grow(self) -> None:
        """Makes room for one more block."""
        header, slot_count, width = self._header, len(self._tags), self._slots.shape[1]
        if header[ARENA_NEEDED] > len(self._arena):
            arena = mapped_zeros(_ARENA_GROWTH * int(header[ARENA_NEEDED]), np.uint8, is_filled_soon=False)
            arena[: header[ARENA_USED]] = self._arena[: header[ARENA_USED]]
            self._arena = arena
        if len(self) + BLOCK_ROWS > header[MAX_GROUPS]:
            wanted = max(len(self), self._expected_groups) + BLOCK_ROWS
            doubled = min(2 * slot_count, (self._max_groups + BLOCK_ROWS) / _PLANNED_LOAD)
            self._move_slots(int(max(doubled, wanted / _PLANNED_LOAD, _MIN_SLOTS)), width)

    def _move_slots(self, slot_count: int, width: int) -> None:
        tags = mapped_zeros(BUCKET_SLOTS * math.ceil(slot_count / BUCKET_SLOTS), np.uint8)
        slots = mapped_zeros((len(tags) + 1) * width, np.int64).reshape(-1, width)  # The last stays empty.
        max_groups = int(len(tags) * _MAX_LOAD)
        self._slot_of_group = np.empty(max_groups, np.uint32)
        hash_table.move_slots(self._slots, self._slots.shape[1], tags, slots, width, self._slot_of_group)
        self._tags, self._slots = tags, slots
        self._header[MAX_GROUPS] = max_groups
        self._index.places[:] = 0

    def state_column(self, word: int) -> Integers:
        """Returns one word of every group's state, in no order. Empty slots add zeros."""
        return self._slots[:, self._state_words[word]]

    def groups_where(self, flags: Flags) -> Integers:
        """Returns the groups at the flagged places of a `state_column`."""
        return self._slots[flags, 0].astype(np.uint32).astype(np.int64) - 1

    def contents(self, groups: slice | Integers) -> tuple[list[pl.Series], Integers]:
        """Returns these groups' keys, and a row of state words for each."""
        slots = self._slots.take(self._slot_of_group[: len(self)][groups], axis=0)
        states = np.zeros((len(self._state_words), len(slots)), np.int64)
        for position, word in enumerate(self._state_words):
            if self._has_null_words or word < self._first_null_word:
                states[position] = slots[:, word]
        return self._keys_in(slots), states.T

    def _keys_in(self, slots: Integers) -> list[pl.Series]:
        columns = []
        for dtype, lane in zip(self._key_types, self._first_lanes, strict=True):
            word, arena, is_valid = 1 + lane, None, None
            if self._has_null_words:
                is_valid = (slots[:, self._first_null_word + lane // 64] >> lane % 64) & 1 == 0
            words = (slots[:, word : word + 2] if is_text(dtype) or is_wide(dtype) else slots[:, word]).copy()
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


def _padded(words: int) -> int:
    """Rounds a slot's width up to a divisor of a cache line."""
    return 1 << (words - 1).bit_length() if words <= hash_table.WORDS_IN_A_CACHE_LINE else words
