"""What the formats share whose files can only be read whole: workbooks and JSON documents."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field, replace
from typing import Self

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.formats.base import Format
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

INSPECTION_LOCK = threading.Lock()
"""A source's files are inspected in many threads, but only one at a time may be held whole."""


@dataclass(frozen=True, kw_only=True)
class WholeFileFormat(Format):
    memory_limit: float = field(default=math.inf, compare=False, repr=False, metadata=DECIDES_NO_ROWS)
    """The bytes that inspecting a file may take."""

    def limited_to(self, memory: float) -> Self:
        return replace(self, memory_limit=memory / 2)


def check_fits_whole(path: str, needed_bytes: float, memory_limit: float, remedy: str) -> None:
    if needed_bytes > memory_limit:
        raise CascadeError(
            f"{path} is read whole, which takes {needed_bytes / MIB:,.0f} MiB or more, and memory= leaves "
            f"{memory_limit / MIB:,.0f} MiB for it. Raise memory=, or {remedy}"
        )
