"""Zip and tar archives: lists their members, and opens one as a file.

A member's path is the archive's, two slashes, and its name. Nothing is ever written under a member's name.
"""

from __future__ import annotations

import io
import lzma
import math
import os
import re
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.filesystem import FileInfo

_SUFFIX = r"\.(?:zip|tar(?:\.(?:gz|bz2|xz|zst))?|t(?:gz|bz2?|xz|zst))"
_ARCHIVE = re.compile(rf"{_SUFFIX}\Z", re.IGNORECASE)
_INTO_ARCHIVE = re.compile(rf"((?:\w+://[^/]*/)?+.*?{_SUFFIX})/(.+)", re.IGNORECASE | re.DOTALL)
_MEMBER = re.compile(rf"(.*?{_SUFFIX})//(.+)", re.IGNORECASE | re.DOTALL)
_TAR_CODECS = {"gz": "gzip", "bz2": "bz2", "bz": "bz2", "zst": "zstd", "xz": "xz"}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field, which follow it.
_ZIP_ENCRYPTED_FLAG = 1
_MAX_SKIPPED_BYTES = 4 * MIB
_CACHED_ARCHIVES = (os.cpu_count() or 1) + 1  # Each task may be at another archive.
_MAX_IDLE_SECONDS = 1

_cache_lock = threading.RLock()
"""Keeps threads that read members of one archive from each indexing and unpacking it."""
_pending_releases: list[threading.Timer] = []


@dataclass(frozen=True)
class ArchiveMember:
    size: int
    offset: int = 0
    """Where its bytes start in a tar archive, once that is unpacked."""
    zip_info: zipfile.ZipInfo | None = None
    problem: str | None = None
    """Why it cannot be read. That stops only a flow whose path includes it."""


@dataclass(frozen=True)
class Index:
    members: Mapping[str, ArchiveMember]
    unpacked_bytes: int = 0
    """The size of the temporary file that reading any member takes."""


def is_archive(path: str) -> bool:
    return bool(_ARCHIVE.search(path))


def split_at_archive(path: str) -> tuple[str, str]:
    """Returns a user's path up to its first name of an archive, and the rest, which is empty if there is none."""
    match = _INTO_ARCHIVE.fullmatch(path)
    return (match[1], match[2]) if match else (path, "")


def member_path(archive_path: str, name: str) -> str:
    return f"{archive_path}//{name}"


def is_member(path: str) -> bool:
    return "//" in path and bool(_MEMBER.fullmatch(path))


def is_on_disk(path: str) -> bool:
    """Returns whether any library can open the file by its path, and read a part of it at little cost."""
    return not filesystem.is_remote(path) and not is_member(path)


def read_index(archive: FileInfo, max_unpacked_bytes: float) -> Index:
    """Lists the archive. A compressed tar has no table of contents, so it is unpacked, up to the limit."""
    with _cache_lock:
        if _tar_codec(archive.path):
            _unpacked(archive, None).fill(max_unpacked_bytes)
        index = _index(archive)
    check_unpacked_size(archive.path, index.unpacked_bytes, max_unpacked_bytes)
    return index


def check_unpacked_size(path: str, size: int, limit: float) -> None:
    if size > limit:
        raise CascadeError(
            f"{path} has to be unpacked to be read, and holds more than the {limit / MIB:,.0f} MiB that memory= "
            "allows for that; raise memory=, or unpack it first"
        )


def open_input(path: str) -> pa.NativeFile:
    """Opens a source's file, which may be a member of an archive."""
    if not is_member(path):
        return filesystem.open_input(path)
    _, archive_path, name, _ = _MEMBER.split(path)
    if (archive := filesystem.stat(archive_path)) is None:
        raise FileNotFoundError(f"{archive_path} does not exist")
    with _cache_lock:
        while _pending_releases:
            _pending_releases.pop().cancel()
        member = _index(archive).members.get(name)
    if member is None:
        raise FileNotFoundError(f"{path} does not exist")
    return pa.PythonFile(_MemberFile(archive, member), "r")


def open_listed(file: FileInfo) -> pa.NativeFile:
    return open_input(file.path) if is_member(file.path) else filesystem.open_listed(file)


def release_unpacked() -> None:
    """Lets go of this process's temporary files. Each vanishes once its last reader has closed it."""
    _unpacked.cache_clear()


def release_unpacked_soon() -> None:
    """Lets go of the temporary files shortly, unless a member is opened first.

    A worker is not told when the run ends, and its next task often reads the same archive.
    """
    with _cache_lock:
        if _unpacked.cache_info().currsize and not _pending_releases:
            timer = threading.Timer(_MAX_IDLE_SECONDS, release_unpacked)
            timer.daemon = True
            timer.start()
            _pending_releases.append(timer)


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError) as error:
        cause = str(error) or "it ends too early"
        raise CascadeError(f"{path} is damaged, cut off, or not the archive that its name says ({cause})") from None


def _tar_codec(path: str) -> str | None:
    suffix = re.search(r"\.t(?:ar\.)?(\w+)$", path.lower())
    return _TAR_CODECS.get(suffix[1]) if suffix else None


