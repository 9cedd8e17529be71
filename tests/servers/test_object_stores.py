"""Azure against Azurite, and tables in object stores."""

import base64
import hashlib
import hmac
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import obstore.store
import polars as pl
import pytest
import table_kit
from oracle import bag, table

import cascade_dagster as cd

pytestmark = pytest.mark.servers


@pytest.fixture
def container(azurite, monkeypatch):
    """The URI of a new one, and a client of it."""
    settings, name = dict(each.split("=", 1) for each in azurite.split(";")), uuid.uuid4().hex
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *(f"{k}:{v}" for k, v in headers.items()), f"/tests/tests/{name}", "restype:container"]
    signature = hmac.digest(base64.b64decode(settings["AccountKey"]), "\n".join(lines).encode(), hashlib.sha256)
    headers["Authorization"] = f"SharedKey tests:{base64.b64encode(signature).decode()}"
    address = f"{settings['BlobEndpoint']}/{name}?restype=container"
    urllib.request.urlopen(urllib.request.Request(address, method="PUT", headers=headers)).close()
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite)
    own = {"account_name": "tests", "account_key": settings["AccountKey"], "endpoint": settings["BlobEndpoint"]}
    return f"az://{name}", obstore.store.AzureStore(name, client_options={"allow_http": True}, **own)


def test_sources_shuffles_commits_and_history(container):
    top, client = container
    client.put("in/a b%.csv", b"k\n1\n1\n2\n")
    engine = cd.Engine(f"{top}/storage", partitions=2)
    sizes = cd.read_csv(f"{top}/in/*.csv", {"k": int}).group_by("k").buffer(lambda _, group: len(group), {"n": int})
    for mode in ("replace", "replace", "append"):
        engine.run(cd.Flow("f", {"out": sizes.write_parquet(f"{top}/sizes", mode, partition_by="k")}))
    abfs = top.replace("az://", "abfs://") + "@tests.dfs.core.windows.net"
    assert bag(engine.run(cd.Flow("g", {"out": cd.read_parquet(f"{abfs}/sizes")}))) == bag([(1, 2), (2, 1)] * 2)
    engine.restore(f"{top}/sizes", 1)
    engine.vacuum()
    stored = [bytes(client.get(each["path"]).bytes()) for each in client.list("sizes").collect()]
    assert sorted(pl.read_parquet(each).item() for each in stored) == [1, 2]
    with pytest.raises(cd.CascadeError, match="the bucket does not exist"):
        engine.run(cd.Flow("f", {"out": table(k=[1]).write_parquet("az://absent/out")}))


def test_racing_appends_and_a_file_of_several_parts(container, run):
    top, _ = container
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: run(table(k=[k]).write_parquet(f"{top}/out", "append")), range(4)))
    assert bag(run(cd.read_parquet(f"{top}/out"))) == bag([(k,) for k in range(4)])
    rows = pl.select(x=pl.int_range(3_000_000).hash())
    run(cd.from_table(rows).write_parquet(f"{top}/one.parquet"))
    assert run(cd.read_parquet(f"{top}/one.parquet")).table("out").equals(rows.to_arrow())


def test_a_wrong_key_is_named_and_not_shown(container, run, azurite, monkeypatch):
    wrong = base64.b64encode(b"another key").decode()
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"{azurite};AccountKey={wrong}")
    with pytest.raises(cd.CascadeError, match="refused") as caught:
        run(cd.read_parquet(f"{container[0]}/out"))
    assert wrong not in str(caught.value)


def merged(run, target):
    run(target.sink(table(k=[1, 2], s=["a b", "c"]), partition_by="s"))
    run(target.sink(table(k=[2, 3], s=["d", "d"]), "merge", on="k"))
    return bag(run(target.read()))


def test_delta_in_azure(container, run):
    assert merged(run, table_kit.Delta(container[0])) == bag([(1, "a b"), (2, "d"), (3, "d")])


def test_delta_and_iceberg_in_s3(s3, run, tmp_path):
    own = {"warehouse": "s3://data/lake", "s3.endpoint": s3.meta.endpoint_url, "s3.region": "us-east-1"}
    iceberg = table_kit.Iceberg(tmp_path, **own)
    assert merged(run, table_kit.Delta("s3://data")) == merged(run, iceberg) == bag(iceberg.rows())
    assert bag(iceberg.rows()) == bag([(1, "a b"), (2, "d"), (3, "d")])
