"""An inspected Parquet file, and how its row groups are pruned and gathered into splits."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Schema, Size
from cascade_dagster.columns.tables import check_readable
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds, MayMatch
from cascade_dagster.connectors.formats.parquet.chunks import LeafChunks, ParsedFooter
from cascade_dagster.connectors.formats.parquet.columns import StoredColumn, read_columns
from cascade_dagster.connectors.formats.parquet.local_copies import RemoteFile
from cascade_dagster.connectors.formats.parquet.opening import naming_file, row_groups
from cascade_dagster.connectors.formats.parquet.pages import byte_span, has_checksums
from cascade_dagster.connectors.formats.parquet.splits import LargeChunk, RowGroupSplit
from cascade_dagster.connectors.formats.parquet.writing import TOKENS_KEY

_MAX_PREFETCHED_SPLITS = 4  # The next split is not prefetched if it is larger than so many usual ones.


@dataclass(frozen=True)
class Footer:
    file: FileInfo
    compressed: bytes
    """The footer's bytes. Parsed, it would take a kilobyte for each column of each row group."""
    columns: dict[str, StoredColumn]
    schema: Schema
    group_rows: tuple[int, ...]
    tokens: dict[int, str]
    is_ours: bool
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
                group_rows=tuple(group.num_rows for group in groups),
                tokens={int(token): meaning for token, meaning in tokens.items()},
                is_ours=is_ours,
                has_checksums=_has_checksums(file.path, groups),
            )

    @property
    def rows(self) -> float:
        return sum(self.group_rows)

    def arrow_schema(self) -> pa.Schema:
        """Returns the file's schema with the fields' ids."""
        return ParsedFooter(self.compressed).metadata.schema.to_arrow_schema()

    def thrift_bytes(self) -> bytes:
        """Returns the footer without the magic bytes and the length around it."""
        return zlib.decompress(self.compressed)[4:-8]

    def is_one_plain_row_group(self) -> bool:
        """Whether Polars can read all of it, with no check that rests on more than its types and encodings."""
        if len(self.group_rows) != 1 or not self.rows or self.has_checksums or not self._suits_polars(self.columns):
            return False
        if any(column.dtype.is_nested() for column in self.columns.values()):
            return False
        parsed = ParsedFooter(self.compressed)
        with naming_file(self.file.path):
            return all(parsed.leaf(leaf).is_commonly_encoded for leaf in range(parsed.metadata.num_columns))

    def bounds(self, name: str, splits: Sequence[RowGroupSplit]) -> list[Bounds] | None:
        """Returns the column's bounds in each of the splits, or None unless every row group has trusted ones."""
        column = self.columns[name]
        if column.dtype.is_decimal() or not (bounds := ParsedFooter(self.compressed).bounds(column)):
            return None
        pairs, has_nulls = bounds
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
        parsed = ParsedFooter(self.compressed)
        with naming_file(self.file.path):
            check_readable(projected)
            leaves = [parsed.leaf(leaf) for column in projected.values() for leaf in column.leaves]
        is_common = self.is_ours or all(leaf.is_commonly_encoded for leaf in leaves)
        is_remote = filesystem.is_remote(self.file.path) and not archives.is_member(self.file.path)
        template = RowGroupSplit(
            self.file.path,
            self.rows,
            projected,
            suits_polars=is_common and self._suits_polars(projected),
            codecs=tuple(leaf.codec for leaf in leaves),
            has_checksums=self.has_checksums,
            remote=RemoteFile(self.file, self.compressed) if is_remote else None,
        )
        return _gathered(template, self.group_rows, leaves, is_wanted, split_bytes)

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
        parsed, group_count = ParsedFooter(footer.compressed), len(footer.group_rows)
        ends.append(ends[-1] + group_count)
        for name, pairs in pairs_by_column.items():
            bounds = parsed.bounds(footer.columns[name])
            pairs += bounds.pairs if bounds else [(None, None)] * group_count
    if not ends[-1]:
        return [None] * len(footers)
    structs = {hidden("group"): pl.Series([None] * ends[-1])}
    for name, pairs in pairs_by_column.items():
        dtype = footers[0].columns[name].dtype
        physical = pl.Int64 if dtype.is_temporal() else dtype
        lows, highs = zip(*pairs, strict=True)
        if any(low is not None for low in lows):
            with suppress(TypeError, OverflowError, RuntimeError, *LIBRARY_ERRORS):  # A bound may not fit its type.
                sides = {"low": pl.Series(lows, dtype=physical), "high": pl.Series(highs, dtype=physical)}
                structs[name] = pl.DataFrame(sides).cast(dtype).to_struct()
    is_wanted = may_match(pl.DataFrame(structs)).to_list()
    return [is_wanted[start:stop] or None for start, stop in pairwise(ends)]


def _gathered(
    template: RowGroupSplit,
    group_rows: Sequence[int],
    leaves: Sequence[LeafChunks],
    is_wanted: Sequence[bool] | None,
    split_bytes: int,
) -> list[RowGroupSplit]:
    """Gathers neighbouring row groups into splits of up to `split_bytes`. A larger one is a split by itself."""
    range_columns = sum(not column.leaves for column in template.columns.values())  # pandas stores no RangeIndex.
    sizes = sum((leaf.decoded_bytes for leaf in leaves), 8 * range_columns * np.array(group_rows, np.int64)).tolist()
    runs: list[range] = []
    run_bytes = 0
    for group, size in enumerate(sizes):
        if is_wanted and not is_wanted[group]:
            continue
        if runs and runs[-1].stop == group and run_bytes + size <= split_bytes:
            runs[-1], run_bytes = range(runs[-1].start, group + 1), run_bytes + size
        elif group_rows[group]:
            runs.append(range(group, group + 1))
            run_bytes = size

    first_rows = list(accumulate(group_rows, initial=0))
    splits: list[RowGroupSplit] = []
    for run in reversed(runs):
        size = Size(first_rows[run.stop] - first_rows[run.start], sum(sizes[run.start : run.stop]))
        oversized_leaves = leaves if size.bytes > split_bytes else ()
        is_next_small = splits and splits[-1].size.bytes <= _MAX_PREFETCHED_SPLITS * split_bytes
        split = replace(
            template,
            groups=run,
            group_rows=tuple(group_rows[run.start : run.stop]),
            first_row=first_rows[run.start],
            size=size,
            spans=tuple(leaf.span(group) for leaf in leaves for group in run),
            prefetched_spans=splits[-1].spans if is_next_small and archives.is_on_disk(template.path) else (),
            slice_overhead_bytes=sum(leaf.slice_overhead_bytes.item(run.start) for leaf in oversized_leaves),
            large_chunks=tuple(
                LargeChunk.of(leaf, run.start)
                for leaf in oversized_leaves
                if leaf.uncompressed_bytes[run.start] > split_bytes
            ),
        )
        splits.append(split)
    return splits[::-1]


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
