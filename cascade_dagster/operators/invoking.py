"""Makes the calls to a function that may fail for a while, or that is `async`."""

from __future__ import annotations

import asyncio
import errno
import inspect
import os
import random
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, partial
from types import GeneratorType
from typing import Any

from cascade_dagster.errors import CascadeError
from cascade_dagster.logical.nodes import Patience
from cascade_dagster.runners import code

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 60
STARTED_AHEAD = 4  # times the concurrency, so that one slow call does not hold up those after it

Outcome = Callable[[], Any]
"""Gives a call's result, or raises its error."""


def is_the_rows_fault(error: BaseException) -> bool:
    """Running out of memory or disk, missing code, and the engine's own errors say nothing about the row."""
    out_of_room = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
    return not (out_of_room or code.is_missing_here(error) or isinstance(error, MemoryError | CascadeError))


def _wait_after(attempt: int) -> float:
    """It varies a little, so that workers do not all come back at once."""
    return float(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT) * random.uniform(0.9, 1.1))


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, so that a client made in a hook serves every call. A notebook's own may be running too."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cascade-async", daemon=True).start()
    return loop


def _started(awaitable: Callable[[], Awaitable[Any]]) -> Future[Any]:
    async def guarded() -> Any:
        try:
            return await awaitable()
        except SystemExit:  # which would end the loop
            raise CascadeError("its function called sys.exit()") from None

    return asyncio.run_coroutine_threadsafe(guarded(), _loop(os.getpid()))


def awaited(result: Any) -> Any:
    return _started(lambda: result).result() if inspect.isawaitable(result) else result


class Invoker:
    """A generator that may run again is run to its end first, so that a failed attempt gives no rows."""

    def __init__(self, function: Callable[..., Any], patience: Patience) -> None:
        self._function, self.retries, self._concurrency = function, patience.retries, patience.concurrency
        self._turns = asyncio.Semaphore(self._concurrency or 1)

    def prepared(self, calls: Iterable[Sequence[Any]]) -> tuple[Callable[..., Any], Iterable[Sequence[Any]]]:
        """A plain function, and the arguments with which it gives the calls' results."""
        if not (self.retries or self._concurrency):
            return self._function, calls
        return lambda outcome: outcome(), zip(self.outcomes(calls, self.retries))

    def outcomes(self, calls: Iterable[Sequence[Any]], retries: int) -> Iterator[Outcome]:
        """In the order of the calls."""
        if not self._concurrency:
            yield from (partial(self._call, arguments, retries) for arguments in calls)
            return
        pending = deque[Future[Any]]()
        try:
            for arguments in calls:
                pending.append(_started(partial(self._call_async, arguments, retries)))
                if len(pending) > STARTED_AHEAD * self._concurrency:
                    yield pending.popleft().result
            while pending:
                yield pending.popleft().result
        finally:
            for future in pending:
                future.cancel()

    def _call(self, arguments: Sequence[Any], retries: int) -> Any:
        for attempt in range(retries):
            try:
                result = self._function(*arguments)
                return (each for each in list(result)) if type(result) is GeneratorType else result
            except Exception as error:
                if not is_the_rows_fault(error):
                    raise
            time.sleep(_wait_after(attempt))
        return self._function(*arguments)

    async def _call_async(self, arguments: Sequence[Any], retries: int) -> Any:
        async with self._turns:
            for attempt in range(retries + 1):
                try:
                    if not inspect.isasyncgen(result := self._function(*arguments)):
                        return await result
                    rows = [each async for each in result]
                    return (each for each in rows)
                except Exception as error:
                    if attempt == retries or not is_the_rows_fault(error):
                        raise
                await asyncio.sleep(_wait_after(attempt))
