"""PostgreSQL: a transaction with its settings, and what the catalog says of a table."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import polars as pl
import pyarrow as pa
from adbc_driver_postgresql import StatementOptions, dbapi

from cascade_dagster.columns.frames import Batches, Schema, map_leaves
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.databases.base import Database, Event, RowIds, StoredColumn
from cascade_dagster.connectors.databases.names import Identifier, TableName, folded, identifiers_in, in_sql, quoted
from cascade_dagster.connectors.databases.postgres import reads as reads, types as types
from cascade_dagster.connectors.databases.postgres.plans import Plan
from cascade_dagster.connectors.secrets import Secret
from cascade_dagster.connectors.sources import Snapshot, Workspace

_MAX_NAME_BYTES = 63  # A longer name is cut short in silence
_TRIGGER_BITS: dict[Event, int] = {"insert": 4, "delete": 8, "update": 16}

_PINNED_SETTINGS = {
    "DateStyle": "'ISO'",  # this keeps the order of day and month in which the database reads a query's literals
    "IntervalStyle": "coalesce(substring(current_setting('IntervalStyle') FROM 'sql_standard'), 'postgres')",
    "extra_float_digits": "'3'",
    "bytea_output": "'hex'",
    "xmlbinary": "'base64'",
    "xmloption": "'content'",
    "array_nulls": "'on'",
    # A lock may be awaited for long but not for ever, since PostgreSQL sees no cycle that runs through this process.
    "lock_timeout": "coalesce(nullif(current_setting('lock_timeout'), '0'), '10min')",
}
"""SQL for the settings that decide how values are spelled as text, so that no digit is lost and any database reads the
text back as the same value. The style `sql_standard` stays, because it also changes what a literal means."""

_SHARED_SETTINGS = (
    *("TimeZone", "DateStyle", "IntervalStyle", "timezone_abbreviations", "lc_monetary", "lc_numeric", "lc_time"),
    *("search_path", "standard_conforming_strings", "transform_null_equals", "row_security"),
)
"""These decide what a user's query, a default or a trigger means, so they stay as the database has them. Our own SQL
does not depend on them. All the tasks of a read take them from the driver's session."""

_TABLE_NAMES = "SELECT nspname::text, relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
_TABLE_BY_NAME = f"{_TABLE_NAMES} WHERE c.oid = to_regclass($1)"
_TABLES_IN_ANY_CASE = """
    SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = $1 AND lower(relname::text COLLATE "C") = $2 AND relkind IN ('r', 'p', 'v', 'f')
"""
# PostgreSQL looks for a table only in the schemas that the role may use, and so a forbidden one seems not to exist.
_FORBIDDEN_SCHEMAS_WITH_TABLE = """
    SELECT nspname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = $1 AND NOT has_schema_privilege(n.oid, 'USAGE')
    AND nspname = ANY (regexp_split_to_array(replace(current_setting('search_path'), '$user', current_user), '[", ]+'))
"""
_WITH_BENEATH = """
    WITH RECURSIVE beneath(id) AS (
        SELECT to_regclass($1)::oid
        UNION
        SELECT below.id FROM beneath, LATERAL (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = beneath.id
            UNION ALL
            SELECT refobjid FROM pg_rewrite r JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid
            WHERE ev_class = beneath.id AND refclassid = 'pg_class'::regclass
        ) below(id)
    )
"""
"""The relations that a statement on a table can reach: itself, its partitions and children, and those that its view
definition or rules name."""
_TABLES_BENEATH = f"{_WITH_BENEATH} {_TABLE_NAMES} JOIN beneath ON id = c.oid"
_DEPENDANTS = f"""
    {_WITH_BENEATH}
    SELECT conrelid::regclass::text,
        conrelid = to_regclass($1) OR conrelid IN (SELECT relid FROM pg_partition_tree(to_regclass($1)))
    FROM pg_constraint WHERE confrelid IN (SELECT id FROM beneath) AND confdeltype IN ('c', 'n', 'd')
    UNION ALL
    SELECT inhrelid::regclass::text, false FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
    WHERE inhparent IN (SELECT id FROM beneath) AND NOT relispartition
"""
_STORES_AS_TOLD = f"""
    {_WITH_BENEATH}
    SELECT bool_and(
        relkind IN ('r', 'p')
        AND NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = id)
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = id AND NOT tgisinternal AND tgtype & $2::int <> 0)
    )
    FROM beneath JOIN pg_class c ON c.oid = id
"""
_COLUMNS = """
    WITH RECURSIVE unwrapped(place, type, is_array, is_limited) AS (
        SELECT attnum, atttypid, false, atttypmod >= 0 FROM pg_attribute
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT place, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, is_array OR typtype <> 'd',
            is_limited OR typtypmod >= 0
        FROM unwrapped JOIN pg_type t ON t.oid = type WHERE typtype = 'd' OR typcategory = 'A'
    )
    SELECT attname::text, format_type(atttypid, -1), format_type(atttypid, atttypmod), atttypmod,
        format_type(type, -1) || CASE WHEN is_array THEN '[]' ELSE '' END, is_limited,
        attgenerated <> '' OR attidentity = 'a',
        atthasdef OR attidentity <> '' OR (SELECT typdefault IS NOT NULL FROM pg_type WHERE oid = atttypid)
    FROM unwrapped
    JOIN pg_type t ON t.oid = type AND typtype <> 'd' AND typcategory <> 'A'
    JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = place
    ORDER BY place
"""
"""Each column with the type that is left when its domains are unwrapped, and whether any of them sets a length."""


