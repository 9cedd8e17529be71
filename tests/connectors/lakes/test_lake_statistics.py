"""A law: the statistics in a Delta or Iceberg log bound the rows, as every reader and delete relies on them."""

import datetime as dt
import json
import math
import operator
import random
from decimal import Decimal
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kits import table_kit
from pyiceberg import expressions
from pyiceberg.conversions import from_bytes

import cascade_dagster as cd
from cascade_dagster.connectors.formats.parquet import writing as parquet_writing

LAST = "\U0010ffff"
TIMES = [
    dt.datetime.min,
    dt.datetime.max,
    *(dt.datetime(1969, 12, 31, 23, 59, 59, n) for n in (0, 1, 998_999, 999_999)),
]
FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.25, 2.0**-130]
TEXTS = ["", "a", "b", "é", "z" * 5000, "A" * 5000, LAST, LAST * 20, LAST * 70, LAST * 1100, "a" + LAST * 70]
TEXTS += ["\U00020bb7", "\ud7ff" * 70, "m" * 16, "m" * 17, "m" * 64, "m" * 64 + "😀", "\ufffd", "\0", 'a"\\']
COLUMNS = {
    "flag": (pl.Boolean, [False, True]),
    "small": (pl.Int32, [-(2**31), -1, 0, 2**31 - 1]),
    "large": (pl.Int64, [-(2**63), 2**53, 2**53 + 1, 2**63 - 1]),
    "single": (pl.Float32, FLOATS),
    "double": (pl.Float64, FLOATS),
    "cents": (pl.Decimal(5, 2), [Decimal(text) for text in ("-999.99", "0.00", "1.28", "2.00")]),
    "money": (pl.Decimal(38, 2), [Decimal(f"{sign}{'9' * 36}.9{digit}") for sign in "+-" for digit in "89"]),
    "day": (pl.Date, [dt.date.min, dt.date(1582, 10, 10), dt.date(1970, 1, 1), dt.date.max]),
    "local": (pl.Datetime("us"), TIMES),
    "zoned": (pl.Datetime("us", "UTC"), [moment.replace(tzinfo=dt.UTC) for moment in TIMES]),
    "text": (pl.String, TEXTS),
    "bytes": (pl.Binary, [b"", b"\0", b"\x7f", b"\x80", b"\xff" * 20, b"\xff" * 5000, b"a" + b"\xff" * 70]),
}
CLOCK = {"clock": (pl.Time, [dt.time.min, dt.time(12), dt.time.max])}
NESTED = {
    "point": (pl.Struct({"text": pl.String, "x": pl.Float64}), [{"text": "z" * 5000, "x": math.nan}, {"text": None}]),
    "items": (pl.List(pl.Int64), [[], [None], [1, 2]]),
}
COMPARISONS = {
    "=": (operator.eq, expressions.EqualTo),
    "<": (operator.lt, expressions.LessThan),
    ">=": (operator.ge, expressions.GreaterThanOrEqual),
    ">": (operator.gt, expressions.GreaterThan),
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(parquet_writing, "_MAX_ROW_GROUP_ROWS", 2)


def fill(run, lake, draw):
    """Appends a few files. Each draws on few values, so that its bounds are narrow. Gives all the rows."""
    columns = COLUMNS | (CLOCK if isinstance(lake, table_kit.Iceberg) else {}) | draw.choice([{}, NESTED])
    frames = []
    for number in range(3):
        height = draw.choice([1, 2, 6])
        frame = pl.DataFrame({"id": range(10 * number, 10 * number + height)}).with_columns(
            pl.Series(name, draw.choices(draw.choices([*values, None], k=3), k=height), dtype)
            for name, (dtype, values) in columns.items()
        )
        run(lake.sink(cd.from_table(frame), "append"), workers=0)
        frames.append(frame)
    return pl.concat(frames)


def is_nan(value):
    return isinstance(value, float) and math.isnan(value)


def logged_by_delta(lake):
    """For each file and column: its values, null count, NaN count and bounds."""
    lines = (line for log in Path(lake.path).glob("_delta_log/*.json") for line in log.read_text().splitlines())
    for added in filter(None, (json.loads(line).get("add") for line in lines)):
        rows, statistics = pl.read_parquet(f"{lake.path}/{added['path']}"), json.loads(added["stats"])
        assert statistics["numRecords"] == rows.height
        for name in COLUMNS:
            parse = {pl.Date: dt.date.fromisoformat, pl.Datetime: dt.datetime.fromisoformat}.get(type(rows[name].dtype))
            bounds = (statistics[end].get(name) for end in ("minValues", "maxValues"))
            bounds = [parse(bound) if parse and bound else bound for bound in bounds]
            yield rows[name].to_list(), statistics["nullCount"][name], None, *bounds


def logged_by_iceberg(lake):
    table = lake.table
    for file in (task.file for task in table.scan().plan_files()):
        rows = pl.read_parquet(file.file_path)
        assert file.record_count == rows.height
        for name in COLUMNS | CLOCK:
            field, values = table.schema().find_field(name), rows[name]
            if values.dtype.is_temporal():
                values = values.to_physical() // (1000 if values.dtype == pl.Time else 1)
            bounds = (recorded.get(field.field_id) for recorded in (file.lower_bounds, file.upper_bounds))
            bounds = [None if bound is None else from_bytes(field.field_type, bound) for bound in bounds]
            nan_count = file.nan_value_counts[field.field_id] if values.dtype.is_float() else None
            yield values.to_list(), file.null_value_counts[field.field_id], nan_count, *bounds


def in_total_order(value):
    """As Java and Arrow compare floats."""
    return (value, math.copysign(1, value)) if isinstance(value, float) else value


def draw_condition(draw, rows, names):
    """A column, a comparison, a value, and the ids of the rows that pass with NaN above all numbers and apart."""
    name, symbol = draw.choice(names), draw.choice(list(COMPARISONS))
    value = draw.choice([value for value in COLUMNS[name][1] if not is_nan(value)])
    compare = COMPARISONS[symbol][0]
    apart = {id for id, stored in rows.select("id", name).rows() if stored is not None and compare(stored, value)}
    above = apart | {id for id, stored in rows.select("id", name).rows() if is_nan(stored) and ">" in symbol}
    return name, symbol, value, above, apart


def in_sql(value):
    if isinstance(value, dt.date):
        return f"'{value.isoformat()}'"
    return f"'{value}'" if isinstance(value, str) else str(value)


@pytest.mark.parametrize("seed", SEEDS)
def test_statistics_bound_the_rows_for_readers_and_deletes(run, lake, seed):
    draw = random.Random(seed)
    rows = fill(run, lake, draw)
    is_iceberg = isinstance(lake, table_kit.Iceberg)

    bounded = 0
    for values, null_count, nan_count, lower, upper in (logged_by_iceberg if is_iceberg else logged_by_delta)(lake):
        assert null_count == values.count(None)
        assert nan_count in (None, sum(map(is_nan, values)))
        assert (lower is None) == (upper is None)
        if lower is not None:
            bounded += 1
            present = (in_total_order(value) for value in values if value is not None)
            assert all(in_total_order(lower) <= value <= in_total_order(upper) for value in present)
    assert bounded > 5

    for _ in range(8):
        name, symbol, value, passing, _ = draw_condition(draw, rows, [*COLUMNS, "text", "text"])
        condition = COMPARISONS[symbol][0](pl.col(name), pl.lit(value, COLUMNS[name][0]))
        by_polars = pl.scan_iceberg(lake.table) if is_iceberg else pl.scan_delta(lake.path)
        assert set(by_polars.filter(condition).collect()["id"]) == passing, (name, symbol)
        ours = run(lake.read().filter(condition).select("id"), workers=0).table("out")
        assert set(ours["id"].to_pylist()) == passing, (name, symbol)

    remaining = set(rows["id"])
    for _ in range(4):
        names = ["small", "large", "day", "local", "zoned", "text", "text"]
        names += ["double", "bytes", "money"] if is_iceberg else []
        name, symbol, value, _, passing = draw_condition(draw, rows, names)
        if is_iceberg:
            lake.table.delete(COMPARISONS[symbol][1](name, value))
        else:
            deltalake.DeltaTable(lake.path).delete(f'"{name}" {symbol} {in_sql(value)}')
        remaining -= passing
        assert set(lake.rows()["id"].to_pylist()) == remaining, (name, symbol)


@pytest.mark.parametrize(
    "kind", ["Delta", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("Iceberg", "Parquet"))]
)
def test_a_merge_finds_every_text_key(run, tmp_path, kind):
    target = getattr(table_kit, kind)(tmp_path)
    for keys in ([LAST * 70], [LAST * 20], ["a" + LAST * 70, "a"], ["b", "c", LAST * 1100, "A"]):
        for version in ("old", "new"):
            changes = cd.from_table({"key": keys, "version": [version] * len(keys)})
            run(target.sink(changes, "merge", on="key"), workers=0)
    assert target.rows()["version"].to_pylist() == ["new"] * 8


