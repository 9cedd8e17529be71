"""A text file as a stream of UTF-8, whatever its compression and encoding, and helpers for blocks of such text."""

from __future__ import annotations

import codecs
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import archives, filesystem, names
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats import stand_in
from cascade_dagster.connectors.formats.file_kinds import SIGNATURE_BYTES, binary_kind

MAX_RECORD_BYTES = 16 * MIB
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_SPARK_PART = re.compile(r"part-\d{5,}-(?:tid-\d+-)?[0-9a-f]{8}-[0-9a-f-]{27}.*|\d{6}_\d+(?:_copy_\d+)?")
_HEAD_BYTES = MIB // 4
_LINE_COUNT_BLOCK_BYTES = 4 * MIB


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
        codecs.getincrementaldecoder(encoding)
    except (LookupError, TypeError):
        raise CascadeError(f"{encoding!r} is not an encoding that Python knows") from None


def as_array(data: bytes, arrow_type: pa.DataType) -> pa.Array:
    """Returns the data as the one value of a large string or binary array, without a copy.

    `pa.scalar` would copy it, and import pandas.
    """
    offsets = pa.py_buffer(struct.pack("=2q", 0, len(data)))
    return pa.Array.from_buffers(arrow_type, 1, [None, offsets, pa.py_buffer(data)])


def matches(data: bytes, pattern: str) -> bool:
    """Returns whether the pattern occurs in the data. RE2 searches in linear time, and without the GIL."""
    return bool(pc.match_substring_regex(as_array(data, pa.large_binary()), pattern).true_count)


def join_lines(lines: pl.Series, end: str = "\n") -> bytes:
    return bytes((lines + end).str.join("").cast(pl.Binary).item())


@dataclass(frozen=True)
class Text:
    """A file's text. Offsets count bytes of UTF-8, which are the file's own if it `is_seekable`."""

    line_noun: ClassVar[str] = "line"
    """What errors call one of its lines."""
    file: FileInfo
    encoding: str
    newline: bytes = b"\n"
    swapped_separator: str | None = None
    """A separator that is swapped with its stand-in as the text is read."""

    @property
    def codec(self) -> str | None:
        return _CODECS.get(os.path.splitext(self.file.path)[1].lower())

    @property
    def _is_verbatim(self) -> bool:
        """Whether the text has the very bytes of the uncompressed file."""
        return self.swapped_separator is None and codecs.lookup(self.encoding).name == "utf-8"

    @property
    def is_seekable(self) -> bool:
        return self.codec is None and self._is_verbatim

    def chunks(self, size: int, start: int = 0) -> Iterator[bytes]:
        with archives.open_input(self.file.path) as raw:
            stream = pa.transcoding_input_stream(self._decompressed(raw), self.encoding, "utf-8")
            if self.swapped_separator:
                stream = pa.TransformInputStream(stream, stand_in.stream_swapper(self.swapped_separator))
            try:
                if self.is_seekable:
                    raw.seek(start)
                else:
                    stream.read(start)
                yield from iter(partial(stream.read, size), b"")
            except UnicodeError:
                raise self._undecodable_error("") from None

    def _decompressed(self, raw: Any) -> Any:
        return pa.CompressedInputStream(raw, self.codec) if self.codec else raw

    def read(self, start: int, length: int) -> bytes:
        return next(self.chunks(length, start), b"")

    def line_at(self, offset: int) -> int:
        """Returns the number of the line at this offset.

        Lines are counted only for a message or a trap, so that a clean file needs no pass from its start.
        """
        whole_blocks, rest = divmod(offset, _LINE_COUNT_BLOCK_BYTES)
        in_whole_blocks = sum(map(self._line_ends_in_block, range(whole_blocks)))
        return 1 + in_whole_blocks + self.read(offset - rest, rest).count(self.newline)

    @lru_cache(1 << 16)  # noqa: B019
    def _line_ends_in_block(self, index: int) -> int:
        return self.read(index * _LINE_COUNT_BLOCK_BYTES, _LINE_COUNT_BLOCK_BYTES).count(self.newline)

    def check_utf_8(self, data: bytes, start: int = 0, first_line: int | None = None) -> None:
        """Raises unless the data is UTF-8. The error's line is counted from `first_line`, or else found by `start`."""
        if data.isascii():
            return
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line = (first_line or self.line_at(start)) + data.count(self.newline, 0, error.start)
            raise self._undecodable_error(f", {self.line_noun} {line}") from None

    def _undecodable_error(self, place: str) -> CascadeError:
        return CascadeError(
            f"{self.file.path}{place}: this is not {self.encoding} text; give the file's encoding, "
            "as in encoding='cp1252' (Windows) or encoding='utf-16' (Excel's Unicode text), or save it as UTF-8"
        )

    def long_line_error(self, line: int) -> CascadeError:
        place = f"{self.file.path}, {self.line_noun} {line}"
        return CascadeError(f"{place}: a {self.line_noun} is over {MAX_RECORD_BYTES // MIB} MiB long")

    def wrong_kind_error(self, kind: str) -> CascadeError:
        return CascadeError(f"{self.file.path} is {kind}")

    def _refuse_binary(self, head: bytes) -> None:
        if not self._is_verbatim:  # Signatures are of the bytes as they are stored.
            with archives.open_input(self.file.path) as raw:
                head = self._decompressed(raw).read(SIGNATURE_BYTES)
        may_have_zeros = b"\0" in "a".encode(self.encoding)
        if kind := binary_kind(head[:SIGNATURE_BYTES], may_have_zeros=may_have_zeros):
            raise self.wrong_kind_error(kind)

    def head(self, *, is_ours: bool, allow_empty: bool) -> tuple[Text, int, bytes]:
        """Returns the text with its kind of line end, its start after any byte-order mark, and its first whole lines.

        Another program's file is refused if it is no text, or has no bytes.
        """
        if not (self.file.size or is_ours or allow_empty or _is_empty_part(self.file)):
            raise self.wrong_kind_error(
                "empty (0 bytes), and so may have been truncated. If it is meant to have no rows, "
                "give it a header or a blank line, or pass allow_empty=True to its reader"
            )
        head, is_whole_file = b"", True
        try:
            for chunk in self.chunks(_HEAD_BYTES) if self.file.size else ():
                if len(head) >= _HEAD_BYTES and (len(head.splitlines()) > 2 or len(head) > MAX_RECORD_BYTES):
                    is_whole_file = False
                    break
                head += chunk
        except CascadeError:  # What the file is explains more than that it cannot be decoded.
            self._refuse_binary(head)
            raise
        if not is_ours:
            self._refuse_binary(head)
        if not is_whole_file and len(head.splitlines()[0]) > MAX_RECORD_BYTES:
            raise self.long_line_error(1)
        text = replace(self, newline=b"\r" if head.count(b"\r") > 2 * head.count(b"\n") else b"\n")
        start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        stop = len(head) if is_whole_file else head.rfind(text.newline) + 1
        whole_lines = head[start:stop]
        text.check_utf_8(whole_lines, first_line=1)
        return text, start, whole_lines

    def bytes_per_line(self, sample: bytes) -> float:
        return max(len(sample), 1) / max(sample.count(self.newline), 1)


def _is_empty_part(file: FileInfo) -> bool:
    """Spark, Hive, Hadoop and this engine write 0 bytes for a part without rows, and show it only once it is whole."""
    if names.is_part(file.path) or _SPARK_PART.fullmatch(file.name):
        return True
    return file.name.startswith("part-") and filesystem.stat(f"{file.path.rpartition('/')[0]}/_SUCCESS") is not None
