"""Searches for a cheap order in which to join some tables. It knows them only by their positions and estimates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from itertools import combinations
from typing import NamedTuple

from cascade_dagster.logical.estimates.rows import Estimate, joined

JoinOrder = tuple[tuple[int, int], ...]
"""Each join's left and right input. An input goes by the lowest position among its tables."""

_BUILD_COST = 2  # A row that is put in a hash table costs about as much as two that come out of a join.


class Relation(NamedTuple):
    """A table, or a join of several."""

    estimate: Estimate
    key_values: Mapping[int, float]
    """The distinct values of each of its keys. Columns that must be equal are one key, and have one number."""

    def joined_to(self, other: Relation) -> Relation:
        common = [key for key in self.key_values if key in other.key_values]
        pairs = [(self.key_values[key], other.key_values[key]) for key in common]
        fewer = {key: min(pair) for key, pair in zip(common, pairs, strict=True)}
        return Relation(joined(self.estimate, other.estimate, pairs), {**self.key_values, **other.key_values, **fewer})


def cost(order: JoinOrder, tables: Sequence[Relation]) -> float:
    """Counts the rows that are built on, and those between the joins. The rest is the same in every order."""
    relations = dict(enumerate(tables))
    total = 0.0
    for step, (left, right) in enumerate(order, 1):
        first, second = relations.pop(left), relations.pop(right)
        result = relations[min(left, right)] = first.joined_to(second)
        total += _BUILD_COST * min(first.estimate.rows, second.estimate.rows)
        if step < len(order):
            total += result.estimate.rows
    return total


def cheapest(tables: Sequence[Relation]) -> JoinOrder:
    """Returns the better of two greedy orders: the smallest result first, or the join that removes most rows first."""
    by_result = _greedy(tables, lambda result, larger_input: result)
    by_share_left = _greedy(tables, lambda result, larger_input: result / larger_input)
    return min(by_result, by_share_left, key=lambda order: cost(order, tables))


def _greedy(tables: Sequence[Relation], score: Callable[[float, float], float]) -> JoinOrder:
    relations = dict(enumerate(tables))

    def rank(pair: tuple[int, int]) -> tuple[float, float]:
        first, second = (relations[position] for position in pair)
        rows = first.joined_to(second).estimate.rows
        return score(rows, max(first.estimate.rows, second.estimate.rows)), rows

    order = []
    while len(relations) > 1:
        pairs = list(combinations(sorted(relations), 2))
        connected = [pair for pair in pairs if relations[pair[0]].key_values.keys() & relations[pair[1]].key_values]
        left, right = min(connected or pairs, key=rank)
        if relations[left].estimate.rows < relations[right].estimate.rows:
            left, right = right, left
        order.append((left, right))
        relations[min(left, right)] = relations.pop(left).joined_to(relations.pop(right))
    return tuple(order)


def connected_order(keys_by_table: Sequence[Set[int]]) -> JoinOrder:
    """Returns an order that needs no estimate: each next table is the first that shares a key with those before."""
    order = []
    unjoined = dict(enumerate(keys_by_table))
    while unjoined:
        first = min(unjoined)
        keys = set(unjoined.pop(first))
        while position := next((position for position in unjoined if not keys.isdisjoint(unjoined[position])), None):
            keys |= unjoined.pop(position)
            order.append((first, position))
        if first:
            order.append((0, first))
    return tuple(order)


def key_counts(order: JoinOrder, keys_by_table: Sequence[Set[int]]) -> list[int]:
    """Returns the number of keys of each join, which is 0 for a cross join."""
    keys = {position: set(table_keys) for position, table_keys in enumerate(keys_by_table)}
    counts = []
    for left, right in order:
        counts.append(len(keys[left] & keys[right]))
        keys[min(left, right)] = keys.pop(left) | keys.pop(right)
    return counts
