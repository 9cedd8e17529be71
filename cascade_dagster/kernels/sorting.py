"""A stable radix sort of row numbers, one column at a time, within runs of rows that tie so far."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from cascade_dagster.kernels.instructions import part, prefetch
from cascade_dagster.kernels.lanes import read_words
from cascade_dagster.kernels.native import Integers, Kernel, RowNumbers, inlined

_MAX_INSERTION_ROWS = 24
_MAX_DIGIT_BITS = 11
_PREFETCH_DISTANCE = 24
_BLOCK_ROWS = 1024


def sort_within(rows: RowNumbers, starts: RowNumbers, columns: Iterable[Integers], column_count: int) -> None:
    """Reorders each run of `rows` between two `starts` by the words that the columns have for them."""
    sizes = np.diff(starts)
    runs = np.stack([starts[:-1], starts[1:]], axis=1)[sizes > 1]
    longest = int(sizes.max(initial=0))
    keys, spare_keys = np.empty((2, longest), np.int64)
    spare_rows = np.empty(longest, np.uint32)
    counts = np.empty((1 << _MAX_DIGIT_BITS) + 2, np.uint32)
    pending = np.empty(2 * (longest // _MAX_INSERTION_ROWS + 1), np.uint32)
    for position, words in enumerate(columns):
        is_last = position == column_count - 1
        ties = np.empty(0 if is_last else len(rows), np.uint32)
        runs = ties[: sort_runs(words, rows, runs, ties, keys, spare_keys, spare_rows, counts, pending)]
        if not len(runs):
            return


@Kernel
def read_column(lane: Integers, words: Integers) -> int:
    for start in range(0, len(words), _BLOCK_ROWS):
        read_words(lane, start, part(words, start, min(_BLOCK_ROWS, len(words) - start)))
    return 0


@inlined
def _insertion_sort(keys: Integers, rows: RowNumbers) -> None:
    for position in range(1, len(keys)):
        key, row, place = keys[position], rows[position], position
        while place > 0 and keys[place - 1] > key:
            keys[place], rows[place] = keys[place - 1], rows[place - 1]
            place -= 1
        keys[place], rows[place] = key, row


@inlined
def _digit(key: Any, least: Any, shift: Any) -> Any:
    return np.uint64(key - least) >> np.uint64(shift)


@inlined
def _distribute(
    keys: Integers, rows: RowNumbers, spare_keys: Integers, spare_rows: RowNumbers, counts: RowNumbers
) -> int:
    """Orders the rows by the leading bits in which their keys differ, and leaves where each digit starts in `counts`.

    Returns how many digits there are, or 0 if the rows are then in their full order.
    """
    least, greatest, descents = keys[0], keys[0], 0
    for position in range(1, len(keys)):
        least, greatest = min(least, keys[position]), max(greatest, keys[position])
        descents += int(keys[position] < keys[position - 1])
    if descents == 0:
        return 0
    shift, max_digits = 0, min(2 * len(keys), 1 << _MAX_DIGIT_BITS)
    while _digit(greatest, least, shift) >= np.uint64(max_digits):
        shift += 1
    digits = int(np.int64(_digit(greatest, least, shift))) + 1
    for digit in range(digits + 2):
        counts[digit] = 0
    cursors, sizes = part(counts, 1, digits + 1), part(counts, 2, digits)
    for position in range(len(keys)):
        spare_keys[position], spare_rows[position] = keys[position], rows[position]
        sizes[_digit(keys[position], least, shift)] += 1
    for digit in range(1, digits):
        sizes[digit] += sizes[digit - 1]
    for position in range(len(keys)):
        cursor = _digit(spare_keys[position], least, shift)
        place = cursors[cursor]
        cursors[cursor] = place + 1
        keys[place], rows[place] = spare_keys[position], spare_rows[position]
    return digits if shift else 0


@Kernel
def sort_runs(
    words: Integers,
    all_rows: RowNumbers,
    runs: RowNumbers,
    ties: RowNumbers,
    all_keys: Integers,
    spare_keys: Integers,
    spare_rows: RowNumbers,
    counts: RowNumbers,
    pending: RowNumbers,
) -> int:
    """Sorts each run, which is given by its start and its end. If there is room in `ties`, it lists the runs of equal
    words there, and returns how many numbers that took.
    """
    listed, last_row = 0, len(all_rows) - 1
    for run in range(0, len(runs), 2):
        first = int(np.int64(runs[run]))
        count = int(np.int64(runs[run + 1])) - first
        rows, keys = part(all_rows, first, count), part(all_keys, 0, count)
        for position in range(count):
            prefetch(words, all_rows[min(first + position + _PREFETCH_DISTANCE, last_row)])
            keys[position] = words[rows[position]]
        pending[0], pending[1] = 0, count
        depth = 2 if count > _MAX_INSERTION_ROWS else 0
        while depth:
            depth -= 2
            start, length = np.int64(pending[depth]), np.int64(pending[depth + 1])
            digits = _distribute(part(keys, start, length), part(rows, start, length), spare_keys, spare_rows, counts)
            for digit in range(digits):
                if counts[digit + 1] - counts[digit] > _MAX_INSERTION_ROWS:
                    pending[depth], pending[depth + 1] = start + counts[digit], counts[digit + 1] - counts[digit]
                    depth += 2
        # No row is now more than a few places from its own.
        _insertion_sort(keys, rows)
        tie_start = 0
        for position in range(1, count + 1 if len(ties) else 0):
            if position == count or keys[position] != keys[tie_start]:
                if position - tie_start > 1:
                    ties[listed], ties[listed + 1] = first + tie_start, first + position
                    listed += 2
                tie_start = position
    return listed
