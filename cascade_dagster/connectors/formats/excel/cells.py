"""Reads a sheet's cells with their kinds, and converts a column of them to a type.

fastexcel gives a column in one type, and coerces or drops the cells of any other. So a column is loaded once for each
type that its cells may have, and a cell's kind shows in which of those have it. Every load parses the whole sheet, so
each serves all the columns, in the type that each needs next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import polars as pl

from cascade_dagster.connectors.formats.excel.xlsx import column_letters
from cascade_dagster.connectors.formats.spellings import Spelling, convert

KIND = pl.Enum(["text", "number", "boolean", "date", "datetime", "time", "duration", "error"])

_EVERY_ROW = {"header_row": None, "skip_rows": 0}
_SIGNIFICANT_DIGITS = 15  # Excel shows and compares no more. Further ones are the noise of binary fractions.
_MAX_EXACT_INTEGER = 2**53
_MIN_ROUNDED = 1e-7  # Below it, rounding would take a power of ten that no float holds exactly.
_NOISE_PLACES = 6
_MAX_DURATION = timedelta(days=10_000)
_TIMESTAMP = r"^-?[0-9]+-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:"
_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?", "Null": "#NULL!", "Num": "#NUM!", "Ref": "#REF!"}
_ERRORS |= {"Value": "#VALUE!", "GettingData": "#GETTING_DATA"}
_NO_RESULT = "is a formula that was never computed; open the workbook in a spreadsheet program, and save it"
_TOO_EARLY = "is a date before 1900, on which spreadsheet programs disagree; store it as text"

_text, _number, _serial, _kind = map(pl.col, ("text", "number", "serial", "kind"))


def read_cells(workbook: Any, sheet: str, uncomputed: pl.DataFrame) -> dict[int, pl.DataFrame]:
    """Returns the columns that have cells, by their positions from 0, each with a row for every row of the sheet.

    A cell has its `kind`, its `text` as a CSV file would have it, its `number` if it is one, and a `fault` if it has
    no value to read. `uncomputed` has the `letters` and `row` of each formula without a result.
    """

    texts, unreadable = _values_and_errors(workbook.load_sheet(sheet, **_EVERY_ROW, dtypes="string"))
    height = max([0, *map(len, texts.values()), *uncomputed["row"].top_k(1)])
    by_type = _load_types(workbook, sheet, {position: _possible_types(text) for position, text in texts.items()})
    serials = by_type["duration"]
    # Only what fastexcel says of a cell that is no number tells 30 hours from a time in January 1900.
    early = {position: "float" for position, serial in serials.items() if _may_have_durations(serial)}
    descriptions = _values_and_errors(_load_columns(workbook, sheet, early))[1] if early else {}

    columns = {}
    for position, text in texts.items():
        cells = text.to_frame("text").with_columns(
            number=pl.lit(by_type["float"].get(position), pl.Float64),
            truth=pl.lit(by_type["boolean"].get(position), pl.Boolean),
            serial=pl.lit(serials.get(position), pl.Duration("ms")),
            description=pl.lit(descriptions.get(position), pl.String),
            error=pl.lit(unreadable.get(position), pl.String),
        )
        cells = _classified(pl.concat([cells, cells.clear(height - cells.height)]))
        rows = uncomputed.filter(pl.col("letters") == column_letters(position))["row"]
        if len(rows):
            lacks_result = (pl.int_range(pl.len()) + 1).is_in(rows.implode())
            cells = _with_fault(cells, lacks_result, pl.lit("="), pl.lit(_NO_RESULT))
        if cells["text"].count():
            columns[position] = cells
    return columns


def _possible_types(texts: pl.Series) -> list[str]:
    """Returns the types in which a column must be loaded, judging by its cells as text."""
    types = []
    if texts.cast(pl.Float64, strict=False).count() or texts.is_in(["true", "false"]).any():
        types += ["float", "boolean"]  # Text such as "007" also loads as a float, but never as a boolean.
    if texts.str.contains(_TIMESTAMP).any():
        types.append("duration")
    return types


def _load_types(workbook: Any, sheet: str, types: Mapping[int, list[str]]) -> dict[str, dict[int, pl.Series]]:
    """Returns the columns by their types and positions. It takes as many loads as the column with the most types."""
    by_type: dict[str, dict[int, pl.Series]] = defaultdict(dict)
    for turn in range(max(map(len, types.values()), default=0)):
        wanted = {position: dtypes[turn] for position, dtypes in types.items() if turn < len(dtypes)}
        for position, values in _values(_load_columns(workbook, sheet, wanted)).items():
            by_type[wanted[position]][position] = values
    return by_type


def _load_columns(workbook: Any, sheet: str, dtypes: Mapping[int, str]) -> Any:
    return workbook.load_sheet(
        sheet, **_EVERY_ROW, dtypes=dtypes, use_columns=lambda column: column.absolute_index in dtypes
    )


def _values(loaded: Any, batch: Any = None) -> dict[int, pl.Series]:
    arrays = (loaded.to_arrow() if batch is None else batch).columns
    positions = (column.absolute_index for column in loaded.selected_columns)
    return dict(zip(positions, map(pl.Series, arrays), strict=True))


def _values_and_errors(loaded: Any) -> tuple[dict[int, pl.Series], dict[int, pl.Series]]:
    """Returns the columns, and for those with cells of another type, fastexcel's description of each such cell."""
    batch, errors = loaded.to_arrow_with_errors()
    positions = {column.index: column.absolute_index for column in loaded.selected_columns}
    described = pl.DataFrame(
        [(*error.offset_position, error.detail) for error in errors.errors] if errors else [],
        schema={"row": pl.Int64, "column": pl.Int64, "detail": pl.String},
        orient="row",
    )
    blank = pl.Series(dtype=pl.String)
    details = {
        positions[index]: blank.clear(batch.num_rows).scatter(cells["row"], cells["detail"])
        for (index,), cells in described.partition_by("column", as_dict=True).items()
    }
    return _values(loaded, batch), details


