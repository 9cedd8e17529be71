"""Finds a delimited file's separator and header from its first lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from cascade_dagster.errors import CascadeError

_SEPARATORS = (",", "\t", ";", "|")
_RECORDS_EXAMINED = 60
_BARE_NAME, _DIGIT = re.compile(r"[\w.-]+(?: [\w.-]+)?"), re.compile(r"\d")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,/: -]*")


@dataclass(frozen=True)
class Dialect:
    """The grammar of a record. A quote counts only at the start of a field, so `5" nail` is plain text."""

    separator: str
    quote: str | None
    is_spaced: bool = False  # `a, b`: one space before a field is no part of it

    def field(self, possessive: str = "") -> str:
        """`possessive` is "+" for Python's engine, which would otherwise backtrack."""
        ends = rf"\x{ord(self.separator):02x}\r\n"
        if self.quote is None:
            return f"[^{ends}]*{possessive}"
        quote = rf"\x{ord(self.quote):02x}"
        quoted = f"{quote}(?:[^{quote}]+{possessive}|{quote}{quote})*{possessive}{quote}"
        bare = f"(?:{quoted}|[^{quote}{ends}][^{ends}]*{possessive}|)"
        return f"(?: {bare}|{quoted}|[^ {quote}{ends}][^{ends}]*{possessive}|)" if self.is_spaced else bare

    def record(self, possessive: str = "", repeats: str = "*") -> str:
        field = self.field(possessive)
        return rf"{field}(?:\x{ord(self.separator):02x}{field}){repeats}{possessive}"

    @cached_property
    def record_or_line(self) -> re.Pattern[bytes]:
        """A record with its line end or, where its quoting is broken, one line."""
        return re.compile(rf"(?!\Z)(?:{self.record('+')}|[^\r\n]*)(?:\r*\n|\r|\Z)".encode())

    def fields(self, record: bytes) -> list[str]:
        text = record.decode().rstrip("\r\n")
        return re.findall(rf"({self.field('+')})\x{ord(self.separator):02x}", text + self.separator)

    def cells(self, record: bytes) -> list[str]:
        cells, quote = (field.removeprefix(" " * self.is_spaced) for field in self.fields(record)), self.quote or "\0"
        return [cell[1:-1].replace(quote * 2, quote) if cell.startswith(quote) else cell for cell in cells]


@dataclass(frozen=True)
class Layout:
    """`names` are the header's cells, and the data starts `offset` bytes in."""

    dialect: Dialect
    names: list[str]
    offset: int
    agreement: float  # the share of later records that are as wide as the header


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_layout(
    head: bytes, separator: str | None, quote: str | None, header: bool, declared: list[str], may_be_spaced: bool
) -> Layout | None:
    """None if the file has nothing but blank lines."""
    start = 0
    if hint := re.match(rb'"?sep=([ -~\t])"?(?:\r*\n|\r)', head):  # Excel's way to name the separator
        start, separator = hint.end(), separator or hint[1].decode()

    def with_separator(each: str) -> Layout | None:
        spaced = may_be_spaced and _layout(head, start, Dialect(each, quote, is_spaced=True), header, declared)
        return spaced or _layout(head, start, Dialect(each, quote), header, declared)

    layouts = [layout for layout in map(with_separator, separator or _SEPARATORS) if layout]

    def merit(layout: Layout) -> tuple[bool, bool, float, int]:
        fits = _holds(layout.names, declared) if header else len(layout.names) == len(declared)
        return fits, len(layout.names) > 1, layout.agreement, -layout.offset

    if not layouts:
        return None
    best = [layout for layout in layouts if merit(layout) == max(map(merit, layouts))]
    rivals = [layout.dialect.separator for layout in best if len(layout.names) > 1]
    if len(rivals) > 1 and "\t" not in rivals:  # tabs are seldom part of a value
        raise CascadeError(f"line 1: the separator could be any of {rivals}; say which with separator=")
    layout = best[rivals.index("\t")] if len(rivals) > 1 else best[0]
    if not (separator or declared) and _could_be_one_column(head, layout):
        found = layout.dialect.separator
        raise CascadeError(
            f"line 1: this could be a title, or the name of one column whose values hold {found!r}; "
            f"pass separator={found!r} for the first, or separator=',' for the second"
        )
    return layout


