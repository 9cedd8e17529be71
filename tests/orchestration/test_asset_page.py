"""What the asset page says, against counts that are made independently."""

import logging
import re
import threading
import time

import dagster as dg
import numpy as np
import polars as pl
import pytest
from kits.dagster_kit import resources
from oracles.drawings import boxes
from oracles.rows import bag, sql, table

import cascade_dagster as cd

k, v = pl.col("k"), pl.col("v")


def pages(result):
    events = (each.materialization for each in result.get_asset_materialization_events())
    return {each.asset_key.path[-1]: {name: own.value for name, own in each.metadata.items()} for each in events}


def records(entry):
    return [each.data for each in entry.records]


def line_of(pipe):
    return f"test_asset_page.py:{pipe.node.origin.line}"


@pytest.fixture
def shop(tmp_path):
    """Key 7 has two fifths of the orders."""
    random = np.random.default_rng(0)
    keys = np.where(random.random(50_000) < 0.4, 7, random.integers(5000, size=50_000))
    orders = pl.DataFrame({"k": keys, "v": random.integers(100, size=50_000), "unused": 0})
    people = pl.DataFrame({"k": range(5000), "age": random.integers(90, size=5000)})
    for name, rows in (("orders", orders), ("people", people)):
        rows.write_parquet(tmp_path / f"{name}.parquet")
    pipes = (cd.read_parquet(tmp_path / f"{name}.parquet") for name in ("orders", "people"))
    return *pipes, lambda query: sql(query, orders=orders, people=people).to_pylist()[0]["n"]


def test_the_page_tells_what_the_planner_did_and_counts_each_stages_rows(materialize, shop):
    orders, people, count = shop
    totals = orders.group_by("k").aggregate(total=cd.sum("v"))
    joined = totals.join(people, on="k", strategy="cogroup")
    old = joined.filter(pl.col("age") > 60)
    assets = cd.flow_assets(cd.Flow("shop", {"old": old}))
    page = pages(materialize(assets, settings={"partitions": 4}))["old"]
    assert f"The filter at {line_of(old)} moved before the join at {line_of(joined)}." in page["planner"]
    assert (
        f"The aggregate at {line_of(totals)} and the join at {line_of(joined)} share one shuffle, on k"
        in page["planner"]
    )
    assert "reads 2 of its 3 columns" in page["planner"]
    rows = count("select count(*) n from people where age > 60 and k in (select k from orders)")
    expected = {
        "aggregate": count("select count(distinct k) n from orders"),
        "filter": count("select count(*) n from people where age > 60"),
        "join": rows,
        "old": rows,
    }
    drawn = {box.kind: box.text for box in boxes(page["plan_drawing"])}
    assert all(f" {rows:,} rows" in drawn[name] for name, rows in expected.items()) and line_of(old) in drawn["filter"]
    assert sum("the slowest" in box.text for box in boxes(page["plan_drawing"])) == 1
    hot = count("select count(*) n from orders where k = 7")
    assert [(each["key"], each["rows"], each["treatment"]) for each in records(page["hot_keys"])] == [
        ("7", hot, "absorbed by partial aggregation")
    ]
    first, slowest, skew, _ = page["summary"].splitlines()
    assert first.startswith(f"{rows:,} rows in ") and "55,000 source rows" in first and page["source_rows"] == 55_000
    assert "test_asset_page.py:" in slowest and "the hot key 7 of k had 40%" in skew and "No spill" in skew
    stages = [each["stage"].split(" (")[0] for each in records(page["stages"])]
    assert (
        stages.index("aggregate: partial")
        < stages.index("filter")
        < stages.index("aggregate")
        < stages.index("old: write")
    )
    described = {each.name: each.description for each in page["dagster/column_schema"].columns}
    assert described["total"] == f"Made by `aggregate ({line_of(totals)})` from `orders.parquet.v`"
    assert described["age"] == "From `people.parquet.age`"

    again = pages(materialize(assets, settings={"partitions": 4}))["old"]
    assert all(box.is_dimmed for box in boxes(again["plan_drawing"])) and "100% of the work" in again["summary"]
    assert "stages" not in again and again["hot_keys"] == page["hot_keys"] and again["skew_ratio"] == page["skew_ratio"]


