"""What one run has found at its sources, so that all its ops read the same version of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cascade_dagster.pipes.params import fill
from cascade_dagster.storage import files
from cascade_dagster.storage.base import Memo
from cascade_dagster.storage.manifests import Writer

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshots:
    """The `Reader` of one run of a flow, under one partition key."""

    params: Mapping[str, Any]
    writer: Writer
    found: dict[str, Any] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    memo: Memo | None = None

    def path(self, template: str) -> str:
        return files.absolute(fill(template, self.params))

    def once(self, key: str, find: Callable[[], T]) -> T:
        if key not in self.found:
            self.found[key] = find()
        self.asked.add(key)
        value: T = self.found[key]
        return value
