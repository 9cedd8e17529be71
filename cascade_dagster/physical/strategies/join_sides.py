"""A join while it is being planned: its two sides, and the estimates that its strategies and filters share."""

from __future__ import annotations

from collections.abc import Sequence

from cascade_dagster.columns.frames import Size
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.kernels.columns import can_read
from cascade_dagster.logical.nodes import Join
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.join.joins import CoGroup, broadcast_bytes
from cascade_dagster.operators.join.matching import JoinSpec
from cascade_dagster.operators.join.searches import NearestRow, Overlaps, Search
from cascade_dagster.operators.meters import Role, Tag
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical.builder import Builder, SubPlan, total_size
from cascade_dagster.physical.strategies.broadcast_room import is_tiny, room_for_tiny_sides

SIDE_NAMES = ("left", "right")

_MAX_REBUILT_BYTES = 6 * SMALL  # Up to here, a hash table is cheap to make again in each process.

GUESS_SLACK = 4
"""A side whose size is only guessed is stored and measured even if it seems this many times too large to broadcast."""


class JoinSides:
    """Planning replaces the `sides` as it sizes, stores and filters them."""

    def __init__(self, builder: Builder, node: Join, sides: Sequence[SubPlan]) -> None:
        self.builder = builder
        self.node = node
        self.origin = node.origin
        self.sides = list(sides)
        self.is_auto = node.strategy == "auto"
        self.spec = JoinSpec(
            schemas=tuple(child.schema for child in node.inputs),
            keys=node.keys,
            output=node.schema,
            pairs=not node.only_filters,
            keeps_unmatched=node.keeps_unmatched,
            is_semi=node.how == "semi",
            nulls_equal=node.nulls_equal,
            where=node.where.expr if node.where else None,
            where_columns=node.where.reads if node.where else frozenset(),
            where_calls_python=node.observes_rows,
            search=_search(node),
            stops_early=builder.options.stops_early and any(side.calls_python for side in sides),
            uses_kernels=_suits_kernels(node) and builder.uses_kernels(total_size(sides).rows),
        )

    def tag(self, role: str) -> Tag:
        return self.builder.tag(self.origin, role)

    def note(self, chosen: str, reason: str, *, against_strategy: bool = False) -> None:
        self.builder.note(self.origin, chosen, reason, contradicts=self.node.strategy if against_strategy else None)

    def sample_sizes(self) -> None:
        self.sides = [self.builder.sized(self.origin, side) for side in self.sides]

    def store(self, side: int) -> SubPlan:
        self.sides[side] = self.builder.stored(self.origin, self.sides[side])
        return self.sides[side]

    def is_partitioned_on_key(self, side: int) -> bool:
        return self.builder.partitioned_on(self.origin, self.sides[side], self.node.keys[side]) is not None

    def is_grouped_in_memory(self, side: int) -> bool:
        """Returns whether the side is one task that groups its rows in memory, which the join can simply continue."""
        rows = self.sides[side]
        return rows.tasks == 1 and not rows.can_run_again and not rows.calls_python

    def output_size(self) -> Size:
        """A join with a key or a range is taken to follow a foreign key."""
        left, right = (side.size for side in self.sides)
        if self.node.only_filters:
            return left
        if self.node.nearest:
            rows = left.rows
        elif self.node.keys[0] or self.spec.search:
            rows = max(left.rows, right.rows)
        else:
            rows = left.rows * right.rows
        return Size(rows, rows * (left.width + right.width))

    def room_for_side_input(self, probe_side: int) -> float:
        """Returns the bytes that the probe side's tasks can spare, beside the side inputs that they have already."""
        budget = self.builder.budget
        reservations = self.sides[probe_side].operator.reservations(budget)
        return budget.shared_limit - sum(reservation.fixed for reservation in reservations)

    def is_worth_broadcasting(self, side: int, slack: float = 1) -> bool:
        """Each task builds its own hash table, which pays only for a side that is small, or much the smaller.

        With `slack`, the side may be that many times too large.
        """
        build, probe, slots = self.sides[side].size, self.sides[1 - side].size, self.builder.budget.slots
        is_much_smaller = build.rows * 2 * slots <= probe.rows * slack
        beats_a_shuffle = (
            build.working <= _MAX_REBUILT_BYTES * slack
            and build.rows * slots <= 2 * (build.rows + probe.rows) * slack
            and not (self.is_partitioned_on_key(1 - side) or self.builder.partitions)
        )
        pays = not self.is_auto or build.working <= SMALL * slack or not self.node.keys[0]
        # A search among sorted rows misses the caches several times, unless they are one partition's.
        pays |= (is_much_smaller or beats_a_shuffle) and not self.node.nearest
        room = self.room_for_side_input(1 - side)
        if is_tiny(build, self.builder.budget):
            room += room_for_tiny_sides(self.builder.budget)
        return pays and broadcast_bytes(build) <= room * slack

    @property
    def _may_choose_build_side(self) -> bool:
        return "side_choice" not in self.builder.disabled and not self.node.nearest

    def co_group_build_side(self, sizes: Sequence[Size]) -> int:
        return 0 if self._may_choose_build_side and sizes[0].working < sizes[1].working else 1

    def co_group(self, inputs: tuple[Operator, ...], sizes: Sequence[Size]) -> CoGroup:
        build_side = self.co_group_build_side(sizes)
        return CoGroup(
            tag=self._co_group_tag,
            schema=self.node.schema,
            inputs=inputs,
            spec=self.spec,
            build_side=build_side,
            chooses_side=self._may_choose_build_side,
            expected=sizes[build_side].working,
        )

    @cached_property
    def _co_group_tag(self) -> Tag:
        return self.tag(Role.CO_GROUP)


def _suits_kernels(node: Join) -> bool:
    left, right = ([child.schema[key] for key in keys] for child, keys in zip(node.inputs, node.keys, strict=True))
    return bool(left) and left == right and all(map(can_read, left))


def _search(node: Join) -> Search | None:
    if node.nearest:
        return NearestRow.of(node.keys, node.nearest)
    if node.observes_rows and not node.needs_bounds:  # A function in the condition must see every pair.
        return None
    ends = node.bounds(node.inputs[0].schema, node.inputs[1].schema)
    return Overlaps(node.keys, node.nulls_equal, ends) if ends else None
