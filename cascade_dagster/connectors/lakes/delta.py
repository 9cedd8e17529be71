"""A Delta table, through deltalake."""

from __future__ import annotations

import datetime as dt
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote

import deltalake
import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction, create_table_with_add_actions

from cascade_dagster.columns.frames import Schema, contains, empty
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.lakes import base
from cascade_dagster.connectors.lakes.base import (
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
from cascade_dagster.connectors.lakes.owners import Names
from cascade_dagster.connectors.lakes.statistics import ColumnStatistics, above_prefix
from cascade_dagster.connectors.object_stores import clients

_READABLE_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"),
}
_WRITABLE_FEATURES = {
    *("appendOnly", "changeDataFeed", "checkConstraints", "columnMapping", "deletionVectors", "generatedColumns"),
    *("identityColumns", "invariants", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
}
"""Some of these are allowed only while the table makes no use of them."""
_FEATURES_BY_COLUMN_METADATA = {
    "delta.invariants": "invariants",
    "delta.generationExpression": "generated columns",
    "delta.identity.": "identity columns",
    "delta.columnMapping.": "column mapping",
}
_NEVER_EXPIRES = 253_402_300_799_000
"""The end of 9999, in milliseconds. A table may forget the transactions that were last updated long ago."""
_DOUBTFUL_TAIL = r"(?s)[\x{FFFD}-\x{10FFFF}].*"
"""The part of a greatest text that may be too low.

Spark has ended a shortened one with U+FFFD, although emoji are greater. And deltalake lowers some characters above
U+FFFF if the log has them as JSON escapes, as our earlier releases wrote them.
"""
_EPOCH = dt.datetime(1970, 1, 1)


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (DeltaError, OSError, ValueError) as error:
        raise CascadeError(f"cannot use the Delta table {name}: {str(error).partition('?')[0].strip()}") from None


def _field(name: str, delta_type: Any, metadata: Mapping[str, Any], mapping_mode: str) -> Field:
    """Converts a field of Delta's JSON schema, where a nested type is an object and any other is a name."""
    nested = delta_type if isinstance(delta_type, dict) else {}
    children = [
        _field(child["name"], child["type"], child["metadata"], mapping_mode) for child in nested.get("fields", ())
    ]
    for key in ("elementType", "keyType", "valueType"):
        if key in nested:
            children.append(_field("", nested[key], {}, mapping_mode))
    stored_name = name if mapping_mode == "none" else metadata.get("delta.columnMapping.physicalName", name)
    field_id = metadata.get("delta.columnMapping.id") if mapping_mode == "id" else None
    return Field(name, field_id, (stored_name,), tuple(children))


class DeltaTable(base.Table):
    def __init__(self, name: str, version: int | None) -> None:
        self.name, self.version, self.arrow_schema, self.fields = name, None, pa.schema([]), ()
        self.location = name
        self._options = clients.options(name) if filesystem.is_remote(name) else None
        if not filesystem.is_folder(f"{name}/_delta_log"):  # deltalake would make the folder
            return
        with _translating_errors(name), suppress(TableNotFoundError):
            self._table = deltalake.DeltaTable(name, version, self._options)
            self.version, self._settings = self._table.version(), self._table.metadata().configuration
            self._refuse("read", set(self._table.protocol().reader_features or ()) - _READABLE_FEATURES)
            self._json = self._table.schema().to_json()
            self.arrow_schema = pa.schema(self._table.schema().to_arrow())
            mapping = self._settings.get("delta.columnMapping.mode", "none").lower()
            # A partition column's values are in the log. A data file may have the column too, but that does not count.
            partitioned = self._table.metadata().partition_columns
            self.fields = tuple(
                replace(field, id=None, aliases=()) if field.name in partitioned else field
                for field in _field("", json.loads(self._json), {}, mapping).children
            )

    def _refuse(self, action: str, features: set[str]) -> None:
        if features:
            raise CascadeError(f"cannot {action} the Delta table {self.name}, which uses {', '.join(sorted(features))}")

    @property
    def seconds(self) -> float:
        entry = filesystem.stat(f"{self.name}/_delta_log/{self.version:020}.json")
        return entry.modified_ns / 1e9 if entry else 0

    @cached_property
    def _actions(self) -> pa.Table:
        with _translating_errors(self.name):
            return pa.table(self._table.get_add_actions())

    def _located(self, uri: str) -> str:
        path = base.as_path(unquote(uri))
        return path if "://" in path or path.startswith("/") else f"{self.name}/{path}"

    @cached_property
    def files(self) -> Sequence[DataFile]:
        if self.version is None or not (actions := self._actions).num_rows:
            return []

        def values(name: str) -> list[Any]:
            return list(actions[name].to_pylist()) if name in actions.column_names else [None] * actions.num_rows

        bitmaps = self._deletion_bitmaps() if any(values("deletion_vector")) else {}
        columns = ("path", "size_bytes", "num_records", "modification_time", "partition", "deletion_vector")
        partitioned = self._table.metadata().partition_columns
        files = []
        for uri, size, rows, stamp, partition, deletion_vector in zip(*map(values, columns), strict=True):
            path = self._located(uri)
            constants = {name: partition[name] for name in partitioned}
            deleted = self._bitmap_of(path, bitmaps) if deletion_vector else b""
            files.append(DataFile(path, size, rows, stamp, constants, tuple(constants.values()), deleted))
        return files

    def _deletion_bitmaps(self) -> dict[str, dict[str, bytes]]:
        """Returns the bitmaps by the file's name, and then by its path, which deltalake gives with links resolved."""
        bitmaps: dict[str, dict[str, bytes]] = {}
        with _translating_errors(self.name):
            for batch in pa.RecordBatchReader.from_stream(self._table.deletion_vectors()):
                for uri, is_live in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                    bitmap = base.as_bits(np.flatnonzero(~is_live.values.to_numpy(zero_copy_only=False)))
                    bitmaps.setdefault(unquote(uri).rpartition("/")[2], {})[unquote(uri)] = bitmap
        return bitmaps

    def _bitmap_of(self, path: str, bitmaps: Mapping[str, Mapping[str, bytes]]) -> bytes:
        relative = path.removeprefix(self.name)
        same_name = bitmaps.get(path.rpartition("/")[2], {})
        matching = [bitmap for resolved, bitmap in same_name.items() if resolved.endswith(relative)]
        if len(matching) != 1:
            raise CascadeError(f"the deletion vector of {path} cannot be read")
        return matching[0]

    def bounds(self, column: str) -> tuple[pl.Series, pl.Series] | None:
        """Writers cut the greatest text short, and times to milliseconds. Decimals may have been rounded as floats."""
        dtype = self.schema[column]
        stored_names = next(field.aliases for field in self.fields if field.name == column)
        recorded = self._actions["min"].type.names if "min" in self._actions.column_names else []
        if not (_has_bounds(dtype) and stored_names and stored_names[0] in recorded):
            return None
        low, high = (pl.Series(pc.struct_field(self._actions[end], list(stored_names))) for end in ("min", "max"))
        if dtype == pl.Datetime:
            high = (high.to_physical() + 1000).cast(dtype)
        elif dtype == pl.String:
            prefixes = high.str.replace(_DOUBTFUL_TAIL, "").fill_null("")
            high = pl.Series([above_prefix(prefix) for prefix in prefixes], dtype=pl.String)
        return low, high

    def commits(self) -> Iterator[Commit]:
        """Reads the log's files: deltalake's `history` gives wrong versions if another commit lands meanwhile."""
        for version in range(-1 if self.version is None else self.version, -1, -1):
            if (lines := self._log_entry(version)) is None:
                return
            with _translating_errors(self.name):
                infos = (json.loads(line).get("commitInfo") or {} for line in lines if b'"commitInfo"' in line)
                note = next(filter(None, infos), {}).get(base.NOTE)
            yield Commit.of(version - 1 if version else None, note)

    def _log_entry(self, version: int) -> list[bytes] | None:
        """Returns the commit's actions as lines of JSON, or None if it has expired."""
        try:
            return filesystem.read_bytes(f"{self.name}/_delta_log/{version:020}.json").splitlines()
        except FileNotFoundError:
            return None

    def rewrites_since(self, version: int) -> Iterator[Rewrite]:
        for later in range(version + 1, (self.version or 0) + 1):
            with _translating_errors(self.name):
                actions = map(json.loads, self._log_entry(later) or ())
                flags = {
                    action[kind].get("dataChange") for action in actions for kind in action.keys() & {"add", "remove"}
                }
            if flags == {False}:
                before, after = (
                    {file.path: file for file in DeltaTable(self.name, at).files} for at in (later - 1, later)
                )
                removed = [file for path, file in before.items() if after.get(path) != file]
                added = [file for path, file in after.items() if before.get(path) != file]
                yield Rewrite(later - 1, removed, added, is_compaction=True)

    def rows_noted(self, tag: str) -> int:
        if self.version is None:
            return 0
        with _translating_errors(self.name):
            rows = self._table.transaction_version(f"{base.NOTE}-{tag}")
        if rows is None and "delta.setTransactionRetentionDuration" in self._settings:
            return self._rows_in_commits(tag)  # earlier releases wrote transactions that expire
        return rows or 0

    def layout(self, schema: Schema, partition_by: Sequence[str], mode: str) -> TableLayout:
        if self.version is None:
            _check_not_in_use(self.name)
        else:
            self._check_writable(schema, mode)
            stored = self._table.metadata().partition_columns
            if partition_by and list(partition_by) != stored:
                raise CascadeError(f"{self.name} is partitioned by {stored}, and not by {list(partition_by)}")
            partition_by = stored
        for name in partition_by:
            if name not in schema or schema[name].is_nested() or schema[name].is_float() or schema[name] == pl.Binary:
                raise CascadeError(
                    f"to partition {self.name}, the new rows need a column {name!r} of integers, text, dates or the "
                    "like, not of floats, bytes or lists"
                )
        if len({name.lower() for name in schema}) < len(schema) or len(partition_by) == len(schema):
            raise CascadeError("Delta needs columns whose names differ by more than case, and one beside partition_by")
        made = self._in_delta_types(empty(schema).to_arrow().schema)
        fields = (
            evolved(self.arrow_schema.field(field.name), field)
            if field.name in self.schema and can_evolve(self.schema[field.name], schema[field.name])
            else field
            for field in made
        )
        partition_fields = tuple(base.PartitionField(name, name) for name in partition_by)
        return TableLayout(self.name, self._in_delta_types(pa.schema(fields)), partition_fields, tuple(partition_by))

    def _in_delta_types(self, schema: pa.Schema) -> pa.Schema:
        with _translating_errors(self.name):
            return pa.schema(deltalake.Schema.from_arrow(schema).to_arrow())

    def _check_writable(self, schema: Schema, mode: str) -> None:
        protocol, settings = self._table.protocol(), self._settings
        used = set(protocol.writer_features or ()) - _WRITABLE_FEATURES
        used |= {feature for mark, feature in _FEATURES_BY_COLUMN_METADATA.items() if f'"{mark}' in self._json}
        used |= {"check constraints" for name in settings if name.startswith("delta.constraints.")}
        self._refuse("write to", used)
        for setting, modes in (
            ("appendOnly", ("replace", "replace_partitions", "merge")),
            ("enableChangeDataFeed", ("merge",)),
        ):
            if mode in modes and settings.get(f"delta.{setting}", "").lower() == "true":
                self._refuse(f"use mode={mode!r} on", {f"delta.{setting}"})
        wider = [name for name, dtype in self.schema.items() if not can_evolve(dtype, schema.get(name))]
        if wider and mode != "replace":
            raise CascadeError(f"Delta's type widening is not supported; cast {wider[0]!r} to {self.schema[wider[0]]}")

    def commit(
        self,
        layout: TableLayout,
        added: Sequence[WrittenFile],
        removed: Sequence[DataFile],
        note: Note,
        lasting: Mapping[str, int],
    ) -> None:
        now = int(time.time() * 1000)
        partition_by = [field.name for field in layout.partition_by]

        def partition_texts(values: Any) -> dict[str, str | None]:
            return dict(zip(partition_by, map(_as_text, values), strict=True))

        def add_action(file: WrittenFile) -> Any:
            partition, statistics = partition_texts(file.partition), _statistics(file, types)
            return AddAction(self._relative(file.path), file.size, partition, now, True, statistics)

        def remove_action(file: DataFile) -> Any:
            return RemoveAction(self._relative(file.path), True, now, file.size, partition_texts(file.partition))

        self._check_removable(removed)
        types = base.types_of(layout.schema)
        actions = list(map(add_action, added))
        properties = _commit_properties(note, lasting)
        schema = deltalake.Schema.from_arrow(layout.schema)
        with _translating_errors(self.name):
            try:
                if self.version is None:
                    create_table_with_add_actions(
                        self.name,
                        schema,
                        actions,
                        partition_by=partition_by,
                        storage_options=self._options,
                        commit_properties=properties,
                    )
                    return
                mode = "overwrite" if len(removed) == len(self.files) and note.mode == "replace" else "append"
                if mode == "append":
                    if any(file.deleted for file in removed):
                        self._refuse("rewrite files of", {"deletionVectors"})
                    actions += map(remove_action, removed)
                self._prepare_for(layout, schema, mode)
                self._table.create_write_transaction(actions, mode, schema, partition_by, commit_properties=properties)
            except DeltaError as error:
                if isinstance(error, CommitFailedError) or "already exists" in str(error):
                    raise ConflictError(f"another writer keeps changing {self.name} ({error})") from None
                raise

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.name}/")

    def _check_removable(self, files: Sequence[DataFile]) -> None:
        """deltalake spells a path in its own way, and removing one that the log spells otherwise does nothing."""
        paths = {file.path for file in files}
        if not paths:
            return
        for uri in self._actions["path"].to_pylist():
            path = self._located(uri)
            if path in paths and uri != quote(self._relative(path), safe="/="):
                raise CascadeError(
                    f"cannot remove {uri} from {self.name}: deltalake cannot spell its path as the log does"
                )

    def _prepare_for(self, layout: TableLayout, schema: Any, mode: str) -> None:
        """deltalake adds columns and features only by a commit of its own, after which the write starts again."""
        types = base.types_of(layout.schema)
        has_local_times = any(contains(dtype, lambda leaf: leaf == pl.Datetime("us")) for dtype in types.values())
        changed = [field for field in schema.fields if self.schema.get(field.name) != types[field.name]]
        if mode == "append" and changed:
            self._table.alter.add_columns(changed)  # It also adds the new fields of a struct that the table has.
        elif has_local_times and "timestampNtz" not in (self._table.protocol().writer_features or ()):
            feature = deltalake.TableFeatures.TimestampWithoutTimezone
            self._table.alter.add_feature(feature, allow_protocol_versions_increase=True)
        else:
            return
        raise ConflictError(f"the columns of {self.name} keep changing")


