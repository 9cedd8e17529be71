"""Commits what ops have staged: checks it, commits it in a safe order, recovers from an interruption, and tidies up.

`Engine.run` commits all the flow's ops together, and a Dagster step commits its one op.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cascade_dagster.common.concurrency import chore, overlapping_chores
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.sinks import Stored
from cascade_dagster.driver.ops.runs import OpRun, Staged
from cascade_dagster.logical.ops import Output

Report = TypeVar("Report")

_MAX_COUNTING_SECONDS = 3600


@dataclass(frozen=True)
class Commit:
    """An output or a trap to commit. A trap has no `output`."""

    name: str
    staged: Staged
    output: Output | None = None

    @property
    def rules_out_retries(self) -> bool:
        """Whether this changes a table that the flow reads, and whose old rows no further attempt could then read."""
        version_read = self.staged.transaction.version_read
        return version_read is not None and not version_read.hides_earlier_attempts


class CommitSequence:
    """The commits of some ops, in order. Each is atomic by itself, but the sequence is not.

    Traps go first, so that an output is never newer than the record of the rows that it lacks. The `outputs` follow in
    the given order. One that rules out retries moves to the end, unless it is among the `parents`, which are the names
    of the outputs that later ones must wait for.
    """

    def __init__(self, runs: Collection[OpRun], outputs: Sequence[Output], parents: Collection[str] = ()) -> None:
        self._runs = runs
        staged = {name: output for run in runs for name, output in run.outputs.items()}
        of_traps = [Commit(name, trap) for run in runs for name, trap in run.traps.items()]
        of_outputs = [Commit(output.name, staged[output.name], output) for output in outputs if not output.is_hand_off]
        of_outputs.sort(key=lambda commit: commit.rules_out_retries and commit.name not in parents)
        self.commits = [*of_traps, *of_outputs]
        self.may_have_committed = False
        """After a failure, False means for certain that nothing has changed."""

    def check(self) -> None:
        """Raises if a later commit would be refused, so that the first is not made in vain."""
        for commit in self.commits[1:]:
            commit.staged.check()

    def commit(
        self, report: Callable[[Commit, Stored], Report], retention_seconds: float, log: logging.Logger
    ) -> Iterator[Report]:
        """Makes each commit, and yields what `report` returns for it. After the last, it tidies up.

        Whatever is committed is reported, even if an error or an interruption arrives meanwhile. So `report` may be
        called a second time for a commit, if the first call was interrupted.
        """
        for commit in self.commits:
            try:
                reported = report(commit, self._make(commit))
            except BaseException:
                stored = self._recover(commit)
                if stored is not None:
                    yield report(commit, stored)
                raise
            yield reported
        with overlapping_chores():
            self._count_changed_rows(retention_seconds)
            self._tidy(retention_seconds, log)

    def _make(self, commit: Commit) -> Stored:
        self.may_have_committed = True
        return commit.staged.commit()

    def _recover(self, commit: Commit) -> Stored | None:
        """Returns the new version if an interrupted commit took effect, and None if it did not or nobody can tell."""
        with suppress(OSError, CascadeError):  # The error that interrupted the commit is the one to show.
            stored = commit.staged.outcome()
            self.may_have_committed = stored is not None or commit is not self.commits[0]
            return stored
        return None

    def _count_changed_rows(self, retention_seconds: float) -> None:
        """Counting reads the replaced files, so it overlaps the tidying only if that will leave them."""
        for commit in self.commits:
            count = partial(getattr, commit.staged, "row_changes")
            if _is_in_object_store(commit.staged) and retention_seconds >= _MAX_COUNTING_SECONDS:
                chore(count)
            else:
                count()

    def _tidy(self, retention_seconds: float, log: logging.Logger) -> None:
        all_staged = [staged for run in self._runs for staged in run.staged]
        identities = {old: new for staged in all_staged for old, new in staged.transaction.committed_identities.items()}
        for staged in filter(_is_in_object_store, all_staged):
            chore(partial(_remove_old_versions, staged, retention_seconds, log))
        for run in self._runs:
            with warning_on_error(log, "results could not be kept for the next run"):
                run.save_to_cache(identities)
        for staged in all_staged:
            if not _is_in_object_store(staged):
                _remove_old_versions(staged, retention_seconds, log)


def _is_in_object_store(staged: Staged) -> bool:
    return staged.rows is not None and filesystem.is_remote(staged.rows.path)


def _remove_old_versions(staged: Staged, retention_seconds: float, log: logging.Logger) -> None:
    with warning_on_error(log, f"old versions of {staged.origin.label} could not be removed"):
        staged.transaction.tidy(retention_seconds)


@contextmanager
def warning_on_error(log: logging.Logger, consequence: str) -> Iterator[None]:
    """Logs a storage error instead of raising it, since a failure to tidy up must not fail the run."""
    try:
        yield
    except (OSError, CascadeError) as error:
        log.warning(f"{consequence}: {error}")
