"""A branch's outputs of files: each hides the original at its path, and starts from the rows that a write leaves."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, names
from cascade_dagster.connectors.files import archive_members, commits, retention, source_files
from cascade_dagster.connectors.files.commits import Change
from cascade_dagster.connectors.files.history import History, State, real_path
from cascade_dagster.connectors.files.source_files import Listing, MissingError, SourceFile
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.listing import Tree, find_files, fixed_part
from cascade_dagster.connectors.manifests import Manifest, Version, Writer
from cascade_dagster.connectors.sinks import Destination, Sink, version_key
from cascade_dagster.connectors.write_policy import VersionRead
from cascade_dagster.driver.branches.layout import Branch, Record, add_record, copy_file, is_within
from cascade_dagster.user_code.digests import digest

SEED = "copy of the parent"
"""The run of a commit that only copies the original. Until another follows, the branch has not made the output."""

_KIND = "files"


class _OutputRecord(Record, frozen=True):
    path: str
    """Below the branch's storage."""


class _SeedNotNeededError(Exception):
    """Another run has committed to the copy meanwhile."""


def made_version(copy: str, writer: Writer | None = None) -> Version | None:
    """Returns the output at a path in the branch, if the branch has written it."""
    version = retention.current(copy, writer)
    return version if version and version.manifest.committed_by.run != SEED else None


def original_version(branch: Branch, path: str) -> Version | None:
    original = branch.original_of(path)
    version = commits.peek_state(History.of(original)).version
    return version and replace(version, path=original)


def current(branch: Branch, path: str, writer: Writer | None = None) -> Version | None:
    """Returns the output that the branch sees at the path: its own, or else the original."""
    return made_version(branch.copy_of(path), writer) or original_version(branch, path)


def find(branch: Branch, path: str, writer: Writer | None) -> Listing:
    """Lists a path or a glob as production would if it had made the branch's writes."""
    if branch.is_copy_of_table(path):
        return archive_members.find(path, writer)
    if branch.holds(path):
        with suppress(MissingError):  # The user may keep files of their own in the branch's folder.
            listing = archive_members.find(path, writer)
            if listing.files and not any(file.stored for file in listing.files):
                return listing
        path = branch.original_of(path)
    records = branch.records(_KIND, _OutputRecord)
    copies = {branch.original_of(copy): copy for copy in (f"{branch.root}/{record.path}" for record in records)}
    top, _ = fixed_part(path, Tree())
    originals = Listing((), [])
    with suppress(MissingError):
        originals = archive_members.find(path, None, is_read_only=True)
    made = _made_around(copies, _real_paths(top, originals) if copies else {}, writer)
    if not made or isinstance(originals, archive_members.ArchiveListing):
        return originals if originals.files or originals.empty else archive_members.find(path, None, is_read_only=True)

    files = {
        file.display_path: file for file in originals.files if made.keys().isdisjoint(names.upwards(file.display_path))
    }
    for place, version in made.items():
        for file in source_files.files_of(version):
            shown_at = place + file.display_path.removeprefix(version.path)
            if is_within(shown_at, top):
                files[shown_at] = file
    matches = _matching(path, top, files)
    source_files.check_none_lost(matches)
    empty = next((version for version in made.values() if not version.manifest.files), None)
    if not matches and empty is None:
        raise MissingError(f"{path} does not exist, or holds no data files")
    return Listing(tuple(matches), originals.plain, None if matches else empty)


def _real_paths(top: str, listing: Listing) -> dict[str, str]:
    """Returns the real path of the listing's top, and of each link to a folder that the listing went through."""
    folders = {file.display_path.rpartition("/")[0] for file in listing.files}
    below_top = {path for folder in folders for path in names.upwards(folder) if is_within(path, top)}
    return {path: real_path(path) for path in (top, *filter(os.path.islink, below_top))}


def _made_around(copies: Mapping[str, str], real_paths: Mapping[str, str], writer: Writer | None) -> dict[str, Version]:
    """Returns the branch's outputs at, above and below some paths. Each is under the path at which a listing meets it.

    `copies` has the path of each output, by that of its original.
    """
    places = {}
    for path, real in real_paths.items():
        for original, copy in copies.items():
            if is_within(original, real):
                places[path.rstrip("/") + original.removeprefix(real.rstrip("/"))] = copy
            elif is_within(real, original):
                below = real.removeprefix(original)
                if not path.endswith(below):
                    raise CascadeError(f"{path} is a link into {original}, which the branch has written; name that")
                places[path.removesuffix(below)] = copy
    versions = filesystem.in_parallel(lambda copy: made_version(copy, writer), list(places.values()))
    return {place: version for place, version in zip(places, versions, strict=True) if version}


