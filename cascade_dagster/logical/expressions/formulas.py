"""`Formula`: a Polars expression that the planner can inspect and rewrite."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import polars as pl

from cascade_dagster.columns.frames import Schema, empty, require_columns
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, explain
from cascade_dagster.common.hidden import hidden_as, is_hidden_as
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical import trees
from cascade_dagster.logical.expressions import conditions, selectors, sizes
from cascade_dagster.logical.expressions.order import Arrangement, arrangement
from cascade_dagster.logical.expressions.row_wise import why_not_row_wise
from cascade_dagster.logical.trees import Tree, function_name, rewrite, unaliased, walk
from cascade_dagster.user_code.modules import user_modules

COMPUTED = "computed "
"""Comes before the name of a hidden column that stands for an expression without an alias."""

_PARAM_PREFIX = "\0param:"
"""Starts the alias of a parameter's default. A 1 follows if a run must give it, or else a 0, and then its name."""
_MAX_REWRITTEN_TAGS = 1000


def formula_of(tree: Tree) -> Formula:
    return Formula(trees.expression(tree))


def readable(expr: object) -> str:
    """Returns an expression as text, with its parameters as the user wrote them."""
    text = re.sub(r"dyn (?:int|float): ", "", str(expr))
    return re.sub(r'[^\s(]+\.alias\("\x00param:.([^"]*)"\)\.alias\("\1"\)', r'param("\1")', text)


def param_marker(name: str, default: pl.Expr, required: bool) -> pl.Expr:
    """Returns a literal that `Formula.with_params` can find and fill."""
    return default.alias(f"{_PARAM_PREFIX}{required:d}{name}").alias(name)


def _marked_param(tag: str, body: Tree) -> tuple[str, bool] | None:
    """Returns the name of the parameter that a node marks, and whether it is required."""
    if tag != "Alias" or not body[1].startswith(_PARAM_PREFIX):
        return None
    marker = body[1].removeprefix(_PARAM_PREFIX)
    return marker[1:], marker[0] == "1"


