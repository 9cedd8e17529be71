"""A table that is replaced, a query and a corrected file pass on only the rows that differ."""

import asyncio

import polars as pl
import pytest
from generators import keyed_days
from generators.keyed_days import ROWS_A_DAY, Days, no_table_is_small, with_users
from oracles.rows import bag, sql

import cascade_dagster as cd


def files_in(folder):
    return {path.name for path in folder.glob("*.parquet")}


def run(days):
    return days.run(workers=0, plans=False)[0]


@pytest.mark.parametrize(
    ("users_are", "how", "last_stage"),
    [("a file", "inner", "rows"), ("a table", "left", "sums"), ("a database", "inner", "extremes")],
)
def test_a_changed_user_costs_the_rows_of_that_user(users_are, how, last_stage, tmp_path):
    days = Days(7, tmp_path, with_users(how, last_stage), users_are=users_are)
    while days.day < 12:
        days.add(has_strays=False)
    run(days)
    written = files_in(days.folder / "storage/out")

    days.users.reverse()
    days.export_users()
    assert run(days).metrics.source_rows == len(days.users)
    assert files_in(days.folder / "storage/out") == written

    days.users = [(user, 9 if user == 8 * 10 else country) for user, country in days.users]
    days.export_users()
    days.add(has_strays=False)
    result = run(days)
    assert "partly reused" in str(result.plan)
    if last_stage != "sums":  # Those are updated by subtraction, which scans the old files for the user.
        assert result.metrics.source_rows <= len(days.users) + 2 * ROWS_A_DAY
    if last_stage == "rows":
        assert len(written - files_in(days.folder / "storage/out")) == 1


def test_a_group_that_loses_its_last_row_goes(run, tmp_path):
    (tmp_path / "sales").mkdir()
    for day in range(2):
        pl.DataFrame({"shop": [1, 2], "cents": [None, day]}).write_parquet(tmp_path / f"sales/{day}.parquet")
    sales = cd.read_parquet(tmp_path / "sales").join(cd.read_parquet(tmp_path / "shops.parquet"), on="shop")
    totals = sales.group_by("town").aggregate(total=cd.sum("cents"), mean=cd.mean("cents"))
    for towns, expected in [("ab", [("a", None, None), ("b", 1, 0.5)]), ("cc", [("c", 1, 0.5)])]:
        pl.DataFrame({"shop": [1, 2], "town": list(towns)}).write_parquet(tmp_path / "shops.parquet")
        assert bag(run(totals, workers=0)) == bag(expected)


@pytest.mark.parametrize("is_exported", [False, True])
def test_one_mended_row_changes_one_key(is_exported, tmp_path):
    days = Days(7, tmp_path, keyed_days.buffered, is_exported=is_exported)
    run(days)
    days.files[0] = days.files[0].with_columns(pl.col("cents") + (pl.int_range(pl.len()) == 0)).reverse()
    days.store(0)
    assert "the right side fits: 1 row" in str(run(days).plan)


@pytest.mark.parametrize(
    ("old", "new"),
    [(0.0, -0.0), ([0.0], [-0.0]), (None, float("nan")), (None, 0), (None, 3188347919), (None, ""), (None, [])],
)
def test_values_that_only_look_equal_are_a_change(old, new, run, tmp_path):
    (tmp_path / "facts").mkdir()
    pl.DataFrame({"k": [1]}).write_parquet(tmp_path / "facts/0.parquet")
    values = pl.Series([old, new])
    for value in (values[:1], values[1:]):
        table = pl.DataFrame({"k": [1], "value": value})
        result = run(cd.read_parquet(tmp_path / "facts").join(cd.from_table(table), on="k"), workers=0)
    assert repr(result.table("out")["value"].to_pylist()) == repr([new])


def test_rows_that_come_out_as_they_were_stay_in_their_files(run, tmp_path):
    (tmp_path / "in").mkdir()
    visits = cd.read_parquet(tmp_path / "in").group_by("user", sort_by="day").with_columns(n=pl.col("day").cum_count())
    names = []
    for day, users in enumerate([range(100), range(100, 200), [0, 1], [150, None]]):
        pl.DataFrame({"user": users, "day": day}).write_parquet(tmp_path / f"in/{day}.parquet")
        if day:
            result = run(visits, workers=0)
            names.append(files_in(tmp_path / "storage/out"))
    assert names[0] < names[1] < names[2]
    query = f"select *, count(*) over (partition by user order by day) from '{tmp_path}/in/*.parquet'"
    assert bag(result) == bag(sql(query))


