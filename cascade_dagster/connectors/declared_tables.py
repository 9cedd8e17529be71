"""Lake and database tables that are read with `schema=`, which gives some columns' types and may stand in for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, require_columns
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.databases.sources import DatabaseQuery
from cascade_dagster.connectors.files.datasets import check_absent, empty_dataset
from cascade_dagster.connectors.files.history import is_engine_file
from cascade_dagster.connectors.files.source_files import MissingError
from cascade_dagster.connectors.formats.base import Reject
from cascade_dagster.connectors.lakes.kinds import Delta
from cascade_dagster.connectors.lakes.sources import LakeSource
from cascade_dagster.connectors.listing import Tree, find_files
from cascade_dagster.connectors.sources import MayMatch, ReadContext, Snapshot


@dataclass(frozen=True)
class DeclaredLakeSource(LakeSource):
    types: tuple[tuple[str, pl.DataType], ...] = ()
    may_be_missing: bool = False

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    def snapshot(self, reader: ReadContext) -> Snapshot:
        try:
            return _with_declared_types(super().snapshot(reader), self.declared)
        except MissingError:
            name = self.located(reader.filled(self.paths[0]))
            if not self.may_be_missing or (isinstance(self.lake, Delta) and _holds_other_data(name)):
                raise
            return empty_dataset(name, self.declared)


def _holds_other_data(path: str) -> bool:
    """Returns whether the path has files that are no Delta table. It raises if it cannot be looked into."""
    check_absent(path)
    if filesystem.stat(f"{path}/_delta_log"):  # The table's first write is under way.
        return False
    return not all(is_engine_file(entry.path) for entry, _ in find_files(path, Tree()))


@dataclass(frozen=True)
class DeclaredDatabaseQuery(DatabaseQuery):
    types: tuple[tuple[str, pl.DataType], ...] = ()
    may_be_missing: bool = False
    """Set only if `sql` is a table's name."""

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    def snapshot(self, reader: ReadContext) -> Snapshot:
        if self.may_be_missing and self._is_missing(reader):
            return replace(empty_dataset(self.sql, self.declared), may_grow=False)
        return _with_declared_types(super().snapshot(reader), self.declared)

    def _is_missing(self, reader: ReadContext) -> bool:
        assert reader.workspace is not None
        uri = self.uri.resolved()
        if uri.kind == "sqlite":
            path = filesystem.absolute(uri.reveal().removeprefix("sqlite:///"))
            if filesystem.stat(path) is None:
                check_absent(path)
                return True
        database = self.connection(reader.workspace)
        return database.columns_of(database.resolve(self.sql)) is None


def _with_declared_types(snapshot: Snapshot, declared: Schema) -> Snapshot:
    require_columns(snapshot.schema, declared)
    schema = snapshot.schema | {name: dtype for name, dtype in declared.items() if name not in snapshot.unreadable}
    if schema == snapshot.schema:
        return snapshot
    return _CastSnapshot(
        schema=schema,
        name=snapshot.name,
        unreadable=snapshot.unreadable,
        partly_absent=snapshot.partly_absent,
        may_grow=snapshot.may_grow,
        is_read_once=snapshot.is_read_once,
        stored=snapshot,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _CastSnapshot(Snapshot):
    """A snapshot with some columns in other types, which must hold their values exactly."""

    stored: Snapshot

    @property
    def files(self) -> Mapping[str, int] | None:
        return self.stored.files

    @property
    def reading(self) -> object:
        return self.stored.reading, self.schema

    def only(self, identities: Collection[str]) -> Snapshot:
        return replace(self, stored=self.stored.only(identities))

    def numbered(self, column: str) -> Snapshot:
        stored = self.stored.numbered(column)
        return replace(self, schema=stored.schema | self.schema, stored=stored)

    def splits(
        self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None = None
    ) -> tuple[Sequence[Any], int]:
        def may_match_as_stored(parts: pl.DataFrame, kind: str) -> pl.Series:
            assert may_match is not None
            uncast = [name for name in parts.columns if self.schema.get(name) == self.stored.schema.get(name)]
            return may_match(parts.select(uncast), kind) if uncast else pl.repeat(True, parts.height, eager=True)

        splits, skipped = self.stored.splits(columns, split_bytes, may_match and may_match_as_stored)
        schema = {name: self.schema[name] for name in columns}
        return [_CastSplit(split, schema) for split in splits], skipped

    def check_fits(self, splits: Sequence[_CastSplit], memory_limit: float) -> None:
        self.stored.check_fits([split.stored for split in splits], memory_limit)

    def paths(self) -> Sequence[str]:
        return self.stored.paths()

    def check_unchanged(self) -> None:
        self.stored.check_unchanged()


@dataclass(frozen=True)
class _CastSplit:
    """It is the stored split in all but the types of its rows."""

    stored: Any
    schema: Schema
    can_scan = False

    def __getattr__(self, name: str) -> Any:
        if name == "stored" or name.startswith("__"):  # Unpickling asks for these before the fields are set.
            raise AttributeError(name)
        return getattr(self.stored, name)

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches:
        for frame in self.stored.read(batch_bytes, reject):
            yield in_schema(frame, self.schema)
