"""The examples as a Dagster code location."""

import dagster as dg

import cascade_dagster as cd
from assets import OUT
from assets.clickstream import clickstream_assets, event_files
from assets.customers import customer_assets, shop_database
from assets.daily import daily_assets, daily_files
from assets.flights import flight_files, flights_assets
from assets.reviews import review_assets, review_files
from assets.social import BLOCKED, TOKENS, celebrities, social_assets, social_graph
from assets.tfidf import tfidf_assets
from assets.warehouse import order_files, warehouse_assets

cascade = cd.CascadeResource(
    storage=OUT,
    memory="1GB",
    partitions=8,  # the examples would fit in memory; this gives their asset pages a shuffle to show
    key_sets=cd.KeySetResource(paths={"blocked": str(BLOCKED)}),
    tokens=TOKENS,
)
demo = dg.define_asset_job("demo", dg.AssetSelection.groups("flights", "social", "tfidf"))
spill_demo = dg.define_asset_job(
    "spill_demo",
    ["flight_files", "idle_gaps"],
    description="An aircraft with over 200 flights goes to disk. See the page and the checks of idle_gaps.",
    config={"resources": {"cascade": {"config": {"spill_threshold": "200"}}}},
)

defs = dg.Definitions(
    assets=[
        flight_files,
        flights_assets,
        social_graph,
        social_assets,
        celebrities,
        tfidf_assets,
        review_files,
        review_assets,
        event_files,
        clickstream_assets,
        shop_database,
        customer_assets,
        daily_files,
        daily_assets,
        order_files,
        warehouse_assets,
    ],
    jobs=[demo, spill_demo],
    sensors=[cd.flow_sensor(social_assets), cd.flow_sensor(daily_assets)],
    schedules=[dg.ScheduleDefinition(job=demo, cron_schedule="0 6 * * *")],
    resources={"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade), "tokens": TOKENS},
    executor=dg.in_process_executor,  # the engine is parallel inside each op, so processes would only cost time
)
