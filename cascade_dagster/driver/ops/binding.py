"""Binds an op for one run: finds its sources' files and schemas, fills in parameters, and checks every stage."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import polars as pl

from cascade_dagster.columns.frames import Schema, empty, has_objects
from cascade_dagster.columns.keys import SortKey
from cascade_dagster.common.errors import CascadeError, Origin
from cascade_dagster.common.hidden import shown
from cascade_dagster.connectors.key_sets import KeySource, open_key_set
from cascade_dagster.driver.ops.requests import Request
from cascade_dagster.driver.ops.source_binding import SourceBinder
from cascade_dagster.driver.settings import Settings
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first, narrowed, rebuild, with_inputs
from cascade_dagster.logical.lowering import lower
from cascade_dagster.logical.nodes.composite import Composite
from cascade_dagster.logical.nodes.groups import MAX_PIVOT_VALUES
from cascade_dagster.logical.ops import Op, Output
from cascade_dagster.logical.rules import Rewrite, optimize
from cascade_dagster.operators.meters import KEY_SET
from cascade_dagster.operators.rowwise import not_canonical
from cascade_dagster.operators.write.traps import trap_schemas
from cascade_dagster.pipes.sinks import check_storable
from cascade_dagster.store.key_sets import PublishedKeySet
from cascade_dagster.user_code.digests import digest


@dataclass(frozen=True)
class BoundOp:
    """`roots` has each output under its name, and under other names the stages that run only for their traps."""

    outputs: Sequence[Output]
    roots: Roots
    written: Roots
    """The roots as the user wrote them, before the rules."""
    rewrites: Sequence[Rewrite]
    traps: Mapping[str, Schema]
    partly_absent: Sequence[tuple[str, str]]
    """Each column that is null where a source lacks it, and where that is."""
    handed_as: Mapping[str, Output] = field(default_factory=dict)
    """For each border that it writes, the output that later ops will ask for."""

    @property
    def nodes(self) -> list[n.Node]:
        return inputs_first(self.roots.values())


class Evaluator(Protocol):
    """What the binder needs done in order to know a plan's columns and sources."""

    def evaluate(self, bound: BoundOp) -> pl.DataFrame:
        """Returns the few rows of the one root."""

    def publish(self, source: KeySource) -> PublishedKeySet: ...


def bind(request: Request, settings: Settings, evaluator: Evaluator) -> BoundOp:
    return _Binder(request, settings, evaluator).bind()


