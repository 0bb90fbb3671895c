"""Writing files so that a crash never leaves half of one."""

import errno
import json
import math
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError

_DESCRIPTORS = re.compile(r"/proc/\d+(/task/\d+)?/fd|/dev/fd")


def strict_json(value: Any, indent: int | None = None) -> str:
    """Serialise to JSON that any parser reads: NaN and the infinities become null."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def target_of(path: Path) -> Path:
    """The file that a symbolic link leads to, whether or not it exists. Any other path as it is."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def is_stream(path: Path) -> bool:
    """Whether it leads to a pipe, a device or an open descriptor, which must stay where it is."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:  # such as links that form a loop
        raise cannot_write(path, error) from None
    while path.is_symlink():  # standard output may be a regular file, which its owner has open
        if _DESCRIPTORS.fullmatch(os.path.realpath(path.parent)):
            return True
        path = path.parent / path.readlink()
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` in one step.

    A link stays, and its target is replaced. A pipe or a device is sent the finished file.
    """
    try:
        with (_sending if is_stream(path) else _renaming)(path) as draft:
            yield draft
    except OSError as error:
        raise cannot_write(path, error) from None


@contextmanager
def _renaming(path: Path) -> Iterator[Path]:
    target = target_of(path)
    draft = target.with_name(
        f".{uuid.uuid4().hex[:8]}-{path.name}"
    )  # a plot's format is its suffix
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _sending(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trainsweep-") as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb") as file, path.open("ab") as stream:
            shutil.copyfileobj(file, stream)


def remove_file(path: Path) -> None:
    """Delete what was written to `path`, if anything. A link, a pipe or a device stays."""
    try:
        if not is_stream(path):
            target_of(path).unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def cannot_write(path: Path, error: OSError) -> InputError:
    blocked = isinstance(error, FileExistsError | NotADirectoryError)
    cause = "a part of its path is a file" if blocked else error.strerror or error
    return InputError(f"{path}: cannot write it: {cause}.")


def require_writable(path: Path) -> None:
    """Raise unless `path` can be written, so that a wrong path shows before the work starts."""
    stream = is_stream(path)
    if path.is_dir():
        raise InputError(f"{path}: it is a folder. Name a file.")
    try:
        if not stream:
            folder = target_of(path).parent
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        elif not os.access(path, os.W_OK):  # opening a pipe to try it would end its reader
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise cannot_write(path, error) from None


def refuse_stream(path: Path, beside: str = "a run keeps its journal") -> None:
    """Raise if `path` is a pipe or a device. `beside` says what needs a place next to it."""
    if is_stream(path):
        raise InputError(
            f"{path}: it is a pipe or a device, and {beside} beside it. Name a regular file."
        )