@lru_cache(_CACHED_ARCHIVES)
def _index(archive: FileInfo) -> Index:
    is_zip = archive.path.lower().endswith(".zip")
    members: dict[str, ArchiveMember] = {}
    with _naming_damage(archive.path):
        for stored_name, member in _zip_members(archive) if is_zip else _tar_members(archive):
            parts = [part for part in re.split(r"[/\\]", stored_name) if part not in ("", ".")]
            if ".." in parts:
                raise CascadeError(f"{archive.path} has a member {stored_name!r}, which lies outside it; pack it again")
            name = "/".join(parts)
            is_repeated = name in members
            members[name] = replace(member, problem="is in the archive twice; pack it again") if is_repeated else member
    return Index(members, _open_tar(archive).size() if _tar_codec(archive.path) else 0)


def _zip_members(archive: FileInfo) -> Iterator[tuple[str, ArchiveMember]]:
    with filesystem.open_input(archive.path) as stream:
        # Python's zipfile seeks before the start of a file that is too short, which Arrow's files do not allow.
        infos = zipfile.ZipFile(stream if archive.size > io.DEFAULT_BUFFER_SIZE else io.BytesIO(stream.read())).filelist
    for info in infos:
        problem = None
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            problem = "is encrypted; unpack the archive with its password first"
        elif info.compress_type not in _ZIP_METHODS:
            problem = "is compressed by a method that Python lacks, such as Deflate64; unpack the archive first"
        elif stat.S_ISLNK(info.external_attr >> 16):
            problem = "is a link; pack the file that it leads to"
        if not info.filename.endswith(("/", "\\")):
            yield info.filename, ArchiveMember(info.file_size, zip_info=info, problem=problem)


def _tar_members(archive: FileInfo) -> Iterator[tuple[str, ArchiveMember]]:
    stream = _open_tar(archive)
    stream.seek(0)
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        infos = tar.getmembers()
        # Python's tarfile takes a missing or damaged header for the end of the archive.
        if stream.read_at(tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
            raise EOFError
    by_name = {info.name: info for info in infos}
    for info in infos:
        content = by_name.get(info.linkname, info) if info.islnk() else info
        is_plain = content.isreg() and not content.issparse()
        problem = None if is_plain else "is a link or a special file; pack it as a plain file"
        if not info.isdir():
            yield info.name, ArchiveMember(content.size, content.offset_data, problem=problem)


def _open_tar(archive: FileInfo) -> pa.NativeFile:
    if not _tar_codec(archive.path):
        return filesystem.open_input(archive.path)
    with _cache_lock:
        return _unpacked(archive, None).fill()


def _open_zip_member(archive: FileInfo, info: zipfile.ZipInfo) -> Any:
    """`ZipFile.open` would read the whole table of contents again for each member."""
    stream = filesystem.open_input(archive.path)
    name_length, extra_length = _ZIP_HEADER.unpack(stream.read_at(_ZIP_HEADER.size, info.header_offset))
    stream.seek(info.header_offset + _ZIP_HEADER.size + name_length + extra_length)
    return zipfile.ZipExtFile(stream, "r", info, None, True)


class _Unpacked:
    """A compressed tar archive, or one member of a zip archive, in a temporary file that has no name."""

    def __init__(self, archive: FileInfo, zip_info: zipfile.ZipInfo | None) -> None:
        self._archive, self._zip_info = archive, zip_info
        self._file: pa.NativeFile | None = None

    def fill(self, limit: float = math.inf) -> pa.NativeFile:
        """Returns the file. The first call unpacks it."""
        if self._file is None:
            with tempfile.TemporaryFile() as unpacked, _naming_damage(self._archive.path), self._stream() as stream:
                for block in iter(lambda: stream.read(MIB), b""):
                    unpacked.write(block)
                    check_unpacked_size(self._archive.path, unpacked.tell(), limit)
                self._file = pa.PythonFile(io.FileIO(os.dup(unpacked.fileno())), "r")
        return self._file

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        if self._zip_info:
            with _open_zip_member(self._archive, self._zip_info) as stream:
                yield stream
            return
        codec = _tar_codec(self._archive.path)
        with (
            filesystem.open_input(self._archive.path) as raw,
            lzma.LZMAFile(raw) if codec == "xz" else pa.CompressedInputStream(raw, codec) as stream,
        ):
            yield stream


_unpacked = lru_cache(_CACHED_ARCHIVES)(_Unpacked)


class _MemberFile(io.RawIOBase):
    """A member's bytes. One of a zip archive is streamed, until its reader jumps about in it, as Parquet's does."""

    def __init__(self, archive: FileInfo, member: ArchiveMember) -> None:
        self._archive, self._member, self._position = archive, member, 0
        self._zip_stream: Any = None
        self._streamed_bytes = 0
        self._seekable_file = None if member.zip_info else _open_tar(archive)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._member.size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self._member.size - self._position)
        length = remaining if size < 0 else min(size, remaining)
        with _naming_damage(self._archive.path):
            data = self._read_exactly(length) if length else b""
            if len(data) < length:
                raise EOFError
        self._position += length
        return data

    def _read_exactly(self, length: int) -> bytes:
        gap, zip_info = self._position - self._streamed_bytes, self._member.zip_info
        if self._seekable_file is None and zip_info and 0 <= gap <= _MAX_SKIPPED_BYTES:
            self._zip_stream = self._zip_stream or _open_zip_member(self._archive, zip_info)
            self._zip_stream.read(gap)
            self._streamed_bytes = self._position + length
            return bytes(self._zip_stream.read(length))
        if self._seekable_file is None:
            with _cache_lock:
                self._seekable_file = _unpacked(self._archive, zip_info).fill()
        return bytes(self._seekable_file.read_at(length, self._member.offset + self._position))

    def close(self) -> None:
        if self._zip_stream:
            self._zip_stream.close()
        self._seekable_file = None
        super().close()
