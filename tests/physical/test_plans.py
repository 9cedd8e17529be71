"""The physical planner's choices, as the text under `plans/`: a logical plan, and then its stages.

A case sets `out`, and may set the engine's `settings` and techniques to `disable`.
With `runs = True` it shows the plan as it was in the end, after all that the stages measured.
"""

from pathlib import Path

import polars as pl
import pytest
from kits.logical_plans import plan_text
from kits.plan_cases import cases_in

import cascade_dagster as cd
from cascade_dagster.operators.join.runtime_filter import BloomFilter, RuntimeFilter
from cascade_dagster.operators.scan.reading import ReadFiles
from cascade_dagster.physical.nodes import Planned, Union


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`sales` is in the order of `id` and `day`, and its customers and shops are scattered."""
    folder, number = tmp_path_factory.mktemp("tables"), pl.int_range(2_400_000)
    tables = {
        "sales": pl.select(
            id=number, day=number // 2400, customer=number * 7919 % 1_200_007, shop=number * 31 % 100, total=number % 13
        ),
        "returns": pl.select(id=number * 7919 % 2_400_001, reason=number % 5),
        "members": pl.select(customer=pl.int_range(30_000) * 40, level=1),
        "shops": pl.select(shop=pl.int_range(100), region=pl.int_range(100) % 10),
        "holidays": pl.select(day=pl.int_range(3), kind=1),
    }
    for name, rows in tables.items():
        rows.write_parquet(folder / f"{name}.parquet", row_group_size=100_000, compression="uncompressed")
    return folder


def operator_lines(operator, depth):
    """Yields a line for each operator that a task runs, above its inputs."""
    name, detail = type(operator).__name__, operator.tag.role
    if isinstance(operator, RuntimeFilter):
        detail = f"on {', '.join(operator.keys if isinstance(operator, BloomFilter) else operator.spec.keys[0])}"
    elif isinstance(operator, ReadFiles):
        detail = f"{', '.join(operator.schema)}; {operator.size.rows:,.0f} rows"
    if not isinstance(operator, Planned) or isinstance(operator, Union):
        yield f"{'  ' * depth}{name}: {detail}"
        depth += 1
    for child in operator.inputs:
        yield from operator_lines(child, depth)


def stage_lines(plan):
    stages = [stage for stage in plan.stages if stage.kind != "sample"]
    numbers = {stage.id: number for number, stage in enumerate(stages, 1)}
    for stage in stages:
        keys = f" on {stage.shuffle}" if stage.shuffle else ""
        inputs = ", ".join(str(numbers[source]) for source in stage.inputs)
        yield f"Stage {numbers[stage.id]}: {stage.kind}{keys}" + (f", reading {inputs}" if inputs else "")
        for pipeline in stage.pipelines:
            yield from operator_lines(pipeline, 1)
    if plan.choices:
        yield f"Chosen: {'; '.join(choice.chosen for choice in plan.choices)}"


@pytest.mark.parametrize("case", cases_in(Path(__file__).parent / "plans"), ids=str)
def test_plans(case, folder, engine):
    def plans_of(case):
        variables = case.execute(**{path.stem: cd.read_parquet(path) for path in folder.iterdir()})
        settings = {"memory": "256MB", "workers": 2, **variables.get("settings", {})}
        flow = cd.Flow("test", {"out": variables["out"]}, disable=["reuse", *variables.get("disable", ())])
        plan = engine(**settings).run(flow).plan if variables.get("runs") else engine(**settings).plan(flow)
        (op_plan,) = plan.runs.values()
        (physical,) = op_plan.physical
        return {"logical": plan_text({"out": op_plan.planned[-1]}), "physical": "\n".join(stage_lines(physical))}

    case.check(plans_of)