def _may_have_durations(serials: pl.Series) -> bool:
    return ((serials < timedelta(0)) | serials.is_between(timedelta(days=1), _MAX_DURATION)).any()


def _classified(cells: pl.DataFrame) -> pl.DataFrame:
    is_stored_as_number = pl.col("truth").is_not_null()
    milliseconds = _serial.dt.total_milliseconds()
    kinds = {
        "boolean": is_stored_as_number & _text.is_in(["true", "false"]),
        "number": is_stored_as_number,
        "duration": pl.col("description").str.contains("datetime_type: TimeDelta", literal=True),
        "time": _serial.is_between(timedelta(0), timedelta(days=1), closed="left"),
        "date": _serial.is_not_null() & _text.str.ends_with(" 00:00:00"),
        "datetime": _serial.is_not_null(),
        "text": _text != "",
    }
    kind = pl.coalesce(pl.when(condition).then(pl.lit(name, KIND)) for name, condition in kinds.items())
    cells = cells.with_columns(kind=kind)
    texts = {
        "number": number_text(_number),
        "duration": _duration_text(milliseconds),
        "time": _text.str.replace("^.* ", ""),
        "date": _text.str.strip_suffix(" 00:00:00"),
    }
    present = set(cells["kind"].unique())
    respelled = (pl.when(_kind == name).then(text) for name, text in texts.items() if name in present)
    cells = cells.with_columns(
        text=pl.coalesce(*respelled, pl.when(_kind.is_not_null()).then(_text)),
        number=pl.when(_kind == "number").then(_number),
        fault=pl.lit(None, pl.String),
    )
    is_too_early = _kind.is_in(["date", "datetime"]) & (milliseconds < 0) & (_text < "1900-03")
    cells = _with_fault(cells, is_too_early, _text, pl.lit(_TOO_EARLY))
    if cells["error"].count():
        # fastexcel also fails on the times of an .ods file, which its description of them spells out.
        clock = pl.col("error").str.extract(r'DurationIso\("PT([0-9]+H[0-9]+M[0-9.]+)S"').str.replace_all("[HM]", ":")
        cells = cells.with_columns(
            text=pl.coalesce(clock, _text),
            kind=pl.when(clock.is_null()).then(_kind).otherwise(pl.lit("duration", KIND)),
            error=pl.when(clock.is_null()).then("error"),
        )
        code = pl.col("error").str.extract(r"Error\((\w+)\)").replace(_ERRORS).fill_null("#VALUE!")
        fault = pl.format("is the error {} (if it stands for no value, pass null_values=)", code)
        cells = _with_fault(cells, pl.col("error").is_not_null(), code, fault)
    return cells.select("kind", "text", "number", "fault")