class _Binder:
    def __init__(self, request: Request, settings: Settings, evaluator: Evaluator) -> None:
        self._request = request
        self._settings = settings
        self._evaluator = evaluator
        self._literals = {
            name: param.literal(request.params[name])
            for name, param in request.flow.params.items()
            if param.dtype is not None
        }
        self.sources = SourceBinder(request, self._bind_output, self._literals)
        op = request.op
        self._outputs = [output for output in op.outputs if output.name in request.selected]
        readable = [out for out in op.outputs if out.target.reads_back and out.node.inputs and not out.is_hand_off]
        self._stored = {output.node: output for output in (*readable, *op.upstream)}
        """The nodes whose rows are read from a stored output, not computed."""
        self._bound: dict[n.Node, n.Node] = {}
        self._partly_absent: list[tuple[str, str]] = []
        self._stages_with_traps: list[tuple[n.Trap, n.Node]] = []
        self._key_sets: dict[object, n.Node] = {}

    def bind(self) -> BoundOp:
        needed, with_traps = self._needed_nodes()
        if self._request.op.whole:
            return self._bind_as_part_of(self._request.op.whole, set(needed), with_traps)
        self._bind_nodes(needed)
        roots = {output.name: self._bound[output.node] for output in self._outputs}
        if not self._request.is_preview:
            for number, node in enumerate(reversed(with_traps)):
                if self._bound[node] not in inputs_first(roots.values()):
                    roots[f"trap {number}"] = self._bound[node]
        return self._optimize(self._outputs, roots)

    def _needed_nodes(self) -> tuple[list[n.Node], list[n.Node]]:
        """Returns the nodes to bind, and those among them that fill a trap.

        A trap is replaced whole, so all its stages run if one does. Those may in turn need stages of other traps.
        """
        traps = set(self._request.selected_traps)
        while True:
            with_traps = [node for node in self._request.op.nodes if node.trap and node.trap.name in traps]
            roots = [*(output.node for output in self._outputs), *with_traps]
            self._stored = {node: output for node, output in self._stored.items() if node not in roots}
            nodes = inputs_first(roots, stop=self._stored.__contains__)
            reached_traps = {node.trap.name for node in nodes if node.trap and node not in self._stored}
            if reached_traps <= traps:
                return nodes, with_traps
            traps |= reached_traps

    def _bind_nodes(self, nodes: Sequence[n.Node]) -> None:
        """Each node must come after its inputs."""
        self.sources.open_ahead(node for node in nodes if node not in self._bound and node not in self._stored)
        for node in nodes:
            if node not in self._bound:
                with node.origin.blame():
                    self._bound[node] = self._bind_node(node)

    def _bind_output(self, output: Output) -> n.Node:
        self._bind_nodes(inputs_first([output.node], stop=self._stored.__contains__))
        return self._bound[output.node]

    def _bind_node(self, node: n.Node) -> n.Node:
        if node in self._stored:
            return self.sources.read_stored(self._stored[node])
        if node.inputs:
            bound = self._bind_stage(node, [self._bound[child] for child in node.inputs])
        else:
            bound = self.sources.bind(node)
        if node.trap:
            self._stages_with_traps.append((node.trap, bound if node.inputs else node))
        if isinstance(node, n.Expect) and not self._request.flow.runs_level(node.level):
            return self._bound[node.inputs[0]]
        return bound

    def _bind_stage(self, node: n.Node, inputs: list[n.Node]) -> n.Node:
        if isinstance(node, Composite):
            node = node.with_params(self._request.params)
        if isinstance(node, n.Pivot) and node.values is None:
            node = self._with_pivot_values(node, inputs[0])
        if isinstance(node, n.Limit) and not node.rows and self._request.stops_early:
            return n.TableSource(origin=node.origin, frame=empty(inputs[0].schema))
        if isinstance(node, n.Membership) and node.key_set is not None:
            inputs.append(self._read_key_set(node.key_set, node.own_keys(inputs[0].schema), node.origin))
        try:
            return lower(with_inputs(node, inputs), self._literals)
        except CascadeError as error:
            raise _in_terms_of_sources(error, node, _scans(inputs)) from None

    def _read_key_set(self, name: str, key_types: Schema, origin: Origin) -> n.Node:
        identity = (name, *key_types.items())
        if identity not in self._key_sets:
            source = open_key_set(name, self._settings.key_sets, key_types, self._request.snapshots)
            published = self._evaluator.publish(source)
            self._key_sets[identity] = n.StoredSource(
                origin=origin,
                role=f"{KEY_SET} {name}",
                columns=source.schema,
                blocks={published.digest: published.blocks},
            )
        return self._key_sets[identity]

    def _with_pivot_values(self, pivot: n.Pivot, rows: n.Node) -> n.Pivot:
        """Runs a query for the distinct values of the pivot's column, which decide its schema."""
        origin, column, earlier_nodes = pivot.origin, pivot.column, inputs_first([rows])
        if any(isinstance(node, n.BoundSource) and node.pending is not None for node in earlier_nodes):
            raise CascadeError("its columns are known only once the ops before it have run; to plan it, give values=")
        if any(isinstance(node, n.PythonStage) for node in earlier_nodes):
            raise CascadeError("finding its columns would call the functions before it twice; give values=")
        distinct = n.Unique(origin=origin, inputs=(narrowed(rows, [column]),), keys=(column,))
        ordered = n.Sort(
            origin=origin, inputs=(distinct,), order=(SortKey(column, nulls_last=True),), limit=MAX_PIVOT_VALUES + 1
        )
        values = self._evaluator.evaluate(self._optimize([], {"": ordered})).to_series()
        if len(values) > MAX_PIVOT_VALUES:
            raise CascadeError(f"{shown(column)!r} has over {MAX_PIVOT_VALUES:,} values; choose some with values=")
        return replace(pivot, values=tuple(values), are_found=True)

    def _bind_as_part_of(self, whole: Op, needed: Collection[n.Node], with_traps: Sequence[n.Node]) -> BoundOp:
        """Binds one of the ops into which `ops="groupings"` has divided a larger one.

        Each part optimizes all of the whole, and so finds the same filters and columns at every border. It then keeps
        only the stages between its own borders.
        """
        whole_roots = self._bind_whole(whole, needed)
        trap_origins = {node.origin for node in with_traps}
        self._stages_with_traps = [
            (trap, node) for trap, node in self._stages_with_traps if node.origin in trap_origins
        ]
        # Whether text may stand for categories depends on all that an op reads, which differs among the parts.
        bound = self._optimize(self._outputs, whole_roots, disabled={"categories_as_text"})
        borders = {node.name: node for node in bound.nodes if isinstance(node, n.Border)}
        handed_as = {output.name: _named_for_shape(output, borders[output.name]) for output in whole.borders}

        roots = {output.name: borders.get(output.name) or bound.roots[output.name] for output in self._outputs}
        run_for_outputs = set(inputs_first(roots.values()))
        for number, node in enumerate(bound.nodes):
            if node.trap and node.origin in trap_origins and node not in run_for_outputs:
                roots[f"trap {number}"] = node
        incoming = {borders[output.name] for output in self._request.op.upstream if output.name in borders}
        in_this_part = set(inputs_first(roots.values(), stop=incoming.__contains__))

        def without_border(node: n.Node, inputs: list[n.Node]) -> n.Node:
            if not isinstance(node, n.Border) or node not in in_this_part:
                return with_inputs(node, inputs)
            return self.sources.read_stored(handed_as[node.name]) if node in incoming else inputs[0]

        part_roots = rebuild(roots, without_border)
        return replace(bound, roots=part_roots, written={**part_roots, **whole_roots}, handed_as=handed_as)

    def _bind_whole(self, whole: Op, needed: Collection[n.Node]) -> dict[str, n.Node]:
        """Returns the roots of the undivided op, with a `Border` wherever one part hands rows to another."""
        stored_for_part = self._stored
        self._stored = {output.node: output for output in whole.upstream}
        border_names = {output.node: output.name for output in whole.borders}
        roots: dict[str, n.Node] = {}
        for node in inputs_first((output.node for output in whole.outputs), stop=self._stored.__contains__):
            self._bind_nodes([node])
            bound = self._bound[node]
            output_names = [output.name for output in whole.outputs if output.node is node]
            roots |= dict.fromkeys(output_names, bound)
            # What follows decides what the later stages see in this node's place.
            if node in border_names:
                self._bound[node] = n.Border(origin=node.origin, inputs=(bound,), name=border_names[node])
            elif output_names and node not in needed:
                self._bound[node] = n.TableSource(origin=node.origin, frame=empty(bound.schema))
            elif output_names and node in stored_for_part:
                self._bound[node] = self.sources.read_stored(stored_for_part[node])
        return roots

    def _optimize(self, outputs: Sequence[Output], roots: Roots, disabled: Collection[str] = ()) -> BoundOp:
        """Applies the rules, and checks what can be checked only once the used columns are known."""
        for output in outputs:
            if output.name in roots:
                with output.origin.blame():
                    check_storable(output.target, roots[output.name].schema)
        disabled = self._request.flow.disabled.union(disabled)
        if any(scan.snapshot.unreadable for scan in _scans(roots.values())):
            disabled -= {"prune_columns"}  # A column that cannot be read is an error only if the flow uses it.
        optimized, rewrites = optimize(roots, disabled, self._request.snapshots.memo)
        nodes = inputs_first(optimized.values())
        for scan in (node for node in nodes if isinstance(node, n.Scan)):
            for name in scan.columns:
                if name in scan.snapshot.unreadable:
                    raise scan.origin.error(scan.snapshot.unreadable[name])
            absent = scan.snapshot.partly_absent.items()
            self._partly_absent += ((name, where) for name, where in absent if name in scan.columns)
        self._check_objects(nodes)
        partly_absent = [*self.sources.partly_absent, *self._partly_absent]
        return BoundOp(outputs, optimized, roots, rewrites, trap_schemas(self._stages_with_traps), partly_absent)

    def _check_objects(self, nodes: Sequence[n.Node]) -> None:
        """Stored objects must have the tokens that this engine has, and objects in a key must encode canonically."""
        tokens = self._settings.tokens
        for node in nodes:
            with node.origin.blame():
                if isinstance(node, n.Scan) and any(map(has_objects, node.schema.values())):
                    for file, meanings in node.snapshot.tokens():
                        tokens.check_stored(meanings, file)
                keys = node.keys_by_input[0] if node.inputs else ()
                object_keys = [key for key in keys if has_objects(node.inputs[0].schema[key])]
                if object_keys and not any(codec.canonical for codec in tokens.codecs.values()):
                    raise not_canonical(object_keys[0], "objects")


