"""One SELECT, clause by clause in the order in which SQL evaluates them."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp

from cascade_dagster.columns.keys import Order
from cascade_dagster.logical import nodes as n
from cascade_dagster.sql.relations import ordering
from cascade_dagster.sql.relations.binder import PREFERS_ALIAS, Binder
from cascade_dagster.sql.relations.calls import read_call
from cascade_dagster.sql.relations.grouping import KeySets, aggregate_calls, group_rows, key_sets
from cascade_dagster.sql.relations.scopes import Column, Context, Relation
from cascade_dagster.sql.relations.select_list import Item, select_list
from cascade_dagster.sql.relations.tables import exploded, plan_from
from cascade_dagster.sql.relations.where import keep_rows, plan_where
from cascade_dagster.sql.relations.windows import add_windows, window_calls
from cascade_dagster.sql.scalars.values import column_value
from cascade_dagster.sql.syntax import Syntax, allow, bare, call_name, conjuncts, error_at, located, own_parts

_CLAUSES = ("with_", "expressions", "from_", "joins", "where", "group", "having", "windows", "qualify", "distinct")


def plan_select(context: Context, select: Syntax) -> Relation:
    allow(select, *_CLAUSES, "order", "limit", "offset")
    clauses, parts = select.args, plan_from(context, select)
    items = select_list(select, [column for part in parts for column in part.columns])
    selected = [item.expression for item in items]
    aliases = {item.name.lower(): item.expression for item in items if item.has_alias}
    later = [clauses[name] for name in ("having", "qualify", "order", "distinct") if clauses.get(name)]
    expressions = [*selected, *later, *(clauses.get("windows") or ())]
    is_grouped = bool(clauses.get("group") or clauses.get("having") or aggregate_calls(expressions))
    sets = key_sets(clauses.get("group"), selected) if is_grouped else []
    if sets == [[]] and clauses.get("group") and clauses["group"].args.get("all") and not aggregate_calls(expressions):
        raise error_at(select, "GROUP BY ALL needs a column to group by, or an aggregate")
    windows = window_calls(expressions)

    correlation = context.outer
    lifts = correlation is not None and correlation.liftable is select and _may_lack_groups(select, sets, selected)
    is_plain = not (is_grouped or windows or any(map(clauses.get, ("distinct", "limit", "offset"))))
    lifts_others = lifts and is_plain and correlation is not None and correlation.lifts_any_condition
    rows = plan_where(context, parts, clauses.get("where"), aliases, lifts_equalities=lifts, lifts_others=lifts_others)
    binder, links = Binder(context, rows.node, rows.columns), rows.link_columns
    binder.aliases = aliases

    if is_grouped:
        if links and len(sets) > 1 and [] in sets:
            raise error_at(clauses["group"], "a correlated subquery cannot have a grand total among its grouping sets")
        group_rows(binder, sets, expressions, links)
        for clause in filter(None, map(clauses.get, ("having", "qualify"))):
            _prefer_aliases(clause)
    if clauses.get("having"):
        keep_rows(binder, conjuncts(clauses["having"].this))
    add_windows(binder, windows, clauses.get("windows") or (), links)
    if clauses.get("qualify"):
        keep_rows(binder, conjuncts(clauses["qualify"].this))
    has_unnest = _add_unnest(binder, selected)
    outputs = _outputs(binder, items)
    order = ordering.order_of(binder, select, outputs)
    if clauses.get("distinct"):
        _keep_distinct(binder, clauses["distinct"], outputs, order, links)
    limit, offset = ordering.limits_of(binder, select)
    ordering.sort_and_limit(binder, order, limit, offset, links)
    is_single_row = (sets == [[]] and not has_unnest) or limit in (0, 1)
    return _result(binder, outputs, rows, is_single_row)


def _may_lack_groups(select: Syntax, sets: KeySets, selected: Sequence[Syntax]) -> bool:
    """Whether it does no harm that an outer row without matching rows gets no row from the subquery.

    An aggregate without GROUP BY gives a row even then. A missing row can stand for it only if the subquery is used
    as a value, and that value would be null. It would not be for a count, or under COALESCE.
    """
    if [] not in sets:
        return True
    holder = select.parent.parent if isinstance(select.parent, exp.Subquery) else None
    is_value = isinstance(holder, exp.Binary | exp.Alias | exp.Select | exp.Paren | exp.Between | exp.Anonymous)
    return is_value and len(sets) == 1 and all(map(_is_null_without_rows, selected))


def _is_null_without_rows(node: Syntax) -> bool:
    node = bare(node)
    if isinstance(node, exp.Add | exp.Sub | exp.Mul | exp.Div):
        return _is_null_without_rows(node.this) or _is_null_without_rows(node.expression)
    return isinstance(node, exp.Anonymous) and read_call(node).name in ("sum", "avg", "min", "max")


def _prefer_aliases(clause: Syntax) -> None:
    aggregated = {id(part) for call in aggregate_calls([clause]) for part in call.walk()}
    for part in own_parts(clause):
        if isinstance(part, exp.Column) and id(part) not in aggregated:
            part.meta[PREFERS_ALIAS] = True


def _add_unnest(binder: Binder, selected: Sequence[Syntax]) -> bool:
    """Returns whether the select list has an UNNEST."""
    parts = (part for expression in selected for part in own_parts(expression))
    calls = {binder.signature(part): part for part in parts if call_name(part) == "unnest"}
    for signature, call in calls.items():
        if len(calls) > 1:
            raise error_at(call, "a select list can UNNEST only one list")
        with located(call):
            binder.computed[signature] = exploded(binder, call.expressions)
    return bool(calls)


def _outputs(binder: Binder, items: Sequence[Item]) -> list[Column]:
    """An item sees only the aliases before it."""
    values, binder.aliases = [], {}
    for item in items:
        with located(item.expression):
            values.append(binder.bind(item.expression).without_months())
        if item.has_alias:
            binder.aliases[item.name.lower()] = item.expression
    return [Column(item.name, value) for item, value in zip(items, binder.as_columns(values), strict=True)]


def _keep_distinct(
    binder: Binder, clause: Syntax, outputs: Sequence[Column], order: Order, links: Sequence[str]
) -> None:
    allow(clause, "on")
    values = [column.value for column in outputs]
    if clause.args.get("on"):
        values = binder.as_columns(
            [ordering.output_or_input(binder, key, outputs) for key in clause.args["on"].expressions]
        )
    keys = tuple(dict.fromkeys([*links, *(str(value.column) for value in values)]))
    deciding = tuple(key for key in order if key.column not in keys)
    if clause.args.get("on") or deciding:
        binder.rows = n.Unique(origin=binder.builder.origin, inputs=(binder.rows,), keys=keys, order=deciding)
    else:
        binder.rows = binder.builder.distinct(binder.rows, keys)


def _result(binder: Binder, outputs: Sequence[Column], rows: Relation, is_single_row: bool) -> Relation:
    """Returns just the columns that the query around it needs. The outputs get new names, so that no two share one."""
    builder = binder.builder
    names = [builder.new_name(column.name) for column in outputs]
    passes = {name: str(column.value.column) for name, column in zip(names, outputs, strict=True)}
    tested = {name for condition in rows.conditions for name in condition.meta.root_names()}
    passes |= {name: name for name in binder.rows.schema if name in tested or name in rows.link_columns}
    columns = [
        Column(column.name, column_value(name, column.value.dtype)) for name, column in zip(names, outputs, strict=True)
    ]
    return Relation(builder.pick(binder.rows, passes), columns, rows.links, rows.conditions, is_single_row)
