"""Compares each partition's last materialization with its sources as they are now."""

from __future__ import annotations

import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from enum import Flag

import dagster as dg

from cascade_dagster.orchestration import provenance, watched
from cascade_dagster.orchestration.sensors.flow_state import FlowState
from cascade_dagster.orchestration.sensors.records import recorded
from cascade_dagster.user_code.digests import digest

_BUCKETS = 16
_READING_SECONDS = 15  # of the 60 that Dagster gives a tick

Verdicts = dict[int, tuple[str, str]]
"""For each bucket of partitions: a digest of all that was compared, and the `Change` of each partition as a digit."""


class Change(Flag):
    """What differs from that which a partition was made from."""

    NONE = 0
    FILES = 1
    """The files at a path that belongs to the partition."""
    INPUTS = 2
    """Its partitions of other assets, or of the flow's own outputs."""
    SHARED = 4
    """A file or an asset that all partitions read."""


def find_changes(state: FlowState, verdicts: Verdicts) -> dict[str, Change] | None:
    """Returns the change of each partition that has been made, or None if a later tick must go on reading.

    Reading every materialization in every tick would be too slow, and a note on each would make the cursor grow with
    the days. So `verdicts` is updated in place, and only the buckets in which something differs are read again.
    """
    buckets: dict[int, list[str]] = defaultdict(list)
    for partition in filter(state.is_made, state.partitions):
        buckets[zlib.crc32(partition.encode()) % _BUCKETS].append(partition)
    changes: dict[str, Change] = {}
    deadline = time.monotonic() + _READING_SECONDS
    for bucket, partitions in buckets.items():
        compared = digest(*(_all_that_is_compared(state, partition) for partition in partitions))[:10]
        if bucket not in verdicts or verdicts[bucket][0] != compared:
            if time.monotonic() > deadline:
                return None
            digits = "".join(str(change.value) for change in _read_changes(state, partitions))
            verdicts[bucket] = (compared, digits.rstrip("0"))
        digits = verdicts[bucket][1].ljust(len(partitions), "0")
        changes.update(zip(partitions, (Change(int(digit)) for digit in digits), strict=True))
    return changes


def _all_that_is_compared(state: FlowState, partition: str) -> str:
    events = [history.event_ids[partition] for history in state.outputs.values()]
    inputs = [state.input_fingerprints(output, partition) for output in state.outputs]
    return f"{partition} {events} {state.files_fingerprint(partition)} {inputs}"


def _read_changes(state: FlowState, partitions: Sequence[str]) -> list[Change]:
    changes = dict.fromkeys(partitions, Change.NONE)
    for output, history in state.outputs.items():
        for partition, record in history.materializations(partitions):
            changes[partition] |= _changed_files(state, output, partition, record)
            changes[partition] |= _changed_inputs(state, output, partition, record)
    return list(changes.values())


def _changed_files(state: FlowState, output: str, partition: str, record: dg.EventLogRecord) -> Change:
    """A path that has no files now is no change, since nothing could be made from it, unless it may be missing."""
    fingerprints, change = recorded(record, watched.SOURCES), Change.NONE
    for template, present in state.files[partition].items():
        # A file that was read only by way of a stored output shows in the data version of that output.
        was_source = template in fingerprints or template in state.direct_templates[output]
        is_readable = present.files or template in state.optional_templates
        if was_source and is_readable and not present.was_read(fingerprints.get(template), record.timestamp):
            change |= Change.FILES if template in state.partitioned_templates else Change.SHARED
    return change


def _changed_inputs(state: FlowState, output: str, partition: str, record: dg.EventLogRecord) -> Change:
    fingerprints, change = recorded(record, provenance.INPUTS), Change.NONE
    for key, fingerprint in state.input_fingerprints(output, partition).items():
        if key.to_user_string() in fingerprints:
            has_changed = fingerprints[key.to_user_string()] != fingerprint
        else:  # as for a materialization that a person has reported
            read = state.inputs(output, partition)[key]
            has_changed = any(state.histories[key].has_changed_since(name, record.storage_id) for name in read)
        if has_changed:
            change |= Change.INPUTS if key in state.partitioned_assets else Change.SHARED
    return change
