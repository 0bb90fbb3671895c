"""The files that reading a data set looked at, and whether any has changed since."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import re
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_LOOKS = ("open", "os.listdir", "os.scandir")
_REACHES_OUT = ("socket.connect", "subprocess.Popen", "os.system", "sqlite3.connect")
_ANY_CHANGE, _OVERFLOW = 0xFC6, 0x4000  # inotify's masks
_SECONDS_FOR_STATS = 0.002
_MOST_NAMED_FILES, _MOST_TEMPLATES = 1_000_000, 256

_noting: dict[int, Files] = {}
"""By thread."""
_is_auditing = False


class Files:
    """Many files are watched through their folders, since asking for each would take too long."""

    def __init__(self) -> None:
        self.unbounded: str | None = None
        self._paths: set[str] = set()
        self._marks: dict[str, Any] = {}
        self._folders: dict[str, Any] = {}
        self._watches: dict[int, list[str]] = {}
        self._events: int | None = None
        self._changed = self.is_watching = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note what this thread opens, lists, or asks the existence of."""
        global _is_auditing
        if not _is_auditing:
            _is_auditing = True
            sys.addaudithook(_audit)
        own, thread = os.stat, threading.get_ident()

        def stat(path: Any, *arguments: Any, **options: Any) -> Any:
            if threading.get_ident() == thread:
                self.note(path)
            return own(path, *arguments, **options)

        _noting[thread], os.stat = self, stat
        try:
            yield
        finally:
            os.stat = own
            del _noting[thread]

    def note(self, path: Any) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100 - a Path is slow
            if _is_data(name):
                self._paths.add(name)

    def note_named(self, texts: Iterable[str], *, within: bool) -> None:
        """Note the files that these texts name and, if `within`, all in such folders.

        A text may also be the start of a name or a template for one, as `masks/%d.png` is.
        """
        texts = list(texts)
        starts = (re.split("[%{]", text)[0].rpartition("/")[0] for text in texts[:_MOST_TEMPLATES])
        unnamed = (s for s, text in zip(starts, texts) if s and not os.path.exists(text))  # noqa: PTH110
        for text in (*texts, *set(unnamed)) if within else texts:
            if os.path.isfile(text):  # noqa: PTH113 - `Path` raises on a long text
                self.note(text)
            elif within and os.path.isdir(text) and Path(text).resolve().name:  # noqa: PTH112
                inside = (f"{top}/{name}" for top, _, names in os.walk(text) for name in names)
                for path in itertools.islice(inside, _MOST_NAMED_FILES):
                    self.note(path)

    def note_beside(self, texts: Iterable[str]) -> bool:
        """Note the folder's files, for each of these that Python did not open. Was there any?"""
        files = {os.path.abspath(text) for text in texts if os.path.isfile(text)}  # noqa: PTH100, PTH113
        files = {file for file in files - self._paths if _is_data(file)}
        for folder in {Path(file).parent for file in files}:
            for entry in itertools.islice(folder.iterdir(), _MOST_NAMED_FILES):
                self.note(entry)
        return bool(files)

    def __bool__(self) -> bool:
        return bool(self._paths)

    def marks(self) -> dict[str, Any]:
        """For `are_unchanged`."""
        return {path: _mark(path) for path in list(self._paths)}

    def keep(self) -> None:
        """Take them as they are now."""
        self._paths |= {os.path.realpath(p) for p in self._paths if os.path.islink(p)}  # noqa: PTH114
        self._marks = {path: _mark(path) for path in self._paths}
        self._turns = itertools.cycle(self._marks)
        parents = {path.rpartition("/")[0] or "/" for path in self._paths}
        self._folders = {folder: (_mark(folder) or ())[:2] for folder in parents}
        if sys.platform != "linux" or not self._paths:
            return
        library = ctypes.CDLL(None)
        if (events := library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            weakref.finalize(self, os.close, events)
            for folder in (folder for folder, mark in self._folders.items() if mark):
                watch = library.inotify_add_watch(events, os.fsencode(folder), _ANY_CHANGE)
                self._watches.setdefault(watch, []).append(folder)
            self._events = None if -1 in self._watches or _is_remote(parents) else events
            self.is_watching = self._events is not None

    def changed(self) -> bool:
        self._changed = self.has_events() or self._has_other_marks()
        return self._changed

    def has_events(self) -> bool:
        """The part of `changed` that takes microseconds."""
        self._changed = self._changed or self._read_events()
        return self._changed

    def _has_other_marks(self) -> bool:
        if any((_mark(folder) or ())[:2] != mark for folder, mark in self._folders.items()):
            return True
        end = time.monotonic() + _SECONDS_FOR_STATS
        for path in itertools.islice(self._turns, len(self._marks)) if self._marks else ():
            if _mark(path) != self._marks[path]:
                return True
            if self._events is not None and time.monotonic() > end:
                break
        return False

    def _read_events(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            while self._events is not None:
                data, place = os.read(self._events, 2**16), 0
                while place < len(data):
                    watch, mask, _, size = struct.unpack_from("iIII", data, place)
                    name = os.fsdecode(data[place + 16 : place + 16 + size].rstrip(b"\0"))
                    place += 16 + size
                    paths = (f"{folder}/{name}" for folder in self._watches.get(watch, ()))
                    if mask & _OVERFLOW or any(path in self._marks for path in paths):
                        return True
        return False


def are_unchanged(marks: dict[str, Any]) -> bool:
    return all(_mark(path) == mark for path, mark in marks.items())


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _noting and (files := _noting.get(threading.get_ident())) is not None:
        if event in _LOOKS and not _is_importing():
            files.note(arguments[0])
        elif event in _REACHES_OUT and not _is_importing():
            files.unbounded = f"what it gets through {event}"


def _is_data(name: str) -> bool:
    is_code = name.endswith((".py", ".so")) or "__pycache__" in name
    return not (is_code or name.startswith(("/proc/", "/sys/", "/dev/null", "/dev/urandom")))


def _is_importing() -> bool:
    return "importlib" in sys._getframe(2).f_code.co_filename


def _mark(path: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)  # noqa: PTH116 - a Path is slow
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _is_remote(folders: Iterable[str]) -> bool:
    """Whether another machine may write to any of them, which inotify would not tell."""
    shared = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "fuse", "9p", "weka")
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    remote = tuple(f"{m[1].rstrip('/')}/" for m in mounts if m[2].startswith(shared))
    return bool(remote) and any(f"{os.path.realpath(f)}/".startswith(remote) for f in folders)
