"""A made-up social graph with one celebrity: a hot key, a key set, a batch query and a custom type."""

from dataclasses import dataclass

import dagster as dg
import numpy as np
import polars as pl

import cascade_dagster as cd
from assets import DATA

FOLDER = DATA / "social"
BLOCKED = FOLDER / "blocked.txt"
CELEBRITY = 4242


class GraphSize(dg.Config):
    people: int = 100_000
    friends_each: int = 10


@dg.asset(group_name="social", kinds={"parquet"})
def social_graph(config: GraphSize) -> None:
    """Seeded people and friendships, of which the celebrity has three in ten, and a list of blocked people."""
    random, count = np.random.default_rng(7), config.people * config.friends_each
    celebrity = CELEBRITY % config.people
    ids = np.where(random.random(count) < 0.3, celebrity, random.integers(config.people, size=count))
    FOLDER.mkdir(parents=True, exist_ok=True)
    pl.DataFrame({"id": ids, "friend_id": random.integers(config.people, size=count)}).write_parquet(
        FOLDER / "friends.parquet"
    )
    pl.DataFrame(
        {
            "id": np.arange(config.people),
            "age": random.integers(13, 90, config.people),
            "gender": random.choice(["female", "male", "other"], config.people, p=[0.49, 0.49, 0.02]),
        }
    ).write_parquet(FOLDER / "people.parquet")
    BLOCKED.write_text("".join(f"{id}\n" for id in range(1, config.people, 100) if id != celebrity))


people = cd.read_parquet(FOLDER / "people.parquet", name="people", deps=[social_graph])
links = cd.read_parquet(FOLDER / "friends.parquet", name="friends", deps=[social_graph])

# The count and the join share a key, so they collapse into one op and one shuffle.
counts = links.exclude("id", among=cd.KeySet("blocked")).group_by("id").aggregate(friends=cd.count())
profiles = people.join(counts, on="id", how="left").with_columns(pl.col("friends").fill_null(0))

# A full join cannot be replicated, so the celebrity's rows are split among tasks. See this asset's page.
friendships = links.join(people, on="id", how="full")

# The friendships in which either person is among the oldest, once each.
oldest = people.filter(pl.col("age") >= cd.param("oldest_from", int, default=89)).select("id")
oldest_links = links.batch_query(oldest, on=pl.concat_list("id", "friend_id"))


@dataclass(frozen=True)
class Badge:
    title: str
    level: int


def badge(friends: int) -> Badge:
    return Badge("celebrity" if friends >= 10_000 else "member", friends.bit_length())


badges = profiles.each(badge, args=["friends"], declares={"badge": cd.Object}).select("id", "badge")

TOKENS = cd.TokenRegistryResource({130: Badge})
flow = cd.Flow(
    "social", sinks={"profiles": profiles, "friendships": friendships, "oldest_links": oldest_links, "badges": badges}
)
social_assets = cd.flow_assets(flow, group_name="social")


@dg.asset(group_name="social")
def celebrities(badges: pl.DataFrame, tokens: cd.TokenRegistryResource) -> dg.MaterializeResult[None]:
    """A plain asset downstream of the flow, which decodes its objects."""
    titles = [each.title for each in tokens.decode(badges["badge"])]
    return dg.MaterializeResult(metadata={"celebrities": titles.count("celebrity")})
