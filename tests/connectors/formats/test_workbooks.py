"""Workbooks as openpyxl and XlsxWriter save them."""

import struct
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import fastexcel
import openpyxl
import polars as pl
import pytest
import xlsxwriter
from openpyxl.utils.datetime import CALENDAR_MAC_1904

import cascade_dagster as cd

SALES = [["City", "Amount"], ["Oslo", 1], ["Rome", 2]]
AMOUNT = {"amount": pl.Int64}


@pytest.fixture
def save(tmp_path):
    def save_rows(rows, edit=None, name="book.xlsx"):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        if edit:
            edit(workbook)
        workbook.save(tmp_path / name)
        return tmp_path / name

    return save_rows


@pytest.mark.parametrize("setting", [{}, {"epoch": CALENDAR_MAC_1904}, {"iso_dates": True}])
def test_dates_are_dates(save, setting):
    row = (date(2025, 4, 3), datetime(2025, 4, 3, 1, 2, 3, 456000), time(10, 30))
    midnight = (date(1904, 3, 1), datetime(2025, 4, 4), time(0))
    path = save(
        [["day", "at", "clock"], row, midnight], lambda book: [setattr(book, *pair) for pair in setting.items()]
    )
    assert cd.read_excel(path, {"day": pl.Date, "at": pl.Datetime, "clock": pl.Time}).collect().rows() == [
        row,
        midnight,
    ]
    if "iso_dates" not in setting:
        assert cd.read_excel(path).collect().rows() == [row, midnight]


def test_other_columns_are_text(save):
    cells = ["007", 7, 1.5, 1e-12, 1234567890123456, 2.0**60, True, "NA", date(2025, 4, 3), timedelta(hours=30)]
    texts = ["007", "7", "1.5", "1e-12", "1234567890123456", "1.152921504606847e+18", "true", "NA", "2025-04-03"]
    assert cd.read_excel(save([["v"], *zip(cells)])).collect()["v"].to_list() == [*texts, "30:00:00"]


@pytest.mark.parametrize(
    ("dtype", "cells", "values"),
    [
        (
            pl.Decimal(12, 2),
            [100.1 - 100, 1.1 * 3, 1234567.89, "2.50"],
            map(Decimal, ["0.1", "3.3", "1234567.89", "2.5"]),
        ),
        (pl.Float64, [1.234, "1.234", "12,5", 1.23456789012e-10], [1.234, 1234, 12.5, 1.23456789012e-10]),
        (pl.Int64, [3.0, "007", "9007199254740993", 9007199254740991], [3, 7, 9007199254740993, 9007199254740991]),
        (pl.Date, [date(2025, 4, 3), "25/04/2025", "03/04/2025"], [date(2025, 4, day) for day in (3, 25, 3)]),
        (pl.Boolean, [True, 0, "yes"], [True, False, True]),
    ],
)
def test_typed_cells_and_text_in_one_column(save, dtype, cells, values):
    assert cd.read_excel(save([["v"], *zip(cells)]), {"v": dtype}).collect()["v"].to_list() == list(values)


@pytest.mark.parametrize(
    ("dtype", "cell", "cause"),
    [
        (pl.String, "#DIV/0!", "is the error #DIV/0!"),
        (pl.Float64, "#N/A", "is the error #N/A"),
        (pl.Float64, "=1+1", "never computed"),
        (pl.Int64, 1.5, "no valid Int64"),
        (pl.Int64, 2**53 + 1, "lost digits"),
        (pl.Int64, date(2025, 4, 3), "no valid Int64"),
        (pl.Decimal(9, 2), 12.345, "digits that the type would drop"),
        (pl.Date, 45750, "is a number"),
        (pl.Date, datetime(2025, 4, 3, 12), "Date"),
        (pl.Date, date(1850, 1, 1), "before 1900"),
    ],
)
def test_a_bad_value_names_its_row(save, dtype, cell, cause):
    source = cd.read_excel(save([[], [None, "id", "v"], [None, "a", None], [None, "b", cell]]), {"v": dtype})
    with pytest.raises(cd.CascadeError, match=f"book.xlsx, sheet 'Sheet', row 4: column 'v' .*{cause}"):
        source.collect()
    assert source.select("id").collect().height == 2


