"""The real webserver and daemon, started from workspace.yaml, and a real browser."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import dagster as dg
import polars as pl
import psutil
import pytest
from oracle import has_ended
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.ui
ROOT = Path(__file__).parents[1]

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


def eventually(probe, seconds=150):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if found := probe():
                return found
        assert time.monotonic() < deadline
        time.sleep(0.25)


class Server:
    def __init__(self, home, port):
        self.home, self.url = home, f"http://127.0.0.1:{port}"

    def graphql(self, query):
        request = Request(
            f"{self.url}/graphql", json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        )
        with urlopen(request, timeout=60) as response:
            return json.load(response)["data"]

    def runs(self, tag, value):
        with dg.DagsterInstance.from_config(str(self.home)) as instance:
            return instance.get_runs(dg.RunsFilter(tags={f"dagster/{tag}": value}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The project's workspace, and beside it a location whose sensor and schedule are running and quick."""
    home = tmp_path_factory.mktemp("dagster")
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\nnux:\n  enabled: false\n")
    (home / "extra.py").write_text(EXTRA)
    (home / "extra.yaml").write_text("load_from:\n  - python_file: extra.py\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    programs = Path(sys.executable).parent
    environment = {"DAGSTER_HOME": str(home), "CASCADE_EXAMPLES": str(home), "PATH": f"{programs}:{os.environ['PATH']}"}
    words = [
        programs / "dagster",
        "dev",
        "-w",
        "workspace.yaml",
        "-w",
        home / "extra.yaml",
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    with (home / "log").open("w") as log:
        process = psutil.Popen(words, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        started = Server(home, port)
        eventually(lambda: started.graphql("{ version }"))
        yield started
    finally:
        tree = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)
        for survivor in psutil.wait_procs(tree, timeout=15)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


def test_social_is_materialized_from_the_ui_and_its_page_shows_the_celebrity(server):
    with sync_playwright() as playwright:
        # Only loopback resolves, so the page can fetch nothing from outside.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(60_000)
        page.goto(f"{server.url}/locations/definitions.py/asset-groups/social")
        page.get_by_role("button", name="Materialize all").click()
        with dg.DagsterInstance.from_config(str(server.home)) as instance:
            eventually(lambda: instance.get_latest_materialization_event(dg.AssetKey("celebrities")))
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.goto(f"{server.url}/assets/friendships?view=events")
            page.get_by_role("cell", name="4242", exact=True).first.wait_for()
            row = page.get_by_role("row").filter(has_text="partition_sizes").last
            page.get_by_text("hot_keys").first.evaluate("label => label.scrollIntoView()")
            row.get_by_text("[Show Markdown]").click()
            chart = page.get_by_alt_text("Partition sizes").first
            assert chart.evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
            folder = Path(os.environ.get("SCREENSHOTS", server.home))
            page.screenshot(path=folder / f"asset-page-{theme}.png", animations="disabled")
        browser.close()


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
