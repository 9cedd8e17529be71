"""The loops of the hash table. `key_table.py` owns its arrays, and is the way to use it.

The table is open-addressed, and a group's slot holds all of it, so that a row costs one cache miss. The first word has
32 bits of the hash, and the group's number, which counts in order of insertion. The keys and the states follow. Text of
up to 12 bytes is in the slot, as Arrow's views have it, and longer text is in an arena.

A key's probe starts at a bucket of eight slots. Each slot has a byte of its hash among the tags, which are small enough
to stay in the processor's caches. So one word of tags nearly always tells the right slot, or that there is none.

Input is taken a block at a time, and each step is a loop of its own over the block. The step that finds the slots only
prefetches them, so that many misses are waited for at once.

Where the rows come with small codes for their keys, an index has the slot of each code that was seen before. Such rows
are neither hashed nor compared.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels import lanes as lane_of
from cascade_dagster.kernels.instructions import (
    array_at,
    folded_product,
    part,
    prefetch,
    trailing_zeros,
    viewed_as,
    word_at,
)
from cascade_dagster.kernels.lanes import (
    LANE_FIELDS,
    OPERATION,
    WORD,
    WORD_COUNT,
    fill_nulls,
    is_null,
    read_integers,
    read_words,
)
from cascade_dagster.kernels.native import Bytes, Integers, Kernel, RowNumbers, inlined

BLOCK_ROWS = 248  # With a power of two, the blocks of the scratch array would compete for places in the cache.
BUCKET_SLOTS = 8
WORDS_IN_A_CACHE_LINE = 8
# Where the blocks of the scratch array start. From KEYS on, there is one for each lane of a key, and each null word.
_HASHES, _DOUBTS, _PLACES, _WORDS, _OPERANDS, KEYS = range(0, 6 * BLOCK_ROWS, BLOCK_ROWS)
ABSENT = 0xFFFFFFFF
MAX_INLINE_BYTES = 12

# The fields of a table's header. A table takes no more groups than MAX_GROUPS, and says what its arena lacks.
GROUPS, MAX_GROUPS, ARENA_USED, ARENA_NEEDED, KEY_LANES, HASH_MASK = range(6)
# The words with a bit for each null key: how many there are, and the place of the first, or 0 if slots lack them.
NULL_WORDS, FIRST_NULL_WORD = range(6, 8)
HEADER_FIELDS = 8

INSERT, UPDATE, LOOK_UP, LOOK_UP_WITHOUT_NULLS = range(4)

# A direct table's first slot is for the keys outside its range, and stays empty. Its second is for null.
_NULL_SLOT, FIRST_KEY_SLOT = 1, 2

# The operations of lanes. The lanes of keys come first. An OPERAND is the first half of the next lane's operation.
KEY, TEXT_TAIL, OPERAND = range(3)
COUNT_ROWS, COUNT_NULLS, ADD_INTEGER, ADD_WIDE, ADD_FLOAT, GREATEST, CONTEND, COVARY = range(3, 11)

_LOW_HALF = 0xFFFFFFFF
_ANY_PLACE = 2**48 - 1  # Masking with it tells the compiler that no index is negative.
_MIX, _SCRAMBLE, _SEED = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3, 0x1D8E4E27C47D124F
_PREFETCH_DISTANCE = 16
_MAX_UNPREFETCHED_ROWS = BLOCK_ROWS // 8
_EACH_BYTE = 0x0101010101010101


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
    """Fills the scratch's blocks of keys and null words, and `hashes`. Returns the bytes of long text."""
    count, key_lanes, long_bytes = len(hashes), header[KEY_LANES], 0
    for word in range(header[NULL_WORDS]):
        null_bits = part(scratch, KEYS + BLOCK_ROWS * (key_lanes + word), count)
        for row in range(count):
            null_bits[row] = 0
            hashes[row] = _SEED
    for number in range(key_lanes):
        lane = part(lanes, LANE_FIELDS * number, LANE_FIELDS)
        words = part(scratch, KEYS + BLOCK_ROWS * number, count)
        read_words(lane, start, words)
        if lane[lane_of.VALIDITY]:
            null_bits = part(scratch, KEYS + BLOCK_ROWS * (key_lanes + (number >> 6)), count)
            for row in range(count):
                bit = np.int64(is_null(lane, start + row))
                null_bits[row] |= bit << (number & 63)
                hashes[row] ^= bit * _SCRAMBLE
        if lane[OPERATION] == TEXT_TAIL:
            heads = part(scratch, KEYS + BLOCK_ROWS * (number - 1), count)
            long_bytes += _hash_text(lane, heads, words, hashes)
        else:
            for row in range(count):
                hashes[row] = folded_product(hashes[row] ^ words[row], _MIX)
    hash_mask = header[HASH_MASK]
    for row in range(count):
        hashes[row] = ((hashes[row] * _SCRAMBLE) >> 32) & hash_mask
    return long_bytes