def test_titles_blanks_and_merged_cells(save):
    rows = [["Sales in April"], [], [None, "City", None, "Amount"], [None, "Oslo", None, 1], [], [None, None, None, 2]]
    path = save(rows, lambda book: [book.active.merge_cells(cells) for cells in ("A1:D1", "B4:B6")])
    assert cd.read_excel(path).collect().to_dict(as_series=False) == {"City": ["Oslo", None], "Amount": ["1", "2"]}
    assert cd.read_excel(path, AMOUNT).collect()["amount"].to_list() == [1, 2]


@pytest.mark.parametrize("titles", [[[None, "Sales"]], [["Acme"], ["Exported:", date(2025, 4, 3)], []]])
def test_titles_that_are_centred_or_labelled(save, titles):
    path = save([*titles, ["a", "b", "c"], ["NA", "NA", "NA"], [None, 1], ["x", 2, 3]])
    rows = cd.read_excel(path, null_values="NA").collect()
    assert (rows.columns, rows["b"].to_list()) == (["a", "b", "c"], [None, "1", "2"])


def test_without_a_header(save):
    path = save([[None, 1], [None, 2]])
    assert cd.read_excel(path, {"a": pl.String, "b": pl.Int8}, header=False).collect().rows() == [(None, 1), (None, 2)]
    with pytest.raises(cd.CascadeError, match="column that has no name"):
        cd.read_excel(path, {"a": pl.String}, header=False).collect()


def test_totals_and_errors_go_to_the_trap(save, run):
    rows = [*SALES, ["Total Oil", 9], ["Total", 3], ["Bern", "#REF!"], ["Graz", "#N/A"], [None, "=SUM(B2:B3)"]]
    result = run(cd.read_excel(save(rows), AMOUNT, null_values="#N/A", trap="bad"))
    assert result.table("out")["City"].to_pylist() == ["Oslo", "Rome", "Total Oil", "Graz"]
    assert result.trap("bad")["line_number"].to_pylist() == [5, 6, 8]


@pytest.mark.parametrize("results", [(2, 0), None])
def test_formulas_of_xlsxwriter(tmp_path, results):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "amount")
        for row, formula in enumerate(["=1+1", "=1-1"]):
            sheet.write_formula(row + 1, 0, formula, None, results[row] if results else 0)
    source = cd.read_excel(tmp_path / "book.xlsx", AMOUNT)
    if results:
        assert tuple(source.collect()["amount"]) == results
    else:
        with pytest.raises(cd.CascadeError, match="never computed"):
            source.collect()


def test_sheets(save):
    path = save(SALES, lambda book: book.create_sheet("Notes").append(["note"]))
    with pytest.raises(cd.CascadeError, match="several sheets: 'Sheet', 'Notes'"):
        cd.read_excel(path).collect()
    with pytest.raises(cd.CascadeError, match="no sheet 'May'; its sheets are 'Sheet', 'Notes'"):
        cd.read_excel(path, sheet="May").collect()
    assert cd.read_excel(path, sheet="notes").collect().columns == ["note"]
    assert cd.read_excel(path, sheet=0).collect().height == 2
    path = save(SALES, lambda book: setattr(book.create_sheet("Lists"), "sheet_state", "hidden"))
    assert cd.read_excel(path).collect().height == 2


def test_a_folder_whose_workbooks_drift(save, tmp_path):
    save([["id", "due", "paid"], [1, date(2025, 4, 3), date(2025, 4, 3)]], name="a.xlsx")
    save([["due", "ID", "paid", "new"], ["soon", 2, datetime(2025, 4, 3, 1), "x"]], name="b.xlsx")
    save([], name="c.xlsx")
    (tmp_path / "~$a.xlsx").write_bytes(b"\x05owner")
    assert cd.read_excel(tmp_path, {"id": pl.Int64}).collect().rows() == [
        (1, "2025-04-03", datetime(2025, 4, 3), None),
        (2, "soon", datetime(2025, 4, 3, 1), "x"),
    ]


