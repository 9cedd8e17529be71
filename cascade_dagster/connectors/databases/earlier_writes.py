"""Gathers, for the write policy, the earlier writes whose rows a database table holds, and records the new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import msgspec

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.databases import ledger, partitions
from cascade_dagster.connectors.databases.ledger import Entry, FileLedger, TableLedger
from cascade_dagster.connectors.databases.statements import Writing
from cascade_dagster.connectors.sinks import Destination
from cascade_dagster.connectors.write_policy import UNKNOWN_SINK, Decision, EarlierWrite, NewWrite


@dataclass(frozen=True)
class EarlierWrites:
    """`content` gives a checksum of the new rows, and `are_stored` says whether the table has every one of them."""

    writing: Writing
    columns: Sequence[str]
    """The table's, before the write. It has none if it does not exist."""
    partition_by: str | None
    to: Destination
    new: NewWrite
    reads_table: bool
    content: Callable[[], str]
    are_stored: Callable[[], bool]

    @property
    def _table_ledger(self) -> TableLedger:
        return TableLedger(self.writing.database, self.writing.table)

    @property
    def _appended_key(self) -> str | None:
        """The partition key of an append, which any later run may repeat. Other writes concern only their retries."""
        return self.new.partition_key if self.new.mode == "append" else None

    @property
    def _prefix(self) -> str:
        key = self._appended_key
        return ledger.id_of_run(self.new.writer) if key is None else ledger.partition_prefix(key)

    @property
    def _ledger(self) -> TableLedger | FileLedger | None:
        """None for a write that is harmless to repeat, or that nothing can repeat."""
        if self._appended_key is not None:
            return self._table_ledger
        if self.new.mode not in ("append", "keep") and not self.reads_table:
            return None
        if self.to.run_record:
            return FileLedger(self.writing.database, self.writing.table, self.to.run_record)
        return self._table_ledger if self.new.writer.attempt else None

    @cached_property
    def _rows_present(self) -> int:
        """In the partition, if a column tells which those are, and otherwise in the table."""
        if self.to.partition and self._partition_column:
            return self.writing.count_in(self.to.partition, self.partition_by)
        return self.writing.count()

    @property
    def _partition_column(self) -> str | None:
        return partitions.column_of(self.partition_by, self.columns) if self.to.partition else None

    @cached_property
    def _entries(self) -> list[Entry]:
        if not self.columns:
            return []
        entries = [self._completed(entry) for entry in self._ledger.entries(self._prefix)] if self._ledger else []
        if self.new.mode != "append":
            return entries
        if any(entry.rows for entry in entries):
            return entries if self._rows_present else []
        if not entries and self._partition_column == partitions.COLUMN and self._rows_present:
            return [Entry(self._prefix, self._rows_present, sink=UNKNOWN_SINK)]  # written in another mode
        return entries

    def _completed(self, entry: Entry) -> Entry:
        """An entry of an earlier release has no names, but its id shows whether it is of a known sink or run."""
        if entry.sink not in ("", UNKNOWN_SINK):
            return entry
        if (key := self._appended_key) is None:
            return msgspec.structs.replace(entry, writer=msgspec.structs.replace(self.new.writer, attempt=""))
        known = (*self.new.own_names, *self.new.other_sinks.beside)
        sink = next((name for name in known if ledger.id_in_partition(key, name) == entry.id), UNKNOWN_SINK)
        return msgspec.structs.replace(entry, sink=sink)

    @cached_property
    def _are_separable(self) -> bool:
        """Rows can be deleted only by their partition, so all of that must be what the new write replaces."""
        entries, new = self._entries, self.new
        if self._appended_key is None or not self._partition_column or not any(entry.rows for entry in entries):
            return False
        if not all(entry.sink in new.own_names and entry.writer != new.writer for entry in entries):
            return False
        if len(entries) > 1 and any(new.writer.repeats(entry.writer) for entry in entries):
            return False
        return self._rows_present == sum(entry.rows for entry in entries) and not self.writing.dependants()

    def _count_shared_rows(self, entry: Entry) -> int:
        """All of them or none, since only a checksum of the earlier rows is known."""
        if entry.rows != self.new.rows:
            return 0
        is_repeated = entry.sink in self.new.own_names or self.new.writer.repeats(entry.writer)
        if self.new.mode == "append" and is_repeated and not self._are_separable:
            # They would stay in place of the new ones, so nobody may have deleted any.
            is_same = entry.content in ("", self.content()) and self.are_stored()
        else:
            is_same = entry.content == self.content()
        return entry.rows if is_same else 0

    @cached_property
    def _entry_of(self) -> dict[EarlierWrite, Entry]:
        return {
            EarlierWrite(
                writer=entry.writer,
                sink=entry.sink,
                logic=entry.logic,
                partition_key=self.new.partition_key,
                rows=entry.rows,
                count_shared_rows=partial(self._count_shared_rows, entry),
                is_separable=self._are_separable,
                is_in_doubt=entry.is_in_doubt,
            ): entry
            for entry in self._entries
        }

    def writes(self) -> list[EarlierWrite]:
        writes = list(self._entry_of)
        if self.new.mode == "keep" and self.columns:
            is_empty_table = not writes and self.to.partition is None
            if is_empty_table or self._rows_present > sum(entry.rows for entry in self._entries):
                writes.append(EarlierWrite(partition_key=self.new.partition_key))
        return writes

    def recording(self, decision: Decision) -> AbstractContextManager[None]:
        """For the block that commits the new write."""
        key = self.new.partition_key
        if not self.columns:
            self._table_ledger.forget("")  # what it says is of a table that has been dropped
        # Only a later append needs this entry, so a role that may not make the ledger can do without.
        if key is not None and self._appended_key is None and self._table_ledger.is_available:
            self._table_ledger.record(ledger.partition_prefix(key), [self._new_entry(key)])
        if self._ledger is None:
            return nullcontext()
        gone = {*decision.replaced, decision.stored_by}
        staying = [entry for write, entry in self._entry_of.items() if write not in gone]
        return self._ledger.recording(self._prefix, [*staying, self._new_entry(self._appended_key)])

    def _new_entry(self, key: str | None) -> Entry:
        new = self.new
        id = ledger.id_of_run(new.writer) if key is None else ledger.id_in_partition(key, new.sink)
        return Entry(id, new.rows or 0, new.writer, new.sink, new.logic, self.content())
