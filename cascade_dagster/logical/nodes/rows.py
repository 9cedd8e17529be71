"""Nodes that need no shuffle."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, joined_schema, require_columns
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.widening import common_type
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.nodes.base import (
    BindFormula,
    Node,
    Opaque,
    SameColumns,
    bind_all,
    check_condition,
    columns_read,
    node,
)
from cascade_dagster.logical.nodes.properties import (
    CHEAP,
    DETERMINISTIC,
    RECOMPUTE_ALL,
    ROW_BY_ROW,
    STREAMING,
    UP_TO_TIES,
    ChangeRule,
    ColumnSource,
    Cost,
    Determinism,
    FilterRoute,
)

_MAX_COLUMNS_IN_A_NAME = 3


@node
class Narrow(Node):
    """A node of one input that needs no shuffle, as Spark's narrow transformations do not."""

    keys_by_input = ((),)
    may_shuffle = False


@node
class RowWise(Narrow):
    """A node whose result for a row depends on that row alone."""

    determinism = DETERMINISTIC
    on_change = ROW_BY_ROW


@node
class Label(SameColumns, Opaque, RowWise):
    """Names the stage before it. A checkpoint also stores it."""

    name: str
    is_checkpoint: bool = False

    formulas = ()
    cost = CHEAP
    has_side_effects = False

    @property
    def detail(self) -> str:
        return self.name


@node
class Conditional(SameColumns, RowWise):
    """A node that tests each row."""

    condition: Formula

    def derive_schema(self, *inputs: Schema) -> Schema:
        check_condition(self.condition, inputs[0])
        return inputs[0]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.condition,)

    @property
    def detail(self) -> str:
        return f"on {', '.join(sorted(self.condition.reads))}"

    def with_bound_formulas(self, bind: BindFormula) -> Node:
        (condition,) = bind(self.condition, self.schema)
        return self if condition is self.condition else replace(self, condition=condition)

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted | self.condition.reads


@node
class Filter(Conditional):
    lenient: bool = False
    """Whether it is an early copy of a condition that may raise. On an error it keeps the whole batch."""

    cost = CHEAP
    has_side_effects = False

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return [FilterRoute(0)]


@node
class Expect(Conditional):
    """Fails the run, or traps the row, where the condition is not true."""

    level: str
    warns: bool = False
    """Whether it only counts the rows that fail, and keeps them."""
    wording: str | None = None
    """What it expects, where the condition would not tell the user."""

    cost = STREAMING
    has_side_effects = True

    @property
    def description(self) -> str:
        return self.wording or str(self.condition)

    @property
    def check_name(self) -> str:
        """The name that the user gave it, or else one such as `expect_unique_id`, in characters that Dagster takes."""
        columns = [] if self.origin.name else sorted(self.condition.reads)[:_MAX_COLUMNS_IN_A_NAME]
        return re.sub(r"\W+", "_", "_".join([self.origin.label, *columns]), flags=re.ASCII)

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return []


@node
class Compute(RowWise):
    """`with_columns` if it `keeps_rest`, and otherwise `select`."""

    values: tuple[Formula, ...]
    keeps_rest: bool

    cost = CHEAP
    has_side_effects = False
    detail = ""

    def derive_schema(self, *inputs: Schema) -> Schema:
        (schema,) = inputs
        made = joined_schema(*(part.output(schema) for value in self.values for part in value.resolved(schema)))
        return schema | made if self.keeps_rest else made

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.values

    @cached_property
    def formula_by_column(self) -> dict[str, Formula]:
        """The formula behind each column that the node sets."""
        return {name: value for value in self.values for name in value.output(self.inputs[0].schema)}

    @cached_property
    def made(self) -> Schema:
        """The columns that it does not just pass on."""
        return {name: dtype for name, dtype in self.schema.items() if name not in self.passes}

    @cached_property
    def passes(self) -> dict[str, str]:
        """The input column behind each output column that is only passed on or renamed."""
        formulas = self.formula_by_column
        sources = {name: formulas[name].column if name in formulas else name for name in self.schema}
        return {name: source for name, source in sources.items() if source is not None}

    def with_bound_formulas(self, bind: BindFormula) -> Node:
        values = bind_all(self.values, self.inputs[0].schema, bind)
        return self if values == self.values else replace(self, values=values)

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        conversions = {name: value for name, value in self.formula_by_column.items() if value.lossless}
        return _routes_through_projection(columns, self.passes, conversions)

    def without_unused(self, wanted: Set[str]) -> Node | None:
        schema = self.inputs[0].schema
        used = tuple(
            value for value in self.values if value.calls_python or not wanted.isdisjoint(value.output(schema))
        )
        if not used:
            return None
        return self if used == self.values else replace(self, values=used)

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return (wanted - self.formula_by_column.keys()) | columns_read(self.values)

    def source_of(self, column: str) -> ColumnSource:
        if column in self.passes:
            return self._passed_from(self.passes[column])
        return self._computed_from(self.formula_by_column[column].reads)


