"""The examples, run as users run them, against DuckDB."""

import importlib
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from oracles.rows import bag, sql

import cascade_dagster as cd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def command(home, *words):
    """Runs one of the environment's programs in the project, with the examples' files under `home`."""
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    environment = {"CASCADE_EXAMPLES": str(home), "DAGSTER_HOME": str(home), "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(words, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    done = command(folder, "dagster", "job", "execute", "-f", "definitions.py", "-j", "demo")
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.fixture
def example(home, monkeypatch):
    monkeypatch.setenv("CASCADE_EXAMPLES", str(home))
    for name in [name for name in sys.modules if name.partition(".")[0] in ("assets", "definitions")]:
        monkeypatch.delitem(sys.modules, name)
    return importlib.import_module


def stored(home, name):
    return pl.read_parquet(home / "out" / name).to_arrow()


def flights_answers(home):
    tables = ", ".join(
        f"{name} as (from read_csv('{home}/data/flights/{name}.csv', nullstr = 'NA'))"
        for name in ("flights", "planes", "airlines")
    )
    fleets = """select name, manufacturer, count(*), count(distinct tailnum), sum(distance), avg(arr_delay), max(seats)
        from flights left join planes using (tailnum) join airlines using (carrier) group by all"""
    gaps = """select tailnum, model, gap from planes full join (select tailnum, max(gap) as gap from (
        select tailnum, departs - lag(departs) over (partition by tailnum order by departs) as gap from (
        select tailnum, epoch(time_hour) + 60 * minute as departs from flights where tailnum is not null))
        group by all) using (tailnum)"""
    return {"fleets": bag(sql(f"with {tables} {fleets}")), "idle_gaps": bag(sql(f"with {tables} {gaps}"))}


def in_seconds(table):
    return bag(pl.from_arrow(table).with_columns(pl.col(pl.Duration).dt.total_seconds()).to_arrow())


@pytest.mark.parametrize("partitions", [1, 7, 129])
def test_flights(home, example, engine, partitions):
    result = engine(partitions=partitions).run(example("assets.flights").flow)
    assert sum(result.table("fleets")["flights"].to_pylist()) == 336_776
    for name, expected in flights_answers(home).items():
        assert in_seconds(result.table(name)) == in_seconds(stored(home, name)) == expected


def test_the_spill_demo_spills(home, example, instance):
    result = example("definitions").defs.resolve_job_def("spill_demo").execute_in_process(instance=instance)
    assert [each.passed for each in result.get_asset_check_evaluations() if each.check_name == "spill"] == [False]
    assert in_seconds(stored(home, "idle_gaps")) == flights_answers(home)["idle_gaps"]


def test_social(home):
    data = home / "data/social"
    people, friends = f"'{data}/people.parquet'", f"'{data}/friends.parquet'"
    counts = f"select id, count(*) as n from {friends} where id not in (from read_csv('{data}/blocked.txt', header = false)) group by id"
    assert bag(stored(home, "profiles")) == bag(
        sql(f"select id, age, gender, coalesce(n, 0) from {people} left join ({counts}) using (id)")
    )
    oldest = f"(select id from {people} where age >= 89)"
    assert bag(stored(home, "oldest_links")) == bag(
        sql(f"from {friends} where id in {oldest} or friend_id in {oldest}")
    )
    totals = "select count(*), sum(hash(id, friend_id, age, gender))"
    assert bag(sql(f"{totals} from t", t=stored(home, "friendships"))) == bag(
        sql(f"{totals} from {friends} full join {people} using (id)")
    )


def test_tfidf(home, example):
    words = f"""select doc_id, unnest(regexp_extract_all(lower(text), '\\w+')) as word
        from read_csv('{ROOT}/assets/documents.tsv', delim = '\t') where doc_id like 'doc%'"""
    scores = f"""select doc_id, word, count(*) * ln(5 / count(*) over (partition by word)) from ({words})
        where word not in {tuple(example("assets.tfidf").STOP_WORDS)} group by doc_id, word"""
    assert bag(stored(home, "word_scores")) == bag(sql(scores))
    assert stored(home, "tfidf.assets/not_documents")["doc_id"].to_pylist() == ["note"]


def test_reviews_scores_only_the_new_file(home, example):
    reviews, cascade = example("assets.reviews"), cd.CascadeResource(storage=home / "out")
    resources = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
    for _ in range(3):
        result = dg.materialize([reviews.review_files, reviews.review_assets], resources=resources)
    assert "1 new file" in result.get_asset_materialization_events()[-1].materialization.metadata["reuse"].value
    weights = " ".join(f"when '{word}' then {weight}" for word, weight in reviews.WEIGHTS.items())
    score = f"list_sum([case word {weights} end for word in string_split(text, ' ')])"
    ratings = f"select product, count(*), avg({score}), min({score}) from '{reviews.FOLDER}/*.parquet' group by 1"
    assert bag(stored(home, "ratings")) == bag(sql(ratings))


def test_a_three_day_backfill_equals_duckdb_and_a_day_can_run_again(home, example):
    daily, days = example("assets.daily"), ["2025-01-01", "2025-01-02", "2025-01-03"]
    cascade = cd.CascadeResource(storage=home / "out")
    options = {"resources": {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}}
    for day in days:
        dg.materialize([daily.daily_files], partition_key=day)
    span = {"dagster/asset_partition_range_start": days[0], "dagster/asset_partition_range_end": days[-1]}
    starts = 'case when coalesce("at" - lag("at") over w > interval 30 minute, true) then "at" end'
    sessions = sql(f"""select "user", "at", page, "user" || '-' || strftime(max(start) over w, '%Y%m%dT%H%M%S') as session
        from (select *, {starts} as start from '{home}/data/daily/*/*/*/clicks.csv' window w as (partition by "user" order by "at"))
        window w as (partition by "user" order by "at")""")
    accounts = sql(f"""select "user", "at", email from (from read_json('{home}/data/daily/*/*/*/changes.jsonl')
        qualify row_number() over (partition by "user" order by "at" desc) = 1) where not closed""")
    assert accounts["email"].null_count > 0
    assert any(f"{row['at']:%Y%m%d}" not in row["session"] for row in sessions.to_pylist())
    for run in ({"tags": span}, {"partition_key": days[1]}):
        dg.materialize([daily.daily_assets], **options, **run)
        assert sum(
            (bag(stored(home, f"sessions/{day}")) for day in days[1:]), bag(stored(home, f"sessions/{days[0]}"))
        ) == bag(sessions)
        assert bag(stored(home, f"accounts/{days[-1]}")) == bag(accounts)


@pytest.mark.parametrize(
    "words",
    [
        ("dagster", "job", "execute", "-f", "definitions.py", "-j", "demo"),
        (
            "dagster",
            "asset",
            "materialize",
            "-f",
            "definitions.py",
            "--select",
            "group:flights or group:social or group:tfidf",
        ),
        ("dg", "launch", "--job", "demo"),
    ],
    ids=lambda words: " ".join(words[:2]),
)
def test_each_command_runs_the_demo_and_exits_non_zero_on_failure(tmp_path, words):
    (tmp_path / "out/word_scores").mkdir(parents=True)
    (tmp_path / "out/word_scores/mine.txt").touch()
    assert command(tmp_path, *words).returncode != 0
    (tmp_path / "out/word_scores/mine.txt").unlink()
    done = command(tmp_path, *words)
    assert done.returncode == 0, done.stderr[-3000:]
    assert all(stored(tmp_path, name).num_rows for name in ("word_scores", "fleets", "profiles"))


def test_loading_definitions_reads_no_data(tmp_path):
    assert command(tmp_path, "dagster", "definitions", "validate", "-w", "workspace.yaml").returncode == 0
    assert not (tmp_path / "data").exists() and not (tmp_path / "out").exists()


def test_the_customers_history_has_each_days_rows(example, home, instance):
    definitions, days = example("definitions").defs, {}
    shop = example("assets.customers")
    for day in ("2025-01-01", "2025-01-02", "2025-01-03"):
        dg.materialize([shop.shop_database, shop.customer_assets], resources=definitions.resources, instance=instance)
        with closing(sqlite3.connect(shop.SHOP)) as database:
            days[day] = bag(database.execute("select * from customers").fetchall())
            valid = "select id, city from customer_history where valid_from <= ?1 and coalesce(valid_to > ?1, true)"
            assert {each: bag(database.execute(valid, [each]).fetchall()) for each in days} == days
    assert pl.read_csv(home / "out" / "customer_changes.csv").filter(valid_from="2025-01-03").height > 100


def test_clickstream(example, home, instance):
    clicks = example("assets.clickstream")
    assets, resources = [clicks.event_files, clicks.clickstream_assets], example("definitions").defs.resources
    for _ in range(2):
        result = dg.materialize(assets, resources=resources, instance=instance)
    assert len(list((clicks.FOLDER / "events").iterdir())) == clicks.FIRST_DAYS + 1
    (visits_event,) = (e for e in result.get_asset_materialization_events() if e.asset_key.path == ["visits"])
    assert "partly reused" in visits_event.materialization.metadata["reuse"].value
    assert "the hot key 0 of user" in visits_event.materialization.metadata["skew"].value
    events = f"""with events as (select distinct id, "at", channel, visitor.id as who, visitor.address, "order".cents
        from '{clicks.FOLDER}/events/*.jsonl')"""
    starts = """select *, coalesce("at" - lag("at") over (partition by who order by "at") > interval 30 minute, true) as new"""
    visits = f"""{events} select who, session, min("at"), count(*), sum(cents) from (select *,
        sum(new::int) over (partition by who order by "at") as session from ({starts} from events)) group by all"""
    assert bag(stored(home, "visits")) == bag(sql(visits))
    credited = """case when a."at" - b."at" <= interval 6 hour then b.channel else 'direct' end"""
    cells = ", ".join(f"sum(a.cents) filter (where {credited} = '{each}')" for each in [*clicks.CHANNELS, "direct"])
    revenue = f"""{events} select country, {cells} from (from events where cents is not null) a
        asof left join (from events where channel is not null) b on a.who = b.who and a."at" >= b."at"
        left join '{clicks.FOLDER}/networks.csv' on a.address between "first" and "last" group by all"""
    assert bag(stored(home, "revenue")) == bag(sql(revenue))


def test_the_warehouse_gives_duckdbs_rows_on_each_day(home, example, materialize, tmp_path):
    warehouse = example("assets.warehouse")
    models = {file.stem: file.read_text() for file in (ROOT / "assets/warehouse_models").rglob("*.sql")}
    tables = f"""orders as (select *, regexp_matches(note, 'gift|present', 'i') as is_gift from '{warehouse.ORDERS}/*.parquet'),
        shops(shop_id, city) as (values (0, 'Oslo'), (1, 'Oslo'), (2, 'Lisbon'), (3, 'Kyoto')),
        paid_orders as ({models["paid_orders"]})"""
    for _ in range(2):
        assert materialize(warehouse.order_files, warehouse.warehouse_assets).success
        for name in ("city_revenue", "best_customers"):
            ours = pl.read_parquet(tmp_path / "storage" / name).to_arrow()
            assert bag(ours) == bag(sql(f"with {tables} {models[name]}"))
