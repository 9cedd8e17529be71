"""Objects as files: to read parts of one version, or to write one in parts."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.concurrency import in_parallel
from cascade_dagster.connectors.object_stores import objects
from cascade_dagster.connectors.object_stores.requests import ChangedError, send

_READ_AHEAD_BYTES = MIB // 2
_CHUNK_BYTES = MIB // 8  # What a connection holds of an answer before it is passed on.
_PART_BYTES = 10 * MIB


class Download(io.RawIOBase):
    """One version of an object. If it vanishes, reading goes on at the first path of `moved_to` that exists.

    Its `size` and `tag`, if a listing gave them, spare a request and say which version is meant.
    """

    def __init__(self, path: str, moved_to: Iterable[str] = (), size: int = 0, tag: str = "") -> None:
        self._path = path
        self._places = [path, *moved_to]
        self._location = (path, tag)
        self._size = size or self._find()
        self._position = 0
        self._block_start, self._block = 0, b""

    def _find(self) -> int:
        """Notes where the object is now, and returns its size."""
        for place, stored in self._heads():
            if stored:
                self._location = (place, stored.tag)
                return stored.size
        objects.read_range(self._path, 0, 1)  # This raises the cause, which a HEAD request does not give.
        raise FileNotFoundError(f"{self._path} does not exist")

    def _heads(self) -> Iterator[tuple[str, objects.Object | None]]:
        """An object is nearly always at its path, so the other places are asked only if it is not."""
        yield self._path, objects.head(self._path)
        yield from zip(self._places[1:], in_parallel(objects.head, self._places[1:]), strict=True)

    def fetch(self, span: range, write: Callable[[Any, int], object]) -> None:
        """Calls `write` with each chunk of these bytes and its position. Several threads may fetch at once."""
        path, tag = self._location
        try:
            send(path, partial(self._request, path, tag, span, write))
        except FileNotFoundError:
            if len(self._places) == 1:
                raise
            self._find()
            path, tag = self._location
            send(path, partial(self._request, path, tag, span, write))

    def _request(
        self, path: str, tag: str, span: range, write: Callable[[Any, int], object], client: Any, key: str
    ) -> None:
        condition = {"if_match": '"' + tag.strip('"') + '"'} if tag else {}
        answer = client.get(key, options={"range": (span.start, span.stop)} | condition)
        if answer.meta["size"] != self._size:
            raise ChangedError.of(path)
        position = span.start
        for chunk in answer.stream(_CHUNK_BYTES):
            write(chunk, position)
            position += len(chunk)
        if position != span.stop:
            raise OSError(f"the answer for {path} broke off")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """The last block that was fetched is kept, so that small reads close together cost one request."""
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        self._position = stop
        if stop - start >= _READ_AHEAD_BYTES:
            return self._bytes_of(range(start, stop))
        if not self._block_start <= start < stop <= self._block_start + len(self._block):
            self._block = self._bytes_of(range(start, min(start + _READ_AHEAD_BYTES, self._size)))
            self._block_start = start
        return self._block[start - self._block_start : stop - self._block_start]

    def _bytes_of(self, span: range) -> bytes:
        buffer = io.BytesIO()

        def write(chunk: Any, position: int) -> None:
            buffer.seek(position - span.start)
            buffer.write(chunk)

        self.fetch(span, write)
        return buffer.getvalue()

    def readall(self) -> bytes:
        return self.read()


class Upload(io.RawIOBase):
    """A file that becomes an object when it is closed. A large one is sent as a multipart upload."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._written = 0
        self._start = bytearray()
        self._parts: Any = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._written += view.nbytes
        if self._parts is not None:
            send(self._path, lambda *_: self._parts.write(bytes(view)), attempts=1)
            return view.nbytes
        self._start += view
        if len(self._start) > _PART_BYTES:
            send(self._path, self._begin_parts)
            self._start = bytearray()
        return view.nbytes

    def _begin_parts(self, client: Any, key: str) -> None:
        import obstore

        self._parts = obstore.open_writer(client, key, buffer_size=_PART_BYTES, max_concurrency=1)
        self._parts.write(bytes(self._start))

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        if self._parts is None:
            objects.put(self._path, bytes(self._start))
        else:
            send(self._path, lambda *_: self._parts.close(), attempts=1)

    def __del__(self) -> None:
        """One that was never closed is abandoned, and must not appear."""
