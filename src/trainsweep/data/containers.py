"""The files of a data set, whether they lie in a folder or in an unopened archive."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath

from trainsweep.errors import InputError

Read = Callable[[PurePath], bytes]
ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_MOST_UNPACKED_BYTES = 4 * 10**9


def open_container(path: Path) -> tuple[list[PurePath], Read]:
    """Return the files, sorted and relative to `path`, and a function that reads one."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if path.is_dir():
        return list_files(path), lambda file: read_bytes(path / file)
    if path.name.lower().endswith(ARCHIVE_ENDINGS):
        members = _unpack(path)
        return sorted(filter(_is_visible, members)), members.__getitem__
    return [PurePath(path.name)], lambda _: read_bytes(path)


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot read it: {error.strerror}.") from None


def list_files(folder: Path) -> list[PurePath]:
    """List the visible files below `folder`. Links to folders are followed, except in a loop."""
    files: list[PurePath] = []

    def visit(here: Path, relative: PurePath, above: frozenset[Path]) -> None:
        real = here.resolve()
        if real in above:
            return
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            if entry.is_dir():
                visit(here / entry.name, relative / entry.name, above | {real})
            else:
                files.append(relative / entry.name)

    try:
        visit(folder, PurePath(), frozenset())
    except OSError as error:
        raise InputError(f"{error.filename}: cannot read it: {error.strerror}.") from None
    return list(filter(_is_visible, files))


def _is_visible(file: PurePath) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in file.parts)


def _unpack(path: Path) -> dict[PurePath, bytes]:
    """Read an archive into memory. Nothing is written, so its paths cannot touch the disk."""
    members: dict[PurePath, bytes] = {}
    total = 0

    def keep(name: str, size: int, read: Callable[[], bytes]) -> None:
        nonlocal total
        total += size
        if total > _MOST_UNPACKED_BYTES:
            raise InputError(f"{path}: it holds over 4 GB. Unpack it, and give the folder.")
        members[PurePath(name)] = read()

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir():
                        with zipped.open(entry) as unzipped:
                            keep(entry.filename, entry.file_size, unzipped.read)
        else:
            with tarfile.open(path) as archive:
                for member in archive:
                    if member.isfile() and (file := archive.extractfile(member)):
                        keep(member.name, member.size, file.read)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error):
        raise InputError(f"{path}: the archive is damaged or cut short. Fetch it again.") from None
    return members
