"""A sheet of a workbook as a table. Its header is found, and its text converted, by the rules of CSV."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import BAD_LINE, Inspected, MayMatch, Reject
from cascade_dagster.connectors.formats.column_names import header_names, repeated_names, unusable_names
from cascade_dagster.connectors.formats.csv.dialect import Dialect
from cascade_dagster.connectors.formats.csv.layout import MAX_RECORDS_EXAMINED, find_layout
from cascade_dagster.connectors.formats.csv.parsing import (
    TOTAL_ROW,
    TOTAL_ROW_FAULT,
    UNNAMED_VALUE_FAULT,
    noting_totals,
)
from cascade_dagster.connectors.formats.excel.cells import common_type, convert_cells, temporal_type
from cascade_dagster.connectors.formats.excel.loaded_sheets import LoadedSheet
from cascade_dagster.connectors.formats.excel.workbooks import Sheet, check_sheet_fits, load_sheet
from cascade_dagster.connectors.formats.spellings import Evidence, Spelling, evidence_in
from cascade_dagster.connectors.formats.text_tables import with_one_spelling
from cascade_dagster.connectors.formats.whole_files import INSPECTION_LOCK, WholeFileFormat
from cascade_dagster.connectors.manifests import Manifest
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

_ROWS_OF_EVIDENCE = 5000
_VIEW_BYTES = 16  # Polars takes this for each text, beside its characters.
_SUM_TOLERANCE = 1e-9
_MAX_SHARE_HELD = 1 / 8  # This share of the memory for inspection may go to sheets that wait to be read.


@dataclass(frozen=True, kw_only=True)
class Excel(WholeFileFormat):
    name = "excel"
    types: tuple[tuple[str, pl.DataType], ...] = ()
    sheet: str | int | None = None
    header: bool = True
    null_values: tuple[str, ...] = ()
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def declared(self) -> Schema:
        return dict(self.types)

    def inspect(self, file: FileInfo, manifest: Manifest | None) -> SheetTable:
        with INSPECTION_LOCK:
            sheet = load_sheet(file, self.sheet, self.memory_limit)
            try:
                table = self._table_in(sheet, file)
            except CascadeError as error:
                raise CascadeError(f"{file.path}, sheet {sheet.name!r}, {error}") from None
            table.loaded.hold(sheet, self.memory_limit * _MAX_SHARE_HELD)
        return table

    def _table_in(self, sheet: Sheet, file: FileInfo) -> SheetTable:
        table = SheetTable(file=file, sheet=sheet.name, null_values=self.null_values, needed_bytes=sheet.needed_bytes)
        if not sheet.columns or not _filled_rows(sheet.columns).any():
            return table
        expected = [name for name in self.declared if name not in file.folder_columns]
        if self.header:
            start, names = self._header(sheet, expected)
        else:
            numbered = [f"column_{position + 1}" for position in range(max(sheet.columns) + 1)]
            start, names = 0, dict(enumerate(expected or numbered))
        table = replace(table, start=start, names=names)
        body = table.body(sheet)
        schema = {name: self.declared.get(name, temporal_type(body[position])) for position, name in names.items()}
        typed_in = [
            body[position].head(_ROWS_OF_EVIDENCE).filter(kind="text").select("text", name=pl.lit(name))
            for position, name in names.items()
        ]
        return replace(
            table,
            schema=schema,
            rows=int(_filled_rows(sheet.columns).slice(start).sum()),
            column_bytes={name: body[position]["text"].estimated_size() for position, name in names.items()},
            unreadable=unusable_names(schema) | repeated_names(list(names.values())),
            evidence=evidence_in(pl.concat(typed_in), self.types),
        )

    def _header(self, sheet: Sheet, expected: list[str]) -> tuple[int, dict[int, str]]:
        """Returns the index of the first row below the header, and the names by their columns' positions."""
        first_filled = _filled_rows(sheet.columns).arg_true()[0]
        first_rows = _texts(sheet.columns).slice(first_filled, MAX_RECORDS_EXAMINED)
        first_rows = pl.DataFrame(list(map(_with_title_first, first_rows.rows())), first_rows.schema, orient="row")
        head, dialect = first_rows.write_csv(include_header=False).encode(), Dialect(",", '"')
        layout = find_layout(head, dialect, True, expected)
        assert layout is not None
        start = first_filled + len(dialect.record_or_line.findall(head, 0, layout.offset))
        cells = {position: (column["text"][start - 1] or "").strip() for position, column in sheet.columns.items()}
        titles = {
            position: title or f"column_{position + 1}"
            for position, title in cells.items()
            if title or sheet.columns[position]["text"].slice(start).count()
        }
        return start, dict(zip(titles, header_names(list(titles.values()), self.declared, expected), strict=True))

    def settled(self, inspected: Sequence[Any]) -> Sequence[Inspected]:
        """An undeclared column has one type in all the files, which is text unless they agree on another."""
        types_by_name = defaultdict(set)
        for table in inspected:
            for name, dtype in table.schema.items():
                types_by_name[name].add(dtype)
        common = {name: common_type(types) for name, types in types_by_name.items()}
        schema = {name: pl.String() if dtype == pl.Null else dtype for name, dtype in common.items()}
        tables = [replace(table, schema={name: schema[name] for name in table.schema}) for table in inspected]
        return with_one_spelling(tables, self.spelling)

    def spelling_of(self, inspected: Inspected) -> Spelling:
        return cast(SheetTable, inspected).spelling

    def unreadable(self, inspected: Inspected) -> Mapping[str, str]:
        return cast(SheetTable, inspected).unreadable

    def check_fits(self, split: Any, memory_limit: float) -> None:
        check_sheet_fits(split.file.path, split.needed_bytes, memory_limit)


