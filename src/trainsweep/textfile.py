"""Users' text: reading it however it was encoded, and showing it safely."""

import codecs
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from trainsweep.errors import InputError


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


SPREADSHEET = "trainsweep-windows-1252"
"""For `errors`: what is not UTF-8 is read as Excel's "CSV" saves it on Windows."""
codecs.register_error(SPREADSHEET, _as_windows_1252)


def read_text(path: Path, *, limit_mb: int, errors: str = "strict") -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte-order mark and with plain newlines."""
    limit, raw = limit_mb * 10**6, bytearray()
    try:
        size = path.stat().st_size
        if size > limit:
            raise InputError(f"{path}: it has {size / 1e6:,.1f} MB; the limit is {limit_mb} MB.")
        with path.open("rb") as file:  # a pipe has no size, and may have no end
            while len(raw) <= limit and (chunk := file.read(2**20)):
                raw += chunk
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    if len(raw) > limit:
        raise InputError(f"{path}: it goes on past the limit of {limit_mb} MB.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16") if utf16 else raw.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not valid text. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def expand_home(path: str | Path) -> Path:
    """Expand a leading ~. An unknown user's stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def printable(text: object) -> str:
    """Return `text` as one line, with control characters escaped so a terminal ignores them."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
