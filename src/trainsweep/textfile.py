"""Users' text: reading it however it was encoded, and showing it safely."""

import codecs
import sys
from collections.abc import Iterable
from pathlib import Path

from trainsweep.errors import InputError


def read_text(path: Path, *, limit_mb: int) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte-order mark and with plain newlines."""
    limit = limit_mb * 10**6
    try:
        size = path.stat().st_size
        if size > limit:
            raise InputError(f"{path}: it has {size / 1e6:,.1f} MB; the limit is {limit_mb} MB.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not valid text. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def printable(text: object) -> str:
    """Return `text` as one line, with control characters escaped so a terminal ignores them."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
