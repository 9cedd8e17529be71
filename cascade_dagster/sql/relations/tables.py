"""FROM: tables, subqueries, VALUES and UNNEST, and the joins among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl
from sqlglot import exp

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical import nodes as n
from cascade_dagster.sql.column_names import distinct_names
from cascade_dagster.sql.functions.table import a_list
from cascade_dagster.sql.relations import subqueries
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.builder import Builder
from cascade_dagster.sql.relations.joins import join_relations, kind_of
from cascade_dagster.sql.relations.scopes import Column, Context, Correlation, NeedsOuterColumn, Relation
from cascade_dagster.sql.scalars.casts import unified
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, error_at, located, unknown, unsupported


def plan_from(context: Context, select: Syntax) -> list[Relation]:
    """Returns the parts of FROM that commas separate, still to be crossed. A subquery's domain comes first."""
    domain = context.outer.domain if context.outer else None
    parts = [] if domain is None else [Relation(domain, [])]
    if not select.args.get("from_"):
        return parts or [Relation(context.builder.one_row(), [])]
    chains: list[tuple[Syntax, list[Syntax]]] = [(select.args["from_"].this, [])]
    for join in select.args.get("joins") or ():
        if any(value for name, value in join.args.items() if name != "this"):
            chains[-1][1].append(join)
        else:
            chains.append((join.this, []))
    for first, joins in chains:
        # A part is planned by itself, unless that shows it to use a column from before it.
        earlier = [column for part in parts for column in part.columns]
        barrier = Correlation(Binder(context, context.builder.one_row(), earlier).find)
        try:
            parts.append(_plan_chain(context.inside(barrier), None, first, joins))
        except NeedsOuterColumn as need:
            if need.correlation is not barrier:
                raise
            if any(kind_of(join) in ("right", "full") for join in joins):
                raise error_at(first, "a RIGHT or FULL join cannot use columns from outside it") from None
            parts = [_plan_chain(context, crossed(context.builder, parts), first, joins)]
    return parts


def crossed(builder: Builder, parts: Sequence[Relation]) -> Relation:
    rows = parts[0].node
    for part in parts[1:]:
        rows = builder.join(rows, part.node)
    return Relation(rows, [column for part in parts for column in part.columns])


def _plan_chain(context: Context, start: Relation | None, first: Syntax, joins: Sequence[Syntax]) -> Relation:
    if start is not None:
        relation = _joined(context, start, first, exp.Join())
    elif _unnest_in(first):
        relation = _joined(context, Relation(context.builder.one_row(), []), first, exp.Join())
    else:
        relation, _ = _plan_table(Binder(context, context.builder.one_row(), []), first)
    for join in joins:
        allow(join, "this", "on", "using", "side", "kind", "method")
        relation = _joined(context, relation, join.this, join)
    return relation


def _joined(context: Context, left: Relation, table: Syntax, join: Syntax) -> Relation:
    binder = Binder(context, left.node, left.columns)
    with located(table):
        if _unnest_in(table):
            return _unnested(binder, table, join)
        right, nulls_equal = _plan_table(binder, table)
        return join_relations(context, left, right, join, nulls_equal)


def _plan_table(left: Binder, table: Syntax) -> tuple[Relation, bool]:
    """Returns the table's rows, and whether nulls match in its links to the rows on its left."""
    context, alias, nulls_equal = left.context, table.args.get("alias"), False
    if isinstance(table, exp.Lateral):
        allow(table, "this", "alias")
        table = table.this
    if isinstance(table, exp.Table) and isinstance(table.this, exp.Identifier):
        allow(table, "this", "alias", "joins")
        if table.name.lower() not in context.tables:
            raise unknown(table, f"there is no table {table.name!r}", table.name, context.tables)
        relation = _with_new_columns(context.builder, context.tables[table.name.lower()]())
        relation = aliased(relation, alias, table.name)
    elif isinstance(table, exp.Values):
        relation = aliased(plan_values(context, table), alias)
    elif isinstance(table, exp.Subquery):
        allow(table, "this", "alias", "joins")
        if isinstance(table.this, exp.Table) or table.this.args.get("alias"):  # It is a join in parentheses.
            relation, nulls_equal = _plan_table(left, table.this)
            relation = aliased(relation, alias) if alias else relation
        else:
            relation, nulls_equal = subqueries.plan(left, table.this)
            relation = aliased(relation, alias)
    else:
        raise unsupported(table.this if isinstance(table, exp.Table) else table)
    for join in table.args.get("joins") or ():
        allow(join, "this", "on", "using", "side", "kind", "method")
        if relation.links:
            raise error_at(table, "a join in parentheses cannot use columns from outside it")
        relation = _joined(context.inside(None), relation, join.this, join)
    return relation, nulls_equal


