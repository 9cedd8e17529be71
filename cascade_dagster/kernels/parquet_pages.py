"""Decodes the pages of one flat Parquet column, for chosen rows only.

All the values that the pages spell out, in dictionaries or plainly, go into one table. A row is then a code, which is
its value's place there. So a filter can be tried once on each value of a dictionary, and the values of the rows that it
drops are never copied. The bytes are not trusted: at any fault a kernel returns `UNREADABLE`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cascade_dagster.kernels.instructions import array_at, count_ones, part, swap_bytes, viewed_as, word_at
from cascade_dagster.kernels.native import BriefKernel, Bytes, Integers, Kernel, RowNumbers, inlined

UNREADABLE = -1
MIN_PAGE_BYTES = 8
"""A shorter page must be padded, since pages are read by words."""

# The fields of a page. OFFSET is that of its stored bytes in its CHUNK, and BYTES is their size once decompressed.
# The ADDRESS of those bytes is 0 until the caller has decompressed them, unless they can be read where they lie.
ADDRESS, CHUNK, OFFSET, STORED_BYTES, BYTES, IS_COMPRESSED, MAX_VALUES, KIND, LEVELS, LEVEL_BYTES = range(10)
# Its first row, its ROWS (or a dictionary's values), and which of the chosen rows are its own.
FIRST_ROW, ROWS, FIRST_CHOSEN, CHOSEN = range(10, 14)
# `read_column` adds where its values START, their places in the table, and whether any points into the page.
START, FIRST_VALUE, VALUES, HAS_LONG_TEXT = range(14, 18)
PAGE_FIELDS = 18
DICTIONARY, PLAIN, INDEXED = range(3)
UNCOMPRESSED, SNAPPY, OTHER_CODEC = range(3)

# The fields of a column. Its last two are results.
CODEC, IS_OPTIONAL, VALUE_BYTES, IS_BIG_ENDIAN, VALUE_COUNT, NULL_COUNT = range(6)

TEXT = 0
"""In place of VALUE_BYTES. The table then has Arrow's views."""

# A page header's integers are kept by their Thrift field numbers, and those of its inner struct from _INNER on.
_INNER = 9
HEADER_FIELDS = 2 * _INNER
_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 1, 2, 3
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_FALSE, _I16, _I64, _BINARY, _STRUCT = 2, 4, 6, 8, 12
_MAX_DEPTH = 4
_LITERAL_OF_ONE_LENGTH_BYTE = 60

_MAX_INLINE_BYTES = 12
_LOW_HALF = 0xFFFFFFFF
_IS_NULL = 1 << 31
_ANY_PLACE = 2**48 - 1  # Masking with it tells the compiler that no index is negative.


@inlined
def _varint(content: Bytes, at: int) -> tuple[Any, Any]:
    """Returns a number of up to 35 bits and the place after it, which is past the end if it is cut short."""
    number, shift = np.int64(0), 0
    while at < len(content):
        byte = np.int64(content[at & _ANY_PLACE])
        number |= (byte & 0x7F) << shift if shift < 35 else 0
        at += 1
        shift += 7
        if byte < 0x80:
            return number, at
    return number, len(content) + 1


@inlined
def _word_from(content: Bytes, bit: Any) -> Any:
    """Returns at least 57 bits from this one on, or 64 from the start of a byte. Those past the end have no meaning."""
    start = min(bit >> 3, len(content) - 8)
    return word_at(content, start) >> ((bit - 8 * start) & 63)


@inlined
def _read_header(chunk: Bytes, at: int, fields: Integers) -> Any:
    """Reads a struct in Thrift's compact protocol. Returns the place after it."""
    for place in range(HEADER_FIELDS):
        fields[place] = 0
    depth, field, outer_fields = 0, np.int64(0), np.int64(0)
    while at < len(chunk):
        step, kind = np.int64(chunk[at]) >> 4, np.int64(chunk[at]) & 15
        at += 1
        field = (field + step) & 0xFF
        value = kind
        if kind == 0 and depth == 0:
            return at
        if kind == 0:
            depth, field, outer_fields = depth - 1, outer_fields & 0xFF, outer_fields >> 8
        elif step == 0 or depth == _MAX_DEPTH:
            break
        elif kind == _STRUCT:
            depth, field, outer_fields = depth + 1, np.int64(0), outer_fields << 8 | field
        elif kind <= _FALSE or _I16 <= kind <= _I64 or kind == _BINARY:
            if kind > _FALSE:
                number, at = _varint(chunk, at)
                value = (number >> 1) ^ -(number & 1)
                at += number if kind == _BINARY else 0
            if depth < 2 and field < _INNER:
                fields[depth * _INNER + field] = value
        else:
            break
    return len(chunk) + 1


