"""The driver's part in remembered calls: each stage's entry in the store, from its pin to the folding of its files."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.incremental.call_identities import CallIdentity
from cascade_dagster.store import calls
from cascade_dagster.store.calls import CallTable
from cascade_dagster.store.entries import Entry, EntryKind, Store


class RememberedCalls:
    """Of one op in one run. Its entries stay pinned for the `holder` until `pins` is closed.

    A branch also reads the calls of its `parent`, without a pin. A file that goes meanwhile only costs its calls.
    """

    def __init__(
        self,
        store: Store,
        op: str,
        holder: str,
        pins: ExitStack,
        *,
        refresh: bool,
        only_counts: bool,
        parent: Store | None,
    ) -> None:
        self._store = store
        self._parent = parent
        self._op = op
        self._holder = holder
        self._pins = pins
        self._refresh = refresh
        self._only_counts = only_counts
        self._started_ns: dict[Entry, int] = {}
        self._tables: dict[str, tuple[Entry, CallTable]] = {}

    def tables(self, identities: Mapping[str, CallIdentity]) -> dict[str, CallTable]:
        """Returns a table of the calls that are stored now, for each of the functions' keys."""
        self._tables = {function: self._open(identity) for function, identity in identities.items()}
        return {function: table for function, (_, table) in self._tables.items()}

    def _open(self, identity: CallIdentity) -> tuple[Entry, CallTable]:
        entry = self._store.entry(EntryKind.CALLS, identity.key)
        if entry not in self._started_ns and not self._only_counts:
            self._pins.enter_context(entry.pinned(self._holder))
            self._pins.callback(self._fold, entry)
        files = calls.files_of_calls(entry.listing())
        # This run's results must count as the newest, even if another machine's clock is ahead.
        after_newest = calls.started_ns(files[0]) + 1 if files else 0
        started_ns = self._started_ns.setdefault(entry, max(time.time_ns(), after_newest))
        if self._parent:  # These come last, so that the results of the branch count before them.
            files += calls.files_of_calls(self._parent.entry(EntryKind.CALLS, identity.key).listing())
        readable = [file for file in files if not self._refresh or calls.started_ns(file) == started_ns]
        return entry, CallTable(
            folder=entry.folder,
            files=tuple((file.path, file.size) for file in readable),
            op=self._op,
            started_ns=started_ns,
            key_sets=identity.key_sets,
            must_store_all=len(readable) < len(files),
            only_counts=self._only_counts,
        )

    def _fold(self, entry: Entry) -> None:
        with suppress(OSError, CascadeError):  # The small files serve as well, and the next run folds them.
            calls.fold(entry, self._holder, f"{self._store.scratch}/{self._holder}")

    def note_success(self, partly_reused: Collection[str]) -> None:
        """`partly_reused` has the keys of the functions some of whose rows did not reach them in this run."""
        incomplete = {entry for function, (entry, _) in self._tables.items() if function in partly_reused}
        for entry, table in dict(self._tables.values()).items():
            with suppress(OSError, CascadeError):  # Without the note, a vacuum only keeps more.
                calls.note_success(entry, table, looked_up_all_rows=entry not in incomplete)
