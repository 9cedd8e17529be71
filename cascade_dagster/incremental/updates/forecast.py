"""Decides what a plan that is only explained finds out by running a query, and what it estimates."""

from __future__ import annotations

from cascade_dagster.columns.frames import Size
from cascade_dagster.incremental.updates.base import ROWS, Outcome, Queries, Update
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.choices import SMALL_SIDE_BYTES
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.physical.query import Query


def is_cheap_to_run(query: Query) -> bool:
    """Whether it reads little, writes only to the working folder, and does nothing that the user could notice."""
    nodes = inputs_first(query.roots.values())
    sources = [node for node in nodes if isinstance(node, n.BoundSource)]
    if any(source.pending is not None for source in sources):
        return False
    if any(node.observes_rows or node.why_it_always_runs for node in nodes):
        return False
    file_bytes = sum(sum((source.files or {}).values()) for source in sources)
    file_bytes += sum(Size.of(source.frame).bytes for source in sources if isinstance(source, n.TableSource))
    return file_bytes <= SMALL_SIDE_BYTES and all(target.to_blocks for target in query.targets.values())


def foreseen(update: Update) -> Queries:
    """Yields the update's queries for as long as they are cheap, and then the one whose rows are to be estimated."""
    queries = update.queries()
    # Which keys have changed cannot be found out while some of the rows do not exist yet.
    has_pending_rows = any(source.pending is not None for source in update.whole_sources.values())
    try:
        query = update.foreseen_query() if has_pending_rows else next(queries)
        while not has_pending_rows and is_cheap_to_run(query):
            query = queries.send((yield query))
    except StopIteration as ended:
        outcome: Outcome = ended.value
        return outcome
    result = yield query if ROWS in query.roots else update.foreseen_query()
    return Outcome.of_reusing(update.step.reused, pending=result.written[ROWS].expected_size)
