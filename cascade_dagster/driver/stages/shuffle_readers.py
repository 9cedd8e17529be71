"""Makes the reduce tasks of a shuffle, with a branch of its own for each hot key.

Map tasks set apart the keys that are heavy in their batches. From their counts one table of hot keys is frozen, and
every input is then read by it: a hot key's rows go to its branch, wherever they were written, and to no ordinary task.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.driver.stages.results import HotKeyBlocks, Shuffled
from cascade_dagster.operators.aggregate.reducing import Combine, Reduce
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.join.joins import CoGroup
from cascade_dagster.operators.join.searches import NearestRow
from cascade_dagster.operators.scan.reading import KeyFiltered, Read
from cascade_dagster.operators.tasks import Operator, Part, substituted
from cascade_dagster.physical.nodes import ReadStage
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import scaled

_MAX_OVERFILL = 1.2  # Coalesced partitions may exceed a task's planned size by this factor.


class _SplitKey(NamedTuple):
    """A hot key whose largest side is shared out among tasks."""

    reader: Operator
    """The shuffle's reader, with a partial step below each aggregate."""
    top: Operator
    """The highest operator of that which the shares run."""
    shares: list[Operator]

    @property
    def needs_merging(self) -> bool:
        return self.top is not self.reader


class ShuffleReaders:
    """The tasks that run `reader`, whose leaves are the shuffle's sides, on all its rows."""

    def __init__(self, reader: Operator, shuffled: Shuffled, budget: Budget) -> None:
        self._reader = reader
        self._shuffled = shuffled
        self._budget = budget
        self._partition_count = count = shuffled.shuffle.partitions
        leaves = (operator for operator in reader.tree() if isinstance(operator, ReadStage))
        self._leaves = sorted(leaves, key=lambda leaf: leaf.side)
        hot_digests = np.array([key.digest for key in shuffled.hot_keys], np.uint64)
        self._ordinary_blocks = [
            blocks[~np.isin(blocks.index["hot_key"], hot_digests)].by_partition(count) for blocks in shuffled.sides
        ]
        sizes = [sum(blocks.size.bytes for blocks in sides) for sides in zip(*self._ordinary_blocks, strict=True)]
        min_tasks = max(2 * budget.slots, shuffled.shuffle.min_tasks)
        self._runs = _coalesced(sizes, _MAX_OVERFILL * min(shuffled.shuffle.task_bytes, sum(sizes) / min_tasks))
        # A hot key's share is about as large as an ordinary task, unless those have next to nothing.
        self._share_bytes = max(sum(sizes) / len(self._runs), shuffled.metrics.bytes / (4 * max(len(self._runs), 2)))

    def partial_tasks(self) -> list[Operator]:
        """Returns the shares of those hot keys whose results must be merged."""
        tasks = []
        for split in map(self._split, self._shuffled.hot_keys):
            if split and split.needs_merging:
                tasks += split.shares
        return tasks

    def tasks(self, partials: Iterator[Blocks]) -> tuple[list[Operator], list[str]]:
        """Returns the tasks, hottest first, and each hot key's treatment. `partials` are what `partial_tasks` wrote."""
        tasks, treatments = list[Operator](), []
        for key in self._shuffled.hot_keys:
            split = self._split(key)
            if split is None:
                tasks.append(substituted(self._reader, self._hot_key_reads(key).get))
                treatments.append("a task of its own")
            elif split.needs_merging:
                parts = tuple(next(partials) for _ in split.shares)
                read = Read(tag=split.top.tag.but("read partial results"), schema=split.top.schema, parts=parts)
                tasks.append(substituted(split.reader, {**self._hot_key_reads(key), split.top: read}.get))
                treatments.append(f"split {len(split.shares)} ways, partial results merged")
            else:
                tasks += split.shares
                replicates = any(isinstance(operator, CoGroup) for operator in split.reader.tree())
                treatments.append(
                    f"split {len(split.shares)} ways{', the other side replicated' if replicates else ''}"
                )
        for run in self._runs:
            tasks += self._ordinary_tasks(run)
        return tasks, treatments

    def _ordinary_tasks(self, partitions: range) -> list[Operator]:
        max_bytes = self._shuffled.shuffle.max_task_bytes
        if not max_bytes:
            return [substituted(self._reader, self._ordinary_reads(partitions).get)]
        (leaf,) = self._leaves
        blocks = self._blocks_of(leaf.side, partitions)
        shares = blocks.divided(math.ceil(blocks.size.bytes / max_bytes) or 1) or [blocks]
        assert leaf is self._reader
        return [self._read(leaf, [share]) for share in shares]

    def _blocks_of(self, side: int, partitions: range) -> Blocks:
        """Returns one input's ordinary blocks of these partitions, in the order in which they were written."""
        by_partition = self._ordinary_blocks[side]
        index = np.concatenate([by_partition[number].index for number in partitions])
        return replace(by_partition[0], index=index[np.lexsort((index["offset"], index["file"]))])

    def _read(self, leaf: ReadStage, parts: Sequence[Part], *, is_replica: bool = False) -> Read:
        number = self._shuffled.metrics.number
        return Read(tag=leaf.tag, schema=leaf.schema, parts=tuple(parts), shuffle=number, is_replica=is_replica)

    def _partition_of(self, key: HotKeyBlocks) -> int:
        return int(scaled(key.digest, self._partition_count))

    def _ordinary_reads(self, partitions: range) -> dict[Operator, Operator]:
        """Returns what each leaf reads of these partitions, which is all but the strays of hot keys."""
        hot_values = [key.value for key in self._shuffled.hot_keys if self._partition_of(key) in partitions]
        reads: dict[Operator, Operator] = {}
        for leaf, keys in zip(self._leaves, self._shuffled.keys, strict=True):
            blocks = self._blocks_of(leaf.side, partitions)
            excluded = [value.rename(dict(zip(value.columns, keys, strict=True))) for value in hot_values]
            part = KeyFiltered(blocks, keys, pl.concat(excluded), present=False) if excluded else blocks
            reads[leaf] = self._read(leaf, [part])
        return reads

    def _hot_key_reads(self, key: HotKeyBlocks, *, is_replica: bool = False) -> dict[Operator, Operator]:
        """Returns what each leaf reads to get all the key's rows."""
        return {
            leaf: self._read(leaf, [key.sides[leaf.side], self._strays(leaf.side, key)], is_replica=is_replica)
            for leaf in self._leaves
        }

    def _strays(self, side: int, key: HotKeyBlocks) -> Part:
        """Returns the key's rows from batches in which it was not heavy. They lie in its ordinary partition."""
        partition = self._ordinary_blocks[side][self._partition_of(key)]
        return KeyFiltered(partition, self._shuffled.keys[side], key.value, present=True)

    def _split(self, key: HotKeyBlocks) -> _SplitKey | None:
        """Returns None if the key is too small to split, or its operators need all its rows together."""
        leaf = max(self._leaves, key=lambda leaf: key.sides[leaf.side].size.rows)
        blocks = key.sides[leaf.side]
        count_by_bytes = blocks.size.bytes / max(self._share_bytes, 1)
        count_by_pairs = min(key.pairs / self._shuffled.metrics.rows, 2 * self._budget.slots)
        shares = blocks.divided(math.ceil(max(count_by_bytes, count_by_pairs)))
        reader = substituted(self._reader, self._with_partial_step)
        path = _path_up(leaf, reader)
        top = _highest_shareable(path)
        if len(shares) < 2 or not (top is reader or isinstance(top, Combine)):
            return None
        path = path[: path.index(top) + 1]
        first, *others = shares
        tasks = [self._share(key, path, self._read(leaf, [first, self._strays(leaf.side, key)]), is_first=True)]
        tasks += (self._share(key, path, self._read(leaf, [share]), is_first=False) for share in others)
        return _SplitKey(reader, top, tasks)

    def _share(self, key: HotKeyBlocks, path: Sequence[Operator], read: Read, *, is_first: bool) -> Operator:
        """Returns the path's operators above the read of one share. Their other inputs get all of the key's rows."""
        whole_reads = self._hot_key_reads(key, is_replica=not is_first)
        task: Operator = read
        for below, operator in pairwise(path):
            shared_side = operator.inputs.index(below)
            inputs = [substituted(child, whole_reads.get) for child in operator.inputs]
            if not is_first:
                inputs = list(map(_as_replica, inputs))
            inputs[shared_side] = task
            task = replace(operator, inputs=tuple(inputs))
            if not is_first and isinstance(task, CoGroup):
                # Only the first share gives the unmatched rows of the replicated side.
                keeps = tuple(kept and side == shared_side for side, kept in enumerate(task.spec.keeps_unmatched))
                task = replace(task, spec=replace(task.spec, keeps_unmatched=keeps))
        return task

    def _with_partial_step(self, operator: Operator) -> Operator | None:
        if not (isinstance(operator, Reduce) and operator.from_rows):
            return None
        below = replace(operator, inputs=(substituted(operator.inputs[0], self._with_partial_step),))
        return below.after_combining(self._budget)


