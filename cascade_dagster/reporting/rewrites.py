"""What a rule did, in the user's terms. A change that they could not notice gets no words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import polars as pl

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import shown
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import counted, the
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.rules import RULES, Rewrite

Nodes = Sequence[n.Node]
Effect = tuple[n.Node, str]
"""A node, and what became of it."""


def in_words(rewrite: Rewrite) -> Iterator[Effect]:
    return _EFFECTS[rewrite.rule](*_before_and_after(rewrite))


def moved_filters(rewrite: Rewrite) -> Iterator[tuple[n.Filter, Origin]]:
    """Yields each filter that the rewrite moved, with the earliest costly stage that it has passed."""
    if rewrite.rule == "filter_early":
        yield from _passed_stages(*_before_and_after(rewrite))


def _before_and_after(rewrite: Rewrite) -> tuple[Nodes, Nodes]:
    return inputs_first(rewrite.before.values()), inputs_first(rewrite.after.values())


def _if_costly(node: n.Node) -> list[Origin]:
    return [node.origin] if node.is_costly else []


def _passed_stages(before: Nodes, after: Nodes) -> Iterator[tuple[n.Filter, Origin]]:
    """A filter has passed a costly stage that was upstream of it, and is now downstream."""
    upstream: dict[n.Node, set[Origin]] = {}
    for node in before:
        upstream[node] = set(_if_costly(node)).union(*(upstream[child] for child in node.inputs))
    upstream_of_filter = {node.origin: upstream[node] for node in before if isinstance(node, n.Filter)}
    downstream: dict[n.Node, list[Origin]] = {}  # The nearest stage comes first.
    for node in reversed(after):
        downstream |= dict.fromkeys(node.inputs, _if_costly(node) + downstream.get(node, []))
    for node in after:
        if isinstance(node, n.Filter):
            passed = [origin for origin in downstream.get(node, ()) if origin in upstream_of_filter[node.origin]]
            if passed:
                yield node, passed[0]


def _filters_moved(before: Nodes, after: Nodes) -> Iterator[Effect]:
    for node, passed in _passed_stages(before, after):
        subject = f"a copy of {the(node.origin)}" if node.lenient else the(node.origin)
        yield node, f"{subject} moved before {the(passed)}"


def _filters_implied(before: Nodes, after: Nodes) -> Iterator[Effect]:
    filters_before = Counter(node.origin for node in before if isinstance(node, n.Filter))
    filters_after = Counter(node.origin for node in after if isinstance(node, n.Filter))
    for node in after:
        if isinstance(node, n.Filter) and filters_after[node.origin] > filters_before[node.origin]:
            yield node, f"{the(node.origin)} implies filters that can apply before it"


def _keys_added(before: Nodes, after: Nodes) -> Iterator[Effect]:
    key_counts = {node.serial: len(node.keys[0]) for node in before if isinstance(node, n.Join)}
    for node in after:
        if isinstance(node, n.Join) and len(node.keys[0]) > key_counts[node.serial]:
            added = shown(", ".join(node.keys[0][key_counts[node.serial] :]))
            yield node, f"{the(node.origin)} matches on {added}, which a filter after it compared"


def _joins_reordered(before: Nodes, after: Nodes) -> Iterator[Effect]:
    def sides(nodes: Nodes) -> dict[int, set[frozenset[int]]]:
        """Returns for each join the sources below each of its inputs, all by their serial numbers."""
        sources: dict[n.Node, frozenset[int]] = {}
        for node in nodes:
            sources[node] = frozenset().union(*(sources[child] for child in node.inputs)) or frozenset([node.serial])
        return {node.serial: {sources[child] for child in node.inputs} for node in nodes if isinstance(node, n.Join)}

    written, reordered = sides(before), sides(after)
    key_counts = {node.serial: len(node.keys[0]) for node in before if isinstance(node, n.Join)}
    for node in after:
        if not isinstance(node, n.Join):
            continue
        if reordered[node.serial] != written[node.serial] or len(node.keys[0]) != key_counts[node.serial]:
            keys = " and ".join(f"{left} = {right}" for left, right in zip(*node.keys, strict=True))
            match = f"now matches {shown(keys)}" if keys else "pairs all rows"
            yield node, f"{the(node.origin)} was reordered to make fewer rows, and {match}"


def _semi_joins_moved(before: Nodes, after: Nodes) -> Iterator[Effect]:
    written = {node.serial: node.schema for node in before}
    for node in after:
        if isinstance(node, n.Join) and node.only_filters and node.schema != written[node.serial]:
            yield node, f"{the(node.origin)} tests {shown(', '.join(node.keys[0]))} before its table is joined"


def _aggregated_early(before: Nodes, after: Nodes) -> Iterator[Effect]:
    written = {node.serial for node in before}
    for node in after:
        if isinstance(node, n.Aggregate) and node.serial not in written:
            yield node, f"{the(node.origin)} starts before its join, {shown(node.detail)}"


def _columns_pruned(before: Nodes, after: Nodes) -> Iterator[Effect]:
    widths = {node.origin: len(node.schema) for node in before if not node.inputs}
    for node in after:
        if not node.inputs and len(node.schema) < widths[node.origin]:
            yield node, f"{the(node.origin)} reads {len(node.schema)} of its {widths[node.origin]} columns"


def _shared(before: Nodes, after: Nodes) -> Iterator[Effect]:
    remaining = {node.origin for node in after}
    for node in before:
        if node.inputs and node.origin not in remaining:
            yield node, f"{the(node.origin)} equals an earlier stage, and takes its rows"


def _read_again(before: Nodes, after: Nodes) -> Iterator[Effect]:
    reads_before = Counter(node.origin for node in before if not node.inputs)
    reads_after = Counter(node.origin for node in after if not node.inputs)
    for node in after:
        if not node.inputs and reads_after[node.origin] > reads_before[node.origin]:
            yield node, f"{the(node.origin)} is read for each of its {reads_after[node.origin]} branches"


def _anti_joins(before: Nodes, after: Nodes) -> Iterator[Effect]:
    left_joins = {node.origin for node in before if isinstance(node, n.Join) and node.how == "left"}
    for node in after:
        if isinstance(node, n.Join) and node.how == "anti" and node.origin in left_joins:
            yield node, f"{the(node.origin)} became an anti join, since only its unmatched rows are kept"


def _outer_joins_eliminated(before: Nodes, after: Nodes) -> Iterator[Effect]:
    written = {node.serial: node.how for node in before if isinstance(node, n.Join)}
    for node in after:
        if isinstance(node, n.Join) and node.how != written[node.serial]:
            yield node, f"{the(node.origin)} runs with how={node.how!r}, since a later stage drops what it would pad"


def _top_rows(before: Nodes, after: Nodes) -> Iterator[Effect]:
    for node in after:
        if isinstance(node, n.Sort) and node.limit is not None:
            yield node, f"{the(node.origin)} keeps only its first {counted(node.limit, 'row')} as it goes"


def _categories_as_text(before: Nodes, after: Nodes) -> Iterator[Effect]:
    for node in before:
        if isinstance(node, n.Compute) and pl.Categorical in node.schema.values():
            yield node, "text becomes Categorical only as it is written"


_EFFECTS: dict[str, Callable[[Nodes, Nodes], Iterator[Effect]]] = {
    "share_subplans": _shared,
    "read_twice": _read_again,
    "anti_join": _anti_joins,
    "eliminate_outer_join": _outer_joins_eliminated,
    "top_n": _top_rows,
    "implied_filters": _filters_implied,
    "join_keys": _keys_added,
    "semi_join_early": _semi_joins_moved,
    "join_order": _joins_reordered,
    "aggregate_early": _aggregated_early,
    "filter_early": _filters_moved,
    "prune_columns": _columns_pruned,
    "categories_as_text": _categories_as_text,
}
assert _EFFECTS.keys() == RULES.keys(), "each rule needs words for its effect"
