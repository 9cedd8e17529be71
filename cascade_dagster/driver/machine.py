"""The memory and the cores that this process may use, which a container, a service or a job scheduler may limit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROC = Path("/proc/self")


def memory() -> int:
    """`memory.high` counts too: past it the kernel does not kill a process, but all but stops it."""
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limits)


def cores() -> int:
    """A quota is rounded down, as Polars rounds it for its threads."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:  # no limit is written "max" or "-1", which leaves only the period
                limits.append(quota // period)
    return max(1, min(limits))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of the ancestors that it can see, whose limits all bind it."""
    own = {}
    for line in _lines(_PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(_PROC / "mountinfo"):
        fields = line.split(" ")
        kind, _, options = fields[-3:]
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container may be shown only its own part of the tree: `root` is the cgroup that is at the mount point.
        root, mount = map(_unescaped, fields[3:5])
        with suppress(ValueError):  # the mount shows another part
            inner = own[kind].relative_to(root)
            if ".." not in inner.parts:
                yield from (Path(mount, each) for each in (inner, *inner.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for line in _lines(path) for word in line.split() if word.isdecimal()]


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]
    except OSError:
        return []
