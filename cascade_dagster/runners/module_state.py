"""Workers import the user's modules. Data in them that the driver has changed since then is brought up to date."""

from __future__ import annotations

import ast
import inspect
import pickle
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from cascade_dagster.logical.fingerprints import named_state


class Setting(NamedTuple):
    """`path` leads from the module through any classes to the attribute."""

    module: str
    path: list[str]
    pickled: bytes


def settings_for(functions: Iterable[Any], imported: Iterable[str], *, is_one_machine: bool) -> list[Setting]:
    """Another machine computes its own values, which may come from its paths or its secrets."""
    found, modules = [], set(imported)
    for owner, name in named_state(functions):
        module, *classes = (
            [owner.__module__, *owner.__qualname__.split(".")] if isinstance(owner, type) else [owner.__name__]
        )
        is_wanted = module in modules and "<locals>" not in classes and _is_data(value := vars(owner)[name])
        if is_wanted and (is_one_machine or not _is_computed(owner, name)) and (pickled := _pickled(value)):
            found.append(Setting(module, [*classes, name], pickled))
    return found


def apply(settings: Sequence[Setting]) -> None:
    """Other names may share a value, so one that is the same stays, and a container is filled anew."""
    for module, (*classes, name), pickled in settings:
        owner = reduce(getattr, classes, import_module(module))
        if name not in vars(owner) or _pickled(vars(owner)[name]) != pickled:
            with suppress(AttributeError, ImportError):  # it is of a class that only the driver has
                old: Any = vars(owner).get(name)
                new = pickle.loads(pickled)
                if type(old) is type(new) and type(new) in (dict, set, list):
                    old.clear()
                    (old.extend if type(new) is list else old.update)(new)
                else:
                    setattr(owner, name, new)


def _is_data(value: Any) -> bool:
    return not (isinstance(value, type | ModuleType | BuiltinFunctionType) or hasattr(type(value), "__get__"))


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None


def _is_computed(owner: Any, name: str) -> bool:
    """Whether the source gives it anything but a literal."""
    with suppress(OSError, SyntaxError, TypeError, ValueError):
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for each in getattr(body[0], "body", ()) if isinstance(owner, type) else body:
            targets = each.targets if isinstance(each, ast.Assign) else [getattr(each, "target", None)]
            if isinstance(each, ast.Assign | ast.AnnAssign) and name in (getattr(t, "id", None) for t in targets):
                ast.literal_eval(each.value or "")
                return False
    return True
