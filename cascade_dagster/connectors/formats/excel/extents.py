"""Counts the cells that the sheets of an .xls, .xlsb or .ods file span, before fastexcel allocates them all.

A sheet spans the cells from A1 to its last row and column, so one stray value can make a small file take gigabytes.
"""

from __future__ import annotations

import re
import struct
import zipfile

import polars as pl

# The record DIMENSIONS of [MS-XLS]: its type and length, the first row, the row after the last, the same for columns,
# and two zero bytes. The zeros that bound its numbers keep other data from matching.
_XLS_DIMENSIONS = re.compile(
    rb"\x00\x02\x0e\x00..\x00\x00(..\x00\x00|\x00\x00\x01\x00).\x00(.\x00|\x00\x01)\x00\x00", re.S
)
# The record BrtWsDim of [MS-XLSB]: its type and length, the first and last row, and the first and last column.
_XLSB_DIMENSIONS = re.compile(rb"\x94\x01\x10...\x00(...\x00)..\x00\x00(..\x00\x00)", re.S)
_XLSB_HEAD_BYTES = 1024  # Only the sheet's properties come before that record.
_ODS_TAG = r"<table:(?:table|table-row|(?:covered-)?table-cell)(?:[\s/][^>]*)?>"


def in_xls(data: bytes) -> int:
    """Each sheet records its own extent, which includes empty cells that have a format."""
    extents = (struct.unpack("<IH", rows + columns) for rows, columns in _XLS_DIMENSIONS.findall(data))
    return sum(rows * columns for rows, columns in extents)


def in_xlsb(package: zipfile.ZipFile) -> int:
    """Each sheet records its own extent, as in an .xls file."""
    cells = 0
    for name in package.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".bin"):
            with package.open(name) as part:
                dimensions = _XLSB_DIMENSIONS.search(part.read(_XLSB_HEAD_BYTES))
            if dimensions:
                last_row, last_column = struct.unpack("<II", b"".join(dimensions.groups()))
                cells += (last_row + 1) * (last_column + 1)
    return cells


def in_ods(content: pl.Series) -> int:
    """Cells have no addresses there. One tag may stand for many equal rows or cells, so the repeats are added up."""
    tag = pl.col("tag")
    is_row, is_cell = tag.str.starts_with("<table:table-row"), tag.str.contains(r"^<table:[a-z-]+-cell")

    def repeats(kind: str) -> pl.Expr:
        count = tag.str.extract(rf"""number-{kind}-repeated=["']([0-9]+)""")
        return count.cast(pl.Float64).fill_null(1)

    tags = content.str.extract_all(_ODS_TAG).explode().to_frame("tag").lazy()
    extents = (
        tags.with_columns(sheet=(~is_row & ~is_cell).cum_sum())
        .with_columns(row=(is_row * repeats("rows")).cum_sum().over("sheet"))
        .with_columns(column=(is_cell * repeats("columns")).cum_sum().over("sheet", "row"))
        .filter(is_cell & tag.str.contains("value-type=|formula="))
        .group_by("sheet")
        .agg(cells=pl.max("row") * pl.max("column"))
    )
    return int(extents.select(pl.sum("cells")).collect().item())