@dataclass(frozen=True)
class _SharedSnapshot:
    """What another session needs in order to see the same rows, and to read a query in the same way."""

    id: str
    settings: str
    """A JSON object."""


class Postgres(Database):
    null_safe_equals = "IS NOT DISTINCT FROM"
    batch_size_option = StatementOptions.BATCH_SIZE_HINT_BYTES.value

    def __init__(self, uri: Secret[str], *, writes: bool = False, shared: _SharedSnapshot | None = None) -> None:
        super().__init__(uri)
        address = re.sub(r"^[\w+]+", "postgresql", uri.reveal().rstrip("?&"))
        with self.asking():
            self.connection = dbapi.connect(f"{address}{'&' if '?' in address else '?'}client_encoding=UTF8")
        self.run(f"SET TRANSACTION ISOLATION LEVEL {'READ COMMITTED' if writes else 'REPEATABLE READ READ ONLY'}")
        if shared:
            self.run(f"SET TRANSACTION SNAPSHOT '{shared.id}'")
            self.rows("SELECT set_config(key, value, true) FROM json_each_text($1::json)", shared.settings)
        pins = (f"set_config('{name}', {value}, true) AS {name}" for name, value in _PINNED_SETTINGS.items())
        self.rows(f"SELECT {', '.join(pins)}")

    @cached_property
    def _shared(self) -> _SharedSnapshot:
        settings = (
            "SELECT json_object_agg(name, current_setting(name))::text FROM json_array_elements_text($1::json) name"
        )
        (row,) = self.rows(f"SELECT pg_export_snapshot(), ({settings})", json.dumps(_SHARED_SETTINGS))
        return _SharedSnapshot(*row)

    def placeholder(self, place: int) -> str:
        return f"${place + 1}"

    def bound(self, place: int) -> str:
        return reads.bound(place)

    def explain(self, statement: str) -> list[tuple[Any, ...]]:
        return self.rows(statement, options={StatementOptions.USE_COPY.value: False})

    def snapshot(self, query: str, values: Sequence[str], split_by: str | None, workspace: Workspace) -> Snapshot:
        connect = partial(Postgres, self.uri, shared=self._shared)
        return reads.snapshot(self, connect, self._shared.id, query, values, split_by, workspace.slots)

    def frames(self, query: str, values: Sequence[str], schema: Schema, batch_bytes: int) -> Batches:
        return reads.frames_of(self, query, values, schema, batch_bytes)

    def row_ids(self, table: TableName) -> RowIds | None:
        """Each partition of a table numbers its own rows. The first test lets PostgreSQL fetch them by address."""
        only_tables = (
            f"{_WITH_BENEATH} SELECT bool_and(relkind IN ('r', 'p')) FROM beneath JOIN pg_class c ON c.oid = id"
        )
        if not self.rows(only_tables, in_sql(table))[0][0]:
            return None
        value = "concat(t.tableoid, ' ', t.ctid)"
        has_address = "t.ctid IN (SELECT split_part(id, ' ', 2)::tid FROM {ids})"
        return RowIds(value, pl.String(), f"{has_address} AND {value} IN (SELECT id FROM {{ids}})")

    @cached_property
    def location(self) -> str:
        """A replica has the same location as its primary."""
        return str(self.rows("SELECT system_identifier || '/' || current_database() FROM pg_control_system()")[0][0])

    def resolve(self, name: str) -> TableName:
        """A name means the table that is spelled just so, or else the one that it would mean in SQL."""
        parts = identifiers_in(name) or [Identifier(part) for part in name.split(".", 1)]
        for part in parts:
            _check_length(part.text)
        for spelling in product(*(part.meanings for part in parts)):
            if existing := self.rows(_TABLE_BY_NAME, in_sql(spelling)):
                return existing[0]
        *schema_name, table = parts
        if not schema_name:
            self._refuse_forbidden(table)
        schema = self._schema_named(schema_name[0]) if schema_name else self._default_schema()
        if not table.is_quoted and (alike := self.rows(_TABLES_IN_ANY_CASE, schema, folded(table.text))):
            raise CascadeError(
                f"{self.name} has no table {table.text!r}, but has {alike[0][0]!r}; spell it so, or write "
                f"{quoted(table.text)!r} for a table of its own"
            )
        return schema, table.text

    def _refuse_forbidden(self, table: Identifier) -> None:
        for spelling in table.meanings:
            if forbidden := self.rows(_FORBIDDEN_SCHEMAS_WITH_TABLE, spelling):
                raise CascadeError(
                    f"{self.name} has the table {spelling!r} in the schema {forbidden[0][0]!r}, which your role "
                    "may not use; grant it USAGE on that schema, or write schema.table for a table elsewhere"
                )

    def _schema_named(self, name: Identifier) -> str:
        exists = "SELECT true FROM pg_namespace WHERE nspname = $1"
        return next((spelling for spelling in name.meanings if self.rows(exists, spelling)), name.text)

    def _default_schema(self) -> str:
        return str(self.rows("SELECT coalesce(current_schema()::text, 'public')")[0][0])

    def _exists(self, table: Sequence[str]) -> bool:
        return bool(self.rows(_TABLE_BY_NAME, in_sql(table)))

    def identity(self, table: TableName) -> str:
        """Once one of two names that differ in case is made, the other may resolve to it."""
        return f"{self.location}/{in_sql(table) if self._exists(table) else folded(in_sql(table))}"

    def may_read(self, query: str, values: Sequence[str], table: TableName) -> bool:
        with reads.without_keeping_locks(self, values):
            plan = Plan.of(query, self)
        return plan.may_read_other_tables or not plan.tables.isdisjoint(self.rows(_TABLES_BENEATH, in_sql(table)))

    def checksum(self, table: TableName) -> str:
        if not self._exists(table):
            return ""
        total = "count(*) || ' ' || coalesce(sum(hashtextextended(ROW(t.*)::text, 0)), 0)"
        with reads.without_keeping_locks(self):
            return str(self.rows(f"SELECT {total} FROM {in_sql(table)} t")[0][0])

    def columns_of(self, table: Sequence[str]) -> Mapping[str, StoredColumn] | None:
        if not self._exists(table):
            return None
        with reads.without_keeping_locks(self):
            kinds = reads.kinds_of(self, f"SELECT * FROM {in_sql(table)}")
            described = self.rows(_COLUMNS, in_sql(table))
        columns = {name: types.Column.of(kinds[name], *facts) for name, *facts in described if name in kinds}
        return columns or None

    def declared(self, name: str, dtype: pl.DataType) -> str:
        _check_length(name)
        return types.declared(name, dtype)

    def encoded(self, frame: pl.DataFrame) -> pa.Table:
        def in_microseconds(kind: pa.DataType) -> pa.DataType:
            if pa.types.is_large_list(kind):
                return pa.large_list(in_microseconds(kind.value_type))
            return pa.time64("us") if pa.types.is_time(kind) else kind

        def widened(leaf: pl.DataType) -> pl.DataType:
            return pl.Int16() if leaf == pl.Int8 else leaf

        wider = {name: map_leaves(dtype, widened) for name, dtype in frame.schema.items()}
        table = frame.cast(pl.Schema(wider)).to_arrow()
        try:
            return table.cast(pa.schema(field.with_type(in_microseconds(field.type)) for field in table.schema))
        except pa.ArrowInvalid:
            raise CascadeError("a time of day has nanoseconds, and PostgreSQL keeps microseconds; round it") from None

    def lock(self, table: Sequence[str], *, keeps_writers_out: bool) -> None:
        self.lock_name(table[-1])
        if keeps_writers_out:
            self.keep_writers_out(table)
        else:  # so that no trigger or rule is added between our look at the catalog and the write
            self._lock_table(table, "ROW EXCLUSIVE", privileges="INSERT")

    def keep_writers_out(self, table: Sequence[str]) -> None:
        self._lock_table(table, "SHARE ROW EXCLUSIVE", privileges="UPDATE, DELETE")

    def _lock_table(self, table: Sequence[str], mode: str, privileges: str) -> None:
        """Locks the table if it exists and can be. A role with none of the privileges may not, but may still append."""
        can_lock = "SELECT 1 FROM pg_class WHERE oid = to_regclass($1) AND relkind <> 'f'"
        if self.rows(f"{can_lock} AND has_table_privilege(oid, $2)", in_sql(table), privileges):
            self.run(f"LOCK TABLE {in_sql(table)} IN {mode} MODE")

    def lock_name(self, table: str) -> None:
        self.rows("SELECT pg_advisory_xact_lock(hashtext($1))::text", f"cascade {folded(table)}")

    def stores_as_told(self, table: TableName, events: Collection[Event]) -> bool:
        return bool(self.rows(_STORES_AS_TOLD, in_sql(table), sum(_TRIGGER_BITS[event] for event in events))[0][0])

    def can_create(self, table: TableName) -> bool:
        return bool(self.rows("SELECT has_schema_privilege($1::text, 'CREATE')", table[0])[0][0])

    def can_ingest(self, table: TableName) -> bool:
        return not self.rows("SELECT row_security_active($1::text)", in_sql(table))[0][0]

    def refuse_hidden_rows(self) -> None:
        self.run("SET LOCAL row_security = off")

    def run_deferred_triggers(self) -> None:
        self.run("SET CONSTRAINTS ALL IMMEDIATE")

    def row_key(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        fields = ", ".join(column.as_stored(value) for value, column in values)
        return f"hashtextextended(ROW({fields})::text, 0)"

    def deleting(self, table: str, other: str, matches: str) -> str:
        return f"DELETE FROM {table} t USING {other} n WHERE {matches}"

    def dependants(self, table: Sequence[str]) -> list[tuple[str, bool]]:
        return self.rows(_DEPENDANTS, in_sql(table))

    def prepare_join(self, temporary: str, keys: Sequence[str]) -> None:
        self.run(f"ANALYZE {temporary}")

    def version(self) -> str:
        return f"transaction {self.rows('SELECT txid_current()')[0][0]}"


def _check_length(name: str) -> None:
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise CascadeError(f"PostgreSQL's names have at most {_MAX_NAME_BYTES} bytes, and {name!r} has more")
