"""Memory for the arrays that kernels work on."""

from __future__ import annotations

import mmap
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_POPULATED = getattr(mmap, "MAP_POPULATE", 0)  # One call is far cheaper than a fault for each page. Only Linux has it.
_MAX_SHARED_ROW_NUMBERS = 1 << 20


def pooled(count: int, dtype: Any) -> np.ndarray:
    """Returns an unfilled array. Arrow's pool hands out the same pages again, where NumPy would fault new ones in."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype, count)


def row_numbers(rows: range) -> np.ndarray:
    """Returns consecutive numbers of 32 bits, which must not be changed."""
    if rows.stop > _MAX_SHARED_ROW_NUMBERS:
        return np.arange(rows.start, rows.stop, dtype=np.uint32)
    return _first_row_numbers()[rows.start : rows.stop]


@cache
def _first_row_numbers() -> np.ndarray:
    numbers = np.arange(_MAX_SHARED_ROW_NUMBERS, dtype=np.uint32)
    numbers.flags.writeable = False
    return numbers


def mapped_zeros(count: int, dtype: Any, *, is_filled_soon: bool = True) -> np.ndarray:
    """Returns an array that starts on a page, and goes back to the system as soon as it is dropped.

    NumPy would ask for huge pages, in which a random access took twice as long on the benchmarks' virtual machine.
    """
    flags = _PRIVATE | _POPULATED if is_filled_soon else _PRIVATE
    return np.frombuffer(mmap.mmap(-1, max(count, 1) * np.dtype(dtype).itemsize, flags), dtype, count)
