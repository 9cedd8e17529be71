"""What an op keeps for its next run beside its results: its sources' footers, and a few small values.

Most footers lie in one manifest that is seldom written. The latest lie in a small one, with the small values. A
footer's key names one version of one file, so any two such manifests go together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cascade_dagster.connectors import filesystem
from cascade_dagster.store.entries import Entry

_SETTLED, _RECENT = "footers", "recent"
_MAX_CHANGED_SHARE = 1 / 8  # With more of the footers new or gone, all are written as one again.

_BySource = Mapping[str, Mapping[str, Any]]


class Metadata:
    """The `MetadataCache` of one op. The next run gets only what this one notes."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._settled: _BySource = {}
        self._recent: _BySource = {}
        self._footers: dict[str, dict[str, Any]] = {}
        self._earlier_values: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._has_new_values = False

    def load(self) -> None:
        settled, recent = filesystem.for_each(self._entry.folder, self._entry.read, [_SETTLED, _RECENT])
        self._settled = settled or {}
        self._recent, self._earlier_values = recent or ({}, {})

    def recall(self, key: str) -> Any:
        return self._earlier_values.get(key)

    def note(self, key: str, value: Any, *, is_new: bool) -> None:
        self._values[key] = value
        self._has_new_values |= is_new

    def recall_footers(self, source: str) -> Mapping[str, Any]:
        return {**self._settled.get(source, {}), **self._recent.get(source, {})}

    def note_footers(self, source: str, footers: Mapping[str, Any]) -> None:
        self._footers.setdefault(source, {}).update(footers)  # Sources are opened side by side, and may share a name.

    def changes(self) -> dict[str, object | None]:
        """Returns the manifests that the next run needs, by name: each with its new value, or None if it stays."""
        recent: dict[str, Mapping[str, Any]] = {}
        for source, footers in self._footers.items():
            settled = self._settled.get(source, {})
            recent[source] = {key: footer for key, footer in footers.items() if key not in settled}
        gone = _count(self._settled) - (_count(self._footers) - _count(recent))
        manifests: dict[str, object | None] = {_SETTLED: None} if self._footers else {}
        if self._footers and _count(recent) + gone > _MAX_CHANGED_SHARE * _count(self._settled):
            manifests[_SETTLED], recent = self._footers, {}
        if _count(recent) or self._values:
            has_same_keys = _keys(recent) == _keys(self._recent) and self._values.keys() == self._earlier_values.keys()
            manifests[_RECENT] = None if has_same_keys and not self._has_new_values else (recent, self._values)
        return manifests


def _count(by_source: _BySource) -> int:
    return sum(map(len, by_source.values()))


def _keys(by_source: _BySource) -> dict[str, set[str]]:
    return {source: set(footers) for source, footers in by_source.items() if footers}
