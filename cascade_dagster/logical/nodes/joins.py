"""Nodes that match the keys of several inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Set
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import polars as pl

from cascade_dagster.columns.frames import DAY_NS, Schema, joined_schema, require_columns, tick_ns
from cascade_dagster.columns.keys import Keys, key_schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.expressions.join_ranges import RowRanges, ends_of
from cascade_dagster.logical.nodes.base import BindFormula, Node, Opaque, check_condition, columns_read, node
from cascade_dagster.logical.nodes.groups import are_exact_keys
from cascade_dagster.logical.nodes.properties import (
    DETERMINISTIC,
    RECOMPUTE_ALL,
    STREAMING,
    ChangeRule,
    ColumnSource,
    Cost,
    FilterRoute,
)

_NANOSECONDS_BY_UNIT = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": DAY_NS,
    "w": 7 * DAY_NS,
}


@node
class Joining(Node):
    """What joins, co-groups and as-of joins have in common."""

    keys: tuple[Keys, ...]
    coalesce: bool
    """Whether the inputs name their keys alike, and the output has them once."""
    nulls_equal: bool = False
    strategy: str = "auto"

    may_shuffle = True
    determinism = DETERMINISTIC
    cost = Cost(multiplies_rows=True)
    has_side_effects = False

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return self.keys

    def key_types(self, *inputs: Schema) -> Schema:
        """Returns the type in which each key is compared, under the first input's name for it."""
        for schema, keys in zip(inputs, self.keys, strict=True):
            require_columns(schema, keys)
        return key_schema(inputs, self.keys)

    def _paired_schema(self, *inputs: Schema) -> Schema:
        """Returns the columns of all the inputs, side by side."""
        common = self.key_types(*inputs)
        if not self.coalesce:
            return joined_schema(*inputs)
        others = ({name: dtype for name, dtype in schema.items() if name not in common} for schema in inputs[1:])
        return joined_schema(inputs[0] | common, *others)


@node
class CoGroup(Opaque, Joining):
    """A join of any number of inputs. It is lowered to a chain of joins that share one shuffle."""

    required: tuple[bool, ...]
    """For each input, whether a key must be in it to give rows."""

    formulas = ()
    on_change = RECOMPUTE_ALL

    @property
    def detail(self) -> str:
        return f"on {', '.join(self.keys[0])}"

    def derive_schema(self, *inputs: Schema) -> Schema:
        return self._paired_schema(*inputs)


class Nearest(NamedTuple):
    """Makes a join as-of: among the right rows with its key, a left row matches the nearest by these `columns`."""

    columns: tuple[str, str]
    direction: str
    tolerance: Any

    def reach(self, dtype: pl.DataType) -> Any:
        """Returns the tolerance in the units that a column of this type is stored in, or None if there is none."""
        tolerance = self.tolerance
        if dtype == pl.String and (tolerance is not None or self.direction == "nearest"):
            raise CascadeError("text has no distances, so it takes no tolerance and no direction='nearest'")
        if tolerance is None:
            return None
        if dtype.is_numeric() and isinstance(tolerance, int | float | Decimal) and tolerance >= 0:
            if dtype.is_decimal() and math.isfinite(tolerance):
                return Decimal(str(tolerance))
            return math.floor(tolerance) if dtype.is_integer() and math.isfinite(tolerance) else tolerance
        nanoseconds = _in_nanoseconds(tolerance)
        if dtype.is_temporal() and nanoseconds is not None:
            return nanoseconds // tick_ns(dtype)
        wanted = "a number" if dtype.is_numeric() else "a timedelta, or text such as '5m' in units up to weeks"
        raise CascadeError(f"the tolerance for {dtype} must be {wanted}, and not negative; got {tolerance!r}")


def _in_nanoseconds(duration: object) -> int | None:
    """Returns None unless the value is a `timedelta` that is not negative, or text such as "1h30m"."""
    if isinstance(duration, str) and re.fullmatch(r"(\d+(ns|us|ms|[smhdw]))+", duration):
        return sum(int(count) * _NANOSECONDS_BY_UNIT[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))
    if isinstance(duration, timedelta) and duration >= timedelta():
        # A pandas Timedelta is a timedelta that also has nanoseconds.
        return duration // timedelta(microseconds=1) * 1000 + getattr(duration, "nanoseconds", 0)
    return None


