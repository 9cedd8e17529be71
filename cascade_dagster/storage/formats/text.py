"""What all text formats share: decoded blocks of whole records, splits of a large file, and bad lines."""

from __future__ import annotations

import codecs
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl
import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, Batches, Schema, Size
from cascade_dagster.storage import files
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import BAD_LINE, MayMatch, Reject
from cascade_dagster.storage.manifests import Manifest

LONGEST_RECORD = 16 * MIB
BOM = codecs.BOM_UTF8
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_TYPICAL_COMPRESSION = 6
_HEAD_BYTES = MIB // 4


@dataclass(frozen=True)
class Block:
    """Whole records, as UTF-8, from line number `line`. Finding their end may have `proved` them well formed."""

    data: bytes
    line: int
    proved: bool = False


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
        codecs.getincrementaldecoder(encoding)
    except (LookupError, TypeError):
        raise CascadeError(f"{encoding!r} is not an encoding that Python knows") from None


@dataclass(frozen=True, kw_only=True)
class Text:
    """A file's text. Offsets count bytes of UTF-8, which are the file's own where it can be split."""

    file: Entry
    encoding: str
    newline: bytes = b"\n"

    @property
    def codec(self) -> str | None:
        return _CODECS.get(os.path.splitext(self.file.path)[1].lower())

    @property
    def is_seekable(self) -> bool:
        return self.codec is None and self.is_utf8

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name == "utf-8"

    def chunks(self, size: int, start: int = 0, line: int = 1) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        with files.open_input(self.file.path) as raw:
            position = raw.seek(start) if self.is_seekable else 0
            line = line if position else 1
            stream = pa.CompressedInputStream(raw, self.codec) if self.codec else raw
            while True:
                data = stream.read(size)
                if not position and b"\0" in data[:2] and self.is_utf8:  # UTF-16 without its mark passes for UTF-8
                    raise self.wrong_encoding(1)
                try:
                    chunk = decoder.decode(data, final=not data).encode()
                except UnicodeError as error:
                    before = data[: getattr(error, "start", 0)].decode(self.encoding, "replace").encode()
                    raise self.wrong_encoding(line + before.count(self.newline)) from None
                if not data:
                    return
                yield chunk[max(0, start - position) :] if not self.is_seekable else chunk
                position += len(data if self.is_seekable else chunk)
                line += chunk.count(self.newline)

    def wrong_encoding(self, line: int) -> CascadeError:
        return CascadeError(
            f"{self.file.path}, line {line}: this is not {self.encoding} text; give the file's encoding, "
            "as in encoding='cp1252' (Windows) or encoding='utf-16' (Excel's Unicode text), or save it as UTF-8"
        )

    def too_long(self, line: int) -> CascadeError:
        return CascadeError(f"{self.file.path}, line {line}: a line is over {LONGEST_RECORD // MIB} MiB long")

    def head(self) -> tuple[Text, bytes]:
        """The text with its kind of line end, and its first whole lines."""
        head, is_all = b"", True
        for chunk in self.chunks(_HEAD_BYTES):
            if len(head) >= _HEAD_BYTES and (len(head.splitlines()) > 2 or len(head) > LONGEST_RECORD):
                is_all = False
                break
            head += chunk
        if not is_all and len(head.splitlines()[0]) > LONGEST_RECORD:
            raise self.too_long(1)
        newline = b"\r" if head.count(b"\r") > 2 * head.count(b"\n") else b"\n"
        return replace(self, newline=newline), head if is_all else head[: head.rfind(newline) + 1]


@dataclass(frozen=True, kw_only=True)
class TextTable(ABC):
    """An inspected text file, and any split of it. A format says where records end and how to parse them."""

    text: Text
    schema: Schema
    start: int
    stop: int | None = None  # set for a split that is one block
    proved: bool = False
    line: int = 1
    bytes_per_row: float = 64
    columns: tuple[str, ...] = ()
    first_row: int | None = None
    stops_at_a_fault: bool = False  # without a trap, finding the others is wasted work

    def whole_records(self, data: bytes) -> tuple[int, bool]:
        """How many bytes at the start are whole records, whatever follows them, and whether those are proved."""
        return data.rfind(self.text.newline) + 1, False

    @abstractmethod
    def parse(self, block: Block) -> tuple[pl.DataFrame, pl.DataFrame | None]:
        """The good rows, and any bad lines as `line_number`, `line` and `fault`."""

    @property
    def tokens(self) -> dict[int, str]:
        return {}

    @property
    def rows(self) -> float:
        return self.size.rows

    @property
    def size(self) -> Size:
        stop = self.stop or self.text.file.size * (_TYPICAL_COMPRESSION if self.text.codec else 1)
        rows = max(0, stop - self.start) / self.bytes_per_row
        return Size(rows, rows * (self.bytes_per_row / max(len(self.schema), 1) + 16) * len(self.columns))

    def blocks(self, size: int) -> Iterator[Block]:
        pending, line, newline = b"", self.line, self.text.newline
        for chunk in self.text.chunks(size, self.start, self.line):
            pending += chunk
            end, proved = self.whole_records(pending)
            if not end and len(pending) > LONGEST_RECORD and not (end := pending.find(newline) + 1):
                raise self.text.too_long(line)
            if end:
                yield Block(pending[:end], line, proved)
                line += pending.count(newline, 0, end)
                pending = pending[end:]
        if pending:
            yield Block(pending, line)

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[TextTable]:
        """Only a pass from the start can tell a record's end from a quoted line end. It costs far less than parsing."""
        whole = replace(self, columns=tuple(columns))
        if not self.schema:
            return []
        if not self.text.is_seekable or files.is_remote(self.text.file.path) or self.text.file.size < 2 * split_bytes:
            return [whole]
        splits, start = [], self.start
        for block in self.blocks(split_bytes // 2):
            stop = start + len(block.data)
            splits.append(replace(whole, start=start, stop=stop, line=block.line, proved=block.proved))
            start = stop
        return splits

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        parser = replace(self, stops_at_a_fault=reject is None)
        blocks = self.blocks(batch_bytes // 2)
        if self.stop is not None:
            data = files.read_range(self.text.file.path, self.start, self.stop - self.start)
            blocks = iter([Block(data, self.line, self.proved)])
        for block in blocks:
            rows, bad = parser.parse(block)
            if bad is not None and bad.height:
                bad = bad.sort("line_number").with_columns(file=pl.lit(self.text.file.path))
                if reject is None:
                    raise CascadeError("{file}, line {line_number}: {fault}".format(**bad.row(0, named=True)))
                reject(bad.select(list(BAD_LINE)).cast(pl.Schema(BAD_LINE)), bad["fault"])
            yield rows.select(self.columns)

    def lines(self, block: Block) -> pl.DataFrame:
        """The block's `line_number` and `line`, without line ends."""
        newline = self.text.newline.decode()
        lines = pl.Series("line", [block.data.decode().removesuffix(newline)]).str.split(newline).explode()
        return lines.str.strip_suffix("\r").to_frame().with_row_index("line_number", block.line)


def stored_types(manifest: Manifest) -> tuple[tuple[str, pl.DataType], ...]:
    types = ((name, dtype) for name, dtype in manifest.schema.items() if name not in manifest.partition_by)
    return tuple((name, pl.String() if dtype == pl.Null else dtype) for name, dtype in types)


def bytes_per_row(head: bytes, text: Text) -> float:
    return max(len(head), 1) / max(head.count(text.newline), 1)
