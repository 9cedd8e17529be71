"""The key index of an input of a keyed region: the keys that each of its files has, with a digest of their rows.

It tells which files to read for a key. When a file is replaced, the digests tell which of its keys really changed.
"""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.hidden import hidden
from cascade_dagster.incremental import differences, regions, states
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.graph import narrowed

_DIGEST = hidden("digest")


def index_of(rows: n.Node, columns: Keys, stage: Origin) -> n.Node:
    """A key's digest is the sum of its rows' hashes, so it depends neither on their order nor on their files."""
    origin, names = regions.internal_origin(stage, "key index"), regions.key_names(len(columns))
    summable_hash = differences.row_hash(rows.schema).cast(pl.Int128)
    values = dict(zip(names, map(pl.col, columns), strict=True)) | {_DIGEST: summable_hash}
    hashed = regions.for_internal_use(differences.computed(rows, values, keeps_rest=False))
    totals = {_DIGEST: differences.Total(_DIGEST)}
    entries = states.partial(n.Aggregate(origin=origin, inputs=(hashed,), keys=names, aggregations=totals))
    assert isinstance(entries, n.Partial)
    return replace(entries, keeps_files_apart=True)


def changed_keys(removed: n.Node, added: n.Node, names: Keys) -> n.Node:
    """Returns the keys whose rows differ, given the entries that an index lost and gained."""
    (digest,) = (name for name in added.schema if name not in names)
    return narrowed(differences.net_totals([added], [removed], names, nonzero=digest), names)
