"""Parquet: split by row group, skipped by statistics, and read in bounded memory however it was written."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, TEXT, Batches, Schema, Size, contains, is_flat
from cascade_dagster.storage import files
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import MayMatch, Reject, WritableFormat
from cascade_dagster.storage.manifests import Manifest

_TOKENS = "cascade.tokens"
_ROW_GROUP_BYTES = 8 * MIB
_ROW_GROUP_ROWS = 250_000
_PROBE_ROWS = 16
_SAMPLE_ROWS, _REPEATING = 4096, 0.45
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class Parquet(WritableFormat):
    name = "parquet"
    suffixes = (".parquet",)
    keeps_types = True

    def inspect(self, file: Entry, manifest: Manifest | None) -> _Footer:
        with files.open_input(file.path) as stream:
            reader = pq.ParquetFile(stream)
            schema = reader.schema_arrow
            if len(set(schema.names)) < len(schema.names):
                raise CascadeError(f"{file.path} has two columns of one name: {schema.names}")
            # pandas stores a row numbering that is no longer a range as a column of this name.
            types = {n: t for n, t in pl.Schema(schema).items() if n != "__index_level_0__"}
            return _Footer(file, reader.metadata, types)

    def scan(self, paths: Sequence[str], schema: Schema) -> pl.LazyFrame:
        has_floats = any(dtype.is_float() for dtype in schema.values())  # whose statistics leave NaN out
        return _scan(paths, use_statistics=not has_floats)

    def check(self, schema: Schema) -> None:
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf == pl.Struct and not leaf.fields):
                raise CascadeError(f"Parquet cannot hold column {name!r}: a struct without fields")

    def write(self, frame: pl.DataFrame, destination: Any, tokens: dict[int, str]) -> None:
        rows = _row_group_rows(frame)
        metadata = {_TOKENS: json.dumps(tokens)} if tokens else None
        if not is_flat(frame.schema) or frame.height < _SAMPLE_ROWS:
            frame.write_parquet(destination, compression="snappy", row_group_size=rows, metadata=metadata)
            return
        # Polars hashes all text in search of a dictionary. pyarrow can be told which columns are worth one.
        sample = frame.gather_every(1 + frame.height // _SAMPLE_ROWS)
        repeating = [column.name for column in sample if column.n_unique() < _REPEATING * len(column)]
        # The bounds of scattered text cost a tenth of the time, and would never let a reader skip anything.
        bounded = [c.name for c in sample if c.dtype not in TEXT or c.name in repeating or _is_clustered(c)]
        options = {"use_dictionary": repeating, "write_statistics": bounded, "write_batch_size": 8192}
        # Views of text are written without a copy, but readers are told of the plain type, which they all know.
        plain, views = sample.to_arrow().schema, pl.CompatLevel.newest()
        schema = sample.to_arrow(compat_level=views).schema
        with pq.ParquetWriter(destination, schema, compression="snappy", store_schema=False, **options) as writer:
            writer.add_key_value_metadata({"ARROW:schema": b64encode(plain.serialize().to_pybytes())})
            for group in frame.iter_slices(rows):
                writer.write_table(group.to_arrow(compat_level=views))

    def write_all(self, frames: Iterable[pl.DataFrame], destination: Any, tokens: dict[int, str]) -> None:
        groups = (group for frame in frames for group in list(frame.iter_slices(_row_group_rows(frame))) or [frame])
        tables = (group.to_arrow() for group in groups)
        first = next(tables)
        with pq.ParquetWriter(destination, first.schema, compression="snappy") as writer:
            for table in chain([first], tables):
                writer.write_table(table)
            writer.add_key_value_metadata({_TOKENS: json.dumps(tokens)} if tokens else {})


def _row_group_rows(frame: pl.DataFrame) -> int:
    return min(_ROW_GROUP_ROWS, 1 + int(_ROW_GROUP_BYTES / max(Size.of(frame).width, 1)))


def _scan(paths: Sequence[str], *, use_statistics: bool = False) -> pl.LazyFrame:
    """Exactly these files, whatever their names look like."""
    return pl.scan_parquet(list(paths), glob=False, hive_partitioning=False, use_statistics=use_statistics)


def _is_clustered(sample: pl.Series) -> bool:
    """Whether the values mostly rise, or mostly fall."""
    return abs(float((sample > sample.shift()).sum()) - float((sample < sample.shift()).sum())) > len(sample) / 4


@dataclass(frozen=True)
class _Footer:
    file: Entry
    metadata: Any
    schema: Schema

    @property
    def rows(self) -> float:
        return float(self.metadata.num_rows)

    @property
    def tokens(self) -> dict[int, str]:
        recorded = json.loads((self.metadata.metadata or {}).get(_TOKENS.encode(), "{}"))
        return {int(token): meaning for token, meaning in recorded.items()}

    def _leaves(self) -> dict[str, range]:
        """The positions of each column's Parquet columns: a nested one has several."""
        arrow, leaves, start = self.metadata.schema.to_arrow_schema(), {}, 0
        for field in arrow:
            leaves[field.name] = range(start, start := start + _leaf_count(field.type))
        return leaves

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> list[_RowGroups]:
        leaves = self._leaves()
        read = [leaf for name in columns for leaf in leaves[name]]
        groups = [self.metadata.row_group(index) for index in range(self.metadata.num_row_groups)]
        wanted = may_match(self._bounds(groups, columns, leaves)) if may_match and groups else [True] * len(groups)
        splits: list[_RowGroups] = []
        first_row = 0
        for index, (group, keep) in enumerate(zip(groups, wanted, strict=True)):
            size = Size(group.num_rows, sum(_decoded_bytes(group.column(leaf)) for leaf in read))
            last = splits[-1] if splits else None
            if keep and last and last.groups.stop == index and (last.size + size).bytes <= split_bytes:
                splits[-1] = replace(last, groups=range(last.groups.start, index + 1), size=last.size + size)
            elif keep and group.num_rows:
                splits.append(_RowGroups(self.file.path, tuple(columns), range(index, index + 1), first_row, size))
            first_row += group.num_rows
        for number, following in enumerate(splits[1:]):
            if following.size.bytes <= 4 * split_bytes:
                spans = tuple(_span(groups[index].column(leaf)) for index in following.groups for leaf in read)
                splits[number] = replace(splits[number], next_spans=spans)
        return splits

    def _bounds(self, groups: Sequence[Any], columns: Sequence[str], leaves: dict[str, range]) -> pl.DataFrame:
        """Floats have none, because their statistics leave NaN out."""
        bounds = [pl.Series("", [None] * len(groups))]
        for name in columns:
            dtype = self.schema[name]
            is_time = dtype == pl.Date or isinstance(dtype, pl.Datetime)
            if not (is_time or dtype.is_integer() or dtype.is_decimal() or dtype == pl.String):
                continue
            stats = [group.column(leaves[name].start).statistics for group in groups]
            if not all(each is not None and each.has_min_max for each in stats):
                continue
            if isinstance(dtype, pl.Datetime) and _UNITS[dtype.time_unit] not in str(stats[0].logical_type):
                continue
            try:
                pairs = [(each.min_raw, each.max_raw) if is_time else (each.min, each.max) for each in stats]
            except UnicodeDecodeError:  # a bound was cut short within a character
                continue
            ends = (
                pl.Series(end, dtype=pl.Int64 if is_time else dtype).cast(dtype) for end in zip(*pairs, strict=True)
            )
            bounds.append(pl.DataFrame(dict(zip(("low", "high"), ends, strict=True))).to_struct(name))
        return pl.DataFrame(bounds)


