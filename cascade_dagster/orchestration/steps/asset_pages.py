"""Puts together the metadata of each asset that an op has committed for one partition."""

from __future__ import annotations

import dagster as dg

from cascade_dagster.connectors.sinks import RowChanges, Stored
from cascade_dagster.driver.ops.commits import Commit
from cascade_dagster.driver.ops.runs import OpRun
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import source_name
from cascade_dagster.logical.ops import Output
from cascade_dagster.operators.write.traps import trapped_shares
from cascade_dagster.orchestration import watched
from cascade_dagster.orchestration.pages import metadata, parameters
from cascade_dagster.orchestration.pages.metadata import Entries
from cascade_dagster.orchestration.steps.partition_runs import PartitionRun
from cascade_dagster.orchestration.storages import STORAGE
from cascade_dagster.reporting.reports import OpReport, leading_to
from cascade_dagster.reporting.summary import Summary


class AssetPages:
    """An output's page tells of the stages that led to it, in this op and in those that handed rows to this one."""

    def __init__(self, partition: PartitionRun, op_run: OpRun) -> None:
        self._partition = partition
        self._specs = partition.specs
        self._flow = partition.flow
        self._op_run = op_run
        self.report = OpReport.of(op_run.plan)

    def asset_key(self, commit: Commit) -> dg.AssetKey:
        return (self._specs.outputs if commit.output else self._specs.traps)[commit.name].key

    def of_commit(self, commit: Commit, stored: Stored) -> Entries:
        if commit.output:
            entries = self._of_output(commit.output, stored, commit.staged.row_changes)
        else:
            entries = self._of_trap(commit.name, stored)
        difference = self._partition.difference_from_parent(commit, stored)
        return {**difference, **entries, STORAGE: self._partition.engine.storage.root}

    def of_hand_off(self, output: Output) -> Entries:
        """A hand-off is no asset, so these go on its output event in the run's log."""
        rows = self._op_run.outputs[output.name].files.rows
        summary = Summary([self.report.leading_to([output.name])])
        return {"summary": summary.in_words(rows), **metadata.plan_metadata(self._flow, summary)}

    def _of_trap(self, name: str, stored: Stored) -> Entries:
        origins = {node.origin for node in self._partition.op.nodes if node.trap and node.trap.name == name}
        counts = trapped_shares(self._op_run.metrics.stages)
        shares = [trapped / rows for stage, (trapped, rows) in counts.items() if stage.origin in origins]
        return {
            **metadata.trap_metadata(self._op_run.trap_errors[name], shares),
            **metadata.output_metadata(stored, partition_key=self._partition.key),
        }

    def _of_output(self, output: Output, stored: Stored, changes: RowChanges | None) -> Entries:
        partition, op_run = self._partition, self._op_run
        root = op_run.bound.written[output.name]
        lineage, descriptions = metadata.column_lineage(root, self._assets_of, self._label_of)
        summary = Summary(leading_to(output.name, [*partition.earlier_reports, self.report]))
        sources = watched.record(self._flow, output, partition.snapshots, partition.engine.settings.key_sets)
        stale = partition.versions_read.made_stale(output.name, metadata.data_version(stored))
        return {
            "summary": "\n".join([summary.in_words(stored.rows, changes), *_stale_in_words(stale)]),
            **metadata.change_metadata(changes),
            **parameters.entry(partition.context, self._flow, partition.snapshots.params),
            **metadata.short_lists(
                missing_columns=list(
                    dict.fromkeys(f"{name}: null in {where}" for name, where in op_run.bound.partly_absent)
                ),
                missing_partitions=list(partition.upstream.read_as_empty),
                stale_partitions=stale,
            ),
            **metadata.plan_metadata(self._flow, summary),
            **metadata.output_metadata(stored, descriptions, partition_key=partition.key),
            **lineage,
            **metadata.folded_if_wide(sources),
            **partition.versions_read.record(output.name),
        }

    def _assets_of(self, source: n.Node) -> list[dg.AssetKey]:
        if source.origin.kind == "read":
            return [spec.key for name, spec in self._specs.outputs.items() if name == source.origin.name]
        return [key for node in self._as_written(source) for key in self._specs.upstream_of(node)]

    def _label_of(self, source: n.Node) -> str:
        return source_name(next((node for node in self._as_written(source) if not node.inputs), source))

    def _as_written(self, source: n.Node) -> list[n.Node]:
        """A bound source keeps the serial number of the stage that it stands for."""
        return [node for node in self._flow.nodes if node.origin.serial == source.origin.serial]


def _stale_in_words(partitions: list[str]) -> list[str]:
    if not partitions:
        return []
    if len(partitions) == 1:
        return [f"{partitions[0]} is now stale, since it was made without these rows. Run it again."]
    return [f"{len(partitions):,} partitions from {partitions[0]} on are now stale, since they lack these rows."]
