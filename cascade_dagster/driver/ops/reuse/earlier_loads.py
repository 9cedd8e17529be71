"""Keeps each stage's skew and spill beside the op's cached results, for the runs that reuse the stage's rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cascade_dagster.driver.ops.reuse.cache import OpCache
from cascade_dagster.incremental.digests import Digests
from cascade_dagster.reporting.loads import Load
from cascade_dagster.reporting.op_plans import OpPlan
from cascade_dagster.reporting.pipe_stages import PipeStages

_LOADS = "loads of stages"


def with_earlier_loads(plan: OpPlan, cache: OpCache, digests: Digests, *, show_keys: bool) -> OpPlan:
    """Returns the plan of a run with what earlier runs measured, and notes in the cache what the next one needs."""
    stored: Mapping[str, Load] = cache.metadata.recall(_LOADS) or {}
    earlier = dict(stored)
    if not show_keys:
        earlier = {stage: replace(load, skew=load.skew.without_key_values()) for stage, load in earlier.items()}
    plan = replace(plan, digests=digests.without_rows(plan.roots), earlier_loads=earlier)
    if plan.metrics.reuse:
        loads = {stage.digest: stage.load for stage in PipeStages(plan).stages}
        if len(plan.outputs) < len(plan.op.outputs):  # The other outputs' cached results stay too.
            loads = earlier | loads
        cache.metadata.note(_LOADS, loads, is_new=bool(plan.metrics.tasks) or not show_keys)
    return plan