def _with_new_columns(builder: Builder, relation: Relation) -> Relation:
    """Each use of a table has columns of its own, so that it can be joined to itself."""
    names = [builder.new_name(column.name) for column in relation.columns]
    pairs = list(zip(names, relation.columns, strict=True))
    rows = builder.pick(relation.node, {name: str(column.value.column) for name, column in pairs})
    return Relation(rows, [Column(column.name, column_value(name, column.value.dtype)) for name, column in pairs])


def aliased(relation: Relation, alias: Syntax, default_name: str = "") -> Relation:
    """Returns the relation under the names of `AS table(columns)`."""
    visible = [column for column in relation.columns if not column.needs_table]
    given = [column.name for column in alias.columns] if alias else []
    if len(given) > len(visible):
        raise error_at(alias, f"there are {len(given)} names for {len(visible)} columns")
    names = distinct_names([*given, *(column.name for column in visible[len(given) :])])
    table = ((alias and alias.name) or default_name).lower() or None
    columns = [Column(name, column.value, table) for name, column in zip(names, visible, strict=True)]
    return replace(relation, columns=columns)


def plan_values(context: Context, values: Syntax) -> Relation:
    allow(values, "expressions", "alias", "joins")
    builder = context.builder
    binder = Binder(context.inside(None), builder.one_row(), [])
    rows = [[binder.bind(cell) for cell in row.expressions] for row in values.expressions]
    if len(set(map(len, rows))) != 1 or any(cell.reads for row in rows for cell in row):
        raise error_at(values, "the rows of VALUES must be constants, and equally long")
    with located(values):
        cells = {builder.new_name("values"): unified(column) for column in zip(*rows, strict=True)}
        frame = pl.select(pl.concat([cell.expr for cell in column]).alias(name) for name, column in cells.items())
    columns = [Column(f"col{place}", column_value(*field)) for place, field in enumerate(frame.schema.items())]
    return Relation(builder.table(frame), columns)


def _unnest_in(table: Syntax) -> Syntax:
    inner = table.this if isinstance(table, exp.Lateral) else table
    return inner if isinstance(inner, exp.Unnest) else None


def exploded(binder: Binder, lists: Sequence[Syntax], *, keeps_empty: bool = False) -> Value:
    """Repeats each of the binder's rows for each element of its list, and returns the element."""
    if len(lists) != 1:
        raise CascadeError("UNNEST takes one list")
    values = a_list(binder.bind(lists[0]))
    (copy,) = binder.as_columns([Value(values.expr.alias("copy"), values.dtype)], "unnest")
    binder.rows = n.Explode(
        origin=binder.builder.origin,
        inputs=(binder.rows,),
        columns=(str(copy.column),),
        empty_as_null=keeps_empty,
        keep_nulls=keeps_empty,
    )
    return Value(copy.expr, values.dtype.inner)


def _unnested(binder: Binder, table: Syntax, join: Syntax) -> Relation:
    unnest, how, condition = _unnest_in(table), kind_of(join), join.args.get("on")
    allow(unnest, "expressions", "alias")
    allow(join, "this", "on", "side", "kind")
    if how != "inner" and not (how == "left" and condition in (None, exp.true())):
        raise CascadeError("UNNEST takes an inner join, or LEFT JOIN ... ON true")
    element = exploded(binder, unnest.expressions, keeps_empty=how == "left")
    alias = table.args.get("alias") or unnest.args.get("alias")
    binder.columns = [*binder.columns, *aliased(Relation(binder.rows, [Column("unnest", element)]), alias).columns]
    tests = [] if condition is None else [binder.condition(condition)]
    return Relation(binder.builder.filter(binder.rows, tests), binder.columns)
