"""What the drawings have in common. Each brings its own background, so that it reads in a light page and a dark one."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

PAPER, INK, FAINT, ACCENT, HOT = "#faf9f7", "#231f1b", "#6b6762", "#4f43dd", "#d2461e"
BOLD = 'font-weight="bold"'


def text(x: float, y: float, words: str, fill: str = FAINT, attributes: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {attributes}>{escape(printable)}</text>'


def picture(width: float, height: float, parts: Iterable[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0f} {height:.0f}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="12"><rect {size} rx="6" fill="{PAPER}"/>'
        f"{''.join(parts)}</svg>"
    )
