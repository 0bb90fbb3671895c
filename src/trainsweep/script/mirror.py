"""A stand-in for a folder, where no overlay can be had: small files copied, and the rest linked."""

import contextlib
import itertools
import os
import shutil
from collections import deque
from collections.abc import Sequence
from pathlib import Path

_LARGEST_FILE_BYTES, _MOST_BYTES = 2**20, 32 * 2**20
_LARGEST_FOLDER, _MOST_ENTRIES = 500, 3000
_ONLY_READ = (".git", "node_modules", "site-packages")


def place_within(root: Path, folder: Path) -> Path:
    """Return the folder's own path under `root`, with links to all that lies beside the way to it.

    A relative path such as `../data` then leads where it does from the folder itself.
    """
    here = root
    for step in reversed((folder, *folder.parents[:-1])):
        here.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            for entry in itertools.islice(step.parent.iterdir(), _MOST_ENTRIES):
                if entry != step:
                    (here / entry.name).symlink_to(entry)
        here /= step.name
    return here


def mirror(folder: Path, root: Path, linked: Sequence[Path]) -> Path:
    """Mirror the folder under `root`, and return it there. What is in `linked` is never copied."""
    top = place_within(root, folder)
    pending, entries, size = deque([(folder, top)]), 0, 0
    while pending:
        source, copy = pending.popleft()
        try:
            inside = list(
                itertools.islice(source.iterdir(), None if copy == top else _LARGEST_FOLDER + 1)
            )
        except OSError:
            inside = None
        if copy != top and (
            inside is None or len(inside) > _LARGEST_FOLDER or entries > _MOST_ENTRIES
        ):
            copy.symlink_to(source)
            continue
        copy.mkdir(parents=True, exist_ok=True)
        for entry in inside or ():
            entries += 1
            own = entry not in linked and not entry.is_symlink()
            if own and entry.is_dir() and not _is_only_read(entry):
                pending.append((entry, copy / entry.name))
            elif own and entry.is_file() and os.access(entry, os.R_OK) and _fits(entry, size):
                size += entry.stat().st_size
                shutil.copy2(entry, copy / entry.name)
            else:
                (copy / entry.name).symlink_to(entry)
    return top


def _fits(file: Path, copied: int) -> bool:
    """Code is always copied, since Python looks for modules beside a link's target."""
    size = file.stat().st_size
    return size <= _LARGEST_FILE_BYTES and (copied + size <= _MOST_BYTES or file.suffix == ".py")


def _is_only_read(folder: Path) -> bool:
    installed = any(os.path.lexists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))
    return folder.name in _ONLY_READ or installed or folder.is_mount()
