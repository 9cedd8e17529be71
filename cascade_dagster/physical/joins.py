"""Chooses how to join: by holding a small side in every task, through a Bloom filter, or as a CoGroup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from cascade_dagster.frames import Size
from cascade_dagster.logical.nodes import Join
from cascade_dagster.operators import bloom
from cascade_dagster.operators.joins import CoGroup, HashJoin, JoinSpec, replica_cost
from cascade_dagster.operators.meters import Stage
from cascade_dagster.operators.reducers import Combine, KeepOne
from cascade_dagster.operators.rowwise import Compute, Filter
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical import sampling
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.planner import SMALL, Planner
from cascade_dagster.physical.streams import Stream

_SIDES = ("left", "right")
_BLOOM_PAYS_FROM = 5  # times as many rows on the large side
_SIFTS_FROM = 20_000
_WORTH_MEASURING = 4  # times too large, by a guess
_NULL_SHARE, _NULL_ROWS = 0.05, 1000


def lower_join(planner: Planner, node: Join, left: Stream, right: Stream) -> Stream:
    return _Join(planner, node, [left, right]).lower()


class _Join:
    def __init__(self, planner: Planner, node: Join, sides: list[Stream]) -> None:
        self.planner, self.node, self.sides = planner, node, sides
        self.spec = JoinSpec(
            schemas=tuple(child.schema for child in node.inputs),
            keys=node.keys,
            output=node.schema,
            pairs=not node.only_filters,
            unmatched=(node.how in ("left", "full", "anti"), node.how in ("right", "full")),
            matched=node.how == "semi",
            nulls_equal=node.nulls_equal,
            where=node.where.expr if node.where else None,
            tested=node.where.reads if node.where else frozenset(),
            is_opaque=node.observes_rows,
        )
        self.is_auto = node.strategy == "auto"

    def lower(self) -> Stream:
        node, disabled = self.node, self.planner.disabled
        if node.only_filters and node.where is None and not self.sides[1].stored_reads and not self._is_on_key(1):
            self._drop_repeated_keys()
        may_hold = ("key_sets" if node.only_filters else "hash_join") not in disabled
        if (node.strategy == "hash" or (self.is_auto and may_hold)) and (joined := self._hash_join()):
            return joined
        if node.strategy == "bloom" or (self.is_auto and "bloom" not in disabled):
            self._thin_large_side()
        padded = [rows for side in (0, 1) if (rows := self._without_null_keys(side))]
        joined = self._co_group()
        if not padded:
            return joined
        joined = self.planner.resolved(joined)
        return replace(joined, tasks=(*joined.tasks, *(task for rows in padded for task in rows.tasks)))

    def _note(self, chosen: str, reason: str, contradicted: bool = False) -> None:
        self.planner.note(self.node.origin, chosen, reason, contradicts=self.node.strategy if contradicted else None)

    def _is_on_key(self, side: int) -> bool:
        return self.planner.partitioned_on(self.node.origin, self.sides[side], self.node.keys[side]) is not None

    def _in_its_shuffle(self, side: int) -> bool:
        return self.sides[side].is_pending and self._is_on_key(side)

    def _is_in_memory(self, side: int) -> bool:
        """Whether the side is one task that groups its rows in memory, which the join can simply continue."""
        stream = self.sides[side]
        return len(stream.tasks) == 1 and not stream.is_pending and not stream.can_run_again and not stream.calls_python

    def _output_size(self) -> Size:
        left, right = (side.size for side in self.sides)
        rows = max(left.rows, right.rows) if self.node.keys[0] else left.rows * right.rows
        return left if self.node.only_filters else Size(rows, rows * (left.width + right.width))

    def _drop_repeated_keys(self) -> None:
        stage, reducer = self.planner.stage(self.node.origin, "distinct keys"), KeepOne(self.node.keys[1])
        most, right = 2 * self.planner.budget.batch_bytes, self.sides[1]
        self.sides[1] = right.then(
            lambda task: Combine(stage=stage, schema=right.schema, inputs=(task,), reducer=reducer, most_bytes=most),
            right.size,
        )

    def _room(self, streamed: Stream) -> float:
        budget = self.planner.budget
        return budget.shared_limit - sum(each.fixed for each in streamed.tasks[0].reservations(budget))

    def _worth_holding(self, side: int, slack: float = 1) -> bool:
        """Each task builds its own hash table, which pays only for a side that is small, or much the smaller."""
        size, other = self.sides[side].size, self.sides[1 - side]
        much_smaller = size.rows * 2 * self.planner.budget.slots <= other.size.rows * slack
        pays = not self.is_auto or size.working <= SMALL * slack or much_smaller or not self.node.keys[0]
        return pays and replica_cost(size) <= self._room(other) * slack

    def _hash_join(self) -> Stream | None:
        """A held side's unmatched rows would be reported by every task, so a side that the join keeps is never held."""
        sound = [side for side in (1, 0) if not self.spec.tracks(side)]
        if self.is_auto:
            if self._is_on_key(0) and self._is_on_key(1):
                return None
            sound = [side for side in sound if not self._in_its_shuffle(side)]  # measuring it would undo the collapse
        # A small side is held whatever the other's size, so then neither is sampled.
        if all(self.sides[side].size.working > SMALL for side in sound):
            self.sides = [self.planner.sized(side) for side in self.sides]
        if "side_choice" not in self.planner.disabled:
            sound.sort(key=lambda side: self.sides[side].size.working)
        for side in sound[:1]:
            size, other = self.sides[side].size, self.sides[1 - side].size
            if self.is_auto and self._is_in_memory(side) and size.working > SMALL and size.rows * 2 > other.rows:
                break
            if self._worth_holding(side, 1.25 if self.sides[side].is_sized else _WORTH_MEASURING):
                self.sides[side] = self.planner.stored(self.node.origin, self.sides[side])
                if self._worth_holding(side):
                    return self._holding(side)
        if not self.is_auto:
            why = f"its {_SIDES[sound[0]]} side ({self.sides[sound[0]].size}) does not fit a task" if sound else ""
            self._note("CoGroup, not a HashJoin", why or "a full join needs every task's matches", contradicted=True)
        return None

    def _holding(self, side: int) -> Stream:
        held, streamed, node = self.sides[side], self.sides[1 - side], self.node
        step = "key set filter" if node.only_filters and node.where is None else "hash join"
        self._note(
            "key set, map only" if step != "hash join" else "HashJoin", f"the {_SIDES[side]} side fits: {held.size}"
        )
        stage = self.planner.stage(node.origin, step)
        parts = tuple(self.planner.scheduler.share(part) for read in held.stored_reads or () for part in read.parts)
        key = repr([held.schema, *(part.paths for part in parts)])
        # A hash table of this size misses the processor's caches, and a Bloom filter of its keys does not.
        sifts = _SIFTS_FROM < held.size.rows < streamed.size.rows / (4 * _BLOOM_PAYS_FROM) and bool(node.keys[0])
        sifts = sifts and not self.spec.unmatched[1 - side] and "bloom" not in self.planner.disabled
        passes = {name: name for name in streamed.schema if name in node.schema}
        return streamed.then(
            lambda task: HashJoin(
                stage=stage,
                schema=node.schema,
                inputs=(task,),
                spec=self.spec,
                held_side=side,
                held=parts,
                cache_key=key,
                sifts=sifts,
            ),
            self._output_size(),
            streamed.partitioning and streamed.partitioning.through(passes),
        )

    def _thin_large_side(self) -> None:
        """Rows can be dropped only from a side whose unmatched rows the join does not want."""
        planner, node = self.planner, self.node
        sound = [side for side in (0, 1) if not self.spec.unmatched[side] and node.keys[0]]
        if not sound:
            if not self.is_auto:
                self._note("CoGroup, not a BloomJoin", "the join keeps every row of both sides", contradicted=True)
            return
        self.sides = [planner.sized(side) for side in self.sides]
        large = max(sound, key=lambda side: self.sides[side].size.rows)
        few, many = self.sides[1 - large].size, self.sides[large].size
        if self.is_auto:
            in_memory = planner.partitions is None and planner.fits(
                self._build(tuple(s.tasks[0] for s in self.sides), [few, many])
            )
            too_few = many.bytes < SMALL or few.rows * _BLOOM_PAYS_FROM > many.rows
            in_memory = in_memory or self._is_in_memory(large)
            if in_memory or too_few or self._is_on_key(0) or self._is_on_key(1):
                return
        small = self.sides[1 - large] = planner.stored(node.origin, self.sides[1 - large])
        keys, scheduler = node.keys[1 - large], planner.scheduler

        def run(kind: Any, step: str, **settings: int) -> list[Any]:
            stage = planner.stage(node.origin, step)
            tasks = [kind(stage=stage, schema=small.schema, inputs=(t,), keys=keys, **settings) for t in small.tasks]
            return [report.output for report in scheduler.run(tasks) if report.output is not None]

        sketches = run(bloom.SketchKeys, "count keys")
        distinct = bloom.distinct_keys(sketches) if sketches else small.size.rows
        room = max(self._room(self.sides[large]), planner.budget.batch_bytes) / 2
        words = min(bloom.words_for(distinct), int(room / 8))
        bits = bloom.united(run(bloom.BuildBloom, "build Bloom filter", words=words), words, planner.budget.batch_bytes)
        shared, stage = (
            scheduler.share(InMemory(pl.DataFrame({"bits": bits}))),
            planner.stage(node.origin, "Bloom filter"),
        )
        self.sides[large] = self.sides[large].then(
            lambda task: bloom.BloomFilter(
                stage=stage, schema=task.schema, inputs=(task,), keys=node.keys[large], filter=shared
            ),
            many,
            self.sides[large].partitioning,
        )
        self.spec = replace(self.spec, counted_side=large)
        reason = f"about {distinct:,.0f} keys of the {_SIDES[1 - large]} side, in {8 * words:,} bytes, thin {many}"
        self._note("BloomJoin", reason)

    def _without_null_keys(self, side: int) -> Stream | None:
        """Null keys match nothing, so they need no shuffle. Gives those rows, if the output wants them."""
        stream, keys, planner = self.sides[side], self.node.keys[side], self.planner
        if (
            self.node.nulls_equal
            or not keys
            or self._is_on_key(side)
            or (not planner.partitions and stream.size.bytes < SMALL)
        ):
            return None
        has_null = pl.any_horizontal(pl.col(key).is_null() for key in keys)
        if self.spec.unmatched[side]:
            if self.node.origin.kind == "co_group":  # a branch would part its joins from their one shuffle
                return None
            # They would otherwise be one more hot key. A second read is worth it only if they are many.
            sample = sampling.sample(planner.scheduler, stream, columns=keys)
            share = sample and sample.rows.select(has_null.mean()).item()
            if not (sample and share and share >= _NULL_SHARE and share * sample.size.rows >= _NULL_ROWS):
                return None

        def where(condition: pl.Expr, step: str) -> Stream:
            stage = planner.stage(self.node.origin, step)
            return stream.then(
                lambda task: Filter(stage=stage, schema=task.schema, inputs=(task,), condition=condition)
            )

        self.sides[side] = where(~has_null, "rows with keys")
        if not self.spec.unmatched[side]:
            return None
        self._note(
            "a branch for null keys", f"the {_SIDES[side]} side has many, which match nothing and skip the shuffle"
        )
        stage, schema = planner.stage(self.node.origin, "pad"), self.node.schema
        nulls = tuple(pl.lit(None, dtype).alias(name) for name, dtype in schema.items() if name not in stream.schema)
        return where(has_null, "rows with null keys").then(
            lambda task: Compute(stage=stage, schema=schema, inputs=(task,), exprs=nulls)
        )

    def _held_side(self, sizes: Sequence[Size]) -> int:
        return 1 if "side_choice" in self.planner.disabled else min((1, 0), key=lambda side: sizes[side].working)

    def _build(self, inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> Operator:
        side, chooses = self._held_side(sizes), "side_choice" not in self.planner.disabled
        settings: dict[str, Any] = {"held_side": side, "chooses_side": chooses, "expected": sizes[side].working}
        return CoGroup(stage=self._stage, schema=self.node.schema, inputs=inputs, spec=self.spec, **settings)

    @cached_property
    def _stage(self) -> Stage:
        return self.planner.stage(self.node.origin, "cogroup")

    def _co_group(self) -> Stream:
        node, sizes = self.node, [side.size for side in self.sides]
        held = self._held_side(sizes)
        tiny = replica_cost(sizes[held]) < SMALL < sizes[1 - held].bytes / 20 and not self.spec.tracks(held)
        self._note(
            "CoGroup",
            f"the {_SIDES[held]} side ({sizes[held]}) is held and the other streams",
            contradicted=tiny and node.strategy == "cogroup" and node.origin.kind == "join",
        )
        joined, claims = self.planner.together(node.origin, self.sides, node.keys, self._build)
        return replace(joined, size=self._output_size(), partitioning=self._partitioning(claims))

    def _partitioning(self, claims: Sequence[Partitioning | None]) -> Partitioning | None:
        """A side that the join pads with nulls no longer says where its rows are, unless the keys are coalesced."""
        left, right = claims
        if left is None or right is None:
            return None
        if self.node.how == "full":
            keys = {key: key for key in self.node.keys[0]}
            return left.through(keys) if self.node.coalesce else None
        return left.merged(right) if self.node.how == "inner" else right if self.node.how == "right" else left
