"""Random SQL queries against DuckDB, over tables with nulls, ties and extreme values.

    python -m generators.random_queries SEED COUNT

Each query has just one right answer: whatever depends on an order is ordered by a unique column too.
"""

import datetime as dt
import itertools
import logging
import random
import re
import sys
import traceback
from collections import Counter
from decimal import Decimal
from functools import lru_cache

import duckdb
import polars as pl
from oracles.sql import Pair, answer, assert_same_rows, assert_same_types

import cascade_dagster as cd

QUERIES_PER_DATABASE = 25
COLUMNS = {
    "k": ("int", pl.Int32, [0, 1, 1, 2, 3, -1], []),
    "n": ("int", pl.Int64, [0, 1, 2, 3, -7, 10], [2**63 - 1, -(2**63), 2**31, 2**53 + 1]),
    "d": ("decimal", pl.Decimal(9, 2), list(map(Decimal, ["0", "1", "2.5", "-0.05"])), [Decimal("9999999.99")]),
    "f": ("double", pl.Float64, [0.0, 0.5, 1.0, -2.5, 3.0], [float("inf"), float("nan"), -float("inf")]),
    "s": ("text", pl.String, ["", "a", "A", "ab", "b%"], ["é語", " a ", "a\nb"]),
    "day": ("date", pl.Date, [dt.date(2020, 1, 31), dt.date(2020, 2, 29), dt.date(2021, 1, 1)], [dt.date(1, 3, 1)]),
    "ok": ("bool", pl.Boolean, [True, False], []),
}
LITERALS = {
    "int": ["0", "1", "2", "(-3)", "null::int"],
    "decimal": ["0.5", "2.50", "(-1.25)"],
    "double": ["0.5::double", "2e0"],
    "text": ["'a'", "''", "'b'", "null::varchar"],
    "date": ["date '2020-02-29'"],
    "bool": ["true", "false", "null::boolean"],
}
FORMS = {
    "int": [
        *("({int} + {int})", "({int} - {int})", "({int} * {int})", "({int} % 3)", "({int} // nullif({int}, 0))"),
        *("abs({int})", "length({text})", "year({date})", "try_cast({decimal} as int)", "try_cast({double} as int)"),
        *("({date} - {date})", "strpos({text}, {text})"),
    ],
    "decimal": ["({decimal} + {int})", "({decimal} - {decimal})", "({decimal} * 1.5)", "round({decimal}, 1)"],
    "double": ["({int} / 4)", "({double} + {double})", "({double} * 2)", "floor({double})", "round({double})"],
    "text": ["({text} || {text})", "upper({text})", "substr({text}, 2)", "concat({text}, {int})", "trim({text})"],
    "date": ["({date} + 30)", "({date} + interval 1 month)::date", "date_trunc('month', {date})::date"],
    "bool": [
        *("({bool} and {bool})", "({bool} or {bool})", "(not {bool})", "({any} is null)", "({text} like 'a%')"),
        *("({any} {sign} {any})", "({any} {sign} {any})", "({int} {sign} {decimal})", "({any} in ({any}, {any}))"),
        *("({any} is distinct from {any})", "({int} not in (1, 2))", "({any} between {any} and {any})"),
    ],
}
CHOICES = ["coalesce({same}, {same})", "case when {bool} then {same} else {same} end", "nullif({same}, {same})"]
CHOICES += ["least({same}, {same})", "greatest({same}, {same})", "case when {bool} then {same} end"]
SIGNS = ["=", "=", "<>", "<", "<=", ">", ">="]
FRAMES = ["unbounded preceding", "2 preceding", "1 preceding", "current row", "1 following", "unbounded following"]
_DATA_ERROR = re.compile("overflow|division by zero|conversion from")


@lru_cache(1)
def database(seed):
    rng = random.Random(seed)

    def table():
        count, nulls, extremes = rng.choice([0, 1, 6, 12, 12, 20, 20]), rng.choice([0, 0.2, 0.4]), rng.choice([0, 0.15])

        def value(usual, extreme):
            return (
                None if rng.random() < nulls else rng.choice(extreme if extreme and rng.random() < extremes else usual)
            )

        drawn = (
            pl.Series(name, [value(*values) for _ in range(count)], dtype)
            for name, (_, dtype, *values) in COLUMNS.items()
        )
        return pl.DataFrame([pl.Series("id", range(count), pl.Int64), *drawn])

    return Pair(t=table(), u=table(), w=table())


