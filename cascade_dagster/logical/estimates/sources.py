"""What a source's footers and a few of its batches say about its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.sources import Split
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.formulas import Formula

_SAMPLED_PLACES = 4
_ROWS_PER_PLACE = 25_000
_MAX_BYTES_PER_PLACE = 4 * MIB
_SPLIT_BYTES = 8 * MIB
_MAX_DECODED_BYTES = 32 * MIB
_GUESSED_ROWS = 100_000
_MAX_GROWTH_OF_KNOWN_VALUES = 1.1

# A fault in the data is left for the stage that reads it, which names its place or traps it.
_READ_ERRORS = (OSError, CascadeError, *LIBRARY_ERRORS)


class Distinct(NamedTuple):
    """The number of distinct values in a column. Unless it `is_close`, it is only an upper bound."""

    values: float
    is_close: bool


def is_sized(source: n.Node) -> bool:
    """Whether its rows can be counted without running a query."""
    return not (isinstance(source, n.Scan) and source.snapshot.is_read_once)


class SourceEstimates:
    """Each figure is found when it is first asked for. Files are read only where a call says that it `may_read`."""

    def __init__(self, source: n.Node) -> None:
        self._source = source
        self._distinct: dict[str, Distinct] = {}
        self._selectivities: dict[bytes, float | None] = {}

    @cached_property
    def rows(self) -> float:
        source = self._source
        pending = source.pending.rows if isinstance(source, n.BoundSource) and source.pending else 0
        if isinstance(source, n.TableSource):
            return source.frame.height + pending
        if isinstance(source, n.StoredSource):
            return sum(blocks.size.rows for blocks in source.blocks.values()) + pending
        if isinstance(source, n.Scan) and is_sized(source):
            readable = [name for name in source.columns if name not in source.snapshot.unreadable]
            with suppress(*_READ_ERRORS):
                return sum(split.size.rows for split in self._splits(readable[:1])) + pending
        return _GUESSED_ROWS

    def selectivity(self, condition: Formula, *, may_read: bool) -> float | None:
        """Returns the share of a sample that meets the condition, or None if there is no sample."""
        if condition.serialized not in self._selectivities:
            sampled = passed = 0
            with suppress(*_READ_ERRORS):
                for batch in self._sample(sorted(condition.reads), may_read):
                    passed += batch.filter(condition.expr).height
                    sampled += batch.height
            # A sample in which no row passes shows only that few do.
            self._selectivities[condition.serialized] = max(passed, 0.5) / sampled if sampled else None
        return self._selectivities[condition.serialized]

    def distinct(self, column: str, *, may_read: bool) -> Distinct:
        if column not in self._distinct:
            self._distinct[column] = Distinct(self.rows, is_close=False)
            with suppress(*_READ_ERRORS):
                self._distinct[column] = self._count_distinct(column, may_read)
        return self._distinct[column]

    def _count_distinct(self, column: str, may_read: bool) -> Distinct:
        span = self._span(column)
        # Such a range is that of a table's numbered rows, or of references to them, and is taken to have no gaps.
        if span is not None and (span == self.rows or span <= self.rows / 2):
            return Distinct(span, is_close=True)
        most = min(span or self.rows, self.rows)
        hashes = [batch[column].hash() for batch in self._sample([column], may_read) if batch.height]
        if not hashes:
            return Distinct(most, is_close=False)
        sample = pl.concat(hashes)
        seen = sample.n_unique()
        has_seen_all = seen <= _MAX_GROWTH_OF_KNOWN_VALUES * sample.head(len(sample) // 2).n_unique()
        if has_seen_all or len(sample) >= self.rows:
            return Distinct(seen, is_close=True)
        return Distinct(min(most, seen * self.rows / len(sample)), is_close=False)

    def _span(self, column: str) -> int | None:
        """Returns how many integers or dates lie between the column's bounds, where footers record those."""
        source, dtype = self._source, self._source.schema[column]
        if not (isinstance(source, n.Scan) and is_sized(source) and (dtype.is_integer() or dtype == pl.Date)):
            return None
        known = list(filter(None, source.snapshot.bounds(self._splits([column]), column)))
        return max(bounds.high for bounds in known) - min(bounds.low for bounds in known) + 1 if known else None

    def _splits(self, columns: Sequence[str]) -> Sequence[Split]:
        assert isinstance(self._source, n.Scan)
        splits, _ = self._source.snapshot.splits(columns, _SPLIT_BYTES)
        return [split for split in splits if split.size.rows]

    def _sample(self, columns: Sequence[str], may_read: bool) -> Iterator[pl.DataFrame]:
        """Yields batches from a few evenly spaced places, which for a small source are all its rows."""
        source = self._source
        if isinstance(source, n.TableSource):
            stride = max(_ROWS_PER_PLACE, source.frame.height // _SAMPLED_PLACES + 1)
            for start in range(0, source.frame.height, stride):
                yield source.frame.select(columns).slice(start, _ROWS_PER_PLACE)
        elif may_read and isinstance(source, n.Scan) and is_sized(source) and not source.observes_rows:
            splits = self._splits(columns)
            places = min(_SAMPLED_PLACES, len(splits))
            chosen = [splits[(2 * place + 1) * len(splits) // (2 * places)] for place in range(places)]
            source.snapshot.check_fits(chosen, _MAX_DECODED_BYTES)
            # A calendar is sorted, so no part of it tells what a filter on it leaves. It is small, and is read whole.
            is_small = self.rows <= _SAMPLED_PLACES * _ROWS_PER_PLACE
            for split in chosen:
                wanted_rows = self.rows if is_small else _SAMPLED_PLACES * _ROWS_PER_PLACE / places
                rows = min(wanted_rows, _MAX_BYTES_PER_PLACE / max(split.size.width, 1))
                if split.can_scan:  # Other formats may have to be parsed whole.
                    yield split.scan([split]).head(int(rows)).collect()
