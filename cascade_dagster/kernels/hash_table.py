"""The loops of the hash table. `key_table.py` owns its arrays, and is the way to use it.

Each group has a row of words: a bit for each null key, the keys, and the states. Rows are dense and in order of
arrival, so a group has a small number that never changes. The directory is open-addressed, and an entry holds 32 bits
of the hash and the row's number. Text of up to 12 bytes is in the row, as Arrow's views have it, and longer text is in
an arena.

Input is taken a block at a time, and each step is a loop of its own over the block. A step prefetches what the next
one reads, so that many cache misses are waited for at once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels import lanes as lane_of
from cascade_dagster.kernels.instructions import array_at, as_floats, folded_product, part, prefetch, word_at
from cascade_dagster.kernels.lanes import LANE_FIELDS, OPERATION, WORD, WORD_COUNT, is_null, read_words
from cascade_dagster.kernels.native import Bytes, Integers, Kernel, RowNumbers, inlined

BLOCK_ROWS = 256
# Where the blocks of the scratch array start. From KEYS on, there is one for each word of a key.
_HASHES, _DOUBTS, _WORDS, _OPERANDS, KEYS = range(0, 5 * BLOCK_ROWS, BLOCK_ROWS)
ABSENT = 0xFFFFFFFF
MAX_INLINE_BYTES = 12

# The fields of a table's header. A table takes no more groups than MAX_GROUPS, and says what its arena lacks.
GROUPS, MAX_GROUPS, ARENA_USED, ARENA_NEEDED, NULL_WORDS, KEY_WORDS, HASH_MASK = range(7)
HEADER_FIELDS = 7

INSERT, LOOK_UP, LOOK_UP_WITHOUT_NULLS = range(3)

# The operations of lanes. The lanes of keys come first. An OPERAND is the first half of the next lane's operation.
KEY, TEXT_TAIL, OPERAND = range(3)
COUNT_ROWS, COUNT_NULLS, ADD_INTEGER, ADD_WIDE, ADD_FLOAT, GREATEST, CONTEND, COVARY = range(3, 11)

_LOW_HALF = 0xFFFFFFFF
_MAX_WIDTH = 0xFFFFFF  # Masking with it tells the compiler that no index is negative.
_MIX, _SCRAMBLE, _SEED = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3, 0x1D8E4E27C47D124F
_MAX_CACHED_WORDS = 1 << 13


@inlined
def _same_text(first: Bytes, second: Bytes) -> bool:
    """Both have one length, of at least eight bytes."""
    last = len(first) - 8
    difference = word_at(first, last) ^ word_at(second, last)
    for start in range(0, last, 8):
        difference |= word_at(first, start) ^ word_at(second, start)
    return bool(difference == 0)


@inlined
def _hash_text(lane: Integers, heads: Integers, tails: Integers, hashes: Integers) -> int:
    """Adds the tails to the hashes, and puts a long text's address in its tail. Returns the bytes of long text."""
    buffers = array_at(lane[lane_of.BUFFERS], 2 * lane[lane_of.BUFFER_COUNT], np.int64)
    long_bytes = 0
    for row in range(len(tails)):
        length, word = heads[row] & _LOW_HALF, tails[row]
        if length > MAX_INLINE_BYTES:
            buffer, offset = 2 * (word & _LOW_HALF), (word >> 32) & _LOW_HALF
            tails[row] = buffers[buffer] + offset
            text = array_at(tails[row], min(length, buffers[buffer + 1] - offset), np.uint8)
            word = word_at(text, length - 8)
            for start in range(0, length - 8, 8):
                word = folded_product(word ^ _SEED, _MIX) ^ word_at(text, start)
            long_bytes += length
        hashes[row] = folded_product(hashes[row] ^ word, _MIX)
    return long_bytes


