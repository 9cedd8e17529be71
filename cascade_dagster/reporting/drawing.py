"""Draws pipe stages. Graphviz places boxes of given sizes, and gets no text, so that it needs no fonts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from textwrap import wrap
from typing import Any, NamedTuple
from unicodedata import east_asian_width

from cascade_dagster.logical.descriptions import counted, in_seconds
from cascade_dagster.reporting.pipe_stages import PipeStage, Reuse
from cascade_dagster.reporting.reports import OpReport
from cascade_dagster.reporting.svg import ACCENT, BOLD, FAINT, HOT, INK, picture, text

_MAX_STAGES = 60
_MAX_LINE_LENGTH = 30
_POINTS_PER_INCH = 72
# Sizes in points.
_LETTER_WIDTH = 6.6
_LINE_HEIGHT = 15
_PADDING = 8
_MARGIN = 12
_MIN_WIDTH = 200


class _Line(NamedTuple):
    words: str
    colour: str


@dataclass(frozen=True)
class _Canvas:
    """Graphviz's y axis points up, and SVG's down. `baseline` is where Graphviz's zero lies in the picture."""

    baseline: float

    def at(self, x: float, y: float) -> tuple[float, float]:
        return x + _MARGIN, self.baseline - y


def draw(reports: Sequence[OpReport]) -> str:
    import pygraphviz

    all_stages = as_one_graph(reports)
    stages = all_stages[-_MAX_STAGES:]
    left_out = len(all_stages) - len(stages)
    slowest = max((stage for stage in stages if stage.seconds), key=lambda stage: stage.seconds or 0, default=None)
    lines = [_lines(stage, is_slowest=stage is slowest) for stage in stages]
    titles = {stage.shuffle: f"one shuffle, on {stage.shuffle}"[:_MAX_LINE_LENGTH] for stage in stages if stage.shuffle}

    graph = pygraphviz.AGraph(directed=True, strict=False, ranksep=0.3, nodesep=0.2)
    for number, stage in enumerate(stages):
        box_width, box_height = _size_in_inches(lines[number], titles[stage.shuffle] if stage.shuffle else "")
        graph.add_node(number, shape="box", label="", fixedsize=True, width=box_width, height=box_height)
    for number, stage in enumerate(stages):
        graph.add_edges_from((position - left_out, number) for position in stage.inputs if position >= left_out)
    clusters = {}
    for number, shuffle in enumerate(titles):
        members = [position for position, stage in enumerate(stages) if stage.shuffle == shuffle]
        clusters[shuffle] = graph.add_subgraph(members, f"cluster{number}", margin=20)
    graph.layout("dot")

    *_, width, height = _coordinates(graph.graph_attr["bb"])
    top = _MARGIN + _LINE_HEIGHT if left_out else _MARGIN
    canvas = _Canvas(height + top)
    parts = [text(_MARGIN, _LINE_HEIGHT, f"Left out: {counted(left_out, 'earlier stage')}")] if left_out else []
    for shuffle, cluster in clusters.items():
        parts += _shared_shuffle(titles[shuffle], cluster.graph_attr["bb"], canvas)
    parts += (_arrow(edge.attr["pos"], canvas) for edge in graph.edges())
    for number, stage in enumerate(stages):
        parts += _stage(stage, lines[number], graph.get_node(number).attr, canvas, is_slowest=stage is slowest)
    return picture(max(width, _MIN_WIDTH) + 2 * _MARGIN, height + top + _MARGIN, parts)


def as_one_graph(reports: Sequence[OpReport]) -> list[PipeStage]:
    """Returns the stages of all the ops, whose `inputs` are now positions in this list.

    A later op's reading of an output is drawn as that output, and equal copies of a stage as one.
    """
    stages: list[PipeStage] = []
    writers: dict[str | None, int] = {}
    distinct: dict[object, int] = {}
    for report in reports:
        positions: dict[int, int] = {}
        for position_in_op, stage in report.stages.items():
            inputs = tuple(positions[child] for child in stage.inputs)
            writer = writers.get(stage.reads) if stage.reads else None
            if writer is not None:
                inputs = (writer,)
            likeness = (stage.origin, inputs, stage.rows, stage.notes, stage.reuse)
            if writer is not None and not stage.notes and stage.rows in (None, stages[writer].rows):
                position = writer
            else:
                position = distinct.setdefault(likeness, len(stages))
            if position == len(stages):
                stages.append(replace(stage, inputs=inputs))
            elif stage.seconds:
                stages[position] = replace(stages[position], seconds=(stages[position].seconds or 0) + stage.seconds)
            positions[position_in_op] = position
            if stage.writes:
                writers[stage.writes] = position
    return stages


