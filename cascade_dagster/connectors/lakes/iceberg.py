"""An Iceberg table, through PyIceberg."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
from pyiceberg import exceptions, manifest
from pyiceberg.catalog import load_catalog
from pyiceberg.conversions import from_bytes
from pyiceberg.io import pyarrow as in_arrow
from pyiceberg.table.snapshots import Operation, ancestors_of
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import ListType, MapType, NestedField, StructType

from cascade_dagster.columns.frames import MIB, Schema, empty, map_leaves
from cascade_dagster.common.errors import CascadeError, explain
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.lakes import base, iceberg_manifests
from cascade_dagster.connectors.lakes.base import (
    PLACES,
    Commit,
    ConflictError,
    DataFile,
    Field,
    Note,
    Rewrite,
    TableLayout,
    WrittenFile,
)
from cascade_dagster.connectors.lakes.evolution import can_evolve, evolved
from cascade_dagster.connectors.secrets import passwords_in, scrubbed

_NO_SNAPSHOT = 0  # the version of a table without a snapshot
_LOST_RACE = (exceptions.CommitFailedException, exceptions.ValidationException, exceptions.TableAlreadyExistsError)


def _located(uri: str) -> str:
    path = base.as_path(uri)
    return path if path.startswith("/") else filesystem.absolute(path)


def _field(field: NestedField, name_mapping: Iterable[Any]) -> Field:
    """`name_mapping` is the part of the table's that lies at this depth."""
    mapped = next((entry for entry in name_mapping if entry.field_id == field.field_id), None)
    names, inner_mapping = ((), ()) if mapped is None else (mapped.names, mapped.fields)
    match field.field_type:
        case StructType(fields=parts):
            pass
        case ListType(element_field=element):
            parts = (element,)
        case MapType(key_field=key, value_field=value):
            parts = (key, value)
        case _:
            parts = ()
    return Field(field.name, field.field_id, tuple(names), tuple(_field(part, inner_mapping) for part in parts))


def _unsupported_feature(file: Any) -> str | None:
    if file.key_metadata:
        return "encrypted files"
    if file.file_format != manifest.FileFormat.PARQUET:
        return "deletion vectors" if file.file_format.name == "PUFFIN" else f"{file.file_format.name} files"
    return "equality deletes" if file.content == manifest.DataFileContent.EQUALITY_DELETES else None


def _operation_of(snapshot: Any) -> Any:
    return snapshot.summary.operation if snapshot.summary else None


def _position_deletes(uri: str) -> Iterator[tuple[str, pl.Series]]:
    """Yields the path of a data file with some positions of its deleted rows. A path may come several times."""
    footer = Parquet().inspect(filesystem.FileInfo(_located(uri)), None)
    for split in footer.splits(["file_path", "pos"], MIB, None):
        for batch in split.read(MIB, None):
            for (data_file,), rows in batch.partition_by("file_path", as_dict=True).items():
                yield data_file, rows["pos"]


