"""Tells those who use a method or an option that only Polars has how to write it here."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import polars as pl
from polars.dataframe.group_by import GroupBy

from cascade_dagster.common.errors import CascadeError

P = ParamSpec("P")
T = TypeVar("T")

_ON_A_FRAME = "collect().{name}, which brings all the rows into memory"
_TOTALS = "sum mean median min max std var product null_count n_unique count"

_FOR_PIPES = {
    _TOTALS: "aggregate(pl.all().{name}())",
    "quantile": "aggregate(pl.all().quantile(q))",
    "len height shape is_empty": "aggregate(pl.len()), or for a number now, aggregate(pl.len()).collect().item()",
    "columns width get_column_index": "collect_schema().names()",
    "dtypes": "collect_schema().dtypes()",
    "lazy clone cache rechunk shrink_to_fit set_sorted": "nothing, since a pipe is lazy and immutable",
    "clear": "limit(0)",
    "agg": "aggregate(...), or group_by(keys).agg(...)",
    "pipe pipe_with_schema": "apply(function)",
    "remove": "filter(~condition.fill_null(False))",
    "drop_nans": "filter(pl.col(name).is_not_nan().fill_null(True))",
    "fill_nan": "with_columns(pl.selectors.float().fill_nan(value))",
    "drop_in_place": "drop(name)",
    "select_seq get_column to_series match_to_schema": "select(...)",
    "with_columns_seq insert_column replace_column map_columns": "with_columns(...)",
    "sum_horizontal mean_horizontal min_horizontal max_horizontal": "select(pl.{name}(pl.all()))",
    "fold": "select(pl.reduce(function, pl.all()))",
    "hash_rows": "select(pl.struct(pl.all()).hash())",
    "to_struct": "select(pl.struct(pl.all()))",
    "to_dummies": "with_columns(is_a=pl.col(name) == 'a'), for each value",
    "corr": "aggregate(pl.corr(a, b))",
    "is_duplicated is_unique": "with_columns(copies=pl.len().over(keys)), or expect_unique(keys)",
    "first bottom_k": "sort(by).limit(n)",
    "last tail top_k": "sort(by, descending=True).limit(n)",
    "reverse": "sort(by, descending=True)",
    "with_row_index": "with_columns(index=pl.int_range(pl.len()).over(pl.lit(0), order_by=...))",
    "slice gather gather_every": "filter(...) on pl.int_range(pl.len()).over(pl.lit(0), order_by=...)",
    "shift interpolate": "with_columns(pl.col(name).{name}().over(keys, order_by=...))",
    "rolling": "group_by(keys, sort_by=time).with_columns(pl.col(name).rolling_sum_by(time, '1h'))",
    "group_by_dynamic": "group_by(pl.col(time).dt.truncate('1h')).agg(...)",
    "upsample": "a left join from a pipe of all the times",
    "pivot": "group_by(index).pivot(column, aggregator, values=...)",
    "melt": "unpivot(on, index)",
    "partition_by": "filter(...) for each part, or write_parquet(partition_by=...)",
    "vstack extend": "cd.concat([first, second])",
    "merge_sorted": "cd.concat([first, second]).sort(key)",
    "hstack": "join(other, on=key), since rows have no positions",
    "join_where": "join(other, where=condition)",
    "update": "join(other, on=key, how='left', suffix='_new'), and then pl.coalesce(...)",
    "equals": "cd.diff(first, second), which has no rows if they are equal",
    "map_rows": "each(function, declares=...)",
    "map_batches sink_batches collect_batches iter_slices": "each_batch(function, declares=...)",
    "explain show_graph": "engine.plan(flow)",
    "inspect": "debug()",
    "show glimpse": "head(n).{name}()",
    "collect_async execute remote": "engine.run(flow), or collect()",
    "sink_csv": "write_csv(path), as a sink of a cd.Flow",
    "sink_parquet": "write_parquet(path), as a sink of a cd.Flow",
    "sink_ndjson": "write_ndjson(path), as a sink of a cd.Flow",
    "sink_delta": "write_delta(path), as a sink of a cd.Flow",
    "sink_iceberg": "write_iceberg(table, catalog), as a sink of a cd.Flow",
    "sink_ipc": "write_parquet(path) as a sink of a cd.Flow, or collect().write_ipc(path)",
    "serialize deserialize from_lazyframe_resolver": "a Python function that builds the pipe",
}

_FOR_GROUPS = {
    _TOTALS: "agg(pl.all().{name}())",
    "quantile": "agg(pl.all().quantile(q))",
    "all": "agg(pl.all())",
    "first last": "unique(keys, keep='{name}', sort_by=...) in place of the grouping",
    "head tail": "filter(pl.int_range(pl.len()).over(keys, order_by=...) < n) in place of the grouping",
    "having": "agg(...).filter(condition)",
    "map_groups": "buffer(function, declares=...)",
}

_FOR_OPTIONS = {
    "maintain_order": "rows have no order to maintain, so leave it out, and sort() afterwards",
    "coalesce": "on= gives one set of key columns, and left_on= with right_on= keeps both",
    "join_nulls": "write nulls_equal=",
    "strategy": "write direction=",
    "by_left by_right": "write by=[[left_key], [right_key]]",
    "suffix": "rename the other pipe's columns first",
    "strict": "to pass over absent columns, use a selector such as pl.selectors.by_name(names, require_all=False)",
    "limit": "write with_columns(pl.col(name).forward_fill(limit).over(keys, order_by=...))",
    "n": "give a fraction, or write limit(n)",
    "has_header include_header": "write header=",
    "schema_overrides dtypes": "write schema=, which may name only some of the columns",
    "sheet_name sheet_id": "write sheet=, with a name or a position from 0",
    "columns": "write select(...), and only those columns are read",
    "n_rows": "write limit(n)",
    "quote_char": "write quote=",
    "decimal_comma": "write decimal=','",
    "try_parse_dates infer_schema infer_schema_length": "give the types in schema=",
    "ignore_errors": "write trap=, which stores the bad lines",
    "include_file_paths": "write file_column=",
}


class MissingMethodError(CascadeError, AttributeError):
    """It is an `AttributeError`, so that `hasattr`, `copy` and `pickle` see what they expect."""


class UnsupportedUseError(CascadeError, TypeError):
    """It is a `TypeError`, as it is for an unknown keyword, or for any object without a length or items."""


def explains_unknown_options(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that Polars also has. A keyword that it lacks gets an error that says what to write instead."""

    @wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        known = inspect.signature(function).parameters if options else {}
        for name in options:
            if name not in known:
                raise UnsupportedUseError(f"{function.__name__} has no option {name!r}; {_for_option(function, name)}")
        return function(*args, **options)

    return checked