class Drawing:
    """A scope is a list of table aliases. Every table, derived ones too, has `id` and all the `COLUMNS`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.aliases = (f"a{number}" for number in itertools.count())
        self.subqueries_left = self.rng.choice([0, 1, 1, 2, 3])

    def pick(self, choices):
        return self.rng.choice(list(choices))

    def sometimes(self, share):
        return self.rng.random() < share

    def takes_subquery(self, share):
        is_taken = self.subqueries_left > 0 and self.sometimes(share)
        self.subqueries_left -= is_taken
        return is_taken

    def column(self, kind, scope):
        return f"{self.pick(scope)}.{self.pick(name for name, column in COLUMNS.items() if column[0] == kind)}"

    def value(self, kind, scope, depth=2, subqueries=False):
        if subqueries and self.takes_subquery(0.4):
            return self.subquery(kind, scope)
        if depth <= 0 or self.sometimes(0.1 if kind == "bool" else 0.45):
            return self.pick(LITERALS[kind]) if self.sometimes(0.15) else self.column(kind, scope)
        kinds = {"same": kind, "any": self.pick(LITERALS)}

        def filled(hole):
            if hole[1] == "sign":
                return self.pick(SIGNS)
            return self.value(kinds.get(hole[1], hole[1]), scope, depth - 1, subqueries)

        return re.sub(r"\{(\w+)\}", filled, self.pick(CHOICES if self.sometimes(0.2) else FORMS[kind]))

    def link(self, left, right):
        kind = self.pick(["int", "int", *LITERALS])
        sign = self.pick(["=", "=", "=", "=", "<", "<>", "is not distinct from"])
        condition = f"({self.value(kind, left, self.pick([0, 0, 1]))} {sign} {self.column(kind, right)})"
        if self.sometimes(0.35):
            return f"{condition} {self.pick(['and', 'and', 'or'])} {self.value('bool', left + right, 1)}"
        return condition

    def subquery(self, kind, outer):
        table, alias = self.table()
        inner = [alias]
        where = self.link(outer, inner) if self.sometimes(0.75) else self.value("bool", inner, 1)
        if self.takes_subquery(0.4):
            where += f" and {self.subquery('bool', outer + inner)}"
        rest = f"from {table} where {where}"
        if kind == "bool":
            compared = self.pick(LITERALS)
            test = self.pick(["in", "not in", f"{self.pick(SIGNS)} any", f"{self.pick(SIGNS)} all"])
            if self.sometimes(0.5):
                return f"({self.pick(['', 'not '])}exists (select 1 {rest}))"
            return f"({self.column(compared, outer)} {test} (select {self.value(compared, inner, 1)} {rest}))"
        if self.sometimes(0.3):
            return f"(select {self.value(kind, inner + outer, 1)} {rest} order by {alias}.id limit 1)"
        return f"(select {self.aggregate(kind, inner)} {rest})"

    def aggregate(self, kind, scope, over=""):
        value = (
            self.column(kind, scope)
            if self.sometimes(0.6)
            else f"coalesce({self.value(kind, scope, 1)}, {self.column(kind, scope)})"
        )
        calls = [f"min({value})", f"max({value})"]
        if kind in ("int", "decimal", "double"):
            calls += [f"sum({value})"] * 2
        if kind == "int":
            calls += [f"count({self.column(self.pick(LITERALS), scope)})", "count(*)"]
            calls += [] if over else [f"count(distinct {value})", f"sum(distinct {value})"]
        only = f" filter (where {self.column('bool', scope)})" if self.sometimes(0.15) else ""
        return self.pick(calls) + only + over

    def window(self, kind, scope):
        partition = f"partition by {self.value(self.pick(LITERALS), scope, 1)}" if self.sometimes(0.6) else ""
        direction = self.pick(["", " desc", " nulls first", " desc nulls first"])
        tied = f"{partition} order by {self.column(self.pick(LITERALS), scope)}{direction}"
        unique = ", ".join([tied, *(f"{alias}.id" for alias in scope)])
        start = self.rng.randrange(len(FRAMES) - 1)
        frame = f"rows between {FRAMES[start]} and {self.pick(FRAMES[max(start, 1) :])}"
        value = self.column(kind, scope)
        calls = [self.aggregate(kind, scope, f" over ({spec})") for spec in (partition, tied, f"{unique} {frame}")]
        calls += [f"{self.pick(['lag', 'lead'])}({value}, {self.pick([1, 2])}) over ({unique})"]
        calls += [
            f"{self.pick(['first', 'last'])}_value({value}{self.pick(['', ' ignore nulls'])}) over ({unique} {frame})"
        ]
        if kind == "int":
            calls += [f"{self.pick(['rank', 'dense_rank'])}() over ({tied})", f"ntile(3) over ({unique})"]
        return self.pick(calls)

    def table(self):
        alias, name = next(self.aliases), self.pick("tuw")
        if not self.takes_subquery(0.15):
            return f"{name} {alias}", alias
        changed = self.pick(COLUMNS)
        value = (self.window if self.sometimes(0.3) else self.value)(COLUMNS[changed][0], [name])
        limit = self.pick(["", "", " order by id desc limit 5", " order by id limit 9 offset 2"])
        return (
            f"(select * replace ({value} as {changed}) from {name} where {self.value('bool', [name], 1)}{limit}) {alias}",
            alias,
        )

    def from_where(self):
        text, alias = self.table()
        scope, conditions = [alias], []
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            table, alias = self.table()
            how = self.pick(["inner", "left", "left", "right", "full", "semi", "anti", "cross"])
            if how == "cross":
                conditions.append(f"({self.link(scope, [alias])})")
            text += f" {how} join {table}" + ("" if how == "cross" else f" on {self.link(scope, [alias])}")
            scope += [] if how in ("semi", "anti") else [alias]
        conditions += (self.value("bool", scope, subqueries=True) for _ in range(self.pick([0, 0, 1, 1])))
        return f"from {text} where {' and '.join(conditions) or 'true'}", scope

    def select(self, kinds):
        rest, scope = self.from_where()
        shape = self.pick(["plain", "plain", "grouped", "window"])
        if shape == "grouped":
            count = self.rng.randrange(len(kinds))
            keys = [f"coalesce({self.column(kind, scope)}, {self.value(kind, scope, 1)})" for kind in kinds[:count]]
            values = [*keys, *(self.aggregate(kind, scope) for kind in kinds[count:])]
            if keys:
                rest += " group by " + self.pick(["{}", "{}", "rollup ({})", "cube ({})"]).format(", ".join(keys))
            rest += f" having {self.aggregate('int', scope)} > 1" if self.sometimes(0.25) else ""
        elif shape == "window":
            values = [self.value(kinds[0], scope, 0), *(self.window(kind, scope) for kind in kinds[1:])]
        else:
            values = [self.value(kind, scope, subqueries=True) for kind in kinds]
        named = ", ".join(f"{value} as c{place}" for place, value in enumerate(values))
        return f"select {'distinct ' if self.sometimes(0.1) else ''}{named} {rest}"

    def query(self):
        """Returns the text, and whether its rows are ordered."""
        kinds = [self.pick(["int", *LITERALS]) for _ in range(self.pick([2, 2, 3]))]
        text = self.select(kinds)
        if self.sometimes(0.15):
            text += f" {self.pick(['union', 'intersect', 'except'])} {self.pick(['', 'all '])}{self.select(kinds)}"
        if not self.sometimes(0.25):
            return text, False
        order = ", ".join(f"c{place} {self.pick(['asc', 'desc', 'nulls first'])}" for place in range(len(kinds)))
        return f"{text} order by {order} {self.pick(['', 'limit 4', 'limit 3 offset 2'])}", True


def compare(seed):
    """Returns how the query ended. An engine may rewrite an overflow away, so such an error in just one is allowed."""
    pair, (query, is_ordered) = database(seed // QUERIES_PER_DATABASE), Drawing(seed).query()
    try:
        theirs = answer(pair.connection, query)
    except duckdb.Error:
        return "DuckDB fails"
    try:
        ours = pair.ours(query)
    except cd.CascadeError as error:
        assert _DATA_ERROR.search(str(error)), f"{query}\n{error}"
        return "only we overflow"
    assert_same_rows(ours, theirs, query, ordered=is_ordered)
    assert_same_types(ours, theirs, query)
    return "same rows" if len(ours) else "both empty"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    first, total, failed, endings = int(sys.argv[1]), int(sys.argv[2]), [], Counter()
    for seed in range(first, first + total):
        try:
            endings[compare(seed)] += 1
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
    print(f"{dict(endings)}; failed seeds: {failed}")
    sys.exit(bool(failed))
