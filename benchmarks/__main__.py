"""Prints the benchmarks as Markdown tables: python -m benchmarks [SUITE ...] [--only WORKLOAD ...]."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from statistics import geometric_mean

import psutil

from benchmarks import data
from benchmarks.analytics import ANALYTICS, ON_ONE_KEY
from benchmarks.buckets import measure_bucket, measure_tpch_in_bucket
from benchmarks.daily import measure_daily, measure_half_the_keys, measure_longer_history, measure_random_changes
from benchmarks.driver import measure_driver
from benchmarks.everyday import EVERYDAY, JOINS
from benchmarks.fixed_costs import measure_fixed_costs
from benchmarks.many_files import measure_many_files
from benchmarks.measure import job, measure
from benchmarks.one_run import WORKLOADS, workload_named
from benchmarks.parts import measure_parts
from benchmarks.reruns import measure_reruns
from benchmarks.shapes import MEMORY_MB, SHAPES
from benchmarks.sql_workloads import TPCDS, TPCH_FROM_SQL
from benchmarks.tables import measure_tables
from benchmarks.techniques import TECHNIQUES
from benchmarks.text import TEXT
from benchmarks.tpcds_reruns import measure_tpcds_reruns
from benchmarks.tpch import TPCH
from benchmarks.workloads import PYTHON, RELATIONAL, SKEW, SPARSE, STRESS
from cascade_dagster.driver.settings import parse_memory
from cascade_dagster.kernels import native

Rows = Iterator[Sequence[object]]
_WORST, _SUSPECT = 20, 2.5
_TOO_LARGE_FOR_DUCKDB = ("quantiles",)  # it runs out of memory, so it gets no limit
_THROUGH_DAGSTER = ("sums_by_id6", "gap_by_id6", "labels_on_id3")
_FEW_ROWS = 10_000
_IDLE_ROWS = 60_000  # enough to start every worker


def _chosen(names: Sequence[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if not options.only or name in options.only]


def _beside_peers(names: Sequence[str], options: argparse.Namespace) -> Rows:
    peers = options.peers
    yield ["workload", "cascade", *peers, "time over the faster peer's"]
    ratios, process_ratios = [], []
    for name in _chosen(names, options):
        theirs = [job(peer, name, options.rows, options.seed) for peer in peers if peer in WORKLOADS[name].peers]
        ours, *found = measure([job("cascade", name, options.rows, options.seed), *theirs], options.repeats)
        by_peer = dict(zip((each.engine for each in theirs), found, strict=True))
        if found:
            ratios.append(ours.seconds / min(each.seconds for each in found))
            process_ratios.append(ours.process_seconds / min(each.process_seconds for each in found))
        yield [name, ours, *(by_peer.get(peer, "") for peer in peers), f"{ratios[-1]:.2f}" if found else ""]
    if len(ratios) > 1:
        for name, values in (("geometric mean", ratios), ("the same of whole processes", process_ratios)):
            yield [name, *[""] * (1 + len(peers)), f"{geometric_mean(values):.2f}"]


def speed(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(RELATIONAL), options)


def python(options: argparse.Namespace) -> Rows:
    return _beside_peers(["buffer", "buffer10x", "compiled_buffer10x", "objects", "objects_pickled"], options)


def tpch(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(TPCH), options)


def text(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(TEXT), options)


def sparse(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(SPARSE), options)


def everyday(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(EVERYDAY), options)


def joins(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(JOINS), options)


def analytics(options: argparse.Namespace) -> Rows:
    return _beside_peers(list(ANALYTICS), options)


def dagster(options: argparse.Namespace) -> Rows:
    """Some jobs on 10,000 rows and on all, each with the time of its whole process in brackets."""
    engines = ("cascade", "dagster", "duckdb")
    yield ["workload", "rows", "engine.run", "through Dagster", "duckdb"]
    for name in options.only or _THROUGH_DAGSTER:
        share = WORKLOADS[name].row_share
        for rows in (round(_FEW_ROWS / share), options.rows):
            found = measure([job(engine, name, rows, options.seed) for engine in engines], options.repeats)
            yield [
                name,
                f"{round(rows * share):,}",
                *(f"{each.seconds:.2f} s ({each.process_seconds:.1f})" for each in found),
            ]


def _both_limited(names: Sequence[str], options: argparse.Namespace, memory: str, rows: int) -> Rows:
    """Fails if we are over the budget."""
    yield ["workload", f"cascade, {memory}", f"duckdb, {memory}", "our time over theirs"]
    (idle,), ratios, over = measure([job("cascade", "bigjoin", _IDLE_ROWS, options.seed, memory=memory)], 1), [], []
    for name in _chosen(names, options):
        limits = {"cascade": memory, "duckdb": None if name in _TOO_LARGE_FOR_DUCKDB else memory}
        jobs = [job(engine, name, rows, options.seed, memory=limit) for engine, limit in limits.items()]
        ours, theirs = measure(jobs, options.repeats)
        ratios.append(ours.seconds / theirs.seconds)
        over += [name] * ((ours.peak_mb - idle.peak_mb) * 1e6 > parse_memory(memory))
        yield [name, ours, theirs, f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", f"{geometric_mean(ratios or [1]):.2f}"]
    if over:
        raise SystemExit(f"over the budget: {', '.join(over)}")


def everyday_limited(options: argparse.Namespace) -> Rows:
    return _both_limited(list(EVERYDAY), options, options.memory, options.rows)


def joins_limited(options: argparse.Namespace) -> Rows:
    return _both_limited([*JOINS, "bigjoin"], options, options.memory, options.rows)


def analytics_limited(options: argparse.Namespace) -> Rows:
    return _both_limited(list(ANALYTICS), options, options.memory, options.rows)


def tpch_limited(options: argparse.Namespace) -> Rows:
    """At scale factor 5."""
    return _both_limited(list(TPCH), options, "1GB", 5 * options.rows)


def tpch_sql(options: argparse.Namespace) -> Rows:
    """At scale factor 5 in 1 GB."""
    yield ["query", "from SQL", "as pipes", "time from SQL over the pipes'"]
    ratios = []
    for name in _chosen(list(TPCH_FROM_SQL), options):
        forms = (name, TPCH_FROM_SQL[name])
        jobs = [job("cascade", form, 5 * options.rows, options.seed, memory="1GB") for form in forms]
        from_sql, as_pipes = measure(jobs, options.repeats)
        ratios.append(from_sql.seconds / as_pipes.seconds)
        yield [name, from_sql, as_pipes, f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", f"{geometric_mean(ratios or [1]):.2f}"]


def tpcds(options: argparse.Namespace) -> Rows:
    """At scale factor 5."""
    return _both_limited(TPCDS, options, "1GB", 5 * options.rows)


def tpcds_reruns(options: argparse.Namespace) -> Rows:
    return measure_tpcds_reruns(_chosen(TPCDS, options), 5 * options.rows / data.ROWS, "1GB")


def reruns(options: argparse.Namespace) -> Rows:
    return measure_reruns(options.only, options.repeats, options.seed)


def daily(options: argparse.Namespace) -> Rows:
    return measure_daily(options.only, options.seed)


def daily_half(options: argparse.Namespace) -> Rows:
    """A day on which half the keys change, beside a whole run."""
    return measure_half_the_keys(options.only, options.seed)


def daily_history(options: argparse.Namespace) -> Rows:
    """The same days after ten times the history, for the pipelines whose keys are local."""
    return measure_longer_history(options.only, options.seed)


def random_changes(options: argparse.Namespace) -> Rows:
    """Random flows after their large table has gained 1% more rows. Only the worst are shown."""
    return measure_random_changes(_random_flows(options), options.rows, options.seed)


def _random_flows(options: argparse.Namespace) -> list[str]:
    return list(options.only or (f"random_{options.seed * 10_000 + number}" for number in range(options.flows)))


def fixed_costs(options: argparse.Namespace) -> Rows:
    return measure_fixed_costs()


def driver(options: argparse.Namespace) -> Rows:
    return measure_driver()


def tables(options: argparse.Namespace) -> Rows:
    """`--only` takes parquet, delta, iceberg and postgres."""
    return measure_tables(options.rows, options.repeats, options.seed, options.only)


def bucket(options: argparse.Namespace) -> Rows:
    return measure_bucket(options.rows, options.repeats)


def tpch_bucket(options: argparse.Namespace) -> Rows:
    return measure_tpch_in_bucket(_chosen(list(TPCH), options), options.rows, options.repeats, options.seed)


def many_files(options: argparse.Namespace) -> Rows:
    """10,000 and 100,000 files at the default `--rows`."""
    return measure_many_files([options.rows // 3000, options.rows // 300], options.repeats)


def random(options: argparse.Namespace) -> Rows:
    """Beside DuckDB, once each. Only the worst are shown; `--only random_7` repeats one."""
    yield ["flow", "cascade", "duckdb", "our time over theirs", "as SQL"]
    found = []
    for name in _random_flows(options):
        jobs = [job(engine, name, options.rows, options.seed) for engine in ("cascade", "duckdb")]
        ours, theirs = measure(jobs, 1)
        if ours.seconds > _SUSPECT * theirs.seconds:
            ours, theirs = measure(jobs, options.repeats)
        found.append((ours.seconds / theirs.seconds, name, ours, theirs))
    for ratio, name, ours, theirs in sorted(found, key=lambda each: -each[0])[:_WORST]:
        yield [name, ours, theirs, f"{ratio:.2f}", workload_named(name).sql.replace("|", r"\|")]
    yield [f"geometric mean of {len(found)}", "", "", f"{geometric_mean(each[0] for each in found):.2f}", ""]


def budget(options: argparse.Namespace) -> Rows:
    """Fails if any workload is over its budget."""
    yield ["workload", "memory", "cascade", "MB above idle", "MB shuffled", "MB spilled", "skew after"]
    idle, over = (
        measure(
            [job("cascade", name, _IDLE_ROWS, options.seed, memory=options.memory) for name in ("bigjoin", "buffer")], 1
        ),
        [],
    )
    for name in _chosen([*RELATIONAL, *PYTHON, *SKEW, *STRESS, *EVERYDAY, *SHAPES, *ON_ONE_KEY], options):
        memory = f"{MEMORY_MB}MB" if name in SHAPES | ON_ONE_KEY else options.memory
        (ours,) = measure([job("cascade", name, options.rows, options.seed, memory=memory)], options.repeats)
        sizes = (round(ours.figures[figure] / 1e6) for figure in ("shuffle_bytes", "spill_bytes"))
        used = round(ours.peak_mb - idle[name in PYTHON].peak_mb)
        over += [name] * (used * 1e6 > parse_memory(memory))
        yield [name, memory, ours, used, *sizes, f"{ours.figures['skew_ratio_after']:.2f}"]
    if over:
        raise SystemExit(f"over the budget: {', '.join(over)}")


def scale(options: argparse.Namespace) -> Rows:
    yield ["bigjoin, a third of the rows", "ten times those", "time grows"]
    sizes = (options.rows // 3, options.rows // 3 * 10)
    small, large = measure(
        [job("cascade", "bigjoin", rows, options.seed, memory=options.memory) for rows in sizes], options.repeats
    )
    yield [small, large, f"{large.seconds / small.seconds:.1f}"]


def ray(options: argparse.Namespace) -> Rows:
    yield ["workload", "local", "on Ray", "time over local", "driver's processor seconds", "driver's MB above idle"]
    for name in _chosen(["bigjoin", "thousand"], options):
        local, on_ray = measure(
            [job(engine, name, options.rows, options.seed) for engine in ("cascade", "ray")], options.repeats
        )
        of_driver = (f"{on_ray.figures[figure]:.1f}" for figure in ("driver_seconds", "driver_mb"))
        yield [name, local, on_ray, f"{on_ray.seconds / local.seconds:.2f}", *of_driver]


def techniques(options: argparse.Namespace) -> Rows:
    yield ["technique", "off", "on", "times as fast"]
    for name in _chosen(list(TECHNIQUES), options):
        case = TECHNIQUES[name]
        choices = (case.always_off + case.switches, case.always_off)
        jobs = [
            job("cascade", name, options.rows, options.seed, memory=case.memory, disable=disable) for disable in choices
        ]
        off, on = measure(jobs, options.repeats)
        yield [name, off, on, f"{off.seconds / on.seconds:.2f}"]


def parts(options: argparse.Namespace) -> Rows:
    yield ["part", "measured"]
    yield from measure_parts()


SUITES = {
    each.__name__: each
    for each in (
        *(speed, sparse, everyday, everyday_limited, joins, joins_limited, tpch, tpch_limited),
        *(analytics, analytics_limited, reruns, daily, daily_half, daily_history, random_changes, fixed_costs, driver),
        *(dagster, tpch_sql, tpcds, tpcds_reruns),
        *(bucket, tpch_bucket, many_files),
        *(tables, text, python, budget, techniques, parts, random, ray, scale),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all but the last three"
    )
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peers", nargs="+", default=["duckdb", "polars", *(["spark"] if find_spec("pyspark") else [])]
    )
    parser.add_argument("--rows", type=int, default=data.ROWS)
    parser.add_argument("--seed", type=int, default=0, help="of the rows, and of their writer and layout")
    parser.add_argument("--flows", type=int, default=300, help="how many the suites of random flows draw")
    parser.add_argument("--memory", default="512MB")
    given = parser.parse_args()
    if unknown := set(given.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    packages = filter(find_spec, ("duckdb", "polars", "pyarrow", "pyspark", "ray"))
    machine = f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    print(machine, f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages), sep=", ")
    native.fill_cache()  # No suite's first workload should pay for that.
    for suite in given.suites or list(SUITES)[:-3]:
        print(f"\n{suite}\n")
        for number, row in enumerate(SUITES[suite](given)):
            print("|", " | ".join(map(str, row)), "|" + ("" if number else "\n" + "|---" * len(row) + "|"), flush=True)
