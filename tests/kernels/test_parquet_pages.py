"""Parquet that the kernels decode and filter, against pyarrow's reader and plain Python."""

import datetime as dt
import random
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracles.rows import connect

import cascade_dagster as cd
from cascade_dagster.connectors.filesystem import stat_file
from cascade_dagster.connectors.formats.parquet import row_filters, splits
from cascade_dagster.connectors.formats.parquet.footer import Footer
from cascade_dagster.kernels import key_table

EPOCH = dt.datetime(2020, 1, 1)
COLUMNS = {
    "i8": (pa.int8(), lambda n: n % 256 - 128),
    "u16": (pa.uint16(), lambda n: n * 7 % 65536),
    "i32": (pa.int32(), lambda n: n * 65537 % 2**32 - 2**31),
    "u32": (pa.uint32(), lambda n: 2**32 - 1 - n),
    "i64": (pa.int64(), lambda n: (-1) ** n * n**4),
    "u64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "f32": (pa.float32(), lambda n: n / 4),
    "f64": (pa.float64(), lambda n: -0.0 if n == 1 else n / 7),
    "day": (pa.date32(), lambda n: EPOCH.date() + dt.timedelta(n - 5000)),
    "moment": (pa.timestamp("us"), lambda n: EPOCH + dt.timedelta(microseconds=n)),
    "zoned": (pa.timestamp("ms", "Asia/Tokyo"), lambda n: (EPOCH + dt.timedelta(hours=n)).replace(tzinfo=dt.UTC)),
    "cents": (pa.decimal128(7, 2), lambda n: Decimal((-1) ** n * n) / 100),
    "price": (pa.decimal128(18, 3), lambda n: Decimal((-1) ** n * n**4) / 1000),
    "huge": (pa.decimal128(38, 0), lambda n: Decimal(-(n**7))),
    "short": (pa.string(), lambda n: f"{n:012}"[: n % 13]),
    "long": (pa.string(), lambda n: "é" * (n % 20) + str(n)),
    "raw": (pa.binary(), lambda n: bytes([n % 256]) * (n % 15)),
    "flag": (pa.bool_(), lambda n: n % 2 == 0),
    "items": (pa.list_(pa.int64()), lambda n: [n] * (n % 3)),
}


@pytest.fixture(autouse=True)
def decoded(monkeypatch):
    """Has the kernels read files of any size, and lists whether they could, for each column of each split."""
    outcomes, read_column = [], row_filters.read_column

    def noting(*arguments):
        outcomes.append(False)
        column = read_column(*arguments)
        outcomes[-1] = True
        return column

    monkeypatch.setattr(key_table, "MIN_ROWS", 0)
    monkeypatch.setattr(splits, "_MIN_BYTES_FOR_POLARS", 0)
    monkeypatch.setattr(row_filters, "read_column", noting)
    return outcomes


