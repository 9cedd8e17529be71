"""An output's history: its manifests, the files of its retained versions, and which version its path shows.

A path can also show an *unrecorded* version: one in an earlier stored format, which no manifest of a history records.
It is read like any other, and the first commit imports it. This is the only module that asks where those come from.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import compress

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, leases, manifests, names
from cascade_dagster.connectors.files import format_1
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.listing import Tree, find_files
from cascade_dagster.connectors.manifests import Manifest, StoredFile, Version, etag_of
from cascade_dagster.connectors.object_stores import objects
from cascade_dagster.connectors.object_stores.requests import DeniedError

_SUPERSEDED = re.compile(r"_(\d+)\.manifest")
_START_OF_ENGINE_FILE = re.compile(rf"/(?:part-|_|{names.BARRIER_PREFIX})[^/]*$")


@dataclass(frozen=True)
class State:
    """What is at an output's path, and what its history says. Files go by their paths below the output's."""

    head: Manifest | None
    """The latest commit, which a crash may have left pending."""
    head_etag: str | None
    version: Version | None
    """What the path shows. That is not the head if the user has removed the output, or has put a backup there."""
    engine_files: Mapping[str, FileInfo] = field(default_factory=dict)
    foreign_files: Mapping[str, FileInfo] = field(default_factory=dict)

    @property
    def is_known(self) -> bool:
        return self.head is not None or self.version is not None

    @property
    def is_unrecorded(self) -> bool:
        """Whether the path shows a version that has yet to be imported."""
        return self.version is not None and not self.version.manifest.output_id


@dataclass(frozen=True)
class History:
    """The history of the output at `path` lies in a hidden folder beside `root`."""

    path: str
    root: str

    @classmethod
    def find(cls, path: str) -> History | None:
        """Returns the history of the output at this path, if it has one with a commit."""
        path = real_path(path)
        candidates = [cls(path, root) for root in names.upwards(path)]
        have_commits = filesystem.for_each(path, cls._has_commit, candidates)
        return next(compress(candidates, have_commits), None)

    def _has_commit(self) -> bool:
        try:
            return self.read_head()[0] is not None
        except (DeniedError, PermissionError):
            # A policy may allow only some prefixes. But a history that can be listed must not be passed over.
            if filesystem.is_visible_folder(names.beside(self.root)):
                raise
            return False

    @classmethod
    def of(cls, path: str, root: str | None = None) -> History:
        """Returns the history that the output has, or else a new one, beside `root` if the engine can write there."""
        if history := cls.find(path):
            return history
        path, root = real_path(path), real_path(root or path)
        return cls(path, root if root != path and _can_lie_beside(root, path) else path)

    @cached_property
    def folder(self) -> str:
        return names.history(self.path, self.root)

    @property
    def is_remote(self) -> bool:
        return filesystem.is_remote(self.path)

    @property
    def head_path(self) -> str:
        return f"{self.folder}/_head.manifest"

    @property
    def kept_folder(self) -> str:
        return f"{self.folder}/kept"

    def superseded_path(self, version: int) -> str:
        """The file is written as its version is replaced, so its time says when that was."""
        return f"{self.folder}/_{version:06d}.manifest"

    def kept(self, file: StoredFile) -> str:
        return names.kept(self.folder, file.path)

    def locked(self, how: int = fcntl.LOCK_EX) -> AbstractContextManager[None]:
        """An object store has no locks. There, a commit is a conditional put."""
        lock = f"{self.folder}/_commit.lock"
        # A reader makes no file: it may lack the right to, and without the file no commit has begun.
        has_lock = not self.is_remote and os.path.exists(lock if how == fcntl.LOCK_SH else self.folder)
        return leases.locked(lock, how) if has_lock else nullcontext()

    def read_head(self) -> tuple[Manifest | None, str | None]:
        """Returns the latest commit's manifest and, in an object store, its ETag."""
        path, etag = self.head_path, None
        try:
            if self.is_remote:
                data, etag = objects.get(path)
            else:
                data = filesystem.read_bytes(path)
        except (FileNotFoundError, NotADirectoryError):
            return None, None
        return manifests.decode(data, path, Manifest), etag

    def superseded(self, head: Manifest) -> list[int]:
        """Returns the numbers of the retained versions before the head, newest first."""
        matches = map(_SUPERSEDED.fullmatch, filesystem.child_names(self.folder))
        versions = (int(match[1]) for match in matches if match)
        return sorted((version for version in versions if version < head.version), reverse=True)

    def earliest_replacement_ns(self) -> float:
        """Returns when the oldest retained version was replaced, or infinity if none has been."""
        if self.is_remote:
            files = [entry for entry in filesystem.children(self.folder) if _SUPERSEDED.fullmatch(entry.name)]
        else:  # On a disk each file's time costs a call.
            oldest = sorted(filter(_SUPERSEDED.fullmatch, filesystem.child_names(self.folder)))[:1]
            files = list(filter(None, (filesystem.stat(f"{self.folder}/{name}") for name in oldest)))
        return min((file.modified_ns for file in files), default=math.inf)

    def manifest(self, version: int) -> Manifest | None:
        """Returns the manifest of a superseded version, unless it has been removed."""
        path = self.superseded_path(version)
        with suppress(FileNotFoundError):
            return manifests.decode(filesystem.read_bytes(path), path, Manifest)
        return None

    def retained(self, head: Manifest) -> Iterator[Manifest]:
        """Yields the head and the manifests before it, newest first."""
        yield head
        yield from filter(None, map(self.manifest, self.superseded(head)))

    def listing(self) -> dict[str, FileInfo]:
        """Returns the files at the path, by their paths below it. An output that is one file has the name ""."""
        files, itself = filesystem.both(
            self.path, lambda: list(filesystem.files_below(self.path)), lambda: filesystem.stat_file(self.path)
        )
        below = {entry.path[len(self.path) + 1 :]: entry for entry in files}
        return {"": itself} if itself and not below else below

    def state(self) -> State:
        """On a disk, the caller holds the lock."""
        head_and_etag, listing = filesystem.both(self.path, self.read_head, self.listing)
        head, etag = head_and_etag
        is_settled = not self.is_remote or (head is None and not listing)
        while True:
            if head and head.pending is None and self.shows(head, listing):
                return self._state(head, etag, head, listing)
            if is_settled:
                break
            # In an object store, any other listing belongs to the head only if no commit came around it.
            listing, earlier_etag = self.listing(), etag
            head, etag = self.read_head()
            is_settled = etag == earlier_etag
        if head is None:
            return self._state(None, None, None, listing)
        if head.pending is None:
            return self._state(head, etag, self._shown_in_place_of(head, listing), listing)
        if not self.is_remote and self.shows(head, listing):
            return self._state(head, etag, head, listing)
        previous = self.manifest(head.previous) if head.previous else None
        return self._state(head, etag, previous, listing, must_be_shown=False)

    def shows(self, manifest: Manifest, listing: Mapping[str, FileInfo]) -> bool:
        """Whether the engine's files in the listing are exactly those of this version."""
        if not manifest.is_single_file:
            sizes = {name: entry.size for name, entry in written_for(manifest, listing).items()}
            exists = bool(sizes) or self.is_remote or (os.path.isdir(self.path) and not os.path.islink(self.path))
            return exists and sizes == {file.path: file.size for file in manifest.files}
        (file,) = manifest.files  # Its name says nothing of its version, so its bytes must.
        if "" not in listing or listing[""].size != file.size:
            return False
        with suppress(FileNotFoundError):
            return filesystem.same_bytes(listing[""], self.kept(file))
        return False

    def _shown_in_place_of(self, head: Manifest, listing: Mapping[str, FileInfo]) -> Manifest | None:
        """Returns the version whose backup is at the path, or the head if that is only damaged."""
        head_files = set(head.files)
        for manifest in self.retained(head):
            # A folder that has lost some of the head's files can look like an earlier version, and must not pass.
            if not head_files.issuperset(manifest.files) and self.shows(manifest, listing):
                return manifest
        return head if written_for(head, listing) else None

    def _state(
        self,
        head: Manifest | None,
        etag: str | None,
        shown: Manifest | None,
        listing: Mapping[str, FileInfo],
        *,
        must_be_shown: bool = True,
    ) -> State:
        has_no_commit = head is None or (head.pending is not None and head.previous is None)
        may_be_unrecorded = has_no_commit and shown is None and (bool(listing) or not self.is_remote)
        unrecorded = format_1.current(self.path) if may_be_unrecorded else None
        written = written_for(shown or head, listing) if head else {}

        def is_of_this_output(name: str) -> bool:
            if not name:
                return bool(shown and shown.is_single_file)
            return is_data_file(name) and names.is_placed(name) if unrecorded else name in written

        engine_files, foreign_files = {}, {}
        for name, entry in listing.items():
            if format_1.is_bookkeeping(name):
                continue
            if is_of_this_output(name):
                engine_files[name] = entry
            elif not (names.barrier_version(name) or "/." in f"/{name}"):  # Hidden files may stay.
                foreign_files[name] = entry
        version = self.version(shown, engine_files, must_be_shown=must_be_shown) if shown else unrecorded
        return State(head, etag, version, engine_files, foreign_files)

    def version(self, manifest: Manifest, listing: Mapping[str, FileInfo], *, must_be_shown: bool = False) -> Version:
        """Finds where each file can be read. With `must_be_shown`, one that the listing lacks counts as lost.

        A disk keeps every file in the history. An object store has no links, so there a file moves once it is replaced.
        """
        entries, etags = {}, {}
        for name, file in manifest.files_by_name.items():
            listed = listing.get(name)
            etags[file.path] = etag_of(listed)
            # A single file has the same name in every version, so its size proves nothing.
            if listed is None or listed.size != file.size or not (name or must_be_shown):
                if not must_be_shown:
                    entries[file.path] = FileInfo(self.kept(file), size=file.size)
            elif self.is_remote and not name:  # The next commit writes over it, so it is watched like any file.
                entries[file.path] = listed
            elif self.is_remote or not os.path.exists(self.kept(file)):
                entries[file.path] = FileInfo(listed.path, size=file.size)
            else:
                entries[file.path] = FileInfo(self.kept(file), size=file.size)
        return Version(self.path, manifest, entries, etags=etags)

    def is_of_another_output(self, foreign_name: str) -> bool:
        path = f"{self.path}/{foreign_name}"
        return is_engine_file(path) or format_1.linked_folder(path) is not None

    def is_of_unrecorded(self, name: str) -> bool:
        """Whether a file below a remote path belongs to the records of an unrecorded version."""
        return format_1.is_bookkeeping(name)

    def unrecorded_neighbours(self) -> set[str]:
        """Returns the paths below the root, such as other partitions', that may show an unrecorded version."""
        return format_1.outputs_below(self.root, self.path.count("/") - self.root.count("/"))

    def remove_unrecorded(self, *, is_imported: bool) -> None:
        """Removes the files of unrecorded versions that no path shows any more."""
        format_1.remove(self.path, is_imported=is_imported)


