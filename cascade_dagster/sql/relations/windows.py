"""OVER and WINDOW: adds a column to the rows for each call of a window function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import polars as pl
from sqlglot import exp

from cascade_dagster.columns.keys import Keys, Order, SortKey
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.sql.relations.aggregates import Arguments
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.calls import read_call
from cascade_dagster.sql.relations.frames import ROW_NUMBER, Frame, starts_peers
from cascade_dagster.sql.relations.window_functions import FRAMELESS, bind_window_function
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.failures import fail_where
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, located, own_parts, unknown


def window_calls(expressions: Iterable[Syntax]) -> list[Syntax]:
    parts = (part for expression in expressions for part in own_parts(expression))
    return [part for part in parts if isinstance(part, exp.Window) and part.arg_key != "windows"]


def any_order(binder: Binder) -> Order:
    """Returns an order in which all rows tie, for a function that needs one where the query gives none."""
    return (SortKey(str(binder.as_columns([v.integer_literal(0)], "any order")[0].column)),)


def add_windows(binder: Binder, calls: Sequence[Syntax], definitions: Sequence[Syntax], links: Sequence[str]) -> None:
    planner = _WindowPlanner(binder, {definition.name.lower(): definition for definition in definitions}, links)
    computed = {}
    for signature, node in {binder.signature(node): node for node in calls}.items():
        with located(node):
            computed[signature] = planner.plan(node)
    for (keys, order), values in planner.windows.items():
        binder.rows = binder.builder.window(binder.rows, keys, order, values)
    binder.computed |= computed


class _WindowPlanner:
    """Collects the calls by their partition and order, so that those which share both share one pass."""

    def __init__(self, binder: Binder, definitions: Mapping[str, Syntax], links: Sequence[str]) -> None:
        self.binder, self.definitions, self.links = binder, definitions, links
        self.windows: dict[tuple[Keys, Order], dict[str, pl.Expr]] = {}
        self._columns: dict[object, Value] = {}

    def plan(self, node: Syntax) -> Value:
        binder, call, clauses = self.binder, read_call(node.this), self._clauses(node, ())
        keys = (*self.links, *(str(self._column(key).column) for key in clauses.get("partition_by", ())))
        terms = clauses["order"].expressions if "order" in clauses else []
        order = binder.sort_keys(terms, [self._column(term.this) for term in terms])
        spec = None if call.name in FRAMELESS else clauses.get("spec")
        keys, frame = self._frame(spec, keys, order)
        value = bind_window_function(Arguments(binder, call), frame)
        if frame.index is not None:
            order = (SortKey(frame.index),)
        elif not order and Formula(value.expr).depends_on_order(beside_rows=True):
            order = any_order(binder)
        name = binder.builder.new_name(call.name)
        self.windows.setdefault((keys, order), {})[name] = value.expr
        return column_value(name, value.dtype)

    def _column(self, node: Syntax) -> Value:
        signature = self.binder.signature(node)
        if signature not in self._columns:
            (self._columns[signature],) = self.binder.as_columns([self.binder.bind(node)], "key")
        return self._columns[signature]

    def _clauses(self, node: Syntax, seen: tuple[str, ...]) -> dict[str, Any]:
        """Returns a window's PARTITION BY, ORDER BY and frame, with those of the window that it names."""
        allow(node, "this", "partition_by", "order", "spec", "alias", "over")
        clauses = {name: node.args[name] for name in ("partition_by", "order", "spec") if node.args.get(name)}
        base = node.alias.lower()
        if not base:
            return clauses
        if base not in self.definitions or base in seen:
            raise unknown(node, f"there is no window {node.alias!r}", base, self.definitions.keys() - seen)
        inherited = self._clauses(self.definitions[base], (*seen, base))
        if inherited.keys() & clauses.keys():
            raise CascadeError(f"a clause of the window {node.alias!r} cannot be given again")
        return inherited | clauses

    def _frame(self, spec: Syntax, keys: Keys, order: Order) -> tuple[Keys, Frame]:
        """Returns the frame, and the keys of the partitions that it applies to."""
        if spec is None:
            return keys, Frame(order, counts_rows=False, start=None, end=0 if order else None)
        allow(spec, "kind", "start", "start_side", "end", "end_side")
        kind = spec.text("kind").upper()
        start, end = (self._bound(spec, side, kind, order) for side in ("start", "end"))
        if start is None or end is None:
            if kind != "ROWS" and (start or end):
                raise CascadeError(f"a {kind} frame with a distance on one side cannot be UNBOUNDED on the other")
            return keys, Frame(order, kind == "ROWS", start, end)
        if start > end:
            raise CascadeError("the frame starts after its end")
        binder = self.binder
        if kind == "RANGE" and (start or end):
            is_null, index = binder.as_columns(self._range_index(order[0]), "range")
            # A row without a value has just the other such rows in its frame.
            if not start <= 0 <= end:
                raise CascadeError("a RANGE frame must include the current row")
            return (*keys, str(is_null.column)), Frame(order, False, start, end, index.column)
        name = binder.builder.new_name("position")
        position = ROW_NUMBER if kind == "ROWS" else starts_peers(order).cast(v.BIGINT).cum_sum()
        binder.rows = binder.builder.window(binder.rows, keys, order or any_order(binder), {name: position})
        return keys, Frame(order, kind == "ROWS", start, end, name)

    def _bound(self, spec: Syntax, side: str, kind: str, order: Order) -> int | None:
        bound, is_before = spec.args.get(side) or "CURRENT ROW", spec.text(f"{side}_side").upper() == "PRECEDING"
        if isinstance(bound, str):
            if bound.upper() == "UNBOUNDED" and is_before != (side == "start"):
                raise CascadeError("the frame starts after its end")
            return None if bound.upper() == "UNBOUNDED" else 0
        value = self.binder.bind(bound).without_months()
        if kind == "RANGE" and len(order) != 1:
            raise CascadeError("a RANGE frame with a distance needs one value in ORDER BY")
        dtype = self.binder.rows.schema[order[0].column] if kind == "RANGE" else v.BIGINT
        if types.is_moment(dtype) and value.dtype == v.INTERVAL:
            distance = Value(value.expr.to_physical(), v.BIGINT).constant("a frame's bound")
        elif all(part.is_integer() or part.is_decimal() for part in (dtype, value.dtype)):
            distance = Decimal(value.constant("a frame's bound")).scaleb(types.as_decimal(dtype).scale)
        else:
            raise CascadeError("a frame's distance must be an exact number, or an interval for dates and times")
        if distance < 0 or distance != int(distance):
            raise CascadeError("a frame's distance must not be negative, or finer than the values in ORDER BY")
        return -int(distance) if is_before else int(distance)

    def _range_index(self, key: SortKey) -> list[Value]:
        """Returns whether the key is null, and the key as an ascending integer."""
        value = column_value(key.column, self.binder.rows.schema[key.column])
        ticks = (cast(value, v.TIMESTAMP) if types.is_moment(value.dtype) else value).expr.to_physical().cast(v.HUGEINT)
        ticks = fail_where(ticks.abs() >= 2**62, ticks, "overflow: a value in a RANGE frame's ORDER BY is too large")
        index = (ticks * (-1 if key.descending else 1)).cast(v.BIGINT, strict=False).fill_null(0)
        return [Value(value.expr.is_null(), v.BOOLEAN), Value(index, v.BIGINT)]
