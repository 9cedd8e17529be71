"""All that steers a plan, beside the flow and its data."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from cascade_dagster.operators.budget import Budget


@dataclass(frozen=True)
class Options:
    """`partitions` forces shuffles, and their count. `disabled` names techniques."""

    op: str
    budget: Budget
    partitions: int | None = None
    disabled: Collection[str] = ()
    has_spill_threshold: bool = False
    runs_in_caller: bool = False
