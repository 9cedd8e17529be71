"""What an op has run and staged, before any of it is committed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import RowChanges, Stored, Transaction
from cascade_dagster.driver.ops.binding import BoundOp
from cascade_dagster.driver.ops.requests import Foreseen
from cascade_dagster.driver.ops.row_changes import ChangeCounter
from cascade_dagster.logical.ops import Output
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.reporting.op_plans import OpPlan


@dataclass(frozen=True)
class Staged:
    """An output whose rows are written, and not yet visible. Only a sink of files has `rows` that can be read."""

    origin: Origin
    transaction: Transaction
    rows: Version | None
    partition_key: str | None
    change_counter: ChangeCounter | None = None

    @property
    def files(self) -> Version:
        """The `rows`, for a caller who knows that the sink writes files."""
        assert self.rows is not None
        return self.rows

    @cached_property
    def row_changes(self) -> RowChanges | None:
        """After the commit: the rows that it added, updated and removed, or None if they were not compared."""
        if self.change_counter and self.transaction.changed_files:
            with self.origin.blame():
                return self.change_counter.count(self.transaction.changed_files)
        return self.transaction.row_changes

    def check(self) -> None:
        with self.origin.blame():
            self.transaction.check()

    def commit(self) -> Stored:
        """Returns the new version. Under a partition key, that has only the key's rows."""
        with self.origin.blame():
            return self._for_partition(self.transaction.commit())

    def outcome(self) -> Stored | None:
        """Returns the new version if an interrupted commit took effect all the same."""
        version = self.transaction.outcome()
        return version and self._for_partition(version)

    def _for_partition(self, version: Stored) -> Stored:
        key = self.partition_key
        return version.for_keys([key]) if key is not None and isinstance(version, Version) else version


@dataclass(frozen=True)
class OpRun:
    """An op that has run, or has been explained. An explained op has `foreseen` outputs in place of staged ones."""

    bound: BoundOp
    plan: OpPlan
    outputs: dict[str, Staged] = field(default_factory=dict)
    traps: dict[str, Staged] = field(default_factory=dict)
    trap_errors: Mapping[str, Counter[tuple[str, str]]] = field(default_factory=dict)
    """For each trap, its rows by stage and kind of error."""
    save_to_cache: Callable[[Mapping[str, str]], None] = lambda identities: None
    """Saves what the next run can reuse. It takes the names that the staged files got when they were committed."""
    foreseen: Mapping[str, Foreseen] = field(default_factory=dict)

    @property
    def metrics(self) -> Metrics:
        return self.plan.metrics

    @property
    def staged(self) -> list[Staged]:
        return [*self.traps.values(), *self.outputs.values()]

    def name_for_readers(self, output: Output) -> str:
        """Returns the name under which later ops ask for one of this op's outputs."""
        return self.bound.handed_as.get(output.name, output).name
