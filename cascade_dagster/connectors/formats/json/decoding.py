"""Decodes one line of JSON in Python, with nothing rounded or dropped, and validates the structure of many."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.formats.text import matches

MAX_DEPTH = 64
REPEATED = object()
"""The value of a field that comes twice in its object."""

KINDS = {str: "string", bool: "boolean", msgspec.Raw: "number", dict: "object", list: "array"}
"""The JSON type of each type that `load_line` gives. A number stays as it was written."""


def _object_pattern() -> str:
    """Returns a pattern for an object on one line, with balanced brackets, whose only word with an n is `null`."""
    level = r'(?:[^n"\[\]{}\n]|null[ \t\r]*,|"(?:[^"\\\n]|\\.)*"%s)*(?:null[ \t\r]*)?'
    content = level % ""
    for _ in range(MAX_DEPTH - 1):
        content = level % rf"|[\[{{]{content}[\]}}]"
    return rf"\{{{content}\}}"


_ONE_OBJECT_PER_LINE = rf"\A(?:[ \t\r]*(?:{_object_pattern()}[ \t\r]*)?(?:\n|\z))*\z"


def has_one_object_per_line(block: bytes) -> bool:
    return matches(block, _ONE_OBJECT_PER_LINE)


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        members |= {name: REPEATED for name, count in counts.items() if count > 1}
    return members


def _refuse_constant(constant: str) -> None:
    raise CascadeError("NaN and Infinity are not JSON; write null in their place")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_as_object, parse_int=msgspec.Raw, parse_float=msgspec.Raw, parse_constant=_refuse_constant
)


def load_line(line: str) -> dict[str, Any] | str:
    """Returns the line's object, or a text that says what is wrong with the line."""
    try:
        value = _DECODER.decode(line)
    except CascadeError as error:
        return str(error)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        may_be_document = line.startswith("[") or line.strip() == "{"
        hint = "; a file that is one JSON document, such as an array, is for cd.read_json" if may_be_document else ""
        return f"the line is not one valid JSON object{hint}"
    may_be_too_deep = line.count("[") + line.count("{") > MAX_DEPTH
    if may_be_too_deep and not has_one_object_per_line(line.encode()):
        return f"values are nested over {MAX_DEPTH} deep"
    return value
