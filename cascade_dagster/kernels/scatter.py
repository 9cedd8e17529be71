"""Deals a column's values out to blocks of rows in one pass, and joins the parts of a column again."""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels import lanes
from cascade_dagster.kernels.hash_table import MAX_INLINE_BYTES
from cascade_dagster.kernels.instructions import array_at, part, put_word, viewed_as, word_at
from cascade_dagster.kernels.native import Bytes, Integers, Kernel, RowNumbers, inlined

TARGET, ROWS, BYTES = range(3)
BLOCK_FIELDS = 3
TEXT_SLACK_BYTES = 16
"""Short text is written and read by whole words, so there must be this much room after the last."""

_LOW_HALF = 0xFFFFFFFF
_MIX = 0x2D358DCCAA6C78A5


@Kernel
def fill_blocks(
    targets: RowNumbers,
    text_bytes: Integers,
    fixed_bytes: int,
    max_bytes: int,
    max_rows: Integers,
    open_blocks: Integers,
    blocks: Integers,
    block_of_row: RowNumbers,
) -> int:
    """Puts each row into the open block of its target, or into a new one if that is full. Returns how many there are.

    The `blocks` start as zeros, and `open_blocks` as -1. Each row takes `fixed_bytes`, and `text_bytes` if given.
    """
    count = 0
    for row in range(len(targets)):
        target, size = targets[row], fixed_bytes + (text_bytes[row] if len(text_bytes) else 0)
        number = open_blocks[target]
        block = part(blocks, BLOCK_FIELDS * max(number, 0), BLOCK_FIELDS)
        if number < 0 or block[ROWS] >= max_rows[target] or block[BYTES] + size > max_bytes:
            open_blocks[target] = number = count
            block = part(blocks, BLOCK_FIELDS * count, BLOCK_FIELDS)
            block[TARGET] = target
            count += 1
        block[ROWS] += 1
        block[BYTES] += size
        block_of_row[row] = number
    return count


@Kernel
def add_up_lengths(blocks: RowNumbers, lengths: RowNumbers, totals: Integers) -> int:
    for row in range(len(blocks)):
        totals[blocks[row]] += lengths[row]
    return 0


@Kernel
def scatter_values(address: int, width: int, blocks: RowNumbers, cursors: RowNumbers, output: Integers) -> int:
    """A cursor is where its block's next value goes. It counts values, or words if they are wider than that."""
    count = len(blocks)
    if width == 1:
        _scatter(array_at(address, count, np.uint8), blocks, cursors, viewed_as(output, np.uint8))
    elif width == 2:
        _scatter(array_at(address, count, np.uint16), blocks, cursors, viewed_as(output, np.uint16))
    elif width == 4:
        _scatter(array_at(address, count, np.uint32), blocks, cursors, viewed_as(output, np.uint32))
    elif width == 8:
        _scatter(array_at(address, count, np.int64), blocks, cursors, output)
    else:
        halves = array_at(address, 2 * count, np.int64)
        for row in range(count):
            cursor = np.int64(cursors[blocks[row]])
            output[cursor], output[cursor + 1] = halves[2 * row], halves[2 * row + 1]
            cursors[blocks[row]] = cursor + 2
    return 0


@inlined
def _scatter(values: np.ndarray, blocks: RowNumbers, cursors: RowNumbers, output: np.ndarray) -> None:
    for row in range(len(blocks)):
        block = blocks[row]
        cursor = cursors[block]
        output[cursor] = values[row]
        cursors[block] = cursor + 1


@Kernel
def gather_groups(
    blocks: RowNumbers,
    cursors: RowNumbers,
    numbers: RowNumbers,
    marks: Bytes,
    row_groups: RowNumbers,
    row_marks: Bytes,
) -> int:
    """Takes the groups and marks of rows that were scattered, and puts them in the rows' first order."""
    for row in range(len(blocks)):
        block = blocks[row]
        cursor = cursors[block]
        row_groups[row], row_marks[row] = numbers[cursor], marks[cursor]
        cursors[block] = cursor + 1
    return 0


