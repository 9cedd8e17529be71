"""The store's entries, and the pins that keep them from being removed while a run needs them.

    _cascade/KIND/KEY/NAME.manifest    a value that lists files
    _cascade/KIND/KEY/HOLDER/...       the files that one run wrote
    _cascade/KIND/KEY/HOLDER/pin       there while that run uses the entry

Anything here may be lost or damaged, so readers check what they find.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.store import manifests

_PIN = "pin"
_RELEASE = "released"
_UNLEASED_PIN_SECONDS = 3 * 24 * 3600


class EntryKind(StrEnum):
    """What an entry holds. The value is the name of the kind's folder."""

    OP_CACHE = "kept"
    """An op's cached results, its sources' footers, and the checkpoints of its finished tasks."""
    KEY_SET = "key_sets"
    HAND_OFF = "hand_offs"
    """What the ops of one Dagster run pass to each other."""
    CALLS = "calls"
    """One function's remembered calls."""


@dataclass(frozen=True)
class Store:
    root: str

    @property
    def scratch(self) -> str:
        """The parent of the working folders. A run is alive for as long as it holds the lease on its own."""
        return f"{self.root}/scratch"

    def entry(self, kind: EntryKind, key: str) -> Entry:
        return Entry(self, f"{self.root}/{kind}/{key}")

    def entries(self, kind: EntryKind) -> list[Entry]:
        return [Entry(self, child.path) for child in filesystem.children(f"{self.root}/{kind}") if child.is_folder]

    def listings(self, kind: EntryKind) -> dict[Entry, list[filesystem.FileInfo]]:
        """Returns the files of each entry. In an object store, one listing gives them all."""
        folder = f"{self.root}/{kind}"
        if not filesystem.is_remote(folder):  # A disk also has folders without files, which must be cleared.
            return {entry: entry.listing() for entry in self.entries(kind)}
        listings = defaultdict(list)
        for file in filesystem.files_below(folder):
            listings[self.entry(kind, file.path.removeprefix(f"{folder}/").partition("/")[0])].append(file)
        return listings


@dataclass(frozen=True)
class Entry:
    store: Store
    folder: str

    @property
    def key(self) -> str:
        return os.path.basename(self.folder)

    def manifest_path(self, name: str) -> str:
        return f"{self.folder}/{name}{manifests.SUFFIX}"

    def read(self, name: str) -> Any:
        """Returns the value of one of its manifests, or None."""
        return manifests.read(self.manifest_path(name))

    def write(self, name: str, value: object, seconds_saved: float = 0) -> None:
        manifests.write(self.manifest_path(name), value, seconds_saved)

    def listing(self) -> list[filesystem.FileInfo]:
        return list(filesystem.files_below(self.folder))

    def pin(self, holder: str) -> str:
        """Protects the entry from clean-up, and returns the folder for the holder's files.

        A holder that is named after a working folder counts while that folder's lease is held. A Dagster run has no
        process between two ops, and so no lease: its pin counts for three days from its last renewal.
        """
        folder = f"{self.folder}/{holder}"
        filesystem.make_folder(self.folder, private=True)
        filesystem.make_folder(folder, private=True)
        filesystem.write_bytes(f"{folder}/{_PIN}", filesystem.MARK)
        return folder

    def unpin(self, holder: str) -> None:
        """If this fails, the pin lapses by itself in the end."""
        filesystem.tidy(self.folder, lambda: self.remove([f"{self.folder}/{holder}/{_PIN}"]))

    def release(self, holder: str) -> None:
        """Ends a pin for good, for a holder whose pin other processes may yet renew."""
        filesystem.make_folder(f"{self.folder}/{holder}", private=True)
        filesystem.write_bytes(f"{self.folder}/{holder}/{_RELEASE}", filesystem.MARK)

    @contextmanager
    def pinned(self, holder: str) -> Iterator[str]:
        folder = self.pin(holder)
        try:
            yield folder
        finally:
            self.unpin(holder)

    def holders(self, listing: Collection[filesystem.FileInfo]) -> set[str]:
        """Returns the holders whose pins, among the entry's listed files, still count."""
        released = {self.holder_of(file.path) for file in listing if file.name == _RELEASE}
        holders = set()
        for file in listing:
            holder = self.holder_of(file.path)
            if file.name != _PIN or holder in released:
                continue
            if leases.is_working_folder(holder):
                is_live = leases.is_in_use(f"{self.store.scratch}/{holder}")
            else:
                is_live = time.time() - file.modified_ns / 1e9 < _UNLEASED_PIN_SECONDS
            if is_live:
                holders.add(holder)
        return holders

    def holder_of(self, path: str) -> str:
        """Returns the holder in whose folder a file lies, or an empty name for the entry's own manifests."""
        holder, slash, _ = path.removeprefix(f"{self.folder}/").partition("/")
        return holder if slash else ""

    def remove(self, paths: Collection[str]) -> None:
        """Removes files of the entry, and the folders that this leaves empty."""
        filesystem.remove(*paths)
        if filesystem.is_remote(self.folder):
            return
        for folder in {os.path.dirname(path) for path in paths}:
            with suppress(OSError):  # The first folder that is not empty ends the climb.
                while folder.startswith(self.folder):
                    os.rmdir(folder)
                    folder = os.path.dirname(folder)
