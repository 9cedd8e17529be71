"""A small warehouse: the SQL models in warehouse_models/, fed by one Python stage that reads the orders' notes."""

import datetime as dt
from pathlib import Path

import dagster as dg
import polars as pl

import cascade_dagster as cd
from assets import DATA

ORDERS = DATA / "warehouse" / "orders"
NOTES = ["", "Please wrap it, it's a present", "leave at the door", "A GIFT for my aunt"]


@dg.asset(group_name="warehouse", kinds={"parquet"})
def order_files() -> None:
    """Adds the file of one more made-up day."""
    ORDERS.mkdir(parents=True, exist_ok=True)
    days = len(list(ORDERS.glob("*.parquet")))
    number = pl.int_range(2000) + 2000 * days
    orders = pl.select(
        order_id=number,
        day=dt.date(2025, 1, 1) + dt.timedelta(days),
        customer_id=number * number % 701,
        shop_id=number % 4,
        cents=number * 37 % 9000 + 100,
        status=pl.when(number % 11 == 0).then(pl.lit("Cancelled")).otherwise(pl.lit("Paid")),
        note=(number % 7).replace_strict(dict(enumerate(NOTES)), default=""),
    )
    orders.write_parquet(ORDERS / f"day{days:03}.parquet")


def mentions_a_gift(note: str) -> bool:
    return not {"gift", "present"}.isdisjoint(note.lower().split())


orders = cd.read_parquet(ORDERS, deps=[order_files])
sources = {
    "orders": orders.each(mentions_a_gift, "note", {"is_gift": pl.Boolean}, reuse=True),
    "shops": cd.from_table({"shop_id": [0, 1, 2, 3], "city": ["Oslo", "Oslo", "Lisbon", "Kyoto"]}),
}
warehouse = cd.Flow.from_sql("warehouse", Path(__file__).with_name("warehouse_models"), sources)
warehouse_assets = cd.flow_assets(warehouse, group_name="warehouse")
