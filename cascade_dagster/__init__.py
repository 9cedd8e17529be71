"""Cascading-style pipe assemblies that run as Dagster assets, on a shuffle engine that keeps to a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cascade_dagster.engine.advice import Advice
from cascade_dagster.engine.engine import Engine, Result
from cascade_dagster.engine.explain import Plan
from cascade_dagster.engine.metrics import Metrics
from cascade_dagster.engine.operators.group import Group
from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Object
from cascade_dagster.objects.tokens import Codec, TokenRegistry
from cascade_dagster.pipes.arguments import asc, desc
from cascade_dagster.pipes.combining import co_group, merge, multi_group_by
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import param
from cascade_dagster.pipes.pipe import GroupBy, MultiGroupBy, Pipe
from cascade_dagster.pipes.running import KeySet, counter
from cascade_dagster.pipes.sinks import Sink
from cascade_dagster.pipes.sources import from_asset, from_table, read, read_csv, read_lines, read_ndjson, read_parquet
from cascade_dagster.pipes.subassembly import SubAssembly
from cascade_dagster.plan.aggregations.counts import count, n_unique
from cascade_dagster.plan.aggregations.custom import Aggregator
from cascade_dagster.plan.aggregations.extremes import max, min, top_k
from cascade_dagster.plan.aggregations.ordered import collect, first, last
from cascade_dagster.plan.aggregations.sums import mean, std, sum
from cascade_dagster.plan.nodes import Trap

if TYPE_CHECKING:
    from cascade_dagster.orchestration import (
        CascadeIOManager,
        CascadeResource,
        CascadeTranslator,
        FlowComponent,
        FlowOutput,
        KeySetResource,
        Thresholds,
        TokenRegistryResource,
        flow_assets,
        flow_sensor,
    )

__version__ = "0.2.0"

__all__ = [
    "Advice", "Aggregator", "CascadeError", "CascadeIOManager", "CascadeResource", "CascadeTranslator", "Codec",
    "Engine", "Flow", "FlowComponent", "FlowOutput", "Group", "GroupBy", "KeySet", "KeySetResource", "Metrics",
    "MultiGroupBy", "Object", "Pipe", "Plan", "Result", "Sink", "SubAssembly", "Thresholds", "TokenRegistry",
    "TokenRegistryResource", "Trap", "asc", "co_group", "collect", "count", "counter", "desc", "first", "flow_assets",
    "flow_sensor", "from_asset", "from_table", "last", "max", "mean", "merge", "min", "multi_group_by", "n_unique",
    "param", "read", "read_csv", "read_lines", "read_ndjson", "read_parquet", "std", "sum", "top_k",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Dagster takes a second to import, so workers and plain scripts do not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("cascade_dagster.orchestration"), name)


def __dir__() -> list[str]:
    return __all__
