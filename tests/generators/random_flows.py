"""Draws a flow and, step for step, the same tables in DuckDB.

For a long run, in tests/: python -m generators.random_flows FIRST_SEED COUNT
"""

import datetime as dt
import faulthandler
import gc
import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count
from pathlib import Path
from unittest import mock

import polars as pl
from oracles.rows import bag, connect, in_order

import cascade_dagster as cd
from cascade_dagster.operators import pieces
from cascade_dagster.operators.budget import Budget

TECHNIQUES = (
    *("share_subplans", "read_twice", "anti_join", "top_n", "filter_early", "prune_columns", "categories_as_text"),
    *("implied_filters", "join_keys", "semi_join_early", "join_order", "aggregate_early", "eliminate_outer_join"),
    *("collapse", "key_sets", "hash_join", "bloom", "side_choice", "hot_keys", "buckets", "one_query"),
    *("pass_keys", "stored_order", "reuse"),
)
KINDS = {
    "int": ([0, 1, 2, 3, 4, 5, 7, 100], [pl.Int8, pl.Int32, pl.Int64, pl.UInt16, pl.UInt64]),
    "float": ([0.0, -0.0, float("nan"), 1.5, -2.5, 3.0], [pl.Float64, pl.Float32]),
    "text": (["", "a", "b", "7", "é", "a text too long to be inlined"], [pl.String, pl.String, pl.Categorical]),
    "bool": ([True, False], [pl.Boolean]),
    "date": ([dt.date(2024, 1, day) for day in (1, 2, 31)], [pl.Date]),
    "time": ([dt.datetime(1969, 12, 31, 23), dt.datetime(2024, 1, 1, 0, 0, 1)], [pl.Datetime("ms"), pl.Datetime("us")]),
    "bytes": ([b"", b"\0", b"\xff", b"bytes too long to be inlined"], [pl.Binary]),
    "decimal": ([Decimal("1.5"), Decimal("-2.5"), Decimal(0)], [pl.Decimal(5, 1), pl.Decimal(12, 2)]),
    "list": ([[], [1], [1, 2], [2, None], [3, 3, 3]], [pl.List(pl.Int64), pl.List(pl.Int32)]),
    "struct": (
        [{"a": 1, "b": "x"}, {"a": 1, "b": None}, {"a": 2, "b": "y"}, {"a": None, "b": None}],
        [pl.Struct({"a": pl.Int64, "b": pl.String})],
    ),
}
FLAT = ("int", "float", "text", "bool", "date", "time", "bytes", "decimal")
MOST_ROWS = 2000
LEAST_SIZES = [
    ("logical.estimates.rows", "MIN_ROWS_TO_SAMPLE"),
    ("logical.rules.join_order", "_MIN_ROWS_TO_REORDER"),
    ("logical.rules.join_order", "_MIN_GAIN"),
    ("logical.rules.semi_join_early", "_MIN_ROWS_TO_MOVE"),
    ("logical.rules.aggregate_early", "_MIN_ROWS_OF_EACH_SIDE"),
    ("logical.rules.aggregate_early", "_MIN_ROWS_PER_GROUP"),
    ("physical.builder", "SMALL"),
    ("physical.builder", "_MIN_BYTES_FOR_SEVERAL_TASKS"),
    ("physical.strategies.aggregates", "SMALL"),
    ("physical.strategies.aggregates", "_MIN_DOMINANT_KEY_ROWS"),
    ("physical.strategies.joins", "SMALL"),
    ("physical.strategies.joins", "_MIN_NULL_KEY_ROWS"),
    ("physical.strategies.join_sides", "SMALL"),
    ("physical.strategies.runtime_filters", "SMALL"),
    ("driver.stages.results", "_MIN_HOT_KEY_ROWS"),
]
LEAST_SIZES_FOR_KERNELS = [
    ("kernels.key_table", "MIN_ROWS"),
    ("kernels.key_table", "_MIN_BYTES_TO_GO_BY_REGION"),
    ("kernels.key_table", "_MIN_ROWS_TO_GO_BY_REGION"),
    ("operators.rowwise", "_MIN_ROWS_TO_SHARE_PARTS"),
    ("connectors.formats.parquet.text_codes", "_MAX_TABLE_BYTES"),
    ("physical.strategies.aggregates", "_MIN_ROWS_PER_TABLE_GROUP"),
    ("connectors.formats.parquet.splits", "_MIN_BYTES_FOR_POLARS"),
]
_SO_FAR, _TO_COME = ("unbounded preceding", "current row"), ("current row", "unbounded following")
DUCKDB = connect()  # each flow gets a cursor, with temporary tables of its own


@dataclass(frozen=True)
class Table:
    pipe: cd.Pipe
    name: str
    kinds: dict
    keys: tuple = ()  # what it was last grouped or joined on, which the next stage likes to use again


class Total(cd.Aggregator):
    returns = pl.Int64

    def partial(self, values):
        return sum(map(int, values))

    def merge(self, left, right):
        return left + right

    def finish(self, state):
        return state


def repeat_or_fail(value):
    yield from range(int(value or 0) % 3)
    if value == 4:
        raise ValueError("four")


def sizes(key, *groups):
    if len(groups[0]) == 2:
        raise ValueError("a pair")
    return sum(len(list(group)) * 1000**index for index, group in enumerate(groups))


def listed(names, prefix=""):
    return ", ".join(prefix + name for name in names)


