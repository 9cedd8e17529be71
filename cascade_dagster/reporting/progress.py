"""Shows how far a run is: a line in the log every few seconds, and a bar on a terminal."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from cascade_dagster.logical.wording import in_seconds

_LOG_EVERY_SECONDS, _DRAW_EVERY_SECONDS = 4, 0.5


@dataclass(frozen=True)
class Status:
    """Of the stage that has run for `seconds`. Its `total` rows may be an estimate."""

    stage: str
    rows: float
    total: float
    seconds: float
    slowest: str | None

    def __str__(self) -> str:
        rows, parts = f"{self.rows:,.0f} of about {max(self.rows, self.total):,.0f} rows", []
        if 0 < self.rows < self.total:
            parts.append(f"about {in_seconds(max(1, round(self.seconds * (self.total / self.rows - 1))))} left")
        parts += [f"most time goes to {self.slowest}"] * bool(self.slowest)
        return f"{self.stage}: {', '.join([f'{rows} in {in_seconds(self.seconds)}', *parts])}"


Progress = Callable[[Callable[[], Status]], None]
"""Is offered the status a few times a second."""

SILENT: Progress = lambda _: None  # noqa: E731


@contextmanager
def progress_for(log: logging.Logger) -> Iterator[Progress]:
    logged = drawn = time.monotonic()
    with ExitStack() as cleanup:
        bar = None
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = cleanup.enter_context(tqdm(unit=" rows", unit_scale=True, leave=False, delay=0.3, miniters=0))

        def show(status: Callable[[], Status]) -> None:
            nonlocal logged, drawn
            now = time.monotonic()
            if bar is not None and now - drawn >= _DRAW_EVERY_SECONDS:
                drawn, found = now, status()
                bar.desc, bar.total = found.stage, max(found.rows, found.total)
                bar.update(found.rows - bar.n)
            if now - logged >= _LOG_EVERY_SECONDS:
                logged = now
                log.info(str(status()))

        yield show
