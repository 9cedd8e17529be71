"""The asset page of a run on Ray."""

import pytest
from kits.table_kit import Parquet
from oracles.page_laws import check_pages_of_a_merge

pytestmark = pytest.mark.cluster


def test_the_figures_of_all_nodes_reach_the_page(materialize, tmp_path, nodes):
    check_pages_of_a_merge(materialize, tmp_path / "orders", Parquet(tmp_path), {"ray_address": nodes.address})
