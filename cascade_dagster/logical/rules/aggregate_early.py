"""An aggregate of one side of a join can merge states that were computed before the join, for each of its keys."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cascade_dagster.columns.frames import has_objects
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.aggregations.counts import Count
from cascade_dagster.logical.aggregations.extremes import Max, Min
from cascade_dagster.logical.aggregations.sums import Mean, Sum
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES, Choices
from cascade_dagster.logical.graph import Roots, inputs_first, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes.grouping_sets import grouped_states

_STATES_THAT_CANNOT_FAIL = (Count, Sum, Mean, Min, Max)
_MIN_ROWS_OF_EACH_SIDE = 100_000  # Looking rows up in a smaller side costs less than grouping them once more.
_MIN_ROWS_PER_GROUP = 10
_MIN_SHARE_JOINED = 0.5


class _Candidate(NamedTuple):
    join: n.Join
    side: int
    """The input that has all the aggregated columns."""
    sources: dict[str, str]
    """The join's column behind each that the aggregate reads."""
    keys: tuple[str, ...]
    """The side's columns that the join or the aggregate needs to tell its rows apart."""


def aggregate_early(roots: Roots, choices: Choices) -> Roots:
    """Applies where both sides are large, the states are far fewer than the rows, and the join drops few of those.

    Declines for an aggregator that could fail on rows which the join drops, and for a side that the join pads.
    """
    uses = use_counts(roots)
    chosen: dict[n.Node, _Candidate] = {}
    for node in uses:
        for candidate in _candidates(node, uses) if isinstance(node, n.Aggregate) else ():
            question = f"aggregate side {candidate.side} by {candidate.keys}"
            if choices.choose(question, candidate.join.inputs, partial(_pays, candidate, choices)):
                chosen[node] = candidate
    if not chosen:
        return roots
    rebuilt: dict[n.Node, n.Node] = {}

    def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
        if isinstance(node, n.Aggregate) and node in chosen:
            sides = [rebuilt[child] for child in chosen[node].join.inputs]
            rebuilt[node] = _in_two_steps(node, chosen[node], sides)
        else:
            rebuilt[node] = with_inputs(node, inputs)
        return rebuilt[node]

    return rebuild(roots, build)


def _candidates(aggregate: n.Aggregate, uses: Counter[n.Node]) -> list[_Candidate]:
    aggregations = aggregate.aggregations.values()
    are_plain = all(type(aggregation) in _STATES_THAT_CANNOT_FAIL for aggregation in aggregations)
    if not (aggregations and are_plain) or aggregate.order or aggregate.observes_rows:
        return []
    aggregated = {name for aggregation in aggregations for name in aggregation.reads}
    sources = {name: name for name in (*aggregate.keys, *sorted(aggregated))}
    node = aggregate.inputs[0]
    while isinstance(node, n.Projection) and uses[node] == 1 and not node.observes_rows:
        if not node.passes.keys() >= set(sources.values()):
            return []
        sources = {name: node.passes[source] for name, source in sources.items()}
        node = node.inputs[0]
    if not (isinstance(node, n.Join) and uses[node] == 1 and node.keys[0] and node.strategy == "auto"):
        return []
    if node.where or node.nearest or node.observes_rows:
        return []
    candidates = []
    for side in {"inner": (0, 1), "left": (0,), "right": (1,)}.get(node.how, ()):
        schema = node.inputs[side].schema
        if all(sources[name] in schema for name in aggregated):
            grouped = [sources[key] for key in aggregate.keys if sources[key] in schema]
            keys = tuple(dict.fromkeys([*node.keys[side], *grouped]))
            if not any(has_objects(schema[key]) for key in keys):  # An object may fail to be a key.
                candidates.append(_Candidate(node, side, sources, keys))
    return candidates


def _pays(candidate: _Candidate, choices: Choices, earlier: bool | None) -> bool | None:
    join, estimates = candidate.join, choices.estimates
    side, other = join.inputs[candidate.side], join.inputs[1 - candidate.side]
    if not choices.are_sized(join.inputs) or _goes_file_by_file(side, other):
        return earlier
    if any(estimates.largest_source_rows(rows) < _MIN_ROWS_OF_EACH_SIDE for rows in (other, side)):
        return earlier
    rows = estimates.of(side).rows
    return (
        min(rows, estimates.of(other).rows) >= _MIN_ROWS_OF_EACH_SIDE
        and estimates.groups(side, candidate.keys) * _MIN_ROWS_PER_GROUP <= rows
        and estimates.of(join).rows >= _MIN_SHARE_JOINED * rows
    )


def _goes_file_by_file(side: n.Node, other: n.Node) -> bool:
    """Whether the next run can join just the new files to a cached small side, which saves more than this rule."""

    def scans(top: n.Node) -> list[n.Scan]:
        return [node for node in inputs_first([top]) if isinstance(node, n.Scan)]

    gains_files = any(scan.snapshot.may_grow and len(scan.files or ()) > 1 for scan in scans(side))
    return gains_files and sum(sum((scan.files or {}).values()) for scan in scans(other)) <= SMALL_SIDE_BYTES


def _in_two_steps(aggregate: n.Aggregate, candidate: _Candidate, sides: list[n.Node]) -> n.Node:
    origin, sources = aggregate.origin, candidate.sources
    aggregations = {
        name: type(aggregation)(aggregation.column and sources[aggregation.column])
        for name, aggregation in aggregate.aggregations.items()
    }
    states, finishing = grouped_states(origin, sides[candidate.side], candidate.keys, (), aggregations)
    sides[candidate.side] = states
    passes = {key: sources[key] for key in aggregate.keys}
    passes |= {name: name for name in states.schema if name not in candidate.keys}
    joined = n.Pick(origin=origin, inputs=(with_inputs(candidate.join, sides),), passes=passes)
    return replace(aggregate, inputs=(joined,), aggregations=finishing)
