"""The store of stages on disk: for each op and place of its outputs, a shelf of blocks and their manifests.

Each run's tasks write into a folder of that run. What a finished run does not list on the shelf is removed; what a
failed one leaves is there for the next to go on from. Anything here may be lost or damaged, and is then made again.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cascade_dagster.errors import PACKAGE_FOLDER, CascadeError
from cascade_dagster.frames import MIB
from cascade_dagster.logical.fingerprints import digest
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.storage import files, leases

WORTH = "worth"
"""The name of the manifest with the seconds that a shelf's results took."""

_UNUSED_DAYS = 35
_SWEEP_SECONDS = 3600


@cache
def build() -> str:
    """Of the engine and the libraries that decide rows. It is also the version of the format of manifests."""
    sources = (path.stat() for path in sorted(Path(PACKAGE_FOLDER).rglob("*.py")))
    libraries = (
        getattr(sys.modules.get(name), "__version__", None) or version(name) for name in ("polars", "pyarrow", "numpy")
    )
    return digest(sys.version, *libraries, *(f"{each.st_size} {each.st_mtime_ns}" for each in sources))


def write_manifest(path: str, value: Any) -> None:
    """It is not synced, since a torn one fails its checksum."""
    data = pickle.dumps(value)
    unfinished = path if files.is_remote(path) else f"{path}.{uuid.uuid4().hex[:8]}"
    files.write_bytes(unfinished, digest(build(), data).encode() + data)
    if unfinished != path:
        os.replace(unfinished, path)


def read_manifest(path: str) -> Any:
    """None if it is missing, damaged or of another build."""
    with suppress(OSError, CascadeError):
        data = files.read_bytes(path)
        if data[:32] == digest(build(), data[32:]).encode():
            return pickle.loads(data[32:])
    return None


def are_whole(found: Iterable[Blocks]) -> bool:
    with suppress(CascadeError):
        for blocks in found:
            for _ in blocks.read(4 * MIB):
                pass
        return True
    return False


@dataclass(frozen=True)
class Shelf:
    """`run` is the scratch folder of the run that uses it. A run is alive while it has that folder's lease."""

    folder: str
    run: str

    @property
    def own(self) -> str:
        return f"{self.folder}/{os.path.basename(self.run)}"

    @cached_property
    def listing(self) -> dict[str, files.Entry]:
        """The files that were there when the run began."""
        return {entry.path: entry for entry in files.files_below(self.folder)}

    def has(self, blocks: Blocks) -> bool:
        ends = blocks.index["offset"] + blocks.index["length"]
        return all(
            path in self.listing and self.listing[path].size >= ends[blocks.index["file"] == number].max(initial=0)
            for number, path in enumerate(blocks.paths)
        )

    def remove_all_but(self, wanted: Collection[str]) -> list[files.Entry]:
        """Those of other live runs stay too. Gives the wanted files."""
        entries = list(files.files_below(self.folder))
        runs = [entry.path for entry in files.children(self.folder) if entry.is_folder]
        leased = (f"{os.path.dirname(self.run)}/{os.path.basename(run)}" for run in runs)
        live = {run for run, lease in zip(runs, leased, strict=True) if run != self.own and leases.is_in_use(lease)}
        files.remove(*(e.path for e in entries if e.path not in wanted and os.path.dirname(e.path) not in live))
        for folder in (*(run for run in runs if run not in live), self.folder):
            with suppress(OSError):  # unless it is empty
                os.rmdir(folder)
        return [entry for entry in entries if entry.path in wanted]


def sweep(root: str, run: str, limit: float, added: float = float("inf")) -> None:
    """Keeps all the shelves within the limit. Those that save the least time for their bytes and age go first.

    Looking at them all takes time, so it waits for an hour to pass or for much to be `added` by the `run` that ends.
    """
    marker = files.stat(f"{root}/swept")
    if marker and added < limit / 1000 and time.time() - marker.modified_ns / 1e9 < _SWEEP_SECONDS:
        return
    found = []
    for entry in (entry for entry in files.children(root) if entry.is_folder):
        held = list(files.files_below(entry.path))
        days = (time.time_ns() - max((each.modified_ns for each in held), default=0)) / 86_400e9
        found.append((Shelf(entry.path, run), sum(each.size for each in held), days))
    total = sum(size for _, size, _ in found)

    def usefulness(shelf: Shelf, size: int, days: float) -> float:
        seconds = read_manifest(f"{shelf.folder}/{WORTH}") if total > limit else 0
        return -1 if size > limit else float(seconds or 1) / max(size, 1) / (1 + max(days, 0))

    for shelf, size, days in sorted(found, key=lambda each: usefulness(*each)):
        if total > limit or days > _UNUSED_DAYS:
            shelf.remove_all_but(())
            total -= size
    if limit > 0 and found:
        files.write_bytes(f"{root}/swept", b"")
    else:
        files.remove(f"{root}/swept")
