"""Publishes a key set once, under a digest of its content, for every task to load."""

from __future__ import annotations

import datetime as dt
import os
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.key_sets.sources import BATCH_BYTES, KeySource
from cascade_dagster.logical.fingerprints import digest
from cascade_dagster.shuffle.blocks import INDEX, Blocks, BlockWriter
from cascade_dagster.storage import files
from cascade_dagster.storage.formats.spellings import Spelling, convert

_CACHE_FORMAT = "3"
_PYTHON_TYPES: dict[type, pl.DataType] = {
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    dt.date: pl.Date(),
    dt.datetime: pl.Datetime(),
    Decimal: pl.Decimal(38, 18),
    bytes: pl.Binary(),
}


@dataclass(frozen=True)
class Published:
    """What tasks are told of a key set."""

    name: str
    digest: str
    blocks: Blocks
    is_text: bool

    def members(self, kind: type, room: float = float("inf")) -> frozenset[Any]:
        """The keys as Python values. Those from a text file are read as the type being looked up."""
        if self.blocks.size.working > room:
            raise CascadeError(
                f"the key set {self.name!r} is too large for a function's memory; use keep() or exclude()"
            )
        members: set[Any] = set()
        for batch in self.blocks.read(BATCH_BYTES):
            members.update(batch.rows() if batch.width > 1 else self._typed(batch.to_series(), kind).to_list())
        return frozenset(members)

    def _typed(self, keys: pl.Series, kind: type) -> pl.Series:
        dtype = next((_PYTHON_TYPES[base] for base in kind.__mro__ if base in _PYTHON_TYPES), None)
        if not self.is_text or dtype is None:
            return keys
        typed, faults = convert(keys, dtype, Spelling())
        if faults is not None:
            raise CascadeError(f"the key set {self.name!r} has a line that is no valid {kind.__name__}")
        return typed


def publish(source: KeySource, cache_folder: str) -> Published:
    """An index named by the digest points to the blocks. It is written last, and again by each run that uses it."""
    key = digest(_CACHE_FORMAT, pl.__version__, source.content_digest())
    files.make_folder(cache_folder, private=True)
    blocks = _cached(cache_folder, key)
    if blocks is None:
        with BlockWriter(f"{cache_folder}/{key}-{uuid.uuid4().hex[:8]}.arrows", BATCH_BYTES) as writer:
            try:
                for batch in source.batches():
                    writer.write(batch.drop_nulls().unique())
            except BaseException:
                files.remove(writer.path)
                raise
            blocks = writer.finish()
    index = msgspec.msgpack.encode((list(map(os.path.basename, blocks.paths)), blocks.index.tobytes(), blocks.header))
    files.write_bytes(f"{cache_folder}/{key}.index", b"%b\n%b" % (digest(index).encode(), index))
    return Published(source.name, key, blocks, source.is_text)


def _cached(cache_folder: str, key: str) -> Blocks | None:
    """The published set, if it is there and whole."""
    try:
        checksum, _, index = files.read_bytes(f"{cache_folder}/{key}.index").partition(b"\n")
        if checksum != digest(index).encode():
            return None
        (name,), entries, header = msgspec.msgpack.decode(index)
        blocks = Blocks((f"{cache_folder}/{name}",), np.frombuffer(entries, INDEX), header)
        for _ in blocks.read(BATCH_BYTES):
            pass
    except (OSError, ValueError, CascadeError):
        return None
    return blocks
