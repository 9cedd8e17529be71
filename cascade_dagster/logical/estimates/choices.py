"""Keeps the choices that rules make by estimates from one run to the next.

Results are reused only under the plan that made them, so a choice stands until its sources have changed a great deal.
Until then no estimate is made, and so nothing is sampled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.sources import MetadataCache
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.estimates.rows import RowEstimates
from cascade_dagster.logical.estimates.sources import is_sized
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.user_code.digests import digest

SMALL_SIDE_BYTES = 16 * MIB
"""The most that a join's side takes in files, as they are stored, to count as small when results are reused."""

T = TypeVar("T")

_MAX_GROWTH = 4


class _Outline(NamedTuple):
    """What is known of a node and all below it, without opening any file."""

    shape: str
    """Tells it from most other plans. A mix-up costs only time."""
    volume: float
    """Grows with its sources: the bytes of their files, or the rows of their tables."""
    is_sized: bool


class Choices:
    """The choices of one op. Without a `memo`, each run makes them anew."""

    def __init__(self, memo: MetadataCache | None = None) -> None:
        self.estimates = RowEstimates()
        self._memo = memo
        self._outlines: dict[n.Node, _Outline] = {}
        self._times_asked = Counter[str]()

    def are_sized(self, nodes: Sequence[n.Node]) -> bool:
        """Whether the sizes of all their sources are known, as that of a database's query is not."""
        return all(self._outline(node).is_sized for node in nodes)

    def choose(self, question: str, inputs: Sequence[n.Node], decide: Callable[[T | None], T | None]) -> T | None:
        """Returns the last run's answer while the inputs are about as large as they were when it was found.

        Otherwise `decide` gets that answer, if there is one. It returns None where there is nothing to remember.
        """
        if self._memo is None:
            return decide(None)
        outlines = [self._outline(node) for node in inputs]
        subject = digest(question, *(outline.shape for outline in outlines))
        self._times_asked[subject] += 1
        key = f"choice {subject} {self._times_asked[subject]}"
        volumes = [outline.volume for outline in outlines]
        earlier_volumes, earlier_answer = self._memo.recall(key) or (None, None)
        if earlier_volumes and all(map(_are_alike, earlier_volumes, volumes)):
            self._memo.note(key, (earlier_volumes, earlier_answer), is_new=False)
            return earlier_answer
        answer = decide(earlier_answer)
        if answer is not None:
            self._memo.note(key, (volumes, answer), is_new=True)
        return answer

    def _outline(self, top: n.Node) -> _Outline:
        for node in inputs_first([top], stop=self._outlines.__contains__):
            if node in self._outlines:
                continue
            below = [self._outlines[child] for child in node.inputs]
            formulas = (formula.serialized.hex() for formula in node.formulas if not formula.calls_python)
            self._outlines[node] = _Outline(
                digest(type(node).__name__, node.detail, *formulas, *(outline.shape for outline in below)),
                max((outline.volume for outline in below), default=_volume(node)),
                is_sized(node) and all(outline.is_sized for outline in below),
            )
        return self._outlines[top]


def _volume(node: n.Node) -> float:
    if isinstance(node, n.TableSource):
        return node.frame.height
    return sum((node.files or {}).values()) if isinstance(node, n.BoundSource) else 0


def _are_alike(first: float, second: float) -> bool:
    return max(first, second) <= _MAX_GROWTH * min(first, second)
