"""Daily pipelines replace a table, and merge into another, through days of late, corrected and removed rows.

Rivals write to the replaced table, commits fail, and a lake source is compacted and vacuumed. After each run the table
must have DuckDB's rows, and the run's counts must be those of the rows that the table's own library gave before and
after. An ordinary day must read and write only a few days' rows.

For a long run, in tests/: python -m generators.sink_days FIRST_SEED COUNT
"""

import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from generators.sink_histories import fail_at_commit  # isort: skip  (it sets the environment first)

import polars as pl
import pytest
from kits import table_kit
from oracles.rows import bag, sql

import cascade_dagster as cd

KINDS = ("Parquet", "Delta", "Iceberg", "Sqlite")
ROWS_A_DAY, FIRST_DAYS = 40, 2
SCHEMA = {"id": pl.Int64, "at_": pl.Int64, "day": pl.Int64, "price": pl.Float64, "note": pl.String}
c = pl.col


def row_by_row(events):
    """It has no key, and many equal rows."""
    return events.filter(c("id") % 7 != 0).select(
        "day", "price", "note"
    ), "select day, price, note from events where id % 7 <> 0"


def latest(events):
    query = "from events qualify row_number() over (partition by id order by at_ desc) = 1"
    marked = events.group_by("id").with_columns(last=c("at_").max())
    return marked.filter(c("at_") == c("last")).drop("last"), query


def medians(events):
    stats = events.group_by("day", "note").aggregate(middle=cd.median("id"), ids=cd.n_unique("id"))
    return stats, "select day, note, median(id), count(distinct id) from events group by all"


def running_totals(events):
    totals = events.group_by("id", sort_by="at_").with_columns(total=c("day").cum_sum())
    return totals, "select *, sum(day) over (partition by id order by at_)::bigint from events"


PIPELINES = (row_by_row, latest, medians, running_totals)


