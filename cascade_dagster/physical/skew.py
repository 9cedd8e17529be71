"""Gives each hot key its own branch of a shuffle.

Maps set apart the keys that are heavy in their batches. From their counts one table of hot keys is frozen, and every
input is then read by it: a hot key's rows go to its branch, wherever they were written, and to no ordinary task.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from cascade_dagster.driver.scheduler import Scheduler
from cascade_dagster.operators.joins import CoGroup
from cascade_dagster.operators.pieces import NAMED_FROM_ROWS, key_text
from cascade_dagster.operators.reading import KeyFiltered, Read
from cascade_dagster.operators.reducers import Combine, KeepOne, Reduce
from cascade_dagster.operators.tasks import Operator, Part
from cascade_dagster.operators.writing import MapOutput, WriteBlocks
from cascade_dagster.physical.streams import Exchange, substituted
from cascade_dagster.reporting.metrics import HotKey, ShuffleMetrics
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import scaled

_LEAST_ROWS = 1000
_LEAST_SHARE = 0.5  # of an even partition


@dataclass(frozen=True)
class _Key:
    digest: int
    value: pl.DataFrame
    rows: dict[Exchange, int]


class HotKeys:
    def __init__(
        self, scheduler: Scheduler, template: Operator, outputs: Mapping[Exchange, MapOutput], metrics: ShuffleMetrics
    ) -> None:
        self._scheduler, self._template, self._outputs, self._metrics = scheduler, template, outputs, metrics
        self._count = len(metrics.partition_rows)
        self._stages = {each: scheduler.stage(each.stage.origin, "read shuffle") for each in outputs}
        self._keys = self._freeze()
        digests = np.array([key.digest for key in self._keys], np.uint64)
        self.ordinary = {
            exchange: output.blocks[~np.isin(output.blocks.index["hot_key"], digests)].by_partition(self._count)
            for exchange, output in outputs.items()
        }

    def _freeze(self) -> list[_Key]:
        values = {digest: value for output in self._outputs.values() for digest, value in output.heavy.items()}
        least = min(_LEAST_ROWS, self._scheduler.context.spill_rows or _LEAST_ROWS)
        even = self._metrics.rows / max(self._count, 4)
        keys = [
            _Key(digest, value, {each: int(self._set_apart(each, digest).size.rows) for each in self._outputs})
            for digest, value in values.items()
        ]
        # A key that is large on two sides multiplies, so it is hot sooner.
        hot = (
            k for k in keys if (rows := sum(k.rows.values())) >= least and max(rows, _pairs(k)) >= _LEAST_SHARE * even
        )
        return sorted(hot, key=lambda key: -sum(key.rows.values()))

    def _set_apart(self, exchange: Exchange, digest: int) -> Blocks:
        blocks = self._outputs[exchange].blocks
        return blocks[blocks.index["hot_key"] == np.uint64(digest)]

    def _read(self, exchange: Exchange, parts: Sequence[Part], is_replica: bool = False) -> Read:
        stage, number = self._stages[exchange], self._metrics.number
        return Read(stage=stage, schema=exchange.schema, parts=tuple(parts), shuffle=number, is_replica=is_replica)

    def ordinary_reads(self, partitions: range) -> dict[Operator, Operator]:
        values = [key.value for key in self._keys if scaled(key.digest, self._count) in partitions]
        reads: dict[Operator, Operator] = {}
        for exchange, blocks in self.ordinary.items():
            index = np.concatenate([blocks[number].index for number in partitions])
            own = replace(blocks[0], index=index[np.lexsort((index["offset"], index["file"]))])
            among = [value.rename(dict(zip(value.columns, exchange.keys, strict=True))) for value in values]
            reads[exchange] = self._read(
                exchange, [KeyFiltered(own, exchange.keys, pl.concat(among), False) if among else own]
            )
        return reads

    def _reads(self, key: _Key, is_replica: bool = False) -> dict[Operator, Operator]:
        """All the key's rows: those set apart, and any from batches in which it was not heavy."""
        return {
            exchange: self._read(
                exchange, [self._set_apart(exchange, key.digest), self._strays(exchange, key)], is_replica
            )
            for exchange in self._outputs
        }

    def _strays(self, exchange: Exchange, key: _Key) -> Part:
        return KeyFiltered(self.ordinary[exchange][scaled(key.digest, self._count)], exchange.keys, key.value, True)

    def branches(self, even_bytes: float, ordinary_tasks: int) -> list[Operator]:
        """The hot keys' tasks, hottest first."""
        tasks: list[Operator] = []
        for key in self._keys:
            heavy, rows = max(key.rows, key=key.rows.__getitem__), sum(key.rows.values())
            blocks = self._set_apart(heavy, key.digest)
            even_bytes = max(even_bytes, sum(self._metrics.partition_bytes) / (4 * max(ordinary_tasks, 2)))
            wanted = max(
                blocks.size.bytes / even_bytes, min(_pairs(key) / self._metrics.rows, 2 * self._scheduler.budget.slots)
            )
            own, treatment = self._branch(key, heavy, blocks.divided(math.ceil(wanted)))
            tasks += own
            name = key_text(key.value) if self._scheduler.context.show_keys and rows >= NAMED_FROM_ROWS else None
            self._metrics.hot_keys.append(HotKey(name, rows, rows / self._metrics.rows, treatment))
        return tasks

    def _branch(self, key: _Key, heavy: Exchange, shares: Sequence[Blocks]) -> tuple[list[Operator], str]:
        template = substituted(self._template, self._with_partial_step)
        path = _path(template, heavy)
        top = _highest_shareable(path)
        merges = top is not template and isinstance(top, Combine)
        if len(shares) < 2 or not (top is template or merges):
            return [substituted(self._template, self._reads(key).get)], "a task of its own"

        def share(number: int) -> Operator:
            reads = self._reads(key, is_replica=number > 0)
            reads[heavy] = self._read(heavy, [shares[number], *([] if number else [self._strays(heavy, key)])])
            tree = reads[heavy]
            for below, operator in pairwise(path[: path.index(top) + 1]):
                inputs = tuple(tree if child is below else substituted(child, reads.get) for child in operator.inputs)
                tree = replace(operator, inputs=inputs)
                if number and isinstance(tree, CoGroup):  # only the first share reports the replicated side's unmatched
                    unmatched = tuple(
                        flag and child is below
                        for flag, child in zip(tree.spec.unmatched, operator.inputs, strict=True)
                    )
                    tree = replace(tree, spec=replace(tree.spec, unmatched=unmatched))
            return tree

        tasks = list(map(share, range(len(shares))))
        if not merges:
            replicates = any(isinstance(operator, CoGroup) for operator in path)
            return tasks, f"split {len(shares)} ways{', the other side replicated' if replicates else ''}"
        stage = self._scheduler.stage(top.stage.origin, "store partial results")
        reports = self._scheduler.run([WriteBlocks(stage=stage, schema=top.schema, inputs=(task,)) for task in tasks])
        partials = Read(stage=stage, schema=top.schema, parts=tuple(report.output for report in reports))
        merging = substituted(template, {**self._reads(key), top: partials}.get)
        return [merging], f"split {len(shares)} ways, partial results merged"

    def _with_partial_step(self, operator: Operator) -> Operator | None:
        if not (isinstance(operator, Reduce) and operator.from_rows):
            return None
        below = replace(operator, inputs=(substituted(operator.inputs[0], self._with_partial_step),))
        return below.after_combining(self._scheduler.budget)


