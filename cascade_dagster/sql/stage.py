"""`cd.sql`, and the node that holds a query until its tables' columns and its parameters are known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import with_sources
from cascade_dagster.logical.nodes.base import node
from cascade_dagster.logical.nodes.composite import Composite
from cascade_dagster.logical.nodes.properties import BLOCKING, RECOMPUTE_ALL, UP_TO_TIES
from cascade_dagster.pipes.arguments import stage
from cascade_dagster.pipes.methods.joining import nodes_of
from cascade_dagster.pipes.params import PARTITION_PARAMS, Param
from cascade_dagster.pipes.pipe import Pipe
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

if TYPE_CHECKING:
    from cascade_dagster.sql.compiler import Query


@node
class Sql(Composite):
    """What it declares is the most that a query may need. Rules and planners see only its expansion."""

    text: str
    query: Query = field(metadata=DECIDES_NO_ROWS)
    tables: Keys
    """The name of each input. A query of no table has one input all the same, so that it is no source."""
    declared_params: Mapping[str, Formula]
    """The `cd.param` behind some of the query's parameters."""
    param_values: Mapping[str, Any] | None
    """None until a run has given them."""
    plans: dict[str, tuple[list[n.Node], n.Node]] = field(default_factory=dict, metadata=DECIDES_NO_ROWS)
    """The last plan and its stand-ins for the inputs, under what it was made for. Copies of the node share it."""

    may_shuffle = True
    determinism = UP_TO_TIES
    on_change = RECOMPUTE_ALL
    cost = BLOCKING
    has_side_effects = False
    detail = ""

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(self.declared_params.values())

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return ((),) * len(self.inputs)

    @property
    def untyped_params(self) -> Keys:
        return tuple(name for name in self.query.params if name not in self.declared_params)

    def with_params(self, values: Mapping[str, Any]) -> Composite:
        if self.param_values is not None:
            return self
        given = {name: values[next(iter(marker.params))] for name, marker in self.declared_params.items()}
        for name in self.untyped_params:
            # As in `cd.param`, a partition's bounds are times without a zone.
            is_bound = name in PARTITION_PARAMS[1:]
            given[name] = Param(name, pl.Datetime("us")).typed(values[name]) if is_bound else values[name]
        return replace(self, param_values=given)

    def derive_schema(self, *inputs: Schema) -> Schema | None:  # type: ignore[override]
        return None if self.param_values is None else self._plan(inputs)[1].schema

    def expanded(self, *inputs: n.Node) -> n.Node:
        stand_ins, root = self._plan(tuple(rows.schema for rows in inputs))
        return with_sources({"": root}, dict(zip(stand_ins, inputs, strict=True)))[""]

    def _plan(self, schemas: tuple[Schema, ...]) -> tuple[list[n.Node], n.Node]:
        key = repr((self.origin, schemas, self.param_values))
        plan = self.plans.get(key)
        if plan is None:
            stand_ins: list[n.Node] = [
                n.StoredSource(origin=self.origin, role="", columns=schema, blocks={}) for schema in schemas
            ]
            tables = dict(zip(self.tables, stand_ins, strict=False))
            plan = stand_ins, self.query.plan(self.origin, tables, self.param_values or {})
            self.plans.clear()
            self.plans[key] = plan
        return plan


def sql(query: str, /, **pipes: Pipe | pl.Expr) -> Pipe:
    """A pipe for one SELECT over the named pipes, with DuckDB's syntax and meaning.

    `$name` is a parameter of the flow. To give it a type or a default, also pass `name=cd.param(...)`.
    """
    with stage("sql") as origin:
        if not isinstance(query, str):
            raise CascadeError(f"the query must be text, not {type(query).__name__}")
        return query_stage(origin, parsed(query, None, pipes), pipes)


def parsed(text: str, file: str | None, known: Mapping[str, object]) -> Query:
    """Only this imports sqlglot, which would slow every other program's start."""
    from cascade_dagster.sql.compiler import Query

    tables = [name for name, value in known.items() if not isinstance(value, pl.Expr)]
    if len(set(map(str.lower, tables))) < len(tables):
        raise CascadeError(f"SQL cannot tell apart names that differ only in case, as some of {tables} do")
    return Query(text, file, tables)


def query_stage(origin: Origin, query: Query, named: Mapping[str, Pipe | pl.Expr]) -> Pipe:
    pipes = {name.lower(): pipe for name, pipe in named.items() if not isinstance(pipe, pl.Expr)}
    markers = {name: Formula(value) for name, value in named.items() if isinstance(value, pl.Expr)}
    for name, marker in markers.items():
        if list(marker.params) != [marker.output_name] or marker.tags & {"BinaryExpr", "Function", "Ternary"}:
            raise CascadeError(f"{name} must be a pipe, or a plain cd.param(...)")
    if query.tables:
        inputs = nodes_of([pipes[name] for name in query.tables])
    else:
        inputs = (n.TableSource(origin=origin, frame=pl.DataFrame({"row": [True]})),)
    return Pipe(
        Sql(
            origin=origin,
            inputs=inputs,
            text=query.text,
            query=query,
            tables=query.tables,
            declared_params={name: markers[name] for name in query.params if name in markers},
            param_values=None if query.params else {},
        )
    )