def _commit_properties(note: Note, lasting: Mapping[str, int]) -> CommitProperties:
    """Counts of rows are stored as the versions of application transactions, which outlive the log's clean-up."""
    transactions = [Transaction(f"{base.NOTE}-{tag}", rows, _NEVER_EXPIRES) for tag, rows in lasting.items()]
    metadata = {base.NOTE: msgspec.json.encode(note).decode()}
    return CommitProperties(metadata, max_commit_retries=0, app_transactions=transactions or None)


def _check_not_in_use(path: str) -> None:
    """A vacuum of the new table would delete whatever else is in its folder."""
    others = (entry for entry in filesystem.files_below(path) if Names.of(entry.path) is None)
    stray = next((entry for entry in others if "/_delta_log/" not in entry.path and entry.name[0] not in "._"), None)
    if stray or ((entry := filesystem.stat(path)) and not entry.is_folder):
        raise CascadeError(f"{path} is no Delta table, and holds other files; move them away, or choose another path")


def _as_text(value: Any) -> str | None:
    """Returns a partition value as the protocol spells it."""
    match value:
        case None:
            return None
        case "":
            raise CascadeError("Delta reads empty text in a partition column as null; replace it first")
        case bool():
            return str(value).lower()
        case Decimal():
            return format(value, "f")
        case dt.datetime(tzinfo=None):
            return value.isoformat(" ", "microseconds")
        case dt.datetime():  # Without the Z, Spark would read it in its session's zone.
            return value.replace(tzinfo=None).isoformat("T", "microseconds") + "Z"
    return str(value)


