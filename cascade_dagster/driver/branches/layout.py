"""Where a branch keeps its copy of each output, and its records of them.

BRANCH/NAME                          an output that production keeps at PARENT/NAME
BRANCH/_copies/file/PATH             one with a path of its own; an object store's scheme stands in place of `file`
BRANCH/_copies/KIND/DIGEST           a lake's table, a database, or one table of a database
BRANCH/_copies/records/KIND/DIGEST   a JSON record of each copy
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, manifests
from cascade_dagster.connectors.files.history import real_path
from cascade_dagster.connectors.object_stores import objects
from cascade_dagster.store.entries import Store

_COPIES = "_copies"
_ON_DISK = "file"
_COPY_BLOCK_BYTES = 8 << 20


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = 1


R = TypeVar("R", bound=Record)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


@dataclass(frozen=True)
class Branch:
    """`root` is the branch's own storage. An *original* is a path as production spells it."""

    root: str
    parent: str

    @classmethod
    def of(cls, root: str, parent: object) -> Branch:
        # An empty text is most likely an unset variable, and to run as production then would do harm.
        if not isinstance(parent, str | os.PathLike) or parent == "":
            raise CascadeError(f"branch_of must be the folder or URI of another storage, not {parent!r}")
        branch = cls(root, filesystem.absolute(parent))
        if is_within(branch._real_root, branch.real_parent) or is_within(branch.real_parent, branch._real_root):
            raise CascadeError(
                f"a branch needs a storage of its own, but {root} and its parent {branch.parent} overlap"
            )
        return branch

    def check_parent(self) -> None:
        """Raises for a parent that would give wrong rows without any sign of it. This looks at the storage."""
        with filesystem.unless_denied():
            if not filesystem.is_folder(self.parent):
                raise CascadeError(f"there is no storage at {self.parent}; give branch_of one in which a flow has run")
        if filesystem.is_visible_folder(f"{self.parent}/{_COPIES}"):
            raise CascadeError(f"{self.parent} is a branch itself; give its parent as branch_of")

    @cached_property
    def _real_root(self) -> str:
        return real_path(self.root)

    @cached_property
    def real_parent(self) -> str:
        return real_path(self.parent)

    @property
    def parent_store(self) -> Store:
        return Store(f"{self.parent}/_cascade")

    def holds(self, path: str) -> bool:
        return is_within(real_path(path), self._real_root)

    def is_copy_of_table(self, path: str) -> bool:
        """Whether the path is within the copy of a lake's table or of a database, which has no original path."""
        original = self.original_of(path)
        return not (original.startswith("/") or filesystem.is_remote(original))

    def copy_of(self, path: str) -> str:
        """Returns the place in the branch that stands for the path. For one in the branch, that is itself."""
        path = real_path(path)
        for storage in (self._real_root, self.real_parent):
            if is_within(path, storage):
                return self.root + path.removeprefix(storage)
        scheme, _, rest = path.partition("://") if filesystem.is_remote(path) else (_ON_DISK, "", path[1:])
        if ".." in rest.split("/"):
            raise CascadeError(f"a branch cannot keep a copy of {path}, which has '..' in it")
        return f"{self.root}/{_COPIES}/{scheme}/{rest}".rstrip("/")

    def original_of(self, path: str) -> str:
        """Undoes `copy_of`. A path outside the branch is an original already."""
        path = real_path(path)
        if not is_within(path, self._real_root):
            return path
        relative = path.removeprefix(self._real_root)
        if not relative.startswith(f"/{_COPIES}/"):
            return self.real_parent + relative
        scheme, _, rest = relative.removeprefix(f"/{_COPIES}/").partition("/")
        return f"/{rest}" if scheme == _ON_DISK else f"{scheme}://{rest}"

    def table_folder(self, kind: str, key: str) -> str:
        return f"{self.root}/{_COPIES}/{kind}/{key}"

    def record_path(self, kind: str, key: str) -> str:
        return f"{self.root}/{_COPIES}/records/{kind}/{key}"

    def records(self, kind: str, record_type: type[R]) -> list[R]:
        files = filesystem.children(self.record_path(kind, "").rstrip("/"))
        paths = [file.path for file in files if "." not in file.name]  # The others are still being written.
        records = filesystem.for_each(self.root, lambda path: read_record(path, record_type), paths)
        return [record for record in records if record is not None]


def read_record(path: str, record_type: type[R]) -> R | None:
    try:
        record = manifests.decode(filesystem.read_bytes(path), path, record_type)
    except FileNotFoundError:
        return None
    if record.format_version > 1:
        raise CascadeError(f"{path} needs a later release of cascade_dagster")
    return record


def add_record(path: str, record: Record) -> bool:
    """Writes the record whole, unless there is one. Returns whether this call wrote it."""
    data = msgspec.json.encode(record)
    if filesystem.is_remote(path):
        return objects.put_if_unchanged(path, data, None) is not None or filesystem.read_bytes(path) == data
    draft = f"{path}.{os.urandom(8).hex()}"
    filesystem.make_folder(os.path.dirname(path))
    filesystem.replace_bytes(draft, data)
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        filesystem.remove(draft)
    return True


def copy_file(source: str, destination: str) -> None:
    """Copies the bytes. A hard link would change the original's inode, and the two may be in different stores."""
    filesystem.make_folder(os.path.dirname(destination))
    with filesystem.open_input(source) as reader, filesystem.open_output(destination) as writer:
        while block := reader.read(_COPY_BLOCK_BYTES):
            writer.write(block)
    filesystem.sync(destination)
