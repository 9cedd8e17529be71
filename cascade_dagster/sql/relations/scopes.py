"""What names mean in a query: its tables, their columns, and the columns of the queries around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from cascade_dagster.logical.nodes import Node
from cascade_dagster.sql.functions.nested import field_of
from cascade_dagster.sql.relations.builder import Builder, KeyPair
from cascade_dagster.sql.scalars.values import Value
from cascade_dagster.sql.syntax import Syntax, error_at


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    value: Value
    """It is always a plain column of the rows."""
    table: str | None = None
    needs_table: bool = False
    """Whether USING has merged it with another, so that only `table.name` still means it."""


@dataclass(frozen=True, eq=False)
class Relation:
    """Rows, and the columns that a query sees in them. The node may have further columns."""

    node: Node
    columns: Sequence[Column]
    links: Sequence[KeyPair] = ()
    """A correlated subquery gives the rows for all outer rows at once. These say whose each row is."""
    conditions: Sequence[pl.Expr] = ()
    """What else an outer row and a row of the subquery must meet."""
    is_single_row: bool = False
    """Whether it is known to have at most one row, for each outer row."""

    @property
    def link_columns(self) -> list[str]:
        return [str(inner.column) for _, inner in self.links]


def find_column(columns: Sequence[Column], node: Syntax) -> tuple[Column, list[str]] | None:
    """Returns the column that a dotted name starts with, and the names of the struct fields that follow."""
    first, *rest = (part.name for part in node.parts)
    in_table = [column for column in columns if column.table == first.lower()]
    candidates = [(in_table, rest[0], rest[1:])] if rest else []
    candidates.append(([column for column in columns if not column.needs_table], first, rest))
    for visible, name, fields in candidates:
        matches = [column for column in visible if column.name.lower() == name.lower()]
        if len(matches) > 1:
            tables = " and ".join(column.table or "a subquery" for column in matches)
            raise error_at(node, f"the column {name!r} is ambiguous, since it is in {tables}")
        if matches:
            return matches[0], fields
    return None


def with_fields(value: Value, fields: Sequence[str]) -> Value:
    for name in fields:
        value = field_of(value, name)
    return value


Reference = tuple[Value, list[str]]
"""A plain column, and the struct fields to take from it."""


@dataclass(eq=False)
class Correlation:
    """A subquery's way to the columns of the query around it. See `subqueries.py` for the two ways to use them."""

    find_outer: Callable[[Syntax], Reference | None]
    liftable: Syntax = None
    """The SELECT whose correlated conditions in WHERE may become those of the join."""
    lifts_any_condition: bool = False
    """Whether that goes for more than equalities."""
    is_lifting: bool = False
    domain: Node | None = None
    """The distinct values of the outer columns that the subquery uses."""
    copies: dict[str, KeyPair] = field(default_factory=dict)
    """For each of those columns, itself and its copy in the domain."""

    def find(self, node: Syntax) -> Reference | None:
        reference = self.find_outer(node)
        if reference is None or self.is_lifting:
            return reference
        value, fields = reference
        if value.column not in self.copies:
            raise NeedsOuterColumn(self, str(value.column))
        return self.copies[str(value.column)][1], fields


class NeedsOuterColumn(Exception):
    """Has the subquery planned again, with this column in its domain."""

    def __init__(self, correlation: Correlation, column: str) -> None:
        self.correlation = correlation
        self.column = column


@dataclass(frozen=True)
class Context:
    builder: Builder
    tables: Mapping[str, Callable[[], Relation]]
    """The inputs and the CTEs, by their names in lower case."""
    params: Mapping[str, Value]
    plan_query: Callable[[Syntax, Context], Relation]
    outer: Correlation | None = None

    def inside(self, correlation: Correlation | None) -> Context:
        return replace(self, outer=correlation)
