"""Nodes that call the user's Python functions."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import field
from typing import Any, NamedTuple

from cascade_dagster.columns.frames import Schema, joined_schema, require_columns
from cascade_dagster.columns.keys import Keys, Order, key_schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.nodes.base import Node, node
from cascade_dagster.logical.nodes.groups import check_sort_keys
from cascade_dagster.logical.nodes.properties import (
    BLOCKING,
    DETERMINISTIC,
    RECOMPUTE_ALL,
    RECOMPUTE_KEYS,
    ROW_BY_ROW,
    STREAMING,
    ChangeRule,
    ColumnSource,
    Determinism,
    FilterRoute,
)
from cascade_dagster.logical.nodes.rows import Narrow
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS


class CallPolicy(NamedTuple):
    """How a function is called. Its rows do not depend on any of this."""

    retries: int = 0
    concurrency: int | None = None
    """For an `async` function, how many calls run at once in each worker."""
    workers: int | None = None
    gpus: float = 0
    is_compiled: bool = False
    """Whether it is a `numba.njit` function, which is called in a compiled loop."""

    @property
    def has_own_workers(self) -> bool:
        return bool(self.workers or self.gpus)


@node
class PythonStage(Node):
    function: Callable[..., Any]
    reuse: bool | str = False
    """The user's promise that equal input gives equal rows. A label also stands for what the code does not show."""
    call_policy: CallPolicy = field(default_factory=CallPolicy, metadata=DECIDES_NO_ROWS)

    formulas = ()
    has_side_effects = True

    @property
    def function_name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def determinism(self) -> Determinism:
        if self.reuse:
            return DETERMINISTIC
        return Determinism(volatile_because=f"`{self.function_name}` is Python and not marked `reuse`")

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        return []


@node
class Each(PythonStage, Narrow):
    """Calls a function on each row or, with a `batch_format`, on each batch. If it declares nothing, it filters."""

    args: Keys | None
    """The columns that the function gets. None stands for all, until lowering lists them."""
    declares: Schema | None
    output: str = "all"
    batch_format: str | None = None
    batch_rows: int | None = None

    on_change = ROW_BY_ROW
    cost = STREAMING

    @property
    def detail(self) -> str:
        return self.function_name

    def derive_schema(self, *inputs: Schema) -> Schema:
        (schema,) = inputs
        args = tuple(schema) if self.args is None else self.args
        require_columns(schema, args)
        results = self.declared(schema)
        match self.output:
            case "results":
                return results
            case "replace":
                if new := [name for name in results if name not in args]:
                    raise CascadeError(f"output='replace' writes over the arguments {list(args)}, and cannot add {new}")
                return schema | results
            case "swap":
                return joined_schema({name: dtype for name, dtype in schema.items() if name not in args}, results)
        return joined_schema(schema, results)

    def declared(self, schema: Schema) -> Schema:
        """Returns the columns that the function gives. A function of batches gives, by default, those that it gets."""
        if self.declares is None and self.batch_format:
            return {name: schema[name] for name in self.args or schema}
        return self.declares or {}

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        passed_on = wanted - self.declared(self.inputs[0].schema).keys()
        return passed_on | set(self.args or ())

    def source_of(self, column: str) -> ColumnSource:
        is_result = column in self.declared(self.inputs[0].schema)
        return self._computed_from(self.args or ()) if is_result else self._passed_from(column)


@node
class Buffer(PythonStage):
    """Calls a function once for each key, with that key's rows from every input."""

    keys: tuple[Keys, ...]
    orders: tuple[Order, ...]
    declares: Schema
    logs_keys: bool = False
    """Whether it records what each key adds to counters and to the trap."""

    may_shuffle = True
    cost = BLOCKING

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return self.keys

    @property
    def on_change(self) -> ChangeRule:
        return RECOMPUTE_KEYS if self.keys[0] else RECOMPUTE_ALL

    @property
    def detail(self) -> str:
        return f"{self.function_name} by {', '.join(self.keys[0])}"

    def derive_schema(self, *inputs: Schema) -> Schema:
        for schema, keys, order in zip(inputs, self.keys, self.orders, strict=True):
            require_columns(schema, keys)
            check_sort_keys(schema, order)
        return joined_schema(key_schema(inputs, self.keys), self.declares)

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        return self.input_columns

    def source_of(self, column: str) -> ColumnSource:
        return self._computed_from(self.input_columns) if column in self.declares else self._passed_from(column)
