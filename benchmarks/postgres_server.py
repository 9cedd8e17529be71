"""A PostgreSQL server of its own on loopback, for the benchmarks and the tests."""

from __future__ import annotations

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

PASSWORD = "s3cret/wörd@7"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_for(port: int) -> None:
    for _ in range(300):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"no server started on port {port}")


def programs() -> Path | None:
    """Debian keeps them off the path."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


@contextmanager
def running() -> Iterator[str]:
    """Gives its URI."""
    if (folder := programs()) is None:
        raise FileNotFoundError("PostgreSQL's initdb is not installed")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # it refuses to run as root
    with tempfile.TemporaryDirectory() as home:
        Path(home, "password").write_text(PASSWORD, "utf-8")
        if user:
            shutil.chown(home, user)
        first = ["-U", "tests", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--locale", "C", "-N"]
        subprocess.run([folder / "initdb", "-D", "data", *first], user=user, cwd=home, check=True, capture_output=True)
        command = [str(folder / "postgres"), "-D", "data", "-p", str(port), "-h", "127.0.0.1", "-k", ""]
        with subprocess.Popen(command, user=user, cwd=home, stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(port)
                while subprocess.call([folder / "pg_isready", "-h", "127.0.0.1", "-p", str(port), "-q"]) == 1:
                    time.sleep(0.1)
                yield f"postgresql://tests:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)
