"""The real webserver and daemon, started from workspace.yaml, and a real browser."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import dagster as dg
import psutil
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]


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

    def evaluated(self, asset, check):
        """The record of the check's last execution that has ended."""
        key = dg.AssetCheckKey(dg.AssetKey(asset), check)
        with dg.DagsterInstance.from_config(str(self.home)) as instance:
            history = instance.event_log_storage.get_asset_check_execution_history(key, limit=5)
        return next(record for record in history if record.status.name != "PLANNED")

    def materialized(self, *key):
        with dg.DagsterInstance.from_config(str(self.home)) as instance:
            return eventually(lambda: instance.get_latest_materialization_event(dg.AssetKey(key)))


@contextmanager
def serving(home, extra, *workspaces):
    """`extra` is the source of a further code location."""
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\nnux:\n  enabled: false\n")
    (home / "extra.py").write_text(extra)
    (home / "extra.yaml").write_text("load_from:\n  - python_file: extra.py\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    programs = Path(sys.executable).parent
    environment = {"DAGSTER_HOME": str(home), "CASCADE_EXAMPLES": str(home), "PATH": f"{programs}:{os.environ['PATH']}"}
    words = [programs / "dagster", "dev", "-h", "127.0.0.1", "-p", str(port)]
    words += (word for each in (*workspaces, home / "extra.yaml") for word in ("-w", each))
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


@contextmanager
def browsing():
    with sync_playwright() as playwright:
        # Only loopback resolves, so the page can fetch nothing from outside.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def entry(page, name):
    """The row of an asset's metadata."""
    return page.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True)).first


def is_cut_off(page, name):
    """Whether the entry's row reaches past the window's edge."""
    box = entry(page, name).bounding_box()
    return box["x"] + box["width"] > page.viewport_size["width"]


def opened_image(page, name, title):
    """Its width, once it has been drawn."""
    entry(page, name).get_by_text("[Show Markdown]").click()
    return page.get_by_alt_text(title).first.evaluate("image => image.decode().then(() => image.naturalWidth)")
