"""Makes a manifest an output's current version, whole or not at all, and recovers from a crash.

A commit first records its manifest as pending, then changes the output's path, and then records it as done. On a disk
it holds a lock, and takes effect at the swap: one that died before that is undone. In an object store it takes effect
at the conditional put of the pending manifest, and whoever finds one finishes it.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, leases, manifests, names
from cascade_dagster.connectors.files import remote_installs
from cascade_dagster.connectors.files.history import History, State
from cascade_dagster.connectors.files.swaps import Swap
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.manifests import Manifest, Version, Writer
from cascade_dagster.connectors.object_stores import objects


@dataclass(frozen=True)
class Change:
    """The next version. `staged` says, by its path in the manifest, where each file that the output lacks is now."""

    manifest: Manifest
    staged: Mapping[str, str]


def new_commit_id() -> str:
    return os.urandom(8).hex()


def staging_folder(history: History) -> AbstractContextManager[str]:
    def may_remove() -> bool:
        """A pending commit in an object store still needs its staged files."""
        head = history.read_head()[0] if history.is_remote else None
        return head is None or head.pending is None

    return leases.working_folder(history.folder, may_remove)


def read_state(history: History) -> State:
    """Returns the output's state. It first recovers from any crash, unless this process lacks the right to."""
    with history.locked(fcntl.LOCK_SH):
        state = history.state()
        has_unfinished_swap = not history.is_remote and os.path.isdir(Swap(history).folder)
    if has_unfinished_swap or (state.head and state.head.pending is not None):
        with filesystem.unless_denied(), history.locked():
            return recover(history)
    return state


def peek_state(history: History) -> State:
    """Returns the state of an output that this process may only read: it takes no lock, and recovers from no crash."""
    while True:
        state = history.state()
        if history.is_remote or history.read_head()[0] == state.head:  # Otherwise a commit overtook the listing.
            return state


def recover(history: History) -> State:
    """Finishes or undoes a pending commit, and returns the state after that. On a disk, the caller holds the lock."""
    if not history.is_remote:
        Swap(history).clear()
    while True:
        state = history.state()
        head = state.head
        if head is None or head.pending is None:
            return state
        if history.is_remote:
            _finish_remotely(history, head, state.head_etag, None)
        elif history.shows(head, history.listing()):
            _finish_on_disk(history, head)
        elif previous := history.manifest(head.version - 1):
            filesystem.replace_bytes(history.head_path, manifests.encode(previous))
        else:
            filesystem.remove(history.head_path)


def commit(history: History, commit_id: str, writer: Writer, change: Callable[[State], Change]) -> Version:
    """`change` is asked again if another commit wins the race. Files that have no lasting name yet are given one."""
    try:
        filesystem.make_folder(history.kept_folder)
        with history.locked():
            while True:
                state = recover(history)
                wanted = change(state)  # It may refuse, and then not even an import should happen.
                if state.is_unrecorded:
                    _import(history, state)
                elif committed := _attempt(history, state, _numbered(state, wanted, commit_id, writer)):
                    return committed
    except (OSError, CascadeError):
        if (committed := outcome(history, commit_id)) is None:
            raise
        return committed


def outcome(history: History, commit_id: str) -> Version | None:
    """Returns the version that a commit made, if it took effect before it was interrupted."""
    with history.locked():
        state = recover(history)
        for manifest in history.retained(state.head) if state.head else ():
            if manifest.commit_id == commit_id:
                return history.version(manifest, state.engine_files)
    return None


def import_unrecorded(history: History) -> None:
    """If the path shows an unrecorded version, and nothing else, commits that as the first of its history."""
    if not read_state(history).is_unrecorded:
        return
    filesystem.make_folder(history.kept_folder)
    with history.locked():
        state = recover(history)
        if state.version and state.is_unrecorded and not state.foreign_files and not state.version.lost:
            _import(history, state)


def import_neighbours(history: History, pattern: str) -> None:
    """Imports the other partitions, once. Unrecorded ones keep old versions inside the root, which misleads readers.

    `pattern` matches their paths below the root.
    """
    done_marker = f"{names.beside(history.root)}/below/.migrated-{zlib.crc32(pattern.encode()):08x}"
    if history.root == history.path or filesystem.stat(done_marker):
        return
    paths = [path for path in history.unrecorded_neighbours() if re.fullmatch(pattern, path[len(history.root) + 1 :])]
    filesystem.in_parallel(lambda path: import_unrecorded(History.of(path, history.root)), paths)
    filesystem.write_bytes(done_marker, b"")


