"""Stages that need no shuffle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema, joined_schema, require_columns
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.keys import Keys
from cascade_dagster.logical.nodes.base import Node, check_condition, node
from cascade_dagster.widening import common_type


@node
class Label(Node):
    """Names the stage before it; a checkpoint also stores it."""

    name: str
    is_checkpoint: bool = False


@node
class Conditional(Node):
    condition: Formula

    def derive(self, *inputs: Schema) -> Schema:
        check_condition(self.condition, inputs[0])
        return inputs[0]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.condition,)


@node
class Filter(Conditional):
    lenient: bool = False  # an early copy of a condition that may raise: on an error it keeps the batch


@node
class Expect(Conditional):
    level: str

    @property
    def observes_rows(self) -> bool:
        return True


@node
class Compute(Node):
    """`with_columns`, or `select` if it does not keep the rest."""

    values: tuple[Formula, ...]
    keeps_rest: bool

    def derive(self, *inputs: Schema) -> Schema:
        made = joined_schema(*(part.output(inputs[0]) for value in self.values for part in value.resolved(inputs[0])))
        return inputs[0] | made if self.keeps_rest else made

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.values

    @cached_property
    def makers(self) -> dict[str, Formula]:
        """The formula behind each column that the stage sets."""
        return {name: value for value in self.values for name in value.output(self.inputs[0].schema)}

    @cached_property
    def made(self) -> Schema:
        """The columns that it does not just pass on."""
        return {name: dtype for name, dtype in self.schema.items() if name not in self.passes}

    @cached_property
    def passes(self) -> dict[str, str]:
        """The input column behind each output column that is only passed on or renamed."""
        sources = {name: self.makers[name].column if name in self.makers else name for name in self.schema}
        return {name: source for name, source in sources.items() if source is not None}


@node
class Pick(Node):
    """Keeps, orders and renames columns: each output name with the input column that it takes."""

    passes: Mapping[str, str]

    def derive(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.passes.values())
        return {name: inputs[0][source] for name, source in self.passes.items()}


@node
class Rename(Node):
    """Gives columns new names, and drops those whose new name is None."""

    names: Mapping[str, str | None]

    def passes(self, schema: Schema) -> list[tuple[str, str]]:
        return [(new, old) for old in schema if (new := self.names.get(old, old)) is not None]

    def derive(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.names)
        return joined_schema(*({new: inputs[0][old]} for new, old in self.passes(inputs[0])))


@node
class Explode(Node):
    columns: Keys
    empty_as_null: bool = False
    keep_nulls: bool = True

    def derive(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.columns)
        types: dict[str, Any] = {name: inputs[0][name] for name in self.columns}
        if flat := [name for name, dtype in types.items() if not isinstance(dtype, pl.List | pl.Array)]:
            raise CascadeError(f"only lists can be exploded, and column {flat[0]!r} is {types[flat[0]]}")
        return inputs[0] | {name: dtype.inner for name, dtype in types.items()}


@node
class Unpivot(Node):
    """Without `on`, all the columns but the `index`; without that, all the others stay."""

    on: tuple[Formula, ...]
    index: tuple[Formula, ...] | None
    names: tuple[str, str]

    def columns(self, schema: Schema) -> tuple[list[str], list[str]]:
        """Those that stay, and those that become rows."""
        on, index = (
            [str(part.column) for each in own or () for part in each.resolved(schema)] for own in (self.on, self.index)
        )
        require_columns(schema, [*on, *index])
        on = on if self.on else [name for name in schema if name not in index]
        if not on:
            raise CascadeError("there is no column to unpivot")
        return [name for name in schema if name not in on] if self.index is None else index, on

    def derive(self, *inputs: Schema) -> Schema:
        (index, on), (variable, value) = self.columns(inputs[0]), self.names
        dtype = common_type(value, [inputs[0][name] for name in on])
        return joined_schema({name: inputs[0][name] for name in index}, {variable: pl.String()}, {value: dtype})


@node
class Sample(Node):
    fraction: float
    seed: int


@node
class Limit(Node):
    rows: int


@node
class Debug(Node):
    rows: int

    @property
    def observes_rows(self) -> bool:
        return True


@node
class NumberRows(Node):
    column: str

    def derive(self, *inputs: Schema) -> Schema:
        return inputs[0] | {self.column: pl.UInt64()}


@node
class Merge(Node):
    fills_missing: bool = False

    def derive(self, *inputs: Schema) -> Schema:
        names = dict.fromkeys(name for schema in inputs for name in schema)
        if not self.fills_missing and any(len(schema) != len(names) for schema in inputs):
            listed = " and ".join(str(list(schema)) for schema in inputs)
            raise CascadeError(f"the pipes have different columns, {listed}; pass missing='null' to fill the gaps")
        return {name: common_type(name, [schema[name] for schema in inputs if name in schema]) for name in names}


class Patience(NamedTuple):
    """How often a failed call is made again, and for an `async` function, how many run at once."""

    retries: int = 0
    concurrency: int | None = None


@node
class PythonStage(Node):
    function: Callable[..., Any]
    reuse: bool | str = False
    patience: Patience = field(default_factory=Patience)

    @property
    def observes_rows(self) -> bool:
        return True


@node
class Each(PythonStage):
    """Calls a function on each row, as a filter if it declares nothing, or on each batch in `batch_format`."""

    args: Keys | None
    declares: Schema | None
    output: str = "all"
    batch_format: str | None = None
    batch_rows: int | None = None

    def derive(self, *inputs: Schema) -> Schema:
        schema = inputs[0]
        args = tuple(schema) if self.args is None else self.args
        require_columns(schema, args)
        declares = self.declared(schema)
        match self.output:
            case "results":
                return declares
            case "replace":
                if new := [name for name in declares if name not in args]:
                    raise CascadeError(f"output='replace' writes over the arguments {list(args)}, and cannot add {new}")
                return schema | declares
            case "swap":
                return joined_schema({name: dtype for name, dtype in schema.items() if name not in args}, declares)
        return joined_schema(schema, declares)

    def declared(self, schema: Schema) -> Schema:
        if self.declares is None and self.batch_format:
            return {name: schema[name] for name in self.args or schema}
        return self.declares or {}


@node
class Border(Node):
    """Where rows go from one op to another, under this `name`. Filters pass it, and unused columns do not."""

    name: str
