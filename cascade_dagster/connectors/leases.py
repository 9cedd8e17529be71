"""Private working folders that a later run can tell are abandoned."""

from __future__ import annotations

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem

_LEASE = "lease"
_PREFIX = "run-"
# An object store has no locks that end with their process. There the holder of a lease writes it again and again, and
# a folder is abandoned once that has stopped for so long that no outage or sleeping machine explains it.
_REMOTE_LEASE_SECONDS = 3 * 24 * 3600
RENEWAL_SECONDS = 20


@contextmanager
def locked(path: str, how: int = fcntl.LOCK_EX, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits for a lock on a local file. The system releases it if the process dies."""
    # A shared lock needs no right to write.
    descriptor = os.open(path, os.O_CREAT | (os.O_RDONLY if how == fcntl.LOCK_SH else os.O_RDWR), 0o666)
    try:
        try:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def working_folder(parent: str, may_remove: Callable[[], bool] = lambda: True, name: str = "") -> Iterator[str]:
    """Yields a new folder, and removes it on exit. Making one clears away those that dead runs left beside it."""
    folder = f"{parent}/{name or new_name()}"

    def clear_others() -> None:
        with suppress(CascadeError):
            remove_abandoned(parent, but=folder)

    def remove() -> None:  # A later run clears what is left, or `vacuum` reports it.
        if not filesystem.is_remote(folder):
            if may_remove():
                filesystem.remove_tree(folder)
            return
        files, is_allowed = filesystem.both(folder, lambda: list(filesystem.files_below(folder)), may_remove)
        if is_allowed:
            filesystem.remove(*(file.path for file in files))

    filesystem.make_folder(parent)
    try:
        with ExitStack() as lease:
            filesystem.both(parent, clear_others, lambda: lease.enter_context(held(folder)))
            yield folder
    finally:
        filesystem.tidy(folder, remove)


def new_name() -> str:
    """Returns a name for a working folder."""
    return _PREFIX + uuid.uuid4().hex[:16]


def held(folder: str) -> AbstractContextManager[None]:
    """Makes the folder, and marks it as in use until the block ends."""
    return _renewed_lease(f"{folder}/{_LEASE}") if filesystem.is_remote(folder) else _claim(folder)


@contextmanager
def _renewed_lease(lease: str) -> Iterator[None]:
    released = threading.Event()

    def renew() -> None:
        while not released.wait(min(RENEWAL_SECONDS, _REMOTE_LEASE_SECONDS / 4)):
            with suppress(OSError, CascadeError):  # The next renewal may get through.
                filesystem.write_bytes(lease, filesystem.MARK)

    filesystem.write_bytes(lease, filesystem.MARK)
    renewal = threading.Thread(target=renew, name="cascade-lease", daemon=True)
    renewal.start()
    try:
        yield
    finally:
        released.set()
        renewal.join()


def release(folder: str) -> None:
    """Ends the lease on a `held` folder that stays. In an object store it would otherwise last until it expires."""
    if filesystem.is_remote(folder):
        filesystem.remove(f"{folder}/{_LEASE}")


def empty(folder: str) -> None:
    """Removes the files of a working folder, which stays in use."""
    with suppress(OSError, CascadeError):
        filesystem.remove(
            *(entry.path for entry in filesystem.files_below(folder) if entry.path != f"{folder}/{_LEASE}")
        )


def is_working_folder(name: str) -> bool:
    return name.startswith(_PREFIX)


def path_for(parent: str, name: str) -> str:
    return f"{parent}/{_PREFIX}{name}"


@contextmanager
def shared_folder(folder: str) -> Iterator[str]:
    """Holds a local folder that several processes use. It stays when they leave, but then counts as abandoned."""
    with _claim(folder):
        remove_abandoned(os.path.dirname(folder))
        yield folder


@contextmanager
def _claim(folder: str) -> Iterator[None]:
    with ExitStack() as lease:
        # The parent's lock keeps a sweep from seeing the folder before its lease is held.
        with locked(f"{os.path.dirname(folder)}/lock"):
            filesystem.make_folder(folder, private=True)
            lease.enter_context(locked(f"{folder}/{_LEASE}", fcntl.LOCK_SH))
        yield


def is_in_use(folder: str, renewed_within: float | None = None) -> bool:
    """In an object store, `renewed_within` shortens the seconds for which a lease lasts."""
    lease = f"{folder}/{_LEASE}"
    if filesystem.is_remote(folder):
        entry = filesystem.stat_file(lease)
        return entry is not None and time.time() - entry.modified_ns / 1e9 < (renewed_within or _REMOTE_LEASE_SECONDS)
    try:
        with locked(f"{os.path.dirname(folder)}/lock"), open(lease, "r+") as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def remove_abandoned(parent: str, but: str = "") -> None:
    for name in filesystem.child_names(parent):
        if is_working_folder(name) and f"{parent}/{name}" != but and not is_in_use(f"{parent}/{name}"):
            filesystem.remove_tree(f"{parent}/{name}")
