"""Downloading a file whose checksum is known, from the first source that delivers it."""

import hashlib
import http.client
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainsweep.result.files import replacing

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
    """Download into `folder`, giving each source `seconds`. Only a checked file appears there."""
    target = folder / download.name
    if target.is_file() and _sha256(target) == download.sha256:
        return target
    problems = []
    for url in download.urls:
        try:
            with replacing(target) as draft, draft.open("wb") as file:
                progress(url, 0)
                for chunk in _chunks(url, download.size_bytes, seconds):
                    file.write(chunk)
                    progress(url, file.tell())
                file.flush()
                if _sha256(draft) != download.sha256:
                    raise DownloadFailed("its checksum is wrong")
            return target
        except DownloadFailed as problem:
            problems.append(f"{url}: {problem}.")
    raise DownloadFailed(f"no source delivered {download.name}. {' '.join(problems)}")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _chunks(url: str, size_bytes: int, seconds: float) -> Iterator[bytes]:
    """Yield the body. Only network errors become `DownloadFailed`: a mirror cannot fix a disk."""
    deadline, size = time.monotonic() + seconds, 0
    try:
        with urllib.request.urlopen(url, timeout=min(seconds, _SILENCE_SECONDS)) as response:
            while chunk := response.read1(2**20):
                size += len(chunk)
                if size > size_bytes:
                    raise DownloadFailed("it sent more than the file holds")
                if time.monotonic() > deadline:
                    raise DownloadFailed(f"it took over {seconds:g} s")
                yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadFailed(str(getattr(error, "reason", error))) from None
    if size < size_bytes:
        raise DownloadFailed(f"it stopped after {size:,} of {size_bytes:,} bytes")
