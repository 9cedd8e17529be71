"""What every strategy needs: to store, sample, gather or exchange rows, and to record its choices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cascade_dagster.columns.frames import MIB, Schema, Size
from cascade_dagster.columns.keys import Keys, Order, SortKey
from cascade_dagster.common.errors import Origin
from cascade_dagster.kernels import key_table
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.budget import SMALL
from cascade_dagster.operators.meters import Role, Tag
from cascade_dagster.operators.scan.reading import Gather, Read
from cascade_dagster.operators.scan.sampling import TakeSample
from cascade_dagster.operators.tasks import Operator, Part, SideInput, substituted
from cascade_dagster.operators.write.writing import WRITER, WriteBlocks
from cascade_dagster.physical.cutting import StageGraph, partition_count
from cascade_dagster.physical.distribution import Partitioning
from cascade_dagster.physical.nodes import Divided, Exchange, ReadStage, Union, in_more_tasks, keeps_files_apart
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.stages import Choice, Stage, StageKind
from cascade_dagster.physical.statistics import BoundsOfColumn, Measured, Sample, Statistics
from cascade_dagster.physical.strategies.stored_order import ScanBounds
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import ByRange

MakeOperator = Callable[[tuple[Operator, ...], Sequence[Size]], Operator]
"""Makes an operator from its inputs and their sizes."""

SPREAD_ROWS = 2000
"""From this many rows on, a Python stage is worth spreading over the workers."""

_TARGET_TASK_BYTES = 256 * MIB
_MIN_BYTES_FOR_SEVERAL_TASKS = 4 * MIB
_MAX_GATHERED_BYTES = 512 * MIB  # Past this, partitions that stay in the processor's caches make up for their shuffle.
_BLOCKS_PER_TASK = 4


@dataclass(frozen=True)
class SubPlan:
    """A node's rows while the plan is being made: the operators that give them, and what is known of them."""

    operator: Operator
    size: Size
    tasks: int | None
    """The most tasks that share them, or None where a shuffle's partitions decide."""
    has_reliable_size: bool = False
    """Whether the `size` comes from metadata, a sample or a measurement. Otherwise it is a guess."""
    partitioning: Partitioning | None = None
    order: Order = ()
    can_run_again: bool = False
    """Whether the operators only read files and transform their rows, so that running them on a sample does no harm."""
    calls_python: bool = False
    depth: int = 1

    @property
    def schema(self) -> Schema:
        return self.operator.schema

    @property
    def is_stored(self) -> bool:
        """Whether the rows are in memory or in scratch files, and need only be read."""
        return isinstance(self.operator, Divided) and type(self.operator.read) in (Read, ReadStage)

    @property
    def is_exchanged(self) -> bool:
        """Whether they are partitioned by a shuffle, which further inputs can then share."""
        return self.partitioning is not None and self.partitioning.buckets is None

    def then(
        self, operator: Operator, *, size: Size | None = None, partitioning: Partitioning | None = None
    ) -> SubPlan:
        """Returns the rows after one more operator in each task, which is given here without its input.

        A `size` is a guess for an operator that may change the number of rows.
        """
        operator = replace(operator, inputs=(self.operator,))
        return SubPlan(
            operator,
            size or self.size,
            self.tasks,
            has_reliable_size=self.has_reliable_size and size is None,
            partitioning=partitioning,
            can_run_again=self.can_run_again and operator.is_row_wise and operator.is_repeatable,
            calls_python=self.calls_python or operator.calls_python,
            depth=self.depth + 1,
        )


def total_size(inputs: Sequence[SubPlan]) -> Size:
    return sum((rows.size for rows in inputs), Size())


def with_blocking_operator(make: MakeOperator, inputs: Sequence[SubPlan], tasks: int | None) -> SubPlan:
    """Returns the rows of an operator that needs more than one row at a time. Its inputs must be in place."""
    return _combined(make(tuple(rows.operator for rows in inputs), [rows.size for rows in inputs]), inputs, tasks)


