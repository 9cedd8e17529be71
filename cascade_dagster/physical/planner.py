"""The physical planner: a pure function from a query, statistics and options to stages.

It visits each logical node after its inputs, and lets that kind of node's strategy add operators. The driver calls it
again whenever a finished stage has measured something that may change the rest.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from cascade_dagster.columns.frames import Size, has_objects
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, is_shared, use_counts
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.fused import Fused
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.rowwise import CheckObjectKeys
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.write.writing import Drain
from cascade_dagster.physical import fusion
from cascade_dagster.physical.builder import SPREAD_ROWS, Builder, SubPlan
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.query import Query
from cascade_dagster.physical.stages import PhysicalPlan, StageKind
from cascade_dagster.physical.statistics import Statistics
from cascade_dagster.physical.strategies import aggregates, filter_sites, joins, runtime_filters, sorts, whole_groups
from cascade_dagster.physical.strategies.broadcast_room import wanted_by_later_joins
from cascade_dagster.physical.strategies.filter_sites import FilterSites
from cascade_dagster.physical.strategies.join_sides import JoinSides
from cascade_dagster.physical.strategies.reads_and_writes import plan_source, plan_write
from cascade_dagster.physical.strategies.row_wise import plan_row_wise

_MAX_PIPELINE_DEPTH = 80  # Operators nest as generators, and Python's stack is finite.
_MAX_SAVED_ROW_BYTES = 128
_MAX_TOLERATED_MISESTIMATE = 3
_GUESSED_QUERY_REDUCTION = 0.1


def plan(query: Query, statistics: Statistics, options: Options, query_number: int = 1) -> PhysicalPlan:
    roots, targets = query.roots, query.targets
    uses = use_counts(roots)
    whole_queries = fusion.whole_queries(roots, statistics, options)
    all_sites = filter_sites.find(roots, statistics, options)
    nodes = _planning_order(roots.values(), all_sites, leaves=whole_queries)
    cached_roots = {root for name, root in roots.items() if name in targets and targets[name].to_blocks}
    later_build_bytes = wanted_by_later_joins(roots, statistics, options.budget)
    before_shuffles = _nodes_before_shuffles(roots.values())

    builder = Builder(statistics, options, query_number, nodes[0])
    planned: dict[n.Node, SubPlan] = {}
    frontiers: dict[n.Node, frozenset[str]] = {}
    guessed: dict[n.Node, Tag] = {}
    made_by: dict[n.Node, Operator] = {}
    joins_with_filters: set[n.Node] = set()
    for node in nodes:
        is_whole_query = node in whole_queries
        sites = () if is_whole_query else all_sites.get(node, ())
        key_sources = [site.source for site in sites]
        depends_on = () if is_whole_query else (*node.inputs, *key_sources)
        builder.start(node, after=frozenset().union(*[frontiers[earlier] for earlier in depends_on]))
        with node.origin.blame():
            if is_whole_query:
                rows = _as_one_query(builder, node, whole_queries[node], all_sites)
            else:
                inputs = runtime_filters.pushed_down(builder, node, sites, planned, joins_with_filters)
                rows = _plan_node(
                    builder, node, _with_checked_keys(builder, node, inputs), later_build_bytes.get(node, 0)
                )
            made_by[node] = rows.operator
            if _size_is_guessed(node, rows):
                guessed[node] = rows.operator.tag
                rows = _sized_by_earlier_runs(builder, node, rows)
            may_save = options.saves_finished_tasks and node not in cached_roots
            must_store = (
                is_shared(node, uses)
                or rows.depth > _MAX_PIPELINE_DEPTH
                # The operators after a whole query need its memory.
                or (is_whole_query and node not in roots.values())
                # What follows a stage with few workers should have them all.
                or (isinstance(node, n.PythonStage) and node.call_policy.has_own_workers and not options.stops_early)
                or (_is_read_once(node) and (uses[node] > 1 or node in before_shuffles))
                or (may_save and _is_worth_saving(node, rows, is_before_shuffle=node in before_shuffles))
            )
            planned[node] = builder.stored(node.origin, rows) if must_store else rows
        # Planning a runtime filter may store its source, which the source's other users then read.
        frontiers |= dict.fromkeys([node, *key_sources], builder.graph.frontier)

    writes = {}
    for name, root in roots.items():
        builder.start(root, after=frontiers[root])
        rows = planned[root]
        if name in targets:
            writes[name] = plan_write(builder, rows, targets[name])
        else:
            drain = Drain(tag=builder.tag(root.origin, "for its trap"), schema=rows.schema, inputs=(rows.operator,))
            builder.graph.add(StageKind.WRITE, drain)
    sizes = {name: planned[root].size for name, root in roots.items()}
    return PhysicalPlan(builder.graph.stages, builder.choices, writes, sizes, guessed, made_by)


def _plan_node(builder: Builder, node: n.Node, inputs: Sequence[SubPlan], later_build_bytes: float = 0) -> SubPlan:
    match node:
        case n.BoundSource():
            return plan_source(builder, node)
        case n.Merge():
            return builder.union(node.origin, inputs)
        case n.Join():
            return joins.plan_join(builder, node, inputs[0], inputs[1], later_build_bytes)
        case n.Aggregate():
            return aggregates.plan_aggregate(builder, node, inputs[0])
        case n.Unique():
            return aggregates.plan_unique(builder, node, inputs[0])
        case n.Partial():
            return aggregates.plan_partial(builder, node, inputs[0])
        case n.Final():
            return aggregates.plan_final(builder, node, inputs[0])
        case n.Buffer():
            return whole_groups.plan_buffer(builder, node, inputs)
        case n.Pivot():
            return whole_groups.plan_pivot(builder, node, inputs[0])
        case n.Window():
            return whole_groups.plan_window(builder, node, inputs[0])
        case n.Sort():
            return sorts.plan_sort(builder, node, inputs[0])
        case n.Limit():
            return sorts.plan_limit(builder, node.origin, node.rows, inputs[0])
    return plan_row_wise(builder, node, inputs[0])


def _planning_order(roots: Iterable[n.Node], sites: FilterSites, leaves: Container[n.Node] = ()) -> list[n.Node]:
    """Returns each node after its inputs, and after the sources of the keys that may filter those."""
    return inputs_first(roots, leaves.__contains__, before=lambda node: [site.source for site in sites.get(node, ())])


def _nodes_before_shuffles(roots: Iterable[n.Node]) -> set[n.Node]:
    shuffled_inputs: list[n.Node] = []
    for node in inputs_first(roots):
        if node.may_shuffle:
            shuffled_inputs += node.inputs
    return set(inputs_first(shuffled_inputs))


def _is_read_once(node: n.Node) -> bool:
    return isinstance(node, n.Scan) and node.snapshot.is_read_once


def _size_is_guessed(node: n.Node, rows: SubPlan) -> bool:
    """Returns whether the node changes the number of rows in a way that no sample can tell."""
    keeps_rows = not node.inputs or isinstance(node, n.Merge) or rows.operator.keeps_rows
    return not (keeps_rows or rows.has_reliable_size or rows.can_run_again)


def _sized_by_earlier_runs(builder: Builder, node: n.Node, rows: SubPlan) -> SubPlan:
    """Replaces only a guess that was far off, so that a plan stays as it is while that works."""
    guess = rows.size
    expected = builder.statistics.expected_rows.get(node, guess.rows)
    if max(expected, guess.rows) <= _MAX_TOLERATED_MISESTIMATE * min(expected, guess.rows) + SPREAD_ROWS:
        return rows
    builder.note(node.origin, f"planned for {expected:,.0f} rows", "the last run counted about as many")
    return replace(rows, size=Size(expected, expected * guess.width))


def _is_worth_saving(node: n.Node, rows: SubPlan, *, is_before_shuffle: bool) -> bool:
    """A function's rows are stored where that costs little beside the calls, so that no later failure loses them."""
    if not isinstance(node, n.PythonStage):
        return False
    if rows.partitioning and is_before_shuffle:  # Storing them would lose a partitioning that may save that shuffle.
        return False
    is_called_by_row = not (isinstance(node, n.Each) and node.batch_format)
    return rows.size.bytes < 2 * SMALL or (is_called_by_row and rows.size.width < _MAX_SAVED_ROW_BYTES)


