"""The user's files, by content. Each trial imports them anew, so an edit would mix trainings."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path


def hash_files(names: Iterable[str]) -> dict[str, str]:
    """Those that cannot be read are left out."""
    hashes = {}
    for name in names:
        with contextlib.suppress(OSError):
            hashes[name] = hashlib.sha256(Path(name).read_bytes()).hexdigest()
    return hashes


def fingerprint(hashes: Mapping[str, str]) -> str:
    """The same wherever the files lie."""
    return hashlib.sha256(b"".join(sorted(map(bytes.fromhex, hashes.values())))).hexdigest()[:16]


def edited_files(hashes: Mapping[str, str]) -> list[str]:
    """One that is gone does not count: a library may generate a module for one process."""
    return [Path(name).name for name, now in hash_files(hashes).items() if now != hashes[name]]
