"""The counts in a plan's drawing add up, whatever the planner moved, copied, split or reused."""

import random
import shutil
from collections import Counter

import polars as pl
import pytest
from generators.random_flows import TECHNIQUES, Drawn, scaled_down
from oracles.drawings import boxes, check_counts

import cascade_dagster as cd

k, v = pl.col("k"), pl.col("v")


def check_flow(seed, folder):
    """Runs a drawn flow, again with nothing changed, and again with more files. Returns what the drawings showed."""
    drawn, draw, seen = Drawn(seed, folder), random.Random(seed), Counter()
    disabled = [name for name in TECHNIQUES if draw.random() < 0.08]
    flow = drawn.flow(disable=disabled, ops="groupings" if seed % 3 == 0 else "outputs")
    settings = {"partitions": draw.choice([None, None, 5]), "spill_threshold": draw.choice([None, None, 4])}
    engine = cd.Engine(folder / "storage", workers=0, key_sets=drawn.key_sets, **settings)
    with scaled_down(is_large=draw.random() < 0.5):
        for step in ("first", "same", "more"):
            if step == "more":
                for path in sorted(folder.glob("source*/1.parquet"))[:2]:
                    shutil.copy(path, path.with_name("2.parquet"))
            result = engine.run(flow)
            drawing = result.plan.to_svg()
            try:
                seen["compared"] += check_counts(drawing)
                for box in boxes(drawing):
                    seen.update(dimmed=box.is_dimmed, partly="partly reused" in box.text, moved="moved" in box.text)
                    if step == "first":
                        assert "reused" not in box.text
                        assert box.kind not in drawn.expected or box.rows == drawn.expected[box.kind].num_rows, box.text
            except AssertionError as error:
                error.add_note("\n".join([f"seed {seed}, run {step}, {disabled}, {settings}", *drawn.steps]))
                raise
    return seen


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 80), marks=pytest.mark.slow)], ids=str)
def test_the_drawn_counts_of_random_flows_add_up(tmp_path_factory, seeds):
    seen = sum((check_flow(seed, tmp_path_factory.mktemp("flow")) for seed in seeds), Counter())
    assert seen["compared"] > 2 * len(seeds) and seen["dimmed"] and seen["partly"], seen


def test_a_filter_is_drawn_where_it_ran_and_each_copy_of_a_stage_with_its_own_count(engine, tmp_path):
    pl.DataFrame({"k": range(100), "v": range(100)}).write_parquet(tmp_path / "in.parquet")
    rows = cd.read_parquet(tmp_path / "in.parquet").with_columns(w=v + 1)
    both = cd.merge(rows.filter(k < 10), rows)
    drawing = engine(workers=0).run(cd.Flow("f", {"out": both})).plan.to_svg()
    computed = {(box.inputs[0].kind, box.rows) for box in boxes(drawing) if box.kind == "with_columns"}
    assert computed == {("filter", 10), ("in.parquet", 100)} and check_counts(drawing) == 5


def test_a_partly_reused_stage_gives_its_new_rows_and_all_its_rows(engine, tmp_path):
    (tmp_path / "in").mkdir()
    doubled = cd.read_parquet(tmp_path / "in").each(lambda v: 2 * v, "v", {"w": int}, reuse=True)
    flow = cd.Flow("f", {"out": doubled.sort("w")})
    for number, rows in enumerate((30, 20)):
        pl.DataFrame({"v": range(rows)}).write_parquet(tmp_path / f"in/{number}.parquet")
        drawn = {box.kind: box for box in boxes(engine(workers=0).run(flow).plan.to_svg())}
    assert {kind: box.rows for kind, box in drawn.items()} == {"in": 20, "each": 20, "sort": 50, "out": 50}
    assert "partly reused: 50 rows in all" in drawn["each"].text and "reused" not in drawn["sort"].text