def test_a_plan_claims_nothing_that_did_not_happen(run):
    rows = table(k=[1, 2], v=[3, 4])
    plan = str(run(rows.select("k", "v").filter(k > 1).group_by("k").aggregate(n=cd.sum("v")), partitions=2).plan)
    assert not re.search("moved|MultiGroupBy|share", plan)


def test_key_set_figures(materialize, shop, tmp_path):
    orders, people, count = shop
    (tmp_path / "blocked.txt").write_text("1\n2\n3\n")
    wanted = people.filter(pl.col("age") > 80).select("k")
    sinks = {
        "allowed": orders.exclude("k", among=cd.KeySet("blocked")),
        "either": orders.batch_query(wanted, on=pl.concat_list("k", "v")),
    }
    found = pages(
        materialize(
            cd.flow_assets(cd.Flow("sets", sinks)), settings={"key_sets": {"blocked": tmp_path / "blocked.txt"}}
        )
    )
    assert found["allowed"]["key_set_removed_rows"] == count("select count(*) n from orders where k in (1, 2, 3)")
    old = "(select k from people where age > 80)"
    assert found["either"]["key_set_removed_rows"] == count(
        f"select count(*) n from orders where not (k in {old} or v in {old})"
    )
    assert found["allowed"]["key_set_loads"] == found["either"]["key_set_loads"] == 1 and "__cascade" not in str(found)


def test_shuffle_spill_and_bloom_figures(materialize, shop):
    orders, people, count = shop
    sinks = {
        "sizes": orders.group_by("k").buffer(lambda key, group: len(list(group)), {"n": int}),
        "young": orders.join(people.filter(pl.col("age") < 3, k != 7), on="k", strategy="bloom"),
    }
    flow = cd.Flow("figures", sinks, disable=["filter_early"])
    found = pages(materialize(cd.flow_assets(flow), settings={"partitions": 1, "spill_threshold": 1000}))
    sizes, young, hot = found["sizes"], found["young"], count("select count(*) n from orders where k = 7")
    assert (sizes["shuffles"], sizes["skew_ratio"], records(sizes["hot_keys"])[0]["rows"]) == (1, 1, hot)
    assert sizes["shuffle_mib"] == pytest.approx(50_000 * 20 / 2**20, rel=0.1)
    assert sizes["spill_mib"] == pytest.approx(hot * 20 / 2**20, rel=0.1) and f"{hot:,} spilled" in str(
        boxes(sizes["plan_drawing"])
    )
    unmatched = count("select count(*) n from orders where k not in (select k from people where age < 3 and k <> 7)")
    assert young["bloom_removed_rows"] + young["bloom_false_positives"] == unmatched


def test_a_traps_page_counts_its_rows_by_stage_and_error(materialize):
    def risky(v):
        return {1: 1}[v] if v % 10 == 0 else 1 // (v % 25)

    rows = table(v=range(1000)).expect(v < 990, trap="bad").each(risky, declares={"w": int}, trap="bad").named("risky")
    page = pages(materialize(cd.flow_assets(cd.Flow("f", {"out": rows}))))["bad"]
    assert [(row["stage"], row["error"], row["rows"]) for row in records(page["errors"])] == [
        ("risky", "KeyError", 99),
        ("risky", "ZeroDivisionError", 20),
        ("expect", 'expected [(col("v")) < (990)]', 10),
    ]
    assert page["summary"].startswith("129 rows failed in 2 stages") and page["trap_share"] == round(119 / 990, 4)
    assert not {"seconds", "skew_ratio", "stages", "plan"} & page.keys()


