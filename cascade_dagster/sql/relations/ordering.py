"""ORDER BY, LIMIT and OFFSET."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl
from sqlglot import exp

from cascade_dagster.columns.keys import Order
from cascade_dagster.logical import nodes as n
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.frames import ROW_NUMBER
from cascade_dagster.sql.relations.grouping import at_position
from cascade_dagster.sql.relations.scopes import Column
from cascade_dagster.sql.relations.windows import any_order
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.values import Value
from cascade_dagster.sql.syntax import Syntax, allow, bare, error_at, located


def output_or_input(binder: Binder, node: Syntax, outputs: Sequence[Column]) -> Value:
    """Binds a term of ORDER BY or DISTINCT ON, where a position or a plain name first means a column of the result."""
    node = bare(node)
    if node.is_int:
        return at_position(node, outputs).value  # type: ignore[no-any-return]
    if isinstance(node, exp.Column) and not node.table:
        named = [column.value for column in outputs if column.name.lower() == node.name.lower()]
        if len(named) == 1 or (named and node.name.lower() not in binder.aliases and not binder.own_column(node)):
            return named[0]
        if node.name.lower() in binder.aliases:
            return binder.bind(binder.aliases[node.name.lower()])
    return binder.bind(node)


def order_of(binder: Binder, query: Syntax, outputs: Sequence[Column]) -> Order:
    clause = query.args.get("order")
    if clause is None:
        return ()
    allow(clause, "expressions")
    terms = clause.expressions
    if len(terms) == 1 and isinstance(terms[0].this, exp.Var) and terms[0].this.name.upper() == "ALL":
        return binder.sort_keys(terms * len(outputs), [column.value for column in outputs])
    return binder.sort_keys(terms, [output_or_input(binder, term.this, outputs) for term in terms])


def limits_of(binder: Binder, query: Syntax) -> tuple[int | None, int]:
    """Returns the most rows to give, and how many to skip first."""

    def number(clause: Syntax) -> int | None:
        if clause is None:
            return None
        allow(clause, "expression", "count", "direction", "limit_options")
        if clause.args.get("limit_options"):
            allow(clause.args["limit_options"], "rows")
        written = clause.expression or clause.args.get("count") or exp.Literal.number(1)
        with located(clause):
            count = cast(Binder(binder.context, binder.rows, []).bind(written), v.BIGINT).constant("LIMIT or OFFSET")
        if count is not None and count < 0:
            raise error_at(clause, "LIMIT and OFFSET must not be negative")
        return count  # type: ignore[no-any-return]

    return number(query.args.get("limit")), number(query.args.get("offset")) or 0


def sort_and_limit(binder: Binder, order: Order, limit: int | None, offset: int, links: Sequence[str]) -> None:
    """A correlated subquery is limited for each outer row, and needs no order beyond that."""
    builder = binder.builder

    def sort() -> None:
        if order and not links:
            binder.rows = n.Sort(origin=builder.origin, inputs=(binder.rows,), order=order)

    if limit is not None and not links:
        sort()
        binder.rows = builder.limit(binder.rows, offset + limit)
        if not offset:
            return
    if offset or limit is not None:
        position, numbering = builder.new_name("position"), order or any_order(binder)
        numbered = builder.window(binder.rows, links, numbering, {position: ROW_NUMBER})
        upper = [] if limit is None else [pl.col(position) <= offset + limit]
        binder.rows = builder.filter(numbered, [pl.col(position) > offset, *upper])
    sort()
