"""Aggregates for several sets of keys at once: SQL's GROUPING SETS, and so ROLLUP and CUBE."""

from __future__ import annotations

from collections.abc import Mapping

import polars as pl

from cascade_dagster.columns.frames import Schema, joined_schema
from cascade_dagster.columns.keys import Keys, Order, columns_of
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.aggregations.counts import Count
from cascade_dagster.logical.aggregations.rollups import FromStates, States
from cascade_dagster.logical.nodes.base import Node, Opaque, node
from cascade_dagster.logical.nodes.composite import selected
from cascade_dagster.logical.nodes.groups import Aggregate
from cascade_dagster.logical.nodes.rows import Merge

_MAX_KEYS = 63  # Each has a bit of an Int64.


def grouped_states(
    origin: Origin, rows: Node, keys: Keys, order: Order, aggregations: Mapping[str, Aggregation]
) -> tuple[Node, Mapping[str, Aggregation]]:
    """Returns the keys and the states of each group, and the aggregations that merge and finish those states."""
    states = {name: States(inner, number) for number, (name, inner) in enumerate(aggregations.items())}
    structs = {hidden(f"states {state.number}"): state for state in states.values()}
    groups = Aggregate(origin=origin, inputs=(rows,), keys=keys, order=order, aggregations=structs)
    values, finishing = list(map(pl.col, keys)), {}
    for (name, state), struct in zip(states.items(), structs, strict=True):
        row_schema = {column: rows.schema[column] for column in sorted({*state.reads, *columns_of(order)})}
        finishing[name] = FromStates(state, row_schema, order)
        values += (pl.col(struct).struct.field(field) for field in sorted(finishing[name].reads))
    return selected(origin, groups, values), finishing


@node
class GroupingSets(Opaque, Aggregate):
    """Gives the groups of each of the `sets`, with null for the `keys` that the set lacks."""

    sets: tuple[Keys, ...]
    grouping_column: str | None = None
    """Holds SQL's GROUPING of all the keys: a bit for each that the row's set lacks. The last key's is lowest."""

    def derive_schema(self, *inputs: Schema) -> Schema:
        assert self.sets and all(set(keys) <= set(self.keys) for keys in self.sets)
        schema = Aggregate.derive_schema(self, *inputs)
        if self.grouping_column is None:
            return schema
        if len(self.keys) > _MAX_KEYS:
            raise CascadeError(f"a grouping column can tell at most {_MAX_KEYS} keys apart")
        return joined_schema(schema, {self.grouping_column: pl.Int64()})

    def lowered(self) -> Node:
        """Returns a merge of an aggregate for each set. The node's formulas must be bound."""
        rows, order, aggregations = self.inputs[0], self.order, self.aggregations
        if len(self.sets) > 1 and self._can_merge_finest_groups:
            rows, aggregations = grouped_states(self.origin, rows, self.keys, order, aggregations)
            order = ()
        parts = tuple(self._groups_of(keys, rows, order, aggregations) for keys in self.sets)
        return Merge(origin=self.origin, inputs=parts)

    @property
    def _can_merge_finest_groups(self) -> bool:
        """A median or a distinct count has no state that could be merged, so each set then reads the rows."""
        has_states = all(steps.merge and not steps.distinct for steps in self.steps.values())
        return has_states and not self.why_it_always_runs

    def _groups_of(self, keys: Keys, rows: Node, order: Order, aggregations: Mapping[str, Aggregation]) -> Node:
        if not keys and not aggregations:
            aggregations = {hidden("rows"): Count(None)}  # The total's one row needs some column.
        groups = Aggregate(origin=self.origin, inputs=(rows,), keys=keys, order=order, aggregations=aggregations)
        values = []
        for name, dtype in self.schema.items():
            if name == self.grouping_column:
                bits = sum(1 << place for place, key in enumerate(reversed(self.keys)) if key not in keys)
                values.append(pl.lit(bits, dtype).alias(name))
            elif name in groups.schema:
                values.append(pl.col(name) if groups.schema[name] == dtype else pl.col(name).cast(dtype))
            else:
                values.append(pl.lit(None, dtype).alias(name))
        return selected(self.origin, groups, values)
