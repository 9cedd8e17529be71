"""What every stage has: an origin, inputs and a schema, which it derives once its inputs' are known."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, TypeVar, dataclass_transform

import polars as pl

from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import Schema
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,))
def node(cls: type[T]) -> type[T]:
    """Nodes compare by identity: two equal-looking stages are still two stages."""
    return dataclass(frozen=True, eq=False, kw_only=True, repr=False)(cls)


@dataclass(frozen=True)
class Trap:
    """Where a stage sends the rows it fails on. The run fails if a stage traps over `max_share` of its rows."""

    name: str
    max_share: float = 0.5


@node
class Node:
    origin: Origin
    inputs: tuple[Node, ...] = ()
    trap: Trap | None = None
    known_schema: Schema | None = field(init=False)

    may_shuffle: ClassVar[bool] = False

    def __post_init__(self) -> None:
        schemas = [child.known_schema for child in self.inputs if child.known_schema is not None]
        with self.origin.blame():
            schema = self.derive(*schemas) if len(schemas) == len(self.inputs) else None
            if schema == {}:
                raise CascadeError("no column is left")
        object.__setattr__(self, "known_schema", schema)

    def derive(self, *inputs: Schema) -> Schema | None:
        return inputs[0] if inputs else None

    @property
    def schema(self) -> Schema:
        assert self.known_schema is not None, "the plan is not bound"
        return self.known_schema

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        """The columns by which each input's rows are brought together."""
        return ((),) * len(self.inputs)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return ()

    @property
    def observes_rows(self) -> bool:
        """Whether the user can tell which rows reach this stage, so that no rewrite may change them."""
        return self.trap is not None or any(formula.calls_python for formula in self.formulas)


def check_condition(condition: Formula, schema: Schema) -> None:
    types = [dtype for formula in condition.resolved(schema) for dtype in formula.output(schema).values()]
    if types not in ([pl.Boolean()], [pl.Null()]):
        raise CascadeError(f"the condition {condition} must give one boolean column, not {types}")
