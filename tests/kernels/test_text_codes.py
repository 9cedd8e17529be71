"""Groupings by text that a scan hands on as the codes of its dictionaries, against DuckDB."""

import random

import polars as pl
import polars.selectors as cs
import pyarrow.parquet as pq
import pytest
from generators.random_flows import scaled_down
from oracles.rows import bag, sql

import cascade_dagster as cd
from cascade_dagster.connectors.formats.parquet import text_codes

TEXTS = [None, "", "a", "b", "é", "a text of more than twelve bytes", "a text of more than twelve bytez"]
WRITERS = [
    {},
    {"row_group_size": 300},
    {"use_dictionary": False},
    {"dictionary_pagesize_limit": 20, "write_batch_size": 50},
    {"use_dictionary": False, "column_encoding": {"t": "DELTA_BYTE_ARRAY"}},
    {"compression": "lz4"},
]
T, U, V = pl.col("t"), pl.col("u"), pl.col("v")
FLOWS = {
    "one text": (lambda rows: rows, "t", "from f"),
    "two texts and a number": (lambda rows: rows, "u n t", "from f"),
    "filtered": (lambda rows: rows.filter(V % 3 > 0), "t u", "from f where v % 3 > 0"),
    "filtered by the key": (lambda rows: rows.filter(T != "a"), "t u", "from f where t != 'a'"),
    "swapped": (lambda rows: rows.rename({"t": "u", "u": "t"}), "t", "select u as t, v from f"),
    "copied": (lambda rows: rows.select("t", "v", u=T), "t u", "select t, t as u, v from f"),
    "computed": (lambda rows: rows.with_columns(v=V * 2), "t", "select t, v * 2 as v from f"),
    "measured": (lambda rows: rows.with_columns(v=T.str.len_chars()), "t", "select t, length(t) as v from f"),
    "all columns tested": (
        lambda rows: rows.filter(pl.all_horizontal(pl.all().is_not_null())),
        "t",
        "from f where columns(*) is not null",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each file has other texts, in another order, and the later ones have a wider range of numbers."""
    folder, draw = tmp_path_factory.mktemp("texts"), random.Random(0)
    for number, options in enumerate(WRITERS * 2):
        choices = {
            "t": [*draw.sample(TEXTS, 4), f"only in {number}"],
            "u": TEXTS[1:4],
            "n": [number, -number, None if number > 6 else 0],
            "v": [*range(9), None if number > 3 else 9],
        }
        rows = pl.DataFrame({name: draw.choices(values, k=2000) for name, values in choices.items()})
        pq.write_table(rows.to_arrow(), folder / f"{number:02}.parquet", **options)
    return folder


@pytest.mark.parametrize("max_table_bytes", [1 << 21, 0], ids=["codes kept", "codes cleared"])
@pytest.mark.parametrize("flow", FLOWS)
def test_groups_are_those_of_the_texts(run, folder, monkeypatch, flow, max_table_bytes):
    prepare, keys, query = FLOWS[flow]
    pipe = prepare(cd.read_parquet(folder)).group_by(keys.split()).aggregate(rows=cd.count(), total=cd.sum("v"))
    decoded, texts_of = [], text_codes.TextCodes.texts_of
    monkeypatch.setattr(text_codes.TextCodes, "texts_of", lambda *args: decoded.append(1) or texts_of(*args))
    with scaled_down(is_large=True), monkeypatch.context() as patches:
        patches.setattr(text_codes, "_MAX_TABLE_BYTES", max_table_bytes)
        result = run(pipe, flow={"disable": ["reuse"]})
    expected = (
        f"with f as (from '{folder}/*.parquet') select {keys.replace(' ', ', ')}, count(*), sum(v) from ({query})"
    )
    assert bag(result) == bag(sql(f"{expected} group by all"))
    assert bool(decoded) == (flow not in ("filtered by the key", "copied", "measured", "all columns tested"))


def test_a_key_that_is_counted_too_stays_text(run, folder):
    with scaled_down(is_large=True):
        result = run(cd.read_parquet(folder).group_by("t").aggregate(present=cd.count("t")))
    assert bag(result) == bag(sql(f"select t, count(t) from '{folder}/*.parquet' group by t"))


@pytest.mark.parametrize("key", [cs.string(), pl.col("^t.*$"), pl.nth(0), pl.exclude("v"), cs.by_name("t")], ids=str)
def test_a_key_that_a_selector_reads_stays_text(run, folder, key):
    rows, length = cd.read_parquet(folder).select("t", "v"), key.cast(pl.String).str.len_bytes()
    cases = [
        (rows.filter(length > 1), cd.sum("v"), "sum(v) from f where strlen(t) > 1"),
        (rows.with_columns(v=length), cd.sum("v"), "sum(strlen(t)) from f"),
    ]
    for pipe, total, query in cases:
        with scaled_down(is_large=True):
            result = run(pipe.group_by("t").aggregate(total=total), flow={"disable": ["reuse"]})
        assert bag(result) == bag(sql(f"with f as (from '{folder}/*.parquet') select t, {query} group by t"))