def _leaf_count(arrow_type: Any) -> int:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    return sum(_leaf_count(arrow_type.field(index).type) for index in range(arrow_type.num_fields)) or 1


def _span(chunk: Any) -> tuple[int, int]:
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def _decoded_bytes(chunk: Any) -> int:
    """What Polars needs for a column chunk. It holds repeated text once, so the footer bounds this."""
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return int(chunk.num_values * 16 + chunk.total_uncompressed_size)
    return int(chunk.num_values * {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}.get(chunk.physical_type, 8))


@dataclass(frozen=True)
class _RowGroups:
    path: str
    columns: tuple[str, ...]
    groups: range
    first_row: int
    size: Size
    next_spans: tuple[tuple[int, int], ...] = ()  # the bytes that the file's next split needs

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        """Polars is the faster reader, but decodes whole row groups; pyarrow streams one of any size."""
        files.will_read(self.path, self.next_spans)
        if self.size.bytes > 4 * batch_bytes or files.is_remote(self.path):
            yield from self._stream(batch_bytes)
        else:
            rows = _scan([self.path]).select(self.columns).slice(self.first_row, int(self.size.rows))
            yield rows.collect(engine="in-memory")

    def _stream(self, batch_bytes: int) -> Iterator[pl.DataFrame]:
        whole = self.size.bytes <= 4 * batch_bytes  # then one merged request fetches it
        with files.open_input(self.path) as stream:
            reader = pq.ParquetFile(stream, pre_buffer=whole, buffer_size=0 if whole else MIB)
            rows = _PROBE_ROWS
            for batch in reader.iter_batches(rows, self.groups, list(self.columns), use_threads=False):
                # pyarrow spells repeated text out, so only decoded rows tell how many fit in a batch.
                rows = max(1, min(rows * 8, int(batch_bytes * batch.num_rows / max(batch.nbytes, 1)), 131_072))
                reader.reader.set_batch_size(rows)
                yield pl.DataFrame(batch)
