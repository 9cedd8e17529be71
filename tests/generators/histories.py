"""Random histories of outputs, checked after each step against a plain model: through DuckDB, and Dagster's events.

sink_histories.py does the same for flows with several kinds of sink, rivals and renames.

For a long run, in tests/: python -m generators.histories FIRST_SEED COUNT [STEPS_EACH]
"""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

os.environ.update(DAGSTER_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")

import dagster as dg
import duckdb
import polars as pl
from kits import mock_s3
from kits.dagster_kit import DAY, DAYS, QUIET, YESTERDAY, backfill, resources
from oracles.rows import sql

import cascade_dagster as cd
from cascade_dagster.connectors.files import swaps
from cascade_dagster.connectors.object_stores import copies, objects

# Every call by which the engine changes a name or an object.
POINTS = [(os, name) for name in ("link", "replace", "unlink", "mkdir", "rmdir", "fsync")]
POINTS += [(swaps, "exchange"), (copies, "copy"), *((objects, name) for name in ("put", "put_if_unchanged", "remove"))]
NO_LOGS = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
INSTANCE = {"telemetry": {"enabled": False}, "compute_logs": NO_LOGS}
SYSTEMS = ("disk", "disk", "disk that cannot swap", "s3")

children = multiprocessing.get_context("forkserver")
children.set_forkserver_preload(["histories", "boto3", "pandas", "cascade_dagster.orchestration"])


def set_fault(kind, moment, top, patches):
    """Strikes at that call of the engine's."""
    calls = itertools.count()

    def with_fault(call):
        def faulty(*args, **kwargs):
            is_engines = "dir_fd" in kwargs or isinstance(args[0], int) or str(args[0]).startswith(top)
            if is_engines and next(calls) == moment:
                if kind == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise (
                    OSError(errno.EIO, "Input/output error") if kind == "fail" else dg.DagsterExecutionInterruptedError
                )
            return call(*args, **kwargs)

        return faulty

    for module, name in POINTS:
        patches.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, with_fault(getattr(module, name)))


