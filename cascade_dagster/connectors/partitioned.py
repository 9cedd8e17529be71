"""The interface of a writer that puts rows into files by their values, as `partition_by` and `bucket_by` ask."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import polars as pl

from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.hidden import hidden

COMPUTED_KEY = hidden("partition")
"""A column that stands for the keys which are not columns of the rows, such as a bucket, or the day of a time."""


class PartitioningWriter(ABC):
    """A `TaskWriter` whose `write` puts consecutive frames into one file for as long as their file keys are equal.

    The engine brings equal keys together only to get few files. The writer must place any rows rightly.
    """

    @property
    @abstractmethod
    def file_keys(self) -> Keys:
        """The columns that decide a row's file. The last may be `COMPUTED_KEY`."""

    @abstractmethod
    def computed_key(self, rows: pl.DataFrame) -> pl.Series:
        """Returns the values of `COMPUTED_KEY`, as unsigned 64-bit integers."""


def peeked(frames: Iterator[pl.DataFrame]) -> Iterable[pl.DataFrame]:
    """Returns the frames, in a list if there is only one. Formats write that faster than a stream."""
    first_frames = deque(islice(frames, 2))

    def all_frames() -> Iterator[pl.DataFrame]:
        while first_frames:  # Taking them out lets each be freed once it is written.
            yield first_frames.popleft()
        yield from frames

    return list(first_frames) if len(first_frames) < 2 else all_frames()