@inlined
def _read_keys(header: Integers, lanes: Integers, start: int, scratch: Integers, hashes: Integers) -> int:
    """Fills a block of the scratch for each word of the keys, and `hashes`. Returns the bytes of long text."""
    count, null_words, long_bytes = len(hashes), header[NULL_WORDS], 0
    for word in range(null_words):
        null_bits = part(scratch, KEYS + BLOCK_ROWS * word, count)
        for row in range(count):
            null_bits[row] = 0
            hashes[row] = _SEED
    for number in range(header[KEY_WORDS] - null_words):
        lane = part(lanes, LANE_FIELDS * number, LANE_FIELDS)
        words = part(scratch, KEYS + BLOCK_ROWS * (null_words + number), count)
        read_words(lane, start, words)
        if lane[lane_of.VALIDITY]:
            null_bits = part(scratch, KEYS + BLOCK_ROWS * (number >> 6), count)
            for row in range(count):
                bit = np.int64(is_null(lane, start + row))
                null_bits[row] |= bit << (number & 63)
                hashes[row] ^= bit * _SCRAMBLE
        if lane[OPERATION] == TEXT_TAIL:
            heads = part(scratch, KEYS + BLOCK_ROWS * (null_words + number - 1), count)
            long_bytes += _hash_text(lane, heads, words, hashes)
        else:
            for row in range(count):
                hashes[row] = folded_product(hashes[row] ^ words[row], _MIX)
    return long_bytes


@inlined
def _guess_groups(directory: Integers, rows: Integers, width: int, hashes: Integers, groups: RowNumbers) -> None:
    """Gives each row the first group with its hash, which is nearly always the right one, or else ABSENT."""
    size, is_large = len(directory) & _LOW_HALF, len(directory) > _MAX_CACHED_WORDS
    if is_large:
        for row in range(len(hashes)):
            prefetch(directory, ((hashes[row] & _LOW_HALF) * size) >> 32)
    for row in range(len(hashes)):
        wanted = hashes[row] & _LOW_HALF
        slot = ((wanted * size) >> 32) & _LOW_HALF
        while (directory[slot] >> 32) & _LOW_HALF != wanted and directory[slot] != 0:
            slot = (slot + 1) & (size - 1) & _LOW_HALF
        group = (directory[slot] - 1) & _LOW_HALF
        groups[row] = group
        if is_large:
            first_word = 0 if group == ABSENT else group * width
            prefetch(rows, first_word)
            prefetch(rows, first_word + width - 1)


@inlined
def _has_key(header: Integers, lanes: Integers, scratch: Integers, row: int, stored: Integers, arena: Bytes) -> bool:
    null_words = header[NULL_WORDS]
    for word in range(header[KEY_WORDS]):
        given = scratch[KEYS + BLOCK_ROWS * word + row]
        if _is_long_text(lanes, null_words, word, stored):
            length = stored[word - 1] & _LOW_HALF
            kept = part(arena, stored[word], length)
            if not _same_text(array_at(given, length, np.uint8), kept):
                return False
        elif given != stored[word]:
            return False
    return True


@inlined
def _is_long_text(lanes: Integers, null_words: int, word: int, stored: Integers) -> Any:
    """Returns whether this word of a group's row is a place in the arena."""
    if word < null_words or lanes[LANE_FIELDS * (word - null_words) + OPERATION] != TEXT_TAIL:
        return False
    return stored[word - 1] & _LOW_HALF > MAX_INLINE_BYTES


@inlined
def _store_key(header: Integers, lanes: Integers, scratch: Integers, row: int, stored: Integers, arena: Bytes) -> None:
    for word in range(header[KEY_WORDS]):
        stored[word] = scratch[KEYS + BLOCK_ROWS * word + row]
        if _is_long_text(lanes, header[NULL_WORDS], word, stored):
            length, used = stored[word - 1] & _LOW_HALF, header[ARENA_USED]
            text = array_at(stored[word], length, np.uint8)
            kept = part(arena, used, length)
            for position in range(length):
                kept[position] = text[position]
            stored[word] = used
            header[ARENA_USED] = used + length