@node
class AsOf(Opaque, Joining):
    """An as-of join as the user wrote it. It is lowered to a left `Join` with `nearest`."""

    how: str
    nearest: Nearest
    shares_column: bool
    """Whether both sides are ordered by a column of one name, of which the output has only the left's."""

    formulas = ()
    on_change = RECOMPUTE_ALL

    @property
    def detail(self) -> str:
        by = f" by {', '.join(self.keys[0])}" if self.keys[0] else ""
        return f"on {self.nearest.columns[0]}{by}"

    def ordered_type(self, *inputs: Schema) -> pl.DataType:
        """Returns the type in which the two sides' values are compared."""
        (dtype,) = key_schema(inputs, [(name,) for name in self.nearest.columns]).values()
        return dtype

    def derive_schema(self, *inputs: Schema) -> Schema:
        left, right = inputs
        left_column, right_column = self.nearest.columns
        require_columns(left, [left_column])
        require_columns(right, [right_column])
        keys, dtype = self.key_types(left, right), self.ordered_type(left, right)
        if not (dtype.is_numeric() or dtype.is_temporal() or dtype == pl.String) or left_column in keys:
            raise CascadeError(f"an as-of join goes by a number, a time or text that is not in by, and not by {dtype}")
        for name, key_type in keys.items():
            if key_type.is_nested():
                raise CascadeError(f"by takes plain columns, and {name!r} is {key_type}")
        self.nearest.reach(dtype)  # This checks the tolerance.
        if self.how in ("semi", "anti"):
            return left
        if self.shares_column:
            right = {name: dtype for name, dtype in right.items() if name != right_column}
        return self._paired_schema(left, right)


@node
class Join(Joining):
    how: str
    """One of "inner", "left", "right", "full", "semi" and "anti". A cross join is an inner one without keys."""
    where: Formula | None = None
    nearest: Nearest | None = None
    needs_bounds: bool = False
    """Whether it is a range join, which has no key and must not try every pair."""

    def derive_schema(self, *inputs: Schema) -> Schema:
        left, right = inputs
        self.key_types(left, right)  # This checks the keys.
        shared_keys = self.keys[1] if self.coalesce else ()
        clashes = [name for name in right if name in left and name not in shared_keys]
        if clashes and not self.only_filters:
            raise CascadeError(
                f"the output would have the columns {clashes} twice; rename or drop one of each, or pass suffix="
            )
        paired = self._tested_schema(left, right) if self.only_filters else self._paired_schema(left, right)
        if self.where:
            require_columns(left | right, self.where.reads)
            check_condition(self.where, paired)
        if self.needs_bounds and not self.bounds(left, right):
            raise CascadeError(
                "without a key, where must bound a number, time or text of one side by the other's, as in "
                "pl.col('at').is_between('start', 'end'); to test every pair, pass how='cross'"
            )
        return left if self.only_filters else paired

    def _tested_schema(self, left: Schema, right: Schema) -> Schema:
        """Returns the columns that a semi or anti join's condition sees. The right's other names may clash."""
        tested = columns_read(self.formulas).difference(self.keys[1] if self.coalesce else ())
        return joined_schema(left, {name: dtype for name, dtype in right.items() if name in tested})

    def bounds(self, left: Schema, right: Schema) -> RowRanges | None:
        """Returns the range that the condition gives each row, if it gives one."""
        return ends_of(self.where, left, right, may_raise=not self.keys[0]) if self.where else None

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

    @property
    def on_change(self) -> ChangeRule:
        """A side is additive unless a row of the other side may depend on all its rows together."""
        keeps_left, keeps_right = self.keeps_unmatched
        sides = []
        if not keeps_right:
            sides.append((0,))
        if not (keeps_left or self.only_filters or self.nearest):
            sides.append((1,))
        return ChangeRule(additive_inputs=tuple(sides), recomputes_keys=bool(self.keys[0]))

    @property
    def detail(self) -> str:
        if self.keys[0]:
            return f"{self.how} on {', '.join(self.keys[0])}"
        return f"{self.how} on a range" if self.needs_bounds else "cross"

    def with_bound_formulas(self, bind: BindFormula) -> Node:
        if not self.where:
            return self
        left, right = self.inputs
        (where,) = bind(self.where, right.schema | left.schema if self.only_filters else self.schema)
        return self if where is self.where else replace(self, where=where)

    def filter_routes(self, columns: Set[str]) -> list[FilterRoute]:
        """A side can be filtered if the join never pads it with nulls. A filter on the keys goes to both sides."""
        is_padded = (self.how in ("right", "full"), self.how in ("left", "full"))
        for side in (0,) if self.only_filters else (0, 1):
            schema, keys = self.inputs[side].schema, self.keys[side]
            if not columns <= schema.keys():
                continue
            if are_exact_keys(columns, keys, schema) and (self.coalesce or not is_padded[side]):
                return [FilterRoute(side), self._route_by_keys(1 - side)]
            reads_coalesced_key = side == 1 and self.coalesce and not columns.isdisjoint(keys)
            if not is_padded[side] and not reads_coalesced_key:
                return [FilterRoute(side)]
        return []

    def _route_by_keys(self, side: int) -> FilterRoute:
        """Returns the route to this side for a condition on the other side's keys."""
        if self.keys[0] == self.keys[1]:
            return FilterRoute(side)
        pairs = zip(self.keys[1 - side], self.keys[side], strict=True)
        return FilterRoute(side, {other_key: Formula(pl.col(key)) for other_key, key in pairs})

    def needed_columns(self, wanted: Set[str]) -> Set[str]:
        needed = wanted | columns_read(self.formulas) | {*self.keys[0], *self.keys[1]}
        if not self.nearest:
            return needed
        # The right's columns settle ties from left to right, so each that comes before a wanted one decides its value.
        right_columns = list(self.inputs[1].schema)
        payload = wanted - {*self.nearest.columns, *self.keys[1]}
        last_wanted = max((place for place, name in enumerate(right_columns) if name in payload), default=0)
        return needed | {*self.nearest.columns, *right_columns[:last_wanted]}

    def source_of(self, column: str) -> ColumnSource:
        return ColumnSource(((0, column),), is_computed=False) if self.only_filters else self._passed_from(column)


