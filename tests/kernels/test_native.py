"""The cache of compiled kernels, as new processes meet it."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# It skips the package's `__init__`, to start faster.
SORT_BY_BUCKET = """
import importlib.util, sys
sys.modules["cascade_dagster"] = importlib.util.module_from_spec(importlib.util.find_spec("cascade_dagster"))
import numpy as np
from cascade_dagster.kernels.buckets import by_bucket
print(by_bucket(np.array([1, 0, 1, 0], np.uint32), 2)[0].tolist())
"""


def assert_sorts(cache, prelude="", **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | variables
    command = [sys.executable, "-c", prelude + SORT_BY_BUCKET]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.stdout.endswith("[1, 3, 0, 2]\n"), process.stderr


def test_the_users_settings_and_printing_do_not_reach_the_code(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome')")
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    assert_sorts(tmp_path, NUMBA_DISABLE_JIT="1", PYTHONPATH=search_path)
    (cached,) = tmp_path.glob("cascade_dagster/*")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert_sorts(tmp_path)


def test_the_compiler_finds_libraries_that_were_added_to_the_path(tmp_path):
    """A PEX file runs in this way, with an interpreter that has none of them."""
    assert_sorts(tmp_path, prelude=f"import sys; sys.path[:] = {sys.path}; sys.executable = sys._base_executable")
