"""Stages without inputs."""

from __future__ import annotations

from typing import Any

import polars as pl

from cascade_dagster.frames import Schema, Size
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys
from cascade_dagster.logical.nodes.base import Node, node
from cascade_dagster.storage.base import Snapshot, Source


@node
class ExternalSource(Node):
    source: Source
    deps: tuple[Any, ...] = ()


@node
class AssetSource(Node):
    key: tuple[str, ...]
    partition_mapping: Any
    declared: Schema | None
    missing: str

    def may_be(self, output: str) -> bool:
        """Whether it may read other partitions of the flow's own output, whose key can have a prefix."""
        return self.partition_mapping is not None and self.key[-1] == output


@node
class TableSource(Node):
    frame: pl.DataFrame
    stands_for: Size | None = None  # in a plan that is only explained: the size of an output not yet written

    def derive(self, *inputs: Schema) -> Schema:
        return dict(self.frame.schema)


@node
class Scan(Node):
    """A snapshot of a source. `hints` are conditions by which parts of it may be skipped."""

    snapshot: Snapshot
    columns: Keys
    hints: tuple[Formula, ...] = ()

    def derive(self, *inputs: Schema) -> Schema:
        return {name: self.snapshot.schema[name] for name in self.columns}


@node
class StoredSource(Node):
    """Rows that the engine has put in blocks: a key set, a trap's, or a kept result's `units`. `role` says which."""

    role: str
    columns: Schema
    units: tuple[str, ...] | None = None

    def derive(self, *inputs: Schema) -> Schema:
        return self.columns