@pytest.mark.parametrize("pipeline", [keyed_days.latest, keyed_days.earliest, keyed_days.ranked_with_ties])
def test_the_best_rows_of_each_key_need_no_old_file(pipeline, tmp_path):
    days = Days(7, tmp_path, pipeline)
    run(days)
    days.add()
    assert run(days).metrics.source_rows == days.files[days.day - 1].height


def test_two_large_tables_that_both_grow_are_joined_by_their_new_files(tmp_path):
    days = Days(7, tmp_path, keyed_days.summed_join)
    with no_table_is_small():
        run(days)
        days.add()
        assert [note.origin.kind for note in run(days).metrics.reuse if note.is_partial] == ["aggregate"]
        days.correct()
        run(days)


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", [keyed_days.summed_join, keyed_days.self_joined("inner")])
def test_what_a_growing_join_adds_each_day_is_folded(pipeline, tmp_path, monkeypatch):
    for limit in ("MAX_FRAGMENTS_OF_STATES", "MAX_SMALL_FRAGMENTS"):
        monkeypatch.setattr(f"cascade_dagster.incremental.updates.by_patch.{limit}", 3)
    days = Days(7, tmp_path, pipeline)
    with no_table_is_small():
        for _ in range(8):
            days.add()
            run(days)
    assert len(files_in(days.folder / "storage/out")) < 7
    assert len(list((days.folder / "storage/_cascade/kept").rglob("*.arrows"))) < 7


def test_a_large_table_is_copied_once_it_has_been_replaced(tmp_path):
    days = Days(7, tmp_path, with_users("left", "rows"), users_are="a file")
    while days.day < 12:
        days.add(has_strays=False)
    with no_table_is_small():
        for country in (7, 8, 9):
            days.users[0] = (0, country)
            days.export_users()
            result = run(days)
    assert result.metrics.source_rows <= len(days.users) + 2 * ROWS_A_DAY


def test_null_keys_that_a_join_drops_fetch_no_old_file(run, tmp_path):
    def add(day):
        for table in ("orders", "items"):
            (tmp_path / table).mkdir(exist_ok=True)
            pl.DataFrame({"order": [day, None], table: day}).write_parquet(tmp_path / f"{table}/{day}.parquet")

    joined = cd.read_parquet(tmp_path / "orders").join(cd.read_parquet(tmp_path / "items"), on="order")
    for days in (range(4), [4]):
        list(map(add, days))
        result = run(joined, workers=0)
    assert result.metrics.source_rows == 4 and bag(result) == bag([(day, day, day) for day in range(5)])


@pytest.mark.parametrize("how", ["left", "full"])
def test_null_keys_that_a_join_keeps_are_added_without_the_old_ones(how, run, tmp_path):
    def write(day, orders):
        for table in ("orders", "items"):
            (tmp_path / table).mkdir(exist_ok=True)
            rows = pl.DataFrame({"id": pl.Series(orders, dtype=pl.Int64), table: day})
            rows.write_parquet(tmp_path / f"{table}/{day}.parquet")

    def rows_read():
        orders, items = (cd.read_parquet(tmp_path / table) for table in ("orders", "items"))
        result = run(orders.join(items, on="id", how=how), workers=0)
        query = f"from '{tmp_path}/orders/*.parquet' a {how} join '{tmp_path}/items/*.parquet' b using (id)"
        assert bag(result) == bag(sql(query))
        return result.metrics.source_rows

    for day in range(8):
        write(day, [*range(10 * day, 10 * day + 9), None])
    rows_read()
    for day, orders in [(8, [80, None]), (9, [None, None])]:
        write(day, orders)
        assert rows_read() <= 8
    write(3, [30, None, None])
    rows_read()


