"""Opens a Parquet file with pyarrow, also where it would refuse the footer, and checks that the footer is whole."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError

DAMAGED = "its footer is damaged"
ARROW_SCHEMA_KEY = b"ARROW:schema"
DISABLED_SCHEMA_KEY = b"ARROW:unused"
"""Takes the place of `ARROW_SCHEMA_KEY` in a footer whose Arrow schema pyarrow cannot read. It has the same length."""

_MAP_ANNOTATION = re.compile(rb"(?<=\x15\x02\x15)\x02(?:\x4c\x2c\0\0)?(?=\0\x35\x04)")  # in Thrift's compact form
_TAIL_BYTES = 8  # A file ends with its footer's length and "PAR1".


@contextmanager
def naming_file(path: str) -> Iterator[None]:
    """Adds the file's name to our own errors, and to those of Python about damaged names and metadata."""
    try:
        yield
    except LIBRARY_ERRORS:
        raise
    except (CascadeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, CascadeError) else DAMAGED
        raise CascadeError(f"cannot read {path}: {cause}") from None


def row_groups(metadata: Any) -> list[Any]:
    return [metadata.row_group(index) for index in range(metadata.num_row_groups)]


def open_parquet(stream: pa.NativeFile, int96_unit: str = "ms", **options: Any) -> Any:
    """pyarrow refuses a whole file for two kinds of column, so for those it gets an edited copy of the footer."""
    options["coerce_int96_timestamp_unit"] = int96_unit
    options["page_checksum_verification"] = True
    try:
        return pq.ParquetFile(stream, **options)
    except pa.ArrowNotImplementedError:  # The file has Polars' 128-bit integers.
        footer = read_footer(stream).replace(ARROW_SCHEMA_KEY, DISABLED_SCHEMA_KEY)
    except pa.ArrowInvalid:  # Presto's maps may have null keys, and so are read as lists of their entries.
        footer = _MAP_ANNOTATION.sub(_as_list_annotation, read_footer(stream))
    return pq.ParquetFile(stream, metadata=pq.read_metadata(pa.BufferReader(footer)), **options)


def _as_list_annotation(map_annotation: re.Match[bytes]) -> bytes:
    return b"\x06" + map_annotation[0][1:].replace(b"\x2c", b"\x3c")


def parse_footer(footer: bytes) -> Any:
    """Returns pyarrow's `FileMetaData` for the bytes of a footer."""
    return open_parquet(pa.BufferReader(footer)).metadata


def read_footer(stream: pa.NativeFile) -> bytes:
    """Returns the bytes of the footer, up to the end of the file."""
    size = stream.size()
    tail = stream.read_at(_TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    footer_length = int.from_bytes(tail[:4], "little") if tail[4:] == b"PAR1" else 0
    length = min(footer_length + _TAIL_BYTES, size)
    return bytes(stream.read_at(length, size - length))


def check_footer(file: Any, stream: pa.NativeFile) -> None:
    """Raises if the footer contradicts itself. It closes the stream.

    Asked for the details of a damaged column chunk, pyarrow aborts the process, but when it plans a read it raises. So
    it is made to plan a read of them all. With the stream closed, a sound plan ends with another kind of error.
    """
    metadata = file.metadata
    stream.close()
    with suppress(pa.ArrowInvalid):
        next(file.iter_batches(1, use_threads=False), None)
    if sum(group.num_rows for group in row_groups(metadata)) < metadata.num_rows:  # Some writers leave the total at 0.
        raise CascadeError(DAMAGED)


def check_chunks(leaf: Any, chunks: Sequence[Any], groups: Sequence[Any]) -> None:
    """Raises if a column's chunks contradict the schema or their row groups."""
    physical_type, is_repeated = leaf.physical_type, leaf.max_repetition_level > 0
    for chunk, group in zip(chunks, groups, strict=True):
        extra_values = chunk.num_values - group.num_rows
        if extra_values < 0 or (extra_values > 0 and not is_repeated) or chunk.physical_type != physical_type:
            raise CascadeError(DAMAGED)
