"""Chooses how to join: by broadcasting a small side to every task, or by bringing equal keys together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from cascade_dagster.logical.nodes import Join
from cascade_dagster.operators.aggregate.reducers import KeepOne
from cascade_dagster.operators.aggregate.reducing import Combine
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.join.joins import HashJoin, broadcast_bytes
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.rowwise import Compute, Filter
from cascade_dagster.physical.builder import Builder, SubPlan
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.strategies import runtime_filters
from cascade_dagster.physical.strategies.broadcast_room import is_tiny
from cascade_dagster.physical.strategies.join_sides import GUESS_SLACK, SIDE_NAMES, JoinSides

_ESTIMATE_SLACK = 1.25  # A sampled side may turn out a little smaller, once it is stored.
_MIN_ROWS_PER_TESTED_ROW = 4
_MIN_SHARE_OF_KEYS_MATCHED = 0.8
_MIN_NULL_KEY_SHARE = 0.05
_MIN_NULL_KEY_ROWS = 1000


def plan_join(builder: Builder, node: Join, left: SubPlan, right: SubPlan, later_bytes: float = 0) -> SubPlan:
    """`later_bytes` is the room for broadcast sides that the next joins of these rows could use."""
    join = JoinSides(builder, node, [left, right])
    if join.spec.search and (node.nearest or not node.keys[0]):
        kind = "as-of join" if node.nearest else "range join"
        join.note(kind, "one side is sorted, and searched for each row of the other")
    if _needs_only_keys(node) and not right.is_stored and not join.is_partitioned_on_key(1):
        distinct_keys = Combine(
            tag=join.tag("distinct keys"),
            schema=right.schema,
            reducer=KeepOne(node.keys[1]),
            most_bytes=2 * builder.budget.batch_bytes,
        )
        join.sides[1] = right.then(distinct_keys, size=right.size)

    may_broadcast = ("key_sets" if node.only_filters else "hash_join") not in builder.disabled
    if node.strategy == "hash" or (join.is_auto and may_broadcast):
        build_side = _side_to_broadcast(join)
        if build_side is not None and not _leaves_room_to_later_joins(join, build_side, later_bytes):
            return _broadcast_join(join, build_side)

    if node.strategy == "bloom" or (join.is_auto and "bloom" not in builder.disabled):
        runtime_filters.before_shuffle(join)
    null_key_branches = list(filter(None, (_split_off_null_keys(join, side) for side in (0, 1))))
    joined = _co_grouped(join)
    if not null_key_branches:
        return joined
    return replace(builder.union(node.origin, [joined, *null_key_branches]), size=joined.size)


def _needs_only_keys(node: Join) -> bool:
    """Returns whether the join asks nothing of its right side but which keys it has."""
    return node.only_filters and node.where is None


def _side_to_broadcast(join: JoinSides) -> int | None:
    """Returns the side that should be broadcast, if any, and has stored it by then."""
    # Every task would report the unmatched rows of a broadcast side, so a side whose matches count is never one.
    candidates = [side for side in (1, 0) if not join.spec.tracks_matches(side)]
    if join.is_auto:
        if join.is_partitioned_on_key(0) and join.is_partitioned_on_key(1):
            return None
        # Measuring a side that is in its shuffle already would undo the collapse.
        candidates = [
            side for side in candidates if not (join.sides[side].is_exchanged and join.is_partitioned_on_key(side))
        ]
    # A small side is broadcast whatever the other's size, so then neither is sampled.
    if all(join.sides[side].size.working > SMALL for side in candidates):
        join.sample_sizes()
    if "side_choice" not in join.builder.disabled:
        candidates.sort(key=lambda side: join.sides[side].size.working)
        if len(candidates) == 2 and _is_better_probed_by_file(join, candidates[0]):
            candidates.reverse()
    if join.is_auto and candidates and _has_few_rows_to_test(join):
        return None
    if candidates and (_fits_once_stored(join, candidates[0]) or _fits_in_new_stage(join, candidates[0])):
        return candidates[0]
    if not join.is_auto:
        if candidates:
            reason = f"its {SIDE_NAMES[candidates[0]]} side ({join.sides[candidates[0]].size}) does not fit a task"
        else:
            reason = "a full join needs every task's matches"
        join.note("CoGroup, not a HashJoin", reason, against_strategy=True)
    return None


def _is_better_probed_by_file(join: JoinSides, smaller: int) -> bool:
    """Broadcasting a folder's rows would mix its files, so that correcting one of them runs the join whole."""
    other = join.sides[1 - smaller]
    if not join.is_auto or other.size.bytes > SMALL or join.is_grouped_in_memory(1 - smaller):
        return False
    if not join.is_worth_broadcasting(1 - smaller):
        return False
    files, other_files = (len(join.builder.files_kept_apart(rows)) for rows in (join.sides[smaller], other))
    return files > max(other_files, 1)


def _fits_once_stored(join: JoinSides, side: int) -> bool:
    """Stores the side if it may be worth broadcasting, and returns whether its measured size bears that out."""
    build, probe = join.sides[side], join.sides[1 - side]
    is_comparable = build.size.working > SMALL and build.size.rows * 2 > probe.size.rows
    if join.is_auto and is_comparable and join.is_grouped_in_memory(side):
        return False
    if not join.is_worth_broadcasting(side, _ESTIMATE_SLACK if build.has_reliable_size else GUESS_SLACK):
        return False
    join.store(side)
    return join.is_worth_broadcasting(side)


