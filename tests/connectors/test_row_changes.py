"""Every kind of table takes a day's change, and says how many rows that added, updated and removed."""

import polars as pl
import pytest
from generators.sink_days import KINDS, SinkDays
from kits import table_kit
from oracles.difference_laws import counts, test_a_merge_counts_the_further_copies_of_a_key_as_removed  # noqa: F401
from oracles.rows import bag, table

import cascade_dagster as cd


@pytest.fixture(params=KINDS)
def target(request, tmp_path):
    return getattr(table_kit, request.param)(tmp_path)


def test_a_short_history(tmp_path):
    assert SinkDays(7, tmp_path).live(steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 9, 2])
def test_histories(seed, tmp_path):
    assert SinkDays(seed, tmp_path).live(steps=8)


def test_a_repeated_append_counts_only_what_differs(engine, target):
    def append(keys):
        sink = target.sink(table(k=keys), "append")
        return counts(engine().run(cd.Flow("f", {"out": sink}), partition_key="a"))

    assert append([1, 2]) == (2, None, 0)
    assert append([2, 3, 4]) == (2, None, 1)


@pytest.mark.parametrize("retention_hours", [0, 24])
def test_rows_in_a_bucket_are_counted_however_soon_old_files_go(s3, run, tmp_path, retention_hours):
    for keys in ([1, 2], [2, 3, 4]):
        pl.DataFrame({"k": keys}).write_parquet(tmp_path / "in/rows.parquet", mkdir=True)
        sink = cd.read_parquet(tmp_path / "in").write_parquet("s3://data/out")
        result = run(sink, workers=0, retention_hours=retention_hours)
    assert counts(result) == (2, None, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "most_files"),
    [({"partition_by": "shop"}, 72), ({"bucket_by": ("n", 2)}, 24), ({"partition_by": "day"}, 27)],
)
def test_small_files_are_folded_within_their_partitions(run, tmp_path, options, most_files):
    def run_and_check(days):
        result = run(cd.read_parquet(tmp_path / "in").write_parquet(tmp_path / "out", **options), workers=0)
        assert bag(result) == bag([(shop, day, 1) for day in days for shop in shops])
        assert len(list((tmp_path / "out").rglob("*.parquet"))) <= most_files
        return result

    shops = ["007", "", None]
    for day in range(27):
        pl.DataFrame({"shop": shops, "day": day, "n": 1}).write_parquet(tmp_path / f"in/{day:02}.parquet", mkdir=True)
        result = run_and_check(range(day + 1))
        assert result.metrics.source_rows == 3 and (not day or counts(result) == (3, None, 0))
    (tmp_path / "in/02.parquet").unlink()
    result = run_and_check([day for day in range(27) if day != 2])
    assert (result.metrics.source_rows == 0) == ("day" in options.values())


@pytest.mark.slow
def test_small_files_are_folded_as_they_gather(run, tmp_path):
    (tmp_path / "in").mkdir()
    output = table_kit.Parquet(tmp_path)
    for day in range(36):
        pl.DataFrame({"k": [day] * 3}).write_parquet(tmp_path / f"in/{day:02}.parquet")
        result = run(output.sink(cd.read_parquet(tmp_path / "in")))
        assert result.metrics.source_rows == 3 and len(output.files()) <= 24
        assert not day or counts(result) == (3, None, 0)
    (tmp_path / "in/02.parquet").unlink()
    assert counts(run(output.sink(cd.read_parquet(tmp_path / "in")))) == (0, None, 3)
    assert bag(output.rows()) == bag([(day,) for day in range(36) if day != 2] * 3)
