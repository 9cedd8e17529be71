"""Cascading-style pipe assemblies that run as Dagster assets, on a shuffle engine that keeps to a memory budget."""

import importlib
import inspect
import typing

from cascade_dagster.columns.frames import Object as Object
from cascade_dagster.common.errors import CascadeError as CascadeError
from cascade_dagster.connectors.files.retention import StoredVersion as StoredVersion
from cascade_dagster.driver.engine import Engine as Engine
from cascade_dagster.driver.results import Result as Result
from cascade_dagster.logical.aggregations.counts import count as count, n_unique as n_unique
from cascade_dagster.logical.aggregations.custom import Aggregator as Aggregator
from cascade_dagster.logical.aggregations.extremes import max as max, min as min, top_k as top_k
from cascade_dagster.logical.aggregations.moments import std as std
from cascade_dagster.logical.aggregations.ordered import collect as collect, first as first, last as last
from cascade_dagster.logical.aggregations.quantiles import median as median, quantile as quantile
from cascade_dagster.logical.aggregations.sums import mean as mean, sum as sum
from cascade_dagster.logical.nodes import Trap as Trap
from cascade_dagster.operators.python.buffer_groups import Group as Group
from cascade_dagster.pipes.arguments import asc as asc, desc as desc
from cascade_dagster.pipes.combining import (
    co_group as co_group,
    concat as concat,
    diff as diff,
    merge as merge,
    multi_group_by as multi_group_by,
)
from cascade_dagster.pipes.flow import Flow as Flow
from cascade_dagster.pipes.params import param as param
from cascade_dagster.pipes.pipe import GroupBy as GroupBy, MultiGroupBy as MultiGroupBy, Pipe as Pipe, Rollup as Rollup
from cascade_dagster.pipes.running import KeySet as KeySet, counter as counter
from cascade_dagster.pipes.sinks import Sink as Sink
from cascade_dagster.pipes.sources import (
    from_asset as from_asset,
    from_table as from_table,
    read as read,
    read_csv as read_csv,
    read_database as read_database,
    read_delta as read_delta,
    read_excel as read_excel,
    read_iceberg as read_iceberg,
    read_json as read_json,
    read_lines as read_lines,
    read_ndjson as read_ndjson,
    read_parquet as read_parquet,
)
from cascade_dagster.pipes.subassembly import SubAssembly as SubAssembly
from cascade_dagster.reporting.advice import Advice as Advice
from cascade_dagster.reporting.explain import Plan as Plan
from cascade_dagster.reporting.metrics import Metrics as Metrics
from cascade_dagster.sql.models import sql_models as sql_models
from cascade_dagster.sql.stage import sql as sql
from cascade_dagster.user_code.objects.tokens import Codec as Codec, TokenRegistry as TokenRegistry

__version__ = "0.8.0"

if typing.TYPE_CHECKING:
    from cascade_dagster.orchestration import (
        CascadeIOManager as CascadeIOManager,
        CascadeResource as CascadeResource,
        CascadeTranslator as CascadeTranslator,
        FlowComponent as FlowComponent,
        FlowOutput as FlowOutput,
        KeySetResource as KeySetResource,
        Thresholds as Thresholds,
        TokenRegistryResource as TokenRegistryResource,
        flow_assets as flow_assets,
        flow_sensor as flow_sensor,
    )
else:
    _NEED_DAGSTER = (
        "CascadeIOManager", "CascadeResource", "CascadeTranslator", "FlowComponent", "FlowOutput", "KeySetResource",
        "Thresholds", "TokenRegistryResource", "flow_assets", "flow_sensor",
    )  # fmt: skip
    _imported = [name for name, value in globals().items() if name[0] != "_" and not inspect.ismodule(value)]
    __all__ = sorted([*_imported, *_NEED_DAGSTER])

    def __getattr__(name: str) -> object:
        """Dagster takes a second to import, so workers and plain scripts do not."""
        if name not in _NEED_DAGSTER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("cascade_dagster.orchestration"), name)

    def __dir__() -> list[str]:
        return __all__
