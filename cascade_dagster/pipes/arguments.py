"""Turns the forms in which users give columns, orders, expressions and traps into the plan's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import polars as pl
import polars.selectors as cs

from cascade_dagster.columns.keys import Keys, Order, SortKey
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.aggregations.expressions import Expression
from cascade_dagster.logical.expressions.formulas import Formula, readable
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.nodes import Compute, Label, Limit, Node, Sort, Trap, Windowed
from cascade_dagster.logical.nodes.groups import DUPLICATE_AGGREGATE_NAME

T = TypeVar("T")

Columns = str | Sequence[str]
Keyed = str | pl.Expr | Sequence[str | pl.Expr]
SortBy = str | pl.Expr | SortKey | Sequence[str | pl.Expr | SortKey] | None
_ORDERING_OPTIONS = ("maintain_order", "order_by", "sort_by", "descending", "nulls_last")


def asc(column: str | pl.Expr, *, nulls_last: bool = False) -> SortKey:
    """Sort by this column or expression, least first."""
    return SortKey(column, False, nulls_last)  # type: ignore[arg-type]


def desc(column: str | pl.Expr, *, nulls_last: bool = False) -> SortKey:
    """Sort by this column or expression, greatest first. As in Polars, nulls come first unless `nulls_last`."""
    return SortKey(column, True, nulls_last)  # type: ignore[arg-type]


@contextmanager
def stage(kind: str, name: str | None = None) -> Iterator[Origin]:
    """Gives the origin of the stage that is being written, and blames that stage for any mistake in the block."""
    origin = Origin.here(kind, name)
    with origin.blame():
        yield origin


def flatten(values: Any) -> list[Any]:
    """Returns the items of nested lists in order. One value becomes a list of one, and None an empty one."""
    if isinstance(values, str | bytes | pl.Series | dict) or not isinstance(values, Iterable):
        return [] if values is None else [values]
    return [item for value in values for item in flatten(value)]


def _column_name(value: Any) -> str:
    name = Formula(value).column if isinstance(value, pl.Expr) and value.meta.is_column() else value
    if not isinstance(name, str):
        raise CascadeError(
            f"expected a column's name, not {readable(value)}; compute the column first, in with_columns()"
        )
    return name


def projection(rows: Node, origin: Origin, values: tuple[Formula, ...], *, keeps_rest: bool) -> Node:
    """Returns the node for a `with_columns` or a `select`, which may have windows."""
    if any("Over" in value.tags for value in values):
        return Windowed(origin=origin, inputs=without_order([rows]), values=values, keeps_rest=keeps_rest)
    return Compute(origin=origin, inputs=(rows,), values=values, keeps_rest=keeps_rest)


def without_order(inputs: Sequence[Node]) -> tuple[Node, ...]:
    """Returns the inputs of a grouping or a join, after checking that it would not silently discard a sort."""

    def uses_or_ends_order(node: Node) -> bool:
        return node.may_shuffle or isinstance(node, Limit) or (isinstance(node, Label) and node.is_checkpoint)

    for node in inputs_first(inputs, stop=uses_or_ends_order):
        if isinstance(node, Sort):
            raise CascadeError(
                f"this would discard the order of {node.origin}; sort afterwards, or order each group with sort_by= "
                "or over(order_by=)"
            )
    return tuple(inputs)


def as_keys(*columns: Any) -> Keys:
    keys = tuple(map(_column_name, flatten(columns)))
    if len(set(keys)) < len(keys):
        raise CascadeError(f"a column comes twice in {list(keys)}")
    return keys


def non_empty(values: tuple[T, ...], what: str) -> tuple[T, ...]:
    if not values:
        raise CascadeError(f"give at least {what}")
    return values


def as_selector(columns: Any) -> cs.Selector:
    """Returns one selector for any names, types and selectors."""
    selector = cs.by_name()
    for column in flatten(columns):
        if isinstance(column, pl.DataType | pl.datatypes.DataTypeClass):
            selector |= cs.by_dtype(column)
        elif isinstance(column, pl.Expr) and column.meta.is_column_selection():
            selector |= column.meta.as_selector()
        else:
            selector |= cs.by_name(_column_name(column))
    return selector


def is_per_input(on: Any) -> bool:
    """Whether `on` has a list of keys for each input, rather than the same keys for all."""
    return isinstance(on, list | tuple) and any(isinstance(keys, list | tuple) for keys in on)


def keys_per_input(on: Any, count: int) -> tuple[tuple[Keys, ...], bool]:
    """Returns each input's keys, and whether they were given once for all."""
    if not is_per_input(on):
        return (as_keys(on),) * count, True
    keys = tuple(map(as_keys, on))
    if len(keys) != count or len(set(map(len, keys))) != 1:
        raise CascadeError(f"each of the {count} inputs needs a list of keys, all equally long; got {on}")
    return keys, False


