"""A left join that keeps only its unmatched rows is an anti join, which needs nothing of the right but its keys."""

from dataclasses import replace

import polars as pl

from cascade_dagster.logical.core import core_form
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.graph import Roots, inputs_first, narrowed, rebuild, use_counts, with_inputs
from cascade_dagster.logical.nodes import Compute, Filter, Join, Node, Pick


def anti_join(roots: Roots) -> Roots:
    """Declines unless the tested column is null only in unmatched rows: a right key, or a constant."""
    uses = use_counts(roots)

    def build(node: Node, inputs: list[Node]) -> Node:
        tested = node.condition.tests_null if isinstance(node, Filter) else None
        if tested is None:
            return with_inputs(node, inputs)
        old, join, projection = node.inputs[0], inputs[0], None
        if isinstance(old, Pick) and isinstance(join, Pick) and uses[old] == 1:
            projection, tested = join, join.passes[tested]
            old, join = old.inputs[0], join.inputs[0]
        if not (isinstance(join, Join) and join.how == "left" and uses[old] == 1 and _marks_a_match(join, tested)):
            return with_inputs(node, inputs)
        unmatched = core_form(replace(join, how="anti"), {})
        padding = (
            pl.lit(None, dtype).alias(name) for name, dtype in join.schema.items() if name not in unmatched.schema
        )
        padded = Compute(origin=join.origin, inputs=(unmatched,), values=tuple(map(Formula, padding)), keeps_rest=True)
        result = narrowed(padded, list(join.schema))
        return with_inputs(projection, [result]) if projection else result

    return rebuild(roots, build)


def _marks_a_match(join: Join, column: str) -> bool:
    left, right = join.inputs
    if column in left.schema or join.observes_rows or join.nearest:
        return False
    if column in join.keys[1]:
        return not join.nulls_equal
    for node in reversed(inputs_first([right], stop=lambda node: not isinstance(node, Compute | Pick))):
        if isinstance(node, Compute) and column in node.makers and not (value := node.makers[column]).reads:
            return not value.calls_python and pl.select(value.expr).item() is not None
        if not isinstance(node, Compute | Pick) or column not in node.passes:
            break
        column = node.passes[column]
    return False
