"""Python's part in keeping a trial from files and the network: it names what it refuses.

The kernel does the enforcing, where it can: see `script/sandbox.py`.
"""

from __future__ import annotations

import errno
import functools
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from trainsweep.hook.imports import when_imported
from trainsweep.hook.limits import Limits, is_local
from trainsweep.hook.link import Link

# For each audit event, the places in its arguments of each path and of its folder's descriptor.
_CHANGES_ENTRY = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_CHANGES_FILE = {
    "os.truncate": [(0, 9)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, 1)],
}
_EVENTS = frozenset(("open", *_CHANGES_ENTRY, *_CHANGES_FILE))
_REACHES = (
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "socket.connect",
    "socket.sendto",
    "socket.sendmsg",
)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Guard:
    def __init__(self, limits: Limits, mirror: str | None, link: Link) -> None:
        self._limits, self._writable = limits, list(map(Path, limits.writable))
        self._mirror, self._link = mirror and Path(mirror), link
        self._detaching = False

    def install(self) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and not self._detaching:
                self._examine(event, arguments)
            elif event in _REACHES and self._limits.supervisor:
                self._require_inside(event, arguments)

        sys.addaudithook(audit)
        for name in ("rename", "replace"):
            setattr(os, name, _across_layers(getattr(os, name)))
        # These write from C++ and Rust, where no audit event is raised.
        when_imported("torch", lambda torch: self._wrap(torch, "save", "f"))
        when_imported("safetensors.torch", lambda own: self._wrap(own, "save_file", "filename"))

    def _wrap(self, module: Any, name: str, keyword: str) -> None:
        save = getattr(module, name)

        @functools.wraps(save)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if path := _absolute(arguments[1] if len(arguments) > 1 else options.get(keyword)):
                self._require_writable(path, follows=True, empties=True)
            return save(*arguments, **options)

        setattr(module, name, guarded)

    def _require_inside(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_name = event.startswith("socket.get")
        address = arguments[:2] if is_name else arguments[1]
        if isinstance(address, (str, bytes)):
            is_allowed = self._limits.may_reach_file(name := os.fsdecode(address))
        elif isinstance(address, tuple) and isinstance(address[0], (str, bytes)):
            host, name = os.fsdecode(address[0]), ":".join(map(str, filter(None, address[:2])))
            is_allowed = is_local(host) if is_name else self._limits.may_reach(host, address[1])
        else:
            return
        if not is_allowed:
            self._link.send("unreached", address=name)
            kind = socket.gaierror if is_name else PermissionError
            raise kind(errno.EACCES, f"trainsweep keeps a trial from the network: {name}")

    def _examine(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITES and (path := _absolute(arguments[0])):
                self._require_writable(path, follows=True, empties=bool(arguments[2] & os.O_TRUNC))
            return
        for place, folder in _CHANGES_ENTRY.get(event) or _CHANGES_FILE[event]:
            path = _absolute(arguments[place], *arguments[folder : folder + 1])
            # What must fail anyway is left to fail in its own way, which the program may expect.
            if path and event == "os.mkdir" and os.path.lexists(path):
                continue
            if path and (os.path.lexists(path) or event == "os.mkdir" or place):
                self._require_writable(path, follows=event in _CHANGES_FILE, empties=False)

    def _require_writable(self, path: Path, *, follows: bool, empties: bool) -> None:
        if self._is_writable(path, follows):
            return
        if self._mirror and path.is_relative_to(self._mirror) and "__pycache__" not in path.parts:
            self._detaching = True
            try:
                _detach(self._mirror, path if follows else path.parent, follows and empties)
            finally:
                self._detaching = False
            if self._is_writable(path, follows):
                return
        if "__pycache__" not in path.parts:
            self._link.send("blocked", path=os.path.realpath(path))
        raise PermissionError(errno.EACCES, "trainsweep keeps a trial from writing", str(path))

    def _is_writable(self, path: Path, follows: bool) -> bool:
        real = Path(
            os.path.realpath(path if follows else path.parent), "" if follows else path.name
        )
        return self._limits.may_change(real)


def _across_layers(rename: Any) -> Any:
    """Without root, an overlay cannot rename a folder that was there before. So this copies it."""

    @functools.wraps(rename)
    def renaming(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options or not Path(os.fsdecode(src)).is_dir():
                raise
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(src)

    return functools.partial(renaming)  # a class may hold it, where a function would be bound


def _absolute(path: Any, folder: Any = None) -> Path | None:
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    name = os.fsdecode(path)
    if isinstance(folder, int) and folder >= 0:
        name = str(Path(f"/proc/self/fd/{folder}").readlink() / name)
    return Path(os.path.abspath(name))  # noqa: PTH100 - resolve() would follow the links


def _detach(mirror: Path, path: Path, empties: bool) -> None:
    """Replace each link on the way to `path` with a file or folder of the trial's own."""
    here = mirror
    for part in path.relative_to(mirror).parts:
        here /= part
        if not here.is_symlink():
            continue
        source = here.resolve()
        here.unlink()
        if source.is_dir():
            here.mkdir()
            for entry in source.iterdir():
                (here / entry.name).symlink_to(entry)
        elif source.is_file() and not empties:
            shutil.copy2(source, here)