def _with_fault(cells: pl.DataFrame, condition: pl.Expr, text: pl.Expr, fault: pl.Expr) -> pl.DataFrame:
    replacements = {"kind": pl.lit("error", KIND), "text": text, "number": pl.lit(None), "fault": fault}
    return cells.with_columns(
        pl.when(condition).then(value).otherwise(name).alias(name) for name, value in replacements.items()
    )


def _duration_text(milliseconds: pl.Expr) -> pl.Expr:
    hours, rest = milliseconds.abs() // 3_600_000, milliseconds.abs() % 3_600_000
    sign = pl.when(milliseconds < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    clock = (rest * 1_000_000).cast(pl.Time).dt.to_string("%M:%S%.f")
    return pl.format("{}{}:{}", sign, hours.cast(pl.String).str.zfill(2), clock)


def number_text(number: pl.Expr) -> pl.Expr:
    """An integer that a cell cannot hold exactly keeps its exponent, which exact types refuse."""
    is_exact_integer = (number == number.floor()) & (number.abs() < _MAX_EXACT_INTEGER)
    rounded = number.round_sig_figs(_SIGNIFICANT_DIGITS).cast(pl.String).str.strip_suffix(".0")
    is_huge = number.abs() >= _MAX_EXACT_INTEGER
    digits = number.cast(pl.String).str.strip_suffix(".0")
    # Polars writes an exponent only from 1e16 on.
    with_exponent = digits.str.replace(r"^(-?[0-9])([0-9]{15})$", "${1}.${2}e+15")
    integer = number.cast(pl.Int64, strict=False).cast(pl.String)
    fraction = pl.when(number.abs() < _MIN_ROUNDED).then(digits).otherwise(rounded)
    return pl.when(is_exact_integer).then(integer).when(is_huge).then(with_exponent).otherwise(fraction)


def temporal_type(cells: pl.DataFrame) -> pl.DataType:
    """Returns the type of an undeclared column: text, unless all its cells are dates or all are times."""
    kinds = set(cells["kind"].drop_nulls().unique()) - {"error"}
    types: dict[str, pl.DataType] = {"date": pl.Date(), "datetime": pl.Datetime("us"), "time": pl.Time()}
    return common_type({types.get(kind, pl.String()) for kind in kinds})


def common_type(types: set[pl.DataType]) -> pl.DataType:
    """Returns the type of an undeclared column that has these types in its cells, or in its files."""
    known = types - {pl.Null()}
    if known == {pl.Date(), pl.Datetime("us")}:
        return pl.Datetime("us")
    if len(known) > 1:
        return pl.String()
    return known.pop() if known else pl.Null()


def convert_cells(cells: pl.DataFrame, name: str, dtype: Any, spelling: Spelling) -> tuple[pl.Series, pl.Series]:
    """Returns the values, and each cell's fault. Only cells of text follow the source's spelling."""
    stored_text = _text
    if dtype.is_float():
        stored_text = pl.coalesce(_number.cast(pl.String), _text)
    elif dtype.is_decimal():  # A difference such as 100.1 - 100 has its noise within the digits that Excel shows.
        rounded = _number.round(dtype.scale)
        is_noise = (_number - rounded).abs() < 10.0 ** -(dtype.scale + _NOISE_PLACES)
        stored_text = pl.when(is_noise).then(number_text(rounded)).otherwise(_text)
    is_typed_in = _kind == "text"
    if dtype.is_temporal():  # A number such as 20250403 is read by `date_format`.
        is_typed_in |= _kind == "number"
    typed_in = cells.select(pl.when(is_typed_in).then(_text).alias(name)).to_series()
    stored = cells.select(pl.when(~is_typed_in, _kind != "error").then(stored_text).alias(name)).to_series()
    values, faults = convert(typed_in, dtype, spelling)
    stored_values, stored_faults = convert(stored, dtype, replace(spelling, decimal=".", date_format=None))
    all_faults = f"column {name!r} " + cells["fault"]
    for other_faults in (faults, stored_faults):
        if other_faults is not None:
            all_faults = all_faults.fill_null(other_faults)
    return values.fill_null(stored_values).alias(name), all_faults
