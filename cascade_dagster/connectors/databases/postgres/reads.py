"""Reads from PostgreSQL. The driver holds a transaction open, and each task reads its range from that one's snapshot.

The driver keeps no lock on a table. If it did, an ALTER would queue behind the driver and the tasks behind the ALTER,
while the driver waited for the tasks. But a snapshot alone does not survive a TRUNCATE or a change to the catalog. So
each task takes its own locks, and then checks that the tables are still the ones that the snapshot knows.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Batches, Schema, Size, check_schema, require_columns, typical_width
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.connectors.databases.base import Database
from cascade_dagster.connectors.databases.names import quoted
from cascade_dagster.connectors.databases.postgres.plans import FIRST_USER_OID, Plan
from cascade_dagster.connectors.databases.postgres.types import MAX_DIGITS, TEXTS, Kind
from cascade_dagster.connectors.formats.base import Reject
from cascade_dagster.connectors.sources import Comparison, MayMatch, Snapshot

_GUESSED_ROWS = 1_000_000

_CHANGED_TABLES = f"""
    SELECT present.identity
    FROM pg_locks
    CROSS JOIN pg_identify_object('pg_class'::regclass, relation, 0) present
    CROSS JOIN txid_snapshot_xmax(txid_current_snapshot()) next_id
    LEFT JOIN pg_class c ON c.oid = relation
    LEFT JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation >= {FIRST_USER_OID}
        AND present.type IN ('table', 'view', 'materialized view', 'foreign table')
        AND (
            present.identity IS DISTINCT FROM quote_ident(nspname) || '.' || quote_ident(relname)
            OR pg_relation_filenode(relation) <> relfilenode
            OR EXISTS (
                SELECT FROM (
                    SELECT xmax FROM pg_attribute WHERE attrelid = relation
                    UNION ALL SELECT xmax FROM pg_inherits WHERE inhparent = relation
                    UNION ALL SELECT xmax FROM pg_rewrite WHERE ev_class = relation
                ) described(replaced_by)
                WHERE txid_status(
                    next_id + (nullif(replaced_by::text::int8, 0) - next_id)::bit(32)::int4
                ) = 'committed'
            )
        )
"""
"""The tables that this session has locked and whose name, file, columns, children or view definition are no longer as
in its snapshot. The catalog's tables show the snapshot, its functions show the present, and a row's `xmax` has the low
32 bits of the transaction that replaced it. An added column, index or grant replaces none of these."""


def bound(place: int) -> str:
    """Returns SQL that stands for one of a query's values. With a parameter, ADBC would fetch all rows at once."""
    return f"current_setting('cascade.value{place}')"


def _bind(database: Database, values: Sequence[str]) -> None:
    for place, value in enumerate(values):
        database.rows("SELECT set_config($1, $2, true)", f"cascade.value{place}", value)


@contextmanager
def without_keeping_locks(database: Database, values: Sequence[str] = ()) -> Iterator[None]:
    """Binds the values for the block, and undoes the block afterwards, which gives up the locks that it took."""
    database.run("SAVEPOINT cascade_block")
    _bind(database, values)
    yield
    database.run("ROLLBACK TO SAVEPOINT cascade_block")
    database.run("RELEASE SAVEPOINT cascade_block")


def kinds_of(database: Database, query: str) -> dict[str, Kind]:
    """Returns the types of a query's columns, without running it."""
    with database.asking(), database.connection.cursor() as cursor:
        fields = cursor.adbc_execute_schema(f"SELECT * FROM ({query}\n) q")
    if twice := [name for name in fields.names if fields.names.count(name) > 1]:
        raise CascadeError(f"the query gives two columns named {twice[0]!r}; rename one with AS")
    kinds = {column.name: Kind.of(column) for column in fields}
    for name, kind in kinds.items():
        if kind.name == "money":  # its decimal places are those of the database's currency
            kinds[name] = replace(kind, digits=(MAX_DIGITS, database.rows("SELECT scale(0::money::numeric)")[0][0]))
    return kinds


