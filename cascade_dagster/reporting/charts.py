"""The chart of a shuffle's partition sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from cascade_dagster.reporting.metrics import ShuffleMetrics
from cascade_dagster.reporting.svg import ACCENT, FAINT, HOT, INK, picture, text

_PANEL, _GAP, _LEFT, _TOP, _PLOT, _HEIGHT = 300, 30, 62, 58, 120, 206
_MOST_BARS = 60


def _short(number: float) -> str:
    scale, unit = next((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= s or s == 1)
    return f"{number / scale:.3g}{unit}"


def _panel(left: int, title: str, rows: Sequence[int], noun: str, top: float) -> Iterator[str]:
    """With many partitions, a bar shows the largest of several, so that no peak is hidden."""
    bars = [int(part.max()) for part in np.array_split(np.array(rows or [0]), min(len(rows) or 1, _MOST_BARS))]
    mean, width, base = sum(rows) / max(len(rows), 1), _PANEL / len(bars), _TOP + _PLOT
    yield text(left, _TOP - 12, title, INK)
    for index, size in enumerate(bars):
        height, fill = _PLOT * size / top, HOT if size > 2 * mean else ACCENT
        box = f'x="{left + index * width:.1f}" y="{base - height:.1f}" width="{width * 0.85:.1f}" height="{height:.1f}"'
        yield f'<rect {box} fill="{fill}"/>'
    yield f'<path d="M{left} {base}h{_PANEL}" stroke="{FAINT}"/>'
    yield f'<path d="M{left} {base - _PLOT * mean / top:.1f}h{_PANEL}" stroke="{INK}" stroke-dasharray="4 3"/>'
    yield text(left, base + 18, f"{len(rows):,} {noun}; dashed: the mean, {_short(mean)} rows")


def partition_chart(shuffle: ShuffleMetrics) -> str:
    """The partitions as the keys fell, and the tasks after splitting, on one scale."""
    top, width = max(*shuffle.partition_rows, *shuffle.task_rows, 1), _LEFT + 2 * _PANEL + _GAP + 16
    before, after = (
        f"Before splitting: skew {shuffle.skew_ratio:.2f}",
        f"After splitting: skew {shuffle.skew_ratio_after:.2f}",
    )
    parts = [
        text(12, 22, f"Shuffle {shuffle.number}, on {shuffle.keys}"[:90], INK, 'font-weight="bold" font-size="13"'),
        text(_LEFT - 8, _TOP + 9, _short(top), attributes='text-anchor="end"'),
        text(_LEFT - 8, _TOP + _PLOT, "0 rows", attributes='text-anchor="end"'),
        *_panel(_LEFT, before, shuffle.partition_rows, "partitions", top),
        *_panel(_LEFT + _PANEL + _GAP, after, shuffle.task_rows, "tasks", top),
    ]
    return picture(width, _HEIGHT, parts)
