"""The hash behind every digest, and the mark for the fields that digests leave out."""

from __future__ import annotations

import dataclasses
from functools import cache
from types import MappingProxyType
from typing import Any

import mmh3

DECIDES_NO_ROWS = MappingProxyType({"decides_rows": False})
"""As `field(metadata=DECIDES_NO_ROWS)`, leaves a field of one of the engine's dataclasses out of digests."""


def digest(*parts: str | bytes) -> str:
    hasher = mmh3.mmh3_x64_128()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest().hex()


def deciding_fields(instance: Any) -> dict[str, Any]:
    """The values of all the fields of a dataclass, but for those that are marked as deciding no rows."""
    cls: type = type(instance)
    return {name: getattr(instance, name) for name in _deciding_names(cls)}


@cache
def _deciding_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.metadata.get("decides_rows", True)]
