"""Nodes without inputs: sources as the user wrote them, and as one run reads them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Set
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from cascade_dagster.columns.frames import Schema, Size, empty
from cascade_dagster.columns.keys import Keys
from cascade_dagster.connectors.sources import Snapshot, Source
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.base import Node, Opaque, node
from cascade_dagster.logical.nodes.properties import CHEAP, DETERMINISTIC, RECOMPUTE_ALL, STREAMING, Cost, Determinism
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

if TYPE_CHECKING:
    from cascade_dagster.shuffle.blocks import Blocks

PENDING_FILE = "pending"
"""The identity that stands for all the files of a source that are yet to be written."""

_UNKNOWN_FILES = Determinism(volatile_because="its source cannot tell what has changed")


@node
class Leaf(Opaque):
    formulas = ()
    keys_by_input = ()
    may_shuffle = False
    on_change = RECOMPUTE_ALL
    has_side_effects = False


@node
class UnboundSource(Leaf):
    """A source as the user wrote it. Binding opens it, and so learns its schema."""

    determinism = _UNKNOWN_FILES
    cost = STREAMING

    def derive_schema(self, *inputs: Schema) -> None:
        return None


@node
class ExternalSource(UnboundSource):
    """Files, a table of a lake, or a database query."""

    source: Source
    deps: tuple[Any, ...] = field(default=(), metadata=DECIDES_NO_ROWS)
    """The Dagster assets that write it."""

    @property
    def detail(self) -> str:
        return self.source.label


@node
class AssetSource(UnboundSource):
    """A Dagster asset."""

    key: tuple[str, ...]
    partition_mapping: Any
    declared: Schema | None
    missing: str

    @property
    def detail(self) -> str:
        return "/".join(self.key)

    def may_be(self, output: str) -> bool:
        """Whether it may read other partitions of the flow's own output, whose key can have a prefix."""
        return self.partition_mapping is not None and self.key[-1] == output


@node
class BoundSource(Leaf):
    """A source as one run reads it."""

    pending: Size | None = None
    """In a plan that is only explained: the estimated size of further rows, which do not exist yet."""
    counts_as_source: bool = True
    """Whether a table's or a scan's rows count in `source_rows`. Those read for the engine's own ends do not."""

    detail = ""

    @property
    def files(self) -> Mapping[str, float] | None:
        """Each file's identity, which no file with other rows has, and its bytes. None if it has no such files."""
        existing = self._existing_files()
        if existing is None or self.pending is None:
            return existing
        return {**existing, PENDING_FILE: self.pending.bytes}

    def with_files(self, identities: Collection[str]) -> BoundSource:
        """Returns the source with just these of its files."""
        return replace(self._only(identities), pending=self.pending if PENDING_FILE in identities else None)

    @abstractmethod
    def _existing_files(self) -> Mapping[str, float] | None: ...

    @abstractmethod
    def _only(self, identities: Collection[str]) -> BoundSource: ...


@node
class TableSource(BoundSource):
    """A table in memory. It counts as one file, whose identity is a digest of its rows."""

    frame: pl.DataFrame

    determinism = DETERMINISTIC
    cost = CHEAP

    def derive_schema(self, *inputs: Schema) -> Schema:
        return dict(self.frame.schema)

    def without_unused(self, wanted: Set[str]) -> Node:
        used = [name for name in self.schema if name in wanted]
        return self if len(used) == len(self.schema) else replace(self, frame=self.frame.select(used))

    def _existing_files(self) -> None:
        return None

    def _only(self, identities: Collection[str]) -> TableSource:
        return self if identities else replace(self, frame=empty(self.schema))


@node
class Scan(BoundSource):
    """A snapshot of a source. `hints` are conditions by which parts of it may be skipped."""

    snapshot: Snapshot
    columns: Keys
    hints: tuple[Formula, ...] = ()

    def derive_schema(self, *inputs: Schema) -> Schema:
        return {name: self.snapshot.schema[name] for name in self.columns}

    @property
    def determinism(self) -> Determinism:
        return _UNKNOWN_FILES if self.snapshot.files is None else DETERMINISTIC

    @property
    def cost(self) -> Cost:
        return STREAMING if self.snapshot.is_read_once else CHEAP

    def without_unused(self, wanted: Set[str]) -> Node:
        if self.trap:  # Which lines are bad must not depend on the columns that the flow uses.
            wanted = wanted | (self.schema.keys() - self.snapshot.unreadable.keys())
        used = tuple(name for name in self.columns if name in wanted)
        return self if len(used) == len(self.columns) else replace(self, columns=used)

    def _existing_files(self) -> Mapping[str, float] | None:
        return self.snapshot.files

    def _only(self, identities: Collection[str]) -> Scan:
        return replace(self, snapshot=self.snapshot.only(identities))


@node
class StoredSource(BoundSource):
    """Rows that the engine has put in `blocks`, such as a key set's or a trap's. `role` says which, for metrics."""

    role: str
    columns: Schema
    blocks: Mapping[str, Blocks]
    """Each entry counts as a file, under its identity."""

    determinism = DETERMINISTIC
    cost = STREAMING

    def derive_schema(self, *inputs: Schema) -> Schema:
        return self.columns

    def _existing_files(self) -> Mapping[str, float]:
        return {identity: blocks.size.bytes for identity, blocks in self.blocks.items()}

    def _only(self, identities: Collection[str]) -> StoredSource:
        return replace(
            self, blocks={identity: rows for identity, rows in self.blocks.items() if identity in identities}
        )


@node
class CacheRead(StoredSource):
    """Reads a cached result, whose fragments are its files. It has none until that result is up to date."""

    has_distinct_keys: bool = field(default=False, metadata=DECIDES_NO_ROWS)
    """Whether it is a grouping's states, and known to have only one for each key."""
