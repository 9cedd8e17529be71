"""Loops that Numba compiles. They work on arrays, and know nothing of plans."""
