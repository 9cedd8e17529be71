"""Checks of data: uniqueness, references, windows, warnings and names."""

from collections import Counter

import polars as pl
import pytest

import cascade_dagster as cd

ROWS = {"id": [1, 1, 2, None, None, 3], "shop": [7, 8, None, 7, 9, 7]}
CHECKS = {
    "unique": (lambda rows, **options: rows.expect_unique("id", **options), [0, 1, 3, 4]),
    "pairs": (lambda rows, **options: rows.expect_unique(["id", "shop"], **options), []),
    "references": (
        lambda rows, **options: rows.expect_references("shop", cd.from_table({"n": [7, 7, None]}), **options),
        [1, 4],
    ),
    "itself": (lambda rows, **options: rows.expect_references("id", rows.filter(pl.col("shop") > 0), **options), [2]),
    "window": (lambda rows, **options: rows.expect(pl.col("shop") == pl.max("shop").over("id"), **options), [0, 2, 3]),
    "plain": (lambda rows, **options: rows.expect(pl.col("id") > 1, **options), [0, 1, 3, 4]),
}


def rows_of(table):
    return Counter(pl.from_arrow(table).select("id", "shop").rows())


@pytest.mark.parametrize("kind", CHECKS)
def test_a_check_fails_traps_or_warns(kind, run, caplog):
    check, failing = CHECKS[kind]
    rows, every = cd.from_table(ROWS), list(zip(*ROWS.values(), strict=True))
    bad = Counter(every[row] for row in failing)

    trapped = run(check(rows, name="mine", trap=cd.Trap("bad", 1)), workers=0, partitions=3)
    assert trapped.trap("bad").column_names == [*ROWS, "trap_stage", "trap_error"]
    assert (rows_of(trapped.trap("bad")), rows_of(trapped.table("out"))) == (bad, Counter(every) - bad)

    warned = run(check(rows, warn=True).named("mine"), workers=0)
    assert (warned.table("out").column_names, rows_of(warned.table("out"))) == (list(ROWS), Counter(every))
    assert warned.checks == trapped.checks == {"mine": len(failing)}
    assert (f"{len(failing)} rows fail the check" in caplog.text) == bool(failing)

    assert run(check(rows), flow={"assertions": "none"}, workers=0).table("out").num_rows == 6
    if failing:
        with pytest.raises(cd.CascadeError, match=f"In all, {len(failing)} of 6 rows fail"):
            run(check(rows).filter(pl.col("id") == 3).select("shop"), workers=0)


@pytest.mark.slow
def test_checks_in_dagster(materialize):
    rows = cd.from_table(ROWS).expect_unique("id", warn=True).expect(pl.len().over("shop") < 9, name="small shops")
    rows = rows.expect_references("shop", cd.from_table({"shop": [7, 8]}, name="shops"), trap="bad")
    assets = cd.flow_assets(cd.Flow("f", {"out": rows.expect(pl.col("id").fill_null(1) > 0)}))
    results = {
        check.check_name: check for check in materialize(assets, settings={"workers": 0}).get_asset_check_evaluations()
    }
    expected = {"expect_unique_id": 4, "small_shops": 0, "expect_references_shop": 1, "expect_id": 0}
    assert {name: results[name].metadata["failed_rows"].value for name in expected} == expected
    assert not results["expect_unique_id"].passed
    descriptions = {spec.name: spec.description for spec in assets.check_specs}
    assert "one row for each id" in descriptions["expect_unique_id"]
    assert "among the keys of shops" in descriptions["expect_references_shop"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"warn": True}, {"trap": "bad"}], ids=str)
@pytest.mark.parametrize("kind", ["unique", "references", "growing references"])
def test_later_days_read_little_and_count_everything(kind, options, engine, tmp_path):
    def land(table, day, ids):
        (tmp_path / table).mkdir(exist_ok=True)
        pl.DataFrame({"id": ids, "day": day}).write_parquet(tmp_path / table / f"{day}.parquet")

    def land_day(day):
        land("rows", day, [*range(1000 * day, 1000 * day + 1000), 1000 * day - 1])
        if kind == "growing references":  # Its first key was missing the day before.
            land("known", day, list(range(1000 * day - 1, 1000 * day + 998)))

    land("known", -1, [key for key in range(20_000) if key % 100] if kind == "references" else [-5])
    rows = cd.read_parquet(tmp_path / "rows")
    known = cd.read_parquet(tmp_path / ("known/-1.parquet" if kind == "references" else "known"))
    checked = (
        rows.expect_unique("id", **options) if kind == "unique" else rows.expect_references("id", known, **options)
    )
    flow = cd.Flow("f", {"out": checked})
    for day in range(8):
        land_day(day)
    for day in range(8, 12):
        land_day(day)
        result = engine(workers=0).run(flow)
        ids = pl.read_parquet(tmp_path / "rows")["id"]
        fails = (
            ids.is_duplicated() if kind == "unique" else ~ids.is_in(pl.read_parquet(tmp_path / "known")["id"].implode())
        )
        assert list(result.checks.values()) == [fails.sum()]
        assert sorted(result.table("out")["id"].to_pylist()) == sorted(ids if "warn" in options else ids.filter(~fails))
        assert day == 8 or result.metrics.source_rows <= 4100, result.plan
    (tmp_path / "rows/3.parquet").unlink()
    assert engine(workers=0).run(flow).checks == engine(workers=0).run(flow, refresh=True).checks
