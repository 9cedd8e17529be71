"""What kernels can ask of the processor beyond Python's operators. `compiler.py` gives each its machine code."""

from __future__ import annotations

from typing import Any

from cascade_dagster.kernels.native import Bytes


def array_at(address: Any, length: Any, element_type: Any) -> Any:
    """Returns the array that starts at an address. Its owner must keep it alive."""
    raise NotImplementedError


def part(array: Any, start: Any, length: Any) -> Any:
    """Returns a slice, which must lie within the array. It compiles and runs faster than Python's form."""
    raise NotImplementedError


def viewed_as(words: Any, element_type: Any) -> Any:
    """Returns a view of 64-bit words as elements of another type."""
    raise NotImplementedError


def word_at(content: Bytes, start: Any) -> Any:
    """Returns the eight bytes from `start` on, as one little-endian Int64."""
    raise NotImplementedError


def put_word(content: Bytes, start: Any, word: Any) -> None:
    """Writes what `word_at` would return."""
    raise NotImplementedError


def prefetch(array: Any, index: Any) -> None:
    """Starts to fetch an element into the processor's caches. An index out of bounds does no harm."""
    raise NotImplementedError


def folded_product(first: Any, second: Any) -> Any:
    """Returns the upper half of two words' unsigned 128-bit product, XOR its lower half, as an Int64."""
    raise NotImplementedError


def count_ones(word: Any) -> Any:
    raise NotImplementedError


def swap_bytes(word: Any) -> Any:
    raise NotImplementedError


def trailing_zeros(word: Any) -> Any:
    """Returns the position of the lowest bit that is set. There must be one."""
    raise NotImplementedError
