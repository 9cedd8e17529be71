"""Counts the calls that an explained run would make, by running each stage with its calls looked up but not made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.driver.driver import Driver
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.operators.python.remembering import NEEDED_CALLS
from cascade_dagster.physical.query import Query
from cascade_dagster.reporting.metrics import ReuseNote
from cascade_dagster.runners.code import function_key

_MAX_READ_BYTES = 256 * MIB  # In files, for one stage. A plan should not take as long as its run.


def with_call_counts(
    notes: Sequence[ReuseNote], nodes: Sequence[n.Node], explained: Driver, counting: Driver
) -> list[ReuseNote]:
    """Returns the notes with the calls of each remembered stage whose input can be had without calling anything."""
    # A stage as it would run reads only the changed files, and cached results in place of earlier functions.
    forms = defaultdict[Origin, list[n.Node]](list)
    for node in (*(node for run in explained.runs for node in inputs_first(run.query.roots.values())), *nodes):
        if isinstance(node, n.PythonStage) and function_key(node) in counting.context.call_tables:
            forms[node.origin].append(node)
    counted = list(notes)
    for origin, stage_forms in forms.items():
        position = next((position for position, note in enumerate(counted) if note.origin == origin), None)
        is_reused = position is not None and counted[position].why is None
        calls = 0 if is_reused else _count(next(filter(_has_known_input, stage_forms), None), counting)
        if position is not None:
            counted[position] = replace(counted[position], calls=calls)
    return counted


def _has_known_input(stage: n.Node) -> bool:
    below = inputs_first(stage.inputs)
    if any(isinstance(node, n.PythonStage) or node.why_it_always_runs for node in below if node.inputs):
        return False
    sources = [node for node in below if isinstance(node, n.BoundSource)]
    if any(source.pending is not None or (isinstance(source, n.Scan) and source.files is None) for source in sources):
        return False
    return sum(sum((source.files or {}).values()) for source in sources) <= _MAX_READ_BYTES


def _count(stage: n.Node | None, driver: Driver) -> int | None:
    if stage is not None:
        with suppress(CascadeError), driver.cancelling_on_error():  # It is for the run to report bad rows.
            return sum(report.counters[NEEDED_CALLS] for report in driver.run(Query.to_blocks({"": stage})).reports)
    return None
