"""Keeps a new file's sheet from its inspection until it is read, so that one run need not parse it twice."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

import polars as pl

from cascade_dagster.connectors.formats.excel.workbooks import Sheet

_waiting: weakref.WeakKeyDictionary[LoadedSheet, int] = weakref.WeakKeyDictionary()
"""The compressed size of each sheet that this process holds."""


class LoadedSheet:
    """Holds a sheet's cells, compressed. A pickled copy is empty, so cells never reach the store or a worker."""

    def __init__(self) -> None:
        self._held: tuple[Sheet, dict[int, bytes]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedSheet, ()

    def hold(self, sheet: Sheet, max_total_bytes: float) -> None:
        """Holds the sheet, unless all those that are waiting to be read would then take more than the limit."""
        columns = {
            position: cells.write_ipc(None, compression="zstd").getvalue() for position, cells in sheet.columns.items()
        }
        size = sum(map(len, columns.values()))
        if size + sum(list(_waiting.values())) <= max_total_bytes:
            self._held, _waiting[self] = (replace(sheet, columns={}), columns), size

    def take(self) -> Sheet | None:
        """Returns the sheet, if it is held, and lets go of it."""
        held, self._held = self._held, None
        if held is None:
            return None
        _waiting[self] = 0
        sheet, columns = held
        return replace(sheet, columns={position: pl.read_ipc(cells) for position, cells in columns.items()})
