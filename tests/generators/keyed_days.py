"""Daily pipelines with keyed stages meet late, repeated, corrected and removed rows, and must give DuckDB's rows.

The events arrive as a file a day, or are exported whole. The users are a file that is replaced, a table in memory or a
database table. A day whose keys are all new must read little more than its own rows.

For a long run, in tests/: python -m generators.keyed_days FIRST_SEED COUNT [OPS], where each seed is a history of
12 days. Some seeds draw `ops="groupings"`, and OPS sets it for all.
"""

import logging
import random
import sqlite3
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from inspect import signature
from pathlib import Path
from unittest import mock

import polars as pl
from oracles.rows import bag, connect

import cascade_dagster as cd
from generators.random_flows import scaled_down

DAYS, ROWS_A_DAY, USERS = 12, 60, 300
c = pl.col


def latest(events):
    """`at` is unique, so no tie is left to chance."""
    query = "from events qualify row_number() over (partition by id order by at_ desc) = 1"
    return events.unique("id", sort_by="at_", keep="last"), query


def sessions(events):
    rows, query = latest(events)
    starts = (c("at_").diff() > 40).fill_null(False).cast(pl.Int64)
    cut = rows.group_by("user", sort_by="at_").with_columns(session=starts.cum_sum())
    gaps = f"select *, coalesce(at_ - lag(at_) over (partition by user order by at_) > 40, false)::int s from ({query})"
    numbered = f"select *, sum(s) over (partition by user order by at_)::bigint as session from ({gaps})"
    summed = f"select user, session, sum(cents)::bigint, count(*) from ({numbered}) group by all"
    return cut.group_by("user", "session").aggregate(total=cd.sum("cents"), n=cd.count()), summed


def medians(events):
    stats = events.group_by("day").aggregate(users=cd.n_unique("id"), middle=cd.median("cents"))
    return stats, "select day, count(distinct id), median(cents) from events group by day"


