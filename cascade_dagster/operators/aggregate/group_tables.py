"""Groups that are held in the compiled hash table while their rows stream past."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size, typical_width
from cascade_dagster.columns.keys import Keys
from cascade_dagster.connectors.formats.parquet.text_codes import TextCodes
from cascade_dagster.kernels import hash_table, lanes
from cascade_dagster.kernels.columns import Lane, can_read, sort_lane
from cascade_dagster.kernels.key_table import MAX_TABLE_BYTES, KeyTable
from cascade_dagster.logical.aggregations.base import Contest
from cascade_dagster.operators.aggregate.totals import Totals
from cascade_dagster.operators.spill import unpinned

_COUNT_ROWS = Lane(0, operation=hash_table.COUNT_ROWS)
_MAX_CONTEST_ROWS = 32
_MIN_ROWS_TO_ELIMINATE = 1 << 20
_CONTENDERS_PER_WINNER = 4
_CONTENDER_COPIES = 2  # Polars sorts and groups them in the end.
_SHARE_FOR_SLOTS = 0.85

ToStates = Callable[[pl.DataFrame], pl.DataFrame]


class Room(NamedTuple):
    """How many groups a table starts with room for, and how many its share of the memory allows."""

    expected_groups: float = 0
    max_groups: float = math.inf


@dataclass(frozen=True)
class TableLayout(ABC):
    """How a reducer's work is done in a table. `keys` maps each key of its states to the input's column."""

    keys: Mapping[str, str]
    key_types: tuple[pl.DataType, ...]

    @abstractmethod
    def key_table(self, room: Room) -> KeyTable:
        """Returns an empty table, whose first state is the count of each group's rows."""

    @abstractmethod
    def start(self, room: Room, to_states: ToStates) -> GroupTable:
        """`to_states` is the reducer's own way from some of the input to its states."""

    @property
    def group_bytes(self) -> float:
        """What one group takes, apart from long text."""
        return self.key_table(Room()).group_bytes


class GroupTable(ABC):
    """The groups of some input."""

    def __init__(self, layout: TableLayout, room: Room) -> None:
        self._keys = layout.keys
        self._table = layout.key_table(room)

    def _key_columns(self, rows: pl.DataFrame) -> list[pl.Series]:
        return [rows.get_column(column) for column in self._keys.values()]

    @abstractmethod
    def add(self, rows: pl.DataFrame) -> int:
        """Returns how many of the rows it took, which is fewer than all only if it is full."""

    def fits(self, limit: float) -> bool:
        return self._table.bytes <= min(limit, MAX_TABLE_BYTES)

    @abstractmethod
    def states(self, batch_bytes: int) -> Batches:
        """Yields the states. All of a group's are in one batch."""

    @property
    def row_counts(self) -> np.ndarray:
        """Each group's count of rows, in no order, among some zeros."""
        return self._table.state_column(0)

    def keys_where(self, flags: np.ndarray) -> pl.DataFrame:
        """Returns the keys at the flagged places of `row_counts`."""
        keys, _ = self._table.contents(self._table.groups_where(flags))
        return self._named(keys)

    def _named(self, keys: Sequence[pl.Series]) -> pl.DataFrame:
        return pl.DataFrame(dict(zip(self._keys, keys, strict=True)))

    def __len__(self) -> int:
        return len(self._table)


def filled_tables(
    layout: TableLayout, batches: Batches, limit: float, expected_groups: float, to_states: ToStates
) -> Iterator[tuple[GroupTable, bool]]:
    """Yields a table each time that the batches fill one, and whether it is the last."""
    room = Room(expected_groups, _SHARE_FOR_SLOTS * min(limit, MAX_TABLE_BYTES) / layout.group_bytes)
    table = layout.start(room, to_states)
    for rows in batches:
        is_full = False
        while rows.height:
            if is_full or not table.fits(limit):
                yield table, False
                del table
                table = layout.start(room, to_states)
            rows, is_full = rows.slice(table.add(rows)), True
    yield table, True


@dataclass(frozen=True)
class TotalsLayout(TableLayout):
    """For states that are made of counts, sums, extremes and moments."""

    totals: Totals
    text_codes: Mapping[str, TextCodes] = field(default_factory=dict)
    """The input has codes in place of these columns."""

    @classmethod
    def of(cls, keys: Mapping[str, str], states: Sequence[pl.Expr], schema: Schema) -> TotalsLayout | None:
        """Returns None unless the table can hold the keys, and compute all these aggregations."""
        key_types = tuple(schema[column] for column in keys.values())
        totals = Totals.of(states, schema, len(keys)) if keys and all(map(can_read, key_types)) else None
        return cls(keys, key_types, totals) if totals else None

    def key_table(self, room: Room) -> KeyTable:
        return KeyTable(self.key_types, [_COUNT_ROWS, *self.totals.lanes], self.totals.blank_states, *room)

    def start(self, room: Room, to_states: ToStates) -> GroupTable:
        return _TotalsTable(self, room)


class _TotalsTable(GroupTable):
    def __init__(self, layout: TotalsLayout, room: Room) -> None:
        super().__init__(layout, room)
        self._totals, self._text_codes = layout.totals, layout.text_codes

    def add(self, rows: pl.DataFrame) -> int:
        """Codes are turned back into texts only once a row has codes that are new to the table."""
        stand_ins, operands = self._key_columns(rows), self._totals.operands_of(rows)
        known = self._table.update(stand_ins, operands) if self._text_codes else 0
        if known == rows.height:
            return known
        stand_ins, operands = (
            [column.slice(known) for column in stand_ins],
            [column.slice(known) for column in operands],
        )
        keys = [self._text_codes[key.name].texts_of(key) if key.name in self._text_codes else key for key in stand_ins]
        return known + len(self._table.insert([*keys, *operands], stand_ins, in_any_order=True).numbers)

    def states(self, batch_bytes: int) -> Batches:
        for groups in _runs(len(self._table), 2 * batch_bytes * len(self._table) / max(self._table.bytes, 1)):
            keys, words = self._table.contents(groups)
            yield self._named(keys).hstack(self._totals.states_of(words))


