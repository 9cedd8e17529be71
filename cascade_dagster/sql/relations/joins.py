"""JOIN of every kind, with any condition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl
from sqlglot import exp

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical import nodes as n
from cascade_dagster.sql.column_names import COMPARISON_SIGNS
from cascade_dagster.sql.relations.binder import Binder, reference_to
from cascade_dagster.sql.relations.builder import Builder, KeyPair
from cascade_dagster.sql.relations.scopes import Column, Context, Relation, find_column
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.casts import unified
from cascade_dagster.sql.scalars.comparisons import comparable
from cascade_dagster.sql.scalars.failures import only_where
from cascade_dagster.sql.scalars.times import ticks
from cascade_dagster.sql.scalars.values import Value
from cascade_dagster.sql.syntax import Syntax, conjuncts, error_at, has_subquery, located, own_parts, unknown


def kind_of(join: Syntax) -> str:
    """Returns the join's kind, in the words of the logical node."""
    if join.method not in ("", "NATURAL", "ASOF") or join.kind not in ("", "INNER", "OUTER", "CROSS", "SEMI", "ANTI"):
        raise error_at(join, f"a {join.method or join.kind} join is not supported")
    if join.kind in ("SEMI", "ANTI") and join.side:
        raise error_at(join, f"write {join.kind} JOIN, without {join.side}")
    return str(join.kind if join.kind in ("SEMI", "ANTI") else join.side or "inner").lower()


def operands(binder: Binder, condition: Syntax) -> KeyPair | None:
    """Returns the two sides of a plain comparison, ready to be compared."""
    if type(condition) not in COMPARISON_SIGNS or has_subquery(condition):
        return None
    with located(condition):
        return comparable(binder.bind(condition.this), binder.bind(condition.expression))


def by_side(pair: KeyPair | None, left: set[str], right: set[str]) -> KeyPair | None:
    """Returns the values as the left side's and the right side's, if each reads the columns of just one side."""
    for first, second in (pair, pair[::-1]) if pair else ():
        if first.reads and second.reads and first.reads <= left and second.reads <= right:
            return first, second
    return None


def join_relations(context: Context, left: Relation, right: Relation, join: Syntax, nulls_equal: bool) -> Relation:
    """`nulls_equal` is for the links of a right side that is a lateral subquery."""
    how, shared = kind_of(join), _shared_columns(left, right, join)
    conditions = conjuncts(join.args["on"]) if join.args.get("on") else []
    equalities: list[Syntax] = [
        exp.EQ(this=reference_to(one, join), expression=reference_to(other, join)) for one, other in shared
    ]
    if join.method == "ASOF" and equalities:
        equalities.append(exp.GTE(**equalities.pop().args))
    if right.links and (how in ("right", "full") or join.method == "ASOF"):
        raise CascadeError("the right side of this kind of join cannot use the left side's columns")
    planner = _JoinPlanner(context, left, right)
    if join.method == "ASOF":
        rows = planner.as_of(how, [*equalities, *conditions])
    else:
        rows = planner.join(how, [*equalities, *conditions], nulls_equal)
    if how in ("semi", "anti"):
        return Relation(rows, left.columns)
    return _with_shared_merged(Binder(context, rows, [*left.columns, *right.columns]), shared, how)


def _shared_columns(left: Relation, right: Relation, join: Syntax) -> list[tuple[Column, Column]]:
    """Returns the pairs of columns that USING or NATURAL matches."""
    names = join.args.get("using") or []
    if join.method == "NATURAL":
        right_names = {column.name.lower() for column in right.columns}
        visible = (column.name for column in left.columns if not column.needs_table)
        names = [exp.to_identifier(name) for name in visible if name.lower() in right_names]
        if not names:
            raise CascadeError("the sides of a NATURAL join have no column in common")

    def in_side(side: Relation, name: Syntax) -> Column:
        match = find_column(side.columns, exp.Column(this=name.copy()))
        if match is None:
            known = (column.name for column in side.columns)
            raise unknown(name, f"the column {name.name!r} must be on both sides", name.name, known)
        return match[0]

    return [(in_side(left, name), in_side(right, name)) for name in names]


def _with_shared_merged(binder: Binder, shared: Sequence[tuple[Column, Column]], how: str) -> Relation:
    merged = {}
    for left, right in shared:
        value = right.value if how == "right" else left.value
        if how == "full":
            sides = unified([left.value, right.value])
            (value,) = binder.as_columns([Value(pl.coalesce(side.expr for side in sides), sides[0].dtype)], left.name)
        merged[left] = Column(left.name, value)
    columns, matched = [], {column for pair in shared for column in pair}
    for column in binder.columns:
        if column in merged:
            columns.append(merged[column])
        columns.append(replace(column, needs_table=True) if column in matched else column)
    return Relation(binder.rows, columns)


