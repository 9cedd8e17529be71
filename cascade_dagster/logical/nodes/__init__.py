"""The stages of a flow, as immutable values."""

from cascade_dagster.logical.nodes.base import Node, Trap, node
from cascade_dagster.logical.nodes.groups import Aggregate, Buffer, Grouping, Sort, Unique, Window
from cascade_dagster.logical.nodes.joins import CoGroup, Join, Joining, Membership
from cascade_dagster.logical.nodes.rows import (
    Compute,
    Conditional,
    Debug,
    Each,
    Expect,
    Explode,
    Filter,
    Label,
    Limit,
    Merge,
    NumberRows,
    Pick,
    PythonStage,
    Rename,
    Sample,
)
from cascade_dagster.logical.nodes.sources import AssetSource, ExternalSource, Scan, StoredSource, TableSource

__all__ = [
    "Aggregate",
    "AssetSource",
    "Buffer",
    "CoGroup",
    "Compute",
    "Conditional",
    "Debug",
    "Each",
    "Expect",
    "Explode",
    "ExternalSource",
    "Filter",
    "Grouping",
    "Join",
    "Joining",
    "Label",
    "Limit",
    "Membership",
    "Merge",
    "Node",
    "NumberRows",
    "Pick",
    "PythonStage",
    "Rename",
    "Sample",
    "Scan",
    "Sort",
    "StoredSource",
    "TableSource",
    "Trap",
    "Unique",
    "Window",
    "node",
]  # fmt: skip