@node
class Pick(RowWise):
    """Keeps, orders and renames columns, and computes nothing."""

    passes: Mapping[str, str]
    """The input column behind each output column."""

    formulas = ()
    cost = CHEAP
    has_side_effects = False
    detail = ""

    def derive_schema(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.passes.values())
        return {name: inputs[0][source] for name, source in self.passes.items()}

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return _routes_through_projection(columns, self.passes, {})

    def without_unused(self, wanted: Set[str]) -> Node:
        used = {name: source for name, source in self.passes.items() if name in wanted}
        return self if len(used) == len(self.passes) else replace(self, passes=used)

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return set(self.passes.values())

    def source_of(self, column: str) -> ColumnSource:
        return self._passed_from(self.passes[column])


Projection = Compute | Pick
"""The nodes that give exactly one row for each, in the same order, and choose their own columns."""


def _routes_through_projection(
    columns: Set[str], passes: Mapping[str, str], conversions: Mapping[str, Formula]
) -> list[FilterRoute]:
    """A filter passes if each of its columns is passed on, renamed, or converted in a way that cannot fail."""
    if all(passes.get(name) == name for name in columns):
        return [FilterRoute(0)]
    if not all(name in passes or name in conversions for name in columns):
        return []
    return [FilterRoute(0, {name: conversions.get(name) or Formula(pl.col(passes[name])) for name in columns})]


@node
class Rename(Opaque, RowWise):
    """Gives columns new names, and drops those whose new name is None. It is lowered to a `Pick`."""

    names: Mapping[str, str | None]

    formulas = ()
    cost = CHEAP
    has_side_effects = False
    detail = ""

    def new_and_old_names(self, schema: Schema) -> list[tuple[str, str]]:
        pairs = ((self.names.get(old, old), old) for old in schema)
        return [(new, old) for new, old in pairs if new is not None]

    def derive_schema(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.names)
        return joined_schema(*({new: inputs[0][old]} for new, old in self.new_and_old_names(inputs[0])))


@node
class Explode(RowWise):
    columns: Keys
    empty_as_null: bool = False
    keep_nulls: bool = True

    formulas = ()
    cost = Cost(is_cheap_to_repeat=True, multiplies_rows=True)
    has_side_effects = False
    detail = ""

    def derive_schema(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.columns)
        types: dict[str, Any] = {name: inputs[0][name] for name in self.columns}
        for name, dtype in types.items():
            if not isinstance(dtype, pl.List | pl.Array):
                raise CascadeError(f"only lists can be exploded, and column {name!r} is {dtype}")
        return inputs[0] | {name: dtype.inner for name, dtype in types.items()}

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return [FilterRoute(0)] if columns.isdisjoint(self.columns) else []

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted | set(self.columns)

    def source_of(self, column: str) -> ColumnSource:
        return self._passed_from(column)


