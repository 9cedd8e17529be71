"""What a flow's Dagster ops leave for each other, as manifests in the store.

    _cascade/hand_offs/ROOT_RUN/STEP/OP.RUN.manifest    the notes of one op
    _cascade/hand_offs/ROOT_RUN/STEP/...                the rows that ops hand over

`STEP` stands for the flow and the partition. Only the release that wrote a manifest can read it, so the name says
which run an unreadable one is from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import dagster as dg
import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.logical.identity import code_versions, describe
from cascade_dagster.orchestration.steps.attempts import is_executed, step_key_of
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.reports import OpReport
from cascade_dagster.store import manifests
from cascade_dagster.store.entries import Entry
from cascade_dagster.user_code.digests import digest


@dataclass
class Notes:
    """What one op, or several together, tell the others."""

    snapshots: dict[str, object] = field(default_factory=dict)
    """The versions of the sources that were read, by their keys in `Snapshots`."""
    outputs: dict[str, Version] = field(default_factory=dict)
    """The rows that were committed or handed over, by the output's name."""
    reports: dict[str, OpReport] = field(default_factory=dict)
    """What each op that handed over rows did, by its name. The assets that are made from those rows show it."""

    def update(self, other: Notes) -> None:
        self.snapshots |= other.snapshots
        self.outputs |= other.outputs
        self.reports |= other.reports

    def has_all_files(self) -> bool:
        versions = [value for value in (*self.snapshots.values(), *self.outputs.values()) if isinstance(value, Version)]
        paths = [file.path for version in versions for file in version.entries.values()]
        return all(filesystem.in_parallel(filesystem.stat, paths))


class _Manifest(NamedTuple):
    logic_digest: str | None
    notes: Notes


class _ManifestName(NamedTuple):
    op_name: str
    run_id: str


@dataclass(frozen=True)
class HandOffs:
    """One op's access to the notes of its flow and partition, for which `step` stands.

    A re-execution is a new run, which reads its sources anew, unless it goes on from rows that an op handed over. It
    may do that only if that op's code and the `params` are still the same.
    """

    context: dg.OpExecutionContext
    entry: Entry
    step: str
    flow: Flow
    op_name: str
    params: Mapping[str, object]

    @property
    def folder(self) -> str:
        return f"{self.entry.folder}/{self.step}"

    def read(self) -> Notes:
        """Returns the notes of the other ops together."""
        if len(self.flow.ops) == 1:
            return Notes()
        names = [name for name in self._list() if name.op_name != self.op_name]
        notes = self._of_earlier_runs([name for name in names if name.run_id != self.context.run_id])
        for name in names:
            if name.run_id == self.context.run_id:
                notes.update(self._of_this_run(name))
        return notes

    def write(self, notes: Notes) -> None:
        """Replaces this op's notes, and those that it left in earlier runs."""
        if len(self.flow.ops) == 1:
            return
        filesystem.make_folder(self.folder, private=True)
        outdated = [name for name in self._list() if name.op_name == self.op_name and name != self._name]
        filesystem.remove(*map(self._path, outdated))
        self.entry.write(self._within_entry(self._name), _Manifest(self._logic_digest(self.op_name), notes))

    def check_same_versions(self, snapshots: Mapping[str, object]) -> None:
        """Ops that started side by side may have read different versions of a source.

        Each calls this after it has written its notes, so at least one of them sees the other's.
        """
        of_others = self.read().snapshots if snapshots else {}
        for key, snapshot in snapshots.items():
            if key in of_others and not _are_equal(snapshot, of_others[key]):
                filesystem.remove(self._path(self._name))
                raise CascadeError(f"the {key} changed while two ops of this run were reading; run again")

    def _of_this_run(self, name: _ManifestName) -> Notes:
        manifest: _Manifest | None = self.entry.read(self._within_entry(name))
        if manifest is not None:
            return manifest.notes
        if filesystem.stat(self._path(name)) is None:  # That op has failed, and has taken its notes back.
            return Notes()
        # Without the notes, this op might read other versions of the sources than that one did.
        raise CascadeError(
            f"the op {name.op_name} of this run had another release of cascade_dagster, Python or their libraries, "
            "or what it handed over is damaged; run the whole flow again"
        )

    def _of_earlier_runs(self, names: list[_ManifestName]) -> Notes:
        """They serve together or not at all, or rows made from two versions of a source could meet."""
        notes = Notes()
        if not self._hands_over_rows:
            return notes
        for name in names:
            if is_executed(self.context.run, step_key_of(self.context, name.op_name)):
                continue
            manifest: _Manifest | None = self.entry.read(self._within_entry(name))
            if manifest is None:
                return Notes()
            if manifest.logic_digest == self._logic_digest(name.op_name):
                notes.update(manifest.notes)
        return notes if notes.has_all_files() else Notes()

    @property
    def _hands_over_rows(self) -> bool:
        return any(output.is_hand_off for op in self.flow.ops for output in op.outputs)

    def _logic_digest(self, op_name: str) -> str | None:
        """Returns None where no later run could go on from the op, which spares describing its functions."""
        roots = [output.node for op in self.flow.ops if op.name == op_name for output in op.outputs]
        if not (roots and self._hands_over_rows):
            return None
        versions = code_versions(roots)
        return digest(describe(self.params), *(versions[root] for root in roots))

    @property
    def _name(self) -> _ManifestName:
        return _ManifestName(self.op_name, self.context.run_id)

    def _within_entry(self, name: _ManifestName) -> str:
        return f"{self.step}/{name.op_name}.{name.run_id}"

    def _path(self, name: _ManifestName) -> str:
        return self.entry.manifest_path(self._within_entry(name))

    def _list(self) -> list[_ManifestName]:
        names = []
        for file in filesystem.children(self.folder):
            if file.name.endswith(manifests.SUFFIX):
                op_name, _, run_id = file.name.removesuffix(manifests.SUFFIX).partition(".")
                names.append(_ManifestName(op_name, run_id))
        return names


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, pl.DataFrame):
        return isinstance(second, pl.DataFrame) and first.equals(second)
    return bool(first == second)
