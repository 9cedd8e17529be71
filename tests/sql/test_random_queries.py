import pytest
from generators.random_queries import compare


@pytest.mark.parametrize("seeds", [range(100, 250, 15), pytest.param(range(251, 550, 6), marks=pytest.mark.slow)])
def test_random_queries_agree_with_duckdb(seeds):
    endings = list(map(compare, seeds))
    assert endings.count("same rows") > len(endings) / 3
