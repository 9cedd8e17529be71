"""Random flows meet random histories. After every step, a run must give DuckDB's rows for the files as they are then.

For a long run: python tests/reruns.py FIRST_SEED COUNT, where each seed is a history of 20 steps.
"""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

import polars as pl
from oracle import bag, connect
from random_flows import scaled_down

import cascade_dagster as cd

STEPS = 20
COLUMNS = {"facts": ("k", "v", "t"), "more": ("k", "v", "t"), "names": ("k", "name")}
TRAP = cd.Trap("bad", max_share=1)


def strike():
    """The environment is no part of a function's code, so a fault can come and go without changing it."""
    fault, _, after = os.environ.get("FAULT", "").partition(" ")
    if fault and int(after) <= 0:
        os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else sys.exit()
    if fault:
        os.environ["FAULT"] = f"{fault} {int(after) - 1}"


def scaler(factor):
    def scale(v):
        strike()
        cd.counter("calls").add()
        if v == 13:
            raise ValueError("unlucky")
        return (v or 0) * factor

    return scale


def summer(factor):
    def total(key, *groups):
        strike()
        cd.counter("rows").add(sum(map(len, groups)))
        if len(groups[0]) == 3:
            raise ValueError("three")
        return factor * sum(v or 0 for v in groups[0].column("v")), len(groups[-1]), key or 0

    return total


class Built:
    """One flow, and its SQL. The same `seed` gives the same shape, whatever `edits` are."""

    def __init__(self, seed, folder, edits):
        self.draw, self.folder, self.edits = random.Random(seed), folder, edits
        self.trapped, self.counted, self.sinks, self.sql = [], [], {}, {}
        rows = self.read("facts")
        for _ in range(self.draw.randint(0, 4)):
            rows = self.draw.choice([getattr(self, name) for name in dir(self) if name.startswith("stage_")])(*rows)
            if self.draw.random() < 0.15:
                self.sink(*self.stage_filter(*rows))
        self.sink(*rows)

    def sink(self, pipe, sql):
        name, options = (
            f"out{len(self.sinks)}",
            self.draw.choice([{}, {}, {}, {"mode": "append"}, {"partition_by": "t"}]),
        )
        path = self.folder / self.draw.choice([name, name, f"{name}.parquet"])
        self.sinks[name], self.sql[name] = pipe.write_parquet(path, **options), (sql, path, options)

    def read(self, table):
        table = {"facts": "more", "more": "facts"}.get(table, table) if self.edits["rewired"] else table
        path, types = self.folder / table, dict.fromkeys(COLUMNS[table], pl.Int64)
        return cd.read_csv(path, schema=types) if is_text(self.folder, table) else cd.read_parquet(
            path
        ), f"from {table}"

    def marked(self):
        return self.draw.choice([True, True, self.edits["label"], False])

    def stage_filter(self, pipe, sql):
        least = cd.param("least", pl.Int64) if self.draw.random() < 0.5 else self.edits["least"]
        return pipe.filter(pl.col("v") >= least), f"from ({sql}) where v >= {self.edits['least']}"

    def stage_compute(self, pipe, sql):
        step = self.edits["step"]
        return pipe.with_columns(pl.col("v") + step), f"select k, v + {step} as v, t from ({sql})"

    def stage_merge(self, pipe, sql):
        more, theirs = self.read("more")
        return cd.merge(pipe, more), f"from ({sql}) union all {theirs}"

    def stage_join(self, pipe, sql):
        how, (names, theirs) = self.draw.choice(["inner", "left", "right", "full", "semi", "anti"]), self.read("names")
        if self.draw.random() < 0.4:
            names, theirs = (
                names.group_by("k").aggregate(name=cd.max("name")),
                "select k, max(name) as name from names group by k",
            )
        joined = pipe.join(names, on="k", how=how, strategy=self.draw.choice(["auto", "auto", "cogroup"]))
        if how in ("semi", "anti"):
            return joined, f"from ({sql}) {how} join ({theirs}) using (k)"
        query = f"select k, v, coalesce(name, t) as t from ({sql}) {how} join ({theirs}) using (k)"
        return joined.select("k", "v", t=pl.coalesce("name", "t")), query

    def stage_key_set(self, pipe, sql):
        return pipe.exclude(
            "k", among=cd.KeySet("blocked")
        ), f"from ({sql}) where k is null or k not in {self.edits['blocked']}"

    def stage_expect(self, pipe, sql):
        self.trapped.append(f"select k from ({sql}) where (v < 25) is not true")
        return pipe.expect(pl.col("v") < 25, trap=TRAP), f"from ({sql}) where v < 25"

    def stage_each(self, pipe, sql):
        self.trapped.append(f"select k from ({sql}) where v = 13")
        self.counted.append(f"select 'calls', count(*) from ({sql})")
        scaled = pipe.each(
            scaler(self.edits["factor"]), ["v"], {"v": int}, output="replace", trap=TRAP, reuse=self.marked()
        )
        return (
            scaled,
            f"select k, coalesce(v, 0) * {self.edits['factor']} as v, t from ({sql}) where v is distinct from 13",
        )

    def stage_buffer(self, pipe, sql):
        both = f"select k, v, 1 as own from ({sql}) union all select k, null, 0 from names"
        groups = f"select k, coalesce(sum(v), 0) as v, sum(own) as own, sum(1 - own) as t from ({both}) group by k"
        self.trapped.append(f"select k from ({groups}) where own = 3")
        self.counted.append(f"select 'rows', count(*) from ({both})")
        grouped, declares = cd.multi_group_by([pipe, self.read("names")[0]], on="k"), {"v": int, "t": int, "key": int}
        made = grouped.buffer(summer(self.edits["factor"]), declares, trap=TRAP, reuse=self.marked())
        query = f"select k, (v * {self.edits['factor']})::bigint as v, t::bigint as t from ({groups}) where own <> 3"
        return made.drop("key"), query

    def stage_aggregate(self, pipe, sql):
        choices = [(cd.min("v"), "min(v)"), (cd.max("t"), "max(t)"), (cd.sum("v"), "sum(v)"), (cd.count(), "count(*)")]
        choices += [(cd.n_unique("t"), "count(distinct t)"), (cd.last("v"), "last(v order by v nulls first)")]
        (v, v_sql), (t, t_sql) = self.draw.sample(choices, 2)
        query = f"select k, ({v_sql})::bigint as v, ({t_sql})::bigint as t from ({sql}) group by k"
        return pipe.group_by("k", sort_by="v").aggregate(v=v, t=t), query

    def stage_unique(self, pipe, sql):
        query = f"from ({sql}) qualify row_number() over (partition by k order by v nulls first, t nulls first) = 1"
        return pipe.unique("k", sort_by=["v", "t"]), query

    def stage_checkpoint(self, pipe, sql):
        return pipe.checkpoint(f"checkpoint{self.draw.randrange(10**9)}"), sql


