"""Equal stages over the same inputs are computed once."""

from dataclasses import fields
from typing import Any

from cascade_dagster.logical.aggregations.base import Aggregation
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.graph import Roots, rebuild, with_inputs
from cascade_dagster.logical.nodes import Node, StoredSource, TableSource


def share_subplans(roots: Roots) -> Roots:
    """Declines for stages that observe their rows: a function written twice is called twice."""
    first: dict[object, Node] = {}

    def build(node: Node, inputs: list[Node]) -> Node:
        node = with_inputs(node, inputs)
        if node.observes_rows or isinstance(node, TableSource | StoredSource):
            return node
        settings = (getattr(node, field.name) for field in fields(node) if field.name not in ("origin", "known_schema"))
        return first.setdefault((type(node), *map(_comparable, settings)), node)

    return rebuild(roots, build)


def _comparable(setting: Any) -> object:
    match setting:
        case Formula():
            return setting.serialized
        case Aggregation():
            return type(setting), _comparable(vars(setting))
        case dict():
            return _comparable(tuple(setting.items()))
        case tuple():
            return tuple(map(_comparable, setting))
    return setting