class Drawn:
    """`flow(...)` gives the flow, and `check(result)` compares a run of it with DuckDB."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.db, self.numbers = random.Random(seed), Path(folder), DUCKDB.cursor(), count()
        self.tables, self.sinks, self.expected, self.traps, self.ordered, self.key_sets = [], {}, {}, {}, {}, {}
        self.steps, self.skewed = [], self.random.random() < 0.6
        self.key_kind = self.random.choice(["int", "int", "text", *KINDS])
        current = self.source()
        stages = [getattr(self, name) for name in dir(self) if name.startswith("stage_")]
        stages += [self.stage_join] * 4 + [self.stage_aggregate, self.stage_filter, self.stage_from_where] * 2
        for _ in range(self.random.randint(1, 7)):
            made = self.random.choice(stages)(current if self.chance(0.85) else self.random.choice(self.tables))
            if made:
                current = made
                self.tables.append(made)
        for table in [current, *(self.random.sample(self.tables, 1) if self.chance(0.3) else ())]:
            self.sink(table)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, prefix="c"):
        return f"{prefix}{next(self.numbers)}"

    def made(self, pipe, query, kinds, keys=()):
        name = self.fresh("t")
        self.steps.append(f"{name}: {query}")
        self.db.execute(f"create temp table {name} as from ({query}) limit {MOST_ROWS + 1}")
        small = self.db.sql(f"select count(*) from {name}").fetchall()[0][0] <= MOST_ROWS
        return Table(pipe, name, kinds, tuple(key for key in keys if key in kinds)) if small else None

    def row_count(self, table):
        return self.db.sql(f"select count(*) from {table.name}").fetchall()[0][0]

    def values(self, kind, rows):
        pool = [*KINDS[kind][0], None]
        weights = [1] * len(pool)
        weights[self.random.choice([0, 1, -1])] = 12 if self.skewed else 1
        return self.random.choices(pool, weights, k=rows)

    def source(self, kinds=None, row_counts=(0, 1, 5, 12, 30, 30, 80, 80, 200)):
        drawn = [self.key_kind, "int", *self.random.choices(list(KINDS), k=self.random.randint(0, 3))]
        kinds = kinds or {self.fresh(): kind for kind in drawn}
        rows = self.random.choice(row_counts)
        frame = pl.DataFrame(
            [
                pl.Series(name, self.values(kind, rows), self.random.choice(KINDS[kind][1]))
                for name, kind in kinds.items()
            ]
        )
        pipe = cd.from_table(frame)
        folder, (key, kind) = self.folder / self.fresh("source"), next(iter(kinds.items()))
        if (
            kind in ("int", "text", "date")
            and frame[key].dtype not in (pl.UInt64, pl.Categorical)
            and self.chance(0.15)
        ):
            sink = pipe.write_parquet(folder, bucket_by=(key, self.random.choice([3, 3, 4])))
            cd.Engine(self.folder / "buckets", workers=0).run(cd.Flow("buckets", {"out": sink}))
            pipe = cd.read_parquet(folder)
        elif self.chance(0.6):
            folder.mkdir()
            if kind in FLAT and self.chance(0.4):  # so that its row groups hold ranges of the key
                frame = frame.drop_nulls(key).sort(key, descending=self.chance(0.2))
                rows = frame.height
            cut = self.random.randint(0, rows)
            for number, part in enumerate([frame[:cut], frame[cut:]]):
                part.write_parquet(folder / f"{number}.parquet", row_group_size=self.random.choice([3, 100]))
            pipe = cd.read_parquet(folder)
        self.db.register("given", frame.cast({pl.Categorical: pl.String}).to_arrow())
        wide = {"int": "::bigint", "float": "::double"}
        columns = ", ".join(f"{name}{wide.get(kind, '')} as {name}" for name, kind in kinds.items())
        self.tables.append(self.made(pipe, f"select {columns} from given", kinds, list(kinds)[:1]))
        return self.tables[-1]

    def column(self, table, *kinds):
        names = [name for name, kind in table.kinds.items() if not kinds or kind in kinds]
        return self.random.choice(names) if names else None

    def keys(self, table):
        if table.keys and self.chance(0.65):
            return self.random.sample(table.keys, len(table.keys))
        return self.random.sample(list(table.kinds), min(len(table.kinds), self.random.choice([1, 1, 2])))

    def order(self, table, names):
        keys = [(name, self.chance(0.5), self.chance(0.5)) for name in names]
        text = ", ".join(
            f"{n} {'desc' if down else 'asc'} nulls {'last' if last else 'first'}" for n, down, last in keys
        )
        return [(cd.desc if down else cd.asc)(name, nulls_last=last) for name, down, last in keys], text

    def total_order(self, table):
        """Ties are then equal rows. DuckDB orders nulls within lists differently, so those tables have none."""
        if all(kind in FLAT for kind in table.kinds.values()):
            return self.order(table, self.random.sample(list(table.kinds), len(table.kinds)))
        return None, None

    def condition(self, table, depth=0):
        if depth < 2 and self.chance(0.3):
            (a, a_sql), (b, b_sql) = self.condition(table, depth + 1), self.condition(table, depth + 1)
            return self.random.choice(
                [(a & b, f"({a_sql} and {b_sql})"), (a | b, f"({a_sql} or {b_sql})"), (~a, f"not ({a_sql})")]
            )
        name = self.random.choice(table.keys) if table.keys and self.chance(0.4) else self.column(table)
        column, value = pl.col(name), self.random.choice([1, 2, 4])
        choices = [(column.is_null(), f"{name} is null"), (column.is_not_null(), f"{name} is not null")]
        choices += {
            "int": [
                (column > value, f"{name} > {value}"),
                (column <= value, f"{name} <= {value}"),
                (column == value, f"{name} = {value}"),
                (column.is_between(1, value), f"{name} between 1 and {value}"),
                (column.cast(pl.Int64).is_in([0, value]), f"{name} in (0, {value})"),
                (column.cast(pl.Int64) % 2 == 0, f"{name} % 2 = 0"),
            ],
            "float": [(column > 0, f"{name} > 0"), (column == 0, f"{name} = 0")],
            "text": [(column == "a", f"{name} = 'a'"), (column != "b", f"{name} <> 'b'")],
            "bool": [(column, name)],
            "date": [(column >= dt.date(2024, 1, 2), f"{name} >= date '2024-01-02'")],
        }.get(table.kinds[name], [])
        return self.random.choice(choices)

    def stage_filter(self, table):
        condition, text = self.condition(table)
        return self.made(table.pipe.filter(condition), f"from {table.name} where {text}", table.kinds, table.keys)

    def stage_guarded_cast(self, table):
        """The second filter would raise on rows that the first removes."""
        if name := self.column(table, "text"):
            pipe = table.pipe.filter(pl.col(name) == "7").filter(pl.col(name).cast(pl.String).cast(pl.Int64) > 1)
            return self.made(pipe, f"from {table.name} where {name} = '7'", table.kinds, table.keys)

    def stage_compute(self, table):
        if name := self.column(table, "int"):
            target = name if self.chance(0.5) else self.fresh()
            pipe = table.pipe.with_columns((pl.col(name).cast(pl.Int64) % 3 + 1).alias(target))
            kinds = table.kinds | {target: "int"}
            columns = ", ".join(f"{name} % 3 + 1 as {each}" if each == target else each for each in kinds)
            return self.made(pipe, f"select {columns} from {table.name}", kinds, table.keys)

    def stage_categories(self, table):
        if name := self.column(table, "text"):
            return replace(table, pipe=table.pipe.with_columns(pl.col(name).cast(pl.Categorical)))

    def stage_select(self, table):
        names = self.random.sample(list(table.kinds), self.random.randint(1, len(table.kinds)))
        pipe, kinds = table.pipe.select(names), {name: table.kinds[name] for name in names}
        return self.made(pipe, f"select {listed(names)} from {table.name}", kinds, table.keys)

    def renamed(self, table, names):
        columns = ", ".join(f"{name} as {names.get(name, name)}" for name in table.kinds)
        kinds = {names.get(name, name): kind for name, kind in table.kinds.items()}
        keys = [names.get(key, key) for key in table.keys]
        return self.made(table.pipe.rename(names), f"select {columns} from {table.name}", kinds, keys)

    def stage_rename(self, table):
        names = self.random.sample(list(table.kinds), min(2, len(table.kinds)))
        return self.renamed(
            table, dict(zip(names, names[::-1], strict=True)) if self.chance(0.5) else {names[0]: self.fresh()}
        )

    def stage_explode(self, table):
        if name := self.column(table, "list"):
            query = f"select * replace (unnest(coalesce({name}, [null])) as {name}) from {table.name}"
            return self.made(table.pipe.explode(name), query, table.kinds | {name: "int"}, table.keys)

    def stage_merge(self, table):
        other = self.stage_filter(table) if self.chance(0.5) else self.source(dict(reversed(table.kinds.items())))
        query = f"from {table.name} union all by name from {other.name}"
        return self.made(cd.merge(table.pipe, other.pipe), query, table.kinds, table.keys)

    def stage_checkpoint(self, table):
        return replace(table, pipe=table.pipe.checkpoint(self.fresh("checkpoint")))

    def stage_unique(self, table):
        keys, (order, text) = self.keys(table), self.total_order(table)
        if not order or self.chance(0.3):
            return self.made(table.pipe.unique(), f"select distinct * from {table.name}", table.kinds)
        query = f"from {table.name} qualify row_number() over (partition by {listed(keys)} order by {text}) = 1"
        return self.made(table.pipe.unique(keys, sort_by=order), query, table.kinds, keys)

    def stage_top(self, table):
        (order, text), rows = self.total_order(table), self.random.choice([0, 1, 4, 20])
        if order:
            return self.made(
                table.pipe.sort(order).limit(rows), f"from {table.name} order by {text} limit {rows}", table.kinds
            )

    def stage_window(self, table):
        keys, (order, text), name = self.keys(table), self.total_order(table), self.column(table)
        if order:
            previous, number = self.fresh(), self.fresh()
            exprs = {previous: pl.col(name).shift(), number: pl.int_range(pl.len())}
            over = f"over (partition by {listed(keys)} order by {text})"
            query = f"select *, lag({name}) {over} as {previous}, row_number() {over} - 1 as {number} from {table.name}"
            kinds = table.kinds | {previous: table.kinds[name], number: "int"}
            if self.chance(0.2) and (name := self.column(table, "int")):
                exprs[every := self.fresh()] = pl.col(name).cast(pl.Int64).implode().list.head(2)
                whole = f"{over[:-1]} rows between unbounded preceding and unbounded following)"
                query, kinds = (
                    query.replace(" from ", f", (list({name}) {whole})[:2] as {every} from "),
                    kinds | {every: "list"},
                )
            return self.made(table.pipe.group_by(keys, sort_by=order).with_columns(**exprs), query, kinds, keys)

    def windows(self, name, over, ordered):
        """Each with its SQL and its kind. `over` and `ordered` are the frame without and with its order."""
        x, rows = pl.col(name).cast(pl.Int64), self.random.choice([1, 2, 5])
        so_far, to_come = (f"({ordered} rows between {a} and {b})" for a, b in (_SO_FAR, _TO_COME))
        by_value = f"({over} order by {name} nulls last"

        def unless_null(text):
            return f"case when {name} is not null then {text} end"

        return [
            (x.shift(-rows), f"lead({name}, {rows}) over ({ordered})", "int"),
            (x.diff().abs(), f"abs({name} - lag({name}) over ({ordered}))", "int"),
            (x.cum_sum(), unless_null(f"sum({name}) over {so_far}::bigint"), "int"),
            (x.cum_max(reverse=True), unless_null(f"max({name}) over {to_come}"), "int"),
            (x.cum_count(), f"count({name}) over {so_far}", "int"),
            (x.forward_fill(), f"last({name} ignore nulls) over {so_far}", "int"),
            (x.backward_fill(), f"first({name} ignore nulls) over {to_come}", "int"),
            (x.rank("min"), unless_null(f"rank() over {by_value})"), "int"),
            (x.rank("dense"), unless_null(f"dense_rank() over {by_value})"), "int"),
            (
                x.rolling_sum(rows + 1, min_samples=1),
                f"sum({name}) over ({ordered} rows {rows} preceding)::bigint",
                "int",
            ),
            (
                x.fill_null(0).rolling_sum_by(x.fill_null(0), f"{rows}i"),
                f"sum(coalesce({name}, 0)) over ({over} order by coalesce({name}, 0) range {rows - 1} preceding)::bigint",
                "int",
            ),
            (x.max() - x + pl.len(), f"max({name}) over ({over}) - {name} + count(*) over ({over})", "int"),
            (x.first(), f"first({name}) over ({ordered})", "int"),
            (x.n_unique(), f"count(distinct coalesce({name}, -1)) over ({over})", "int"),
            (x > x.median(), f"{name} > median({name}) over ({over})", "bool"),
        ]

    def stage_over(self, table):
        keys, name = self.keys(table) if self.chance(0.8) else [], self.column(table, "int")
        if not name or not all(kind in FLAT for kind in table.kinds.values()):
            return None
        order, down, last = self.random.sample(list(table.kinds), len(table.kinds)), self.chance(0.3), self.chance(0.3)
        over = f"partition by {listed(keys)}" if keys else ""
        text = ", ".join(f"{each} {'desc' if down else 'asc'} nulls {'last' if last else 'first'}" for each in order)
        drawn = {
            self.fresh(): each for each in self.random.sample(self.windows(name, over, f"{over} order by {text}"), 3)
        }
        exprs = {
            new: each[0].over(keys or None, order_by=order, descending=down, nulls_last=last)
            for new, each in drawn.items()
        }
        if self.chance(0.3):
            new = self.random.choice(list(drawn))
            query = f"from {table.name} qualify ({drawn[new][1]})::bigint % 2 = 1"
            return self.made(table.pipe.filter(exprs[new].cast(pl.Int64) % 2 == 1), query, table.kinds, keys)
        query = f"select *, {listed(f'{each[1]} as {new}' for new, each in drawn.items())} from {table.name}"
        kinds = table.kinds | {new: each[2] for new, each in drawn.items()}
        return self.made(table.pipe.with_columns(**exprs), query, kinds, keys)

    def stage_computed_key(self, table):
        if name := self.column(table, "int"):
            key, total, x = self.fresh(), self.fresh(), pl.col(name).cast(pl.Int64)
            pipe = table.pipe.group_by((x % 3).alias(key)).aggregate(**{total: cd.max(x * 2)})
            query = f"select {name} % 3 as {key}, max({name} * 2) as {total} from {table.name} group by all"
            return self.made(pipe, query, {key: "int", total: "int"}, [key])

    def stage_pivot(self, table):
        keys, name = self.keys(table), self.column(table, "int")
        if not name or name in keys:
            return None
        found = [value for (value,) in self.db.sql(f"select distinct {name} from {table.name}").fetchall()]
        given = self.random.sample(KINDS["int"][0], 2) if self.chance(0.5) or len(found) > 6 else None
        names = {value: self.fresh() for value in given or sorted(found, key=lambda v: (v is None, v))}
        pipe = table.pipe.group_by(keys).pivot(name, cd.count(), given)
        pipe = pipe.rename({"null" if value is None else str(value): new for value, new in names.items()})
        cells = (
            f"count(*) filter (where {name} is not distinct from {'null' if value is None else value}) as {new}"
            for value, new in names.items()
        )
        kinds = {key: table.kinds[key] for key in keys} | dict.fromkeys(names.values(), "int")
        return self.made(pipe, f"select {listed([*keys, *cells])} from {table.name} group by all", kinds, keys)

    def stage_unpivot(self, table):
        if on := [name for name, kind in table.kinds.items() if kind == "int"][:2]:
            index, variable, value = [name for name in table.kinds if name not in on], self.fresh(), self.fresh()
            pipe = table.pipe.with_columns(pl.col(on).cast(pl.Int64))
            pipe = pipe.unpivot(on, index, variable_name=variable, value_name=value)
            parts = (
                f"select {listed([*index, f'{n!r} as {variable}', f'{n} as {value}'])} from {table.name}" for n in on
            )
            kinds = {name: table.kinds[name] for name in index} | {variable: "text", value: "int"}
            return self.made(pipe, " union all ".join(parts), kinds, table.keys)

    def aggregator(self, table, order):
        name = self.column(table)
        kind, given = table.kinds[name], f"filter (where {name} is not null)"
        choices = [
            (cd.count(), "count(*)", "int"),
            (cd.count(name), f"count({name})", "int"),
            (cd.n_unique(name), f"count(distinct {name})", "int"),
        ]
        if kind in FLAT:
            choices += [(cd.min(name), f"min({name})", kind), (cd.max(name), f"max({name})", kind)]
        if kind in ("int", "float", "decimal"):
            choices += [
                (cd.sum(name), f"sum({name}){'::bigint' * (kind == 'int')}", kind if kind != "decimal" else "other")
            ]
        if kind == "int":
            choices += [
                (cd.mean(name), f"avg({name})", "other"),
                (cd.std(name), f"stddev_samp({name})", "other"),
                (cd.top_k(name, 2), f"(list({name} order by {name} desc) {given})[:2]", "other"),
                (Total(name), f"coalesce(sum({name}), 0)::bigint", "int"),
                (pl.col(name).cast(pl.Int64).median(), f"median({name})", "other"),
                *self.polars_aggregators(name, self.column(table, "int")),
            ]
        if order:
            choices += [
                (cd.first(name), f"first({name} order by {order})", kind),
                (cd.last(name), f"last({name} order by {order})", kind),
                (cd.collect(name), f"coalesce(list({name} order by {order}) {given}, [])", "other"),
            ]
        return self.random.choice(choices)

    def polars_aggregators(self, name, other):
        x, y = pl.col(name).cast(pl.Int64), pl.col(other).cast(pl.Int64)
        return [
            (x.max() - y.min() + pl.len(), f"max({name}) - min({other}) + count(*)", "int"),
            (x.filter(y > 1).sum(), f"coalesce(sum({name}) filter (where {other} > 1), 0)::bigint", "int"),
            (pl.col(name).n_unique(), f"count(distinct coalesce({name}, -1))", "int"),
            (
                (x > 2).any() | (y.null_count() > 0),
                f"coalesce(bool_or({name} > 2), false) or count({other}) < count(*)",
                "bool",
            ),
            (cd.quantile(x, 0.3), f"quantile_cont({name}, 0.3)", "other"),
            (x.filter(y > 1).median(), f"median({name}) filter (where {other} > 1)", "other"),
            (x.mean() + y.var(), f"avg({name}) + var_samp({other})", "other"),
            (pl.cov(x, y) + 0.123, f"covar_samp({name}, {other}) + 0.123", "other"),
            (pl.corr(x, y).fill_nan(None) + 2, f"nullif(corr({name}, {other}), 'nan') + 2", "other"),
        ]

    def stage_aggregate(self, table):
        keys, (order, text) = self.keys(table) if self.chance(0.85) else [], self.total_order(table)
        drawn = {self.fresh(): self.aggregator(table, text) for _ in range(self.random.randint(1, 4))}
        pipe = table.pipe.group_by(keys, sort_by=order).aggregate(**{name: each[0] for name, each in drawn.items()})
        columns = ", ".join([*keys, *(f"{each[1]} as {name}" for name, each in drawn.items())])
        kinds = {key: table.kinds[key] for key in keys} | {name: each[2] for name, each in drawn.items()}
        query = f"select {columns} from {table.name} {f'group by {listed(keys)}' if keys else ''}"
        made = self.made(pipe, query, kinds, keys)
        # Rounded results cannot be keys, so they go to a sink of their own.
        exact = {name: kind for name, kind in kinds.items() if kind != "other"}
        if exact != kinds:
            self.sink(made)
        return (
            self.made(pipe.select(list(exact)), f"select {listed(exact)} from {made.name}", exact, keys)
            if exact
            else None
        )

    def partner(self, table, keys, same_names):
        """Another table with new column names, and its keys of the same kinds."""
        kinds = [table.kinds[key] for key in keys]
        fitting = [each for each in self.tables if not Counter(kinds) - Counter(each.kinds.values())]
        if self.chance(0.6):
            other = self.source({self.fresh(): kind for kind in [*kinds, "int", self.random.choice(list(KINDS))]})
        else:
            other = self.random.choice([table, *fitting])
        theirs = []
        for kind in kinds:
            theirs.append(next(n for n in (*other.keys, *other.kinds) if other.kinds[n] == kind and n not in theirs))
        if keys and self.chance(0.3):
            name = self.fresh()
            pipe, query = other.pipe.group_by(theirs).aggregate(**{name: cd.count()}), f"count(*) as {name}"
            counted = {key: other.kinds[key] for key in theirs} | {name: "int"}
            other = self.made(pipe, f"select {listed(theirs)}, {query} from {other.name} group by all", counted)
        names = {name: self.fresh() for name in other.kinds} | (
            dict(zip(theirs, keys, strict=True)) if same_names else {}
        )
        return self.renamed(other, names), [names[key] for key in theirs]

    def stage_join(self, table):
        how = self.random.choice(["inner", "inner", "left", "left", "right", "full", "full", "semi", "anti", "cross"])
        keys, coalesce, nulls_equal = [] if how == "cross" else self.keys(table), self.chance(0.5), self.chance(0.3)
        other, theirs = self.partner(table, keys, coalesce)
        equal = "is not distinct from" if nulls_equal else "="
        on = " and ".join([f"a.{a} {equal} b.{b}" for a, b in zip(keys, theirs, strict=True)]) or "true"
        options = {"on": keys} if coalesce else {"left_on": keys, "right_on": theirs}
        rest = replace(other, kinds={name: kind for name, kind in other.kinds.items() if name not in table.kinds})
        x, y = self.column(table, "int"), self.column(rest, "int")
        if x and y and x not in keys and how not in ("right", "full") and self.chance(0.3):
            options["where"], on = pl.col(x).cast(pl.Int64) < pl.col(y).cast(pl.Int64), f"{on} and a.{x} < b.{y}"
        strategy = self.random.choice(["auto", "auto", "cogroup", "cogroup", "hash", "bloom"])
        pipe = table.pipe.join(other.pipe, how=how, nulls_equal=nulls_equal, strategy=strategy, **options)
        if how in ("semi", "anti"):
            return self.joined_on(replace(table, keys=keys), other, pipe, how, on)
        own = [
            f"coalesce(a.{name}, b.{name}) as {name}" if name in other.kinds else f"a.{name}" for name in table.kinds
        ]
        columns = ", ".join([*own, *(f"b.{name}" for name in rest.kinds)])
        query = f"select {columns} from {table.name} a {how.replace('cross', 'inner')} join {other.name} b on {on}"
        joined = self.made(pipe, query, table.kinds | rest.kinds, self.random.choice([keys, theirs]))
        if joined and how == "left" and rest.kinds and self.chance(0.4):
            name = theirs[0] if not coalesce and self.chance(0.7) else self.column(rest)
            return self.made(
                pipe.filter(pl.col(name).is_null()), f"from {joined.name} where {name} is null", joined.kinds, keys
            )
        return joined

    def stage_from_where(self, table):
        """Joins several tables at once, as SQL's FROM and WHERE do: some by a join's keys, and the rest by a filter."""
        if not self.column(table, "int"):
            return None
        sides, pipe, conditions, terms = [table], table.pipe, [], []
        combinations = self.row_count(table)
        for _ in range(self.random.choice([1, 2, 2, 3])):
            # With the rules disabled, every combination of rows is made.
            row_counts = [rows for rows in (0, 1, 2, 3, 3, 5, 5, 8) if rows * combinations <= MOST_ROWS]
            other = self.source({self.fresh(): "int", self.fresh(): "int"}, row_counts)
            combinations *= self.row_count(other)
            pairs = [(self.column(self.random.choice(sides), "int"), name) for name in other.kinds]
            pairs = pairs[: self.random.choice([0, 1, 1, 1, 1, 2])]
            if pairs and self.chance(0.3):
                left_key, right_key = pairs.pop()
                pipe = pipe.join(other.pipe, left_on=left_key, right_on=right_key)
                terms.append(f"{left_key} = {right_key}")
            else:
                pipe = pipe.join(other.pipe, how="cross")
            for left_key, right_key in pairs:
                if self.chance(0.2):
                    conditions.append(pl.col(left_key).cast(pl.Int64) + 1 == pl.col(right_key))
                    terms.append(f"{left_key} + 1 = {right_key}")
                else:
                    conditions.append(pl.col(right_key) == pl.col(left_key))
                    terms.append(f"{right_key} = {left_key}")
            sides.append(other)
        if self.chance(0.5):
            (first, first_sql), (second, second_sql) = (self.condition(table) for _ in range(2))
            (third, third_sql), (fourth, fourth_sql) = (self.condition(sides[-1]) for _ in range(2))
            conditions.append((first & third) | (second & fourth))
            terms.append(f"(({first_sql}) and ({third_sql}) or ({second_sql}) and ({fourth_sql}))")
        for condition in self.random.sample(conditions, len(conditions)):
            pipe = pipe.filter(condition)
        query = f"from {listed(side.name for side in sides)} where {' and '.join(terms) or 'true'}"
        kinds = {name: kind for side in sides for name, kind in side.kinds.items()}
        joined = self.made(pipe, query, kinds, table.keys)
        if not joined or self.chance(0.6):
            return joined
        key, member, how = self.column(sides[-1]), self.fresh(), self.random.choice(["semi", "anti"])
        members = self.source({member: "int"}, row_counts=(0, 3, 5))
        tested = pipe.join(members.pipe, left_on=key, right_on=member, how=how)
        return self.joined_on(joined, members, tested, how, f"{key} = {member}")

    def stage_totals_of_a_side(self, table):
        """Aggregates columns of one side of a join, by columns of either."""
        key, value = self.column(table, "int"), self.column(table, "int")
        if not key:
            return None
        other = self.source({self.fresh(): "int", self.fresh(): "int"}, row_counts=(0, 5, 12, 30))
        other_key, how = self.column(other), self.random.choice(["inner", "inner", "left", "right"])
        keys = self.random.sample([self.column(table), *other.kinds], self.random.randint(0, 2))
        rows, total, most = self.fresh(), self.fresh(), self.fresh()
        totals = {rows: cd.count(), total: cd.sum(value), most: cd.max(value)}
        pipe = table.pipe.join(other.pipe, left_on=key, right_on=other_key, how=how).group_by(keys).aggregate(**totals)
        columns = [*keys, f"count(*) as {rows}", f"sum({value})::bigint as {total}", f"max({value}) as {most}"]
        query = (
            f"select {listed(columns)} from {table.name} {how} join {other.name} on {key} = {other_key} group by all"
        )
        kinds = {name: (table.kinds | other.kinds)[name] for name in keys} | dict.fromkeys(totals, "int")
        return self.made(pipe, query, kinds, keys)

    def stage_filtered_branches(self, table):
        """Both users of one node filter it by the same column."""
        name = self.random.choice(table.keys or list(table.kinds))
        one_column = replace(table, kinds={name: table.kinds[name]}, keys=())
        (first, first_sql), (second, second_sql) = self.condition(one_column), self.condition(one_column)
        query = f"from {table.name} where {first_sql} union all from {table.name} where {second_sql}"
        return self.made(cd.merge(table.pipe.filter(first), table.pipe.filter(second)), query, table.kinds, table.keys)

    def joined_on(self, table, other, pipe, how, on):
        if how in ("semi", "anti"):
            query = f"from {table.name} a where {'not' * (how == 'anti')} exists (from {other.name} b where {on})"
            return self.made(pipe, query, table.kinds, table.keys)
        query = f"from {table.name} a {how} join {other.name} b on {on}"
        return self.made(pipe, query, table.kinds | other.kinds, table.keys)

    def stage_range_join(self, table):
        if not (name := self.column(table, "int", "float", "date", "time", "decimal")):
            return None
        kind, how = table.kinds[name], self.random.choice(["inner", "left", "semi", "anti"])
        start, end, until = self.fresh(), self.fresh(), self.column(table, kind)
        other = self.source({start: kind, end: kind})
        x, y, low, high = (pl.col(n).cast(pl.Int64) if kind == "int" else pl.col(n) for n in (name, until, start, end))
        where, on = self.random.choice(
            [
                (x.is_between(low, high), f"{name} between {start} and {end}"),
                ((x >= low) & (high > x), f"{name} >= {start} and {end} > {name}"),
                ((x <= high) & (y >= low), f"{name} <= {end} and {until} >= {start}"),
                (low.is_between(x, y) & (low != high), f"{start} between {name} and {until} and {start} <> {end}"),
                (x < low, f"{name} < {start}"),
            ]
        )
        return self.joined_on(table, other, table.pipe.join(other.pipe, where=where, how=how), how, on)

    def stage_asof(self, table):
        name = self.column(table, "int")
        keys = [key for key in self.keys(table) if key != name and table.kinds[key] in FLAT] * self.chance(0.7)
        if not name:
            return None
        theirs, at, payload = [self.fresh() for _ in keys], self.fresh(), self.fresh()
        kinds = {new: table.kinds[key] for new, key in zip(theirs, keys, strict=True)} | {at: "int", payload: "text"}
        other, tolerance = self.source(kinds), self.random.choice([None, None, 0, 2])
        direction, sign = self.random.choice([("backward", ">="), ("forward", "<="), ("nearest", None)])
        how = self.random.choice(["left", "left", "inner", "semi", "anti"])
        options = {"direction": direction, "tolerance": tolerance, "how": how, "by": [keys, theirs] if keys else ()}
        pipe = table.pipe.join_asof(other.pipe, left_on=name, right_on=at, **options)
        terms = [f"a.{a} = c.{b}" for a, b in zip(keys, theirs, strict=True)] + [f"abs({name} - c.{at}) >= 0"]
        terms += [f"{name} {sign} c.{at}"] * bool(sign) + [f"abs({name} - c.{at}) <= {tolerance}"] * (
            tolerance is not None
        )
        best = f"order by abs({name} - c.{at}), c.{at} desc, c.{payload} desc nulls last limit 1"
        nearest = f"(from {other.name} c where {' and '.join(terms)} {best})"
        if how in ("semi", "anti"):
            return self.made(pipe, f"from {table.name} a where {'not' * (how == 'anti')} exists {nearest}", table.kinds)
        query = f"from {table.name} a {how} join lateral {nearest} on true"
        return self.made(pipe, query, table.kinds | kinds, keys)

    def stage_co_group(self, table):
        keys = self.keys(table)
        sides = [(table, keys), self.partner(table, keys, False), self.partner(table, keys, False)]
        required = [self.chance(0.4) for _ in sides]
        pipe = cd.co_group(
            [side.pipe for side, _ in sides], on=[own for _, own in sides], required=required, nulls_equal=True
        )
        aliases = ", ".join(f"{key} as k{index}" for index, key in enumerate(keys))
        every_key = " union ".join(
            f"select distinct {aliases if own is keys else listed(own)} from {side.name}" for side, own in sides
        )
        joins = (
            f"{'inner' if needed else 'left'} join {side.name} on "
            + " and ".join(f"k{index} is not distinct from {key}" for index, key in enumerate(own))
            for (side, own), needed in zip(sides, required, strict=True)
        )
        kinds = {name: kind for side, _ in sides for name, kind in side.kinds.items()}
        return self.made(pipe, f"select {listed(kinds)} from ({every_key}) {' '.join(joins)}", kinds, keys)

    def stage_membership(self, table):
        name, keep = self.column(table, "int", "text", "list"), self.chance(0.5)
        if not name:
            return None
        kind = table.kinds[name]
        values = self.random.sample(KINDS["text" if kind == "text" else "int"][0], 2)
        among = cd.from_table(pl.DataFrame({"wanted": [*values, *values, None]}))
        if self.chance(0.5):
            among = cd.KeySet(self.fresh("set"))
            self.key_sets[among.name] = values
        if kind == "list":
            pipe, test = table.pipe.batch_query(among, on=pl.col(name)), f"list_has_any({name}, {values})"
        else:
            pipe = (table.pipe.keep if keep else table.pipe.exclude)(name, among=among)
            test = f"{'' if keep else 'not'} coalesce({name} in {tuple(values)}, false)"
        return self.made(pipe, f"from {table.name} where {test}", table.kinds, table.keys)

    def trap(self, query):
        trap = cd.Trap(self.fresh("trap"), max_share=1)
        self.traps[trap.name] = self.db.sql(query).to_arrow_table()
        return trap

    def stage_each(self, table):
        if name := self.column(table, "int"):
            new, trap = self.fresh(), self.trap(f"from {table.name} where {name} = 4")
            pipe = table.pipe.each(repeat_or_fail, args=[name], declares={new: pl.Int64}, trap=trap)
            query = f"select *, unnest(range(coalesce({name}, 0) % 3)) as {new} from {table.name} where {name} is distinct from 4"
            return self.made(pipe, query, table.kinds | {new: "int"}, table.keys)

    def stage_python_filter(self, table):
        name = self.column(table)
        pipe = table.pipe.filter(lambda value: value is not None, args=[name])
        if self.chance(0.5):
            pipe = table.pipe.each_batch(lambda batch: batch.drop_nulls(name))
        return self.made(pipe, f"from {table.name} where {name} is not null", table.kinds, table.keys)

    def stage_expect(self, table):
        condition, text = self.condition(table)
        trap = self.trap(f"from {table.name} where ({text}) is not true")
        return self.made(
            table.pipe.expect(condition, trap=trap), f"from {table.name} where {text}", table.kinds, table.keys
        )

    def stage_buffer(self, table):
        keys, new = self.keys(table), self.fresh()
        sides = [table, *(self.partner(table, keys, True)[0] for _ in range(self.random.randint(0, 2)))]
        rows = " union all ".join(
            f"select {listed(keys)}, {1000**i} as weight from {side.name}" for i, side in enumerate(sides)
        )
        groups = f"select {listed(keys)}, sum(weight)::bigint as {new} from ({rows}) group by all"
        pair = "count(*) filter (where weight = 1) = 2"
        trap = self.trap(f"select {listed(keys)} from ({groups} having {pair})")
        orders = [self.order(side, [self.column(side)])[0] if self.chance(0.5) else None for side in sides]
        pipe = cd.multi_group_by([side.pipe for side in sides], on=keys, sort_by=orders).buffer(
            sizes, {new: int}, trap=trap
        )
        return self.made(
            pipe, f"{groups} having not {pair}", {key: table.kinds[key] for key in keys} | {new: "int"}, keys
        )

    def sink(self, table):
        name, pipe, query = self.fresh("sink"), table.pipe, f"from {table.name}"
        flat = [each for each, kind in table.kinds.items() if kind in FLAT]
        if flat and self.chance(0.3):
            self.ordered[name] = self.random.sample(flat, min(len(flat), 2))
            order, text = self.order(table, self.ordered[name])
            pipe, query = pipe.sort(order), f"{query} order by {text}"
        self.sinks[name], self.expected[name] = pipe, self.db.sql(query).to_arrow_table()

    @property
    def needs_whole_groups(self):
        """Lists do, and so does a window over very many equal values."""
        return any("list(" in step or " range " in step for step in self.steps)

    def flow(self, **options):
        return cd.Flow("drawn", self.sinks, **options)

    def check(self, result):
        for name, expected in self.expected.items():
            found = result.table(name)
            assert found.column_names == expected.column_names
            assert bag(found) == bag(expected), (name, bag(found) - bag(expected), bag(expected) - bag(found))
            if order := self.ordered.get(name):
                assert in_order(found.select(order)) == in_order(expected.select(order))
        for name in self.flow().traps:
            assert bag(result.trap(name).drop_columns(["trap_stage", "trap_error"])) == bag(self.traps[name]), name


@contextmanager
def scaled_down(hold=None, is_large=False, memory_divisor=None, uses_kernels=True):
    """So that a few rows are spilled and split again and again, or are sampled and filtered, as many would be.

    An operator may `hold` so many bytes whatever the settings, or what they allow it divided by `memory_divisor`.
    """
    with ExitStack() as patches:
        if memory_divisor:
            real_hold = Budget.memory_limit
            patches.enter_context(
                mock.patch.object(Budget, "memory_limit", lambda *args: real_hold(*args) // memory_divisor)
            )
        if hold:
            patches.enter_context(mock.patch.object(Budget, "memory_limit", lambda *_: hold))
            patches.enter_context(mock.patch.object(Budget, "batch_bytes", hold // 2))
            patches.enter_context(mock.patch.object(pieces, "_fan_out", lambda *_: 2))
        for module, name in LEAST_SIZES if is_large else ():
            patches.enter_context(mock.patch(f"cascade_dagster.{module}.{name}", 1))
        for module, name in LEAST_SIZES_FOR_KERNELS if is_large and uses_kernels else ():
            patches.enter_context(mock.patch(f"cascade_dagster.{module}.{name}", 1))
        if is_large and hold:
            patches.enter_context(mock.patch("cascade_dagster.physical.builder._MAX_GATHERED_BYTES", hold // 8))
        yield


def compare(seed, folder, runs=1, **settings):
    """Runs one drawn flow with drawn techniques and settings. Gives what the runs did."""
    drawn, draw, seen = Drawn(seed, folder), random.Random(seed), Counter()
    for _ in range(runs):
        options = {"optimize": draw.random() < 0.9, "disable": [each for each in TECHNIQUES if draw.random() < 0.12]}
        chosen = {"partitions": draw.choice([None, 1, 2, 5, 9]), "spill_threshold": draw.choice([None, 4, 9])}
        if draw.random() < 0.3:
            options, chosen = {}, {}
        options["ops"] = "groupings" if seed % 3 == 0 else "outputs"
        chosen |= {"workers": draw.choice([0, 0, 0, 2]), "storage": Path(folder) / "storage"} | settings
        scale = {"hold": draw.choice([None, None, 600, 2000, 6000]), "is_large": draw.random() < 0.6}
        scale["uses_kernels"] = seed % 4 > 0
        if scale["hold"] == 600:  # left to itself, the planner would make partitions that fit
            chosen |= {"partitions": 1, "spill_threshold": None}
        try:
            with scaled_down(**scale), mock.patch.object(pieces, "AroundPivots", wraps=pieces.AroundPivots) as router:
                result = cd.Engine(key_sets=drawn.key_sets, **chosen).run(drawn.flow(**options))
            drawn.check(result)
            assert "__cascade" not in str(result.plan) + result.plan.to_svg() + result.plan.to_dot()
        except Exception as error:
            if scale["hold"] and "in memory at once" in str(error) and drawn.needs_whole_groups:
                seen["refused"] += 1
                continue
            error.add_note("\n".join([f"seed {seed}, {options}, {chosen}, {scale}", *drawn.steps]))
            raise
        metrics = result.metrics
        seen.update(
            shuffled=bool(metrics.shuffles), trapped=bool(metrics.trapped_rows), spilled=bool(metrics.spill_rows)
        )
        seen.update(split=any(key.treatment.startswith("split") for key in metrics.hot_keys))
        seen.update(split_again=any(call.args[-1] > 1 for call in router.call_args_list))
        seen.update(bloom=bool(metrics.bloom_removed_rows))
        seen.update(keys_passed_down=any(tag.role == "keys passed down" for tag in metrics.stages))
        seen.update(by_range=any("in order of" in choice.reason for choice in metrics.choices))
        seen.update(by_bucket=any(choice.chosen == "no shuffle" for choice in metrics.choices))
    return seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    gc.freeze()
    first, total, failed, seen = int(sys.argv[1]), int(sys.argv[2]), [], Counter()
    for each_seed in range(first, first + total):
        faulthandler.dump_traceback_later(600, exit=True)  # a hang is a finding too
        with tempfile.TemporaryDirectory() as scratch:
            try:
                seen.update(compare(each_seed, scratch))
            except Exception:
                failed.append(each_seed)
                traceback.print_exc(limit=-6)
    print(f"{total - len(failed)} of {total} flows agree; runs that {dict(seen)}; failed seeds: {failed}")
    sys.exit(bool(failed))
