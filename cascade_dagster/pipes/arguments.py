"""Turns the forms in which users give columns, orders, expressions and traps into the plan's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import polars as pl

from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.formulas import Formula, readable
from cascade_dagster.logical.keys import Keys, Order, SortKey
from cascade_dagster.logical.nodes import Trap

Columns = str | Sequence[str]
SortBy = str | SortKey | Sequence[str | SortKey] | None


def asc(column: str, *, nulls_last: bool = False) -> SortKey:
    """Sort by this column, least first."""
    return SortKey(column, False, nulls_last)


def desc(column: str, *, nulls_last: bool = False) -> SortKey:
    """Sort by this column, greatest first. As in Polars, nulls come first unless `nulls_last`."""
    return SortKey(column, True, nulls_last)


@contextmanager
def stage(kind: str, name: str | None = None) -> Iterator[Origin]:
    """The origin of a stage being written, which takes the blame for mistakes in its arguments."""
    origin = Origin.here(kind, name)
    with origin.blame():
        yield origin


def flatten(values: Any) -> list[Any]:
    if isinstance(values, str | bytes | pl.Series | dict) or not isinstance(values, Iterable):
        return [] if values is None else [values]
    return [item for value in values for item in flatten(value)]


def _column(value: Any) -> str:
    name = Formula(value).column if isinstance(value, pl.Expr) and value.meta.is_column() else value
    if not isinstance(name, str):
        raise CascadeError(
            f"expected a column's name, not {readable(value)}; compute the column first, in with_columns()"
        )
    return name


def as_keys(*columns: Any) -> Keys:
    keys = tuple(map(_column, flatten(columns)))
    if len(set(keys)) < len(keys):
        raise CascadeError(f"a column comes twice in {list(keys)}")
    return keys


def keys_per_input(on: Any, count: int) -> tuple[tuple[Keys, ...], bool]:
    """Each input's keys, and whether they were given once for all."""
    if not (isinstance(on, list | tuple) and any(isinstance(each, list | tuple) for each in on)):
        return (as_keys(on),) * count, True
    keys = tuple(map(as_keys, on))
    if len(keys) != count or len(set(map(len, keys))) != 1:
        raise CascadeError(f"each of the {count} inputs needs a list of keys, all equally long; got {on}")
    return keys, False


def as_order(*by: Any, descending: bool | Sequence[bool] = False, nulls_last: bool | Sequence[bool] = False) -> Order:
    order = [key if isinstance(key, SortKey) else SortKey(_column(key)) for key in flatten(by)]
    for option, given in (("descending", descending), ("nulls_last", nulls_last)):
        flags = [given] * len(order) if isinstance(given, bool) else list(given)
        if len(flags) != len(order):
            raise CascadeError(f"{option} has {len(flags)} entries for {len(order)} columns")
        order = [replace(key, **{option: True}) if flag else key for key, flag in zip(order, flags, strict=True)]  # type: ignore[arg-type]
    return tuple(order)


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


def as_trap(trap: Trap | str | None) -> Trap | None:
    trap = Trap(trap) if isinstance(trap, str) else trap
    if trap is not None and not (isinstance(trap, Trap) and 0 <= trap.max_share <= 1):
        raise CascadeError(f"a trap is a name, or a cd.Trap with max_share from 0 to 1, not {trap!r}")
    return trap


def as_function(function: Any) -> Any:
    if not callable(function):
        raise CascadeError(f"expected a function, not {type(function).__name__}")
    return function
