"""Settings that hold credentials, such as a database's URI. They must reach no log, plan, error or digest."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Generic, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
_PASSWORD = re.compile(r"://[^:/@]*:(.*)@|(?:password|pwd)=([^&\s]*)", re.IGNORECASE | re.DOTALL)


class Secret(Generic[T]):
    """It prints, compares and is digested as `shown`. Digests pass over an attribute whose name starts with `__`."""

    def __init__(self, value: T, shown: str) -> None:
        self.__value__, self.shown = value, shown

    def reveal(self) -> T:
        return self.__value__

    def __repr__(self) -> str:
        return self.shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self.shown == other.shown

    def __hash__(self) -> int:
        return hash(self.shown)


def passwords_in(uri: str) -> list[str]:
    return [each for found in _PASSWORD.findall(uri) for given in found for each in (given, unquote(given)) if each]


def without_password(uri: str) -> str:
    """The other options stay, since they can choose the host or the schema."""
    bare = re.sub(r"(?i)\w*(?:password|pwd)=[^&\s]*&?", "", uri).rstrip("?&")
    return re.sub(r"(?s)(://[^:/@]*):.*@", r"\1@", bare)


def scrubbed(message: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", message)
    return message
