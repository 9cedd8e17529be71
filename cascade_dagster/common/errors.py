"""The one error type, and the origin that ties an error to a stage and to the user's line."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from types import FrameType

import polars as pl
import pyarrow as pa

from cascade_dagster.common.hidden import hidden, shown

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))

SCOPE: ContextVar[tuple[str, ...]] = ContextVar("sub_assemblies", default=())
LIBRARY_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException)


class CascadeError(Exception):
    """A mistake in a flow, its settings or its data. The message names the stage and the line that wrote it."""

    origin: Origin | None = None


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a stage."""

    kind: str
    file: str
    line: int
    name: str | None = None
    scope: tuple[str, ...] = ()
    serial: int = field(default_factory=count().__next__)  # tells apart stages written on one line

    @classmethod
    def here(cls, kind: str, name: str | None = None) -> Origin:
        """Returns the origin of a stage that is being written now: the innermost caller outside this package."""
        frame: FrameType = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE_FOLDER + os.sep, contextlib.__file__)):
            frame = frame.f_back
        return cls(kind, frame.f_code.co_filename, frame.f_lineno, name, SCOPE.get())

    @property
    def label(self) -> str:
        return "/".join((*self.scope, self.name or self.kind))

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.label} ({self.place})"

    def error(self, message: str) -> CascadeError:
        kind = f" ({self.kind})" if self.name else ""
        error = CascadeError(f"Stage {self.label!r}{kind} at {self.file}:{self.line}: {shown(message)}")
        error.origin = self
        return error

    @contextlib.contextmanager
    def blame(self) -> Iterator[None]:
        """Attributes what goes wrong in the block to this stage, unless another stage has claimed it."""
        try:
            yield
        except CascadeError as error:
            if error.origin:
                raise
            raise self.error(str(error)) from error.__cause__
        except (*LIBRARY_ERRORS, OSError) as error:
            raise self.error(explain(error)) from None


def overflow(dtype: object) -> str:
    return (
        f"overflow: a total does not fit in {dtype}; first cast its values to a wider type, such as pl.Int64, "
        "pl.Decimal(38, 0) or pl.Float64, or durations to a coarser unit"
    )


def as_reason(message: str) -> str:
    """Returns a column name that carries the message. If a cast of that column fails, `explain` returns just that."""
    return hidden(f"fails: {message}")


def explain(error: BaseException) -> str:
    """Returns a library's message without its query plan, or the values that it quotes, since errors go to logs."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if is_full or re.search(rf"\(os error (?:{errno.ENOSPC}|{errno.EDQUOT})\)", str(error)):  # as Polars words it
        return f"the disk is full ({error})"
    if reason := re.search(f"failed in column '{as_reason('(.*?)')}'", str(error)):
        return reason[1]
    if narrowed := re.match(r"conversion from `i128` to `([iu])(\d+)` failed", str(error)):  # as totals are
        return overflow(("UInt" if narrowed[1] == "u" else "Int") + narrowed[2])
    complaint = re.split(r"\n\n(?:Resolved plan|This error occurred|Did not show all)", str(error))[0]
    return re.sub(r"(?s)(values?): \[.*\]", r"\1", complaint).strip()


@contextlib.contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    """Turns a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise CascadeError(f"{what} needs the {extra} extra: install cascade_dagster[{extra}] ({error})") from None


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CascadeError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(option: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise CascadeError(f"{option} must be a whole number of at least {least}, not {value!r}")