def drawn_table(draw, names, rows):
    """Values come scattered or in runs, and so do nulls."""
    columns = {"row": pa.array(range(rows))}
    for name in names:
        distinct, null_share = draw.choice([1, 2, 40, 300, 20_000]), draw.choice([0, 0, 0.03, 0.5, 1])
        run, (arrow_type, value) = draw.choice([1, 1, 30, 700]), COLUMNS[name]
        runs = [None if draw.random() < null_share else value(draw.randrange(distinct)) for _ in range(rows // run + 1)]
        columns[name] = pa.array([runs[row // run] for row in range(rows)], arrow_type)
    fields = (
        pa.field(name, column.type, bool(column.null_count or draw.random() < 0.7)) for name, column in columns.items()
    )
    return pa.table(columns, pa.schema(fields))


def write(draw, table, path):
    writer, codec = (
        draw.choice(["pyarrow", "pyarrow", "polars", "duckdb"]),
        draw.choice(["snappy", "snappy", "zstd", "gzip", None]),
    )
    group_rows = draw.choice([len(table), 1 + len(table) // 5])
    if writer == "polars":
        options = {"compression": codec or "uncompressed", "row_group_size": group_rows, "data_page_size": 2000}
        pl.DataFrame(table).write_parquet(path, **options)
    elif writer == "duckdb":
        connect().from_arrow(table).write_parquet(str(path), compression=codec or "uncompressed", row_group_size=2048)
    else:
        pq.write_table(
            table,
            path,
            row_group_size=group_rows,
            compression=codec,
            use_dictionary=draw.random() < 0.7,
            dictionary_pagesize_limit=draw.choice([300, 1 << 20]),  # The small one falls back to plain pages.
            data_page_size=draw.choice([100, 1 << 20]),
            write_batch_size=draw.choice([7, 100, 1024]),
            data_page_version=draw.choice(["1.0", "2.0"]),
            store_decimal_as_integer=draw.random() < 0.5,
        )


def rows_by_number(table):
    return {row["row"]: repr(row) for row in pl.DataFrame(table).to_dicts()}


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))])
def test_any_writers_pages_give_the_rows_that_pass(run, tmp_path, kernels, decoded, seed):
    draw, path = random.Random(seed), tmp_path / "a.parquet"
    names = draw.sample(sorted(COLUMNS), 6)
    write(draw, drawn_table(draw, names, draw.choice([1, 9, 1500, 5000])), path)
    stored = pq.read_table(path)
    assert rows_by_number(run(cd.read_parquet(path), workers=0).table("out")) == rows_by_number(stored)

    column = next(name for name in names if name != "items")
    members = stored.take([draw.randrange(len(stored)) for _ in range(3)]).select([column])
    wanted, step = set(members[column].to_pylist()), draw.choice([1, 3, 400])
    how, nulls_equal = draw.choice(["semi", "anti"]), draw.random() < 0.5
    rows = cd.read_parquet(path).filter(pl.col("row") % step == 0)
    result = run(rows.join(cd.from_table(members), on=column, how=how, nulls_equal=nulls_equal), workers=0)
    is_member = [value in wanted and (nulls_equal or value is not None) for value in stored[column].to_pylist()]
    passing = [row % step == 0 and is_member[row] == (how == "semi") for row in range(len(stored))]
    assert rows_by_number(result.table("out")) == rows_by_number(stored.filter(passing))
    assert decoded and all(decoded)


@pytest.mark.parametrize("seed", range(3))
def test_damaged_pages_are_never_read_out_of_bounds(tmp_path, kernels, seed):
    draw, path = random.Random(seed), tmp_path / "a.parquet"
    table = drawn_table(draw, ["i32", "price", "short", "long"], 300)
    version, codec = [("1.0", None), ("2.0", None), ("1.0", "snappy")][seed]
    pq.write_table(table, path, compression=codec, data_page_version=version, use_dictionary=["i32", "short"])
    content, outcomes = path.read_bytes(), set()
    (split,) = Footer.read(stat_file(str(path)), is_ours=False, has_index=False).splits(
        table.column_names, 1 << 30, None
    )
    for _ in range(300):
        damaged, span = bytearray(content), draw.choice(split.spans)
        for _ in range(draw.choice([1, 3])):
            damaged[draw.choice(span[: draw.choice([60, len(span)])])] = draw.choice(
                [0, 1, 0x7F, 0xFF, draw.randrange(256)]
            )
        rows = pl.int_range(0, 300, draw.choice([1, 17]), dtype=pl.UInt32, eager=True).to_numpy()
        try:
            _, columns = row_filters.read_filtered(pa.BufferReader(damaged), split._decodable_columns(), rows, [])
            outcomes.update(len(column.decoded().to_physical().to_list()) == len(rows) for _, column in columns)
        except (cd.CascadeError, OSError, pl.exceptions.PolarsError, pa.ArrowException):
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_text_that_is_not_utf8_names_its_file(run, tmp_path):
    for number, text in enumerate([b"\xff", b"a long text that ends badly \xc3"]):
        path = tmp_path / f"{number}.parquet"
        pq.write_table(pa.table({"text": pa.array([b"fine", text] * 50).view(pa.string())}), path)
        with pytest.raises(cd.CascadeError, match=f"{number}.parquet"):
            run(cd.read_parquet(path))


def test_a_condition_never_fails_on_a_value_that_an_earlier_one_has_dropped(run, tmp_path):
    pl.DataFrame({"kind": ["number", "word"] * 500, "text": ["7", "seven"] * 500}).write_parquet(tmp_path / "a.parquet")
    numbers = cd.read_parquet(tmp_path / "a.parquet").filter(pl.col("kind") == "number")
    assert len(run(numbers.filter(pl.col("text").cast(pl.Int64) == 7)).table("out")) == 500


def test_rows_that_a_scan_drops_still_count_and_stages_that_observe_rows_see_them(run, tmp_path):
    pl.select(k=pl.int_range(10_000) % 100).write_parquet(tmp_path / "a.parquet")
    rows, few = cd.read_parquet(tmp_path / "a.parquet"), cd.from_table({"k": [3, 4]})
    result = run(rows.join(few, on="k"))
    assert (len(result.table("out")), result.metrics.source_rows) == (200, 10_002)
    with pytest.raises(cd.CascadeError, match="100 of 10,000 rows fail"):
        run(rows.expect(pl.col("k") != 50).join(few, on="k"))


def test_a_filter_goes_by_the_folders_value_where_that_replaces_a_files_column(run, tmp_path):
    for day in (1, 2, 3):
        (tmp_path / f"days/day={day}").mkdir(parents=True)
        columns = {"day": [9] * 100} if day == 2 else {}
        pl.DataFrame(columns | {"value": range(100)}).write_parquet(tmp_path / f"days/day={day}/a.parquet")
    days = cd.read_parquet(tmp_path / "days").select("day")
    assert run(days.join(cd.from_table({"day": [2, 7]}), on="day")).table("out")["day"].to_pylist() == [2] * 100
    assert len(run(days.join(cd.from_table({"day": [9, 7]}), on="day", how="anti")).table("out")) == 300


def test_a_filter_after_a_join_sees_the_left_sides_zero(run, tmp_path):
    pl.DataFrame({"x": [-0.0, 0.0, 1.0, 2.0] * 500}).write_parquet(tmp_path / "a.parquet")
    joined = cd.from_table({"x": [0.0], "name": ["zero"]}).join(cd.read_parquet(tmp_path / "a.parquet"), on="x")
    assert len(run(joined.filter(pl.col("x").cast(pl.String) == "0.0")).table("out")) == 1000


@pytest.mark.parametrize(
    ("values", "use_dictionary", "sound", "damaged"),
    [
        pytest.param([f"text {row:03}" for row in range(200)], False, b"\x08\0\0\0text 003", b"\x06", id="a length"),
        pytest.param([None, *range(7)] * 25, False, b"\xfe" * 25, b"\xff", id="the levels of plain values"),
        pytest.param([None] * 3 + [0] * 97 + [1] * 100, True, b"\xf8\x80\x03\x01", b"\xff", id="the levels of indices"),
    ],
)
def test_damage_that_shows_only_after_the_wanted_rows_is_an_error(
    run, tmp_path, values, use_dictionary, sound, damaged
):
    path, table = tmp_path / "a.parquet", pa.table({"row": range(200), "value": values})
    pq.write_table(table, path, compression=None, use_dictionary=use_dictionary, write_statistics=False)
    assert path.read_bytes().count(sound) == 1
    path.write_bytes(path.read_bytes().replace(sound, damaged + sound[1:]))
    with pytest.raises(cd.CascadeError, match=r"a\.parquet"):
        run(cd.read_parquet(path).filter(pl.col("row") <= 3))
