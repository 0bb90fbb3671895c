"""Downloading a file whose checksum is known, from the first source that delivers it."""

import hashlib
import http.client
import sys
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainsweep.result.files import replacing, require_writable
from trainsweep.textfile import printable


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


def fetch(download: Download, folder: Path, seconds: float) -> Path:
    """Download into `folder`, giving up on a source that sends nothing for `seconds`."""
    target, problems = folder / download.name, []
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == download.sha256:
        return target
    require_writable(target)
    for url in download.urls:
        print(f"Fetching {printable(url)}", file=sys.stderr)
        try:
            with urllib.request.urlopen(url, timeout=seconds) as response:
                content = response.read(download.size_bytes + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            problems.append(f"{url}: {getattr(error, 'reason', error)}.")
            continue
        if hashlib.sha256(content).hexdigest() == download.sha256:
            with replacing(target) as draft:
                draft.write_bytes(content)
            return target
        problems.append(f"{url}: its checksum is wrong, after {len(content):,} bytes.")
    raise DownloadFailed(f"no source delivered {download.name}. {' '.join(problems)}")
