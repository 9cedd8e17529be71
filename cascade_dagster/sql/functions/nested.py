"""Functions of lists and structs, and those that take either a list or text."""

from __future__ import annotations

from collections.abc import Mapping

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.functions.table import a_list, anything, constant_text, expect, function, integer, text
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast, unified
from cascade_dagster.sql.scalars.comparisons import check_ordered
from cascade_dagster.sql.scalars.values import Value


@function("len length char_length array_length", anything, returns=v.BIGINT)
def _length(value: Value) -> pl.Expr:
    return value.expr.list.len() if value.dtype == pl.List else text(value).str.len_chars()


@function("contains", anything, returns=v.BOOLEAN)
def _contains(whole: Value, part: Value) -> pl.Expr:
    return _has(whole, part) if whole.dtype == pl.List else text(whole).str.contains(text(part), literal=True)


@function("list_value list_pack", anything)
def _list_value(*elements: Value) -> Value:
    if not elements:
        return Value(pl.lit([], pl.List(v.NULL)), pl.List(v.NULL))
    values = unified(elements)
    if values[0].dtype == pl.List:
        raise CascadeError("a list of lists cannot be built")
    return Value(pl.concat_list([value.expr for value in values]), pl.List(values[0].dtype))


@function("list_extract list_element array_extract", a_list, integer)
def _element(values: Value, position: pl.Expr) -> Value:
    index = pl.when(position > 0).then(position - 1).when(position < 0).then(position).clip(-(2**31), 2**31)
    beside_index = pl.when(index.is_not_null()).then(values.expr)
    return Value(beside_index.list.get(index.fill_null(0), null_on_oob=True), values.dtype.inner)


@function("list_slice array_slice", a_list, integer)
def _slice(values: Value, first: pl.Expr, last: pl.Expr) -> Value:
    length = values.expr.list.len().cast(v.BIGINT)
    start = pl.when(first < 0).then(length + first).otherwise(first - 1).clip(0, 2**31)
    end = pl.when(last < 0).then(length + last + 1).otherwise(last).clip(0, 2**31)
    count = (end - start).clip(0)
    sliced = pl.when(count.is_not_null()).then(values.expr).list.slice(start.fill_null(0), count.fill_null(0))
    return Value(sliced, values.dtype)


@function("list_contains list_has array_contains array_has", a_list, anything, returns=v.BOOLEAN)
def _has(values: Value, element: Value) -> pl.Expr:
    dtype = types.common_type([v.null(values.dtype.inner), element])
    wanted = cast(element, dtype).expr
    is_known = wanted.is_not_null()
    if element.reads:  # In DuckDB an empty list does not contain a column's null, where others give null.
        is_known |= values.expr.list.len() == 0
    return pl.when(is_known).then(cast(values, pl.List(dtype)).expr).list.contains(wanted)


@function("list_concat list_cat array_concat", a_list)
def _list_concat(first: Value, *rest: Value) -> Value:
    lists = unified([first, *rest])
    dtype = lists[0].dtype
    return Value(pl.concat_list([values.expr.fill_null(pl.lit([], dtype)) for values in lists]), dtype)


def concatenated(left: Value, right: Value) -> Value:
    """The operator `||`, which unlike the functions gives null if a side is null."""
    if pl.List not in (left.dtype, right.dtype):
        return Value(cast(left, v.TEXT).expr + cast(right, v.TEXT).expr, v.TEXT)
    joined = _list_concat(a_list(left), a_list(right))
    return Value(pl.when(left.expr.is_not_null() & right.expr.is_not_null()).then(joined.expr), joined.dtype)


@function("list_sort array_sort", a_list)
def _list_sort(values: Value) -> Value:
    check_ordered(v.null(values.dtype.inner))
    return Value(values.expr.list.sort(nulls_last=True), values.dtype)


@function("list_distinct array_distinct", a_list)
def _list_distinct(values: Value) -> Value:
    return Value(values.expr.list.drop_nulls().list.unique(maintain_order=True), values.dtype)


@function("list_reverse array_reverse", a_list)
def _list_reverse(values: Value) -> Value:
    return Value(values.expr.list.reverse(), values.dtype)


@function("list_min", a_list)
def _list_min(values: Value) -> Value:
    return Value(_list_sort(values).expr.list.first(), values.dtype.inner)


@function("list_max", a_list)
def _list_max(values: Value) -> Value:
    return Value(_list_sort(values).expr.list.drop_nulls().list.last(), values.dtype.inner)


@function("array_to_string", a_list, constant_text, returns=v.TEXT)
def _array_to_string(values: Value, separator: str) -> pl.Expr:
    expect(values, values.dtype.inner == v.TEXT or values.dtype.inner.is_integer(), "a list of text or integers")
    present = values.expr.cast(pl.List(v.TEXT)).list.drop_nulls()
    has_only_nulls = (present.list.len() == 0) & (values.expr.list.len() > 0)
    return pl.when(~has_only_nulls).then(present.list.join(separator))


def struct_of(fields: Mapping[str, Value]) -> Value:
    dtype = pl.Struct({name: value.without_months().dtype for name, value in fields.items()})
    return Value(pl.struct(value.expr.alias(name) for name, value in fields.items()), dtype)


@function("struct_extract", anything, constant_text)
def field_of(struct: Value, name: str) -> Value:
    if struct.dtype != pl.Struct:
        raise CascadeError(f"{name!r} cannot be taken from {types.type_name(struct.dtype)}, which is no struct")
    for field in struct.dtype.fields:
        if field.name.lower() == name.lower():
            return Value(struct.expr.struct.field(field.name), field.dtype)
    raise CascadeError(f"the struct has no field {name!r}; it has {', '.join(struct.dtype.to_schema())}")
