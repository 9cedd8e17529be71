"""`Engine.history` and `Engine.restore` in a branch. An output that it has not made has its original's versions."""

from __future__ import annotations

import os
import uuid

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import commits, retention
from cascade_dagster.connectors.files.history import History
from cascade_dagster.connectors.files.retention import StoredVersion
from cascade_dagster.connectors.manifests import Version, Writer
from cascade_dagster.driver.branches import files
from cascade_dagster.driver.branches.layout import Branch
from cascade_dagster.driver.storage import Storage


def history(branch: Branch, output: str | os.PathLike[str], partition_key: str | None) -> list[StoredVersion]:
    copy = _copy_of(branch, output, partition_key)
    if files.made_version(copy):
        return retention.versions(History.of(copy))
    return [StoredVersion.of(version.manifest) for version in _original_versions(branch, copy)]


def restore(branch: Branch, output: str | os.PathLike[str], id: int, partition_key: str | None) -> StoredVersion:
    """A version of the original is restored as the branch's own copy."""
    copy = _copy_of(branch, output, partition_key)
    if files.made_version(copy):
        return retention.restore(History.of(copy), id)
    retained = {str(version.manifest.version): version for version in _original_versions(branch, copy)}
    if str(id) not in retained:
        raise CascadeError(
            f"{branch.original_of(copy)} has no version {id!r}; those retained are {', '.join(retained)}"
        )
    root = branch.copy_of(History.of(branch.original_of(copy)).root)
    root = copy if root == branch.root else root
    Storage(branch.root).remember(copy, root)
    copy_history = files.register(branch, copy, root)
    files.copy_version(copy_history, retained[str(id)], Writer(uuid.uuid4().hex))
    return retention.versions(copy_history)[0]


def _copy_of(branch: Branch, output: str | os.PathLike[str], partition_key: str | None) -> str:
    for storage in (Storage(branch.root, is_branch=True), Storage(branch.parent, is_read_only=True)):
        if by_name := storage.history_of(output, partition_key):
            return branch.copy_of(by_name.path)
    return branch.copy_of(filesystem.absolute(output))


def _original_versions(branch: Branch, copy: str) -> list[Version]:
    """Returns the retained ones, newest first."""
    original = History.of(branch.original_of(copy))
    state = commits.peek_state(original)
    if not state.is_known:
        raise CascadeError(f"there is no output at {original.path}; for a partitioned one, pass partition_key=")
    if state.head is None and state.version:
        return [state.version]
    committed = (
        (manifest for manifest in original.retained(state.head) if manifest.pending is None) if state.head else ()
    )
    return [original.version(manifest, state.engine_files) for manifest in committed]