def _as_one_query(builder: Builder, root: n.Node, size: Size, all_sites: FilterSites) -> SubPlan:
    """Plans all below the root as one task, which has the machine to itself. No size is needed, so none is sampled."""
    sites = runtime_filters.sites_within_query(all_sites, set(inputs_first([root])))
    planned: dict[n.Node, SubPlan] = {}
    for node in _planning_order([root], sites):
        inputs = [planned[child] for child in node.inputs]
        for site in sites.get(node, ()):
            inputs = [JoinSides(builder, site.semi_join, [*inputs, planned[site.source]]).joined_in_one_task()]
        match node:
            case n.BoundSource():
                rows = plan_source(builder, node, tasks=1)
            case n.Join():
                rows = JoinSides(builder, node, inputs).joined_in_one_task()
            case n.Aggregate() | n.Unique():
                rows = aggregates.in_one_task(builder, node, inputs[0])
            case n.Filter(lenient=True):  # Polars moves the filter of which this is an early copy.
                rows = inputs[0]
            case _:
                rows = _plan_node(builder, node, inputs)
        planned[node] = builder.in_one_task(node.origin, rows, in_order=True)
    builder.note(root.origin, "one query, no shuffle", f"its sources ({size}) fit the budget several times")
    rows = planned[root]
    fused = Fused(tag=builder.tag(root.origin, "one query"), schema=rows.schema, room=fusion.room(builder.budget))
    return rows.then(fused, size=size * _GUESSED_QUERY_REDUCTION)


def _with_checked_keys(builder: Builder, node: n.Node, inputs: Sequence[SubPlan]) -> list[SubPlan]:
    """Adds a check to each input whose keys hold Python objects, since those are compared by their bytes."""
    checked = []
    for rows, keys in zip(inputs, node.keys_by_input, strict=False):
        if object_keys := tuple(key for key in keys if has_objects(rows.schema[key])):
            check = CheckObjectKeys(tag=builder.tag(node.origin, "check keys"), schema=rows.schema, keys=object_keys)
            rows = rows.then(check, partitioning=rows.partitioning)
        checked.append(rows)
    return checked
