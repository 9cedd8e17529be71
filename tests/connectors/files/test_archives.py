"""Zip and tar archives, which read as folders."""

import gzip
import io
import os
import tarfile
import time
import warnings
import zipfile
from pathlib import Path

import openpyxl
import polars as pl
import pytest

import cascade_dagster as cd
from cascade_dagster.connectors import filesystem

ID = {"id": pl.Int64}


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings(action="ignore"):
            for name, data in members:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:" + {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def written(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


def one_of_each_format():
    rows, workbook = pl.DataFrame({"id": [1, 2]}), openpyxl.Workbook()
    for cell in ("id", 1, 2):
        workbook.active.append([cell])
    return {
        cd.read_csv: ("a.csv.gz", gzip.compress(written(rows.write_csv))),
        cd.read_parquet: ("a.parquet", written(rows.write_parquet, row_group_size=1)),
        cd.read_ndjson: ("a.jsonl", written(rows.write_ndjson)),
        cd.read_json: ("a.json", written(rows.write_json)),
        cd.read_excel: ("a.xlsx", written(workbook.save)),
    }


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz", "a[1].tar.bz2", "a.tar.xz"])
def test_an_archive_is_a_folder(tmp_path, name):
    members = [("./out/year=2025/b.csv", b"id\n2\n"), ("out/year=2024/a.csv", b"id\n1\n"), ("README.txt", b"Hello")]
    path = pack(tmp_path / name, [*members, ("__MACOSX/out/._a.csv", b"\0\5\x16\7"), ("out/.DS_Store", b"\0")])
    assert cd.read_csv(tmp_path, ID, file_column="file").collect().rows() == [
        (1, "2024", f"{path}/out/year=2024/a.csv"),
        (2, "2025", f"{path}/out/year=2025/b.csv"),
    ]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_every_reader_takes_members(tmp_path, name):
    files = one_of_each_format()
    pack(tmp_path / name, files.values())
    for reader, (member, _) in files.items():
        assert reader(tmp_path / f"*{name[1:]}" / member, ID).collect()["id"].to_list() == [1, 2]
    assert cd.read_lines(tmp_path / name / "*.csv.gz").collect().height == 3
    with pytest.raises(cd.CascadeError, match="does not exist"):
        cd.read_csv(tmp_path / name / "b.csv").collect()


@pytest.mark.slow
def test_in_a_bucket(tmp_path, s3):
    files = one_of_each_format()
    for name in ("a.zip", "a.tar", "a.tgz"):
        s3.put_object(Bucket="data", Key=name, Body=pack(tmp_path / name, files.values()).read_bytes())
    for reader, (member, data) in files.items():
        s3.put_object(Bucket="data", Key=f"plain/{member}", Body=data)
        paths = [f"s3://data/{folder}/{member}" for folder in ("a.zip", "a.tar", "a.tgz", "plain", "absent")]
        assert reader(paths, ID, missing="empty").collect()["id"].to_list() == [1, 2] * 4


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
@pytest.mark.parametrize(
    ("member", "cause"),
    [("a.csv", "twice"), ("../b.csv", "outside"), ("b.zip", "within an archive"), ("_delta_log/0.json", "Delta")],
)
def test_members_that_are_refused(tmp_path, name, member, cause):
    with pytest.raises(cd.CascadeError, match=f"{name}.* {cause}"):
        cd.read_csv(pack(tmp_path / name, [("a.csv", b"id\n1\n"), (member, b"id\n2\n")])).collect()


@pytest.mark.parametrize(
    ("name", "kept"), [("a.zip", -30), ("a.zip", 3), ("a.tar", 1024), ("a.tar", 514), ("a.tgz", -9)]
)
def test_an_archive_that_is_cut_off(tmp_path, name, kept):
    path = pack(tmp_path / name, [("a.csv", b"id\n1\n"), ("b.csv", b"id\n2\n")])
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(cd.CascadeError, match=f"{name}.*(cut off|Truncated)"):
        cd.read_csv(path, ID, missing="empty", trap="bad").collect()


@pytest.mark.parametrize(("offset", "cause"), [(8, "encrypted"), (16, "CRC")])
def test_a_member_with_another_flag_or_checksum(tmp_path, offset, cause):
    path = pack(tmp_path / "a.zip", [("a.csv", b"id\n1\n")])
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(cd.CascadeError, match=cause):
        cd.read_csv(path).collect()


@pytest.mark.slow
def test_a_tar_that_unpacks_beyond_memory_is_refused(tmp_path, run):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(bytes(2**20)) * 5000)
    with pytest.raises(cd.CascadeError, match="has to be unpacked"):
        run(cd.read_csv(tmp_path / "a.tgz"), memory="256MB")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "tgz", "xlsx", "json"])
def test_a_second_run_opens_only_the_new_file(tmp_path, run, monkeypatch, kind):
    (folder := tmp_path / "in").mkdir()
    reader = {"xlsx": cd.read_excel, "json": cd.read_json}.get(kind, cd.read_csv)
    member, data = one_of_each_format()[reader]
    total = reader(folder, ID).aggregate(total=cd.sum("id"))
    opened, open_input = set(), filesystem.open_input
    monkeypatch.setattr(filesystem, "open_input", lambda path: opened.add(path) or open_input(path))
    for day in (1, 2, 3):
        path = folder / f"{day}.{kind}"
        pack(path, [(member, data)]) if reader is cd.read_csv else path.write_bytes(data)
        opened.clear()
        assert run(total).table("out").to_pylist() == [{"total": 3 * day}]
    assert {name for name in opened if name.startswith(str(folder))} == {str(path)}


def test_a_key_set_in_an_archive(tmp_path, run):
    kept = cd.from_table(pl.DataFrame({"id": [1, 3]})).keep("id", among=cd.KeySet("known"))
    key_sets = {"known": pack(tmp_path / "keys.zip", [("keys.txt", b"1\n2\n")])}
    assert run(kept, key_sets=key_sets).table("out").to_pylist() == [{"id": 1}]


@pytest.mark.slow
def test_a_worker_lets_go_of_what_it_unpacked(tmp_path, run):
    def unpacked_files(process):
        targets = (os.path.realpath(link) for link in Path(f"/proc/{process}/fd").iterdir())
        return sum(target.endswith("(deleted)") and "/#" in target for target in targets)

    path = pack(tmp_path / "a.tgz", [("a.csv", b"id\n1\n")])
    seen = cd.read_csv(path).each(lambda _: (os.getpid(), unpacked_files("self")), ["id"], {"pid": int, "files": int})
    (row,) = run(seen, workers=1).table("out").to_pylist()
    assert row["pid"] != os.getpid()
    deadline = time.monotonic() + 60
    while unpacked_files(row["pid"]) >= row["files"] and time.monotonic() < deadline:
        time.sleep(0.1)
    assert unpacked_files(row["pid"]) == row["files"] - 1
