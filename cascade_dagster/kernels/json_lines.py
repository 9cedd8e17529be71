"""Proves that each line of a block is one valid JSON object, and finds the values of some of its top-level fields.

A block must end with a line break, at which every loop here stops. A function that reads a token returns the position
after it, or `INVALID`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels.instructions import word_at
from cascade_dagster.kernels.native import Bytes, Integers, Kernel, RowNumbers, inlined

INVALID = -1
NULL, BOOLEAN, INTEGER, FRACTION, STRING, NESTED = 1, 2, 4, 8, 16, 32
"""The kinds of value, as bits."""

NAME_START, NAME_LENGTH, ALLOWED_KINDS, COLUMN, LAST_LINE, FIELD_WORDS = range(6)
"""A field's record. `COLUMN` is negative if its values are not wanted, and `LAST_LINE` is where it was last met."""

_MAX_DEPTH = 60  # The open brackets are the bits of one word.
_TAB, _NEWLINE, _RETURN, _SPACE, _QUOTE, _BACKSLASH, _SLASH = b'\t\n\r "\\/'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _COMMA, _COLON = b"{}[],:"
_PLUS, _MINUS, _POINT, _ZERO, _NINE = b"+-.09"
_A, _B, _E, _F, _L, _N, _R, _S, _T, _U = b"abeflnrstu"
_LOWER_CASE = 0x20
_ONES = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


@inlined
def _at(array: Any, position: Any) -> Any:
    """An unsigned index spares the test for a negative one."""
    return np.int64(array[np.uint64(position)])


@inlined
def _in_every_byte(byte: int) -> Any:
    return _ONES * np.uint64(byte)


@inlined
def _first_marked_byte(marks: Any) -> Any:
    """Returns the index of the first byte whose high bit is set."""
    bytes_before = ((marks - np.uint64(1)) & ~marks & _HIGH_BITS) >> np.uint64(7)
    return np.int64((bytes_before * _ONES) >> np.uint64(56))


@inlined
def _after_spaces(block: Bytes, position: Any) -> Any:
    byte = _at(block, position)
    while byte <= _SPACE and (byte == _SPACE or byte == _TAB or byte == _RETURN):  # noqa: SIM109
        position += 1
        byte = _at(block, position)
    return position


@inlined
def _after_plain_text(block: Bytes, position: Any) -> Any:
    """Returns the position of the next quote, backslash or control character."""
    while position + 8 <= len(block):
        word = np.uint64(word_at(block, position))
        quotes, backslashes = word ^ _in_every_byte(_QUOTE), word ^ _in_every_byte(_BACKSLASH)
        marks = ((quotes - _ONES) | (backslashes - _ONES) | (word - _in_every_byte(_SPACE))) & ~word & _HIGH_BITS
        if marks:
            return position + _first_marked_byte(marks)
        position += 8
    while _at(block, position) >= _SPACE and _at(block, position) != _QUOTE and _at(block, position) != _BACKSLASH:
        position += 1
    return position


@inlined
def _after_digits(block: Bytes, position: Any) -> Any:
    while position + 8 <= len(block):
        values = np.uint64(word_at(block, position)) ^ _in_every_byte(_ZERO)
        marks = ((values + _in_every_byte(0x80 - 10)) | values) & _HIGH_BITS
        if marks:
            return position + _first_marked_byte(marks)
        position += 8
    while _ZERO <= _at(block, position) <= _NINE:
        position += 1
    return position


@inlined
def _code_unit(block: Bytes, position: Any) -> Any:
    """Returns the number in an escape with four hexadecimal digits, or `INVALID`."""
    if _at(block, position) != _BACKSLASH or _at(block, position + 1) != _U:
        return INVALID
    unit = 0
    for offset in range(2, 6):
        byte = _at(block, position + offset)
        if _ZERO <= byte <= _NINE:
            unit = 16 * unit + byte - _ZERO
        elif _A <= byte | _LOWER_CASE <= _F:
            unit = 16 * unit + (byte | _LOWER_CASE) - _A + 10
        else:
            return INVALID
    return unit


