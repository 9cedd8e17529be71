"""The pipe: an immutable description of rows. Each method gives a new one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import polars as pl

from cascade_dagster.errors import CascadeError, Origin, check_choice, check_count
from cascade_dagster.frames import Schema, as_schema
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.aggregations.expressions import Expression
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys, Order
from cascade_dagster.pipes import sinks
from cascade_dagster.pipes.arguments import (
    Columns,
    SortBy,
    as_expr,
    as_formulas,
    as_function,
    as_keys,
    as_order,
    as_trap,
    flatten,
    keys_per_input,
    stage,
)
from cascade_dagster.pipes.params import written_path
from cascade_dagster.pipes.running import KeySet
from cascade_dagster.pipes.sinks import Sink
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.formats.csv import Csv
from cascade_dagster.storage.formats.ndjson import Ndjson
from cascade_dagster.storage.formats.parquet import Parquet

Path = str | os.PathLike[str]
Declares = Mapping[str, Any]
P = ParamSpec("P")
T = TypeVar("T")

_OUTPUTS = ("all", "results", "replace", "swap")


@dataclass(frozen=True, eq=False)
class Pipe:
    """Rows on their way from sources to sinks. Using a pipe twice is a branch."""

    node: n.Node

    def __repr__(self) -> str:
        return f"<Pipe {self.node.origin}>"

    @property
    def schema(self) -> Schema | None:
        """The columns and their types, or None until the files behind the pipe are opened."""
        return None if self.node.known_schema is None else dict(self.node.known_schema)

    def _then(self, kind: Callable[..., n.Node], origin: Origin, **settings: Any) -> Pipe:
        return Pipe(kind(origin=origin, inputs=(self.node,), **settings))

    def filter(
        self,
        condition: Any,
        *more: pl.Expr,
        args: Columns | None = None,
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
    ) -> Pipe:
        """Keep the rows for which an expression is true, or for which a function of `args` returns true."""
        with stage("filter") as origin:
            if callable(condition) and not isinstance(condition, pl.Expr) and not more:
                settings = {"args": None if args is None else as_keys(args), "reuse": _as_reuse(reuse)}
                return self._then(n.Each, origin, function=condition, declares=None, trap=as_trap(trap), **settings)
            if args is not None or trap is not None or reuse:
                raise CascadeError(
                    "args, trap and reuse go with a function; to trap rows by an expression, use expect()"
                )
            first, *rest = map(as_expr, flatten([condition, more]))
            return self._then(n.Filter, origin, condition=Formula(first.and_(*rest)))

    def with_columns(self, *exprs: Any, **named: Any) -> Pipe:
        """Add or replace columns. Expressions must be row-wise."""
        with stage("with_columns") as origin:
            return self._then(n.Compute, origin, values=as_formulas(exprs, named), keeps_rest=True)

    def select(self, *exprs: Any, **named: Any) -> Pipe:
        """Keep only these columns and expressions."""
        with stage("select") as origin:
            return self._then(n.Compute, origin, values=as_formulas(exprs, named), keeps_rest=False)

    def drop(self, *columns: Any) -> Pipe:
        """Remove columns, given by name or by a Polars selector."""
        with stage("drop") as origin:
            given = flatten(columns)
            if len(given) == 1 and pl.selectors.is_selector(given[0]):
                return self._then(n.Compute, origin, values=(Formula(~given[0]),), keeps_rest=False)
            return self._then(n.Rename, origin, names=dict.fromkeys(as_keys(given)))

    def rename(self, mapping: Mapping[str, str]) -> Pipe:
        """Give columns new names. They keep their places."""
        with stage("rename") as origin:
            if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
                raise CascadeError(f"expected a mapping of old names to new ones, not {mapping!r}")
            return self._then(n.Rename, origin, names=dict(mapping))

    def explode(self, *columns: Columns, empty_as_null: bool = False, keep_nulls: bool = True) -> Pipe:
        """One row for each element of a list. As in Polars, an empty list gives no row and a null list gives one."""
        with stage("explode") as origin:
            options = {"empty_as_null": empty_as_null, "keep_nulls": keep_nulls}
            return self._then(n.Explode, origin, columns=_some(as_keys(columns), "a column"), **options)

    def sample(self, fraction: float, seed: int = 0) -> Pipe:
        """About this share of the rows, chosen by a hash of the seed and the row. Equal rows stay or go together."""
        with stage("sample") as origin:
            check_count("seed", seed, 0)
            if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
                raise CascadeError(f"fraction must be from 0 to 1, not {fraction!r}")
            return self._then(n.Sample, origin, fraction=fraction, seed=seed)

    def limit(self, n: int) -> Pipe:
        """At most `n` rows: the first after a `sort`, otherwise any."""
        with stage("limit") as origin:
            check_count("the limit", n, 0)
            return self._then(_Limit, origin, rows=n)

    def debug(self, rows: int = 10) -> Pipe:
        """Print each task's first rows and its row count to standard error. No row is dropped."""
        with stage("debug") as origin:
            check_count("rows", rows, 0)
            return self._then(n.Debug, origin, rows=rows)

    def each(
        self,
        fn: Callable[..., Any],
        args: Columns | None = None,
        declares: Declares | None = None,
        *,
        output: str = "all",
        trap: n.Trap | str | None = None,
        reuse: bool | str = False,
    ) -> Pipe:
        """Call `fn` with each row's `args` (by default, all columns). It returns one row, or yields any number.

        A row is a bare value if one column is declared, else a tuple or a dict. `output` says what goes on: "all" (the
        input, then the results), "results", "replace" (the results over the arguments) or "swap" (the input without
        the arguments, then the results).

        `reuse` promises that equal input gives equal rows, until the code changes or, if it is a label, the label does.
        Later runs then call `fn` only for new files.
        """
        with stage("each") as origin:
            check_choice("output", output, _OUTPUTS)
            settings = {
                "args": None if args is None else as_keys(args),
                "declares": declared(declares),
                "reuse": _as_reuse(reuse),
            }
            return self._then(n.Each, origin, function=as_function(fn), output=output, trap=as_trap(trap), **settings)

    def each_batch(
        self,
        fn: Callable[[Any], Any],
        declares: Declares | None = None,
        *,
        format: str = "polars",
        args: Columns | None = None,
        output: str = "results",
        reuse: bool | str = False,
    ) -> Pipe:
        """Call `fn` with each batch of `args`, as a "polars", "pandas" or "arrow" table.

        It returns or yields tables of the declared columns (by default, those it was given). Unless `output` is
        "results", they must have a row for each row given. `reuse` is as in `each`.
        """
        with stage("each_batch") as origin:
            check_choice("output", output, _OUTPUTS)
            check_choice("format", format, ("polars", "pandas", "arrow"))
            settings = {
                "args": None if args is None else as_keys(args),
                "declares": declares and declared(declares),
                "reuse": _as_reuse(reuse),
            }
            return self._then(n.Each, origin, function=as_function(fn), output=output, batch_format=format, **settings)

    def expect(self, condition: pl.Expr, level: str = "valid", *, trap: n.Trap | str | None = None) -> Pipe:
        """Fail the run, or trap the row, unless the condition is true. `Flow(assertions=...)` switches levels off."""
        with stage("expect") as origin:
            check_choice("level", level, ("valid", "strict"))
            return self._then(n.Expect, origin, condition=Formula(as_expr(condition)), level=level, trap=as_trap(trap))

    def unique(self, on: Columns | None = None, keep: str = "first", *, sort_by: SortBy = None) -> Pipe:
        """One whole row for each value of `on` (by default, of all columns): the first or last by `sort_by`."""
        with stage("unique") as origin:
            check_choice("keep", keep, ("first", "last"))
            keys = () if on is None else _some(as_keys(on), "a key")
            return Pipe(
                n.Unique(origin=origin, inputs=unordered([self]), keys=keys, order=as_order(sort_by), keep=keep)
            )

    def sort(
        self,
        by: SortBy,
        *more: SortBy,
        descending: bool | Sequence[bool] = False,
        nulls_last: bool | Sequence[bool] = False,
    ) -> Pipe:
        """A total order, across all the output's files."""
        with stage("sort") as origin:
            order = as_order(by, more, descending=descending, nulls_last=nulls_last)
            return self._then(n.Sort, origin, order=_some(order, "a column"))

    def group_by(self, *keys: Columns, sort_by: SortBy = None) -> GroupBy:
        """Group rows by equal keys, each group ordered by `sort_by`. No keys make one group."""
        with stage("group_by"):
            grouped = GroupBy(unordered([self])[0], as_keys(keys), as_order(sort_by))
            n.Grouping(origin=Origin.here("group_by"), inputs=(self.node,), keys=grouped.keys, order=grouped.order)
            return grouped

    def aggregate(self, *exprs: pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """One row for the whole pipe, even if it is empty."""
        return self.group_by().aggregate(*exprs, **aggregators)

    def join(
        self,
        other: Pipe,
        on: Columns | Sequence[Columns] | None = None,
        how: str = "inner",
        *,
        left_on: Columns | None = None,
        right_on: Columns | None = None,
        strategy: str = "auto",
        nulls_equal: bool = False,
        where: pl.Expr | None = None,
    ) -> Pipe:
        """Join on equal keys. `on` gives one set of key columns; `left_on` and `right_on` keep both.

        `how` is "inner", "left", "right", "full", "semi", "anti" or "cross". `where` is a further condition for a pair
        to match. `strategy` ("auto", "cogroup", "hash" or "bloom") never changes the rows.
        """
        with stage("join") as origin:
            check_choice("how", how, ("inner", "left", "right", "full", "semi", "anti", "cross"))
            check_choice("strategy", strategy, ("auto", "cogroup", "hash", "bloom"))
            if on is not None and (left_on, right_on) != (None, None):
                raise CascadeError("give either on, or left_on and right_on")
            keys, coalesce = keys_per_input([flatten(left_on), flatten(right_on)] if on is None else on, 2)
            if bool(keys[0]) == (how == "cross"):
                raise CascadeError("a cross join takes no keys; any other needs on, or left_on and right_on")
            if where is not None and how in ("right", "full"):
                raise CascadeError(f"where does not apply to a {how} join")
            return Pipe(
                n.Join(
                    origin=origin,
                    inputs=unordered([self, other]),
                    keys=keys,
                    coalesce=coalesce,
                    how="inner" if how == "cross" else how,
                    strategy=strategy,
                    nulls_equal=nulls_equal,
                    where=None if where is None else Formula(as_expr(where)),
                )
            )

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
            computed = kind == "batch_query" and isinstance(key, pl.Expr)
            return Pipe(
                n.Membership(
                    origin=origin,
                    inputs=unordered([self] if isinstance(among, KeySet) else [self, among]),
                    keys=() if computed else _some(as_keys(key), "a key"),
                    candidates=Formula(as_expr(key)) if computed else None,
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
            return self._then(n.Label, origin, name=as_keys(name)[0])

    def checkpoint(self, name: str) -> Pipe:
        """Store these rows as an output of their own. Later stages read them from storage."""
        with stage("checkpoint") as origin:
            return self._then(n.Label, origin, name=sinks.output_name(name), is_checkpoint=True)

    def write(
        self,
        format: WritableFormat,
        path: Path | None = None,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
    ) -> Sink:
        """A sink in a format that has no method of its own. See `write_parquet`."""
        return sinks.file_sink(self.node, format, path, sinks.Options(mode, partition_by, evolve))

    def write_parquet(
        self,
        path: Path | None = None,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        bucket_by: tuple[str, int] | None = None,
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | None = None,
    ) -> Sink:
        """A sink for a folder of Parquet files: at `path`, or else under the engine's storage.

        `mode` is "replace", "append", "replace_partitions", or "keep", which refuses to touch an existing output. With
        `evolve`, new rows may add columns to those that stay, or widen them. A path that ends in the format's suffix
        is one file, when it is replaced without `partition_by` or `bucket_by`.

        With "merge", a new row replaces the stored rows with its key `on`, or is added. One for which the expression
        `delete` is true only removes them.
        """
        options = sinks.Options(mode, partition_by, evolve, on, delete)
        return sinks.file_sink(self.node, Parquet(), path, options, bucket_by)

    def write_delta(
        self,
        path: Path | None = None,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        bucket_by: None = None,
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | None = None,
    ) -> Sink:
        """A sink for a Delta table, which is made if need be. The options are those of `write_parquet`, but buckets."""
        return sinks.delta_sink(self.node, path, sinks.Options(mode, partition_by, evolve, on, delete), bucket_by)

    def write_iceberg(
        self,
        table: str,
        catalog: str | Mapping[str, Any] | None = None,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | None = None,
    ) -> Sink:
        """A sink for the Iceberg table "namespace.name". See `read_iceberg` for `catalog`, and `write_parquet`."""
        return sinks.iceberg_sink(self.node, table, catalog, sinks.Options(mode, partition_by, evolve, on, delete))

    def write_database(
        self,
        table: str,
        uri: str,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | None = None,
    ) -> Sink:
        """A sink for a table in PostgreSQL or SQLite, changed in one transaction. See `read_database` for `uri`.

        `mode` is "replace", "append", "merge" or "keep", as in `write_parquet`. Under a Dagster partition,
        `partition_by` is the column that holds its key, or a time within it.
        """
        return sinks.database_sink(self.node, table, uri, sinks.Options(mode, partition_by, evolve, on, delete))

    def write_csv(
        self,
        path: Path | None = None,
        mode: str = "replace",
        *,
        partition_by: Columns = (),
        separator: str | None = None,
        header: bool = True,
        evolve: bool = False,
    ) -> Sink:
        """A sink for a folder of CSV files, with commas unless the path ends in `.tsv`. See `write_parquet`."""
        with stage("write_csv"):
            sinks.check_character("separator", separator)
        separator = separator or ("\t" if path and written_path(path).lower().endswith(".tsv") else ",")
        return self.write(Csv(separator=separator, header=header), path, mode, partition_by=partition_by, evolve=evolve)

    def write_ndjson(
        self, path: Path | None = None, mode: str = "replace", *, partition_by: Columns = (), evolve: bool = False
    ) -> Sink:
        """A sink for a folder of JSON Lines files. See `write_parquet`."""
        return self.write(Ndjson(), path, mode, partition_by=partition_by, evolve=evolve)


_Limit = n.Limit  # `limit` names its argument as Polars does, which hides the module there


@dataclass(frozen=True, eq=False)
class GroupBy:
    """Groups of rows, waiting for what to do with each."""

    node: n.Node
    keys: Keys
    order: Order

    def aggregate(self, *exprs: pl.Expr, **aggregators: Aggregation | pl.Expr) -> Pipe:
        """One row for each group: its keys, then each aggregator. That may be a Polars aggregation."""
        with stage("aggregate") as origin:
            given: dict[str, Any] = {as_expr(expr).meta.output_name(): expr for expr in flatten(exprs)}
            if len(given | aggregators) < len(flatten(exprs)) + len(aggregators):
                raise CascadeError("two aggregates have the same name; name each, as in aggregate(total=...)")
            aggregations = {name: _as_aggregation(name, each) for name, each in (given | aggregators).items()}
            return Pipe(n.Aggregate(origin=origin, aggregations=aggregations, **self._grouping))

    def with_columns(self, *exprs: Any, **named: Any) -> Pipe:
        """Window expressions, such as `shift`, `rank` and `cum_sum`, each over one group in its order."""
        with stage("window") as origin:
            return Pipe(n.Window(origin=origin, values=as_formulas(exprs, named), **self._grouping))

    def buffer(
        self, fn: Callable[..., Any], declares: Declares, *, trap: n.Trap | str | None = None, reuse: bool | str = False
    ) -> Pipe:
        """Call `fn(key, group)` once for each group. The output is the keys, then the declared columns.

        With `reuse`, which is as in `each`, later runs call it only for the keys whose rows have changed.
        """
        return MultiGroupBy((self.node,), (self.keys,), (self.order,)).buffer(fn, declares, trap=trap, reuse=reuse)

    @property
    def _grouping(self) -> dict[str, Any]:
        return {"inputs": (self.node,), "keys": self.keys, "order": self.order}


@dataclass(frozen=True, eq=False)
class MultiGroupBy:
    """Several pipes grouped on one key."""

    nodes: tuple[n.Node, ...]
    keys: tuple[Keys, ...]
    orders: tuple[Order, ...]

    def buffer(
        self, fn: Callable[..., Any], declares: Declares, *, trap: n.Trap | str | None = None, reuse: bool | str = False
    ) -> Pipe:
        """Call `fn(key, *groups)` once for each key found in any input, with one `Group` for each input."""
        with stage("buffer") as origin:
            settings: dict[str, Any] = {
                "function": as_function(fn),
                "declares": declared(declares),
                "trap": as_trap(trap),
                "reuse": _as_reuse(reuse),
            }
            return Pipe(n.Buffer(origin=origin, inputs=self.nodes, keys=self.keys, orders=self.orders, **settings))


def _some(values: tuple[T, ...], what: str) -> tuple[T, ...]:
    if not values:
        raise CascadeError(f"give at least {what}")
    return values


def _as_reuse(given: object) -> bool | str:
    if not isinstance(given, bool | str) or given == "":
        raise CascadeError(f"reuse must be True, or a label such as 'model 3', not {given!r}")
    return given


def _as_aggregation(name: str, given: Any) -> Aggregation:
    if not isinstance(given, Aggregation | pl.Expr):
        raise CascadeError(f"{name!r} must be an aggregator, such as cd.sum('x'), or a Polars expression")
    return Expression(Formula(given)) if isinstance(given, pl.Expr) else given


def declared(declares: Declares | None) -> Schema:
    if not declares:
        raise CascadeError("say what the function gives, as in declares={'word': pl.String}")
    return as_schema(declares)


def nodes_of(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    for pipe in pipes:
        if not isinstance(pipe, Pipe):
            raise CascadeError(f"expected a pipe, not {type(pipe).__name__}; a table becomes one with cd.from_table()")
    return tuple(pipe.node for pipe in _some(tuple(pipes), "one pipe"))


def unordered(pipes: Sequence[Any]) -> tuple[n.Node, ...]:
    """The inputs of a grouping or a join, which would silently discard an order."""
    inputs = nodes_of(pipes)
    pending, seen = list(inputs), set[n.Node]()
    while pending:
        node = pending.pop()
        if isinstance(node, n.Sort):
            raise CascadeError(
                f"this would discard the order of {node.origin}; sort afterwards, or order each group with sort_by="
            )
        settles = node.may_shuffle or isinstance(node, n.Limit)
        if node not in seen and not settles and not (isinstance(node, n.Label) and node.is_checkpoint):
            seen.add(node)
            pending += node.inputs
    return inputs
