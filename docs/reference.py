"""Writes reference.md from the docstrings: python docs/reference.py."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cascade_dagster as cd

# The engine's parts and Dagster call these. Users do not.
_INTERNAL = {
    "Aggregator": "steps dtype reads value refuse",
    "CascadeIOManager": "handle_output load_input",
    "CascadeResource": "setup_for_execution engine_with model_post_init",
    "Engine": "run_as",
    "Flow": "runs_level param_values reading_as_sources selecting",
    "FlowComponent": "get_asset_spec build_defs",
    "Metrics": "of add meters_of reuse_in_words",
    "StoredVersion": "of",
    "TokenRegistry": "of with_site_tokens meanings check_stored decode_own",
}
_MADE_BY_THE_ENGINE = ("Group", "GroupBy", "Metrics", "MultiGroupBy", "Pipe", "Plan", "Result", "Rollup", "Sink")
_NOT_CALLABLE = {"Object": "The type of a column of Python objects. See `TokenRegistry`."}


def own_doc(value: Any) -> str:
    """Not one that it inherits, nor the signature that a dataclass gets for lack of one."""
    doc = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return "" if not doc or doc.startswith(f"{getattr(value, '__name__', '')}(") else inspect.cleandoc(doc)


def _signature(value: Any) -> str:
    if not callable(value):
        return ""
    if fields := getattr(value, "model_fields", None):
        return f"({', '.join(f'{name}=' for name in fields)})"
    given = (each for each in inspect.signature(value).parameters.values() if each.name != "self")
    plain = inspect.Signature([each.replace(annotation=inspect.Parameter.empty) for each in given])
    return re.sub(r"<[^<>]*>", "...", str(plain))


def entries() -> Iterator[tuple[str, str, str]]:
    """Each public name and member, with its signature and its docstring."""
    for name in sorted(vars(cd)["__all__"], key=lambda name: (name.lower(), name)):
        value = getattr(cd, name)
        is_called = name not in (*_MADE_BY_THE_ENGINE, "CascadeError", "CascadeTranslator")
        yield name, _signature(value) if is_called else "", _NOT_CALLABLE.get(name) or own_doc(value)
        bases = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith(cd.__name__)]
        for member, own in {key: each for base in reversed(bases) for key, each in vars(base).items()}.items():
            if hasattr(own, "__get__") and member[0] != "_" and member not in _INTERNAL.get(name, "").split():
                yield f"{name}.{member}", _signature(own), own_doc(own)


def page() -> str:
    lines = ["# Reference", "", "Every public name of `cascade_dagster`. `python docs/reference.py` writes this page."]
    for name, signature, doc in entries():
        lines += [
            "",
            f"{'###' if '.' in name else '##'} {name}",
            *(["", f"`{name}{signature}`"] if signature else []),
            "",
            doc,
        ]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
