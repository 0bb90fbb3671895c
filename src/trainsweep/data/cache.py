"""Data that is slow to prepare, kept for the length of one run so that its trials share it."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainsweep.errors import InputError
from trainsweep.plan.scratch import SCRATCH_VARIABLE


def cached(key: str, write: Callable[[Path], None]) -> Path:
    """Return the folder for `key`. `write` fills it the first time that this run asks."""
    root = Path(os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name)
    folder = root / f"data-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
    if not folder.exists():
        try:
            unfinished = Path(tempfile.mkdtemp(dir=root))
            write(unfinished)
            unfinished.rename(folder)
        except OSError as error:
            raise InputError(
                f"cannot keep the prepared data in {root}: {error}. Set TMPDIR to a disk with room."
            ) from None
    return folder


@functools.cache
def _own_scratch() -> "tempfile.TemporaryDirectory[str]":
    """Return a folder that lasts as long as this process, for use outside a run."""
    return tempfile.TemporaryDirectory(prefix="trainsweep-")
