"""What the tests of Dagster runs share."""

import dagster as dg
import polars as pl

import cascade_dagster as cd

DAYS = dg.DailyPartitionsDefinition("2025-01-01", end_date="2025-01-06")
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
YESTERDAY = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
DAY = DAYS.get_partition_keys()


def resources(storage, **settings):
    cascade = cd.CascadeResource(storage=storage, **settings)
    return {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}


def made(result):
    events = (event.materialization for event in result.get_asset_materialization_events())
    return {
        each.asset_key.to_user_string(): {name: value.value for name, value in each.metadata.items()} for each in events
    }


def steps(result):
    return [event.step_key for event in result.get_step_success_events()]


def checks(result):
    return {
        f"{each.asset_key.to_user_string()}:{each.check_name}": each.passed
        for each in result.get_asset_check_evaluations()
    }


def rows(metadata):
    return sorted(pl.read_parquet(metadata["path"]).rows())


def backfill(first, last):
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