@inlined
def _add_integers(states: Integers, width: int, groups: RowNumbers, lows: Integers, highs: Integers) -> None:
    """Adds in 128 bits. Without `highs`, the values are of 64 bits."""
    is_wide = len(highs) > 0
    for row in range(len(groups)):
        at, low = np.int64(groups[row]) * width, lows[row]
        total = np.uint64(states[at]) + np.uint64(low)
        states[at] = np.int64(total)
        states[at + 1] += (highs[row] if is_wide else low >> 63) + np.int64(total < np.uint64(low))


@inlined
def _contend(states: Integers, width: int, best_count: int, groups: RowNumbers, words: Integers) -> None:
    """Keeps each group's greatest words, in rising order."""
    for row in range(len(groups)):
        at, word = np.int64(groups[row]) * width, words[row]
        if word > states[at]:
            last = at + best_count - 1
            while at < last and states[at + 1] < word:
                states[at] = states[at + 1]
                at += 1
            states[at] = word


@inlined
def _covary(states: Integers, at: Any, first: float, second: float) -> None:
    """Welford's update of a count, two means, and the sum of their deviations' products."""
    moments = as_floats(states)
    moments[at] += 1
    share, shift = 1 / moments[at], first - moments[at + 1]
    moments[at + 1] += shift * share
    moments[at + 2] += (second - moments[at + 2]) * share
    moments[at + 3] += shift * (second - moments[at + 2])


@inlined
def _accumulate(
    lanes: Integers, number: int, start: int, states: Integers, width: int, groups: RowNumbers, scratch: Integers
) -> None:
    """Applies one lane's operation to a block, whose words are in the scratch. `states` starts at the lane's word."""
    lane, count = part(lanes, LANE_FIELDS * number, LANE_FIELDS), len(groups)
    operation, words, operands = lane[OPERATION], part(scratch, _WORDS, count), part(scratch, _OPERANDS, count)
    if operation == COUNT_ROWS:
        for row in range(count):
            states[np.int64(groups[row]) * width] += 1
    elif operation == COUNT_NULLS:
        for row in range(count):
            states[np.int64(groups[row]) * width] += words[row]
    elif operation == ADD_INTEGER:
        _add_integers(states, width, groups, words, part(scratch, _OPERANDS, 0))
    elif operation == ADD_WIDE:
        _add_integers(states, width, groups, operands, words)
    elif operation == ADD_FLOAT:
        totals, values = as_floats(states), as_floats(words)
        for row in range(count):
            totals[np.int64(groups[row]) * width] += values[row]
    elif operation == GREATEST:
        for row in range(count):
            at = np.int64(groups[row]) * width
            states[at] = max(states[at], words[row])
    elif operation == CONTEND:
        _contend(states, width, lane[WORD_COUNT], groups, words)
    elif operation == COVARY:
        firsts, seconds = as_floats(operands), as_floats(words)
        first_lane = part(lanes, LANE_FIELDS * (number - 1), LANE_FIELDS)
        has_nulls = lane[lane_of.VALIDITY] | first_lane[lane_of.VALIDITY]
        for row in range(count):
            if not (has_nulls and (is_null(lane, start + row) or is_null(first_lane, start + row))):
                _covary(states, np.int64(groups[row]) * width, firsts[row], seconds[row])


