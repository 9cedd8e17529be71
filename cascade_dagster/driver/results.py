"""What `Engine.run` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.files.datasets import open_versions, read_whole
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import RowChanges, Stored
from cascade_dagster.driver.snapshots import read_source
from cascade_dagster.driver.storage import Storage
from cascade_dagster.reporting.advice import Advice
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.reporting.metrics import Metrics


@dataclass(frozen=True)
class Result:
    """What a run stored and measured. Its tables are those that the run wrote, even if another run replaces them.

    A database keeps no versions, so its table is read as it is now.
    """

    metrics: Metrics
    plan: Plan
    outputs: Mapping[str, Stored]
    changes: Mapping[str, RowChanges]
    """The `rows_added`, `rows_updated` and `rows_removed` of each output that was merged, appended to or updated."""
    _traps: Mapping[str, Stored]
    _storage: Storage

    @property
    def advice(self) -> list[Advice]:
        """What the flow's author could change."""
        return self.plan.advice

    def table(self, name: str) -> pa.Table:
        """A sink's or checkpoint's rows, in memory."""
        return self._read(_named(self.outputs, "output", name))

    def trap(self, name: str) -> pa.Table:
        """A trap's rows, with `trap_stage` and `trap_error`."""
        return self._read(_named(self._traps, "trap", name))

    def _read(self, stored: Stored) -> pa.Table:
        if isinstance(stored, Version):
            return read_whole(open_versions([stored])).to_arrow()
        return read_source(stored.source, self._storage.store.scratch).to_arrow()

    def path(self, name: str) -> str:
        """An output's or a trap's own path, which shows its current version."""
        return _named({**self._traps, **self.outputs}, "output", name).path


def _named(written: Mapping[str, Stored], kind: str, name: str) -> Stored:
    if name not in written:
        raise CascadeError(f"the run has no {kind} {name!r}; it has {list(written)}")
    return written[name]
