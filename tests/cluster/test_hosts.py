"""The head, the workers and the object store on hosts of their own, which share no folder. The driver is on none."""

import io
import json
import socket
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from cluster.hosts import Network
from cluster.servers import QUICK_TO_NOTICE, minio_client, minio_command, minio_settings, until
from oracles.rows import bag, sql, table

import cascade_dagster as cd

pytestmark = pytest.mark.cluster

# `ray start --address` needs Ray's search for the node's own address, which is switched off since it names an outside
# host. So nodes are started as `ray.cluster_utils` starts them, and are told their addresses.
RAY_NODE = """
import json, pathlib, signal, sys
from ray._private import node, parameter
settings = json.loads(sys.argv[1])
parameters = parameter.RayParams(min_worker_port=0, max_worker_port=0, object_store_memory=100 << 20, **settings)
started = node.Node(parameters, head="gcs_address" not in settings, spawn_reaper=False)
pathlib.Path("started").touch()
signal.pause()
"""


class Cluster:
    def __init__(self, network, token):
        self._network, self._token, self.workers = network, token, []
        self.head = network.new_host("head")
        self.address = f"ray://{self.head.address}:10001"
        ports = {"gcs_server_port": 6379, "ray_client_server_port": 10001}
        self._start(self.head, num_cpus=0, include_dashboard=False, _system_config=QUICK_TO_NOTICE, **ports)
        until((self.head.folder / "started").exists)
        self.add()
        self.add()

    def _start(self, host, **settings):
        command = [sys.executable, "-c", RAY_NODE, json.dumps({"node_ip_address": host.address, **settings})]
        host.start(command, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=self._token)

    def add(self, files=()):
        """Starts a worker that has these files in its temporary folder, and does not wait for it."""
        host = self._network.new_host("worker")
        for name, text in dict(files).items():
            (host.folder / name).parent.mkdir(exist_ok=True)
            (host.folder / name).write_text(text)
        self._start(host, gcs_address=f"{self.head.address}:6379", num_cpus=1, memory=2 << 30)
        self.workers.append(host)
        return host

    def remove(self, host):
        self.workers.remove(host)
        host.stop()


@pytest.fixture(scope="module")
def network(surroundings, tmp_path_factory):
    with Network(tmp_path_factory) as made:
        yield made


@pytest.fixture(scope="module")
def store(network):
    host = network.new_host("store")
    address = f"{host.address}:9000"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio_settings(address).items():
            patch.setenv(name, value)
        host.start(minio_command("data", address))
        yield host


@pytest.fixture(scope="module")
def minio(started):
    """The store has been starting while the cluster did."""
    return minio_client()


@pytest.fixture(scope="module")
def started(network, store):
    import ray

    # This process can hold only one token, so both clusters of the tests have the same.
    token_file = Path.home() / ".ray/auth_token"
    if not token_file.exists():
        token_file.parent.mkdir(exist_ok=True)
        token_file.write_text(uuid.uuid4().hex)
    ray.shutdown()
    yield Cluster(network, token_file.read_text())
    ray.shutdown()


@pytest.fixture
def cluster(started):
    while len(started.workers) < 2:
        started.add()
    until(lambda: all((host.folder / "started").exists() for host in started.workers))
    return started


@pytest.fixture
def start_run(cluster, bucket):
    """Runs a pipe on a thread, so that the test can meddle with the hosts meanwhile."""
    with ThreadPoolExecutor(1) as thread:

        def start(pipe, **settings):
            engine = cd.Engine(f"{bucket}/storage", ray_address=cluster.address, **settings)
            return thread.submit(engine.run, cd.Flow("test", {"out": pipe}))

        yield start


