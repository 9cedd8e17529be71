"""Tells from its first bytes that a file is no table of text, so that it is refused by what it is."""

from __future__ import annotations

import re

SIGNATURE_BYTES = 4096
"""How much of a file's start is enough to tell its kind."""

_UNPACK = "unpack it first"
_EXPORT = "export its rows as CSV or Parquet"
_LEAVE_OUT = "remove it, or leave it out with a glob such as *.csv"
_WORKBOOK = "an Excel workbook or another office document; read a workbook with cd.read_excel"
_DOWNLOAD = "if a download failed, fetch the file again"

# A signature that could also begin a header, such as `ORC` or `BM`, comes with the bytes that follow it.
_SIGNATURES = {
    rb"PAR1[\x00\x15-\x1b]|PARE.{1,3}\x00": "a Parquet file; read it with cd.read_parquet",
    rb"PK\x03\x04.{26}(?:\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetypeapplication/vnd\.oasis)": _WORKBOOK,
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": _WORKBOOK,
    rb"PK(?:\x03\x04|\x05\x06|\x07\x08)": "compressed, as a zip archive; to read its members, end its name in .zip",
    rb".{257}ustar(?:\x0000|  \x00)": "a tar archive; to read its members, end its name in .tar or .tar.gz",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": f"compressed, as a 7z or RAR archive; {_UNPACK}",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY": "compressed; unpack it, or end its name in .gz, .zst or .bz2",
    rb"\xfd7zXZ\x00|\x04\x22\x4d\x18|\xff\x06\x00\x00sNaPpY|\x89LZO\x00|\x1f\x9d": f"compressed; {_UNPACK}",
    rb"Obj\x01.{1,200}avro\.": f"an Avro file; {_EXPORT}",
    rb"ORC(?:[\x00\x02-\x08\x0b\x0c\x0e-\x1b]|.{1,6}[\x00\x08])": f"an ORC file; {_EXPORT}",
    rb"ARROW1\x00\x00|FEA1\x00|\xff\xff\xff\xff.{2}\x00\x00": f"an Arrow or Feather file; {_EXPORT}",
    rb"SEQ[\x04-\x06]": f"a Hadoop sequence file; {_EXPORT}",
    rb"SQLite format 3\x00": "a SQLite database; read it with cd.read_database",
    rb".{8}DUCK.\x00\x00\x00": f"a DuckDB database; {_EXPORT}",
    rb"\x89HDF\r\n|\x93NUMPY|\x80[\x04\x05]\x95": f"an HDF5, NumPy or pickle file; {_EXPORT}",
    rb"%PDF-\d|\{\\rtf1": f"a PDF or RTF document; {_LEAVE_OUT}",
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|RIFF.{4}WEBP|BM.{4}\x00{4}": f"an image; {_LEAVE_OUT}",
    rb"\[ZoneTransfer\]|\x00\x05\x16\x07": f"a mark that Windows or macOS puts beside a download; {_LEAVE_OUT}",
    rb"version https://git-lfs\.": "a Git LFS pointer; fetch its content with git lfs pull",
    rb"-----BEGIN PGP MESSAGE|age-encryption\.org/|Salted__": "encrypted; decrypt it first",
    rb"\x00+\Z": "filled with zero bytes, as a crash or an unfinished download leaves a file",
}
_KINDS = [(re.compile(signature, re.DOTALL), kind) for signature, kind in _SIGNATURES.items()]
_CONTROLS = frozenset(range(32)) - frozenset(b"\t\n\r")
_MIN_CONTROLS_IN_BINARY = 8

_PROLOGUE = rb"\s*(?:(?:<\?xml.*?\?>|<!--.*?-->)\s*)*+"
# Some exports head their columns `<DATE>,<OPEN>`, and so a separator must not follow.
_PAGE = re.compile(
    _PROLOGUE + rb"<(?:!doctype\s+html|(?:html|head|body|meta|script|table)(?:\s|>(?![,;|\t\x01])))", re.I | re.S
)
_ERROR = re.compile(_PROLOGUE + rb"<(?:\w+:)?Error(?:Response)?(?:\s|>(?![,;|\t\x01]))", re.I | re.S)
_XML = re.compile(rb"\s*(?:<\?xml\s|<!doctype\s|<([\w:.-]+)(?:\s+xmlns|[\s>](?:(?!</\1>).)*+</\1>\s*\Z))", re.I | re.S)
_JSON = re.compile(rb'\s*(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


def binary_kind(start: bytes, *, may_have_zeros: bool) -> str | None:
    """Returns what a binary file with these first bytes is, and what to do about it, or None for text.

    Text `may_have_zeros` if it is in UTF-16 or UTF-32.
    """
    for signature, kind in _KINDS:
        if signature.match(start):
            return kind
    if may_have_zeros or b"\0" not in start:
        return None
    is_utf_8 = "\ufffd" not in start.decode(errors="replace")[:-1]  # The last character may be cut.
    is_binary = not is_utf_8 and len(_CONTROLS.intersection(start)) >= _MIN_CONTROLS_IN_BINARY
    return f"binary data, and no text; {_LEAVE_OUT}" if is_binary else None


def kind_other_than_parquet(start: bytes) -> str | None:
    """Returns what a file is that did not open as Parquet, if its first bytes tell."""
    if not start:
        return "empty (0 bytes), and so was truncated"
    if start.startswith((b"PAR1", b"PARE")):
        return None
    return binary_kind(start, may_have_zeros=True) or markup_kind(start) or json_kind(start)


def page_kind(text: bytes) -> str | None:
    """Recognises what a server sends in place of the file that was asked for."""
    if _PAGE.match(text):
        return f"a web page (HTML); {_DOWNLOAD}"
    return f"a server's error in XML; {_DOWNLOAD}" if _ERROR.match(text) else None


def markup_kind(text: bytes) -> str | None:
    return page_kind(text) or (f"an XML or HTML document; {_DOWNLOAD}" if _XML.match(text) else None)


def json_kind(text: bytes) -> str | None:
    return f"JSON; read it with cd.read_json or cd.read_ndjson or, {_DOWNLOAD}" if _JSON.match(text) else None
