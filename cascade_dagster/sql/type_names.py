"""The types that a CAST may name."""

from __future__ import annotations

from typing import Any

import polars as pl
from sqlglot import exp

from cascade_dagster.sql.scalars.types import MAX_DIGITS, NAMED_TYPES
from cascade_dagster.sql.syntax import Syntax, allow, error_at

_SQLGLOT_NAMES = {
    "INT": "INTEGER",
    "UINT": "UINTEGER",
    "INT128": "HUGEINT",
    "TEXT": "VARCHAR",
    "CHAR": "VARCHAR",
    "TIMESTAMPNTZ": "TIMESTAMP",
    "DATETIME": "TIMESTAMP",
}


def named_type(node: Syntax) -> Any:
    allow(node, "this", "expressions", "nested")
    name = node.this.name if isinstance(node.this, exp.DType) else ""
    name, parameters = _SQLGLOT_NAMES.get(name, name), node.expressions
    if name == "ARRAY" and parameters:
        return pl.List(named_type(parameters[0]))
    if name == "DECIMAL":
        precision, scale, *_ = [*(int(parameter.name) for parameter in parameters), 0]
        if not (scale <= precision and 1 <= precision <= MAX_DIGITS):
            raise error_at(node, f"a DECIMAL has from 1 to {MAX_DIGITS} digits, which include its scale")
        return pl.Decimal(precision, scale)
    if name in NAMED_TYPES and (name == "VARCHAR" or not parameters):
        return NAMED_TYPES[name]
    raise error_at(node, f"the type {node.sql('duckdb')} is not supported")
