"""Writes one file for each value of a sink's file keys, however the values are scattered over a task's rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, empty
from cascade_dagster.columns.keys import Keys, hash_keys
from cascade_dagster.connectors.partitioned import COMPUTED_KEY, PartitioningWriter
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.rowwise import RowWiseOperator
from cascade_dagster.operators.spill import chunks, spill_time, spilled
from cascade_dagster.operators.tasks import Task
from cascade_dagster.operators.write.writing import WRITER, WriteOutput, WriterCall, weight_of
from cascade_dagster.shuffle.blocks import Blocks, BlockWriter
from cascade_dagster.shuffle.routing import Routes

MAX_FILE_BYTES = 2048 * MIB
"""As the rows measure in memory. A value with more gets several files, which tasks can write side by side."""

_CHUNKS_HELD_PER_FILE = 2  # A writer looks at the next chunk to see whether the file ends.


@node
class AddComputedKey(RowWiseOperator):
    writer: PartitioningWriter

    keeps_rows = True

    def deciding_values(self) -> dict[str, Any]:
        """The writer's settings are in the digest of the stage, and its folder differs in every run."""
        return super().deciding_values() | {"writer": None}

    def apply(self, batch: pl.DataFrame) -> pl.DataFrame:
        return batch.with_columns(self.writer.computed_key(batch).alias(COMPUTED_KEY))


@node
class WritePartitioned(WriteOutput):
    """Rows that fit in memory are divided there. Others are spilled by key, and streamed back one file at a time.

    Each file has its rows in the order in which they came.
    """

    keys: Keys

    def batches(self, task: Task) -> Batches:
        self._write_on_threads(task, self._calls(task, min(task.memory_limit, WRITER.most)))
        yield from ()

    def _calls(self, task: Task, limit: float) -> Iterator[WriterCall]:
        meter, writer = task.meter(self), task.block_writer(task.spill_folder)
        numbers: dict[int, int] = {}
        has_huge_rows = False
        for chunk, is_last in chunks(task, task.input(self), limit, partial(weight_of, task)):
            meter.rows_out += chunk.height
            if is_last and not numbers:
                parts = chunk.partition_by(self.keys)[::-1]
                del chunk
                while parts:
                    yield self._as_call(task, parts.pop())
            else:
                has_huge_rows |= weight_of(task, chunk) > 1
                with spill_time(meter):
                    self._spill(chunk, numbers, writer)
                del chunk
        if numbers:
            chunk_limit = limit / (_CHUNKS_HELD_PER_FILE * self.threads)
            for of_key in spilled(task, self, writer).by_partition(len(numbers)):
                for of_file in of_key.divided(math.ceil(of_key.size.bytes / MAX_FILE_BYTES) or 1):
                    yield WriterCall(_read_back(task, of_file, chunk_limit), has_huge_rows)
        if self.even_if_empty and not meter.rows_out:
            yield self._as_call(task, empty(self.schema))

    def _spill(self, chunk: pl.DataFrame, numbers: dict[int, int], writer: BlockWriter) -> None:
        """Writes blocks for each key. `numbers` has each key's number by its hash, in the order of their first rows."""
        hashes = hash_keys(chunk, self.keys, seed=0)
        distinct = hashes.unique(maintain_order=True)
        of_distinct = [numbers.setdefault(key, len(numbers)) for key in distinct]
        of_rows = hashes.replace_strict(distinct, np.array(of_distinct, np.uint32))
        Routes(of_rows.to_numpy(), len(numbers)).write(chunk, writer)


def _read_back(task: Task, blocks: Blocks, limit: float) -> Iterable[pl.DataFrame]:
    for chunk, _ in chunks(task, task.read(blocks), limit, partial(weight_of, task)):
        yield chunk
        del chunk