def _could_be_one_column(head: bytes, layout: Layout) -> bool:
    """As `tags` above `red|blue`. Only a column of figures under a name without any shows that to be a header."""
    dialect, (title, *header) = layout.dialect, head[: layout.offset].decode().strip().splitlines() or [""]
    if dialect.separator not in ";|" or len(header) != 1 or not _BARE_NAME.fullmatch(title.strip('"')):
        return False
    records = islice(dialect.record_or_line.finditer(head, layout.offset), _RECORDS_EXAMINED)
    rows = [cells for record in records if len(cells := dialect.cells(record[0])) == len(layout.names)]
    return not any(
        not _DIGIT.search(name) and 2 * sum(bool(_DIGIT.search(cell)) for cell in cells) > _filled(cells)
        for name, *cells in zip(layout.names, *rows, strict=True)
    )


def _holds(cells: list[str], declared: list[str]) -> bool:
    return set(map(plain_name, declared)) <= set(map(plain_name, cells))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _layout(head: bytes, start: int, dialect: Dialect, header: bool, declared: list[str]) -> Layout | None:
    matches = list(islice(dialect.record_or_line.finditer(head, start), _RECORDS_EXAMINED))
    rows = [dialect.cells(match[0]) for match in matches]
    filled = [index for index, cells in enumerate(rows) if _filled(cells)]
    if not filled:
        return None
    top = filled[0]
    if header:
        named = [index for index in filled if declared and _holds(rows[index], declared)]
        # Rows of data above the names are no titles: such a file was sorted or joined with its header.
        above = (rows[index] for index in filled if named and index < named[0])
        is_below_data = any(len(row) == len(rows[named[0]]) and _NUMBER.fullmatch(row[0]) for row in above)
        top = top if is_below_data else named[0] if named else _below_titles(_with_title_whole(rows, filled), filled)
        # Only a blank row or the declared names tell a title above a header from `name` above `Smith, John`.
        if dialect.is_spaced and not ((named or top - 1 not in filled) and _is_spaced(dialect, matches[top:])):
            return None
    widths = [len(rows[index]) for index in filled if index > top]
    agreement = widths.count(len(rows[top])) / len(widths) if widths else 1
    return Layout(dialect, rows[top], matches[top].end() if header else start, agreement)


def _is_spaced(dialect: Dialect, table: Sequence[re.Match[bytes]]) -> bool:
    """Whether a space comes before each name in the header, and before most values in the rows below it."""
    sound = re.compile(rf"{dialect.record('+')}[\r\n]*".encode())
    names, *rows = (dialect.fields(match[0])[1:] if sound.fullmatch(match[0]) else [] for match in table)
    starts = [field[0] for row in rows for field in row if field]
    return {name[:1] for name in names} == {" "} and 2 * starts.count(" ") >= len(starts)


def _with_title_whole(rows: list[list[str]], filled: list[int]) -> list[list[str]]:
    """`Report of April 3, 2025`, above a blank row, is one cell: a space follows its commas, and not the table's."""

    def is_prose(cells: list[str]) -> bool:
        return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

    top, *below = filled
    is_title = below and below[0] > top + 1 and is_prose(rows[top]) and not is_prose(rows[below[0]])
    return [*rows[:top], ["".join(rows[top])], *rows[top + 1 :]] if is_title else rows


def _below_titles(rows: list[list[str]], filled: list[int]) -> int:
    """The table's first row. A title fills only its first cell, or a blank row parts it from a wider table."""
    width = Counter(len(rows[index]) for index in filled[len(filled) // 2 :]).most_common(1)[0][0]
    for index in filled:
        cells, above = rows[index], [rows[earlier] for earlier in filled if earlier < index]
        if len(cells) != width or _filled(cells) < 2:
            continue
        one_cell = all(_filled(title) == 1 and title[0].strip() for title in above)
        set_apart = index - 1 not in filled and all(_filled(title) < _filled(cells) for title in above)
        # Without a blank row, `name` above `Smith, John` is a column of names, not a title above a header.
        could_be_data = any(_NUMBER.fullmatch(cell) or (cell[:1] == " " and index - 1 in filled) for cell in cells)
        could_be_data = could_be_data or any(";" in cell or "\t" in cell for cell in cells)
        if not above or ((one_cell or set_apart) and not could_be_data):
            return index
        if one_cell or len(above[0]) == width:
            break
    return filled[0]
