"""The pipe: an immutable description of rows. Each method gives a new one.

This file has its previews, orders and groups. Its other methods are in `methods`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Keys, Order
from cascade_dagster.common.errors import CascadeError, Origin, check_choice, check_count
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.checks import is_only_row_of
from cascade_dagster.logical.nodes.grouping_sets import GroupingSets
from cascade_dagster.pipes import previews, sinks
from cascade_dagster.pipes.arguments import (
    Keyed,
    SortBy,
    as_aggregation,
    as_aggregator,
    as_expr,
    as_formulas,
    as_keys,
    as_order,
    flatten,
    named_aggregations,
    non_empty,
    refuse_group_options,
    stage,
    without_order,
)
from cascade_dagster.pipes.computed_columns import ComputedColumns
from cascade_dagster.pipes.functions import Declares, declared_schema, function_fields
from cascade_dagster.pipes.methods.calling import Calling
from cascade_dagster.pipes.methods.checking import Checking
from cascade_dagster.pipes.methods.cleaning import Cleaning
from cascade_dagster.pipes.methods.joining import Joining
from cascade_dagster.pipes.methods.polars_hints import (
    UnsupportedUseError,
    explains_unknown_options,
    missing_from_groups,
    missing_from_pipe,
)
from cascade_dagster.pipes.methods.reshaping import Reshaping

P = ParamSpec("P")
T = TypeVar("T")


class Pipe(Checking, Cleaning, Joining, Calling, Reshaping):
    """Rows on their way from sources to sinks. Using a pipe twice is a branch."""

    def __repr__(self) -> str:
        return previews.as_text(self.node)

    def _repr_html_(self) -> str:
        return previews.as_html(self.node)

    if not TYPE_CHECKING:  # A type checker would otherwise take every attribute to exist.

        def __getattr__(self, name):
            raise missing_from_pipe(name)

        def __len__(self):
            raise UnsupportedUseError("a Pipe has no length yet; write aggregate(pl.len()).collect().item()")

        def __bool__(self):
            return True

        def __getitem__(self, item):
            raise UnsupportedUseError("a Pipe has no items; write select(name), pl.col(name) or filter(condition)")

    def head(self, n: int = 10, *, engine: Any = None, params: Mapping[str, Any] | None = None) -> pl.DataFrame:
        """Some rows, now: the first after a `sort`. It stops once it has them, and stores nothing."""
        with stage("head") as origin:
            check_count("n", n, 0)
            limited = _Limit(origin=origin, inputs=(self.node,), rows=n)
        return previews.rows_of(limited, engine, params, stops_early=True)

    def collect(self, *, engine: Any = None, params: Mapping[str, Any] | None = None) -> pl.DataFrame:
        """All the rows, now, in memory. Nothing is stored. `engine` gives settings, key sets and stored assets."""
        return previews.rows_of(self.node, engine, params, stops_early=False)

    def collect_schema(self, *, engine: Any = None, params: Mapping[str, Any] | None = None) -> pl.Schema:
        """The columns and their types, for which it opens the sources."""
        known = self.schema
        return self.head(0, engine=engine, params=params).schema if known is None else pl.Schema(known)

    @property
    def schema(self) -> Schema | None:
        """The columns and their types, or None until the files behind the pipe are opened."""
        return None if self.node.known_schema is None else dict(self.node.known_schema)

    @explains_unknown_options
    def sample(self, fraction: float, seed: int = 0) -> Pipe:
        """About this share of the rows, chosen by a hash of the seed and the row. Equal rows stay or go together."""
        with stage("sample") as origin:
            check_count("seed", seed, 0)
            if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
                raise CascadeError(f"fraction must be from 0 to 1, not {fraction!r}")
            return Pipe(n.Sample(origin=origin, inputs=(self.node,), fraction=fraction, seed=seed))

    def limit(self, n: int) -> Pipe:
        """At most `n` rows: the first after a `sort`, otherwise any."""
        with stage("limit") as origin:
            check_count("the limit", n, 0)
            return Pipe(_Limit(origin=origin, inputs=(self.node,), rows=n))

    def debug(self, rows: int = 10) -> Pipe:
        """Print each task's first rows and its row count to standard error. No row is dropped."""
        with stage("debug") as origin:
            check_count("rows", rows, 0)
            return Pipe(n.Debug(origin=origin, inputs=(self.node,), rows=rows))

    def unique(
        self,
        on: Keyed | None = None,
        keep: Literal["first", "last", "any", "none"] = "first",
        *,
        sort_by: SortBy = None,
        subset: Keyed | None = None,
        maintain_order: Literal[False] = False,
    ) -> Pipe:
        """One whole row for each value of `on` (by default, of all columns): the first or last by `sort_by`.

        `subset` is Polars' name for `on`. With `keep="none"`, only the rows whose key does not repeat stay.
        """
        with stage("unique") as origin:
            check_choice("keep", keep, ("first", "last", "any", "none"))
            if on is not None and subset is not None:
                raise CascadeError("on and subset are two names for the keys; give one")
            if maintain_order:
                raise CascadeError(
                    "rows have no order to maintain; choose the row with sort_by=, and sort() afterwards"
                )
            on = subset if on is None else on
            if on is None and keep == "none":
                on = pl.all()
            computed = ComputedColumns()
            keys = () if on is None else non_empty(as_keys(computed.as_names(_selectors_as_structs(on))), "a key")
            order = as_order(computed.as_names(sort_by))
            rows = computed.added_to(without_order([self.node])[0], origin)
            unique: n.Node
            if keep == "none":
                unique = n.Windowed(
                    origin=origin, inputs=(rows,), values=(Formula(is_only_row_of(keys)),), is_filter=True
                )
            else:
                end = "last" if keep == "last" else "first"
                unique = n.Unique(origin=origin, inputs=(rows,), keys=keys, order=order, keep=end)
            return Pipe(computed.dropped_from(unique, origin))

    @explains_unknown_options
    def sort(
        self,
        by: SortBy,
        *more: SortBy,
        descending: bool | Sequence[bool] = False,
        nulls_last: bool | Sequence[bool] = False,
    ) -> Pipe:
        """A total order, across all the output's files."""
        with stage("sort") as origin:
            computed = ComputedColumns()
            order = as_order(computed.as_names([by, more]), descending=descending, nulls_last=nulls_last)
            rows = computed.added_to(self.node, origin)
            ordered = n.Sort(origin=origin, inputs=(rows,), order=non_empty(order, "a column"))
            return Pipe(computed.dropped_from(ordered, origin))

    def group_by(self, *keys: Keyed, sort_by: SortBy = None, **named: Any) -> GroupBy:
        """Group rows by equal columns or expressions, each group ordered by `sort_by`. No keys make one group."""
        with stage("group_by") as origin:
            if named.get("maintain_order") is False:  # This is Polars' default, and what every grouping here does.
                del named["maintain_order"]
            refuse_group_options(named, are_keys=True)
            computed = ComputedColumns()
            given = [*flatten(keys), *(as_expr(key).alias(name) for name, key in named.items())]
            columns, order = as_keys(computed.as_names(given)), as_order(computed.as_names(sort_by))
            rows = computed.added_to(without_order([self.node])[0], origin)
            n.Unique(origin=origin, inputs=(rows,), keys=columns, order=order)  # This checks the columns.
            return GroupBy(rows, columns, order, computed)

    def rollup(self, *keys: Keyed, sort_by: SortBy = None, grouping: str | None = None, **named: Any) -> Rollup:
        """Group by all the keys, then without the last, and so on up to the total. A key that is left out is null.

        `grouping` names a column that tells such a null from one in the data. As SQL's GROUPING of all the keys does,
        it has a bit for each key that is left out: 0 for the finest groups, then 1, 3, 7.
        """
        groups = self.group_by(*keys, sort_by=sort_by, **named)
        with stage("rollup"):
            columns = non_empty(groups.keys, "a key")
            sets = tuple(columns[:count] for count in range(len(columns), -1, -1))
            return Rollup(groups, sets, None if grouping is None else as_keys(grouping)[0])

    def aggregate(self, *exprs: Aggregation | pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """One row for the whole pipe, even if it is empty."""
        return self.group_by().aggregate(*exprs, **aggregators)

    def apply(self, assembly: Callable[Concatenate[Pipe, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Pass this pipe, and any further ones, through a `SubAssembly` or a function."""
        return assembly(self, *args, **kwargs)

    def named(self, name: str) -> Pipe:
        """Name the last stage, for errors, metrics and plans."""
        with stage("named") as origin:
            return Pipe(n.Label(origin=origin, inputs=(self.node,), name=as_keys(name)[0]))

    def checkpoint(self, name: str) -> Pipe:
        """Store these rows as an output of their own. Later stages read them from storage."""
        with stage("checkpoint") as origin:
            return Pipe(n.Label(origin=origin, inputs=(self.node,), name=sinks.output_name(name), is_checkpoint=True))


# `limit` and `head` name their argument `n`, as Polars does, which hides the module there.
_Limit = n.Limit


@dataclass(frozen=True, eq=False)
class GroupBy:
    """Groups of rows, waiting for what to do with each."""

    node: n.Node
    keys: Keys
    order: Order
    computed: ComputedColumns

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing_from_groups(name)

    def aggregate(self, *exprs: Aggregation | pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """One row for each group: its keys, then each aggregator. That may be a Polars aggregation.

        One without a name is named as in Polars: by its column, or `len` if it counts rows.
        """
        with stage("aggregate") as origin:
            groups = self._aggregated(origin, self.keys, named_aggregations(exprs, aggregators), ComputedColumns())
            return self._with_named_keys(groups, origin)

    def agg(self, *aggs: Any, **named_aggs: Any) -> Pipe:
        """Polars' name for `aggregate`. As there, a column's name gives a list of its values."""
        with stage("aggregate"):
            named = {name: as_aggregator(value) for name, value in named_aggs.items()}
            return self.aggregate(*map(as_aggregator, flatten(aggs)), **named)

    def len(self, name: str | None = None) -> Pipe:
        """One row for each group: its keys, then its number of rows, as `len` or under `name`."""
        return self.aggregate(pl.len().alias("len" if name is None else name))

    def pivot(
        self, column: str | pl.Expr, aggregator: Aggregation | pl.Expr, values: Iterable[Any] | None = None
    ) -> Pipe:
        """One row for each group: its keys, then the aggregator for each of the `values` of `column`, named by it.

        By default those are the values in the data, in order, and at most 1,000.
        """
        with stage("pivot") as origin:
            computed, cell = ComputedColumns(), hidden("cell")
            aggregation = as_aggregation("aggregator", aggregator)
            (by,) = as_keys(computed.as_names([column]))
            cells = self._aggregated(origin, as_keys(self.keys, by), {cell: aggregation}, computed)
            if values is not None and (isinstance(values, str) or not isinstance(values, Iterable)):
                values = [values]
            pivoted = n.Pivot(
                origin=origin,
                inputs=(cells,),
                keys=self.keys,
                column=by,
                cell=cell,
                absent=aggregation.of_no_rows,
                values=None if values is None else tuple(values),
            )
            return self._with_named_keys(pivoted, origin)

    def with_columns(self, *exprs: Any, **named: Any) -> Pipe:
        """Window expressions, such as `shift`, `rank` and `cum_sum`, each over one group in its order."""
        with stage("window") as origin:
            refuse_group_options(named, are_keys=False)
            values = as_formulas(exprs, named)
            window = n.Window(origin=origin, inputs=(self.node,), keys=self.keys, order=self.order, values=values)
            return Pipe(self.computed.dropped_from(window, origin))

    def buffer(
        self,
        fn: Callable[..., Any],
        declares: Declares,
        *,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Pipe:
        """Call `fn(key, group)` once for each group. The output is the keys, then the declared columns.

        The options are as in `each`. With `reuse`, later runs call it only for the keys whose rows have changed.
        """
        rows, keys, order = self.node, self.keys, self.order
        if self.computed.formulas:  # The function sees these columns, so they need real names.
            with stage("buffer") as origin:
                names = self._output_names(self.computed.formulas)
                for column, name in names.items():
                    if name in self.computed.formulas[column].reads:
                        raise CascadeError(f"a group's rows keep their {name!r}; name the expression, with alias()")
                rows = n.Rename(origin=origin, inputs=(rows,), names=names)
            keys = tuple(names.get(key, key) for key in keys)
            order = tuple(replace(key, column=names.get(key.column, key.column)) for key in order)
        grouped = MultiGroupBy((rows,), (keys,), (order,))
        return grouped.buffer(
            fn, declares, trap=trap, reuse=reuse, retries=retries, concurrency=concurrency, workers=workers, gpus=gpus
        )

    def _aggregated(
        self,
        origin: Origin,
        keys: Keys,
        aggregations: Mapping[str, Aggregation],
        computed: ComputedColumns,
        kind: Callable[..., n.Node] = n.Aggregate,
    ) -> n.Node:
        for aggregation in aggregations.values():
            if aggregation.computed:
                computed.add(aggregation.computed)
        rows = computed.added_to(self.node, origin)
        return kind(origin=origin, inputs=(rows,), keys=keys, order=self.order, aggregations=aggregations)

    def _output_names(self, columns: Iterable[str]) -> dict[str, str]:
        """Returns, for each hidden column among these, the name that Polars gives its expression."""
        formulas = {column: self.computed.formulas[column] for column in columns if column in self.computed.formulas}
        for formula in formulas.values():
            if formula.output_name is None:
                raise CascadeError(f"the key {formula} needs a name; list a selector's columns, or use alias()")
        return {column: str(formula.output_name) for column, formula in formulas.items()}

    def _with_named_keys(self, node: n.Node, origin: Origin) -> Pipe:
        names = self._output_names(self.keys)
        return Pipe(n.Rename(origin=origin, inputs=(node,), names=names) if names else node)


@dataclass(frozen=True, eq=False)
class Rollup:
    """Groups of rows by several sets of keys, waiting for their aggregators."""

    groups: GroupBy
    sets: tuple[Keys, ...]
    """Any subsets of the groups' keys, so that it also serves for SQL's CUBE and GROUPING SETS."""
    grouping_column: str | None = None

    def aggregate(self, *exprs: Aggregation | pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """One row for each group, subtotal and total: all the keys, each aggregator, then any grouping column."""
        with stage("rollup") as origin:
            groups, aggregations = self.groups, named_aggregations(exprs, aggregators)
            kind = partial(GroupingSets, sets=self.sets, grouping_column=self.grouping_column)
            totals = groups._aggregated(origin, groups.keys, aggregations, ComputedColumns(), kind)
            return groups._with_named_keys(totals, origin)

    def agg(self, *exprs: Aggregation | pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """Polars' name for `aggregate`."""
        return self.aggregate(*exprs, **aggregators)

    def len(self, name: str | None = None) -> Pipe:
        """The number of rows in each group, subtotal and total, as `len` or under `name`."""
        return self.aggregate(pl.len().alias("len" if name is None else name))


@dataclass(frozen=True, eq=False)
class MultiGroupBy:
    """Several pipes grouped on one key."""

    nodes: tuple[n.Node, ...]
    keys: tuple[Keys, ...]
    orders: tuple[Order, ...]

    def buffer(
        self,
        fn: Callable[..., Any],
        declares: Declares,
        *,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Pipe:
        """Call `fn(key, *groups)` once for each key found in any input, with one `Group` for each input."""
        with stage("buffer") as origin:
            fields = function_fields(fn, trap, reuse, retries, concurrency, workers, gpus)
            results = declared_schema(declares)
            return Pipe(
                n.Buffer(
                    origin=origin, inputs=self.nodes, keys=self.keys, orders=self.orders, declares=results, **fields
                )
            )


def _selectors_as_structs(keys: Keyed) -> list[Any]:
    """A selector's columns are not known yet, so they make one key together."""
    return [
        pl.struct(key).alias("key") if isinstance(key, pl.Expr) and key.meta.has_multiple_outputs() else key
        for key in flatten(keys)
    ]