def real_path(path: str) -> str:
    """Returns one spelling for each place. Links are followed, but for one that is itself an output."""
    if filesystem.is_remote(path):
        return path
    if format_1.linked_folder(path):
        return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return os.path.realpath(path)


def unrecorded_version(path: str) -> Version | None:
    with filesystem.unless_denied():
        return format_1.current(real_path(path))
    return None


def is_output(path: str) -> bool:
    if (history := History.find(path)) is None:
        return unrecorded_version(path) is not None
    with filesystem.unless_denied():
        return history.state().version is not None
    return False


def is_data_file(path: str) -> bool:
    """Whether the name is one that the engine gives to files of rows."""
    return names.is_part(path) or format_1.is_part(path)


def is_engine_file(path: str) -> bool:
    """Whether the name is that of any file which the engine puts in an output's folder."""
    return is_data_file(path) or format_1.is_pointer(path) or bool(names.barrier_version(path))


def has_engine_file(paths: Iterable[str]) -> bool:
    """Whether any is such a file. There may be very many, and most are ruled out by their names' first letters."""
    return any(map(is_engine_file, filter(_START_OF_ENGINE_FILE.search, paths)))


def plain_listing(path: str, tree: Tree) -> list[tuple[FileInfo, str]]:
    """Lists the path as any program would. For an output whose files are all hidden, one of those stands in."""
    return find_files(path, tree) or [(pointer, pointer.path) for pointer in format_1.pointers(path, tree)]


def written_for(manifest: Manifest, listing: Mapping[str, FileInfo]) -> dict[str, FileInfo]:
    """Returns the files that the engine wrote for any version of this output, without the user's copies of them."""
    places = {os.path.basename(file.path): file.path for file in manifest.files}
    return {
        name: entry
        for name, entry in listing.items()
        if names.output_id_in(name) == manifest.output_id
        and names.is_placed(name)
        and places.get(entry.name, name) == name
    }


def _can_lie_beside(root: str, path: str) -> bool:
    """Whether the engine may write beside the root and, on a disk, can link files from there to the path."""
    if names.is_top(root) or root not in names.upwards(path):
        return False
    if filesystem.is_remote(root):
        with filesystem.unless_denied():
            filesystem.is_folder(names.beside(root))
            return True
        return False
    parent = _nearest_folder_above(root)
    may_write = os.access(names.beside(root), os.W_OK) or os.access(parent, os.W_OK)
    return may_write and os.stat(parent).st_dev == os.stat(_nearest_folder_above(path)).st_dev


def _nearest_folder_above(path: str) -> str:
    return next(filter(os.path.isdir, names.upwards(os.path.dirname(path))))
