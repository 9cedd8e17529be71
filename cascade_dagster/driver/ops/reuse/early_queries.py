"""Runs a query that binding needs, such as that for a pivot's values, with cached results of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.driver.driver import Driver
from cascade_dagster.driver.ops.reuse.cache import Manifest, OpCache
from cascade_dagster.driver.ops.reuse.incremental_run import IncrementalRun
from cascade_dagster.incremental.digests import Digests
from cascade_dagster.incremental.planner import PreviousRun
from cascade_dagster.logical.graph import Roots
from cascade_dagster.physical.query import Query, QueryResult


def run_whole(roots: Roots, driver: Driver) -> QueryResult:
    with driver.cancelling_on_error():
        return driver.run(Query.to_blocks(roots))


def run_with_cache(
    roots: Roots, new_driver: Callable[[], Driver], cache: OpCache, digests: Digests
) -> tuple[QueryResult, Manifest]:
    """Returns the result, and what this run leaves for the next."""

    def run(previous: PreviousRun) -> tuple[QueryResult, Manifest]:
        driver = new_driver()
        incremental = IncrementalRun(driver, roots, Query.to_blocks(roots).targets, (), previous)
        with driver.cancelling_on_error():
            incremental.run()
        results = [incremental.done[step.point.key].outcome.result for step in incremental.plan.steps]
        return incremental.uncached, Manifest(
            results, frozenset(incremental.plan.declined.values()), incremental.history
        )

    earlier = cache.previous
    if earlier.results or earlier.declined:
        with suppress(CascadeError):  # A cached file may be damaged. Any other error is raised again below.
            return run(PreviousRun(digests, earlier.results, earlier.declined, earlier.history, cache.file_sizes))
    return run(PreviousRun(digests))
