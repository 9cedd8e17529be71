"""Finds the files that a path names: a file, a folder or a glob."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, names
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.object_stores.requests import DeniedError

_UNFINISHED = (
    *(".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".inprogress", ".pending"),
    *(".staging", "._copying_", ".swp", ".swo", ".opdownload", ".aria2", ".!ut", ".!qb"),
)
_BACKUP = re.compile(r"(?:~|^#.*#|\.(?:bak|bkp?|backup|old|orig|save)(?:[._-]?\d[\d._-]*)?(?:\.(?:gz|zst|bz2))?)$")
_DOWNLOAD_MARKS = ("zone.identifier", "com.dropbox.attrs", "com.apple.quarantine", ":$data")
_NOT_DATA = (
    *(".crc", ".md", ".md5", ".sha1", ".sha256", ".done", ".success", ".ok", ".ready", ".lock", ".manifest"),
    *("_$folder$", "-manifest.csv", ".metadata", ".sha512", ".sig", ".lck", ".pid"),
    *(".complete", ".completed", ".finished", ".flag", ".trigger"),
)
_MARKERS = (
    *("thumbs.db", "desktop.ini", "success", "manifest", "manifest.json", "__macosx"),
    *("done", "ready", "complete", "completed", "finished", "lock"),
)
_NO_DATA_SUFFIXES = (*_UNFINISHED, *_NOT_DATA, *_DOWNLOAD_MARKS)
_TEMPORARY = re.compile(r"\.(?:parquet|csv|tsv|jsonl?|gz)[.#][0-9a-z]{6,8}$")
_NUMBER = re.compile("([0-9]+)")
_BY_HAND = "and pass the rows to cd.from_table"
_TABLES = {
    "_delta_log": "a Delta table. Read it with cd.read_delta",
    ".hoodie": f"a Hudi table. Read it with Hudi's own library, {_BY_HAND}",
    "_spark_metadata": f"the sink of a Spark stream. Read it with Spark, {_BY_HAND}",
}
_ICEBERG = "an Iceberg table. Read it with cd.read_iceberg"


class Tree:
    """A cache of folders' listings. On S3, one deep listing answers for all that is below a folder."""

    def __init__(self) -> None:
        self.listed: dict[str, dict[str, FileInfo]] = {}
        self._fully_listed: set[str] = set()
        self._sorted: dict[str, list[str]] = {}
        self._statuses: dict[str, FileInfo | None] = {}

    def hold(self, folder: str, entries: Iterable[FileInfo]) -> None:
        """Takes these files for all that is below the folder."""
        held: dict[str, dict[str, FileInfo]] = {}
        for entry in entries:
            while entry.path != folder:  # Each folder on the way up is entered in its own parent.
                parent = entry.path.rpartition("/")[0] or "/"
                siblings = held.setdefault(parent, {})
                if entry.path in siblings:
                    break
                siblings[entry.path], entry = entry, FileInfo(parent, is_folder=True)
        self.listed |= held
        self._fully_listed.add(folder)
        self._sorted.clear()

    def _is_held(self, path: str) -> bool:
        return bool(self._fully_listed) and not self._fully_listed.isdisjoint(names.upwards(path))

    def load(self, folder: str) -> None:
        if filesystem.is_remote(folder) and not self._is_held(folder):
            self.hold(folder, filesystem.files_below(folder))

    def look_ahead(self, path: str) -> None:
        """Sends together the first requests that finding the files at a remote path or glob would send in turn."""
        parts = path.split("/")
        fixed = _first_pattern(parts)
        top = "/".join(parts[:fixed])
        if not filesystem.is_remote(top) or self._is_held(top) or path in self._statuses:
            return

        def list_top() -> DeniedError | None:
            try:
                if top == path or parts[fixed] == "**":
                    self.load(top)
                else:
                    self.children(top)
            except DeniedError as refusal:
                return refusal
            return None

        def find_literal() -> FileInfo | None:
            return filesystem.stat_file(path) if top == path else filesystem.stat(path)

        refusal, literal = filesystem.both(path, list_top, find_literal)
        if refusal and not literal:  # A policy may allow reading a file, but no listing.
            raise refusal
        self._statuses[top] = FileInfo(top, is_folder=True) if self.listed.get(top) else None
        if literal or top != path:
            self._statuses[path] = literal

    def load_around(self, paths: Sequence[str]) -> None:
        """Lists the paths' common folder at once, before many are looked up, such as an asset's partitions."""
        if len(paths) > 1:
            start = re.split(r"[*?\[]", os.path.commonprefix(list(paths)))[0]  # noqa: RUF071
            self.load(start.rpartition("/")[0])

    def children(self, folder: str, pattern: str = "*") -> list[FileInfo]:
        """Returns those whose names match. A sensor asks for thousands of patterns, so most are ruled out by prefix."""
        first_literal, *other_literals = re.split(r"[*?]|\[.*", pattern)
        longest = max(other_literals, key=len, default="")
        if folder not in self.listed and not self._is_held(folder):
            self.listed[folder] = {entry.path: entry for entry in filesystem.children(folder)}
        held, start = self.listed.get(folder, {}), f"{folder.rstrip('/')}/{first_literal}"
        if folder not in self._sorted:
            self._sorted[folder] = sorted(held)
        paths = self._sorted[folder]
        paths = paths[bisect_left(paths, start) : bisect_left(paths, f"{start}\U0010ffff")]
        if pattern == "*":
            return [held[path] for path in paths]
        return [held[path] for path in paths if longest in path and fnmatch.fnmatchcase(held[path].name, pattern)]

    def stat(self, path: str) -> FileInfo | None:
        if path in self._statuses:
            return self._statuses[path]
        if not self._is_held(path):
            return filesystem.stat(path)
        if self.listed.get(path):
            return FileInfo(path, is_folder=True)
        return self.listed.get(path.rpartition("/")[0], {}).get(path)