def range_readers(sort: Operator, shuffled: Shuffled) -> list[Operator]:
    """Returns the tasks of a shuffle by range, in sort order.

    Each range has two partitions: the rows below its bound, and the rows equal to it. The latter are in order already,
    so if they are many, any number of tasks can share them without sorting.
    """
    (blocks,) = shuffled.sides
    leaf, count = sort.inputs[0], shuffled.shuffle.partitions
    partitions, even_rows = blocks.by_partition(2 * count), blocks.size.rows / count

    def read(*parts: Blocks) -> Read:
        return Read(tag=leaf.tag, schema=leaf.schema, parts=(Blocks.joined(parts),), shuffle=shuffled.metrics.number)

    tasks: list[Operator] = []
    for below, equal in zip(partitions[::2], partitions[1::2], strict=True):
        if equal.size.rows > even_rows / 2:
            if below.size.rows:
                tasks.append(replace(sort, inputs=(read(below),)))
            tasks += map(read, equal.divided(math.ceil(equal.size.rows / even_rows)))
        elif below.size.rows or equal.size.rows:
            tasks.append(replace(sort, inputs=(read(below, equal),)))
    return tasks or [replace(sort, inputs=(read(),))]


def _as_replica(tree: Operator) -> Operator:
    """Gives the operators other tags, so that their rows count for their pipe stages only once."""
    return replace(tree, tag=tree.tag.but("copy for a hot key"), inputs=tuple(map(_as_replica, tree.inputs)))