@inlined
def _after_string(block: Bytes, position: Any) -> Any:
    """It starts after the opening quote. Half of a surrogate pair is invalid."""
    while True:
        position = _after_plain_text(block, position)
        if _at(block, position) != _BACKSLASH:
            return position + 1 if _at(block, position) == _QUOTE else INVALID
        if _at(block, position + 1) in (_QUOTE, _BACKSLASH, _SLASH, _B, _F, _N, _R, _T):
            position += 2
            continue
        unit = _code_unit(block, position)
        position += 6
        if unit == INVALID or 0xDC00 <= unit <= 0xDFFF:
            return INVALID
        if 0xD800 <= unit <= 0xDBFF:
            if not 0xDC00 <= _code_unit(block, position) <= 0xDFFF:
                return INVALID
            position += 6


@inlined
def _are_next(block: Bytes, position: Any, first: int, second: int, third: int) -> Any:
    return _at(block, position) == first and _at(block, position + 1) == second and _at(block, position + 2) == third


@inlined
def _after_scalar(block: Bytes, position: Any) -> tuple[Any, int]:
    """Also returns the value's kind."""
    byte = _at(block, position)
    if byte == _QUOTE:
        return _after_string(block, position + 1), STRING
    if byte == _N:
        return (position + 4 if _are_next(block, position + 1, _U, _L, _L) else INVALID), NULL
    if byte == _T:
        return (position + 4 if _are_next(block, position + 1, _R, _U, _E) else INVALID), BOOLEAN
    if byte == _F:
        is_false = _at(block, position + 1) == _A and _are_next(block, position + 2, _L, _S, _E)
        return (position + 5 if is_false else INVALID), BOOLEAN
    start = position + 1 if byte == _MINUS else position
    position, kind = _after_digits(block, start), INTEGER
    if position == start or (_at(block, start) == _ZERO and position > start + 1):
        return INVALID, kind
    if _at(block, position) == _POINT:
        start = position + 1
        position, kind = _after_digits(block, start), FRACTION
    if position > start and _at(block, position) | _LOWER_CASE == _E:
        start = position + 2 if _at(block, position + 1) in (_PLUS, _MINUS) else position + 1
        position, kind = _after_digits(block, start), FRACTION
    return (position if position > start else INVALID), kind


@inlined
def _after_colon(block: Bytes, position: Any) -> Any:
    position = _after_spaces(block, position)
    return _after_spaces(block, position + 1) if _at(block, position) == _COLON else INVALID


@inlined
def _after_value(block: Bytes, position: Any) -> tuple[Any, int]:
    """Also returns the value's kind. The lowest bit of `are_objects` stands for the innermost open bracket."""
    depth, are_objects = 0, 0
    while True:
        if are_objects & 1:
            position = _after_string(block, position + 1) if _at(block, position) == _QUOTE else INVALID
            position = INVALID if position == INVALID else _after_colon(block, position)
            if position == INVALID:
                return INVALID, NESTED
        byte = _at(block, position)
        if byte | _LOWER_CASE == _OPEN_OBJECT:  # The two opening brackets differ only in that bit.
            if depth == _MAX_DEPTH:
                return INVALID, NESTED
            depth, are_objects = depth + 1, 2 * are_objects + (1 if byte == _OPEN_OBJECT else 0)
            position = _after_spaces(block, position + 1)
            if _at(block, position) != (_CLOSE_OBJECT if are_objects & 1 else _CLOSE_ARRAY):
                continue
        else:
            position, kind = _after_scalar(block, position)
            if depth == 0 or position == INVALID:
                return position, kind
            position = _after_spaces(block, position)
        while _at(block, position) == (_CLOSE_OBJECT if are_objects & 1 else _CLOSE_ARRAY):
            depth, are_objects = depth - 1, are_objects >> 1
            if depth == 0:
                return position + 1, NESTED
            position = _after_spaces(block, position + 1)
        if _at(block, position) != _COMMA:
            return INVALID, NESTED
        position = _after_spaces(block, position + 1)


