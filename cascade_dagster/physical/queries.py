"""Answers first the aggregates whose inputs fit in memory several times over, each as one Polars query."""

from __future__ import annotations

from cascade_dagster.frames import MIB, Size, empty
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, use_counts
from cascade_dagster.operators.query import Query, added_bytes, after_joins, is_expressible
from cascade_dagster.operators.spill import InMemory
from cascade_dagster.physical.planner import SMALL, Planner
from cascade_dagster.physical.scans import lower_table
from cascade_dagster.physical.streams import Stream

WORTH_IT_FROM = SMALL
"""Stage by stage, less than this takes no time either, and each stage reports its rows."""

_HEADROOM = 3  # a hash table doubles as it grows, and its result is built beside it
_POLARS_OWN = 256 * MIB
_KEPT_SHARE = 0.05


def answered(planner: Planner, roots: Roots) -> dict[n.Node, Stream]:
    """A stream for each aggregate that needs no lowering, nor any stage below it."""
    context, budget = planner.scheduler.context, planner.budget
    is_steered = planner.partitions or context.spill_rows or context.spill_bytes or planner.disabled
    if is_steered or not budget.is_one_machine:
        return {}
    room, kept = (budget.usable - _POLARS_OWN) / _HEADROOM, 0.0
    answers: dict[n.Node, Stream] = {}
    for root, size in _candidates(roots, room).items():
        stage = planner.stage(root.origin, "one query")
        (report,) = planner.scheduler.run([Query(stage=stage, schema=root.schema, root=root, room=room)])
        rows, guess = (report.output, None) if planner.scheduler.runs_tasks else (empty(root.schema), size * 0.1)
        if rows is None:
            planner.note(root.origin, "stage by stage", "as one query it met an error or outgrew its memory")
            continue
        planner.note(root.origin, "one query, no shuffle", f"its sources ({size}) fit the budget several times")
        kept += Size.of(rows).bytes
        if kept < _KEPT_SHARE * budget.usable:
            answers[root] = lower_table(planner, n.TableSource(origin=root.origin, frame=rows, stands_for=guess))
        else:
            blocks = planner.scheduler.share(InMemory(rows))
            answers[root] = planner.reading(
                planner.stage(root.origin, "read stored"), root.schema, planner.shares(blocks)
            )
    return answers


def _candidates(roots: Roots, room: float) -> dict[n.Aggregate, Size]:
    """The highest aggregates with only expressible, unshared stages below them, and the size of their sources."""
    uses, found = use_counts(roots), dict[n.Aggregate, Size]()
    aggregates = [stage for stage in inputs_first(roots.values()) if isinstance(stage, n.Aggregate)]
    sizes: dict[n.Node, Size] = {}
    added: dict[n.Node, float] = {}  # by the stages whose rows are known, as no join is below them
    watched = after_joins(stages := inputs_first(aggregates))
    for stage in stages:
        if all(child in sizes and uses[child] == 1 for child in stage.inputs) and is_expressible(stage):
            sizes[stage] = sum((sizes[child] for child in stage.inputs), _own_size(stage))
            own = 0 if stage in watched else sizes[stage].rows * added_bytes(stage)
            added[stage] = own + sum(added[child] for child in stage.inputs)
    covered: set[n.Node] = set()
    for stage in reversed(aggregates):
        if stage in sizes and stage not in covered and WORTH_IT_FROM <= sizes[stage].bytes <= room - added[stage]:
            found[stage] = sizes[stage]
            covered.update(inputs_first([stage]))
    return found


def _own_size(stage: n.Node) -> Size:
    if isinstance(stage, n.Scan):
        return sum((split.size for split in stage.snapshot.splits(stage.columns, 1 << 60)[0]), Size())
    return Size.of(stage.frame) if isinstance(stage, n.TableSource) else Size()
