"""Copies an Iceberg table into a folder, which is then its own catalog, since the real one is only read."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from pyiceberg import exceptions
from pyiceberg.catalog import MetastoreCatalog, load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.manifest import DataFile
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.utils.config import Config

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.lakes import iceberg_manifests
from cascade_dagster.connectors.lakes.base import PLACES, as_path
from cascade_dagster.connectors.lakes.kinds import Iceberg
from cascade_dagster.driver.branches.layout import Record, add_record, copy_file, read_record

_PATH_PROPERTIES = (
    *("write.data.path", "write.metadata.path", "write.object-storage.path", "write.folder-storage.path"),
    *("write.py-location-provider.impl", "write.metadata.delete-after-commit.enabled"),
)
"""These could make a commit to the copy write or delete files of the original."""


class _Pointer(Record, frozen=True):
    metadata_location: str


class FolderCatalog(MetastoreCatalog, NoopCatalog):
    """The catalog of one table in its `warehouse`. A commit adds the next numbered pointer, unless a rival has."""

    @property
    def _pointers(self) -> str:
        return f"{as_path(self.properties['warehouse'])}/pointers"

    def _pointer_count(self) -> int:
        return sum(name.isdecimal() for name in filesystem.child_names(self._pointers))

    def _table_at(self, identifier: Any, count: int) -> Table | None:
        pointer = read_record(f"{self._pointers}/{count}", _Pointer)
        if pointer is None:
            return None
        location = pointer.metadata_location
        io = self._load_file_io(location=location)
        metadata = FromInputFile.table_metadata(io.new_input(location))
        return Table(self.identifier_to_tuple(identifier), metadata, location, io, self)

    def load_table(self, identifier: Any) -> Table:
        table = self._table_at(identifier, self._pointer_count())
        if table is None:
            raise exceptions.NoSuchTableError(identifier)
        return table

    def create_namespace_if_not_exists(self, namespace: Any, properties: Any = None) -> None:
        """The folder holds one table, and so has no namespaces."""

    def _get_default_warehouse_location(self, database_name: str, table_name: str) -> str:
        return str(self.properties["warehouse"])

    def _resolve_table_location(self, location: str | None, database_name: str, table_name: str) -> str:
        return str(self.properties["warehouse"])

    def commit_table(self, table: Table, requirements: Any, updates: Any) -> CommitTableResponse:
        count = self._pointer_count()
        staged = self._update_and_stage_table(self._table_at(table.name(), count), table.name(), requirements, updates)
        self.publish(staged.metadata, staged.metadata_location, count + 1)
        return CommitTableResponse.model_validate(
            {"metadata": staged.metadata, "metadata-location": staged.metadata_location}
        )

    def publish(self, metadata: Any, location: str, number: int) -> None:
        self._write_metadata(metadata, self._load_file_io(location=location), location)
        if not add_record(f"{self._pointers}/{number}", _Pointer(location)):
            raise exceptions.CommitFailedException("another commit came first")


@dataclass(frozen=True)
class Original:
    """A table in a real catalog, which is only read."""

    lake: Iceberg
    name: str

    @cached_property
    def _properties(self) -> dict[str, Any]:
        """The catalog's properties, with those that PyIceberg's own configuration adds."""
        given = {key: filesystem.value_of(value) for key, value in self.lake.catalog.reveal().items()}
        config = Config()
        name = given.get("name") or config.get_default_catalog_name()
        return {**(config.get_catalog_config(name) or {}), **given, "name": name}

    @property
    def identity(self) -> str:
        """Only a catalog in an SQL database keeps apart the tables of catalogs with different names."""
        uri = str(self._properties.get("uri", ""))
        is_in_database = uri.startswith(("sqlite", "postgres"))
        within = self._properties["name"] if is_in_database else self._properties.get("warehouse", "")
        return f"{uri.rpartition('@')[2]} {within} {self.name}"

    @property
    def has_catalog(self) -> bool:
        """False for a catalog in an SQLite file that does not exist, since to open it would make the file."""
        uri = str(self._properties.get("uri", ""))
        return not uri.startswith("sqlite:///") or os.path.exists(uri.removeprefix("sqlite:///"))

    def version(self) -> int | None:
        return self.lake.open(self.name).version if self.has_catalog else None

    def _properties_in(self, folder: str) -> dict[str, Any]:
        """Keeps the properties that give access to files."""
        return {
            **{key: value for key, value in self._properties.items() if key not in PLACES},
            "name": "cascade_branch",
            "py-catalog-impl": f"{__name__}.{FolderCatalog.__name__}",
            "warehouse": folder if filesystem.is_remote(folder) else f"file://{folder}",
        }

    def lake_in(self, folder: str) -> Iceberg:
        return Iceberg.of(self._properties_in(folder))

    def copy_to(self, folder: str) -> None:
        catalog = FolderCatalog(**self._properties_in(folder))
        location = catalog.properties["warehouse"]
        metadata = load_catalog(**self._properties).load_table(self.name).metadata
        properties = {key: value for key, value in metadata.properties.items() if key not in _PATH_PROPERTIES}
        moved = metadata.model_copy(update={"location": location, "properties": properties, "metadata_log": []})
        catalog.publish(moved, f"{location}/metadata/00000-copy.metadata.json", 1)
        _take_over_files(catalog.load_table(self.name), location)


def _take_over_files(table: Table, location: str) -> None:
    """Replaces the original's data files with copies under the same names, which say whose rows they hold.

    A file with position deletes must keep its path, and one of an earlier partitioning cannot be added again. The
    copy goes on reading those where they are.
    """
    tasks = table.scan().plan_files()
    originals = [task.file for task in tasks if not task.delete_files and task.file.spec_id == table.spec().spec_id]

    def copied(number: int) -> DataFile:
        original = originals[number]
        path = f"{location}/data/copied/{number}/{os.path.basename(original.file_path)}"
        copy_file(as_path(original.file_path), as_path(path))
        copy = DataFile(*(path if value == original.file_path else value for value in original._data))
        copy.spec_id = original.spec_id
        return copy

    if originals:
        copies = filesystem.in_parallel(copied, range(len(originals)))
        with table.transaction() as transaction:
            iceberg_manifests.stage_snapshot(transaction, copies, originals, {})
