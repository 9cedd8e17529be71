"""Reads a plan's drawing as a person would, from its SVG alone, and checks that its counts add up."""

import base64
import re
import xml.etree.ElementTree as xml
from dataclasses import dataclass, field

KEEP_ROWS = ("with_columns", "select", "drop", "rename", "cast", "hand-off", "with_row_index")
NEVER_ADD_ROWS = ("filter", "expect", "unique", "keep", "exclude", "batch_query", "limit", "sort", "sample")
EXPLANATIONS = ("partly reused", "first drops", "runs only up to the limit", "counts a hot key's rows", "runs twice")


@dataclass(eq=False)
class Box:
    text: str
    is_dimmed: bool
    is_output: bool
    edges: tuple
    inputs: list = field(default_factory=list)

    @property
    def kind(self):
        return self.text.split()[0].rpartition("/")[2]

    @property
    def rows(self):
        match = re.search(r"\.py:\d+ ([\d,]+) rows?\b", self.text)
        return int(match[1].replace(",", "")) if match else None

    @property
    def rows_handed_on(self):
        match = re.search(r"([\d,]+) rows? in all", self.text)
        return int(match[1].replace(",", "")) if match else self.rows

    def distance_to(self, x, y):
        left, top, right, bottom = self.edges
        return max(left - x, 0, x - right) + max(top - y, 0, y - bottom)


def boxes(drawing):
    """Takes an SVG, or the Markdown of a page's `plan_drawing`."""
    if drawing.startswith("!["):
        drawing = base64.b64decode(re.search(r"base64,(.*)\)", drawing)[1])
    root, drawn = xml.fromstring(drawing), []
    for group in root.findall("{*}g"):
        rectangle = group.find("{*}rect")
        x, y, width, height = (float(rectangle.get(name)) for name in ("x", "y", "width", "height"))
        text = " ".join(line.text for line in group.findall("{*}text"))
        is_output = rectangle.get("fill") == "#dff3e3"
        drawn.append(Box(text, "opacity" in group.attrib, is_output, (x, y, x + width, y + height)))

    def box_at(path):
        x, y = map(float, re.match(r"M([-\d.]+) ([-\d.]+)", path.get("d")).groups())
        return min(drawn, key=lambda box: box.distance_to(x, y))

    paths = root.findall("{*}path")
    for line, head in zip(paths[::2], paths[1::2], strict=True):
        box_at(head).inputs.append(box_at(line))
    return drawn


def check_counts(drawing):
    """Returns how many boxes it could compare with their inputs."""
    compared = 0
    for box in boxes(drawing):
        given = [child.rows_handed_on for child in box.inputs]
        if box.rows is None or not given or None in given or any(words in box.text for words in EXPLANATIONS):
            continue
        if any("partly reused" in child.text and "in all" not in child.text for child in box.inputs):
            continue
        described = [box.text, *(child.text for child in box.inputs)]
        if box.is_output or box.kind in KEEP_ROWS:
            assert [box.rows] == given, described
        elif box.kind == "merge":
            assert box.rows == sum(given), described
        elif box.kind in NEVER_ADD_ROWS:
            assert box.rows <= max(given), described
        elif box.kind == "aggregate":
            assert box.rows <= max(*given, 1), described
        else:
            continue
        compared += 1
    return compared
