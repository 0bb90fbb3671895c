"""The files of a data set, whether they lie in a folder or in an unopened archive."""

import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath

from trainsweep.errors import InputError

Read = Callable[[PurePath], bytes]
ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_MOST_UNPACKED_BYTES = 4 * 10**9
# Images shrink to a third at best. Any archive may hold as much as all of CIFAR-10.
_MOST_GROWTH, _ALWAYS_UNPACKED_BYTES = 20, 200 * 10**6
_LEAST_MEMBER_BYTES = 2000  # an empty member costs time and memory too


def open_container(path: Path) -> tuple[list[PurePath], Read]:
    """Return the files, sorted and relative to `path`, and a function that reads one."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if path.is_dir():
        return list_files(path), lambda file: read_bytes(path / file)
    if path.name.lower().endswith(ARCHIVE_ENDINGS):
        _require_end(path)
        members = _unpack(path)
        return sorted(filter(_is_visible, members)), members.__getitem__
    return [PurePath(path.name)], lambda _: read_bytes(path)


def read_bytes(file: Path) -> bytes:
    try:
        _require_end(file)
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot read it: {error.strerror}.") from None


def _require_end(file: Path) -> None:
    if not stat.S_ISREG(mode := file.stat().st_mode) and not stat.S_ISDIR(mode):
        raise InputError(
            f"{file}: it is a pipe or a device, and each trial must read the data again. Save it"
            " as a file."
        )


def most_unpacked_bytes(packed_bytes: int) -> int:
    """How much a compressed file of this size may hold."""
    return min(max(_MOST_GROWTH * packed_bytes, _ALWAYS_UNPACKED_BYTES), _MOST_UNPACKED_BYTES)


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
    most, total = most_unpacked_bytes(path.stat().st_size), 0

    def count(size: int) -> None:
        nonlocal total
        total += max(size, _LEAST_MEMBER_BYTES)
        if total > most:
            raise InputError(
                f"{path}: it expands to over {most / 1e6:,.0f} MB, which is the limit for an"
                " archive of its size. If you trust it, unpack it and give the folder."
            )

    class Counted(tarfile.TarInfo):
        """Counts the headers that hold long names, which tarfile reads whole and never shows."""

        def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
            if self.type in b"xgXLK" and self.size > _LEAST_MEMBER_BYTES:
                count(self.size)
            return super()._proc_member(archive)  # type: ignore[misc, no-any-return]

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
                for entry in entries:
                    count(entry.file_size)
                for entry in entries:
                    with zipped.open(entry) as file:  # the stated size may be untrue
                        members[PurePath(entry.filename)] = file.read(entry.file_size)
        else:
            with tarfile.open(path, tarinfo=Counted) as archive:
                for member in archive:
                    count(member.size)
                    if member.isfile() and (content := archive.extractfile(member)):
                        members[PurePath(member.name)] = content.read()
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise InputError(f"{path}: cannot unpack it: {error}. Give the unpacked folder.") from None
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error):
        raise InputError(f"{path}: the archive is damaged or cut short. Fetch it again.") from None
    return members
