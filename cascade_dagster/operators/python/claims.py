"""Keeps the tasks of a run from making the same call twice, without a shuffle and without the driver.

Before a task makes some calls, it claims their keys by creating the next of a series of numbered files. Only one task
can create each, and it has read all the earlier ones, so no key is claimed twice. A task waits for another's results
only when it has no unfinished claim of its own, so tasks cannot wait for each other in a circle.

    N.claim    the claimant's name, and the sorted prefixes of the keys
    N.calls    the results
    N.done     the size of N.calls, or nothing if there are no results
    NAME/      a lease, which shows that the claimant is alive
"""

from __future__ import annotations

import os
import time
import uuid
from contextlib import ExitStack

import numpy as np

from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.object_stores import objects
from cascade_dagster.operators.tasks import StoppedError, Task
from cascade_dagster.store.call_files import PREFIX_TYPE, Array, CallFile

_NAME_BYTES = 32
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.25
_MISSED_RENEWALS_OF_THE_DEAD = 3


class Claims:
    """One task's view of the claims on one function's calls. Its lease lasts until `cleanup` is closed."""

    def __init__(self, task: Task, folder: str, cleanup: ExitStack) -> None:
        self._task = task
        self._folder = folder
        self._cleanup = cleanup
        self._name = uuid.uuid4().hex
        self._has_lease = False
        self._results: dict[int, CallFile | None] = {}

    def prefixes(self, number: int) -> Array | None:
        """Returns the keys of a claim, or None if nobody has made it yet."""
        data = self._read(number, "claim")
        return None if data is None else np.frombuffer(data, PREFIX_TYPE, offset=_NAME_BYTES)

    def try_claim(self, number: int, prefixes: Array) -> bool:
        """Returns False if another task has made this claim first."""
        if not self._has_lease:
            self._cleanup.enter_context(leases.held(f"{self._folder}/{self._name}"))
            self._has_lease = True
        data = self._name.encode() + np.sort(prefixes).astype(PREFIX_TYPE).tobytes()
        return self._create(number, "claim", data) or self._read(number, "claim") == data

    def results_path(self, number: int) -> str:
        return self._path(number, "calls")

    def finish(self, number: int, results: CallFile | None) -> None:
        self._create(number, "done", str(results.size).encode() if results else b"")

    def wait_for(self, number: int) -> CallFile | None:
        """Returns the claim's results. They lack some keys, or are None, if the claimant has failed or died."""
        if number not in self._results:
            size = self._read(number, "done")
            if size is None:
                size = self._poll(number)
            self._results[number] = CallFile(self.results_path(number), int(size)) if size else None
        return self._results[number]

    def _poll(self, number: int) -> bytes | None:
        claimant = (self._read(number, "claim") or b"")[:_NAME_BYTES].decode()
        pause = _FIRST_POLL_SECONDS
        while not self._task.state.stopped:
            is_alive = leases.is_in_use(
                f"{self._folder}/{claimant}", _MISSED_RENEWALS_OF_THE_DEAD * leases.RENEWAL_SECONDS
            )
            size = self._read(number, "done")
            if size is not None or not is_alive:
                return size
            time.sleep(pause)
            pause = min(1.5 * pause, _MAX_POLL_SECONDS)
        raise StoppedError

    def _path(self, number: int, kind: str) -> str:
        return f"{self._folder}/{number}.{kind}"

    def _read(self, number: int, kind: str) -> bytes | None:
        try:
            return filesystem.read_bytes(self._path(number, kind))
        except FileNotFoundError:
            return None

    def _create(self, number: int, kind: str, data: bytes) -> bool:
        """Writes a file unless it exists. Readers see all of it or none."""
        path = self._path(number, kind)
        if filesystem.is_remote(path):
            return objects.put_if_unchanged(path, data, None) is not None
        with leases.locked(f"{self._folder}/lock"):
            if os.path.exists(path):
                return False
            filesystem.write_bytes(f"{path}.tmp", data)
            os.replace(f"{path}.tmp", path)
        return True