def test_deltalake_deletes_a_text_beyond_the_basic_plane(run, tmp_path):
    delta, name = table_kit.Delta(tmp_path), "\U00020bb7野家"
    run(delta.sink(cd.from_table({"name": ["a", name]})), workers=0)
    deltalake.DeltaTable(delta.path).delete(f"name = '{name}'")
    assert delta.rows()["name"].to_pylist() == ["a"]


@pytest.mark.parametrize(
    ("key", "logged"),
    [(LAST * 40, LAST * 32), ("k" + LAST * 40, "k" + LAST * 31), ("k" * 32 + "😀", "k" * 32 + "\ufffd"), ("key", "k")],
    ids=["only the last character", "then the last character", "padded by Spark", "cut"],
)
def test_a_delta_bound_that_another_writer_cut_short(run, tmp_path, key, logged):
    delta = table_kit.Delta(tmp_path)
    delta.append(pa.table({"key": [key], "version": ["old"]}))
    (log,) = Path(delta.path).glob("_delta_log/*.json")
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    for added in filter(None, (action.get("add") for action in actions)):
        added["stats"] = json.dumps({"numRecords": 1, "minValues": {"key": key[:1]}, "maxValues": {"key": logged}})
    log.write_text("\n".join(map(json.dumps, actions)))
    run(delta.sink(cd.from_table({"key": [key], "version": ["new"]}), "merge", on="key"), workers=0)
    assert delta.rows().to_pylist() == [{"key": key, "version": "new"}]