def _first_pattern(parts: Sequence[str]) -> int:
    return next((index for index, name in enumerate(parts) if glob.has_magic(name)), len(parts))


def fixed_part(path: str, tree: Tree) -> tuple[str, list[str]]:
    """Returns the start of the path that has no wildcard, and the patterns after it."""
    parts = path.split("/")
    fixed = _first_pattern(parts)
    tree.look_ahead(path)
    if fixed < len(parts) and tree.stat(path):  # It is a plain name, such as `data[1].csv`.
        return path, []
    return "/".join(parts[:fixed]) or "/", parts[fixed:]


def find_files(path: str, tree: Tree) -> list[tuple[FileInfo, str]]:
    """Returns each file in natural order, with its path below the fixed part."""
    folder, patterns = fixed_part(path, tree)
    top = tree.stat(folder)
    if top is None or (patterns and not top.is_folder):
        return []
    if not top.is_folder:
        return [(top, top.name)]
    by_name = {relative: entry for entry, relative in _matches_below(tree, folder, patterns, "")}
    return [(by_name[relative], relative) for relative in sorted(by_name, key=_natural_order)]


def _natural_order(name: str) -> list[Any]:
    parts = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def _is_data(name: str) -> bool:
    """False for a half-written file, a backup, and a marker or checksum that a program leaves beside its data."""
    name = name.lower()
    if name.startswith("readme") or name in _MARKERS or ".inprogress." in name:
        return False
    if name.endswith(".parquet") and name.count(".") == 1:  # The usual name needs no further test.
        return True
    return not (name.endswith(_NO_DATA_SUFFIXES) or _TEMPORARY.search(name) or _BACKUP.search(name))


def _is_data_folder(name: str) -> bool:
    """Safari keeps an unfinished download in a folder. One named for a column's value holds data, whatever that is."""
    return "=" in name or not name.lower().endswith((".download", ".bak"))


def _matches_below(tree: Tree, folder: str, patterns: Sequence[str], prefix: str) -> Iterator[tuple[FileInfo, str]]:
    """Yields the files that match, each with its relative path. Without patterns, all data files at any depth do."""
    if not patterns or patterns[0] == "**":
        tree.load(folder)
    if patterns and patterns[0] == "**":
        yield from _matches_below(tree, folder, patterns[1:], prefix)
    has_pattern = bool(patterns) and patterns[0] != "**"
    rest = patterns[1:] if has_pattern else patterns
    is_asked_for = has_pattern and not patterns[0].endswith(("*", "?", "]"))  # By its suffix or its whole name.
    for entry in tree.children(folder, patterns[0] if has_pattern else "*"):
        name = entry.name
        is_hidden = name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
        if is_hidden and not (has_pattern and patterns[0][0] == name[0]):
            continue
        if entry.is_folder:
            if is_asked_for or _is_data_folder(name):
                yield from _matches_below(tree, entry.path, rest, f"{prefix}{name}/")
        elif not rest and (is_asked_for or _is_data(name)):
            yield entry, prefix + name


def refuse_tables(folders: Iterable[str], tree: Tree) -> None:
    """A table with a log keeps deleted and uncommitted rows in its folder, so its files are not its rows."""
    candidates: list[str] = []
    for folder in folders:
        for path in names.outputs_holding(folder):
            candidates += (path, path.removesuffix("/data"))  # Iceberg keeps its files in that folder.
    for folder in dict.fromkeys(candidates):
        if kind := _table_kind(folder, tree):
            raise CascadeError(f"{folder} is {kind}: only its log says which files are current")


def _table_kind(folder: str, tree: Tree) -> str | None:
    paths = [f"{folder}/{name}" for name in ("metadata", *_TABLES)]
    present: Collection[str] | None = tree.listed.get(folder)
    if present is None:
        present = list(compress(paths, filesystem.for_each(folder, filesystem.is_visible_folder, paths)))

    if paths[0] in present and any(".metadata.json" in entry.name for entry in tree.children(f"{folder}/metadata")):
        return _ICEBERG
    return next((kind for name, kind in _TABLES.items() if f"{folder}/{name}" in present), None)
