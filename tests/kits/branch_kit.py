"""What the tests of branches share."""

import os
from contextlib import contextmanager
from pathlib import Path


def everything_in(folder):
    """Each file's bytes, and each entry's times and links, which show even a write that was undone."""
    entries = {}
    for path in (Path(folder), *Path(folder).rglob("*")):
        status = os.lstat(path)
        content = path.read_bytes() if path.is_file() else None
        entries[str(path)] = (content, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink)
    return entries


@contextmanager
def untouched(folder):
    before = everything_in(folder)
    yield
    after = everything_in(folder)
    assert [path for path in before.keys() | after.keys() if before.get(path) != after.get(path)] == []
