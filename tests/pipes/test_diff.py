"""`cd.diff`, against plain Python."""

import random
from collections import Counter
from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest

import cascade_dagster as cd

NAN = float("nan")
VALUES = {
    "float": [None, NAN, 1.5],
    "text": [None, "", "a"],
    "list": [None, [], [None], [NAN], [1.0, NAN]],
    "struct": [None, {"x": None, "y": None}, {"x": NAN, "y": ["a"]}, {"x": NAN, "y": []}],
}


def changes(engine, old, new, on="id", **settings):
    return cd.diff(cd.from_table(old), cd.from_table(new), on=on).collect(engine=engine(workers=0, **settings))


@pytest.mark.parametrize("settings", [{}, {"partitions": 3, "spill_threshold": 5}])
@pytest.mark.parametrize("column", VALUES)
def test_every_pair_of_values(engine, column, settings):
    values = VALUES[column]
    pairs = [(before, after) for before in values for after in values]
    ids = [None, *range(1, len(pairs))]
    old = pl.DataFrame({"id": [*ids, -1], "v": [*(pair[0] for pair in pairs), None]})
    new = pl.DataFrame({"id": [*ids, -2], "v": [*(pair[1] for pair in pairs), None]})
    expected = [(key, "changed", *pair) for key, pair in zip(ids, pairs, strict=True) if repr(pair[0]) != repr(pair[1])]
    expected += [(-1, "removed", None, None), (-2, "added", None, None)]
    result = changes(engine, old, new, **settings)
    assert result.columns == ["id", "change", "v_old", "v_new"]
    assert sorted(map(repr, result.rows())) == sorted(map(repr, expected))


def test_whole_rows_are_compared_with_their_repeats(engine):
    draw = random.Random(1).choice
    old, new = (
        pl.DataFrame({name: [draw(values) for _ in range(400)] for name, values in VALUES.items()}) for _ in "12"
    )
    before, after = Counter(map(repr, old.rows())), Counter(map(repr, new.rows()))
    result = changes(engine, old, new, on=None, partitions=3).rows()
    assert {repr(row[:-2]): row[-1] for row in result if row[-2] == "added"} == after - before
    assert {repr(row[:-2]): row[-1] for row in result if row[-2] == "removed"} == before - after


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (pl.Series([1, 2], dtype=pl.Int8), pl.Series([1, 300]), [1]),
        (pl.Series([1, 2**53 + 1]), pl.Series([1.0, 2.0**53]), [1]),
        (pl.Series([Decimal("1.0"), Decimal("2.0")]), pl.Series([Decimal("1.00"), Decimal("2.01")]), [1]),
        (pl.Series(["a", "b"], dtype=pl.Categorical), pl.Series(["a", "c"]), [1]),
        (pl.Series([1, None]), pl.Series(["1", None]), [0]),
        (pl.Series([datetime(2025, 1, 1)] * 2), pl.Series([datetime(2025, 1, 1), None], dtype=pl.Datetime("ms")), [1]),
        (pl.Series([{"a": 1}, {"a": 1}]), pl.Series([{"b": None, "a": 1}, {"b": 2, "a": 1}]), [1]),
    ],
)
def test_a_column_whose_type_changed(engine, before, after, changed):
    old = pl.DataFrame({"id": pl.Series([0, 1], dtype=pl.Int32), "v": before})
    result = changes(engine, old, pl.DataFrame({"v": after, "id": [0, 1]}))
    assert result["id"].to_list() == changed
    assert result.dtypes[2:] == [before.dtype, after.dtype]


def test_a_column_that_one_side_lacks_is_null_there(engine):
    result = changes(engine, {"id": [1, 2, 3], "gone": [1, None, None]}, {"id": [1, 2, 3], "fresh": [None, None, 5]})
    assert result.columns == ["id", "change", "gone_old", "fresh_new"]
    assert result.sort("id").rows() == [(1, "changed", 1, None), (3, "changed", None, 5)]


def test_tables_of_only_keys(engine):
    assert changes(engine, {"id": [NAN, 0.0]}, {"id": [NAN, -0.0, 1.0]}).rows() == [(1.0, "added")]


@pytest.mark.parametrize("repeated", [1, None])
def test_a_repeated_key_is_refused(engine, repeated):
    with pytest.raises(cd.CascadeError, match="one row for each id among the new rows"):
        changes(engine, {"id": [5]}, {"id": [repeated, repeated, 5]})


def test_a_sorted_output_can_be_compared_and_referred_to():
    model = cd.from_table({"k": [2, 1], "v": [5, 6]}).sort("k")
    other = cd.from_table({"k": [1, 3], "v": [6, 7]})
    outputs = {
        "model": model,
        "by_key": cd.diff(model, other, on="k").sort("k"),
        "by_row": cd.diff(model, other).sort("k"),
        "checked": other.expect_references("k", among=model, warn=True, name="known"),
    }
    result = cd.Engine(workers=0).run(cd.Flow("sorted", outputs))
    assert result.table("model")["k"].to_pylist() == [1, 2]
    for name in ("by_key", "by_row"):
        assert pl.DataFrame(result.table(name)).select("k", "change").rows() == [(2, "removed"), (3, "added")]
    assert result.checks == {"known": 1}
