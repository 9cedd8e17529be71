"""Turns finished files into an output's new version, whole or not at all, and removes superseded versions."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec

from cascade_dagster.errors import CascadeError
from cascade_dagster.storage import files, leases, pointers
from cascade_dagster.storage.manifests import DATA, MANIFEST, Manifest, StoredFile, read_manifest, write_manifest

_RETIRED = "retired"
_FILE_THREADS = 8


@dataclass(frozen=True)
class StagedFile:
    """A finished file of a winning task, and the partition folders that it belongs in."""

    path: str
    rows: int
    folder: str = ""
    bucket: int | None = None
    row_hash: int | None = None


@dataclass(frozen=True)
class Commit:
    """One run's write to one output. `layout` is the manifest without files; `writer` is the same for a retry."""

    path: str
    mode: str
    layout: Manifest
    partition_key: str | None
    writer: str

    def kept_from(self, version: str | None) -> Manifest:
        """The layout with the old files that stay. Raises if the output cannot take this write."""
        if version is None:
            pointers.check_unclaimed(self.path)
            return self.layout
        old = read_manifest(version)
        own = old.files_by_path(version)
        for entry in files.files_below(f"{version}/{DATA}"):
            if entry.path not in own and not entry.name.startswith("."):
                raise CascadeError(f"{self.path} holds {entry.name!r}, which the engine did not write; move it away")
        replaced = [file for file in old.files if self._replaces(file)]
        if self.mode == "keep" and any(file.written_by != self.writer for file in replaced):
            raise CascadeError(f"{self.path} is already written, and mode='keep' leaves it; remove it to write anew")
        kept = tuple(file for file in old.files if not self._replaces(file))
        if self.partition_key is not None and any(file.partition_key is None and file.rows for file in kept):
            raise CascadeError(f"{self.path} holds rows that belong to no partition; remove it, or choose another path")
        # An empty file matters only as the record that its partition was written.
        kept = tuple(file for file in kept if file.rows or file.partition_key is not None)
        if kept:
            self._check_fits(old)
        return msgspec.structs.replace(self.layout, files=kept, tokens=old.tokens if kept else {})

    def _replaces(self, file: StoredFile) -> bool:
        if self.partition_key is not None:
            return file.partition_key == self.partition_key
        return self.mode != "append" or file.written_by == self.writer

    def _check_fits(self, old: Manifest) -> None:
        for part in ("schema", "file_format", "format_options", "partition_by", "buckets"):
            if getattr(old, part) != getattr(self.layout, part):
                raise CascadeError(
                    f"the rows that stay in {self.path} have the {part.replace('_', ' ')} {getattr(old, part)}, and "
                    f"the new ones {getattr(self.layout, part)}; write to another path, or remove the old output"
                )

    def publish(self, staging: str, staged: Sequence[StagedFile], tokens: dict[int, str]) -> tuple[str, Manifest]:
        """Commit the files, and give the new version. A commit that loses a race is made again on top of the winner."""
        with ThreadPoolExecutor(_FILE_THREADS) as pool:
            list(pool.map(files.sync, (file.path for file in staged)))
            while True:
                previous = pointers.current_version(self.path)
                # The name ends with the staging folder's, whose lease protects it while it is being built.
                name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
                version = f"{os.path.dirname(staging)}/{name}.{os.path.basename(staging)}"
                try:
                    manifest = self._build(pool, version, *self._manifest(previous, name, staged, tokens))
                except (OSError, CascadeError):
                    if pointers.current_version(self.path) == previous:
                        raise
                    continue  # a rival has replaced the previous version, and may have removed it
                if pointers.swap(self.path, previous, version):
                    break
        if previous:
            with suppress(OSError):  # the commit stands, and a later clean-up would mark it
                files.write_bytes(f"{previous}/{_RETIRED}", b"")
        return version, manifest

    def _build(self, pool: ThreadPoolExecutor, version: str, manifest: Manifest, sources: list[str]) -> Manifest:
        write_manifest(version, manifest)  # first, so that it lists whatever a crash leaves
        paths = list(manifest.files_by_path(version))
        list(pool.map(files.duplicate, sources, paths))
        list(pool.map(files.sync, _folders_up_to(os.path.dirname(version), paths)))
        return manifest

    def _manifest(
        self, previous: str | None, name: str, staged: Sequence[StagedFile], tokens: dict[int, str]
    ) -> tuple[Manifest, list[str]]:
        base = self.kept_from(previous)
        if changed := [token for token in tokens if base.tokens.get(token, tokens[token]) != tokens[token]]:
            raise CascadeError(
                f"token {changed[0]} means {base.tokens[changed[0]]} in the rows that stay in {self.path}"
            )
        added = (
            StoredFile(
                file.folder + os.path.basename(file.path),
                file.rows,
                file.bucket,
                self.partition_key,
                self.writer,
                file.row_hash,
            )
            for file in staged
        )
        # A reader may list one version's names and open them in the next, and may skip those that have gone. So it
        # must find them all or none: names stay only when the commit just adds files to one folder.
        only_adds = previous and base.files and not base.partition_by and base.files == read_manifest(previous).files
        named = tuple(
            file if only_adds and index < len(base.files) else _renamed(file, f"part-{name}-{index:06d}")
            for index, file in enumerate((*base.files, *added))
        )
        sources = [*(f"{previous}/{DATA}/{file.path}" for file in base.files), *(file.path for file in staged)]
        return msgspec.structs.replace(base, files=named, tokens=base.tokens | tokens), sources


def _renamed(file: StoredFile, stem: str) -> StoredFile:
    return msgspec.structs.replace(file, path=str(PurePosixPath(file.path).with_stem(stem)))


def _folders_up_to(top: str, paths: Sequence[str]) -> set[str]:
    folders = {top}
    for path in paths:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


def remove_superseded(path: str, retention_seconds: float) -> None:
    """Remove the output's versions that stopped being current at least this long ago, and dead runs' files."""
    versions = pointers.versions_folder(path)
    leases.remove_abandoned(versions)
    current = pointers.current_version(path)
    for entry in files.children(versions):
        _, is_version, staging = entry.name.partition(".")
        if not is_version or entry.path == current:
            continue
        retired = files.stat(f"{entry.path}/{_RETIRED}")
        # In this order: once its writer is gone, a version that is not current never will be.
        if not retired and (leases.is_in_use(f"{versions}/{staging}") or pointers.current_version(path) == entry.path):
            continue
        if retention_seconds and not retired:
            files.write_bytes(f"{entry.path}/{_RETIRED}", b"")
        elif not retention_seconds or (retired and time.time() - retired.modified_ns / 1e9 >= retention_seconds):
            _remove_version(entry.path)


def _remove_version(version: str) -> None:
    """Only files that the engine wrote are deleted, so anything else keeps its folder."""
    try:
        listed = read_manifest(version).files
    except CascadeError:
        if any(files.files_below(f"{version}/{DATA}")):
            return
        listed = ()
    for file in listed:
        files.remove(f"{version}/{DATA}/{file.path}")
    links = [name for name in os.listdir(version) if name.startswith("link-")] if os.path.isdir(version) else []
    for name in (MANIFEST, _RETIRED, *links):
        files.remove(f"{version}/{name}")
    files.remove_empty_folders(version)
