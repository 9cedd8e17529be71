"""The asset page of tables on servers."""

import polars as pl
import pytest
from kits.dagster_kit import resources
from kits.table_kit import Parquet
from oracles.page_laws import check_pages_of_a_merge
from test_postgres import target  # noqa: F401

pytestmark = pytest.mark.servers


def test_a_table_in_postgres(materialize, tmp_path, target):  # noqa: F811
    check_pages_of_a_merge(materialize, tmp_path / "orders", target, {"workers": 0})


def test_an_output_and_a_storage_on_s3(materialize, tmp_path, s3):
    class OnS3(Parquet):
        def rows(self):
            listed = s3.list_objects_v2(Bucket="data", Prefix="t/")["Contents"]
            keys = [file["Key"] for file in listed if file["Key"].endswith(".parquet") and "/_" not in file["Key"]]
            return pl.concat(pl.read_parquet(s3.get_object(Bucket="data", Key=key)["Body"].read()) for key in keys)

    def on_s3(*assets, settings, **options):
        return materialize(*assets, more=resources("s3://data/storage", **settings), **options)

    check_pages_of_a_merge(on_s3, tmp_path / "orders", OnS3("s3://data"), {"workers": 0})
