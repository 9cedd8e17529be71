"""A source's files as one table: found once, checked against each other, and cut into splits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS, CascadeError, explain
from cascade_dagster.frames import Batches, Schema, Size, check_schema
from cascade_dagster.storage import files, folders, listing
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.formats.base import Format, Inspected, Reject, Split
from cascade_dagster.storage.formats.spellings import Spelling, convert
from cascade_dagster.storage.manifests import Buckets, Manifest, StoredFile, read_manifest, version_holding

_INSPECTING_THREADS = 8


@contextmanager
def reading(file: Entry) -> Iterator[None]:
    """Names the file in any error, and blames a change to it first."""
    try:
        yield
    except (*LIBRARY_ERRORS, OSError) as error:
        check_unchanged(file)
        raise CascadeError(f"cannot read {file.path}: {explain(error)}") from None


def check_unchanged(file: Entry) -> None:
    now = files.stat(file.path)
    precision = 10**9 if files.is_remote(file.path) else 1  # S3 lists times more finely than it reports them
    if now is None or (now.size, now.modified_ns // precision) != (file.size, file.modified_ns // precision):
        raise CascadeError(f"{file.path} was changed or removed during the run; run again once it is complete")


@dataclass(frozen=True)
class Member:
    file: Entry
    inspected: Inspected
    folder_values: pl.DataFrame | None  # one row
    bucket: int | None


@dataclass(frozen=True)
class FileSplit:
    """What one task needs to read part of a file as rows of the dataset."""

    file: Entry
    split: Split
    schema: Schema
    folder_values: pl.DataFrame | None
    bucket: int | None
    tokens: frozenset[int]

    @property
    def size(self) -> Size:
        return self.split.size

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches:
        constants = [] if self.folder_values is None else [pl.lit(column).first() for column in self.folder_values]
        with reading(self.file):
            for frame in self.split.read(batch_bytes, reject):
                if constants or list(frame.schema.items()) != list(self.schema.items()):
                    absent = (pl.lit(None).alias(name) for name in self.schema if name not in frame)
                    frame = (
                        frame.with_columns(absent)
                        .with_columns(constants)
                        .select(list(self.schema))
                        .cast(pl.Schema(self.schema))
                    )
                yield frame
        check_unchanged(self.file)


@dataclass(frozen=True, eq=False)
class Dataset:
    members: tuple[Member, ...]
    schema: Schema
    format: Format
    buckets: Buckets | None = None
    may_hold_pickles: bool = False

    def lazy(self, columns: Sequence[str]) -> pl.LazyFrame | None:
        """For files on a disk that hold all their columns themselves."""
        if any(each.folder_values is not None or files.is_remote(each.file.path) for each in self.members):
            return None
        return self.format.scan(
            [each.inspected for each in self.members], {name: self.schema[name] for name in columns}
        )

    def splits(
        self,
        columns: Sequence[str],
        split_bytes: int,
        may_match: Callable[[pl.DataFrame, str], pl.Series] | None = None,
    ) -> tuple[list[FileSplit], int]:
        """The splits, and how many rows were skipped. `may_match` judges "folder" values and row groups' "bounds"."""
        schema = {name: self.schema[name] for name in columns}

        def cut(member: Member) -> list[FileSplit]:
            values = member.folder_values
            if may_match and values is not None and not may_match(values, "folder").item():
                return []
            stored = [name for name in columns if name in member.inspected.schema] or list(member.inspected.schema)[:1]
            keeps = None if may_match is None else lambda bounds: may_match(bounds, "bounds")
            with reading(member.file):
                found = member.inspected.splits(stored, split_bytes, keeps)
            tokens = frozenset(member.inspected.tokens)
            return [FileSplit(member.file, split, schema, values, member.bucket, tokens) for split in found]

        kept = [split for member in self.members for split in cut(member)]
        skipped = sum(m.inspected.rows for m in self.members) - sum((s.size for s in kept), Size()).rows
        return kept, max(0, round(skipped)) if may_match else 0


