"""Hands the conditions of filters and joins, and a grouping's wish for codes, down to a scan while their task runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cascade_dagster.columns.frames import Batches
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter
from cascade_dagster.connectors.formats.parquet.text_codes import CODE_TYPE, TextCodes
from cascade_dagster.operators.meters import Tag
from cascade_dagster.operators.scan.reading import Gather, ReadFiles
from cascade_dagster.operators.tasks import Operator, Task


class _Placed(NamedTuple):
    """A filter, and the operators that the rows which it drops never reach."""

    row_filter: RowFilter
    bypassed: tuple[Tag, ...]


def filtered_input(task: Task, operator: Operator, index: int, filters: Sequence[RowFilter]) -> Batches:
    """Yields the operator's input, which may lack rows that fail a filter. Those still count as having reached it."""
    rows, placed = operator.inputs[index], list[_Placed]()
    for row_filter in filters:
        rows = _with_filter(rows, _Placed(row_filter, ()), placed)
    yield from task.pull(rows, operator)
    for row_filter, bypassed in placed:
        task.meter(operator).rows_in += row_filter.dropped_rows
        for tag in bypassed:
            task.report.meters[tag].bypassed_rows += row_filter.dropped_rows


def _with_filter(operator: Operator, moving: _Placed, placed: list[_Placed]) -> Operator:
    """Returns the operator with the filter in its scans, if the columns come unchanged from there. Lists the copies."""
    row_filter = moving.row_filter
    if isinstance(operator, ReadFiles):
        if not operator.uses_kernels:
            return operator
        placed.append(_Placed(replace(row_filter), moving.bypassed))
        return replace(operator, filters=(*operator.filters, placed[-1].row_filter))
    if not isinstance(operator, Gather):
        sources = tuple(filter(None, map(operator.source_of, row_filter.columns)))
        if len(sources) < len(row_filter.columns):
            return operator
        row_filter = replace(row_filter, columns=sources)
    below = _Placed(row_filter, (*moving.bypassed, operator.tag))
    inputs = tuple(_with_filter(child, below, placed) for child in operator.inputs)
    return operator if inputs == operator.inputs else replace(operator, inputs=inputs)


def with_text_codes(operator: Operator, column: str, codes: TextCodes) -> Operator | None:
    """Returns the operator with codes in place of a column's text, if that comes unread from a scan."""
    coded = replace(operator, schema=operator.schema | {column: CODE_TYPE})
    if isinstance(coded, ReadFiles):
        can_code = coded.uses_kernels and not coded.trap
        return replace(coded, text_codes={**coded.text_codes, column: codes}) if can_code else None
    source = operator.unread_source_of(column)
    below = None if source is None else with_text_codes(operator.inputs[0], source, codes)
    return below and replace(coded, inputs=(below,))
