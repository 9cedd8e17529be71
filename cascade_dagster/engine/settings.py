"""An engine's settings, checked."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import psutil

from cascade_dagster.errors import CascadeError
from cascade_dagster.objects.tokens import TokenRegistry

LEAST_MEMORY = 128_000_000
_DEFAULT_SHARE = 0.5
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Settings:
    storage: str
    memory: int | None
    workers: int | None
    partitions: int | None
    spill_rows: int | None
    spill_bytes: int | None
    key_sets: Mapping[str, Any]
    tokens: TokenRegistry
    ray_address: str | None
    show_keys: bool
    retention_seconds: float


def parse_bytes(option: str, value: int | str) -> int:
    """`"512MB"` is 512 million bytes, and `"512MiB"` is 512 times 2 ** 20."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(value), re.IGNORECASE)
    if not found:
        raise CascadeError(f"{option} must be a size such as '512MB' or '2GiB', not {value!r}")
    power = " kmgt".index((found[2] or " ").lower())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def parse_memory(value: int | str) -> int:
    if (memory := parse_bytes("memory", value)) < LEAST_MEMORY:
        raise CascadeError(f"memory={value!r} is too little to work in; the least is '{LEAST_MEMORY // 10**6}MB'")
    return memory


def default_memory(of_cluster: int | None) -> int:
    """A share of what the cluster, the machine or the container has."""
    limits = [of_cluster or psutil.virtual_memory().total]
    for path in () if of_cluster else _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return max(LEAST_MEMORY, int(min(limits) * _DEFAULT_SHARE))


def default_workers() -> int:
    """Polars has already worked out how many cores the machine or the container allows."""
    return pl.thread_pool_size() if "POLARS_MAX_THREADS" not in os.environ else os.cpu_count() or 1
