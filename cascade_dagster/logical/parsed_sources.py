"""Sources that must be parsed, such as CSV and JSON. One with many readers is parsed once, and its rows are stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cascade_dagster.connectors.files.datasets import Dataset, Files
from cascade_dagster.connectors.sources import Source
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.ops import Op

MIN_READERS_TO_PARSE_ONCE = 4
"""For fewer, parsing only the columns that each needs costs about as much as storing the rows and reading them back."""


def is_parsed(node: n.Node) -> bool:
    """Returns whether the node is a scan of files that do not record their values' types."""
    if not (isinstance(node, n.Scan) and isinstance(node.snapshot, Dataset)):
        return False
    return any(not member.format.keeps_types for member in node.snapshot.members[:1])


def folder_columns(node: n.Node) -> set[str]:
    """Returns the columns of a parsed scan by which a filter can rule out whole files."""
    assert isinstance(node, n.Scan) and isinstance(node.snapshot, Dataset)
    return set(node.snapshot.members[0].constants.columns)


def nodes_that_parse_together(ops: Sequence[Op]) -> list[list[n.Node]]:
    """Returns, for each parsed source that many ops read, a node of each of those ops.

    An op that also waits for another op or asset is left out, so that uniting them makes none wait for more.
    """
    readers = defaultdict[Source, list[n.Node]](list)
    for op in ops:
        if op.upstream or any(isinstance(node, n.AssetSource) for node in op.sources):
            continue
        external = [node for node in op.sources if isinstance(node, n.ExternalSource)]
        for source in {node.source for node in external if _is_parsed_source(node.source)}:
            if not any(node.deps for node in external if node.source != source):
                readers[source].append(op.nodes[-1])
    return [nodes for nodes in readers.values() if len(nodes) >= MIN_READERS_TO_PARSE_ONCE]


def _is_parsed_source(source: Source) -> bool:
    return isinstance(source, Files) and not source.format.keeps_types