def _fits_in_new_stage(join: JoinSides, side: int) -> bool:
    """Where earlier joins leave no room even for a tiny side, stores the other, which costs less than a shuffle."""
    build = join.sides[side].size
    lacks_room = broadcast_bytes(build) > join.room_for_side_input(1 - side)
    if not (lacks_room and is_tiny(build, join.builder.budget)):
        return False
    join.store(1 - side)
    return _fits_once_stored(join, side)


def _has_few_rows_to_test(join: JoinSides) -> bool:
    """Whether a semi or anti join with a condition should build on its left side, which a broadcast cannot do."""
    left, right = (side.size for side in join.sides)
    is_right_large = right.working > SMALL and right.rows >= _MIN_ROWS_PER_TESTED_ROW * left.rows
    has_choice = bool(join.node.keys[0]) and "side_choice" not in join.builder.disabled
    return join.node.only_filters and join.node.where is not None and is_right_large and has_choice


def _leaves_room_to_later_joins(join: JoinSides, build_side: int, later_bytes: float) -> bool:
    """Where one of two joins must shuffle, it should be the first, unless that drops rows or adds little to them."""
    build, probe, node = join.sides[build_side].size, join.sides[1 - build_side], join.node
    takes_their_room = broadcast_bytes(build) + later_bytes > join.room_for_side_input(1 - build_side)
    if not (later_bytes and takes_their_room and join.is_auto and node.keys[0]) or is_tiny(build, join.builder.budget):
        return False
    if node.only_filters or build.width < probe.size.width:
        return False
    if join.spec.keeps_unmatched[1 - build_side]:
        return True
    sample = join.builder.sample(join.origin, probe, node.keys[1 - build_side])
    return sample is not None and build.rows >= _MIN_SHARE_OF_KEYS_MATCHED * sample.distinct_among(sample.size.rows)


def _broadcast_join(join: JoinSides, build_side: int) -> SubPlan:
    node, reason = join.node, f"the {SIDE_NAMES[build_side]} side fits: {join.sides[build_side].size}"
    if _needs_only_keys(node):
        join.note("key set, map only", reason)
        return runtime_filters.by_exact_set(join, Role.KEY_SET_FILTER)
    join.note("HashJoin", reason)
    probe, side_input = runtime_filters.broadcast(join, build_side)
    operator = HashJoin(
        tag=join.tag("hash join"),
        schema=node.schema,
        spec=join.spec,
        build_side=build_side,
        side_input=side_input,
    )
    passes = {name: name for name in probe.schema if name in node.schema}
    partitioning = probe.partitioning and probe.partitioning.through(passes)
    return probe.then(operator, size=join.output_size(), partitioning=partitioning)


def _split_off_null_keys(join: JoinSides, side: int) -> SubPlan | None:
    """Keeps null keys, which match nothing, from the shuffle. Returns those rows, padded, if the output has them."""
    builder, node, rows, keys = join.builder, join.node, join.sides[side], join.node.keys[side]
    is_small = not builder.partitions and rows.size.bytes < SMALL
    if node.nulls_equal or not keys or join.is_partitioned_on_key(side) or is_small:
        return None
    are_kept = join.spec.keeps_unmatched[side]
    # A branch would part the joins of a `co_group` from their one shuffle.
    if are_kept and (node.origin.kind == "co_group" or not _has_many_null_keys(join, side)):
        return None
    has_null = pl.any_horizontal(pl.col(key).is_null() for key in keys)
    join.sides[side] = rows.then(Filter(tag=join.tag(Role.WITH_KEYS), schema=rows.schema, condition=~has_null))
    if not are_kept:
        return None
    reason = f"the {SIDE_NAMES[side]} side has many, which match nothing and skip the shuffle"
    join.note("a branch for null keys", reason)
    unmatched = rows.then(Filter(tag=join.tag(Role.WITH_NULL_KEYS), schema=rows.schema, condition=has_null))
    nulls = tuple(pl.lit(None, dtype).alias(name) for name, dtype in node.schema.items() if name not in rows.schema)
    return unmatched.then(Compute(tag=join.tag("pad"), schema=node.schema, exprs=nulls))


def _has_many_null_keys(join: JoinSides, side: int) -> bool:
    """Their branch reads the side again. That pays only for so many that they would be one more hot key."""
    sample = join.builder.sample(join.origin, join.sides[side], join.node.keys[side])
    if sample is None:
        return False
    return sample.null_share >= _MIN_NULL_KEY_SHARE and sample.null_share * sample.size.rows >= _MIN_NULL_KEY_ROWS


def _co_grouped(join: JoinSides) -> SubPlan:
    node, sizes = join.node, [side.size for side in join.sides]
    build_side = join.co_group_build_side(sizes)
    is_tiny = broadcast_bytes(sizes[build_side]) < SMALL < sizes[1 - build_side].bytes / 20
    should_broadcast = is_tiny and not join.spec.tracks_matches(build_side)
    join.note(
        "CoGroup",
        f"the {SIDE_NAMES[build_side]} side ({sizes[build_side]}) is held and the other streams",
        against_strategy=should_broadcast and node.strategy == "cogroup" and node.origin.kind == "join",
    )
    joined, partitionings = join.builder.co_partition(node.origin, join.sides, node.keys, join.co_group)
    return replace(joined, size=join.output_size(), partitioning=_output_partitioning(node, partitionings))


def _output_partitioning(node: Join, partitionings: Sequence[Partitioning | None]) -> Partitioning | None:
    """A side that the join pads with nulls no longer says where its rows are, unless the keys are coalesced."""
    left, right = partitionings
    if left is None or right is None:
        return None
    match node.how:
        case "full":
            return left.through({key: key for key in node.keys[0]}) if node.coalesce else None
        case "inner":
            return left.merged(right)
        case "right":
            return right
    return left
