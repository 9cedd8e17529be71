"""Chooses fragments to merge, of an aggregate's states or an output's small files, so that they do not grow ever more.

The price is that a file which changes or goes takes the whole fragment with it, whose other files are then read again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from cascade_dagster.columns.frames import MIB
from cascade_dagster.incremental.cached import CachedResult, Fragment
from cascade_dagster.logical import nodes as n
from cascade_dagster.physical.query import StoredFiles

SMALL_FRAGMENT_BYTES = 4 * MIB
MAX_SMALL_FRAGMENTS = 24
MAX_FRAGMENTS_OF_STATES = 16
_MAX_FRAGMENTS_WHILE_FILES_GO = 64
_FRAGMENTS_PER_FOLD = 8
_FRAGMENT_OVERHEAD_BYTES = 16 * 1024  # Opening a fragment takes about as long as merging this much.
_MIN_FILE_BYTES_PER_STATE_BYTE = 256


def plan_folds(
    result: CachedResult, previous: CachedResult, sources: Sequence[n.BoundSource], stored_files: StoredFiles | None
) -> list[list[Fragment]]:
    """Returns groups of the result's fragments. Those of the fewest files go first, and of those the oldest."""
    # In a sliding window the oldest file goes each day, and a fold would soon be undone.
    files_go = len(result.fragments) < len(previous.fragments)
    limit = MAX_SMALL_FRAGMENTS if stored_files else MAX_FRAGMENTS_OF_STATES
    if files_go:
        limit = _MAX_FRAGMENTS_WHILE_FILES_GO
    if len(result.fragments) < limit:
        return []
    file_sizes = [source.files or {} for source in sources]
    records = (record for fragment in result.fragments for record in fragment.records)
    files_by_partition = Counter(map(stored_files.partition, records) if stored_files else ())

    def is_worth_folding(fragment: Fragment) -> bool:
        stored_bytes = fragment.blocks.size.bytes
        if stored_files:
            stored_bytes = sum(stored_files.size(record).bytes for record in fragment.records)
            partitions = set(map(stored_files.partition, fragment.records))
            # Where each day has folders of its own, a fold would leave as many files as it found.
            crowded = sum(files_by_partition[partition] >= _FRAGMENTS_PER_FOLD for partition in partitions)
            if not 0 < stored_bytes < SMALL_FRAGMENT_BYTES * len(partitions) or 2 * crowded <= len(partitions):
                return False
        file_bytes = sum(file_sizes[file.source].get(file.identity, 0) for file in fragment.files)
        return file_bytes < _MIN_FILE_BYTES_PER_STATE_BYTE * (stored_bytes + _FRAGMENT_OVERHEAD_BYTES)

    candidates = list(filter(is_worth_folding, result.fragments))
    candidates.sort(key=lambda fragment: len(fragment.files))
    folds: list[list[Fragment]] = []
    while len(candidates) + len(folds) >= limit and len(candidates) > 1:
        folds.append(candidates[:_FRAGMENTS_PER_FOLD])
        del candidates[:_FRAGMENTS_PER_FOLD]
    return folds