@node
class Membership(Opaque):
    """Keeps or excludes rows by whether their key is in the second input. It is lowered to a semi or anti join."""

    keys: Keys
    keep: bool
    key_set: str | None = None
    """The name of a key set, which binding adds as the second input."""
    candidates: Formula | None = None
    """In place of `keys`, gives a row's key or a list of keys, any of which may match."""

    may_shuffle = True
    determinism = DETERMINISTIC
    on_change = RECOMPUTE_ALL
    cost = STREAMING
    has_side_effects = False

    @property
    def keys_by_input(self) -> tuple[Keys, ...]:
        return ((),) * len(self.inputs)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.candidates,) if self.candidates else ()

    @property
    def detail(self) -> str:
        return f"{', '.join(self.keys)} among {self.key_set or 'a pipe'}".strip()

    def derive_schema(self, *inputs: Schema) -> Schema:
        row_keys = self.own_keys(inputs[0])
        if len(inputs) > 1:
            key_schema([row_keys, inputs[1]], [tuple(row_keys), self.member_keys(inputs[1])])
        return inputs[0]

    def with_bound_formulas(self, bind: BindFormula) -> Node:
        return replace(self, candidates=bind(self.candidates, self.schema)[0]) if self.candidates else self

    def own_keys(self, schema: Schema) -> Schema:
        """Returns the keys of the rows that are tested, with their types."""
        if self.candidates is None:
            require_columns(schema, self.keys)
            return {key: schema[key] for key in self.keys}
        dtype = next(iter(self.candidates.resolved(schema)[0].output(schema).values()))
        key_type: Any = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
        return {hidden("the candidate keys"): key_type}

    def member_keys(self, schema: Schema) -> Keys:
        """Returns the key columns of the second input: those of the same names, or else all that it has."""
        if self.keys and all(key in schema for key in self.keys):
            return self.keys
        if len(schema) != (len(self.keys) or 1):
            wanted = f"the columns {list(self.keys)}, or exactly {len(self.keys)}" if self.keys else "one column"
            raise CascadeError(f"the pipe of keys must have {wanted}; it has {list(schema)}")
        return tuple(schema)
