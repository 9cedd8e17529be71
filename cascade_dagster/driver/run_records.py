"""Records a run while it commits, so that `resume=True` can take the place of one that committed only a part."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.databases.ledger import NOTES_SUFFIX
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.logical.identity import describe

_RECORD = "run.json"
_FOLLOWED = "followed"
_LEASE_SECONDS = 3 * leases.RENEWAL_SECONDS


class _RecordedRun(msgspec.Struct, frozen=True):
    writer: Writer
    params: str
    tables: tuple[str, ...]


@dataclass
class RunRecord:
    """A file that is written before a run's first commit, and removed as the run's very last act.

    Its folder also holds a lease and the notes of database sinks, and is left for the next run to remove.

    `flow_digest` covers the flow's name and the partition key. `tables` are the paths or names that the run writes.
    """

    parent: str
    flow_digest: str
    params: Mapping[str, Any]
    tables: Collection[str]
    writer: Writer
    _is_resumed: bool = False
    _is_written: bool = False
    _marking: Future[None] | None = None
    _lease: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self.folder = leases.path_for(self.parent, f"{self.flow_digest}-{uuid.uuid4().hex[:16]}")

    @cached_property
    def _params_digest(self) -> str:
        return describe(sorted(self.params.items()))

    def start_anew(self) -> None:
        """Marks the failed runs that this one follows. Should it fail too, `resume=True` will mean this run.

        In an object store the run goes on meanwhile, and calls `wait_until_started` before it commits.
        """
        if filesystem.is_remote(self.parent):
            self._marking = self._lease.enter_context(ThreadPoolExecutor(1)).submit(self._mark_followed)
        else:
            self._mark_followed()

    def wait_until_started(self) -> None:
        if self._marking:
            self._marking.result()

    def _mark_followed(self) -> None:
        for folder in self._repeated_runs():
            with suppress(FileNotFoundError):  # That run was still alive, and has finished.
                filesystem.write_bytes(f"{folder}/{_FOLLOWED}", b"")

    def resume(self) -> None:
        """Makes `writer` a further attempt of the flow's last run that did not finish its commits, if there is one."""
        if self.writer.is_retry:  # Dagster has said already which run this repeats.
            return
        unfinished = self._unfinished()
        if not unfinished:
            return
        with_same_params = [(folder, run) for folder, run in unfinished if run.params == self._params_digest]
        folder, run = (with_same_params or unfinished)[0]
        if leases.is_in_use(folder, _LEASE_SECONDS):
            raise CascadeError("another run of this flow is committing, or has only just died; resume in a minute")
        if self.writer.attempt or run.writer.attempt:
            raise CascadeError(
                "a Dagster run of this flow may have committed some of its outputs, and only a retry or re-execution "
                "of that run can take its place; to write beside it, run without resume=True"
            )
        if not with_same_params:
            raise CascadeError(
                "the failed run of this flow had other parameters, and may have committed some of its outputs; resume "
                "it with the same ones, or run without resume=True to write beside it"
            )
        if filesystem.stat_file(f"{folder}/{_FOLLOWED}"):
            raise CascadeError(
                "the flow's last run committed nothing, but one before it may have committed some of its outputs, and "
                "with other rows; look at them, and run without resume=True to write beside that"
            )
        self.folder, self._is_resumed, self._is_written = folder, True, True
        self.writer = msgspec.structs.replace(run.writer, attempt=uuid.uuid4().hex)
        self._take_lease()

    def write(self) -> None:
        """Call this before the first commit of a run that must not be applied twice."""
        if self._is_written:
            return
        filesystem.make_folder(self.parent)
        with suppress(OSError, CascadeError):
            self._remove_finished_folders()
        self._take_lease()
        self._is_written = True
        run = _RecordedRun(self.writer, self._params_digest, tuple(self.tables))
        filesystem.replace_bytes(f"{self.folder}/{_RECORD}", msgspec.json.encode(run))

    def withdraw(self) -> None:
        """Removes the record after the first commit has failed, since that leaves a later run nothing to repeat."""
        with suppress(OSError, CascadeError):
            has_notes = any(entry.name.endswith(NOTES_SUFFIX) for entry in filesystem.children(self.folder))
            if self._is_written and not (self._is_resumed or has_notes):
                filesystem.remove(f"{self.folder}/{_RECORD}")

    @contextmanager
    def until_success(self) -> Iterator[None]:
        """A run that succeeds also ends the failed ones that it has repeated."""
        with self._lease:
            yield
        if not self._is_written:
            return
        try:
            for folder in self._repeated_runs():
                if not leases.is_in_use(folder, _LEASE_SECONDS):
                    filesystem.remove(f"{folder}/{_RECORD}")
            filesystem.remove(f"{self.folder}/{_RECORD}")
        except (OSError, CascadeError) as error:
            raise CascadeError(
                f"every output is committed, but the run could not be marked as finished ({error}); resume it"
            ) from None

    def _take_lease(self) -> None:
        self._lease.callback(self._release_lease)
        self._lease.enter_context(leases.held(self.folder))

    def _release_lease(self) -> None:
        with suppress(OSError, CascadeError):  # It expires by itself.
            leases.release(self.folder)

    def _remove_finished_folders(self) -> None:
        for folder in (entry.path for entry in filesystem.children(self.parent) if entry.is_folder):
            # The lease is asked first, since a run takes that before it writes its record.
            if not leases.is_in_use(folder) and filesystem.stat_file(f"{folder}/{_RECORD}") is None:
                filesystem.remove_tree(folder)

    def _repeated_runs(self) -> list[str]:
        return [folder for folder, run in self._unfinished() if run.params == self._params_digest]

    def _unfinished(self) -> list[tuple[str, _RecordedRun]]:
        """Returns the folders and records of the flow's other runs that write one of these tables, newest first."""
        prefix = leases.path_for(self.parent, self.flow_digest)
        folders = (entry.path for entry in filesystem.children(self.parent) if entry.path.startswith(prefix))
        records = filter(
            None, (filesystem.stat_file(f"{folder}/{_RECORD}") for folder in folders if folder != self.folder)
        )
        unfinished = []
        for record in sorted(records, key=lambda record: -record.modified_ns):
            with suppress(FileNotFoundError):
                run = msgspec.json.decode(filesystem.read_bytes(record.path), type=_RecordedRun)
                if not set(run.tables).isdisjoint(self.tables):
                    unfinished.append((record.path.removesuffix(f"/{_RECORD}"), run))
        return unfinished