@inlined
def _tag(row_hash: Any) -> Any:
    """Zero is the tag of an empty slot."""
    return max(row_hash & 0xFF, 1)


@inlined
def _first_slot(row_hash: Any, tags: Bytes) -> Any:
    return (((row_hash * (len(tags) >> 3)) >> 32) << 3) & _ANY_PLACE


@inlined
def _zero_bytes(word: Any) -> Any:
    """Returns a word whose lowest set bit is in the first byte that is zero, or 0 if none is."""
    return np.int64(np.uint64(word) - np.uint64(_EACH_BYTE)) & ~word & (_EACH_BYTE << 7)


@inlined
def _guess_places(tags: Bytes, slots: Integers, width: int, scratch: Integers, count: int, inserts: bool) -> None:
    """Finds the first slot with each row's tag. Where an empty slot comes first, it leaves a doubt.

    Unless it `inserts`, such rows all get the spare slot after the last, so that they cost no miss.
    """
    hashes, places, doubts = part(scratch, _HASHES, count), part(scratch, _PLACES, count), part(scratch, _DOUBTS, count)
    for row in range(count):
        prefetch(tags, _first_slot(hashes[min(row + _PREFETCH_DISTANCE, count - 1)], tags))
        slot, wanted = _first_slot(hashes[row], tags), np.int64(np.uint64(_tag(hashes[row])) * np.uint64(_EACH_BYTE))
        while True:
            bucket = word_at(tags, slot)
            candidates = _zero_bytes(bucket ^ wanted) | _zero_bytes(bucket)
            if candidates:
                break
            slot = 0 if slot + BUCKET_SLOTS == len(tags) else slot + BUCKET_SLOTS
        position = trailing_zeros(candidates) >> 3
        is_empty = (bucket >> (8 * position)) & 0xFF == 0
        place = width * (len(tags) if is_empty and not inserts else slot + position)
        places[row], doubts[row] = place, is_empty
        prefetch(slots, place)
        if width > WORDS_IN_A_CACHE_LINE:
            prefetch(slots, place + width - 1)


@inlined
def _recall_places(codes: RowNumbers, place_of_code: RowNumbers, places: Integers) -> int:
    """Returns how many of the codes are new to the index. Their places are negative."""
    new_codes = 0
    for row in range(len(codes)):
        places[row] = np.int64(place_of_code[codes[row]]) - 1
        new_codes += places[row] < 0
    return new_codes


