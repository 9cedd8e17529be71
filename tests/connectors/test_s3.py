"""S3, against a mock server on loopback."""

import re
from pathlib import Path

import polars as pl
import pytest
from kits import mock_s3
from oracles.rows import bag, table

import cascade_dagster as cd
from cascade_dagster.connectors.object_stores import clients


def test_sources_key_sets_shuffles_and_commits(s3):
    s3.put_object(Bucket="data", Key="in/a.csv", Body=b"k\n1\n1\n2\n3\n")
    s3.put_object(Bucket="data", Key="blocked.txt", Body=b"3\n")
    engine = cd.Engine("s3://data/storage", partitions=2, key_sets={"blocked": "s3://data/blocked.txt"})
    rows = cd.read_csv("s3://data/in/*.csv", {"k": int}).exclude("k", among=cd.KeySet("blocked"))
    sizes = rows.group_by("k").buffer(lambda key, group: len(group), {"n": int})
    for _ in range(2):
        engine.run(cd.Flow("f", {"out": sizes.write_parquet("s3://data/sizes", "append")}))
    assert bag(engine.run(cd.Flow("g", {"out": cd.read_parquet("s3://data/sizes")}))) == bag([(1, 2), (2, 1)] * 2)
    engine.vacuum()
    keys = [found["Key"] for found in s3.list_objects_v2(Bucket="data")["Contents"]]
    assert sum(key.endswith(".manifest") for key in keys) == 2 and not any("/run-" in key for key in keys)
    with pytest.raises(cd.CascadeError, match="the bucket does not exist"):
        engine.run(cd.Flow("f", {"out": table(k=[1]).write_parquet("s3://absent/out")}))


@pytest.mark.slow
def test_a_listing_longer_than_a_page(s3, run):
    for number in range(1003):
        s3.put_object(Bucket="data", Key=f"in/{number:04}.csv", Body=f"k\n{number}\n")
    assert bag(run(cd.read_csv("s3://data/in/*00[12].csv", {"k": int}))) == bag([(1,), (2,), (1001,), (1002,)])


def test_a_partition_folder_and_a_path_object(s3, run):
    run(table(k=["007", "8"], v=[1, 2]).write_parquet(Path("s3://data/out"), partition_by="k"))
    assert bag(run(cd.read_parquet("s3://data/out/k=007"))) == bag([(1,)])
    with pytest.raises(cd.CascadeError, match="does not exist"):
        run(cd.read_parquet("s3://data/out/k=9"))


def write(run, values, mode="replace", path="s3://data/lake/out", **options):
    return run(table(x=values).write_parquet(path, mode, **options), workers=0)


def test_an_outputs_own_path_has_the_current_rows_once(s3, run, engine):
    first = write(run, [1])
    write(run, [2])
    mock_s3.requests.clear()
    write(run, [3], "append")
    assert sum("HTTP_X_AMZ_COPY_SOURCE" in request for _, _, request in mock_s3.requests) == 1
    assert bag(mock_s3.query(s3, "lake/")) == bag([(2,), (3,)]) and bag(first) == bag([(1,)])
    assert all(key.endswith(".parquet") for key in mock_s3.keys(s3, "lake/out"))
    engine().restore("s3://data/lake/out", 1)
    engine().vacuum()
    assert bag(mock_s3.query(s3, "lake/")) == bag([(1,)]) and len(engine().history("s3://data/lake/out")) == 1


def test_vacuum_leaves_each_current_file_once(s3, run, engine):
    for value in range(3):
        write(run, [value])
    engine().vacuum()
    assert [key.rpartition(".")[2] for key in mock_s3.keys(s3)] == ["manifest", "parquet"]


def test_a_run_finishes_on_the_version_that_it_began_with(s3, run):
    run(cd.merge(table(x=[1]), table(x=[2])).write_parquet("s3://data/lake/out"))
    meddling = cd.read_parquet("s3://data/lake/out").filter(lambda x: write(run, [9]) is not None)
    assert bag(run(meddling, workers=0)) == bag([(1,), (2,)])


@pytest.mark.slow
def test_single_files_and_partitions(s3, run, engine):
    for value in (1, 2):
        run(table(x=[value]).write_csv("s3://data/finance.csv"))
        for key in "ab":
            cd.Engine("s3://data/storage").run(cd.Flow("f", {"days": table(x=[value])}), partition_key=key)
    assert bag(mock_s3.query(s3, "storage/")) == bag(run(cd.read_parquet("s3://data/storage/days"))) == bag([(2,)] * 2)
    assert len(mock_s3.keys(s3, "storage/days/")) == 2
    assert s3.get_object(Bucket="data", Key="finance.csv")["Body"].read() == b"x\n2\n"
    engine().restore("s3://data/finance.csv", 1)
    assert bag(run(cd.read_csv("s3://data/finance.csv"))) == bag([("1",)])


