"""Brings the rows of each bucket together, and lists the pairs of a join. A bucket is a partition or a key's group."""

from __future__ import annotations

import numpy as np

from cascade_dagster.kernels.instructions import prefetch
from cascade_dagster.kernels.native import Integers, Kernel, RowNumbers

_PREFETCH_DISTANCE = 16


def by_bucket(buckets: RowNumbers, count: int) -> tuple[RowNumbers, RowNumbers]:
    """Returns the row numbers in stable order of their buckets, and where each bucket starts, and then the end."""
    rows, starts = np.empty(len(buckets), np.uint32), np.zeros(count + 2, np.uint32)
    counting_sort(buckets, rows, starts)
    return rows, starts[:-1]


@Kernel
def counting_sort(buckets: RowNumbers, rows: RowNumbers, starts: RowNumbers) -> int:
    """A bucket's cursor is one place further on in `starts`, so that it ends up as the next bucket's start."""
    count = len(buckets)
    for row in range(count):
        prefetch(starts, buckets[min(row + _PREFETCH_DISTANCE, count - 1)] + 2)
        starts[np.int64(buckets[row]) + 2] += 1
    for bucket in range(2, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for row in range(count):
        prefetch(starts, buckets[min(row + 2 * _PREFETCH_DISTANCE, count - 1)] + 1)
        prefetch(rows, starts[np.int64(buckets[min(row + _PREFETCH_DISTANCE, count - 1)]) + 1])
        cursor = np.int64(buckets[row]) + 1
        rows[starts[cursor]] = row
        starts[cursor] += 1
    return 0


@Kernel
def list_pairs(
    buckets: RowNumbers,
    rows: RowNumbers,
    starts: RowNumbers,
    cursor: Integers,
    probe_rows: RowNumbers,
    build_rows: RowNumbers,
) -> int:
    """Pairs each probe row with the rows of its bucket, if it has one, until the outputs are full. Returns the count.

    The `cursor` has the probe row to go on from, and how many of its pairs are listed.
    """
    count, listed, probe_row, done = len(buckets), 0, cursor[0], cursor[1]
    while probe_row < count and listed < len(probe_rows):
        prefetch(starts, buckets[min(probe_row + _PREFETCH_DISTANCE, count - 1)])
        bucket = np.int64(buckets[probe_row])
        if bucket < len(starts) - 1:
            first = np.int64(starts[bucket]) + done
            remaining = np.int64(starts[bucket + 1]) - first
            taken = min(remaining, len(probe_rows) - listed)
            for offset in range(taken):
                probe_rows[listed + offset] = probe_row
                build_rows[listed + offset] = rows[first + offset]
            listed += taken
            if taken < remaining:
                done += taken
                break
        probe_row += 1
        done = np.int64(0)
    cursor[0], cursor[1] = probe_row, done
    return listed
