"""The engine: runs, plans and tidies flows, with or without Dagster."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import commits, retention
from cascade_dagster.connectors.files.history import History
from cascade_dagster.connectors.files.retention import StoredVersion
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.driver.branches import versions
from cascade_dagster.driver.flow_runs import FlowRun
from cascade_dagster.driver.results import Result
from cascade_dagster.driver.run_options import RunOptions
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.storage import Storage
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.user_code.objects.tokens import TokenRegistry

LOG = logging.getLogger("cascade_dagster")


class Engine:
    """Runs flows.

    - `storage`: a folder or an object store's URI, for outputs without a path of their own and for scratch files.
    - `branch_of`: another storage. This one then reads what it has not made from there, and writes nothing outside
      itself: a sink with a path or a table gets a copy of its own.
    - `memory`: for all workers together, such as "2GB". By default, half of what the process may use.
    - `workers`: tasks at once; by default one for each core. 0 runs everything in the caller's process.
    - `partitions`: shuffle every grouping and CoGroup into this many, instead of choosing from the sizes.
    - `spill_threshold`: a group over this many rows, or a size such as "64MB", goes to disk even if it fits.
    - `key_sets`: for each name, a path or the values.
    - `tokens`: a `TokenRegistry`, or what one takes.
    - `ray_address`: run the tasks on this Ray cluster. Every path must then be one that its nodes can reach.
    - `show_keys`: whether errors and metrics may name keys of 10,000 rows or more.
    - `retention_hours`: how long superseded versions and cached key sets stay.
    - `reuse_limit`: for all that is kept to spare later runs work.
    """

    def __init__(
        self,
        storage: str | os.PathLike[str] | None = None,
        *,
        branch_of: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        workers: int | None = None,
        partitions: int | None = None,
        spill_threshold: int | str | None = None,
        key_sets: Mapping[str, Any] | None = None,
        tokens: TokenRegistry | Mapping[int, Any] | str | None = None,
        ray_address: str | None = None,
        show_keys: bool = True,
        retention_hours: float = 6,
        reuse_limit: int | str = "10GB",
    ) -> None:
        with Origin.here("Engine").blame():
            self.settings = Settings.of(
                storage=storage,
                branch_of=branch_of,
                memory=memory,
                workers=workers,
                partitions=partitions,
                spill_threshold=spill_threshold,
                key_sets=key_sets,
                tokens=tokens,
                ray_address=ray_address,
                show_keys=show_keys,
                retention_hours=retention_hours,
                reuse_limit=reuse_limit,
            )
        self.storage = Storage(self.settings.storage, is_branch=self.settings.branch is not None)

    def run(
        self,
        flow: Flow,
        *,
        select: str | Sequence[str] | None = None,
        params: Mapping[str, Any] | None = None,
        partition_key: str | None = None,
        sources: Mapping[Any, Any] | None = None,
        sinks: Mapping[str, str | os.PathLike[str]] | None = None,
        resume: bool = False,
        refresh: bool = False,
        log: logging.Logger = LOG,
    ) -> Result:
        """Run the flow, and commit its outputs once every op has succeeded.

        `select` names the outputs to make, along with those that they need. `sources` replaces sources, by name or
        asset key, with tables; one under an output's name stands in for that output, which is then not made.

        `sinks` gives outputs other paths; one for a
        database or Iceberg is then stored as Parquet. With `resume`, it goes on from the flow's last failed run, and
        writes in place of what that committed. With `refresh`, it reuses nothing. Progress and warnings go to the
        logger `log`.
        """
        options = RunOptions(params, partition_key, sources, sinks, resume, refresh, select=select)
        return self.run_as(Writer(uuid.uuid4().hex), "", flow, options, log)

    def run_as(self, writer: Writer, owner: str, flow: Flow, options: RunOptions, log: logging.Logger) -> Result:
        """`run`, for an orchestrator that may repeat it. `owner` tells its sinks from the same flow's elsewhere."""
        flow, options = _narrowed(flow, options)
        return FlowRun(self.settings, options.redirected(flow), options, log, owner).run(writer)

    def plan(
        self,
        flow: Flow,
        *,
        select: str | Sequence[str] | None = None,
        params: Mapping[str, Any] | None = None,
        partition_key: str | None = None,
        sources: Mapping[Any, Any] | None = None,
    ) -> Plan:
        """What `run` would do, from the sources' schemas and a few sampled batches. No function is called."""
        flow, options = _narrowed(flow, RunOptions(params, partition_key, sources, select=select))
        return FlowRun(self.settings, flow, options, LOG).explain()

    def history(self, output: str | os.PathLike[str], *, partition_key: str | None = None) -> list[StoredVersion]:
        """The retained versions of an output, given by its name or its path, newest first."""
        with Origin.here("history").blame():
            if self.settings.branch:
                return versions.history(self.settings.branch, output, partition_key)
            return retention.versions(self._history_of(output, partition_key))

    def restore(self, output: str | os.PathLike[str], id: int, *, partition_key: str | None = None) -> StoredVersion:
        """Make a version that `history` lists the current one, as a new commit."""
        with Origin.here("restore").blame():
            if self.settings.branch:
                return versions.restore(self.settings.branch, output, id, partition_key)
            return retention.restore(self._history_of(output, partition_key), id)

    def _history_of(self, output: str | os.PathLike[str], partition_key: str | None) -> History:
        by_name = self.storage.history_of(output, partition_key)
        if by_name:
            return by_name
        history = History.of(filesystem.absolute(output))
        if not commits.read_state(history).is_known:
            raise CascadeError(
                f"there is no output named {os.fspath(output)!r}, and none at {history.path}; "
                "for a partitioned one, pass partition_key="
            )
        return history

    def vacuum(self, *, keep_in_use: bool = False) -> None:
        """Remove every superseded version, cached key set, cached result and dead run's file now.

        With `keep_in_use`, the cached results and remembered calls that each flow's last run used stay.
        """
        with Origin.here("vacuum").blame():
            self.storage.vacuum(keep_in_use=keep_in_use)


def _narrowed(flow: Flow, options: RunOptions) -> tuple[Flow, RunOptions]:
    if not isinstance(flow, Flow):
        raise CascadeError(f"expected a cd.Flow(name, sinks=...), not {type(flow).__name__}")
    with flow.origin.blame():
        return options.narrowed(flow)
