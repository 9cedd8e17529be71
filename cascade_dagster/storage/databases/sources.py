"""A query as a source."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cascade_dagster.storage.base import Reader, Snapshot, Source
from cascade_dagster.storage.databases.base import Database, Uri, in_sql


@dataclass(frozen=True)
class Query(Source):
    """`sql` may be just a table's name."""

    sql: str
    uri: Uri
    split_by: str | None = None
    paths = ()
    is_database = True

    @property
    def label(self) -> str:
        return self.uri.name

    def snapshot(self, reader: Reader) -> Snapshot:
        workspace, uri = reader.workspace, self.uri.resolved()
        assert workspace is not None
        if uri not in workspace.connections:  # all its queries see one version of the database
            workspace.connections[uri] = workspace.cleanup.enter_context(uri.connect())
        database: Database = workspace.connections[uri]
        return database.snapshot(*self.statement(database), self.split_by, workspace)

    def statement(self, database: Database) -> tuple[str, list[str]]:
        """With the values that it binds."""
        if re.fullmatch(r"[\w.]+", self.sql):
            return f"SELECT * FROM {in_sql(database.parts_of(self.sql))}", []
        return re.sub(r";\s*(?:--[^\n']*\s*)?\Z", "", self.sql), []
