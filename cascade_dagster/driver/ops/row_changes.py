"""Counts the rows that a commit of files has added and removed. A file that is written again mostly holds old rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.shared_rows import count_unmatched_rows, rows_of
from cascade_dagster.connectors.sinks import ChangedFiles, RowChanges, Sink
from cascade_dagster.driver.ops.incremental_run import Done

_MAX_ROWS_OF_WHOLE_RUN = 500_000  # Old and new together. Comparing more would slow a run that has saved nothing.


@dataclass(frozen=True)
class ChangeCounter:
    max_compared_rows: float = math.inf
    rows_added: int | None = None
    """Set if the run has counted them already, against the last run's result."""
    expected_removed_rows: int = 0
    """The rows in the files that the run replaces. If the commit removes others, the table was not that result."""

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
        max_rows, files = math.inf if is_partial else _MAX_ROWS_OF_WHOLE_RUN, step.point.target.stored_files
        if files is None or done.outcome.rows_added is None:
            return cls(max_rows)
        kept = set(map(files.identity, done.outcome.result.records))
        replaced = (record for record in step.previous.records if files.identity(record) not in kept)
        return cls(max_rows, done.outcome.rows_added, int(sum(files.size(record).rows for record in replaced)))

    def count(self, files: ChangedFiles) -> RowChanges | None:
        added = self._count_added(files)
        if added is None:
            return None
        return RowChanges(rows_added=added, rows_removed=added + files.removed_rows - files.added_rows)

    def _count_added(self, files: ChangedFiles) -> int | None:
        total_rows = files.added_rows + files.removed_rows
        if not (files.added_rows and files.removed_rows):
            return files.added_rows
        if self.rows_added is not None and files.removed_rows == self.expected_removed_rows:
            return self.rows_added
        if total_rows > self.max_compared_rows:
            return None
        try:
            removed, added = files.open_removed(), files.open_added()
            if not removed.schema.keys() <= added.schema.keys():  # Rows are compared in the new columns.
                return None
            return count_unmatched_rows(rows_of(removed, added.schema), rows_of(added, added.schema), total_rows)[0]
        except (OSError, CascadeError):  # The commit stands, even if the files that it replaced cannot be read.
            return None
