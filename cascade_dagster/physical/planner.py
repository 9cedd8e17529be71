"""The physical planner: a pure function from a query, statistics and options to stages.

It visits each logical node after its inputs, and lets that kind of node's strategy add operators. The driver asks again
whenever a stage has finished. Only the nodes whose own stages have measured something new are then planned anew.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from cascade_dagster.columns.frames import Size, has_objects
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first, is_shared, use_counts
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.rowwise import CheckObjectKeys
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.write.writing import Drain
from cascade_dagster.physical.builder import SPREAD_ROWS, Builder, SubPlan
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.query import Query
from cascade_dagster.physical.stages import Choice, PhysicalPlan, Stage, StageKind
from cascade_dagster.physical.statistics import Measured, Statistics
from cascade_dagster.physical.strategies import aggregates, filter_sites, joins, runtime_filters, sorts, whole_groups
from cascade_dagster.physical.strategies.broadcast_room import wanted_by_later_joins
from cascade_dagster.physical.strategies.filter_sites import FilterSites
from cascade_dagster.physical.strategies.reads_and_writes import plan_source, plan_write
from cascade_dagster.physical.strategies.row_wise import plan_row_wise

_MAX_PIPELINE_DEPTH = 80  # Operators nest as generators, and Python's stack is finite.
_MAX_SAVED_ROW_BYTES = 128
_MAX_TOLERATED_MISESTIMATE = 3


def plan(query: Query, statistics: Statistics, options: Options, query_number: int = 1) -> PhysicalPlan:
    return Planner(query, statistics, options, query_number).plan(statistics.stages, is_whole=True)


@dataclass(frozen=True)
class _Step:
    """What planning one node added. `measured` has the ids of those of its stages that had finished by then."""

    stages: Sequence[Stage]
    choices: Sequence[Choice]
    measured: Set[str]
    frontier: frozenset[str]
    planned: Mapping[n.Node, SubPlan]
    """Its rows, and those of its runtime filters' sources, which it may have stored for their other users too."""
    filtered_joins: Set[n.Node]
    made_by: Operator
    is_guessed: bool

    def is_current(self, measured: Container[str]) -> bool:
        return all((stage.id in measured) == (stage.id in self.measured) for stage in self.stages)


