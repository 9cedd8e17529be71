"""Traps: their columns, their limits, and the form in which their rows are stored."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, has_objects, joined_schema
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.widening import common_type
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.connectors.formats.base import BAD_LINE
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.meters import Meter, Tag
from cascade_dagster.operators.python.calls import Values
from cascade_dagster.operators.rowwise import Observing
from cascade_dagster.operators.tasks import Task
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.objects.tokens import census

WARNING_SHARE = 0.01
_REASONS: Schema = {"trap_stage": pl.String(), "trap_error": pl.String()}


def _trapped_columns(node: n.Node) -> Schema:
    if isinstance(node, n.Buffer):
        return {key: node.schema[key] for key in node.keys[0]}
    if isinstance(node, n.Pick):  # A check across rows ends by dropping its hidden column.
        return node.schema
    return node.inputs[0].schema if node.inputs else BAD_LINE


def trap_schemas(stages: Iterable[tuple[n.Trap, n.Node]]) -> dict[str, Schema]:
    """Returns each trap's schema: the union of its stages' columns. One whose types have nothing in common is text."""
    schemas: dict[str, Schema] = defaultdict(dict)
    for trap, node in stages:
        with node.origin.blame():
            columns, trapped = schemas[trap.name], _trapped_columns(node)
            joined_schema(trapped, _REASONS)  # This raises if a column has a name that the trap adds.
            for name, dtype in trapped.items():
                columns[name] = _common_type_or_text(name, columns.get(name, dtype), dtype)
    return {name: columns | _REASONS for name, columns in schemas.items()}


def _common_type_or_text(name: str, left: pl.DataType, right: pl.DataType) -> pl.DataType:
    types = [left, right]
    is_plain = not any(dtype.is_nested() or dtype in (pl.Binary, pl.Duration) or has_objects(dtype) for dtype in types)
    try:
        return common_type(name, types)
    except CascadeError:
        if is_plain:
            return pl.String()
        raise


def trapped_shares(meters: Mapping[Tag, Meter]) -> dict[Tag, tuple[int, int]]:
    """Returns the trapped rows and all the rows of each stage that trapped any. A buffer counts groups instead."""
    return {
        stage: (meter.failed_rows, meter.groups or meter.rows_in or meter.rows_out + meter.failed_rows)
        for stage, meter in meters.items()
        if meter.failed_rows
    }


def check_shares(meters: Mapping[Tag, Meter], traps: Mapping[Origin, n.Trap], examples: Mapping[str, str]) -> list[str]:
    """Raises for a stage that is over its trap's limit. Returns a warning for each over 1%, and each that warns."""
    warned = Counter[Origin]()
    for stage, meter in meters.items():
        warned[stage.origin] += meter.warned_rows
    warnings = [f"{origin}: {rows:,} rows fail the check, and are kept" for origin, rows in warned.items() if rows]
    for stage, (trapped, rows) in trapped_shares(meters).items():
        trap = traps[stage.origin]
        summary = f"{trapped:,} of {rows:,} rows ({trapped / rows:.1%}) went to the trap {trap.name!r}"
        if trapped > trap.max_share * rows:
            raise stage.origin.error(
                f"{summary}, over its max_share of {trap.max_share:.0%}, so nothing is stored. One failed with "
                f"{examples[trap.name]}. Mend the cause and run again, or to accept this many, pass "
                f"trap=cd.Trap({trap.name!r}, max_share=1)"
            )
        if trapped > WARNING_SHARE * rows:
            warnings.append(f"{stage.origin}: {summary}")
    return warnings


def columns_with_pickles(blocks: Sequence[Blocks], schema: Schema) -> Keys:
    objects = [name for name, dtype in schema.items() if has_objects(dtype)]
    if not objects:
        return ()
    with_pickles: set[str] = set()
    for batch in _read_all(blocks, MIB):
        with_pickles.update(name for name in objects if census(batch[name])[1])
    return tuple(name for name in objects if name in with_pickles)


def _read_all(blocks: Iterable[Blocks], batch_bytes: int) -> Batches:
    for part in blocks:
        yield from part.read(batch_bytes)


@n.node
class ObjectsAsText(Observing):
    """Stored outputs hold no pickles, so a trap keeps an object without a token as its `repr`."""

    columns: Keys

    @property
    def calls_python(self) -> bool:
        return True

    def batches(self, task: Task) -> Batches:
        values = Values(task)
        for batch in task.input(self):
            yield batch.with_columns(
                pl.Series(name, [None if value is None else repr(value) for value in values.of(batch[name])], pl.String)
                for name in self.columns
            )


def errors_by_kind(blocks: Iterable[Blocks]) -> Counter[tuple[str, str]]:
    """Counts the trapped rows by stage and kind of error. The rest of an error's text may quote its row."""
    counts = Counter[tuple[str, str]]()
    kind = pl.col("trap_error").str.extract(r"^([^:\n]{0,80})")
    for batch in _read_all(blocks, 4 * MIB):
        counts.update({(stage, error): rows for stage, error, rows in batch.group_by("trap_stage", kind).len().rows()})
    return counts