def test_a_file_of_several_parts(s3, run):
    rows = pl.select(x=pl.int_range(3_000_000).hash())
    run(cd.from_table(rows).write_parquet("s3://data/one.parquet"))
    assert run(cd.read_parquet("s3://data/one.parquet")).table("out").equals(rows.to_arrow())


def test_folder_markers_are_no_files_and_an_empty_name_is_refused(s3, run):
    for key in ("in/", "in/b/", "in/b/c.csv/", "in/empty/"):
        s3.put_object(Bucket="data", Key=key, Body=b"")
    for key, body in (("in/a.csv", b"k\n1\n"), ("in/b/c.csv/d%20 #?.csv", b"k\n2\n")):
        s3.put_object(Bucket="data", Key=key, Body=body)
    for path in ("s3://data/in", "s3://data/in/**/*.csv"):
        assert bag(run(cd.read_csv(path))) == bag([("1",), ("2",)])
    s3.put_object(Bucket="data", Key="in//e.csv", Body=b"k\n3\n")
    with pytest.raises(cd.CascadeError, match=r"'in//e.csv' has an empty name"):
        run(cd.read_csv("s3://data/in"))


def test_a_key_that_a_delete_refuses_is_reported(s3, run, engine):
    write(run, [1])
    write(run, [2])
    key = "lake/.out.versions/_000001.manifest"
    refusal = (
        f"<DeleteResult><Error><Key>{key}</Key><Code>AccessDenied</Code><Message/></Error></DeleteResult>".encode()
    )
    mock_s3.overrides.append(lambda request: request["QUERY_STRING"].startswith("delete") and ("200 OK", refusal))
    with pytest.raises(cd.CascadeError, match=rf"cannot delete s3://data/{key}.*AccessDenied"):
        engine().vacuum()


def test_a_policy_may_allow_only_one_prefix(s3, run):
    denial = ("403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>")
    mock_s3.overrides.append(
        lambda request: (
            not re.search("(data/|prefix=)team(/|%2F)", request["RAW_URI"])
            and "delete" not in request["RAW_URI"]
            and denial
        )
    )
    flow = cd.Flow("f", {"out": table(x=[1]).write_parquet("s3://data/team/{partition_key}")})
    for key in "aab":
        cd.Engine("s3://data/team/storage").run(flow, partition_key=key)
    assert bag(run(cd.read_parquet("s3://data/team/a"))) == bag([(1,)])


def test_every_request_is_signed_by_an_assumed_role(s3, run, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile base]\naws_access_key_id = key\naws_secret_access_key = secret\n"
        "[profile job]\nrole_arn = arn:aws:iam::123456789012:role/job\nsource_profile = base\n"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "job")
    mock_s3.requests.clear()
    assert bag(write(run, [1])) == bag([(1,)])
    assert all("HTTP_X_AMZ_SECURITY_TOKEN" in request for _, path, request in mock_s3.requests if path != "/")


def test_a_profile_names_the_endpoint(s3, run, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile job]\nservices = own\n[services own]\ns3 =\n  endpoint_url = {s3.meta.endpoint_url}\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "job")
    # This comes before any request, so that a mistake sends none to AWS.
    assert s3.meta.endpoint_url in clients.client_of("s3://data").config.values()
    assert bag(write(run, [1])) == bag([(1,)])


def test_a_bucket_in_another_region_is_found(s3, run):
    s3.create_bucket(Bucket="far", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    refusal = ("400 Bad Request", b"<Error><Code>AuthorizationHeaderMalformed</Code></Error>")
    mock_s3.overrides.append(
        lambda request: request["RAW_URI"] != "/far" and "/eu-west-1/" not in request["HTTP_AUTHORIZATION"] and refusal
    )
    assert bag(write(run, [1], path="s3://far/out")) == bag([(1,)])


@pytest.mark.parametrize("path", ["hdfs://host/out", Path("ftp://host/out")])
def test_other_stores_are_refused(run, path):
    with pytest.raises(cd.CascadeError, match=r"cannot use \w+:// paths"):
        run(table(x=[1]).write_parquet(path))
