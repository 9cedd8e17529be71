import os
import uuid

import polars as pl
import pytest
from oracles.rows import table

import cascade_dagster as cd

pytestmark = pytest.mark.cluster


def on_ray(nodes, folder, pipe):
    engine = cd.Engine(folder, ray_address=nodes.address, memory="1GB")
    return pl.DataFrame(engine.run(cd.Flow("test", {"out": pipe})).table("out"))


def test_stages_take_turns_on_the_one_gpu_and_fail_without_any(nodes, tmp_path):
    class Model:
        def setup_worker(self, params):
            self.load = f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}: {uuid.uuid4()}"

        def __call__(self, x):
            return self.load

    rows = table(x=list(range(20_000)))
    branches = [rows.each(Model(), ["x"], {"load": str}, gpus=1, workers=workers) for workers in (1, None)]
    with pytest.raises(cd.CascadeError, match="needs gpus=1, and no node"):
        on_ray(nodes, tmp_path, branches[0])
    with_gpu = nodes.add(gpus=1)
    try:
        loads = on_ray(nodes, tmp_path, cd.merge(*branches))["load"].value_counts()
    finally:
        nodes.remove(with_gpu)
    assert loads["count"].to_list() == [20_000, 20_000] and loads["load"].str.starts_with("GPU 0").all()


def test_workers_compile_a_function_again_when_a_value_that_it_uses_has_changed(nodes, tmp_path):
    import numba

    factor = 2
    scaled = numba.njit(lambda value: factor * value)
    total = numba.njit(lambda key, group: scaled(group.v.sum()))
    for factor in (2, 3):
        totals = table(k=[1, 1, 2], v=[1, 2, 4]).group_by("k").buffer(total, {"total": int})
        assert sorted(on_ray(nodes, tmp_path, totals).rows()) == [(1, 3 * factor), (2, 4 * factor)]
