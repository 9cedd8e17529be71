"""The engine's storage folder: where outputs, scratch files and the cache go, and how they are cleared."""

from __future__ import annotations

import time
from dataclasses import dataclass

from cascade_dagster.plan.fingerprints import digest
from cascade_dagster.storage import files, folders, leases
from cascade_dagster.storage.commits import remove_superseded


@dataclass(frozen=True)
class Store:
    root: str

    @property
    def scratch(self) -> str:
        return f"{self.root}/_cascade/scratch"

    @property
    def cache(self) -> str:
        return f"{self.root}/_cascade/key_sets"

    @property
    def hand_offs(self) -> str:
        """For ops in separate processes, which must outlive a failed run so that it can be resumed."""
        return f"{self.root}/_cascade/hand_offs"

    @property
    def _known_outputs(self) -> str:
        return f"{self.root}/_cascade/outputs"

    def output_path(self, parts: tuple[str, ...], partition_key: str | None) -> str:
        """Each partition is an output of its own, so that writing one never touches another."""
        *parents, name = parts
        names = (*(f"{parent}.assets" for parent in parents[:1]), *parents[1:], name)  # a prefix may also be an output
        return "/".join((self.root, *map(folders.escape, names if partition_key is None else (*names, partition_key))))

    def remember(self, output: str) -> None:
        """Outputs can be anywhere, so `vacuum` needs a list of them."""
        files.make_folder(self._known_outputs)
        inside = output.removeprefix(f"{self.root}/")  # stays right if the storage is moved
        if files.stat(entry := f"{self._known_outputs}/{digest(inside)}") is None:
            files.write_bytes(entry, inside.encode())

    def clear_leftovers(self, retention_seconds: float) -> None:
        """Cached key sets and hand-offs that no run has used for this long."""
        oldest = time.time_ns() - retention_seconds * 1e9
        cached = files.children(self.cache)
        in_use = {entry.name[:32] for entry in cached if entry.modified_ns > oldest and retention_seconds}
        for entry in cached:
            if entry.name[:32] not in in_use:
                files.remove(entry.path)
        for run in files.children(self.hand_offs):
            if not retention_seconds or all(entry.modified_ns <= oldest for entry in files.files_below(run.path)):
                files.remove_tree(run.path)

    def vacuum(self) -> None:
        for entry in files.children(self._known_outputs):
            path = files.read_bytes(entry.path).decode()
            remove_superseded(path if path.startswith("/") or files.is_remote(path) else f"{self.root}/{path}", 0)
        leases.remove_abandoned(self.scratch)
        self.clear_leftovers(0)
