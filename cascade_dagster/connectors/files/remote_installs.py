"""Makes a remote output's path show its latest commit, behind a barrier that makes other readers fail meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from cascade_dagster.common.concurrency import both, in_parallel
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, names
from cascade_dagster.connectors.files.history import History, written_for
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.manifests import Manifest, StoredFile
from cascade_dagster.connectors.object_stores import copies

_MAX_ROUNDS = 50  # An install needs a further one for each rival commit that it meets.


def remove_barriers(files: Iterable[FileInfo], last_version: float) -> None:
    versions = {file.path: names.barrier_version(file.path) for file in files}
    filesystem.remove(*(path for path, version in versions.items() if version and version <= last_version))


def install(history: History, pending: Manifest, before: Mapping[str, FileInfo] | None) -> dict[str, FileInfo]:
    """Puts up the pending commit's barrier, and copies and deletes until the path shows the latest commit.

    Returns the files at the path. `before` has the engine's files as they were listed before the commit, if known.

    Several processes may do so at once, and a slow one may undo a little of a later commit. So each ends only after it
    has seen that nothing differs.
    """

    def put_up_barrier() -> None:
        if not pending.is_single_file:
            barrier = names.barrier(pending.version, pending.file_format)
            filesystem.write_bytes(f"{history.path}/{barrier}", names.BARRIER_CONTENT)

    copied_commit = None
    if before is None:
        put_up_barrier()
    else:
        leaving, arriving = _differences(pending, before, copied_commit)
        both(put_up_barrier, lambda: _keep(history, leaving))
        _replace(history, pending, leaving, arriving)
        copied_commit = pending.commit_id
    for _ in range(_MAX_ROUNDS):
        listing, head = both(history.listing, lambda: history.read_head()[0])
        assert head is not None
        leaving, arriving = _differences(head, listing, copied_commit)
        if not leaving and not arriving:
            if not head.is_single_file and _replaces_single_file(history, head, before):
                filesystem.remove(history.path)
            return listing
        if history.read_head()[0] != head:  # The listing may have files of the later version, which must not leave.
            continue
        _keep(history, leaving)
        have_all_arrived = _replace(history, head, leaving, arriving)
        copied_commit = head.commit_id
        if not have_all_arrived and listing == history.listing():
            return listing  # The files are lost, which the next reader is told.
    raise CascadeError(f"{history.path} could not be brought up to date, since other runs keep changing it")


def _differences(
    head: Manifest, listing: Mapping[str, FileInfo], copied_commit: str | None
) -> tuple[list[FileInfo], list[str]]:
    """Returns the files that must leave the path, and the names of those that must arrive."""
    wanted = head.files_by_name
    leaving = [entry for name, entry in written_for(head, listing).items() if name not in wanted]
    if head.is_single_file and copied_commit != head.commit_id:  # Its name does not tell its version.
        return leaving, list(wanted)
    return leaving, [name for name, file in wanted.items() if not _has_arrived(listing, name, file)]


def _keep(history: History, leaving: Sequence[FileInfo]) -> None:
    in_parallel(lambda entry: _copy([entry.path], names.kept(history.folder, entry.path), entry.size), leaving)


def _replace(history: History, head: Manifest, leaving: Sequence[FileInfo], arriving: Sequence[str]) -> bool:
    """Returns whether all the new files have arrived."""
    arrived = in_parallel(partial(_copy_into_output, history, head, head.files_by_name), arriving)
    filesystem.remove(*(entry.path for entry in leaving))
    return all(arrived)


def _has_arrived(listing: Mapping[str, FileInfo], name: str, file: StoredFile) -> bool:
    """In Azure, a copy that is pending or has failed leaves an empty object."""
    return name in listing and not listing[name].size == 0 < file.size


def _replaces_single_file(history: History, head: Manifest, before: Mapping[str, FileInfo] | None) -> bool:
    was_folder = bool(before) and "" not in (before or ())
    if was_folder or not (head.previous and filesystem.stat_file(history.path)):
        return False
    previous = history.manifest(head.previous)
    return previous is not None and previous.is_single_file


def _copy_into_output(history: History, head: Manifest, wanted: Mapping[str, StoredFile], name: str) -> bool:
    file = wanted[name]
    staged = [head.pending[file.path]] if head.pending and file.path in head.pending else []
    if not name:  # The next commit writes over a single file, so it is kept at once.
        _copy(staged, history.kept(file), file.size)
    return _copy([*staged, history.kept(file)], f"{history.path}/{name}" if name else history.path, file.size)


def _copy(sources: Sequence[str], destination: str, size: int) -> bool:
    """Copies the first source that still exists. Returns False if none does."""
    for source in sources:
        with suppress(FileNotFoundError):
            copies.copy(source, destination, size)
            return True
    return False
