"""The last operator of each task: it writes blocks for a later phase, or an output's files."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import polars as pl

from cascade_dagster.engine.blocks import Blocks
from cascade_dagster.engine.budget import Budget, Reservation
from cascade_dagster.engine.routing import Router
from cascade_dagster.engine.spill import chunks
from cascade_dagster.engine.tasks import Operator, Task
from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, TEXT, Batches, empty, has_objects, hidden, typical_width
from cascade_dagster.objects.tokens import census
from cascade_dagster.plan.keys import hash_keys
from cascade_dagster.plan.nodes import node
from cascade_dagster.storage import buckets, files, folders
from cascade_dagster.storage.commits import StagedFile
from cascade_dagster.storage.targets import Target

_SHUFFLE_BUFFER = 96 * MIB
_FILE_BYTES = 96 * MIB
WRITER = Reservation(factor=3, most=_FILE_BYTES)


@node
class Drain(Operator):
    """Runs its input only for its traps."""

    def batches(self, task: Task) -> Batches:
        return (batch.clear() for batch in task.input(self))


@node
class WriteBlocks(Operator):
    """Stores rows in their order, in blocks of at most `block_rows`."""

    block_rows: int | None = None

    def batches(self, task: Task) -> Batches:
        writer = task.block_writer()
        for chunk, _ in chunks(task, task.input(self), task.batch_bytes):
            for block in chunk.iter_slices(self.block_rows or chunk.height):
                writer.write(block)
        task.report.output = writer.finish()
        task.meter(self).rows_out += int(task.report.output.size.rows)
        yield from ()


@dataclass
class MapOutput:
    blocks: Blocks
    heavy: dict[int, pl.DataFrame]


@node
class WriteShuffle(Operator):
    router: Router

    def reservation(self, budget: Budget) -> Reservation:
        """Putting the rows in order copies all their columns, but of text only the views."""
        copied = typical_width({name: dtype for name, dtype in self.schema.items() if dtype not in TEXT})
        return Reservation(factor=2 + 1.5 * copied / typical_width(self.schema), most=_SHUFFLE_BUFFER)

    def batches(self, task: Task) -> Batches:
        writer, regroups, heavy = None, False, dict[int, pl.DataFrame]()
        for chunk, is_last in chunks(task, task.input(self), min(task.hold, _SHUFFLE_BUFFER)):
            if writer is None:
                # Each chunk has a block of each partition, and on S3 each block would cost its reader a request.
                regroups = files.is_remote(task.run.scratch) and not is_last
                writer = task.block_writer(task.own_disk if regroups else None)
            routes = self.router.route(chunk)
            routes.write(chunk, writer)
            heavy |= routes.heavy
            del chunk, routes
        blocks = writer.finish() if writer else Blocks()
        task.report.output = MapOutput(_regrouped(task, blocks) if regroups else blocks, heavy)
        task.meter(self).rows_out += int(task.report.output.blocks.size.rows)
        yield from ()


def _regrouped(task: Task, local: Blocks) -> Blocks:
    """Moves a map's blocks to the scratch storage, with each partition's rows together."""
    writer, ordered = task.block_writer(), local[np.lexsort((local.index["hot_key"], local.index["partition"]))]
    groups, starts = np.unique(ordered.index[["partition", "hot_key"]], return_index=True)
    for (partition, hot_key), start, stop in zip(groups.tolist(), starts, [*starts[1:], None], strict=True):
        for batch in task.read(ordered[start:stop]):
            writer.write(batch, partition, hot_key)
    files.remove(local.paths[0])
    return writer.finish()


@dataclass
class WrittenFiles:
    files: list[StagedFile]
    tokens: dict[int, str]

    @classmethod
    def joined(cls, parts: Sequence[WrittenFiles]) -> WrittenFiles:
        tokens = {token: meaning for part in parts for token, meaning in part.tokens.items()}
        return cls([file for part in parts for file in part.files], tokens)


@node
class WriteFiles(Operator):
    """Files are written on `threads` while the next rows are made: several, if the task has the machine to itself."""

    threads: int
    target: Target
    staging: str
    hashes_rows: bool
    allows_pickles: bool = False
    even_if_empty: bool = False

    def reservation(self, budget: Budget) -> Reservation:
        return WRITER

    def batches(self, task: Task) -> Batches:
        limit, pending = min(task.hold, _FILE_BYTES) / self.threads, deque[Future[list[WrittenFiles]]]()
        written = []
        with ThreadPoolExecutor(self.threads) as pool:
            for chunk, _ in chunks(task, task.input(self), limit):
                task.meter(self).rows_out += chunk.height
                pending.append(pool.submit(self._write_chunk, task, chunk))
                del chunk
                if len(pending) > self.threads:
                    written += pending.popleft().result()
            written += (file for future in pending for file in future.result())
        if self.even_if_empty:  # so that any reader finds the columns
            written.append(self._write(task, empty(self.schema), "", 0 if self.target.buckets else None))
        task.report.output = WrittenFiles.joined(written)
        yield from ()

    def _write_chunk(self, task: Task, chunk: pl.DataFrame) -> list[WrittenFiles]:
        return [self._write(task, rows, folder, bucket) for folder, bucket, rows in self._divided(chunk)]

    def _divided(self, chunk: pl.DataFrame) -> list[tuple[str, int | None, pl.DataFrame]]:
        by, layout = self.target.partition_by, self.target.buckets
        if not by and not layout:
            return [("", None, chunk)]
        bucket = buckets.bucket_numbers(chunk[layout.column], layout.count) if layout else pl.lit(None, pl.Int64)
        texts = {hidden(name): pl.col(name).cast(pl.String) for name in by}
        labelled = chunk.with_columns(bucket.alias(hidden("")), **texts)
        return [
            (folders.folder_for(dict(zip(by, values, strict=True))), number, rows)
            for (number, *values), rows in labelled.partition_by(
                hidden(""), *texts, as_dict=True, include_key=False
            ).items()
        ]

    def _write(self, task: Task, rows: pl.DataFrame, folder: str, bucket: int | None) -> WrittenFiles:
        tokens = {token: task.run.token_meanings[token] for token in self._tokens(rows)}
        row_hash = int(hash_keys(rows, tuple(rows.columns), 0).to_numpy().sum()) if self.hashes_rows else None
        path = task.new_path(self.target.format.name, self.staging)
        with files.written_through(path) as destination:
            self.target.format.write(rows.drop(self.target.partition_by) if folder else rows, destination, tokens)
        files.start_sync(path)
        return WrittenFiles([StagedFile(path, rows.height, folder, bucket, row_hash)], tokens)

    def _tokens(self, rows: pl.DataFrame) -> set[int]:
        found = set()
        for name in (name for name, dtype in self.schema.items() if has_objects(dtype)):
            tokens, unregistered = census(rows[name])
            if unregistered and not self.allows_pickles:
                raise CascadeError(
                    f"column {name!r} holds a {unregistered}, which has no token, and stored outputs hold no pickles; "
                    "register the class in a cd.TokenRegistry, or drop the column"
                )
            found |= tokens
        return found
