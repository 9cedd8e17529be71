"""The write policy: what a commit replaces, or that it must fail.

`decide` is a pure function. Files, lakes and databases each gather its facts and apply its decision, and hold no rules
of their own on modes, partitions or retries. docs/storage.md states the rules for users.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.manifests import Writer

UNKNOWN_SINK = "?"
"""Stands for a sink whose name the table has not kept."""


@dataclass(frozen=True)
class OtherSinks:
    """What the user has stated of the other names under which a table's partitions are appended to."""

    formerly: tuple[str, ...] = ()
    beside: tuple[str, ...] = ()


@dataclass(frozen=True)
class VersionRead:
    """The version of the written table that the run has read. Only its own kind of table interprets `version`."""

    version: str
    hides_earlier_attempts: bool = True
    """Whether a retry gets the rows from before its first attempt. A database cannot give those."""
    feeds_other_outputs: bool = False


@dataclass(frozen=True, kw_only=True)
class NewWrite:
    """`sink` is "flow/output", and `logic` a digest of the pipes behind it. `rows` is None until the tasks have run."""

    table: str
    mode: str
    partition_key: str | None
    writer: Writer
    sink: str
    logic: str = ""
    other_sinks: OtherSinks = OtherSinks()
    rows: int | None = None
    merged_version: str | None = None
    """The version whose files a merge has rewritten. A database, which merges within its commit, has none."""

    @property
    def own_names(self) -> tuple[str, ...]:
        return self.sink, *self.other_sinks.formerly


@dataclass(frozen=True, kw_only=True, eq=False)
class EarlierWrite:
    """A write whose rows the table may still hold. The defaults describe rows that nothing is known of."""

    writer: Writer = field(default_factory=Writer)
    sink: str = UNKNOWN_SINK
    logic: str = ""
    partition_key: str | None = None
    rows: int | None = None
    count_shared_rows: Callable[[], int] = lambda: 0
    """How many of its rows are known to be among the new ones. It may read both, so it is asked only in rare cases."""
    is_separable: bool = True
    """Whether its rows can be removed without touching any others."""
    is_in_doubt: bool = False
    """Whether its commit was cut short, so that it may not have happened."""


def rewritten_attempt(writer: Writer) -> EarlierWrite:
    """Stands for an earlier attempt's append whose rows have since been rewritten, or removed, along with others."""
    return EarlierWrite(writer=msgspec.structs.replace(writer, attempt=""), is_separable=False)


class Scope(Enum):
    """Which stored rows a commit removes."""

    TABLE = auto()
    PARTITION = auto()
    FOLDERS = auto()
    """Those in the `partition_by` folders that the new rows fall in, within the partition if there is one."""
    KEYS = auto()
    """Those with the key of a new row."""
    WRITES = auto()
    """Those of the writes that the decision lists, which may be none."""


@dataclass(frozen=True)
class Decision:
    scope: Scope
    replaced: tuple[EarlierWrite, ...] = ()
    """The earlier writes that go whole."""
    stored_by: EarlierWrite | None = None
    """An earlier write that has just the new rows, and stays in their place. The commit then adds none."""


def decide(
    new: NewWrite, earlier: Sequence[EarlierWrite], read: VersionRead | None = None, current: Collection[str] = ()
) -> Decision:
    """Raises if the write must not be committed.

    `earlier` is in the order of the commits. `current` has the names of the table's present version.
    """
    for version in (read and read.version, new.merged_version):
        if version is not None and version not in current:
            raise CascadeError(
                f"another writer changed {new.table} after this run had read it, so nothing is written; run again"
            )
    in_partition = [write for write in earlier if new.partition_key in (None, write.partition_key)]
    attempts = [write for write in in_partition if new.writer.repeats(write.writer)]
    if any(write.is_in_doubt for write in attempts):
        raise CascadeError(
            f"an earlier attempt of this run was cut short while it committed to {new.table}, and may have changed it; "
            "look at the table, and start a new run for what is lacking"
        )
    if attempts and read and not read.hides_earlier_attempts:
        _check_not_applied_twice(new, attempts, read)
    match new.mode:
        case "keep" if len(attempts) < len(in_partition):
            raise CascadeError(f"{new.table} is already written, and mode='keep' leaves it; remove it to write anew")
        case "replace" | "keep":
            return Decision(Scope.TABLE if new.partition_key is None else Scope.PARTITION, tuple(in_partition))
        case "replace_partitions":
            return Decision(Scope.FOLDERS)
        case "merge":
            return Decision(Scope.KEYS)
        case "append":
            return _append(new, in_partition, read)
    raise CascadeError(f"there is no mode {new.mode!r}")


def _check_not_applied_twice(new: NewWrite, attempts: Sequence[EarlierWrite], read: VersionRead) -> None:
    """The flow has read what its earlier attempt wrote. That is harmless only if it comes to the same result."""
    changes_nothing = new.rows == 0 and new.mode in ("append", "merge")
    is_same_result = new.rows is None or changes_nothing or any(_has_same_rows(new, write) for write in attempts)
    if read.feeds_other_outputs or not is_same_result:
        effect = "give the flow's other outputs other rows" if read.feeds_other_outputs else "change it twice"
        raise CascadeError(
            f"an earlier attempt of this run has committed to {new.table}, which the flow also reads, so this could "
            f"{effect}; to apply the flow to the rows as they are now, start a new run"
        )


