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
from cascade_dagster.pipes.sources import from_asset, from_table, read_csv, read_lines, read_ndjson, read_parquet
from cascade_dagster.pipes.subassembly import SubAssembly
from cascade_dagster.plan.aggregations.counts import count, n_unique
from cascade_dagster.plan.aggregations.custom import Aggregator
from cascade_dagster.plan.aggregations.extremes import max, min, top_k
from cascade_dagster.plan.aggregations.ordered import collect, first, last
from cascade_dagster.plan.aggregations.sums import mean, std, sum
from cascade_dagster.plan.nodes import Trap
