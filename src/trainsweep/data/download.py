"""Downloading a file whose checksum is known, from the first source that delivers it."""

import hashlib
import http.client
import re
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from trainsweep.result.files import cannot_write


@dataclass(frozen=True)
class Download:
    name: str
    size_bytes: int
    sha256: str
    urls: Sequence[str]


# The checksum is the one in Keras (keras/src/datasets/cifar10.py). The first address is the
# authors' own, and the second is the copy that PaddlePaddle uses.
CIFAR10 = Download(
    "cifar-10-python.tar.gz",
    170_498_071,
    "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    (
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "https://dataset.bj.bcebos.com/cifar/cifar-10-python.tar.gz",
    ),
)


Progress = Callable[[str, int], None]
"""Called with the source in use, and the bytes that are on the disk."""


class DownloadFailed(Exception):
    pass


class _WrongContent(DownloadFailed):
    """What is on the disk is not the start of the file."""


def fetch(download: Download, folder: Path, seconds: float, progress: Progress) -> Path:
    """Download into `folder`, giving up on a source that sends nothing for `seconds`.

    The bytes so far are in NAME.part, which any later source or call continues. The file gets
    its own name only once it is checked.
    """
    target, part = folder / download.name, folder / f"{download.name}.part"
    problems = []
    try:
        if target.is_file() and _sha256(target) == download.sha256:
            return target
        folder.mkdir(parents=True, exist_ok=True)
        for url in download.urls:
            try:
                _complete(part, download, url, seconds, progress)
                return part.replace(target)
            except DownloadFailed as problem:
                problems.append(f"{url}: {problem}.")
    except OSError as error:
        raise cannot_write(target, error) from None
    if size := _size(part):
        problems.append(f"{part} keeps {size:,} bytes: run this again to continue.")
    raise DownloadFailed(f"no source delivered {download.name}. {' '.join(problems)}")


def _complete(part: Path, download: Download, url: str, seconds: float, progress: Progress) -> None:
    """Fill `part` from one source, connecting again for as long as that brings more."""
    inherited = _size(part)
    while True:
        start = _size(part)
        progress(url, start)
        try:
            if start < download.size_bytes:
                for chunk in _chunks(url, start, download.size_bytes, seconds):
                    with part.open("ab") as file:
                        file.write(chunk)
                        progress(url, file.tell())
            if _sha256(part) != download.sha256:
                raise _WrongContent("its checksum is wrong")
            return
        except _WrongContent:
            part.unlink(missing_ok=True)
            if not inherited:
                raise
            inherited = 0  # the fault may have been in the bytes from elsewhere
        except DownloadFailed:
            if _size(part) == start:
                raise


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _chunks(url: str, start: int, size_bytes: int, seconds: float) -> Iterator[bytes]:
    """Yield the file from byte `start`. Only network errors become `DownloadFailed`."""
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
        with urllib.request.urlopen(request, timeout=seconds) as response:
            place = _first_byte(response.headers, start, size_bytes)
            while chunk := response.read1(2**20):
                # A source that cannot send a range begins at 0, with bytes that we have.
                new, place = chunk[max(start - place, 0) :], place + len(chunk)
                if place > size_bytes:
                    raise _WrongContent("it sent more than the file holds")
                if new:
                    yield new
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        stalled = isinstance(reason, TimeoutError)
        cause = f"it sent nothing for {seconds:g} s" if stalled else str(reason)
        raise DownloadFailed(cause) from None
    if place < size_bytes:
        raise DownloadFailed(f"it stopped after {place:,} of {size_bytes:,} bytes")


def _first_byte(headers: Message, start: int, size_bytes: int) -> int:
    """Where in the file a response begins. Raises if it is another file, such as a login page."""
    sent = re.match(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
    first, total = sent.groups() if sent else ("0", headers.get("Content-Length", ""))
    if total.isdecimal() and int(total) != size_bytes:
        raise DownloadFailed(f"its file has {int(total):,} bytes, and not {size_bytes:,}")
    if int(first) > start:
        raise DownloadFailed("it sent the wrong part of the file")
    return int(first)
