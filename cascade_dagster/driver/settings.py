"""An engine's settings, checked."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cascade_dagster.common.errors import CascadeError, check_count
from cascade_dagster.connectors import filesystem
from cascade_dagster.driver import machine
from cascade_dagster.driver.branches.layout import Branch
from cascade_dagster.user_code.objects.tokens import TokenRegistry

MIN_MEMORY = 128_000_000
_DEFAULT_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Settings:
    storage: str
    branch: Branch | None
    memory: int | None
    workers: int | None
    partitions: int | None
    spill_rows: int | None
    spill_bytes: int | None
    key_sets: Mapping[str, Any]
    tokens: TokenRegistry
    ray_address: str | None
    show_keys: bool
    retention_hours: float
    reuse_limit: int

    @classmethod
    def of(
        cls,
        *,
        storage: str | os.PathLike[str] | None,
        branch_of: str | os.PathLike[str] | None,
        memory: int | str | None,
        workers: int | None,
        partitions: int | None,
        spill_threshold: int | str | None,
        key_sets: Mapping[str, Any] | None,
        tokens: TokenRegistry | Mapping[int, Any] | str | None,
        ray_address: str | None,
        show_keys: bool,
        retention_hours: float,
        reuse_limit: int | str,
    ) -> Settings:
        """Parses the arguments of `Engine`."""
        spill_rows, spill_bytes = _parse_spill_threshold(spill_threshold)
        # An iterator would be empty in the second run.
        sets = {name: list(keys) if isinstance(keys, Iterator) else keys for name, keys in dict(key_sets or {}).items()}
        root = filesystem.absolute(storage or "cascade_storage")
        branch = None if branch_of is None else Branch.of(root, branch_of)
        return cls(
            storage=root,
            branch=branch,
            memory=None if memory is None else parse_memory(memory),
            workers=workers,
            partitions=partitions,
            spill_rows=spill_rows,
            spill_bytes=spill_bytes,
            key_sets=sets,
            tokens=TokenRegistry.of(tokens).with_site_tokens(),
            ray_address=ray_address or None,
            show_keys=show_keys,
            retention_hours=retention_hours,
            reuse_limit=parse_bytes("reuse_limit", reuse_limit),
        )

    def __post_init__(self) -> None:
        counts = (
            ("workers", self.workers, 0),
            ("partitions", self.partitions, 1),
            ("spill_threshold", self.spill_rows, 1),
        )
        for option, value, minimum in counts:
            if value is not None:
                check_count(option, value, minimum)
        if not isinstance(self.retention_hours, int | float) or self.retention_hours < 0:
            raise CascadeError(f"retention_hours must be 0 or more, not {self.retention_hours!r}")

    @property
    def retention_seconds(self) -> float:
        return self.retention_hours * 3600


def parse_bytes(option: str, value: int | str) -> int:
    """`"512MB"` is 512 million bytes, and `"512MiB"` is 512 times 2 ** 20."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(value), re.IGNORECASE)
    if not match:
        raise CascadeError(f"{option} must be a size such as '512MB' or '2GiB', not {value!r}")
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def _parse_spill_threshold(value: int | str | None) -> tuple[int | None, int | None]:
    """Returns rows and bytes. A bare number counts rows, also as text, which is all that Dagster's config can give."""
    if isinstance(value, str) and not value.isdecimal():
        return None, parse_bytes("spill_threshold", value)
    return int(value) if isinstance(value, str) else value, None


def parse_memory(value: int | str) -> int:
    memory = parse_bytes("memory", value)
    if memory < MIN_MEMORY:
        raise CascadeError(f"memory={value!r} is too little to work in; the least is '{MIN_MEMORY // 10**6}MB'")
    return memory


def default_memory(cluster_memory: int | None) -> int:
    """Returns a share of what the cluster has, or of what this process may use."""
    return max(MIN_MEMORY, int((cluster_memory or machine.memory()) * _DEFAULT_MEMORY_SHARE))


def default_workers() -> int:
    return machine.cores()