@node
class Unpivot(Opaque, RowWise):
    """Turns columns into rows. It is lowered to lists that are exploded."""

    on: tuple[Formula, ...]
    """Selects the columns that become rows. If it is empty, those are all but the `index`."""
    index: tuple[Formula, ...] | None
    """Selects the columns that stay. If it is None, those are all the others."""
    names: tuple[str, str]
    """The names of the new columns: one for the old columns' names, and one for their values."""

    formulas = ()  # `on` and `index` only select columns.
    cost = Cost(is_cheap_to_repeat=True, multiplies_rows=True)
    has_side_effects = False
    detail = ""

    def columns(self, schema: Schema) -> tuple[list[str], list[str]]:
        """Returns the columns that stay, and those that become rows."""

        def selected(selectors: tuple[Formula, ...]) -> list[str]:
            return [str(part.column) for selector in selectors for part in selector.resolved(schema)]

        on, index = selected(self.on), selected(self.index or ())
        require_columns(schema, [*on, *index])
        if not self.on:
            on = [name for name in schema if name not in index]
        if not on:
            raise CascadeError("there is no column to unpivot")
        if self.index is None:
            index = [name for name in schema if name not in on]
        return index, on

    def derive_schema(self, *inputs: Schema) -> Schema:
        index, on = self.columns(inputs[0])
        variable, value = self.names
        dtype = common_type(value, [inputs[0][name] for name in on])
        return joined_schema({name: inputs[0][name] for name in index}, {variable: pl.String()}, {value: dtype})


@node
class Sample(SameColumns, Opaque, RowWise):
    """It is lowered to a filter on a hash of the whole row."""

    fraction: float
    seed: int

    formulas = ()
    cost = CHEAP
    has_side_effects = False
    detail = ""


@node
class Limit(SameColumns, Narrow):
    rows: int

    formulas = ()
    determinism = UP_TO_TIES
    on_change = RECOMPUTE_ALL
    cost = STREAMING
    has_side_effects = False
    detail = ""

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return []

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted


@node
class Debug(SameColumns, Opaque, Narrow):
    """Prints the first `rows` of each task."""

    rows: int

    formulas = ()
    determinism = Determinism(volatile_because="it prints its rows")
    on_change = RECOMPUTE_ALL
    cost = STREAMING
    has_side_effects = True
    detail = ""


@node
class NumberRows(Narrow):
    """Adds a `column` whose value is different in each row."""

    column: str

    formulas = ()
    determinism = UP_TO_TIES
    on_change = RECOMPUTE_ALL
    cost = STREAMING
    has_side_effects = False
    detail = ""

    def derive_schema(self, *inputs: Schema) -> Schema:
        return inputs[0] | {self.column: pl.UInt64()}

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return []

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted - {self.column}

    def source_of(self, column: str) -> ColumnSource:
        return self._computed_from(()) if column == self.column else self._passed_from(column)


@node
class Merge(Node):
    """The rows of all its inputs, matched by column name: SQL's UNION ALL BY NAME."""

    fills_missing: bool = False

    formulas = ()
    may_shuffle = False
    determinism = DETERMINISTIC
    cost = STREAMING
    has_side_effects = False
    detail = ""

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return ((),) * len(self.inputs)

    @property
    def on_change(self) -> ChangeRule:
        return ChangeRule(additive_inputs=(tuple(range(len(self.inputs))),))

    def derive_schema(self, *inputs: Schema) -> Schema:
        names = dict.fromkeys(name for schema in inputs for name in schema)
        if not self.fills_missing and any(len(schema) != len(names) for schema in inputs):
            listed = " and ".join(str(list(schema)) for schema in inputs)
            raise CascadeError(f"the pipes have different columns, {listed}; pass missing='null' to fill the gaps")
        return {name: common_type(name, [schema[name] for schema in inputs if name in schema]) for name in names}

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return [FilterRoute(side) for side in range(len(self.inputs))]

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted

    def source_of(self, column: str) -> ColumnSource:
        return self._passed_from(column)


@node
class Border(SameColumns, RowWise):
    """Where rows go from one op to another, under this `name`. Filters pass it, and unused columns do not."""

    name: str

    formulas = ()
    cost = STREAMING
    has_side_effects = False
    detail = ""

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return [FilterRoute(0)]

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return wanted