def is_text(folder, table):
    return random.Random(f"{folder.name} {table}").random() < 0.25


def run(seed, folder, edits, **options):
    built = Built(seed, folder, edits)
    flow = cd.Flow("drawn", built.sinks, ops="groupings" if seed % 5 == 0 else "outputs")
    settings = {"key_sets": {"blocked": edits["blocked"]}, "reuse_limit": edits["limit"], "workers": edits["workers"]}
    params = {"least": edits["least"]} if "least" in flow.params else {}
    with scaled_down(is_large=seed % 2):
        return built, cd.Engine(folder / "storage", **settings).run(flow, params=params, **options)


class History:
    def __init__(self, seed, parent):
        self.seed, self.folder, self.draw, self.numbers = seed, Path(parent) / str(seed), random.Random(-seed), count()
        self.edits = {"least": 2, "step": 1, "factor": 2, "label": "a", "blocked": (0, 1), "limit": "1GB", "workers": 0}
        self.edits["rewired"] = False
        self.tables, self.appended, self.seen = {table: {} for table in COLUMNS}, {}, Counter()
        for table in COLUMNS:
            (self.folder / table).mkdir(parents=True)
            for _ in range(self.draw.randint(1, 4)):
                self.add(table)

    def write(self, table, path, rows):
        values = {
            "k": [*range(self.draw.choice([3, 12])), None],
            "v": [*range(10, 30), None],
            "t": range(3),
            "name": range(3),
        }
        frame = pl.DataFrame({name: self.draw.choices(values[name], k=rows) for name in COLUMNS[table]}).cast(pl.Int64)
        frame.write_csv(path) if is_text(self.folder, table) else frame.write_parquet(path, compression="uncompressed")
        self.tables[table][path] = frame

    def table(self):
        return self.draw.choice(["facts", "facts", "facts", "more", "names"])

    def add(self, table=None):
        table = table or self.table()
        rows = self.draw.choice([1, 4] if table == "names" else [0, 3, 40, 40])
        self.write(table, self.folder / table / f"{next(self.numbers)}.data", rows)

    def remove(self):
        if len(files := self.tables[self.table()]) > 1:
            (path := self.draw.choice(list(files))).unlink()
            del files[path]

    def rewrite(self):
        """With its old time and, where a few tries can manage that, its old size."""
        path = self.draw.choice(list(self.tables[table := self.table()]))
        before = path.stat()
        for _ in range(30):
            self.write(table, path, self.tables[table][path].height)
            if path.stat().st_size == before.st_size:
                break
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def edit(self):
        choices = {"least": [2, 15], "step": [1, 2], "factor": [1, 2], "label": "ab", "blocked": [(0, 1), (1, 2)]}
        choices |= {"limit": ["1GB", "1GB", "20kB"], "workers": [0] * 9 + [2], "rewired": [True, True, False]}
        name = self.draw.choice(list(choices))
        self.edits[name] = self.draw.choice(choices[name])

    def damage(self):
        kept = [
            path
            for path in self.folder.glob("storage/_cascade/kept/*/**/*")
            if path.is_file() and "staged" not in path.name
        ]
        for path in self.draw.sample(kept, min(len(kept), 2)):
            data = bytearray(path.read_bytes())
            data[self.draw.randrange(len(data))] ^= 1
            self.draw.choice([path.unlink, lambda: path.write_bytes(data), lambda: path.write_bytes(data[:9])])()  # noqa: B023

    def fail(self):
        """A run that dies in one of its functions, if it calls them often enough."""
        self.add()
        after, edits = self.draw.choice([0, 5, 45, 100]), self.edits | {"workers": 0}
        if self.draw.random() < 0.15:
            command = [sys.executable, __file__, "--run", repr((self.seed, str(self.folder), edits))]
            has_ended = (
                subprocess.run(command, env=os.environ | {"FAULT": f"kill {after}"}, check=False).returncode == 0
            )
        else:
            os.environ["FAULT"], has_ended = f"exit {after}", False
            try:
                has_ended = bool(run(self.seed, self.folder, edits))
            except cd.CascadeError as error:
                assert "sys.exit" in str(error)
            finally:
                del os.environ["FAULT"]
        if has_ended:
            self.check(Built(self.seed, self.folder, edits), None)
        return {"resume": self.draw.random() < 0.7}

    def check(self, built, result):
        db = connect()
        for table, files in self.tables.items():
            db.register(table, pl.concat(files.values()).to_arrow())
        for name, (sql, path, options) in built.sql.items():
            expected = bag(db.sql(sql).to_arrow_table())
            if options.get("mode") == "append":
                expected = self.appended[name] = self.appended.get(name, Counter()) + expected
            found = pl.scan_parquet(path, hive_partitioning=bool(options.get("partition_by")) and bool(expected))
            found = (
                found.select(pl.col("k", "v", "t").cast(pl.Int64)).collect().to_arrow()
                if expected
                else found.collect().to_arrow()
            )
            assert bag(found) == expected, (name, bag(found) - expected, expected - bag(found))
        if result and built.trapped:
            assert bag(result.trap("bad").select(["k"])) == bag(
                db.sql(" union all ".join(built.trapped)).to_arrow_table()
            )
        if result:
            counted = sum((Counter(dict(db.sql(sql).fetchall())) for sql in built.counted), Counter())
            assert +result.metrics.counters == counted

    def live(self):
        kinds = [self.add] * 4 + [self.remove, self.rewrite, self.edit] * 2 + [self.damage, self.fail, dict]
        for step in range(STEPS):
            kind = self.draw.choice(kinds) if step else dict
            try:
                built, result = run(self.seed, self.folder, self.edits, **kind() or {})
                self.check(built, result)
            except Exception as error:
                error.add_note(f"seed {self.seed}, step {step}: {kind.__name__}, {self.edits}")
                raise
            metrics = result.metrics
            partly = any(each.seconds and each.why for each in metrics.reuse)
            self.seen.update(steps=1, whole=not metrics.tasks, partly=partly, resumed=bool(metrics.resumed_tasks))
        return self.seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1] == "--run":
        import ast

        its_seed, its_folder, its_edits = ast.literal_eval(sys.argv[2])
        run(its_seed, Path(its_folder), its_edits)
        sys.exit()
    seen, failed = Counter(), []
    for each_seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                seen.update(History(each_seed, scratch).live())
            except Exception:
                failed.append(each_seed)
                traceback.print_exc(limit=-5)
    print(f"{dict(seen)}; failed seeds: {failed}")
    sys.exit(bool(failed))
