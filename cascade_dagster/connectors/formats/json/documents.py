"""Files that are one JSON document. Their records are laid out a line each, and then read as JSON Lines."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from cascade_dagster.columns.frames import MIB, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import archives
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Inspected
from cascade_dagster.connectors.formats.column_names import plain_name
from cascade_dagster.connectors.formats.file_kinds import SIGNATURE_BYTES, binary_kind, markup_kind
from cascade_dagster.connectors.formats.json.format import Ndjson
from cascade_dagster.connectors.formats.spellings import Spelling
from cascade_dagster.connectors.formats.text import Text
from cascade_dagster.connectors.formats.whole_files import INSPECTION_LOCK, WholeFileFormat, check_fits_whole
from cascade_dagster.connectors.manifests import Manifest

_MEMORY_PER_BYTE = 4  # The document, its compact form, and room for either to grow.
_MEMORY_PER_OBJECT = 80
_MAX_FILES_SURVEYED_AT_ONCE = 4
_MAX_NAMES_LISTED = 10
_MAX_DEPTH_SEARCHED = 4
_REMEDY = "save its records as JSON Lines, which cd.read_ndjson streams"

Fields = dict[str, msgspec.Raw]


@dataclass(frozen=True, kw_only=True)
class JsonDocument(WholeFileFormat):
    name = "json"
    lines: Ndjson
    """The options by which the records are read."""
    records: tuple[str, ...] | None = None
    """The keys that lead to the array. With no keys the document itself is meant, and with None that is to be seen."""

    @property
    def spelling(self) -> Spelling:  # type: ignore[override]
        return self.lines.spelling

    @property
    def declared(self) -> Schema:
        return self.lines.declared

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> Inspected:
        text = RecordLines(file, self.lines.encoding, records=self.records or ())
        with INSPECTION_LOCK:
            if file.size:
                text = self._examined(text)
            return self.lines.inspect_text(text, None)

    def _examined(self, text: RecordLines) -> RecordLines:
        """Returns the text with what it takes to read. Raises if it is too large, or if its records are in doubt."""
        document = text.document(self.memory_limit)
        needed_bytes = _MEMORY_PER_BYTE * len(document) + _MEMORY_PER_OBJECT * document.count(b"{")
        check_fits_whole(text.file.path, needed_bytes, self.memory_limit, _REMEDY)
        is_one_record = self.records is None and document.startswith(b"{")
        if is_one_record and (arrays := _listed(text.ways_to_arrays(document, self.declared))):
            raise CascadeError(
                f"{text.file.path} is an object, with arrays at {arrays}; say which has the rows with records=, "
                "or pass records='' to read the object as one row"
            )
        return replace(text, needed_bytes=needed_bytes, is_one_record=is_one_record)

    def settled(self, inspected: Sequence[Any]) -> Sequence[Inspected]:
        texts: list[RecordLines] = [table.text for table in inspected if table.text.file.size]
        objects = [text for text in texts if text.is_one_record]
        if objects and len(objects) < len(texts):
            raise objects[0].wrong_kind_error(
                "an object, where other files are arrays; if a download failed, fetch the file again"
            )
        if not self.declared:  # The pass that finds the fields holds several files at once.
            largest = sorted(texts, key=lambda text: text.needed_bytes)[-_MAX_FILES_SURVEYED_AT_ONCE:]
            for text in largest:
                check_fits_whole(text.file.path, text.needed_bytes, self.memory_limit / len(largest), "pass schema=")
        return self.lines.settled(inspected)

    def spelling_of(self, inspected: Inspected) -> Spelling:
        return self.lines.spelling_of(inspected)

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        return self.lines.unreadable(inspected)

    def check_fits(self, split: Any, memory_limit: float) -> None:
        check_fits_whole(split.text.file.path, split.text.needed_bytes, memory_limit, _REMEDY)


@dataclass(frozen=True)
class RecordLines(Text):
    """A document's records, as if the file had one on each line."""

    line_noun = "record"
    records: tuple[str, ...] = ()
    needed_bytes: int = 0
    is_one_record: bool = False

    @property
    def is_seekable(self) -> bool:
        return False

    def document(self, memory_limit: float = math.inf) -> bytes:
        """Returns the file as valid JSON in UTF-8, without any space between its tokens."""
        check_fits_whole(self.file.path, _MEMORY_PER_BYTE * self.file.size, memory_limit, _REMEDY)
        stored = bytearray()
        with archives.open_input(self.file.path) as raw:
            for block in iter(partial(self._decompressed(raw).read, MIB), b""):
                stored += block
                check_fits_whole(self.file.path, _MEMORY_PER_BYTE * len(stored), memory_limit, _REMEDY)
        start = bytes(stored[:SIGNATURE_BYTES])
        if kind := binary_kind(start, may_have_zeros=True) or markup_kind(start):
            raise self.wrong_kind_error(kind)
        encoding = json.detect_encoding(start) if self.encoding == "utf-8" else self.encoding
        try:
            if encoding != "utf-8":
                stored = bytearray(stored.decode(encoding), "utf-8")
            return msgspec.json.format(stored, indent=-1)
        except UnicodeError:
            raise self._undecodable_error("") from None
        except (msgspec.DecodeError, RecursionError) as error:
            hint = "; read JSON Lines with cd.read_ndjson" if "trailing characters" in str(error) else ""
            raise self.wrong_kind_error(f"not one valid JSON document ({error}){hint}") from None

    def chunks(self, size: int, start: int = 0) -> Iterator[bytes]:
        records = self._records() if self.file.size else []
        batch_length = max(1, size * len(records) // max(1, sum(map(len, records))))
        for first in range(0, len(records), batch_length):
            yield b"\n".join([*records[first : first + batch_length], b""])

    def _records(self) -> list[Any]:
        value: Any = self.document()
        for depth, key in enumerate(self.records):
            fields = self._fields(value)
            if key not in fields:
                place = repr(".".join(self.records[:depth])) if depth else "the document"
                content = f"has only {_listed(iter(fields))}" if fields else "is no object with keys"
                raise CascadeError(f"{self.file.path}: records= leads to {key!r}, but {place} {content}")
            value = fields[key]
        opening = _opening(value)
        if opening.startswith(b"{") and not self.records:
            return [value]
        if not opening.startswith(b"[") or not (opening in (b"[]", b"[{") or b"{" in bytes(value)):
            place = repr(".".join(self.records)) if self.records else "the document"
            raise CascadeError(f"{self.file.path}: {place} is no array of objects")
        return msgspec.json.decode(value, type=list[msgspec.Raw])

    def _fields(self, value: Any) -> Fields:
        """Returns an object's fields without decoding their values. Any other value has none."""
        try:
            return msgspec.json.decode(value, type=Fields) if _opening(value).startswith(b"{") else {}
        except (UnicodeError, msgspec.DecodeError):  # The syntax has been checked, but not the keys' bytes.
            raise self._undecodable_error("") from None

    def ways_to_arrays(self, value: Any, declared: Collection[str] = (), way: tuple[str, ...] = ()) -> Iterator[str]:
        """Yields each `records=` that may lead to an array of objects, other than through a declared field."""
        if _opening(value) in (b"[{", b"[]"):
            yield ".".join(way)
        if len(way) < _MAX_DEPTH_SEARCHED:
            declared_names = set(map(plain_name, declared))
            for key, field in self._fields(value).items():
                if plain_name(key) not in declared_names:
                    yield from self.ways_to_arrays(field, way=(*way, key))


def _opening(value: Any) -> bytes:
    return bytes(memoryview(value)[:2])


def _listed(names: Iterator[str]) -> str:
    return ", ".join(map(repr, islice(names, _MAX_NAMES_LISTED)))
