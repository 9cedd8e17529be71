"""The stages of a flow, as immutable values. Each derives its schema when it is built, if its inputs' are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar, dataclass_transform

import polars as pl

from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import Schema, Size, has_objects, hidden, joined_schema, require_columns
from cascade_dagster.plan.aggregations.base import Aggregation, Steps
from cascade_dagster.plan.aggregations.custom import Aggregator, WholeGroup, check_order
from cascade_dagster.plan.formulas import Formula
from cascade_dagster.plan.keys import Keys, Order, columns_of, common_type, key_schema
from cascade_dagster.storage.datasets import Dataset
from cascade_dagster.storage.formats.base import Format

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
    def formulas(self) -> tuple[Formula, ...]:
        return ()

    @property
    def observes_rows(self) -> bool:
        """Whether the user can tell which rows reach this stage, so that no rewrite may change them."""
        return self.trap is not None or any(formula.calls_python for formula in self.formulas)


@node
class FileSource(Node):
    paths: tuple[str, ...]
    format: Format
    deps: tuple[Any, ...] = ()


@node
class AssetSource(Node):
    key: tuple[str, ...]
    partition_mapping: Any
    declared: Schema | None
    missing: str

    def derive(self, *inputs: Schema) -> Schema | None:
        return self.declared


@node
class TableSource(Node):
    frame: pl.DataFrame
    stands_for: Size | None = None  # in a plan that is only explained: the size of an output not yet written

    def derive(self, *inputs: Schema) -> Schema:
        return dict(self.frame.schema)


@node
class Scan(Node):
    """A file source whose files have been found. `hints` are conditions by which parts of them may be skipped."""

    dataset: Dataset
    columns: Keys
    hints: tuple[Formula, ...] = ()

    def derive(self, *inputs: Schema) -> Schema:
        return {name: self.dataset.schema[name] for name in self.columns}


@node
class KeySetSource(Node):
    name: str
    columns: Schema

    def derive(self, *inputs: Schema) -> Schema:
        return self.columns


@node
class Label(Node):
    """Names the stage before it; a checkpoint also stores it."""

    name: str
    is_checkpoint: bool = False


def _check_condition(condition: Formula, schema: Schema) -> None:
    types = [dtype for formula in condition.resolved(schema) for dtype in formula.output(schema).values()]
    if types not in ([pl.Boolean()], [pl.Null()]):
        raise CascadeError(f"the condition {condition} must give one boolean column, not {types}")


@node
class Filter(Node):
    condition: Formula
    lenient: bool = False  # an early copy of a condition that may raise: on an error it keeps the batch

    def derive(self, *inputs: Schema) -> Schema:
        _check_condition(self.condition, inputs[0])
        return inputs[0]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.condition,)


@node
class Expect(Node):
    condition: Formula
    level: str

    def derive(self, *inputs: Schema) -> Schema:
        _check_condition(self.condition, inputs[0])
        return inputs[0]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.condition,)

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


@node
class PythonStage(Node):
    function: Callable[..., Any]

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


def _check_order(schema: Schema, order: Order) -> None:
    require_columns(schema, columns_of(order))
    if objects := [name for name in columns_of(order) if has_objects(schema[name])]:
        raise CascadeError(f"objects have no order; sort by a column taken from {objects[0]!r} instead")


@node
class Buffer(PythonStage):
    keys: tuple[Keys, ...]
    orders: tuple[Order, ...]
    declares: Schema

    def derive(self, *inputs: Schema) -> Schema:
        for schema, keys, order in zip(inputs, self.keys, self.orders, strict=True):
            require_columns(schema, keys)
            _check_order(schema, order)
        return joined_schema(key_schema(inputs, self.keys), self.declares)


@node
class Sort(Node):
    order: Order
    limit: int | None = None

    def derive(self, *inputs: Schema) -> Schema:
        _check_order(inputs[0], self.order)
        return inputs[0]


@node
class Grouping(Node):
    keys: Keys
    order: Order = ()

    def derive(self, *inputs: Schema) -> Schema:
        require_columns(inputs[0], self.keys)
        _check_order(inputs[0], self.order)
        return inputs[0]


@node
class Unique(Grouping):
    """Without keys, whole rows are compared."""

    keep: str = "first"


@node
class Window(Grouping):
    values: tuple[Formula, ...]

    def derive(self, *inputs: Schema) -> Schema:
        schema = Grouping.derive(self, *inputs)
        return schema | joined_schema(*(self.made_by(part, schema) for v in self.values for part in v.resolved(schema)))

    def made_by(self, value: Formula, schema: Schema) -> Schema:
        check_order(value, self.order)
        return value.types(schema, lambda frame: frame.select(self.over_group(value)))

    def over_group(self, value: Formula) -> pl.Expr:
        return value.expr.over(self.keys) if self.keys else value.expr

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.values


def _state_name(index: int, part: str) -> str:
    return hidden(f"{index}_{part}")


@node
class Aggregate(Grouping):
    aggregations: Mapping[str, Aggregation]

    def derive(self, *inputs: Schema) -> Schema:
        schema = Grouping.derive(self, *inputs)
        results = {name: each.dtype(schema, self.order) for name, each in self.aggregations.items()}
        return joined_schema({key: schema[key] for key in self.keys}, results)

    @cached_property
    def steps(self) -> dict[str, Steps]:
        return {
            name: each.steps(self.inputs[0].schema, partial(_state_name, index), self.order)
            for index, (name, each) in enumerate(self.aggregations.items())
        }

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(each.formula for each in self.aggregations.values() if isinstance(each, WholeGroup))

    @property
    def observes_rows(self) -> bool:
        in_python = any(isinstance(each, Aggregator) for each in self.aggregations.values())
        return in_python or any(formula.calls_python for formula in self.formulas)


@node
class Joining(Node):
    """`coalesce` means that the inputs name their keys alike, and the output has them once."""

    keys: tuple[Keys, ...]
    coalesce: bool
    nulls_equal: bool = False
    strategy: str = "auto"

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
            _check_condition(self.where, paired)
        return left if self.only_filters else paired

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
