"""Reads the headers of Parquet pages, which neither pyarrow nor Polars exposes, for their checksums and sizes.

pyarrow verifies checksums as it decodes. Polars does not, so they are verified here before it reads.
"""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.formats.parquet import thrift

_DAMAGED = "a page is damaged: it does not match its checksum"
_PAGE_TYPE, _UNCOMPRESSED_SIZE, _STORED_SIZE, _CHECKSUM = 1, 2, 3, 4  # the numbers of a page header's fields
_DICTIONARY_PAGE = 2
_HEADER_BUFFER_BYTES = 256


def byte_span(chunk: Any) -> range:
    """Returns where a column chunk's pages lie in the file."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def has_checksums(path: str, spans: Iterable[range]) -> bool:
    """Returns whether the first page of any of these column chunks has a checksum."""
    with open(path, "rb", buffering=_HEADER_BUFFER_BYTES) as file:
        for span in filter(None, spans):
            file.seek(span.start)
            try:
                if _CHECKSUM in _read_header(file):
                    return True
            except CascadeError:  # The fault stops only a flow that reads this column.
                return True
    return False


def verify_checksums(path: str, spans: Iterable[range]) -> None:
    """Raises if a page of these column chunks does not match its checksum."""
    with open(path, "rb") as file:
        for span in spans:
            file.seek(span.start)
            while file.tell() < span.stop:
                _verify_page(file)


def decoding_bytes(stored: int, uncompressed: int, *, is_dictionary: bool) -> int:
    """Returns the least memory that decoding a page takes. Both its forms are held, and a dictionary is copied."""
    return stored + uncompressed * (2 if is_dictionary else 1)


def decoding_bytes_by_page(file: BinaryIO, span: range) -> Iterator[int]:
    """Yields `decoding_bytes` for each page of a column chunk. A damaged header is left to the reader."""
    position = span.start
    while position < span.stop:
        file.seek(position)
        try:
            header = _read_header(file)
            stored, uncompressed = header[_STORED_SIZE], header[_UNCOMPRESSED_SIZE]
        except (CascadeError, KeyError):
            return
        position = file.tell() + stored
        if stored < 0 or position > span.stop:
            return
        yield decoding_bytes(stored, uncompressed, is_dictionary=header.get(_PAGE_TYPE) == _DICTIONARY_PAGE)


def _verify_page(file: BinaryIO) -> None:
    header = _read_header(file)
    remaining = header.get(_STORED_SIZE, -1)
    if remaining < 0:
        raise CascadeError(_DAMAGED)
    if _CHECKSUM not in header:
        file.seek(remaining, io.SEEK_CUR)
        return
    checksum = 0
    while remaining and (data := file.read(min(remaining, MIB))):
        checksum = zlib.crc32(data, checksum)
        remaining -= len(data)
    if checksum != header[_CHECKSUM] % 2**32:
        raise CascadeError(_DAMAGED)


def _read_header(file: BinaryIO) -> dict[int, int]:
    try:
        return thrift.integers(file)
    except thrift.MalformedError:
        raise CascadeError(_DAMAGED) from None
