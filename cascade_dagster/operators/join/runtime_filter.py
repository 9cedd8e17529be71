"""The operator that filters one side of a join by the keys of the other, and the forms that those keys can take.

`physical/strategies/runtime_filters.py` decides where one goes, and in which form.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.join import bloom
from cascade_dagster.operators.join.joins import broadcast_reservation, join_broadcast, load_broadcast
from cascade_dagster.operators.join.matching import JoinSpec
from cascade_dagster.operators.meters import Meter
from cascade_dagster.operators.scan.reading import first_read
from cascade_dagster.operators.tasks import Task, WithSideInput

_MAX_IN_LIST_KEYS = 10_000  # Polars makes the hash table of an `is_in` anew for each row group.


@node
class RuntimeFilter(WithSideInput):
    """Filters its input by whether each row's `keys` are among those of a join's build side, its side input."""

    keys: Keys
    representation: Representation

    is_row_wise: ClassVar[bool] = True
    gains_from_fusion: ClassVar[bool] = True

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def broadcast_rows(self) -> float:
        return self.side_input.size.rows if self.representation.has_hash_table else 0

    def source_of(self, column: str) -> str:
        return column

    def reservation(self, budget: Budget) -> Reservation | None:
        return self.representation.reservation(self.side_input.size)

    def batches(self, task: Task) -> Batches:
        return self.representation.filter_batches(task, self, task.input(self))

    def query(self, task: Task, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        return self.representation.filter_query(task, self, inputs[0])


class Representation(ABC):
    """A form of the build side's keys against which rows can be tested."""

    has_hash_table: ClassVar[bool]

    @abstractmethod
    def reservation(self, side_input: Size) -> Reservation | None: ...

    @abstractmethod
    def filter_batches(self, task: Task, operator: RuntimeFilter, batches: Batches) -> Batches: ...

    @abstractmethod
    def filter_query(self, task: Task, operator: RuntimeFilter, rows: pl.LazyFrame) -> pl.LazyFrame: ...


class _Bloom(Representation):
    """Lets a few rows pass that match nothing, and so is right only before the join itself."""

    has_hash_table = False

    def filter_query(self, task: Task, operator: RuntimeFilter, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Lets every row pass. A query is faster without the call into Python."""
        return rows


@dataclass(frozen=True)
class StoredBloom(_Bloom):
    """For a build side that is too large to broadcast. The side input has the words of a filter that stages built."""

    def reservation(self, side_input: Size) -> Reservation:
        return Reservation(fixed=side_input.bytes)

    def filter_batches(self, task: Task, operator: RuntimeFilter, batches: Batches) -> Batches:
        stored, meter = operator.side_input, task.meter(operator)

        def read() -> bloom.Words:
            return bloom.union(task.read(task.fetch_locally(stored.blocks)), int(stored.size.rows))

        words, was_read = task.cached(operator.tag, read, stored.size.bytes)
        meter.loads += was_read
        return bloom.filtered(batches, operator.keys, words, meter)


@dataclass(frozen=True)
class LocalBloom(_Bloom):
    """Each process builds it from a broadcast side, whose hash table would miss the processor's caches."""

    build_schema: Schema
    build_keys: Keys

    def reservation(self, side_input: Size) -> None:
        """The join after it reserves the rows, beside which the filter is small."""

    def filter_batches(self, task: Task, operator: RuntimeFilter, batches: Batches) -> Batches:
        if first_read(operator).only_heads:  # A sample has too few rows to pay for building the filter.
            return batches
        build_side = load_broadcast(task, operator, self.build_schema)
        word_count = bloom.word_count_for(build_side.size.rows)

        def build() -> bloom.Words:
            return bloom.build(task.read(build_side), self.build_keys, word_count)

        words, _ = task.cached(operator.tag, build, bloom.WORD_BYTES * word_count)
        # The run's Bloom figures are about rows that were kept from a shuffle, so these are not counted there.
        return bloom.filtered(batches, operator.keys, words, Meter())


@dataclass(frozen=True)
class ExactSet(Representation):
    """The keys themselves, which makes the filter a broadcast semi or anti join. A `prefilter` is tested first."""

    spec: JoinSpec
    prefilter: LocalBloom | None

    has_hash_table = True

    def reservation(self, side_input: Size) -> Reservation:
        return broadcast_reservation(side_input)

    def filter_batches(self, task: Task, operator: RuntimeFilter, batches: Batches) -> Batches:
        if self.prefilter:
            batches = self.prefilter.filter_batches(task, operator, batches)
        return join_broadcast(task, operator, self.spec, 1, batches)

    def filter_query(self, task: Task, operator: RuntimeFilter, rows: pl.LazyFrame) -> pl.LazyFrame:
        key_set = load_broadcast(task, operator, self.spec.schemas[1]).frame
        if len(operator.keys) > 1 or key_set.height > _MAX_IN_LIST_KEYS:
            return self.spec.polars_join(rows, key_set.lazy(), build_side=1)
        # As a condition it reaches the scan, which then decodes the other columns only for the rows that pass.
        listed = key_set[self.spec.keys[1][0]].implode()
        is_listed = pl.col(operator.keys[0]).is_in(listed, nulls_equal=self.spec.nulls_equal)
        return rows.filter(is_listed if self.spec.is_semi else ~is_listed.fill_null(False))
