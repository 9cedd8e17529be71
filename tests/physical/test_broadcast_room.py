"""Which joins of a pipeline get the room for broadcast sides. Only the sizes are large, and nothing runs."""

from dataclasses import replace

import polars as pl
from oracles.rows import table

from cascade_dagster.columns.frames import MIB, Size
from cascade_dagster.driver.stages.statistics import gather
from cascade_dagster.logical.graph import rebuild, with_inputs
from cascade_dagster.logical.lowering import lower
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.join.joins import broadcast_bytes
from cascade_dagster.physical.options import Options
from cascade_dagster.physical.planner import plan
from cascade_dagster.physical.query import Query, Target
from cascade_dagster.physical.statistics import Measured, Sample

BUDGET = Budget(512 * MIB, 2, is_one_machine=True)
FACTS = Size(1e8, 1.6e9)


def taking(share):
    """Returns the size of a table that takes this share of the room, when it is broadcast."""
    one_row = Size(1, 200)
    return one_row * (share * BUDGET.shared_limit / broadcast_bytes(one_row))


def strategies(pipe, sizes, sampled_keys=1000):
    """Returns how each join is done, if the sources have these sizes and any sample finds so many keys."""
    roots = rebuild({"out": pipe.node}, lambda node, inputs: lower(with_inputs(node, inputs), {}))
    query = Query(roots, {"out": Target(roots["out"].origin)})
    known = gather(query, BUDGET)
    sources = {
        node: replace(source, size=size) for (node, source), size in zip(known.sources.items(), sizes, strict=True)
    }
    known = replace(known, sources=sources)
    options = Options("op", BUDGET, disabled=["bloom", "pass_keys"])
    sample = Measured(sizes[0], sample=Sample(sizes[0], rows=10**6, distinct=sampled_keys))
    samples = {stage.id: sample for stage in plan(query, known, options).stages if stage.kind == "sample"}
    choices = plan(query, replace(known, stages=samples), options).choices
    return [(choice.chosen, "left" in choice.reason) for choice in choices if choice.chosen in ("HashJoin", "CoGroup")]


def star(*sizes, **options):
    rows = table(**{f"key{number}": [1] for number in range(len(sizes))})
    for number in range(len(sizes)):
        rows = rows.join(table(**{f"key{number}": [1], f"value{number}": [1]}), on=f"key{number}")
    return [chosen for chosen, _ in strategies(rows, [FACTS, *sizes], **options)]


def test_tiny_sides_are_broadcast_however_little_room_is_left():
    assert star(taking(0.99), *[taking(0.1)] * 4) == ["HashJoin"] * 5


def test_of_two_sides_that_do_not_fit_together_the_first_is_shuffled_while_the_rows_are_narrow():
    assert star(taking(0.7), taking(0.7)) == ["CoGroup", "HashJoin"]
    assert star(taking(0.4), taking(0.4)) == ["HashJoin", "HashJoin"]


def test_a_join_that_drops_most_rows_keeps_the_room():
    assert star(taking(0.7), taking(0.7), sampled_keys=900_000) == ["HashJoin", "CoGroup"]


def test_a_semi_join_with_a_condition_builds_on_its_few_left_rows():
    pipe = table(k=[1], x=[1]).join(table(k=[1], y=[1]), on="k", how="semi", where=pl.col("x") != pl.col("y"))
    assert strategies(pipe, [Size(200_000, 3.2e6), Size(850_000, 8e6)]) == [("CoGroup", True)]