def _append(new: NewWrite, earlier: Sequence[EarlierWrite], read: VersionRead | None) -> Decision:
    """An append replaces what its earlier attempts appended and, under a partition key, what its earlier runs did."""

    def is_own(write: EarlierWrite) -> bool:
        is_same_sink = new.partition_key is not None and write.sink in new.own_names
        return is_same_sink or new.writer.repeats(write.writer)

    own_writes = [write for write in earlier if is_own(write)]
    if new.partition_key is not None and not own_writes:
        for write in earlier:
            _check_is_second_writer(new, write)

    # An op may run one flow several times, and each of those appends counts.
    repeated = [write for write in own_writes if write.writer != new.writer]
    empty = [write for write in repeated if write.rows == 0]
    replaced = [write for write in repeated if write.rows != 0]
    if new.rows is None or not replaced:
        return Decision(Scope.WRITES, tuple(repeated))

    is_retried_op = bool(new.writer.caller) and any(new.writer.repeats(write.writer) for write in replaced)
    has_read_them = read is not None and not (
        read.hides_earlier_attempts and all(new.writer.repeats(write.writer) for write in replaced)
    )
    # A flow or an op that appends only what the table lacks leaves out the earlier rows, which must then stay.
    if new.rows == 0 and (is_retried_op or has_read_them):
        return Decision(Scope.WRITES, tuple(empty))
    if not all(write.is_separable for write in replaced):
        return Decision(Scope.WRITES, stored_by=_write_with_same_rows(new, replaced))
    if has_read_them or (is_retried_op and read is None):
        replaced = _writes_within_new_rows(new, replaced)
    if new.partition_key is None:
        _check_not_overtaken(new, replaced, earlier)
    return Decision(Scope.WRITES, (*empty, *replaced))


def _check_is_second_writer(new: NewWrite, write: EarlierWrite) -> None:
    """A sink that was renamed would append the partition again. Only one with nothing in common is taken for new."""
    if write.rows == 0 or write.sink in new.other_sinks.beside:
        return
    (flow, output), (other_flow, other_output) = _flow_and_output(new.sink), _flow_and_output(write.sink)
    may_be_renamed = (
        flow == other_flow
        or output == other_output
        or (bool(write.logic) and write.logic == new.logic)
        or (bool(new.rows) and write.count_shared_rows() > 0)
    )
    if write.sink == UNKNOWN_SINK:
        raise CascadeError(
            f"{new.table} has rows for the partition {new.partition_key}, and no record of who wrote them. Such a sink "
            f"goes by the name {UNKNOWN_SINK!r}: pass that as formerly= to replace its rows, or as beside= to keep them"
        )
    if may_be_renamed:
        raise CascadeError(
            f"{new.table} has rows for the partition {new.partition_key} from the sink {write.sink!r}, and this one is "
            f"{new.sink!r}. If that is its former name, pass formerly={write.sink!r} to replace those rows; if both "
            f"append to the table, pass beside={write.sink!r} to keep them"
        )


def _flow_and_output(sink: str) -> tuple[str, str]:
    """Returns the two names without what Dagster adds: the calling op, and the output's key prefix."""
    parts = sink.split("/")
    return parts[0].rpartition(" ")[2], parts[-1]


def _has_same_rows(new: NewWrite, write: EarlierWrite) -> bool:
    return write.rows == new.rows and write.count_shared_rows() == new.rows


def _write_with_same_rows(new: NewWrite, writes: Sequence[EarlierWrite]) -> EarlierWrite:
    for write in writes:
        if _has_same_rows(new, write):
            return write
    raise CascadeError(
        f"this repeats an append that was committed to {new.table}, whose rows cannot be told from the rest or have "
        "since been rewritten, so they cannot be replaced and nothing is written; "
        + ("start a new run" if new.partition_key is None else "give the table a column for the partition")
        + ", or use mode='merge'"
    )


def _writes_within_new_rows(new: NewWrite, writes: Sequence[EarlierWrite]) -> list[EarlierWrite]:
    """Returns the writes that can be replaced without losing a row."""
    within = [write for write in writes if write.count_shared_rows() == write.rows]
    if not within:
        raise CascadeError(
            f"this repeats an append that was committed to {new.table}, and lacks some of its rows. They may have been "
            "left out because they are stored, so nothing is written; "
            + ("start a new run" if new.partition_key is None else "use mode='replace'")
            + ", or use mode='merge'"
        )
    return within


def _check_not_overtaken(new: NewWrite, replaced: Sequence[EarlierWrite], earlier: Sequence[EarlierWrite]) -> None:
    """Once a later run has appended, the sources may hold its rows, and no longer those that would be replaced."""
    later = earlier[earlier.index(replaced[-1]) + 1 :]
    is_overtaken = any(write.sink == new.sink and write.writer.run != new.writer.run for write in later)
    if is_overtaken and not any(_has_same_rows(new, write) for write in replaced):
        raise CascadeError(
            f"this repeats a run that appended other rows to {new.table}, and a later run has appended since; "
            "to add these rows too, start a new run"
        )
