"""Follows the manual's recipe for erasing a person, and then searches every file that is left."""

import re
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO

import cascade_dagster as cd
from cascade_dagster.connectors import leases

PAGE = Path(__file__).parents[2] / "docs/erasing.md"
PERSON = "ada@example"  # A lake's bounds may be cut short.


def decoded(path):
    """Returns the file's values as text, or None for a format that this cannot decode."""
    data = path.read_bytes()
    if data.startswith(b"PAR1"):
        parquet = pq.ParquetFile(path)
        return f"{parquet.read().to_pylist()} {parquet.metadata.to_dict()} {parquet.metadata.metadata}"
    if data.startswith(b"Obj\x01"):
        with AvroFile(PyArrowFileIO().new_input(str(path))) as records:
            return repr(list(records))
    if data.startswith(b"SQLite format"):  # Its text is stored as it is, also in free pages.
        return data.decode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def places_that_may_hold_the_person(folder):
    texts = {path.relative_to(folder): decoded(path) for path in folder.rglob("*") if path.is_file()}
    return {str(path) for path, text in texts.items() if text is None or PERSON in f"{path} {text}"}


@pytest.mark.slow
def test_no_stored_file_has_the_person_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, *steps = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    page = {"__name__": "example"}
    exec(example, page)
    failing = page["members"].each(lambda email: email + 1, ["email"], {"never": str})
    with pytest.raises(cd.CascadeError):  # A failed run leaves its finished tasks for the next.
        page["engine"].run(cd.Flow("failing", {"out": failing}))
    dead_run = tmp_path / "storage/_cascade/scratch" / leases.new_name()
    dead_run.mkdir()
    (dead_run / "spilled").write_text(PERSON)

    before = places_that_may_hold_the_person(tmp_path)
    in_storage = ("letters", "crm.assets", ".letters.versions", "_cascade/kept", "_cascade/calls", "_cascade/key_sets")
    elsewhere = ("log", ".log.versions", "delta/_delta_log", "warehouse/crm/members/metadata", "crm.db", "branches")
    for place in (*(f"storage/{name}" for name in in_storage), *elsewhere):
        assert any(path.startswith(place) for path in before), place

    for step in steps:
        exec(step, page)
    assert places_that_may_hold_the_person(tmp_path) == set()
    result = page["engine"].run(page["flow"])
    for name in page["sinks"]:
        assert set(pl.DataFrame(result.table(name))["email"]) == {"bo@example.org"}