class Planner:
    """Plans one query, as often as it is asked. Its answer depends only on its arguments."""

    def __init__(self, query: Query, statistics: Statistics, options: Options, query_number: int) -> None:
        roots, targets = query.roots, query.targets
        self._query = query
        self._statistics = statistics
        self._options = options
        self._query_number = query_number
        self._uses = use_counts(roots)
        self._sites = filter_sites.find(roots, statistics, options)
        self._nodes = _planning_order(roots.values(), self._sites)
        self._cached_roots = {root for name, root in roots.items() if name in targets and targets[name].to_blocks}
        self._later_build_bytes = wanted_by_later_joins(roots, statistics, options.budget)
        self._before_shuffles = _nodes_before_shuffles(roots.values())
        self._steps: dict[n.Node, _Step] = {}

    def plan(self, measured: Mapping[str, Measured], *, is_whole: bool) -> PhysicalPlan:
        """Unless the plan `is_whole`, it leaves out the nodes that wait for an unfinished stage of another."""
        builder = Builder(replace(self._statistics, stages=measured), self._options, self._query_number, self._nodes[0])
        steps: dict[n.Node, _Step] = {}
        planned: dict[n.Node, SubPlan] = {}
        frontiers: dict[n.Node, frozenset[str]] = {}
        filtered_joins: set[n.Node] = set()
        unsettled: set[n.Node] = set()
        for number, node in enumerate(self._nodes, 1):
            key_sources = [site.source for site in self._sites.get(node, ())]
            depends_on = (*node.inputs, *key_sources)
            waits, step = not unsettled.isdisjoint(depends_on), self._steps.get(node)
            if waits and not is_whole:
                unsettled.update([node, *key_sources])
                continue
            if step and not waits and step.is_current(measured):
                builder.graph.stages += step.stages
                builder.choices += step.choices
            else:
                builder.start(node, number, after=frozenset().union(*[frontiers[earlier] for earlier in depends_on]))
                with node.origin.blame():
                    step = self._step(
                        builder, node, {earlier: planned[earlier] for earlier in depends_on}, filtered_joins
                    )
            if not waits:
                self._steps[node] = step
            if waits or len(step.measured) < len(step.stages):
                unsettled.update(step.planned)
            steps[node] = step
            planned |= step.planned
            frontiers |= dict.fromkeys(step.planned, step.frontier)
            filtered_joins |= step.filtered_joins

        writes = {}
        for number, (name, root) in enumerate(self._query.roots.items(), len(self._nodes) + 1):
            if root in planned:
                builder.start(root, number, after=frontiers[root])
                writes[name] = self._write(builder, name, planned[root])
        return PhysicalPlan(
            stages=builder.graph.stages,
            choices=builder.choices,
            writes={name: stages for name, stages in writes.items() if name in self._query.targets},
            sizes={name: planned[self._query.roots[name]].size for name in writes},
            guessed={node: step.made_by.tag for node, step in steps.items() if step.is_guessed},
            made_by={node: step.made_by for node, step in steps.items()},
            is_whole=len(steps) == len(self._nodes),
        )

    def _step(self, builder: Builder, node: n.Node, given: dict[n.Node, SubPlan], filtered_joins: Set[n.Node]) -> _Step:
        first_stage, first_choice = len(builder.graph.stages), len(builder.choices)
        sites = self._sites.get(node, ())
        served: set[n.Node] = {site.join for site in sites if site.join in filtered_joins}
        inputs = _with_checked_keys(builder, node, runtime_filters.pushed_down(builder, node, sites, given, served))
        rows = _plan_node(builder, node, inputs, self._later_build_bytes.get(node, 0))
        made_by, is_guessed = rows.operator, _size_is_guessed(node, rows)
        if is_guessed:
            rows = _sized_by_earlier_runs(builder, node, rows)
        if self._must_store(node, rows):
            rows = builder.stored(node.origin, rows)
        stages = builder.graph.stages[first_stage:]
        return _Step(
            stages=stages,
            choices=builder.choices[first_choice:],
            measured={stage.id for stage in stages if builder.measured(stage)},
            frontier=builder.graph.frontier,
            planned={site.source: given[site.source] for site in sites} | {node: rows},
            filtered_joins=served,
            made_by=made_by,
            is_guessed=is_guessed,
        )

    def _must_store(self, node: n.Node, rows: SubPlan) -> bool:
        options, is_before_shuffle = self._options, node in self._before_shuffles
        may_save = options.saves_finished_tasks and node not in self._cached_roots
        return (
            is_shared(node, self._uses)
            or rows.depth > _MAX_PIPELINE_DEPTH
            # What follows a stage with few workers should have them all.
            or (isinstance(node, n.PythonStage) and node.call_policy.has_own_workers and not options.stops_early)
            or (_is_read_once(node) and (self._uses[node] > 1 or is_before_shuffle))
            or (may_save and _is_worth_saving(node, rows, is_before_shuffle=is_before_shuffle))
        )

    def _write(self, builder: Builder, name: str, rows: SubPlan) -> list[Stage]:
        if name in self._query.targets:
            return plan_write(builder, rows, self._query.targets[name])
        tag = builder.tag(self._query.roots[name].origin, "for its trap")
        return [builder.graph.add(StageKind.WRITE, Drain(tag=tag, schema=rows.schema, inputs=(rows.operator,)))]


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


def _planning_order(roots: Iterable[n.Node], sites: FilterSites) -> list[n.Node]:
    """Returns each node after its inputs, and after the sources of the keys that may filter those."""
    return inputs_first(roots, before=lambda node: [site.source for site in sites.get(node, ())])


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


def _with_checked_keys(builder: Builder, node: n.Node, inputs: Sequence[SubPlan]) -> list[SubPlan]:
    """Adds a check to each input whose keys hold Python objects, since those are compared by their bytes."""
    checked = []
    for rows, keys in zip(inputs, node.keys_by_input, strict=False):
        if object_keys := tuple(key for key in keys if has_objects(rows.schema[key])):
            check = CheckObjectKeys(tag=builder.tag(node.origin, "check keys"), schema=rows.schema, keys=object_keys)
            rows = rows.then(check, partitioning=rows.partitioning)
        checked.append(rows)
    return checked
