"""Reading text: 5M JSON lines and 10M rows of CSV, each of ten columns. With a schema, every engine is given it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import Workload

_TYPES = (
    dict.fromkeys(("id1", "id2", "id3"), (pl.String, "varchar"))
    | dict.fromkeys(("id4", "id5", "id6", "v1", "v2"), (pl.Int64, "bigint"))
    | {"v3": (pl.Float64, "double"), "ts": (pl.Int64, "bigint")}
)
_SCHEMA = {name: dtype for name, (dtype, _) in _TYPES.items()}
_COLUMNS = "columns={{" + ", ".join(f"{name}: '{kind}'" for name, (_, kind) in _TYPES.items()) + "}}"

_JSON_SUM = Workload(
    ("measures.jsonl",),
    lambda rows: rows.group_by("id1").aggregate(v1=cd.sum("v1")),
    'select id1, sum(v1)::bigint as v1 from "measures.jsonl" group by id1',
    lambda rows: rows.group_by("id1").agg(pl.sum("v1")),
    row_share=1 / 6,
    peers=("duckdb", "polars"),
    read=cd.read_ndjson,
    scan=pl.scan_ndjson,
    sql_reader="read_ndjson('{}')",
)

TEXT = {
    "json_sum": _JSON_SUM,
    "json_sum_schema": replace(
        _JSON_SUM,
        read=partial(cd.read_ndjson, schema=_SCHEMA),
        scan=partial(pl.scan_ndjson, schema=_SCHEMA),
        sql_reader="read_ndjson('{}', " + _COLUMNS + ")",
    ),
    "csv_to_parquet": Workload(
        ("measures.csv",),
        lambda rows: rows,
        'from "measures.csv"',
        lambda rows: rows,
        row_share=1 / 3,
        peers=("duckdb", "polars"),
        read=partial(cd.read_csv, schema=_SCHEMA),
        scan=partial(pl.scan_csv, schema=_SCHEMA),
        sql_reader="read_csv('{}', header=true, " + _COLUMNS + ")",
    ),
}