def as_order(*by: Any, descending: bool | Sequence[bool] = False, nulls_last: bool | Sequence[bool] = False) -> Order:
    """Returns the sort keys. An option that is true of a key holds even if `cd.asc` or `cd.desc` did not set it."""
    keys = [key if isinstance(key, SortKey) else SortKey(key) for key in flatten(by)]

    def for_each_key(option: str, given: bool | Sequence[bool]) -> list[bool]:
        flags = [given] * len(keys) if isinstance(given, bool) else list(map(bool, given))
        if len(flags) != len(keys):
            raise CascadeError(f"{option} has {len(flags)} entries for {len(keys)} columns")
        return flags

    options = zip(keys, for_each_key("descending", descending), for_each_key("nulls_last", nulls_last), strict=True)
    return tuple(
        SortKey(_column_name(key.column), descends or key.descending, has_nulls_last or key.nulls_last)
        for key, descends, has_nulls_last in options
    )


def as_expr(value: Any) -> pl.Expr:
    """As in Polars: text names a column, and any other value is a literal."""
    if callable(value) and not isinstance(value, pl.Expr):
        raise CascadeError("expected a Polars expression, not a function; call functions with each()")
    if isinstance(value, Aggregation):
        raise CascadeError("cd's aggregators go in aggregate(); in a window, use Polars' own, such as pl.len()")
    try:
        return value if isinstance(value, pl.Expr) else pl.col(value) if isinstance(value, str) else pl.lit(value)
    except TypeError as error:
        raise CascadeError(f"expected a Polars expression: {error}") from None


def as_formulas(positional: Sequence[Any], named: dict[str, Any]) -> tuple[Formula, ...]:
    exprs = [*map(as_expr, flatten(positional)), *(as_expr(value).alias(name) for name, value in named.items())]
    return tuple(map(Formula, exprs))


def as_aggregator(value: Any) -> Aggregation | pl.Expr:
    return value if isinstance(value, Aggregation) else as_expr(value)


def named_aggregations(positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Aggregation]:
    given = [*((_aggregate_name(expr), expr) for expr in flatten(positional)), *named.items()]
    if len(dict(given)) < len(given):
        raise CascadeError(DUPLICATE_AGGREGATE_NAME)
    return {name: as_aggregation(name, value) for name, value in given}


def _aggregate_name(expr: Any) -> str:
    """A selector has no name yet. It gets a hidden one, which its columns' names replace once they are known."""
    if isinstance(expr, Aggregation):
        if expr.computed:
            return expr.computed.output_name or expr.computed.name
        return expr.column or "len"
    formula = Formula(as_expr(expr))
    return formula.output_name or formula.name


def as_aggregation(name: str, given: Any) -> Aggregation:
    if not isinstance(given, Aggregation | pl.Expr):
        raise CascadeError(f"{name!r} must be an aggregator, such as cd.sum('x'), or a Polars expression")
    return Expression(Formula(given)) if isinstance(given, pl.Expr) else given


def refuse_group_options(named: Mapping[str, Any], *, are_keys: bool) -> None:
    """Any keyword names a column, so an option that Polars or pandas has there would silently become one."""
    for name, value in named.items():
        if name in _ORDERING_OPTIONS:
            remedy = "order each group with group_by(keys, sort_by=...), and the result with sort()"
        elif are_keys and (value is None or isinstance(value, bool)):
            remedy = "a key is a column or an expression"
        else:
            continue
        raise CascadeError(f"{name} is no option here: {remedy}. For a column of that name, use alias({name!r})")


def as_trap(trap: Trap | str | None) -> Trap | None:
    trap = Trap(trap) if isinstance(trap, str) else trap
    if trap is not None and not (isinstance(trap, Trap) and 0 <= trap.max_share <= 1):
        raise CascadeError(f"a trap is a name, or a cd.Trap with max_share from 0 to 1, not {trap!r}")
    return trap
