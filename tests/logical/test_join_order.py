"""What the rules that go by estimates do to whole runs: the rows between joins, the reading, and the next day."""

import duckdb
import polars as pl
import pytest
from oracles.rows import bag

import cascade_dagster as cd
from cascade_dagster.logical.estimates.sources import SourceEstimates

ROWS_PER_DAY = 30_000


def most_joined_rows(result):
    return max(stage.rows_out for tag, stage in result.metrics.stages.items() if tag.origin.kind == "join")


def is_reordered(result):
    return "was reordered" in str(result.plan)


@pytest.fixture
def samples(monkeypatch):
    """Collects the columns of each sample that is read from files."""
    taken, sample = [], SourceEstimates._sample

    def recorded(self, columns, may_read):
        if may_read:
            taken.append(columns)
        return sample(self, columns, may_read)

    monkeypatch.setattr(SourceEstimates, "_sample", recorded)
    return taken


class Shop:
    """Sales in daily files, written as joined to all the items before the few shops that the flow keeps."""

    def __init__(self, folder, days, rows_per_day=ROWS_PER_DAY):
        self.folder, self.rows_per_day, self.days = folder, rows_per_day, 0
        (folder / "sales").mkdir()
        number = pl.int_range(100)
        pl.select(item_id=number, brand=number % 7).write_parquet(folder / "items.parquet")
        pl.select(shop_id=number, region=number % 50).write_parquet(folder / "shops.parquet")
        self.add_days(days)

    def add_days(self, count):
        row = pl.int_range(self.rows_per_day)
        for day in range(self.days, self.days + count):
            sales = pl.select(item=row % 97, shop=row % 100, cents=row + day)
            sales.write_parquet(self.folder / "sales" / f"{day}.parquet")
        self.days += count

    def flow(self, **options):
        sales, items, shops = (
            cd.read_parquet(self.folder / name) for name in ("sales", "items.parquet", "shops.parquet")
        )
        rows = sales.join(items, left_on="item", right_on="item_id").join(shops, left_on="shop", right_on="shop_id")
        totals = rows.filter(pl.col("region") == 3).group_by("brand").aggregate(total=cd.sum("cents"))
        return cd.Flow("shop", {"out": totals}, **options)

    def expected(self):
        query = f"""select brand, sum(cents)::bigint from '{self.folder}/sales/*.parquet'
            join '{self.folder}/items.parquet' on item = item_id join '{self.folder}/shops.parquet' on shop = shop_id
            where region = 3 group by 1"""
        return bag(duckdb.connect().sql(query).to_arrow_table())


def test_the_next_day_keeps_the_order_and_reads_only_its_file(engine, tmp_path, samples):
    shop, runner = Shop(tmp_path, days=4), engine(workers=0)
    first = runner.run(shop.flow())
    assert bag(first) == shop.expected()
    assert is_reordered(first)
    assert most_joined_rows(first) == 4 * ROWS_PER_DAY / 50
    assert samples
    samples.clear()
    for _ in range(2):
        shop.add_days(1)
        later = runner.run(shop.flow())
        assert bag(later) == shop.expected()
        assert later.metrics.source_rows == ROWS_PER_DAY
    assert not samples

    # After much growth the estimates are made again, and an order that is still good stays.
    shop.add_days(12)
    assert runner.run(shop.flow()).metrics.source_rows == 12 * ROWS_PER_DAY
    assert samples


def test_a_day_that_makes_a_table_worth_sampling_does_not_reorder(engine, tmp_path):
    shop, runner = Shop(tmp_path, days=3), engine(workers=0)
    runner.run(shop.flow())
    shop.add_days(1)
    assert runner.run(shop.flow()).metrics.source_rows == ROWS_PER_DAY


def test_a_growing_folder_is_not_aggregated_before_its_join_to_a_small_table(engine, tmp_path):
    shop, runner = Shop(tmp_path, days=4), engine(workers=0)
    number = pl.int_range(100_000)
    pl.select(item_id=number, brand=number % 7).write_parquet(tmp_path / "items.parquet")

    def plan_for(sales):
        rows = cd.read_parquet(sales).join(
            cd.read_parquet(tmp_path / "items.parquet"), left_on="item", right_on="item_id"
        )
        return str(runner.plan(cd.Flow("f", {"out": rows.group_by("brand").aggregate(total=cd.sum("cents"))})))

    pl.read_parquet(shop.folder / "sales").write_parquet(tmp_path / "all.parquet")
    assert "starts before its join" in plan_for(tmp_path / "all.parquet")
    assert "starts before its join" not in plan_for(shop.folder / "sales")


def test_it_can_be_disabled_and_small_files_are_not_sampled(engine, tmp_path, samples):
    shop = Shop(tmp_path, days=2, rows_per_day=10_000)
    assert not is_reordered(engine(workers=0).run(shop.flow(disable=["join_order"])))
    assert bag(engine(workers=0).run(shop.flow())) == shop.expected()
    assert not samples


def test_two_large_tables_meet_only_on_their_whole_key(engine):
    row = pl.int_range(20_000, eager=True)
    sales = cd.from_table({"item": row % 100, "sold": row // 100})
    stock = cd.from_table({"stocked": row % 100, "counted": row // 100})
    days = cd.from_table({"day": range(200), "week": range(200)})
    rows = sales.join(stock, left_on="item", right_on="stocked").join(days, left_on="sold", right_on="day")
    stock_days = days.rename({"day": "stock_day", "week": "stock_week"})
    rows = rows.join(stock_days, left_on=["counted", "week"], right_on=["stock_day", "stock_week"])
    result = engine(workers=0).run(cd.Flow("f", {"out": rows}))
    assert result.table("out").num_rows == most_joined_rows(result) == 20_000


def test_a_long_chain_of_cross_joins_is_connected_without_a_search(engine):
    tables = [cd.from_table({f"id{number}": [1, 2], f"next{number}": [1, 2]}) for number in range(26)]
    rows = tables[0]
    for table in [*tables[2::2], *tables[1::2]]:
        rows = rows.join(table, how="cross")
    for number in range(25):
        rows = rows.filter(pl.col(f"next{number}") == pl.col(f"id{number + 1}"))
    result = engine(workers=0).run(cd.Flow("f", {"out": rows}))
    assert result.table("out").num_rows == most_joined_rows(result) == 2


def test_a_computed_key_adds_no_error_for_rows_that_the_filter_never_saw(engine):
    codes = cd.from_table({"code": ["1", "none"], "kind": [1, 2]})
    numbers = cd.from_table({"number": [1, 2], "least": [2, 2]})
    pairs = codes.join(numbers, how="cross").rename({"code": "text"}).filter(pl.col("kind") < pl.col("least"))
    result = engine(workers=0).run(
        cd.Flow("f", {"out": pairs.filter(pl.col("text").cast(pl.Int64) == pl.col("number"))})
    )
    assert result.table("out").to_pylist() == [{"text": "1", "kind": 1, "number": 1, "least": 2}]
    assert "matches on" in str(result.plan)