@inlined
def _doubt_guesses(
    header: Integers, lanes: Integers, slots: Integers, arena: Bytes, scratch: Integers, count: int, has_long_text: bool
) -> None:
    """Leaves a zero among the doubts for each row whose slot has its key."""
    places, doubts = part(scratch, _PLACES, count), part(scratch, _DOUBTS, count)
    key_lanes, first_null_word = header[KEY_LANES], header[FIRST_NULL_WORD]
    for number in range(key_lanes + (header[NULL_WORDS] if first_null_word else 0)):
        word = 1 + number if number < key_lanes else first_null_word + number - key_lanes
        given, stored = part(scratch, KEYS + BLOCK_ROWS * number, count), part(slots, word, len(slots) - word)
        if not (has_long_text and number < key_lanes and lanes[LANE_FIELDS * number + OPERATION] == TEXT_TAIL):
            for row in range(count):
                doubts[row] |= stored[places[row] & _ANY_PLACE] ^ given[row]
            continue
        heads = part(scratch, KEYS + BLOCK_ROWS * (number - 1), count)
        for row in range(count):
            is_long = heads[row] & _LOW_HALF > MAX_INLINE_BYTES
            prefetch(arena, stored[places[row] & _ANY_PLACE] if is_long else 0)
        for row in range(count):
            length, tail = heads[row] & _LOW_HALF, stored[places[row] & _ANY_PLACE]
            if length <= MAX_INLINE_BYTES:
                doubts[row] |= tail ^ given[row]
            elif doubts[row] == 0:
                doubts[row] = not _same_text(array_at(given[row], length, np.uint8), part(arena, tail, length))


@inlined
def _is_long_text(lanes: Integers, number: int, slot: Integers) -> Any:
    """Returns whether the slot's word for this lane is a place in the arena."""
    return lanes[LANE_FIELDS * number + OPERATION] == TEXT_TAIL and slot[number] & _LOW_HALF > MAX_INLINE_BYTES


@inlined
def _has_key(header: Integers, lanes: Integers, scratch: Integers, row: int, slot: Integers, arena: Bytes) -> bool:
    for number in range(header[KEY_LANES]):
        given = scratch[KEYS + BLOCK_ROWS * number + row]
        if _is_long_text(lanes, number, slot):
            length = slot[number] & _LOW_HALF
            if not _same_text(array_at(given, length, np.uint8), part(arena, slot[1 + number], length)):
                return False
        elif given != slot[1 + number]:
            return False
    difference = 0
    for word in range(header[NULL_WORDS] if header[FIRST_NULL_WORD] else 0):
        null_bits = scratch[KEYS + BLOCK_ROWS * (header[KEY_LANES] + word) + row]
        difference |= null_bits ^ slot[header[FIRST_NULL_WORD] + word]
    return difference == 0


@inlined
def _store_key(header: Integers, lanes: Integers, scratch: Integers, row: int, slot: Integers, arena: Bytes) -> None:
    for number in range(header[KEY_LANES]):
        slot[1 + number] = scratch[KEYS + BLOCK_ROWS * number + row]
        if _is_long_text(lanes, number, slot):
            length, used = slot[number] & _LOW_HALF, header[ARENA_USED]
            text, kept = array_at(slot[1 + number], length, np.uint8), part(arena, used, length)
            for position in range(length):
                kept[position] = text[position]
            slot[1 + number] = used
            header[ARENA_USED] = used + length
    for word in range(header[NULL_WORDS] if header[FIRST_NULL_WORD] else 0):
        slot[header[FIRST_NULL_WORD] + word] = scratch[KEYS + BLOCK_ROWS * (header[KEY_LANES] + word) + row]


@inlined
def _add_integers(states: Integers, places: Integers, lows: Integers, highs: Integers) -> None:
    """Adds in 128 bits. Without `highs`, the values are of 64 bits."""
    is_wide = len(highs) > 0
    for row in range(len(places)):
        at, low = places[row] & _ANY_PLACE, lows[row]
        total = np.uint64(states[at]) + np.uint64(low)
        states[at] = np.int64(total)
        states[at + 1] += (highs[row] if is_wide else low >> 63) + np.int64(total < np.uint64(low))


@inlined
def _contend(states: Integers, best_count: int, places: Integers, words: Integers) -> None:
    """Keeps each group's greatest words, in rising order."""
    for row in range(len(places)):
        at, word = places[row] & _ANY_PLACE, words[row]
        if word > states[at]:
            last = at + best_count - 1
            while at < last and states[at + 1] < word:
                states[at] = states[at + 1]
                at += 1
            states[at] = word


