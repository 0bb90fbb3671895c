"""Judging a trial's system calls, so that C code and other programs keep to its limits too."""

import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trainsweep.hook.limits import Limits
from trainsweep.hook.link import Link
from trainsweep.process import syscalls
from trainsweep.process.confinement import has_landlock

_OWN_SOCKETS = 30, 39  # how much longer than TMPDIR the addresses of workers' sockets are
_DNS = 53

T = TypeVar("T")


def start_judged(start: Callable[[], T], limits: Limits | None, link: Link, temporary: Path) -> T:
    """Start a process, and judge its calls and its descendants'. Refusals are sent to the link."""
    if limits is None:
        return start()
    # A worker calls `unlink` for each tensor, so that is held only where nothing else can stop it.
    in_caches = syscalls.FILE_CALLS - {"unlink"} if limits.add_only else frozenset()
    files = in_caches if has_landlock() else syscalls.FILE_CALLS
    length = len(bytes(temporary))
    sockets = range(*(length + more for more in _OWN_SOCKETS)) if limits.supervisor else None
    with ThreadPoolExecutor(1) as thread:  # a filter stays on its thread for good
        holding = thread.submit(syscalls.hold_calls, sockets=sockets, files=files)
        if (listener := holding.result()) is not None:
            threading.Thread(target=_judge, args=(listener, limits, link), daemon=True).start()
        return thread.submit(start).result()


def _judge(listener: int, limits: Limits, link: Link) -> None:
    def may_reach(address: syscalls.Address) -> bool:
        if isinstance(address, str):
            is_allowed, name = limits.may_reach_file(address), address
        else:
            is_allowed = limits.may_reach(*address)
            name = "a name server" if address[1] == _DNS else "{}:{}".format(*address)
        if not is_allowed and "/resolve/" not in name:
            link.send("unreached", address=name)
        return is_allowed

    def may_change(path: Path) -> bool:
        if not (is_allowed := limits.may_change(path)) and "__pycache__" not in path.parts:
            link.send("blocked", path=str(path))
        return is_allowed

    (calls := select.poll()).register(listener)
    while not calls.poll()[0][1] & select.POLLHUP:  # which comes once all of them have ended
        syscalls.judge_call(listener, may_reach, may_change)
    os.close(listener)