def _named_for_shape(output: Output, border: n.Border) -> Output:
    """Adds a digest of the columns and filters that later stages have pushed down to a hand-off to its name.

    Rows that were handed over then do not serve after an edit to those stages.
    """
    written_before = {node.origin for node in inputs_first([output.node])}
    filters = (node for node in inputs_first([border]) if isinstance(node, n.Filter))
    pushed_down = (node.condition.serialized for node in filters if node.origin not in written_before)
    return replace(output, name=f"{output.name} {digest(*border.schema, *pushed_down)[:16]}")


def _scans(roots: Iterable[n.Node]) -> list[n.Scan]:
    return [node for node in inputs_first(roots) if isinstance(node, n.Scan)]


def _in_terms_of_sources(error: CascadeError, node: n.Node, scans: Sequence[n.Scan]) -> CascadeError:
    """A stage may fail on a column only because the files lack it, or because its type could not be read."""
    message = str(error)
    if re.search("[Nn]ull", message):  # A column whose type could not be read has the type Null.
        columns_read = {name for formula in node.formulas for name in formula.expr.meta.root_names()}
        for scan in scans:
            for name, cause in scan.snapshot.unreadable.items():
                if name in columns_read or repr(name) in message:
                    return node.origin.error(cause)
    if scans and re.search("no column|unable to find column|not found", message):
        source_names = dict.fromkeys(scan.snapshot.name for scan in scans)
        error.args = (f"{message} (the rows come from {', '.join(source_names)})",)
    return error
