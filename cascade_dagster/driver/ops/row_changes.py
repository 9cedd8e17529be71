"""Counts the rows that a commit of files has added and removed. A file that is written again mostly holds old rows."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.shared_rows import BATCH_BYTES, count_unmatched_rows, rows_of
from cascade_dagster.connectors.sinks import ChangedFiles, RowChanges, Sink
from cascade_dagster.driver.ops.reuse.incremental_run import Done

_MAX_ROWS_OF_WHOLE_RUN = 500_000  # Old and new together. Comparing more would slow a run that has saved nothing.


@dataclass(frozen=True)
class ChangeCounter:
    max_compared_rows: float = math.inf
    known: RowChanges | None = None
    """The difference from the last run's result, if this run can tell it without reading the files."""

    @classmethod
    def of(cls, sink: Sink, done: Done | None) -> ChangeCounter | None:
        """Returns None unless the write appends, or replaces what the last run of the op wrote."""
        if sink.mode == "append":
            return cls()
        if done is None:
            return None
        step = done.step
        if step.previous is None:
            return None
        has_input_by_key = any(available.delta for available in step.inputs.values())
        is_partial = bool(step.reused.fragments or step.fragments_by_key or has_input_by_key) and not done.why_whole
        return cls(math.inf if is_partial else _MAX_ROWS_OF_WHOLE_RUN, _known_changes(done))

    def count(self, files: ChangedFiles) -> RowChanges | None:
        added = self._count_added(files)
        if added is None:
            return None
        return RowChanges(rows_added=added, rows_removed=added + files.removed_rows - files.added_rows)

    def _count_added(self, files: ChangedFiles) -> int | None:
        total_rows = files.added_rows + files.removed_rows
        if not (files.added_rows and files.removed_rows):
            return files.added_rows
        # If the numbers do not add up, the table was not as the last run left it.
        if self.known and self.known.rows_added - self.known.rows_removed == files.added_rows - files.removed_rows:
            return self.known.rows_added
        if total_rows > self.max_compared_rows:
            return None
        try:
            removed, added = files.open_removed(), files.open_added()
            if not removed.schema.keys() <= added.schema.keys():  # Rows are compared in the new columns.
                return None
            return count_unmatched_rows(rows_of(removed, added.schema), rows_of(added, added.schema), total_rows)[0]
        except (OSError, CascadeError):  # The commit stands, even if the files that it replaced cannot be read.
            return None


def _known_changes(done: Done) -> RowChanges | None:
    """Returns what an update by key has found, of the output itself or of the cached result that it copies."""
    step, previous = done.step, done.step.previous
    assert previous is not None
    if not previous.fragments or previous.missing_files or previous.logic_digest != step.reused.logic_digest:
        return None
    added, files = done.outcome.rows_added, step.point.target.stored_files
    if files and added is not None:
        before = sum(files.size(record).rows for record in previous.records)
        after = sum(files.size(record).rows for record in done.outcome.result.records)
        return RowChanges(rows_added=added, rows_removed=int(added + before - after))
    copied = step.inputs.get(step.point.root)
    if copied and copied.delta and copied.delta.before == set(step.files_before(step.point.root)):
        old, new = copied.delta.removed, copied.delta.added
        with suppress(OSError, CascadeError):
            total_rows = old.size.rows + new.size.rows
            return RowChanges(*count_unmatched_rows(old.read(BATCH_BYTES), new.read(BATCH_BYTES), total_rows))
    return None
