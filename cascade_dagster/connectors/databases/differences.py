"""Replaces a table's rows by deleting and inserting only those that differ.

A database cannot tell whether anybody has written to a table. So the stored rows are read, under the write's lock, and
compared with the new ones. That needs no record of the last run, and also mends what another writer has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Batches, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.databases.names import in_sql, quoted
from cascade_dagster.connectors.databases.statements import Writing
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.shared_rows import BATCH_BYTES, ROW_ID, RowComparison
from cascade_dagster.connectors.sinks import RowChanges

_OUTDATED = "cascade_outdated"
_IS_COMPARABLE = hidden("is comparable")
_MIN_UNCHANGED_SHARE = 0.1  # Of the stored rows. With fewer, it is quicker to delete them all.


class DifferenceFailedError(CascadeError):
    """The transaction is lost. The cause, such as an unreadable value, need not stop a whole replacement."""


@dataclass(frozen=True)
class Replacement:
    """Puts `new_rows` in place of the table's rows, or of those of one `partition`."""

    writing: Writing
    partition: PartitionKey | None
    partition_by: str | None
    schema: Schema
    new_rows: Callable[[], Batches]
    """Gives the same rows in the same order at each call."""
    new_count: int

    def apply_whole(self) -> None:
        self.writing.delete(self.partition, self.partition_by)
        self.writing.insert(self.new_rows(), self.schema)

    def apply_difference(self) -> RowChanges:
        try:
            self.writing.database.refuse_hidden_rows()
            with self._comparison() as comparison:
                added, removed = comparison.counts()
                changes = RowChanges(rows_added=added, rows_removed=removed)
                if not (added or removed):
                    return changes
                if self._can_apply(changes):
                    if removed:
                        self._delete(comparison)
                    if added:
                        self.writing.insert(self._added_rows(comparison), self.schema)
                    self._check_result()
                    return changes
        except CascadeError as error:
            raise DifferenceFailedError(*error.args) from None
        self.apply_whole()
        return changes

    def _can_apply(self, changes: RowChanges) -> bool:
        """Through a foreign key, deleting some rows could change those that are meant to stay."""
        unchanged = self.new_count - changes.rows_added
        is_worthwhile = unchanged > _MIN_UNCHANGED_SHARE * (unchanged + changes.rows_removed)
        has_row_ids = self.writing.database.row_ids(self.writing.table) is not None
        return is_worthwhile and has_row_ids and not self.writing.dependants()

    @contextmanager
    def _comparison(self) -> Iterator[RowComparison]:
        writing = self.writing
        stored_count = writing.count_in(self.partition, self.partition_by) if self.partition else writing.count()
        with closing(RowComparison(stored_count + self.new_count)) as comparison:
            comparison.take(self._stored_rows(), self._numbered_new_rows())
            yield comparison

    def _stored_rows(self) -> Batches:
        """A row is not comparable if a whole replacement could leave other values in it than are read here."""
        database, table = self.writing.database, self.writing.table
        values, tests = {}, ["true"]
        for name, column in (database.columns_of(table) or {}).items():
            if name in self.schema:
                values[name], is_exact = column.read_back(f"t.{quoted(name)}", self.schema[name])
                tests.append(is_exact)
            elif not column.is_generated:
                tests.append("false" if column.has_default else f"t.{quoted(name)} IS NULL")
        selected = [f"{values[name]} AS {quoted(name)}" for name in self.schema]
        other_values = " ".join(f"WHEN NOT ({test}) THEN 0" for test in tests)
        selected.append(f"CAST(CASE {other_values} ELSE 1 END AS BIGINT) AS {quoted(_IS_COMPARABLE)}")
        schema = self.schema | {_IS_COMPARABLE: pl.Int64()}
        if row_ids := database.row_ids(table):
            selected.append(f"{row_ids.value} AS {quoted(ROW_ID)}")
            schema[ROW_ID] = row_ids.dtype
        within, bound = "true", list[str]()
        if self.partition:
            within, bound = self.writing.within([self.partition], self.partition_by, database.bound)
        query = f"SELECT {', '.join(selected)} FROM {in_sql(table)} t WHERE {within}"
        return database.frames(query, bound, schema, BATCH_BYTES)

    def _numbered_new_rows(self) -> Batches:
        start = 0
        for rows in self.new_rows():
            numbers = pl.int_range(start, start + rows.height)
            yield rows.select(*self.schema, pl.lit(1, pl.Int64).alias(_IS_COMPARABLE), numbers.alias(ROW_ID))
            start += rows.height

    def _delete(self, comparison: RowComparison) -> None:
        database, table = self.writing.database, self.writing.table
        row_ids = database.row_ids(table)
        assert row_ids is not None
        frames = (ids.to_frame("id") for ids in comparison.removed_ids())
        database.run(f"CREATE TEMP TABLE {_OUTDATED} (id {database.declared('id', row_ids.dtype)})")
        database.ingest([_OUTDATED], frames, {"id": row_ids.dtype}, is_temporary=True)
        database.prepare_join(_OUTDATED, [])
        database.run(f"DELETE FROM {in_sql(table)} AS t WHERE {row_ids.among(_OUTDATED)}")
        database.run(f"DROP TABLE {_OUTDATED}")

    def _added_rows(self, comparison: RowComparison) -> Batches:
        bitmap = np.zeros(self.new_count // 8 + 1, np.uint8)
        for ids in comparison.added_ids():
            positions = ids.to_numpy()
            np.bitwise_or.at(bitmap, positions // 8, (128 >> positions % 8).astype(np.uint8))
        start = 0
        for rows in self.new_rows():
            is_added = np.unpackbits(bitmap[start // 8 :], count=start % 8 + rows.height)[start % 8 :]
            yield rows.filter(is_added == 1)
            start += rows.height

    def _check_result(self) -> None:
        """A trigger may have kept a deleted row, or changed one that stays."""
        if self.writing.database.stores_as_told(self.writing.table, ["insert", "delete"]):
            return
        self.writing.database.run_deferred_triggers()
        with self._comparison() as comparison:
            if any(comparison.counts()):
                raise CascadeError(f"{self.writing.table[-1]} did not take the difference as it was sent")
