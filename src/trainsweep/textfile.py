"""Users' text: reading it, and showing it safely."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from trainsweep.errors import InputError


def read_text(path: Path, *, limit_mb: int) -> str:
    """The text of a UTF-8 file or pipe."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit_mb * 10**6 + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: it is not valid text. Save the file as UTF-8.") from None
    if len(text) > limit_mb * 10**6:
        raise InputError(f"{path}: it goes on past the limit of {limit_mb} MB.")
    return text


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
