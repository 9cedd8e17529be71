"""Plans runtime filters, which drop rows of a join's probe side by the keys of its build side.

The keys take the form that suits the place:

    Place                                Form           What it saves
    The probe side's scan                range          reading the splits that lie outside it
    Before a shuffle                     Bloom filter   shuffling rows that match nothing
    Below earlier joins and groupings    exact set      their work on rows that a later join drops
    As a broadcast semi or anti join     exact set      the shuffle

A range removes splits from the plan before any task is made, and a `RuntimeFilter` operator applies the others. While a
task runs, its joins also hand their keys to its scan: see `operators/scan/pushdown.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cascade_dagster.columns.frames import TEXT, Size
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.join import bloom
from cascade_dagster.operators.join.runtime_filter import BloomFilter, KeySetFilter
from cascade_dagster.operators.meters import Role
from cascade_dagster.operators.tasks import SideInput
from cascade_dagster.physical.builder import Builder, SubPlan, with_blocking_operator
from cascade_dagster.physical.nodes import ReadStage
from cascade_dagster.physical.stages import StageKind
from cascade_dagster.physical.strategies.filter_sites import FilterSite
from cascade_dagster.physical.strategies.join_sides import GUESS_SLACK, SIDE_NAMES, JoinSides
from cascade_dagster.physical.strategies.stored_order import ScanBounds

_MIN_PROBE_ROWS_PER_BLOOM_KEY = 5
_MAX_PUSHED_DOWN_SELECTIVITY = 0.5
_MAX_UNFILTERED_KEYS = 1_000_000  # A whole table seldom drops rows, so a larger set is not worth building to find out.
_FIXED_KEY_BYTES = 16


def broadcast(join: JoinSides, build_side: int) -> tuple[SubPlan, SideInput]:
    """Broadcasts a stored side. The probe side that it returns has been pruned by that side's keys."""
    side_input = join.builder.side_input(join.origin, join.sides[build_side])
    return _by_range(join, build_side, side_input), side_input


def by_exact_set(join: JoinSides, role: str) -> SubPlan:
    """Returns the rows of a semi or anti join that has no further condition, and whose right side is stored."""
    probe, side_input = broadcast(join, build_side=1)
    operator = KeySetFilter(tag=join.tag(role), schema=join.node.schema, side_input=side_input, spec=join.spec)
    return probe.then(operator, size=join.output_size(), partitioning=probe.partitioning)


def _may_drop_unmatched(join: JoinSides, side: int) -> bool:
    return bool(join.node.keys[side]) and not join.spec.keeps_unmatched[side]


def _by_range(join: JoinSides, build_side: int, side_input: SideInput) -> SubPlan:
    """Returns the probe side without the splits whose keys are all below or all above the build side's."""
    builder, probe = join.builder, join.sides[1 - build_side]
    if "pass_keys" in builder.disabled or not _may_drop_unmatched(join, 1 - build_side) or probe.size.bytes < SMALL:
        return probe
    measured = builder.statistics.stages.get(side_input.source or "")
    ranges = (measured.ranges if measured else side_input.blocks.ranges) or {}
    for build_key, probe_key in zip(join.node.keys[build_side], join.node.keys[1 - build_side], strict=True):
        key_range = ranges.get(build_key)
        if key_range is None or (join.node.nulls_equal and key_range.has_nulls):
            continue
        if scan := ScanBounds.of(probe.operator, probe_key):
            operator, skipped_rows = scan.within(key_range.low, key_range.high)
            if skipped_rows:
                join.note(f"skips {skipped_rows:,.0f} rows", "their row groups hold none of the other side's keys")
                probe = replace(probe, operator=operator)
    return probe


def before_shuffle(join: JoinSides) -> None:
    """Puts a Bloom filter of the other side's keys on the larger side, if that pays or the user asked for it."""
    droppable = [side for side in (0, 1) if _may_drop_unmatched(join, side)]
    if not droppable:
        if not join.is_auto:
            join.note("CoGroup, not a BloomJoin", "the join keeps every row of both sides", against_strategy=True)
        return
    join.sample_sizes()
    probe_side = max(droppable, key=lambda side: join.sides[side].size.rows)
    if join.is_auto and not _bloom_pays(join, probe_side):
        return
    words, distinct_keys = _build_bloom(join, 1 - probe_side)
    probe = join.sides[probe_side]
    operator = BloomFilter(
        tag=join.tag(Role.BLOOM_FILTER),
        schema=probe.schema,
        side_input=words,
        keys=join.node.keys[probe_side],
    )
    join.sides[probe_side] = probe.then(operator, size=probe.size, partitioning=probe.partitioning)
    join.spec = replace(join.spec, counted_side=probe_side)
    keys = f"about {distinct_keys:,.0f} keys of the {SIDE_NAMES[1 - probe_side]} side"
    join.note("BloomJoin", f"{keys}, in {words.size.bytes:,} bytes, filter {probe.size}")


def _bloom_pays(join: JoinSides, probe_side: int) -> bool:
    """It pays only if the probe side is much the larger, and has a shuffle ahead of it."""
    builder, build, probe = join.builder, join.sides[1 - probe_side].size, join.sides[probe_side].size
    if builder.partitions is None and builder.fits(with_blocking_operator(join.co_group, join.sides, 1).operator):
        return False
    if join.is_grouped_in_memory(probe_side) or join.is_partitioned_on_key(0) or join.is_partitioned_on_key(1):
        return False
    return probe.bytes >= SMALL and probe.rows >= build.rows * _MIN_PROBE_ROWS_PER_BLOOM_KEY