class IcebergTable(base.Table):
    def __init__(self, name: str, properties: Mapping[str, Any], version: int | None) -> None:
        self.name, self.version, self.arrow_schema, self.fields = name, None, pa.schema([]), ()
        self._properties = properties
        self._secrets = [str(value) for key, value in properties.items() if key not in PLACES and len(str(value)) > 5]
        self._secrets += passwords_in(str(properties.get("uri", "")))
        with self._translating_errors(), suppress(exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            self._catalog: Any = load_catalog(**properties)
            self._table = table = self._catalog.load_table(name)
            self.location = base.as_path(table.metadata.location).rstrip("/")
            self._snapshot = table.current_snapshot() if version is None else table.snapshot_by_id(version)
            if version and self._snapshot is None:
                raise CascadeError(f"{name} no longer has the snapshot {version}")
            self.version = self._snapshot.snapshot_id if self._snapshot else _NO_SNAPSHOT
            schema_id = self._snapshot.schema_id if version and self._snapshot else None
            self._schema: Any = table.schema() if schema_id is None else table.schemas()[schema_id]
            self.arrow_schema = in_arrow.schema_to_pyarrow(self._schema)
            self.fields = tuple(_field(field, table.name_mapping() or ()) for field in self._schema.fields)
            self.refused = {
                field.name: f"column {field.name!r} of {name} has an initial default, which is not supported"
                for field in self._schema.fields
                if "initial-default" in field.model_dump_json()
            }

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Each kind of catalog has errors of its own, so all are caught."""
        try:
            yield
        except CascadeError:
            raise
        except Exception as error:
            cause = scrubbed(f"{type(error).__name__}: {explain(error)}", self._secrets)
            kind = ConflictError if isinstance(error, _LOST_RACE) else CascadeError
            raise kind(f"cannot use the Iceberg table {self.name}: {cause}") from None

    @property
    def seconds(self) -> float:
        return (self._snapshot.timestamp_ms if self._snapshot else self._table.metadata.last_updated_ms) / 1000

    @cached_property
    def _tasks(self) -> list[Any]:
        with self._translating_errors():
            return list(self._table.scan(snapshot_id=self.version).plan_files()) if self.version else []

    @cached_property
    def files(self) -> Sequence[DataFile]:
        delete_files = {file.file_path: file for task in self._tasks for file in task.delete_files}
        for file in (*delete_files.values(), *(task.file for task in self._tasks)):
            if unsupported := _unsupported_feature(file):
                raise CascadeError(f"cannot read the Iceberg table {self.name}, which has {unsupported}")
        deleted = self._deletion_bitmaps(list(delete_files))
        return [self._data_file(task.file, deleted.get(task.file.file_path, b"")) for task in self._tasks]

    def _data_file(self, file: Any, deleted: bytes = b"") -> DataFile:
        return DataFile(
            _located(file.file_path),
            file.file_size_in_bytes,
            file.record_count,
            constants=self._constants(file),
            partition=self._partition(file),
            deleted=deleted,
        )

    def _deletion_bitmaps(self, delete_files: Sequence[str]) -> dict[str, bytes]:
        """Returns a bitmap for each data file, from the files of position deletes that apply to it."""
        applying = {task.file.file_path: {file.file_path for file in task.delete_files} for task in self._tasks}
        bitmaps: dict[str, bytes] = {}
        for uri in delete_files:
            for data_file, positions in _position_deletes(uri):
                if uri in applying.get(data_file, ()):
                    bitmaps[data_file] = base.as_bits(positions.to_numpy(), bitmaps.get(data_file, b""))
        return bitmaps

    @cached_property
    def _names(self) -> dict[int | None, str]:
        return {field.id: field.name for field in self.fields}

    @cached_property
    def _specs(self) -> dict[int, Any]:
        return self._table.specs()

    def _constants(self, file: Any) -> dict[str, Any]:
        values = iceberg_manifests.stored_partition_values(file)
        return {
            self._names[field.source_id]: value
            for field, value in zip(self._specs[file.spec_id].fields, values, strict=True)
            if isinstance(field.transform, IdentityTransform) and field.source_id in self._names
        }

    def constants(self, files: Sequence[DataFile], column: str) -> pl.Series:
        if self.schema[column] != pl.Time:
            return super().constants(files, column)
        microseconds = pl.Series(column, [file.constants.get(column) for file in files], pl.Int64)
        return (microseconds * 1000).cast(pl.Time)

    def _partition(self, file: Any) -> tuple[Any, ...] | None:
        """Returns None for a file from before the table was partitioned as it is now."""
        is_current = file.spec_id == self._table.metadata.default_spec_id
        return iceberg_manifests.stored_partition_values(file) if is_current else None

    def partition_of(self, file: WrittenFile) -> tuple[Any, ...]:
        if self.version is None:
            return file.partition
        return iceberg_manifests.partition_values(self._table.metadata, file)

    def bounds(self, column: str) -> tuple[pl.Series, pl.Series] | None:
        """Manifests are often made from Parquet footers, without regard to which of their bounds are right.

        So decimals have none here. Text has none in a file of several row groups, since PyIceberg and our earlier
        releases left out each group that has a text of over 4 KB. The footers then decide.
        """
        dtype = self.schema[column]
        field = next(field for field in self._schema.fields if field.name == column)
        if not (dtype.is_integer() or dtype in (pl.String, pl.Date, pl.Datetime)):
            return None

        def bound(file: Any, recorded: Mapping[int, bytes] | None) -> Any:
            is_trusted = dtype != pl.String or len(file.split_offsets or ()) == 1
            serialized = recorded.get(field.field_id) if recorded and is_trusted else None
            return None if serialized is None else from_bytes(field.field_type, serialized)

        with self._translating_errors():
            lower = [bound(task.file, task.file.lower_bounds) for task in self._tasks]
            upper = [bound(task.file, task.file.upper_bounds) for task in self._tasks]
        physical = pl.Int64 if dtype.is_temporal() else dtype
        return pl.Series(lower, dtype=physical).cast(dtype), pl.Series(upper, dtype=physical).cast(dtype)

    def commits(self) -> Iterator[Commit]:
        if not self.version:
            return
        for snapshot in ancestors_of(self._snapshot, self._table.metadata):
            note = snapshot.summary.get(base.NOTE) if snapshot.summary else None
            yield Commit.of(snapshot.parent_snapshot_id or _NO_SNAPSHOT, note)

    def rewrites_since(self, version: int) -> Iterator[Rewrite]:
        """PyIceberg can compact only by an overwrite, which it commits as a deletion and then an append."""
        if not self.version:
            return
        with self._translating_errors():
            ancestors = ancestors_of(self._snapshot, self._table.metadata)
            snapshots = list(takewhile(lambda snapshot: snapshot.snapshot_id != version, ancestors))[::-1]
            for snapshot, following in zip(snapshots, [*snapshots[1:], None], strict=False):
                operation = _operation_of(snapshot)
                if operation in (Operation.APPEND, None):
                    continue
                added = self._files_changed_by(snapshot, manifest.ManifestEntryStatus.ADDED)
                if not added and following and _operation_of(following) == Operation.APPEND:
                    added = self._files_changed_by(following, manifest.ManifestEntryStatus.ADDED)
                    operation = Operation.OVERWRITE
                if added:
                    parent = snapshot.parent_snapshot_id or _NO_SNAPSHOT
                    yield Rewrite(parent, self._files_removed_by(snapshot), added, operation == Operation.REPLACE)

    def _files_changed_by(self, snapshot: Any, status: Any) -> list[DataFile]:
        """A snapshot's own manifests list what it removed, even when the snapshots before it have expired."""
        io = self._table.io
        written = (part for part in snapshot.manifests(io) if part.added_snapshot_id == snapshot.snapshot_id)
        return [
            self._data_file(entry.data_file)
            for part in written
            if part.content == manifest.ManifestContent.DATA
            for entry in part.fetch_manifest_entry(io, discard_deleted=False)
            if entry.status == status and entry.snapshot_id == snapshot.snapshot_id
        ]

    def _files_removed_by(self, snapshot: Any) -> list[DataFile]:
        """Only its parent knows their deleted rows. Without that, the counts show whether there were any."""
        removed = self._files_changed_by(snapshot, manifest.ManifestEntryStatus.DELETED)
        parent = self._table.snapshot_by_id(snapshot.parent_snapshot_id)
        if parent is None or (parent.summary and parent.summary.get("total-delete-files") == "0"):
            return removed
        before = {file.path: file for file in IcebergTable(self.name, self._properties, parent.snapshot_id).files}
        return [replace(file, deleted=before.get(file.path, file).deleted) for file in removed]

    def rows_noted(self, tag: str) -> int:
        if self.version is not None and (lasting := self._table.properties.get(f"{base.NOTE}.rows.{tag}")):
            return int(lasting)
        return self._rows_in_commits(tag)

    def _transaction(self, schema: pa.Schema, partition_by: Sequence[str], folder: str | None = None) -> Any:
        """Starts a transaction that gives the table these columns. Its metadata has their ids before any commit."""
        if self.version is None:
            self._catalog.create_namespace_if_not_exists(self.name.rpartition(".")[0])
            transaction = self._catalog.create_table_transaction(self.name, schema, location=folder)
            for name in partition_by:
                transaction.update_spec().add_identity(name).commit()
            return transaction
        transaction, types = self._table.transaction(), base.types_of(schema)
        kept = {name for name, dtype in self.schema.items() if name in types and _can_evolve(dtype, types[name])}
        for name in self.schema:
            if name not in kept:
                transaction.update_schema().delete_column((name,)).commit()
        changed = [
            evolved(self.arrow_schema.field(field.name), field) if field.name in kept else field
            for field in schema
            if self.schema.get(field.name) != types[field.name]
        ]
        if changed:
            transaction.update_schema().union_by_name(pa.schema(changed)).commit()
        if [field.name for field in transaction.table_metadata.schema().fields] != schema.names:
            with transaction.update_schema() as update:
                for name in reversed(schema.names):
                    update.move_first((name,))
        return transaction

    def layout(self, schema: Schema, partition_by: Sequence[str], mode: str) -> TableLayout:
        schema = base.types_of(_as_stored(schema))
        if self.version is not None:
            if self._table.metadata.format_version > 2:
                raise CascadeError(f"cannot write to {self.name}, which has Iceberg's format version 3")
            stored = [field.name for field in self._table.spec().fields]
            if partition_by and list(partition_by) != stored:
                raise CascadeError(f"{self.name} is partitioned by {stored}, and not by {list(partition_by)}")
        for name, dtype in self.schema.items() if mode != "replace" else ():
            if not _can_evolve(dtype, schema[name]):
                raise CascadeError(
                    f"Iceberg cannot widen column {name!r} of {self.name} from {dtype} to {schema[name]}"
                )
        with self._translating_errors():
            metadata = self._transaction(_as_stored(schema), partition_by).table_metadata
            partition_fields = tuple(self._partition_field(field, metadata, schema) for field in metadata.spec().fields)
            arrow_schema = in_arrow.schema_to_pyarrow(metadata.schema())
            return TableLayout(
                _located(_data_folder(metadata)), arrow_schema, partition_fields, location=metadata.location
            )

    def _partition_field(self, field: Any, metadata: Any, schema: Schema) -> base.PartitionField:
        column = metadata.schema().find_column_name(field.source_id)
        if column not in schema:
            raise CascadeError(f"the new rows need a column {column!r}, by which {self.name} is partitioned")
        if isinstance(field.transform, IdentityTransform):
            return base.PartitionField(field.name, column)
        source_type = metadata.schema().find_type(field.source_id)
        if not field.transform.can_transform(source_type):
            raise CascadeError(
                f"{self.name} is partitioned by {field.transform!r} of {source_type}, an unknown transform"
            )
        transform = partial(iceberg_manifests.transformed, field.transform, source_type)
        return base.PartitionField(field.name, column, transform)

    def commit(
        self,
        layout: TableLayout,
        added: Sequence[WrittenFile],
        removed: Sequence[DataFile],
        note: Note,
        lasting: Mapping[str, int],
    ) -> None:
        removed_paths, summary = {file.path for file in removed}, {base.NOTE: msgspec.json.encode(note).decode()}
        with self._translating_errors():
            plain = _as_stored(base.types_of(layout.schema))
            transaction = self._transaction(plain, [field.name for field in layout.partition_by], layout.location)
            metadata = transaction.table_metadata
            if not in_arrow.schema_to_pyarrow(metadata.schema()).equals(layout.schema, check_metadata=True):
                raise CascadeError(f"the columns of {self.name} changed during the run, which wrote nothing; run again")
            if lasting:
                transaction.set_properties({f"{base.NOTE}.rows.{tag}": str(rows) for tag, rows in lasting.items()})
            folder = _data_folder(metadata)
            new_entries = [
                iceberg_manifests.data_file(metadata, folder + file.path.removeprefix(layout.folder), file)
                for file in added
            ]
            old_entries = [task.file for task in self._tasks if _located(task.file.file_path) in removed_paths]
            iceberg_manifests.stage_snapshot(transaction, new_entries, old_entries, summary)
            transaction.commit_transaction()


def _as_stored(schema: Schema) -> pa.Schema:
    """Returns the schema in Iceberg's types, which lack short integers and nanoseconds."""

    def widened(leaf: pl.DataType) -> pl.DataType:
        return pl.Int32() if leaf in (pl.Int8, pl.Int16) else leaf

    fields = empty({name: map_leaves(dtype, widened) for name, dtype in schema.items()}).to_arrow().schema
    return pa.schema(field.with_type(pa.time64("us")) if pa.types.is_time(field.type) else field for field in fields)


def _can_evolve(stored: pl.DataType, new: pl.DataType) -> bool:
    return can_evolve(stored, new, _can_promote)


def _can_promote(stored: pl.DataType, new: pl.DataType) -> bool:
    if isinstance(stored, pl.Decimal) and isinstance(new, pl.Decimal):
        return stored.scale == new.scale and stored.precision <= new.precision
    return stored == new or (type(stored), type(new)) in ((pl.Int32, pl.Int64), (pl.Float32, pl.Float64))


def _data_folder(metadata: Any) -> str:
    return str(metadata.properties.get("write.data.path", f"{metadata.location.rstrip('/')}/data")).rstrip("/")
