"""Hosts on this machine. Each has its own network, name, processes and temporary folder, and a link to one bridge."""

import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import cascade_dagster
from benchmarks import offline_ray

BRIDGE = "hosts"
TEMPORARY = Path(tempfile.gettempdir()).resolve()
PACKAGE = Path(cascade_dagster.__path__[0])

# The host waits until the test has given it its end of the link. Its folder then covers the temporary folder, in which
# all other hosts' folders and the test's files lie. What is installed there is mounted into the host's folder first.
BOOT = """
set -e
echo && read linked
hostname "$HOST_NAME"
ip link set lo up && ip address add "$HOST_ADDRESS/24" dev eth0 && ip link set eth0 up
echo "$HOST_INSTALLED" | while read -r path; do
    [ -z "$path" ] || { mkdir -p "$HOST_FOLDER/$path" && mount --bind "$TMPDIR/$path" "$HOST_FOLDER/$path"; }
done
mount --bind "$HOST_FOLDER/hosts" /etc/hosts && mount --bind "$HOST_FOLDER/resolv.conf" /etc/resolv.conf
mount -t tmpfs none /dev/shm && mount --rbind "$HOST_FOLDER" "$TMPDIR"
cd "$TMPDIR" && exec "$@" >log 2>&1
"""
NAMESPACES = ("--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


class Host:
    """Runs one command. Its `folder` is what it sees as the temporary folder, so a test can look into that."""

    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        self.process = None

    def start(self, command, **environment):
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.folder / "installed").mkdir(exist_ok=True)
        (self.folder / "installed/cascade_dagster").symlink_to(PACKAGE)
        needed = {Path(path) for path in (PACKAGE, sys.prefix, sys.base_prefix, os.path.dirname(os.environ["MINIO"]))}
        installed = [str(path.relative_to(TEMPORARY)) for path in needed if path.is_relative_to(TEMPORARY)]
        settings = offline_ray.environment(self.folder) | {
            "HOME": TEMPORARY,
            "TMPDIR": TEMPORARY,
            "PYTHONPATH": TEMPORARY / "installed",
            "HOST_NAME": self.name,
            "HOST_ADDRESS": self.address,
            "HOST_FOLDER": self.folder,
            "HOST_INSTALLED": "\n".join(installed),
        }
        self.process = subprocess.Popen(
            ["unshare", *NAMESPACES, "sh", "-c", BOOT, "--", *command],
            env=os.environ | settings | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.process.stdout.readline(), "cannot make the namespaces"
        ip("link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", self.process.pid)
        ip("link", "set", self.name, "master", BRIDGE, "up")
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def set_link(self, state):
        ip("link", "set", self.name, state)

    def stop(self):
        """All the host's processes end at once, as in a power cut."""
        if self.process:
            with self.process:
                self.process.kill()
            self.process = None


class Network:
    """The test's own process is on the bridge too. No route leads anywhere else."""

    def __init__(self, folders):
        self._folders, self._numbers, self._hosts = folders, count(2), []

    def __enter__(self):
        ip("link", "add", BRIDGE, "type", "bridge")
        ip("address", "add", "10.77.0.1/24", "dev", BRIDGE)
        ip("link", "set", BRIDGE, "up")
        return self

    def __exit__(self, *details):
        for host in self._hosts:
            host.stop()
        ip("link", "delete", BRIDGE)

    def new_host(self, role):
        number = next(self._numbers)
        self._hosts.append(Host(f"{role}{number}", f"10.77.0.{number}", self._folders.mktemp(role)))
        return self._hosts[-1]
