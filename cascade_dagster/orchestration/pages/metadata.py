"""What the asset page says about all that led to the asset. Every entry is bounded in size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dagster as dg
import polars as pl

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import DELETED, RowChanges, Stored
from cascade_dagster.logical.descriptions import counted, in_a_series
from cascade_dagster.logical.lineage import lineage_of
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Role
from cascade_dagster.orchestration.locations import OUTPUT_PATH, OUTPUT_VERSION
from cascade_dagster.orchestration.pages import markdown
from cascade_dagster.orchestration.specs import table_schema
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.reporting.charts import partition_chart
from cascade_dagster.reporting.dot import to_dot
from cascade_dagster.reporting.drawing import draw
from cascade_dagster.reporting.explain import plan_text
from cascade_dagster.reporting.summary import Summary
from cascade_dagster.user_code.digests import digest

_MAX_ROWS = 60
_MAX_CHARTS = 3
_MAX_COUNTERS = 50
_MAX_ADVICE = 10
_MAX_TEXT_LENGTH = 20_000
_MAX_SOURCES = 4
_MAX_INLINE_NAME_LENGTH = 50
_MIN_NOTABLE_TIME_SHARE = 0.05
_PASS_THROUGH_ROLES = (
    Role.COLUMNS,
    Role.CONVERT,
    Role.GATHER,
    Role.CACHE,
    Role.STORE,
    Role.READ_STORED,
    Role.READ_SHUFFLE,
    Role.WITH_KEYS,
)
_OTHER_ENTRIES = (
    *("summary", "path", "table_version", "parameters", "missing_columns", "missing_partitions", "stale_partitions"),
    *("rows_added", "rows_updated", "rows_removed"),
)

Entries = dict[str, Any]
"""Metadata for Dagster, which takes plain numbers and text as well as its own `MetadataValue`s."""


def mib(count: float) -> float:
    return round(count / MIB, 3) or (0.001 if count else 0.0)


def _table(columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> dg.MetadataValue[Any] | None:
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in list(rows)[:_MAX_ROWS]]
    schema = dg.TableSchema([dg.TableColumn(*column) for column in columns.items()])
    return dg.MetadataValue.table(records, schema) if records else None


def _bounded(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}\n... (engine.plan(flow) gives it all)"


def _first_of(lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - _MAX_ROWS:,} more"] if len(lines) > _MAX_ROWS else []
    return [*lines[:_MAX_ROWS], *more]


def _bullets(lines: Iterable[str]) -> dg.MetadataValue[Any] | None:
    """Plain text would lose its line breaks, and a table does not wrap."""
    distinct = list(dict.fromkeys(lines))
    return dg.MetadataValue.md(markdown.bullets(_first_of(distinct))) if distinct else None


def short_lists(**lists: Sequence[str]) -> Entries:
    """Returns an entry of text for each list that is not empty."""
    return {name: "\n".join(_first_of(lines)) for name, lines in lists.items() if lines}


def folded_if_wide(fingerprints: Entries) -> Entries:
    """Pads each JSON entry that has a long path, which inline would widen the page and cut off its summary."""
    entries = {}
    for name, entry in fingerprints.items():
        is_wide = any(len(path) > _MAX_INLINE_NAME_LENGTH for path in entry.value)
        entries[name] = dg.MetadataValue.json({**entry.value, "": markdown.folded("")}) if is_wide else entry
    return entries


def _without_nones(entries: Mapping[str, Any]) -> Entries:
    return {name: value for name, value in entries.items() if value is not None}


def _figures(summary: Summary) -> Entries:
    """Returns flat numbers under stable names, which Dagster plots over time, and the words that the checks quote."""
    metrics, worst, spill = summary.metrics, summary.worst_shuffle, summary.spill
    has_bloom = bool(metrics.meters_of(Role.BLOOM_FILTER))
    removed = [rows for report in summary.reports for rows in report.key_set_removed_rows()]
    return {
        "seconds": round(metrics.seconds, 2),
        "source_rows": metrics.source_rows,
        "reused_share": round(metrics.reused_share, 3),
        "shuffles": metrics.shuffles,
        "shuffle_mib": mib(metrics.shuffle_bytes),
        "skew": summary.skew_in_words if worst else None,
        "skew_ratio": round(summary.skew_ratio, 2),
        "skew_ratio_after": round(worst.skew_ratio_after, 2) if worst else 1.0,
        "skew_rows": worst.rows if worst else None,
        "straggler_ratio": round(max((shuffle.straggler_ratio for _, shuffle in summary.shuffles), default=1.0), 2),
        "spill": summary.spill_in_words if spill.bytes else None,
        "spill_mib": mib(spill.bytes),
        "spill_files": spill.files,
        "spill_seconds": round(spill.seconds, 2),
        "spill_share": round(summary.spill_share, 3),
        "peak_memory_mib": round(metrics.peak_memory_bytes / MIB, 1),
        "trapped_rows": metrics.trapped_rows,
        "key_set_loads": metrics.key_set_loads if metrics.key_set_loads or removed else None,
        "key_set_removed_rows": sum(filter(None, removed)) if removed and None not in removed else None,
        "bloom_removed_rows": metrics.bloom_removed_rows if has_bloom else None,
        "bloom_false_positives": metrics.bloom_false_positives if has_bloom else None,
        "skipped_rows": metrics.skipped_rows or None,
        "retries": metrics.retries or None,
    }


def _stages(summary: Summary) -> dg.MetadataValue[Any] | None:
    """Helpers that only pass rows on are left out, unless they took time."""
    notable_seconds = _MIN_NOTABLE_TIME_SHARE * sum(stage.seconds or 0 for stage in summary.stages)
    meters = [
        (tag, meter)
        for report in summary.reports
        for tag, meter in report.meters.items()
        if (meter.rows_in or meter.rows_out)
        and (tag.role not in _PASS_THROUGH_ROLES or meter.seconds > notable_seconds)
    ]
    slowest = {tag for tag, _ in sorted(meters, key=lambda item: -item[1].seconds)[:_MAX_ROWS]}
    return _table(
        {"stage": "string", "rows in": "int", "rows out": "int", "seconds": "float"},
        (
            (
                f"{tag.label} ({tag.origin.place})",
                meter.rows_in or meter.rows_out,
                meter.rows_out,
                round(meter.seconds, 3),
            )
            for tag, meter in meters
            if tag in slowest
        ),
    )


def _hot_keys(summary: Summary) -> dg.MetadataValue[Any] | None:
    return _table(
        {"key": "string", "of": "string", "rows": "int", "share": "string", "treatment": "string"},
        (
            ("(not shown)" if hot.key is None else hot.key, hot.columns, hot.rows, f"{hot.share:.1%}", hot.treatment)
            for _, hot in summary.hot_keys
        ),
    )


def _partition_sizes(summary: Summary) -> dg.MetadataValue[Any] | None:
    """The shuffle that the skew check judges comes first."""
    shuffles = sorted(summary.shuffles, key=lambda pair: (pair[1] is not summary.worst_shuffle, -pair[1].skew_ratio))
    charts = [
        markdown.image("Partition sizes", partition_chart(shuffle, f"Shuffle on {shuffle.keys}, for {stage.origin}"))
        for stage, shuffle in shuffles[:_MAX_CHARTS]
    ]
    return dg.MetadataValue.md("\n\n".join(charts)) if charts else None


def plan_metadata(flow: Flow, summary: Summary) -> Entries:
    """Returns the entries on how an output was made."""
    reports, metrics = summary.reports, summary.metrics
    decisions = (decision.words for report in reports for decision in report.decisions)
    text, dot = plan_text(flow.name, reports, metrics.shuffles), to_dot(flow, metrics.choices)
    entries = {
        "plan_drawing": dg.MetadataValue.md(markdown.image("The plan", draw(reports))),
        "advice": _bullets(map(str, summary.advice[:_MAX_ADVICE])),
        "reuse": _bullets(metrics.reuse_in_words()),
        "planner": _bullets(f"{words[0].upper()}{words[1:]}." for words in decisions),
        "hot_keys": _hot_keys(summary),
        "partition_sizes": _partition_sizes(summary),
        "stages": _stages(summary),
        **_figures(summary),
        "tokens": _table(
            {"class": "string", "token": "string", "values": "int", "bytes": "int"},
            (
                (name, str(tally.token or "none: pickled"), tally.values, tally.bytes)
                for name, tally in metrics.classes.items()
            ),
        ),
        "plan": dg.MetadataValue.md(markdown.folded(markdown.outline(_bounded(text)))),
        "plan_dot": dg.MetadataValue.md(markdown.folded(markdown.block(_bounded(dot)))),
    }
    for name, total in sorted(metrics.counters.items())[:_MAX_COUNTERS]:
        is_taken = name in entries or name in _OTHER_ENTRIES or "/" in name
        entries[f"counter {name}" if is_taken else name] = total
    return _without_nones(entries)


def change_metadata(changes: RowChanges | None) -> Entries:
    if changes is None:
        return {}
    counts = {
        "rows_added": changes.rows_added,
        "rows_updated": changes.rows_updated,
        "rows_removed": changes.rows_removed,
    }
    return _without_nones(counts)


def trap_metadata(counts: Counter[tuple[str, str]], shares: Iterable[float]) -> Entries:
    """`counts` go by stage and kind of error."""
    errors = [(error, rows, stage) for (stage, error), rows in counts.most_common()]
    summary = f"{counted(counts.total(), 'row')} failed."
    if errors:
        stages = counted(len({stage for stage, _ in counts}), "stage")
        error, rows, stage = errors[0]
        summary = f"{summary[:-1]} in {stages}.\nThe commonest error, on {counted(rows, 'row')} in {stage}: {error}"
    entries = {
        "summary": summary,
        "errors": _table({"error": "string", "rows": "int", "stage": "string"}, errors),
        "trap_share": round(max(shares, default=0.0), 4),
    }
    return _without_nones(entries)


def output_metadata(
    version: Stored, descriptions: Mapping[str, str] | None = None, *, partition_key: str | None = None
) -> Entries:
    # Dagster shows its row_count as that of the whole asset.
    row_count = "dagster/row_count" if partition_key is None else "dagster/partition_row_count"
    if not isinstance(version, Version):
        entries = {
            "dagster/table_name": version.label,
            "table_version": version.version or None,
            row_count: version.rows,
            "dagster/column_schema": table_schema(version.schema, descriptions),
            OUTPUT_PATH: version.path,
        }
        return _without_nones(entries)
    manifest = version.manifest
    return {
        row_count: manifest.rows,
        "dagster/column_schema": table_schema(manifest.schema, descriptions),
        "path": dg.MetadataValue.path(version.path),
        OUTPUT_PATH: version.path,
        OUTPUT_VERSION: f"{manifest.version} of {manifest.output_id}",
    }


def column_lineage(
    root: Node, assets_of: Callable[[Node], Sequence[dg.AssetKey]], label_of: Callable[[Node], str]
) -> tuple[Entries, dict[str, str]]:
    """Returns the lineage as Dagster's entry and, since not every UI shows that, as a description of each column."""
    deps, descriptions = {}, {}
    for name, (sources, maker) in lineage_of(root).items():
        asset_columns = {(key, column) for node, column in sources for key in assets_of(node)}
        if asset_columns and name != DELETED:
            deps[name] = [dg.TableColumnDep(key, column) for key, column in sorted(asset_columns)]
        named = sorted({markdown.code(f"{label_of(node)}.{column}") for node, column in sources})
        if len(named) > _MAX_SOURCES:
            named = [*named[:_MAX_SOURCES], f"{len(named) - _MAX_SOURCES} more"]
        if not maker:
            descriptions[name] = f"From {in_a_series(named)}"
        elif named:
            descriptions[name] = f"Made by {markdown.code(str(maker))} from {in_a_series(named)}"
        else:
            descriptions[name] = f"Made by {markdown.code(str(maker))}"
    return {"dagster/column_lineage": dg.TableColumnLineage(deps)} if deps else {}, descriptions


def data_version(version: Stored) -> dg.DataVersion:
    """Returns a version that is the same for the same rows, however they fell into files."""
    if not isinstance(version, Version):
        return dg.DataVersion(digest(pl.__version__, f"{version.schema} {version.content}")[:16])
    manifest = version.manifest
    total = sum(file.row_hash or 0 for file in manifest.files) % 2**64
    return dg.DataVersion(digest(pl.__version__, f"{manifest.schema} {manifest.rows} {total}")[:16])
