"""What each finished stage of a run wrote and measured, under its digest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, Size, concat
from cascade_dagster.logical.keys import Keys
from cascade_dagster.operators import bloom
from cascade_dagster.operators.meters import Report
from cascade_dagster.operators.sampling import TakeSample
from cascade_dagster.operators.writing import WriteShuffle
from cascade_dagster.physical.builder import SPREAD_ROWS
from cascade_dagster.physical.stages import Kind, Shuffle, Stage
from cascade_dagster.physical.statistics import Measured, Sample
from cascade_dagster.reporting.metrics import ShuffleMetrics
from cascade_dagster.shuffle.blocks import Blocks

_HOT_FROM_ROWS = 1000
_HOT_FROM_SHARE = 0.5  # of an even partition


@dataclass(frozen=True)
class SetApart:
    """A key that the maps found heavy. `sides` has the blocks that hold only it, for each input."""

    digest: int
    value: pl.DataFrame
    sides: Sequence[Blocks]

    @property
    def rows(self) -> int:
        return int(sum(blocks.size.rows for blocks in self.sides))

    @property
    def pairs(self) -> float:
        most = sorted(blocks.size.rows for blocks in self.sides)[-2:]
        return most[0] * most[1] if len(most) == 2 else 0


@dataclass(frozen=True)
class Shuffled:
    """For each of a shuffle's inputs, its blocks and its keys. `hot_keys` has the hottest first."""

    shuffle: Shuffle
    sides: Sequence[Blocks]
    keys: Sequence[Keys]
    hot_keys: Sequence[SetApart]
    metrics: ShuffleMetrics


@dataclass(frozen=True)
class Result:
    """`reports` are those of its first pipeline's tasks. If they went by file, `units` has each task's files."""

    reports: Sequence[Report] = ()
    units: Sequence[Any] | None = None
    shuffled: Shuffled | None = None

    @property
    def parts(self) -> list[Blocks]:
        return [report.blocks for report in self.reports]

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.joined(self.parts)


@dataclass
class StageStore:
    """`hot_from_rows` is the user's spill threshold, which makes keys hot sooner."""

    hot_from_rows: int | None
    results: dict[str, Result] = field(default_factory=dict)
    measured: dict[str, Measured] = field(default_factory=dict)
    shuffles: list[ShuffleMetrics] = field(default_factory=list)

    def record(
        self, stage: Stage, reports: Sequence[Sequence[Report]], source_rows: float, units: Sequence[Any] | None
    ) -> None:
        """`reports` has those of each pipeline's tasks. A sample stands for `source_rows`."""
        top, own = stage.pipelines[0], reports[0]
        result = Result(own, units)
        written = Size(sum(report.meters[top.tag].rows_out for report in own), sum(b.size.bytes for b in result.parts))
        measured = Measured(written, sum(len(blocks.index) for blocks in result.parts), ranges=_ranges(own))
        if stage.shuffle:
            result = Result(shuffled=(shuffled := self._shuffled(stage, stage.shuffle, reports)))
            measured = Measured(written, has_hot_keys=bool(shuffled.hot_keys))
        elif isinstance(top, TakeSample):
            measured = Measured(written, sample=_sample(top, own, source_rows))
        elif isinstance(top, bloom.SketchKeys):
            measured = Measured(written, distinct_keys=bloom.distinct_keys(result.blocks))
        self.results[stage.digest], self.measured[stage.digest] = result, measured

    def is_news(self, stage: Stage, *, ignores_trifles: bool) -> bool:
        """Whether the rest of the plan may depend on what the stage measured.

        A size that is ignored is also forgotten, or a later plan could undo the stages that ran without knowing it.
        """
        measured = self.measured[stage.digest]
        sizes = (stage.expects, measured.size)
        if ignores_trifles and all(size and size.rows < SPREAD_ROWS and size.bytes < MIB for size in sizes):
            del self.measured[stage.digest]
            return False
        return {Kind.SHUFFLE: measured.has_hot_keys, Kind.WRITE: not measured.size.rows}.get(stage.kind, True)

    def _shuffled(self, stage: Stage, shuffle: Shuffle, reports: Sequence[Sequence[Report]]) -> Shuffled:
        writers = [each for each in stage.pipelines if isinstance(each, WriteShuffle)]
        sides = [Blocks.joined([report.blocks for report in own]) for own in reports]
        for writer, own, blocks in zip(writers, reports, sides, strict=True):
            if blocks.size.rows != (received := sum(report.meters[writer.tag].rows_in for report in own)):
                raise CascadeError(
                    f"a shuffle received {received} rows but wrote {blocks.size.rows}; nothing is committed"
                )
        index = np.concatenate([blocks.index for blocks in sides])
        partitions = index["partition"] // (
            2 if shuffle.by_range else 1
        )  # a bound's rows count for the range before it
        rows, sizes = (
            np.bincount(partitions, index[each], shuffle.partitions).astype(int) for each in ("rows", "bytes")
        )
        number = len(self.shuffles) + 1
        metrics = ShuffleMetrics(
            number,
            stage.origin,
            str(shuffle),
            len(sides),
            [each.label for each in shuffle.serves],
            rows.tolist(),
            sizes.tolist(),
        )
        self.shuffles.append(metrics)

        heavy = {digest: value for own in reports for report in own for digest, value in report.heavy.items()}
        keys = (
            SetApart(digest, value, [blocks[blocks.index["hot_key"] == np.uint64(digest)] for blocks in sides])
            for digest, value in heavy.items()
        )
        least, even = min(_HOT_FROM_ROWS, self.hot_from_rows or _HOT_FROM_ROWS), metrics.rows / max(len(rows), 4)
        # A key that is large on two sides multiplies, so it is hot sooner.
        hot = [key for key in keys if key.rows >= least and max(key.rows, key.pairs) >= _HOT_FROM_SHARE * even]
        return Shuffled(
            shuffle, sides, [each.router.keys for each in writers], sorted(hot, key=lambda key: -key.rows), metrics
        )


def _ranges(reports: Sequence[Report]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    for name, ends in (item for report in reports for chunk in report.ranges for item in chunk.items()):
        found[name] = (min(both := (*ends, *found.get(name, ()))), max(both))
    return found


def _sample(sampler: TakeSample, reports: Sequence[Report], source_rows: float) -> Sample:
    taken = [report.sampled for report in reports if report.sampled]
    size = sum((each.made for each in taken), Size()) * (source_rows / max(sum(each.rows_read for each in taken), 1))
    keys = concat(
        [pl.read_ipc_stream(each.keys) for each in taken if sampler.keys],
        {name: sampler.schema[name] for name in sampler.keys},
    )
    return Sample.of(size, keys, keeps_keys=sampler.keeps_keys)
