"""SQL as part of a flow: parameters, pipes on either side, second runs, and folders of models under Dagster."""

import datetime as dt
import subprocess
import sys

import dagster as dg
import polars as pl
import pytest

import cascade_dagster as cd

MODELS = {
    "paid": "-- Orders that were paid,\n-- in euros.\nselect shop, cents / 100 as euros from orders where cents > 0",
    "marts/by_shop": "select shop, sum(euros) as euros from Paid group by shop;",
}


def write_orders(folder, day):
    folder.mkdir(exist_ok=True)
    orders = pl.DataFrame({"shop": [1, 2, 2] * 100, "cents": [100, 250, 0] * 100, "day": dt.date(2025, 1, day)})
    orders.write_parquet(folder / f"{day}.parquet")


def write_models(folder, models):
    for name, text in models.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.sql").write_text(text)
    return folder


@pytest.fixture
def orders(tmp_path):
    write_orders(tmp_path / "orders", 1)
    return cd.read_parquet(tmp_path / "orders")


def test_a_pipe_feeds_sql_and_sql_a_pipe(orders):
    doubled = orders.each(lambda cents: 2 * cents, "cents", {"twice": pl.Int64})
    totals = cd.sql("select shop, max(twice) as most from doubled group by 1 order by 1", doubled=doubled)
    assert totals.filter(pl.col("most") > 200).collect().rows() == [(2, 500)]


def test_a_query_reads_only_the_new_file_in_a_second_run(orders, engine, tmp_path):
    shops = cd.from_table({"id": [1, 2], "city": ["Oslo", "Rome"]})
    query = "select city, sum(cents) as cents, count(*) from orders, shops where shop = id group by city order by 1"
    flow = cd.Flow("sales", {"out": cd.sql(query, orders=orders, shops=shops)})
    for day in range(2, 9):
        write_orders(tmp_path / "orders", day)
    engine().run(flow)
    write_orders(tmp_path / "orders", 9)
    result = engine().run(flow)
    assert pl.DataFrame(result.table("out")).rows() == [("Oslo", 90_000, 900), ("Rome", 225_000, 1800)]
    assert result.metrics.source_rows < 310


def test_each_run_gives_the_parameters(orders, engine):
    query = "select count(*) as n from orders where cents >= $least and day = $day and shop <> $closed"
    flow = cd.Flow("sales", {"out": cd.sql(query, orders=orders, closed=cd.param("closed", int, 0))})

    def count(**params):
        return engine().run(flow, params=params).table("out").to_pydict()["n"]

    assert count(least=100, day=dt.date(2025, 1, 1)) == [200]
    assert count(least="101", day="2025-01-01") == [100]
    assert count(least=0, day="2025-01-01", closed=1) == [200]
    with pytest.raises(cd.CascadeError, match="needs a value for the parameter 'least'"):
        count(day="2025-01-01")


def test_a_partition_gives_its_bounds(orders, engine):
    query = "select count(*) as n from orders where day >= $partition_start and day < $partition_end"
    flow = cd.Flow("sales", {"out": cd.sql(query, orders=orders)})
    assert engine().run(flow, partition_key="2025-01-01").table("out").to_pydict()["n"] == [300]


def test_a_parameter_stays_a_value():
    assert cd.sql("select $text as t").collect(params={"text": "'; select 1 --"}).item() == "'; select 1 --"


def test_a_folder_of_models_becomes_assets(orders, tmp_path, materialize):
    flow = cd.Flow.from_sql("shop", write_models(tmp_path / "models", MODELS), sources={"orders": orders})
    assets = cd.flow_assets(flow)
    paid, by_shop = (assets.specs_by_key[dg.AssetKey(name)] for name in ("paid", "by_shop"))
    assert [dep.asset_key for dep in by_shop.deps] == [paid.key]
    assert paid.description.startswith("Orders that were paid, in euros.") and MODELS["paid"] in paid.description
    events = (event.materialization for event in materialize(assets).get_asset_materialization_events())
    (event,) = (event for event in events if event.asset_key == by_shop.key)
    lineage = event.metadata["dagster/column_lineage"].value.deps_by_column
    assert lineage["euros"] == [dg.TableColumnDep(paid.key, "euros")]


def test_a_model_is_checked_against_its_files_columns_when_it_runs(tmp_path, engine):
    folder = write_models(tmp_path / "models", {"paid": "select shop,\n       cnets from orders"})
    flow = cd.Flow.from_sql("shop", folder, sources={"orders": cd.read_parquet(tmp_path / "orders")})
    write_orders(tmp_path / "orders", 1)
    with pytest.raises(cd.CascadeError, match=r"line 2, column 8 of paid\.sql: .* did you mean 'cents'"):
        engine().run(flow)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"a": "from b", "b": "from a"}, "in a circle"),
        ({"a": "from ordres"}, r"column 6 of a\.sql: .* did you mean 'orders'"),
        ({"orders": "select 1"}, "same name as the source"),
        ({"a": "select 1", "more/A": "select 2"}, "same name"),
        ({}, r"no \.sql file"),
    ],
)
def test_a_mistake_in_the_folder_is_found_when_it_loads(orders, tmp_path, models, message):
    with pytest.raises(cd.CascadeError, match=message):
        cd.Flow.from_sql("shop", write_models(tmp_path / "models", models), sources={"orders": orders})


def test_the_component_takes_a_folder(tmp_path):
    folder = write_models(tmp_path / "models", {"one": "select 1 as a", "two": "select a + 1 as b from one"})
    definitions = cd.FlowComponent(sql=str(folder)).build_defs(dg.ComponentTree.for_test().load_context)
    assert {key.to_user_string() for key in definitions.assets[0].keys} == {"one", "two"}


@pytest.mark.slow
def test_sqlglot_is_imported_only_for_sql():
    script = "import sys, cascade_dagster; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("options", [{"ops": "groupings"}, {"optimize": False}])
def test_models_run_however_the_flow_is_cut(orders, tmp_path, engine, options):
    flow = cd.Flow.from_sql("shop", write_models(tmp_path / "models", MODELS), {"orders": orders}, **options)
    assert "by_shop" in str(engine().plan(flow))
    assert sorted(pl.DataFrame(engine().run(flow).table("by_shop")).rows()) == [(1, 100.0), (2, 250.0)]


@pytest.mark.slow
def test_assets_take_a_parameter(orders, materialize, tmp_path):
    flow = cd.Flow("sales", {"large": cd.sql("from orders where cents > $least", orders=orders)})
    assets = cd.flow_assets(flow, params={"least": 100})
    assert materialize(assets).success
    assert pl.read_parquet(tmp_path / "storage" / "large")["cents"].unique().to_list() == [250]
