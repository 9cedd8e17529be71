import os
import uuid

import polars as pl
import pytest
from oracles.rows import table

import cascade_dagster as cd


class Model:
    def setup_worker(self, params):
        self.load = f"{os.getpid()} {uuid.uuid4()}"

    def __call__(self, *arguments):
        return self.load


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "options"),
    [("each", {"workers": 1}), ("buffer", {"workers": 1}), ("each", {"gpus": 1})],
)
def test_one_worker_loads_the_model_once_while_the_other_stages_use_all(tmp_path, stage, options):
    rows = table(x=list(range(20_000))).each(lambda x: os.getpid(), ["x"], {"before": int})
    if stage == "each":
        scored = rows.each(Model(), ["x"], {"load": str}, **options)
    else:
        scored = rows.group_by("x", "before").buffer(Model(), {"load": str}, **options)
    flow = cd.Flow("f", {"out": scored.each(lambda x: os.getpid(), ["x"], {"after": int})})
    out = pl.DataFrame(cd.Engine(tmp_path, workers=2).run(flow).table("out"))
    assert out["x"].sort().to_list() == list(range(20_000))
    assert [out[name].n_unique() for name in ("before", "load", "after")] == [2, 1, 2]


@pytest.mark.slow
def test_a_reserved_worker_that_dies_is_replaced_and_a_failure_ends_the_run(run, tmp_path):
    def dies_once(x):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return 1 // x

    assert run(table(x=[1]).filter(dies_once, workers=1), workers=2).table("out")["x"].to_pylist() == [1]
    with pytest.raises(cd.CascadeError, match="ZeroDivisionError"):
        run(table(x=[0]).filter(dies_once, workers=1), workers=2)


@pytest.mark.parametrize("options", [{"workers": 0}, {"gpus": -1}, {"gpus": 1.5}, {"gpus": "1"}])
def test_impossible_resources_are_refused(options):
    with pytest.raises(cd.CascadeError, match=f"{next(iter(options))} must be"):
        table(x=[1]).each_batch(abs, **options)
