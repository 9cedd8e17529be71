"""A query as a source."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cascade_dagster.connectors.databases.base import Database
from cascade_dagster.connectors.databases.names import TableName, identifiers_in, in_sql
from cascade_dagster.connectors.databases.uri import Uri
from cascade_dagster.connectors.sources import ReadContext, Snapshot, Source, Workspace


@dataclass(frozen=True)
class DatabaseQuery(Source):
    """The rows of a query. `sql` may be just a table's name."""

    sql: str
    uri: Uri
    split_by: str | None = None
    paths = ()
    is_database = True

    @property
    def label(self) -> str:
        """The table's name. A query's text is not shown, since it may hold values."""
        return self.sql if identifiers_in(self.sql) else f"query of {self.uri.name.rpartition('/')[2]}"

    def snapshot(self, reader: ReadContext) -> Snapshot:
        assert reader.workspace is not None
        database = self.connection(reader.workspace)
        return database.snapshot(*self.statement(database), self.split_by, reader.workspace)

    def connection(self, workspace: Workspace) -> Database:
        """Returns the transaction that all of an op's queries of this database share, so that they see one version."""
        uri = self.uri.resolved()
        if uri not in workspace.connections:
            workspace.connections[uri] = workspace.cleanup.enter_context(uri.connect())
        database: Database = workspace.connections[uri]
        return database

    def may_read(self, database: Database, table: TableName) -> bool:
        """Returns whether a write to the table can change the query's rows. `database` is a connection to its own."""
        return database.may_read(*self.statement(database), table)

    def statement(self, database: Database) -> tuple[str, list[str]]:
        """Returns the query, and the values that it binds."""
        if identifiers_in(self.sql):
            return f"SELECT * FROM {in_sql(database.resolve(self.sql))}", []
        return re.sub(r";\s*(?:--[^\n']*\s*)?\Z", "", self.sql), []
