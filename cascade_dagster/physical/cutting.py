"""Cuts a tree of operators into stages at its exchanges. Exchanges that feed one task become one shuffle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from cascade_dagster.columns.frames import MIB, Size
from cascade_dagster.columns.keys import Order
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.aggregate.reducing import Reduce
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.tasks import Operator, WithSideInput, substituted
from cascade_dagster.operators.write.writing import WRITER, WriteBlocks, WriteShuffle
from cascade_dagster.physical.nodes import Exchange, ForEachPartition, ReadStage
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.stages import Shuffle, Stage, StageKind
from cascade_dagster.physical.statistics import Measured
from cascade_dagster.shuffle.routing import ByHash
from cascade_dagster.user_code.digests import digest

_MAX_PARTITION_BYTES = 64 * MIB  # Larger ones fall out of the processor's caches.
_SMALL_PARTITION_BYTES = 8 * MIB
_MAX_SMALL_PARTITIONS = 96  # Each is a file of the output, and a block in every chunk of the shuffle.
_MEAN_PARTITION_FILL = 0.85  # This leaves room for partitions above the mean.
_MIN_PARTITIONS_FOR_A_GUESS = 64


def partition_count(budget: Budget, reader: Operator, total_bytes: float, held_by_writer: float = 0) -> int:
    """Returns enough for what each reduce task holds to fit its share of memory, and to keep every worker busy."""
    reservations = [*reader.reservations(budget), WRITER]
    held_bytes = max(held_by_writer, *(reservation.expected for reservation in reservations))
    to_fit = held_bytes / (_MEAN_PARTITION_FILL * budget.memory_limit(reservations, budget.slots))
    to_be_fast = total_bytes / _MAX_PARTITION_BYTES
    if any(operator.needs_small_partitions for operator in reader.tree()):
        to_be_fast = max(to_be_fast, min(total_bytes / _SMALL_PARTITION_BYTES, _MAX_SMALL_PARTITIONS))
    return budget.in_rounds(max(to_fit, to_be_fast), 2)


@dataclass
class StageGraph:
    """The stages of a plan so far. `measured` has what the finished ones measured, by id."""

    options: Options
    measured: Mapping[str, Measured]
    node: Node
    """The logical node that is being planned."""
    frontier: frozenset[str] = frozenset()
    """The latest stages on whose measurements the planning of that node may depend so far."""
    stages: list[Stage] = field(default_factory=list)

    def add(
        self,
        kind: StageKind,
        *pipelines: Operator,
        shuffle: Shuffle | None = None,
        order: Order = (),
    ) -> Stage:
        """Adds the stage, after the shuffles that it reads."""
        pipelines = tuple(substituted(pipeline, self._cut_below) for pipeline in pipelines)
        operators = list(chain.from_iterable(pipeline.tree() for pipeline in pipelines))
        inputs = tuple(dict.fromkeys(chain.from_iterable(map(_stages_read_by, operators))))
        shape = " ".join(f"{type(operator).__name__} {operator.tag.position}" for operator in operators)
        stage_id = digest(shape, repr(shuffle), *inputs)
        after = self.frontier.union(inputs)
        self.stages.append(Stage(stage_id, self.node, kind, pipelines, inputs, after, shuffle, order))
        self.frontier = frozenset([stage_id])
        return self.stages[-1]

    def _cut_below(self, reader: Operator) -> Operator | None:
        """Adds the shuffle that feeds the operator, and returns the operator as its reader.

        Returns None if the cut belongs further down.
        """
        exchanges = _exchanges_below(reader)
        if not exchanges:
            return None if any(isinstance(operator, Exchange) for operator in reader.tree()) else reader
        shuffle = replace(self._shuffle(reader, exchanges), max_task_bytes=exchanges[0].max_task_bytes)
        # Setting a key's rows apart in some batches and not in others would change their order.
        finds_hot_keys = "hot_keys" not in self.options.disabled and not shuffle.max_task_bytes
        writers = (
            WriteShuffle(
                tag=exchange.tag,
                schema=exchange.schema,
                inputs=exchange.inputs,
                router=exchange.ranges
                or ByHash(exchange.keys, shuffle.partitions, finds_hot_keys, uses_kernels=exchange.uses_kernels),
                uses_kernels=exchange.uses_kernels,
            )
            for exchange in exchanges
        )
        source = self.add(StageKind.SHUFFLE, *writers, shuffle=shuffle).id
        reads: dict[Operator, Operator] = {
            exchange: ReadStage(tag=exchange.read_tag, schema=exchange.schema, source=source, side=side)
            for side, exchange in enumerate(exchanges)
        }
        reader = substituted(reader, reads.get)
        readers = ForEachPartition(tag=reader.tag, schema=reader.schema, inputs=(reader,), source=source)
        has_hot_keys = source in self.measured and self.measured[source].has_hot_keys
        if not (has_hot_keys and any(isinstance(operator, Reduce) for operator in reader.tree())):
            return readers
        tag = exchanges[0].tag.but("store partial results")
        partials = WriteBlocks(tag=tag, schema={}, inputs=(replace(readers, only_partial=True),))
        return replace(readers, partials=self.add(StageKind.STORE, partials).id)

    def _shuffle(self, reader: Operator, exchanges: Sequence[Exchange]) -> Shuffle:
        budget, first = self.options.budget, exchanges[0]
        pruned = substituted(reader, lambda operator: replace(operator, inputs=()) if operator in exchanges else None)
        reduce_side = list(pruned.tree())[::-1]
        groupings = (operator for operator in reduce_side if operator.reservation(budget) and not operator.is_row_wise)
        serves = tuple(dict.fromkeys(operator.tag.origin for operator in groupings)) or (first.tag.origin,)
        if first.ranges:
            return Shuffle(first.keys, first.range_count, serves, by_range=True)
        if self.options.partitions:
            return Shuffle(first.keys, self.options.partitions, serves)
        size = sum((exchange.size for exchange in exchanges), Size())
        # The writer of a partitioned output is not part of the reader, but it too holds all its task's rows.
        needed = partition_count(budget, reader, size.bytes, size.working if first.max_task_bytes else 0)
        has_reliable_size = all(exchange.has_reliable_size for exchange in exchanges)
        min_tasks = self.options.python_tasks(size) if any(operator.calls_python for operator in reduce_side) else 0
        partitions = max(needed, min_tasks, 0 if has_reliable_size else _MIN_PARTITIONS_FOR_A_GUESS)
        task_bytes = max(size.bytes / needed, budget.batch_bytes)
        return Shuffle(first.keys, partitions, serves, task_bytes=task_bytes, min_tasks=min_tasks)


def _exchanges_below(operator: Operator, *, is_top: bool = True) -> list[Exchange]:
    """Returns the exchanges that are all the operator's leaves, if it can run on any of their partitions alone."""
    if isinstance(operator, Exchange):
        return [] if operator.ranges else [operator]
    first_input = operator.inputs[0] if operator.inputs else None
    if is_top and isinstance(first_input, Exchange) and first_input.ranges:  # Only the sort reads ranges.
        return [first_input]
    if not operator.runs_per_partition:
        return []
    by_input = [_exchanges_below(child, is_top=False) for child in operator.inputs]
    return list(chain.from_iterable(by_input)) if all(by_input) else []


def _stages_read_by(operator: Operator) -> list[str]:
    match operator:
        case ForEachPartition():
            return [operator.source, operator.partials] if operator.partials else [operator.source]
        case WithSideInput() if operator.side_input.source:
            return [operator.side_input.source]
        case ReadStage():
            return [operator.source]
    return []
