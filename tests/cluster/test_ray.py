import io
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from cluster.servers import until
from generators.random_flows import compare
from kits.ui_kit import browsing, entry, opened_image, serving
from operators.test_analytics import skewed
from oracles.rows import bag, has_ended, sql, table

import cascade_dagster as cd

pytestmark = pytest.mark.cluster
ROOT = Path(__file__).parents[2]


@pytest.fixture
def on_ray(nodes, bucket):
    def run(pipe, flow=None, **settings):
        engine = cd.Engine(f"{bucket}/storage", ray_address=nodes.address, **settings)
        return engine.run(cd.Flow("test", {"out": pipe}, **(flow or {})))

    return run


def dagster(home, *words):
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    return [str(Path(sys.executable).with_name("dagster")), *map(str, words)], os.environ | {"DAGSTER_HOME": str(home)}


def test_the_examples_give_the_local_rows_from_a_code_location(nodes, bucket, tmp_path):
    settings = f"{{storage: '{bucket}/out', ray_address: '{nodes.address}'}}"
    (tmp_path / "ray.yaml").write_text(f"resources: {{cascade: {{config: {settings}}}}}")
    for config in ((), ("-c", tmp_path / "ray.yaml")):
        command, environment = dagster(
            tmp_path, "job", "execute", "-f", ROOT / "definitions.py", "-d", ROOT, "-j", "demo", *config
        )
        done = subprocess.run(
            command, env=environment | {"CASCADE_EXAMPLES": str(tmp_path)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        assert os.environ["AWS_SECRET_ACCESS_KEY"] not in done.stdout + done.stderr
    names = [path.name for path in (tmp_path / "out").iterdir() if any(path.glob("*.parquet"))]
    assert {"fleets", "idle_gaps", "profiles", "friendships", "word_scores"} <= set(names)
    for name in names:
        stored = [key for key in bucket.listing() if key.startswith(f"out/{name}/")]
        local, remote = (
            pl.read_parquet(tmp_path / "out" / name),
            pl.concat(pl.read_parquet(bucket.get(key)) for key in stored),
        )
        local, remote = (rows.with_columns(pl.col(pl.Float64).round(6)).hash_rows().sort() for rows in (local, remote))
        assert local.equals(remote), name
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in path.read_bytes() for path in tmp_path.rglob("*.db"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CLUSTER_FLOWS", 8))))
def test_random_flows(nodes, bucket, tmp_path, seed):
    compare(
        seed,
        tmp_path,
        storage=f"{bucket}/storage",
        ray_address=nodes.address,
        workers=None,
    )


def test_what_tasks_share_is_fetched_once_a_node_and_spills_stay_there(nodes, bucket, on_ray):
    blocked = cd.KeySet("blocked")

    def files_here(key, group):
        return len(group), key in blocked, len(list(Path(os.environ["TMPDIR"]).glob("cascade-*/run-*/[0-9]*.arrows")))

    rows = cd.merge(*(table(k=[1, 2, 3, 4] * 20, v=[part] * 80) for part in range(8)))
    thinned = (
        rows.exclude("k", among=blocked)
        .join(table(v=range(8)), on="v")
        .join(table(k=[1, 2, 3]), on="k", strategy="bloom")
    )
    result = on_ray(
        thinned.group_by("k").buffer(files_here, {"n": int, "blocked": bool, "files": int}),
        key_sets={"blocked": bucket.put("blocked.txt", b"3\n")},
        partitions=4,
        spill_threshold=50,
    )
    assert bag(result.table("out").drop_columns("files")) == bag([(1, 160, False), (2, 160, False)])
    assert result.metrics.spill_rows and min(result.table("out")["files"].to_pylist()) > 0
    # The key set as numbers and as text, the held side and the filter, on at most two nodes.
    assert 4 <= result.metrics.cache_fetches <= 8
    assert all(meter.loads <= 2 for meter in result.metrics.stages.values())
    assert not nodes.leftovers() and not [key for key in bucket.listing() if "/scratch/" in key]


def test_a_map_of_many_chunks_gives_each_partition_one_request(on_ray, tmp_path):
    number = pl.int_range(1_500_000)
    pl.select(k=pl.when(number % 2 == 0).then(7).otherwise(number % 1000), v=number).write_parquet(
        tmp_path / "a.parquet"
    )
    names = table(k=range(1000), name=[f"n{k}" for k in range(1000)])
    joined = (
        cd.read_parquet(tmp_path / "a.parquet")
        .join(names, on="k", how="full")
        .group_by("name")
        .aggregate(v=cd.sum("v"))
    )
    result = on_ray(joined, memory="256MB", partitions=4)
    expected = f"select 'n' || k, sum(v) from '{tmp_path}/a.parquet' right join range(1000) r(k) using (k) group by k"
    assert bag(result) == bag(sql(expected))
    assert result.metrics.hot_keys[0].treatment.startswith("split")


@pytest.mark.parametrize(
    ("phase", "how"), [("map", signal.SIGKILL), ("reduce", signal.SIGKILL), ("map", signal.SIGSTOP)]
)
def test_a_lost_node_costs_only_its_running_task(nodes, on_ray, tmp_path, phase, how):
    victim = next(iter(nodes.workers))

    def visit(own_phase, piece):
        """The victim finishes one task of the phase, and hangs in its second."""
        is_victim = os.environ["TMPDIR"] == victim
        (tmp_path / f"{own_phase} {piece} {is_victim} {uuid.uuid4().hex}").touch()
        if own_phase == phase and is_victim and len(list(tmp_path.glob(f"{phase} * True *"))) > 1:
            (tmp_path / "hanging").write_text(f"{phase} {piece}")
            time.sleep(600)
        while own_phase == phase and not is_victim and not (tmp_path / "hanging").exists():
            time.sleep(0.05)

    def mapped(batch):
        visit("map", batch["part"][0])
        return batch

    class Reduced:
        def setup(self, params):
            self.is_first = True

        def __call__(self, key, group):
            if self.is_first:
                visit("reduce", key)
            self.is_first = False
            return sum(group.column("part"))

    def strike():
        until((tmp_path / "hanging").exists)
        nodes.signal(victim, how)

    rows = cd.merge(*(table(k=range(50), part=[part] * 50) for part in range(6))).each_batch(mapped)
    (striker := threading.Thread(target=strike)).start()
    try:
        result = on_ray(rows.group_by("k").buffer(Reduced(), {"total": int}), partitions=5)
    finally:
        striker.join()
        nodes.remove(victim)
    assert bag(result) == bag([(k, 15) for k in range(50)])
    visits = Counter(" ".join(path.name.split()[:2]) for path in tmp_path.glob("* *"))
    hanging = (tmp_path / "hanging").read_text()
    # A task that starts on the other node at the very moment of the loss may be taken for lost too.
    finished = {" ".join(path.name.split()[:2]) for path in tmp_path.glob("* * True *")} - {hanging}
    finished |= {piece for piece in visits if not piece.startswith(phase)}
    assert visits[hanging] >= 2 and {visits[piece] for piece in finished} == {1} and visits.total() <= 13
    assert len(visits) == 11 and result.metrics.retries >= 1


def test_an_error_in_a_function_names_it_and_is_not_retried(on_ray, tmp_path):
    def broken(k):
        (tmp_path / uuid.uuid4().hex).touch()
        raise KeyError("no such thing")

    with pytest.raises(cd.CascadeError, match=r"(?s)test_ray.py:\d+.*broken failed.*KeyError: 'no such thing'"):
        on_ray(table(k=[1]).filter(broken))
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(cd.CascadeError, match="was lost 4 times"):
        on_ray(table(k=[1]).filter(lambda k: os._exit(1)))


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("sitecustomize.py", "import mmh3; mmh3.__version__ = '0.1'", r"mmh3 is 0\.1 there and \S+ here"),
        ("duckdb.py", "raise ImportError('gone')", r"duckdb is missing \(ImportError: gone\) there and \d+\.\d+"),
        (
            "sitecustomize.py",
            "import polars; polars.DataFrame.hash_rows = lambda *_: polars.Series([1])",
            "hashes differently",
        ),
        (
            "sitecustomize.py",
            "import os; os.environ['AWS_SECRET_ACCESS_KEY'] = 'wrong'",
            "the secret key is wrong.*; each node",
        ),
    ],
    ids=["version", "import", "hashing", "storage"],
)
def test_the_probe_names_a_node_that_differs(nodes, on_ray, tmp_path, file, text, complaint):
    import duckdb

    (tmp_path / file).write_text(text)
    odd = nodes.add(PYTHONPATH=str(tmp_path))
    try:
        with pytest.raises(cd.CascadeError, match=f"the node .*{complaint}"):
            on_ray(table(k=[1]).filter(lambda k: bool(duckdb.__name__)))
    finally:
        nodes.remove(odd)


def test_a_cluster_that_can_never_run_a_task_is_an_error(nodes, on_ray, monkeypatch, tmp_path):
    with pytest.raises(cd.CascadeError, match=r"each task needs [\d,]+ MB, and the largest Ray node has 2,147 MB"):
        on_ray(table(k=[1]), memory="100GB")

    def lose_all():
        until((tmp_path / "started").exists)
        for folder in list(nodes.workers):
            nodes.remove(folder)

    monkeypatch.setattr("cascade_dagster.runners.ray.PATIENCE_SECONDS", 2)
    (striker := threading.Thread(target=lose_all)).start()
    with pytest.raises(cd.CascadeError, match="lost every node"):
        on_ray(table(k=[1]).filter(lambda k: (tmp_path / "started").touch() or time.sleep(600)))
    striker.join()
    with pytest.raises(cd.CascadeError, match="no node with a CPU"):
        on_ray(table(k=[1]))


PROJECT = {
    "shop/__init__.py": "",
    "shop/rates.py": "from .tax import TAX\nRATE = 2 * TAX",
    "shop/tax.py": "TAX = 5",
    "shop/passwords.py": "DATABASE = 'hunter2'",
    "shop/data/customers.csv": "hunter2",
    "shop/kinds.py": "import enum\nclass Kind(enum.Enum):\n    A = 1",
    "shop/scaling.py": "def tripled(k):\n    from .tax import TAX\n    return (TAX - 2) * k",
    "shop/steps.py": """
import functools, os, pathlib, threading
LOCK, PASSWORD = threading.Lock(), os.environ.get("ONLY_THE_DRIVERS")
@functools.cache
def priced(k):
    from . import rates
    sent = pathlib.Path(os.environ["TMPDIR"]).glob("cascade-*/**/*.*")
    return k * rates.RATE, bool(PASSWORD) or any(b"hunter" + b"2".strip() in path.read_bytes() for path in sent if path.is_file())
def reads_data(k):
    return (pathlib.Path(__file__).parent / "data/customers.csv").read_text()
""",
    "main.py": """
import os, sys, polars as pl, ray, cascade_dagster as cd
sys.path.insert(0, sys.argv[1])
os.environ["ONLY_THE_DRIVERS"] = "hunter2"
from shop import kinds, passwords, scaling, steps
def is_a(kind):
    from shop.kinds import Kind
    return kind == Kind.A
rows = cd.from_table({"k": [1, 2]}).with_columns(pl.col("k").map_elements(scaling.tripled, pl.Int64))
rows = rows.each(lambda k: kinds.Kind.A, declares={"kind": cd.Object}).filter(is_a, args=["kind"]).select("k")
flow = cd.Flow("f", {"out": rows.each(lambda k: steps.priced(k), declares={"price": int, "leaks": bool}).sort("k")})
if sys.argv[4] == "connected":
    ray.init(sys.argv[3])
address = "127.0.0.1:1" if sys.argv[4] == "connected" else sys.argv[3]
print(cd.Engine(sys.argv[2], ray_address=address).run(flow).table("out").to_pydict())
cd.Engine(sys.argv[2], ray_address=address).run(cd.Flow("f", {"out": rows.filter(steps.reads_data, trap=cd.Trap("bad", 1))}))
""",
}


@pytest.mark.parametrize("way", ["client", "connected"])
def test_a_projects_code_arrives_without_its_data_or_secrets(nodes, bucket, tmp_path, way):
    for name, text in PROJECT.items():
        path = tmp_path / ("elsewhere" if name == "main.py" else "project") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    address = nodes.client_address if way == "client" else nodes.address
    command = [sys.executable, tmp_path / "elsewhere/main.py", tmp_path / "project", str(bucket), address, way]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert str({"k": [3, 6], "price": [30, 60], "leaks": [False, False]}) in done.stdout, done.stderr[-3000:]
    assert "customers.csv'; workers are sent only the .py files" in done.stderr


TERMINATED = """
import os, pathlib, sys, time, dagster as dg, cascade_dagster as cd
def forever(k):
    pathlib.Path(sys_argv[1]).write_text(f"{os.getpid()} ")
    time.sleep(600)
sys_argv = list(sys.argv)
cascade = cd.CascadeResource(storage=sys.argv[2], ray_address=sys.argv[3])
assets = cd.flow_assets(cd.Flow("f", {"out": cd.from_table({"k": [1]}).filter(forever)}))
instance = dg.DagsterInstance.ephemeral()
try:
    dg.materialize([assets], resources={"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}, instance=instance)
except BaseException as error:
    print(type(error).__name__, flush=True)
sys.stdin.read()
"""


def test_a_run_reuses_and_resumes(nodes, bucket, on_ray):
    engine, rows = cd.Engine(f"{bucket}/storage", ray_address=nodes.address), cd.read_parquet(f"{bucket}/rows")
    totals = rows.filter(bool, reuse=True).aggregate(total=cd.sum("v"))
    for count in (1, 2):
        engine.run(cd.Flow("add", {"rows": table(v=[1, 2, 3]).write_parquet(f"{bucket}/rows", mode="append")}))
        result = on_ray(totals)
        assert bag(result) == bag([(6 * count,)]) and result.metrics.source_rows == 3

    def stamped(last):
        stamps = rows.each(time.time, [], {"at": float}).each(last, ["v"], {"w": int})
        return cd.Flow("stamps", {"stamps": stamps.aggregate(at=cd.max("at"), w=cd.sum("w"))})

    with pytest.raises(cd.CascadeError, match="ZeroDivisionError"):
        engine.run(stamped(lambda v: v // 0))
    failed = time.time()
    (row,) = engine.run(stamped(lambda v: v), resume=True).table("stamps").to_pylist()
    assert row["at"] < failed and row["w"] == 12


def test_changes_go_by_key_and_by_subtraction(nodes, bucket):
    tables = {}

    def put(name, **columns):
        tables[name] = pl.DataFrame(columns)
        tables[name].write_parquet(stream := io.BytesIO())
        bucket.put(f"{name}.parquet", stream.getvalue())

    def put_day(day, cents):
        put(f"visits/{day}", user=[*range(10 * day, 10 * day + 20), None], day=day, cents=cents)

    def run():
        visits, users = (cd.read_parquet(f"{bucket}/{name}") for name in ("visits", "users.parquet"))
        running = visits.filter(pl.col("user") >= 0).group_by("user", sort_by="day")
        by_town = cd.read_parquet(f"{bucket}/visits").join(users, on="user").group_by("town")
        outputs = {
            "running": running.with_columns(total=pl.col("cents").cum_sum()),
            "towns": by_town.aggregate(total=cd.sum("cents")),
        }
        result = cd.Engine(f"{bucket}/storage", ray_address=nodes.address).run(cd.Flow("days", outputs))
        days = pl.concat(rows for name, rows in tables.items() if name != "users")
        queries = {
            "running": "select *, sum(cents) over (partition by user order by day)::bigint from visits where user >= 0",
            "towns": "select town, sum(cents)::bigint from visits join users using (user) group by town",
        }
        for name, query in queries.items():
            assert bag(result.table(name)) == bag(sql(query, visits=days.to_arrow(), users=tables["users"].to_arrow()))
        return result

    put("users", user=range(200), town=[user % 3 for user in range(200)])
    for day in range(12):
        put_day(day, cents=1)
    whole = run().metrics.source_rows
    for change in (lambda: put_day(12, cents=1), lambda: put_day(5, cents=2)):
        change()
        assert run().metrics.source_rows < whole / 4
    put("users", user=range(200), town=[9 if user == 7 else user % 3 for user in range(200)])
    assert [note.origin.kind for note in run().metrics.reuse if note.why and note.is_partial] == ["aggregate"]


def test_terminating_the_dagster_run_cancels_its_tasks(nodes, bucket, tmp_path):
    (tmp_path / "main.py").write_text(TERMINATED)
    command = [sys.executable, tmp_path / "main.py", tmp_path / "pid", str(bucket), nodes.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        try:
            worker = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
            driver.send_signal(signal.SIGINT)
            assert driver.stdout.readline().strip() == "DagsterExecutionInterruptedError"
            until(lambda: has_ended(worker), 30)
            assert driver.poll() is None  # so it was the cancelling that ended the task
        finally:
            driver.kill()
    assert not [key for key in bucket.listing() if "/run-" in key]


def test_a_run_from_the_browser_explains_itself(nodes, bucket, tmp_path):
    location = f"""
import dagster as dg, polars as pl, cascade_dagster as cd
rows = cd.from_table(pl.select(k=pl.int_range(100_000).clip(upper_bound=50_000)))
joined = rows.join(cd.from_table({{"k": range(50_001)}}), on="k", how="full")
cascade = cd.CascadeResource(storage="{bucket}/out", ray_address="{nodes.address}", partitions=4)
resources = {{"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}}
defs = dg.Definitions([cd.flow_assets(cd.Flow("f", {{"joined": joined}}))], resources=resources, executor=dg.in_process_executor)
"""
    with serving(tmp_path, location) as server, browsing() as page:
        page.goto(f"{server.url}/assets/joined")
        page.get_by_role("button", name="Materialize").first.click()
        server.materialized("joined")
        page.goto(f"{server.url}/assets/joined?view=events")
        assert all(each in entry(page, "summary").inner_text() for each in ("100,000 rows", "the hot key 50000 of k"))
        assert f"{bucket}/out/joined" in entry(page, "path").inner_text()
        assert opened_image(page, "plan_drawing", "The plan") > 200


def test_windows_searches_and_a_merge_into_delta_with_most_rows_on_one_key(on_ray, bucket):
    rows, t, v = skewed(60_000), pl.col("t"), pl.col("v")
    given, prices = cd.from_table(rows), skewed(9000, 1).select("k", t=t * 7 + 1, price="v")
    pipe = (
        given.join_asof(cd.from_table(prices), on="t", by="k")
        .join(table(low=[-50, 0], high=[-1, 50]), where=v.is_between("low", "high"))
        .with_columns(total=v.cum_sum().over("k", order_by="t"))
        .group_by("k")
        .aggregate(high=cd.quantile("total", 0.9), price=cd.sum("price"))
    )
    totals = "select a.k, price, sum(v) over (partition by a.k order by a.t) as total"
    joined = "from r a asof left join p b on a.k = b.k and a.t >= b.t where v is not null"
    expected = bag(
        sql(f"select k, quantile_cont(total, 0.9), sum(price) from ({totals} {joined}) group by k", r=rows, p=prices)
    )
    for _ in range(2):
        assert (
            bag(on_ray(pipe.write_delta(f"{bucket}/delta", "merge", on="k"), partitions=3, spill_threshold=5000))
            == expected
        )


def test_workers_run_a_module_as_it_is_after_each_edit(on_ray, tmp_path, monkeypatch):
    def worded(k):
        import edited_wording

        return edited_wording.word()

    monkeypatch.syspath_prepend(tmp_path)
    pipe = table(k=[1]).each(worded, ["k"], {"word": str}, reuse=True)
    for word in ("old", "new"):
        (tmp_path / "edited_wording.py").write_text(f"def word(): return {word!r}")
        assert on_ray(pipe).table("out")["word"].to_pylist() == [word]
