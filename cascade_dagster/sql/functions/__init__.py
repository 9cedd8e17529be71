"""The scalar functions that are known to agree with DuckDB. Any other is refused by name."""

from cascade_dagster.sql.functions import dates, nested, numbers, patterns, text
from cascade_dagster.sql.functions.table import FUNCTIONS, call

__all__ = ["FUNCTIONS", "call", "dates", "nested", "numbers", "patterns", "text"]
