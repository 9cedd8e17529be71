"""Digests of all that decides a node's rows, equal in every process. What cannot be described gets a random one."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from cascade_dagster.columns.frames import MIB, Schema, Size
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import Roots, inputs_first
from cascade_dagster.logical.identity import code_versions, describe, settings_of
from cascade_dagster.operators.python.calls import hooks_of
from cascade_dagster.user_code.digests import deciding_fields, digest
from cascade_dagster.user_code.identity import Identity, Scrutiny, identify
from cascade_dagster.user_code.parameter_reads import parameters_read

_MAX_HASHED_TABLE_BYTES = 32 * MIB

_before_calls: dict[Identity, Identity] = {}
"""For a function that has changed its own state in this process, what it was before it ran."""


def is_remembered(node: n.Node) -> bool:
    """Returns whether the node's calls are remembered by the value of their input.

    A batch function's are only if each result belongs to one row.
    """
    if isinstance(node, n.Each) and node.batch_format and node.output == "results":
        return False
    return isinstance(node, n.PythonStage) and bool(node.reuse)


def readable_params(function: object, params: Collection[str]) -> list[str]:
    """A function gets the parameters only through its hooks."""
    names: set[str] = set()
    for hook in hooks_of(function).values():
        read = parameters_read(hook)
        names.update(params if read is None else read)
    return sorted(names.intersection(params))


def _scrutiny(node: n.Node) -> Scrutiny:
    has_label = isinstance(node, n.PythonStage) and isinstance(node.reuse, str)
    return Scrutiny.LABELLED if has_label else Scrutiny.FULL


def _identify_function(stage: n.PythonStage) -> Identity:
    return identify(stage.function, _scrutiny(stage))


def _key(node: n.Node) -> object:
    """The planners copy nodes onto other inputs, which changes no digest. `Digests` keeps the fields' values alive."""
    if isinstance(node, n.PythonStage):
        return node.origin, type(node)
    if not node.inputs:
        return node
    return node.origin, type(node), *(id(value) for name, value in deciding_fields(node).items() if name != "inputs")


