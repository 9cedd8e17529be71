"""S3, against a mock server on loopback."""

from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer
from oracle import bag, table

import cascade_dagster as cd


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="data")
    yield client
    server.stop()


def test_sources_key_sets_shuffles_and_commits(bucket):
    bucket.put_object(Bucket="data", Key="in/a.csv", Body=b"k\n1\n1\n2\n3\n")
    bucket.put_object(Bucket="data", Key="blocked.txt", Body=b"3\n")
    engine = cd.Engine("s3://data/storage", partitions=2, key_sets={"blocked": "s3://data/blocked.txt"})
    rows = cd.read_csv("s3://data/in/*.csv", {"k": int}).exclude("k", among=cd.KeySet("blocked"))
    sizes = rows.group_by("k").buffer(lambda key, group: len(group), {"n": int})
    for _ in range(2):
        engine.run(cd.Flow("f", {"out": sizes.write_parquet("s3://data/sizes", "append")}))
    assert bag(engine.run(cd.Flow("g", {"out": cd.read_parquet("s3://data/sizes")}))) == bag([(1, 2), (2, 1)] * 2)
    engine.vacuum()
    keys = [found["Key"] for found in bucket.list_objects_v2(Bucket="data")["Contents"]]
    assert sum(key.endswith("manifest.json") for key in keys) == 2 and not any("/run-" in key for key in keys)
    with pytest.raises(cd.CascadeError, match="the bucket does not exist"):
        engine.run(cd.Flow("f", {"out": table(k=[1]).write_parquet("s3://absent/out")}))


def test_a_listing_longer_than_a_page(bucket, run):
    for number in range(1003):
        bucket.put_object(Bucket="data", Key=f"in/{number:04}.csv", Body=f"k\n{number}\n")
    assert bag(run(cd.read_csv("s3://data/in/*00[12].csv", {"k": int}))) == bag([(1,), (2,), (1001,), (1002,)])


def test_a_partition_folder_and_a_path_object(bucket, run):
    run(table(k=["007", "8"], v=[1, 2]).write_parquet(Path("s3://data/out"), partition_by="k"))
    assert bag(run(cd.read_parquet("s3://data/out/k=007"))) == bag([(1,)])
    with pytest.raises(cd.CascadeError, match="does not exist"):
        run(cd.read_parquet("s3://data/out/k=9"))
