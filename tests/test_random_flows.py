import tempfile
from collections import Counter

from hypothesis import given, settings, strategies as st
from random_flows import compare, compare_as_one_query


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_random_flows_give_duckdbs_rows(seed):
    with tempfile.TemporaryDirectory() as folder:
        compare(seed, folder)


def test_random_flows_really_split_and_spill(tmp_path_factory):
    seen = Counter()
    for seed in range(40):
        seen += compare(seed, tmp_path_factory.mktemp("flow"), partitions=5, spill_threshold=4)
    assert min(seen[what] for what in ("shuffled", "split", "spilled", "trapped")) >= 5


def test_flows_that_once_failed(tmp_path_factory):
    for seed in (977, 1252, 5034):
        compare(seed, tmp_path_factory.mktemp("flow"))


def test_random_flows_as_one_query(tmp_path_factory):
    seen = sum((compare_as_one_query(seed, tmp_path_factory.mktemp("flow")) for seed in range(200)), Counter())
    assert seen["one_query"] >= 5