@inlined
def _is_named(block: Bytes, start: Any, length: Any, names: Bytes, name_start: Any) -> Any:
    """The `names` end with a word of padding."""
    offset = 0
    while offset < length and start + offset + 8 <= len(block):
        difference = np.uint64(word_at(block, start + offset) ^ word_at(names, name_start + offset))
        if difference << np.uint64(8 * max(offset + 8 - length, 0)):
            return False
        offset += 8
    while offset < length and _at(block, start + offset) == _at(names, name_start + offset):
        offset += 1
    return offset >= length


@inlined
def _record_of(block: Bytes, start: Any, length: Any, names: Bytes, fields: Integers, previous: Any) -> Any:
    """Returns where the field's record is, or `INVALID`. Most lines have their fields in the order of the records."""
    record, searched = previous, 0
    while searched < len(fields):
        record = record + FIELD_WORDS if record + FIELD_WORDS < len(fields) else 0
        has_length = _at(fields, record + NAME_LENGTH) == length
        if has_length and _is_named(block, start, length, names, _at(fields, record + NAME_START)):
            return record
        searched += FIELD_WORDS
    return INVALID


@Kernel
def find_values(
    block: Bytes, names: Bytes, fields: Integers, allows_others: int, column_count: int, spans: RowNumbers
) -> int:
    """Returns the number of lines, or `INVALID`. For each line and column, `spans` gets a value's start and length.

    The length is zero for a null or an absent field. It also refuses a blank line, a listed field that comes twice or
    with a kind that is not allowed, an escape in a top-level name, and more values than `spans` has room for.
    """
    position, line = 0, 0
    while position < len(block):
        position = _after_spaces(block, position)
        first_span = 2 * column_count * line
        if _at(block, position) != _OPEN_OBJECT or first_span + 2 * column_count > len(spans):
            return INVALID
        for column in range(column_count):
            spans[first_span + 2 * column + 1] = 0
        position = _after_spaces(block, position + 1)
        previous, has_more = -FIELD_WORDS, _at(block, position) != _CLOSE_OBJECT
        while has_more:
            if _at(block, position) != _QUOTE:
                return INVALID
            name_stop = _after_plain_text(block, position + 1)
            start = _after_colon(block, name_stop + 1) if _at(block, name_stop) == _QUOTE else INVALID
            if start == INVALID:
                return INVALID
            record = _record_of(block, position + 1, name_stop - position - 1, names, fields, previous)
            stop, kind = _after_value(block, start)
            if stop == INVALID or (record == INVALID and not allows_others):
                return INVALID
            if record != INVALID:
                if _at(fields, record + LAST_LINE) == line or not kind & _at(fields, record + ALLOWED_KINDS):
                    return INVALID
                fields[record + LAST_LINE], previous, column = line, record, _at(fields, record + COLUMN)
                if column >= 0 and kind != NULL:
                    spans[first_span + 2 * column], spans[first_span + 2 * column + 1] = start, stop - start
            position = _after_spaces(block, stop)
            has_more = _at(block, position) == _COMMA
            if has_more:
                position = _after_spaces(block, position + 1)
        if _at(block, position) != _CLOSE_OBJECT:
            return INVALID
        position = _after_spaces(block, position + 1)
        if _at(block, position) != _NEWLINE:
            return INVALID
        position, line = position + 1, line + 1
    return line


@Kernel
def copy_values(
    block: Bytes, spans: RowNumbers, column_count: int, column: int, offsets: Integers, texts: Bytes
) -> int:
    """Copies one column's values into `texts`, each to its offset."""
    for line in range(len(offsets) - 1):
        start, offset = _at(spans, 2 * (column_count * line + column)), _at(offsets, line)
        for index in range(_at(offsets, line + 1) - offset):
            texts[np.uint64(offset + index)] = _at(block, start + index)
    return 0
