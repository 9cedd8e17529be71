"""Inner joins commute and associate, so adjacent ones run in the order that is estimated to make the fewest rows."""

from __future__ import annotations

from functools import partial

from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates import join_orders
from cascade_dagster.logical.estimates.choices import Choices
from cascade_dagster.logical.estimates.join_orders import JoinOrder, Relation
from cascade_dagster.logical.graph import Roots, rebuild, with_inputs
from cascade_dagster.logical.join_graphs import JoinGraph, join_graphs

_MIN_ROWS_TO_REORDER = 10_000
_MIN_GAIN = 2  # Estimates are rough, so an order gives way only to one that seems this many times cheaper.
_MAX_SEARCHED_TABLES = 24  # The search takes cubic time.


def join_order(roots: Roots, choices: Choices) -> Roots:
    """A cross join that another order avoids always goes. Otherwise small tables stay in their written order.

    Nothing moves past a node that observes its rows, may raise or has other users, nor past any other kind of join.
    """
    reordered: dict[n.Node, tuple[JoinGraph, JoinOrder]] = {}
    for top, graph in join_graphs(roots).items():
        if len(graph.tables) > 2:
            keys = [sorted((graph.positions[table], name) for table, name in key.items()) for key in graph.keys]
            inputs = [table.node for table in graph.tables]
            order = choices.choose(f"order of joins on {keys}", inputs, partial(_best_order, graph, choices))
            if order not in (None, graph.written_order) or graph.implies_more_keys:
                reordered[top] = (graph, order or graph.written_order)
    if not reordered:
        return roots
    rebuilt: dict[n.Node, n.Node] = {}

    def build(node: n.Node, inputs: list[n.Node]) -> n.Node:
        if node in reordered:
            graph, order = reordered[node]
            rebuilt[node] = graph.joined_in(order, node, rebuilt)
        else:
            rebuilt[node] = with_inputs(node, inputs)
        return rebuilt[node]

    return rebuild(roots, build)


def _best_order(graph: JoinGraph, choices: Choices, earlier: JoinOrder | None) -> JoinOrder | None:
    current, inputs = earlier or graph.written_order, [table.node for table in graph.tables]
    connected = join_orders.connected_order(graph.keys_by_table)
    fewest_cross_joins = join_orders.key_counts(connected, graph.keys_by_table).count(0)
    must_change = join_orders.key_counts(current, graph.keys_by_table).count(0) > fewest_cross_joins
    if len(inputs) > _MAX_SEARCHED_TABLES or not choices.are_sized(inputs):
        return connected if must_change else earlier
    if max(map(choices.estimates.largest_source_rows, inputs)) < _MIN_ROWS_TO_REORDER and not must_change:
        return earlier

    tables = _relations(graph, choices)
    cheapest = join_orders.cheapest(tables)
    gains_enough = _MIN_GAIN * join_orders.cost(cheapest, tables) < join_orders.cost(current, tables)
    return cheapest if must_change or gains_enough else current


def _relations(graph: JoinGraph, choices: Choices) -> list[Relation]:
    nodes = {table: table.with_computed_columns(table.node) for table in graph.tables}
    key_values: dict[object, dict[int, float]] = {table: {} for table in graph.tables}
    for number, key in enumerate(graph.keys):
        counts = choices.estimates.key_values([(nodes[table], name) for table, name in key.items()])
        for table, count in zip(key, counts, strict=True):
            key_values[table][number] = count
    return [Relation(choices.estimates.of(nodes[table]), key_values[table]) for table in graph.tables]
