"""Digests of installed software. They go by contents, so reinstalling the same release changes none of them."""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.common.errors import PACKAGE_FOLDER
from cascade_dagster.user_code.digests import digest
from cascade_dagster.user_code.modules import is_installed, is_users

_IN_ENGINE_RELEASE = ("cascade_dagster", "polars", "pyarrow", "numpy")


@cache
def engine_release() -> str:
    """Of this package's source, and the versions of Python and of the libraries that decide the engine's rows."""
    sources = []
    for folder, subfolders, names in os.walk(PACKAGE_FOLDER):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as source:  # pathlib would take three times as long.
                    sources.append(source.read())
    return digest(repr(sys.version_info[:]), pl.__version__, pa.__version__, np.__version__, *sources)


def has_release_of_its_own(module: str) -> bool:
    """Whether the module belongs to a library that `engine_release` does not cover."""
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("", "__main__", *_IN_ENGINE_RELEASE)


@cache
def library_release(module: str) -> str:
    """Of the installed package that has this module. It is the same whether or not the module has been imported."""
    package = module.partition(".")[0]
    file_hashes = re.findall(rb"\n%b[/.].*,sha.*" % re.escape(package).encode(), _installers_records())
    # A library may have been copied into place without an installer, or patched there.
    stems = [Path(folder, *module.split(".")) for folder in sys.path if is_installed(folder)]
    paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()]
    # An extension that the user has compiled has neither a source here nor a release.
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if is_users(file) and file.endswith((*EXTENSION_SUFFIXES, ".pyc")):
        paths = [Path(file)]
    return digest(*sorted(file_hashes), *(path.read_bytes() for path in paths[:1]))


@cache
def _installers_records() -> bytes:
    folders = (Path(folder) for folder in sys.path if is_installed(folder))
    return b"".join(b"\n" + path.read_bytes() for folder in folders for path in folder.glob("*.dist-info/RECORD"))
