"""What every node of a logical plan has: an origin, inputs, a schema, and the properties that it must declare."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from itertools import count
from typing import Self, TypeVar, dataclass_transform

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.properties import ChangeRule, ColumnSource, Cost, Determinism, FilterRoute
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

T = TypeVar("T")

SERIALS = count()

BindFormula = Callable[[Formula, Schema], list[Formula]]
"""Returns a formula as it will run on these columns: with parameters filled in, selectors expanded, and exact."""


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,))
def node(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass that compares by identity: two stages that look equal are still two stages."""
    # This refuses to instantiate an abstract class, as `ABC` would, without making every `isinstance` slower.
    members = ((name, getattr(cls, name, None)) for name in dir(cls))
    abstract = frozenset(name for name, member in members if getattr(member, "__isabstractmethod__", False))
    cls.__abstractmethods__ = abstract  # type: ignore[attr-defined]
    return dataclass(frozen=True, eq=False, kw_only=True, repr=False)(cls)


@dataclass(frozen=True)
class Trap:
    """Where a stage sends the rows it fails on. The run fails if a stage traps over `max_share` of its rows."""

    name: str
    max_share: float = 0.5


class Decorated:
    """Refuses a subclass without `@node`, whose own fields would not exist and so would be in no digest."""

    def __new__(cls, **fields: object) -> Self:
        if "__dataclass_fields__" not in cls.__dict__:
            raise TypeError(f"the class {cls.__name__} must be decorated with @node")
        return super().__new__(cls)


@node
class Node(Decorated):
    """A step of a logical plan.

    The abstract members have no default, so that no new kind of node is taken to be safe by an oversight. A class
    attribute may stand for an abstract property. A cached property may depend on the node's own fields and on its
    inputs' schemas, but on nothing else of its inputs, because `with_inputs` keeps it while those schemas stay.
    """

    origin: Origin = field(metadata=DECIDES_NO_ROWS)
    inputs: tuple[Node, ...] = ()
    trap: Trap | None = None
    known_schema: Schema | None = field(init=False, metadata=DECIDES_NO_ROWS)
    """None until the schemas of all the sources below it are known."""
    serial: int = field(default_factory=SERIALS.__next__, metadata=DECIDES_NO_ROWS)
    """It stays when the node is rebuilt over other inputs, so that reports can follow the node into each query."""

    def __post_init__(self) -> None:
        schemas = [child.known_schema for child in self.inputs if child.known_schema is not None]
        schema = None
        if len(schemas) == len(self.inputs):
            with self.origin.blame():
                schema = self.derive_schema(*schemas)
                if schema == {}:
                    raise CascadeError("no column is left")
        object.__setattr__(self, "known_schema", schema)

    # What each kind of node declares.

    @abstractmethod
    def derive_schema(self, *inputs: Schema) -> Schema | None:
        """Checks the node against its inputs' schemas and returns its own, or None if only binding can tell."""

    @property
    @abstractmethod
    def formulas(self) -> tuple[Formula, ...]:
        """All the expressions that it evaluates. A node that has any must also define `with_bound_formulas`."""

    @property
    @abstractmethod
    def keys_by_input(self) -> tuple[Keys, ...]:
        """The columns by which each input's rows are brought together."""

    @property
    @abstractmethod
    def may_shuffle(self) -> bool:
        """Whether it needs rows that may lie in different tasks."""

    @property
    @abstractmethod
    def determinism(self) -> Determinism: ...

    @property
    @abstractmethod
    def on_change(self) -> ChangeRule: ...

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @property
    @abstractmethod
    def has_side_effects(self) -> bool:
        """Whether it does more with a row than pass results on, apart from its trap and its formulas."""

    @property
    @abstractmethod
    def detail(self) -> str:
        """What tells the stage from others of its kind in a plan, such as "by id". It never shows literals or data."""

    @abstractmethod
    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        """Returns the inputs whose filtering, together, replaces a filter on these output columns. Empty if none."""

    @abstractmethod
    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        """Returns the input columns that it needs in order to run, and to give the `wanted` output columns."""

    @abstractmethod
    def source_of(self, column: str) -> ColumnSource:
        """Returns the input columns behind an output column, for column lineage."""

    # What some kinds of node override.

    def with_bound_formulas(self, bind: BindFormula) -> Node:
        """Returns the node with each of its formulas replaced by what `bind` gives for it."""
        if self.formulas:
            raise TypeError(f"the class {type(self).__name__} has formulas, so it must define with_bound_formulas")
        return self

    def without_unused(self, wanted: Set[str]) -> Node | None:
        """Returns the node without the work that no `wanted` column needs, or None if its input has them all."""
        return self

    # What follows from the declarations.

    @cached_property
    def schema(self) -> Schema:
        assert self.known_schema is not None, "the plan is not bound"
        return self.known_schema

    @cached_property
    def observes_rows(self) -> bool:
        """Whether the user can tell which rows reach this stage, so that no rewrite may change them."""
        return self.trap is not None or self.has_side_effects or any(formula.calls_python for formula in self.formulas)

    @cached_property
    def why_it_always_runs(self) -> str | None:
        """The reason in words for the user, or None if an earlier run's rows can stand in for this run's."""
        if reason := self.determinism.volatile_because:
            return reason
        if any(formula.calls_python for formula in self.formulas):
            return "it calls Python"
        if any(formula.is_volatile for formula in self.formulas):
            return "it is random, or calls a plugin"
        return None

    @property
    def is_repeatable(self) -> bool:
        """Whether running it twice gives the same rows, and nothing else that the user could notice."""
        return not (self.observes_rows or self.determinism.breaks_ties_freely or self.why_it_always_runs)

    @property
    def is_costly(self) -> bool:
        """Whether it pays to filter rows before it rather than after."""
        return self.may_shuffle or self.cost.multiplies_rows

    @property
    def input_columns(self) -> set[str]:
        return {name for child in self.inputs for name in child.schema}

    def _passed_from(self, column: str) -> ColumnSource:
        return ColumnSource(self._located([column]), is_computed=False)

    def _computed_from(self, columns: Iterable[str]) -> ColumnSource:
        return ColumnSource(self._located(columns), is_computed=True)

    def _located(self, columns: Iterable[str]) -> tuple[tuple[int, str], ...]:
        sides = list(enumerate(self.inputs))
        return tuple((side, name) for name in columns for side, child in sides if name in child.schema)


@node
class Opaque(Node):
    """A node that the rules leave alone: no filter passes it, and it needs every column. That is always safe."""

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return []

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return self.input_columns

    def source_of(self, column: str) -> ColumnSource:
        return self._computed_from(self.input_columns)


@node
class SameColumns(Node):
    """A node that chooses or orders rows, and passes its input's columns on unchanged."""

    def derive_schema(self, *inputs: Schema) -> Schema:
        return inputs[0]

    def source_of(self, column: str) -> ColumnSource:
        return self._passed_from(column)


def check_condition(condition: Formula, schema: Schema) -> None:
    types = [dtype for formula in condition.resolved(schema) for dtype in formula.output(schema).values()]
    if types not in ([pl.Boolean()], [pl.Null()]):
        raise CascadeError(f"the condition {condition} must give one boolean column, not {types}")


def bind_all(formulas: Iterable[Formula], schema: Schema, bind: BindFormula) -> tuple[Formula, ...]:
    return tuple(bound for formula in formulas for bound in bind(formula, schema))


def columns_read(formulas: Iterable[Formula]) -> set[str]:
    return {name for formula in formulas for name in formula.reads}
