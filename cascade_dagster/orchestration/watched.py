"""The files that an output is made from: what a materialization records of them, and how they are now."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.fingerprints import reachable
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.ops import Output
from cascade_dagster.pipes.params import as_template
from cascade_dagster.pipes.running import KeySet
from cascade_dagster.runners.code import functions_of
from cascade_dagster.storage import files
from cascade_dagster.storage.datasets import listing_key
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.found import fingerprint

SOURCES = "cascade/sources"
"""Materialization metadata: for each path as it is written, a fingerprint of the files that were read there."""


def key_sets_of(output: Output) -> set[str]:
    nodes = inputs_first([output.node])
    names = {node.key_set for node in nodes if isinstance(node, n.Membership) and node.key_set}
    return names | {each.name for each in reachable((function for _, function in functions_of(nodes)), KeySet)}


def templates_of(output: Output, key_sets: Mapping[str, Any]) -> list[str]:
    sources = (node for node in inputs_first([output.node]) if isinstance(node, n.ExternalSource))
    sets = (key_sets.get(name) for name in sorted(key_sets_of(output) if key_sets else ()))
    set_paths = (as_template(path) for path in sets if isinstance(path, str | os.PathLike))
    return list(dict.fromkeys([*(path for node in sources for path in node.source.paths), *set_paths]))


def record(output: Output, snapshots: Snapshots, key_sets: Mapping[str, Any]) -> dict[str, Any]:
    keys = {template: listing_key(snapshots.path(template)) for template in templates_of(output, key_sets)}
    read = {template: snapshots.found[key].fingerprint for template, key in keys.items() if key in snapshots.asked}
    return {SOURCES: dg.MetadataValue.json(read)} if read else {}


@dataclass(frozen=True)
class Present:
    """The files that one path has now."""

    path: str
    found: list[tuple[Entry, str]]
    fingerprint: str

    @classmethod
    def of(cls, path: str, found: list[tuple[Entry, str]]) -> Present:
        return cls(path, found, fingerprint(found))

    @property
    def newest(self) -> Entry:
        return max((entry for entry, _ in self.found), key=lambda entry: entry.modified_ns)

    def was_read(self, recorded: str | None, when: float) -> bool:
        """Without a record, as for rows that came through a checkpoint, the files' times decide."""
        return recorded == self.fingerprint if recorded else not self.found or self.newest.modified_ns / 1e9 <= when

    def truncated(self) -> Entry | None:
        """A Parquet file gets its footer last. On S3 an object appears whole, so there is nothing to wait for."""
        for entry, _ in self.found:
            is_parquet = entry.name.endswith(".parquet") and not files.is_remote(entry.path)
            try:
                if is_parquet and (entry.size < 8 or files.read_range(entry.path, entry.size - 4, 4) != b"PAR1"):
                    return entry
            except OSError:
                return entry
        return None
