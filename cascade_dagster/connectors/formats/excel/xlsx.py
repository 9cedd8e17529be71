"""What an .xlsx file's XML tells and fastexcel does not: a sheet's size before it is loaded, and its formulas."""

from __future__ import annotations

import posixpath
import zipfile
from dataclasses import dataclass
from xml.etree import ElementTree

import polars as pl
import pyarrow as pa

from cascade_dagster.connectors.formats.text import as_array

WORKBOOK_PART = "xl/workbook.xml"
_PREFIX = r"(?:\w+:)?"
_FILLED_CELL = rf"<{_PREFIX}c\s(?:[^>]*[^/>])?>"
_FORMULA_CELL = (
    rf"(?P<tag>{_FILLED_CELL})\s*<{_PREFIX}f(?:\s[^>]*?)?(?:/>|>(?P<formula>[^<]*)</{_PREFIX}f>)"
    rf"\s*(?:<{_PREFIX}(?:v(?:\s[^>/]*)?>(?P<result>[^<]*)|(?P<inline>is)>))?"
)
_REFERENCE = r"""\sr=["'](?P<letters>[A-Z]+)(?P<row>[0-9]+)"""
_SUM_OF_RANGE = r"^(?:SUM\(|SUBTOTAL\([0-9]+,)\$?(?P<first>[A-Z]+)\$?[0-9]+:\$?(?P<last>[A-Z]+)\$?[0-9]+\)$"
_TABLE_TOTAL = r"^SUBTOTAL\([0-9]+,\w*\[[^@#\[]*\]\)$"

FORMULAS = pl.Schema({"letters": pl.String, "row": pl.Int64, "lacks_result": pl.Boolean, "is_total": pl.Boolean})
"""A row for each formula. Its `row` counts from 1, and it `is_total` if it adds up cells of its own column."""


@dataclass(frozen=True)
class SheetPart:
    path: str
    is_visible: bool


def column_letters(position: int) -> str:
    """Returns the name of the column at a position from 0, such as `AB`."""
    higher, last = divmod(position, 26)
    return (column_letters(higher - 1) if higher else "") + chr(ord("A") + last)


def sheet_parts(package: zipfile.ZipFile) -> dict[str, SheetPart]:
    """Returns the sheets of cells by their names, without those that are only a chart."""
    links = ElementTree.fromstring(package.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links if link.attrib["Type"].endswith("/worksheet")}
    parts = {}
    for sheet in ElementTree.fromstring(package.read(WORKBOOK_PART)).iterfind("{*}sheets/{*}sheet"):
        link_id = next(value for name, value in sheet.items() if name.endswith("}id"))
        if link_id in targets:
            path = posixpath.normpath(posixpath.join("/xl", targets[link_id])).lstrip("/")
            parts[sheet.attrib["name"]] = SheetPart(path, sheet.get("state", "visible") == "visible")
    return parts


def read_xml(package: zipfile.ZipFile, path: str) -> pl.Series:
    """Returns a part of the package as a series of one text, which Polars can search."""
    return pl.Series("xml", as_array(package.read(path), pa.large_binary())).cast(pl.String)


def spanned_cells(xml: pl.Series) -> int:
    """Returns the cells from A1 to the last row and column with a value. fastexcel holds them all, even if empty."""
    references = xml.str.extract_all(_FILLED_CELL).explode().str.extract_groups(_REFERENCE).struct.unnest().drop_nulls()
    if references.is_empty():
        return 0
    width = 0
    for letter in max(references["letters"].unique(), key=lambda letters: (len(letters), letters)):
        width = width * 26 + ord(letter) - ord("A") + 1
    return width * int(references.select(pl.col("row").cast(pl.Int64).max()).item())


def formulas(package: zipfile.ZipFile, xml: pl.Series) -> pl.DataFrame:
    """Returns `FORMULAS`. A library that writes a formula cannot compute it, and stores no result or else 0."""
    cells = xml.str.extract_all(_FORMULA_CELL).explode().drop_nulls().str.extract_groups(_FORMULA_CELL).struct.unnest()
    tag, formula, result = pl.col("tag"), pl.col("formula"), pl.col("result").fill_null("")
    is_text = tag.str.contains("""\\st=["']str["']""") | pl.col("inline").is_not_null()
    lacks_result = (result == "") & ~is_text
    if b'fullCalcOnLoad="1"' in package.read(WORKBOOK_PART):
        lacks_result |= (result == "0") & result.is_in(["", "0"]).all()
    summed = formula.str.extract_groups(_SUM_OF_RANGE).struct
    sums_own_column = (summed.field("first") == pl.col("letters")) & (summed.field("last") == pl.col("letters"))
    return (
        cells.with_columns(tag.str.extract_groups(_REFERENCE).struct.unnest())
        .with_columns(
            pl.col("row").cast(pl.Int64),
            lacks_result=lacks_result,
            is_total=(sums_own_column | formula.str.contains(_TABLE_TOTAL)).fill_null(False),
        )
        .select(FORMULAS.names())
        .drop_nulls()
    )
