"""The hash table against a Python dict."""

import datetime
import math
import random
from decimal import Decimal

import polars as pl
import pytest

from cascade_dagster.kernels import key_table
from cascade_dagster.kernels.hash_table import ABSENT
from cascade_dagster.kernels.key_table import KeyTable

TEXTS = ["", "\0", "a", "a\0", "é" * 6, "x" * 12, "x" * 13, "x" * 12 + "y", "xxxxyxxxxxxxxxxxx", "x" * 17, "z" * 999]
VALUES = {
    pl.Boolean(): [False, True],
    pl.Int8(): [-128, 0, 127],
    pl.UInt16(): [0, 65535],
    pl.Int32(): [-(2**31), -1, 0, 2**31 - 1],
    pl.UInt32(): [0, 2**31, 2**32 - 1],
    pl.Int64(): [-(2**63), -1, 0, 2**32, 2**63 - 1, *range(1, 700)],
    pl.UInt64(): [0, 2**63, 2**64 - 1],
    pl.Int128(): [-(2**127), -1, 0, 2**64 - 1, 2**64, 2**127 - 1],
    pl.Float32(): [0.0, -0.0, 1.5, math.nan, -math.inf],
    pl.Float64(): [0.0, -0.0, 5e-324, -5e-324, math.nan, -math.nan, math.inf, -math.inf],
    pl.Decimal(18, 2): [Decimal("-9999999999999999.99"), Decimal("0.00"), Decimal("1.10")],
    pl.Decimal(38, 1): [Decimal(0), Decimal(2**64), Decimal(-(10**36))],
    pl.String(): [*TEXTS, *(f"a long key, number {number}" for number in range(400))],
    pl.Binary(): [b"\xff" * 20, *(text.encode() for text in TEXTS)],
    pl.Categorical(): TEXTS,
    pl.Enum(TEXTS): TEXTS,
    pl.Date(): [datetime.date(1, 1, 1), datetime.date(1970, 1, 1)],
    pl.Time(): [datetime.time(0), datetime.time(23, 59)],
    pl.Duration("ms"): [datetime.timedelta(-3), datetime.timedelta(0)],
    pl.Datetime("ns", "Europe/Oslo"): [datetime.datetime(2020, 10, 25, hour, tzinfo=datetime.UTC) for hour in (0, 1)],
    pl.Null(): [None],
}


def drawn(draw, types, rows):
    """Returns columns that are sliced, and in several chunks."""

    def chunk(dtype):
        values = VALUES[dtype] + [None] * draw.choice([0, 0, 3])
        return pl.Series([draw.choice(values) for _ in range(rows // 2 + 5)], dtype=dtype).slice(draw.randrange(6))[
            : rows // 2
        ]

    return [pl.concat([chunk(dtype), chunk(dtype)], rechunk=False) for dtype in types]


def as_keys(columns):
    def comparable(column):
        values = column.to_physical() if column.dtype.is_temporal() else column
        return ["NaN" if value != value else value for value in values.to_list()]

    return list(zip(*map(comparable, columns), strict=True))


@pytest.mark.parametrize("hash_bits", [32, 2], ids=["usual hashes", "colliding hashes"])
def test_keys_are_numbered_as_a_dict_would(kernels, monkeypatch, hash_bits):
    monkeypatch.setattr(key_table, "_HASH_MASK", 2**hash_bits - 1)
    draw = random.Random(hash_bits)
    cases = [[dtype] for dtype in VALUES] + [draw.choices(list(VALUES), k=count) for count in (2, 2, 3, 5, 70)]
    for types in cases:
        table, expected = KeyTable(types), {}
        for rows in (0, 2, 600 if len(types) > 5 else 9000 if len(types) == 2 and hash_bits == 32 else 1200):
            columns = drawn(draw, types, rows)
            keys = as_keys(columns)
            assert table.look_up(columns).numbers.tolist() == [expected.get(key, ABSENT) for key in keys]
            numbers, marks = table.insert(columns)
            are_new = [key not in expected and expected.setdefault(key, len(expected)) >= 0 for key in keys]
            assert numbers.tolist() == [expected[key] for key in keys], types
            assert marks.tolist() == are_new
            without_nulls = table.look_up(columns, nulls_equal=False).numbers.tolist()
            assert without_nulls == [ABSENT if None in key else expected[key] for key in keys]
        stored, _ = table.contents(slice(None))
        assert [column.dtype for column in stored] == types
        assert as_keys(stored) == list(expected), types
        assert as_keys(table.contents(slice(len(table) // 2, None))[0]) == list(expected)[len(table) // 2 :]


@pytest.mark.parametrize("hash_bits", [32, 2], ids=["usual hashes", "colliding hashes"])
def test_small_integers_stand_in_for_keys_while_their_ranges_grow(kernels, monkeypatch, hash_bits):
    monkeypatch.setattr(key_table, "_HASH_MASK", 2**hash_bits - 1)
    draw = random.Random(hash_bits)
    for dtype, start in [(pl.Int8, -60), (pl.UInt32, 2**32 - 70), (pl.Int64, -(2**63)), (pl.Int64, 2**63 - 70)]:
        table, expected = KeyTable([dtype(), pl.Boolean()]), {}
        for spread, nulls in [(1, []), (3, []), (3, []), (60, []), (60, [None]), (69, [None]), (0, [None])]:
            values = [start + int(spread * draw.random() ** 4) for _ in range(20 * spread)] + nulls
            flags = [True, False, *nulls]
            columns = [pl.Series(draw.choices(values, k=2000), dtype=dtype), pl.Series(draw.choices(flags, k=2000))]
            keys = as_keys(columns)
            numbers, marks = table.insert(columns, columns)
            assert marks.tolist() == [
                key not in expected and expected.setdefault(key, len(expected)) >= 0 for key in keys
            ]
            assert numbers.tolist() == [expected[key] for key in keys]


@pytest.mark.parametrize("max_groups", [math.inf, 700])
def test_rows_that_go_by_region_get_their_own_groups(kernels, monkeypatch, max_groups):
    for name, value in {"MIN_BYTES_TO_GO_BY_REGION": 0, "MIN_ROWS_TO_GO_BY_REGION": 1}.items():
        monkeypatch.setattr(key_table, f"_{name}", value)
    monkeypatch.setattr(key_table, "_MAX_ROWS_REORDERED_AT_ONCE", 333)
    draw = random.Random(0)
    for types in [*([dtype] for dtype in VALUES), [pl.String(), pl.Int64()], list(VALUES)]:
        table, seen = KeyTable(types, max_groups=max_groups), set()
        for rows in (2, 1500, 800):
            columns = drawn(draw, types, rows)
            keys = as_keys(columns)
            assert [number != ABSENT for number in table.look_up(columns).numbers] == [key in seen for key in keys]
            numbers, marks = table.insert(columns, in_any_order=True)
            assert len(numbers) == len(keys) or len(table) >= max_groups
            keys = keys[: len(numbers)]
            assert marks.tolist() == [key not in seen and not seen.add(key) for key in keys]
            stored = as_keys(table.contents(slice(None))[0])
            assert [stored[number] for number in numbers] == keys and len(stored) == len(seen), types
