"""The engine's storage folder: where outputs and the store lie, and how they are vacuumed."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.files import commits, folders, retention
from cascade_dagster.connectors.files.history import History
from cascade_dagster.store import clean_up
from cascade_dagster.store.entries import Store
from cascade_dagster.user_code.digests import digest


@dataclass(frozen=True)
class Storage:
    root: str
    is_branch: bool = False
    """Whether it must leave alone any output elsewhere that it wrote before it became a branch."""
    is_read_only: bool = False

    @property
    def store(self) -> Store:
        return Store(f"{self.root}/_cascade")

    @property
    def _registry(self) -> str:
        """A folder with a small file for each output that was written, since outputs can lie anywhere."""
        return f"{self.root}/_cascade/outputs"

    def output_path(self, key: tuple[str, ...], partition_key: str | None) -> str:
        """Each partition is an output of its own, so that writing one never touches another."""
        names = list(key)
        if len(names) > 1:
            names[0] += ".assets"  # The key's prefix may also be the name of an output.
        if partition_key is not None:
            names.append(partition_key)
        return "/".join([self.root, *map(folders.escape, names)])

    def remember(self, output: str, root: str) -> None:
        """Adds an output to the registry, where `vacuum` and `history` find it."""
        # Paths within the storage are relative, so that they stay right if it is moved.
        paths = [path.removeprefix(f"{self.root}/") for path in (output, root)]
        record = f"{self._registry}/{digest(*paths)}"

        def register() -> None:
            if filesystem.stat_file(record) is None:
                filesystem.make_folder(self._registry)
                filesystem.write_bytes(record, "\0".join(paths).encode())

        filesystem.tidy(record, register)  # If this fails, the output's next write registers it.

    def history_of(self, output: str | os.PathLike[str], partition_key: str | None) -> History | None:
        """Finds the output under this name or asset key, or the one that a sink of this name wrote elsewhere."""
        name = os.fspath(output)
        if type(output) is not str or not re.fullmatch(r"[\w-]+(?:/[\w-]+)*", name):
            return None
        in_storage = History.of(self.output_path(tuple(name.split("/")), partition_key))
        state = commits.peek_state(in_storage) if self.is_read_only else commits.read_state(in_storage)
        if state.is_known:
            return in_storage
        matches = [history for history in self._histories() if _was_written_by(history, name, partition_key)]
        if len(matches) > 1:
            raise CascadeError(f"{name!r} was written to {matches[0].path} and to {matches[1].path}; give a path")
        return matches[0] if matches else None

    def vacuum(self, *, keep_in_use: bool) -> None:
        for history in self._histories():
            retention.vacuum(history)
        leases.remove_abandoned(self.store.scratch)
        clean_up.vacuum(self.store, keep_in_use=keep_in_use)

    def _histories(self) -> list[History]:
        histories = filesystem.in_parallel(self._registered_history, filesystem.children(self._registry))
        return list(dict.fromkeys(filter(None, histories)))

    def _registered_history(self, record: filesystem.FileInfo) -> History | None:
        """Returns None for a record that is still being written, and so is empty."""
        paths = [self._absolute(path) for path in filesystem.read_bytes(record.path).decode().split("\0") if path]
        if not paths or (self.is_branch and not paths[0].startswith(f"{self.root}/")):
            return None
        return History.of(*paths)

    def _absolute(self, path: str) -> str:
        return path if path.startswith("/") or filesystem.is_remote(path) else f"{self.root}/{path}"


def _was_written_by(history: History, sink_name: str, partition_key: str | None) -> bool:
    manifest, _ = history.read_head()
    writes = manifest.writes if manifest else ()
    return any(
        write.sink.endswith(f"/{sink_name}") and partition_key in (None, write.partition_key) for write in writes
    )
