"""Stages that are made of other nodes, in a way that depends on their inputs' columns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, require_columns
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.base import Node, Opaque, node
from cascade_dagster.logical.nodes.properties import CHEAP
from cascade_dagster.logical.nodes.rows import Compute, Merge, RowWise
from cascade_dagster.logical.nodes.sources import StoredSource


@node
class Composite(Opaque):
    """Lowering replaces it with its expansion, which also gives its schema. Rules and planners never meet one."""

    @abstractmethod
    def expanded(self, *inputs: Node) -> Node:
        """Returns nodes that give its rows from these inputs, whose schemas are known. They need not be lowered."""

    @property
    def untyped_params(self) -> Keys:
        """The parameters that it uses outside its formulas. Their values, and so their types, come with each run."""
        return ()

    def with_params(self, values: Mapping[str, Any]) -> Composite:
        """Returns the node as it expands in a run with these parameters."""
        return self

    def derive_schema(self, *inputs: Schema) -> Schema:
        stand_ins = (StoredSource(origin=self.origin, role="", columns=schema, blocks={}) for schema in inputs)
        return self.expanded(*stand_ins).schema

    def _as_plain(self, base: type[Node], **changes: Any) -> Node:
        """Returns a node of one of its base classes, with the same settings but for the `changes`."""
        settings = {field.name: getattr(self, field.name) for field in fields(base) if field.init}
        return base(**(settings | changes))


def selected(origin: Origin, rows: Node, values: Iterable[pl.Expr]) -> Node:
    return Compute(origin=origin, inputs=(rows,), values=tuple(map(Formula, values)), keeps_rest=False)


def extended(origin: Origin, rows: Node, values: Iterable[pl.Expr]) -> Node:
    return Compute(origin=origin, inputs=(rows,), values=tuple(map(Formula, values)), keeps_rest=True)


@node
class Unnest(Composite, RowWise):
    """Puts the fields of structs in their columns' places."""

    selectors: tuple[Formula, ...]
    separator: str | None

    formulas = ()  # The selectors only choose columns.
    cost = CHEAP
    has_side_effects = False
    detail = ""

    def expanded(self, *inputs: Node) -> Node:
        (rows,) = inputs
        structs: Keys = tuple(str(part.column) for chosen in self.selectors for part in chosen.resolved(rows.schema))
        require_columns(rows.schema, structs)
        values = []
        for name, dtype in rows.schema.items():
            if name not in structs:
                values.append(pl.col(name))
            elif isinstance(dtype, pl.Struct):
                prefix = "" if self.separator is None else name + self.separator
                values += (pl.col(name).struct.field(field.name).alias(prefix + field.name) for field in dtype.fields)
            else:
                raise CascadeError(f"only structs can be unnested, and column {name!r} is {dtype}")
        return selected(self.origin, rows, values)


@node
class Concat(Composite, Merge):
    """A merge whose columns and types are those of Polars' `concat`."""

    how: Any

    def expanded(self, *inputs: Node) -> Node:
        schema = pl.concat([pl.LazyFrame(schema=rows.schema) for rows in inputs], how=self.how).collect().schema
        converted = []
        for rows in inputs:
            casts = [pl.col(name).cast(schema[name]) for name, dtype in rows.schema.items() if dtype != schema[name]]
            converted.append(extended(self.origin, rows, casts) if casts else rows)
        return Merge(origin=self.origin, inputs=tuple(converted), fills_missing=True)
