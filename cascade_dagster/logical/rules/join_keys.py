"""An equality between the two sides of an inner join, in a filter above it, becomes one of the join's keys."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from cascade_dagster.common.hidden import hidden_as
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.expressions.equalities import equated_keys
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.logical.graph import Roots, narrowed, rebuild, use_counts, with_inputs

_KeyPair = tuple[Formula, Formula]
"""The left side's value and the right side's."""


def join_keys(roots: Roots) -> Roots:
    """Relies on `filter_early` to have put each condition right above the lowest join that has its columns.

    A key is computed for rows that the condition never met, so it must not be able to fail. A condition that may raise
    also stays where it is. Declines for a join with other users, or one whose null keys match.
    """
    uses = use_counts(roots)
    new_keys: dict[n.Node, list[_KeyPair]] = {}
    remaining: dict[n.Node, list[Formula]] = {}
    for node in uses:
        if isinstance(node, n.Filter) and (join := _join_below(node, uses)):
            conditions = node.condition.conjuncts()
            pairs = new_keys.setdefault(join, [])
            kept = []
            for condition in conditions:
                pair = _key_pair(condition, join)
                is_new = pair is not None and not _repeats_a_key(pair, join, pairs)
                if pair and is_new:
                    pairs.append(pair)
                if not (is_new and (node.lenient or condition.cannot_raise(node.schema))):
                    kept.append(condition)
            if len(kept) < len(conditions):
                remaining[node] = kept
    if not any(new_keys.values()):
        return roots

    def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
        if isinstance(node, n.Join) and new_keys.get(node):
            return _with_keys(node, inputs, new_keys[node])
        if not (isinstance(node, n.Filter) and node in remaining):
            return with_inputs(node, inputs)
        if not remaining[node]:
            return inputs[0]
        first, *rest = (condition.expr for condition in remaining[node])
        return replace(node, inputs=tuple(inputs), condition=Formula(first.and_(*rest)))

    return rebuild(roots, build)


def _join_below(top: n.Filter, uses: Counter[n.Node]) -> n.Join | None:
    """Returns the join that could take the filter's equalities, looking through other filters."""
    node: n.Node = top
    while isinstance(node, n.Filter) and not node.observes_rows and uses[node.inputs[0]] == 1:
        node = node.inputs[0]
    if not isinstance(node, n.Join) or node.how != "inner" or node.observes_rows:
        return None
    return None if (node.nulls_equal and node.keys[0]) or node.origin.kind == "co_group" else node


def _key_pair(condition: Formula, join: n.Join) -> _KeyPair | None:
    values = equated_keys(condition, join.schema)
    if values is None or not all(value.reads for value in values):
        return None
    left, right = (child.schema.keys() for child in join.inputs)
    for first, second in (values, values[::-1]):
        if first.reads <= left and second.reads <= right - left:
            return first, second
    return None


def _repeats_a_key(pair: _KeyPair, join: n.Join, earlier_pairs: list[_KeyPair]) -> bool:
    """A join's keys must be different columns."""
    return any(
        value.column and value.column in (*join.keys[side], *(earlier[side].column for earlier in earlier_pairs))
        for side, value in enumerate(pair)
    )


def _with_keys(join: n.Join, inputs: list[n.Node], pairs: list[_KeyPair]) -> n.Node:
    keys = [list(join.keys[0]), list(join.keys[1])]
    if join.coalesce and keys[1]:  # The new keys have two names each, so the old ones must too.
        renamed = {key: hidden_as(key, "right key") for key in keys[1]}
        passes = {renamed.get(name, name): name for name in inputs[1].schema}
        inputs[1] = n.Pick(origin=join.origin, inputs=(inputs[1],), passes=passes)
        keys[1] = list(renamed.values())
    for side in (0, 1):
        computed = []
        for value in (pair[side] for pair in pairs):
            name = value.column or hidden_as(min(value.reads), ("join key", len(keys[side]), side))
            keys[side].append(name)
            if not value.column:
                computed.append(Formula(value.expr.alias(name), lossless=True))
        if computed:
            inputs[side] = n.Compute(
                origin=join.origin, inputs=(inputs[side],), values=tuple(computed), keeps_rest=True
            )
    keyed = replace(
        join, inputs=tuple(inputs), keys=tuple(map(tuple, keys)), coalesce=False, nulls_equal=False, needs_bounds=False
    )
    return narrowed(keyed, list(join.schema))