def open_dataset(paths: Sequence[str], format: Format, partition_keys: Collection[str] | None = None) -> Dataset:
    """With `partition_keys`, only the files that a stored output holds for those keys."""
    found = _find(paths)
    manifests = {version: read_manifest(version) for version in {version for _, _, version in found} if version}
    listed = {path: file for v, manifest in manifests.items() for path, file in manifest.files_by_path(v).items()}
    _check_whole(paths, listed, [entry for entry, _, _ in found])
    if partition_keys is not None:
        wanted = {path for path, file in listed.items() if file.partition_key in (None, *partition_keys)}
        if not (found := [each for each in found if each[0].path in wanted]):
            raise MissingError(f"{paths[0]} holds nothing for the partitions {sorted(partition_keys)}")

    def inspect(each: tuple[Entry, str, str | None]) -> Inspected:
        with reading(each[0]):
            return format.inspect(
                replace(each[0], folder_columns=tuple(folders.values_in(each[1]))), manifests.get(each[2] or "")
            )

    with ThreadPoolExecutor(_INSPECTING_THREADS) as pool:
        inspected = format.settled(list((pool.map if len(found) > _INSPECTING_THREADS else map)(inspect, found)))
    entries = [entry for entry, _, _ in found]
    manifest = next(iter(manifests.values()), None)
    values = _folder_values(found, inspected, (manifest.schema if manifest else {}) | format.declared, format)
    from_folders = ({} if row is None else dict(row.schema) for row in values)
    schema = format.agree(entries, [each.schema | more for each, more in zip(inspected, from_folders, strict=True)])
    if manifest and manifest.schema.keys() <= schema.keys():
        schema = {name: schema[name] for name in (*manifest.schema, *schema)}
    check_schema(schema)
    stored = [listed.get(entry.path) for entry in entries]
    buckets = _common_buckets(manifests.values(), stored) if format.keeps_types else None
    numbers = (file.bucket if file and buckets else None for file in stored)
    return Dataset(tuple(map(Member, entries, inspected, values, numbers)), schema, format, buckets)


class MissingError(CascadeError):
    """There is nothing at the path."""


def _find(paths: Sequence[str]) -> list[tuple[Entry, str, str | None]]:
    found = []
    for path in paths:
        if not (here := listing.find_files(path)):
            raise MissingError(f"{path} does not exist, or holds no data files")
        found += [(entry, relative, version_holding(entry.path)) for entry, relative in here]
    return found


def _check_whole(paths: Sequence[str], listed: dict[str, StoredFile], entries: Sequence[Entry]) -> None:
    """A stored output that is read as a whole must have every file that its manifest lists."""
    if any("*" in path or "?" in path or "[" in path for path in paths):
        return
    absent = listed.keys() - {entry.path for entry in entries}
    tops = [f"{listing.resolved(path)}/" for path in paths] if absent else []
    for path in absent:
        partial = any(path.startswith(f"{version_holding(top)}/") and not path.startswith(top) for top in tops)
        if not partial:
            raise CascadeError(f"{path} is missing from a stored output; write the output again")


def _folder_values(
    found: Sequence[tuple[Entry, str, str | None]], inspected: Sequence[Inspected], known: Schema, format: Format
) -> list[pl.DataFrame | None]:
    """The typed values of each file's partition folders, for the columns that the file itself lacks."""
    texts = [
        {name: value for name, value in folders.values_in(relative).items() if name not in each.schema}
        for (_, relative, _), each in zip(found, inspected, strict=True)
    ]
    by_column: dict[str, list[str | None]] = defaultdict(list)
    for index, values in enumerate(texts):
        for name in values:
            by_column[name] += [None] * (index - len(by_column[name])) + [values[name]]
    typed = {}
    for name, column in by_column.items():
        dtype = known.get(name, folders.plain_type(column) if format.keeps_types else pl.String())
        typed[name], faults = convert(pl.Series(name, column, pl.String), dtype, Spelling())
        if faults is not None:
            raise CascadeError(
                f"{found[faults.is_not_null().arg_true()[0]][0].path}: the folder's {name!r} is no {dtype}"
            )
    return [
        pl.DataFrame([typed[name].slice(index, 1) for name in values]) if values else None
        for index, values in enumerate(texts)
    ]


def _common_buckets(manifests: Collection[Manifest], stored: Sequence[StoredFile | None]) -> Buckets | None:
    layouts = {manifest.buckets for manifest in manifests}
    return layouts.pop() if len(layouts) == 1 and all(stored) else None
