"""The methods of a pipe that test its rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, Self, get_args

import polars as pl

from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.logical.descriptions import listed, source_name
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.nodes import Expect, Node, Trap
from cascade_dagster.logical.nodes.checks import ExpectAcrossRows, ExpectReferences, has_null_in, is_only_row_of
from cascade_dagster.pipes.arguments import Columns, as_expr, as_keys, as_trap, non_empty, stage, without_order
from cascade_dagster.pipes.methods.writable import Writable

Level = Literal["valid", "strict"]


class Checking(Writable):
    def expect(
        self,
        condition: pl.Expr,
        level: Level = "valid",
        *,
        name: str | None = None,
        warn: bool = False,
        trap: Trap | str | None = None,
    ) -> Self:
        """Fail the run unless the condition is true of every row. It may have windows.

        With a `trap`, the rows that fail go there instead. With `warn`, they are counted and kept. `name` is that of
        the asset check. `Flow(assertions=...)` switches levels off.
        """
        with stage("expect", name) as origin:
            formula, settings = Formula(as_expr(condition)), _settings(origin, level, warn, trap)
            if "Over" in formula.tags:
                inputs = without_order([self.node])
                return replace(self, node=ExpectAcrossRows(inputs=inputs, condition=formula, **settings))
            return replace(self, node=Expect(inputs=(self.node,), condition=formula, **settings))

    def expect_unique(
        self,
        keys: Columns,
        level: Level = "valid",
        *,
        name: str | None = None,
        warn: bool = False,
        trap: Trap | str | None = None,
    ) -> Self:
        """Expect one row for each key. Every row of a repeated key fails, and null is a key like any other.

        The options are as in `expect`.
        """
        with stage("expect_unique", name) as origin:
            columns = non_empty(as_keys(keys), "a key")
            check = ExpectAcrossRows(
                inputs=without_order([self.node]),
                condition=Formula(is_only_row_of(columns)),
                wording=f"one row for each {listed(columns)}",
                **_settings(origin, level, warn, trap),
            )
            return replace(self, node=check)

    def expect_references(
        self,
        key: Columns,
        among: Checking,
        level: Level = "valid",
        *,
        name: str | None = None,
        warn: bool = False,
        trap: Trap | str | None = None,
    ) -> Self:
        """Expect each row's key to be in the pipe `among`. A key with a null in it passes.

        `among` has columns of the same names, or only the key's columns. The options are as in `expect`.
        """
        with stage("expect_references", name) as origin:
            if not isinstance(among, Checking):
                raise CascadeError("among must be a pipe; for a few values, write expect(pl.col(key).is_in(values))")
            columns = non_empty(as_keys(key), "a key")
            check = ExpectReferences(
                inputs=(*without_order([self.node]), among.node),
                keys=columns,
                condition=Formula(has_null_in(columns)),
                wording=f"{listed(columns)} to be null or among the keys of {_source_of(among.node)}",
                **_settings(origin, level, warn, trap),
            )
            return replace(self, node=check)


def _settings(origin: Origin, level: str, warn: bool, trap: Trap | str | None) -> dict[str, Any]:
    if level not in get_args(Level):
        raise CascadeError(
            f"level must be one of 'valid', 'strict', not {level!r}; give several keys as a list, and a name as name="
        )
    if origin.name is not None and not (isinstance(origin.name, str) and origin.name):
        raise CascadeError(f"a check's name is some text, not {origin.name!r}")
    if warn and trap is not None:
        raise CascadeError("warn keeps the rows that fail, and a trap takes them out; give one or the other")
    return {"origin": origin, "level": level, "warns": bool(warn), "trap": as_trap(trap)}


def _source_of(rows: Node) -> str:
    """Returns the names of the sources below a pipe, since the pipe has no name of its own."""
    return ", ".join(dict.fromkeys(source_name(node) for node in inputs_first([rows]) if not node.inputs))
