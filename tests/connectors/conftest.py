"""The tables that the connectors' tests share."""

import pytest
from kits import table_kit


@pytest.fixture
def delta(tmp_path):
    return table_kit.Delta(tmp_path)


@pytest.fixture
def iceberg(tmp_path):
    made = table_kit.Iceberg(tmp_path)
    made.catalog.create_namespace("shop")
    return made


@pytest.fixture(params=["Delta", "Iceberg"])
def lake(request, tmp_path):
    return getattr(table_kit, request.param)(tmp_path)