@inlined
def _covary(states: Integers, at: Any, first: float, second: float) -> None:
    """Welford's update of a count, two means, and the sum of their deviations' products."""
    moments = viewed_as(states, np.float64)
    moments[at] += 1
    share, shift = 1 / moments[at], first - moments[at + 1]
    moments[at + 1] += shift * share
    moments[at + 2] += (second - moments[at + 2]) * share
    moments[at + 3] += shift * (second - moments[at + 2])


@inlined
def _accumulate(
    lanes: Integers, number: int, start: int, states: Integers, places: Integers, scratch: Integers
) -> None:
    """Applies one lane's operation to a block, whose words are in the scratch. `states` starts at the lane's word."""
    lane, count = part(lanes, LANE_FIELDS * number, LANE_FIELDS), len(places)
    operation, words, operands = lane[OPERATION], part(scratch, _WORDS, count), part(scratch, _OPERANDS, count)
    if operation == COUNT_ROWS:
        for row in range(count):
            states[places[row] & _ANY_PLACE] += 1
    elif operation == COUNT_NULLS:
        for row in range(count):
            states[places[row] & _ANY_PLACE] += words[row]
    elif operation == ADD_INTEGER:
        _add_integers(states, places, words, part(scratch, _OPERANDS, 0))
    elif operation == ADD_WIDE:
        _add_integers(states, places, operands, words)
    elif operation == ADD_FLOAT:
        totals, values = viewed_as(states, np.float64), viewed_as(words, np.float64)
        for row in range(count):
            totals[places[row] & _ANY_PLACE] += values[row]
    elif operation == GREATEST:
        for row in range(count):
            at = places[row] & _ANY_PLACE
            states[at] = max(states[at], words[row])
    elif operation == CONTEND:
        _contend(states, lane[WORD_COUNT], places, words)
    elif operation == COVARY:
        firsts, seconds = viewed_as(operands, np.float64), viewed_as(words, np.float64)
        first_lane = part(lanes, LANE_FIELDS * (number - 1), LANE_FIELDS)
        has_nulls = lane[lane_of.VALIDITY] | first_lane[lane_of.VALIDITY]
        for row in range(count):
            if not (has_nulls and (is_null(lane, start + row) or is_null(first_lane, start + row))):
                _covary(states, places[row] & _ANY_PLACE, firsts[row], seconds[row])


