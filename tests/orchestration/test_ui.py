"""The examples, a sensor and a schedule, in the UI."""

import os
import time
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from kits.ui_kit import browsing, entry, eventually, is_cut_off, opened_image, serving
from oracles.drawings import boxes
from oracles.rows import has_ended

pytestmark = pytest.mark.ui

EXTRA = """
import os, time
import dagster as dg, cascade_dagster as cd

home = os.environ["CASCADE_EXAMPLES"]

def slow_if_asked(x):
    if os.path.exists(f"{home}/slow"):
        open(f"{home}/worker", "w").write(str(os.getpid()))
        time.sleep(120)
    return True

dropped = cd.flow_assets(cd.Flow("dropped", {"rows": cd.read_csv(f"{home}/inbox").filter(slow_if_asked)}))
timed = cd.flow_assets(cd.Flow("timed", {"ticks": cd.from_table({"x": [1]})}))
every_minute = dg.ScheduleDefinition(
    name="every_minute", target=timed, cron_schedule="* * * * *", default_status=dg.DefaultScheduleStatus.RUNNING
)
sensor = cd.flow_sensor(
    dropped, settle_seconds=1, minimum_interval_seconds=1, default_status=dg.DefaultSensorStatus.RUNNING
)
cascade = cd.CascadeResource(storage=f"{home}/out")
resources = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
defs = dg.Definitions([dropped, timed], schedules=[every_minute], sensors=[sensor], resources=resources)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The project's workspace, and beside it a location whose sensor and schedule are running and quick."""
    with serving(tmp_path_factory.mktemp("dagster"), EXTRA, "workspace.yaml") as started:
        yield started


def materialize(server, page, group):
    page.goto(f"{server.url}/locations/definitions.py/asset-groups/{group}")
    page.get_by_role("button", name="Materialize all").click()


def test_social_is_materialized_from_the_ui_and_its_pages_explain_the_run(server):
    with browsing() as page:
        materialize(server, page, "social")
        server.materialized("celebrities")
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.goto(f"{server.url}/assets/friendships?view=events")
            page.get_by_role("cell", name="4242", exact=True).first.wait_for()
            assert opened_image(page, "partition_sizes", "Partition sizes") > 500

            page.goto(f"{server.url}/assets/profiles")
            page.get_by_role("cell", name="From people.age").first.wait_for()
            edge = page.get_by_text("Definition", exact=True).bounding_box()["x"]
            for name in ("stages", "hot_keys"):
                box = entry(page, name).get_by_role("table").bounding_box()
                assert box["x"] + box["width"] < edge - 50

            page.goto(f"{server.url}/assets/profiles?view=events")
            assert "the hot key 4242 of id had 30%" in entry(page, "summary").inner_text()
            assert entry(page, "summary").bounding_box()["y"] < 450
            decisions = entry(page, "planner").get_by_role("listitem").all_inner_texts()
            assert len(decisions) > 2 and sum("share one shuffle, on id" in words for words in decisions) == 1
            assert "oldest_from = 89" in entry(page, "parameters").inner_text() and not is_cut_off(page, "summary")
            assert "__cascade" not in page.inner_text("body")
            assert 300 < opened_image(page, "plan_drawing", "The plan") < 900
            page.get_by_role("dialog").evaluate(
                "dialog => dialog.style.translate = '-440px 90px'"
            )  # beside the summary
            page.add_style_tag(content="[class*=backdrop] { background: none !important }")
            folder = Path(os.environ.get("SCREENSHOTS", server.home))
            page.screenshot(path=folder / f"asset-page-{theme}.png", animations="disabled")


def test_a_run_shows_an_op_for_each_grouping_and_a_traps_page_its_errors(server):
    with browsing() as page:
        materialize(server, page, "clickstream")
        page.goto(f"{server.url}/runs/{server.materialized('revenue').run_id}")
        page.get_by_text("Succeeded (7)").click()
        for op in ("unique_by_id", "window_over_user", "join_asof_on_at_by_user"):
            page.get_by_text(f"clickstream.{op}", exact=True).first.wait_for()
        materialize(server, page, "tfidf")
        server.materialized("tfidf", "not_documents")
        page.goto(f"{server.url}/assets/tfidf/not_documents?view=events")
        assert "1 row failed in 1 stage" in entry(page, "summary").inner_text()
        assert "expect" in entry(page, "errors").inner_text() and "skew_ratio" not in page.inner_text("body")
        assert not is_cut_off(page, "errors")


def test_a_page_and_its_check_name_the_skew_of_an_earlier_op_and_the_check_can_be_executed(server):
    with browsing() as page:
        server.materialized("visits")  # by the test before this
        page.goto(f"{server.url}/assets/visits?view=events")
        cause = entry(page, "skew").get_by_role("cell").nth(1).inner_text()
        assert "at clickstream.py:" in cause and "(op window_over_user), on user" in cause
        assert cause in entry(page, "summary").inner_text() and not is_cut_off(page, "summary")
        assert "[Show Markdown]" in entry(page, "plan_dot").inner_text() and "Unsynced" not in page.inner_text("body")
        entry(page, "plan_drawing").get_by_text("[Show Markdown]").click()
        drawing = page.get_by_alt_text("The plan").get_attribute("src")
        drawn = [box.kind for box in boxes(f"![]({drawing})")]
        assert (drawn[0], drawn.count("hand-off"), drawn[-1]) == ("events", 2, "visits")

        page.goto(f"{server.url}/assets/visits?view=checks")
        page.get_by_text(cause).wait_for()
        made_in = server.materialized("visits").run_id
        page.get_by_role("button", name="Execute").nth(1).click()
        eventually(lambda: server.evaluated("visits", "skew").run_id != made_in)
        assert server.evaluated("visits", "skew").evaluation.description == cause
        assert server.materialized("visits").run_id == made_in

        page.goto(f"{server.url}/assets")
        assert "`" not in page.get_by_text("A sink of the flow").first.inner_text()


def test_a_dropped_file_launches_one_run_and_terminating_another_stops_its_worker(server):
    def runs():
        return server.runs("sensor_name", "dropped_files")

    (server.home / "inbox").mkdir()
    (server.home / "inbox/a.csv").write_text("x\n1\n")
    eventually(lambda: any(run.is_finished for run in runs()))
    time.sleep(11)  # two more of the daemon's ticks
    assert [run.status for run in runs()] == [dg.DagsterRunStatus.SUCCESS]

    (server.home / "slow").touch()
    (server.home / "inbox/b.csv").write_text("x\n2\n")
    worker = int(eventually((server.home / "worker").read_text))
    server.graphql(f'mutation {{ terminateRun(runId: "{runs()[0].run_id}") {{ __typename }} }}')
    eventually(lambda: has_ended(worker), seconds=30)
    eventually(lambda: runs()[0].status == dg.DagsterRunStatus.CANCELED)
    assert pl.read_parquet(server.home / "out/rows").rows() == [("1",)]


def test_a_schedule_fires(server):
    eventually(lambda: any(run.is_success for run in server.runs("schedule_name", "every_minute")))
    assert pl.read_parquet(server.home / "out/ticks").rows() == [(1,)]
