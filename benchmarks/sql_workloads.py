"""Workloads that both engines get as SQL: `ds1` to `ds99` of TPC-DS, and `sql_q1` to `sql_q22` of TPC-H."""

from __future__ import annotations

import importlib
import re
from functools import partial
from pathlib import Path

import cascade_dagster as cd
from benchmarks import data, tpc_packages
from benchmarks.tpch import TPCH
from benchmarks.workloads import Workload

TPCDS = [f"ds{number}" for number in range(1, 100)]
TPCH_FROM_SQL = {f"sql_{name}": name for name in TPCH}
_TPCDS_TABLES = """call_center catalog_page catalog_returns catalog_sales customer customer_address
    customer_demographics date_dim household_demographics income_band inventory item promotion reason ship_mode store
    store_returns store_sales time_dim warehouse web_page web_returns web_sales web_site"""


def sql_workload(name: str) -> Workload:
    importlib.import_module("cascade_dagster.sql.compiler")  # Times start after the imports.
    if name in TPCH_FROM_SQL:
        text, tables = TPCH[TPCH_FROM_SQL[name]].sql, TPCH[TPCH_FROM_SQL[name]].tables
    else:
        text = tpc_packages.query_texts("tpcds")[int(name.removeprefix("ds"))]
        tables = tuple(sorted(set(re.findall(r"\w+", text.lower())) & set(_TPCDS_TABLES.split())))
    return Workload(tables, lambda *pipes: cd.sql(text, **dict(zip(tables, pipes, strict=True))), text)


def tpcds_folder(scale: float) -> Path:
    return Path(data.written(f"tpcds-{scale:g}", partial(tpc_packages.generate, "tpcds", scale)))
