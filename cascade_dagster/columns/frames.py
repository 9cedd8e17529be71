"""Column types, schemas and sizes: the vocabulary that every layer shares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import shown

Schema = dict[str, pl.DataType]
Batches = Iterator[pl.DataFrame]

ENCODED = "cascade_object"
# A struct, since Polars' extension types break inside lists, and other readers of Parquet would drop them.
Object = pl.Struct({ENCODED: pl.Binary})
"""The type of a column of Python objects. See `TokenRegistry`."""

TEXT = (pl.String, pl.Binary)
"""The types whose values Polars holds as views, of any length."""

DAY_NS = 86_400 * 10**9
MIB = 1 << 20
_VIEW_BYTES = 16  # what each text value costs beside its characters
_INDEX_BYTES = 24  # what a row costs in a hash table or a sort


@dataclass(frozen=True)
class Size:
    """Rows and their bytes in memory, measured or estimated."""

    rows: float = 0
    bytes: float = 0

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Size:
        # By column, since a frame counts a broadcast constant only once.
        texts, rows = sum(map(_has_views, frame.dtypes)), frame.height
        return cls(rows, sum(column.estimated_size() for column in frame.get_columns()) + _VIEW_BYTES * texts * rows)

    @property
    def working(self) -> float:
        """The bytes that it takes to group, join or sort these rows."""
        return self.bytes + _INDEX_BYTES * self.rows

    @property
    def width(self) -> float:
        return self.bytes / max(self.rows, 1)

    def __add__(self, other: Size) -> Size:
        return Size(self.rows + other.rows, self.bytes + other.bytes)

    def __mul__(self, factor: float) -> Size:
        return Size(self.rows * factor, self.bytes * factor)

    def __str__(self) -> str:
        noun = "row" if round(self.rows) == 1 else "rows"
        return f"{self.rows:,.0f} {noun}, {self.bytes / MIB:,.1f} MiB"


def _has_views(dtype: pl.DataType) -> bool:
    """It goes by the class first, since Polars' types take long to compare."""
    kind = type(dtype)
    return kind is pl.String or kind is pl.Binary or (kind is pl.Struct and dtype == Object)


def typical_width(schema: Mapping[str, pl.DataType]) -> int:
    """Estimates a row's bytes from its types alone."""
    return sum(map(_typical_bytes, schema.values()))


def _typical_bytes(dtype: pl.DataType) -> int:
    if dtype.is_decimal():
        return 16
    return 8 if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean else 40


def as_schema(declared: Mapping[str, Any]) -> Schema:
    """Returns the schema for a user's mapping of names to Polars or Python types."""
    if not isinstance(declared, Mapping):
        raise CascadeError(f"expected a mapping of column names to Polars types, not {type(declared).__name__}")
    try:
        schema = dict(pl.Schema({name: map_leaves(dtype, _instance) for name, dtype in declared.items()}))
    except (TypeError, ValueError) as error:
        raise CascadeError(f"expected a mapping of column names to Polars types: {error}") from None
    schema = {name: map_leaves(dtype, _instance) for name, dtype in schema.items()}
    check_schema(schema)
    return schema


def _instance(dtype: Any) -> Any:
    """`pl.String` is a class, also inside `pl.List(pl.String)`; the engine works with `pl.String()`."""
    if dtype is timedelta:
        return pl.Duration()
    return dtype() if isinstance(dtype, type) and issubclass(dtype, pl.DataType) else dtype


def check_schema(schema: Schema) -> None:
    for name, dtype in schema.items():
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise CascadeError(f"Polars reads the column name {name!r} as a pattern; give the column another name")
        if contains(dtype, lambda leaf: leaf == pl.Object):
            raise CascadeError(f"column {name!r} holds raw Python objects; make them in each(), declared as cd.Object")


def require_columns(schema: Schema, names: Iterable[str]) -> None:
    for name in names:
        if name not in schema:
            visible = [column for column in schema if shown(column) == column]
            by_lower_case = {column.lower(): column for column in visible}
            similar = get_close_matches(str(name).lower(), by_lower_case, 1)
            hint = f". Did you mean {by_lower_case[similar[0]]!r}?" if similar else ""
            raise CascadeError(f"there is no column {name!r}; the columns are {visible}{hint}")


def joined_schema(*schemas: Schema) -> Schema:
    """Returns the columns of each schema in turn, and raises if a name comes twice."""
    joined: Schema = {}
    for schema in schemas:
        if clashes := [name for name in schema if name in joined]:
            raise CascadeError(f"the output would have the columns {clashes} twice; rename or drop one of each")
        joined |= schema
    return joined


def inner_types(dtype: Any) -> list[Any]:
    if isinstance(dtype, pl.Struct):
        return [field.dtype for field in dtype.fields]
    if isinstance(dtype, pl.Map):
        return [dtype.key, dtype.value]
    return [dtype.inner] if isinstance(dtype, pl.List | pl.Array) else []


def contains(dtype: Any, test: Callable[[Any], bool]) -> bool:
    """Returns whether the type, or one at any depth inside it, passes the test."""
    return test(dtype) or any(contains(inner, test) for inner in inner_types(dtype))


def has_objects(dtype: pl.DataType) -> bool:
    return contains(dtype, lambda leaf: leaf == Object)


