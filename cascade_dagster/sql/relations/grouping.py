"""GROUP BY, with ROLLUP, CUBE and GROUPING SETS."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import combinations, product

import polars as pl
from sqlglot import exp

from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.aggregations.counts import Count
from cascade_dagster.logical.nodes.composite import extended
from cascade_dagster.logical.nodes.grouping_sets import GroupingSets
from cascade_dagster.sql.relations.aggregates import AGGREGATES, Aggregate, bind_aggregate
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.calls import WRAPPERS, read_call
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.values import Value, column_value
from cascade_dagster.sql.syntax import Syntax, allow, bare, call_name, error_at, located, own_parts

KeySets = list[list[Syntax]]


def aggregate_calls(expressions: Iterable[Syntax]) -> list[Syntax]:
    """Returns the calls of aggregates that are not over a window, each with its FILTER."""
    calls = []
    for part in (part for expression in expressions for part in own_parts(expression)):
        if call_name(part) in AGGREGATES:
            while isinstance(part.parent, WRAPPERS) and part.arg_key == "this":
                part = part.parent
            if not (isinstance(part.parent, exp.Window) and part.arg_key == "this"):
                calls.append(part)
    return calls


def key_sets(group: Syntax, selected: Sequence[Syntax]) -> KeySets:
    """Returns the sets of keys to group by. A plain GROUP BY has one, and no GROUP BY has one that is empty."""
    if group is None:
        return [[]]
    allow(group, "expressions", "all")
    if group.args.get("all") and not group.expressions:
        plain = (node for node in selected if not aggregate_calls([node]) and not node.find(exp.Window))
        return [[node for node in plain if node.find(exp.Column)]]

    def sets_of(node: Syntax) -> KeySets:
        node = bare(node)
        if isinstance(node, exp.GroupingSets):
            return [keys for part in node.expressions for keys in sets_of(part)]
        if isinstance(node, exp.Tuple):
            return _crossed(map(sets_of, node.expressions))
        if not isinstance(node, exp.Rollup | exp.Cube):
            return [[at_position(node, selected) if node.is_int else node]]
        if not node.expressions:
            raise error_at(node, "write ROLLUP (keys) or CUBE (keys)")
        units, sizes = list(map(sets_of, node.expressions)), range(len(node.expressions), -1, -1)
        if isinstance(node, exp.Rollup):
            return [keys for size in sizes for keys in _crossed(units[:size])]
        return [keys for size in sizes for chosen in combinations(units, size) for keys in _crossed(chosen)]

    return _crossed(map(sets_of, group.expressions))


def _crossed(choices: Iterable[KeySets]) -> KeySets:
    return [[key for keys in choice for key in keys] for choice in product(*choices)]


def at_position(number: Syntax, selected: Sequence[Syntax]) -> Syntax:
    if not 1 <= number.to_py() <= len(selected):
        raise error_at(number, f"a column's position must be from 1 to {len(selected)}")
    return selected[number.to_py() - 1]


def group_rows(binder: Binder, sets: KeySets, expressions: Sequence[Syntax], link_columns: Sequence[str]) -> None:
    """Replaces the binder's rows with their groups, which have the aggregates that the `expressions` call."""
    builder = binder.builder
    written_keys = {binder.signature(key): key for keys in sets for key in keys}
    for key in (key for keys in sets for key in keys if len(sets) > 1):
        first = written_keys[binder.signature(key)]
        if bare(key).name.lower() != bare(first).name.lower():  # DuckDB takes an alias for a key of its own.
            raise error_at(key, "grouping sets cannot have one expression under two names")
    values = [binder.bind(key) for key in written_keys.values()]
    binder.rows, names = builder.with_keys(binder.rows, values)
    if len(sets) > 1:  # A subtotal has null in a key, but must keep the outer column that the key may be.
        copied = [Value(pl.col(name).alias("key"), value.dtype) for name, value in zip(names, values, strict=True)]
        if not set(names).isdisjoint(link_columns):
            binder.rows, names = builder.with_keys(binder.rows, copied)
    keys = dict(zip(written_keys, names, strict=True))
    aggregates = _bound_aggregates(binder, aggregate_calls(expressions))
    columns = {signature: builder.new_name("aggregate") for signature in aggregates}
    aggregations = {columns[signature]: aggregate.aggregation for signature, aggregate in aggregates.items()}
    all_keys = tuple(dict.fromkeys([*link_columns, *names]))
    grouping_column = builder.new_name("grouping")
    if len(sets) > 1:
        named_sets = [[*link_columns, *(keys[binder.signature(key)] for key in chosen)] for chosen in sets]
        binder.rows = GroupingSets(
            origin=builder.origin,
            inputs=(binder.rows,),
            keys=all_keys,
            aggregations=aggregations,
            sets=tuple(tuple(dict.fromkeys(chosen)) for chosen in named_sets),
            grouping_column=grouping_column,
        )
    elif all_keys and not aggregations:
        binder.rows = builder.distinct(binder.rows, all_keys)
    else:
        binder.rows = builder.aggregate(binder.rows, all_keys, aggregations or {grouping_column: Count(None)})
    if sets == [[]]:
        _add_empty_groups(binder, aggregations)

    def is_left_out(key: str) -> pl.Expr:
        bit = 2 ** all_keys[::-1].index(key)
        return pl.col(grouping_column) // bit % 2 if len(sets) > 1 else pl.lit(0, v.BIGINT)

    schema = binder.rows.schema
    computed = {signature: column_value(name, schema[name]) for signature, name in keys.items()}
    if len(sets) == 1:  # A constant that is also a key stays a constant, since some functions need one.
        computed = {key: computed[key] for key, value in zip(keys, values, strict=True) if value.reads}
    for signature, name in columns.items():
        computed[signature] = aggregates[signature].finish(column_value(name, schema[name]))
    for part in (part for expression in expressions for part in own_parts(expression)):
        if call_name(part) in ("grouping", "grouping_id"):
            computed[binder.signature(part)] = _grouping(binder, part, keys, is_left_out)
    binder.computed, binder.is_grouped = computed, True


