"""A task that runs long says how far it is, in a small file that the driver reads."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.logical.descriptions import the
from cascade_dagster.operators.meters import Tag

_POLL_SECONDS = 0.25
_POLLS_PER_HEARTBEAT = 4


class TaskProgress(msgspec.Struct):
    """The rows that a task has finished with, and about how long each pipe stage has worked."""

    rows: float = 0
    seconds: dict[str, float] = {}


@dataclass
class Heartbeat:
    """The task updates these fields, and a thread polls them.

    `waiting` returns the share of the rows read that a user's function has yet to be called for.
    """

    rows_read: int = 0
    running: Tag | None = None
    waiting: Callable[[], float] = float
    _polls: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def beating(self, path: str | None) -> Iterator[None]:
        """Without a `path` nothing is written. The driver watches only a sample of a large cluster's tasks."""
        if path is None:
            yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._beat, args=(path, ended), name="cascade-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _beat(self, path: str, ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS):
            tag = self.running
            self._polls[the(tag.origin) if tag else ""] += 1
            if self._polls.total() % _POLLS_PER_HEARTBEAT == 0:
                seconds = {stage: polls * _POLL_SECONDS for stage, polls in self._polls.items() if stage}
                with suppress(OSError, CascadeError):
                    progress = TaskProgress(self.rows_read * (1 - self.waiting()), seconds)
                    filesystem.write_bytes(path, msgspec.json.encode(progress))


def last_progress(path: str) -> TaskProgress:
    """Returns no progress before the first heartbeat, and while one is being written."""
    with suppress(OSError, CascadeError, msgspec.DecodeError):
        return msgspec.json.decode(filesystem.read_bytes(path), type=TaskProgress)
    return TaskProgress()
