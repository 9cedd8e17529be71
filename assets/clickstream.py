"""From raw events to a report: repeats dropped, sessions found, purchases attributed, and addresses placed.

Each run of `event_files` adds a day, and the flow then works on the ids and users of that day.
"""

import datetime as dt

import dagster as dg
import numpy as np
import polars as pl

import cascade_dagster as cd
from assets import DATA

FOLDER = DATA / "clickstream"
CHANNELS, COUNTRIES = ["email", "search", "social"], ["Chile", "Ghana", "Japan", "Norway"]
LONGEST_PAUSE, CREDIT_LASTS = dt.timedelta(minutes=30), dt.timedelta(hours=6)
FIRST_DAYS, EVENTS_A_DAY, NEW_USERS_A_DAY = 6, 10_000, 500
CRAWLER, DAYS_OF_CRAWLING = 0, 3


def events_of(day: int) -> pl.DataFrame:
    """Made-up events. Most of a day's users are new, and the rest came the day before.

    In the first days a crawler makes half of the events. It is a hot key, which later days need not touch.
    """
    random, user, dice = np.random.default_rng(day), pl.col("user"), pl.col("dice")
    drawn = {
        "user": NEW_USERS_A_DAY * day + random.integers(NEW_USERS_A_DAY + 50, size=EVENTS_A_DAY),
        "dice": random.integers(100, size=EVENTS_A_DAY),
        "second": np.sort(random.choice(86_400, EVENTS_A_DAY, replace=False)),
    }
    if day < DAYS_OF_CRAWLING:
        drawn["user"][::2] = CRAWLER
    return pl.DataFrame(drawn).select(
        id=EVENTS_A_DAY * day + pl.int_range(EVENTS_A_DAY),
        at=pl.lit(dt.datetime(2025, 1, 1)) + pl.duration(days=day, seconds="second"),
        visitor=pl.struct(id=user, address=user.hash() % 1100),
        channel=pl.when(dice < 15).then((dice % 3).replace_strict(dict(enumerate(CHANNELS)))),
        order=pl.when(dice >= 95).then(pl.struct(cents=dice * (user % 200))),
    )


@dg.asset(group_name="clickstream", kinds={"json"})
def event_files() -> None:
    """Delivers one more day of events, or at first several. Some come a day late, and some come twice."""
    (FOLDER / "events").mkdir(parents=True, exist_ok=True)
    is_late, is_repeated = pl.col("id") % 50 == 0, pl.col("id") % 40 == 1
    delivered = len(list((FOLDER / "events").iterdir()))
    for day in range(delivered, max(delivered + 1, FIRST_DAYS)):
        events = events_of(day).filter(~is_late)
        if day:
            events = events.vstack(events_of(day - 1).filter(is_late | is_repeated))
        events.write_ndjson(FOLDER / f"events/{day:04}.jsonl")
    if (FOLDER / "networks.csv").exists():
        return
    first = pl.int_range(0, 1000, 50)
    pl.select(first=first, last=first + 49, country=pl.Series(COUNTRIES * 5)).write_csv(FOLDER / "networks.csv")


EVENT = {
    "id": pl.Int64,
    "at": pl.Datetime("us"),
    "visitor": pl.Struct({"id": pl.Int64, "address": pl.Int64}),
    "channel": pl.String,
    "order": pl.Struct({"cents": pl.Int64}),
}
visitor, at = pl.col("visitor").struct, pl.col("at")
networks = cd.read_csv(FOLDER / "networks.csv", {"first": int, "last": int, "country": str}, deps=[event_files])
events = (
    cd.read_ndjson(FOLDER / "events", EVENT, deps=[event_files])
    .select(
        "id", "at", "channel", user=visitor["id"], address=visitor["address"], cents=pl.col("order").struct["cents"]
    )
    .unique("id")
)

starts_session = (at.diff() > LONGEST_PAUSE).fill_null(True)
visits = (
    events.with_columns(session=starts_session.cum_sum().over("user", order_by="at"))
    .group_by("user", "session")
    .aggregate(start=cd.min("at"), events=cd.count(), cents=cd.sum("cents"))
)

# A purchase is credited to the channel that last brought its user.
arrivals = events.filter(pl.col("channel").is_not_null()).select("user", "at", "channel")
revenue = (
    events.filter(pl.col("cents").is_not_null())
    .drop("channel")
    .join_asof(arrivals, on="at", by="user", tolerance=CREDIT_LASTS)
    .join(networks, where=pl.col("address").is_between("first", "last"), how="left")
    .group_by("country")
    .pivot(pl.col("channel").fill_null("direct"), cd.sum("cents"), values=[*CHANNELS, "direct"])
)

flow = cd.Flow("clickstream", {"visits": visits, "revenue": revenue}, ops="groupings")  # see the run's Gantt chart
clickstream_assets = cd.flow_assets(flow, group_name="clickstream")
