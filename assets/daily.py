"""A daily flow that builds on its own output of yesterday: sessions across midnight, and a snapshot of accounts."""

from datetime import timedelta

import dagster as dg
import numpy as np
import polars as pl

import cascade_dagster as cd
from assets import DATA

FOLDER = DATA / "daily"
DAYS = dg.DailyPartitionsDefinition(start_date="2025-01-01")
YESTERDAY = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
LONGEST_PAUSE = timedelta(minutes=30)

CLICK = {"user": pl.Int64, "at": pl.Datetime("us"), "page": pl.String}
ACCOUNT = {"user": pl.Int64, "at": pl.Datetime("us"), "email": pl.String}


@dg.asset(partitions_def=DAYS, group_name="daily", kinds={"csv"})
def daily_files(context: dg.AssetExecutionContext) -> None:
    """A day's made-up clicks, and changes to accounts. A change may set the email to null, or close the account."""
    day = context.partition_time_window.start.replace(tzinfo=None)
    random, folder = np.random.default_rng(day.toordinal()), FOLDER / f"{day:%Y/%m/%d}"
    folder.mkdir(parents=True, exist_ok=True)

    def events(count: int) -> pl.DataFrame:
        seconds = pl.Series(random.choice(86_400, count, replace=False))
        return pl.select(
            user=random.integers(100, size=count),
            at=pl.lit(day) + pl.duration(seconds=pl.lit(seconds)),
            dice=seconds % 10,
        )

    events(5000).select("user", "at", page=pl.format("/page/{}", "dice")).write_csv(folder / "clicks.csv")
    email = pl.when(pl.col("dice") > 2).then(pl.format("user{}.{}@example.com", "user", "dice"))
    events(60).select("user", "at", email=email, closed=pl.col("dice") == 0).write_ndjson(folder / "changes.jsonl")


def yesterday(name: str, schema: dict[str, object]) -> cd.Pipe:
    return cd.from_asset(name, partition_mapping=YESTERDAY, schema=schema, missing="empty")


TODAY = f"{FOLDER}/{{partition_start:%Y/%m/%d}}"
clicks = cd.read_csv(f"{TODAY}/clicks.csv", CLICK, deps=[daily_files])
changes = cd.read_ndjson(f"{TODAY}/changes.jsonl", ACCOUNT | {"closed": pl.Boolean}, deps=[daily_files])

# Each user's last click of yesterday goes in front of today's, and hands its session on.
last_clicks = yesterday("sessions", CLICK | {"session": pl.String}).unique("user", keep="last", sort_by="at")
is_new = (pl.col("at").diff() > LONGEST_PAUSE).fill_null(True)
new_id = pl.format("{}-{}", "user", pl.col("at").dt.strftime("%Y%m%dT%H%M%S"))
sessions = (
    cd.merge(last_clicks, clicks, missing="null")
    .group_by("user", sort_by="at")
    .with_columns(pl.col("session").fill_null(pl.when(is_new).then(new_id)).forward_fill())
    .filter(pl.col("at") >= cd.param("partition_start", pl.Datetime("us")))
)

# The latest whole row wins, so an email that was set to null stays null.
accounts = (
    cd.merge(yesterday("accounts", ACCOUNT), changes, missing="null")
    .unique("user", keep="last", sort_by="at")
    .filter(~pl.col("closed").fill_null(False))
    .drop("closed")
)

flow = cd.Flow("daily", sinks={"sessions": sessions, "accounts": accounts})
daily_assets = cd.flow_assets(
    flow, partitions_def=DAYS, backfill_policy=dg.BackfillPolicy.single_run(), group_name="daily"
)
