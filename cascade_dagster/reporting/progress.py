"""Shows how far a run is: a line in the log every few seconds, and a bar on a terminal."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from cascade_dagster.logical.descriptions import counted, in_seconds

_LOG_EVERY_SECONDS = 4
_DRAW_EVERY_SECONDS = 0.5


@dataclass(frozen=True)
class Status:
    """How far a stage is after running for `seconds`. Its `total` rows may be an estimate."""

    stage: str
    rows: float
    total: float
    seconds: float
    slowest: str | None

    def in_words(self, earlier: Status | None) -> str:
        """The time left comes from the pace since an `earlier` status, so that the workers' start does not count."""
        total = counted(max(self.rows, self.total), "row")
        parts = [f"{self.rows:,.0f} of about {total} in {in_seconds(self.seconds)}"]
        if earlier and earlier.rows < self.rows < self.total:
            seconds_per_row = (self.seconds - earlier.seconds) / (self.rows - earlier.rows)
            parts.append(f"about {in_seconds(max(1, round(seconds_per_row * (self.total - self.rows))))} left")
        if self.slowest:
            parts.append(f"most time goes to {self.slowest}")
        return f"{self.stage}: {', '.join(parts)}"


Progress = Callable[[Callable[[], Status]], None]
"""Is called a few times a second, with a function that computes the status if it is wanted."""

SILENT: Progress = lambda _: None  # noqa: E731


@contextmanager
def progress_for(log: logging.Logger) -> Iterator[Progress]:
    logged_at = drawn_at = time.monotonic()
    first_with_rows: dict[str, Status] = {}
    with ExitStack() as cleanup:
        bar = None
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = cleanup.enter_context(tqdm(unit=" rows", unit_scale=True, leave=False, delay=0.3, miniters=0))

        def show(status: Callable[[], Status]) -> None:
            nonlocal logged_at, drawn_at
            now = time.monotonic()
            if bar is not None and now - drawn_at >= _DRAW_EVERY_SECONDS:
                drawn_at, current = now, status()
                bar.desc, bar.total = current.stage, max(current.rows, current.total)
                bar.update(current.rows - bar.n)
            if now - logged_at >= _LOG_EVERY_SECONDS:
                logged_at, current = now, status()
                log.info(current.in_words(first_with_rows.get(current.stage)))
                if current.rows:
                    first_with_rows.setdefault(current.stage, current)

        yield show
