"""From a query's text to logical nodes. This is the way into the modules that import sqlglot."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any

import polars as pl
from sqlglot import exp

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.sql.column_names import distinct_names
from cascade_dagster.sql.functions import FUNCTIONS
from cascade_dagster.sql.relations.aggregates import AGGREGATES
from cascade_dagster.sql.relations.builder import Builder
from cascade_dagster.sql.relations.expressions import SPECIAL_FUNCTIONS
from cascade_dagster.sql.relations.queries import plan_query
from cascade_dagster.sql.relations.scopes import Column, Context, Relation
from cascade_dagster.sql.relations.window_functions import WINDOW_FUNCTIONS
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import SqlError, Syntax, error_at, parse, unknown

KNOWN_FUNCTIONS = {*FUNCTIONS, *SPECIAL_FUNCTIONS, *AGGREGATES, *WINDOW_FUNCTIONS, "grouping", "grouping_id", "unnest"}


class Query:
    """A parsed SELECT. Making one checks what can be checked without the tables' columns."""

    def __init__(self, text: str, file: str | None, known_tables: Collection[str]) -> None:
        self.text, self.file = text, file
        with self._placing_errors():
            self._syntax = parse(text)
            self.tables = _tables_read(self._syntax, known_tables)
            self.params = _params(self._syntax)
            for call in self._syntax.find_all(exp.Anonymous):
                if call.name.lower() not in KNOWN_FUNCTIONS:
                    raise unknown(call, f"the function {call.name} is not supported", call.name, KNOWN_FUNCTIONS)

    def plan(self, origin: Origin, tables: Mapping[str, n.Node], params: Mapping[str, Any]) -> n.Node:
        """Returns nodes that give the query's rows from these tables, whose schemas are known."""
        builder = Builder(origin)
        inputs = {name: partial(_as_relation, builder, rows) for name, rows in tables.items()}
        values = {name: _param_value(value) for name, value in params.items()}
        with self._placing_errors():
            result = plan_query(self._syntax, Context(builder, inputs, values, plan_query))
        outputs = []
        for column in result.columns:
            dtype = types.stored_as(column.value.dtype)
            outputs.append(column.value if dtype == column.value.dtype else Value(column.value.expr.cast(dtype), dtype))
        rows, columns = builder.with_columns(result.node, outputs)
        names = distinct_names(column.name for column in result.columns)
        return builder.pick(rows, dict(zip(names, columns, strict=True)))

    @contextmanager
    def _placing_errors(self) -> Iterator[None]:
        try:
            yield
        except SqlError as error:
            before = self.text[: error.offset]
            line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
            raise CascadeError(f"line {line}, column {column} of {self.file or 'the query'}: {error}") from None
        except RecursionError:
            raise CascadeError("the query is nested too deeply; divide it into CTEs") from None


def _tables_read(query: Syntax, known: Collection[str]) -> tuple[str, ...]:
    """Returns the tables that are not CTEs, in lower case."""
    names: dict[str, None] = {}
    for table in query.find_all(exp.Table, bfs=False):
        if not isinstance(table.this, exp.Identifier) or table.db:
            raise error_at(table, "FROM takes the plain name of a pipe; read files with cd.read_parquet and the like")
        name, ctes = table.name.lower(), _visible_ctes(table)
        if name not in ctes:
            if name not in map(str.lower, known):
                raise unknown(table, f"there is no table {table.name!r}", name, [*known, *ctes])
            names[name] = None
    return tuple(names)


def _visible_ctes(node: Syntax) -> list[str]:
    names: list[str] = []
    while node.parent is not None:
        parent, clause = node.parent, node.parent.args.get("with_")
        if isinstance(parent, exp.With):
            if parent.args.get("recursive"):
                raise error_at(parent, "WITH RECURSIVE is not supported")
            names += (cte.alias.lower() for cte in parent.expressions[: node.index])
        elif clause is not None and clause is not node:
            names += (cte.alias.lower() for cte in clause.expressions)
        node = parent
    return names


def _params(query: Syntax) -> tuple[str, ...]:
    for placeholder in query.find_all(exp.Placeholder):
        if not placeholder.name.isidentifier():
            raise error_at(placeholder, "a parameter needs a name, as in $day")
    return tuple(sorted({placeholder.name for placeholder in query.find_all(exp.Placeholder)}))


def _param_value(value: Any) -> Value:
    """A parameter is like a literal in the query's text, so that text takes the type of the value beside it."""
    if isinstance(value, str):
        return v.text_literal(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return v.integer_literal(value)
    if not isinstance(value, bool | float | Decimal | dt.date | dt.time | dt.timedelta | list | None):
        raise CascadeError(f"a parameter of a query cannot be a {type(value).__name__}")
    dtype = pl.Series([value]).dtype
    if isinstance(value, Decimal) and isinstance(dtype, pl.Decimal):
        dtype = pl.Decimal(max(value.adjusted() + 1, 1) + dtype.scale, dtype.scale)
    return Value(pl.lit(value, dtype).cast(types.read_as(dtype)), types.read_as(dtype)).folded()


def _as_relation(builder: Builder, rows: n.Node) -> Relation:
    dtypes = {name: types.read_as(dtype) for name, dtype in rows.schema.items()}
    changed = [pl.col(name).cast(dtype) for name, dtype in dtypes.items() if dtype != rows.schema[name]]
    if changed:
        conversions = tuple(Formula(value, lossless=True) for value in changed)
        rows = n.Compute(origin=builder.origin, inputs=(rows,), values=conversions, keeps_rest=True)
    names = distinct_names(dtypes)
    return Relation(
        rows, [Column(name, column_value(*field)) for name, field in zip(names, dtypes.items(), strict=True)]
    )