class Gate:
    """A function that holds up the tasks of each host until the test opens the gate there."""

    def __init__(self):
        self.name = name = uuid.uuid4().hex

        def wait_here(batch):
            folder = Path(tempfile.gettempdir())
            (folder / f"{name}.reached").touch()
            deadline = time.monotonic() + 120
            while not (folder / name).exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            return batch

        parts = (table(k=range(50), part=[part] * 50) for part in range(6))
        self.totals = cd.merge(*parts).each_batch(wait_here).group_by("k").aggregate(total=cd.sum("part"))
        self.expected = bag([(k, 15) for k in range(50)])

    def is_reached_on(self, host):
        return (host.folder / f"{self.name}.reached").exists()

    def wait_for(self, run, *hosts):
        until(lambda: all(map(self.is_reached_on, hosts)) or (run.done() and run.result()))

    def open_on(self, *hosts):
        for host in hosts:
            (host.folder / self.name).touch()


def test_a_flow_needs_only_the_bucket(cluster, start_run, bucket, tmp_path):
    number, parquet = pl.int_range(20_000), io.BytesIO()
    rows = pl.select(k=pl.when(number % 2 == 0).then(7).otherwise(number % 100), v=number)
    rows.write_parquet(parquet)
    both = cd.merge(
        cd.read_parquet(bucket.put("a.parquet", parquet.getvalue())),
        cd.read_csv(bucket.put("b.csv", rows.write_csv()), {"k": int, "v": int}),
    )
    blocked = cd.KeySet("blocked")
    joined = both.exclude("k", among=blocked).join(table(k=range(100), kind=[k % 3 for k in range(100)]), on="k")
    totals = joined.group_by("kind", "k").buffer(
        lambda key, group: (sum(group.column("v")), socket.gethostname()), {"total": int, "host": str}
    )
    result = start_run(
        totals.write_parquet(f"{bucket}/totals", partition_by="kind"),
        key_sets={"blocked": bucket.put("blocked.txt", b"3\n")},
        partitions=4,
        spill_threshold=1000,
    ).result()
    stored = result.table("out")
    expected = sql("select k % 3, k, 2 * sum(v) from r where k != 3 group by k", r=rows)
    assert bag(stored.select(["kind", "k", "total"])) == bag(expected) and result.metrics.spill_rows
    assert set(stored["host"].to_pylist()) <= {host.name for host in cluster.workers}
    assert len([key for key in bucket.listing() if key.startswith("totals/kind=")]) == 3

    rows.write_parquet(tmp_path / "local.parquet")
    with pytest.raises(cd.CascadeError, match=r"the node worker\d+ .* does not see .*local.parquet"):
        start_run(cd.read_parquet(tmp_path / "local.parquet")).result()


def test_a_run_outlasts_a_short_cut_of_the_link_to_the_store(cluster, store, start_run):
    gate = Gate()
    run = start_run(gate.totals)
    gate.wait_for(run, *cluster.workers)
    store.set_link("down")
    gate.open_on(*cluster.workers)
    time.sleep(3)
    store.set_link("up")
    assert bag(run.result()) == gate.expected


@pytest.mark.parametrize("loss", ["power", "link"])
def test_a_lost_host_is_replaced_during_the_run(cluster, start_run, loss):
    gate, (victim, survivor) = Gate(), cluster.workers
    run = start_run(gate.totals)
    gate.wait_for(run, victim, survivor)
    if loss == "power":
        victim.stop()
    else:  # Its task goes on, and can reach neither the head nor the store.
        victim.set_link("down")
        gate.open_on(victim)
    newcomer = cluster.add()
    gate.wait_for(run, newcomer)
    gate.open_on(survivor, newcomer)
    result = run.result()
    cluster.remove(victim)
    assert bag(result) == gate.expected and result.metrics.retries >= 1


def test_a_host_that_joins_later_is_probed_before_it_runs_a_task(cluster, start_run):
    gate, first_hosts = Gate(), list(cluster.workers)
    run = start_run(gate.totals, workers=3)
    gate.wait_for(run, *first_hosts)
    odd = cluster.add({"installed/sitecustomize.py": "import mmh3; mmh3.__version__ = '0.1'"})
    with pytest.raises(cd.CascadeError, match=rf"the node {odd.name} .* mmh3 is 0\.1 there"):
        run.result()
    assert not gate.is_reached_on(odd)
    cluster.remove(odd)