class SinkDays:
    """`target` takes the place of the seed's own kind of table, and is then not merged into."""

    def __init__(self, seed, folder, target=None):
        self.draw, self.folder = random.Random(seed), Path(folder)
        self.kind = "Sqlite" if target else KINDS[seed % len(KINDS)]
        self.pipeline = PIPELINES[seed // len(KINDS) % len(PIPELINES)]
        self.target = target or self.table(self.kind, "replaced")
        self.merged = None if target else self.table(self.kind, "merged")
        self.merged_rows = {}
        source_kind = self.draw.choice([None, None, "Delta", "Iceberg"])
        self.source = source_kind and self.table(source_kind, "source")
        is_lake = self.kind in ("Delta", "Iceberg")
        self.options = {"partition_by": "day"} if is_lake and self.draw.random() < 0.3 else {}
        self.engine = cd.Engine(self.folder / "storage", workers=0)
        self.days, self.day, self.clock = {}, 0, 0
        self.is_compacted = False
        (self.folder / "events").mkdir()

    def table(self, kind, name):
        (self.folder / name).mkdir()
        return getattr(table_kit, kind)(self.folder / name)

    def drawn_rows(self, day):
        draw, rows = self.draw, []
        prices = [None, 0.1, 0.1 + 0.2, 1e300, 2.0] + ([] if self.kind == "Sqlite" else [float("nan")])
        for _ in range(ROWS_A_DAY):
            self.clock += 1
            of_day = max(0, day - 1) if draw.random() < 0.05 else day
            event = of_day * 100 + draw.randrange(ROWS_A_DAY)
            rows.append((event, self.clock, of_day, draw.choice(prices), draw.choice(["a", "A", "", None])))
        return pl.DataFrame(rows, SCHEMA, orient="row")

    def add(self):
        self.days[self.day] = rows = self.drawn_rows(self.day)
        if self.source:
            self.source.append(rows.to_arrow())
        else:
            rows.write_parquet(self.folder / f"events/{self.day:03}.parquet")
        self.day += 1

    def correct(self):
        day = self.draw.choice(list(self.days))
        self.put(day, pl.concat([self.days[day][3:], self.drawn_rows(day)[:2]]))

    def remove(self):
        day = self.draw.choice(list(self.days))
        self.put(day, self.days[day][:1])

    def put(self, day, rows):
        if self.source:
            self.source.delete(f"at_ in ({', '.join(map(str, self.days[day]['at_']))})")
            self.source.append(rows.to_arrow())
        else:
            rows.write_parquet(self.folder / f"events/{day:03}.parquet")
        self.days[day] = rows

    def rest(self):
        if self.source:
            self.source.compact()
            self.is_compacted = True

    def add_around_compaction(self):
        self.add()
        self.rest()
        self.add()

    def rival(self):
        """Leaves the number of rows as it is, where the table allows that."""
        day = self.draw.choice(list(self.days))
        if self.kind == "Sqlite":
            self.target.run(
                self.draw.choice([f"update t set note = 'rival' where day = {day}", "delete from t where note = 'a'"])
            )
        elif self.kind == "Parquet":
            rows = cd.from_table(pl.DataFrame(self.target.rows())[:2])
            self.engine.run(cd.Flow("rival", {"rival": self.target.sink(rows, "append")}))
        elif self.draw.random() < 0.3:
            self.target.compact()
        else:
            rows = self.target.rows()
            self.target.delete(f"day = {day}")
            self.target.append(rows[:3])

    def flow(self):
        pipe, _ = self.pipeline(self.source.read() if self.source else cd.read_parquet(self.folder / "events"))
        return cd.Flow("days", {"out": self.target.sink(pipe, **self.options)})

    def failed_run(self):
        self.add()
        with ExitStack() as patches, pytest.raises(cd.CascadeError, match="a drawn failure"):
            fail_at_commit(0, self.draw.random() < 0.5, patches)
            self.engine.run(self.flow())

    def run(self, days_changed):
        """With `days_changed`, the run's reads and writes are held to a bound."""
        before, marks = bag(self.target.rows()), self.target.marks()
        result = self.engine.run(self.flow())
        _, query = self.pipeline(cd.from_table(pl.DataFrame(schema=SCHEMA)))
        after = bag(self.target.rows())
        assert after == bag(sql(query, events=pl.concat(self.days.values()).to_arrow())), result.plan
        added, removed = (after - before).total(), (before - after).total()
        assert result.changes, result.plan
        changes = result.changes["out"]
        assert (changes.rows_added, changes.rows_removed, changes.rows_updated) == (added, removed, None), changes
        written = self.target.rows_written_since(marks)
        if self.kind == "Sqlite" and (after & before).total() > before.total() / 10:
            assert written == added
        if days_changed is not None:
            # A compacted file has all the days in one row group, which is read for the keys of late rows.
            if not (self.is_compacted and days_changed and self.pipeline is not row_by_row):
                assert result.metrics.source_rows <= 6 * ROWS_A_DAY * days_changed, result.plan
            assert written <= 4 * ROWS_A_DAY * days_changed, result.plan

    def merge(self):
        """Some keys are new, and some come with the values that they have."""
        draw, model = self.draw, self.merged_rows
        keys = draw.sample([None, *range(12)], draw.choice([0, 1, 6]))
        rows = [(key, draw.choice([model.get(key), None, 0.1, 0.1 + 0.2]), draw.random() < 0.2) for key in keys]
        rows = rows if model else [(0, 1.0, False), (99, 1.0, False)]
        added = sum(key not in model for key, _, is_gone in rows if not is_gone)
        updated = sum(model.get(key, price) != price for key, price, is_gone in rows if not is_gone)
        removed = sum(key in model for key, _, is_gone in rows if is_gone)
        marks = self.merged.marks() if model else None
        for key, price, is_gone in rows:
            model.pop(key, None) if is_gone else model.update({key: price})
        pipe = cd.from_table(pl.DataFrame(rows, {"k": pl.Int64, "price": pl.Float64, "gone": pl.Boolean}, orient="row"))
        result = self.engine.run(cd.Flow("merge", {"out": self.merged.sink(pipe, "merge", on="k", delete=c("gone"))}))
        changes = result.changes["out"]
        assert (changes.rows_added, changes.rows_updated, changes.rows_removed) == (added, updated, removed)
        assert bag(self.merged.rows()) == bag([(key, price, False) for key, price in model.items()])
        if not (added or updated or removed):
            assert not self.merged.rows_written_since(marks)

    def live(self, steps=14):
        for _ in range(FIRST_DAYS):
            self.add()
        self.engine.run(self.flow())
        is_settled = True  # After a whole run, the days share their files.
        for _ in range(steps):
            disturbances = [self.correct, self.remove, self.rival, self.rival, self.failed_run]
            change = self.draw.choice(
                [self.add] * 6 + [self.rest, self.rest, self.add_around_compaction] + disturbances
            )
            day = self.day
            change()
            if change == self.rest and self.source and self.draw.random() < 0.5:
                self.source.vacuum()
            is_settled &= change not in disturbances
            self.run(self.day - day if is_settled or change == self.rest else None)
            if self.merged:
                self.merge()
        return Counter(steps=steps)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    totals, failed = Counter(), []
    for history_seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                totals += SinkDays(history_seed, scratch).live()
            except Exception:
                failed.append(history_seed)
                traceback.print_exc(limit=-4)
    print(dict(totals), "failed seeds:", failed)
    sys.exit(bool(failed))
