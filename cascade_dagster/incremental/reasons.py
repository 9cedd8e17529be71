"""Tells the user why a result, or a part of it, is computed again."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from cascade_dagster.incremental.cached import CachedResult
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import counted
from cascade_dagster.logical.nodes.sources import PENDING_FILE

WHOLE_LOGIC = "the flow"
"""The fact that covers all the stages below a result, whichever of them are cached."""

_FACTS_OF_SOURCES = ("the columns of", "the dialect of")
_MAX_CAUSES = 3
_MAX_NAMED_FILES = 3


def why_it_runs(
    result: CachedResult,
    previous: CachedResult | None,
    sources: Sequence[n.BoundSource],
    indexes: Collection[n.Node],
    *,
    has_failed_calls: bool,
) -> str:
    """The `indexes` among the sources change only with the others, so they are not named."""
    if previous is None:
        return "nothing of it was kept"
    if previous.logic_digest != result.logic_digest:
        # Nothing is known of how a source will be read while all its files are yet to be written.
        unwritten = [source for source in sources if list(source.files or ()) == [PENDING_FILE]]
        return _changed_rows(unwritten[0]) if unwritten else _changed_logic(result, previous, sources, indexes)
    paths_by_kind: dict[str, list[str]] = {}
    named: set[tuple[str, ...]] = set()
    changed_rows: list[str] = []
    for position in sorted(result.changed_sources(previous)):
        source = sources[position]
        if isinstance(source, n.Scan) and source.files is not None and source.origin.kind != "read":
            before, after = previous.sources[position], result.sources[position]
            if (*before, *after) not in named:  # A table may be read several times.
                named.add((*before, *after))
                for kind, paths in _changed_files(before, after).items():
                    paths_by_kind.setdefault(kind, []).extend(paths)
        elif source not in indexes:
            changed_rows.append(_changed_rows(source))
    causes = ["its failed calls are tried again"] if has_failed_calls else []
    if paths_by_kind:
        causes.append(_counted_and_named(list(paths_by_kind.items())))
    return ", ".join([*causes, *dict.fromkeys(changed_rows)]) or "what was kept of it is gone"


def _counted_and_named(files: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Takes each kind of change with the paths of the files that had it."""
    counts = ", ".join(counted(len(paths), f"{kind} file") for kind, paths in files)
    names = "; ".join(f"{kind}: {_some_of(paths)}" if len(files) > 1 else _some_of(paths) for kind, paths in files)
    return f"{counts} ({names})"


def _some_of(paths: Sequence[str]) -> str:
    named = ", ".join(paths[:_MAX_NAMED_FILES])
    return f"{named}, ..." if len(paths) > _MAX_NAMED_FILES else named


def _changed_logic(
    result: CachedResult, previous: CachedResult, sources: Sequence[n.BoundSource], indexes: Collection[n.Node]
) -> str:
    differing = [
        name for name in {**previous.facts, **result.facts} if previous.facts.get(name) != result.facts.get(name)
    ]
    in_both_runs = previous.facts.keys() & result.facts
    # A parameter that only one of the two runs used tells of an edit, not of a new value.
    changed = [name for name in differing if not name.startswith("the parameter") or name in in_both_runs]
    changed = [name for name in changed if name != WHOLE_LOGIC]
    of_indexes = [name for name in changed if any(str(index.origin) in name for index in indexes)]
    if changed and changed == of_indexes and previous.facts.keys().isdisjoint(changed):
        return ", and ".join([*_all_changed_files(result, previous), "it is updated by key from now on"])
    if changed and all(name.startswith("the columns of key index") and name not in result.facts for name in changed):
        return ", and ".join([*_all_changed_files(result, previous), "it is no longer updated by key"])
    # Of a source that only one of the two runs read, neither the columns nor the dialect have changed.
    of_other_sources = [name for name in changed if name.startswith(_FACTS_OF_SOURCES) and name not in in_both_runs]
    changed = [name for name in changed if name not in of_other_sources]
    is_setting_changed = any(name.startswith("the setting") for name in changed)
    if of_other_sources and WHOLE_LOGIC not in differing and not is_setting_changed:
        return "the stages below it are cached in another way from now on"
    # A function's digest also covers the parameters and key sets, which are the more telling cause.
    causes = [name for name in changed if not name.startswith("the code")] or changed
    return f"{' and '.join(causes[:_MAX_CAUSES]) or WHOLE_LOGIC} changed"


def _all_changed_files(result: CachedResult, previous: CachedResult) -> list[str]:
    """The sources of results of different logic cannot be paired, so their files are compared all together."""
    before, after = ([name for files in run.sources for name in files if "\0" in name] for run in (previous, result))
    changes = _changed_files(before, after) if before and after else {}
    return [f"{counted(len(paths), f'{kind} file')} ({_some_of(paths)})" for kind, paths in changes.items()]


def _is_hand_off(source: n.BoundSource) -> bool:
    return isinstance(source, n.Scan) and source.origin.kind == "read" and not source.counts_as_source


def _changed_rows(source: n.BoundSource) -> str:
    if _is_hand_off(source):
        return "the rows that an earlier op hands to it changed"
    if isinstance(source, n.StoredSource) and not isinstance(source, n.CacheRead):
        return f"the {source.role.removeprefix('read ')} of {source.origin} changed"
    return f"the rows of {source.origin} changed"


def _changed_files(before: Collection[str], after: Collection[str]) -> dict[str, list[str]]:
    """Returns the paths of the new, changed and removed files, below the folder that holds them all."""
    added = {_path_of(identity) for identity in set(after).difference(before)}
    gone = {_path_of(identity) for identity in set(before).difference(after)}
    folders = {os.path.dirname(_path_of(identity)) for identity in (*before, *after)}
    common = min(folders, key=len)
    while not all(f"{folder}/".startswith(f"{common}/") for folder in folders) and "/" in common:
        common = common.rpartition("/")[0]
    by_kind = {"new": added - gone, "changed": added & gone, "removed": gone - added}
    return {kind: sorted(path.removeprefix(f"{common}/") for path in paths) for kind, paths in by_kind.items() if paths}


def _path_of(identity: str) -> str:
    """A file's identity is its path, a null character, and what tells its versions apart."""
    return identity.partition("\0")[0]
