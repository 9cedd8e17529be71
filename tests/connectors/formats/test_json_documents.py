"""Files that are one JSON document."""

import gzip
import json
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

import cascade_dagster as cd

RECORDS = [{"id": 2**62 + 1, "city": "Tromsø\n}, {", "tags": [{"n": 1}]}, {"id": 2, "city": None, "tags": []}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_as_programs_save_it(tmp_path, encoding):
    text = json.dumps({"next": None, "data": {"items": RECORDS}}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(text.encode(encoding)))
    (tmp_path / "c.json").write_text('{"data": {"items": [ ]}}')
    assert cd.read_json(tmp_path, records="data.items").collect().to_dicts() == RECORDS * 2


def test_types_and_bad_records(tmp_path, run):
    path = tmp_path / "a.json"
    path.write_text('[{"Day": "25/04/2025", "price": 12345678901234567.89},\n 7,\n {"Day": "never"}]')
    schema = {"day": pl.Date, "price": pl.Decimal(20, 2)}
    with pytest.raises(cd.CascadeError, match=r"a\.json, record 2"):
        cd.read_json(path, schema).collect()
    result = run(cd.read_json(path, schema, trap=cd.Trap("bad", max_share=1)))
    assert result.table("out").to_pylist() == [{"day": date(2025, 4, 25), "price": Decimal("12345678901234567.89")}]
    assert result.trap("bad")["line_number"].to_pylist() == [2, 3]


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [
        ("[]", {}, []),
        ('{"id": 1}', {}, [1]),
        ('{"id": 1, "lines": [{"id": 2}]}', {"records": ""}, [1]),
        ('{"a.b": [{"id": 2}]}', {"records": ["a.b"]}, [2]),
        ("", {"allow_empty": True}, []),
    ],
)
def test_which_records_are_rows(tmp_path, text, options, ids):
    (tmp_path / "a.json").write_text(text)
    assert cd.read_json(tmp_path, {"id": pl.Int64}, **options).collect()["id"].to_list() == ids


@pytest.mark.parametrize(
    ("text", "records", "cause"),
    [
        ('{"id": 1, "data": {"items": [{"id": 2}]}}', None, "arrays at 'data.items'"),
        ('{"error": "slow down"}', "data", "the document has only 'error'"),
        ('{"data": null}', "data", "'data' is no array of objects"),
        ("[1, 2]", None, "no array of objects"),
        ('[{"id": 1}, {"id"', None, "not one valid JSON document"),
        ('[{"id": "a\nb"}]', None, "not one valid JSON document"),
        ('{"id": 1}\n{"id": 2}\n', None, "cd.read_ndjson"),
        ("<html><body>", None, "web page"),
        ("", None, "0 bytes"),
    ],
)
def test_refusals(tmp_path, text, records, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(cd.CascadeError, match=f"a.json.*{cause}"):
        cd.read_json(tmp_path, {"id": pl.Int64}, records=records, trap="bad").collect()


def test_a_document_beyond_memory_is_refused(tmp_path, run):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b" " * 2**20) * 1000)
    with pytest.raises(cd.CascadeError, match=r"read whole.*Raise memory="):
        run(cd.read_json(tmp_path / "a.json.gz"), memory="256MB")
