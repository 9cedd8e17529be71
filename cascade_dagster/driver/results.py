"""What `Engine.run` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.files.datasets import open_versions, read_whole
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import RowChanges, Stored
from cascade_dagster.driver.snapshots import read_source
from cascade_dagster.driver.storage import Storage
from cascade_dagster.logical.nodes import Expect
from cascade_dagster.reporting.advice import Advice
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.reporting.metrics import Metrics

if TYPE_CHECKING:

    class ArrowTable(pa.Table):  # type: ignore[misc]
        """A `pyarrow.Table`. That library ships no types, so a type checker would know nothing of it."""

        num_rows: int
        num_columns: int
        column_names: list[str]

        def to_pylist(self) -> list[dict[str, Any]]: ...

        def to_pydict(self) -> dict[str, list[Any]]: ...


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

    @property
    def checks(self) -> dict[str, int]:
        """The rows that failed each `expect` that ran, by its name. Those that share a name are added up."""
        failed: dict[str, int] = {}
        for node in self.plan.flow.nodes:
            if isinstance(node, Expect) and self.plan.flow.runs_level(node.level):
                meters = (meter for stage, meter in self.metrics.stages.items() if stage.origin == node.origin)
                rows = sum(meter.failed_rows + meter.warned_rows for meter in meters)
                failed[node.check_name] = failed.get(node.check_name, 0) + rows
        return failed

    def table(self, name: str) -> ArrowTable:
        """A sink's or checkpoint's rows, in memory."""
        return self._read(_named(self.outputs, "output", name))

    def trap(self, name: str) -> ArrowTable:
        """A trap's rows, with `trap_stage` and `trap_error`."""
        return self._read(_named(self._traps, "trap", name))

    def _read(self, stored: Stored) -> ArrowTable:
        if isinstance(stored, Version):
            return cast("ArrowTable", read_whole(open_versions([stored])).to_arrow())
        return cast("ArrowTable", read_source(stored.source, self._storage.store.scratch).to_arrow())

    def path(self, name: str) -> str:
        """An output's or a trap's own path, which shows its current version."""
        return _named({**self._traps, **self.outputs}, "output", name).path


def _named(written: Mapping[str, Stored], kind: str, name: str) -> Stored:
    if name not in written:
        raise CascadeError(f"the run has no {kind} {name!r}; it has {list(written)}")
    return written[name]
