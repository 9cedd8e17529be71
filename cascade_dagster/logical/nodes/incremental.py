"""Nodes that only the incremental planner makes, after the rules have run."""

from __future__ import annotations

from dataclasses import field

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.logical.nodes.base import Node, Opaque, SameColumns, node
from cascade_dagster.logical.nodes.groups import Aggregate, Unique
from cascade_dagster.logical.nodes.properties import (
    BLOCKING,
    DETERMINISTIC,
    RECOMPUTE_ALL,
    ROW_BY_ROW,
    STREAMING,
    Determinism,
)
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS


@node
class Partial(Opaque):
    """The partial aggregation of a `grouping`: states for some of its rows. A key may have several."""

    grouping: Aggregate | Unique
    columns: Schema
    is_on_trial: bool = field(default=True, metadata=DECIDES_NO_ROWS)
    """Whether the planner may still find that the states are too many to keep."""
    from_states: bool = False
    """Whether its input is states already, which it merges into fewer."""
    keeps_files_apart: bool = False
    """Whether each file needs states of its own, however many they are."""

    formulas = ()  # They are the grouping's, which has no volatile one.
    may_shuffle = False
    on_change = ROW_BY_ROW
    cost = STREAMING
    has_side_effects = False
    detail = ""

    @property
    def determinism(self) -> Determinism:
        return self.grouping.determinism

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return (self.grouping.keys,)

    def derive_schema(self, *inputs: Schema) -> Schema:
        return self.columns


@node
class Final(Opaque):
    """The final aggregation of a `grouping`: its rows, from its states."""

    grouping: Aggregate | Unique

    formulas = ()
    keys_by_input = ((),)
    may_shuffle = True
    on_change = RECOMPUTE_ALL
    cost = BLOCKING
    has_side_effects = False
    detail = ""

    @property
    def determinism(self) -> Determinism:
        return self.grouping.determinism

    def derive_schema(self, *inputs: Schema) -> Schema:
        return self.grouping.schema


@node
class KeyedInput(SameColumns, Opaque):
    """Marks where the rows of its first input enter a part of the plan that is brought up to date by these `keys`.

    A second input is the index: the distinct keys that came from each file. No physical plan has this node.
    """

    keys: Keys

    formulas = ()
    may_shuffle = False
    determinism = DETERMINISTIC
    on_change = RECOMPUTE_ALL
    cost = STREAMING
    has_side_effects = False
    detail = ""

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return ((),) * len(self.inputs)

    @property
    def witness(self) -> Node:
        """The cached result whose changes tell the changed keys: the index, or else the one source of the rows."""
        witness = self.inputs[-1]
        while witness.inputs:
            (witness,) = witness.inputs
        return witness