def _lines(stage: PipeStage, *, is_slowest: bool) -> list[_Line]:
    figures = []
    if stage.rows is not None:
        figures.append(counted(stage.rows, "row"))
    if stage.seconds:
        figures.append(in_seconds(stage.seconds))
    paragraphs = [
        (stage.title, INK),
        (stage.origin.place, FAINT),
        ("reused" if stage.reuse is Reuse.WHOLE else ", ".join(figures), FAINT),
        *((note, ACCENT) for note in stage.notes),
    ]
    if is_slowest:
        paragraphs.append(("the slowest", HOT))
    return [_Line(line, colour) for words, colour in paragraphs for line in wrap(words, _MAX_LINE_LENGTH, max_lines=3)]


def _size_in_inches(lines: Sequence[_Line], shuffle_title: str) -> tuple[float, float]:
    width = max(map(_text_width, [shuffle_title, *(line.words for line in lines)])) + 2 * _PADDING
    height = len(lines) * _LINE_HEIGHT + _PADDING
    return width / _POINTS_PER_INCH, height / _POINTS_PER_INCH


def _text_width(words: str) -> float:
    """An estimate, in which East Asian letters count twice, and capitals a little more than other letters."""
    wide = sum(east_asian_width(letter) in "WF" for letter in words)
    capitals = sum(letter.isupper() for letter in words)
    return _LETTER_WIDTH * (len(words) + wide + 0.3 * capitals)


def _coordinates(attribute: str) -> list[float]:
    return list(map(float, attribute.split(",")))


def _box(x: float, y: float, width: float, height: float, fill: str, stroke: str, attributes: str = "") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<rect {place} rx="5" fill="{fill}" stroke="{stroke}" {attributes}/>'


def _shared_shuffle(title: str, bounding_box: str, canvas: _Canvas) -> Iterator[str]:
    left, bottom, right, top = _coordinates(bounding_box)
    x, y = canvas.at(left, top)
    yield _box(x, y, right - left, top - bottom, "#eceafc", ACCENT, 'stroke-dasharray="4 3"')
    yield text(x + 6, y + 14, title, ACCENT, 'font-size="11"')


def _arrow(position: str, canvas: _Canvas) -> str:
    """Graphviz's `position` gives the arrow's tip, and then the points of its curve."""
    (tip_x, tip_y), *curve = (canvas.at(*_coordinates(point)) for point in position.removeprefix("e,").split())
    start, *controls = (f"{x:.0f} {y:.0f}" for x, y in curve)
    line = f"M{start}C{' '.join(controls)}"
    # The head's base runs through the end of the curve, at right angles to the way to the tip.
    x, y = curve[-1]
    dx, dy = 0.35 * (tip_y - y), 0.35 * (x - tip_x)
    head = f"M{tip_x:.1f} {tip_y:.1f}L{x + dx:.1f} {y + dy:.1f} {x - dx:.1f} {y - dy:.1f}z"
    return f'<path d="{line}" fill="none" stroke="{FAINT}"/><path d="{head}" fill="{FAINT}"/>'


def _stage(
    stage: PipeStage, lines: Sequence[_Line], layout: Any, canvas: _Canvas, *, is_slowest: bool
) -> Iterator[str]:
    width = float(layout["width"]) * _POINTS_PER_INCH
    height = float(layout["height"]) * _POINTS_PER_INCH
    centre_x, centre_y = canvas.at(*_coordinates(layout["pos"]))
    left, top = centre_x - width / 2, centre_y - height / 2
    fill = "white" if stage.inputs else "#e8f0fe"
    if stage.origin.kind == "sink":
        fill = "#dff3e3"
    border = (HOT, 'stroke-width="2.5"') if is_slowest else (FAINT, "")
    yield '<g opacity="0.45">' if stage.reuse is Reuse.WHOLE else "<g>"
    yield _box(left, top, width, height, fill, *border)
    for number, (words, colour) in enumerate(lines, 1):
        yield text(left + _PADDING, top + number * _LINE_HEIGHT, words, colour, BOLD if colour in (INK, HOT) else "")
    yield "</g>"
