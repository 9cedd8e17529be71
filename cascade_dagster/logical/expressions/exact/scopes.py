"""Finds the names and types of an expression's parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, empty
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical import trees
from cascade_dagster.logical.trees import Tree

_ELEMENT = hidden("element")


@dataclass(frozen=True)
class Scope:
    """What a part can refer to: columns and, in `list.eval` or `struct.with_fields`, the element or the fields."""

    columns: Schema
    element: Any = None
    struct: Any = None

    def within(self, kind: str, outer: Tree) -> Scope:
        """Returns the scope of the evaluation in an `Eval` or `StructEval` of the `outer` values."""
        dtype = self.type_of(outer)
        if kind == "StructEval":
            return Scope(self.columns, self.element, dtype)
        return Scope(self.columns, getattr(dtype, "inner", dtype), self.struct)

    def types(self, tree: Tree) -> list[Any]:
        """Returns a type for each column that the part gives."""
        if isinstance(tree, dict) and "Column" in tree:
            return [self.columns[tree["Column"]]]
        return list(self._schema(tree).values())

    def type_of(self, tree: Tree) -> Any:
        return next(iter(self.types(tree)), pl.Null())

    def names(self, tree: Tree) -> list[str]:
        return [name.removeprefix(_ELEMENT) for name in self._schema(tree)]

    def _schema(self, tree: Tree) -> Schema:
        columns = self.columns
        if self.element is not None or self.struct is not None:
            columns, tree = self._as_columns(tree)
        return dict(empty(columns).lazy().select(trees.expression(tree)).collect_schema())

    def _as_columns(self, tree: Tree) -> tuple[Schema, Tree]:
        """Columns stand in for the element and the fields, which Polars knows only inside their own evaluation."""
        columns, struct = dict(self.columns), hidden("struct")
        if self.element is not None:
            columns[_ELEMENT] = self.element
        if self.struct is not None:
            columns[struct] = self.struct

        def as_column(tag: str, body: Tree, bound: frozenset[str] = frozenset()) -> Tree | None:
            if tag in ("Eval", "StructEval"):
                inner = bound | {"Element" if tag == "Eval" else "Field"}
                outer = trees.rewrite(body["expr"], lambda tag, body: as_column(tag, body, bound))
                evaluation = trees.rewrite(body["evaluation"], lambda tag, body: as_column(tag, body, inner))
                return {tag: body | {"expr": outer, "evaluation": evaluation}}
            if tag == "Element" and tag not in bound:
                return {"Column": _ELEMENT}
            if tag == "Field" and tag not in bound:
                return trees.tree_of(pl.col(struct).struct.field(body))
            return None

        return columns, trees.rewrite(tree, as_column)
