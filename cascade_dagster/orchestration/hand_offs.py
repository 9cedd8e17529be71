"""What a flow's Dagster ops leave for each other: which versions they read and wrote, and unoptimised stages' rows."""

from __future__ import annotations

import pickle
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dagster as dg
import polars as pl

from cascade_dagster.driver.store import Store
from cascade_dagster.errors import CascadeError
from cascade_dagster.logical.fingerprints import code_versions, describe, digest
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.storage import files

UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")]
_SUFFIX = ".notes-2"  # the number is the format's
_LONGEST_RUN_SECONDS = 3 * 24 * 3600  # of a run that this instance does not know


@dataclass(frozen=True)
class Notes:
    """One file for each op that has succeeded, in a folder for the flow and partition within the first run's.

    A re-execution is a new run, which reads its sources anew, unless it goes on from rows that an op handed over. It
    may only if that op's code and the `params` are still the same.
    """

    context: dg.OpExecutionContext
    flow: Flow
    op: str
    folder: str
    params: Mapping[str, Any]

    @property
    def _hands_over_rows(self) -> bool:
        return any(output.is_hand_off for op in self.flow.ops for output in op.outputs)

    def _logic(self, name: str) -> str | None:
        """None where no later run could go on from the op, which spares describing its functions."""
        roots = [output.node for op in self.flow.ops if op.name == name for output in op.outputs]
        if not (roots and self._hands_over_rows):
            return None
        versions = code_versions(roots)
        return digest(describe(self.params), *(versions[root] for root in roots))

    def of_other_ops(self) -> dict[str, Any]:
        run, found = self.context.run, dict[str, Any]()
        for entry in files.children(self.folder) if len(self.flow.ops) > 1 else ():
            op = entry.name.removesuffix(_SUFFIX)
            if op in (entry.name, self.op):
                continue
            with suppress(FileNotFoundError):
                run_id, step, logic, notes = pickle.loads(files.read_bytes(entry.path))
                runs_again = run.step_keys_to_execute is None or step in run.step_keys_to_execute
                if run_id == run.run_id or (self._hands_over_rows and not runs_again and logic == self._logic(op)):
                    found |= notes
        return found

    def leave(self, notes: Mapping[str, Any], read: Collection[str] = ()) -> None:
        """Ops that started side by side may have `read` different versions. Each looks after it has left its own."""
        if len(self.flow.ops) == 1:
            return
        path, step = f"{self.folder}/{self.op}{_SUFFIX}", str(self.context.op_handle)
        files.make_folder(self.folder, private=True)
        files.replace_bytes(path, pickle.dumps((self.context.run_id, step, self._logic(self.op), dict(notes))))
        others = self.of_other_ops() if read else {}
        for key in (key for key in read if key in notes and key in others and not _same(notes[key], others[key])):
            files.remove(path)
            raise CascadeError(f"the {key} changed while two ops of this run were reading; run again")


def _same(a: Any, b: Any) -> bool:
    return isinstance(b, pl.DataFrame) and a.equals(b) if isinstance(a, pl.DataFrame) else bool(a == b)


def clear_finished(store: Store, instance: dg.DagsterInstance, retention_seconds: float) -> None:
    """The folders of runs that have ended, and that nobody has resumed within the retention."""
    for folder in files.children(store.hand_offs):
        first = instance.get_run_by_id(folder.name)
        resumed = dg.RunsFilter(statuses=UNFINISHED, tags={"dagster/root_run_id": folder.name})
        if (first and not first.is_finished) or instance.get_run_ids(resumed, limit=1):
            continue
        seconds = retention_seconds if first else max(retention_seconds, _LONGEST_RUN_SECONDS)
        times = [folder.modified_ns, *(entry.modified_ns for entry in files.files_below(folder.path))]
        if not seconds or max(times) <= time.time_ns() - seconds * 1e9:
            files.remove_tree(folder.path)
