"""The statements that change one table, within the caller's transaction.

The table is never dropped, so its grants, indexes and views stay. Its rows are deleted and not truncated, so readers
see the old ones until the commit. In the SQL here, `t` is the table and `n` the new rows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.databases import checks, partitions
from cascade_dagster.connectors.databases.base import Database, Event, StoredColumn
from cascade_dagster.connectors.databases.checks import NewRows
from cascade_dagster.connectors.databases.names import in_sql, listed, quoted
from cascade_dagster.connectors.partition_values import PartitionKey, ends_of
from cascade_dagster.connectors.sinks import DELETED, RowChanges

_NEW, _REMOVED, _MATCHED = "cascade_new_rows", "cascade_removed", "cascade_matched"
_IS_DELETED = f"n.{quoted(DELETED)}"


@dataclass(frozen=True)
class Writing:
    """The statements on one table."""

    database: Database
    table: tuple[str, ...]

    @property
    def _name(self) -> str:
        return in_sql(self.table)

    @property
    def _stored(self) -> Mapping[str, StoredColumn]:
        return self.database.columns_of(self.table) or {}

    def _declared(self, schema: Schema) -> list[str]:
        return [f"{quoted(name)} {self.database.declared(name, dtype)}" for name, dtype in schema.items()]

    def make_columns(self, schema: Schema) -> None:
        """Creates the table, or adds those of the columns that it lacks."""
        if not (stored := self._stored):
            self.database.run(f"CREATE TABLE {self._name} ({', '.join(self._declared(schema))})")
            return
        for column in self._declared({name: dtype for name, dtype in schema.items() if name not in stored}):
            self.database.run(f"ALTER TABLE {self._name} ADD COLUMN {column}")

    def within(
        self, keys: Sequence[PartitionKey], column: str | None, placeholder: Callable[[int], str]
    ) -> tuple[str, list[str]]:
        """Returns an SQL test for the partitions' rows, and the values that it binds."""
        values, stored = list[str](), self._stored
        if (column := partitions.column_of(column, stored)) is None:
            raise partitions.unknown_rows(self.table[-1])
        schema = {name: stored_column.dtype or pl.String() for name, stored_column in stored.items()}
        comparing = cache(lambda name: self.database.comparing(self._name, name, stored[name]))

        def compared(operator: str, value: pl.Series) -> str:
            values.append(pl.Series(self.database.encoded(value.to_frame())[0]).cast(pl.String).item())
            comparable, bound = comparing(value.name), placeholder(len(values) - 1)
            sides = comparable(quoted(value.name)), comparable(stored[value.name].converted(bound))
            return stored[value.name].equals_exactly(*sides) if operator == "=" else f" {operator} ".join(sides)

        def test(ends: pl.Series) -> str:
            if len(ends) == 1:
                return compared("=", ends)
            return f"{compared('>=', ends[:1])} AND {compared('<', ends[1:])}"

        return " OR ".join(f"({' AND '.join(map(test, ends_of(key, column, schema)))})" for key in keys), values

    def dependants(self, *, of_all_rows: bool = False) -> list[str]:
        """Returns the tables in which deleting its rows could change others, by a foreign key or by inheritance."""
        return [name for name, is_itself in self.database.dependants(self.table) if not (is_itself and of_all_rows)]

    def count(self) -> int:
        return self.database.count(self._name)

    def count_in(self, partition: PartitionKey, column: str | None) -> int:
        test, values = self.within([partition], column, self.database.placeholder)
        return self.database.count(f"{self._name} WHERE {test}", *values)

    def delete(self, partition: PartitionKey | None, column: str | None) -> None:
        database = self.database
        database.refuse_hidden_rows()
        test, values = self.within([partition], column, database.placeholder) if partition else ("true", [])
        database.run(f"DELETE FROM {self._name} WHERE {test}", *values)
        if database.stores_as_told(self.table, ["delete"]):
            return
        if database.has_rows(f"SELECT 1 FROM {self._name} WHERE {test}", *values):
            raise CascadeError(f"{self.table[-1]} would keep rows that this write deletes, by {checks.CAUSES}")

    def insert(self, frames: Batches, schema: Schema) -> None:
        columns = self._columns_for(schema)
        needs_check = self._needs_check(columns, ["insert"])
        takes_directly = all(column.takes_directly for column in columns.values())
        if takes_directly and not needs_check and self.database.can_ingest(self.table):
            self.database.ingest(self.table, _with_checked_values(frames, columns), schema, is_temporary=False)
            return
        with self._new_rows(frames, schema) as new, checks.checking_insert(new) if needs_check else nullcontext():
            self._insert_new(new)

    def merge(self, frames: Batches, schema: Schema, keys: Sequence[str]) -> RowChanges:
        """Rows that differ are updated in place, so that their other columns and the references to them stay."""
        database = self.database
        database.refuse_hidden_rows()
        with self._new_rows(frames, schema) as new:
            for key in keys:
                database.respell(_NEW, self._name, key, new.columns[key])
            if any(schema[key] == pl.String or not new.columns[key].takes_directly for key in keys):
                self._check_distinct(new, keys)
            database.prepare_join(_NEW, keys)
            matches = self._matches(new, keys)
            needs_check = self._needs_check(new.columns, ["insert", "update", "delete"])
            check = checks.checking_merge(new, keys, list(matches.values()), _IS_DELETED)
            changes = self._count_changes(new, keys, matches.values())
            with check if needs_check else nullcontext():
                for applies, match in matches.items():
                    if changes.rows_removed:
                        self._delete_matched(keys, match)
                    if changes.rows_updated:
                        self._update_matched(new, keys, match)
                    if not (changes.rows_added or changes.rows_removed):
                        continue
                    stored_keys = f"(SELECT 1 AS {_MATCHED}, {listed(keys)} FROM {self._name}) t"
                    is_new = f"{_MATCHED} IS NULL AND {applies} AND NOT {_IS_DELETED}"
                    self._insert_new(new, f"LEFT JOIN {stored_keys} ON {match} WHERE {is_new}")
        return changes

    def _count_changes(self, new: NewRows, keys: Sequence[str], matches: Iterable[str]) -> RowChanges:
        """Of a key that is stored several times, one row is updated or stays, and the others count as removed."""
        added, updated, removed = self.database.count(f"{_NEW} n WHERE NOT {_IS_DELETED}"), 0, 0
        for match in matches:
            by_key = (
                f"SELECT count(*) AS copies, CASE WHEN {_IS_DELETED} THEN 0 ELSE 1 END AS stays, "
                f"min(CASE WHEN {new.is_unchanged(keys)} THEN 0 ELSE 1 END) AS differs "
                f"FROM {self._name} t, {_NEW} n WHERE {match} GROUP BY {listed([*keys, DELETED], 'n.')}"
            )
            terms = ("copies", "stays", "stays * differs")
            sums = ", ".join(
                f"CAST(coalesce(sum({term}), 0) AS BIGINT) AS s{place}" for place, term in enumerate(terms)
            )
            ((copies, staying, differing),) = self.database.rows(f"SELECT {sums} FROM ({by_key}) k")
            added -= staying
            updated += differing
            removed += copies - staying
        return RowChanges(rows_added=added, rows_removed=removed, rows_updated=updated)

    def has_all(self, frames: Batches, schema: Schema) -> bool:
        """Returns whether the table has a row like each of these."""
        with self._new_rows(frames, schema) as new:
            return new.are_stored(list(new.columns))

    def _columns_for(self, schema: Schema) -> dict[str, StoredColumn]:
        stored = self._stored
        return {name: stored[name] for name in schema if name != DELETED}

    def _needs_check(self, columns: Mapping[str, StoredColumn], events: Collection[Event]) -> bool:
        """A value for a generated column is not sent, so only the check shows whether the column gets it."""
        has_generated = any(column.is_generated for column in columns.values())
        return has_generated or not self.database.stores_as_told(self.table, events)

    @contextmanager
    def _new_rows(self, frames: Batches, schema: Schema) -> Iterator[NewRows]:
        """Loads the rows into a temporary table, and refuses any value that its column would change."""
        database, columns = self.database, self._columns_for(schema)
        database.run(f"CREATE TEMP TABLE {_NEW} ({', '.join(self._declared(schema))})")
        database.ingest([_NEW], _with_checked_values(frames, columns), schema, is_temporary=True)
        for name, column in columns.items():
            changes = column.changes(quoted(name), schema[name])
            if changes and database.has_rows(f"SELECT 1 FROM {_NEW} WHERE {changes}"):
                raise CascadeError(f"column {name!r} is {column.declared}, and would change a new value")
        yield NewRows(database, self.table, _NEW, columns)
        database.run(f"DROP TABLE {_NEW}")

    def _insert_new(self, new: NewRows, chosen: str = "") -> None:
        if names := [name for name, column in new.columns.items() if not column.is_generated]:
            rows = f"SELECT {', '.join(map(new.value, names))} FROM {_NEW} n {chosen}"
            self.database.run(f"INSERT INTO {self._name} ({listed(names)}) {rows}")

    def _check_distinct(self, new: NewRows, keys: Sequence[str]) -> None:
        """A union compares as the table's own columns do, whose collation may ignore case."""
        new_keys = f"SELECT {', '.join(map(new.value, keys))} FROM {_NEW} n"
        distinct = f"(SELECT {listed(keys)} FROM {self._name} WHERE false UNION {new_keys}) u"
        if self.database.count(distinct) < self.database.count(_NEW):
            raise CascadeError(f"two new rows have keys {list(keys)} that the database takes for one")

    def _matches(self, new: NewRows, keys: Sequence[str]) -> dict[str, str]:
        """Returns SQL tests that divide the new rows, each with the test for a stored row that has such a row's key.

        Keys with a null are matched apart, since no index or hash serves the operator that they need.
        """
        has_null = f"({' OR '.join(f'n.{quoted(key)} IS NULL' for key in keys)})"
        operators = {f"NOT {has_null}": "="}
        if self.database.has_rows(f"SELECT 1 FROM {_NEW} n WHERE {has_null}"):
            operators[has_null] = self.database.null_safe_equals
        return {
            applies: " AND ".join([applies, *(f"t.{quoted(key)} {equals} {new.value(key)}" for key in keys)])
            for applies, equals in operators.items()
        }

    def _delete_matched(self, keys: Sequence[str], match: str) -> None:
        """Deletes the rows of deleted keys, and those of keys that are stored several times and must become one row."""
        database, columns = self.database, listed([*keys, DELETED], "n.")
        database.run(
            f"CREATE TEMP TABLE {_REMOVED} AS SELECT {columns} FROM {self._name} t, {_NEW} n WHERE {match} "
            f"GROUP BY {columns} HAVING count(*) > 1 OR {_IS_DELETED}"
        )
        if database.has_rows(f"SELECT 1 FROM {_REMOVED} n WHERE NOT {_IS_DELETED}") and (others := self.dependants()):
            raise CascadeError(
                f"a key is stored several times, and removing those rows would change {others[0]}, by a foreign key "
                "or by inheritance"
            )
        if database.has_rows(f"SELECT 1 FROM {_REMOVED}"):
            database.run(database.deleting(self._name, _REMOVED, match))
        database.run(f"DROP TABLE {_REMOVED}")

    def _update_matched(self, new: NewRows, keys: Sequence[str], match: str) -> None:
        names = [name for name, column in new.columns.items() if name not in keys and not column.is_generated]
        if names:
            updates = ", ".join(f"{quoted(name)} = {new.value(name)}" for name in names)
            differs = f"{match} AND NOT {new.is_unchanged(keys)}"
            self.database.run(f"UPDATE {self._name} AS t SET {updates} FROM {_NEW} n WHERE {differs}")


def _with_checked_values(frames: Batches, columns: Mapping[str, StoredColumn]) -> Batches:
    for frame in frames:
        for name, column in columns.items():
            column.check_values(frame[name])
        yield frame