@pytest.mark.parametrize("ops", ["outputs", "groupings"])
@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.slow
def test_a_failed_expectation_counts_all_its_rows_and_its_check_tests_the_data(instance, tmp_path, ops, is_last):
    (tmp_path / "in").mkdir()

    def write(bad_every):
        for part in range(3):
            rows = pl.select(k=pl.int_range(300_000) + 300_000 * part).with_columns(v=k % bad_every)
            rows.write_parquet(tmp_path / f"in/{part}.parquet")

    def check(selection):
        job = dg.define_asset_job("job", selection)
        definitions = dg.Definitions([assets], jobs=[job], resources=resources(tmp_path / "storage"))
        result = definitions.resolve_job_def("job").execute_in_process(instance=instance, raise_on_error=False)
        (found,) = (each for each in result.get_asset_check_evaluations() if each.check_name == "expect_k_v")
        return found.passed, found.metadata["failed_rows"].value, len(result.get_asset_materialization_events())

    tested = cd.read_parquet(tmp_path / "in").expect((v > 0) | (k == 0))
    out = tested if is_last else tested.unique("k").group_by("v").aggregate(n=cd.count()).limit(1)
    assets, alone = cd.flow_assets(cd.Flow("f", {"out": out}, ops=ops)), dg.AssetSelection.all_asset_checks()
    write(10**6)
    assert check(dg.AssetSelection.all()) == (True, 0, 1)
    write(5)
    assert check(dg.AssetSelection.all()) == check(alone) == (False, 179_999, 0)
    write(10**6)
    assert check(alone) == (True, 0, 0)


def test_a_bad_setting_is_refused_before_any_op_runs(materialize):
    with pytest.raises(cd.CascadeError, match="memory must be a size"):
        cd.CascadeResource(memory="lots")
    config = {"resources": {"cascade": {"config": {"partitions": 0}}}}
    result = materialize(cd.flow_assets(cd.Flow("f", {"out": table(k=[1])})), run_config=config, raise_on_error=False)
    assert not [each for each in result.all_events if each.is_step_start]
    (error,) = (each.event_specific_data.error for each in result.all_events if each.is_resource_init_failure)
    assert "partitions must be a whole number" in error.message and ".py" not in error.message


def test_an_op_for_each_grouping(materialize, shop, tmp_path):
    orders, people, count = shop
    totals = orders.group_by("k").aggregate(total=cd.sum("v"), other=cd.max("unused")).join(people, on="k")
    by_age = totals.group_by("age").aggregate(total=cd.sum("total"))
    best = by_age.sort(cd.desc("total")).named("ranking").filter(pl.col("age") > 60)
    result = materialize(cd.flow_assets(cd.Flow("shop", {"best": best}, ops="groupings")), settings={"partitions": 3})
    steps = ["shop.aggregate_and_join_on_k", "shop.aggregate_by_age", "shop.ranking"]
    assert [each.step_key for each in result.get_step_success_events()] == steps
    handed = [each.step_output_data.metadata for each in result.all_events if each.is_successful_output][:2]
    rows = count("select count(*) n from people where age > 60 and k in (select k from orders)")
    assert handed[0]["summary"].value.startswith(f"{rows:,} rows") and "reads 2 of its 3" in handed[0]["planner"].value
    assert all({"skew_ratio", "spill_mib"} <= each.keys() and each["shuffles"].value == 1 for each in handed)
    found = pl.read_parquet(tmp_path / "storage/best")
    assert found["total"].sum() == count("select sum(v) n from orders join people using (k) where age > 60")


@pytest.mark.slow
def test_rows_that_were_handed_over_for_other_code_do_not_serve(instance, tmp_path):
    (tmp_path / "edited.py").write_text(f"""
import dagster as dg, polars as pl, cascade_dagster as cd
def job(least, divisor, factor):
    kept = cd.from_table({{"k": [1, 2, 3]}}).with_columns(pl.col("k") * factor).unique("k").sort("k").filter(pl.col("k") > least)
    flow = cd.Flow("f", {{"out": kept.filter(lambda k: 1 / divisor)}}, ops="groupings")
    cascade = cd.CascadeResource(storage={str(tmp_path / "storage")!r}, workers=0)
    resources = {{"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}}
    jobs, executor = [dg.define_asset_job("job")], dg.in_process_executor
    return dg.Definitions([cd.flow_assets(flow)], jobs=jobs, resources=resources, executor=executor).resolve_job_def("job")
""")

    def attempt(least, divisor, after=None, factor=1):
        job = dg.build_reconstructable_job("edited", "job", (least, divisor, factor), None, str(tmp_path))
        options = after and dg.ReexecutionOptions.from_failure(after.run_id, instance)
        return dg.execute_job(job, instance, reexecution_options=options)

    failed = attempt(2, 0)
    for edited in (attempt(1, 1, failed), attempt(2, 1, failed, factor=5)):
        assert "run the whole flow again" in str(edited.get_step_failure_events()[0].event_specific_data.error)
    assert [each.step_key for each in attempt(2, 1, failed).get_step_success_events()] == ["f.sort_by_k"]
    assert bag(pl.read_parquet(tmp_path / "storage/out").to_arrow()) == bag([(3,)])