def _for_option(function: Callable[..., object], name: str) -> str:
    if function.__name__ == "filter":  # Polars takes any keyword there for a column that must equal the value.
        return f"write pl.col({name!r}) == value"
    known = [option for option in inspect.signature(function).parameters if option != "self"]
    return _remedy(name, _FOR_OPTIONS) or f"it takes {', '.join(known)}"


def _remedy(name: str, remedies: dict[str, str]) -> str | None:
    return next((remedy for names, remedy in remedies.items() if name in names.split()), None)


def missing_from_pipe(name: str) -> AttributeError:
    is_polars_method = name[0:1] != "_" and (hasattr(pl.DataFrame, name) or hasattr(pl.LazyFrame, name))
    return _missing("Pipe", name, _FOR_PIPES, _ON_A_FRAME if is_polars_method else None)


def missing_from_groups(name: str) -> AttributeError:
    is_polars_method = name[0:1] != "_" and hasattr(GroupBy, name)
    return _missing("GroupBy", name, _FOR_GROUPS, "agg(...)" if is_polars_method else None)


def _missing(kind: str, name: str, remedies: dict[str, str], otherwise: str | None) -> AttributeError:
    remedy = _remedy(name, remedies) or otherwise
    if remedy is None:
        return AttributeError(f"{kind!r} object has no attribute {name!r}")
    return MissingMethodError(f"a {kind} has no {name!r}; write {remedy.format(name=name)}")
