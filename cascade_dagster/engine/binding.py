"""Binds an op for one run: finds its sources' files and schemas, fills in parameters, and checks every stage."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cascade_dagster.engine.key_sources import KeySource, open_key_set
from cascade_dagster.engine.operators.rowwise import not_canonical
from cascade_dagster.engine.settings import Settings
from cascade_dagster.engine.traps import trap_schemas
from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.frames import Schema, check_schema, empty, has_objects, inner_types, require_columns
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import fill
from cascade_dagster.plan import nodes as n
from cascade_dagster.plan.core import core_form
from cascade_dagster.plan.formulas import Formula
from cascade_dagster.plan.graph import Roots, inputs_first, with_inputs
from cascade_dagster.plan.ops import Op, Output
from cascade_dagster.plan.rules import optimize
from cascade_dagster.storage import files
from cascade_dagster.storage.datasets import Dataset, MissingError, open_dataset
from cascade_dagster.storage.outputs import Stored
from cascade_dagster.tables import as_frame
from cascade_dagster.widening import common_type


@dataclass(frozen=True)
class Request:
    """One op to run, and where its inputs and outputs are.

    `selected` are the outputs and `selected_traps` the traps that are wanted. `stored` gives an output that an op
    wrote earlier (when only explaining, a source that stands for it). `assets` gives an asset's partitions, each
    stored or as a table. `writer` is the same when a run is retried.
    """

    flow: Flow
    op: Op
    selected: Collection[str]
    selected_traps: Collection[str]
    params: Mapping[str, Any]
    partition_key: str | None
    writer: str
    output_path: Callable[[Output], str]
    trap_path: Callable[[str], str]
    stored: Callable[[Output], Stored | n.Node]
    assets: Callable[[n.AssetSource], Sequence[Any]]
    sources: Mapping[str, Any] = field(default_factory=dict)
    hashes_rows: bool = False


@dataclass(frozen=True)
class BoundOp:
    """`roots` has each output under its name, and under other names the stages that run only for their traps."""

    outputs: Sequence[Output]
    roots: Roots
    written: Roots  # before the rules
    rules_fired: list[str]
    traps: Mapping[str, Schema]
    key_sets: Mapping[n.Node, KeySource]

    @property
    def nodes(self) -> list[n.Node]:
        return inputs_first(self.roots.values())


def source_names(node: n.Node) -> list[str]:
    """What `sources=` may call a source."""
    paths = list(node.paths) if isinstance(node, n.FileSource) else []
    keys = ["/".join(node.key)] if isinstance(node, n.AssetSource) else []
    return [] if node.inputs else [*filter(None, [node.origin.name]), *keys, *paths]


def bind(request: Request, settings: Settings) -> BoundOp:
    return _Binder(request, settings).bind()


class _Binder:
    def __init__(self, request: Request, settings: Settings) -> None:
        self.request, self.settings = request, settings
        flow = request.flow
        self.literals = {
            name: p.literal(request.params[name]) for name, p in flow.params.items() if p.dtype is not None
        }
        self.outputs = [output for output in request.op.outputs if output.name in request.selected]
        unselected = (o for o in request.op.outputs if o.target.reads_back and o.node.inputs and not o.is_hand_off)
        self.stored = {output.node: output for output in (*unselected, *request.op.upstream)}
        self.datasets: dict[object, Dataset] = {}
        self.key_sources: dict[object, tuple[n.Node, KeySource]] = {}

    def _needed(self) -> tuple[list[n.Node], list[n.Node]]:
        """The nodes to compute, and those with traps. A trap is replaced whole, so all its stages run if one does."""
        traps, roots = set(self.request.selected_traps), [output.node for output in self.outputs]
        while True:
            trapped = [node for node in self.request.op.nodes if node.trap and node.trap.name in traps]
            self.stored = {node: output for node, output in self.stored.items() if node not in (*roots, *trapped)}
            nodes = inputs_first([*roots, *trapped], stop=self.stored.__contains__)
            found = {node.trap.name for node in nodes if node.trap and node not in self.stored}
            if found <= traps:
                return nodes, trapped
            traps |= found

    def bind(self) -> BoundOp:
        nodes, trapped = self._needed()
        bound: dict[n.Node, n.Node] = {}
        stages_with_traps = []
        for node in nodes:
            with node.origin.blame():
                if node in self.stored:
                    bound[node] = self._stored(self.stored[node])
                    continue
                made = self._stage(node, [bound[child] for child in node.inputs]) if node.inputs else self._source(node)
                stages_with_traps += [(node.trap, made if node.inputs else node)] if node.trap else []
                is_off = isinstance(made, n.Expect) and not self.request.flow.runs_level(made.level)
                bound[node] = made.inputs[0] if is_off else made
        roots = {output.name: bound[output.node] for output in self.outputs}
        for output in self.outputs:
            with output.origin.blame():
                output.target.check(roots[output.name].schema)
        for number, node in enumerate(reversed(trapped)):
            if bound[node] not in inputs_first(roots.values()):
                roots[f"trap {number}"] = bound[node]
        optimized, fired = optimize(roots, self.request.flow.disabled)
        self._check_objects(inputs_first(optimized.values()))
        key_sets = dict(self.key_sources.values())
        return BoundOp(self.outputs, optimized, roots, fired, trap_schemas(stages_with_traps), key_sets)

    def _stage(self, node: n.Node, inputs: list[n.Node]) -> n.Node:
        if isinstance(node, n.Membership) and node.key_set is not None:
            wanted = node.own_keys(inputs[0].schema)
            if (key := (node.key_set, *wanted.items())) not in self.key_sources:
                source = open_key_set(node.key_set, self.settings.key_sets, wanted)
                self.key_sources[key] = (
                    n.KeySetSource(origin=node.origin, name=node.key_set, columns=source.schema),
                    source,
                )
            inputs.append(self.key_sources[key][0])
        return core_form(with_inputs(node, inputs), self.literals)

    def _source(self, node: n.Node) -> n.Node:
        given = [name for name in source_names(node) if name in self.request.sources]
        declared = node.format.declared if isinstance(node, n.FileSource) else getattr(node, "declared", None) or {}
        if given:
            return _with_types(_table(node.origin, self.request.sources[given[0]]), declared)
        if isinstance(node, n.FileSource):
            paths = tuple(files.absolute(fill(path, self.request.params)) for path in node.paths)
            if (key := (paths, node.format)) not in self.datasets:
                self.datasets[key] = open_dataset(paths, node.format)
            return _scan(node.origin, self.datasets[key], node.trap)
        return self._asset(node) if isinstance(node, n.AssetSource) else node

    def _asset(self, node: n.AssetSource) -> n.Node:
        parts: list[n.Node] = []
        for part in self.request.assets(node):
            try:
                source = _scan(node.origin, part.open()) if isinstance(part, Stored) else _table(node.origin, part)
            except MissingError:
                if node.missing == "error":
                    raise
                continue
            parts.append(_with_types(source, node.declared or {}, only=True))
        if not parts and node.missing == "error":
            raise CascadeError(
                f"this run maps to no partition of {'/'.join(node.key)}; to read none, pass missing='empty'"
            )
        parts = parts or [n.TableSource(origin=node.origin, frame=empty(node.declared or {}))]
        return parts[0] if len(parts) == 1 else core_form(n.Merge(origin=node.origin, inputs=tuple(parts)), {})

    def _stored(self, output: Output) -> n.Node:
        stored = self.request.stored(output)
        if isinstance(stored, n.Node):
            return stored
        origin = replace(output.node.origin, kind="read", name=output.name)
        return _scan(origin, replace(stored.open(), may_hold_pickles=output.is_hand_off))

    def _check_objects(self, nodes: Sequence[n.Node]) -> None:
        tokens = self.settings.tokens
        for node in nodes:
            with node.origin.blame():
                if isinstance(node, n.Scan) and any(map(has_objects, node.schema.values())):
                    for member in node.dataset.members:
                        tokens.check_stored(member.inspected.tokens, member.file.path)
                keys = node.keys_by_input[0] if node.inputs else ()
                objects = [key for key in keys if has_objects(node.inputs[0].schema[key])]
                if objects and not any(codec.canonical for codec in tokens.codecs.values()):
                    raise not_canonical(objects[0], "objects")


def _scan(origin: Origin, dataset: Dataset, trap: n.Trap | None = None) -> n.Scan:
    return n.Scan(origin=origin, dataset=dataset, columns=tuple(dataset.schema), trap=trap)


def _table(origin: Origin, table: Any) -> n.TableSource:
    frame = as_frame(table)
    check_schema(dict(frame.schema))
    return n.TableSource(origin=origin, frame=frame)


def _with_types(source: n.Node, declared: Schema, *, only: bool = False) -> n.Node:
    """The source in its declared types, and with `only`, just those columns."""
    require_columns(source.schema, declared)
    schema = declared if only and declared else source.schema | declared
    if list(schema.items()) == list(source.schema.items()):
        return source
    for name, dtype in declared.items():
        if not _casts_exactly_or_fails(source.schema[name], dtype):
            raise CascadeError(f"column {name!r} is {source.schema[name]}, which the declared {dtype} cannot hold")
    values = tuple(
        Formula(pl.col(name) if source.schema[name] == dtype else pl.col(name).cast(dtype))
        for name, dtype in schema.items()
    )
    return n.Compute(origin=source.origin, inputs=(source,), values=values, keeps_rest=False)


def _casts_exactly_or_fails(found: Any, declared: Any) -> bool:
    """A narrower integer raises for a value that it cannot hold. Other narrowing casts would round in silence."""
    if found.is_nested() and type(found) is type(declared) and len(inner_types(found)) == len(inner_types(declared)):
        return all(map(_casts_exactly_or_fails, inner_types(found), inner_types(declared)))
    if found.is_integer() and declared.is_numeric():
        return True
    if found.is_float() or found.is_decimal() or found.is_temporal():
        with suppress(CascadeError):
            return bool(common_type("", [found, declared]) == declared)
        return False
    return True
