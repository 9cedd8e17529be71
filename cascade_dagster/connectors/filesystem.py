"""The few file operations that the engine needs, on a disk or in an object store. A path is absolute, or a URI."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat as modes
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby, starmap
from operator import itemgetter
from typing import IO, Any, TypeVar

import pyarrow as pa

from cascade_dagster.common import concurrency
from cascade_dagster.common.concurrency import CONNECTIONS, in_parallel as in_parallel
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import names, object_stores
from cascade_dagster.connectors.object_stores import copies, objects
from cascade_dagster.connectors.object_stores.objects import Object
from cascade_dagster.connectors.object_stores.requests import DeniedError
from cascade_dagster.connectors.object_stores.streams import Download, Upload

T = TypeVar("T")
R = TypeVar("R")

MARK = b"\n"
"""The content of a file that only has to exist. A listing cannot tell an empty object from a folder's marker."""

_HAS_FADVISE = hasattr(os, "posix_fadvise")
_READ_AHEAD_BYTES = 512 * 1024
_MAX_ADVISED_BYTES = 1280 * 1024  # Linux ignores what one call asks for beyond a disk's largest request.
_MAX_SERIAL_SYNCS = 6  # For so few, threads cost more than they save.


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A file or folder, as it was when it was listed."""

    path: str
    is_folder: bool = False
    size: int = 0
    modified_ns: int = 0
    stamp: str = ""
    """Its inode and change time, or its ETag. Tools that copy a file can keep its size and time, but not these."""
    folder_columns: tuple[str, ...] = ()
    """The columns that its `name=value` folders give, below the source's path. The file need not hold those."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def state(self) -> tuple[int, int, str]:
        """What tells that the file was written again. On a disk, a new link to it changes the stamp too."""
        return self.size, self.modified_ns, self.stamp if is_remote(self.path) else ""


def is_remote(path: str) -> bool:
    return path.startswith(object_stores.SCHEMES)


def from_environment(name: str) -> str:
    if not os.environ.get(name):
        raise CascadeError(f"the environment variable {name} is not set")
    return os.environ[name]


def value_of(setting: T) -> T | str:
    """Dagster's EnvVar is text, but that text is the variable's name."""
    variable = getattr(setting, "env_var_name", None)
    return from_environment(variable) if variable else setting


def absolute(path: str | os.PathLike[str]) -> str:
    text = os.fspath(value_of(path))
    uri = re.match(r"([A-Za-z][A-Za-z0-9+.-]*):/+", text)  # A Path drops the second slash.
    if uri and not is_remote(f"{uri[1]}://"):
        schemes = ", ".join(object_stores.SCHEMES)
        raise CascadeError(f"cannot use {uri[1]}:// paths: a path is on a disk, or starts with one of {schemes}")
    return f"{uri[1]}://{text[uri.end() :].rstrip('/')}" if uri else os.path.abspath(os.path.expanduser(text))


def _remote_entry(path: str, stored: Object | None) -> FileInfo:
    if stored is None:
        return FileInfo(path, is_folder=True)
    return FileInfo(path, False, stored.size, stored.seconds * 10**9, stored.tag)


def _remote_entries(folder: str, *, deep: bool) -> Iterator[FileInfo]:
    return starmap(_remote_entry, objects.listing(folder, deep=deep))


def _local_entry(path: str, status: os.stat_result) -> FileInfo:
    stamp = f"{status.st_ino}:{status.st_ctime_ns}"
    return FileInfo(path, modes.S_ISDIR(status.st_mode), status.st_size, status.st_mtime_ns, stamp)


def is_folder(path: str) -> bool:
    return objects.has_objects_below(path) if is_remote(path) else os.path.isdir(path)


def unless_denied() -> AbstractContextManager[None]:
    """Ignores a refusal while probing what lies around a path. A policy may allow only some prefixes of a bucket."""
    return suppress(DeniedError, PermissionError)


def is_visible_folder(path: str) -> bool:
    with unless_denied():
        return is_folder(path)
    return False


