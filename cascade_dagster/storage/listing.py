"""Finds the files that a path names: a file, a folder or a glob. Each stored output on the way is resolved once."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence

from cascade_dagster.storage import files, pointers
from cascade_dagster.storage.files import Entry
from cascade_dagster.storage.manifests import DATA, version_holding

_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload", ".crc", ".md", "~")


def find_files(path: str) -> list[tuple[Entry, str]]:
    """Each file in natural order, with its path below the part of `path` that has no wildcard."""
    names = path.split("/")
    fixed = next((index for index, name in enumerate(names) if glob.has_magic(name)), len(names))
    if fixed < len(names) and files.stat(path):  # a name such as `data[1].csv`
        fixed = len(names)
    folder = "/".join(names[:fixed]) or "/"
    top = files.stat(folder) or files.stat(resolved(folder))
    if top is None or (fixed < len(names) and not top.is_folder):
        return []
    if not top.is_folder:
        return [(top if files.is_remote(path) else files.stat(os.path.realpath(path)) or top, top.name)]
    found = {relative: entry for entry, relative in _below(top.path, names[fixed:], "")}
    return [(found[relative], relative) for relative in sorted(found, key=_natural)]


def resolved(path: str) -> str:
    """A path inside an output as one inside its current version."""
    if not files.is_remote(path):
        return os.path.realpath(path)
    names = path.split("/")
    for depth in range(len(names) - 1, 3, -1) if not version_holding(f"{path}/") else ():
        if version := pointers.current_version("/".join(names[:depth])):
            return "/".join((version, DATA, *names[depth:]))
    return path


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


def _contents(folder: str) -> tuple[str, list[Entry]]:
    if not files.is_remote(folder):
        folder = os.path.realpath(folder)
    entries = files.children(folder)
    if any(entry.name == pointers.REMOTE_POINTER for entry in entries) and files.is_remote(folder):
        return _contents(f"{pointers.current_version(folder)}/{DATA}")
    return folder, entries


def _below(folder: str, patterns: Sequence[str], prefix: str) -> Iterator[tuple[Entry, str]]:
    """Without patterns, every data file at any depth."""
    folder, entries = _contents(folder)
    if patterns and patterns[0] == "**":
        yield from _below(folder, patterns[1:], prefix)
    for entry in entries:
        name = entry.name
        named = bool(patterns) and patterns[0] != "**"
        if named and not fnmatch.fnmatchcase(name, patterns[0]):
            continue
        is_hidden = name.startswith(".") or (name.startswith("_") and "=" not in name) or name.startswith("~$")
        if is_hidden and not (named and patterns[0][0] == name[0]):
            continue
        rest = patterns[1:] if named else patterns
        if entry.is_folder:
            yield from _below(entry.path, rest, f"{prefix}{name}/")
        elif not rest and (named or not (name.endswith(_UNFINISHED) or name.upper().startswith("README"))):
            yield entry, prefix + name
