"""WHERE, over the parts of FROM. The planner later turns its equalities into the keys of joins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import polars as pl
from sqlglot import exp

from cascade_dagster.sql.relations import subqueries
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.builder import Builder, KeyPair
from cascade_dagster.sql.relations.joins import by_side, operands
from cascade_dagster.sql.relations.scopes import Context, NeedsOuterColumn, Relation
from cascade_dagster.sql.relations.tables import crossed
from cascade_dagster.sql.syntax import Syntax, conjuncts, has_subquery, located


def plan_where(
    context: Context,
    parts: Sequence[Relation],
    where: Syntax,
    aliases: Mapping[str, Syntax],
    *,
    lifts_equalities: bool,
    lifts_others: bool,
) -> Relation:
    """Returns the rows that pass. The conditions on an outer row that may be lifted are left to the join."""
    builder, correlation = context.builder, context.outer
    product = crossed(builder, parts)
    binder = Binder(context, product.node, product.columns)
    binder.aliases = dict(aliases)
    conditions = conjuncts(where.this) if where else []
    local = set(product.node.schema)
    tests, lifted, links, equalities = [], [], [], []
    for condition in (condition for condition in conditions if not has_subquery(condition)):
        if correlation:
            correlation.is_lifting = lifts_equalities
        pair = operands(binder, condition) if isinstance(condition, exp.EQ) else None
        test = binder.condition(condition)
        if correlation:
            correlation.is_lifting = False
        outer = set(test.meta.root_names()) - binder.rows.schema.keys()
        if not outer:
            if pair and _needs_computed_keys(pair, parts):
                equalities.append(pair)
            else:
                tests.append(test)
        elif link := by_side(pair, outer, local):
            links.append(link)
        elif lifts_others:
            lifted.append(test)
        else:
            assert correlation is not None
            raise NeedsOuterColumn(correlation, min(outer))
    if equalities and binder.rows is product.node:
        parts, tests = _with_computed_keys(builder, list(parts), equalities, tests)
        binder.rows = crossed(builder, parts).node
    else:
        tests += (left.expr == right.expr for left, right in equalities)
    binder.rows = builder.filter(binder.rows, tests)
    keep_rows(binder, [condition for condition in conditions if has_subquery(condition)])
    inner = binder.as_columns((link[1] for link in links), "key")
    links = [(link[0], column) for link, column in zip(links, inner, strict=True)]
    return Relation(
        binder.rows, product.columns, [*links, *(correlation.copies.values() if correlation else ())], lifted
    )


def keep_rows(binder: Binder, conditions: Sequence[Syntax]) -> None:
    for condition in conditions:
        with located(condition):
            if not subqueries.filter_by_join(binder, condition):
                test = binder.condition(condition)
                binder.rows = binder.builder.filter(binder.rows, [test])


def _part_of(columns: set[str], parts: Sequence[Relation]) -> int | None:
    return next((place for place, part in enumerate(parts) if columns and columns <= part.node.schema.keys()), None)


def _needs_computed_keys(pair: KeyPair, parts: Sequence[Relation]) -> bool:
    places = {_part_of(value.reads, parts) for value in pair}
    return len(places) == 2 and None not in places and not all(value.column for value in pair)


def _with_computed_keys(
    builder: Builder, parts: list[Relation], equalities: Sequence[KeyPair], tests: list[pl.Expr]
) -> tuple[list[Relation], list[pl.Expr]]:
    """Computes each side of the equalities in its own table, so that the planner finds two plain columns.

    The table's own conditions come first, since they may guard the computation.
    """
    for pair in equalities:
        keys = []
        for value in pair:
            place = _part_of(value.reads, parts)
            assert place is not None
            is_own = [_part_of(set(test.meta.root_names()), parts) == place for test in tests]
            rows = builder.filter(parts[place].node, compress(tests, is_own))
            tests = [test for test, applied in zip(tests, is_own, strict=True) if not applied]
            rows, (key,) = builder.with_columns(rows, [value], "key")
            parts[place] = replace(parts[place], node=rows)
            keys.append(pl.col(key))
        tests.append(keys[0] == keys[1])
    return parts, tests