@dataclass
class Digests:
    """Of the nodes of one op, in one run."""

    params: Mapping[str, object]
    params_of_stages: Mapping[int, Collection[str]]
    """The parameters in each pipe stage's expressions, by the serial of its origin."""
    ambient_values: Mapping[str, object]
    """What else a function can read beside its rows, under names for the user."""
    settings: Mapping[str, str]
    """Those of the engine and the flow that are set."""
    traps: Mapping[str, Schema]
    has_python: bool
    """Whether hashing a large table in memory could spare calls to a function."""
    _by_node: dict[object, str] = field(default_factory=dict)
    _identities: dict[object, tuple[n.Node, Identity]] = field(default_factory=dict)
    _functions: dict[object, tuple[n.PythonStage, Identity]] = field(default_factory=dict)
    _tables: dict[n.Node, str] = field(default_factory=dict)

    @cached_property
    def _ambient(self) -> dict[str, str]:
        return {name: describe(value, is_exact=True) for name, value in self.ambient_values.items()}

    def _param_facts(self, names: Iterable[str]) -> dict[str, str]:
        return {f"the parameter `{name}`": describe(self.params[name], is_exact=True) for name in sorted(names)}

    def _ambient_of(self, node: n.Node) -> dict[str, str]:
        """Returns what the node's function can read beside its rows."""
        if isinstance(node, n.PythonStage):
            return self._param_facts(readable_params(node.function, self.params)) | self._ambient
        return self._param_facts(self.params) | self._ambient if node.why_it_always_runs and node.inputs else {}

    def of_node(self, node: n.Node) -> str:
        """Returns a digest of the node without its inputs, and of a source without its rows."""
        key = _key(node)
        if key not in self._by_node:
            identity = self._identify(node)
            self._identities[key] = node, identity
            before_calls = _before_calls.get(identity, identity)
            self._by_node[key] = uuid.uuid4().hex if identity.unknown else before_calls.with_releases
        return self._by_node[key]

    def _identify(self, node: n.Node) -> Identity:
        return identify(self._parts(node), _scrutiny(node))

    def of_function(self, stage: n.PythonStage) -> Identity:
        """Returns the identity of the stage's function alone, without the stage's options or the run's parameters."""
        if _key(stage) not in self._functions:
            self._functions[_key(stage)] = stage, _identify_function(stage)
        _, identity = self._functions[_key(stage)]
        return _before_calls.get(identity, identity)

    def note_effects_of_calls(self) -> None:
        """After a run whose functions were called in this very process, where they may have filled caches of their own.

        `reuse` promises that this changes no row, so the next run takes the functions for what they were before.
        """
        stages = [(node, before) for node, before in self._identities.values() if isinstance(node, n.PythonStage)]
        if not all(node.reuse for node, _ in stages):
            return
        changes = [(before, self._identify(node)) for node, before in stages]
        changes += [(before, _identify_function(stage)) for stage, before in self._functions.values()]
        for before, after in changes:
            was_edited = after.imported_text != before.imported_text
            if after != before and not (before.unknown or after.unknown or was_edited):
                _before_calls[after] = _before_calls.get(before, before)

    def why_unknown(self, node: n.Node) -> str | None:
        """Why the node's logic cannot be compared with the last run's, so that it has to run."""
        self.of_node(node)
        if (hidden := self._identities[_key(node)][1].unknown) is None:
            return None
        if not isinstance(node, n.PythonStage):
            return f"it uses {hidden} that cannot be compared with the last run's"
        remedy = 'a label, as in reuse="model 3", can stand for it'
        return f"its function uses {hidden} that cannot be compared with the last run's; {remedy}"

    def _parts(self, node: n.Node) -> object:
        trap = node.trap and (node.trap, node.origin.label, self.traps[node.trap.name])
        if isinstance(node, n.Scan):
            return [node.snapshot.reading, node.schema, node.hints, trap]
        if not node.inputs:
            return node.schema
        if isinstance(node, n.PythonStage) or node.why_it_always_runs:
            return [settings_of(node), trap, self._ambient_of(node)]
        return [settings_of(node), trap]

    def files(self, source: n.BoundSource) -> list[str]:
        """Returns the identities of the source's files, or one identity for all its rows."""
        if (files := source.files) is not None:
            return list(files)
        if source not in self._tables:
            self._tables[source] = self._digest_of_rows(source)
        return [self._tables[source]]

    def _digest_of_rows(self, source: n.BoundSource) -> str:
        if isinstance(source, n.TableSource) and (
            self.has_python or Size.of(source.frame).bytes <= _MAX_HASHED_TABLE_BYTES
        ):
            return describe(source.frame)
        return uuid.uuid4().hex

    def logic(self, root: n.Node) -> str:
        """Sources count only by their columns here, so the digest must also say which of them feeds what."""
        positions = {node: position for position, node in enumerate(inputs_first([root]))}
        nodes = (
            f"{type(node).__name__} {self.of_node(node)} {[positions[child] for child in node.inputs]}"
            for node in positions
        )
        return digest(*nodes)

    def without_rows(self, roots: Roots) -> dict[n.Node, str]:
        """Returns for each node a digest of its logic and of all that is upstream of it."""
        return code_versions(roots.values(), {node: self.of_node(node) for node in inputs_first(roots.values())})

    def with_rows(self, roots: Roots) -> dict[n.Node, str]:
        """Returns for each node a digest of its logic, of all that is upstream of it, and of its sources' rows."""
        with_files = {}
        for node in inputs_first(roots.values()):
            files = self.files(node) if isinstance(node, n.BoundSource) else []
            with_files[node] = digest(self.of_node(node), *files)
        return code_versions(roots.values(), with_files)

    def facts(self, root: n.Node) -> dict[str, str]:
        """Returns digests of the parts of the root's logic, under names that can tell the user which one changed."""
        facts: dict[str, str] = {}
        for node in inputs_first([root]):
            facts |= self._ambient_of(node)
            if node.formulas:
                facts |= self._param_facts(self.params_of_stages.get(node.origin.serial, ()))
            if isinstance(node, n.PythonStage):
                facts[f"the code of `{node.function_name}`"] = self.of_node(node)
            elif not node.inputs:
                facts[f"the columns of {node.origin}"] = digest(repr(node.schema))
            if isinstance(node, n.Scan):
                facts[f"the dialect of {node.origin}"] = describe(node.snapshot.reading)
        return facts
