"""Reads Arrow columns within a kernel, as one 64-bit word for each row.

A lane is a record of integers that says where a column is, and how its values become words. Every type of key and of
operand passes through here, so the loops after it are compiled for words alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels.instructions import array_at, part, viewed_as
from cascade_dagster.kernels.native import Integers, inlined

# Where the column is. VALIDITY is 0 without nulls. BUFFERS lists the address and length of each buffer of long text.
VALUES, VALUE_BYTES, ROWS, VALIDITY, FIRST_BIT, BUFFERS, BUFFER_COUNT = range(7)
# How it is read. A word is XORed with FLIP, and a null becomes FILLER.
ENCODING, FLIP, FILLER = range(7, 10)
# What a table does with it: the operation, the first word of a group's row that this changes, and how many words.
OPERATION, WORD, WORD_COUNT = range(10, 13)
LANE_FIELDS = 13

LOW_WORD = 0
"""An integer of 32 or 64 bits, or the first half of a 128-bit value or of a view of text."""
HIGH_WORD = 1
AS_FLOAT = 2
"""The bits of the float that is nearest to an integer."""
FLOAT_KEY = 3
"""An integer that sorts as the float does. All NaNs are equal and the greatest, and the two zeros are equal."""
FLOAT_NAN_LAST = 4
"""The same, but it keeps the sign of a zero."""
FLOAT_NAN_FIRST = 5
NOTHING = 6
"""Zero, so that only the filler of nulls counts."""

MAX_WORD = 2**63 - 1
MIN_WORD = -(2**63)

_ROWS_PER_MASK = 56  # Their bits fit a word wherever in a byte they start.


@inlined
def is_null(lane: Integers, row: int) -> Any:
    if lane[VALIDITY] == 0:
        return False
    bits, bit = array_at(lane[VALIDITY], (lane[FIRST_BIT] + lane[ROWS] + 7) >> 3, np.uint8), lane[FIRST_BIT] + row
    return (np.int64(bits[bit >> 3]) >> (bit & 7)) & 1 == 0


@inlined
def fill_nulls(lane: Integers, start: int, filler: Any, words: Integers) -> None:
    """Replaces the words of the null rows, with no branch for each, since nulls may come at random."""
    validity = array_at(lane[VALIDITY], (lane[FIRST_BIT] + lane[ROWS] + 7) >> 3, np.uint8)
    for done in range(0, len(words), _ROWS_PER_MASK):
        run, first_bit = part(words, done, min(_ROWS_PER_MASK, len(words) - done)), lane[FIRST_BIT] + start + done
        mask = np.int64(0)
        for byte in range(((first_bit & 7) + len(run) + 7) >> 3):
            mask |= np.int64(validity[(first_bit >> 3) + byte]) << 8 * byte
        mask >>= first_bit & 7
        for row in range(len(run)):
            kept = -((mask >> row) & 1)
            run[row] = run[row] & kept | filler & ~kept


@inlined
def read_integers(lane: Integers, start: int, words: Integers) -> None:
    """Fills `words` with the values of 32 or 64 bits from row `start` on, whatever lies under the nulls."""
    address, count = lane[VALUES] + start * lane[VALUE_BYTES], len(words)
    if lane[VALUE_BYTES] == 4:
        narrow = array_at(address, min(count, lane[ROWS] - start), np.int32)
        for row in range(count):
            words[row] = narrow[row]
    else:
        plain = array_at(address, min(count, lane[ROWS] - start), np.int64)
        for row in range(count):
            words[row] = plain[row]


@inlined
def read_words(lane: Integers, start: int, words: Integers) -> None:
    """Fills `words` with those of the rows from `start` on."""
    encoding, size, flip, count = lane[ENCODING], lane[VALUE_BYTES], lane[FLIP], len(words)
    address, floats = lane[VALUES] + start * size, viewed_as(words, np.float64)
    if encoding == NOTHING:
        for row in range(count):
            words[row] = 0
    elif size < 16:
        read_integers(lane, start, words)
    else:
        halves = array_at(address, 2 * min(count, lane[ROWS] - start), np.int64)
        half = 1 if encoding == HIGH_WORD else 0
        if encoding == AS_FLOAT:
            for row in range(count):
                low = halves[2 * row]
                floats[row] = (np.float64(halves[2 * row + 1]) + (low < 0)) * 2.0**64 + np.float64(low)
        else:
            for row in range(count):
                words[row] = halves[2 * row + half]

    if encoding == AS_FLOAT and size < 16:
        for row in range(count):
            floats[row] = words[row]
    elif FLOAT_KEY <= encoding <= FLOAT_NAN_FIRST:
        nan = MIN_WORD + 1 if encoding == FLOAT_NAN_FIRST else MAX_WORD - 1
        negative_zero = 0 if encoding == FLOAT_KEY else -1
        for row in range(count):
            word = words[row] ^ ((words[row] >> 63) & MAX_WORD)
            word = negative_zero if word == -1 else word
            words[row] = word if floats[row] == floats[row] else nan
    if flip:
        for row in range(count):
            words[row] ^= flip
    if lane[VALIDITY]:
        fill_nulls(lane, start, lane[FILLER], words)