@dataclass(frozen=True, kw_only=True)
class SheetTable:
    """An inspected sheet, which is also its only split."""

    file: FileInfo
    sheet: str
    null_values: tuple[str, ...]
    needed_bytes: int
    start: int = 0
    """How many of the sheet's rows are titles and the header."""
    names: Mapping[int, str] = field(default_factory=dict)
    """The columns' names, by their positions in the sheet."""
    schema: Schema = field(default_factory=dict)
    rows: float = 0
    column_bytes: Mapping[str, float] = field(default_factory=dict)
    unreadable: Mapping[str, str] = field(default_factory=dict)
    evidence: Evidence = frozenset()
    spelling: Spelling = field(default_factory=Spelling)
    columns: tuple[str, ...] = ()
    """Those that the split reads."""
    first_row: int | None = None
    loaded: LoadedSheet = field(default_factory=LoadedSheet, compare=False, repr=False, metadata=DECIDES_NO_ROWS)

    @property
    def tokens(self) -> dict[int, str]:
        return {}

    @property
    def size(self) -> Size:
        return Size(self.rows, sum(self.column_bytes[name] + self.rows * _VIEW_BYTES for name in self.columns))

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[Self]:
        return [replace(self, columns=tuple(columns))] if self.rows else []

    def body(self, sheet: Sheet, *, keeps_null_values: bool = False) -> dict[int, pl.DataFrame]:
        """Returns the cells below the header, by their columns' positions. Those among `null_values` are emptied."""
        some_column = next(iter(sheet.columns.values()))
        blank = some_column.clear(some_column.height)
        is_kept = ~pl.col("text").is_in(list(self.null_values)) | keeps_null_values
        return {
            position: sheet.columns.get(position, blank).slice(self.start).select(pl.when(is_kept).then(pl.all()))
            for position in sorted({*sheet.columns, *self.names})
        }

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        rows, bad_rows = self._rows_and_bad_rows()
        if bad_rows.height:
            if reject is None:
                place = f"{self.file.path}, sheet {self.sheet!r}, row {bad_rows['line_number'][0]}"
                raise CascadeError(f"{place}: {bad_rows['fault'][0]}")
            reject(bad_rows.select(list(BAD_LINE)), bad_rows["fault"])
        yield from rows.iter_slices(max(1, int(self.rows * batch_bytes / max(self.size.bytes, 1))))

    def _rows_and_bad_rows(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        sheet = self.loaded.take() or load_sheet(self.file, self.sheet)
        body, as_written = self.body(sheet), self.body(sheet, keeps_null_values=True)
        positions = {name: position for position, name in self.names.items()}
        converted = [
            convert_cells(body[positions[name]], name, self.schema[name], self.spelling) for name in self.columns
        ]
        unnamed = (cells["text"].is_not_null() for position, cells in body.items() if position not in self.names)
        stray_faults = (pl.when(has_value).then(pl.lit(UNNAMED_VALUE_FAULT)) for has_value in unnamed)
        report = _texts(as_written).select(
            line=pl.concat_str(pl.all().fill_null(""), separator=","),
            line_number=pl.int_range(pl.len()) + self.start + 1,
            file=pl.lit(self.file.path),
            fault=pl.coalesce(*(faults for _, faults in converted), *stray_faults),
        )
        is_labelled_total = report["line"].str.contains(TOTAL_ROW)
        is_total = report["line_number"].is_in(sheet.total_rows.implode()) | _equals_sum_above(body, is_labelled_total)
        fault = (
            pl.when(is_total).then(pl.lit(TOTAL_ROW_FAULT)).otherwise(noting_totals(pl.col("line"), pl.col("fault")))
        )
        is_filled = _filled_rows(as_written)
        report = report.with_columns(fault=fault).filter(is_filled)
        rows = pl.DataFrame([values for values, _ in converted]).filter(is_filled)
        return rows.filter(report["fault"].is_null()), report.drop_nulls("fault")


def _with_title_first(row: Sequence[str | None]) -> Sequence[str | None]:
    """CSV's rules look for a title in a row's first cell. In a sheet it may be centred, or be a label and a value."""
    filled = [cell.strip() for cell in row if cell and cell.strip()]
    is_label_and_value = [cell.endswith(":") for cell in filled] == [True, False]
    if len(row) > 2 and (len(filled) == 1 or is_label_and_value):
        return [filled[0], *[None] * (len(row) - 1)]
    return row


def _texts(columns: Mapping[int, pl.DataFrame]) -> pl.DataFrame:
    return pl.DataFrame({str(position): cells["text"] for position, cells in columns.items()})


def _filled_rows(columns: Mapping[int, pl.DataFrame]) -> pl.Series:
    return _texts(columns).select(pl.any_horizontal(pl.all().str.contains(r"\S").fill_null(False))).to_series()


def _equals_sum_above(columns: Mapping[int, pl.DataFrame], is_labelled_total: pl.Series) -> pl.Series:
    """Returns which rows that are labelled as totals have the sum of a column, from its top or from the last total."""
    is_total = pl.repeat(False, len(is_labelled_total), eager=True)
    if not is_labelled_total.any():
        return is_total
    number, label = pl.col("number"), pl.col("is_labelled")
    addend = pl.when(~label).then(number).fill_null(0)
    sums = (addend.cum_sum(), addend.cum_sum().over(label.cum_sum() - label))
    is_sum = pl.any_horizontal((total - number).abs() < _SUM_TOLERANCE * number.abs() for total in sums)
    for cells in columns.values():
        is_total |= (
            cells.with_columns(is_labelled=is_labelled_total).select(label & is_sum.fill_null(False)).to_series()
        )
    return is_total
