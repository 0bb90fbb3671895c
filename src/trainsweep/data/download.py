"""Downloading a file whose checksum is known, from the first source that delivers it."""

import hashlib
import http.client
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainsweep.result.files import replacing

T = TypeVar("T")
_SILENCE_SECONDS = 30.0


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


class DownloadFailed(Exception):
    pass


def fetch(
    download: Download, folder: Path, seconds: float, progress: Callable[[str, int], None]
) -> Path:
    """Each source gets `seconds`. The file appears only once it is whole and checked."""
    target = folder / download.name
    if target.is_file():
        with target.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == download.sha256:
                return target
    problems = []
    for url in download.urls:
        try:
            with replacing(target) as draft, draft.open("wb") as file:
                _copy(download, url, file.write, seconds, progress)
        except DownloadFailed as problem:
            problems.append(f"{url}: {problem}.")
        else:
            return target
    raise DownloadFailed(f"no source delivered {download.name}. {' '.join(problems)}")


def _copy(
    download: Download,
    url: str,
    write: Callable[[bytes], object],
    seconds: float,
    progress: Callable[[str, int], None],
) -> None:
    deadline, digest, size = time.monotonic() + seconds, hashlib.sha256(), 0
    progress(url, 0)
    silence = min(seconds, _SILENCE_SECONDS)
    with _from_network(lambda: urllib.request.urlopen(url, timeout=silence)) as response:
        while chunk := _from_network(lambda: response.read1(2**20)):
            size += len(chunk)
            if size > download.size_bytes:
                raise DownloadFailed("it sent more than the file holds")
            if time.monotonic() > deadline:
                raise DownloadFailed(f"it took over {seconds:g} s")
            write(chunk)
            digest.update(chunk)
            progress(url, size)
    if size < download.size_bytes:
        raise DownloadFailed(f"it stopped after {size:,} of {download.size_bytes:,} bytes")
    if digest.hexdigest() != download.sha256:
        raise DownloadFailed("its checksum is wrong")


def _from_network(call: Callable[[], T]) -> T:
    """Keeps a failing source apart from a failing disk, which no other source would mend."""
    try:
        return call()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadFailed(str(getattr(error, "reason", error))) from None
