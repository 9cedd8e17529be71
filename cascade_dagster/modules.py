"""Tells the user's own Python from the libraries': only theirs is sent to workers, and counts in code versions."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import ModuleType

from cascade_dagster.errors import PACKAGE_FOLDER

_STANDARD = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


def is_installed(file: str) -> bool:
    """Whether the file is Python's or an installed package's."""
    return file.startswith(_STANDARD) or "site-packages" in file or "dist-packages" in file


def is_ours(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER + os.sep)


def is_users(file: str | None) -> bool:
    return bool(file and not is_installed(file) and not is_ours(file))


def user_modules() -> dict[str, ModuleType]:
    modules = ((name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType)
    return {name: module for name, module in modules if is_users(vars(module).get("__file__"))}
