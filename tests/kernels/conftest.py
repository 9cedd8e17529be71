import functools

import pytest

from cascade_dagster.kernels.native import Kernel


@functools.cache
def _with_bounds_checks(kernel):
    import numba

    from cascade_dagster.kernels import compiler

    compiler.register_inlined_functions(boundscheck=True)
    return numba.njit(kernel.function, boundscheck=True, error_model="numpy")


def _call_with_bounds_checks(kernel, *args):
    return _with_bounds_checks(kernel)(*(arg.reshape(-1) if getattr(arg, "ndim", 0) else arg for arg in args))


@pytest.fixture(params=["as shipped", pytest.param("with bounds checks", marks=pytest.mark.slow)])
def kernels(request, monkeypatch):
    """Runs the test on the cached machine code, and again on code that raises at an index out of bounds."""
    if request.param == "with bounds checks":
        monkeypatch.setattr(Kernel, "__call__", _call_with_bounds_checks)