@inlined
def _start_of_plain_bytes(stored: Bytes, size: int, codec: int) -> Any:
    """Returns where the page's bytes lie as they are, if they do. Snappy often leaves packed indices so."""
    start = len(stored) - size
    if size < MIN_PAGE_BYTES or start < 0 or codec == OTHER_CODEC:
        return UNREADABLE
    if codec == UNCOMPRESSED:
        return 0
    declared_size, tag_at = _varint(stored, 0)
    length_bytes = start - tag_at - 1
    if declared_size != size or not 1 <= length_bytes <= 4:
        return UNREADABLE
    is_literal = stored[tag_at] == (_LITERAL_OF_ONE_LENGTH_BYTE + length_bytes - 1) << 2
    return (
        start if is_literal and word_at(stored, tag_at + 1) & ((1 << 8 * length_bytes) - 1) == size - 1 else UNREADABLE
    )


@inlined
def _rows_before(rows: RowNumbers, row: Any) -> int:
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@BriefKernel
def list_pages(column: Integers, chunks: Integers, chosen: RowNumbers, fields: Integers, pages: Integers) -> int:
    """Returns how many pages the chosen rows need, and lists as many as fit.

    `chunks` has each one's address, its bytes, its first row and the row after its last.
    """
    count, codec, is_optional = 0, column[CODEC], column[IS_OPTIONAL]
    for number in range(len(chunks) // 4):
        chunk = array_at(chunks[4 * number], chunks[4 * number + 1], np.uint8)
        at, first_row, end_row = 0, chunks[4 * number + 2], chunks[4 * number + 3]
        while first_row < end_row:
            is_first = at == 0
            at = _read_header(chunk, at, fields)
            page_type, rows, encoding = fields[_TYPE], fields[_INNER + 1], fields[_INNER + 2]
            level_bytes, page_codec = 0, codec
            is_sound = page_type == _DICTIONARY_PAGE and is_first and encoding <= _PLAIN_DICTIONARY
            if page_type == _DATA_PAGE:
                is_sound = fields[_INNER + 3] == _RLE or not is_optional
            elif page_type == _DATA_PAGE_V2:
                encoding, level_bytes = fields[_INNER + 4], fields[_INNER + 5]
                is_sound, page_codec = fields[_INNER + 6] == 0, UNCOMPRESSED if fields[_INNER + 7] == _FALSE else codec
            stored_bytes, page_bytes = fields[_COMPRESSED_SIZE] - level_bytes, fields[_UNCOMPRESSED_SIZE] - level_bytes
            is_sound &= (encoding == _PLAIN) | (encoding == _PLAIN_DICTIONARY) | (encoding == _RLE_DICTIONARY)
            is_sound &= (rows | level_bytes | stored_bytes | page_bytes) >= 0
            if not is_sound or at + level_bytes + stored_bytes > len(chunk):
                return UNREADABLE
            kind = DICTIONARY if page_type == _DICTIONARY_PAGE else PLAIN if encoding == _PLAIN else INDEXED
            next_row = first_row if kind == DICTIONARY else first_row + rows
            first_chosen = _rows_before(chosen, first_row)
            chosen_count = _rows_before(chosen, next_row) - first_chosen
            is_needed = kind == DICTIONARY or chosen_count > 0
            if is_needed and PAGE_FIELDS * (count + 1) <= len(pages):
                page = part(pages, PAGE_FIELDS * count, PAGE_FIELDS)
                page[CHUNK], page[OFFSET], page[STORED_BYTES] = number, at + level_bytes, stored_bytes
                page[BYTES], page[KIND], page[ROWS] = page_bytes, kind, rows
                page[FIRST_ROW], page[FIRST_CHOSEN], page[CHOSEN] = first_row, first_chosen, chosen_count
                page[MAX_VALUES] = 0 if kind == INDEXED else min(rows, page_bytes // (column[VALUE_BYTES] or 4))
                page[IS_COMPRESSED] = page_codec != UNCOMPRESSED
                start = _start_of_plain_bytes(part(chunk, page[OFFSET], stored_bytes), page_bytes, page_codec)
                page[ADDRESS] = 0 if start == UNREADABLE else chunks[4 * number] + page[OFFSET] + start
                page[LEVELS] = chunks[4 * number] + at if page_type == _DATA_PAGE_V2 else 0
                page[LEVEL_BYTES] = level_bytes
            at += level_bytes + stored_bytes
            first_row = next_row
            count += is_needed
        if first_row != end_row:
            return UNREADABLE
    return count


@inlined
def _bytes_of(page: Integers) -> Any:
    return max(page[BYTES], MIN_PAGE_BYTES)


@inlined
def _read_views(content: Bytes, page: Integers, buffer: int, views: Integers) -> Any:
    """Returns how many texts the page has."""
    at, end, count = page[START], page[BYTES], 0
    while 2 * count < len(views) and at + 4 <= end:
        head = _word_from(content, 8 * at)
        length = head & _LOW_HALF
        if at + 4 + length > end:
            break
        if length > _MAX_INLINE_BYTES:
            tail = (at + 4) << 32 | buffer
            page[HAS_LONG_TEXT] = 1
        else:  # What follows a short text in its view must be zeros.
            head &= -1 if length >= 4 else (1 << 8 * (4 + length)) - 1
            tail_mask = -1 if length == _MAX_INLINE_BYTES else (1 << 8 * max(length - 4, 0)) - 1
            tail = _word_from(content, 8 * (at + 8)) & tail_mask
        views[2 * count], views[2 * count + 1] = head, tail
        at += 4 + length
        count += 1
    return count


@inlined
def _read_values(column: Integers, pages: Integers, table: Integers) -> Any:
    """Copies the values to the table, and returns their number. Big-endian ones become words."""
    is_optional, stored_bytes, is_big_endian = column[IS_OPTIONAL], column[VALUE_BYTES], column[IS_BIG_ENDIAN]
    total = buffers = 0
    for number in range(len(pages) // PAGE_FIELDS):
        page = part(pages, PAGE_FIELDS * number, PAGE_FIELDS)
        content = array_at(page[ADDRESS], _bytes_of(page), np.uint8)
        page[START], page[FIRST_VALUE], page[HAS_LONG_TEXT] = 0, total, 0
        if is_optional and page[KIND] != DICTIONARY and page[LEVELS] == 0:
            page[LEVELS], page[LEVEL_BYTES] = page[ADDRESS] + 4, word_at(content, 0) & _LOW_HALF
            page[START] = 4 + page[LEVEL_BYTES]
            if page[START] > page[BYTES]:
                return UNREADABLE
        start, count = page[START], page[MAX_VALUES]
        if stored_bytes == TEXT:
            count = _read_views(content, page, buffers, part(table, 2 * total, 2 * count))
            buffers += page[HAS_LONG_TEXT]
        else:
            count = min(count, (page[BYTES] - start) // stored_bytes)
            for position in range(count if is_big_endian else 0):
                word = _word_from(content, 8 * (start + position * stored_bytes))
                table[total + position] = swap_bytes(word) >> (64 - 8 * stored_bytes)
            size = 0 if is_big_endian else count * stored_bytes
            source, target = part(content, start, size), part(viewed_as(table, np.uint8), total * stored_bytes, size)
            for position in range(size):
                target[position] = source[position]
        page[VALUES] = count
        total += count
    return total


@inlined
def _count_values(levels: Bytes, rows: Any) -> Any:
    """Returns how many of a page's rows are not null, if its levels are whole and fit that many rows."""
    at = row = values = 0
    while row < rows:
        header, at = _varint(levels, at)
        length = header >> 1
        run_bytes = length if header & 1 else 1
        if length == 0 or at + run_bytes > len(levels):
            return UNREADABLE
        if header & 1:
            whole_bytes = min(length, (rows - row) >> 3)
            for position in range(whole_bytes):
                values += count_ones(np.int64(levels[(at + position) & _ANY_PLACE]))
            if whole_bytes < length:  # What follows the last row is padding.
                values += count_ones(
                    np.int64(levels[(at + whole_bytes) & _ANY_PLACE]) & ((1 << ((rows - row) & 7)) - 1)
                )
            row += 8 * length
        else:
            level = np.int64(levels[at & _ANY_PLACE])
            if level > 1 or row + length > rows:
                return UNREADABLE
            row, values = row + length, values + level * length
        at += run_bytes
    return values


@inlined
def _skip_nulls(levels: Bytes, codes: RowNumbers) -> Any:
    """Turns rows of a page into places among its values, and flags the null ones. Returns how many those are.

    The levels must have passed `_count_values`.
    """
    at = row = values = done = nulls = 0
    while done < len(codes):
        header, at = _varint(levels, at)
        if header & 1:  # A byte has the levels of eight rows.
            for _ in range(header >> 1):
                byte = np.int64(levels[at & _ANY_PLACE])
                while done < len(codes) and codes[done & _ANY_PLACE] < row + 8:
                    bit = (np.int64(codes[done & _ANY_PLACE]) - row) & 7
                    is_null = ~byte >> bit & 1
                    codes[done & _ANY_PLACE] = values + count_ones(byte & ((1 << bit) - 1)) + is_null * _IS_NULL
                    nulls += int(is_null)
                    done += 1
                at, row, values = at + 1, row + 8, values + count_ones(byte)
        else:
            level, end = np.int64(levels[at & _ANY_PLACE]), row + (header >> 1)
            if level and values == row and codes[len(codes) - 1] < end:
                break
            while done < len(codes) and codes[done & _ANY_PLACE] < end:
                place = values + np.int64(codes[done & _ANY_PLACE]) - row
                codes[done & _ANY_PLACE] = place if level else values + _IS_NULL
                nulls += int(1 - level)
                done += 1
            at, row, values = at + 1, end, values + level * (end - row)
    return nulls


@inlined
def _look_up_indices(page: Integers, codes: RowNumbers, value_count: Any, are_consecutive: bool) -> Any:
    """Turns places among a page's values into the dictionary indices that are stored there.

    Returns whether the page has an index for each of its values. So it goes on past the last place that is asked for.
    """
    content, end = array_at(page[ADDRESS], _bytes_of(page), np.uint8), page[BYTES]
    width = np.int64(content[page[START]]) if page[START] < end else 0
    at, first, done, mask = page[START] + 1, 0, 0, (1 << min(width, 31)) - 1
    while first < value_count and at < end and width <= 32:
        header, at = _varint(part(content, 0, end), at)
        is_packed = header & 1
        # A run that repeats one index is read as packed indices of no width, which all start at the same bit.
        step, count = width * is_packed, (header >> 1) * (8 if is_packed else 1)
        run_bytes = (header >> 1) * width if is_packed else (width + 7) >> 3
        if at + run_bytes > end:  # The last group of eight may be cut short.
            count = min(count, max(8 * (end - at), 0) // max(width, 1)) if is_packed else 0
        last, first_bit = first + count, 8 * at - first * step
        if are_consecutive:  # The loop below would also do for these, at half the speed. It takes the page's last word.
            unclipped = (8 * (end - 8 - at)) // max(step, 1) if step else 0
            run = part(codes, done, max(min(count, len(codes) - done, unclipped), 0))
            for position in range(len(run)):
                bit = 8 * at + position * step
                run[position] = (word_at(content, bit >> 3) >> (bit & 7)) & mask
            done += len(run)
        while done < len(codes):
            entry = np.int64(codes[done & _ANY_PLACE])
            if entry & (_IS_NULL - 1) >= last:
                break
            index = _word_from(content, first_bit + (entry & (_IS_NULL - 1)) * step) & mask
            codes[done & _ANY_PLACE] = index | entry & _IS_NULL
            done += 1
        at, first = at + run_bytes, last
    return first >= value_count


@inlined
def _read_codes(pages: Integers, is_optional: int, rows: RowNumbers, null_code: int, all_codes: RowNumbers) -> Any:
    """Writes the code of each of the rows, which are in order. Returns how many of them are null."""
    nulls = 0
    dictionary = part(pages, 0, PAGE_FIELDS)
    for number in range(len(pages) // PAGE_FIELDS):
        page = part(pages, PAGE_FIELDS * number, PAGE_FIELDS)
        if page[KIND] == DICTIONARY:
            if page[VALUES] < page[ROWS]:
                return UNREADABLE
            dictionary = page
            continue
        chosen, codes = part(rows, page[FIRST_CHOSEN], page[CHOSEN]), part(all_codes, page[FIRST_CHOSEN], page[CHOSEN])
        first_row = np.uint32(page[FIRST_ROW])
        for position in range(len(codes)):
            codes[position] = chosen[position] - first_row
        # Damage may shift the chosen rows' values and show only at the page's end, so all its values must be there.
        levels = array_at(page[LEVELS], page[LEVEL_BYTES], np.uint8)
        page_values = _count_values(levels, page[ROWS]) if is_optional else page[ROWS]
        if page_values == UNREADABLE:
            return UNREADABLE
        page_nulls = _skip_nulls(levels, codes) if page_values < page[ROWS] else 0
        is_damaged, values = page[VALUES] < page_values, page
        if page[KIND] == INDEXED:
            is_damaged, values = dictionary[KIND] != DICTIONARY or dictionary[CHUNK] != page[CHUNK], dictionary
            are_consecutive = page_nulls == 0 and codes[len(codes) - 1] == len(codes) - 1
            is_damaged |= not _look_up_indices(page, codes, page_values, are_consecutive)
        first_value, value_count, flaws = np.uint32(values[FIRST_VALUE]), np.int32(values[VALUES]), np.uint32(0)
        for position in range(len(codes)):
            entry = np.int32(codes[position])  # The flag of a null makes it negative.
            flaws = np.uint32(flaws | np.uint32(entry >= value_count))
            codes[position] = np.uint32(null_code) if entry < 0 else np.uint32(first_value + np.uint32(entry))
        if is_damaged or flaws:
            return UNREADABLE
        nulls += page_nulls
    return nulls


@Kernel
def read_column(column: Integers, pages: Integers, chosen: RowNumbers, table: Integers, codes: RowNumbers) -> int:
    """Fills the table, which has room for the pages' MAX_VALUES and one more for null, and the chosen rows' codes."""
    column[VALUE_COUNT] = count = _read_values(column, pages, table)
    if count == UNREADABLE:
        return UNREADABLE
    table_bytes = 8 if column[IS_BIG_ENDIAN] else column[VALUE_BYTES] or 16
    null_value = part(viewed_as(table, np.uint8), count * table_bytes, table_bytes)
    for position in range(table_bytes):
        null_value[position] = 0
    column[NULL_COUNT] = _read_codes(pages, column[IS_OPTIONAL], chosen, count, codes)
    return UNREADABLE if column[NULL_COUNT] == UNREADABLE else 0


@Kernel
def take_values(table: Integers, table_bytes: int, codes: RowNumbers, value_bytes: int, values: Integers) -> int:
    """Copies the value of each code. A narrower one in the table is a signed integer, and is widened to 128 bits."""
    if value_bytes == 4:
        narrow_table, narrow_values = viewed_as(table, np.int32), viewed_as(values, np.int32)
        for row in range(len(codes)):
            narrow_values[row] = narrow_table[codes[row]]
    elif value_bytes == 8:
        for row in range(len(codes)):
            values[row] = table[codes[row]]
    elif table_bytes == 16:
        for row in range(len(codes)):
            place = 2 * np.int64(codes[row])
            values[2 * row], values[2 * row + 1] = table[place], table[place + 1]
    else:
        narrow_table = viewed_as(table, np.int32)
        for row in range(len(codes)):
            word = np.int64(narrow_table[codes[row]]) if table_bytes == 4 else table[codes[row]]
            values[2 * row], values[2 * row + 1] = word, word >> 63
    return 0


@Kernel
def list_passing(codes: RowNumbers, passes: Bytes, positions: Integers) -> int:
    """Lists the positions of the codes whose flag is set, and returns how many they are."""
    count = 0
    for position in range(len(codes)):
        positions[count & _ANY_PLACE] = position
        count += passes[codes[position]]
    return count