@Kernel
def scatter_text(lane: Integers, lengths: RowNumbers, blocks: RowNumbers, cursors: Integers, output: Bytes) -> int:
    """Here the cursors count bytes. The length of a null must be 0."""
    views = array_at(lane[lanes.VALUES], 2 * len(blocks), np.int64)
    buffers = array_at(lane[lanes.BUFFERS], 2 * lane[lanes.BUFFER_COUNT], np.int64)
    for row in range(len(blocks)):
        length, cursor = np.int64(lengths[row]), cursors[blocks[row]]
        cursors[blocks[row]] = cursor + length
        head, tail = views[2 * row], views[2 * row + 1]
        if length == 0:  # A block without any text has no slack.
            continue
        if length <= MAX_INLINE_BYTES:
            put_word(output, cursor, (head >> 32) & _LOW_HALF | tail << 32)
            put_word(output, cursor + 8, (tail >> 32) & _LOW_HALF)
            continue
        buffer, offset = 2 * (tail & _LOW_HALF), (tail >> 32) & _LOW_HALF
        text = array_at(buffers[buffer] + offset, min(length, buffers[buffer + 1] - offset), np.uint8)
        for start in range(0, length - 8, 8):
            put_word(output, cursor + start, word_at(text, start))
        put_word(output, cursor + length - 8, word_at(text, length - 8))
    return 0


@Kernel
def concatenate(addresses: Integers, sizes: Integers, output: Bytes) -> int:
    """Copies so many bytes from each address in turn. For the address 0, it writes ones."""
    done = 0
    for number in range(len(sizes)):
        target = part(output, done, sizes[number])
        if addresses[number]:
            source = array_at(addresses[number], sizes[number], np.uint8)
            for position in range(len(target)):
                target[position] = source[position]
        else:
            for position in range(len(target)):
                target[position] = 1
        done += len(target)
    return done


@Kernel
def list_views(lengths: RowNumbers, text: Bytes, views: Integers) -> int:
    """Makes Arrow's views of texts that follow each other, and are followed by slack. Returns how many are long."""
    start = long_texts = 0
    for row in range(len(lengths)):
        length = int(np.int64(lengths[row]))
        prefix, tail = word_at(text, start), start << 32
        if length <= MAX_INLINE_BYTES:  # What follows a short text in its view must be zeros.
            prefix &= (1 << 8 * min(length, 4)) - 1
            tail_mask = -1 if length == MAX_INLINE_BYTES else (1 << 8 * max(length - 4, 0)) - 1
            tail = word_at(text, start + 4) & tail_mask
        long_texts += length > MAX_INLINE_BYTES
        views[2 * row], views[2 * row + 1] = prefix << 32 | length, tail
        start += length
    return long_texts


@inlined
def _absorbed(state: Any, word: Any) -> Any:
    """Both steps can be undone, so one changed word always changes the result."""
    product = np.uint64(state ^ word) * np.uint64(_MIX)
    return np.int64(product ^ (product >> np.uint64(29)))


@Kernel
def compute_checksums(addresses: Integers, sizes: Integers, checksums: Integers) -> int:
    """The sizes are in bytes, and multiples of eight. Four states take turns, so that none waits for another."""
    for number in range(len(sizes)):
        words = array_at(addresses[number], sizes[number] >> 3, np.int64)
        first, second, third, fourth = np.int64(len(words)), np.int64(1), np.int64(2), np.int64(3)
        for turn in range(len(words) >> 2):
            first, second = _absorbed(first, words[4 * turn]), _absorbed(second, words[4 * turn + 1])
            third, fourth = _absorbed(third, words[4 * turn + 2]), _absorbed(fourth, words[4 * turn + 3])
        for position in range(len(words) & ~3, len(words)):
            first = _absorbed(first, words[position])
        checksums[number] = _absorbed(_absorbed(_absorbed(_absorbed(np.int64(0), first), second), third), fourth)
    return 0
