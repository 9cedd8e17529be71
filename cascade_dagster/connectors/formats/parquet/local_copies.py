"""Fetches the parts of remote Parquet files that some splits need, so that they can be read as on a disk.

A copy is a temporary file without a name, and with holes for the bytes that were not fetched. So what is fetched ahead
takes no memory, and the system frees it when its last reader has gone.
"""

from __future__ import annotations

import os
import resource
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.concurrency import in_parallel
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.filesystem import FileInfo

_MAGIC = b"PAR1"
_MAX_GAP_BYTES = MIB // 2  # Fewer bytes than this arrive sooner than the answer to a further request.
_MAX_REQUEST_BYTES = 8 * MIB
_PADDING_BYTES = 100  # Early releases of parquet-mr left a page's header out of its column chunk's size.
_CONNECTIONS = 32
_OPEN_FILES_PER_COPY = 4  # Polars opens it again, the next is fetched meanwhile, and each has a connection.


class RemoteFile(NamedTuple):
    entry: FileInfo
    compressed_footer: bytes


def max_files_at_once() -> int:
    """Returns how many files a task may fetch together, if every core has such a task."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(2, min(_CONNECTIONS, limit // (2 * _OPEN_FILES_PER_COPY * (os.cpu_count() or 1))))


def fetch(wanted: Mapping[RemoteFile, Sequence[range]]) -> dict[RemoteFile, IO[bytes]]:
    """Returns a copy of each file, with its footer and these spans. All are of the version that was listed."""
    copies: dict[RemoteFile, IO[bytes]] = {}
    requests: list[Callable[[], None]] = []
    for file, spans in wanted.items():
        copies[file] = copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        footer = zlib.decompress(file.compressed_footer).removeprefix(_MAGIC)
        footer_start = file.entry.size - len(footer)
        _write(copy, _MAGIC, 0)
        _write(copy, footer, footer_start)
        download = filesystem.download(file.entry)
        requests += (partial(download.fetch, span, partial(_write, copy)) for span in merged(spans, footer_start))
    in_parallel(lambda request: request(), requests, _CONNECTIONS)
    return copies


def merged(spans: Iterable[range], end: int) -> list[range]:
    """Returns the spans to request: neighbours as one, and a long one in pieces. None goes past `end`."""
    joined: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        start, stop = max(span.start, 0), min(span.stop + _PADDING_BYTES, end)
        if joined and start - joined[-1].stop <= _MAX_GAP_BYTES:
            joined[-1] = range(joined[-1].start, max(stop, joined[-1].stop))
        else:
            joined.append(range(start, stop))
    return [span[offset:][:_MAX_REQUEST_BYTES] for span in joined for offset in range(0, len(span), _MAX_REQUEST_BYTES)]


def _write(copy: IO[bytes], data: Any, position: int) -> None:
    rest = memoryview(data)
    while rest:  # A disk that fills takes a part, and only the next call fails.
        written = os.pwrite(copy.fileno(), rest, position)
        rest, position = rest[written:], position + written
