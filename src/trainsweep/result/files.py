"""Writing files so that a crash never leaves half of one."""

import json
import math
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError


def strict_json(value: Any, indent: int | None = None) -> str:
    """Serialise to JSON that any parser reads: NaN and the infinities become null."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` in one step."""
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def cannot_write(path: Path, error: OSError) -> InputError:
    blocked = isinstance(error, FileExistsError | NotADirectoryError)
    cause = "a part of its path is a file" if blocked else error.strerror or error
    return InputError(f"{path}: cannot write it: {cause}.")


def require_writable(path: Path) -> None:
    """Raise unless `path` can be written, so that a wrong path shows before the work starts."""
    if path.is_dir():
        raise InputError(f"{path}: it is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise cannot_write(path, error) from None