def test_iceberg_bounds_that_leave_out_a_row_group_are_not_trusted(run, tmp_path):
    """PyIceberg records them so, and so did we."""
    iceberg, rows = table_kit.Iceberg(tmp_path), pa.table({"key": ["z" * 5000, "a", "m", "m"], "n": range(4)})
    pq.write_table(rows, tmp_path / "old.parquet", row_group_size=2)
    iceberg.catalog.create_namespace("shop")
    iceberg.catalog.create_table("shop.t", rows.schema).add_files([f"file://{tmp_path}/old.parquet"])
    assert [task.file.lower_bounds[1] for task in iceberg.table.scan().plan_files()] == [b"m"]
    assert run(iceberg.read().filter(pl.col("key") == "a"), workers=0).table("out")["n"].to_pylist() == [1]
    run(iceberg.sink(cd.from_table({"key": ["a"], "n": [9]}), "merge", on="key"), workers=0)
    assert sorted(iceberg.rows()["n"].to_pylist()) == [0, 2, 3, 9]


def test_an_iceberg_table_chooses_which_statistics_it_keeps(run, tmp_path):
    iceberg, rows = table_kit.Iceberg(tmp_path), pa.table({"none": ["abc"], "counts": ["abc"], "short": ["abc"]})
    modes = {"none": "none", "counts": "counts", "short": "truncate(2)"}
    properties = {f"write.metadata.metrics.column.{name}": mode for name, mode in modes.items()}
    iceberg.catalog.create_namespace("shop")
    iceberg.catalog.create_table("shop.t", rows.schema, properties=properties)
    run(iceberg.sink(cd.from_table(rows), "append"), workers=0)
    (file,) = (task.file for task in iceberg.table.scan().plan_files())
    recorded = dict(file.null_value_counts), dict(file.lower_bounds), dict(file.upper_bounds)
    assert recorded == ({2: 0, 3: 0}, {3: b"ab"}, {3: b"ac"})
