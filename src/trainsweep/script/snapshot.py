"""A sandbox's files at one moment, so that each forked trial finds them as they were then."""

import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

_LARGEST_COPY_BYTES, _MOST_BYTES, _MOST_ENTRIES = 16 * 2**20, 128 * 2**20, 20_000


@dataclass(frozen=True)
class ScratchFolder:
    """A folder that a trial may change."""

    view: Path
    """As the trial sees it."""
    changes: Path
    """What holds all that was written: an overlay's upper folder, or else `view` itself."""
    original: Path | None = None
    """What lies beneath an overlay."""


class FolderSnapshot:
    def __init__(self, layer: ScratchFolder, copies: Path) -> None:
        """Small files are copied into the new folder `copies`. Raises OSError if it cannot do."""
        self._layer, self._copies, self._bytes = layer, copies, 0
        self._names: dict[Path, set[str]] = {}
        self._marks: dict[Path, tuple[object, ...] | None] = {}
        self._keep(Path())

    def _keep(self, folder: Path) -> None:
        view, changes = self._layer.view, self._layer.changes
        (self._copies / folder).mkdir(parents=True)
        self._names[folder] = _names_in(view / folder)
        for name in self._names[folder] & _names_in(changes / folder):
            found = (view / (path := folder / name)).lstat()
            self._marks[path] = _mark(view / path)
            if len(self._marks) > _MOST_ENTRIES:
                raise OSError("too many files")
            is_small = found.st_size <= min(_LARGEST_COPY_BYTES, _MOST_BYTES - self._bytes)
            if stat.S_ISDIR(found.st_mode):
                self._keep(path)
            elif stat.S_ISLNK(found.st_mode) or (stat.S_ISREG(found.st_mode) and is_small):
                self._bytes += found.st_size
                shutil.copy2(view / path, self._copies / path, follow_symlinks=False)

    def restore(self, folder: Path = Path()) -> None:
        """Undo all changes since. Raises OSError where a file that was not copied has changed."""
        view, original = self._layer.view, self._layer.original or self._copies
        wanted = self._names[folder] if folder in self._names else _names_in(original / folder)
        present = _names_in(view / folder)
        for name in present - wanted:
            _remove(view / folder / name)
        for name in wanted - (present - _names_in(self._layer.changes / folder)):
            path = folder / name
            source = (self._copies if path in self._marks else original) / path
            mark, now = self._marks.get(path) or _mark(source), _mark(view / path)
            is_folder = mark == (stat.S_IFDIR,)
            if now != mark:
                # A file is written in place, since the script may have it mapped.
                if now and not (mark and now[0] == mark[0] == stat.S_IFREG):
                    _remove(view / path)
                if is_folder:
                    (view / path).mkdir()
                else:
                    shutil.copy2(source, view / path, follow_symlinks=False)
            if is_folder:
                self.restore(path)


def _names_in(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()


def _mark(path: Path) -> tuple[object, ...] | None:
    if not os.path.lexists(path):
        return None
    kind = stat.S_IFMT((found := path.lstat()).st_mode)
    if kind == stat.S_IFREG:
        return kind, found.st_mode, found.st_size, found.st_mtime_ns
    return (kind, path.readlink()) if kind == stat.S_IFLNK else (kind,)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
