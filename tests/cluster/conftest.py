"""MinIO and a Ray cluster of three nodes, on loopback. Each worker node has a temporary folder of its own."""

import signal
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from cluster.servers import QUICK_TO_NOTICE, minio_client, minio_command, minio_settings

import cascade_dagster
from benchmarks import offline_ray


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def surroundings(tmp_path_factory):
    """Ray puts the driver's folder on the workers' import path, so from the project's they would find its code."""
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"], "use make"
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_ray.environment(home).items():
            patch.setenv(name, value)
        # Nodes import the package that is being tested, and nothing that lies beside it.
        (installed := home / "installed").mkdir()
        (installed / "cascade_dagster").symlink_to(cascade_dagster.__path__[0])
        patch.setenv("PYTHONPATH", str(installed))
        patch.chdir(home)
        yield patch


@pytest.fixture(scope="session")
def minio(surroundings, tmp_path_factory):
    address = f"127.0.0.1:{free_port()}"
    for name, value in minio_settings(address).items():
        surroundings.setenv(name, value)
    with subprocess.Popen(minio_command(tmp_path_factory.mktemp("minio"), address)) as server:
        try:
            yield minio_client()
        finally:
            server.kill()


@dataclass
class Bucket:
    client: object
    name: str

    def __str__(self):
        return f"s3://{self.name}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def listing(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name).get("Contents", ())]


@pytest.fixture
def bucket(minio):
    minio.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return Bucket(minio, name)


class Nodes:
    def __init__(self, folders):
        from ray.cluster_utils import Cluster

        self.client_address, self.folders, self.workers = f"ray://127.0.0.1:{(port := free_port())}", folders, {}
        head = {
            "num_cpus": 0,
            "include_dashboard": False,
            "ray_client_server_port": port,
            "object_store_memory": 100 << 20,
        }
        self.cluster = Cluster(initialize_head=True, head_node_args=head | {"_system_config": QUICK_TO_NOTICE})
        self.address = self.cluster.address

    def add(self, cpus=1, gpus=0, **environment):
        """Gives the node's temporary folder, by which functions can tell where they run."""
        folder = str(self.folders.mktemp("node"))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"TMPDIR": folder, **environment}.items():
                patch.setenv(name, value)
            self.workers[folder] = self.cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, memory=2 << 30, object_store_memory=100 << 20
            )
        return folder

    def signal(self, folder, number):
        raylet = psutil.Process(self.workers[folder].all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):  # workers leave once their raylet has gone
                process.send_signal(number)

    def remove(self, folder):
        import ray

        node = self.workers[folder]
        if node.all_processes["raylet"][0].process.poll() is None:
            self.signal(folder, signal.SIGKILL)
        self.cluster.remove_node(self.workers.pop(folder), allow_graceful=False)
        while ray.is_initialized() and any(each["Alive"] for each in ray.nodes() if each["NodeID"] == node.node_id):
            time.sleep(0.2)

    def leftovers(self):
        return [path for folder in self.workers for path in Path(folder).glob("cascade-*/run-*")]


@pytest.fixture(scope="session")
def started(minio, tmp_path_factory):
    import ray

    nodes = Nodes(tmp_path_factory)
    yield nodes
    ray.shutdown()
    nodes.cluster.shutdown()


@pytest.fixture
def nodes(started):
    while len(started.workers) < 2:
        started.add()
    return started
