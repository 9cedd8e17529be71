"""Stages that match the keys of several inputs."""

from __future__ import annotations

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, hidden, joined_schema, require_columns
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys, key_schema
from cascade_dagster.logical.nodes.base import Node, check_condition, node


@node
class Joining(Node):
    """`coalesce` means that the inputs name their keys alike, and the output has them once."""

    keys: tuple[Keys, ...]
    coalesce: bool
    nulls_equal: bool = False
    strategy: str = "auto"

    may_shuffle = True

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return self.keys

    def derive(self, *inputs: Schema) -> Schema:
        common = self.key_types(*inputs)
        if not self.coalesce:
            return joined_schema(*inputs)
        rest = ({name: dtype for name, dtype in schema.items() if name not in common} for schema in inputs[1:])
        return joined_schema(inputs[0] | common, *rest)

    def key_types(self, *inputs: Schema) -> Schema:
        for schema, keys in zip(inputs, self.keys, strict=True):
            require_columns(schema, keys)
        return key_schema(inputs, self.keys)


@node
class CoGroup(Joining):
    required: tuple[bool, ...]


@node
class Join(Joining):
    how: str
    where: Formula | None = None

    def derive(self, *inputs: Schema) -> Schema:
        left, right = inputs
        if not self.only_filters:
            paired = Joining.derive(self, left, right)
        else:
            self.key_types(left, right)
            shared = self.keys[1] if self.coalesce else ()
            named = self.where.reads if self.where else frozenset()
            paired = joined_schema(left, {n: dtype for n, dtype in right.items() if n in named and n not in shared})
        if self.where:
            require_columns(left | right, self.where.reads)
            check_condition(self.where, paired)
        return left if self.only_filters else paired

    @property
    def keeps_unmatched(self) -> tuple[bool, bool]:
        """For each side, whether its rows without a match are in the result."""
        return self.how in ("left", "full", "anti"), self.how in ("right", "full")

    @property
    def only_filters(self) -> bool:
        return self.how in ("semi", "anti")

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.where,) if self.where else ()


@node
class Membership(Node):
    """Keeps or excludes rows by whether their key is in the second input, which binding adds for a named key set.

    With `candidates`, the key is any element of the list that it gives.
    """

    keys: Keys
    keep: bool
    key_set: str | None = None
    candidates: Formula | None = None

    may_shuffle = True

    def derive(self, *inputs: Schema) -> Schema:
        own = self.own_keys(inputs[0])
        if len(inputs) > 1:
            key_schema([own, inputs[1]], [tuple(own), self.their_keys(inputs[1])])
        return inputs[0]

    def own_keys(self, schema: Schema) -> Schema:
        if self.candidates is None:
            require_columns(schema, self.keys)
            return {key: schema[key] for key in self.keys}
        (dtype, *_) = self.candidates.resolved(schema)[0].output(schema).values()
        return {hidden("candidate"): dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype}  # type: ignore[dict-item]

    def their_keys(self, schema: Schema) -> Keys:
        if all(key in schema for key in self.keys) and self.keys:
            return self.keys
        if len(schema) != (len(self.keys) or 1):
            wanted = f"the columns {list(self.keys)}, or exactly {len(self.keys)}" if self.keys else "one column"
            raise CascadeError(f"the pipe of keys must have {wanted}; it has {list(schema)}")
        return tuple(schema)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.candidates,) if self.candidates else ()
