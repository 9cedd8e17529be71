"""Lowers an op's nodes one by one, inputs first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from cascade_dagster.frames import TEXT, Schema, Size, has_objects, typical_width
from cascade_dagster.key_sets.published import Published
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, use_counts
from cascade_dagster.logical.keys import Keys
from cascade_dagster.objects.tokens import TokenRegistry
from cascade_dagster.operators import functions, rowwise
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.physical import groupings, queries, scans, sorts
from cascade_dagster.physical.joins import lower_join
from cascade_dagster.physical.planner import Planner
from cascade_dagster.physical.streams import Stream

_DEEPEST = 80  # operators nest as generators, and Python's stack is finite


def lower(
    planner: Planner, roots: Roots, key_sets: Mapping[n.Node, Published], tokens: TokenRegistry
) -> dict[str, Stream]:
    """A stream for each root. A stage with several users is stored, so that it is computed once."""
    uses, streams = use_counts(roots), queries.answered(planner, roots)
    for node in inputs_first(roots.values(), stop=streams.__contains__):
        if node in streams:
            continue
        with node.origin.blame():
            inputs = [streams[child] for child in node.inputs]
            if isinstance(node, n.KeySetSource):
                stream = _key_set(planner, node, key_sets[node])
            else:
                stream = _lower(planner, node, _with_checked_keys(planner, node, inputs, tokens))
            is_shared = uses[node] > 1 and (node.inputs or node.trap)
            streams[node] = planner.stored(node.origin, stream) if is_shared or stream.depth > _DEEPEST else stream
    return {name: streams[root] for name, root in roots.items()}


def _key_set(planner: Planner, node: n.KeySetSource, published: Published) -> Stream:
    stage = planner.stage(node.origin, f"key set {node.name}")
    return planner.reading(stage, node.schema, planner.shares(published.blocks))


def _lower(planner: Planner, node: n.Node, inputs: Sequence[Stream]) -> Stream:
    match node:
        case n.Scan():
            return scans.lower_scan(planner, node)
        case n.TableSource():
            return scans.lower_table(planner, node)
        case n.Merge():
            streams = [planner.resolved(stream) for stream in inputs]
            tasks, size = (
                tuple(task for stream in streams for task in stream.tasks),
                sum((s.size for s in streams), Size()),
            )
            return Stream(tasks, size, all(s.is_sized for s in streams), depth=max(s.depth for s in streams))
        case n.Join():
            return lower_join(planner, node, *inputs)
        case n.Buffer():
            return groupings.lower_buffer(planner, node, inputs)
        case n.Aggregate():
            return groupings.lower_aggregate(planner, node, inputs[0])
        case n.Unique():
            return groupings.lower_unique(planner, node, inputs[0])
        case n.Window():
            return groupings.lower_window(planner, node, inputs[0])
        case n.Sort():
            return sorts.lower_sort(planner, node, inputs[0])
        case n.Limit():
            return sorts.lower_limit(planner, node.origin, node.rows, inputs[0])
    return _row_wise(planner, node, inputs[0])


def _row_wise(planner: Planner, node: n.Node, stream: Stream) -> Stream:
    if isinstance(node, n.Each):
        stream = groupings.spread(planner, node, stream)
    if isinstance(node, n.NumberRows):
        stream = planner.resolved(stream)  # each task needs a number of its own
    step = "early copy" if isinstance(node, n.Filter) and node.lenient else _step(node)
    stage, (kind, settings, passes) = planner.stage(node.origin, step), _operator(node, stream.schema)
    numbers = count()

    def operator(task: Operator) -> Operator:
        own = {"pipeline": next(numbers)} if isinstance(node, n.NumberRows) else {}
        return kind(stage=stage, schema=node.schema, inputs=(task,), **settings, **own)

    claim = stream.partitioning and stream.partitioning.through(passes)
    size = Size(stream.size.rows, stream.size.bytes * typical_width(node.schema) / typical_width(stream.schema))
    keeps_size = isinstance(node, n.Pick | n.Debug) or (isinstance(node, n.Compute) and not settings["may_grow"])
    return replace(stream.then(operator, size, claim), is_sized=stream.is_sized and keeps_size)


def _step(node: n.Node) -> str:
    """The user's word for the stage, or for a helper that the planner added, what it does."""
    if isinstance(node, n.Each) and not node.batch_format:
        return "function"
    written = {n.Pick: ("rename", "drop", "select"), n.Compute: ("with_columns", "select", "drop")}
    helper = {n.Pick: "columns", n.Compute: "convert", n.NumberRows: "number rows"}.get(type(node))
    is_written = helper is None or node.origin.kind in written.get(type(node), ())
    return node.origin.kind if is_written else str(helper)


def _operator(node: n.Node, rows: Schema) -> tuple[Callable[..., Operator], dict[str, Any], Mapping[str, str]]:
    """The operator's class and settings, and the columns that it passes on unchanged."""
    same = {name: name for name in rows if name in node.schema}
    match node:
        case n.Filter():
            return (
                rowwise.Filter,
                {"condition": node.condition.expr, "lenient": node.lenient, "is_opaque": node.observes_rows},
                same,
            )
        case n.Expect():
            return rowwise.Expect, {"condition": node.condition.expr, "trap": node.trap}, same
        case n.Pick():
            return rowwise.Pick, {"passes": node.passes}, node.passes
        case n.Compute():
            computed = {name: dtype for name, dtype in node.schema.items() if name not in node.passes}
            may_grow = any(dtype in TEXT or dtype.is_nested() for dtype in computed.values())
            exprs = tuple(value.expr for value in node.values)
            return rowwise.Compute, {"exprs": exprs, "may_grow": may_grow, "is_opaque": node.observes_rows}, node.passes
        case n.Explode():
            settings: dict[str, Any] = {
                "columns": node.columns,
                "empty_as_null": node.empty_as_null,
                "keep_nulls": node.keep_nulls,
            }
            return rowwise.Explode, settings, {name: name for name in same if name not in node.columns}
        case n.Debug():
            return rowwise.Debug, {"rows": node.rows}, same
        case n.NumberRows():
            return rowwise.NumberRows, {"column": node.column}, same
        case n.Each():
            declares = node.declared(rows)
            settings = {"function": id(node.function), "args": node.args, "declares": declares}
            same = {name: name for name in same if name not in declares}
            if node.batch_format:
                return (
                    functions.EachBatch,
                    settings | {"format": node.batch_format, "row_for_row": node.output != "results"},
                    same,
                )
            return functions.Each, settings | {"trap": node.trap}, same
    raise AssertionError(f"{type(node).__name__} is not a core node")


def _with_checked_keys(planner: Planner, node: n.Node, inputs: Sequence[Stream], tokens: TokenRegistry) -> list[Stream]:
    canonical = frozenset(token for token, codec in tokens.codecs.items() if codec.canonical)

    def checked(stream: Stream, own: Keys) -> Stream:
        objects = tuple(key for key in own if has_objects(stream.schema[key]))
        if not objects:
            return stream
        stage = planner.stage(node.origin, "check keys")
        return stream.then(
            lambda task: rowwise.CheckObjectKeys(
                stage=stage, schema=stream.schema, inputs=(task,), keys=objects, canonical=canonical
            ),
            partitioning=stream.partitioning,
        )

    return list(map(checked, inputs, node.keys_by_input))
