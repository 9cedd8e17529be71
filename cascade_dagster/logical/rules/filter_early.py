"""Predicate pushdown: filters move towards the sources, so that joins and groupings get fewer rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.equalities import equated_keys
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes.properties import FilterRoute


class _Predicate(NamedTuple):
    """One conjunct of a filter, on its way down."""

    condition: Formula
    written_in: n.Filter
    lenient: bool = False
    has_passed_costly_node: bool = False


def filter_early(roots: Roots) -> Roots:
    """Moves each conjunct as far as the nodes' `filter_routes` lead. One that reaches a scan is also its hint.

    Nothing passes a node that observes its rows. A condition that may raise stays where it was written, since earlier
    it would meet rows that it never saw. A lenient copy moves instead, and is applied only if it has passed something
    costly. A node with several users is passed only by the union of the filters of them all.
    """
    nodes = inputs_first(roots.values())
    filters = {node for node in nodes if isinstance(node, n.Filter) and not node.observes_rows}
    if not filters:
        return roots
    uses = use_counts(roots)
    # The predicates that have passed a node, each with the input that it goes on to.
    passing: dict[n.Node, list[tuple[int, _Predicate]]] = defaultdict(list)
    # The predicates that are applied between a node and one of its inputs.
    stopped: dict[tuple[n.Node, int], list[_Predicate]] = defaultdict(list)
    staying: dict[n.Node, list[_Predicate]] = {}
    hints: dict[n.Node, list[Formula]] = defaultdict(list)
    # For a node with several users, the predicates that have come from each.
    waiting: dict[n.Node, dict[tuple[n.Node, int], list[_Predicate]]] = defaultdict(lambda: defaultdict(list))

    for node in reversed(nodes):
        if len(waiting.get(node, ())) == uses[node] and not node.observes_rows:
            for union in _unions(list(waiting[node].values()), node.schema):
                routes = node.filter_routes(union.condition.reads)
                passing[node] += [(route.side, _moved(union, node, route)) for route in routes]
        if isinstance(node, n.Filter) and node in filters:
            staying[node], leaving = _split(node)
            passing[node] += [(0, predicate) for predicate in leaving]
        for side, predicate in passing.pop(node, []):
            child = node.inputs[side]
            if uses[child] > 1:
                waiting[child][node, side].append(predicate)
            elif not child.observes_rows:
                if routes := child.filter_routes(predicate.condition.reads):
                    passing[child] += [(route.side, _moved(predicate, child, route)) for route in routes]
                    continue
                if isinstance(child, n.Scan):
                    hints[child].append(predicate.condition)
            if predicate.has_passed_costly_node or not predicate.lenient or _may_become_key(predicate, node, child):
                stopped[node, side].append(predicate)

    def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
        if isinstance(node, n.Scan) and node in hints:
            return replace(node, hints=tuple(hints[node]))
        filtered = [_with_filters(child, stopped[node, side]) for side, child in enumerate(inputs)]
        if not (isinstance(node, n.Filter) and node in filters):
            return with_inputs(node, filtered)
        if _is_unchanged(node, [*staying[node], *stopped[node, 0]]):
            return with_inputs(node, inputs)
        return _with_filters(filtered[0], staying[node])

    return rebuild(roots, build)


def columns_below(node: n.Node, column: str) -> list[tuple[int, str]]:
    """Returns the inputs, and their columns, to which any filter on this column of the node can move as it is."""
    if node.observes_rows:
        return []
    targets = []
    for route in node.filter_routes({column}):
        name = column if route.columns is None else route.columns[column].column
        if name is None:
            return []
        targets.append((route.side, name))
    return targets


def any_branch(branches: Sequence[Sequence[Formula]]) -> Formula:
    """Returns the condition that all the terms of some branch hold."""
    distinct = {tuple(term.serialized for term in branch): branch for branch in branches}
    first, *rest = (terms[0].expr.and_(*(term.expr for term in terms[1:])) for terms in distinct.values())
    return Formula(first.or_(*rest))


def _unions(by_user: list[list[_Predicate]], schema: Schema) -> Iterator[_Predicate]:
    """Yields a predicate for each column that every user filters by. Apart, each can move as far as its column."""
    for column in sorted({name for predicate in by_user[0] for name in predicate.condition.reads}):
        branches = [
            [predicate for predicate in predicates if predicate.condition.reads == {column}] for predicates in by_user
        ]
        if all(branches):
            union = any_branch([[predicate.condition for predicate in branch] for branch in branches])
            if union.is_movable and not union.is_volatile:
                yield _Predicate(union, branches[0][0].written_in, lenient=not union.cannot_raise(schema))


def _split(node: n.Filter) -> tuple[list[_Predicate], list[_Predicate]]:
    """Returns the conjuncts that stay, and those that leave. One that may raise does both."""
    staying, leaving = [], []
    for condition in node.condition.conjuncts():
        is_safe = condition.is_movable and condition.cannot_raise(node.schema)
        if condition.is_movable:
            leaving.append(_Predicate(condition, node, lenient=not is_safe))
        if not (is_safe or node.lenient):
            staying.append(_Predicate(condition, node))
    return staying, leaving


def _moved(predicate: _Predicate, node: n.Node, route: FilterRoute) -> _Predicate:
    condition = predicate.condition if route.columns is None else predicate.condition.substituted(route.columns)
    has_passed_costly_node = predicate.has_passed_costly_node or node.is_costly
    return _Predicate(condition, predicate.written_in, predicate.lenient, has_passed_costly_node)


def _may_become_key(predicate: _Predicate, node: n.Node, child: n.Node) -> bool:
    """Whether it is an equality that `join_keys` could not see from where it was written."""
    is_above_join = isinstance(node, n.Projection) and isinstance(child, n.Join) and child.how == "inner"
    return is_above_join and equated_keys(predicate.condition, child.schema) is not None


def _is_unchanged(node: n.Filter, applied_here: list[_Predicate]) -> bool:
    """Whether the predicates that end up at this filter are just its own, and all of them."""
    are_its_own = all(predicate.written_in is node for predicate in applied_here)
    return are_its_own and len(applied_here) == len(node.condition.conjuncts())


def _with_filters(node: n.Node, predicates: list[_Predicate]) -> n.Node:
    """Returns the node below one filter for each filter that the predicates were written in, earliest first."""
    conjuncts: dict[tuple[n.Filter, bool], list[pl.Expr]] = defaultdict(list)
    for predicate in reversed(predicates):
        conjuncts[predicate.written_in, predicate.lenient].append(predicate.condition.expr)
    for (written_in, lenient), (first, *rest) in conjuncts.items():
        node = n.Filter(origin=written_in.origin, inputs=(node,), condition=Formula(first.and_(*rest)), lenient=lenient)
    return node