@Kernel
def find_groups(
    mode: int,
    header: Integers,
    tags: Bytes,
    slots: Integers,
    slot_of_group: RowNumbers,
    arena: Bytes,
    blank_slot: Integers,
    place_of_code: RowNumbers,
    all_codes: RowNumbers,
    lanes: Integers,
    scratch: Integers,
    start: int,
    all_groups: RowNumbers,
    all_marks: Bytes,
) -> int:
    """Writes the group of each input row from `start` on. To INSERT, it adds missing groups and updates the states.

    It marks the rows that began a group, or with a CONTEND lane, those that are among their group's greatest so far.
    Returns the row at which it stopped, which is before the end if the table must grow.

    A look-up has no codes. An UPDATE goes by the codes alone, and stops at a block that has a new one.
    """
    width, key_lanes = len(blank_slot), header[KEY_LANES]
    spare_place = len(tags) * width
    while start < len(all_groups):
        count = min(BLOCK_ROWS, len(all_groups) - start)
        groups, marks = part(all_groups, start, count), part(all_marks, start, count)
        hashes, places = part(scratch, _HASHES, count), part(scratch, _PLACES, count)
        doubts = part(scratch, _DOUBTS, count)
        codes = part(all_codes, start, count) if len(all_codes) else all_codes
        unplaced = _recall_places(codes, place_of_code, places) if len(codes) else count
        if unplaced and mode == UPDATE:
            return start
        for row in range(count):
            marks[row] = 0
        if unplaced:
            long_bytes = _read_keys(header, lanes, start, scratch, hashes)
            if mode == INSERT:
                header[ARENA_NEEDED] = header[ARENA_USED] + long_bytes
                if header[GROUPS] + count > header[MAX_GROUPS] or header[ARENA_NEEDED] > len(arena):
                    return start
            if len(codes) and unplaced <= _MAX_UNPREFETCHED_ROWS:
                for row in range(count):
                    doubts[row] = places[row] < 0
                    places[row] = width * _first_slot(hashes[row], tags) if doubts[row] else places[row]
            else:
                _guess_places(tags, slots, width, scratch, count, mode == INSERT)
                _doubt_guesses(header, lanes, slots, arena, scratch, count, long_bytes > 0)
            for row in range(0 if mode == INSERT else count):
                doubts[row] &= -np.int64(places[row] != spare_place)
            for row in range(count):
                if not doubts[row]:
                    continue
                place = places[row] & _ANY_PLACE
                while slots[place] != 0:
                    has_hash = (slots[place] >> 32) & _LOW_HALF == hashes[row]
                    if has_hash and _has_key(header, lanes, scratch, row, part(slots, place, width), arena):
                        break
                    place = 0 if place + width == spare_place else (place + width) & _ANY_PLACE
                places[row] = place
                if slots[place] == 0 and mode == INSERT:
                    slot = part(slots, place, width)
                    for word in range(1 + key_lanes, width):
                        slot[word] = blank_slot[word]
                    _store_key(header, lanes, scratch, row, slot, arena)
                    slot_of_group[header[GROUPS]] = place // width
                    tags[place // width] = _tag(hashes[row])
                    header[GROUPS] += 1
                    slot[0] = (hashes[row] << 32) | header[GROUPS]
                    marks[row] = 1
            for row in range(len(codes)):
                place_of_code[codes[row]] = places[row] + 1
        for row in range(count):
            groups[row] = (slots[places[row] & _ANY_PLACE] - 1) & _LOW_HALF

        for word in range(header[NULL_WORDS] if mode == LOOK_UP_WITHOUT_NULLS else 0):
            null_bits = part(scratch, KEYS + BLOCK_ROWS * (key_lanes + word), count)
            for row in range(count):
                groups[row] = ABSENT if null_bits[row] else np.int64(groups[row])
        for number in range(key_lanes, len(lanes) // LANE_FIELDS):
            lane = part(lanes, LANE_FIELDS * number, LANE_FIELDS)
            operation = lane[OPERATION]
            if operation == COUNT_NULLS and lane[lane_of.VALIDITY] == 0:
                continue
            words = part(scratch, _OPERANDS if operation == OPERAND else _WORDS, count)
            states = part(slots, lane[WORD], len(slots) - lane[WORD])
            if operation != COUNT_ROWS:
                read_words(lane, start, words)
            if mode <= UPDATE:
                _accumulate(lanes, number, start, states, places, scratch)
            for row in range(count if operation == CONTEND else 0):
                marks[row] = groups[row] != ABSENT and words[row] >= states[places[row] & _ANY_PLACE]
        start += count
    return start


@Kernel
def find_regions(
    header: Integers, lanes: Integers, scratch: Integers, all_regions: RowNumbers, sizes: RowNumbers
) -> int:
    """Writes in which of the table's equal regions each row's probe starts, and adds up how many rows each gets."""
    for start in range(0, len(all_regions), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(all_regions) - start)
        hashes, regions = part(scratch, _HASHES, count), part(all_regions, start, count)
        _read_keys(header, lanes, start, scratch, hashes)
        for row in range(count):
            regions[row] = (hashes[row] * len(sizes)) >> 32
            sizes[regions[row]] += 1
    return 0


@inlined
def _read_places(
    lane: Integers, start: int, least: int, length: Any, first: Any, outside: Any, null: Any, places: Integers
) -> None:
    """Numbers the values in a range of this `length` from `first` on. Others get the place `outside`, or `null`."""
    read_integers(lane, start, places)
    for row in range(len(places)):
        distance = np.uint64(places[row]) - np.uint64(least)  # A value below the least wraps to far above it.
        places[row] = first + np.int64(distance) if distance < np.uint64(length) else outside
    if lane[lane_of.VALIDITY]:
        fill_nulls(lane, start, np.int64(null), places)


@Kernel
def add_digit(lane: Integers, least: int, base: int, scratch: Integers, all_codes: RowNumbers) -> int:
    """Appends a digit to each row's code: 0 for null, or else 1 more than the value's distance from the least.

    Returns whether all the digits were below the base.
    """
    for start in range(0, len(all_codes), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(all_codes) - start)
        digits, codes = part(scratch, 0, count), part(all_codes, start, count)
        _read_places(lane, start, least, base - 1, first=1, outside=-1, null=0, places=digits)
        all_digits = np.int64(0)
        for row in range(count):
            all_digits |= digits[row]
            codes[row] = np.uint32(codes[row] * np.uint32(base)) + np.uint32(digits[row])
        if all_digits < 0:
            return 0
    return 1


@Kernel
def find_directly(
    mode: int,
    slots: RowNumbers,
    min_key: int,
    group_count: int,
    lane: Integers,
    scratch: Integers,
    all_groups: RowNumbers,
) -> int:
    """Writes each row's group, by a table with a slot for each key in a range. Returns the new number of groups."""
    key_slots, null_slot = len(slots) - FIRST_KEY_SLOT, 0 if mode == LOOK_UP_WITHOUT_NULLS else _NULL_SLOT
    for start in range(0, len(all_groups), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(all_groups) - start)
        places, groups = part(scratch, 0, count), part(all_groups, start, count)
        _read_places(lane, start, min_key, key_slots, first=FIRST_KEY_SLOT, outside=0, null=null_slot, places=places)
        for row in range(count if mode == INSERT else 0):
            if slots[places[row] & _ANY_PLACE] == 0:
                group_count += 1
                slots[places[row] & _ANY_PLACE] = group_count
        for row in range(count):
            groups[row] = (np.int64(slots[places[row] & _ANY_PLACE]) - 1) & _LOW_HALF
    return group_count


@Kernel
def find_bits(mode: int, bits: Bytes, min_key: int, lane: Integers, scratch: Integers, all_flags: Bytes) -> int:
    """Flags the rows whose key has its bit set, after setting it to INSERT. The last bit is for all other keys."""
    last_bit = np.uint64(8 * len(bits) - 1)
    for start in range(0, len(all_flags), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(all_flags) - start)
        keys, flags = part(scratch, 0, count), part(all_flags, start, count)
        read_integers(lane, start, keys)
        for row in range(count if mode == INSERT else 0):
            bits[(keys[row] - min_key) >> 3] |= 1 << ((keys[row] - min_key) & 7)
        for row in range(count):
            bit = min(np.uint64(keys[row]) - np.uint64(min_key), last_bit)
            flags[row] = (bits[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & np.uint64(1)
        for row in range(count if lane[lane_of.VALIDITY] else 0):
            flags[row] = 0 if is_null(lane, start + row) else flags[row]
    return 0


@Kernel
def move_slots(old: Integers, old_width: int, tags: Bytes, new: Integers, width: int, slot_of_group: RowNumbers) -> int:
    """Moves the groups into an empty table of more or wider slots. Both are in hash order, so few accesses miss."""
    for old_slot in range(len(old) // old_width):
        start = old_slot * old_width
        if old[start] != 0:
            row_hash = (old[start] >> 32) & _LOW_HALF
            slot = _first_slot(row_hash, tags)
            while _zero_bytes(word_at(tags, slot)) == 0:
                slot = 0 if slot + BUCKET_SLOTS == len(tags) else slot + BUCKET_SLOTS
            slot += trailing_zeros(_zero_bytes(word_at(tags, slot))) >> 3
            tags[slot] = _tag(row_hash)
            for word in range(min(old_width, width)):
                new[slot * width + word] = old[start + word]
            slot_of_group[(old[start] - 1) & _LOW_HALF] = slot
    return 0