def snapshot(
    database: Database,
    connect: Callable[[], Database],
    snapshot_id: str,
    query: str,
    values: Sequence[str],
    split_by: str | None,
    slots: int,
) -> Snapshot:
    """`connect` opens another transaction on the snapshot of `database`, also in another process."""
    with without_keeping_locks(database, values):
        kinds = kinds_of(database, query)
        scales = _measured_scales(database, query, kinds)
        # Each range runs the query anew, so one that could give other rows each time is read whole.
        can_split = bool(split_by) and slots > 1 and Plan.of(query, database).is_repeatable
    for name, scale in scales.items():
        kinds[name] = replace(kinds[name], digits=(MAX_DIGITS, min(scale, MAX_DIGITS)), has_measured_scale=True)
    unreadable = {
        name: f"column {name!r} has over {MAX_DIGITS} decimal places; round it in the query"
        for name, scale in scales.items()
        if scale > MAX_DIGITS
    }
    schema = {name: kind.dtype for name, kind in kinds.items()}
    check_schema(schema)
    require_columns(schema, filter(None, [split_by]))
    if split_by and not (schema[split_by].is_integer() or schema[split_by] in (pl.Date, pl.Datetime)):
        raise CascadeError(
            f"split_by takes a column of integers, dates or times, and {split_by!r} is {schema[split_by]}"
        )
    return _Query(
        schema=schema | dict.fromkeys(unreadable, pl.Null()),
        name=database.name,
        unreadable=unreadable,
        partly_absent={},
        is_read_once=True,
        database=database,
        whole=_Range(database.name, connect, snapshot_id, query, kinds, values=tuple(values)),
        split_by=split_by if can_split else None,
        ranges=slots,
        holds_any_text=database.rows("SELECT current_setting('server_encoding') = 'UTF8'")[0][0],
    )


def frames_of(database: Database, query: str, values: Sequence[str], schema: Schema, batch_bytes: int) -> Batches:
    """Yields the query's rows in the caller's own transaction."""
    _bind(database, values)
    rows = _Range(database.name, lambda: database, "", query, kinds_of(database, query))
    for frame in rows.frames(database, batch_bytes):
        yield in_schema(frame, schema)


def _measured_scales(database: Database, query: str, kinds: Mapping[str, Kind]) -> dict[str, int]:
    """Returns the most decimal places in each `numeric` column that declares none."""
    unscaled = [name for name, kind in kinds.items() if kind.name == "numeric" and not kind.digits]
    if not unscaled:
        return {}
    aggregates = ", ".join(f"coalesce({kinds[name].scale(quoted(name))}, 0)" for name in unscaled)
    return dict(zip(unscaled, database.rows(f"SELECT {aggregates} FROM ({query}\n) q")[0], strict=True))


def _check_tables_unchanged(database: Database) -> None:
    if changed := database.rows(_CHANGED_TABLES):
        raise CascadeError(
            f"another session changed {changed[0][0]} (it was truncated, altered or replaced, or a partition of it "
            "was) after this run took its snapshot and before it could lock the table; run again"
        )


