"""An inspected Parquet file, and how its row groups are pruned and gathered into splits."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Schema, Size
from cascade_dagster.columns.tables import check_readable
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds, MayMatch
from cascade_dagster.connectors.formats.parquet.bounds import row_group_bounds
from cascade_dagster.connectors.formats.parquet.columns import StoredColumn, is_commonly_encoded, read_columns
from cascade_dagster.connectors.formats.parquet.local_copies import RemoteFile
from cascade_dagster.connectors.formats.parquet.opening import naming_file, parse_footer, row_groups
from cascade_dagster.connectors.formats.parquet.pages import byte_span, has_checksums
from cascade_dagster.connectors.formats.parquet.splits import LargeChunk, RowGroupSplit
from cascade_dagster.connectors.formats.parquet.writing import TOKENS_KEY

_MIN_ROWS_WORTH_STATISTICS = 4096
_MAX_PREFETCHED_SPLITS = 4  # The next split is not prefetched if it is larger than so many usual ones.
_VIEW_BYTES = 16  # Polars takes this for each text, beside its characters.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


@dataclass(frozen=True)
class Footer:
    file: FileInfo
    compressed: bytes
    """The footer's bytes. Parsed, it would take a kilobyte for each column of each row group."""
    columns: dict[str, StoredColumn]
    schema: Schema
    rows: float
    tokens: dict[int, str]
    is_ours: bool
    writer: str
    """The footer's `created_by`."""
    has_checksums: bool
    """Known only on a disk. In an object store's file they are looked for once its pages have been fetched."""

    @classmethod
    def read(cls, file: FileInfo, *, is_ours: bool, has_index: bool) -> Footer:
        """Reads a file's footer. With `has_index`, pandas' metadata says which columns are an index."""
        with naming_file(file.path):
            footer, metadata, stored_columns = read_columns(file, is_ours=is_ours, has_index=has_index)
            columns, schema = _interned(tuple(stored_columns.items()))
            tokens = json.loads((metadata.metadata or {}).get(TOKENS_KEY.encode(), "{}"))
            groups = row_groups(metadata)
            return cls(
                file=file,
                compressed=zlib.compress(footer, 1),
                columns=columns,
                schema=schema,
                rows=sum(group.num_rows for group in groups),
                tokens={int(token): meaning for token, meaning in tokens.items()},
                is_ours=is_ours,
                writer=metadata.created_by or "",
                has_checksums=_has_checksums(file.path, groups),
            )

    def arrow_schema(self) -> pa.Schema:
        """Returns the file's schema with the fields' ids."""
        return self._metadata().schema.to_arrow_schema()

    def thrift_bytes(self) -> bytes:
        """Returns the footer without the magic bytes and the length around it."""
        return zlib.decompress(self.compressed)[4:-8]

    def is_one_plain_row_group(self) -> bool:
        """Whether Polars can read all of it, with no check that rests on more than its types and encodings."""
        groups = row_groups(self._metadata())
        if len(groups) != 1 or not self.rows or self.has_checksums or not self._suits_polars(self.columns):
            return False
        is_flat = not any(column.dtype.is_nested() for column in self.columns.values())
        return is_flat and is_commonly_encoded(map(groups[0].column, range(groups[0].num_columns)))

    def _metadata(self) -> Any:
        return parse_footer(zlib.decompress(self.compressed))

    def bounds(self, name: str, splits: Sequence[RowGroupSplit]) -> list[Bounds] | None:
        """Returns the column's bounds in each of the splits, or None unless every row group has trusted ones."""
        column, groups = self.columns[name], row_groups(self._metadata())
        if column.dtype.is_decimal() or not (pairs := row_group_bounds(column, groups, self.writer)):
            return None
        has_nulls = [group.column(column.leaves[0]).statistics.null_count != 0 for group in groups]
        return [
            Bounds(
                low=min(pairs[index][0] for index in split.groups),
                high=max(pairs[index][1] for index in split.groups),
                has_nulls=any(has_nulls[index] for index in split.groups),
            )
            for split in splits
        ]

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> list[RowGroupSplit]:
        (is_wanted,) = wanted_row_groups([self], columns, may_match)
        return self.splits_of_groups(columns, split_bytes, is_wanted)

    def splits_of_groups(
        self, columns: Sequence[str], split_bytes: int, is_wanted: Sequence[bool] | None
    ) -> list[RowGroupSplit]:
        """Returns the splits of the row groups that are wanted, or with None, of all."""
        if is_wanted is not None and not any(is_wanted):
            return []
        projected = {name: self.columns[name] for name in columns}
        with naming_file(self.file.path):
            check_readable(projected)
        groups = row_groups(self._metadata())
        leaves = [leaf for column in projected.values() for leaf in column.leaves]
        chunks = [list(map(group.column, leaves)) for group in groups]
        suits_polars = self._suits_polars(projected) and (self.is_ours or is_commonly_encoded(chain(*chunks)))

        # Polars may prune only by statistics that we would trust too.
        if self.is_ours:
            has_trusted_statistics = not any(column.dtype.is_float() for column in projected.values())
        else:
            are_useful = suits_polars and self.rows > _MIN_ROWS_WORTH_STATISTICS
            bounds = (row_group_bounds(column, groups, self.writer) for column in projected.values())
            has_trusted_statistics = are_useful and all(bounds)

        template = RowGroupSplit(self.file.path, self.rows, projected, suits_polars, has_trusted_statistics)
        splits = _gathered(template, groups, chunks, is_wanted or [True] * len(groups), split_bytes)

        def spans_of(split: RowGroupSplit) -> tuple[range, ...]:
            return tuple(byte_span(chunk) for index in split.groups for chunk in chunks[index])

        if archives.is_member(self.file.path):
            return splits
        if filesystem.is_remote(self.file.path):
            remote = RemoteFile(self.file, self.compressed)
            return [replace(split, remote=remote, spans=spans_of(split)) for split in splits]
        for number, following in enumerate(splits[1:]):
            if following.size.bytes <= _MAX_PREFETCHED_SPLITS * split_bytes:
                prefetched = tuple((span.start, len(span)) for span in spans_of(following))
                splits[number] = replace(splits[number], prefetched_spans=prefetched)
        if suits_polars and self.has_checksums:
            return [replace(split, spans=spans_of(split)) for split in splits]
        return splits

    def _suits_polars(self, columns: Mapping[str, StoredColumn]) -> bool:
        if archives.is_member(self.file.path):  # Polars cannot open it.
            return False
        return bool(columns) and all(column.suits_polars for column in columns.values())