def _build_bloom(join: JoinSides, build_side: int) -> tuple[SideInput, float]:
    """Adds the stages that count the side's keys and build their filter. Returns the filter and the count."""
    builder, build, keys = join.builder, join.store(build_side), join.node.keys[build_side]

    def add_stage(rows: SubPlan) -> str:
        return builder.graph.add(StageKind.STORE, rows.operator).id

    sketch = add_stage(build.then(bloom.SketchKeys(tag=join.tag("count keys"), schema=build.schema, keys=keys)))
    measured = builder.statistics.stages.get(sketch)
    distinct_keys = measured.distinct_keys if measured else build.size.rows
    max_bytes = max(join.room_for_side_input(1 - build_side), builder.budget.batch_bytes) / 2
    word_count = min(bloom.word_count_for(distinct_keys), int(max_bytes / bloom.WORD_BYTES))

    tag = join.tag("build Bloom filter")
    stage_id = add_stage(build.then(bloom.BuildBloom(tag=tag, schema=build.schema, keys=keys, word_count=word_count)))
    if build.tasks != 1:
        read = ReadStage(tag=join.tag(Role.READ_STORED), schema=bloom.SCHEMA, source=stage_id)
        unite = bloom.UniteBlooms(tag=join.tag("unite Bloom filters"), schema=bloom.SCHEMA, word_count=word_count)
        stage_id = add_stage(builder.reading(read, Size(), tasks=1).then(unite))
    return SideInput(Size(word_count, bloom.WORD_BYTES * word_count), stage_id), distinct_keys


def pushed_down(
    builder: Builder, node: n.Node, sites: Sequence[FilterSite], planned: dict[n.Node, SubPlan], served: set[n.Node]
) -> list[SubPlan]:
    """Returns the node's inputs, filtered at those of its sites that pay.

    A source whose keys may be needed is replaced in `planned` by its stored rows. `served` has the joins whose filter
    has been placed, and gains those that are placed here.
    """
    filtered: dict[int, SubPlan] = {}

    def inputs() -> list[SubPlan]:
        return [filtered.get(side, planned[child]) for side, child in enumerate(node.inputs)]

    # A long chain of joins has many sites at each node, and small inputs need none of them.
    if any(rows.size.working >= SMALL for rows in inputs()):
        for site in [site for site in sites if site.join not in served]:
            rows, planned[site.source] = _filter_at(builder, site, inputs(), planned[site.source])
            if rows:
                filtered[site.side] = rows
                served.add(site.join)
    return inputs()


def _filter_at(
    builder: Builder, site: FilterSite, inputs: Sequence[SubPlan], source: SubPlan
) -> tuple[SubPlan | None, SubPlan]:
    """Returns the site's input, filtered, or None if that does not pay; and the source, which may now be stored."""
    origin, rows = site.join.origin, inputs[site.side]
    if rows.size.working < SMALL or _is_below_small_join(builder, site, inputs):
        return None, source
    if source.is_exchanged and builder.partitioned_on(origin, source, (site.source_key,)):
        return None, source  # Storing the source would part it from the shuffle that its join can share.
    rows, source = builder.sized(origin, rows), builder.sized(origin, source)
    if not site.is_selective and source.size.rows > _MAX_UNFILTERED_KEYS:
        return None, source
    if site.is_below_another_join and builder.sized(origin, inputs[1 - site.side]).size.rows <= source.size.rows:
        return None, source  # That join is the cheaper, so it goes first.
    if not _semi_join(builder, site, rows, source).is_worth_broadcasting(
        1, 1 if source.has_reliable_size else GUESS_SLACK
    ):
        return None, source

    source = builder.stored(origin, source)
    join = _semi_join(builder, site, rows, source)
    if not join.is_worth_broadcasting(1) or source.size.rows > rows.size.rows:
        return None, source
    filtered = builder.sized(origin, by_exact_set(join, Role.PUSHED_DOWN_FILTER))
    if filtered.has_reliable_size:
        removes_enough = filtered.size.rows <= _MAX_PUSHED_DOWN_SELECTIVITY * rows.size.rows
    else:
        removes_enough = site.is_selective
    if not removes_enough:
        return None, source
    builder.note(origin, "keys passed down", f"the {source.size.rows:,.0f} of one side filter the other early")
    return filtered, source


def _is_below_small_join(builder: Builder, site: FilterSite, inputs: Sequence[SubPlan]) -> bool:
    """Returns whether the rows only stream past a broadcast side, so that a later filter reaches their scan."""
    join, other = site.node, 1 - site.side
    if not (isinstance(join, n.Join) and site.is_below_another_join and join.strategy == "auto"):
        return False
    can_broadcast = not (join.keeps_unmatched[other] or (other == 0 and join.only_filters))
    is_scanned = inputs[site.side].can_run_again and builder.uses_kernels(inputs[site.side].size.rows)
    return can_broadcast and is_scanned and inputs[other].size.working <= SMALL


def _semi_join(builder: Builder, site: FilterSite, rows: SubPlan, source: SubPlan) -> JoinSides:
    """Only the source's key is loaded, so the source counts with the size of that."""
    dtype = site.source.schema[site.source_key]
    width = source.size.width if dtype in TEXT or dtype.is_nested() else _FIXED_KEY_BYTES
    keys = replace(source, size=Size(source.size.rows, source.size.rows * width))
    return JoinSides(builder, site.semi_join, [rows, keys])