@pytest.mark.parametrize("users_are", ["a table", "a database"])
def test_a_flow_without_files_keeps_the_rows_of_unchanged_keys(users_are, run, tmp_path):
    days = Days(7, tmp_path, users_are=users_are)
    with no_table_is_small():
        for country in (7, 8, 9):
            days.users[0] = (0, country)
            days.export_users()
            result = run(days.read_users().group_by("user").aggregate(middle=cd.median("country")), workers=0)
    assert "partly reused" in str(result.plan)
    assert bag(result) == bag(sql("select user, median(country) from t group by user", t=days.user_table.to_arrow()))


async def slow_size(user, group):
    size = len(group)
    await asyncio.sleep(0.001 * (user % 3))
    cd.counter("rows").add(size)
    return size


def test_calls_that_run_at_once_go_by_key_and_keep_their_counts(run, tmp_path):
    (tmp_path / "in").mkdir()
    sizes = cd.read_parquet(tmp_path / "in").group_by("user").buffer(slow_size, {"n": int}, reuse=True, concurrency=4)
    for day, users in enumerate([[0, 1, 1, 2, 2, 2], [3, 4, 4], [4, 5]]):
        pl.DataFrame({"user": users}).write_parquet(tmp_path / f"in/{day}.parquet")
        result = run(sizes, workers=0)
    assert (result.metrics.counters, result.metrics.source_rows) == ({"rows": 11}, 5)
    assert bag(result) == bag([(0, 1), (1, 2), (2, 3), (3, 1), (4, 3), (5, 1)])


def test_an_export_is_compared_only_while_most_of_its_rows_stay(run, tmp_path):
    sizes = cd.read_parquet(tmp_path / "export.parquet").group_by("user").with_columns(n=pl.len())
    went_by_key = []
    for first_user in (0, 1, 2, 500, 501, 1000, 1500, *range(1501, 1519)):
        pl.DataFrame({"user": range(first_user, first_user + 100)}).write_parquet(tmp_path / "export.parquet")
        result = run(sizes, workers=0)
        assert bag(result) == bag([(user, 1) for user in range(first_user, first_user + 100)])
        went_by_key.append("key index: cache" in str(result.plan))
    assert went_by_key == [False, *[True] * 6, *[False] * 14, *[True] * 4]


def test_a_large_export_is_compared_in_full_only_if_a_sample_finds_few_changes(run, tmp_path):
    user = pl.int_range(250_000)
    (tmp_path / "events").mkdir()
    for day in range(2):
        pl.select(user=user, day=day).write_parquet(tmp_path / f"events/{day}.parquet")
    events, users = cd.read_parquet(tmp_path / "events"), cd.read_parquet(tmp_path / "users.parquet")
    counts = events.join(users, on="user").group_by("day", "country").aggregate(n=cd.count())
    query = f"""select day, country, count(*) from '{tmp_path}/events/*.parquet' join '{tmp_path}/users.parquet'
        using ("user") group by all"""
    ran_whole = []
    for seed, moved in enumerate((0, 100, 150_000, 150_100)):
        export = pl.select(user=user, country=user % 7 + (user < moved)).sample(fraction=1, shuffle=True, seed=seed)
        export.write_parquet(tmp_path / "users.parquet")
        result = run(counts)
        assert bag(result) == bag(sql(query))
        ran_whole.append("too much of" in str(result.plan))
    assert ran_whole == [False, False, True, False]


def test_a_folder_that_is_the_smaller_side_of_a_join_keeps_its_files_apart(run, tmp_path):
    def write(day, cents):
        pl.select(user=pl.int_range(8_000) * 9 + day, cents=cents).write_parquet(tmp_path / f"events/{day}.parquet")

    (tmp_path / "events").mkdir()
    for day in range(4):
        write(day, 1)
    pl.select(user=pl.int_range(400_000), country=pl.int_range(400_000) % 7).write_parquet(tmp_path / "users.parquet")
    joined = cd.read_parquet(tmp_path / "events").join(cd.read_parquet(tmp_path / "users.parquet"), on="user")
    run(joined)
    write(2, 5)
    result = run(joined)
    query = f"""select "user", cents, country
        from '{tmp_path}/events/*.parquet' join '{tmp_path}/users.parquet' using ("user")"""
    assert bag(result) == bag(sql(query))
    assert result.metrics.source_rows == 8_000
