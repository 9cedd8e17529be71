"""The one pointer that says which version of an output is current: a symlink on a disk, a small object on S3."""

from __future__ import annotations

import os
import uuid

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage import files, leases, s3
from cascade_dagster.storage.manifests import DATA, version_holding

REMOTE_POINTER = "_cascade_current"


def versions_folder(path: str) -> str:
    if files.is_remote(path):
        return f"{path}/_cascade.versions"
    parent, name = os.path.split(path)
    return os.path.join(os.path.realpath(parent), f".{name}.versions")


def current_version(path: str) -> str | None:
    """The folder of the output's current version, if the path is an output."""
    if files.is_remote(path):
        found = s3.get(f"{path}/{REMOTE_POINTER}")
        return None if found is None else f"{versions_folder(path)}/{found[0].decode()}"
    if not os.path.islink(path):
        return None
    version = os.path.dirname(os.path.realpath(path))
    return version if os.path.dirname(version) == os.path.realpath(versions_folder(path)) else None


def swap(path: str, expected: str | None, version: str) -> bool:
    """Make the version current, unless another commit has replaced the expected one."""
    name = os.path.basename(version)
    if files.is_remote(path):
        found = s3.get(f"{path}/{REMOTE_POINTER}")
        if (found and found[0].decode()) == (expected and os.path.basename(expected)):
            s3.put_if_unchanged(f"{path}/{REMOTE_POINTER}", name.encode(), found[1] if found else None)
        return current_version(path) == version
    versions = versions_folder(path)
    with leases.locked(f"{versions}/lock"):
        if current_version(path) != expected:
            return False
        link = f"{version}/link-{uuid.uuid4().hex}"
        os.symlink(f"{os.path.basename(versions)}/{name}/{DATA}", link)  # relative, so that storage can be moved
        if expected is None and os.path.isdir(path):
            os.rmdir(path)  # fails, rightly, if anything has appeared in it
        os.replace(link, path)
    files.sync(os.path.dirname(versions))
    return True


def check_unclaimed(path: str) -> None:
    """Refuse a path that is not an output yet, but holds something."""
    if outer := version_holding(os.path.dirname(versions_folder(path))):
        raise CascadeError(f"{path} lies inside another output, whose files are in {outer}; choose another path")
    entry = files.stat(path)
    held = [child.name for child in files.children(path) if child.path != versions_folder(path)]
    if (held or os.path.islink(path) or (entry and not entry.is_folder)) and current_version(path) is None:
        what = f"a folder that holds {held[0]!r}" if held else "a file or link"
        raise CascadeError(f"{path} is {what}, which the engine did not write; move it, or choose another path")
