"""Makes the archives among a source's files read as folders of their members."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import archives
from cascade_dagster.connectors.files import source_files
from cascade_dagster.connectors.files.source_files import Listing, MissingError, SourceFile
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Format
from cascade_dagster.connectors.listing import Tree, find_files, refuse_tables
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.connectors.sources import ReadContext, memory_of

_ROOT = "/archive"
"""Stands for the archive while its members are matched, since its own name may look like a pattern."""


@dataclass(frozen=True)
class ArchiveListing(Listing):
    """The archives that a path such as `drops/*.zip/orders.csv` leads into."""

    member_pattern: str = ""


def find(path: str, writer: Writer | None, *, is_read_only: bool = False) -> Listing:
    """Lists the files at the path or, if there are none, the archives that it leads into."""
    try:
        return source_files.find(path, writer, is_read_only=is_read_only)
    except MissingError:
        archive_path, member_pattern = archives.split_at_archive(path)
        if not member_pattern:
            raise
    listing = source_files.find(archive_path, writer, is_read_only=is_read_only)
    files = tuple(file for file in listing.files if archives.is_archive(file.entry.path))
    return ArchiveListing(files, listing.plain, member_pattern=member_pattern)


def with_members(listing: Listing, format: Format, reader: ReadContext) -> Sequence[SourceFile]:
    """Returns the listing's files, with each archive's members in its place."""
    member_pattern = listing.member_pattern if isinstance(listing, ArchiveListing) else ""
    files: list[SourceFile] = []
    for file in listing.files:
        if archives.is_archive(file.entry.path):
            files += _members(file, member_pattern, format, reader)
        else:
            files.append(file)
    return files


def _index(archive: SourceFile, reader: ReadContext) -> archives.Index:
    """An archive that an earlier run has listed is not opened again."""
    key = f"members of {archive.display_path}"
    identity, index = (reader.memo and reader.memo.recall(key)) or (None, None)
    is_new = identity != archive.identity
    if is_new:
        try:
            index = archives.read_index(archive.entry, memory_of(reader))
        except OSError as error:
            raise CascadeError(f"cannot read {archive.display_path}: {error}") from None
    assert isinstance(index, archives.Index)
    archives.check_unpacked_size(archive.display_path, index.unpacked_bytes, memory_of(reader))
    if reader.memo:
        reader.memo.note(key, (archive.identity, index), is_new=is_new)
    return index


def _members(archive: SourceFile, pattern: str, format: Format, reader: ReadContext) -> Iterator[SourceFile]:
    if reader.workspace:
        reader.workspace.cleanup.callback(archives.release_unpacked)
    members = _index(archive, reader).members
    tree = Tree()
    tree.hold(_ROOT, (FileInfo(f"{_ROOT}/{name}") for name in members))
    matches = find_files(f"{_ROOT}/{pattern}".rstrip("/"), tree)
    try:
        refuse_tables({entry.path.rpartition("/")[0] for entry, _ in matches}, tree)
    except CascadeError as error:
        raise CascadeError(str(error).replace(_ROOT, archive.display_path, 1)) from None
    archive_folder = "".join(archive.relative.rpartition("/")[:2])
    for entry, _ in matches:
        name = entry.path.removeprefix(f"{_ROOT}/")
        member, display_path = members[name], f"{archive.display_path}/{name}"
        if member.problem:
            raise CascadeError(f"{display_path} {member.problem}")
        if archives.is_archive(name):
            raise CascadeError(f"{display_path} is an archive within an archive; unpack the outer one first")
        if member.zip_info and format.needs_random_access:
            archives.check_unpacked_size(display_path, member.size, memory_of(reader))
        yield replace(
            archive,
            entry=replace(archive.entry, path=archives.member_path(archive.entry.path, name), size=member.size),
            display_path=display_path,
            relative=archive_folder + name,
            archive=archive.entry,
        )
