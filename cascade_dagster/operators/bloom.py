"""A blocked Bloom filter: each key sets a few bits of one 64-bit word, so a test is one memory access."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, ClassVar

import numpy as np
import polars as pl

from cascade_dagster.frames import Batches
from cascade_dagster.logical.keys import Keys, hash_keys
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.meters import Meter
from cascade_dagster.operators.tasks import Operator, Part, Task
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import scaled

Words = np.ndarray[Any, np.dtype[np.uint64]]

_BITS_PER_KEY = 20
_SEED = 0xB100  # not the shuffle's, or a partition's keys would crowd into part of the filter
_SKETCH_SIZE = 1024
_TRIAL_ROWS = 100_000
_LEAST_REMOVED = 0.15
_RETRIAL_EVERY = 8


@cache
def _patterns() -> Words:
    """Five bits for each value of a hash's low 14."""
    bits = np.random.PCG64(0).random_raw((5, 1 << 14)) % np.uint64(64)
    patterns: Words = np.bitwise_or.reduce(np.uint64(1) << bits)
    return patterns


def _positions(batch: pl.DataFrame, keys: Keys, words: int) -> tuple[Any, Words]:
    hashes = hash_keys(batch, keys, _SEED).to_numpy()
    places = scaled(hashes, words)
    return places.view(np.int64), _patterns().take((hashes & np.uint64((1 << 14) - 1)).view(np.int64))


def words_for(keys: float) -> int:
    return max(8, math.ceil(keys * _BITS_PER_KEY / 64))


def filter_of(batches: Batches, keys: Keys, words: int) -> Words:
    bits = np.zeros(words, np.uint64)
    for batch in batches:
        np.bitwise_or.at(bits, *_positions(batch, keys, words))
    return bits


def distinct_keys(sketches: list[Words]) -> float:
    """Hashes are uniform, so the smaller the k-th smallest, the more there are."""
    smallest = np.unique(np.concatenate(sketches))[:_SKETCH_SIZE]
    return len(smallest) if len(smallest) < _SKETCH_SIZE else (_SKETCH_SIZE - 1) * 2.0**64 / float(smallest[-1])


@node
class SketchKeys(Operator):
    keys: Keys

    def batches(self, task: Task) -> Batches:
        smallest = np.empty(0, np.uint64)
        for batch in task.input(self):
            hashes = hash_keys(batch, self.keys, _SEED).to_numpy()
            contenders = hashes if len(smallest) < _SKETCH_SIZE else hashes[hashes < smallest[-1]]
            smallest = np.union1d(smallest, contenders)[:_SKETCH_SIZE]
        task.report.output = smallest
        yield from ()


@node
class BuildBloom(Operator):
    """Writes the filter of this task's keys, to be ORed with the others'."""

    keys: Keys
    words: int

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(fixed=8 * self.words)

    def batches(self, task: Task) -> Batches:
        writer = task.block_writer()
        writer.write(pl.DataFrame({"bits": filter_of(task.input(self), self.keys, self.words)}))
        task.report.output = writer.finish()
        yield from ()


def united(filters: list[Part], words: int, batch_bytes: int) -> Words:
    bits = np.zeros(words, np.uint64)
    for part in filters:
        start = 0
        for batch in part.read(batch_bytes):
            bits[start : start + batch.height] |= batch["bits"].to_numpy()
            start += batch.height
    return bits


@node
class BloomFilter(Operator):
    """Drops rows that cannot match."""

    keys: Keys
    filter: Blocks

    is_row_wise: ClassVar[bool] = True

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(fixed=self.filter.size.bytes)

    def batches(self, task: Task) -> Batches:
        words, meter = int(self.filter.size.rows), task.meter(self)
        bits, loaded = task.state.load(
            self.stage, lambda: united([task.nearby(self.filter)], words, task.batch_bytes), 8 * words
        )
        meter.loads += loaded
        return sifted(task.input(self), self.keys, bits, meter)


def sifted(batches: Batches, keys: Keys, bits: Words, meter: Meter) -> Batches:
    """While the filter removes too little it is off, but for a trial now and then."""
    tested = passed = resting = 0
    for batch in batches:
        if resting:
            resting -= 1
            meter.switched_off += batch.height
            yield batch
            continue
        places, patterns = _positions(batch, keys, len(bits))
        kept = batch.filter(bits.take(places) & patterns == patterns)
        tested, passed = tested + batch.height, passed + kept.height
        if tested >= _TRIAL_ROWS:
            resting = _RETRIAL_EVERY if passed > tested * (1 - _LEAST_REMOVED) else 0
            tested = passed = 0
        yield kept