def _runs(count: int, max_length: float) -> Iterator[slice]:
    step = max(1, math.ceil(count / max(1, math.ceil(count / max(max_length, 1)))))
    return (slice(start, start + step) for start in range(0, count, step))


@dataclass(frozen=True)
class ContestLayout(TableLayout):
    """For states that depend only on each group's first few rows, in some order or in any.

    The table drops the rows that are already beaten, which leaves the reducer few more than the winners.
    """

    ranked_column: str | None
    lane: Lane | None
    row_bytes: float
    states_are_rows: bool

    @classmethod
    def of(cls, keys: Keys, contest: Contest | None, schema: Schema, *, states_are_rows: bool) -> ContestLayout | None:
        """Without a `contest`, any one row wins. Returns None unless the table can hold the keys and rank the rows."""
        key_types, column, lane = tuple(schema[key] for key in keys), None, None
        if not (keys and all(map(can_read, key_types))):
            return None
        if contest:
            rising, column = contest.order.reversed(), contest.order.column  # The table keeps the greatest words.
            lane = sort_lane(len(keys), schema[column], descending=rising.descending, nulls_last=rising.nulls_last)
            if lane is None or contest.rows > _MAX_CONTEST_ROWS:
                return None
            lane = replace(lane, operation=hash_table.CONTEND, word=1, word_count=contest.rows)
        return cls(dict(zip(keys, keys, strict=True)), key_types, column, lane, typical_width(schema), states_are_rows)

    @property
    def winners(self) -> int:
        return self.lane.word_count if self.lane else 1

    @property
    def group_bytes(self) -> float:
        return super().group_bytes + self.winners * self.row_bytes * _CONTENDER_COPIES

    def key_table(self, room: Room) -> KeyTable:
        if self.lane is None:
            return KeyTable(self.key_types, [_COUNT_ROWS], [0], *room)
        blank_states = [0, *[lanes.MIN_WORD] * self.winners]
        return KeyTable(self.key_types, [_COUNT_ROWS, self.lane], blank_states, *room)

    def start(self, room: Room, to_states: ToStates) -> GroupTable:
        return _ContestTable(self, room, to_states)


@dataclass
class _Contenders:
    """Rows that may win, with the group of each and their bytes."""

    rows: pl.DataFrame
    groups: np.ndarray
    bytes: float

    @classmethod
    def marked(cls, rows: pl.DataFrame, groups: np.ndarray, marks: np.ndarray) -> _Contenders:
        if not marks.all():
            rows, groups = rows.filter(marks), groups[marks]
        size = Size.of(rows)
        return cls(unpinned(rows, size), groups, size.bytes + groups.nbytes)


class _ContestTable(GroupTable):
    def __init__(self, layout: ContestLayout, room: Room, to_states: ToStates) -> None:
        super().__init__(layout, room)
        self._layout = layout
        self._to_states = to_states
        self._held: list[_Contenders] = []
        self._held_rows = self._rows_after_elimination = 0

    def _columns(self, rows: pl.DataFrame) -> list[pl.Series]:
        ranked = self._layout.ranked_column
        return self._key_columns(rows) if ranked is None else [*self._key_columns(rows), rows.get_column(ranked)]

    def add(self, rows: pl.DataFrame) -> int:
        groups, marks = self._table.insert(self._columns(rows), self._key_columns(rows), in_any_order=True)
        self._held.append(_Contenders.marked(rows.head(len(groups)), groups, marks))
        self._held_rows += self._held[-1].rows.height
        at_least = max(self._rows_after_elimination, len(self._table) * self._layout.winners)
        if self._held_rows > max(_CONTENDERS_PER_WINNER * at_least, _MIN_ROWS_TO_ELIMINATE):
            self._eliminate()
        return len(groups)

    def _eliminate(self) -> None:
        """Drops the rows that later ones have beaten."""
        if self._layout.lane is None or self._held_rows in (self._rows_after_elimination, len(self._table)):
            return
        for position, held in enumerate(self._held):
            self._held[position] = _Contenders.marked(held.rows, *self._table.look_up(self._columns(held.rows)))
        self._held = [held for held in self._held if held.rows.height]
        self._held_rows = self._rows_after_elimination = sum(held.rows.height for held in self._held)

    def fits(self, limit: float) -> bool:
        """If dropping the beaten rows frees too little, it would soon have to be done again."""
        if self._has_room(limit):
            return True
        self._eliminate()
        return self._has_room(0.8 * limit)

    def _has_room(self, limit: float) -> bool:
        return super().fits(limit - _CONTENDER_COPIES * sum(held.bytes for held in self._held))

    def states(self, batch_bytes: int) -> Batches:
        self._eliminate()
        all_held, undecided = self._held[::-1], []
        self._held = []
        if not self._layout.states_are_rows:
            undecided = [held.rows for held in all_held]
        elif all_held:
            is_tied = np.bincount(np.concatenate([held.groups for held in all_held])) > 1
            while all_held:
                held = all_held.pop()
                are_tied = is_tied[held.groups]
                if are_tied.any():
                    undecided.append(held.rows.filter(are_tied))
                    held.rows = held.rows.filter(~are_tied)
                yield held.rows
        if undecided:
            yield self._to_states(pl.concat(undecided, rechunk=False))
