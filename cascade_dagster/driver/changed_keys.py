"""Calls a marked buffer only for the keys whose rows have changed, which a digest of each key's rows tells.

Beside the buffer's rows, its unit keeps those `digests`, and `events`: what each key added to counters and the trap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.driver.kept import Ledger, Unit
from cascade_dagster.driver.loop import Finished
from cascade_dagster.frames import MIB, Schema, contains, map_leaves
from cascade_dagster.hidden import hidden
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.expressions import Expression
from cascade_dagster.logical.core import core_form
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys
from cascade_dagster.operators.buffers import EVENT
from cascade_dagster.operators.meters import Meter
from cascade_dagster.operators.tasks import as_trapped
from cascade_dagster.shuffle.blocks import Blocks

_HASHES = (hidden("hash0"), hidden("hash1"))
_COUNTER, _AMOUNT, _ERROR = EVENT


def applies(node: n.Node) -> bool:
    """A hash takes -0.0 for 0.0. In a list or a struct, nothing else tells them apart.

    Nor can calls that run at once be told apart by what they count.
    """
    types = (dtype for child in node.inputs for dtype in child.schema.values() if dtype.is_nested())
    has_nested_floats = any(contains(dtype, lambda leaf: leaf.is_float()) for dtype in types)
    return isinstance(node, n.Buffer) and bool(node.keys[0]) and not (has_nested_floats or node.patience.concurrency)


@dataclass(frozen=True)
class Refresh:
    """`run` makes a node's rows, and `source` gives a node for blocks."""

    buffer: n.Buffer
    trap_schema: Schema | None
    run: Callable[[n.Node], Finished]
    source: Callable[[Blocks, Schema], n.Node]

    def _blocks(self, node: n.Node) -> Blocks:
        return Blocks.joined([report.blocks for report in self.run(node).last])

    def _where(self, how: str, rows: n.Node, keys: Keys, among: n.Node, theirs: Keys) -> n.Node:
        origin, both = self.buffer.origin, (keys, theirs)
        return core_form(
            n.Join(origin=origin, inputs=(rows, among), keys=both, how=how, coalesce=False, nulls_equal=True), {}
        )

    def _digests(self) -> n.Node:
        origin, names = self.buffer.origin, self.buffer.keys[0]

        def hashed(side: int, rows: n.Node, keys: Keys) -> n.Node:
            def as_text(leaf: pl.DataType) -> pl.DataType:
                return pl.String() if leaf == pl.Categorical else leaf

            columns = [pl.col(name).cast(map_leaves(dtype, as_text)) for name, dtype in rows.schema.items()]
            columns += (1 / pl.col(name) < 0 for name, dtype in rows.schema.items() if dtype.is_float())
            row = pl.struct(each.alias(str(place)) for place, each in enumerate(columns))
            hashes = (row.hash(2 * side + place).hash(place).alias(name) for place, name in enumerate(_HASHES))
            values = (*(pl.col(key).alias(name) for key, name in zip(keys, names, strict=True)), *hashes)
            return n.Compute(origin=origin, inputs=(rows,), values=tuple(map(Formula, values)), keeps_rest=False)

        sides = tuple(map(hashed, range(len(self.buffer.inputs)), self.buffer.inputs, self.buffer.keys))
        sums = {name: Expression(Formula(pl.col(name).sum())) for name in _HASHES}  # they wrap
        return n.Aggregate(origin=origin, inputs=(n.Merge(origin=origin, inputs=sides),), keys=names, aggregations=sums)

    def since(self, old: Unit | None) -> tuple[Finished, dict[str, Blocks], Ledger]:
        """The run that gave the buffer's rows, the further blocks to keep, and the ledger of the unchanged keys."""
        buffer, keys, digests = replace(self.buffer, logs_keys=True), self.buffer.keys[0], self._digests()
        schema, new = digests.schema, self._blocks(digests)
        if old is None or old.blocks is None:
            finished = self.run(buffer)
            return finished, {"digests": new, "events": _events(finished)}, Ledger()
        before, now = self.source(old.beside["digests"], schema), self.source(new, schema)
        changed, outdated = (
            self._blocks(self._where("anti", a, tuple(schema), b, tuple(schema)))
            for a, b in ((now, before), (before, now))
        )

        def still_true(blocks: Blocks, columns: Schema) -> n.Node:
            return self._where("anti", self.source(blocks, columns), keys, self.source(outdated, schema), keys)

        inputs = (
            self._where("semi", rows, own, self.source(changed, schema), keys)
            for rows, own in zip(buffer.inputs, buffer.keys, strict=True)
        )
        both = (still_true(old.blocks, buffer.schema), replace(buffer, inputs=tuple(inputs)))
        finished = self.run(n.Merge(origin=buffer.origin, inputs=both))
        columns = {key: schema[key] for key in keys} | EVENT
        events = self._blocks(still_true(old.beside["events"], columns)) if old.beside["events"].paths else Blocks()
        unchanged = int(new.size.rows - changed.size.rows)
        ledger = self._ledger(events, columns, unchanged)
        ledger.seconds = old.ledger.seconds * unchanged / max(old.beside["digests"].size.rows, 1)
        return finished, {"digests": new, "events": Blocks.joined([events, _events(finished)])}, ledger

    def _ledger(self, events: Blocks, columns: Schema, groups: int) -> Ledger:
        counters, trapped, origin = Counter[str](), Blocks(), self.buffer.origin
        for batch in events.read(MIB):
            counters.update(dict(batch.drop_nulls(_COUNTER).group_by(_COUNTER).agg(pl.sum(_AMOUNT)).iter_rows()))
        if events.paths and self.trap_schema:
            condition = Formula(pl.col(_ERROR).is_not_null())
            failed = n.Filter(origin=origin, inputs=(self.source(events, columns),), condition=condition)
            values = as_trapped(columns, self.trap_schema, origin.label, pl.col(_ERROR))
            trapped = self._blocks(
                n.Compute(origin=origin, inputs=(failed,), values=tuple(map(Formula, values)), keeps_rest=False)
            )
        meter = Meter(groups=groups, failed_rows=int(trapped.size.rows))
        traps: Sequence[tuple[str, Blocks]] = (
            [(self.buffer.trap.name, trapped)] if self.buffer.trap and trapped.paths else []
        )
        return Ledger(0, counters, list(traps), [(-1, "buffer", meter)])


def _events(finished: Finished) -> Blocks:
    return Blocks.joined([blocks for report in finished.reports for blocks in report.events])
