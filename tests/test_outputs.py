import datetime as dt
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from oracle import bag, in_order, sql, table

import cascade_dagster as cd


@pytest.fixture
def write(engine, tmp_path):
    def write_rows(values, mode="replace", partition_key=None, **settings):
        flow = cd.Flow("f", {"out": table(x=values).write_parquet(tmp_path / "out", mode)})
        return engine(**settings).run(flow, partition_key=partition_key)

    return write_rows


def stored(path):
    return sorted(pl.read_parquet(path)["x"])


def test_other_readers_take_an_output_for_plain_parquet(write, tmp_path):
    write([1, 2])
    for found in (pq.read_table(tmp_path / "out"), sql(f"from '{tmp_path}/out/*.parquet'")):
        assert bag(found) == bag([(1,), (2,)])


def test_modes(write, tmp_path):
    first = write([1], "keep")
    with pytest.raises(cd.CascadeError, match="mode='keep'"):
        write([2], "keep")
    assert bag(write([3], "append")) == bag([(1,), (3,)])
    with pytest.raises(cd.CascadeError, match="schema"):
        write(["a"], "append")
    assert stored(tmp_path / "out") == [1, 3]
    write([4])
    assert (stored(tmp_path / "out"), in_order(first)) == ([4], [(1,)])


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_partition_key_touches_only_its_own_rows(write, tmp_path, mode):
    for key, values in (("a", [1]), ("b", [2]), ("a", [3])):
        assert in_order(write(values, mode, key)) == [(values[0],)]
    assert stored(tmp_path / "out") == [2, 3]


@pytest.mark.parametrize("format", ["parquet", "csv", "ndjson"])
def test_partition_folders_hold_any_value_and_stay_inside(run, tmp_path, format):
    values = ["../../up", "a/b=c", "", None, "__HIVE_DEFAULT_PARTITION__", "007", ".", "é %41"]
    rows = table(k=values, x=range(8), day=[dt.date(2020, 1, 2)] * 8)
    written = run(getattr(rows, f"write_{format}")(tmp_path / "parts", partition_by=["k", "day"]))
    again = getattr(cd, f"read_{format}")(tmp_path / "parts", *([] if format == "parquet" else [{"x": int}]))
    assert bag(written) == bag(run(again)) == bag(run(rows))
    assert {len(path.relative_to(written.path("out")).parts) for path in Path(written.path("out")).rglob("part-*")} == {
        3
    }
    assert bag(run(getattr(rows.limit(0), f"write_{format}")(tmp_path / "parts", partition_by="k"))) == bag([])


def test_partition_folders_pass_between_us_and_duckdb(run, tmp_path):
    rows = pl.DataFrame({"x": [1, 2, 3], "code": ["007", "a b", None], "year": [2020, 2021, 2021]})
    sql(f"copy rows to '{tmp_path}/theirs' (format parquet, partition_by (code, year)); select 1", rows=rows)
    result = run(cd.read_parquet(tmp_path / "theirs").write_parquet(tmp_path / "ours", partition_by=["code", "year"]))
    assert bag(result) == bag(sql(f"select x, code, year from '{tmp_path}/ours/**/*.parquet'")) == bag(rows.to_arrow())
    assert bag(run(cd.read_parquet(tmp_path / "ours/*/year=2021/*.parquet").select("x"))) == bag([(2,), (3,)])


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_folder_with_other_files_is_refused_and_left_alone(write, engine, tmp_path, ours_first):
    write([1]) if ours_first else (tmp_path / "out").mkdir()
    (tmp_path / "out/mine.txt").write_text("mine")
    with pytest.raises(cd.CascadeError, match=r"mine\.txt.*did not write"):
        write([2])
    engine().vacuum()
    assert (tmp_path / "out/mine.txt").read_text() == "mine"


def test_outputs_cannot_overlap(engine, write, tmp_path):
    rows = table(x=[1])
    with pytest.raises(cd.CascadeError, match="both be stored"):
        engine().run(cd.Flow("f", {"a": rows.write_parquet(tmp_path / "p"), "b": rows.write_csv(tmp_path / "p/q")}))
    write([1])
    with pytest.raises(cd.CascadeError, match="inside another output"):
        engine().run(cd.Flow("f", {"a": rows.write_parquet(tmp_path / "out/inner")}))


def test_a_lost_file_of_an_output_is_noticed(write, run, tmp_path):
    write([1])
    write([2], "append")
    next((tmp_path / "out").iterdir()).unlink()
    with pytest.raises(cd.CascadeError, match="missing from a stored output"):
        run(cd.read_parquet(tmp_path / "out"))


def test_racing_writers_do_not_mix_and_readers_see_one_version_or_an_error(engine, tmp_path):
    path, stop = tmp_path / "out", threading.Event()

    def replace_with(value):
        rows = cd.merge(*(table(x=[value]) for _ in range(5)))
        engine().run(cd.Flow("f", {"out": rows.write_parquet(path)}))

    def watch():
        seen = []
        while not stop.is_set():
            seen.append(pq.read_table(path.resolve())["x"].to_pylist())  # never fails
            # Naming the column makes it an error if every file that pyarrow listed has gone.
            with suppress(OSError, ValueError):
                seen.append(pq.read_table(path, columns=["x"])["x"].to_pylist())
        return seen

    replace_with(0)
    with ThreadPoolExecutor(4) as pool:
        watching = pool.submit(watch)
        try:
            list(pool.map(replace_with, range(1, 40)))
        finally:
            stop.set()
        seen = watching.result()
    assert seen and all(rows == [rows[0]] * 5 for rows in seen), seen