def wanted_row_groups(
    footers: Sequence[Footer], columns: Sequence[str], may_match: MayMatch | None
) -> Sequence[Sequence[bool] | None]:
    """Returns for each file whether each of its row groups may have matching rows. The files have the same types."""
    if may_match is None:
        return [None] * len(footers)
    pairs_by_column: dict[str, list[tuple[Any, Any]]] = {name: [] for name in columns}
    ends = [0]
    for footer in footers:
        groups = row_groups(footer._metadata())
        ends.append(ends[-1] + len(groups))
        for name, pairs in pairs_by_column.items():
            pairs += row_group_bounds(footer.columns[name], groups, footer.writer) or [(None, None)] * len(groups)
    if not ends[-1]:
        return [None] * len(footers)
    structs = {hidden("group"): pl.Series([None] * ends[-1])}
    for name, pairs in pairs_by_column.items():
        dtype = footers[0].columns[name].dtype
        physical = pl.Int64 if dtype.is_temporal() else dtype
        lows, highs = zip(*pairs, strict=True)
        if any(low is not None for low in lows):
            with suppress(TypeError, OverflowError, RuntimeError, *LIBRARY_ERRORS):  # A bound may not fit its type.
                bounds = {"low": pl.Series(lows, dtype=physical), "high": pl.Series(highs, dtype=physical)}
                structs[name] = pl.DataFrame(bounds).cast(dtype).to_struct()
    is_wanted = may_match(pl.DataFrame(structs)).to_list()
    return [is_wanted[start:stop] or None for start, stop in pairwise(ends)]


def _gathered(
    template: RowGroupSplit,
    groups: Sequence[Any],
    chunks: Sequence[Sequence[Any]],
    is_wanted: Sequence[bool],
    split_bytes: int,
) -> list[RowGroupSplit]:
    """Gathers neighbouring row groups into splits of up to `split_bytes`. A larger one is a split by itself."""
    range_columns = sum(not column.leaves for column in template.columns.values())  # pandas stores no RangeIndex.
    splits: list[RowGroupSplit] = []
    first_row = 0
    for index, group in enumerate(groups):
        size = Size(group.num_rows, 8 * group.num_rows * range_columns + sum(map(_decoded_bytes, chunks[index])))
        last = splits[-1] if splits else None
        if is_wanted[index] and last and last.groups.stop == index and (last.size + size).bytes <= split_bytes:
            splits[-1] = replace(last, groups=range(last.groups.start, index + 1), size=last.size + size)
        elif is_wanted[index] and group.num_rows:
            split = replace(template, groups=range(index, index + 1), first_row=first_row, size=size)
            if size.bytes > split_bytes:
                large = (chunk for chunk in chunks[index] if chunk.total_uncompressed_size > split_bytes)
                split = replace(
                    split,
                    slice_overhead_bytes=sum(map(_slice_overhead_bytes, chunks[index])),
                    large_chunks=tuple(map(LargeChunk.of, large)),
                )
            splits.append(split)
        first_row += group.num_rows
    return splits


@lru_cache(64)
def _interned(columns: tuple[tuple[str, StoredColumn], ...]) -> tuple[dict[str, StoredColumn], Schema]:
    """Returns the columns and their schema, as one copy for all the files that have them."""
    return dict(columns), {name: column.dtype for name, column in columns}


def _has_checksums(path: str, groups: Sequence[Any]) -> bool:
    """A writer gives all its pages a checksum or none. Both ends are looked at, in case two files were joined."""
    if not archives.is_on_disk(path) or not (groups and groups[0].num_columns):
        return False
    filled = [group for group in groups if group.num_rows] or groups
    first, last = filled[0].column(0), filled[-1].column(filled[-1].num_columns - 1)
    return has_checksums(path, {byte_span(first), byte_span(last)})


def _slice_overhead_bytes(chunk: Any) -> int:
    """Returns what Polars may hold to read any slice of a column chunk: its stored bytes, and all its text or items."""
    item_bytes = _decoded_bytes(chunk) if "." in chunk.path_in_schema else 0
    text_bytes = chunk.total_uncompressed_size if chunk.physical_type == "BYTE_ARRAY" else 0
    return int(chunk.total_compressed_size + max(item_bytes, text_bytes))


def _decoded_bytes(chunk: Any) -> int:
    """Returns what Polars needs for a whole column chunk. It holds repeated text once, so the footer bounds this."""
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return int(chunk.num_values * _VIEW_BYTES + chunk.total_uncompressed_size)
    return int(chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8))