def medians_by_computed_key(events):
    weekly = events.filter(c("cents") > 3).with_columns(pair=c("day") // 2).group_by("pair", "page")
    query = "select day // 2, page, median(cents) from events where cents > 3 group by all"
    return weekly.aggregate(middle=cd.median("cents")), query


def largest(events):
    ranked = events.group_by("user", sort_by=["cents", "at_"]).with_columns(rank=pl.len() - pl.int_range(pl.len()))
    query = (
        "select user, at_ from events qualify row_number() over (partition by user order by cents desc, at_ desc) < 3"
    )
    return ranked.filter(c("rank") < 3).select("user", "at_"), query


def any_of_ties(events):
    """Whichever user a tie leaves to an id, each id must count once."""
    totals = events.unique("id").group_by("user").aggregate(middle=cd.median("cents"), n=cd.count())
    return totals.aggregate(n=cd.sum("n")), "select count(distinct id) from events"


def joined_back(events):
    middles = events.group_by("user").aggregate(middle=cd.median("cents"))
    shares = middles.join(events.select("user", "at_"), on="user")
    query = "select user, m, at_ from (select user, median(cents) m from events group by user) join events using (user)"
    return shares, query


def self_joined(how):
    """Both sides gain rows every day."""

    def pipeline(events):
        left, right = events.filter(c("cents") < 30).select("id", "at_"), events.filter(c("cents") > 20)
        joined = left.join(right.select("id", "user", "cents"), on="id", how=how)
        sides = "(select id, at_ from events where cents < 30)", "(select id, user, cents from events where cents > 20)"
        return joined, f"from {sides[0]} {how} join {sides[1]} using (id)"

    pipeline.__name__ = f"{how}_join"
    return pipeline


def summed_join(events):
    rows, query = self_joined("inner")(events)
    totals = rows.group_by("user").aggregate(total=cd.sum("cents"))
    return totals, f"select user, sum(cents)::bigint from ({query}) group by user"


def as_of(events):
    carts = events.filter(c("page") == "cart").select("user", "at_", cart="cents")
    joined = events.select("user", "at_").join_asof(carts, on="at_", by="user")
    right = "(select user, at_, cents from events where page = 'cart')"
    return (
        joined,
        f"select l.user, l.at_, r.cents from events l asof left join {right} r on l.user = r.user and l.at_ >= r.at_",
    )


def pivoted(events):
    table = events.group_by("user").pivot("page", cd.max("cents"), values=["home", "cart"])
    cells = "max(cents) filter (page = 'home'), max(cents) filter (page = 'cart')"
    return table, f"select user, {cells} from events group by user"


def checked(events):
    rows, query = latest(events.expect(c("cents") != 7, trap=cd.Trap("bad", max_share=1)))
    return rows, query.replace("from events", "from events where cents <> 7")


def ordered(events):
    rows, query = medians(events)
    return rows.sort("day"), query


def ranked_with_ties(events):
    best = events.filter(c("cents").rank("min", descending=True).over("user") <= 2)
    return best, "from events qualify rank() over (partition by user order by cents desc) <= 2"


def earliest(events):
    numbered = events.group_by("user", sort_by="at_").with_columns(place=pl.int_range(pl.len()))
    query = (
        "from (select *, row_number() over (partition by user order by at_) - 1 as place from events) where place < 3"
    )
    return numbered.filter(c("place") < 3), query


def distinct_counts(events):
    counts = events.group_by("user").aggregate(pages=cd.n_unique("page"), days=cd.n_unique("day"))
    return counts, "select user, count(distinct page), count(distinct day) from events group by user"


def found_pivot(events):
    table = events.filter(c("page").is_not_null()).group_by("user").pivot("page", cd.max("cents"))
    cells = "max(cents) filter (page = 'cart'), max(cents) filter (page = 'home')"
    return table, f"select user, {cells} from events where page is not null group by user"


def window_with_totals(events):
    totals = events.group_by("user").aggregate(total=cd.sum("cents"))
    running = events.select("user", "at_", "cents").group_by("user", sort_by="at_").with_columns(s=c("cents").cum_sum())
    sums = "sum(cents) over (partition by user order by at_)::bigint, sum(cents) over (partition by user)::bigint"
    return running.join(totals, on="user"), f"select user, at_, cents, {sums} from events where user is not null"


def spread_of(user, group):
    cd.counter("rows").add(len(group))
    return max(group.column("cents")) - min(group.column("cents"))


def buffered(events):
    spreads = events.select("user", "cents").group_by("user").buffer(spread_of, {"spread": int}, reuse=True)
    return spreads, "select user, max(cents) - min(cents) from events group by user"


def chained(events):
    rows, query = latest(events)
    middles = rows.checkpoint("latest").group_by("user").aggregate(middle=cd.median("cents"))
    return middles, f"select user, median(cents) from ({query}) group by user"


def totals_of_latest(events):
    rows, query = latest(events)
    totals = rows.group_by("page").aggregate(total=c("cents").sum(), mean=cd.mean("day"))
    return totals, f"select page, sum(cents)::bigint, avg(day) from ({query}) group by page"


def with_users(how, last_stage):
    """The users change a few rows at a time."""

    def pipeline(events, users):
        joined, query = events.join(users, on="user", how=how), f"from events {how} join users using (user)"
        key = "page" if how in ("semi", "anti") else "country"
        if last_stage == "sums":
            totals = joined.group_by("day", key).aggregate(total=cd.sum("cents"), n=cd.count())
            return totals, f"select day, {key}, sum(cents)::bigint, count(*) {query} group by all"
        if last_stage == "extremes":
            return joined.group_by(key).aggregate(last=cd.max("at_")), f"select {key}, max(at_) {query} group by all"
        if last_stage == "medians":
            middles = joined.group_by("day", key).aggregate(middle=cd.median("cents"))
            return middles, f"select day, {key}, median(cents) {query} group by all"
        return joined, query

    pipeline.__name__ = f"{how}_join_with_users_then_{last_stage}"
    return pipeline


def with_users_twice(events, users):
    others = users.select(day=c("user").cast(pl.Int64), second="country")
    totals = events.join(users, on="user").join(others, on="day", how="left").group_by("country", "second")
    joined = "events join users using (user) left join (select user::bigint as day, country s from users) using (day)"
    return totals.aggregate(total=cd.sum("cents")), f"select country, s, sum(cents)::bigint from {joined} group by all"


def medians_beside_users(how):
    """The users' rows come out whether or not they have events. With "merge", they come out beside the medians."""

    def pipeline(events, users):
        middles = events.group_by("user").aggregate(middle=cd.median("cents"))
        query = "select user, median(cents) from events group by user"
        if how == "merge":
            countries = users.select("user", middle=c("country").cast(pl.Float64))
            return cd.merge(middles, countries), f"{query} union all from users"
        return users.join(middles, on="user", how=how), f"from users {how} join ({query}) using (user)"

    pipeline.__name__ = f"medians_beside_users_by_{how}"
    return pipeline


PIPELINES = [latest, sessions, medians, medians_by_computed_key, largest, any_of_ties, joined_back, checked, ordered]
PIPELINES += [pivoted, summed_join, as_of, *map(self_joined, ["inner", "left", "right", "full", "semi", "anti"])]
PIPELINES += [ranked_with_ties, earliest, distinct_counts, found_pivot, window_with_totals, buffered, chained]
PIPELINES += [totals_of_latest, with_users_twice, with_users("left", "medians"), with_users("inner", "extremes")]
PIPELINES += [with_users(how, stage) for how in ("inner", "left", "anti") for stage in ("sums", "rows")]
PIPELINES += map(medians_beside_users, ["left", "full", "anti", "merge"])


def no_table_is_small():
    return mock.patch("cascade_dagster.incremental.cache_choices.SMALL_SIDE_BYTES", 0)


class Days:
    """Ids rise with the days, and so do most users. Keys are numbers or text, and some are null."""

    def __init__(self, seed, parent, pipeline=None, *, users_are=None, is_exported=None):
        self.draw, self.folder = random.Random(seed), Path(parent) / str(seed)
        self.pipeline = pipeline or PIPELINES[seed % len(PIPELINES)]
        self.user_type = self.draw.choice([pl.Int64, pl.Int32, pl.String])
        self.is_csv = self.draw.random() < 0.15
        self.is_exported = self.draw.random() < 0.15 and pipeline is None if is_exported is None else is_exported
        self.has_users = "users" in signature(self.pipeline).parameters
        self.users_are = users_are or self.draw.choice(["a file", "a table", "a database"])
        self.files, self.clock, self.day, self.db = {}, 0, 0, connect()
        self.users = [(user, self.draw.randrange(4)) for user in [*range(USERS), None, 3] if user != 5]
        (self.folder / "events").mkdir(parents=True)
        self.export_users()
        for _ in range(self.draw.randint(4, 9)):
            self.add()

    @property
    def schema(self):
        return dict.fromkeys(["id", "at_", "day", "cents"], pl.Int64) | {"user": self.user_type, "page": pl.String}

    @property
    def events(self):
        return pl.concat(self.files.values())

    @property
    def user_table(self):
        return pl.DataFrame(self.users, {"user": pl.Int64, "country": pl.Int64}, orient="row").cast(
            {"user": self.user_type}
        )

    def path_of(self, day):
        name = "export" if self.is_exported else f"events/{day:03}"
        return self.folder / f"{name}.{'csv' if self.is_csv else 'parquet'}"

    def store(self, day):
        frame = self.events if self.is_exported else self.files[day]
        frame.write_csv(self.path_of(day)) if self.is_csv else frame.write_parquet(self.path_of(day))

    def write(self, day, *, has_strays=True):
        draw, rows = self.draw, []
        for number in range(draw.choice([ROWS_A_DAY] * 6 + [0, 1]) if self.files else ROWS_A_DAY):
            self.clock += draw.randint(1, 9)
            is_late = has_strays and draw.random() < 0.03
            of_day = max(0, day - draw.randint(1, 2)) if is_late else day
            user = 8 * day + number % 8
            if has_strays and draw.random() < 0.1:
                user = draw.choice([None, draw.randrange(8 * self.day + 8), *[max(user - 8, 0)] * 8])
            event = of_day * 100 + draw.randrange(ROWS_A_DAY)
            rows.append((event, self.clock, of_day, draw.randrange(50), user, draw.choice(["home", "cart", None])))
        self.files[day] = pl.DataFrame(rows, self.schema | {"user": pl.Int64}, orient="row").cast(self.schema)
        self.store(day)

    def export_users(self):
        if self.users_are == "a file":
            self.user_table.write_parquet(self.folder / "users.parquet")
        elif self.users_are == "a database":
            with closing(sqlite3.connect(self.folder / "users.db")) as database, database:
                key_type = "text" if self.user_type == pl.String else "integer"
                database.execute(f"create table if not exists users (user {key_type}, country integer)")
                database.execute("delete from users")
                database.executemany("insert into users values (?, ?)", self.user_table.rows())

    def read_users(self):
        if self.users_are == "a file":
            return cd.read_parquet(self.folder / "users.parquet")
        if self.users_are == "a database":
            return cd.read_database("select * from users", f"sqlite:///{self.folder}/users.db")
        return cd.from_table(self.user_table)

    def add(self, *, has_strays=True):
        self.write(self.day, has_strays=has_strays)
        self.day += 1

    def correct(self):
        self.write(self.draw.choice(list(self.files)))

    def mend_a_row(self):
        day = self.draw.choice(list(self.files))
        is_mended = pl.int_range(pl.len()) == self.draw.randrange(ROWS_A_DAY)
        self.files[day] = self.files[day].with_columns(c("cents") + is_mended).reverse()
        self.store(day)

    def remove(self):
        if len(self.files) > 2:
            day = self.draw.choice(list(self.files)[1:] if self.pipeline is found_pivot else list(self.files))
            del self.files[day]
            self.store(day) if self.is_exported else self.path_of(day).unlink()

    def move_users(self):
        """Some move, leave or come twice, and the export may be in another order."""
        draw = self.draw
        for _ in range(draw.choice([0, 1, 1, 3])):
            position = draw.randrange(8 * self.day)
            user, country = self.users[position]
            self.users[position : position + 1] = draw.choice([[(user, draw.randrange(5))], [], [(user, country)] * 2])
        if draw.random() < 0.2:
            self.users.append(self.users.pop(0))
        self.export_users()

    def rest(self):
        pass

    def damage(self):
        kept = self.folder / "storage/_cascade/kept"
        paths = sorted([*kept.rglob("*.arrows"), *kept.rglob("*.staged")])
        number, removes = self.draw.random(), self.draw.random() < 0.5
        for path in paths[int(number * len(paths)) :][:1]:
            path.unlink() if removes else path.write_bytes(bytes(path.stat().st_size))

    def run(self, out=None, ops="outputs", *, plans=True, **settings):
        path = self.path_of(0) if self.is_exported else self.folder / "events"
        events = cd.read_csv(path, self.schema) if self.is_csv else cd.read_parquet(path)
        pipe, query = self.pipeline(events, self.read_users()) if self.has_users else self.pipeline(events)
        flow = cd.Flow("days", {"out": pipe.write_parquet(self.folder / out) if out else pipe}, ops=ops)
        engine = cd.Engine(self.folder / "storage", **settings)
        planned = engine.plan(flow) if plans else None
        result = engine.run(flow)
        self.db.register("events", self.events.to_arrow())
        self.db.register("users", self.user_table.to_arrow())
        assert bag(result) == bag(self.db.sql(query).to_arrow_table()), result.plan
        assert bag(pl.read_parquet(result.path("out")).to_arrow()) == bag(result)
        if self.pipeline is buffered:
            assert result.metrics.counters == {"rows": self.events.height}
        return result, planned

    def most_rows_for_a_day(self):
        """A pipeline reads the events and the users up to twice each."""
        return 2 * ROWS_A_DAY + (2 * len(self.users) if self.has_users else 0)

    def live(self, ops=None):
        draw, seen = self.draw, Counter()
        options = {"out": draw.choice([None, None, None, "out.parquet"]), "workers": draw.choice([0, 0, 2])}
        options["ops"] = "groupings" if draw.random() < 0.15 and self.pipeline is not found_pivot else "outputs"
        if ops and self.pipeline is not found_pivot:
            options["ops"] = ops
        if self.pipeline is buffered:
            options["workers"] = 0
        scale = scaled_down(is_large=True, memory_divisor=draw.choice([None, 2000]))
        skips_index = mock.patch("cascade_dagster.incremental.steps.SMALL_SIDE_BYTES", 0)
        is_scaled, has_no_index = draw.random() < 0.4, draw.random() < 0.3
        is_bounded = not (is_scaled or has_no_index or self.is_exported)
        with ExitStack() as patches:
            if is_scaled:
                patches.enter_context(scale)
            if has_no_index:
                patches.enter_context(skips_index)
            if not is_bounded and draw.random() < 0.5:
                patches.enter_context(no_table_is_small())
            self.run(**options)
            for _ in range(DAYS):
                changes = [self.add] * 5 + [self.correct, self.mend_a_row, self.remove, self.rest, self.damage]
                chosen = draw.sample(changes + [self.move_users] * (6 if self.has_users else 0), draw.choice([1, 1, 2]))
                is_calm = chosen == [self.add] and draw.random() < 0.7
                for change in chosen:
                    self.add(has_strays=False) if is_calm else change()
                result, _ = self.run(**options, plans=draw.random() < 0.25)
                is_bounded = is_bounded and self.damage not in chosen
                if is_calm and is_bounded:
                    assert result.metrics.source_rows <= self.most_rows_for_a_day(), result.plan
                    seen.update(bounded=1)
                seen.update(steps=1, in_part=any(part.is_partial for part in result.metrics.reuse))
        return seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    totals, failed = Counter(), []
    for history_seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                totals += Days(history_seed, scratch).live(*sys.argv[3:])
            except Exception:
                failed.append(history_seed)
                print("seed", history_seed, PIPELINES[history_seed % len(PIPELINES)].__name__, file=sys.stderr)
                traceback.print_exc(limit=-4)
    print(dict(totals), "failed seeds:", failed)
    sys.exit(bool(failed))