def test_a_subset_runs_only_the_groupings_that_it_needs(materialize):
    rows = table(k=[1, 1], v=[2, 3]).unique(["k", "v"])
    sinks = {name: rows.group_by(name).aggregate(n=cd.count()).sort("n") for name in "kv"}
    result = materialize(cd.flow_assets(cd.Flow("f", sinks, ops="groupings")), selection=["v"])
    assert [each.step_key for each in result.get_step_success_events()][:2] == ["f.unique_by_k_v", "f.aggregate_by_v"]
    assert {name: page["dagster/row_count"] for name, page in pages(result).items()} == {"v": 2}


def test_progress_names_the_slow_stage_and_the_time_left(engine, caplog, monkeypatch):
    monkeypatch.setattr("cascade_dagster.reporting.progress._LOG_EVERY_SECONDS", 0.5)
    slow = table(k=range(100)).filter(lambda k: time.sleep(0.04))
    with caplog.at_level(logging.INFO):
        engine().run(cd.Flow("f", {"out": slow}))
    pattern = (
        rf"stage 1 .*: \d\d of about 100 rows in .*, about .* left, most time goes to the filter at {line_of(slow)}"
    )
    assert re.search(pattern, caplog.text)


def test_an_op_says_that_it_waits_for_its_turn(materialize, instance, tmp_path):
    def waits():
        return any(
            "waiting for its turn" in each.user_message
            for run in instance.get_runs()
            for each in instance.all_logs(run.run_id)
        )

    def hold(k):
        second.start()
        deadline = time.monotonic() + 60
        while not waits() and time.monotonic() < deadline:
            time.sleep(0.05)

    second = threading.Thread(target=materialize, args=[cd.flow_assets(cd.Flow("second", {"b": table(k=[1])}))])
    materialize(
        cd.flow_assets(cd.Flow("first", {"a": table(k=[1]).filter(hold)}, disable=["reuse"])), settings={"workers": 0}
    )
    second.join()
    assert waits()


def test_checks_judge_every_op_and_by_themselves_run_nothing(instance, tmp_path):
    calls = []
    rows = table(k=[1] * 50 + [2], v=range(51)).each(lambda v: calls.append(v) or 1 // v, "v", {"w": int}, trap="bad")
    sizes = rows.group_by("k").buffer(lambda key, group: len(group), {"n": int}).unique("n")
    days = dg.StaticPartitionsDefinition(["a", "b"])
    flow = cd.Flow("f", {"out": sizes}, ops="groupings")
    assets = cd.flow_assets(flow, partitions_def=days, thresholds=cd.Thresholds(spill_mib=0))
    jobs = [dg.define_asset_job("all"), dg.define_asset_job("checks", dg.AssetSelection.all_asset_checks())]
    settings = resources(tmp_path / "storage", workers=0, spill_threshold=10)
    for job in ("all", "checks"):
        definition = dg.Definitions([assets], jobs=jobs, resources=settings).resolve_job_def(job)
        result = definition.execute_in_process(instance=instance, tags={"dagster/partition": "a"})
        passed = {each.check_name: each.passed for each in result.get_asset_check_evaluations()}
        assert passed == {"skew": True, "spill": False, "trap_share": False} and len(calls) == 51
    assert not result.get_asset_materialization_events()
