"""Shows how far a run is: a line in the log every few seconds, and a bar on a terminal."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Progress = Callable[[str, int, int], None]
"""Told a phase's name, its finished tasks and its total, as tasks finish and a few times a second."""

SILENT: Progress = lambda *_: None  # noqa: E731
_LOG_EVERY_SECONDS = 4


@contextmanager
def progress_for(log: logging.Logger) -> Iterator[Progress]:
    started = logged = time.monotonic()
    with ExitStack() as cleanup:
        bar = None
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = cleanup.enter_context(tqdm(unit="task", leave=False, delay=0.3, miniters=0))

        def show(phase: str, done: int, total: int) -> None:
            nonlocal logged
            if bar is not None:
                bar.desc, bar.total = phase, total
                bar.update(done - bar.n)
            if (now := time.monotonic()) - logged >= _LOG_EVERY_SECONDS:
                logged = now
                log.info(f"{phase}: {done} of {total} tasks done, {now - started:.0f} s into the op")

        yield show