def _matching(path: str, top: str, files: dict[str, SourceFile]) -> list[SourceFile]:
    if top in files:
        return [replace(files[top], relative=top.rpartition("/")[2])]
    tree = Tree()
    tree.hold(top, map(FileInfo, files))
    return [replace(files[entry.path], relative=name) for entry, name in find_files(path, tree)]


def destination_of_copy(branch: Branch, sink: Sink, destination: Destination) -> Destination:
    """Returns the destination in the branch. The original's rows are there first, if the write may leave some."""
    path, root = branch.copy_of(destination.path), branch.copy_of(destination.root)
    if path == branch.root:
        raise CascadeError(f"{destination.path} is a whole storage; write to a folder within it")
    # A history lies beside its root, which must therefore be inside the branch.
    copy = replace(destination, path=path, root=path if root == branch.root else root)
    history = register(branch, copy.path, copy.root)
    if made_version(path):
        return copy
    original = History.of(branch.original_of(path))
    state = commits.peek_state(original)
    writes = state.version.manifest.writes if state.version else ()
    key = destination.partition_key
    replaces_all = sink.mode == "replace" and all(key in (None, write.partition_key) for write in writes)
    read = destination.version_read(original.path)
    if not replaces_all:
        retention.check_no_foreign_files(original, state)
        if read and read.version != retention.version_name(state.version.manifest if state.version else None):
            raise CascadeError(f"another writer changed {original.path} after this run had read it; run again")
    if state.version and not replaces_all:
        copy_version(history, state.version, Writer(SEED, retention.version_name(state.version.manifest)))
    else:
        remove_seed(history)
    return as_read_from(copy, history) if read else copy


def register(branch: Branch, path: str, root: str) -> History:
    """Records an output of the branch, so that a reader of a folder or glob above its original finds it."""
    relative = path.removeprefix(f"{branch.root}/")
    add_record(branch.record_path(_KIND, digest(relative)), _OutputRecord(relative))
    return History.of(path, root)


def as_read_from(destination: Destination, history: History) -> Destination:
    """The run has read the original. To the write policy, that is the version which the copy has now."""
    version = commits.read_state(history).version
    read = VersionRead(retention.version_name(version.manifest if version else None))
    return replace(destination, found_by_run={version_key(history.path): read, **destination.found_by_run})


def remove_seed(history: History) -> None:
    """Removes the copy that a failed run has left, whose original may since have changed."""
    with history.locked():
        state = history.state()
        if state.version and state.version.manifest.committed_by.run == SEED:
            if state.version.manifest.is_single_file:
                filesystem.remove(history.path)
            filesystem.remove_tree(history.path)


def copy_version(history: History, version: Version, writer: Writer) -> None:
    """Commits a copy of another output's version, with its record of who wrote which rows."""
    shown = commits.read_state(history).version
    if writer.run == SEED and shown and shown.manifest.committed_by == writer:
        return
    source_files.check_none_lost(source_files.files_of(version))

    def stage(folder: str) -> Change:
        staged = {file.path: f"{folder}/_{number}.staged" for number, file in enumerate(version.manifest.files)}
        filesystem.in_parallel(lambda name: copy_file(version.entries[name].path, staged[name]), list(staged))
        return Change(version.manifest, staged)

    commit_unless_overtaken(history, writer, shown.manifest if shown else None, stage)


def commit_unless_overtaken(
    history: History, writer: Writer, expected: Manifest | None, stage: Callable[[str], Change]
) -> None:
    """Commits what `stage` puts in a folder. A seed gives way to any commit that has come since the `expected` one."""
    with commits.staging_folder(history) as folder:
        staged = stage(folder)

        def change(state: State) -> Change:
            shown = state.version.manifest if state.version else None
            if retention.version_name(shown) == retention.version_name(expected):
                return staged
            if writer.run == SEED:
                raise _SeedNotNeededError
            raise CascadeError(f"another writer changed {history.path} during the run; run again")

        if writer.run == SEED and expected and expected.committed_by.run != SEED:
            return
        with suppress(_SeedNotNeededError):
            commits.commit(history, commits.new_commit_id(), writer, change)
