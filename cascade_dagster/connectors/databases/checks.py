"""The check that a table stored what it was sent.

Triggers, rules, views, conflict clauses and generated columns can all drop or change rows without an error. This does
not try to understand them. It compares the table after the statements with what it should then hold.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.databases.base import Database, StoredColumn
from cascade_dagster.connectors.databases.names import TableName, in_sql, quoted

_EXPECTED = "cascade_expected"
CAUSES = "a trigger, a rule, a view's definition or an ON CONFLICT clause"


@dataclass(frozen=True)
class NewRows:
    """Rows that wait in a temporary table to be written to `table`. In SQL they are `n`, and the table is `t`."""

    database: Database
    table: TableName
    temporary: str
    columns: Mapping[str, StoredColumn]
    """Those of the table's columns that the rows have."""

    def value(self, name: str) -> str:
        return self.columns[name].converted(f"n.{quoted(name)}")

    def new_key(self, names: Iterable[str]) -> str:
        """Returns SQL that equals `stored_key` where a stored row has exactly a new row's values in these columns."""
        return self.database.row_key([(self.value(name), self.columns[name]) for name in names])

    def stored_key(self, names: Iterable[str]) -> str:
        return self.database.row_key([(f"t.{quoted(name)}", self.columns[name]) for name in names])

    def is_unchanged(self, keys: Sequence[str]) -> str:
        """Returns SQL for whether a stored row equals the new one of its key, which it may spell in another way."""
        others = [name for name in self.columns if name not in keys]
        return f"({self.new_key(others)} = {self.stored_key(others)})" if others else "true"

    def are_stored(self, names: Sequence[str], where: str = "true") -> bool:
        """Returns whether each new row that passes `where` equals some stored row in these columns."""
        new = f"SELECT {self.new_key(names)} FROM {self.temporary} n WHERE {where}"
        stored = f"SELECT {self.stored_key(names)} FROM {in_sql(self.table)} t"
        return not self.database.has_rows(f"{new} EXCEPT {stored}")


@contextmanager
def checking_insert(new: NewRows) -> Iterator[None]:
    """Raises unless the block adds exactly the new rows to the table."""
    database, table = new.database, in_sql(new.table)
    database.keep_writers_out(new.table)
    new_keys = f"SELECT {new.new_key(new.columns)} AS row_key FROM {new.temporary} n"
    stored_key = new.stored_key(new.columns)
    equal_stored_keys = f"SELECT {stored_key} AS row_key FROM {table} t WHERE {stored_key} IN ({new_keys})"

    def copies_of(keys: str) -> str:
        return f"SELECT row_key, count(*) AS copies FROM ({keys}) k GROUP BY row_key"

    database.prepare_join(new.temporary, [])
    expected_count = database.count(table) + database.count(new.temporary)
    database.run(f"CREATE TEMP TABLE {_EXPECTED} AS {copies_of(f'{new_keys} UNION ALL {equal_stored_keys}')}")
    yield
    database.run_deferred_triggers()
    _check_count(new, expected_count)
    if database.has_rows(f"SELECT * FROM {_EXPECTED} EXCEPT {copies_of(equal_stored_keys)}"):
        raise _other_values(new, "true")
    database.run(f"DROP TABLE {_EXPECTED}")


@contextmanager
def checking_merge(new: NewRows, keys: Sequence[str], matches: Sequence[str], is_deleted: str) -> Iterator[None]:
    """Raises unless the block puts the new rows in place of the stored ones that pass one of the `matches`."""
    database, table = new.database, in_sql(new.table)

    def matched(where: str = "true") -> int:
        return sum(database.count(f"{table} t, {new.temporary} n WHERE {match} AND {where}") for match in matches)

    kept = database.count(f"{new.temporary} n WHERE NOT {is_deleted}")
    expected_count = database.count(table) - matched() + kept
    yield
    database.run_deferred_triggers()
    _check_count(new, expected_count)
    if matched(is_deleted) or matched(new.is_unchanged(keys)) != kept:
        raise _other_values(new, f"NOT {is_deleted}")


def _check_count(new: NewRows, expected: int) -> None:
    count = new.database.count(in_sql(new.table))
    if count != expected:
        raise CascadeError(
            f"{new.table[-1]} would have {count:,} rows after this write, and not {expected:,}: {CAUSES} drops or adds "
            f"rows{_note_on_generated(new, new.columns)}, so nothing is written"
        )


def _other_values(new: NewRows, where: str) -> CascadeError:
    changed = [name for name in new.columns if not new.are_stored([name], where)]
    what = f"a new value of column {changed[0]!r}" if changed else "the new rows"
    return CascadeError(
        f"{new.table[-1]} would change {what}, by {CAUSES}{_note_on_generated(new, changed)}, so nothing is written"
    )


def _note_on_generated(new: NewRows, names: Iterable[str]) -> str:
    generated = [name for name in names if new.columns[name].is_generated]
    return f", or as {generated[0]!r} is a generated or identity column (leave it out)" if generated else ""