def _coalesced(sizes: Sequence[float], max_bytes: float) -> list[range]:
    """Returns runs of neighbouring partitions that stay within the limit. With a limit of 0, each is a run."""
    starts, filled = [0], 0.0
    for number, size in enumerate(sizes):
        if number and (not max_bytes or (filled and filled + size > max_bytes)):
            starts.append(number)
            filled = 0
        filled += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def _path_up(leaf: Operator, root: Operator) -> list[Operator]:
    below = next((child for child in root.inputs if leaf in child.tree()), None)
    return [root] if below is None else [*_path_up(leaf, below), root]


def _can_be_replicated(tree: Operator) -> bool:
    """Returns whether every share that runs these operators gets the same rows."""
    return all(operator.is_repeatable and not operator.breaks_ties_freely for operator in tree.tree())


def _highest_shareable(path: Sequence[Operator]) -> Operator:
    """Returns how far up the operators give the same rows when each share of the leaf is run by itself."""
    all_or_none_have_rows = True
    for below, operator in pairwise(path):
        if isinstance(operator, CoGroup):
            spec, side = operator.spec, operator.inputs.index(below)
            if not _can_be_replicated(operator.inputs[1 - side]):
                return below
            # Each share of the right side would give a left row once more, or have a nearest row of its own.
            if side == 1 and (not spec.pairs or isinstance(spec.search, NearestRow)):
                return below
            # A replicated row is unmatched if no share matches it. One share can tell only if all are alike.
            keeps_replicated = spec.keeps_unmatched[1 - side]
            if keeps_replicated and not (all_or_none_have_rows and spec.where is None):
                return below
            all_or_none_have_rows &= spec.where is None and not keeps_replicated
        elif operator.is_row_wise:
            all_or_none_have_rows &= operator.keeps_rows
        else:
            return below
    return path[-1]
