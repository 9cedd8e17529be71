"""What an asset's page must say wherever its table lies and its tasks run, by counts made in plain Python."""

from collections import Counter

import polars as pl
from kits.dagster_kit import QUIET, checks, made

import cascade_dagster as cd
from oracles.drawings import boxes, check_counts


def check_pages_of_a_merge(materialize, folder, target, settings=None):
    """Merges each key's count of orders into the target, on three days. Another flow then reads the target."""
    sizes = cd.read_parquet(folder).group_by("k").buffer(lambda key, group: len(group), {"n": int})
    sink = target.sink(sizes, "merge", on="k", delete=pl.col("n") == 2)
    assets = cd.flow_assets(cd.Flow("orders", {"sizes": sink}), thresholds=cd.Thresholds(spill_mib=0))
    options = {"settings": {"partitions": 8, "spill_threshold": 5000, **(settings or {})}, "run_config": QUIET}
    folder.mkdir()
    orders, before = [], {}
    for day, keys in enumerate([[7] * 12_000 + list(range(100, 3100)), [7, 100, 101, 102, 5000, 5001], []]):
        if keys:
            pl.DataFrame({"k": keys}).write_parquet(folder / f"{day}.parquet")
        orders += keys
        after = {key: count for key, count in Counter(orders).items() if count != 2}
        added, removed = len(after.keys() - before.keys()), len(before.keys() - after.keys())
        updated = sum(after[key] != before[key] for key in after.keys() & before.keys())
        result = materialize(assets, **options)
        page, before = made(result)["sizes"], after

        assert (page["rows_added"], page["rows_updated"], page["rows_removed"]) == (added, updated, removed)
        assert page["summary"].startswith(f"{added:,} rows added, {updated} updated and {removed} removed")
        assert page.get("dagster/row_count", len(after)) == len(after) == len(target.rows())
        assert page["source_rows"] == len(orders) and page["hot_keys"].records[0].data["rows"] == orders.count(7)
        assert checks(result) == {"sizes:skew": False, "sizes:spill": False} and "the hot key 7" in page["summary"]
        assert page["skew_rows"] == len(orders) and page["spill_files"] and check_counts(page["plan_drawing"])
        source, *later = boxes(page["plan_drawing"])
        assert source.rows == len(orders) and {box.rows for box in later} == {len(set(orders))}

    large = cd.Flow("large", {"large": target.read().filter(pl.col("n") % 2 == 1)})
    page = made(materialize(cd.flow_assets(large), **options))["large"]
    odd = sum(count % 2 for count in before.values())
    assert [box.rows for box in boxes(page["plan_drawing"])] == [len(before), odd, odd]
    assert (page["source_rows"], page["dagster/row_count"]) == (len(before), odd)
