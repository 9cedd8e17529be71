"""A branch keeps a PostgreSQL table as Parquet, with the rows that the same writes then give the real table."""

import dagster as dg
import polars as pl
import pytest
from kits.dagster_kit import QUIET, made, resources, rows
from oracles.rows import table
from test_postgres import target  # noqa: F401

import cascade_dagster as cd

pytestmark = pytest.mark.servers

WRITES = {
    "replace": ({}, [None]),
    "append": ({"mode": "append"}, [None, None]),
    "merge": ({"mode": "merge", "on": "k", "delete": pl.col("k") == 1}, [None, "a"]),
    "partitions": ({}, ["b", "d", "b", "a"]),
    "appended partitions": ({"mode": "append"}, ["b", "d", "b"]),
    "partitions by a column": ({"partition_by": "part"}, ["b", "d", "a", "b"]),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_copy_has_the_rows_that_production_gets_from_the_same_writes(engine, tmp_path, target, name):  # noqa: F811
    options, keys = WRITES[name]
    production, branch = engine(workers=0), cd.Engine(tmp_path / "branch", branch_of=tmp_path / "storage", workers=0)

    def write(writer, key, numbers):
        new = table(k=numbers, part=[key or "none"] * len(numbers), v=[sum(numbers)] * len(numbers))
        writer.run(cd.Flow("f", {"out": target.sink(new, **options)}), partition_key=key)

    for key in "abc" if "partitions" in name else [None]:
        write(production, key, [0, 1, 2])
    before = target.query("select k, part, v from t")
    for writer in (branch, production):
        assert target.query("select k, part, v from t") == before
        for number, key in enumerate(keys, 2):
            write(writer, key, [1, number, 10 * number])
    copy = cd.read_database("t", target.uri).select("k", "part", "v").collect(engine=branch)
    assert sorted(copy.rows()) == sorted(target.query("select k, part, v from t"))


def test_what_only_the_server_could_work_out_is_refused(tmp_path, target):  # noqa: F811
    target.run("create table t (k bigint, v bigint default 7); insert into t values (1); create view w as table t")
    (tmp_path / "storage").mkdir()
    branch = cd.Engine(tmp_path / "branch", branch_of=tmp_path / "storage", workers=0)
    with pytest.raises(cd.CascadeError, match="only the database knows"):
        branch.run(cd.Flow("f", {"out": target.sink(table(k=[2]), "append")}))
    lacking = table(k=[1, 2], v=[0, 0]).join(cd.read_database("t", target.uri), on="k", how="anti")
    for _ in range(2):
        copy = branch.run(cd.Flow("f", {"out": target.sink(lacking, "append")})).table("out")
        assert sorted(copy["k"].to_pylist()) == [1, 2]
    for query in ("w", "select k from t"):
        with pytest.raises(cd.CascadeError, match="keeps as Parquet"):
            cd.read_database(query, target.uri).collect(engine=branch)


def test_an_asset_reads_each_partition_from_the_storage_that_made_it(tmp_path, target):  # noqa: F811
    def run(given, key, value, **options):
        up = cd.Flow("u", {"up": target.sink(table(part=[key], k=[value]), partition_by="part")})
        flows, partitions = (up, cd.Flow("d", {"down": cd.from_asset("up")})), dg.StaticPartitionsDefinition(["a", "b"])
        assets = [cd.flow_assets(flow, partitions_def=partitions) for flow in flows]
        return made(dg.materialize(assets, QUIET, resources=given, partition_key=key, **options))["down"]

    for key in "ab":
        run(resources(tmp_path / "production", workers=0), key, 1)
    branch = resources(tmp_path / "branch", branch_of=tmp_path / "production", workers=0)
    page = run(branch, "a", 2)
    assert rows(page) == [("a", 2)]
    assert pl.read_parquet(next(tmp_path.glob("branch/_copies/database/[!.]*"))).height == 2
    assert rows(run(branch, "b", 3, selection=["down"])) == [("b", 1)]