def is_flat(schema: Mapping[str, pl.DataType]) -> bool:
    """Returns whether the schema has only the plain types, which pass to pyarrow and back unchanged."""
    types = schema.values()
    plain = (dtype.is_numeric() or dtype.is_temporal() or dtype in (*TEXT, pl.Boolean) for dtype in types)
    return all(plain) and not {pl.Int128, pl.UInt128} & set(types)


def map_leaves(dtype: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: map_leaves(field.dtype, change) for field in dtype.fields})
    if isinstance(dtype, pl.Array):
        return pl.Array(map_leaves(dtype.inner, change), dtype.size)
    return pl.List(map_leaves(dtype.inner, change)) if isinstance(dtype, pl.List) else change(dtype)


def empty(schema: Schema) -> pl.DataFrame:
    # A cached column would keep its categories alive, and Polars would give a column without a name one.
    if "" in schema or any(dtype.is_nested() or type(dtype) in (pl.Categorical, pl.Enum) for dtype in schema.values()):
        return pl.DataFrame(schema=schema)
    return pl.DataFrame([_empty_column(dtype).alias(name) for name, dtype in schema.items()])


@lru_cache(256)
def _empty_column(dtype: pl.DataType) -> pl.Series:
    """Planning makes thousands of empty frames, and Polars takes long to make a column of a given type."""
    return pl.DataFrame(schema={"": dtype}).to_series()


def concat(frames: Sequence[pl.DataFrame], schema: Schema) -> pl.DataFrame:
    return pl.concat(frames, rechunk=False) if frames else empty(schema)


def slices(frame: pl.DataFrame, limit: float) -> Batches:
    """Yields the frame's rows in order, in batches of about `limit` bytes, and never an empty one."""
    size = Size.of(frame).bytes if frame.height > 1 else 0
    if size > 1.5 * limit:
        for part in frame.iter_slices(max(1, int(frame.height * limit / size))):
            yield from slices(part, limit)
    elif frame.height:
        yield frame


def runs_of(sizes: Any, limit: float) -> Iterator[slice]:
    """Cuts an array of rows' sizes into consecutive slices that each add up to about `limit`."""
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // limit)) + 1
    return starmap(slice, pairwise([0, *cuts.tolist(), len(sizes)]))


def shares_of(sizes: Any, count: int) -> Any:
    """Cuts the sizes into `count` consecutive runs with about equal totals, and returns the run's number for each."""
    sizes = np.asarray(sizes, float)
    return (np.cumsum(sizes) - sizes / 2) * count // max(sizes.sum(), 1)


def side_by_side(streams: Sequence[Batches]) -> Batches:
    """Zips the columns of streams that have the same number of rows, though in batches of any size."""
    heads = [pl.DataFrame()] * len(streams)
    while True:
        heads = [head if head.height else next(stream, head) for head, stream in zip(heads, streams, strict=True)]
        rows = min(head.height for head in heads)
        if not rows:
            return
        yield pl.DataFrame([column for head in heads for column in head.head(rows)])
        heads = [head.slice(rows) for head in heads]


def copied_bytes(column: pl.Series) -> pl.Series:
    """Estimates the bytes that each value takes every time that a join or an explode repeats it."""

    def size(values: pl.Expr, dtype: Any) -> pl.Expr:
        if isinstance(dtype, pl.Struct) and dtype.fields:
            return pl.sum_horizontal(size(values.struct.field(field.name), field.dtype) for field in dtype.fields)
        if isinstance(dtype, pl.List | pl.Array):
            lists = values.list if dtype == pl.List else values.arr.to_list().list
            if not dtype.inner.is_nested():
                return lists.len().cast(pl.Int64) * _VIEW_BYTES
            return lists.eval(size(pl.element(), dtype.inner)).list.sum()
        return values.is_null().cast(pl.Int64) + _VIEW_BYTES

    return column.to_frame("values").select(size(pl.col("values"), column.dtype).fill_null(0)).to_series()


def compacted(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns a copy that holds only its own rows. A slice or a filter of text keeps all of its source alive."""
    return pl.read_ipc_stream(serialized(frame))


def serialized(frame: pl.DataFrame) -> bytes:
    """Returns an Arrow IPC stream in the oldest layout. In the newest, a slice of nested text brings all its source."""
    return without_masked_values(frame).write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()


def without_masked_values(frame: pl.DataFrame) -> pl.DataFrame:
    """Clears what Polars may leave behind nulls: text that no size counts but a copy takes, or an invalid Enum code."""

    def blank(dtype: Any) -> Any:
        if dtype == pl.Enum:
            return next(iter(dtype.categories), None)
        return "" if dtype == pl.String else b"" if dtype == pl.Binary else None

    cleared = []
    for column in frame:
        if column.has_nulls() and (value := blank(column.dtype)) is not None:
            # These are Series, because Polars would simplify the same steps on `pl.col` to the column as it is.
            values = column.alias("values")
            cleared.append(pl.when(values.is_not_null()).then(values.fill_null(value)).alias(column.name))
    return frame.with_columns(cleared) if cleared else frame.clone()


def tick_ns(dtype: pl.DataType) -> int:
    """Returns the nanoseconds in the unit that a time of this type is stored in."""
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return {"ms": 10**6, "us": 10**3, "ns": 1}[dtype.time_unit]
    return DAY_NS if dtype == pl.Date else 1
