"""The few file operations that the engine needs, on a disk or on S3. A path is text: absolute, or an `s3://` URI."""

from __future__ import annotations

import os
import re
import shutil
import stat as modes
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage import s3

_TAKES_ADVICE = hasattr(os, "posix_fadvise")
_READ_AHEAD = 1 << 19
_MOST_ADVISED = 5 << 18  # Linux ignores what one call asks for beyond a disk's largest request


@dataclass(frozen=True)
class Entry:
    """A file or folder, as it was when it was listed."""

    path: str
    is_folder: bool = False
    size: int = 0
    modified_ns: int = 0
    folder_columns: tuple[str, ...] = ()
    """The columns that its `name=value` folders give, below the source's path. The file need not hold those."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def is_remote(path: str) -> bool:
    return path.startswith(s3.SCHEME)


def absolute(path: str | os.PathLike[str]) -> str:
    text = re.sub("^s3:/+", s3.SCHEME, os.fspath(path))  # a Path drops the second slash
    if is_remote(text):
        return text.rstrip("/")
    if "://" in text:
        raise CascadeError(f"cannot use {text.split('://')[0]}:// paths: a path is on a disk, or starts with s3://")
    return os.path.abspath(os.path.expanduser(text))


def _remote_entry(info: Any) -> Entry:
    return Entry(s3.SCHEME + info.path, not info.is_file, info.size or 0, info.mtime_ns or 0)


def stat(path: str) -> Entry | None:
    if is_remote(path):
        info = s3.info(path)
        return None if info is None else _remote_entry(info)
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Entry(path, modes.S_ISDIR(found.st_mode), found.st_size, found.st_mtime_ns)


def children(folder: str) -> list[Entry]:
    """What the folder holds, by name; nothing if it does not exist."""
    found: list[Entry | None] = []
    if is_remote(folder):
        found += map(_remote_entry, s3.listing(folder))
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            found += (stat(f"{folder}/{name}") for name in os.listdir(folder))
    return sorted(filter(None, found), key=lambda entry: entry.path)


def files_below(folder: str) -> Iterator[Entry]:
    for entry in children(folder):
        yield from files_below(entry.path) if entry.is_folder else [entry]


def open_input(path: str) -> pa.NativeFile:
    return s3.open_input(path) if is_remote(path) else pa.OSFile(path)


def open_output(path: str) -> pa.NativeFile:
    return s3.open_output(path) if is_remote(path) else pa.OSFile(path, "wb")


def read_bytes(path: str) -> bytes:
    with open_input(path) as stream:
        return bytes(stream.read())


def write_bytes(path: str, data: bytes) -> None:
    with open_output(path) as stream:
        stream.write(data)


@contextmanager
def written_through(path: str) -> Iterator[Any]:
    """Somewhere for Polars to write the file. Given a path, it writes without taking the GIL."""
    if is_remote(path):
        with open_output(path) as stream:
            yield stream
    else:
        yield path


def make_folder(path: str, *, private: bool = False) -> None:
    if not is_remote(path):
        os.makedirs(path, mode=0o700 if private else 0o777, exist_ok=True)


def duplicate(source: str, destination: str) -> None:
    """Give an immutable file a second name, without moving its bytes through this process."""
    if is_remote(source):
        s3.copy(source, destination)
    else:
        make_folder(os.path.dirname(destination))
        os.link(source, destination)


def sync(path: str) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def start_sync(path: str) -> None:
    """Have the system begin writing the file out, so that a later `sync` finds little left to wait for."""

    def advise() -> None:
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    if not is_remote(path) and _TAKES_ADVICE:
        threading.Thread(target=advise, name="cascade-sync", daemon=True).start()  # the call waits for a busy disk


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        s3.remove(path) if is_remote(path) else os.unlink(path)


def remove_tree(path: str) -> None:
    if is_remote(path):
        s3.remove_tree(path)
    else:
        shutil.rmtree(path, ignore_errors=True)


def remove_empty_folders(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def will_read(path: str, spans: Sequence[tuple[int, int]]) -> None:
    """Have a disk fetch the bytes at each start and length, while the caller works on others."""
    if spans and not is_remote(path):
        with open_input(path) as stream:
            for start, length in spans:
                _fetch_ahead(stream, start, length)


def _fetch_ahead(stream: pa.NativeFile, start: int, length: int) -> None:
    for offset in range(0, length, _MOST_ADVISED) if _TAKES_ADVICE else ():
        os.posix_fadvise(stream.fileno(), start + offset, min(_MOST_ADVISED, length - offset), os.POSIX_FADV_WILLNEED)


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
    """The bytes at each path, start and length. On S3 the requests overlap, since each mostly waits."""
    if is_remote(ranges[0][0]):
        with ThreadPoolExecutor(s3.CONNECTIONS) as pool:
            yield from map(pa.py_buffer, pool.map(s3.read_range, *zip(*ranges, strict=True)))
        return
    for path, own in groupby(ranges, key=lambda each: each[0]):
        with open_input(path) as stream:
            for _, start, length in own:
                # What follows a block is the next task's.
                _fetch_ahead(stream, start, length + 2 * _READ_AHEAD - (start + length) % _READ_AHEAD)
                stream.seek(start)
                yield stream.read_buffer(length)


def read_range(path: str, start: int, length: int) -> bytes:
    (data,) = read_ranges([(path, start, length)])
    return bytes(data)
