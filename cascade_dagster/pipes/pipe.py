"""The pipe: an immutable description of rows. Each method gives a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

import polars as pl

from cascade_dagster.columns.frames import Schema, as_schema
from cascade_dagster.columns.keys import Keys, Order
from cascade_dagster.common.errors import CascadeError, Origin, check_choice, check_count
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.checks import ValidatedJoin, is_only_row_of
from cascade_dagster.logical.nodes.grouping_sets import GroupingSets
from cascade_dagster.pipes import previews, sinks
from cascade_dagster.pipes.arguments import (
    Columns,
    Keyed,
    SortBy,
    as_aggregation,
    as_aggregator,
    as_expr,
    as_formulas,
    as_keys,
    as_order,
    flatten,
    keys_per_input,
    named_aggregations,
    non_empty,
    projection,
    refuse_group_options,
    stage,
    without_order,
)
from cascade_dagster.pipes.checking import Checking
from cascade_dagster.pipes.cleaning import Cleaning
from cascade_dagster.pipes.computed_columns import ComputedColumns, ComputedJoinKeys
from cascade_dagster.pipes.functions import Declares, declared_schema, function_fields
from cascade_dagster.pipes.polars_methods import UnsupportedOperatorError, missing_from_groups, missing_from_pipe
from cascade_dagster.pipes.running import KeySet

P = ParamSpec("P")
T = TypeVar("T")

Output = Literal["all", "results", "replace", "swap"]
_OUTPUTS = get_args(Output)


class Pipe(Checking, Cleaning):
    """Rows on their way from sources to sinks. Using a pipe twice is a branch."""

    def __repr__(self) -> str:
        return previews.as_text(self.node)

    def _repr_html_(self) -> str:
        return previews.as_html(self.node)

    if not TYPE_CHECKING:  # A type checker would otherwise take every attribute to exist.

        def __getattr__(self, name):
            raise missing_from_pipe(name)

        def __len__(self):
            raise UnsupportedOperatorError("a Pipe has no length yet; write aggregate(pl.len()).collect().item()")

        def __bool__(self):
            return True

        def __getitem__(self, item):
            raise UnsupportedOperatorError("a Pipe has no items; write select(name), pl.col(name) or filter(condition)")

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

    def filter(
        self,
        condition: Any,
        *more: pl.Expr,
        args: Columns | None = None,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Pipe:
        """Keep the rows for which an expression is true, or for which a function of `args` returns true.

        The other options go with a function, and are as in `each`.
        """
        with stage("filter") as origin:
            if callable(condition) and not isinstance(condition, pl.Expr) and not more:
                fields = function_fields(condition, trap, reuse, retries, concurrency, workers, gpus)
                return Pipe(n.Each(origin=origin, inputs=(self.node,), args=_as_args(args), declares=None, **fields))
            if args is not None or trap is not None or reuse or retries or concurrency or workers is not None or gpus:
                raise CascadeError(
                    "args, trap, reuse, retries, workers and gpus go with a function; "
                    "to trap rows by an expression, use expect()"
                )
            first, *rest = map(as_expr, flatten([condition, more]))
            formula = Formula(first.and_(*rest))
            if "Over" in formula.tags:
                return Pipe(n.Windowed(origin=origin, inputs=unordered([self]), values=(formula,), is_filter=True))
            return Pipe(n.Filter(origin=origin, inputs=(self.node,), condition=formula))

    def with_columns(self, *exprs: Any, **named: Any) -> Pipe:
        """Add or replace columns. Expressions must be row-wise, or windows with `.over(keys, order_by=)`."""
        with stage("with_columns") as origin:
            return Pipe(projection(self.node, origin, as_formulas(exprs, named), keeps_rest=True))

    def select(self, *exprs: Any, **named: Any) -> Pipe:
        """Keep only these columns and expressions."""
        with stage("select") as origin:
            return Pipe(projection(self.node, origin, as_formulas(exprs, named), keeps_rest=False))

    def drop(self, *columns: Any) -> Pipe:
        """Remove columns, given by name or by a Polars selector."""
        with stage("drop") as origin:
            given = flatten(columns)
            if len(given) == 1 and pl.selectors.is_selector(given[0]):
                return Pipe(
                    n.Compute(origin=origin, inputs=(self.node,), values=(Formula(~given[0]),), keeps_rest=False)
                )
            return Pipe(n.Rename(origin=origin, inputs=(self.node,), names=dict.fromkeys(as_keys(given))))

    def rename(self, mapping: Mapping[str, str]) -> Pipe:
        """Give columns new names. They keep their places."""
        with stage("rename") as origin:
            if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
                raise CascadeError(f"expected a mapping of old names to new ones, not {mapping!r}")
            return Pipe(n.Rename(origin=origin, inputs=(self.node,), names=dict(mapping)))

    def explode(self, *columns: Columns, empty_as_null: bool = False, keep_nulls: bool = True) -> Pipe:
        """One row for each element of a list. As in Polars, an empty list gives no row and a null list gives one."""
        with stage("explode") as origin:
            lists = non_empty(as_keys(columns), "a column")
            return Pipe(
                n.Explode(
                    origin=origin,
                    inputs=(self.node,),
                    columns=lists,
                    empty_as_null=empty_as_null,
                    keep_nulls=keep_nulls,
                )
            )

    def unpivot(
        self, on: Any = None, index: Any = None, *, variable_name: str = "variable", value_name: str = "value"
    ) -> Pipe:
        """A row for each of the columns `on`, with its name and its value beside the `index` columns.

        Either may be left out, to mean all the other columns. Selectors work.
        """
        with stage("unpivot") as origin:
            chosen, kept = as_formulas([on], {}), as_formulas([index], {})
            if not all(selector.expr.meta.is_column_selection() for selector in (*chosen, *kept)):
                raise CascadeError("unpivot takes columns' names or selectors; compute others first, in with_columns()")
            keeps_all_others = index is None and bool(chosen)
            return Pipe(
                n.Unpivot(
                    origin=origin,
                    inputs=(self.node,),
                    on=chosen,
                    index=None if keeps_all_others else kept,
                    names=(variable_name, value_name),
                )
            )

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

    def each(
        self,
        fn: Callable[..., Any],
        args: Columns | None = None,
        declares: Declares | None = None,
        *,
        output: Output = "all",
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Pipe:
        """Call `fn` with each row's `args` (by default, all columns). It returns one row, or yields any number.

        A row is a bare value if one column is declared, else a tuple or a dict. `output` says what goes on: "all" (the
        input, then the results), "results", "replace" (the results over the arguments) or "swap" (the input without
        the arguments, then the results).

        `reuse`, as True or a label, promises that equal input gives equal rows. Results are then remembered by the
        function's code, the label and the input's value, for all flows of the storage.

        A call that raises is made `retries` more times, each after a longer wait. Of an `async` function, each worker
        has `concurrency` calls under way, by default 8.

        At most `workers` processes run the stage, and on Ray each asks for so many `gpus`. A `numba.njit` function runs
        in a compiled loop, on threads.
        """
        with stage("each") as origin:
            check_choice("output", output, _OUTPUTS)
            fields = function_fields(fn, trap, reuse, retries, concurrency, workers, gpus)
            return Pipe(
                n.Each(
                    origin=origin,
                    inputs=(self.node,),
                    args=_as_args(args),
                    declares=declared_schema(declares),
                    output=output,
                    **fields,
                )
            )

    def each_batch(
        self,
        fn: Callable[[Any], Any],
        declares: Declares | None = None,
        *,
        format: Literal["polars", "pandas", "arrow"] = "polars",
        args: Columns | None = None,
        output: Output = "results",
        batch_rows: int | None = None,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
        retries: int = 0,
        concurrency: int | None = None,
        workers: int | None = None,
        gpus: float = 0,
    ) -> Pipe:
        """Call `fn` with each batch of `args`, as a "polars", "pandas" or "arrow" table.

        It returns or yields tables of the declared columns (by default, those it was given). Unless `output` is
        "results", they must have a row for each row given, in the same order. With `batch_rows`, each task's batches
        have that many but for its last. A batch that fails is halved until the rows to blame are found, and those go to
        the `trap`. The other options are as in `each`.
        """
        with stage("each_batch") as origin:
            check_choice("output", output, _OUTPUTS)
            check_choice("format", format, ("polars", "pandas", "arrow"))
            if batch_rows is not None:
                check_count("batch_rows", batch_rows, 1)
            fields = function_fields(fn, trap, reuse, retries, concurrency, workers, gpus)
            results = None if declares is None else as_schema(declares)
            return Pipe(
                n.Each(
                    origin=origin,
                    inputs=(self.node,),
                    args=_as_args(args),
                    declares=results,
                    output=output,
                    batch_format=format,
                    batch_rows=batch_rows,
                    **fields,
                )
            )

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
            rows = computed.added_to(unordered([self])[0], origin)
            unique: n.Node
            if keep == "none":
                unique = n.Windowed(
                    origin=origin, inputs=(rows,), values=(Formula(is_only_row_of(keys)),), is_filter=True
                )
            else:
                end = "last" if keep == "last" else "first"
                unique = n.Unique(origin=origin, inputs=(rows,), keys=keys, order=order, keep=end)
            return Pipe(computed.dropped_from(unique, origin))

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
            refuse_group_options(named, are_keys=True)
            computed = ComputedColumns()
            given = [*flatten(keys), *(as_expr(key).alias(name) for name, key in named.items())]
            columns, order = as_keys(computed.as_names(given)), as_order(computed.as_names(sort_by))
            rows = computed.added_to(unordered([self])[0], origin)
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

    def join(
        self,
        other: Pipe,
        on: Keyed | Sequence[Columns] | None = None,
        how: Literal["inner", "left", "right", "full", "semi", "anti", "cross"] = "inner",
        *,
        left_on: Keyed | None = None,
        right_on: Keyed | None = None,
        strategy: Literal["auto", "cogroup", "hash", "bloom"] = "auto",
        nulls_equal: bool = False,
        where: pl.Expr | None = None,
        suffix: str | None = None,
        validate: Literal["m:m", "m:1", "1:m", "1:1"] = "m:m",
    ) -> Pipe:
        """Join on equal keys. `on` gives one set of key columns; `left_on` and `right_on` keep both.

        `how` is "inner", "left", "right", "full", "semi", "anti" or "cross". `where` is a further condition for a pair
        to match. Without keys it makes a range join, and must bound a column of one side by the other's, as
        `pl.col("at").is_between("start", "end")` does. `strategy` ("auto", "cogroup", "hash" or "bloom")
        never changes the rows.

        A name that both sides have is an error, unless a `suffix` renames the right's, also for `where`. `validate`
        fails the run if a key repeats on a side that it marks with 1.
        """
        with stage("join") as origin:
            check_choice("how", how, ("inner", "left", "right", "full", "semi", "anti", "cross"))
            check_choice("strategy", strategy, ("auto", "cogroup", "hash", "bloom"))
            computed = ComputedJoinKeys()
            keys, coalesce = keys_per_input(computed.as_names(on, left_on, right_on), 2)
            has_keys = bool(keys[0])
            is_valid = not has_keys if how == "cross" else has_keys or where is not None
            if not is_valid:
                raise CascadeError("a cross join takes no keys; any other needs on, left_on and right_on, or where")
            if where is not None and how in ("right", "full"):
                raise CascadeError(f"where does not apply to a {how} join")
            check_choice("validate", validate, ("m:m", "m:1", "1:m", "1:1"))
            if validate != "m:m" and not has_keys:
                raise CascadeError("validate needs a join on keys")
            if not isinstance(suffix, str | None):
                raise CascadeError(f"suffix must be text, not {suffix!r}")
            is_plain = suffix is None and validate == "m:m"
            join: Callable[..., n.Join] = (
                n.Join if is_plain else partial(ValidatedJoin, suffix=suffix, validate=validate)
            )
            joined = join(
                origin=origin,
                inputs=computed.added_to(unordered([self, other]), origin),
                keys=keys,
                coalesce=coalesce,
                how="inner" if how == "cross" else how,
                strategy=strategy,
                nulls_equal=nulls_equal,
                where=None if where is None else Formula(as_expr(where)),
                needs_bounds=not has_keys and how != "cross",
            )
            return Pipe(computed.dropped_from(joined, origin, has_right=not joined.only_filters))

    def join_asof(
        self,
        other: Pipe,
        on: str | pl.Expr | None = None,
        *,
        left_on: str | pl.Expr | None = None,
        right_on: str | pl.Expr | None = None,
        by: Keyed | Sequence[Columns] = (),
        direction: Literal["backward", "forward", "nearest"] = "backward",
        tolerance: Any = None,
        how: Literal["left", "inner", "semi", "anti"] = "left",
    ) -> Pipe:
        """Each row with the nearest row of `other` that has its `by`, or with nulls. The inputs need no order.

        `direction` is "backward" (at or before it), "forward" or "nearest". `tolerance` is the greatest distance: a
        number, a `timedelta`, or text such as "5m". With `on`, that column is this pipe's; `left_on` and `right_on`
        keep both. Where the names of `by` differ, give a list for each side. Any of these may be an expression, which
        adds no column. `how` is "left", "inner", "semi" or "anti".
        """
        with stage("join_asof") as origin:
            check_choice("how", how, ("left", "inner", "semi", "anti"))
            check_choice("direction", direction, ("backward", "forward", "nearest"))
            computed = ComputedJoinKeys()
            columns, shares = keys_per_input(computed.as_names(on, left_on, right_on), 2)
            if len(columns[0]) != 1:
                raise CascadeError("give one column, either as on, or as left_on and right_on")
            keys, coalesce = keys_per_input(computed.as_names(by), 2)
            joined = n.AsOf(
                origin=origin,
                inputs=computed.added_to(unordered([self, other]), origin),
                keys=keys,
                coalesce=coalesce,
                how=how,
                nearest=n.Nearest((columns[0][0], columns[1][0]), direction, tolerance),
                shares_column=shares,
            )
            return Pipe(computed.dropped_from(joined, origin, has_right=how in ("left", "inner")))

    def keep(self, key: Columns, among: Pipe | KeySet) -> Pipe:
        """The rows whose key is in a key set or a pipe. A null key is in none."""
        return self._membership("keep", key, among)

    def exclude(self, key: Columns, among: Pipe | KeySet) -> Pipe:
        """The rows whose key is not in a key set or a pipe."""
        return self._membership("exclude", key, among)

    def batch_query(self, keys: Pipe | KeySet, on: Columns | pl.Expr) -> Pipe:
        """The rows that match one of `keys`, once each. `on` may be an expression for a list of candidate keys."""
        return self._membership("batch_query", on, keys)

    def _membership(self, kind: str, key: Columns | pl.Expr, among: Pipe | KeySet) -> Pipe:
        with stage(kind) as origin:
            if not isinstance(among, Pipe | KeySet):
                raise CascadeError("the keys must be a pipe or a cd.KeySet; for a few values, filter with is_in()")
            is_computed = kind == "batch_query" and isinstance(key, pl.Expr)
            return Pipe(
                n.Membership(
                    origin=origin,
                    inputs=unordered([self] if isinstance(among, KeySet) else [self, among]),
                    keys=() if is_computed else non_empty(as_keys(key), "a key"),
                    candidates=Formula(as_expr(key)) if is_computed else None,
                    keep=kind != "exclude",
                    key_set=among.name if isinstance(among, KeySet) else None,
                )
            )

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
                raise CascadeError(f"the key {formula} needs a name; give it one, with alias()")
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


def _as_args(args: Columns | None) -> Keys | None:
    return None if args is None else as_keys(args)


def _selectors_as_structs(keys: Keyed) -> list[Any]:
    """A selector's columns are not known yet, so they make one key together."""
    return [
        pl.struct(key).alias("key") if isinstance(key, pl.Expr) and key.meta.has_multiple_outputs() else key
        for key in flatten(keys)
    ]


def nodes_of(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    for pipe in pipes:
        if not isinstance(pipe, Pipe):
            raise CascadeError(f"expected a pipe, not {type(pipe).__name__}; a table becomes one with cd.from_table()")
    return tuple(pipe.node for pipe in non_empty(tuple(pipes), "one pipe"))


def unordered(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    """Returns the pipes' nodes, as the inputs of a stage that keeps no order."""
    return without_order(nodes_of(pipes))
