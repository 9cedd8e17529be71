"""Draws the manual's chart from its own tables, so that the two cannot disagree: python -m benchmarks.chart."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tpch import TPCH
from benchmarks.workloads import RELATIONAL

DOCS = Path(__file__).parents[1] / "docs"
_ENGINES = {"cascade": "#4f43dd", "DuckDB": "#d9a400", "Polars": "#8c98a4"}
_LEFT, _WIDTH, _BAR, _PANEL = 90, 170, 11, 300


def _panel(page: str, title: str, names: list[str], left: int) -> Iterator[str]:
    yield f'<text x="{left + _LEFT}" y="46" font-weight="bold">{title}</text>'
    for row, name in enumerate(names):
        line = next(line for line in page.splitlines() if re.match(rf"\| {name} \| [\d.]+ s,", line))
        times = re.findall(r"([\d.]+) s,", line)[: len(_ENGINES)]
        top, longest = 58 + row * (len(times) + 1) * _BAR, max(map(float, times))
        yield f'<text x="{left + _LEFT - 8}" y="{top + 20}" text-anchor="end">{name}</text>'
        for bar, (seconds, colour) in enumerate(zip(times, _ENGINES.values(), strict=False)):
            y, width = top + bar * _BAR, round(_WIDTH * float(seconds) / longest)
            yield f'<rect x="{left + _LEFT}" y="{y}" width="{width}" height="{_BAR - 1}" fill="{colour}"/>'
            yield f'<text x="{left + _LEFT + width + 4}" y="{y + 9}" font-size="10">{seconds}</text>'


def draw() -> str:
    page, half = (DOCS / "benchmarks.md").read_text(), len(TPCH) // 2
    size = f'width="{3 * _PANEL}" height="{66 + 3 * _BAR * half}"'
    legend = "".join(f'<tspan fill="{colour}" dx="12">&#9632; {name}</tspan>' for name, colour in _ENGINES.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        f'<text x="{_LEFT}" y="20">Seconds, each workload on its own scale. Shorter is better.{legend}</text>',
        *_panel(page, "30 million rows", list(RELATIONAL), 0),
        *_panel(page, "TPC-H, scale factor 5, in 1 GB", list(TPCH)[:half], _PANEL),
        *_panel(page, "", list(TPCH)[half:], 2 * _PANEL),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    (DOCS / "benchmarks.svg").write_text(draw())
