"""Holding some system calls of a thread's descendants until they have been judged, by seccomp.

That needs Linux 5.5, and neither root nor namespaces, so it also works in most containers.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
from collections.abc import Callable, Collection
from pathlib import Path

_CALLS = {  # each architecture's mark, and its numbers
    "x86_64": (
        0xC000003E,
        {"seccomp": 317, "connect": 42, "sendto": 44, "open": 2, "openat": 257, "creat": 85}
        | {"truncate": 76, "rename": 82, "renameat": 264, "renameat2": 316, "unlinkat": 263}
        | {"unlink": 87},
    ),
    "aarch64": (
        0xC00000B7,
        {"seccomp": 277, "connect": 203, "sendto": 206, "openat": 56, "truncate": 45}
        | {"renameat": 38, "renameat2": 276, "unlinkat": 35},
    ),
}
# For each call, the arguments that hold a path, and the folder that it starts from.
_PATHS: dict[str, list[tuple[int, int | None]]] = {
    **{name: [(0, None)] for name in ("open", "creat", "truncate", "unlink")},
    **{name: [(1, 0)] for name in ("openat", "unlinkat")},
    **{name: [(1, 0), (3, 2)] for name in ("renameat", "renameat2")},
    "rename": [(0, None), (1, None)],
}
FILE_CALLS = frozenset(_PATHS)
_ADDRESSES = {"connect": 1, "sendto": 4}
_FLAGS = {"open": 1, "openat": 2}
_LOAD, _RETURN, _EQUAL, _AT_LEAST, _HAS_BIT = 0x20, 0x06, 0x15, 0x35, 0x45
_ALLOW, _HOLD = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_NO_NEW_RIGHTS, _SET_FILTER, _WITH_LISTENER_AT_FULL_SPEED = 38, 1, 8 | 4
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_LONGEST_PATH = 4096

Address = tuple[str, int] | str
"""A host and a port, or a Unix socket's path."""


def can_hold() -> bool:
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    with contextlib.suppress(OSError):
        actions = Path("/proc/sys/kernel/seccomp/actions_avail").read_text()
        return "user_notif" in actions and release >= (5, 5) and platform.machine() in _CALLS
    return False


def hold_calls(*, sockets: range | None, files: Collection[str]) -> int | None:
    """Start holding calls, and return the descriptor on which they arrive. None if it cannot.

    `sockets` are the lengths of the addresses that are not held. Without it, none is.
    """
    if not can_hold():
        return None
    mark, numbers = _CALLS[platform.machine()]
    rules = {name: [_HOLD] for name in files if name in numbers}
    for name in rules.keys() & _FLAGS.keys():
        makes_new, writes = (_HAS_BIT, 2, 0, os.O_EXCL), (_HAS_BIT, 0, 1, 3 | os.O_TRUNC)
        rules[name] = [_argument(_FLAGS[name]), makes_new, writes, _HOLD, _ALLOW]
    if sockets is not None:
        bounds = (_AT_LEAST, 0, 1, sockets.start), (_AT_LEAST, 0, 1, sockets.stop)
        rules["connect"] = [_argument(2), *bounds, _HOLD, _ALLOW]
        rules["sendto"] = [_argument(5), (_EQUAL, 1, 0, 0), _HOLD, _ALLOW]
    steps = [(_LOAD, 0, 0, 4), (_EQUAL, 1, 0, mark), _ALLOW, (_LOAD, 0, 0, 0)]
    for name, rule in rules.items():
        steps += [(_EQUAL, 0, len(rule), numbers[name]), *rule]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in (*steps, _ALLOW)))
    program, library = struct.pack("HP", len(steps) + 1, ctypes.addressof(code)), ctypes.CDLL(None)
    library.prctl(_NO_NEW_RIGHTS, 1, 0, 0, 0)
    found = library.syscall(numbers["seccomp"], _SET_FILTER, _WITH_LISTENER_AT_FULL_SPEED, program)
    return int(found) if found >= 0 else None


def _argument(number: int) -> tuple[int, int, int, int]:
    return _LOAD, 0, 0, 16 + 8 * number


def judge_call(
    listener: int, may_reach: Callable[[Address], bool], may_change: Callable[[Path], bool]
) -> None:
    """Let one waiting call go on, or fail it."""
    with contextlib.suppress(OSError):  # its process has ended
        call = fcntl.ioctl(listener, _RECEIVE, bytes(80))
        key, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", call)
        name = next(k for k, n in _CALLS[platform.machine()][1].items() if n == number)
        is_allowed = False
        try:
            if name in _ADDRESSES:
                address = _address(thread, *arguments[_ADDRESSES[name] :][:2])
                is_allowed = address is None or may_reach(address)
            else:
                paths = (_path(thread, arguments, *places, name) for places in _PATHS[name])
                is_allowed = all(map(may_change, paths))
        finally:
            answer = (0, _GO_ON) if is_allowed else (-errno.EACCES, 0)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, *answer))


def _read(thread: int, place: int, size: int) -> bytes:
    with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, place)


def _address(thread: int, place: int, size: int) -> Address | None:
    raw = _read(thread, place, min(size & 0xFFFF, 128)).ljust(28, b"\0")
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4])
    if family == socket.AF_UNIX:
        return os.fsdecode(raw[2:].partition(b"\0")[0])
    host = {int(socket.AF_INET): raw[4:8], int(socket.AF_INET6): raw[8:24]}.get(family)
    return (socket.inet_ntop(family, host).removeprefix("::ffff:"), port) if host else None


def _path(thread: int, arguments: list[int], place: int, folder: int | None, call: str) -> Path:
    name = os.fsdecode(_read(thread, arguments[place], _LONGEST_PATH).partition(b"\0")[0])
    if name.startswith(("/dev/std", "/dev/fd/", "/proc/self/")):  # which would be ours here
        return Path(name)
    start = -1 if folder is None else ctypes.c_int(arguments[folder]).value
    path = Path(f"/proc/{thread}", f"fd/{start}" if start >= 0 else "cwd", name)
    follows = not call.startswith(("rename", "unlink"))
    return Path(os.path.realpath(path if follows else path.parent), "" if follows else path.name)
