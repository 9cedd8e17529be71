"""Memory for the arrays that are read and written at random."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_POPULATED = getattr(mmap, "MAP_POPULATE", 0)  # One call is far cheaper than a fault for each page. Only Linux has it.


def mapped_zeros(count: int, dtype: Any, *, is_filled_soon: bool = True) -> np.ndarray:
    """Returns an array that starts on a page, and goes back to the system as soon as it is dropped.

    NumPy would ask for huge pages, in which a random access took twice as long on the benchmarks' virtual machine.
    """
    flags = _PRIVATE | _POPULATED if is_filled_soon else _PRIVATE
    return np.frombuffer(mmap.mmap(-1, max(count, 1) * np.dtype(dtype).itemsize, flags), dtype, count)
