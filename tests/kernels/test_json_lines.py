import json
import random

import polars as pl
import pytest

import cascade_dagster as cd
from cascade_dagster.connectors.formats.json import scanning

NAMES = ["a", "", "é", "eight888", "a name of several words", "a name of several wordz"]
SCALARS = [None, True, False, 0, -7, 10**20, 1.5, -2e-30, "", "a,b", 'q"\\/\n', "é😀", "a longer text, of some words"]
INSERTED = [
    *'{}[],:"\\ \t\r\x00\x0b\x7f-+.eE019unz',
    "null",
    "NaN",
    "\\ud83d",
    "\\udc00",
    "\\u00G0",
    '"a":1,',
    "[" * 70,
]


def drawn_value(draw, depth):
    if depth == 0 or draw.random() < 0.7:
        return draw.choice(SCALARS)
    if draw.random() < 0.5:
        return [drawn_value(draw, depth - 1) for _ in range(draw.randrange(3))]
    return drawn_object(draw, depth - 1)


def drawn_object(draw, depth=3):
    return {name: drawn_value(draw, depth) for name in draw.sample(NAMES, draw.randrange(5))}


def refuse(constant):
    raise ValueError(constant)


def test_a_mutated_line_is_taken_only_if_python_reads_the_same_values_in_it(kernels):
    draw, taken = random.Random(3), 0
    for _ in range(6000):
        separators = draw.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
        line = json.dumps(drawn_object(draw), ensure_ascii=draw.random() < 0.3, separators=separators)
        mutations, wanted = draw.randrange(3), draw.sample(NAMES, 2)
        for _ in range(mutations):
            place = draw.randrange(len(line) + 1)
            line = line[:place] + draw.choice(["", draw.choice(INSERTED)]) + line[place + draw.choice([0, 1, 1, 99]) :]
        before = draw.choice(["", '{"a": 1}\r\n'])
        texts = scanning.cut_out((before + line + draw.choice(["\n", " "])).encode(), wanted, NAMES[:3])
        if texts is None:
            assert (
                mutations
                or "\\u00e9" in line
                or any(type(json.loads(line).get(name)) in (list, dict) for name in wanted)
            )
            continue
        taken += 1
        value = json.loads(line, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False).encode()  # It fails on half of a surrogate pair.
        names = [name for name, _ in json.loads(line, object_pairs_hook=list)]
        assert texts.height == 1 + bool(before) and all(names.count(name) <= 1 for name in wanted)
        assert [text and json.loads(text) for text in texts.row(-1)] == [value.get(name) for name in wanted], line
    assert taken > 1000


@pytest.mark.parametrize("schema", [None, {"id": pl.Int64, "text": pl.String, "price": pl.Float64}])
@pytest.mark.parametrize(
    "odd_line",
    ['{"id": 1}', '{"price": 2.5, "late": true}', '{"id": "x"}', '{"id": 1, "id": 2}', '{"id": 01}', "", '{"n": [{}]}'],
)
def test_a_scanned_file_gives_the_same_rows_and_traps_as_a_parsed_one(run, tmp_path, monkeypatch, schema, odd_line):
    lines = [json.dumps({"id": number, "text": SCALARS[8 + number % 5], "price": number}) for number in range(300)]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines[:290], odd_line, *lines[290:]]))

    def read():
        result = run(cd.read_ndjson(tmp_path / "in.jsonl", schema=schema, trap="bad").select("price", "text", "id"))
        return result.table("out"), result.trap("bad").drop(["trap_stage"])

    parsed = read()
    monkeypatch.setattr(scanning, "MIN_SCANNED_BYTES", 0)
    assert read() == parsed and len(parsed[0]) >= 300


@pytest.mark.parametrize("schema", [None, {"id": pl.Int64}])
def test_a_large_folder_of_small_files_is_scanned(run, tmp_path, monkeypatch, schema):
    (tmp_path / "in").mkdir()
    for part in range(4):
        lines = (json.dumps({"id": number}) for number in range(500 * part, 500 * part + 500))
        (tmp_path / "in" / f"{part}.jsonl").write_text("\n".join(lines))
    blocks, cut_out = [], scanning.cut_out
    monkeypatch.setattr(scanning, "MIN_SCANNED_BYTES", 20_000)
    monkeypatch.setattr(scanning, "cut_out", lambda block, *args: blocks.append(block) or cut_out(block, *args))
    result = run(cd.read_ndjson(tmp_path / "in", schema=schema), workers=0)
    assert sorted(result.table("out")["id"].to_pylist()) == list(range(2000))
    assert len(blocks) >= 4
