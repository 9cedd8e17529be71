"""Lowering: reduces bound nodes to the few kinds that rules and planners know, with every conversion spelled out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import Schema, contains
from cascade_dagster.columns.keys import Keys, hashable
from cascade_dagster.columns.widening import conformed
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import hidden, hidden_as
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.exact import exact_forms
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first, narrowed, with_inputs
from cascade_dagster.logical.nodes.base import bind_all
from cascade_dagster.logical.nodes.composite import Composite
from cascade_dagster.logical.nodes.grouping_sets import GroupingSets


def lower(node: n.Node, params: Mapping[str, pl.Expr]) -> n.Node:
    """Returns nodes of the core kinds that give the same rows. The node's inputs must be lowered already."""

    def bind(formula: Formula, schema: Schema) -> list[Formula]:
        resolved = formula.with_params(params).resolved(schema)
        return [exact for part in resolved for exact in exact_forms(part, schema)]

    if not node.inputs:
        return node
    if isinstance(node, Composite):
        return _lower_composite(node, params)
    rows = node.inputs[0]
    if isinstance(node, n.Windowed):
        return node.expanded(rows, bind_all(node.values, rows.schema, bind))
    node = node.with_bound_formulas(bind)
    match node:
        case n.Label():
            return rows
        case n.Rename():
            return n.Pick(origin=node.origin, inputs=node.inputs, passes=dict(node.new_and_old_names(rows.schema)))
        case GroupingSets():
            return node.lowered()
        case n.Sample():
            return _lower_sample(node)
        case n.Unpivot():
            return _lower_unpivot(node)
        case n.Unique() if not node.keys:
            return replace(node, keys=tuple(rows.schema))
        case n.Each() if node.args is None:
            return replace(node, args=tuple(rows.schema))
        case n.Merge():
            return with_inputs(node, [_with_schema(node.origin, child, node.schema) for child in node.inputs])
        case n.Buffer():
            types = [node.schema[key] for key in node.keys[0]]
            sides = zip(node.inputs, node.keys, strict=True)
            return with_inputs(node, [_with_types(node.origin, child, keys, types, keys) for child, keys in sides])
        case n.Join():
            return _lower_join(node)
        case n.AsOf():
            return _lower_as_of(node)
        case n.CoGroup():
            return _lower_co_group(node)
        case n.Membership():
            return _lower_membership(node)
    return node


def _lower_composite(node: Composite, params: Mapping[str, pl.Expr]) -> n.Node:
    root = node.expanded(*node.inputs)
    lowered = {child: child for child in node.inputs}
    for part in inputs_first([root], stop=node.inputs.__contains__):
        if part not in lowered:
            lowered[part] = lower(with_inputs(part, [lowered[child] for child in part.inputs]), params)
    return lowered[root]


def _widened(column: str, source: pl.DataType, target: pl.DataType, alias: str) -> Formula:
    """Returns the column in a wider type. That cannot fail, but for times, whose finer units have a shorter range."""
    if source == target:
        return Formula(pl.col(column).alias(alias))
    value = conformed(pl.col(column), source, target).alias(alias)
    return Formula(value, lossless=not contains(target, lambda leaf: leaf.is_temporal()))


def _with_columns(origin: Origin, rows: n.Node, values: Sequence[Formula]) -> n.Node:
    return n.Compute(origin=origin, inputs=(rows,), values=tuple(values), keeps_rest=True) if values else rows


def _with_types(origin: Origin, rows: n.Node, columns: Keys, types: Sequence[pl.DataType], names: Keys) -> n.Node:
    """Returns the rows with the columns converted to the `types`, under the `names`."""
    values = [
        _widened(column, rows.schema[column], dtype, name)
        for column, dtype, name in zip(columns, types, names, strict=True)
        if rows.schema[column] != dtype or column != name
    ]
    return _with_columns(origin, rows, values)


def _with_schema(origin: Origin, rows: n.Node, schema: Schema) -> n.Node:
    """Returns the rows with exactly this schema. The columns that they lack are null."""
    present = tuple(rows.schema)
    rows = _with_types(origin, rows, present, [schema[name] for name in present], present)
    nulls = [Formula(pl.lit(None, dtype).alias(name)) for name, dtype in schema.items() if name not in rows.schema]
    return narrowed(_with_columns(origin, rows, nulls), list(schema))


def _lower_sample(node: n.Sample) -> n.Node:
    row = pl.struct(hashable(name, dtype) for name, dtype in node.schema.items())
    is_drawn = row.hash(node.seed).hash(node.seed) // 2 < pl.lit(int(node.fraction * 2**63), pl.UInt64)
    return n.Filter(origin=node.origin, inputs=node.inputs, condition=Formula(is_drawn))


def _lower_unpivot(node: n.Unpivot) -> n.Node:
    """Makes a list of the columns' names and a list of their values, and explodes the two together."""
    origin, schema = node.origin, node.inputs[0].schema
    variable, value = node.names
    index, on = node.columns(schema)
    dtype = node.schema[value]
    values = [_widened(name, schema[name], dtype, value).expr for name in on]
    if dtype.is_nested():  # `concat_list` would flatten lists, so these travel in structs.
        values = [pl.struct(nested) for nested in values]
    columns = (*map(pl.col, index), pl.lit(on, pl.List(pl.String)).alias(variable), pl.concat_list(values).alias(value))
    lists = n.Compute(origin=origin, inputs=node.inputs, values=tuple(map(Formula, columns)), keeps_rest=False)
    rows = n.Explode(origin=origin, inputs=(lists,), columns=node.names)
    return _with_columns(origin, rows, [Formula(pl.col(value).struct.field(value))]) if dtype.is_nested() else rows


