"""What the planner knows: of the sources before a run, and of each stage once it has finished."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from cascade_dagster.columns.frames import Size, compacted
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.formats.base import Bounds
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.tasks import Part
from cascade_dagster.shuffle.blocks import Ranges

BoundsOfColumn = Callable[[str], Sequence[Bounds | None]]
"""Given a column, returns its least and greatest values in each part of a source, where those are known."""

_MAX_KEPT_KEYS = 1 << 16
_SEGMENTS = 24


@dataclass(frozen=True)
class SourceStatistics:
    parts: Sequence[Part]
    """Splits, slices of a table or blocks, less those that the flow's filters rule out."""
    file_identities: Sequence[str | None]
    """For each part, the file that it belongs to. A table in memory has none."""
    size: Size
    has_reliable_size: bool = True
    skipped_rows: int = 0
    bounds: BoundsOfColumn | None = None
    by_file: bool = False
    """Whether the rows that come from each of its files are to be cached apart."""
    can_sample: bool = True


@dataclass(frozen=True)
class Sample:
    """What a few batches say of a pipeline: its whole `size`, and how the values of some keys are spread."""

    size: Size
    rows: int = 0
    """The rows in the sample, of which the figures below are taken."""
    distinct: int = 0
    seen_once: int = 0
    """The keys that are in just one segment of the sample."""
    seen_twice: int = 0
    commonest_share: float = 0
    null_share: float = 0
    keys: pl.DataFrame = field(default_factory=pl.DataFrame)

    @classmethod
    def of(cls, size: Size, keys: pl.DataFrame, *, keeps_keys: bool) -> Sample:
        """With `keeps_keys` it has the keys themselves, from which a sort takes its ranges, in place of figures."""
        if keys.is_empty():
            return cls(size, keys=keys)
        if keeps_keys:
            return cls(size, keys=compacted(keys.gather_every(1 + keys.height // _MAX_KEPT_KEYS)))
        rows, segments = hidden("rows"), hidden("segments")
        run = pl.struct(pl.all()).rle_id().cast(pl.Int64)  # No segment may end within a run of one key.
        segmented = keys.lazy().with_columns((run * _SEGMENTS // (run.max() + 1)).alias(segments))
        by_key = segmented.group_by(keys.columns).agg(pl.len().alias(rows), pl.col(segments).n_unique()).collect()
        return cls(
            size,
            rows=keys.height,
            distinct=by_key.height,
            seen_once=int((by_key[segments] == 1).sum()),
            seen_twice=int((by_key[segments] == 2).sum()),
            commonest_share=by_key[rows].to_numpy().max() / keys.height,
            null_share=keys.select(pl.any_horizontal(pl.all().is_null()).mean()).item(),
        )

    def distinct_among(self, rows: float) -> float:
        """Returns the number of keys to expect in so many rows, by Chao's estimator.

        Counting segments and not rows keeps sorted keys, which all repeat close by, from seeming few.
        """
        unseen = self.seen_once * (self.seen_once - 1) / (2 * (self.seen_twice + 1))
        if rows <= self.rows or not unseen:
            return min(self.distinct, rows)
        return self.distinct - unseen * math.expm1(-(rows - self.rows) * self.seen_once / (self.rows * unseen))


@dataclass(frozen=True)
class Measured:
    """What the planner learns from a finished stage."""

    size: Size
    blocks: int = 0
    sample: Sample | None = None
    distinct_keys: float = 0
    has_hot_keys: bool = False
    ranges: Ranges | None = None


@dataclass(frozen=True)
class Statistics:
    """`stages` has what the finished ones measured, by id. `expected_rows` are what earlier runs suggest for nodes."""

    sources: Mapping[Node, SourceStatistics]
    stages: Mapping[str, Measured] = field(default_factory=dict)
    expected_rows: Mapping[Node, float] = field(default_factory=dict)