def _has_bounds(dtype: pl.DataType) -> bool:
    """Readers may take a JSON number for a double, which would round a decimal. JSON has no infinities or bytes."""
    return dtype.is_integer() or dtype in (pl.String, pl.Date, pl.Datetime)


def _statistics(file: WrittenFile, types: Schema) -> str:
    assert file.statistics is not None
    null_counts, lower, upper = {}, {}, {}
    for name, column in file.statistics.columns.items():
        null_counts[name] = column.null_count
        if _has_bounds(types[name]) and column.lower is not None:
            with suppress(OverflowError):  # The log has no spelling for the years before 1 and after 9999.
                lower[name], upper[name] = _bounds_in_json(column, types[name])
    statistics = {"numRecords": file.rows, "minValues": lower, "maxValues": upper, "nullCount": null_counts}
    return json.dumps(statistics, ensure_ascii=False)  # deltalake misreads the escapes of some characters.


def _bounds_in_json(column: ColumnStatistics, dtype: pl.DataType) -> list[Any]:
    if dtype == pl.Date:
        return [(_EPOCH + dt.timedelta(days=days)).date().isoformat() for days in (column.lower, column.upper)]
    if isinstance(dtype, pl.Datetime):
        # The log has milliseconds. The upper bound is rounded up, since not every reader allows for the lost digits.
        milliseconds = column.lower // 1000, -(-column.upper // 1000)
        times = (_EPOCH + dt.timedelta(milliseconds=count) for count in milliseconds)
        zone = "Z" if dtype.time_zone else ""
        return [moment.isoformat("T", "milliseconds") + zone for moment in times]
    return [column.lower, column.upper]
