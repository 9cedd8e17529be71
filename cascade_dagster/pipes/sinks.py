"""Sinks: a pipe with a place and a way to store it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from cascade_dagster.errors import CascadeError, Origin, check_choice, check_count
from cascade_dagster.logical.nodes import Node
from cascade_dagster.pipes.arguments import Columns, as_keys, stage
from cascade_dagster.pipes.params import written_path
from cascade_dagster.storage import base
from cascade_dagster.storage.file_sinks import MODES, FileSink
from cascade_dagster.storage.formats.base import WritableFormat
from cascade_dagster.storage.manifests import Buckets


@dataclass(frozen=True, eq=False)
class Sink:
    """What `write_parquet`, `write_csv` and `write_ndjson` give, for a flow's `sinks`."""

    node: Node
    target: base.Sink
    origin: Origin


def sink(
    node: Node,
    format: WritableFormat,
    path: str | os.PathLike[str] | None,
    mode: str,
    partition_by: Columns,
    bucket_by: tuple[str, int] | None,
    evolve: bool,
) -> Sink:
    with stage("write"):
        check_format(format, WritableFormat)
    with stage(f"write_{format.name}") as origin:
        check_choice("mode", mode, MODES)
        if mode == "replace_partitions" and not partition_by:
            raise CascadeError("mode='replace_partitions' needs partition_by=, to say which folders it replaces")
        if path and written_path(path).lower().endswith((".gz", ".zst", ".bz2", ".zip")):
            raise CascadeError("outputs are not compressed as a whole; drop that suffix, or write Parquet")
        buckets = None
        if bucket_by is not None:
            if not (isinstance(bucket_by, tuple | list) and len(bucket_by) == 2 and isinstance(bucket_by[0], str)):
                raise CascadeError(f"bucket_by takes one column and a count, as in ('id', 16), not {bucket_by!r}")
            check_count("the number of buckets", bucket_by[1], 1)
            buckets = Buckets(*bucket_by)
        target = FileSink(
            path if path is None else written_path(path), format, mode, as_keys(partition_by), buckets, evolve
        )
        if node.known_schema is not None:
            target.check(node.known_schema)
        return Sink(node, target, origin)


def output_name(name: str) -> str:
    """Flows, outputs and traps name folders and Dagster assets."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}", name):
        raise CascadeError(f"{name!r} is no valid name: start with a letter or digit, and add only those, _ and -")
    return name


def check_format(format: object, kind: type) -> None:
    if not isinstance(format, kind):
        raise CascadeError(f"format must be an instance of a {kind.__name__} class, not {format!r}")


def check_character(option: str, value: str | None) -> None:
    if value is not None and not (
        isinstance(value, str) and len(value) == 1 and value.isascii() and value not in "\r\n"
    ):
        raise CascadeError(f"{option} must be one ASCII character, not {value!r}")