def _bound_aggregates(binder: Binder, calls: Sequence[Syntax]) -> dict[Hashable, Aggregate]:
    aggregates = {}
    for signature, node in {binder.signature(node): node for node in calls}.items():
        with located(node):
            aggregates[signature] = bind_aggregate(binder, read_call(node))
        names = [part for part in own_parts(node) if isinstance(part, exp.Column)]
        if names and not any(binder.own_column(name) or name.name.lower() in binder.aliases for name in names):
            raise error_at(node, "an aggregate of only an outer query's columns is not supported in a subquery")
    return aggregates


def _add_empty_groups(binder: Binder, aggregations: dict[str, Aggregation]) -> None:
    """Without GROUP BY a subquery has a row for every outer row, also where it has counted nothing."""
    correlation, builder = binder.context.outer, binder.builder
    if correlation is None or correlation.domain is None:
        return
    copies = [copy for _, copy in correlation.copies.values()]
    renamed = [column_value(builder.new_name("outer"), copy.dtype) for copy in copies]
    passes = {str(new.column): str(old.column) for new, old in zip(renamed, copies, strict=True)}
    groups = builder.pick(binder.rows, passes | {name: name for name in aggregations})
    rows = builder.join(correlation.domain, groups, "left", list(zip(copies, renamed, strict=True)), nulls_equal=True)
    counts = [name for name, aggregation in aggregations.items() if aggregation.of_no_rows == 0]
    binder.rows = extended(builder.origin, rows, [pl.col(name).fill_null(0) for name in counts]) if counts else rows


def _grouping(binder: Binder, call: Syntax, keys: dict[Hashable, str], is_left_out: Callable[[str], pl.Expr]) -> Value:
    bits = pl.lit(0, v.BIGINT)
    for argument in call.expressions:
        if binder.signature(argument) not in keys:
            raise error_at(argument, "GROUPING takes keys of the GROUP BY")
        bits = bits * 2 + is_left_out(keys[binder.signature(argument)])
    return Value(bits, v.BIGINT)
