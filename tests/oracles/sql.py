"""Runs a query in DuckDB and in `cd.sql`, and compares the two."""

import datetime as dt
import math
from decimal import Decimal

import duckdb
import polars as pl

import cascade_dagster as cd


def connect(tables):
    """A DuckDB with these frames, or folders of Parquet files, as its tables."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
    for name, table in tables.items():
        if isinstance(table, pl.DataFrame):
            connection.register("given", table.to_arrow())
            connection.execute(f'create table "{name}" as from given')
        else:
            connection.execute(f"""create view "{name}" as from read_parquet('{table}/*.parquet')""")
    return connection


def answer(connection, query):
    """DuckDB's rows. Polars reads no intervals with months, so they are fetched as Python's."""
    relation = connection.sql(query)
    if "INTERVAL" not in map(str, relation.types):
        return relation.pl()
    return pl.DataFrame(relation.fetchall(), schema=relation.columns, orient="row")


def _sort_key(value):
    if isinstance(value, float):
        return (1, "nan") if math.isnan(value) else (1, f"{value + 0.0:.7g}")
    return (value is not None, str(value))


def _are_same(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float | Decimal):
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-11) or (math.isnan(ours) and math.isnan(theirs))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_same, ours, theirs))
    if isinstance(ours, dt.datetime) and isinstance(theirs, dt.datetime):
        return ours == theirs and (ours.tzinfo is None) == (theirs.tzinfo is None)
    return ours == theirs


def assert_same_rows(ours, theirs, query, *, ordered=False):
    assert ours.shape == theirs.shape, f"{query}\nours: {ours}\nDuckDB's: {theirs}"
    sides = [frame.rows() for frame in (ours, theirs)]
    if not ordered:
        sides = [sorted(rows, key=lambda row: (list(map(_sort_key, row)), repr(row))) for rows in sides]
    differing = [pair for pair in zip(*sides, strict=True) if not _are_same(*pair)]
    assert not differing, f"{query}\n{len(differing)} rows differ; ours and DuckDB's: {differing[:3]}"


def assert_same_types(ours, theirs, query):
    assert ours.dtypes == theirs.dtypes, f"{query}\nours: {ours.dtypes}\nDuckDB's: {theirs.dtypes}"


class Pair:
    """The same frames in both engines."""

    def __init__(self, **tables):
        self.connection = connect(tables)
        self.pipes = {name: cd.from_table(table) for name, table in tables.items()}

    def ours(self, query, **options):
        return cd.sql(query, **self.pipes).collect(**options)

    def check(self, query, *, ordered=False, names=False):
        ours, theirs = self.ours(query), answer(self.connection, query)
        assert_same_rows(ours, theirs, query, ordered=ordered)
        assert_same_types(ours, theirs, query)
        assert not names or ours.columns == theirs.columns
