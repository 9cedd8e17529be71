"""Gives the expressions of a SELECT their meaning, on the rows that the clauses so far have made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import polars as pl
from sqlglot import exp

from cascade_dagster.columns.keys import Order, SortKey
from cascade_dagster.logical.nodes import Node
from cascade_dagster.sql.relations import expressions
from cascade_dagster.sql.relations.scopes import Column, Context, Reference, find_column, with_fields
from cascade_dagster.sql.scalars.casts import as_condition
from cascade_dagster.sql.scalars.comparisons import check_ordered
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, bare, error_at, located, unknown

T = TypeVar("T")

PREFERS_ALIAS = "prefers alias"
"""Marks a name in HAVING or QUALIFY, outside aggregates. There an alias comes before a column that is no key."""
_BOUND_COLUMN = "bound column"


def reference_to(column: Column, written_as: Syntax) -> Syntax:
    """Returns syntax that means this very column, as for each column of a `*`."""
    node = exp.column(column.name)
    node.meta[_BOUND_COLUMN] = column
    node.parent = written_as
    return node


class Binder:
    """Binding a subquery joins it to the `rows`, so read those only after binding."""

    def __init__(self, context: Context, rows: Node, columns: Sequence[Column]) -> None:
        self.context: Context = context
        self.builder = context.builder
        self.rows = rows
        self.columns = columns
        self.aliases: dict[str, Syntax] = {}
        """The expressions of the select list, which a name means if no column has it."""
        self.computed: dict[Hashable, Value] = {}
        """The group keys, aggregates and windows that the rows have, by their signatures."""
        self.is_grouped = False

    def bind(self, node: Syntax) -> Value:
        node = bare(node)
        with located(node):
            if self.computed and (value := self.computed.get(self.signature(node))) is not None:
                return value
            if isinstance(node, exp.Column):
                return self._bind_name(node)
            return expressions.bind(self, node).folded()

    def condition(self, node: Syntax) -> pl.Expr:
        with located(node):
            return as_condition(self.bind(node))

    def as_columns(self, values: Iterable[Value], shown_as: str = "value") -> list[Value]:
        """Adds the values to the rows, and returns them as plain columns."""
        values = list(values)
        self.rows, names = self.builder.with_columns(self.rows, values, shown_as)
        return [column_value(name, value.dtype) for name, value in zip(names, values, strict=True)]

    def sort_keys(self, terms: Sequence[Syntax], values: Sequence[Value] | None = None) -> Order:
        """Returns the order of an ORDER BY's terms. `values` are their expressions, if those are bound already."""
        order: dict[str, SortKey] = {}
        for place, term in enumerate(terms):
            allow(term, "this", "desc", "nulls_first")
            with located(term):
                (value,) = self.as_columns([self.bind(term.this) if values is None else values[place]], "order")
                check_ordered(value)
            key = SortKey(str(value.column), bool(term.args.get("desc")), not term.args.get("nulls_first"))
            order.setdefault(key.column, key)
        return tuple(order.values())

    def own_column(self, node: Syntax) -> tuple[Column, list[str]] | None:
        """Returns what a name means among the tables of this SELECT."""
        if _BOUND_COLUMN in node.meta:
            return node.meta[_BOUND_COLUMN], []
        return find_column(self.columns, node)

    def find(self, node: Syntax) -> Reference | None:
        """Returns the column of the rows that a name means, here or in an outer query."""
        match = self.own_column(node)
        if match is None:
            return self.context.outer.find(node) if self.context.outer else None
        column, fields = match
        if not self.is_grouped:
            return column.value, fields
        key = self.computed.get((column.value.column,))
        if key is None:
            raise error_at(node, f"the column {column.name!r} must be in GROUP BY, or inside an aggregate")
        return key, fields

    def signature(self, node: Syntax) -> Hashable:
        """Returns a value that is equal for two spellings of one expression."""
        node = bare(node)
        if isinstance(node, list):
            return tuple(map(self.signature, node))
        if not isinstance(node, exp.Expr):
            return node  # type: ignore[no-any-return]
        if isinstance(node, exp.Query):
            return repr(node)
        if isinstance(node, exp.Column):
            if self._means_alias(node):
                return self._through_alias(node, self.signature)
            match = self.own_column(node)
            return (match[0].value.column, *map(str.lower, match[1])) if match else node.sql().lower()
        arguments = dict(node.args, this=node.name.lower()) if isinstance(node, exp.Anonymous) else node.args
        given = sorted(name for name, value in arguments.items() if value is not None)
        return (type(node), *((name, self.signature(arguments[name])) for name in given))

    def _means_alias(self, node: Syntax) -> bool:
        if node.table or node.name.lower() not in self.aliases or _BOUND_COLUMN in node.meta:
            return False
        named = [column for column in self.columns if column.name.lower() == node.name.lower()]
        if named and self.is_grouped and PREFERS_ALIAS in node.meta:
            return (named[0].value.column,) not in self.computed
        return not named

    def _through_alias(self, node: Syntax, use: Callable[[Syntax], T]) -> T:
        """An alias is out of sight in its own expression."""
        name = node.name.lower()
        expression = self.aliases.pop(name)
        try:
            return use(expression)
        finally:
            self.aliases[name] = expression

    def _bind_name(self, node: Syntax) -> Value:
        allow(node, "this", "table", "db", "catalog")
        if node.is_star:
            raise error_at(node, "* is not supported here")
        if self._means_alias(node):
            return self._through_alias(node, self.bind)
        reference = self.find(node)
        if reference is not None:
            return with_fields(*reference)
        written = ".".join(part.name for part in node.parts)
        names = [f"{column.table}.{column.name}" if node.table else column.name for column in self.columns]
        raise unknown(node, f"there is no column {written!r}", written, [*names, *self.aliases])
