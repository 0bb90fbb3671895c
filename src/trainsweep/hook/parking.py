"""Leaving a copy of the script at the last point before training at which it can be forked.

Nobody knows beforehand which point that is. So a copy is parked ahead of each thing that could make
a fork unsafe, and replaces the one before. `script/parked.py` is the other end.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable

import torch

from trainsweep.hook.inherited import Inherited, ready_to_fork
from trainsweep.hook.link import ORDERS, HookConfig, Link
from trainsweep.hook.loaders import LoaderPass

_HAZARDS = frozenset(
    (
        *("_thread.start_new_thread", "_thread.start_joinable_thread"),
        *("socket.__new__", "os.fork", "subprocess.Popen"),
    )
)
_SECONDS_APART, _SECONDS_APART_IN_IMPORTS = 0.5, 2.0
_LONGEST_WAIT_SECONDS = 60.0
# Not os.fork, whose handlers would reseed `random` and reset locks that this very thread may hold.
_fork = ctypes.PyDLL(None).fork


class Parker:
    def __init__(self, link: Link, become: Callable[[HookConfig, int], None]) -> None:
        """A trial calls `become` with its config, and the peak memory from before its fork."""
        self._link, self._become = link, become
        self._pid: int | None = os.getpid()
        """That of the process which may park now."""
        self._passes: list[LoaderPass] = []
        self._parked_at = self._tried_at = 0.0
        start_cuda: Any = torch.cuda._lazy_init

        @functools.wraps(start_cuda)
        def starting_cuda() -> None:
            if self._pid:
                self.park(last=True)
            start_cuda()

        def audit(event: str, _: Any) -> None:
            if self._pid and (event in _HAZARDS or event == "import"):
                now = time.monotonic()
                if event != "import" or now - self._tried_at > _SECONDS_APART_IN_IMPORTS:
                    self.park()

        torch.cuda._lazy_init = starting_cuda
        sys.addaudithook(audit)

    def before_pass(self, current: LoaderPass) -> None:
        if self._pid:
            self.park()
            self._passes.append(current)

    def park(self, *, last: bool = False) -> None:
        """Park a copy if that is safe. Each trial that is forked from it returns from here too."""
        if self._pid != os.getpid() or threading.current_thread() is not threading.main_thread():
            return
        self._pid, self._tried_at = None, time.monotonic()
        # A pass that is under way would lack a trial's settings.
        is_due = all(earlier.spent for earlier in self._passes)
        inherited = None
        if is_due and self._tried_at - self._parked_at > _SECONDS_APART:
            with contextlib.suppress(Exception):
                inherited = ready_to_fork(self._link.folder)
        is_trial = inherited is not None and self._leave_copy(inherited)
        self._pid = None if last or is_trial else os.getpid()

    def _leave_copy(self, inherited: Inherited) -> bool:
        """Returns True in a trial."""
        owner, peak = os.getpid(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if (between := _fork()) == 0:  # the copy must be no child that the script could wait for
            if (copy := _fork()) != 0:
                self._link.send("parked", owner=owner, copy=copy, seconds=self._tried_at)
                os._exit(0)
            self._serve()
            try:
                inherited.make_own()
                self._become(self._link.config(), peak)
            except Exception as error:
                self._link.send("fault", reason=f"{type(error).__name__} after a fork: {error}")
                os._exit(1)
            return True
        if between > 0:
            # OpenBLAS ends its threads for a fork, so any that are left may be OpenMP's.
            has_threads = len(list(Path("/proc/self/task").iterdir())) > 1
            with contextlib.suppress(ChildProcessError):
                os.waitpid(between, 0)
            is_safe = not (inherited.may_have_openmp and has_threads)
            self._link.ask("may_keep", _LONGEST_WAIT_SECONDS, is_safe=is_safe)
        self._parked_at = time.monotonic()
        return False

    def _serve(self) -> None:
        """Fork a trial for each order, and return in that trial."""
        try:
            os.setpgid(0, 0)
            with (self._link.folder / ORDERS).open("rb", buffering=0) as orders:
                while orders.read(1):
                    if (trial := _fork()) == 0:
                        os.setpgid(0, 0)
                        return
                    status = os.waitpid(trial, 0)[1] if trial > 0 else 1
                    self._link.send("exited", code=os.waitstatus_to_exitcode(status))
        except BaseException:  # the script's own handlers must never run in the copy
            os._exit(1)
        os._exit(0)
