"""Markdown in which users' values stay text."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable

_MIN_FOLDED_LENGTH = 1000
_SYNTAX = re.compile(r"[\\`*~\[<&]|(?<![^\W_])_|_(?![^\W_])")


def code(text: str) -> str:
    """Returns a code span, whose fence is longer than any run of backticks within it."""
    text = " ".join(text.split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def prose(text: str) -> str:
    """Returns text for within a line. Little is escaped, since the catalog shows a description's source."""
    return _SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {code(line)}" for line in lines)


def folded(text: str) -> str:
    """Pads the text so that Dagster puts it behind a link. Inline, a block's long lines would widen the whole page."""
    return f"{text}\n".ljust(_MIN_FOLDED_LENGTH)


def block(text: str) -> str:
    return f"{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"


def outline(text: str) -> str:
    """Returns indented lines as a list, which unlike a block wraps."""
    lines = (line for line in text.splitlines() if line.strip())
    return "\n".join(f"{' ' * min(len(line) - len(line.lstrip()), 4)}- {code(line)}" for line in lines)


def image(title: str, svg: str) -> str:
    return f"![{title}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def _fence(text: str, min_length: int) -> str:
    return "`" * max(min_length, 1 + max(map(len, re.findall("`+", text)), default=0))