@dataclass(frozen=True)
class _Range:
    """A split, which reads those of a query's rows that pass the `conditions`."""

    name: str
    connect: Callable[[], Database] = field(repr=False)
    snapshot_id: str
    query: str
    kinds: Mapping[str, Kind]
    conditions: tuple[str, ...] = ()
    values: tuple[str, ...] = field(default=(), repr=False)
    first_row = bucket = None
    file_identity, can_scan, tokens = "", False, frozenset[int]()

    @property
    def identity(self) -> str:
        return f"{self.snapshot_id} {self.conditions}"

    @property
    def size(self) -> Size:
        return Size(
            _GUESSED_ROWS, _GUESSED_ROWS * typical_width({name: kind.dtype for name, kind in self.kinds.items()})
        )

    @property
    def next_value(self) -> str:
        """SQL that stands for the value that the next call of `where` binds."""
        return bound(len(self.values))

    def scan(self, splits: Sequence[Any]) -> pl.LazyFrame:
        raise NotImplementedError

    def where(self, test: str, *values: str) -> _Range:
        return replace(self, conditions=(*self.conditions, test), values=(*self.values, *values))

    def select(self, columns: Sequence[str]) -> str:
        aliased = ", ".join(f"{column} AS c{place}" for place, column in enumerate(columns))
        return f"SELECT {aliased} FROM ({self.query}\n) q WHERE {' AND '.join(self.conditions) or 'true'}"

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches:
        with self.connect() as database:
            _bind(database, self.values)
            database.explain(f"EXPLAIN {self.select(list(map(quoted, self.kinds)))}")  # planning takes the locks
            _check_tables_unchanged(database)
            yield from self.frames(database, batch_bytes)
            _check_tables_unchanged(database)  # a function locks its tables only as it runs

    def frames(self, database: Database, batch_bytes: int) -> Batches:
        faults = [
            (test, f"column {name!r} holds {held}, which has no type here; cast it in the query")
            for name, kind in self.kinds.items()
            for test, held in kind.faults(quoted(name)).items()
        ]
        columns = [kind.selected(quoted(name)) for name, kind in self.kinds.items()]
        if faults:  # a last column has the number of a row's first fault
            cases = " ".join(f"WHEN {test} THEN {number}" for number, (test, _) in enumerate(faults))
            columns.append(f"(CASE {cases} END)::int2")
        with closing(database.stream(self.select(columns), batch_bytes // 2)) as batches:
            for batch in batches:
                if faults and (numbers := batch.columns[-1].drop_null()):
                    raise CascadeError(faults[numbers[0].as_py()][1])
                arrays = zip(self.kinds.items(), batch.columns, strict=False)
                yield pl.DataFrame([_typed(name, kind, array) for (name, kind), array in arrays])


def _typed(name: str, kind: Kind, values: pa.Array) -> pl.Series:
    try:
        return pl.Series(name, values).cast(kind.dtype)
    except LIBRARY_ERRORS:
        raise CascadeError(
            f"column {name!r} holds NaN, or a value that {kind.dtype} cannot; cast it in the query"
        ) from None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Query(Snapshot):
    database: Database
    whole: _Range
    split_by: str | None
    ranges: int
    holds_any_text: bool
    """Whether the database's encoding has every character."""

    def where(self, comparisons: Sequence[Comparison]) -> Snapshot:
        whole = self.whole
        for column, operator, values in comparisons:
            sql_type = self._compared_as(whole.kinds[column], operator, values)
            if sql_type is None:
                continue
            texts = values.cast(pl.String).to_list()
            if len(texts) == 1:
                whole = whole.where(f"{quoted(column)} {operator} {whole.next_value}::{sql_type}", *texts)
            else:
                among = f"ARRAY(SELECT json_array_elements_text({whole.next_value}::json)::{sql_type})"
                whole = whole.where(f"{quoted(column)} {operator} ANY({among})", json.dumps(texts, ensure_ascii=False))
        return replace(self, whole=whole)

    def _compared_as(self, kind: Kind, operator: str, values: pl.Series) -> str | None:
        """Returns the type in which PostgreSQL passes at least the rows that Polars would, if there is one."""
        stored, given = kind.dtype, values.dtype
        if kind.name in TEXTS and not kind.is_array:
            # A collation may order text in any way, but it never tells equal texts apart.
            if operator != "=" or given != pl.String:
                return None
            unsendable = r"\x00" if self.holds_any_text else r"[^\x01-\x7f]"
            return None if values.str.contains(unsendable).any() else "text"
        if not kind.is_sent_as_it_is:
            return None
        if all(dtype.is_integer() or dtype.is_decimal() for dtype in (stored, given)):
            return "int8" if given.is_signed_integer() and given != pl.Int128 and stored.is_integer() else "numeric"
        if stored == given and stored in (pl.Date, pl.Datetime):
            return kind.name if values.dt.year().is_between(1, 9999).all() else None
        return kind.name if stored == given == pl.Boolean else None

    def splits(
        self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None = None
    ) -> tuple[list[_Range], int]:
        whole = replace(self.whole, kinds={name: self.whole.kinds[name] for name in columns})
        if not self.split_by:
            return [whole], 0
        column, kind = quoted(self.split_by), self.whole.kinds[self.split_by]
        ranges = []
        for low, high in pairwise([None, *self._boundaries(column, kind), None]):
            rows = whole
            if low is not None:
                rows = rows.where(f"{column} > {rows.next_value}::{kind.read_as}", low)
            if high is not None:
                up_to = f"{column} <= {rows.next_value}::{kind.read_as}"
                rows = rows.where(f"({up_to} OR {column} IS NULL)" if low is None else up_to, high)
            ranges.append(rows)
        return ranges, 0

    def _boundaries(self, column: str, kind: Kind) -> list[str]:
        """Returns values that divide the column's span evenly. Times outside the years 1 to 9999 are left out of it."""
        rows = self.whole
        if kind.dtype.is_temporal():
            rows = rows.where(f"{column} BETWEEN '0001-01-02' AND '9999-12-30'")
        with without_keeping_locks(self.database, rows.values):
            (ends,) = self.database.rows(rows.select([f"{end}({kind.selected(column)})" for end in ("min", "max")]))
        if ends[0] is None:
            return []
        low, high = pl.Series(ends, dtype=kind.dtype).to_physical()
        places = sorted({low + (high - low) * step // self.ranges for step in range(1, self.ranges)})
        return pl.Series(places).cast(kind.dtype).cast(pl.String).to_list()