def both(path: str, first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Makes two independent calls about the path: together in an object store, and in turn on a disk."""
    return concurrency.both(first, second) if is_remote(path) else (first(), second())


def for_each(path: str, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Makes many independent calls about the path: together in an object store, and in turn on a disk."""
    return in_parallel(function, items) if is_remote(path) else list(map(function, items))


def tidy(path: str, call: Callable[[], object]) -> None:
    """Tidies up at the path, and ignores a failure. In an object store the run goes on meanwhile."""

    def attempt() -> None:
        with suppress(OSError, CascadeError):
            call()

    if is_remote(path):
        concurrency.chore(attempt)
    else:
        attempt()


def stat_file(path: str) -> FileInfo | None:
    """Returns None for a folder too. In an object store that spares a listing."""
    if is_remote(path):
        stored = None if names.is_top(path) else objects.head(path)
        return stored and _remote_entry(path, stored)
    entry = _local_stat(path)
    return None if entry is None or entry.is_folder else entry


def stat(path: str) -> FileInfo | None:
    if is_remote(path):
        file, has_files = concurrency.both(lambda: stat_file(path), lambda: is_visible_folder(path))
        return file or (FileInfo(path, is_folder=True) if has_files else None)
    return _local_stat(path)


def _local_stat(path: str) -> FileInfo | None:
    try:
        return _local_entry(path, os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def children(folder: str) -> list[FileInfo]:
    """Returns what the folder holds, sorted by name, or nothing if it does not exist. Links are followed."""
    if is_remote(folder):
        return sorted(_remote_entries(folder, deep=False), key=lambda entry: entry.path)
    parent = folder.rstrip("/")
    return list(filter(None, (_local_stat(f"{parent}/{name}") for name in child_names(folder))))


def child_names(folder: str) -> list[str]:
    """Returns the names of its `children`. On a disk that spares a system call for each."""
    if is_remote(folder):
        return [entry.name for entry in children(folder)]
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_below(folder: str) -> Iterator[FileInfo]:
    """Yields the files at any depth. A link inside the folder counts as a file."""
    if is_remote(folder):
        yield from _remote_entries(folder, deep=True)
        return
    for name in child_names(folder):
        try:
            entry = _local_entry(f"{folder}/{name}", os.lstat(f"{folder}/{name}"))
        except (FileNotFoundError, NotADirectoryError):
            continue
        if entry.is_folder:
            yield from files_below(entry.path)
        else:
            yield entry


def open_input(path: str) -> pa.NativeFile:
    return open_listed(FileInfo(path))


def open_listed(file: FileInfo) -> pa.NativeFile:
    """Opens a file. In an object store, reading fails unless it is still the version that was listed."""
    return pa.PythonFile(download(file), "r") if is_remote(file.path) else pa.OSFile(file.path)


def download(file: FileInfo) -> Download:
    return Download(file.path, names.moved_to(file.path), file.size, file.stamp)


def open_output(path: str) -> pa.NativeFile:
    return pa.PythonFile(Upload(path), "w") if is_remote(path) else pa.OSFile(path, "wb")


def read_bytes(path: str) -> bytes:
    if is_remote(path):
        return objects.get(path)[0]
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def write_bytes(path: str, data: bytes) -> None:
    with open_output(path) as stream:
        stream.write(data)


def replace_bytes(path: str, data: bytes, *, may_revert: bool = False) -> None:
    """Writes a file so that readers, also after a power cut, find the old bytes or the new.

    Once this has returned they find the new, unless `may_revert` allows a power cut to bring the old ones back.
    """
    if is_remote(path):
        return write_bytes(path, data)
    write_bytes(f"{path}.tmp", data)
    sync(f"{path}.tmp")
    os.replace(f"{path}.tmp", path)
    if not may_revert:
        sync(os.path.dirname(path))


@contextmanager
def written_through(path: str) -> Iterator[Any]:
    """Yields a path or stream for Polars to write the file to. Given a path, it writes without taking the GIL."""
    if is_remote(path):
        with open_output(path) as stream:
            yield stream
    else:
        yield path


def make_folder(path: str, *, private: bool = False) -> None:
    if not is_remote(path):
        os.makedirs(path, mode=0o700 if private else 0o777, exist_ok=True)


def same_bytes(entry: FileInfo, copy: str) -> bool:
    """Whether a file still equals its copy, which was made with the file's time or, on S3, has its ETag."""
    if (other := stat(copy)) is None or other.size != entry.size:
        return False
    is_untouched = other.stamp == entry.stamp if is_remote(copy) else other.modified_ns == entry.modified_ns
    if is_untouched:
        return True
    with open_input(entry.path) as stream, open_input(copy) as copied:
        return all(block == copied.read(len(block)) for block in iter(lambda: stream.read(8 << 20), b""))


def duplicate(source: str, destination: str, size: int) -> None:
    """Gives an immutable file a second name: by a hard link where the disk allows one, or else by a copy."""
    if is_remote(source) and is_remote(destination):
        return copies.copy(source, destination, size)
    if is_remote(source) or is_remote(destination):
        return _transfer(source, destination)
    try:
        os.link(source, destination)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK, errno.ENOSYS):
            raise
        shutil.copy2(source, f"{destination}.tmp")
        sync(f"{destination}.tmp")
        os.replace(f"{destination}.tmp", destination)


def _transfer(source: str, destination: str) -> None:
    """Copies between a disk and an object store. An upload that fails is never closed, and so makes no object."""
    with open_input(source) as stream:
        copy = Upload(destination) if is_remote(destination) else open(destination, "wb")  # noqa: SIM115
        shutil.copyfileobj(stream, copy, 8 << 20)
        copy.close()


def sync(path: str) -> None:
    """Makes a file, or a folder's list of names, survive a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_all(paths: Collection[str]) -> None:
    if len(paths) > _MAX_SERIAL_SYNCS:
        in_parallel(sync, paths)
    else:
        for path in paths:
            sync(path)


def start_sync(path: str) -> None:
    """Has the system begin writing the file out, so that a later `sync` finds little left to wait for."""

    def advise() -> None:
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    if not is_remote(path) and _HAS_FADVISE:
        threading.Thread(target=advise, name="cascade-sync", daemon=True).start()  # The call waits for a busy disk.


def remove(*paths: str) -> None:
    if paths and is_remote(paths[0]):
        return objects.remove(*paths)
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def remove_tree(path: str) -> None:
    if is_remote(path):
        remove(*(entry.path for entry in _remote_entries(path, deep=True)))
    else:
        shutil.rmtree(path, ignore_errors=True)


def remove_empty_folders(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def will_read(path: str, spans: Sequence[tuple[int, int]]) -> None:
    """Has a disk fetch the bytes at each start and length, while the caller works on others."""
    if spans and not is_remote(path):
        with open_input(path) as stream:
            for start, length in spans:
                _fetch_ahead(stream, start, length)


def _fetch_ahead(stream: pa.NativeFile | IO[bytes], start: int, length: int) -> None:
    if _HAS_FADVISE:
        for offset in range(0, length, _MAX_ADVISED_BYTES):
            advised = min(_MAX_ADVISED_BYTES, length - offset)
            os.posix_fadvise(stream.fileno(), start + offset, advised, os.POSIX_FADV_WILLNEED)


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
    """Yields the bytes at each path, start and length. On S3 the requests overlap, since each mostly waits."""
    for are_remote, run in groupby(ranges, lambda wanted: is_remote(wanted[0])):
        yield from (_read_remote_ranges if are_remote else _read_local_ranges)(run)


def _read_remote_ranges(ranges: Iterable[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        yield from map(pa.py_buffer, pool.map(objects.read_range, *zip(*ranges, strict=True)))


def _read_local_ranges(ranges: Iterable[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
    """It makes as few calls as it can, since each lets go of the GIL, and may then wait long to get it back."""
    for path, alike in groupby(ranges, key=itemgetter(0)):
        ranges_of_file = list(alike)
        memory, done = pa.allocate_buffer(sum(length for _, _, length in ranges_of_file)), 0
        with open(path, "rb", buffering=0) as file:
            for _, start, length in ranges_of_file:
                past_boundary = (start + length) % _READ_AHEAD_BYTES
                if past_boundary < length:  # What follows a block is the next task's.
                    _fetch_ahead(file, start, length + 2 * _READ_AHEAD_BYTES - past_boundary)
                bytes_read = os.preadv(file.fileno(), [memoryview(memory)[done : done + length]], start)
                yield memory.slice(done, bytes_read)
                done += length


def read_range(path: str, start: int, length: int) -> bytes:
    with open_input(path) as stream:
        stream.seek(start)
        return bytes(stream.read(length))
