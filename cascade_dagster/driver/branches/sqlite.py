"""A branch's copy of an SQLite database, in which the tables that it has not written follow the original.

Since it is a whole database, queries, views, defaults, constraints and triggers all act as they do in production.
"""

from __future__ import annotations

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.databases.ledger import LEDGER
from cascade_dagster.connectors.databases.names import folded, listed, quoted
from cascade_dagster.connectors.databases.uri import Uri
from cascade_dagster.driver.branches.layout import Branch, is_within
from cascade_dagster.user_code.digests import digest

_PREFIX = "sqlite:///"
_WRITTEN = "cascade_branch_writes_v1"
_FOLLOWED = "cascade_branch_original_v1"
_BUSY_SECONDS = 60


@dataclass(frozen=True)
class SqliteCopy:
    original: str
    path: str

    @classmethod
    def of(cls, branch: Branch, uri: Uri) -> SqliteCopy | None:
        """Returns None for another kind of database, and for a branch in an object store, where SQLite cannot work."""
        uri = uri.resolved()
        if uri.kind != "sqlite" or filesystem.is_remote(branch.root):
            return None
        original = os.path.realpath(filesystem.absolute(uri.reveal().removeprefix(_PREFIX)))
        if is_within(original, os.path.realpath(branch.table_folder("sqlite", ""))):
            return cls(original, original)
        return cls(original, f"{branch.table_folder('sqlite', digest(original))}/{os.path.basename(original)}")

    @property
    def uri(self) -> Uri:
        return Uri.of(_PREFIX + self.path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        filesystem.make_folder(os.path.dirname(self.path))
        try:
            address = f"file:{quote(self.path)}"
            with closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)) as copy:
                copy.execute("PRAGMA journal_mode = WAL")  # An op that is reading must not hold up an update.
                copy.execute(f"CREATE TABLE IF NOT EXISTS {_WRITTEN} (name, id)")
                copy.execute(f"CREATE TABLE IF NOT EXISTS {_FOLLOWED} (state)")
                yield copy
        except sqlite3.Error as error:
            raise CascadeError(f"cannot copy {self.original} into the branch: {error}") from None

    def claim(self, table: str) -> str:
        """Stops a table from following the original. Returns an id for `withdraw`, should the write not happen."""
        claim_id = uuid.uuid4().hex
        with self._connected() as copy:
            claims = [(folded(name), claim_id) for name in _changed_with(copy, table)]
            copy.executemany(f"INSERT INTO {_WRITTEN} VALUES (?, ?)", claims)
        return claim_id

    def withdraw(self, claim_id: str) -> None:
        with self._connected() as copy:
            copy.execute(f"DELETE FROM {_FOLLOWED}")
            copy.execute(f"DELETE FROM {_WRITTEN} WHERE id = ?", (claim_id,))

    def update(self) -> None:
        """Makes the copy, or brings it up to date if the original has changed."""
        if self.path == self.original:
            return
        files = (filesystem.stat(self.original + suffix) for suffix in ("", "-wal"))
        state = repr([(file.state, file.stamp) for file in files if file])
        with self._connected() as copy:
            if not os.path.exists(self.original) or copy.execute(f"SELECT * FROM {_FOLLOWED}").fetchall() == [(state,)]:
                return
            copy.execute("ATTACH ? AS original", (f"file:{quote(self.original)}?mode=ro",))
            copy.execute("BEGIN")
            copy.execute(f"DELETE FROM {_FOLLOWED}")  # This takes the copy's lock, and none of the original's.
            _follow_original(copy)
            copy.execute(f"INSERT INTO {_FOLLOWED} VALUES (?)", (state,))
            copy.execute("COMMIT")


def _changed_with(copy: sqlite3.Connection, table: str) -> set[str]:
    """Returns the table, and those that a write to it may change by triggers or foreign keys, or that hold its rows."""
    changed = {table}

    def note(action: int, name: str | None, *_: object) -> int:
        if name and action in (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE):
            changed.add(name)
        return sqlite3.SQLITE_OK

    columns = [quoted(name) for (name,) in copy.execute("SELECT name FROM pragma_table_info(?)", (table,)).fetchall()]
    unchanged = ", ".join(f"{column} = {column}" for column in columns)
    copy.execute("PRAGMA foreign_keys = ON")
    copy.set_authorizer(note)  # SQLite asks it about each table as it compiles a statement, with all its triggers.
    name = quoted(table)
    for statement in (f"INSERT INTO {name} DEFAULT VALUES", f"UPDATE {name} SET {unchanged}", f"DELETE FROM {name}"):
        with suppress(sqlite3.OperationalError):  # The table is yet to be made, or is a view that refuses this.
            copy.execute(f"EXPLAIN {statement}").fetchall()
    copy.set_authorizer(None)
    shadows = copy.execute("SELECT name FROM pragma_table_list WHERE type = 'shadow'").fetchall()
    return changed | {shadow for (shadow,) in shadows if shadow.rpartition("_")[0] in changed}


def _follow_original(copy: sqlite3.Connection) -> None:
    """Replaces all but the written tables. Triggers are made last, so that copying the rows fires none."""
    written = {name for (name,) in copy.execute(f"SELECT name FROM {_WRITTEN}")}
    kept = written | {_WRITTEN, _FOLLOWED}

    def objects(schema: str, *kinds: str) -> list[tuple[str, str, str]]:
        """Returns the kind, name and definition of each. A virtual table comes before the tables that hold its rows."""
        query = f"SELECT type, name, tbl_name, sql FROM {schema}.sqlite_master WHERE sql NOT NULL ORDER BY rootpage > 0"
        return [
            (kind, name, sql)
            for kind, name, table, sql in copy.execute(query).fetchall()
            if kind in kinds and folded(table) not in kept and not name.startswith("sqlite_")
        ]

    def has_table(schema: str, name: str) -> bool:
        return bool(copy.execute("SELECT 1 FROM pragma_table_info(?, ?)", (name, schema)).fetchall())

    for kind, name, _ in objects("main", "view", "table"):
        if name != LEDGER:
            copy.execute(f"DROP {kind} IF EXISTS main.{quoted(name)}")
    for _, name, sql in objects("original", "table"):
        if not has_table("main", name):
            copy.execute(sql)
        if sql.upper().startswith("CREATE VIRTUAL"):
            continue
        stored = copy.execute("SELECT name FROM pragma_table_xinfo(?, 'original') WHERE hidden = 0", (name,))
        columns = listed(column for (column,) in stored.fetchall())
        chosen = f"WHERE lower(table_name) NOT IN (SELECT name FROM {_WRITTEN})" if name == LEDGER else ""
        copy.execute(f"DELETE FROM main.{quoted(name)} {chosen}")
        copy.execute(
            f"INSERT INTO main.{quoted(name)} ({columns}) SELECT {columns} FROM original.{quoted(name)} {chosen}"
        )
    if has_table("original", "sqlite_sequence") and has_table("main", "sqlite_sequence"):
        unwritten = f"WHERE lower(name) NOT IN (SELECT name FROM {_WRITTEN})"
        copy.execute(f"DELETE FROM main.sqlite_sequence {unwritten}")
        copy.execute(f"INSERT INTO main.sqlite_sequence SELECT * FROM original.sqlite_sequence {unwritten}")
    for kind in ("index", "view", "trigger"):
        for _, _, sql in objects("original", kind):
            copy.execute(sql)