def _combined(operator: Operator, inputs: Sequence[SubPlan], tasks: int | None) -> SubPlan:
    calls_python = operator.calls_python or any(rows.calls_python for rows in inputs)
    depth = 2 + max(rows.depth for rows in inputs)
    return SubPlan(operator, total_size(inputs), tasks, calls_python=calls_python, depth=depth)


class Builder:
    """The state of planning one query: the stages and the choices so far."""

    def __init__(self, statistics: Statistics, options: Options, query_number: int, first_node: Node) -> None:
        self.statistics = statistics
        self.options = options
        self.budget = options.budget
        self.partitions = options.partitions
        self.disabled = options.disabled
        self.graph = StageGraph(options, statistics.stages, first_node)
        self.choices: list[Choice] = []
        self._largest_source_rows = max((source.size.rows for source in statistics.sources.values()), default=0)
        self._query_number = query_number
        self._node_number = 0
        self._tag_count = 0
        self._samples: dict[Operator, dict[object, Sample | None]] = {}

    def start(self, node: Node, number: int, after: frozenset[str]) -> None:
        """Goes on to the next node, whose plan may depend on what the stages `after` measure, and on no others."""
        self.graph.node = node
        self.graph.frontier = after
        self._node_number = number
        self._tag_count = 0
        self._samples = {}

    def tag(self, origin: Origin, role: str) -> Tag:
        self._tag_count += 1
        return Tag(self.options.op, self._query_number, (self._node_number, self._tag_count), origin, role)

    def note(self, origin: Origin, chosen: str, reason: str, *, contradicts: str | None = None) -> None:
        self.choices.append(Choice(origin, chosen, reason, contradicts))

    def measured(self, stage: Stage) -> Measured | None:
        return self.statistics.stages.get(stage.id)

    def uses_kernels(self, rows: float) -> bool:
        """Returns whether work on so many rows should be done by compiled code. Beside a large source all work is."""
        return max(rows, self._largest_source_rows) >= key_table.MIN_ROWS and "kernels" not in self.disabled

    def task_count(self, size: Size) -> int:
        """Tasks are few and large, since each pays for its own hash tables and files, but even out the workers."""
        if size.bytes < _MIN_BYTES_FOR_SEVERAL_TASKS:
            return 1
        return self.budget.in_rounds(size.bytes / _TARGET_TASK_BYTES, 1 if size.bytes < 16 * SMALL else 2)

    def reading(
        self, read: Read, size: Size, tasks: int, *, by_bucket: bool = False, bounds: BoundsOfColumn | None = None
    ) -> SubPlan:
        """Returns the rows of a source or a finished stage, dealt out to at most so many tasks."""
        divided = Divided(
            tag=read.tag, schema=read.schema, inputs=(read,), tasks=tasks, by_bucket=by_bucket, bounds=bounds
        )
        return SubPlan(divided, size, tasks, has_reliable_size=True, can_run_again=read.is_repeatable)

    def union(self, origin: Origin, inputs: Sequence[SubPlan]) -> SubPlan:
        operators = tuple(rows.operator for rows in inputs)
        union = Union(tag=self.tag(origin, "merge"), schema=inputs[0].schema, inputs=operators)
        counts = [rows.tasks for rows in inputs]
        return replace(
            _combined(union, inputs, None if None in counts else sum(filter(None, counts))),
            has_reliable_size=all(rows.has_reliable_size for rows in inputs),
            can_run_again=all(rows.can_run_again for rows in inputs),
        )

    def stored(self, origin: Origin, rows: SubPlan, tasks: int | None = None) -> SubPlan:
        """Materializes the rows in scratch files. They are then measured, and can be read any number of times."""
        if rows.is_stored and tasks is None:
            return rows
        stage = self._store(origin, rows, tasks and max(1, int(rows.size.rows / (_BLOCKS_PER_TASK * tasks))))
        measured = self.measured(stage)
        size = measured.size if measured else rows.size
        task_count = tasks or self.task_count(size)
        if measured:
            task_count = min(task_count, measured.blocks or 1)
        read = ReadStage(tag=self.tag(origin, Role.READ_STORED), schema=rows.schema, source=stage.id)
        return replace(self.reading(read, size, task_count), order=rows.order)

    def _store(self, origin: Origin, rows: SubPlan, block_rows: int | None = None) -> Stage:
        writer = WriteBlocks(
            tag=self.tag(origin, Role.STORE), schema=rows.schema, inputs=(rows.operator,), block_rows=block_rows
        )
        return self.graph.add(StageKind.STORE, writer, order=rows.order)

    def side_input(self, origin: Origin, stored: SubPlan) -> SideInput:
        """Puts stored rows where every worker can load them, so that they never travel in a task."""
        assert isinstance(stored.operator, Divided)
        read = stored.operator.read
        if isinstance(read, ReadStage):
            return SideInput(stored.size, read.source)
        blocks = [part for part in read.parts if isinstance(part, Blocks)]
        if len(blocks) == len(read.parts):
            return SideInput(stored.size, blocks=Blocks.joined(blocks))
        return SideInput(stored.size, self._store(origin, stored).id)

    def sample(
        self, origin: Origin, rows: SubPlan, keys: Keys = (), places: int = 3, *, keeps_keys: bool = False
    ) -> Sample | None:
        """Adds a stage that samples the rows. Returns None until that has run, or if they cannot be made twice."""
        if not rows.can_run_again:
            return None
        samples, request = self._samples.setdefault(rows.operator, {}), (keys, places, keeps_keys)
        if request not in samples:
            sampler = TakeSample(
                tag=self.tag(origin, "sample"),
                schema=rows.schema,
                inputs=(rows.operator,),
                keys=keys,
                places=places,
                keeps_keys=keeps_keys,
            )
            measured = self.measured(self.graph.add(StageKind.SAMPLE, sampler))
            samples[request] = measured.sample if measured else None
        return samples[request]

    def sized(self, origin: Origin, rows: SubPlan) -> SubPlan:
        """Returns the rows with a sample's estimate in place of a guess, where that could matter."""
        if rows.has_reliable_size or rows.size.working < SMALL:
            return rows
        samples = self._samples.get(rows.operator)
        sample = next(iter(samples.values())) if samples else self.sample(origin, rows)
        return rows if sample is None else replace(rows, size=sample.size, has_reliable_size=True)

    def files_kept_apart(self, rows: SubPlan) -> list[Part]:
        """Returns the first part of each source file whose rows the driver would cache apart from the others'."""
        if not all(map(keeps_files_apart, rows.operator.tree())):
            return []
        reads = (operator for operator in rows.operator.tree() if isinstance(operator, Read))
        parts_read = {id(part) for read in reads for part in read.parts}
        first_parts: dict[object, Part] = {}
        for node, source in self.statistics.sources.items():
            for part, identity in zip(source.parts, source.file_identities, strict=True) if source.by_file else ():
                if id(part) in parts_read:
                    first_parts.setdefault((node, identity), part)
        return list(first_parts.values())

    def spread(self, origin: Origin, rows: SubPlan, min_task_rows: int = 0) -> SubPlan:
        """Cuts rows that are in too few tasks into more, since a worker runs Python on one core."""
        wanted = min(self.options.python_tasks(rows.size), int(rows.size.rows // (min_task_rows or 1)))
        min_tasks = max(self.budget.slots, wanted // 2)
        if rows.tasks is None or rows.tasks >= min_tasks or rows.size.rows < SPREAD_ROWS:
            return rows
        max_tasks = max(min_tasks, wanted) if min_task_rows else 2 * min_tasks
        if any(source.by_file for source in self.statistics.sources.values()):
            min_tasks = self.budget.slots  # Storing would mix the files' rows, so fewer tasks must do.
        if by_split := in_more_tasks(rows.operator, max_tasks):
            operator, task_count = by_split
            if task_count >= min_tasks:
                return replace(rows, operator=operator, tasks=task_count)
        return self.stored(origin, rows, tasks=max_tasks)

    def fits(self, operator: Operator, tasks: int = 1) -> bool:
        """Returns whether none of a task's operators is expected to spill, even with a writer after them."""
        reservations = [*operator.reservations(self.budget), WRITER]
        expected = max(reservation.expected for reservation in reservations)
        return expected <= self.budget.memory_limit(reservations, tasks)

    def suits_one_task(self, operator: Operator, size: Size) -> bool:
        """Returns whether the operator should take all these rows in one task, rather than through a shuffle."""
        max_bytes = _MAX_GATHERED_BYTES / (8 if operator.needs_small_partitions else 1)
        return self.may_gather(size) and size.bytes < max_bytes and self.fits(operator)

    def may_gather(self, size: Size) -> bool:
        """Returns whether one task may do all the work. On a cluster it would have one core of many."""
        return self.budget.is_one_machine or size.bytes < SMALL

    def gathered(self, origin: Origin, rows: SubPlan) -> SubPlan:
        """Returns the rows in one task. They come through files if making them needs several processes."""
        if rows.tasks != 1 and (rows.calls_python or not self.may_gather(rows.size)):
            rows = self.stored(origin, rows)
        return self.in_one_task(origin, rows)

    def in_one_task(self, origin: Origin, rows: SubPlan, *, in_order: bool = False) -> SubPlan:
        """Returns the rows in one task, which does the work of all their tasks, on threads unless `in_order`."""
        if rows.tasks == 1:
            return rows
        is_parallel = self.budget.is_one_machine and not in_order and not self.options.runs_in_caller
        threads = min(self.budget.slots, rows.tasks or self.budget.slots) if is_parallel else 1
        gathered = rows.then(Gather(tag=self.tag(origin, Role.GATHER), schema=rows.schema, threads=threads))
        return replace(gathered, tasks=1, order=rows.order if in_order else ())

    def exchange(
        self, origin: Origin, rows: SubPlan, keys: Keys, *, ranges: ByRange | None = None, range_count: int = 0
    ) -> SubPlan:
        exchange = Exchange(
            tag=self.tag(origin, "shuffle"),
            read_tag=self.tag(origin, Role.READ_SHUFFLE),
            schema=rows.schema,
            keys=keys,
            size=rows.size,
            has_reliable_size=rows.has_reliable_size,
            ranges=ranges,
            range_count=range_count,
            uses_kernels=self.uses_kernels(rows.size.rows),
        )
        return replace(rows.then(exchange, partitioning=Partitioning.on(keys)), tasks=None, calls_python=False)

    def partitioned_on(self, origin: Origin, rows: SubPlan, keys: Keys) -> tuple[int, ...] | None:
        """Returns the order of the keys in the rows' partitioning, if it is on them and the pipe stage may use it."""
        if rows.partitioning is None:
            return None
        technique = "collapse" if rows.is_exchanged else "buckets"
        if technique in self.disabled and rows.operator.tag.origin != origin:
            return None
        return rows.partitioning.positions(keys)

    def co_partition(
        self,
        origin: Origin,
        inputs: Sequence[SubPlan],
        keys: Sequence[Keys],
        make: MakeOperator,
        *,
        must_spread: bool = False,
    ) -> tuple[SubPlan, list[Partitioning | None]]:
        """Runs an operator with equal keys of all its inputs in one task, by the cheapest means that brings them there.

        This is the one place that inserts a hash shuffle. Returns the rows, and each input's partitioning in them.
        """
        key_orders = [self.partitioned_on(origin, rows, its_keys) for rows, its_keys in zip(inputs, keys, strict=True)]
        partitionings = [
            None if order is None else rows.partitioning for rows, order in zip(inputs, key_orders, strict=True)
        ]
        if bucketed := self._by_bucket(inputs, partitionings, make):
            self.note(origin, "no shuffle", f"every input is stored in {bucketed.tasks} buckets on the key")
            return bucketed, partitionings

        shuffle_orders = [order if rows.is_exchanged else None for rows, order in zip(inputs, key_orders, strict=True)]
        hash_order = next((order for order in shuffle_orders if order is not None), None)
        if hash_order is not None:
            self.note(origin, "MultiGroupBy", "an input is already on its way through a shuffle on this key")
        elif self.partitions is None and not must_spread:
            inputs = [self.sized(origin, rows) for rows in inputs]
            if any(rows.calls_python for rows in inputs) and self._fit_in_memory(origin, inputs, make):
                inputs = [self.stored(origin, rows) if rows.calls_python else rows for rows in inputs]
            if self._fit_in_memory(origin, inputs, make):
                self.note(origin, "in memory, no shuffle", f"about {total_size(inputs)} fit the budget")
                return with_blocking_operator(make, [self.in_one_task(origin, rows) for rows in inputs], 1), [
                    None
                ] * len(inputs)
            ranged = self._by_stored_range(origin, inputs[0], keys[0], make) if len(inputs) == 1 else None
            if ranged:
                return with_blocking_operator(make, [ranged], ranged.tasks), [None]

        # All inputs must hash their keys in one order: that of the first which is in a shuffle already.
        if hash_order is None:
            hash_order = tuple(range(len(keys[0])))
        shuffled = []
        for rows, its_keys, its_order in zip(inputs, keys, shuffle_orders, strict=True):
            if its_order is None:
                ordered_keys = tuple(its_keys[position] for position in hash_order)
                shuffled.append(self.exchange(origin, self.sized(origin, rows), ordered_keys))
            else:
                shuffled.append(_with_keys_reordered(rows, [its_order.index(position) for position in hash_order]))
        return with_blocking_operator(make, shuffled, None), [rows.partitioning for rows in shuffled]

    def _by_stored_range(self, origin: Origin, rows: SubPlan, keys: Keys, make: MakeOperator) -> SubPlan | None:
        operator_alone = replace(with_blocking_operator(make, [rows], None).operator, inputs=())
        count = partition_count(self.budget, operator_alone, rows.size.bytes)
        for key in keys:
            if ranged := self.in_stored_ranges(origin, rows, SortKey(key), count):
                return ranged
        return None

    def in_stored_ranges(self, origin: Origin, rows: SubPlan, key: SortKey, count: int) -> SubPlan | None:
        """Returns the rows in about so many tasks, each with a range of the key, if the files are in its order."""
        scan = None if "stored_order" in self.disabled else ScanBounds.of(rows.operator, key.column)
        ranged = scan.in_ranges(count, descending=key.descending) if scan else None
        if ranged is None:
            return None
        self.note(origin, "no shuffle", f"the files are in order of {key.column!r}, so each task reads a range of it")
        operator, task_count = ranged
        return replace(rows, operator=operator, tasks=task_count, can_run_again=False)

    def _by_bucket(
        self, inputs: Sequence[SubPlan], partitionings: Sequence[Partitioning | None], make: MakeOperator
    ) -> SubPlan | None:
        """Returns a task for each bucket, if all inputs have the same buckets and the largest fits."""
        counts = {partitioning.buckets if partitioning else None for partitioning in partitionings}
        count = counts.pop()
        if counts or not count:
            return None
        shares = [partitioning.largest_share for partitioning in partitionings if partitioning]
        sizes = [rows.size * share for rows, share in zip(inputs, shares, strict=True)]
        operator = make(tuple(rows.operator for rows in inputs), sizes)
        return _combined(operator, inputs, count) if self.fits(operator, count) else None

    def _fit_in_memory(self, origin: Origin, inputs: Sequence[SubPlan], make: MakeOperator) -> bool:
        gathered = with_blocking_operator(make, [self.in_one_task(origin, rows) for rows in inputs], 1)
        return self.suits_one_task(gathered.operator, gathered.size)


def _with_keys_reordered(rows: SubPlan, slots: Sequence[int]) -> SubPlan:
    """Returns the rows with the keys of their exchanges hashed in another order."""

    def reorder(operator: Operator) -> Operator | None:
        if not isinstance(operator, Exchange):
            return None
        return replace(operator, keys=tuple(operator.keys[slot] for slot in slots))

    assert rows.partitioning is not None
    partitioning = Partitioning(tuple(rows.partitioning.slots[slot] for slot in slots))
    return replace(rows, operator=substituted(rows.operator, reorder), partitioning=partitioning)
