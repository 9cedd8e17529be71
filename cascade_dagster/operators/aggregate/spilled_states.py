"""States that do not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from cascade_dagster.columns.frames import slices
from cascade_dagster.columns.keys import Keys
from cascade_dagster.operators.pieces import Piece, pieces
from cascade_dagster.operators.spill import spill_time, spilled
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.shuffle.blocks import BlockWriter
from cascade_dagster.shuffle.routing import ByHash

_PARTITIONS = 16
_SEED = 0x5B111  # It differs from the shuffle's, and from that of any further split.


class SpilledStates:
    """States go to disk by the hash of their keys as they come, so that few partitions must be split again."""

    def __init__(self, task: Task, operator: Operator, keys: Keys) -> None:
        self._task, self._operator, self._keys = task, operator, keys
        self._writer: BlockWriter | None = None

    @property
    def is_empty(self) -> bool:
        return self._writer is None

    def write(self, states: pl.DataFrame) -> None:
        """Writing copies them several times, so it takes a batch at a time."""
        task, router = self._task, ByHash(self._keys, _PARTITIONS, finds_heavy=False, seed=_SEED)
        self._writer = self._writer or task.block_writer(task.spill_folder)
        for batch in slices(states, task.batch_bytes):
            with spill_time(task.meter(self._operator)):
                router.route(batch).write(batch, self._writer)

    def pieces(self, task: Task) -> Iterator[Piece]:
        assert self._writer is not None
        for partition in spilled(task, self._operator, self._writer).by_partition(_PARTITIONS):
            if partition.size.rows:
                yield from pieces(task, self._operator, [partition], [self._keys])
