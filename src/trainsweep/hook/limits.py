"""What a trial may reach and change. The hook asks for Python, and the supervisor for the rest."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

_FOR_LOOK_UPS = ("/nscd/", "/sss/", "/userdb/", "nvidia", "/dev/log")  # of users, and of GPUs
_LISTENING = ("0A", "07")  # a TCP server, and a UDP socket
_BIRTH_TIME, _NO_FOLLOW, _HERE = 0x800, 0x100, -100  # statx's


@dataclass(frozen=True)
class Limits:
    writable: list[str]
    """The only places that it may write to."""
    add_only: list[str]
    """Among those, the folders in which it must leave alone what was there before the run."""
    exempt: list[str]
    """Places within those that it may change all the same."""
    began: float
    """When the run did, by the clock of the files."""
    supervisor: int | None
    """The process above all of the trial's. None if the trial may use the network."""

    def may_change(self, path: Path) -> bool:
        """Whether it may write to or remove this entry. Libraries do both to their locks."""
        within = path.is_relative_to
        if not (any(map(within, self.writable)) or str(path).startswith("/memfd:")):
            return False
        if not any(map(within, self.add_only)) or any(map(within, self.exempt)):
            return True
        try:
            found = path.lstat()
        except OSError:
            return True
        if not found.st_size and path.suffix == ".lock":
            return True
        return (_birth(path) or found.st_ctime) >= self.began

    def may_reach(self, host: str, port: int) -> bool:
        """Only the trial's own processes. Where nothing listens here, it may find that out."""
        if not is_local(host):
            return False
        sockets = _sockets_at(port)
        return not sockets or sockets <= _sockets_below(self.supervisor or 0)

    def may_reach_file(self, path: str) -> bool:
        """The same for a Unix socket. CUDA and NCCL use those that have no file."""
        if not path or path[0] == "\0" or not os.path.exists(path):  # noqa: PTH110
            return True
        real = Path(os.path.realpath(path))
        is_own = any(map(real.is_relative_to, set(self.writable) - {"/dev", *self.add_only}))
        return is_own or any(part in path for part in _FOR_LOOK_UPS)


def is_local(host: str) -> bool:
    """Whether the name or address is this machine's own."""
    if (
        host in ("", "localhost")
        or host.partition(".")[0] == socket.gethostname().partition(".")[0]
    ):
        return True
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.inet_pton(family, host)
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return host != "255.255.255.255" and not ipaddress.ip_address(host).is_multicast


def _sockets_at(port: int) -> set[str]:
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError):
            rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
            own = (row for row in rows if row[1].endswith(f":{port:04X}") and row[3] in _LISTENING)
            found |= {f"socket:[{row[9]}]" for row in own}
    return found


def _sockets_below(root: int) -> set[str]:
    children: dict[str, list[str]] = {}
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError, IndexError):
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            children.setdefault(parent, []).append(process.name)
    found, below = set(), children.get(str(root), [])
    for pid in below:
        below += children.get(pid, [])
        with contextlib.suppress(OSError):
            found |= {
                os.path.realpath(fd).rpartition("/")[2] for fd in os.scandir(f"/proc/{pid}/fd")
            }
    return found


def _birth(path: Path) -> float | None:
    """When the file was made. Another program may have written to it since."""
    answer, statx = ctypes.create_string_buffer(256), getattr(ctypes.CDLL(None), "statx", None)
    if statx is None or statx(_HERE, os.fsencode(path), _NO_FOLLOW, _BIRTH_TIME, answer):
        return None
    mask, seconds, nanoseconds = struct.unpack_from("I76xqI", answer)
    return seconds + nanoseconds / 1e9 if mask & _BIRTH_TIME else None
