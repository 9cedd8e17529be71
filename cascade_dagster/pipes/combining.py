"""Stages that take any number of pipes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from cascade_dagster.common.errors import CascadeError, check_choice
from cascade_dagster.logical.nodes import CoGroup, Merge
from cascade_dagster.logical.nodes.composite import Concat
from cascade_dagster.logical.nodes.diffs import Diff
from cascade_dagster.pipes.arguments import Columns, SortBy, as_keys, as_order, flatten, keys_per_input, stage
from cascade_dagster.pipes.methods.joining import nodes_of, unordered
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.pipe import MultiGroupBy, Pipe


def merge(*pipes: Pipe, missing: Literal["error", "null"] = "error") -> Pipe:
    """All the pipes' rows, matched by column name. With `missing="null"`, a column that a pipe lacks is null."""
    with stage("merge") as origin:
        check_choice("missing", missing, ("error", "null"))
        return Pipe(Merge(origin=origin, inputs=nodes_of(flatten(pipes)), fills_missing=missing == "null"))


@explains_unknown_options
def concat(
    items: Iterable[Pipe],
    *,
    how: Literal["vertical", "vertical_relaxed", "diagonal", "diagonal_relaxed"] = "vertical",
) -> Pipe:
    """All the pipes' rows, in no set order, with the columns and types that Polars' `concat` gives."""
    with stage("concat") as origin:
        if str(how).startswith(("horizontal", "align")):
            raise CascadeError(f"rows have no positions, so there is no how={how!r}; join the pipes on a key")
        check_choice("how", how, ("vertical", "vertical_relaxed", "diagonal", "diagonal_relaxed"))
        return Pipe(Concat(origin=origin, inputs=nodes_of(flatten(items)), how=how))


def diff(old: Pipe, new: Pipe, on: Columns | None = None, *, name: str = "change") -> Pipe:
    """The keys whose rows differ: `on`, then `change`, then each other column as `x_old` and `x_new`.

    `change` is "added", "removed" or "changed", and `name` renames it. Nulls are equal, and so are NaNs. A column that
    one side lacks counts as null there. A key that comes twice on one side is an error.

    Without `on`, whole rows are compared, and may repeat. The output is then each row that one side has more often,
    with `change` as "added" or "removed", and `change_count` for how many times.
    """
    with stage("diff") as origin:
        keys = as_keys(on)
        if on is not None and not keys:
            raise CascadeError("give at least a key, or leave on out to compare whole rows")
        return Pipe(Diff(origin=origin, inputs=nodes_of([old, new]), keys=keys, change_column=as_keys(name)[0]))


def co_group(
    pipes: Sequence[Pipe],
    on: Columns | Sequence[Columns],
    required: Sequence[bool] | None = None,
    *,
    nulls_equal: bool = False,
) -> Pipe:
    """Join any number of pipes on one key, in one shuffle.

    A key gives rows only if every `required` input has it (by default, all); another input that lacks it gives nulls.
    `on` is the key, which the output has once, or a list of keys for each input, which all stay.
    """
    with stage("co_group") as origin:
        inputs = unordered(flatten(pipes))
        keys, coalesce = keys_per_input(on, len(inputs))
        flags = (True,) * len(inputs) if required is None else tuple(flatten(required))
        if len(flags) != len(inputs) or not all(isinstance(flag, bool) for flag in flags):
            raise CascadeError(f"required needs True or False for each of the {len(inputs)} inputs, not {required!r}")
        return Pipe(
            CoGroup(origin=origin, inputs=inputs, keys=keys, coalesce=coalesce, required=flags, nulls_equal=nulls_equal)
        )


def multi_group_by(
    pipes: Sequence[Pipe], on: Columns | Sequence[Columns], sort_by: Sequence[SortBy] | None = None
) -> MultiGroupBy:
    """Group pipes with different columns on one key, in one shuffle. `sort_by` has an entry, or None, for each."""
    with stage("multi_group_by"):
        inputs = unordered(flatten(pipes))
        orders = [None] * len(inputs) if sort_by is None else sort_by
        if not isinstance(orders, list | tuple) or len(orders) != len(inputs):
            raise CascadeError(f"sort_by needs an entry, or None, for each of the {len(inputs)} inputs")
        return MultiGroupBy(inputs, keys_per_input(on, len(inputs))[0], tuple(map(as_order, orders)))
