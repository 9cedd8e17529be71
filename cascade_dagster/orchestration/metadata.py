"""What the asset page says about the op that made the asset. Every entry is bounded in size."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dagster as dg
import polars as pl

from cascade_dagster.driver.execution import OpRun
from cascade_dagster.frames import MIB
from cascade_dagster.logical.fingerprints import digest
from cascade_dagster.logical.lineage import column_sources
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Role
from cascade_dagster.orchestration.charts import partition_chart
from cascade_dagster.orchestration.locations import OUTPUT_PATH, OUTPUT_VERSION
from cascade_dagster.orchestration.specs import table_schema
from cascade_dagster.reporting.explain import Plan
from cascade_dagster.reporting.metrics import Metrics
from cascade_dagster.storage.base import DELETED, Stored
from cascade_dagster.storage.manifests import Version

_MOST_ROWS, _MOST_CHARTS, _MOST_COUNTERS, _MOST_ADVICE, _LONGEST_TEXT = 60, 3, 50, 10, 20_000


def _mib(count: float) -> float:
    return round(count / MIB, 3) or (0.001 if count else 0.0)


def _table(columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> dg.MetadataValue[Any]:
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in list(rows)[:_MOST_ROWS]]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(*column) for column in columns.items()]))


def _verbatim(text: str) -> dg.MetadataValue[Any]:
    """A code block, whose fence is longer than any run of backticks within it."""
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}\n... (engine.plan(flow) gives it all)"
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return dg.MetadataValue.md(f"{fence}\n{text}\n{fence}")


def op_figures(metrics: Metrics) -> dict[str, Any]:
    """Flat numbers under stable names, which Dagster plots over time."""
    figures = {
        "shuffles": metrics.shuffles,
        "shuffle_mib": _mib(metrics.shuffle_bytes),
        "skew_ratio": round(metrics.skew_ratio, 2),
        "skew_ratio_after": round(metrics.skew_ratio_after, 2),
        "straggler_ratio": round(metrics.straggler_ratio, 2),
        "spill_mib": _mib(metrics.spill_bytes),
        "spill_files": metrics.spill_files,
        "peak_memory_mib": round(metrics.peak_memory_bytes / MIB, 1),
        "trapped_rows": metrics.trapped_rows,
        "seconds": round(metrics.seconds, 2),
        "source_rows": metrics.source_rows,
        "reused_share": round(metrics.reused_share, 3),
    }
    if (filters := metrics.meters_of(Role.KEY_SET_FILTER).values()) or metrics.key_set_loads:
        figures |= {
            "key_set_loads": metrics.key_set_loads,
            "key_set_removed_rows": sum(m.rows_in - m.rows_out for m in filters),
        }
    if metrics.meters_of(Role.BLOOM_FILTER):
        figures |= {name: metrics[name] for name in ("bloom_removed_rows", "bloom_false_positives")}
    return figures | {name: metrics[name] for name in ("skipped_rows", "retries") if metrics[name]}


def op_metadata(plan: Plan, metrics: Metrics) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    if advice := plan.advice:
        entries["advice"] = dg.MetadataValue.text(
            "\n".join(map(str, advice[:_MOST_ADVICE]))
        )  # unlike a table, it wraps
    if reuse := metrics.reuse_in_words():
        entries["reuse"] = dg.MetadataValue.text(_listed(reuse))
    hot = sorted(
        ((key, shuffle) for shuffle in metrics.by_shuffle for key in shuffle.hot_keys), key=lambda pair: -pair[0].rows
    )
    entries["hot_keys"] = _table(
        {"key": "string", "of": "string", "rows": "int", "share": "string", "treatment": "string"},
        (("(not shown)" if k.key is None else k.key, s.keys, k.rows, f"{k.share:.1%}", k.treatment) for k, s in hot),
    )
    if worst := sorted(metrics.by_shuffle, key=lambda shuffle: -shuffle.skew_ratio)[:_MOST_CHARTS]:
        entries["partition_sizes"] = dg.MetadataValue.md("\n\n".join(map(partition_chart, worst)))
    entries |= op_figures(metrics)
    slowest = sorted(metrics.stages.items(), key=lambda item: -item[1].seconds)[:_MOST_ROWS]
    entries["stages"] = _table(
        {
            "stage": "string",
            "line": "string",
            "rows in": "int",
            "rows out": "int",
            "seconds": "float",
            "spill MiB": "float",
        },
        (
            (
                stage.label,
                stage.origin.place,
                meter.rows_in,
                meter.rows_out,
                round(meter.seconds, 3),
                _mib(meter.spill_bytes),
            )
            for stage, meter in sorted(slowest, key=lambda item: item[0].number)
        ),
    )
    if metrics.classes:
        entries["tokens"] = _table(
            {"class": "string", "token": "string", "values": "int", "bytes": "int"},
            (
                (name, str(tally.token or "none: pickled"), tally.values, tally.bytes)
                for name, tally in metrics.classes.items()
            ),
        )
    entries |= {"plan": _verbatim(str(plan)), "plan_dot": _verbatim(plan.to_dot())}
    for name, total in sorted(metrics.counters.items())[:_MOST_COUNTERS]:
        is_taken = name in entries or name in ("path", "checks") or "/" in name
        entries[f"counter {name}" if is_taken else name] = total
    return entries


def output_metadata(version: Stored) -> dict[str, Any]:
    if not isinstance(version, Version):
        entries = {
            "dagster/table_name": version.label,
            "table_version": version.version or None,
            "dagster/row_count": version.rows,
            "dagster/column_schema": table_schema(version.schema),
            OUTPUT_PATH: version.path,
        }
        return {name: value for name, value in entries.items() if value is not None}
    manifest = version.manifest
    return {
        "dagster/row_count": manifest.rows,
        "dagster/column_schema": table_schema(manifest.schema),
        "path": dg.MetadataValue.path(version.path),
        OUTPUT_PATH: version.path,
        OUTPUT_VERSION: f"{manifest.version} of {manifest.output_id}",
    }


def gaps(run: OpRun, missing_partitions: Sequence[str]) -> dict[str, Any]:
    """What the sources lacked, and the run read as nulls or as no rows."""
    found = {
        "missing_columns": list(dict.fromkeys(f"{name}: null in {where}" for name, where in run.bound.partly_absent)),
        "missing_partitions": missing_partitions,
    }
    return {name: dg.MetadataValue.text(_listed(lines)) for name, lines in found.items() if lines}


def _listed(lines: Sequence[str]) -> str:
    return "\n".join([*lines[:_MOST_ROWS], *([f"and {len(lines) - _MOST_ROWS:,} more"] * (len(lines) > _MOST_ROWS))])


def column_lineage(root: Node, assets_of: Callable[[Node], Iterable[dg.AssetKey]]) -> dict[str, Any]:
    deps = {
        name: [dg.TableColumnDep(key, column) for key, column in sorted(found)]
        for name, sources in column_sources(root).items()
        if name != DELETED and (found := {(key, column) for source, column in sources for key in assets_of(source)})
    }
    return {"dagster/column_lineage": dg.TableColumnLineage(deps)} if deps else {}


def data_version(version: Stored) -> dg.DataVersion:
    """The same for the same rows, however they fell into files."""
    if not isinstance(version, Version):
        return dg.DataVersion(digest(pl.__version__, f"{version.schema} {version.content}")[:16])
    manifest = version.manifest
    total = sum(file.row_hash or 0 for file in manifest.files) % 2**64
    return dg.DataVersion(digest(pl.__version__, f"{manifest.schema} {manifest.rows} {total}")[:16])
