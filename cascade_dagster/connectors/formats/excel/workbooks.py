"""Opens a workbook and loads one of its sheets, after checking that it fits in memory."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import ParseError

import polars as pl

from cascade_dagster.common.errors import CascadeError, needing
from cascade_dagster.connectors import archives
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.excel import extents, xlsx
from cascade_dagster.connectors.formats.excel.cells import read_cells
from cascade_dagster.connectors.formats.file_kinds import SIGNATURE_BYTES, binary_kind, json_kind, markup_kind
from cascade_dagster.connectors.formats.whole_files import check_fits_whole

_ZIP_SIGNATURE, _OLE_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")
_ODS_CONTENT = "content.xml"
_MEMORY_PER_XML_BYTE = 4
_MEMORY_PER_CELL = 240
_MEMORY_PER_BINARY_BYTE = 40  # A cell of an .xls or .xlsb file takes as little as 6 bytes.
_REMEDY = "save the sheet as CSV. If the table is small, delete the stray rows and columns beyond it"

SizeCheck = Callable[[int], None]


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[int, pl.DataFrame]
    """The cells of each column that has any, by its position from 0. See `read_cells`."""
    total_rows: pl.Series
    """The numbers of the rows with a formula that adds up its own column."""
    needed_bytes: int


def check_sheet_fits(path: str, needed_bytes: int, memory_limit: float) -> None:
    check_fits_whole(path, needed_bytes, memory_limit, _REMEDY)


def load_sheet(file: FileInfo, wanted: str | int | None, memory_limit: float = math.inf) -> Sheet:
    with needing("excel", "a workbook"):
        import fastexcel

    needed_bytes = 0

    def reserve(size: int) -> None:
        nonlocal needed_bytes
        needed_bytes += size
        check_sheet_fits(file.path, needed_bytes, memory_limit)

    reserve(2 * file.size)
    with archives.open_input(file.path) as stream:
        data = stream.read()
    _refuse_other_kinds(file.path, data)
    with _naming_damage(file.path, fastexcel.FastExcelError):
        package = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(_ZIP_SIGNATURE) else None
        if package and xlsx.WORKBOOK_PART in package.namelist():
            name, formulas = _examine_xlsx(file.path, package, wanted, reserve)
            workbook = fastexcel.read_excel(data)
        else:
            _examine_other_format(file.path, data, package, reserve)
            workbook, formulas = fastexcel.read_excel(data), pl.DataFrame(schema=xlsx.FORMULAS)
            is_visible = {name: workbook.load_sheet(name).visible == "visible" for name in workbook.sheet_names}
            name = _chosen_sheet(file.path, is_visible, wanted)
        columns = read_cells(workbook, name, formulas.filter("lacks_result"))
    return Sheet(name, columns, formulas.filter("is_total")["row"], needed_bytes)


@contextmanager
def _naming_damage(path: str, library_error: Any) -> Iterator[None]:
    try:
        yield
    except (library_error, zipfile.BadZipFile, zlib.error, EOFError, ParseError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise CascadeError(f"{path} is damaged, cut off, or no workbook that can be read ({cause})") from None


def _refuse_other_kinds(path: str, data: bytes) -> None:
    if data.startswith(_OLE_SIGNATURE) and _ENCRYPTED_STREAM in data:
        raise CascadeError(f"{path} is protected by a password; save it without one")
    if not data:
        raise CascadeError(f"{path} is empty (0 bytes), and so was truncated")
    if not data.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE)):
        start = data[:SIGNATURE_BYTES]
        kind = binary_kind(start, may_have_zeros=False) or markup_kind(start) or json_kind(start)
        raise CascadeError(f"{path} is no workbook: it is {kind or 'text; read it with cd.read_csv'}")


def _examine_xlsx(
    path: str, package: zipfile.ZipFile, wanted: str | int | None, reserve: SizeCheck
) -> tuple[str, pl.DataFrame]:
    """Returns the name of the sheet to read, and its formulas."""
    shared = ("workbook.xml", "sharedstrings.xml", "styles.xml")
    shared_bytes = sum(info.file_size for info in package.filelist if info.filename.lower().endswith(shared))
    reserve(_MEMORY_PER_XML_BYTE * shared_bytes)
    parts = xlsx.sheet_parts(package)
    name = _chosen_sheet(path, {name: part.is_visible for name, part in parts.items()}, wanted)
    reserve(_MEMORY_PER_XML_BYTE * package.getinfo(parts[name].path).file_size)
    xml = xlsx.read_xml(package, parts[name].path)
    reserve(_MEMORY_PER_CELL * xlsx.spanned_cells(xml))
    return name, xlsx.formulas(package, xml)


def _examine_other_format(path: str, data: bytes, package: zipfile.ZipFile | None, reserve: SizeCheck) -> None:
    """Checks an .xls, .xlsb or .ods file, all of whose sheets count."""
    if package is None:
        reserve(max(_MEMORY_PER_BINARY_BYTE * len(data), _MEMORY_PER_CELL * extents.in_xls(data)))
        return
    binary_bytes = sum(info.file_size for info in package.filelist if info.filename.endswith(".bin"))
    other_bytes = sum(info.file_size for info in package.filelist) - binary_bytes
    reserve(_MEMORY_PER_XML_BYTE * other_bytes)
    reserve(max(_MEMORY_PER_BINARY_BYTE * binary_bytes, _MEMORY_PER_CELL * extents.in_xlsb(package)))
    if _ODS_CONTENT in package.namelist():
        content = xlsx.read_xml(package, _ODS_CONTENT)
        if content.str.contains('value-type="error"', literal=True).item():
            raise CascadeError(f"{path} has error cells, which in an .ods file would read as empty; save it as .xlsx")
        reserve(_MEMORY_PER_CELL * extents.in_ods(content))


def _chosen_sheet(path: str, is_visible: Mapping[str, bool], wanted: str | int | None) -> str:
    visible = [name for name in is_visible if is_visible[name]]
    listed = ", ".join(repr(name) if is_visible[name] else f"{name!r} (hidden)" for name in is_visible)
    if wanted is None:
        if len(visible) != 1:
            raise CascadeError(f"{path} has several sheets: {listed}; say which with sheet=")
        return visible[0]
    if isinstance(wanted, int):
        matching = visible[wanted : wanted + 1]
    else:  # Excel itself ignores the case of sheets' names.
        matching = [name for name in is_visible if name.casefold() == wanted.casefold()]
    if not matching:
        raise CascadeError(f"{path} has no sheet {wanted!r}; its sheets are {listed}")
    return matching[0]
