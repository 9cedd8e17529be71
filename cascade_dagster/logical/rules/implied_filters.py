"""An OR across a join implies filters for its sides: `(a1 & b1) | (a2 & b2)` implies `a1 | a2` and `b1 | b2`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Set

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions import conditions
from cascade_dagster.logical.expressions.formulas import Formula, formula_of
from cascade_dagster.logical.graph import Roots, rebuild, use_counts, with_inputs
from cascade_dagster.logical.rules.filter_early import any_branch

_MAX_NODES_BELOW_FILTER = 100


def implied_filters(roots: Roots) -> Roots:
    """Adds the implied filters below the written one, for `filter_early` to move. One that may raise is lenient.

    A term that every branch has is implied by itself, so an equality among those can become a join's key.
    """
    uses = use_counts(roots)
    implied: dict[n.Node, list[Formula]] = {}
    for node in uses:
        if isinstance(node, n.Filter) and not node.observes_rows:
            for condition in node.condition.conjuncts():
                if condition.is_movable and not condition.is_volatile:
                    implied.setdefault(node, []).extend(_implied_by(condition, node, uses))
    if not any(implied.values()):
        return roots

    def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
        for condition in implied.get(node, ()):
            lenient = not condition.cannot_raise(node.schema)
            inputs = [n.Filter(origin=node.origin, inputs=tuple(inputs), condition=condition, lenient=lenient)]
        return with_inputs(node, inputs)

    return rebuild(roots, build)


def _implied_by(condition: Formula, node: n.Filter, uses: Counter[n.Node]) -> Iterator[Formula]:
    disjuncts = conditions.disjuncts(condition.tree)
    if len(disjuncts) < 2:
        return
    branches = [[term for term in formula_of(branch).conjuncts() if term.reads] for branch in disjuncts]
    common = set.intersection(*({term.serialized for term in branch} for branch in branches))
    whole_stops_at = _last_join_passed(node, condition.reads, uses)

    terms_by_side: dict[object, list[list[Formula]]] = defaultdict(lambda: [[] for _ in branches])
    for position, branch in enumerate(branches):
        for term in branch:
            side = _last_join_passed(node, term.reads, uses)
            if term.serialized in common:
                may_be_key = len(term.reads) > 1
                if position == 0 and (side != whole_stops_at or may_be_key):
                    yield term
            elif side != whole_stops_at:
                terms_by_side[side][position].append(term)
    for side_branches in terms_by_side.values():
        if all(side_branches):
            yield any_branch(side_branches)


def _last_join_passed(top: n.Filter, columns: Set[str], uses: Counter[n.Node]) -> tuple[n.Node, int] | None:
    """Returns the lowest join that a condition on these columns could pass, and the side that it would go to."""
    node, passed = top.inputs[0], None
    for _ in range(_MAX_NODES_BELOW_FILTER):
        routes = node.filter_routes(columns) if uses[node] == 1 and not node.observes_rows else []
        if not routes:
            break
        side, formulas = routes[0]
        if isinstance(node, n.Join):
            passed = (node, side)
        if formulas is not None:
            columns = {name for column in columns for name in formulas[column].reads}
        node = node.inputs[side]
    return passed
