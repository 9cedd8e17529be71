"""Stages without inputs."""

from __future__ import annotations

from typing import Any

import polars as pl

from cascade_dagster.frames import Schema, Size
from cascade_dagster.plan.formulas import Formula
from cascade_dagster.plan.keys import Keys
from cascade_dagster.plan.nodes.base import Node, node
from cascade_dagster.storage.datasets import Dataset
from cascade_dagster.storage.formats.base import Format


@node
class FileSource(Node):
    paths: tuple[str, ...]
    format: Format
    deps: tuple[Any, ...] = ()


@node
class AssetSource(Node):
    key: tuple[str, ...]
    partition_mapping: Any
    declared: Schema | None
    missing: str

    def derive(self, *inputs: Schema) -> Schema | None:
        return self.declared


@node
class TableSource(Node):
    frame: pl.DataFrame
    stands_for: Size | None = None  # in a plan that is only explained: the size of an output not yet written

    def derive(self, *inputs: Schema) -> Schema:
        return dict(self.frame.schema)


@node
class Scan(Node):
    """A file source whose files have been found. `hints` are conditions by which parts of them may be skipped."""

    dataset: Dataset
    columns: Keys
    hints: tuple[Formula, ...] = ()

    def derive(self, *inputs: Schema) -> Schema:
        return {name: self.dataset.schema[name] for name in self.columns}


@node
class KeySetSource(Node):
    name: str
    columns: Schema

    def derive(self, *inputs: Schema) -> Schema:
        return self.columns
