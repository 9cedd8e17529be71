"""Polars expressions, opened up so that the planner can inspect and rewrite them.

Polars serialises an expression as MessagePack. Decoded, that is a tree of one-entry dicts such as
`{"BinaryExpr": {"left": ..., "op": "Gt", "right": ...}}`. No other module knows this form.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec
import polars as pl

from cascade_dagster.errors import CascadeError, explain
from cascade_dagster.frames import Schema, contains, empty, require_columns

Tree = Any

_PARAM = "\0param:"
_FLIPPED = {"Eq": "Eq", "Lt": "Gt", "LtEq": "GtEq", "Gt": "Lt", "GtEq": "LtEq"}
_COMPARISONS = {*_FLIPPED, "NotEq", "EqValidity", "NotEqValidity"}
_AND = {"And", "LogicalAnd"}
_OR = {"Or", "LogicalOr"}
_CONNECTIVES = {"Not", "AllHorizontal", "AnyHorizontal"}
_TESTS = {"IsNull", "IsNotNull", "IsNan", "IsNotNan", "IsIn", "IsBetween", "StartsWith", "EndsWith", "Contains"}
_UNBOUNDED = {"Range", "RepeatBy", "PadStart", "PadEnd", "ZFill"}
_POSITIONAL = {"First", "Last", "FirstNonNull", "LastNonNull", "Shift", "ShiftAndFill", "Diff", "PctChange"}
_POSITIONAL |= {"CumSum", "CumMin", "CumMax", "CumProd", "RollingExpr", "Forward", "Backward"}


def _walk(tree: Tree) -> Iterator[tuple[str, Tree]]:
    """Every tag in the tree, with what it holds."""
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            yield from item.items()
            pending += (value for tag, value in item.items() if tag != "Literal")


def _rewrite(tree: Tree, change: Callable[[str, Tree], Tree | None]) -> Tree:
    """The tree with each outermost node replaced for which `change` has a replacement."""
    if isinstance(tree, list):
        return [_rewrite(item, change) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if len(tree) == 1 and (changed := change(*next(iter(tree.items())))) is not None:
        return changed
    return tree if "Literal" in tree else {tag: _rewrite(value, change) for tag, value in tree.items()}


def _formula(tree: Tree) -> Formula:
    return Formula(pl.Expr.deserialize(msgspec.msgpack.encode(tree)))


def _function_name(function: Tree) -> str:
    """`Contains` for `{"StringExpr": {"Contains": options}}`."""
    if isinstance(function, dict):
        family, member = next(iter(function.items()))
        return _function_name(member) if family in ("Boolean", "StringExpr", "Categorical") else str(family)
    return str(function)


def _unaliased(tree: Tree) -> Tree:
    while isinstance(tree, dict) and "Alias" in tree:
        tree = tree["Alias"][0]
    return tree


def _is_constant(tree: Tree) -> bool:
    return not any(tag in ("Column", "Selector") for tag, _ in _walk(tree))


def readable(expr: object) -> str:
    """An expression as text, with its parameters as the user wrote them."""
    return re.sub(r'[^\s(]+\.alias\("\x00param:.([^"]*)"\)\.alias\("\1"\)', r'param("\1")', str(expr))


def param_marker(name: str, default: pl.Expr, required: bool) -> pl.Expr:
    """A literal that `Formula.with_params` can find and fill."""
    return default.alias(f"{_PARAM}{required:d}{name}").alias(name)


class Formula:
    """One expression. `lossless` marks a conversion that cannot fail, through which a filter may move."""

    def __init__(self, expr: pl.Expr, *, lossless: bool = False) -> None:
        self.expr = expr
        self.lossless = lossless
        self._outputs: dict[tuple[pl.DataType, ...], Schema] = {}

    def __str__(self) -> str:
        return readable(self.expr)

    @cached_property
    def serialized(self) -> bytes:
        try:
            return self.expr.meta.serialize()
        except pl.exceptions.PolarsError as error:
            raise CascadeError(f"the function in {self.expr} cannot be pickled: {explain(error)}") from None

    @cached_property
    def _tree(self) -> Tree:
        return msgspec.msgpack.decode(self.serialized)

    @cached_property
    def _tags(self) -> frozenset[str]:
        names = (_function_name(value) if tag == "function" else tag for tag, value in _walk(self._tree))
        return frozenset(names)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The input columns, once selectors are resolved."""
        found = (
            [value] if tag == "Column" else value.get("ByName", {}).get("names", [])
            for tag, value in _walk(self._tree)
            if tag == "Column" or (tag == "Selector" and isinstance(value, dict))
        )
        return frozenset(name for names in found for name in names if name)

    @cached_property
    def column(self) -> str | None:
        """The input column, if the formula only passes it on or renames it."""
        tree = _unaliased(self._tree)
        return tree.get("Column") if isinstance(tree, dict) else None

    @cached_property
    def calls_python(self) -> bool:
        return any(tag.startswith("Anonymous") for tag in self._tags)

    @property
    def depends_on_order(self) -> bool:
        sorts = {"Sort", "SortBy"} & self._tags or any(tag == "order_by" and by for tag, by in _walk(self._tree))
        return bool(_POSITIONAL & self._tags) and not sorts

    @cached_property
    def params(self) -> dict[str, tuple[pl.Expr, bool]]:
        """Each parameter's typed default, and whether a run must give it."""
        markers = (value for tag, value in _walk(self._tree) if tag == "Alias" and value[1].startswith(_PARAM))
        start = len(_PARAM)
        return {name[start + 1 :]: (_formula(default).expr, name[start] == "1") for default, name in markers}

    def with_params(self, values: Mapping[str, pl.Expr]) -> Formula:
        def fill(tag: str, value: Tree) -> Tree | None:
            if tag == "Alias" and value[1].startswith(_PARAM):
                return Formula(values[value[1][len(_PARAM) + 1 :]])._tree
            return None

        return _formula(_rewrite(self._tree, fill)) if self.params else self

    def substituted(self, columns: Mapping[str, Formula]) -> Formula:
        """The same value, computed from other columns."""
        if all(columns[name].column == name for name in self.reads):
            return self

        def source(tag: str, value: Tree) -> Tree | None:
            if tag == "Column":
                return _unaliased(columns[value]._tree)
            # A struct takes its field names from its inputs, so those keep the names that they had.
            if tag == "Function" and _function_name(value["function"]) == "AsStruct":
                named = [{"Alias": [each, _formula(each).expr.meta.output_name()]} for each in value["input"]]
                return {tag: {**value, "input": _rewrite(named, source)}}
            return None

        return _formula(_rewrite(self._tree, source))

    def resolved(self, schema: Schema) -> list[Formula]:
        """Formulas that name their columns, so that they mean the same after other columns are dropped."""
        if "Selector" not in self._tags:
            return [self]

        def names(selector: Tree) -> list[str]:
            return pl.LazyFrame(schema=schema).select(_formula({"Selector": selector}).expr).collect_schema().names()

        def by_name(tag: str, value: Tree) -> Tree | None:
            return {"Selector": {"ByName": {"names": names(value), "strict": True}}} if tag == "Selector" else None

        if "Selector" in self._tree:
            return [Formula(pl.col(name)) for name in names(self._tree["Selector"])]
        return [_formula(_rewrite(self._tree, by_name))]

    def output(self, schema: Schema) -> Schema:
        """The columns that a resolved, row-wise formula gives."""
        require_columns(schema, self.reads)
        inputs = {name: schema[name] for name in sorted(self.reads)}
        known = tuple(inputs.values())
        if known not in self._outputs:
            self._check_row_wise(inputs)
            self._outputs[known] = self.types(inputs, lambda frame: frame.select(self.expr))
        return self._outputs[known]

    def types(self, schema: Schema, query: Callable[[pl.LazyFrame], pl.LazyFrame]) -> Schema:
        """The schema of a query that uses this formula. Running it on no rows finds mistakes that inference misses."""
        require_columns(schema, self.reads)
        if self._is_random:
            raise CascadeError(f"{self} is random, so a retry would change the rows; give it a seed, or use sample()")
        frame = query(empty(schema).lazy())
        return dict(frame.collect_schema() if self.calls_python or self.params else frame.collect().schema)

    @property
    def _is_random(self) -> bool:
        drawn = (value for tag, value in _walk(self._tree) if tag in ("Random", "Sample"))
        return any(options["seed"] is None for options in drawn)

    def _check_row_wise(self, schema: Schema) -> None:
        if any(tag == "Strptime" and options[1]["format"] is None for tag, options in _walk(self._tree)):
            raise CascadeError(
                f"{self} would infer a format from each batch anew; give the format, as in str.to_date('%Y-%m-%d')"
            )
        if self._exposes_codes(schema):
            raise CascadeError(f"{self} reads category codes, which differ between workers; use pl.Enum or the text")
        stand_ins = dict(schema)

        def as_column(tag: str, value: Tree) -> Tree | None:
            """Polars misjudges a comparison with null, and a series of one value, which broadcast like any constant."""
            if (
                tag == "Literal"
                and isinstance(value, dict)
                and ("Series" in value or "Null" in value.get("Scalar", ()))
            ):
                constant = pl.select(_formula({tag: value}).expr).to_series()
                stand_ins[name := f"\0{len(stand_ins)}"] = constant.dtype
                return {"Column": name} if len(constant) == 1 else None
            return None

        if not (self._is_row_wise(schema) or _formula(_rewrite(self._tree, as_column))._is_row_wise(stand_ins)):
            raise CascadeError(
                f"{self} is not row-wise: it needs the whole column or changes the number of rows, so each batch would "
                "get its own answer. For a window, write group_by(keys, sort_by=...).with_columns(...); for a total, "
                "join aggregate(...) back with how='cross'; to change the rows, use filter() or explode()"
            )

    def _is_row_wise(self, schema: Schema) -> bool:
        meta = self.expr.meta
        with warnings.catch_warnings(action="ignore"):
            keeps_length = meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
            return keeps_length and meta.is_row_separable(schema=schema)

    def _exposes_codes(self, schema: Schema) -> bool:
        def is_categorical(tree: Tree) -> bool:
            try:
                types = pl.LazyFrame(schema=schema).select(_formula(tree).expr).collect_schema().dtypes()
            except pl.exceptions.PolarsError:  # inside list.eval, where only the outer columns can tell
                types = list(schema.values())
            return any(contains(dtype, lambda leaf: leaf == pl.Categorical) for dtype in types)

        return any(
            tag == "Function"
            and _function_name(value["function"]) in ("ToPhysical", "Physical")
            and is_categorical(value["input"][0])
            for tag, value in _walk(self._tree)
        )

    def conjuncts(self) -> list[Formula]:
        """Conditions that all hold exactly when this one does."""
        match _unaliased(self._tree):
            case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _AND:
                return [*_formula(left).conjuncts(), *_formula(right).conjuncts()]
        return [self]

    @property
    def is_movable(self) -> bool:
        """Whether it may meet other rows. One that builds values of any size could exhaust memory on them."""
        is_plain = not (self.calls_python or self._tags & {"Selector", "StructEval", "RenameAlias"})
        return is_plain and bool(self.reads) and self.is_bounded

    @property
    def is_bounded(self) -> bool:
        """Whether the size of its values follows from that of its inputs."""
        return not self._tags & _UNBOUNDED

    @property
    def longest_text(self) -> int:
        """Of its literals, which text built from them would have in every row."""
        literals = (each for tag, value in _walk(self._tree) if tag == "Literal" for _, each in _walk(value))
        return max((len(each) for each in literals if isinstance(each, str)), default=0)

    def cannot_raise(self, schema: Schema) -> bool:
        """Whether the condition is known to work on any values of its columns."""

        def plain_constant(tree: Tree) -> bool:
            """Beside an enum the column is cast to it, which can fail."""
            if not _is_constant(tree):
                return False
            dtype = pl.LazyFrame().select(_formula(tree).expr).collect_schema().dtypes()[0]
            return not contains(dtype, lambda leaf: leaf == pl.Enum)

        def safe(tree: Tree) -> bool:
            match _unaliased(tree):
                case {"Column": _}:
                    return True
                case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _AND | _OR:
                    return safe(left) and safe(right)
                case {"BinaryExpr": {"op": op, "left": {"Column": left}, "right": {"Column": right}}}:
                    return op in _COMPARISONS and schema[left] == schema[right]
                case {"BinaryExpr": {"op": op, "left": left, "right": right}} if op in _COMPARISONS:
                    return (safe(left) and plain_constant(right)) or (plain_constant(left) and safe(right))
                case {"Function": {"function": function, "input": [first, *rest]}}:
                    name = _function_name(function)
                    others = map(safe if name in _CONNECTIVES else plain_constant, rest)
                    return name in _CONNECTIVES | _TESTS and safe(first) and all(others)
            return False

        return safe(self._tree)

    @property
    def tests_null(self) -> str | None:
        """The column, if the formula is `column.is_null()`."""
        match _unaliased(self._tree):
            case {"Function": {"function": {"Boolean": "IsNull"}, "input": [{"Column": name}]}}:
                return str(name)
        return None

    def may_hold(self, low: Callable[[str], pl.Expr], high: Callable[[str], pl.Expr]) -> pl.Expr:
        """False where no value between a column's bounds can meet the condition; otherwise true or null."""

        def compare(name: str, op: str, constant: Tree) -> pl.Expr:
            value = _formula(constant).expr
            if op == "Eq":
                return (low(name) <= value) & (high(name) >= value)
            return high(name) >= value if op.startswith("Gt") else low(name) <= value

        def possible(tree: Tree) -> pl.Expr:
            match _unaliased(tree):
                case {"BinaryExpr": {"op": op, "left": left, "right": right}}:
                    if op in _AND | _OR:
                        return possible(left) & possible(right) if op in _AND else possible(left) | possible(right)
                    if op in _FLIPPED and "Column" in left and _is_constant(right):
                        return compare(left["Column"], op, right)
                    if op in _FLIPPED and "Column" in right and _is_constant(left):
                        return compare(right["Column"], _FLIPPED[op], left)
                case {"Function": {"function": {"Boolean": {**test}}, "input": [{"Column": name}, *rest]}}:
                    if "IsBetween" in test and _is_constant(rest):
                        return compare(name, "GtEq", rest[0]) & compare(name, "LtEq", rest[1])
                    if test.get("IsIn") == {"nulls_equal": False} and _is_constant(rest):
                        values = _formula(rest[0]).expr.list
                        return (low(name) <= values.max()) & (high(name) >= values.min())
            return pl.lit(True)

        return possible(self._tree)