class Formula:
    """One expression, with what is known about it cached.

    `lossless` marks a conversion that cannot fail, through which a filter may move. If the engine has put the
    expression in another form, messages show it as it was `written`.
    """

    def __init__(self, expr: pl.Expr, *, lossless: bool = False, written: pl.Expr | None = None) -> None:
        self.expr = expr
        self._written = expr if written is None else written
        self.lossless = lossless
        self._outputs_by_input_types: dict[tuple[pl.DataType, ...], Schema] = {}

    def __str__(self) -> str:
        return readable(self._written)

    # What it is made of.

    @cached_property
    def serialized(self) -> bytes:
        try:
            return self.expr.meta.serialize()
        except pl.exceptions.PolarsError as error:
            raise CascadeError(f"the function in {self.expr} cannot be pickled: {explain(error)}") from None

    @cached_property
    def tree(self) -> Tree:
        return trees.decoded(self.serialized)

    @cached_property
    def _nodes(self) -> list[tuple[str, Tree]]:
        return list(walk(self.tree))

    @cached_property
    def tags(self) -> frozenset[str]:
        """All the tags in its tree, and the names of its functions."""
        return frozenset([function_name(body) if tag == "function" else tag for tag, body in self._nodes])

    @cached_property
    def reads(self) -> frozenset[str]:
        """The input columns. It is complete once the selectors are resolved."""
        names = []
        for tag, body in self._nodes:
            if tag == "Column":
                names.append(body)
            elif tag == "Selector":
                names += trees.named_by({tag: body}) or ()
        return frozenset(filter(None, names))

    @property
    def names_its_columns(self) -> bool:
        """Whether it reads the same columns whatever others there are, as `pl.all()` and `pl.nth(0)` do not."""
        selectors = (body for tag, body in self._nodes if tag == "Selector")
        return all(trees.named_by({"Selector": body}) and body["ByName"]["strict"] for body in selectors)

    @cached_property
    def column(self) -> str | None:
        """The input column, if the formula only passes it on or renames it."""
        tree = unaliased(self.tree)
        return tree.get("Column") if isinstance(tree, dict) else None

    @cached_property
    def calls_python(self) -> bool:
        return trees.count_python_calls(self.tree) > 0

    @property
    def is_volatile(self) -> bool:
        """Whether its values may depend on more than the row. Even with a seed, a draw goes by the row's place."""
        return not self.tags.isdisjoint({"Random", "Sample", "FfiPlugin"})

    @property
    def is_long(self) -> bool:
        """Whether it is too long to be worth taking apart, so that it is left where it was written."""
        return len(self._nodes) > _MAX_REWRITTEN_TAGS

    def user_modules(self) -> list[str]:
        """Returns the user's modules that its functions refer to.

        Polars pickles the functions by itself, so the modules are found by their pickled names in its bytes.
        """

        def is_named(module: str) -> bool:
            return pickle.SHORT_BINUNICODE + bytes([len(module)]) + module.encode() in self.serialized

        return list(filter(is_named, user_modules())) if self.calls_python else []

    @cached_property
    def _arrangement(self) -> Arrangement:
        return arrangement(self.tree)

    def depends_on_order(self, *, beside_rows: bool) -> bool:
        """`beside_rows` is for a window, which hands the values out to the rows in turn, so that their order counts."""
        if beside_rows and self._arrangement in (Arrangement.SORTED, Arrangement.ANY_ORDER):
            return True
        return self._arrangement is Arrangement.ARBITRARY

    # Its name.

    @cached_property
    def output_name(self) -> str | None:
        """The name that Polars gives its column, or None if that depends on the input's schema."""

        def as_alias(tag: str, body: Tree) -> Tree | None:
            """`meta.output_name` does not know `name.keep()`, which takes the first column's name."""
            roots = trees.expression(body).meta.root_names() if tag == "KeepName" else None
            return {"Alias": [body, roots[0]]} if roots else None

        keeps_name = "KeepName" in self.tags and "Selector" not in self.tags
        expr = trees.expression(rewrite(self.tree, as_alias)) if keeps_name else self.expr
        return expr.meta.output_name(raise_if_undetermined=False)

    @cached_property
    def name(self) -> str:
        """The name of a hidden column that holds its values."""
        return self.name_as("value")

    def name_as(self, purpose: str) -> str:
        """Returns a hidden column's name. Users see the output name in it, and no literal, which may be a secret."""
        name = self.output_name or "columns"
        return hidden_as(name if "Alias" in self.tree else COMPUTED + name, (purpose, self.serialized))

    # Rewriting it.

    @cached_property
    def params(self) -> dict[str, tuple[pl.Expr, bool]]:
        """Each parameter's typed default, and whether a run must give it."""
        params = {}
        for tag, body in self._nodes:
            if tag == "Alias" and (marked := _marked_param(tag, body)):
                name, is_required = marked
                params[name] = (trees.expression(body[0]), is_required)
        return params

    def with_params(self, values: Mapping[str, pl.Expr]) -> Formula:
        def fill(tag: str, body: Tree) -> Tree | None:
            marked = _marked_param(tag, body)
            return trees.tree_of(values[marked[0]]) if marked else None

        return formula_of(rewrite(self.tree, fill)) if self.params else self

    def substituted(self, columns: Mapping[str, Formula]) -> Formula:
        """Returns the formula with each column that it reads replaced by the formula that `columns` has for it."""
        if all(columns[name].column == name for name in self.reads):
            return self

        def substitute(tag: str, body: Tree) -> Tree | None:
            if tag == "Column":
                return unaliased(columns[body].tree)
            # A struct takes its fields' names from its inputs, so those must keep the names that they had.
            if tag == "Function" and function_name(body["function"]) == "AsStruct":
                fields = [{"Alias": [field, formula_of(field).output_name]} for field in body["input"]]
                return {tag: body | {"input": rewrite(fields, substitute)}}
            return None

        return formula_of(rewrite(self.tree, substitute))

    def resolved(self, schema: Schema, keys: Collection[str] = ()) -> list[Formula]:
        """Returns formulas that name their columns, so that they mean the same after other columns are dropped.

        Unless it names them, a selector passes over the engine's hidden columns, and over an aggregate's `keys`.
        """
        if "Selector" not in self.tags:
            return [self]
        visible = {name: dtype for name, dtype in schema.items() if name in self.reads or not is_hidden_as(name)}
        visible_keys = [key for key in keys if key in visible]
        return list(map(formula_of, selectors.resolve(self.tree, pl.LazyFrame(schema=visible), visible_keys)))

    def one_by_one(self, names: Sequence[str]) -> list[Formula]:
        """Returns a formula for each of a resolved formula's output `names`, or just itself if it cannot be split."""
        if selectors.column_counts(self.tree) == {len(names)}:
            parts = (trees.expression(selectors.with_column_at(place, self.tree)) for place in range(len(names)))
            return [Formula(part.alias(name)) for part, name in zip(parts, names, strict=True)]
        return [Formula(self.expr.alias(names[0]))] if len(names) == 1 else [self]

    # Its types.

    def output(self, schema: Schema) -> Schema:
        """Returns the columns that a resolved formula gives, after checking that it is row-wise."""
        require_columns(schema, self.reads)
        inputs = {name: schema[name] for name in sorted(self.reads)}
        input_types = tuple(inputs.values())
        output = self._outputs_by_input_types.get(input_types)
        if output is None:
            if reason := why_not_row_wise(self.expr, self.tree, inputs):
                raise CascadeError(f"{self} {reason}")
            output = self._outputs_by_input_types[input_types] = self.types(inputs, lambda rows: rows.select(self.expr))
        return output

    def types(self, schema: Schema, query: Callable[[pl.LazyFrame], pl.LazyFrame]) -> Schema:
        """Returns the schema of a query that uses this formula. Running it on no rows finds what inference misses."""
        require_columns(schema, self.reads)
        if self._is_unseeded:
            raise CascadeError(f"{self} is random, so a retry would change the rows; give it a seed, or use sample()")
        frame = query(empty(schema).lazy())
        needs_rows = self.calls_python or self.params or "Random" in self.tags
        return dict(frame.collect_schema() if needs_rows else frame.collect(engine="in-memory").schema)

    @property
    def _is_unseeded(self) -> bool:
        draws = (body for tag, body in self._nodes if tag in ("Random", "Sample") and isinstance(body, dict))
        return any(draw.get("seed", 0) is None for draw in draws)

    # The size of its values.

    @cached_property
    def _unbounded_calls(self) -> list[Tree]:
        return sizes.unbounded_calls(self.tree)

    @property
    def is_bounded(self) -> bool:
        """Whether the size of its values follows from that of its inputs."""
        return not self._unbounded_calls

    @cached_property
    def growth(self) -> list[pl.Expr] | None:
        """For each function that is not bounded, the bytes that it makes of a row. None if that is unknown."""
        if self.calls_python and self._unbounded_calls:  # Measuring would call the function again.
            return None
        known = [size for size in map(sizes.bytes_per_row, self._unbounded_calls) if size is not None]
        return known if len(known) == len(self._unbounded_calls) else None

    @cached_property
    def longest_text(self) -> int:
        """The length of its longest literal, which text built from it would have in every row."""
        return sizes.longest_text(self.tree)

    # As a condition.

    @cached_property
    def _conjuncts(self) -> list[Formula]:
        terms = [] if self.is_long else conditions.conjuncts(self.tree)
        return list(map(formula_of, terms)) if len(terms) > 1 else []

    def conjuncts(self) -> list[Formula]:
        """Returns conditions that all hold exactly when this one does."""
        return list(self._conjuncts) or [self]

    @property
    def is_movable(self) -> bool:
        """Whether it may meet other rows. One that builds values of any size could exhaust memory on them."""
        is_plain = not (self.calls_python or self.is_long or self.tags & {"Selector", "StructEval", "RenameAlias"})
        return is_plain and bool(self.reads) and self.is_bounded

    def cannot_raise(self, schema: Schema) -> bool:
        """Whether the condition is known to work on any values of its columns."""
        return not self.is_long and conditions.cannot_raise(self.tree, schema)

    def rejects_nulls_in(self, schema: Schema) -> frozenset[str]:
        """Returns the columns in which a null is known to fail the condition."""
        if self.is_long:
            return frozenset()
        return conditions.rejects_nulls_in(self.tree, {name: schema[name] for name in self.reads})

    @property
    def tests_null(self) -> str | None:
        """The column, if the formula is `column.is_null()`."""
        match unaliased(self.tree):
            case {"Function": {"function": {"Boolean": "IsNull"}, "input": [{"Column": name}]}}:
                return str(name)
        return None

    def comparisons(self) -> list[tuple[str, str, pl.Series]]:
        """Returns columns, signs and constants. In a row that passes, each sign holds for one of its constants."""
        evaluated = []
        with suppress(*LIBRARY_ERRORS):
            for term in () if self.is_long else self.conjuncts():
                for column, sign, values in conditions.comparisons(term.tree):
                    evaluated.append((column, sign, pl.select(values).to_series().drop_nulls()))
            return [(column, sign, constants) for column, sign, constants in evaluated if len(constants)]
        return []

    def may_hold(self, low: Callable[[str], pl.Expr], high: Callable[[str], pl.Expr]) -> pl.Expr:
        """Returns a test that is false where no value between a column's bounds can pass, and else true or null."""
        return pl.lit(True) if self.is_long else conditions.may_hold(self.tree, low, high)
