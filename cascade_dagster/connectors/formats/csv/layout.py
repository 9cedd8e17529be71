"""Finds a delimited file's separator and header from its first lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.formats.csv.dialect import Dialect
from cascade_dagster.connectors.formats.csv.separators import candidate_separators
from cascade_dagster.connectors.formats.csv.titles import FirstRows, count_named, with_even_widths

MAX_RECORDS_EXAMINED = 60
_COMMENT = re.compile(rb"#[^\r\n]*[\r\n]+")
_EXCEL_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?(?:\r*\n|\r)')


@dataclass(frozen=True)
class Layout:
    """One way to read a file."""

    dialect: Dialect
    names: list[str]
    """The cells of the header, or of the first row if there is no header."""
    offset: int
    """Where the data starts."""
    agreement: float = 1
    """The share of the later records that are as wide as the header."""
    could_be_one_column: bool = False
    """Whether what is taken for a title could be the header of a single column, as `tags` above `red|blue`."""
    could_start_earlier: bool = False
    """Whether what is taken for a title has a cell for each column."""


def stored_layout(head: bytes, dialect: Dialect, header: bool) -> Layout | None:
    """Returns the layout of a file that the engine wrote, where nothing needs finding."""
    first = dialect.record_or_line.match(head)
    if first is None:
        return None
    return Layout(dialect, dialect.cells(first[0]), offset=first.end() if header else 0)


def find_layout(head: bytes, given: Dialect, header: bool, declared: list[str]) -> Layout | None:
    """Returns the layout that fits best, or None if all lines are blank. Raises if that would be a guess.

    The `given` dialect has an empty separator if the user has named none.
    """
    start, separator = 0, given.separator
    if hint := _EXCEL_SEPARATOR_LINE.match(head):
        start, separator = hint.end(), separator or hint[1].decode()
    layouts = []
    for candidate in [separator] if separator else candidate_separators(head):
        dialect, layout = replace(given, separator=candidate), None
        if header and not given.separator:
            layout = _layout_in(head, start, replace(dialect, is_spaced=True), header, declared)
        if layout := layout or _layout_in(head, start, dialect, header, declared):
            layouts.append(layout)
    if not layouts:
        return None

    best = _best(layouts, header, declared)
    if best.could_be_one_column and not separator and best.dialect.separator in ";|":
        raise CascadeError(
            f"line 1: this could be a title, or the name of one column whose values hold {best.dialect.separator!r}; "
            f"pass separator={best.dialect.separator!r} for the first, or separator=',' for the second"
        )
    if best.could_start_earlier:
        raise CascadeError("line 1: this could be a title or the header; name one of the columns in schema=")
    return best


def _best(layouts: Sequence[Layout], header: bool, declared: list[str]) -> Layout:
    def merit(layout: Layout) -> tuple[int, bool, float, int]:
        if header:
            fit = count_named(layout.names, declared)
        else:  # A row must have the declared columns, and at most a separator after them.
            fit = len(layout.names) >= len(declared) and layout.names[len(declared) :] in ([], [""])
        return fit, len(layout.names) > 1, layout.agreement, -layout.offset

    top_merit = max(map(merit, layouts))
    tied = {layout.dialect.separator: layout for layout in layouts if merit(layout) == top_merit}
    first = next(iter(tied.values()))
    if len(tied) == 1 or len(first.names) <= 1:
        return first
    if "\t" in tied:  # Tabs are seldom part of a value.
        return tied["\t"]
    raise CascadeError(f"line 1: the separator could be any of {list(tied)}; say which with separator=")


def _first_rows(head: bytes, start: int, dialect: Dialect, header: bool) -> tuple[list[re.Match[bytes]], FirstRows]:
    records = list(islice(dialect.record_or_line.finditer(head, start), MAX_RECORDS_EXAMINED))
    rows = [dialect.cells(record[0]) for record in records]
    return records, FirstRows(with_even_widths(rows) if header else rows)


def _skip_comments(head: bytes, start: int, dialect: Dialect, declared: list[str]) -> tuple[int, bool]:
    """Returns where the comments above the header end, and whether the line there may be one more.

    A comment starts with `#`, but a header may too.
    """

    def possible_widths(cells: list[str]) -> set[int]:
        return {len(cells), len(cells) - 1} if cells[-1:] == [""] else {len(cells)}

    comments, end = [], start
    while comment := _COMMENT.match(head, end):
        comments.append(comment)
        end = comment.end()
    if not comments:
        return start, False
    _, below = _first_rows(head, end, dialect, header=True)
    if not below.filled:
        return start, False
    top = below.filled[0]
    is_header_below = below.heads_figures(top) or count_named(below.rows[top], declared) > 0
    for comment in comments:
        looks_like_remark = comment[0].startswith((b"# ", b"##"))
        is_surely_remark = looks_like_remark and (comment.end() < end or is_header_below)
        is_as_wide_as_table = possible_widths(dialect.cells(comment[0])) & possible_widths(below.rows[top])
        if is_as_wide_as_table and not is_surely_remark:
            return comment.start(), looks_like_remark and not below.has_numbers(top)
    return (start if below.has_numbers(top) else end), False


def _layout_in(head: bytes, start: int, dialect: Dialect, header: bool, declared: list[str]) -> Layout | None:
    """Returns the file's layout if it has this dialect, or None if it cannot."""
    may_be_comment = False
    if header:
        start, may_be_comment = _skip_comments(head, start, dialect, declared)
    records, first = _first_rows(head, start, dialect, header)
    if not first.filled:
        return None
    known_top = first.row_naming(declared) if header else first.filled[0]
    top = first.likely_header() if known_top is None else known_top
    follows_blank = first.follows_a_blank(top)
    # Only a blank row or the declared names tell a title above a header from `name` above `Smith, John`.
    if dialect.is_spaced and not ((known_top is not None or follows_blank) and _is_spaced(dialect, records[top:])):
        return None
    names = first.rows[top]
    widths = [len(first.rows[index]) for index in first.filled if index > top]
    is_named = not header or count_named(names, declared) > 0
    doubtful_titles = [] if is_named or first.heads_figures(top) else first.above(top)
    could_be_one_column, could_start_earlier = False, may_be_comment and not is_named
    if doubtful_titles:
        could_be_one_column = not follows_blank and all(len(title) == 1 for title in doubtful_titles)
        could_start_earlier |= len(doubtful_titles[0]) == len(names) and all(map(str.strip, doubtful_titles[0]))
    return Layout(
        dialect,
        names,
        offset=records[top].end() if header else start,
        agreement=widths.count(len(names)) / len(widths) if widths else 1,
        could_be_one_column=could_be_one_column,
        could_start_earlier=could_start_earlier,
    )


def _is_spaced(dialect: Dialect, records: Sequence[re.Match[bytes]]) -> bool:
    """Returns whether a space comes before each name in the header, and before most values in the rows below it."""
    well_formed = re.compile(rf"{dialect.record_pattern(possessive=True)}[\r\n]*".encode())

    def later_fields(record: bytes) -> list[str]:
        return dialect.fields(record)[1:] if well_formed.fullmatch(record) else []

    names, *rows = (later_fields(record[0]) for record in records)
    first_characters = [field[0] for row in rows for field in row if field]
    return {name[:1] for name in names} == {" "} and 2 * first_characters.count(" ") >= len(first_characters)
