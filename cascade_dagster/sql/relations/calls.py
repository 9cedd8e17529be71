"""A call of an aggregate or window function, with the clauses that may come in it and after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from cascade_dagster.sql.syntax import Syntax, allow, error_at, unsupported

WRAPPERS = (exp.Filter, exp.IgnoreNulls, exp.RespectNulls, exp.WithinGroup)


@dataclass
class Call:
    node: Syntax
    name: str = ""
    arguments: Sequence[Syntax] = ()
    order: Sequence[Syntax] = ()
    condition: Syntax = None
    is_distinct: bool = False
    ignores_nulls: bool = False

    def expect_arguments(self, *counts: int) -> None:
        if len(self.arguments) not in counts:
            raise error_at(self.node, f"{self.name} with {len(self.arguments)} arguments is not supported")


def read_call(node: Syntax) -> Call:
    call = Call(node)
    function = _without_clauses(node, call)
    if not isinstance(function, exp.Anonymous):
        raise unsupported(function)
    call.name = function.name.lower()
    arguments: list[Syntax] = []
    for argument in function.expressions:
        argument = _without_clauses(argument, call, is_argument=True)
        if isinstance(argument, exp.Distinct):
            allow(argument, "expressions")
            call.is_distinct = True
            arguments += (_without_clauses(part, call, is_argument=True) for part in argument.expressions)
        elif isinstance(argument, exp.Star) and call.name == "count":
            allow(argument)
        else:
            arguments.append(argument)
    call.arguments = arguments
    if call.name in ("percentile_cont", "percentile_disc"):
        if len(call.order) != 1 or call.order[0].args.get("desc"):
            raise error_at(node, f"{call.name} needs WITHIN GROUP (ORDER BY ...), with one ascending value")
        call.name, call.arguments = call.name.replace("percentile", "quantile"), [call.order[0].this, *arguments]
    return call


def _without_clauses(node: Syntax, call: Call, *, is_argument: bool = False) -> Syntax:
    """Notes the clauses around the node in the call, and returns what is inside them."""
    while True:
        if isinstance(node, exp.Order):
            allow(node, "this", "expressions")
            call.order = node.expressions
        elif isinstance(node, exp.IgnoreNulls | exp.RespectNulls):
            call.ignores_nulls = isinstance(node, exp.IgnoreNulls)
        elif isinstance(node, exp.Filter) and not is_argument:
            call.condition = node.expression.this
        elif isinstance(node, exp.WithinGroup) and not is_argument:
            call.order = node.expression.expressions
        else:
            return node
        node = node.this
