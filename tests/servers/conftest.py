"""PostgreSQL and Azurite, on loopback."""

import base64
import os
import subprocess

import pytest

from benchmarks import postgres_server


@pytest.fixture(scope="session")
def postgres_uri():
    with postgres_server.running() as uri:
        yield uri


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """Gives its connection string."""
    port, key = postgres_server.free_port(), base64.b64encode(b"a key of the tests").decode()
    options = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    command = [os.environ["AZURITE"], *options, "--disableTelemetry", "--skipApiVersionCheck"]
    with subprocess.Popen(command, env=os.environ | {"AZURITE_ACCOUNTS": f"tests:{key}"}) as server:
        try:
            postgres_server.wait_for(port)
            yield f"AccountName=tests;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests"
        finally:
            server.kill()
