"""An output's retained versions: listing them, reading one as a retry sees it, restoring one, and removing them."""

from __future__ import annotations

import datetime as dt
import math
import os
import time
from dataclasses import dataclass, replace
from itertools import takewhile

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, leases, names
from cascade_dagster.connectors.files import commits, remote_installs
from cascade_dagster.connectors.files.commits import Change
from cascade_dagster.connectors.files.history import History, State
from cascade_dagster.connectors.manifests import Manifest, Version, Writer


@dataclass(frozen=True)
class StoredVersion:
    """A version of an output that is still retained: its `id`, the `time` of its commit, and all its `rows`."""

    id: int
    time: dt.datetime
    rows: int

    @classmethod
    def of(cls, manifest: Manifest) -> StoredVersion:
        return cls(manifest.version, dt.datetime.fromtimestamp(manifest.time, dt.UTC), manifest.rows)


def versions(history: History) -> list[StoredVersion]:
    return list(map(StoredVersion.of, _retained(history, commits.read_state(history))))


def _retained(history: History, state: State) -> list[Manifest]:
    recorded = history.retained(state.head) if state.head else ()
    committed = [manifest for manifest in recorded if manifest.pending is None]
    return committed or ([state.version.manifest] if state.version else [])


def current(path: str, writer: Writer | None = None) -> Version | None:
    history = History.of(path)
    version = visible_to(writer, history, commits.read_state(history))
    return version and replace(version, path=path)


def version_name(manifest: Manifest | None) -> str:
    """Returns the name for a `VersionRead`. An unrecorded version keeps its name when an import gives it an id."""
    if manifest is None:
        return ""
    is_imported = manifest.version == 1 and not manifest.committed_by.run
    return "imported" if is_imported else f"{manifest.version} of {manifest.output_id}"


def visible_to(writer: Writer | None, history: History, state: State) -> Version | None:
    """Returns the version that the path shows, but for a retry, without what its earlier attempts committed."""
    version = state.version
    if version is None or writer is None:
        return version
    while writer.must_not_see(version.manifest.committed_by) and not _only_appended(version.manifest):
        if version.manifest.previous is None:
            return None
        if (previous := history.manifest(version.manifest.previous)) is None:
            raise CascadeError(
                f"an earlier attempt of this run replaced {history.path}, and the rows before that are no longer "
                "retained; start a new run"
            )
        version = history.version(previous, state.engine_files)
    if version.manifest.committed_by.attempt != writer.attempt:
        _check_not_overtaken(writer, history, state, version.manifest)
    return version.only(lambda write: not (write.is_append and writer.must_not_see(write.writer)))


def _only_appended(manifest: Manifest) -> bool:
    writes = (write for write in manifest.writes if write.writer == manifest.committed_by)
    return all(write.is_append and write.partition_key is None for write in writes)


def _check_not_overtaken(writer: Writer, history: History, state: State, manifest: Manifest) -> None:
    """Raises if this version, which another writer committed, builds on an earlier attempt's changes."""
    if writer.is_retry and writer.run_tag in manifest.applied_runs:
        raise overtaken(history.path)
    writes = list(manifest.writes)
    if writer.is_retry and state.head:
        # A later commit may have rewritten the earlier attempt's files, so that only an old manifest shows it.
        for earlier in history.retained(state.head):
            if earlier.version <= manifest.version:
                writes += earlier.writes
    if any(writer.must_not_see(write.writer) and not write.is_append for write in writes):
        raise overtaken(history.path)


def overtaken(name: str) -> CascadeError:
    return CascadeError(
        f"an earlier attempt of this run changed {name}, which it also reads, and another writer has changed it since; "
        "to apply the flow to the rows as they are now, start a new run"
    )


def restore(history: History, id: object) -> StoredVersion:
    state = commits.read_state(history)
    retained = {str(manifest.version): manifest for manifest in _retained(history, state)}
    if (manifest := retained.get(str(id))) is None:
        raise CascadeError(f"{history.path} has no version {id!r}; those retained are {', '.join(retained)}")
    version = history.version(manifest, state.engine_files) if state.head else state.version
    assert version is not None
    with commits.staging_folder(history) as staging:
        # The files are staged like new ones, so that no clean-up can remove them between here and the commit.
        staged = {file.path: f"{staging}/_{number}.staged" for number, file in enumerate(manifest.files)}
        for file in manifest.files:
            entry = version.entries.get(file.path)
            present = entry and filesystem.stat(entry.path)
            if present is None or present.size != file.size:
                raise CascadeError(f"version {id} of {history.path} has lost a file, and cannot be restored")
        filesystem.in_parallel(
            lambda file: filesystem.duplicate(version.entries[file.path].path, staged[file.path], file.size),
            manifest.files,
        )

        def change(state: State) -> Change:
            check_no_foreign_files(history, state)
            return Change(manifest, staged)

        return StoredVersion.of(commits.commit(history, commits.new_commit_id(), Writer(), change).manifest)


def check_no_foreign_files(history: History, state: State) -> None:
    for name in state.foreign_files:
        if not name:
            what = "has been changed by another program" if state.head else "is a file that the engine did not write"
            raise CascadeError(f"{history.path} {what}; move it away, or choose another path")
        if history.is_of_another_output(name):
            raise CascadeError(
                f"{history.path} holds {name!r}, of another output: an asset's partitions, or a copy made without its "
                f"history, {os.path.basename(names.beside(history.root))}. Move the folder away, or choose another path"
            )
        raise CascadeError(f"{history.path} holds {name!r}, which the engine did not write; move it away")


def remove_superseded(history: History, retention_seconds: float) -> None:
    """Removes the versions that were replaced at least this long ago, with the files that only they had."""
    cutoff_ns = time.time_ns() - retention_seconds * 1e9

    def has_expired(version: int) -> bool:
        entry = filesystem.stat(history.superseded_path(version))
        return entry is None or entry.modified_ns <= cutoff_ns

    # Most runs end here, since not even the oldest version has expired.
    if retention_seconds and history.earliest_replacement_ns() > cutoff_ns:
        return
    with history.locked():
        # This is listed first, since in an object store a rival commit may keep further files at any time.
        unused = {entry.path for entry in filesystem.files_below(history.kept_folder)}
        state = commits.recover(history)
        if state.head:
            shown = state.version.manifest.version if state.version else None
            oldest_first = [version for version in reversed(history.superseded(state.head)) if version != shown]
            expired = takewhile(has_expired, oldest_first) if retention_seconds else oldest_first
            filesystem.remove(*map(history.superseded_path, expired))
            if state.version is None and not retention_seconds:  # The user has removed the output.
                filesystem.remove(history.head_path, history.superseded_path(state.head.version))
            else:
                for manifest in history.retained(state.head):
                    unused.difference_update(map(history.kept, manifest.files))
        filesystem.remove(*unused)


def vacuum(history: History) -> None:
    """Removes all superseded versions, and what dead runs left."""
    remove_superseded(history, 0)
    leases.remove_abandoned(history.folder)
    head, _ = history.read_head()
    history.remove_unrecorded(is_imported=head is not None)
    if history.is_remote and not (head and head.pending is not None):
        remote_installs.remove_barriers(filesystem.children(history.path), math.inf)