class World:
    """`table` has no partitions. Each day of `totals` adds to the day before, and `log` gets each day's rows."""

    def __init__(self, folder, system, layout):
        self.folder, self.system, self.layout = Path(folder), system, layout
        self.top = "s3://data/top" if system == "s3" else f"{folder}/top"
        self.table = f"{self.top}/lake/table{'.parquet' if layout == 'one file' else ''}"

    def engine(self):
        return cd.Engine(f"{self.top}/storage", workers=0)

    def instance(self):
        (self.folder / "home").mkdir(exist_ok=True)
        return dg.DagsterInstance.local_temp(str(self.folder / "home"), overrides=INSTANCE)

    def flow(self, values, mode):
        rows = cd.merge(*(cd.from_table({"x": [x], "k": [x % 3]}) for x in values))
        sink = rows.write_parquet(self.table, mode, partition_by="k" if self.layout == "folders" else ())
        return cd.Flow("load", {"table": sink})

    def write(self, values, mode, resume=False):
        try:
            self.engine().run(self.flow(values, mode), resume=resume)
        except cd.CascadeError as error:
            if "every output is committed" not in str(error):
                raise
            self.resume(values, mode)

    def resume(self, values, mode):
        self.write(values, mode, resume=True)

    def retry(self, values, mode, failures):
        @dg.asset(retry_policy=dg.RetryPolicy(max_retries=3))
        def load(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
            cascade.run(self.flow(values, mode), context)
            assert context.retry_number >= failures

        dg.materialize([load], QUIET, resources=resources(f"{self.top}/storage", workers=0))

    def backfill(self, first, last, base, broken):
        def value(day):
            assert day != broken
            return base + DAY.index(day)

        today = cd.from_table({"one": [1]}).select(day=cd.param("partition_key")).each(value, "day", {"x": int})
        before = cd.from_asset("totals", partition_mapping=YESTERDAY, schema={"x": int}, missing="empty")
        totals = cd.merge(before.select("x"), today.select("x")).with_columns(day=cd.param("partition_key"))
        flow = cd.Flow("days", {"totals": totals, "log": today.write_parquet(f"{self.top}/lake/log", "append")})
        assets = cd.flow_assets(flow, partitions_def=DAYS, backfill_policy=dg.BackfillPolicy.single_run())
        with self.instance() as instance:
            given = resources(f"{self.top}/storage", workers=0)
            dg.materialize([assets], QUIET, instance, given, tags=backfill(first, last))

    def restore(self, version):
        self.engine().restore(self.table, version)

    def vacuum(self):
        self.engine().vacuum()

    def perform(self, action, arguments, fault, environment):
        """Whether it succeeded."""
        os.environ.update(environment)
        with ExitStack() as patches, warnings.catch_warnings(action="ignore"):
            if self.system == "disk that cannot swap":
                patches.callback(setattr, swaps, "exchange", swaps.exchange)
                swaps.exchange = lambda a, b: False
            if fault:
                set_fault(*fault, self.top, patches)
            try:
                getattr(self, action)(*arguments)
            except (cd.CascadeError, OSError, dg.DagsterExecutionInterruptedError):
                if not fault and action != "backfill":
                    raise
                return False
        return True


def in_child(world, *step):
    sys.exit(0 if world.perform(*step) else 3)


class History:
    def __init__(self, seed, folder, client, environment):
        self.draw, self.client, self.environment = random.Random(seed), client, environment
        self.world = World(folder, SYSTEMS[seed % len(SYSTEMS)], self.draw.choice(["flat", "folders", "one file"]))
        self.numbers, self.outcomes = itertools.count(10, 10), Counter()
        self.rows_of_version = {}  # an event that is late still has the data version of the rows before
        self.table, self.versions, self.days, self.unreported = None, {}, {"totals": {}, "log": {}}, set()

    def glob(self, below, columns="x"):
        """None if there is no file, and "error" if DuckDB refuses."""
        with tempfile.TemporaryDirectory() as copy:
            if self.client:
                mock_s3.download(self.client, f"top/{below}", copy)
            path = Path(copy if self.client else self.world.folder, "top", below)
            if not path.is_file() and not any(path.glob("**/*.parquet")):
                return None
            pattern = path if path.is_file() else f"{path}/**/*.parquet"
            try:
                found = sql(f"select {columns} from read_parquet('{pattern}', union_by_name=true, hive_partitioning=0)")
            except duckdb.Error:
                return "error"
        return sorted(found["x"].to_pylist() if columns == "x" else zip(*found.to_pydict().values(), strict=True))

    def ours(self, path, columns):
        try:
            flow = cd.Flow("read", {"out": cd.read_parquet(path).select(columns)})
            return sorted(
                pl.DataFrame(cd.Engine(self.world.folder / "reader", workers=0).run(flow).table("out")).rows()
            )
        except cd.CascadeError as error:
            assert "does not exist" in str(error), error

    def run(self, action, *arguments):
        kind = self.draw.choice([None, None, None, "kill", "kill", "fail", "terminate"])
        kind = None if action == "retry" and kind != "kill" else kind
        most = {"backfill": 150, "vacuum": 12}.get(action, 40) // (3 if self.client else 1)
        step = (action, arguments, kind and (kind, self.draw.randrange(most)), self.environment)
        if kind == "kill":
            child = children.Process(target=in_child, args=(self.world, *step))
            child.start()
            child.join()
            outcome = {0: "done", 3: "failed", -signal.SIGKILL: "killed"}[child.exitcode]
        else:
            outcome = "done" if self.world.perform(*step) else "terminated" if kind == "terminate" else "failed"
        if action != "resume":  # which belongs to the step of its write
            self.outcomes[f"{action}: {outcome}"] += 1
        return outcome, kind

    def check_before_mending(self, below, allowed, columns="x"):
        """What another program finds at the output's own path right after a fault."""
        found = self.glob(below, columns)
        assert found in allowed or (self.world.system != "disk" and found in ("error", None)), (found, allowed)

    def change_table(self, wanted, action, *arguments):
        outcome, _ = self.run(action, *arguments)
        below = self.world.table.removeprefix(f"{self.world.top}/")
        seen = self.glob(below)
        self.check_before_mending(below, [self.table, wanted])
        found = self.ours(self.world.table, ["x"])
        found = found and [x for (x,) in found]
        assert found in {"done": [wanted], "failed": [self.table]}.get(outcome, [self.table, wanted]), (outcome, found)
        is_late = self.client and seen == self.table  # on S3 the commit happens before the path is touched
        assert is_late or seen in (found, "error", None), "a commit was seen to go one way, and then went the other"
        self.table = found
        if found is not None:
            versions = self.world.engine().history(self.world.table)
            assert versions[0].rows == len(found)
            self.versions = {each.id: self.versions.get(each.id, found) for each in versions}
        return outcome

    def backfill(self):
        totals, base = self.days["totals"], next(self.numbers)
        first = self.draw.randrange(len(DAY)) if self.draw.random() < 0.4 else min(len(totals), len(DAY) - 1)
        days = DAY[first : first + self.draw.randint(1, 3)]
        broken = self.draw.choice(days) if self.draw.random() < 0.2 else None
        if self.unreported:  # as a person would, the day that was cut short is run again first
            days, broken = [min(day for _, day in self.unreported)], None
        outcome, fault = self.run("backfill", days[0], days[-1], base, broken)
        found = {}
        for name, path in (("totals", "storage/totals"), ("log", "lake/log")):
            rows = self.ours(f"{self.world.top}/{path}", ["day", "x"]) or []
            found[name] = {day: [x for _, x in own] for day, own in itertools.groupby(rows, key=lambda row: row[0])}
        can_run = True
        for day in days:
            index, old = DAY.index(day), {name: own.get(day) for name, own in self.days.items()}
            is_hole = index and DAY[index - 1] not in totals and any(each < day for each in totals)
            can_run &= not is_hole and day != broken
            new = {
                "totals": sorted([*totals.get(DAY[index - 1] if index else "", []), base + index]),
                "log": [base + index],
            }
            for name in new:
                is_certain = not fault and name == "totals" and can_run
                allowed = [new[name]] if outcome == "done" or is_certain else [old[name], new[name]]
                assert found[name].get(day) in (allowed if can_run or name == "log" else [old[name]]), (
                    name,
                    day,
                    found,
                )
                if found[name].get(day) != old[name]:
                    self.days[name][day] = new[name]
                    self.unreported -= {(name, day)}
                    self.unreported |= {(name, day)} if outcome == "killed" else set()
        assert found == self.days and (outcome != "done" or can_run) and (fault or not can_run or outcome == "done")
        self.check_events()
        return outcome

    def check_events(self):
        """Only a kill can come between a commit and its event."""
        late = set()
        with self.world.instance() as instance:
            for name, day in itertools.product(self.days, DAY):
                records = instance.fetch_materializations(
                    dg.AssetRecordsFilter(dg.AssetKey(name), asset_partitions=[day]), 1
                ).records
                event, rows = records[0].asset_materialization if records else None, self.days[name].get(day)
                version = event and event.tags["dagster/data_version"]
                is_right = (event and event.metadata["dagster/partition_row_count"].value) == (rows and len(rows))
                if not is_right or (
                    rows and self.rows_of_version.setdefault((name, version), (day, rows)) != (day, rows)
                ):
                    late.add((name, day))
        assert late <= self.unreported, late
        self.unreported = late

    def step(self):
        draw, layout = self.draw, self.world.layout
        action = draw.choice(["write", "write", "write", "retry", "backfill", "backfill", "restore", "vacuum"])
        if action in ("write", "retry"):
            modes = {"flat": ["append"], "folders": ["append", "replace_partitions"], "one file": []}[layout]
            mode, base = draw.choice(["replace", *modes, *modes]), next(self.numbers)
            values = [base + offset for offset in draw.sample(range(6), draw.randint(1, 3))]
            folders = {x % 3 for x in values}
            stay = [x for x in self.table or () if mode == "append" or (mode != "replace" and x % 3 not in folders)]
            failures = [draw.randint(1, 2)] if action == "retry" else []
            outcome = self.change_table(sorted(stay + values), action, values, mode, *failures)
            # On S3, a killed run's lease holds up a resumed one for a minute.
            if action == "write" and mode == "append" and outcome != "done" and not self.client:
                while outcome != "done":
                    outcome = self.change_table(sorted(stay + values), "resume", values, mode)
        elif action == "restore" and self.versions:
            version = draw.choice(sorted(self.versions))
            outcome = self.change_table(self.versions[version], action, version)
        elif action == "backfill":
            outcome = self.backfill()
        else:
            outcome = self.change_table(self.table, "vacuum")
            assert outcome != "done" or len(self.versions) <= 1
        everything = [*(self.table or ()), *(x for days in self.days.values() for rows in days.values() for x in rows)]
        if (found := self.glob("")) == "error":  # no reader mends a first commit that never happened
            assert outcome != "done"
            self.world.perform("vacuum", (), None, self.environment)
            self.versions, found = {max(self.versions): self.table} if self.versions else {}, self.glob("")
        assert (found or []) == sorted(everything), (found, everything)


def live(seed, steps):
    """Gives what became of each step."""
    with ExitStack() as stack:
        folder = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory()))
        client, environment = (
            stack.enter_context(mock_s3.running()) if SYSTEMS[seed % len(SYSTEMS)] == "s3" else (None, {})
        )
        for name in environment:
            stack.callback(os.environ.pop, name)
        os.environ.update(environment)
        history = History(seed, folder, client, environment)
        for _ in range(steps):
            history.step()
    return history.outcomes


if __name__ == "__main__":
    from generators import histories

    first_seed, count, steps_each = [*map(int, sys.argv[1:]), 25][:3]
    totals = Counter()
    for each_seed in range(first_seed, first_seed + count):
        try:
            totals += histories.live(each_seed, steps_each)
        except Exception:
            totals[f"FAILED {each_seed}"] += 1
            traceback.print_exc()
    print(sum(totals.values()), "steps:", dict(sorted(totals.items())))
    sys.exit(any("FAILED" in outcome for outcome in totals))
