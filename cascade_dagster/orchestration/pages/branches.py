"""In a branch: the entries that say how an asset's rows and columns differ from those in the parent."""

from __future__ import annotations

import dagster as dg

from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.sinks import Stored
from cascade_dagster.driver.branches.comparison import Comparison, compare
from cascade_dagster.driver.branches.redirects import VersionSource
from cascade_dagster.logical.descriptions import counted
from cascade_dagster.orchestration.locations import Asset
from cascade_dagster.orchestration.pages import markdown
from cascade_dagster.orchestration.pages.metadata import Entries

_IN_WORDS = "parent_diff"
_MAX_LISTED_COLUMNS = 20


def difference_from_parent(
    asset: Asset, path: str, partition_key: str | None, stored: Stored, key: Keys = ()
) -> Entries:
    """`path` is where production would have written. The rows are committed, so a failure here is only reported."""
    if asset.engine.settings.branch is None:
        return {}
    try:
        old = asset.in_parent(path, partition_key)
        if old is None:
            return {_IN_WORDS: dg.MetadataValue.md("New: the parent does not have it."), **_counts(stored.rows, 0)}
        new = VersionSource(stored) if isinstance(stored, Version) else stored.source
        comparison = compare(asset.engine, old, new, key)
    except (CascadeError, OSError) as error:
        return {_IN_WORDS: dg.MetadataValue.md(f"Not compared with the parent: {markdown.prose(str(error))}")}
    changed = {"parent_rows_changed": comparison.changed} if comparison.key else {}
    lines = [_rows_in_words(comparison), *_columns_in_words(comparison)]
    in_words = dg.MetadataValue.md("\n".join(f"- {line}" for line in lines))
    return {_IN_WORDS: in_words, **_counts(comparison.added, comparison.removed), **changed}


def _counts(added: int | None, removed: int) -> Entries:
    return {} if added is None else {"parent_rows_added": added, "parent_rows_removed": removed}


def _rows_in_words(comparison: Comparison) -> str:
    has_all_columns = set(comparison.compared) == comparison.old_schema.keys() | comparison.new_schema.keys()
    scope = "" if has_all_columns else ", in the columns that both have"
    if not (comparison.added or comparison.removed or comparison.changed):
        return f"The same rows as in the parent{scope}."
    counts = f"{counted(comparison.added, 'row')} added, {comparison.removed:,} removed"
    if comparison.key:
        key = ", ".join(map(markdown.code, comparison.key))
        return f"{counts} and {comparison.changed:,} changed, by {key}{scope}."
    return f"{counts}{scope}. A row that changed counts as both."


def _columns_in_words(comparison: Comparison) -> list[str]:
    old, new, code = comparison.old_schema, comparison.new_schema, markdown.code
    shared = [name for name in new if name in old]
    lists = {
        "Values changed": [
            f"{code(name)} in {counted(rows, 'row')}" for name, rows in comparison.changed_by_column.items()
        ],
        "Columns added": [code(name) for name in new if name not in old],
        "Columns removed": [code(name) for name in old if name not in new],
        "Types changed": [
            f"{code(name)} from {code(str(old[name]))} to {code(str(new[name]))}"
            for name in shared
            if old[name] != new[name]
        ],
        "Values not compared": [code(name) for name in shared if name not in comparison.compared],
    }
    lines = [f"{title}: {_listed(items)}." for title, items in lists.items() if items]
    if shared != [name for name in old if name in new]:
        lines.append("The columns are in another order.")
    return [*lines, "The same columns."] if list(old.items()) == list(new.items()) else lines


def _listed(items: list[str]) -> str:
    left_out = len(items) - _MAX_LISTED_COLUMNS
    return ", ".join(items[:_MAX_LISTED_COLUMNS]) + (f" and {left_out:,} more" if left_out > 0 else "")