def _import(history: History, state: State) -> None:
    """Files that are lost are left out, since only a write that replaces them gets this far."""
    version = state.version
    assert version is not None
    writes = [
        write.with_files(file for file in write.files if file.path in version.entries)
        for write in version.manifest.writes
    ]
    staged = {name: entry.path for name, entry in version.entries.items()}
    change = Change(version.manifest.but(writes=tuple(writes)), staged)
    _attempt(history, state, _numbered(state, change, new_commit_id(), Writer()))


def _numbered(state: State, change: Change, commit_id: str, writer: Writer) -> Manifest:
    """Returns the pending manifest, with the next version's number and a lasting name for each new file."""
    head = state.head
    number, output_id = (head.version + 1, head.output_id) if head else (1, os.urandom(4).hex())
    positions = itertools.count()
    pending, writes = {}, []
    for write in change.manifest.writes:
        files = []
        for file in write.files:
            path, position = file.path, next(positions)
            if names.output_id_in(path) != output_id:
                path = file.folder + names.part(number, position, output_id, change.manifest.file_format)
            if file.path in change.staged:
                pending[path] = change.staged[file.path]
            files.append(msgspec.structs.replace(file, path=path))
        writes.append(write.with_files(files))
    return change.manifest.but(
        output_id=output_id,
        version=number,
        previous=state.version.manifest.version if state.version and not state.is_unrecorded else None,
        time=time.time(),
        commit_id=commit_id,
        committed_by=writer,
        writes=tuple(writes),
        pending=pending,
    )


def _attempt(history: History, state: State, manifest: Manifest) -> Version | None:
    """Returns None if another commit came first."""
    if state.head:  # Nobody reads this file while its version is the head, so it can be written in place.
        filesystem.write_bytes(history.superseded_path(state.head.version), manifests.encode(state.head))
    if history.is_remote:
        if not (etag := objects.put_if_unchanged(history.head_path, manifests.encode(manifest), state.head_etag)):
            return outcome(history, manifest.commit_id)
        listing = _finish_remotely(history, manifest, etag, state)
    else:
        _commit_on_disk(history, state, manifest)
        listing = history.listing()
    # The files are described as they are listed, so that they have the same identity here as for any later reader.
    return history.version(manifest.but(pending=None), listing)


def _commit_on_disk(history: History, state: State, manifest: Manifest) -> None:
    """Three things must each survive a power cut before the next begins: the files, the pending manifest, the swap."""
    swap = Swap(history)
    new_files = _keep_files(history, state, manifest)
    new_folders = swap.prepare(manifest, state.engine_files)
    superseded = [history.superseded_path(state.head.version)] if state.head else []
    # Synced together, they share one commit of the file system's journal.
    filesystem.sync_all([*new_files, *new_folders, *superseded, history.kept_folder])
    filesystem.replace_bytes(history.head_path, manifests.encode(manifest))
    swap.install()
    _finish_on_disk(history, manifest)


def _keep_files(history: History, state: State, manifest: Manifest) -> list[str]:
    """Links the new files into the history, and any present one that it lacks, as after a copy from S3.

    Returns the files that it linked, which are not yet synced.
    """
    kept = set(os.listdir(history.kept_folder))
    present = {name: entry.path for name, entry in state.engine_files.items() if names.output_id_in(name)}
    linked = []
    for name, source in (present | (manifest.pending or {})).items():
        link = names.kept(history.folder, name)
        if os.path.basename(link) not in kept:
            filesystem.duplicate(source, link, 0)
            kept.add(os.path.basename(link))
            linked.append(link)
    return linked


def _finish_on_disk(history: History, head: Manifest) -> None:
    """Each step can be repeated, and the last removes the reason to."""
    if head.version == 1:
        history.remove_unrecorded(is_imported=True)
    Swap(history).clear()
    # If a power cut brings the pending manifest back, the next run only repeats this.
    filesystem.replace_bytes(history.head_path, manifests.encode(head.but(pending=None)), may_revert=True)


def _finish_remotely(history: History, head: Manifest, etag: str | None, before: State | None) -> dict[str, FileInfo]:
    """Returns the files at the path. `before` is the state that the commit was made on, if this process made it.

    Each step can be repeated, and the last removes the reason to.
    """
    listing = remote_installs.install(history, head, before.engine_files if before else None)
    if head.version == 1 and any(map(history.is_of_unrecorded, listing)):
        history.remove_unrecorded(is_imported=True)
    remote_installs.remove_barriers(listing.values(), head.version)
    objects.put_if_unchanged(history.head_path, manifests.encode(head.but(pending=None)), etag)
    return listing
