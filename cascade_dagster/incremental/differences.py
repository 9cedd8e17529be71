"""Plans that compare two versions of some rows, so that only the rows that differ go on.

Rows are compared by their hashes, which are equal in every process and run of the same releases.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema, Size, compacted, concat, is_flat
from cascade_dagster.columns.keys import Keys, Order, telling_values
from cascade_dagster.common.hidden import hidden
from cascade_dagster.incremental.regions import filtering_join
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import narrowed
from cascade_dagster.shuffle.blocks import Blocks

_HASHES = (hidden("hash0"), hidden("hash1"))  # Among a billion rows, two would share a single hash of 64 bits.
_COPIES = hidden("copies")
_ALIGNED_BATCH_BYTES = 4 * MIB
_MAX_ALIGNED_BYTES = 256 * MIB
_MAX_UNALIGNED_BYTES = 4 * MIB


class Total(Aggregation):
    """A sum in the column's own type. It has one state, which is also its result."""

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        total = pl.col(state("total"))
        return Steps([self.value.sum().alias(state("total"))], [total.sum()], total)


def row_hash(schema: Schema, seed: int = 0) -> pl.Expr:
    """The second round mixes the bits well enough for sums of hashes to be compared."""
    return pl.struct(telling_values(schema)).hash(seed).hash(seed)


def computed(rows: n.Node, values: Mapping[str, pl.Expr], *, keeps_rest: bool = True) -> n.Node:
    formulas = tuple(Formula(value.alias(name)) for name, value in values.items())
    return n.Compute(origin=rows.origin, inputs=(rows,), values=formulas, keeps_rest=keeps_rest)


def net_totals(added: Sequence[n.Node], removed: Sequence[n.Node], keys: Keys, nonzero: str) -> n.Node:
    """Returns each key with the totals of the other columns in `added`, less those in `removed`.

    Keys whose total of the column `nonzero` is zero are left out.
    """
    first = [*added, *removed][0]
    origin, summed = first.origin, [name for name in first.schema if name not in keys]
    negatives = {name: pl.lit(0).cast(first.schema[name]) - pl.col(name) for name in summed}
    parts = (*added, *(computed(rows, negatives) for rows in removed))
    merged = n.Merge(origin=origin, inputs=parts) if len(parts) > 1 else parts[0]
    totals = n.Aggregate(
        origin=origin, inputs=(merged,), keys=keys, aggregations={name: Total(name) for name in summed}
    )
    remaining = n.Filter(origin=origin, inputs=(totals,), condition=Formula(pl.col(nonzero) != 0))
    return narrowed(remaining, list(first.schema))


def _hashes_of(rows: n.Node) -> dict[str, pl.Expr]:
    return {name: row_hash(rows.schema, seed) for seed, name in enumerate(_HASHES)}


def differing_hashes(old: n.Node, new: n.Node, *, one_in: int = 1) -> n.Node:
    """Returns the hash of each row that `old` and `new` have unequally often, with how many more `new` has.

    With `one_in`, it looks at a sample, in which equal rows are chosen alike.
    """

    def counted(rows: n.Node) -> n.Node:
        if one_in > 1:
            rows = n.Filter(origin=rows.origin, inputs=(rows,), condition=Formula(row_hash(rows.schema) % one_in == 0))
        return computed(rows, _hashes_of(rows) | {_COPIES: pl.lit(1, pl.Int64)}, keeps_rest=False)

    return net_totals([counted(new)], [counted(old)], _HASHES, _COPIES)


def count_added(hashes: Blocks) -> int:
    """Returns how many of the new rows the old ones lack, given the `differing_hashes`."""
    return sum(int(batch[_COPIES].clip(lower_bound=0).sum()) for batch in hashes.read(MIB))


def with_hash_among(how: str, rows: n.Node, hashes: n.Node) -> n.Node:
    """Returns the rows that have one of the `differing_hashes`, or with "anti" those that do not."""
    hashed = computed(rows, _hashes_of(rows))
    return narrowed(filtering_join(how, hashed, _HASHES, narrowed(hashes, _HASHES)), list(rows.schema))


def unaligned_rows(old: Blocks, new: Blocks, schema: Schema) -> tuple[pl.DataFrame, pl.DataFrame] | None:
    """Returns the old and the new rows that differ from the row at the same position, or None if they are many.

    A table is mostly exported in the same order each time, and this costs a tenth of comparing hashes.
    """
    if not is_flat(schema) or new.size.bytes > _MAX_ALIGNED_BYTES:
        return None
    values = telling_values(schema)
    old_parts, new_parts, total_bytes = [], [], 0.0
    for old_rows, new_rows in _side_by_side(old, new, schema):
        if old_rows.height == new_rows.height:
            pairs = zip(old_rows.select(values), new_rows.select(values), strict=True)
            differs = pl.select(pl.any_horizontal(before.ne_missing(now) for before, now in pairs)).to_series()
            old_rows, new_rows = compacted(old_rows.filter(differs)), compacted(new_rows.filter(differs))
        old_parts.append(old_rows)
        new_parts.append(new_rows)
        total_bytes += Size.of(old_rows).bytes + Size.of(new_rows).bytes
        if total_bytes > _MAX_UNALIGNED_BYTES:
            return None
    return concat(old_parts, schema), concat(new_parts, schema)


def _side_by_side(old: Blocks, new: Blocks, schema: Schema) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yields batches of equal length, and then the rest of the longer side beside empty ones."""
    old_batches, new_batches = old.read(_ALIGNED_BATCH_BYTES), new.read(_ALIGNED_BATCH_BYTES)
    old_rows = new_rows = nothing = pl.DataFrame(schema=schema)
    while True:
        old_rows = old_rows if old_rows.height else next(filter(len, old_batches), nothing)
        new_rows = new_rows if new_rows.height else next(filter(len, new_batches), nothing)
        count = min(old_rows.height, new_rows.height) or max(old_rows.height, new_rows.height)
        if not count:
            return
        yield old_rows.head(count), new_rows.head(count)
        old_rows, new_rows = old_rows.slice(count), new_rows.slice(count)
