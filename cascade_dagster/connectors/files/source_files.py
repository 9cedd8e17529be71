"""What a run finds at a path: other programs' files as they are listed, and each output as one whole version."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, names
from cascade_dagster.connectors.files import commits, retention
from cascade_dagster.connectors.files.history import (
    History,
    has_engine_file,
    is_data_file,
    is_engine_file,
    plain_listing,
    unrecorded_version,
)
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.listing import Tree, find_files, fixed_part, refuse_tables
from cascade_dagster.connectors.manifests import Manifest, StoredFile, Version, Writer, stored_identity

_TICK_NS = 20 * 10**6  # Linux stamps files by a clock that is up to 10 ms behind.
_COARSE_TICK_NS = 2 * 10**9  # For file systems whose times are whole hundredths of a second, or coarser.


class MissingError(CascadeError):
    """There is nothing at the path."""


@dataclass(frozen=True, slots=True)
class SourceFile:
    """`entry` is where to read the file, `display_path` is its path for users, and `relative` the end of that.

    A file that the engine wrote comes with its record, and with its output's manifest, less the list of files.
    """

    entry: FileInfo
    display_path: str
    relative: str
    stored: StoredFile | None = None
    manifest: Manifest | None = None
    etag: str = ""
    version_salt: str = ""
    """Sets apart a file whose times may not show its next change."""
    archive: FileInfo | None = None
    """The archive that it is a member of."""
    identity: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", self._identity())

    @property
    def container(self) -> FileInfo:
        """The file that a disk or an object store has for it."""
        return self.archive or self.entry

    @property
    def may_change(self) -> bool:
        return bool(self.entry.stamp)

    def _identity(self) -> str:
        if self.stored:
            return stored_identity(self.stored, self.etag)
        entry = self.entry
        return f"{self.display_path}\0{entry.size} {entry.modified_ns} {entry.stamp}{self.version_salt}"


@dataclass(frozen=True)
class Listing:
    files: tuple[SourceFile, ...]
    plain: Sequence[tuple[FileInfo, str]]
    """The path as any program would list it, so that a sensor can tell a change without opening any output."""
    empty: Version | None = None
    """The output at the path, if it has neither rows nor files."""


def files_of(version: Version) -> list[SourceFile]:
    """A file that is lost has an entry without a path."""
    layout = version.manifest.but(writes=())
    lost = FileInfo("")
    return [
        SourceFile(
            entry=version.entries.get(file.path, lost),
            display_path=version.display_path(file),
            relative=file.path,
            stored=file,
            manifest=layout,
            etag=version.etags.get(file.path, ""),
        )
        for file in version.manifest.files
    ]


def check_none_lost(files: Iterable[SourceFile]) -> None:
    for file in files:
        if not file.entry.path:
            raise CascadeError(
                f"{file.display_path} is missing from a stored output, or was changed; write the output again"
            )


def find(path: str, writer: Writer | None = None, *, is_read_only: bool = False) -> Listing:
    """`writer` is the run that asks: a retry does not see what its earlier attempts committed.

    With `is_read_only`, a commit that a crash left unfinished stays so.
    """
    tree = Tree()
    plain = plain_listing(path, tree)
    top, patterns = fixed_part(path, tree)
    is_one_file = not patterns and [entry.path for entry, _ in plain] == [top]
    if not is_one_file:
        refuse_tables({entry.path.rpartition("/")[0] for entry, _ in plain}, tree)
    outputs = _outputs(top, tree, writer, is_folder_of_files=bool(plain) and not is_one_file, is_read_only=is_read_only)
    if not outputs:
        return _listing(path, [SourceFile(entry, entry.path, name) for entry, name in plain], plain)

    stored: dict[str, SourceFile] = {}
    for output, version in outputs.items():
        if version:
            stored |= {file.display_path: file for file in files_of(replace(version, path=output))}
    if top in stored:
        return _listing(path, [replace(stored[top], relative=top.rpartition("/")[2])], plain)
    if is_one_file and top in outputs:
        return _listing(path, [], plain)

    # The path is matched again, against the files of the outputs' manifests in place of those that were listed.
    entries = [
        entry
        for entry, _ in plain
        if not is_engine_file(entry.path) or outputs.keys().isdisjoint(names.upwards(entry.path))
    ]
    entries += (FileInfo(file) for file in stored if file.startswith(f"{top.rstrip('/')}/"))
    tree = Tree()
    tree.hold(top, entries)
    files = [
        replace(stored[entry.path], relative=name) if entry.path in stored else SourceFile(entry, entry.path, name)
        for entry, name in find_files(path, tree)
    ]
    if not files:
        for version in outputs.values():
            if version and not version.manifest.files:
                return Listing((), plain, version)
    return _listing(path, files, plain)


def _listing(path: str, files: list[SourceFile], plain: list[tuple[FileInfo, str]]) -> Listing:
    if not files:
        raise MissingError(f"{path} does not exist, or holds no data files")
    check_none_lost(files)
    return Listing(tuple(_with_reliable_identities(files)), plain)


def _with_reliable_identities(files: list[SourceFile]) -> list[SourceFile]:
    """A second change within one tick of the clock would leave a file's times as they are.

    So a short tick is waited out, and a file that was changed within a long one gets an identity that never recurs.
    """
    change_times = list(map(_change_time_ns, files))
    now = time.time_ns()
    if waits := [changed + _TICK_NS - now for changed in change_times if 0 <= now - changed < _TICK_NS]:
        time.sleep(max(waits) / 1e9)
    for position, changed in enumerate(change_times):
        if now < (changed + _COARSE_TICK_NS if changed % 10**7 == 0 else changed):
            files[position] = replace(files[position], version_salt=f" {uuid.uuid4().hex}")
    return files


def _change_time_ns(file: SourceFile) -> int:
    """Returns 0 for a file whose identity does not rest on its times."""
    if file.stored or filesystem.is_remote(file.entry.path):
        return 0
    return int(file.entry.stamp.partition(":")[2] or 0)


def _outputs(
    top: str, tree: Tree, writer: Writer | None, *, is_folder_of_files: bool, is_read_only: bool
) -> Mapping[str, Version | None]:
    """Returns the outputs that the listing met. None is one that did not exist before this run's first attempt."""
    # A folder looks empty to a listing that a commit overtakes.
    folders = [folder for folder, paths in tree.listed.items() if not paths or has_engine_file(paths)]
    if folders or not is_folder_of_files:  # Otherwise all the files are other programs', and no history says more.
        folders.insert(0, top)
    if is_data_file(top):
        folders.insert(1, top.rpartition("/")[0])
    candidates = list(dict.fromkeys(path for folder in folders for path in names.outputs_holding(folder)))

    def output_at(path: str) -> dict[str, Version | None]:
        if (history := History.find(path)) is None:
            version = unrecorded_version(path)
            return {path: version} if version else {}
        state = commits.peek_state(history) if is_read_only else commits.read_state(history)
        version = retention.visible_to(writer, history, state)
        # With none of the manifest's files, it is a backup that the user has put there: an ordinary folder.
        return {path: version} if state.version and (state.version.entries or not state.version.lost) else {}

    outputs: dict[str, Version | None] = {}
    for output in filesystem.in_parallel(output_at, candidates):
        outputs |= output
    return outputs
