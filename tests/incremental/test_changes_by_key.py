"""A day's run of a window, a median, `unique` or a join does the work of the keys that changed."""

import polars as pl
import pytest
from generators import keyed_days
from generators.keyed_days import ROWS_A_DAY, Days
from oracles.rows import bag, sql

import cascade_dagster as cd


@pytest.mark.parametrize("seed", [1, 5])
def test_histories_give_duckdbs_rows(seed, tmp_path):
    assert Days(seed, tmp_path).live()["in_part"]


@pytest.mark.slow
def test_histories_of_more_pipelines(tmp_path):
    assert all(Days(seed, tmp_path).live()["steps"] for seed in range(100, 100 + len(keyed_days.PIPELINES), 3))


@pytest.mark.parametrize(
    "pipeline", [keyed_days.latest, keyed_days.medians, keyed_days.largest, keyed_days.self_joined("full")]
)
def test_a_day_reads_only_the_files_with_its_keys(pipeline, tmp_path):
    days = Days(7, tmp_path, pipeline)
    while days.day < 13:
        days.add()
    days.run()
    days.add()
    whole = days.events.height
    for change in (days.rest, lambda: days.write(5)):
        change()
        result, planned = days.run()
        assert result.metrics.source_rows < 0.7 * whole
        assert "will be partly reused" in str(planned) and "partly reused" in str(result.plan)
    assert days.run()[0].metrics.source_rows == 0


@pytest.mark.parametrize(("how", "users_are"), [("left", "a file"), ("anti", "a table"), ("merge", "a file")])
def test_rows_of_an_unchanged_table_do_not_come_out_again(how, users_are, tmp_path):
    days = Days(7, tmp_path, keyed_days.medians_beside_users(how), users_are=users_are)
    days.run(workers=0, plans=False)
    days.add(has_strays=False)
    result, _ = days.run(workers=0, plans=False)
    assert result.metrics.source_rows <= ROWS_A_DAY + len(days.users)


def write_day(folder, day, users):
    folder.mkdir(exist_ok=True)
    pl.DataFrame({"user": users, "day": day}).write_parquet(folder / f"{day}.parquet")


@pytest.mark.slow
def test_files_without_a_changed_key_stay_and_small_ones_are_folded(run, tmp_path):
    ranked = cd.read_parquet(tmp_path / "in").group_by("user", sort_by="day").with_columns(n=pl.len())
    names = []
    for day in range(28):
        write_day(tmp_path / "in", day, range(ROWS_A_DAY * day, ROWS_A_DAY * (day + 1)))
        result = run(ranked, workers=0)
        names.append({path.name for path in (tmp_path / "storage/out").glob("*.parquet")})
    assert names[3] < names[4] and len(names[-1]) < 10
    assert sorted(result.table("out")["user"].to_pylist()) == list(range(28 * ROWS_A_DAY))


def test_it_runs_whole_and_says_so_when_most_keys_change(run, tmp_path):
    counted = cd.read_parquet(tmp_path / "in").group_by("user").with_columns(n=pl.len())
    for day in range(3):
        write_day(tmp_path / "in", day, [1, 2, None])
        result = run(counted)
    assert "ran whole: 1 new file (2.parquet), and 100% of its rows have a key that changed" in str(result.plan)
    assert result.table("out")["n"].to_pylist() == [3] * 9


def successor(value):
    return value + 1


def test_a_keyless_join_of_a_cached_result_with_itself_is_not_taken_for_row_wise(run, tmp_path):
    days = cd.read_parquet(tmp_path / "in")
    marked = days.each(successor, ["user"], {"next": int}, reuse=True)
    nearest = marked.join_asof(marked.select(next=pl.col("next") + 3, earlier="user"), on="next")
    counted = days.group_by("user").with_columns(n=pl.len().cast(pl.Int64))
    both = cd.merge(counted.select("user", "n"), nearest.select("user", n="earlier"))
    for day in range(3):
        write_day(tmp_path / "in", day, range(10 * day, 10 * day + 10))
        result = run(both, workers=0)
    expected = [(user, 1) for user in range(30)] + [(user, user - 3 if user >= 3 else None) for user in range(30)]
    assert bag(result) == bag(pl.DataFrame(expected, ["user", "n"], orient="row").to_arrow())


def test_a_lost_fragment_is_made_again_when_its_input_turns_out_unchanged(run, tmp_path):
    medians = cd.read_parquet(tmp_path / "in").group_by("user").aggregate(middle=cd.median("day"))
    marked = medians.aggregate(middle=cd.median("middle")).each(successor, ["middle"], {"next": float}, reuse=True)
    out = marked.each(successor, ["next"], {"last": float})
    for day in range(3):
        write_day(tmp_path / "in", day, [day])
    run(out, workers=0)
    max((tmp_path / "storage/_cascade/kept").rglob("*.arrows"), key=lambda path: path.stat().st_mtime_ns).unlink()
    pl.read_parquet(tmp_path / "in/0.parquet").clear().write_parquet(tmp_path / "in/3.parquet")
    assert run(out, workers=0).table("out")["last"].to_pylist() == [3]


@pytest.mark.slow
def test_an_index_follows_its_region_when_states_are_declined_in_mid_run(run, tmp_path):
    days = cd.read_parquet(tmp_path / "in")
    counted = days.group_by("day", "user").with_columns(n=pl.len())
    out = counted.join(days.filter(pl.col("day") >= 0).group_by("user").aggregate(last=cd.max("day")), on="user")
    for day in range(7):
        write_day(tmp_path / "in", day, pl.int_range(40_000, eager=True).shuffle(seed=day) + 40_000 * day)
        if day >= 4:
            rows = pl.DataFrame(run(out, workers=0).table("out"))
            assert rows.height == 40_000 * (day + 1) and rows["last"].equals(rows["day"]) and set(rows["n"]) == {1}


HOT_KEY_PIPELINES = {
    "median": (
        lambda events: events.group_by("user").aggregate(at_=cd.median("at_")).with_columns(pl.col("at_") * 2),
        "select user, median(at_) * 2 as at_ from events group by user",
    ),
    "window": (
        lambda events: events.group_by("user", sort_by="at_").with_columns(at_=pl.col("at_").cum_sum()),
        "select user, sum(at_) over (partition by user order by at_) as at_ from events",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOT_KEY_PIPELINES)
def test_a_hot_key_among_the_changed_ones_keeps_to_the_budget(name, run, tmp_path):
    def write(day, rows, hot_rows):
        at = pl.int_range(day * 10**7, day * 10**7 + rows)
        user = pl.when(at % 10**7 < hot_rows).then(-1).otherwise(at // 2)
        pl.select(user=user, at_=at).write_parquet(tmp_path / f"in/{day}.parquet")

    (tmp_path / "in").mkdir()
    for day in range(6):
        write(day, 1_500_000, hot_rows=500_000)
    pipeline, query = HOT_KEY_PIPELINES[name]
    pipe = pipeline(cd.read_parquet(tmp_path / "in"))
    run(pipe, memory="256MB")
    write(6, 1_000, hot_rows=10)
    result = run(pipe, memory="256MB")

    assert "partly reused" in str(result.plan)
    assert result.metrics.peak_memory_bytes < 256e6
    checksum = "select count(*), sum(hash(user, at_::bigint))::text from ({})"
    expected = checksum.format(query.replace("events", f"'{tmp_path}/in/*.parquet'"))
    assert sql(checksum.format(f"from '{result.path('out')}/*.parquet'")) == sql(expected)
