"""Azure against Azurite, and tables in object stores."""

import base64
import hashlib
import hmac
import http.client
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import obstore.exceptions
import obstore.store
import polars as pl
import pytest
from kits import table_kit
from oracles.rows import bag, table

import cascade_dagster as cd
from cascade_dagster.connectors.object_stores import clients, copies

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


class LateCopies(BaseHTTPRequestHandler):
    """Passes requests on to Azurite, whose copies are instant. Here a copy is an empty blob at first, as in Azure."""

    def log_message(self, *arguments):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["x-ms-copy-source"]:
            self.send_response(self.start_copy())
            self.end_headers()
            return
        with closing(http.client.HTTPConnection(self.server.azurite)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def start_copy(self):
        client, urls = self.server.client, (self.headers["x-ms-copy-source"], self.path)
        source, destination = (unquote(urlsplit(url).path).split("/", 3)[3] for url in urls)
        try:
            client.head(source)
            client.put(destination, b"", mode="create" if self.headers["If-None-Match"] else "overwrite")
        except FileNotFoundError:
            return 404
        except obstore.exceptions.AlreadyExistsError:
            return 409
        if self.server.copies_succeed:
            threading.Timer(0.3, lambda: client.put(destination, client.get(source).bytes())).start()
        return 202


@pytest.mark.parametrize("copies_succeed", [True, False])
@pytest.mark.parametrize("name", ["out", "one.parquet"])
def test_a_commit_outlasts_a_copy_that_is_late_or_fails(container, azurite, run, monkeypatch, name, copies_succeed):
    top, client = container
    monkeypatch.setattr(copies, "_COPY_SECONDS", 5 if copies_succeed else 0.1)
    with ThreadingHTTPServer(("127.0.0.1", 0), LateCopies) as server:
        server.azurite = urlsplit(azurite.partition("BlobEndpoint=")[2]).netloc
        server.client, server.copies_succeed = client, copies_succeed
        threading.Thread(target=server.serve_forever, daemon=True).start()
        relayed = azurite.replace(server.azurite, f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", relayed)
        try:
            for k in (1, 2):
                run(table(k=[k]).write_parquet(f"{top}/{name}"), workers=0)
                (path,) = (blob["path"] for blob in client.list().collect() if blob["path"].startswith(name))
                assert pl.read_parquet(bytes(client.get(path).bytes())).item() == k
            cd.Engine(f"{top}/storage").restore(f"{top}/{name}", 1)
            assert bag(run(cd.read_parquet(f"{top}/{name}"), workers=0)) == bag([(1,)])
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("more", "endpoint"),
    [
        ("EndpointSuffix=cloud.invalid", "https://shop.blob.cloud.invalid"),
        ("defaultendpointsprotocol=http; endpointsuffix=cloud.invalid;", "http://shop.blob.cloud.invalid"),
        ("EndpointSuffix=cloud.invalid;BlobEndpoint=https://blobs.invalid", "https://blobs.invalid"),
    ],
)
def test_a_connection_string_names_its_cloud(monkeypatch, more, endpoint):
    """Nothing is sent, since no server can stand at such a name."""
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=shop;AccountKey=a2V5;{more}")
    assert clients.options("az://data/t")["azure_storage_endpoint"] == endpoint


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
