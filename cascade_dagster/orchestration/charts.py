"""The chart of a shuffle's partition sizes, as SVG. It brings its own background, so it reads in either theme."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from cascade_dagster.reporting.metrics import ShuffleMetrics

_PANEL, _GAP, _LEFT, _TOP, _PLOT, _HEIGHT = 300, 30, 62, 58, 120, 206
_MOST_BARS = 60
_INK, _FAINT, _BAR, _HOT = "#231f1b", "#6b6762", "#4f43dd", "#d2461e"


def _text(x: float, y: float, words: str, fill: str = _FAINT, attributes: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {attributes}>{escape(printable)}</text>'


def _short(number: float) -> str:
    scale, unit = next((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= s or s == 1)
    return f"{number / scale:.3g}{unit}"


def _panel(left: int, title: str, rows: Sequence[int], noun: str, top: float) -> Iterator[str]:
    """With many partitions, a bar shows the largest of several, so that no peak is hidden."""
    bars = [int(part.max()) for part in np.array_split(np.array(rows or [0]), min(len(rows) or 1, _MOST_BARS))]
    mean, width, base = sum(rows) / max(len(rows), 1), _PANEL / len(bars), _TOP + _PLOT
    yield _text(left, _TOP - 12, title, _INK)
    for index, size in enumerate(bars):
        height, fill = _PLOT * size / top, _HOT if size > 2 * mean else _BAR
        box = f'x="{left + index * width:.1f}" y="{base - height:.1f}" width="{width * 0.85:.1f}" height="{height:.1f}"'
        yield f'<rect {box} fill="{fill}"/>'
    yield f'<path d="M{left} {base}h{_PANEL}" stroke="{_FAINT}"/>'
    yield f'<path d="M{left} {base - _PLOT * mean / top:.1f}h{_PANEL}" stroke="{_INK}" stroke-dasharray="4 3"/>'
    yield _text(left, base + 18, f"{len(rows):,} {noun}; dashed: the mean, {_short(mean)} rows")


def partition_chart(shuffle: ShuffleMetrics) -> str:
    """A Markdown image: the partitions as the keys fell, and the tasks after splitting, on one scale."""
    top, width = max(*shuffle.partition_rows, *shuffle.task_rows, 1), _LEFT + 2 * _PANEL + _GAP + 16
    before, after = (
        f"Before splitting: skew {shuffle.skew_ratio:.2f}",
        f"After splitting: skew {shuffle.skew_ratio_after:.2f}",
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}"',
        ' font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{_HEIGHT}" rx="6" fill="#faf9f7"/>',
        _text(12, 22, f"Shuffle {shuffle.number}, on {shuffle.keys}"[:90], _INK, 'font-weight="bold" font-size="13"'),
        _text(_LEFT - 8, _TOP + 9, _short(top), attributes='text-anchor="end"'),
        _text(_LEFT - 8, _TOP + _PLOT, "0 rows", attributes='text-anchor="end"'),
        *_panel(_LEFT, before, shuffle.partition_rows, "partitions", top),
        *_panel(_LEFT + _PANEL + _GAP, after, shuffle.task_rows, "tasks", top),
        "</svg>",
    ]
    return f"![Partition sizes](data:image/svg+xml;base64,{base64.b64encode(''.join(parts).encode()).decode()})"
