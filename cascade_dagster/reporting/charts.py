"""The chart of a shuffle's partition sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from cascade_dagster.logical.descriptions import counted
from cascade_dagster.reporting.metrics import ShuffleMetrics
from cascade_dagster.reporting.svg import ACCENT, FAINT, HOT, INK, picture, text

# Sizes in pixels.
_PANEL_WIDTH = 300
_GAP = 30
_LEFT = 62
_TOP = 58
_PLOT_HEIGHT = 120
_HEIGHT = 206
_MAX_BARS = 60


def _short(number: float) -> str:
    for scale, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.3g}{unit}"
    return f"{number:.3g}"


def _panel(left: int, title: str, rows: Sequence[int], noun: str, max_rows: float) -> Iterator[str]:
    """With many partitions, a bar shows the largest of several, so that no peak is hidden."""
    bars = [int(part.max()) for part in np.array_split(np.array(rows or [0]), min(len(rows) or 1, _MAX_BARS))]
    mean = sum(rows) / max(len(rows), 1)
    width = _PANEL_WIDTH / len(bars)
    base = _TOP + _PLOT_HEIGHT
    yield text(left, _TOP - 12, title, INK)
    for index, size in enumerate(bars):
        height = _PLOT_HEIGHT * size / max_rows
        fill = HOT if size > 2 * mean else ACCENT
        box = f'x="{left + index * width:.1f}" y="{base - height:.1f}" width="{width * 0.85:.1f}" height="{height:.1f}"'
        yield f'<rect {box} fill="{fill}"/>'
    yield f'<path d="M{left} {base}h{_PANEL_WIDTH}" stroke="{FAINT}"/>'
    mean_y = base - _PLOT_HEIGHT * mean / max_rows
    yield f'<path d="M{left} {mean_y:.1f}h{_PANEL_WIDTH}" stroke="{INK}" stroke-dasharray="4 3"/>'
    yield text(left, base + 18, f"{counted(len(rows), noun)}; dashed: the mean, {_short(mean)}")


def partition_chart(shuffle: ShuffleMetrics, title: str) -> str:
    """Returns an SVG of the partitions as the keys fell, and the tasks after splitting, on one scale."""
    max_rows = max(*shuffle.partition_rows, *shuffle.task_rows, 1)
    width = _LEFT + 2 * _PANEL_WIDTH + _GAP + 16
    before = f"Before splitting: skew {shuffle.skew_ratio:.2f}"
    after = f"After splitting: skew {shuffle.skew_ratio_after:.2f}"
    parts = [
        text(12, 22, title[:100], INK, 'font-weight="bold" font-size="13"'),
        text(_LEFT - 8, _TOP + 9, _short(max_rows), attributes='text-anchor="end"'),
        text(_LEFT - 8, _TOP + _PLOT_HEIGHT, "0 rows", attributes='text-anchor="end"'),
        *_panel(_LEFT, before, shuffle.partition_rows, "partition", max_rows),
        *_panel(_LEFT + _PANEL_WIDTH + _GAP, after, shuffle.task_rows, "task", max_rows),
    ]
    return picture(width, _HEIGHT, parts)