def _lower_join(node: n.Join) -> n.Node:
    """Gives each key one type on both sides. A column that must keep its own type is copied to be the key."""
    left, right = node.inputs
    types = list(node.key_types(left.schema, right.schema).values())
    converts_in_place = node.coalesce and not node.only_filters
    inputs, keys = [], []
    for side, (child, written_keys) in enumerate(zip(node.inputs, node.keys, strict=True)):
        is_only_tested = node.only_filters and side == 1
        may_clash = is_only_tested and node.where is not None  # The condition sees both sides' columns together.
        names = tuple(
            key
            if converts_in_place or (child.schema[key] == dtype and not may_clash)
            else hidden_as(key, (side, place))
            for place, (key, dtype) in enumerate(zip(written_keys, types, strict=True))
        )
        child = _with_types(node.origin, child, written_keys, types, names)
        if is_only_tested:
            tested = sorted(node.where.reads - left.schema.keys()) if node.where else []
            child = narrowed(child, [*names, *tested])
        inputs.append(child)
        keys.append(names)
    if (tuple(inputs), tuple(keys), converts_in_place) == (node.inputs, node.keys, node.coalesce):
        return node
    joined = replace(node, inputs=tuple(inputs), keys=tuple(keys), coalesce=converts_in_place)
    return narrowed(joined, list(node.schema))


def _lower_as_of(node: n.AsOf) -> n.Node:
    """Makes a left join, in which a hidden copy of the right's column is null exactly where there is no match."""
    origin, keys = node.origin, node.keys
    left, right = node.inputs
    left_column, right_column = node.nearest.columns
    dtype = node.ordered_type(left.schema, right.schema)
    left_value = left_column if left.schema[left_column] == dtype else hidden("ordered")
    right_value = hidden("nearest")
    left = _with_types(origin, left, (left_column,), [dtype], (left_value,))
    right = _with_types(origin, right, (right_column,), [dtype], (right_value,))
    only_filters = node.how in ("semi", "anti")
    if only_filters:  # The right's names may then clash with the left's.
        keys = (keys[0], tuple(hidden_as(key, "by") for key in keys[1]))
        passes = {**dict(zip(keys[1], node.keys[1], strict=True)), right_value: right_value}
        right = n.Pick(origin=origin, inputs=(right,), passes=passes)
    elif node.shares_column:
        right = narrowed(right, [name for name in right.schema if name != right_column])
    joined = _lower_join(
        n.Join(
            origin=origin,
            inputs=(left, right),
            keys=keys,
            how="left",
            coalesce=node.coalesce and not only_filters,
            nearest=node.nearest._replace(columns=(left_value, right_value)),
        )
    )
    if node.how != "left":
        has_match = pl.col(right_value).is_not_null()
        condition = Formula(~has_match if node.how == "anti" else has_match)
        joined = n.Filter(origin=origin, inputs=(joined,), condition=condition)
    return narrowed(joined, list(node.schema))


def _lower_co_group(node: n.CoGroup) -> n.Node:
    """Makes joins on one coalesced key, which therefore share one shuffle: the required inputs first, then the rest."""
    types = list(node.key_types(*(child.schema for child in node.inputs)).values())
    names = node.keys[0] if node.coalesce else tuple(hidden_as(key, "common key") for key in node.keys[0])
    sides = zip(node.inputs, node.keys, strict=True)
    inputs = [_with_types(node.origin, child, keys, types, names) for child, keys in sides]
    first, *others = sorted(range(len(inputs)), key=lambda side: not node.required[side])
    how_if_optional = "left" if any(node.required) else "full"
    joined = inputs[first]
    for side in others:
        joined = n.Join(
            origin=node.origin,
            inputs=(joined, inputs[side]),
            keys=(names, names),
            coalesce=True,
            how="inner" if node.required[side] else how_if_optional,
            nulls_equal=node.nulls_equal,
            strategy="cogroup",
        )
    return narrowed(joined, list(node.schema))


def _lower_membership(node: n.Membership) -> n.Node:
    """Makes a semi or anti join.

    A row with a list of candidate keys is exploded and may match several times. It is numbered first, so that its
    repeats can be dropped without dropping other rows that equal it.
    """
    origin, row_number = node.origin, hidden("the rows' numbers")
    rows, members = node.inputs
    row_keys = node.own_keys(rows.schema)
    has_lists = False
    if node.candidates:
        (key,) = row_keys
        rows = _with_columns(origin, rows, [Formula(node.candidates.expr.alias(key))])
        has_lists = rows.schema[key] != row_keys[key]
        if has_lists:
            numbered = n.NumberRows(origin=origin, inputs=(rows,), column=row_number)
            rows = n.Explode(origin=origin, inputs=(numbered,), columns=(key,))
    keys = (tuple(row_keys), node.member_keys(members.schema))
    how = "semi" if node.keep else "anti"
    matched = _lower_join(n.Join(origin=origin, inputs=(rows, members), keys=keys, coalesce=False, how=how))
    if has_lists:
        matched = n.Unique(origin=origin, inputs=(narrowed(matched, [*node.schema, row_number]),), keys=(row_number,))
    return narrowed(matched, list(node.schema))
