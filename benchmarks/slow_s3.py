"""A mock of S3 on loopback, in a process of its own, behind a relay that holds each request for 20 ms."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import boto3

BUCKET = "bench"
LARGE_OBJECTS = "large"
"""The folder for large objects that never change. The mock would copy all of one for each range that is asked for."""

_DELAY_SECONDS = 0.02
_COUNTS = "/-/counts"


class _Relay:
    """Counts requests, and the longest chain of them in which each arrived after the one before was answered."""

    def __init__(self, mock: Any) -> None:
        self._mock = mock
        self._lock = threading.Lock()
        self._requests = self._chain = 0
        self._large_objects: dict[str, Any] = {}

    def __call__(self, environment: dict[str, Any], start: Any) -> Any:
        from werkzeug import Request, Response

        request = Request(environment)
        if request.path == _COUNTS:
            counts, self._requests, self._chain = [self._requests, self._chain], 0, 0
            return Response(json.dumps(counts))(environment, start)
        place_in_chain = self._chain + 1
        time.sleep(_DELAY_SECONDS)
        with self._lock:  # Otherwise the mock's conditional puts would not be atomic.
            if request.range and request.path.startswith(f"/{BUCKET}/{LARGE_OBJECTS}/"):
                response = self._range_of_large_object(request)
            else:
                response = Response.from_app(self._mock, environment, buffered=True)
            self._requests += 1
            self._chain = max(self._chain, place_in_chain)
        return response(environment, start)

    def _range_of_large_object(self, request: Any) -> Any:
        from werkzeug import Response

        if request.path not in self._large_objects:
            environment = {name: value for name, value in request.environ.items() if name != "HTTP_RANGE"}
            whole = Response.from_app(self._mock, environment, buffered=True)
            self._large_objects[request.path] = (
                whole.get_data(),
                {key: whole.headers[key] for key in ("ETag", "Last-Modified")},
            )
        data, headers = self._large_objects[request.path]
        first, stop = max(request.range.ranges[0][0], -len(data)) % len(data), request.range.ranges[0][1] or len(data)
        part = data[first:stop]
        return Response(part, 206, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})


@contextmanager
def running() -> Iterator[Any]:
    """Yields a client of the server, and points the AWS variables of this process and its children at it."""
    command = [sys.executable, "-m", "benchmarks.slow_s3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]) as server:
        try:
            assert server.stdout is not None
            environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}",
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_ALLOW_HTTP": "true",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            with patch.dict(os.environ, environment, clear=True):
                client = boto3.Session().client("s3")
                client.create_bucket(Bucket=BUCKET)
                yield client
        finally:
            server.terminate()


def take_counts() -> tuple[int, int]:
    """Returns the requests since the last call, and the most of them in a row."""
    with urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + _COUNTS) as answer:
        requests, chain = json.load(answer)
    return requests, chain


if __name__ == "__main__":
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    relay = make_server("127.0.0.1", 0, _Relay(DomainDispatcherApplication(create_backend_app)), threaded=True)
    print(relay.port, flush=True)
    relay.serve_forever()
