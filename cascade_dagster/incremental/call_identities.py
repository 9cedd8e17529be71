"""The key of a function's remembered calls: all that decides their results, other than their input's value.

Nothing of the flow is in it, and no release of this package, Python or Polars. It is part of the stored format, since a
change to it makes every user pay for all their calls again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from cascade_dagster.columns.frames import Schema, has_objects
from cascade_dagster.incremental.digests import Digests, is_remembered, readable_params
from cascade_dagster.logical import nodes as n
from cascade_dagster.operators.python.call_keys import type_name
from cascade_dagster.pipes.running import KeySet
from cascade_dagster.user_code.digests import digest
from cascade_dagster.user_code.identity import Scrutiny, identify, reached_by
from cascade_dagster.user_code.objects.tokens import TokenRegistry


@dataclass(frozen=True)
class CallIdentity:
    key: str
    key_sets: frozenset[str]
    """Those whose contents the key covers."""


def call_identity(
    stage: n.Node, digests: Digests, params: Mapping[str, Any], key_sets: Mapping[str, str], tokens: TokenRegistry
) -> CallIdentity | None:
    """Returns None if the stage's calls cannot be remembered. `key_sets` has a digest of each set's contents."""
    if not (isinstance(stage, n.Each | n.Buffer) and is_remembered(stage)):
        return None
    function = digests.of_function(stage)
    names = _readable_key_sets(stage.function, key_sets)
    values = [(name, params[name]) for name in readable_params(stage.function, params)]
    ambient: list[object] = [values, [(name, key_sets[name]) for name in names]]
    signature, schemas = _signature(stage)
    if any(has_objects(dtype) for schema in schemas for dtype in schema.values()):
        ambient.append([(token, *vars(codec).values()) for token, codec in sorted(tokens.codecs.items())])
    context = identify(ambient, Scrutiny.FULL)
    if function.unknown or context.unknown:
        return None
    # A label stands for what the function fetches, and so also for the release of the client that fetches it.
    code = [function.code, stage.reuse] if isinstance(stage.reuse, str) else [function.with_releases]
    return CallIdentity(digest(*code, context.code, ascii(signature)), frozenset(names))


def _signature(stage: n.Each | n.Buffer) -> tuple[list[object], list[Schema]]:
    """Returns how the function is called and its results are read, and the schemas of both."""
    if isinstance(stage, n.Buffer):
        schemas = [*(child.schema for child in stage.inputs), stage.declares]
        orders = [[(key.column, key.descending, key.nulls_last) for key in order] for order in stage.orders]
        return ["buffer", stage.keys, orders, *map(_named_types, schemas)], schemas
    columns = stage.inputs[0].schema
    args = tuple(columns) if stage.args is None else stage.args
    schemas = [{name: columns[name] for name in args}, stage.declared(columns)]
    if stage.batch_format:
        return ["batch", stage.batch_format, *map(_named_types, schemas)], schemas
    # A row function sees no names, and gives one only to tell several results apart.
    arguments = [type_name(columns[name], as_python_sees_it=True) for name in args]
    results = _named_types(schemas[1])
    return ["row", arguments, results if len(results) > 1 else [dtype for _, dtype in results]], schemas


def _named_types(schema: Schema) -> list[tuple[str, str]]:
    return [(name, type_name(dtype)) for name, dtype in schema.items()]


def _readable_key_sets(function: object, key_sets: Collection[str]) -> list[str]:
    """Returns the sets that the function holds, and if it makes its own `KeySet`, those whose names it spells.

    It may read others, by a computed name or inside a library. Tasks see that, and do not store such calls.
    """
    if not key_sets:
        return []
    reached = reached_by([function])
    names = {value.name for value in reached.objects if type(value) is KeySet}
    if "KeySet" in reached.names:
        names |= reached.names.intersection(key_sets) or set(key_sets)
    return sorted(names.intersection(key_sets))