@Kernel
def find_groups(
    mode: int,
    header: Integers,
    directory: Integers,
    rows: Integers,
    arena: Bytes,
    blank_row: Integers,
    lanes: Integers,
    scratch: Integers,
    start: int,
    all_groups: RowNumbers,
    all_marks: Bytes,
) -> int:
    """Writes the group of each input row from `start` on. To INSERT, it adds missing groups and updates the states.

    It marks the rows that began a group, or with a CONTEND lane, those that are among their group's greatest so far.
    Returns the row at which it stopped, which is before the end if the table must grow.
    """
    width, size, key_words = len(blank_row) & _MAX_WIDTH, len(directory), header[KEY_WORDS]
    while start < len(all_groups):
        count = min(BLOCK_ROWS, len(all_groups) - start)
        groups = part(all_groups, start, count)
        marks = part(all_marks, start, count)
        hashes, doubts = part(scratch, _HASHES, count), part(scratch, _DOUBTS, count)
        long_bytes = _read_keys(header, lanes, start, scratch, hashes)
        if mode == INSERT:
            header[ARENA_NEEDED] = header[ARENA_USED] + long_bytes
            if header[GROUPS] + count > header[MAX_GROUPS] or header[ARENA_NEEDED] > len(arena):
                return start
        hash_mask = header[HASH_MASK]
        for row in range(count):
            hashes[row] = ((hashes[row] * _SCRAMBLE) >> 32) & hash_mask
            marks[row] = 0
        _guess_groups(directory, rows, width, hashes, groups)

        # A guess is certain if every word is equal. Long text and new keys are left in doubt, for the slow way.
        for row in range(count):
            doubts[row] = long_bytes | (groups[row] == ABSENT)
        for word in range(0 if long_bytes else key_words):
            given, stored = part(scratch, KEYS + BLOCK_ROWS * word, count), part(rows, word, len(rows) - word)
            for row in range(count):
                group = np.int64(groups[row])
                doubts[row] |= stored[0 if group == ABSENT else group * width] ^ given[row]
        for row in range(count):
            if doubts[row] == 0 or (mode != INSERT and groups[row] == ABSENT):
                continue
            slot = (hashes[row] * size) >> 32
            while directory[slot] != 0:
                if (directory[slot] >> 32) & _LOW_HALF == hashes[row]:
                    candidate = part(rows, width * ((directory[slot] - 1) & _LOW_HALF), width)
                    if _has_key(header, lanes, scratch, row, candidate, arena):
                        break
                slot = (slot + 1) & (size - 1)
            if directory[slot] == 0 and mode == INSERT:
                new_row = part(rows, width * header[GROUPS], width)
                _store_key(header, lanes, scratch, row, new_row, arena)
                for word in range(key_words, width):
                    new_row[word] = blank_row[word]
                header[GROUPS] += 1
                directory[slot] = (hashes[row] << 32) | header[GROUPS]
                marks[row] = 1
            groups[row] = (directory[slot] - 1) & _LOW_HALF

        for word in range(header[NULL_WORDS] if mode == LOOK_UP_WITHOUT_NULLS else 0):
            null_bits = part(scratch, KEYS + BLOCK_ROWS * word, count)
            for row in range(count):
                groups[row] = ABSENT if null_bits[row] else np.int64(groups[row])
        for number in range(key_words - header[NULL_WORDS], len(lanes) // LANE_FIELDS):
            lane = part(lanes, LANE_FIELDS * number, LANE_FIELDS)
            operation = lane[OPERATION]
            if operation == COUNT_NULLS and lane[lane_of.VALIDITY] == 0:
                continue
            words = part(scratch, _OPERANDS if operation == OPERAND else _WORDS, count)
            states = part(rows, lane[WORD], len(rows) - lane[WORD])
            if operation != COUNT_ROWS:
                read_words(lane, start, words)
            if mode == INSERT:
                _accumulate(lanes, number, start, states, width, groups, scratch)
            for row in range(count if operation == CONTEND else 0):
                marks[row] = groups[row] != ABSENT and words[row] >= states[np.int64(groups[row]) * width]
        start += count
    return start


@Kernel
def grow_directory(old: Integers, new: Integers) -> int:
    """Moves the entries into an empty, larger directory. Both are in order of the hash, so no access misses a cache."""
    size = len(new)
    for entry in old:
        if entry != 0:
            slot = (((entry >> 32) & _LOW_HALF) * size) >> 32
            while new[slot] != 0:
                slot = (slot + 1) & (size - 1)
            new[slot] = entry
    return 0
