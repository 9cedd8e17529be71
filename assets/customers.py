"""A dimension with history (SCD type 2): customers come from SQLite, and each change closes a row and opens another."""

import datetime as dt
import sqlite3
from contextlib import closing

import dagster as dg
import polars as pl

import cascade_dagster as cd
from assets import DATA, OUT

SHOP = DATA / "shop.db"
URI = f"sqlite:///{SHOP}"
TABLES = """
    create table if not exists customers (id integer primary key, city text not null);
    create table if not exists days (day date not null);
    create table if not exists customer_history (id integer, city text, valid_from date, valid_to date);
"""


@dg.asset(group_name="customers", kinds={"sqlite"})
def shop_database() -> None:
    """Lets a made-up day pass, in which some customers move, one leaves and some join."""
    DATA.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(SHOP)) as shop, shop:
        shop.executescript(TABLES)
        (day,) = shop.execute("select count(*) from days").fetchone()
        shop.execute("insert into days values (?)", [str(dt.date(2025, 1, 1) + dt.timedelta(day))])
        shop.execute("update customers set city = ? where id % 7 = ?", [f"Town {day}", day % 7])
        shop.execute("delete from customers where id = ?", [day])
        shop.executemany("insert into customers values (?, 'Oslo')", ([100 * day + each] for each in range(100)))


customers = cd.read_database("customers", URI, deps=[shop_database])
today = cd.read_database("days", URI).aggregate(today=cd.max("day"))
history = cd.read_database("customer_history", URI)  # the rows from before this run's merge

current = history.filter(pl.col("valid_to").is_null())
closed = current.join(customers, on=["id", "city"], how="anti").join(today, how="cross")
opened = customers.join(current, on=["id", "city"], how="anti").join(today, how="cross")
changes = cd.merge(
    closed.select("id", "city", "valid_from", valid_to="today"),
    opened.select("id", "city", valid_from="today", valid_to=pl.lit(None, pl.Date)),
)

sinks = {
    "customer_history": changes.write_database("customer_history", URI, "merge", on=["id", "valid_from"]),
    "customer_changes": changes.sort("id", "valid_from").write_csv(OUT / "customer_changes.csv"),
}
customer_assets = cd.flow_assets(cd.Flow("customers", sinks), group_name="customers")
