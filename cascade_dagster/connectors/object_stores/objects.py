"""Lists, reads, writes and removes whole objects."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from cascade_dagster.common.concurrency import in_parallel
from cascade_dagster.connectors.object_stores import clients
from cascade_dagster.connectors.object_stores.requests import ChangedError, DeniedError, bucket_and_key, send


class Object(NamedTuple):
    """Its time is in whole seconds, since a listing's times are finer than an object's own."""

    size: int
    seconds: int
    tag: str

    @classmethod
    def of(cls, path: str, record: Any) -> Object:
        """Azure quotes a tag in some answers and not in others."""
        tag = record["e_tag"] or ""
        seconds = int(record["last_modified"].timestamp())
        return cls(record["size"], seconds, tag if path.startswith(clients.S3) else tag.strip('"'))


def head(path: str) -> Object | None:
    """A refusal gives None too, since this answer has no room for its cause."""
    with suppress(FileNotFoundError, DeniedError):
        return Object.of(path, send(path, lambda client, key: client.head(key)))
    return None


def has_objects_below(folder: str) -> bool:
    return bool(send(folder, lambda client, key: next(iter(client.list(key or None, chunk_size=1)), None)))


def listing(folder: str, *, deep: bool) -> list[tuple[str, Object | None]]:
    """Returns each path in the folder with its object. Unless it is `deep`, folders come too, with None."""
    bucket = bucket_and_key(folder)[0]

    def request(client: Any, key: str) -> tuple[dict[str, Object], list[str]]:
        if deep:
            listed = {"objects": chain.from_iterable(client.list(key or None, chunk_size=1000))}
        else:
            listed = client.list_with_delimiter(key or None)
        objects = {f"{bucket}/{record['path']}": Object.of(bucket, record) for record in listed["objects"]}
        return objects, [f"{bucket}/{name}" for name in listed.get("common_prefixes", ())]

    objects, folders = send(folder, request)
    markers = _folder_markers(folder, objects)
    files = [(path, stored) for path, stored in objects.items() if path not in markers]
    return [*files, *((path, None) for path in folders)]


def _folder_markers(folder: str, objects: dict[str, Object]) -> set[str]:
    """Consoles mark a folder with an empty object. obstore drops its final slash, so that it looks like a file."""
    empty = {path for path, stored in objects.items() if not stored.size}
    parents = {folder, *(path.rpartition("/")[0] for path in objects)} if empty else set()
    names = {path: path.rpartition("/")[2] for path in empty - parents}
    # Flags such as `_SUCCESS` and `a.done` may be in every folder, and are not worth a request each.
    doubtful = [path for path, name in names.items() if "=" in name or not ("." in name or name.startswith("_"))]
    absent = (path for path, stored in zip(doubtful, in_parallel(head, doubtful), strict=True) if stored is None)
    return (empty & parents).union(absent)


def get(path: str) -> tuple[bytes, str]:
    """Returns the bytes, and a tag for `put_if_unchanged`."""

    def request(client: Any, key: str) -> tuple[bytes, str]:
        answer = client.get(key)
        record = answer.meta
        return bytes(answer.bytes()), _version_tag(record)

    return send(path, request)


def _version_tag(record: Any) -> str:
    """Google tells that an object is unchanged by its generation, and the others by its ETag."""
    return f"{record['e_tag']} {record['version'] or ''}"


def read_range(path: str, start: int, length: int) -> bytes:
    if not length:
        return b""
    return bytes(send(path, lambda client, key: client.get_range(key, start=start, length=length)))


def put(path: str, data: bytes) -> None:
    send(path, lambda client, key: client.put(key, data, use_multipart=False))


def put_if_unchanged(path: str, data: bytes, tag: str | None) -> str | None:
    """Writes the object only if it still has this tag, or still does not exist. Returns its new tag if so.

    A put that was repeated may be refused although its first try arrived, so after None, read the object to learn who
    won.
    """
    e_tag, _, version = (tag or "").partition(" ")
    mode = {"e_tag": e_tag} | ({"version": version} if version else {}) if tag else "create"
    with suppress(ChangedError, FileNotFoundError):
        return _version_tag(send(path, lambda client, key: client.put(key, data, mode=mode, use_multipart=False)))
    return None


def remove(*paths: str) -> None:
    """Removes objects, which are all of one bucket."""
    try:
        send(paths[0], partial(_delete, paths))
    except FileNotFoundError:  # Outside S3, a request for many stops at the first that is gone already.
        in_parallel(remove, paths if len(paths) > 1 else ())


def _delete(paths: Sequence[str], client: Any, _: str) -> None:
    client.delete([bucket_and_key(path)[1] for path in paths])
