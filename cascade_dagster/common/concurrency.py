"""Overlaps calls that mostly wait, such as requests to an object store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 16

_chores: ContextVar[Callable[[Callable[[], object]], None] | None] = ContextVar("chores", default=None)


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = CONNECTIONS) -> list[R]:
    """Maps in threads. All the calls have ended when it returns or raises."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def both(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Makes two calls at once. If both fail, the error is that of the first."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()


def one_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Maps in order, and computes the next result while the caller works on the last."""
    with ThreadPoolExecutor(1) as pool:
        started: list[Future[R]] = []
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > 1:
                yield started.pop(0).result()
        if started:
            yield started.pop().result()


@contextmanager
def overlapping_chores() -> Iterator[None]:
    """Within the block, each `chore` of this thread runs in the background. The outermost block waits for them."""
    if _chores.get():
        yield
        return
    started: list[Future[object]] = []
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        token = _chores.set(lambda call: started.append(pool.submit(call)))
        try:
            yield
        finally:
            _chores.reset(token)
    for future in started:
        future.result()


def chore(call: Callable[[], object]) -> None:
    """Does tidying that nothing waits for: in the background within `overlapping_chores`, and otherwise at once."""
    if start := _chores.get():
        start(call)
    else:
        call()