def test_files_that_cannot_be_read(save):
    path = save(SALES)
    contents = {
        "cut off": path.read_bytes()[:-100],
        "password": b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
        "web page": b"<html><table></table></html>",
        "cd.read_csv": b"a,b\n",
        "0 bytes": b"",
    }
    for cause, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(cd.CascadeError, match=f"book.xlsx .*{cause}"):
            cd.read_excel(path).collect()
    with zipfile.ZipFile(path, "w") as document:
        document.writestr("word/document.xml", "<a/>")
    with pytest.raises(cd.CascadeError, match="no workbook"):
        cd.read_excel(path).collect()


def test_a_stray_cell_far_away_is_refused_before_the_sheet_is_loaded(save, run):
    path = save(SALES, lambda book: book.active.cell(1_000_000, 16_000, "x"))
    with pytest.raises(cd.CascadeError, match=r"read whole.*Raise memory="):
        run(cd.read_excel(path))


def save_ods(path, rows):
    content = f'<office:spreadsheet><table:table table:name="Sales">{rows}</table:table></office:spreadsheet>'
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        package.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        package.writestr("content.xml", f"<office:document-content>{content}</office:document-content>")
    return path


def test_empty_cells_of_an_ods_file_count_only_before_a_value(tmp_path, run):
    value = '<table:table-cell office:value-type="float" office:value="7"><text:p>7</text:p></table:table-cell>'
    gap = '<table:table-cell table:number-columns-repeated="100"></table:table-cell>'
    rows = f"<table:table-row>{value}{gap}</table:table-row>"
    rows += f'<table:table-row table:number-rows-repeated="100000">{gap}</table:table-row>'
    padded = cd.read_excel(save_ods(tmp_path / "padded.ods", rows), header=False)
    assert run(padded, memory="256MB").table("out").to_pylist() == [{"column_1": "7"}]
    stray = save_ods(tmp_path / "stray.ods", f"{rows}<table:table-row>{gap}{value}</table:table-row>")
    with pytest.raises(cd.CascadeError, match=r"read whole.*stray rows"):
        run(cd.read_excel(stray), memory="256MB")


def test_a_binary_workbook_is_refused_by_the_extent_that_it_records(tmp_path, run):
    """The files have only that record, so they would be called damaged if they were loaded."""
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0" + struct.pack("<HHIIHHH", 0x200, 14, 0, 65536, 0, 256, 0))
    with zipfile.ZipFile(tmp_path / "a.xlsb", "w") as package:
        package.writestr("xl/worksheets/sheet1.bin", b"\x81\1\0\x94\1\x10" + struct.pack("<4I", 0, 999_999, 0, 300))
    for name in ("a.xls", "a.xlsb"):
        with pytest.raises(cd.CascadeError, match=r"read whole.*stray rows"):
            run(cd.read_excel(tmp_path / name), memory="256MB")


@pytest.mark.parametrize(
    ("row", "loads"), [(["Oslo", "x"], 1), (["Oslo", date(2025, 4, 3)], 2), ([1.5, date(2025, 4, 3)], 3)]
)
def test_a_new_sheet_is_parsed_only_as_often_as_its_kinds_of_cell_need(save, run, monkeypatch, row, loads):
    calls, load_sheet = [], fastexcel.ExcelReader.load_sheet

    def counted(*args, **options):
        calls.append(options)
        return load_sheet(*args, **options)

    monkeypatch.setattr(fastexcel.ExcelReader, "load_sheet", counted)
    rows = run(cd.read_excel(save([["a", "b"], row]))).table("out").to_pylist()
    assert rows == [{"a": str(row[0]), "b": row[1]}]
    assert len(calls) == loads


def test_a_table_that_starts_further_right_keeps_its_kinds(save):
    rows = [[None, None, "day", "code", "amount"], [None, None, date(2025, 4, 3), "007", 1 / 3]]
    assert cd.read_excel(save(rows), {"amount": float}).collect().rows() == [(date(2025, 4, 3), "007", 1 / 3)]
