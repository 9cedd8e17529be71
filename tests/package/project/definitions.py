"""A user's own Dagster project."""

import dagster as dg
import polars as pl
from wording import lowered, words

import cascade_dagster as cd

lines = cd.from_table({"line": ["To be", "or not to be"]})
lines = lines.each_batch(lowered, declares={"line": pl.String}, format="pandas", output="results")
counts = lines.each(words, declares={"word": pl.String}).group_by("word").aggregate(times=cd.count())


@dg.asset
def checked(counts: pl.DataFrame) -> None:
    assert dict(counts.rows()) == {"to": 2, "be": 2, "or": 1, "not": 1}
    assert "site-packages" in cd.__file__


cascade = cd.CascadeResource(storage="out", partitions=2)
defs = dg.Definitions(
    assets=[cd.flow_assets(cd.Flow("text", {"counts": counts})), checked],
    jobs=[dg.define_asset_job("everything")],
    resources={"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)},
)