class _JoinPlanner:
    def __init__(self, context: Context, left: Relation, right: Relation) -> None:
        self.builder: Builder = context.builder
        self.links = right.links
        self.left = Binder(context, left.node, left.columns)
        self.right = Binder(context, right.node, right.columns)
        self.both = Binder(context, self.builder.join(left.node, right.node), [*left.columns, *right.columns])

    def _sides(self, condition: Syntax) -> KeyPair | None:
        return by_side(operands(self.both, condition), set(self.left.rows.schema), set(self.right.rows.schema))

    def _bound(self, condition: Syntax) -> pl.Expr:
        """A subquery is joined to the one side whose columns its condition uses."""
        if not has_subquery(condition):
            return self.both.condition(condition)
        names = [part for part in own_parts(condition) if isinstance(part, exp.Column)]
        for side in (self.right, self.left):
            if all(side.own_column(name) for name in names):
                return side.as_columns([Value(side.condition(condition), v.BOOLEAN)], "condition")[0].expr
        raise error_at(condition, "in an outer join, a condition with a subquery may use only one side's columns")

    def join(self, how: str, conditions: Sequence[Syntax], links_match_nulls: bool) -> n.Node:
        null_safe = links_match_nulls or not (self.links or any(isinstance(part, exp.EQ) for part in conditions))
        pairs, others = list(self.links), []
        for condition in conditions:
            pair = self._sides(condition) if isinstance(condition, exp.NullSafeEQ if null_safe else exp.EQ) else None
            if pair is None:
                others.append(condition)
            else:
                pairs.append(pair)
        null_safe = null_safe and bool(pairs)
        later = [condition for condition in others if how == "inner" and has_subquery(condition)]
        tests: list[pl.Expr] = []
        for condition in (condition for condition in others if condition not in later):
            test = self._bound(condition)
            side = self._side_to_filter(how, test)
            if side is not None:
                side.rows = self.builder.filter(side.rows, [test])
                continue
            with only_where(pl.all_horizontal(tests) if tests else None):
                tests.append(test if has_subquery(condition) else self._bound(condition))
        self.both.rows = self._joined(how, pairs, tests, null_safe)
        for condition in later:
            test = self.both.condition(condition)
            self.both.rows = self.builder.filter(self.both.rows, [test])
        return self.both.rows

    def _side_to_filter(self, how: str, test: pl.Expr) -> Binder | None:
        """Returns a side that has all the test's columns, and of which the join keeps no row without a match."""
        for side, kinds in ((self.right, ("inner", "left", "semi", "anti")), (self.left, ("inner", "right", "semi"))):
            if how in kinds and set(test.meta.root_names()) <= side.rows.schema.keys():
                return side
        return None

    def _joined(self, how: str, pairs: list[KeyPair], tests: list[pl.Expr], nulls_equal: bool) -> n.Node:
        builder, left, right = self.builder, self.left.rows, self.right.rows
        if how == "inner" and pairs:
            return builder.filter(builder.join(left, right, how, pairs, nulls_equal=nulls_equal), tests)
        if how not in ("right", "full") or (pairs and not tests):
            return builder.join(left, right, how, pairs, tests, nulls_equal=nulls_equal)
        swapped = [(second, first) for first, second in pairs]
        if how == "right":
            return builder.join(right, left, "left", swapped, tests, nulls_equal=nulls_equal)
        unmatched = builder.join(right, left, "anti", swapped, tests, nulls_equal=nulls_equal)
        return builder.merge([builder.join(left, right, "left", pairs, tests, nulls_equal=nulls_equal), unmatched])

    def as_of(self, how: str, conditions: Sequence[Syntax]) -> n.Node:
        sides = [(condition, self._sides(condition)) for condition in conditions]
        pairs = [pair for condition, pair in sides if pair and isinstance(condition, exp.EQ)]
        bounds = [
            (part, pair) for part, pair in sides if pair and isinstance(part, exp.GT | exp.GTE | exp.LT | exp.LTE)
        ]
        if len(bounds) != 1 or len(pairs) + 1 != len(conditions) or how in ("right", "full"):
            raise CascadeError("ASOF takes an inner or left join, on equalities and one inequality between the sides")
        ((bound, ordered),) = bounds
        is_left_first = self.both.bind(bound.this).reads <= self.left.rows.schema.keys()
        is_backward = isinstance(bound, exp.GT | exp.GTE) == is_left_first
        if isinstance(bound, exp.GT | exp.LT):
            ordered = _without_equal(ordered, is_backward)
        left, (*left_keys, left_column) = self.builder.with_keys(
            self.left.rows, [pair[0] for pair in (*pairs, ordered)]
        )
        right, (*right_keys, right_column) = self.builder.with_keys(
            self.right.rows, [pair[1] for pair in (*pairs, ordered)]
        )
        return n.AsOf(
            origin=self.builder.origin,
            inputs=(left, right),
            keys=(tuple(left_keys), tuple(right_keys)),
            coalesce=False,
            how=how,
            nearest=n.Nearest((left_column, right_column), "backward" if is_backward else "forward", None),
            shares_column=False,
        )


def _without_equal(pair: KeyPair, is_backward: bool) -> KeyPair:
    """Moves the left value by its smallest step, so that an equal value on the right no longer matches."""
    left, right = unified(pair)
    if not (left.dtype.is_integer() or left.dtype.is_decimal() or left.dtype.is_temporal()):
        raise CascadeError("with < or >, ASOF takes integers, decimals, dates or times")
    moved = ticks(left) - 1 if is_backward else ticks(left) + 1
    return Value(moved, v.HUGEINT), Value(ticks(right), v.HUGEINT)