def _pairs(key: _Key) -> int:
    most = sorted(key.rows.values())[-2:]
    return most[0] * most[1] if len(most) == 2 else 0


def _path(tree: Operator, leaf: Operator) -> list[Operator]:
    """From the leaf up to the root."""
    below = next((child for child in tree.inputs if leaf in child.tree()), None)
    return [tree] if below is None else [*_path(below, leaf), tree]


def _gives_the_same_rows(operator: Operator) -> bool:
    """Whether each share may run it anew. Of tied rows, each might keep another one."""
    reducer = getattr(operator, "reducer", None)
    picks = isinstance(reducer, KeepOne) and len(reducer.keys) < len(operator.schema)
    order = getattr(reducer or operator, "order", None)
    return operator.is_repeatable and not (picks or order)


def _highest_shareable(path: Sequence[Operator]) -> Operator:
    """How far up the operators give the same rows when each share of the leaf is run by itself."""
    alike = True  # either every share still has rows, or none has
    for below, operator in pairwise(path):
        if isinstance(operator, CoGroup):
            spec, side = operator.spec, operator.inputs.index(below)
            if not all(map(_gives_the_same_rows, operator.inputs[1 - side].tree())) or not (spec.pairs or side == 0):
                return below
            # A replicated row is unmatched if no share matches it. One share can tell only if all are alike.
            if spec.unmatched[1 - side] and not (alike and spec.where is None):
                return below
            alike = alike and spec.where is None and not spec.unmatched[1 - side]
        elif operator.is_row_wise:
            alike = alike and operator.keeps_rows
        else:
            return below
    return path[-1]
