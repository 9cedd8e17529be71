"""The names that DuckDB gives to a result's columns."""

from __future__ import annotations

from collections.abc import Iterable

from sqlglot import ErrorLevel, exp

from cascade_dagster.sql.syntax import Syntax, bare

ARITHMETIC_SIGNS: dict[type, str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.IntDiv: "//",
    exp.Mod: "%",
}
COMPARISON_SIGNS: dict[type, str] = {
    exp.EQ: "=",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeEQ: "IS NOT DISTINCT FROM",
    exp.NullSafeNEQ: "IS DISTINCT FROM",
}
_SIGNS = ARITHMETIC_SIGNS | COMPARISON_SIGNS | {exp.DPipe: "||", exp.And: "AND", exp.Or: "OR", exp.Pow: "^"}
_QUOTED_FUNCTIONS = {"year", "month", "day", "hour", "minute", "second", "quarter", "week", "left", "right", "replace"}
_QUOTED_FUNCTIONS |= {"nullif", "first", "last", "position", "repeat", "substring", "trim"}


def default_name(node: Syntax) -> str:
    """Returns the name of an expression without an alias. For rarer expressions, DuckDB's spelling may differ."""
    node = bare(node)
    if type(node) in _SIGNS:
        return f"({default_name(node.this)} {_SIGNS[type(node)]} {default_name(node.expression)})"
    match node:
        case exp.Column():
            return ".".join(part.name for part in node.parts)
        case exp.Anonymous():
            return _call(node.name.lower(), node.expressions)
        case exp.Substring():
            return _call("substring", filter(None, map(node.args.get, ("this", "start", "length"))))
        case exp.Distinct():
            return f"DISTINCT {_listed(node.expressions)}"
        case exp.Neg() if not node.this.is_number:
            return f"(-({default_name(node.this)}))"
        case exp.Not() if isinstance(node.this, exp.Is) and isinstance(node.this.expression, exp.Null):
            return f"({default_name(node.this.this)} IS NOT NULL)"
        case exp.Not():
            return f"(NOT {default_name(node.this)})"
        case exp.Is() | exp.Between() | exp.In():
            return f"({_spelled(node)})"
        case exp.Boolean():
            return str(node.this).lower()
        case exp.Cast() if node.to.is_type("int"):
            return f"CAST({default_name(node.this)} AS INTEGER)"
    return _spelled(node)


def _spelled(node: Syntax) -> str:
    return str(node.sql("duckdb", comments=False, normalize_functions="lower", unsupported_level=ErrorLevel.IGNORE))


def _call(name: str, arguments: Iterable[Syntax]) -> str:
    listed = _listed(arguments)
    if name == "count" and listed in ("*", ""):
        return "count_star()"
    if name in ("coalesce", "ifnull", "grouping"):
        return f"{'GROUPING' if name == 'grouping' else 'COALESCE'}({listed})"
    return f'"{name}"({listed})' if name in _QUOTED_FUNCTIONS else f"{name}({listed})"


def _listed(nodes: Iterable[Syntax]) -> str:
    return ", ".join(map(default_name, nodes))


def distinct_names(names: Iterable[str]) -> list[str]:
    """Returns the names with `_1`, `_2` and so on after those that repeat an earlier one, in any case."""
    taken: dict[str, str] = {}
    for name in names:
        candidate, number = name, 0
        while candidate.lower() in taken:
            number += 1
            candidate = f"{name}_{number}"
        taken[candidate.lower()] = candidate
    return list(taken.values())
