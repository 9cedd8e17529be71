"""Turns a merge's new rows into the rows to write: themselves, and those that stay of the files with their keys."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, compacted
from cascade_dagster.columns.keys import Keys, canonical
from cascade_dagster.columns.widening import common_type, in_schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, Origin
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.shared_rows import BATCH_BYTES, count_unmatched_rows
from cascade_dagster.connectors.sinks import DELETED, RowChanges, Transaction
from cascade_dagster.connectors.sources import Snapshot
from cascade_dagster.driver.driver import Driver
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.counts import count
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import narrowed
from cascade_dagster.logical.lowering import lower
from cascade_dagster.physical.query import Query
from cascade_dagster.shuffle.blocks import Blocks

_FILE, _ROWS = hidden("file"), hidden("rows")
_BYTES_PER_KEY_VALUE = 16
_MAX_BATCHES_OF_KEYS = 8  # For the new keys that the driver holds in order to rule files out by their statistics.


@dataclass(frozen=True)
class Merger:
    origin: Origin
    keys: Keys
    batch_bytes: int
    driver: Driver

    def rows_to_write(self, changes: Blocks, schema: Schema, transaction: Transaction) -> list[n.Node]:
        """Returns the roots to write, and tells the transaction which of its files and how many of its rows change."""
        origin = self.origin

        source = n.StoredSource(origin=origin, role="read new rows", columns=schema, blocks={changes.identity: changes})

        def new_rows(columns: Collection[str]) -> n.Node:
            return narrowed(source, [name for name in schema if name in columns])

        self._check_unique(new_rows(self.keys))
        if DELETED in transaction.schema:  # The table merges the rows by itself.
            return [new_rows(transaction.schema)]
        not_deleted = n.Filter(
            origin=origin, inputs=(new_rows([*transaction.schema, DELETED]),), condition=Formula(~pl.col(DELETED))
        )
        added = narrowed(not_deleted, [name for name in schema if name in transaction.schema])
        stored = transaction.merged_into()
        touched_files = self._files_with_keys(stored, changes, new_rows(self.keys)) if stored else set()
        if not (stored and touched_files):
            transaction.row_changes = RowChanges(rows_added=_count_upserts(changes), rows_removed=0, rows_updated=0)
            return [added]
        old_rows = self._scan(stored.only(touched_files), tuple(stored.schema))
        matched = self._run(self._join("semi", old_rows, new_rows(self.keys)))
        transaction.row_changes = self._count_changes(matched, changes, transaction.schema)
        if transaction.row_changes == RowChanges(0, 0, 0):
            return []
        transaction.rewrites(touched_files)
        return [self._join("anti", old_rows, new_rows(self.keys)), added]

    def _count_changes(self, matched: Blocks, changes: Blocks, schema: Schema) -> RowChanges:
        """Of a key that is stored several times, one row is updated or stays, and the others count as removed."""
        key_schema = {key: schema[key] for key in self.keys}
        total_rows = matched.size.rows + changes.size.rows

        def keys_of(batches: Batches) -> Batches:
            as_compared = [canonical(pl.col(key), dtype).alias(key) for key, dtype in key_schema.items()]
            return (in_schema(batch, key_schema).select(as_compared) for batch in batches)

        def whole(batches: Batches) -> Batches:
            return (in_schema(batch, schema) for batch in batches)

        added, removed = count_unmatched_rows(
            keys_of(matched.read(BATCH_BYTES)), keys_of(_upserts(changes)), total_rows
        )
        differing, _ = count_unmatched_rows(whole(matched.read(BATCH_BYTES)), whole(_upserts(changes)), total_rows)
        return RowChanges(rows_added=added, rows_removed=removed, rows_updated=differing - added)

    def _check_unique(self, new_keys: n.Node) -> None:
        counted = n.Aggregate(origin=self.origin, inputs=(new_keys,), keys=self.keys, aggregations={_ROWS: count()})
        repeated = self._run(n.Filter(origin=self.origin, inputs=(counted,), condition=Formula(pl.col(_ROWS) > 1)))
        if repeated.size.rows:
            raise CascadeError(
                f"a merge takes one new row for each key, and {int(repeated.size.rows):,} of the keys "
                f"{list(self.keys)} have duplicates; choose among them first, with unique(on, sort_by=...)"
            )

    def _files_with_keys(self, stored: Snapshot, changes: Blocks, new_keys: n.Node) -> set[str]:
        """Returns the identities of the files that hold a new key. Statistics rule some out, and the rest are read."""
        if not changes.size.rows:
            return set()
        splits, _ = stored.splits(self.keys, self.batch_bytes, self._statistics_filter(changes))
        candidates = stored.only({split.file_identity for split in splits})
        if not candidates.files:
            return set()
        matched = self._join("semi", self._scan(candidates.numbered(_FILE), (*self.keys, _FILE)), new_keys)
        file_numbers = self._run(n.Unique(origin=self.origin, inputs=(narrowed(matched, [_FILE]),), keys=(_FILE,)))
        identities = list(candidates.files)
        return {identities[number] for batch in file_numbers.read(MIB) for number in batch[_FILE]}

    def _statistics_filter(self, changes: Blocks) -> Callable[[pl.DataFrame, str], pl.Series] | None:
        """Returns a test of which files or row groups may hold a new key, or None if the keys are too many to hold."""
        if changes.size.rows * _BYTES_PER_KEY_VALUE * len(self.keys) > _MAX_BATCHES_OF_KEYS * self.batch_bytes:
            return None
        keys = pl.concat(compacted(batch.select(self.keys)) for batch in changes.read(self.batch_bytes))
        sorted_keys = [column.sort() for column in keys if not (column.has_nulls() or column.dtype.is_nested())]

        def may_match(statistics: pl.DataFrame, kind: str) -> pl.Series:
            possible = pl.repeat(True, statistics.height, eager=True)
            for values in sorted_keys:
                if values.name in statistics:
                    known = statistics[values.name]
                    low, high = known.struct.unnest() if kind == "bounds" else (known, known)
                    with suppress(CascadeError, *LIBRARY_ERRORS):  # Types that do not compare rule nothing out.
                        possible &= _has_value_between(values, low, high) | low.is_null() | high.is_null()
            return possible

        return may_match

    def _run(self, root: n.Node) -> Blocks:
        return self.driver.run(Query.to_blocks({"": root})).written[""].blocks

    def _scan(self, snapshot: Snapshot, columns: Keys) -> n.Node:
        return n.Scan(
            origin=replace(self.origin, kind="read"), snapshot=snapshot, columns=columns, counts_as_source=False
        )

    def _join(self, how: str, rows: n.Node, keys: n.Node) -> n.Node:
        both = (self.keys, self.keys)
        join = n.Join(origin=self.origin, inputs=(rows, keys), keys=both, how=how, coalesce=True, nulls_equal=True)
        return lower(join, {})


def _upserts(changes: Blocks) -> Batches:
    """Yields the new rows that are to be stored, and not only delete."""
    batches = (batch.filter(~pl.col(DELETED)) for batch in changes.read(BATCH_BYTES))
    return (batch for batch in batches if batch.height)


def _count_upserts(changes: Blocks) -> int:
    return sum(batch.height for batch in _upserts(changes))


def _has_value_between(sorted_values: pl.Series, low: pl.Series, high: pl.Series) -> pl.Series:
    dtype = common_type(sorted_values.name, [low.dtype, sorted_values.dtype])
    if dtype != sorted_values.dtype:
        sorted_values = sorted_values.cast(dtype).sort()
    return sorted_values.search_sorted(low.cast(dtype)) < sorted_values.search_sorted(high.cast(dtype), "right")
