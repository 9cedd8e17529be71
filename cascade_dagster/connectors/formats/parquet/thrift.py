"""Reads Thrift's compact protocol, in which Parquet's footers and page headers are written."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from cascade_dagster.common.errors import CascadeError

_TRUE, _FALSE, _BYTE, _I16, I32, I64, _DOUBLE, BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_LONG_LIST = 15
_MAX_DEPTH = 12
_MAX_INTEGER_BYTES = 10


class MalformedError(CascadeError):
    pass


class Value(NamedTuple):
    """An integer or a binary. `place` has the numbers of the fields that lead to it, and `span` its bytes."""

    place: tuple[int, ...]
    kind: int
    span: range


def integer(encoded: bytes) -> int:
    zigzag = _unsigned(encoded)
    return (zigzag >> 1) ^ -(zigzag & 1)


def integers(file: BinaryIO) -> dict[int, int]:
    """Reads a struct, and returns its own integers by their fields' numbers."""
    own_values = [value for value in values(file) if len(value.place) == 1 and value.kind != BINARY]
    end, numbers = file.tell(), {}
    for (field,), _, span in own_values:
        file.seek(span.start)
        numbers[field] = integer(file.read(len(span)))
    file.seek(end)
    return numbers


def values(file: BinaryIO, place: tuple[int, ...] = ()) -> Iterator[Value]:
    """Reads a struct, and yields its values at any depth."""
    number = 0
    while header := _read_byte(file):
        step, kind = divmod(header, 16)
        number = number + step if step else integer(_read_varint(file))
        if kind not in (_TRUE, _FALSE):
            yield from _value(file, (*place, number), kind)


def _value(file: BinaryIO, place: tuple[int, ...], kind: int) -> Iterator[Value]:
    start = file.tell()
    if kind in (_I16, I32, I64):
        yield Value(place, kind, range(start, start + len(_read_varint(file))))
    elif kind == BINARY:
        yield Value(place, kind, range(start, file.seek(_unsigned(_read_varint(file)) % 2**32, io.SEEK_CUR)))
    elif kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        for _ in range(8 if kind == _DOUBLE else 1):
            _read_byte(file)
    elif kind == _STRUCT and len(place) < _MAX_DEPTH:
        yield from values(file, place)
    elif kind == _LIST:
        count, item_kind = divmod(_read_byte(file), 16)
        if item_kind == _LIST:  # Parquet has no lists of lists.
            raise MalformedError
        for _ in range(_unsigned(_read_varint(file)) if count == _LONG_LIST else count):
            yield from _value(file, place, item_kind)
    else:
        raise MalformedError


def _unsigned(encoded: bytes) -> int:
    value = 0
    for byte in reversed(encoded):
        value = value << 7 | byte & 0x7F
    return value


def _read_varint(file: BinaryIO) -> bytes:
    encoded = bytearray()
    while len(encoded) < _MAX_INTEGER_BYTES:
        encoded.append(_read_byte(file))
        if encoded[-1] < 0x80:
            return bytes(encoded)
    raise MalformedError


def _read_byte(file: BinaryIO) -> int:
    if not (data := file.read(1)):
        raise MalformedError
    return data[0]
