"""Reviews arrive as one more file for each run. Only that file is scored, and only its totals are added."""

import dagster as dg
import numpy as np
import polars as pl

import cascade_dagster as cd
from assets import DATA

FOLDER = DATA / "reviews"
WEIGHTS = {"great": 2, "good": 1, "fine": 0, "slow": -1, "broken": -2}


@dg.asset(group_name="reviews", kinds={"parquet"})
def review_files() -> None:
    """Adds a file of made-up reviews."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    number = len(list(FOLDER.iterdir()))
    random = np.random.default_rng(number)
    words = (pl.Series(random.choice(list(WEIGHTS), 20_000)) for _ in range(3))
    reviews = pl.select(product=random.integers(50, size=20_000), text=pl.concat_str(map(pl.lit, words), separator=" "))
    reviews.write_parquet(FOLDER / f"{number:04}.parquet")


def sentiment(text: str) -> int:
    return sum(WEIGHTS[word] for word in text.split())


scored = cd.read_parquet(FOLDER, deps=[review_files]).each(sentiment, ["text"], {"score": pl.Int64}, reuse=True)
ratings = scored.group_by("product").aggregate(reviews=cd.count(), mean=cd.mean("score"), worst=cd.min("score"))
review_assets = cd.flow_assets(cd.Flow("reviews", {"ratings": ratings}), group_name="reviews")
