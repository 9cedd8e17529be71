"""Workloads run beside DuckDB, Polars and Spark. See docs/benchmarks.md."""