@pytest.mark.parametrize("partition_by", [(), "k"])
@pytest.mark.parametrize(("mode", "keys"), [("replace", [None] * 3), ("append", [None] * 3), ("replace", "abb")])
def test_names_listed_before_a_commit_lead_to_one_whole_version_or_to_nothing(
    engine, tmp_path, partition_by, mode, keys
):
    path, versions = tmp_path / "out", []
    for value, key in enumerate(keys):
        listed = list(path.glob("**/*.parquet"))
        sink = table(k=[1, 2], x=[value] * 2).write_parquet(path, mode, partition_by=partition_by)
        engine().run(cd.Flow("f", {"out": sink}), partition_key=key)
        versions.append(stored(path))
    still_there = [file for file in listed if file.exists()]
    assert len(listed) > 0
    if mode == "append" and not partition_by:
        assert stored(still_there) == versions[-2]
    else:  # or a reader could take one folder from before the commit, and another from after it
        assert still_there == []


def test_racing_appends_all_arrive(write, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: write([value], "append"), range(20)))
    assert stored(tmp_path / "out") == list(range(20))


def test_a_run_finishes_on_the_version_that_it_began_with(engine, write, run, tmp_path):
    engine().run(cd.Flow("f", {"out": cd.merge(table(x=[1]), table(x=[2])).write_parquet(tmp_path / "out")}))
    meddling = cd.read_parquet(tmp_path / "out").filter(lambda x: write([9]) is not None)
    assert bag(run(meddling, workers=0)) == bag([(1,), (2,)])


def test_a_source_that_changes_during_a_run_is_detected(run, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("x\n1\n")
    with pytest.raises(cd.CascadeError, match=r"in\.csv was changed"):
        run(cd.read_csv(path).filter(lambda x: path.write_text("x\n1\n2\n")), workers=0)


def test_superseded_versions_go_after_their_retention(write, tmp_path):
    old = write([1])
    write([2])
    assert os.path.exists(old.path("out"))
    os.utime(Path(old.path("out")).parent / "retired", (0, 0))
    write([3])
    assert not os.path.exists(Path(old.path("out")).parent)
    assert len(list((tmp_path / ".out.versions").glob("2*"))) == 2


def test_vacuum_leaves_no_trace_of_erased_keys(engine, tmp_path):
    def traces():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        return [
            p
            for p in files
            if b"erase-me" in (str(pl.read_parquet(p).rows()).encode() if p.suffix == ".parquet" else p.read_bytes())
        ]

    place = tmp_path / "elsewhere/users"
    engine().run(cd.Flow("f", {"users": table(id=["erase-me", "stay"]).write_parquet(place)}))
    erased = cd.read_parquet(place).exclude("id", among=cd.KeySet("gone")).unique()
    engine(key_sets={"gone": ["erase-me"]}, partitions=2).run(
        cd.Flow("f", {"users": erased.write_parquet(place)}, optimize=False)
    )
    assert len(traces()) == 2
    engine().vacuum()
    assert (traces(), pl.read_parquet(place).rows()) == ([], [("stay",)])


def test_scratch_is_private_and_removed(run, tmp_path):
    scratch, modes = tmp_path / "storage/_cascade/scratch", set()

    def look(key, group):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in scratch.glob("run-*"))

    run(table(k=[1]).group_by("k").buffer(look, {"x": int}), partitions=2, workers=0)
    assert (modes, list(scratch.glob("run-*"))) == ({0o700}, [])


def test_a_stored_sample_of_format_version_1_opens(engine, tmp_path):
    from format_v1_sample import ROWS, TOKENS

    shutil.copytree(Path(__file__).with_name("format_v1"), tmp_path / "sample", symlinks=True)
    sample = cd.read_parquet(tmp_path / "sample/orders")
    flow = cd.Flow("f", {"out": sample.each(repr, "note", {"note": str}, output="replace")})
    assert bag(engine(tokens=TOKENS).run(flow)) == bag([(*row[:-1], repr(row[-1])) for row in ROWS])
    grouped = cd.Flow("f", {"out": sample.group_by("id").aggregate(n=cd.count())})
    assert engine(partitions=3).run(grouped).metrics.shuffles == 0
    more = cd.Flow(
        "f",
        {"out": sample.write_parquet(tmp_path / "sample/orders", "append", partition_by="day", bucket_by=("id", 2))},
    )
    assert engine(tokens=TOKENS).run(more).table("out").num_rows == 2 * len(ROWS)


def test_a_later_format_is_refused(write, run, tmp_path):
    manifest = Path(write([1]).path("out")).parent / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(cd.CascadeError, match="format version 99"):
        run(cd.read_parquet(tmp_path / "out"))


def test_partitions_are_not_mixed_with_rows_that_belong_to_none(write):
    write([1])
    with pytest.raises(cd.CascadeError, match=r"'out' \(sink\).*belong to no partition"):
        write([2], partition_key="a")


def test_an_empty_partition_stays_written(write):
    write(pl.Series([], dtype=pl.Int64), "keep", "a")
    write([2], "keep", "b")
    with pytest.raises(cd.CascadeError, match="already written"):
        write([1], "keep", "a")
