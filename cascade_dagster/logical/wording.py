"""Pipe stages in the user's terms."""

from __future__ import annotations

from collections.abc import Iterable

from cascade_dagster.errors import Origin
from cascade_dagster.frames import shown
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import inputs_first

_LONGEST_DETAIL = 60


def listed(columns: Iterable[str]) -> str:
    return ", ".join(map(shown, columns))


def pipe_stages(roots: Iterable[n.Node]) -> dict[Origin, n.Node]:
    """Each after its inputs. A stage may be several nodes, and is known by the one that does its main work."""
    stages: dict[Origin, n.Node] = {}
    for node in inputs_first(roots):
        if node.origin not in stages or not (isinstance(node, n.Rename | n.Pick) or stages[node.origin].may_shuffle):
            stages[node.origin] = node
    return stages


def stage_detail(node: n.Node) -> list[str]:
    """What tells the stage from others of its kind. Never its literals or data."""
    match node:
        case n.ExternalSource():
            detail = node.source.label
        case n.AssetSource():
            detail = "/".join(node.key)
        case n.Join():
            detail = (
                f"{node.how} on {listed(node.keys[0])}"
                if node.keys[0]
                else "on a range"
                if node.needs_bounds
                else "cross"
            )
        case n.AsOf():
            detail = f"on {node.nearest.columns[0]}" + f" by {listed(node.keys[0])}" * bool(node.keys[0])
        case n.Joining():
            detail = f"on {listed(node.keys[0])}"
        case n.PythonStage():
            detail = getattr(node.function, "__name__", type(node.function).__name__)
            detail += f" by {listed(node.keys[0])}" if isinstance(node, n.Buffer) else ""
        case n.Grouping():
            detail = f"by {listed(node.keys)}" if node.keys else ""
        case n.Membership():
            detail = f"{listed(node.keys)} among {node.key_set or 'a pipe'}".strip()
        case n.Sort():
            detail = f"by {listed(key.column for key in node.order)}"
        case n.Conditional():
            detail = f"on {', '.join(sorted(node.condition.reads))}"
        case n.Label():
            detail = node.name
        case _:
            detail = ""
    return [detail if len(detail) <= _LONGEST_DETAIL else f"...{detail[-_LONGEST_DETAIL:]}"] if detail else []
