"""A branch's copies of Delta and Iceberg tables. Each is a table of the same kind, so a write to it acts the same."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cascade_dagster.common.errors import needing
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.files.history import real_path
from cascade_dagster.connectors.lakes.base import Lake
from cascade_dagster.connectors.lakes.kinds import Iceberg
from cascade_dagster.driver.branches.layout import Branch, Record, add_record, copy_file, is_within, read_record
from cascade_dagster.user_code.digests import digest

if TYPE_CHECKING:
    from cascade_dagster.driver.branches import iceberg

Located = tuple[Lake, str]
"""A lake, and the name of a table in it."""


class _CopyRecord(Record, frozen=True):
    """`folder` is a new one for each attempt to copy, so that nobody sees a copy that is not whole."""

    folder: str
    original_version: int | None
    first_version: int | None


@dataclass(frozen=True)
class LakeCopy(ABC):
    """The branch's copy, which need not exist, of the table `name`."""

    branch: Branch
    lake: Lake
    name: str

    @property
    @abstractmethod
    def identity(self) -> str:
        """A text that is equal for all spellings of the original."""

    @abstractmethod
    def original_version(self) -> int | None: ...

    @abstractmethod
    def _in(self, folder: str) -> Located: ...

    @abstractmethod
    def _copy_to(self, folder: str, version: int) -> None: ...

    @cached_property
    def _folder(self) -> str:
        return self.branch.table_folder(self.lake.kind, digest(self.identity))

    @property
    def _record_path(self) -> str:
        return self.branch.record_path(self.lake.kind, digest(self.identity))

    def _version_in(self, folder_name: str) -> int | None:
        lake, name = self._in(f"{self._folder}/{folder_name}")
        return lake.open(name).version

    def _is_valid(self, record: _CopyRecord) -> bool:
        """A copy that no run has written to serves only for as long as the original stays the same."""
        is_written = self._version_in(record.folder) != record.first_version
        return is_written or self.original_version() == record.original_version

    def for_reading(self) -> Located:
        record = read_record(self._record_path, _CopyRecord)
        if record is not None and self._is_valid(record):
            return self._in(f"{self._folder}/{record.folder}")
        return self._without_copy()

    def _without_copy(self) -> Located:
        return self.lake, self.name

    def for_writing(self, cleanup: ExitStack) -> Located:
        """Makes the copy if need be. It is not made anew until `cleanup` closes."""
        writers = f"{self._folder}/writers"
        lease = cleanup.enter_context(leases.working_folder(writers))
        record = read_record(self._record_path, _CopyRecord)
        others = (entry.path for entry in filesystem.children(writers) if entry.is_folder and entry.path != lease)
        if record is not None and not any(map(leases.is_in_use, others)) and not self._is_valid(record):
            filesystem.remove(self._record_path)
            filesystem.remove_tree(f"{self._folder}/{record.folder}")
            record = None
        while record is None:
            self._make_copy()
            record = read_record(self._record_path, _CopyRecord)
        return self._in(f"{self._folder}/{record.folder}")

    def _make_copy(self) -> None:
        name, version, is_recorded = uuid.uuid4().hex, self.original_version(), False
        try:
            if version is not None:
                self._copy_to(f"{self._folder}/{name}", version)
            is_recorded = add_record(self._record_path, _CopyRecord(name, version, self._version_in(name)))
        finally:
            if not is_recorded:
                filesystem.remove_tree(f"{self._folder}/{name}")


class _DeltaCopy(LakeCopy):
    @property
    def identity(self) -> str:
        return real_path(self.name)

    def original_version(self) -> int | None:
        return self.lake.open(self.name).version

    def _in(self, folder: str) -> Located:
        return self.lake, folder

    def _copy_to(self, folder: str, version: int) -> None:
        """Copies the log up to the version, with that version's files. The log gives their paths as relative."""
        paths = [file.path for file in self.lake.open(self.name, version).files if is_within(file.path, self.name)]
        for file in filesystem.files_below(self.name):
            number = file.name.partition(".")[0]
            is_in_log = is_within(file.path, f"{self.name}/_delta_log") and file.name != "_last_checkpoint"
            if file.name.startswith("deletion_vector") or (
                is_in_log and not (number.isdecimal() and int(number) > version)
            ):
                paths.append(file.path)
        filesystem.in_parallel(lambda path: copy_file(path, folder + path.removeprefix(self.name)), paths)


class _IcebergCopy(LakeCopy):
    @cached_property
    def _original(self) -> iceberg.Original:
        with needing("iceberg", "an Iceberg table"):
            from cascade_dagster.driver.branches import iceberg
        assert isinstance(self.lake, Iceberg)
        return iceberg.Original(self.lake, self.name)

    @property
    def identity(self) -> str:
        return self._original.identity

    def original_version(self) -> int | None:
        return self._original.version()

    def _in(self, folder: str) -> Located:
        return self._original.lake_in(folder), self.name

    def _copy_to(self, folder: str, version: int) -> None:
        self._original.copy_to(folder)

    def _without_copy(self) -> Located:
        """An empty folder stands in for a catalog that opening would make."""
        return (self.lake, self.name) if self._original.has_catalog else self._in(f"{self._folder}/absent")


def copy_of(branch: Branch, lake: Lake, name: str) -> LakeCopy:
    if isinstance(lake, Iceberg):
        return _IcebergCopy(branch, lake, name)
    return _DeltaCopy(branch, lake, branch.original_of(name) if branch.holds(name) else name)


def is_copy(branch: Branch, lake: Lake, name: str) -> bool:
    folder = lake.catalog.reveal().get("warehouse") if isinstance(lake, Iceberg) else name
    return isinstance(folder, str) and is_within(folder.removeprefix("file://"), branch.table_folder(lake.kind, ""))
